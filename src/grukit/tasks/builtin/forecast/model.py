"""The forecasting model. It reads each series on its own, in patches of one season, as SegRNN (Lin et al., 2023)."""

import math

import torch
from torch.nn import functional

from grukit.tasks.layers import Dropout, recurrent
from grukit.tasks.settings import Settings

LEVEL = 0.8  # the share of values that an interval is meant to hold
QUANTILES = ((1 - LEVEL) / 2, (1 + LEVEL) / 2)
EMBEDDING = 64
RECENT = 7  # the number of recent patches that the last one is compared with


class Forecaster(torch.nn.Module):
    """Reads a window patch by patch, then takes one more step for each patch of the horizon.

    The output of those steps corrects a linear forecast, so that training starts from a sound one. The linear forecast
    is a weighted mean of the past patches, plus a linear map (`echo`) of how the last one differs from recent ones.
    """

    widening: torch.Tensor

    def __init__(
        self, settings: Settings, context: int, horizon: int, patch: int, series: int, covariates: int
    ) -> None:
        super().__init__()
        self.horizon, self.patch = horizon, patch
        ahead = math.ceil(horizon / patch)
        recency = 0.7 ** torch.arange(context // patch).flip(0)
        self.mixing = torch.nn.Parameter((recency / recency.sum()).repeat(ahead, 1))
        self.echo = torch.nn.Parameter(torch.zeros(patch, ahead * patch))
        self.embedding = torch.nn.Linear(patch * (1 + covariates), EMBEDDING)
        self.positions = torch.nn.Parameter(0.1 * torch.randn(ahead, EMBEDDING))
        self.dropout = Dropout(settings.dropout)
        self.recurrent = recurrent(
            settings.cell, EMBEDDING, settings.hidden, settings.layers, settings.dropout, batch_first=True
        )
        self.output = torch.nn.Linear(settings.hidden, 3 * patch)
        for parameter in self.output.parameters():
            torch.nn.init.zeros_(parameter)
        self.register_buffer("widening", torch.ones(series, 1, 1))  # a factor on each series' intervals

    def forward(self, past: torch.Tensor, series: torch.Tensor) -> torch.Tensor:
        """Map (batch, 1 + covariates, context) to (3, batch, horizon): the median and its interval's two ends."""
        latest = past[:, 0, -1:]
        patches = torch.cat([past[:, :1] - latest[:, None], past[:, 1:]], dim=1).unflatten(2, (-1, self.patch))
        steps = self.embedding(patches.transpose(1, 2).flatten(2)).relu()
        steps = torch.cat([steps, self.positions.expand(len(past), -1, -1)], dim=1)
        states = self.recurrent(self.dropout(steps))[0][:, -len(self.positions) :]
        change, below, above = self.output(self.dropout(states)).chunk(3, dim=2)
        unusual = patches[:, 0, -1] - patches[:, 0, -RECENT:].mean(dim=1)
        middle = latest[:, None] + self.mixing @ patches[:, 0] + (unusual @ self.echo).view_as(change) + change
        # Intervals grow with the window's own spread, so that they also suit levels that training never saw.
        deviations = (past[:, :1] - past[:, :1].mean(dim=2, keepdim=True)).abs()
        spread = self.widening[series] * (deviations.mean(dim=2, keepdim=True) + 0.01)
        lower = middle.detach() - spread * functional.softplus(below)
        upper = middle.detach() + spread * functional.softplus(above)
        return torch.stack([middle, lower, upper]).flatten(2)[..., : self.horizon]


def pinball(forecast: torch.Tensor, future: torch.Tensor) -> tuple[torch.Tensor, int]:
    """The summed loss that is least at the median and at QUANTILES, and the count of the values that are not NaN."""
    with torch.no_grad():
        known, future = ~future.isnan(), future.nan_to_num()
        slopes = (
            forecast.new_tensor((0.5, *QUANTILES))[:, None, None] + (future - forecast).sign().clamp(max=0)
        ) * known
    return ((future - forecast) * slopes).sum(), int(known.sum())
