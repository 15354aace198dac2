"""The forecasting model. It reads each series on its own, in patches of one season, as SegRNN (Lin et al., 2023)."""

import io
import math
from statistics import NormalDist
from typing import Any

import numpy as np
import pandas as pd
import torch
from torch.nn import functional

from grukit.tasks.builtin.forecast.shape import QUANTILES, quantile_levels
from grukit.tasks.builtin.forecast.windows import count_regressors
from grukit.tasks.layers import Dropout, recurrent
from grukit.tasks.settings import Settings

EMBEDDING = 64
RECENT = 7  # the number of recent patches that the last one is compared with


class StoredTable(torch.nn.Module):
    """A DataFrame that is saved with a model's weights, as the bytes of a Parquet file."""

    def __init__(self) -> None:
        super().__init__()
        self.content = b""

    def write(self, table: pd.DataFrame) -> None:
        self.content = table.set_axis(list(map(str, range(table.shape[1]))), axis=1).to_parquet(index=False)

    def read(self) -> pd.DataFrame | None:
        """The table, whose columns are named by their numbers, since Parquet takes no name twice."""
        return pd.read_parquet(io.BytesIO(self.content)) if self.content else None

    def get_extra_state(self) -> torch.Tensor:
        return torch.frombuffer(bytearray(b"\0" + self.content), dtype=torch.uint8)  # a buffer may not be empty

    def set_extra_state(self, state: Any) -> None:
        self.content = state.cpu().numpy().tobytes()[1:]


class Forecaster(torch.nn.Module):
    """Reads a window patch by patch, then takes one more step for each patch of the horizon.

    The output of those steps corrects a linear forecast, so that training starts from a sound one. The linear forecast
    is a weighted mean of the past patches, plus a linear map (`echo`) of how the last one differs from recent ones.
    """

    widening: torch.Tensor  # a factor on each target's intervals
    share: torch.Tensor  # the network's weight in its mean with exponential smoothing
    coefficients: torch.Tensor  # the effects of the regressors, for each id and target

    def __init__(self, settings: Settings, fitted: dict[str, Any], run_format: int) -> None:
        super().__init__()
        self.horizon, self.patch = fitted["horizon"], fitted["patch"]
        patch, targets, known = self.patch, fitted["targets"], fitted.get("known", 0)
        self.levels = quantile_levels(settings)
        ahead = math.ceil(self.horizon / patch)
        recency = 0.7 ** torch.arange(fitted["context"] // patch).flip(0)
        self.mixing = torch.nn.Parameter((recency / recency.sum()).repeat(ahead, 1))
        self.echo = torch.nn.Parameter(torch.zeros(patch, ahead * patch))
        self.embedding = torch.nn.Linear(patch * (1 + len(fitted["columns"]) - targets), EMBEDDING)
        self.positions = torch.nn.Parameter(0.1 * torch.randn(ahead, EMBEDDING))
        self.dropout = Dropout(settings.dropout)
        self.recurrent = recurrent(
            settings.cell, EMBEDDING, settings.hidden, settings.layers, settings.dropout, batch_first=True
        )
        self.output = _zeroed(settings.hidden, (1 + len(self.levels)) * patch)
        self.known = torch.nn.Linear(patch * known, EMBEDDING) if known else None
        self.skew = _zeroed(settings.hidden, patch) if run_format > 1 else None  # the mean, less the median
        self.register_buffer("widening", torch.ones(targets, 1, 1))
        self.register_buffer("share", torch.ones(()), persistent=run_format > 1)
        self.ids = fitted.get("ids", [""])
        shape = (len(self.ids), targets, count_regressors(fitted))
        self.register_buffer("coefficients", torch.zeros(shape, dtype=torch.float64), persistent=shape[2] > 0)
        if run_format > 1:  # with these, a run needs none of its data
            self.forecast, self.history, self.backtest = StoredTable(), StoredTable(), StoredTable()
        self.tails = StoredTable() if known else None  # each id's last rows, for a plan to follow

    def forward(self, past: torch.Tensor, known: torch.Tensor) -> torch.Tensor:
        """Map a `Batch` to (outputs, batch, horizon): the median, the quantiles at `levels`, and the mean."""
        latest = past[:, 0, -1:]
        patches = torch.cat([past[:, :1] - latest[:, None], past[:, 1:]], dim=1).unflatten(2, (-1, self.patch))
        steps = self.embedding(patches.transpose(1, 2).flatten(2)).relu()
        ahead = self.positions.expand(len(past), -1, -1)
        if self.known:
            known = functional.pad(known, (0, -self.horizon % self.patch)).unflatten(2, (-1, self.patch))
            ahead = ahead + self.known(known.transpose(1, 2).flatten(2))
        states = self.recurrent(self.dropout(torch.cat([steps, ahead], dim=1)))[0][:, -len(self.positions) :]
        change, *gaps = self.output(self.dropout(states)).split(self.patch, dim=2)
        unusual = patches[:, 0, -1] - patches[:, 0, -RECENT:].mean(dim=1)
        middle = latest[:, None] + self.mixing @ patches[:, 0] + (unusual @ self.echo).reshape(*change.shape) + change
        # Intervals grow with the window's own spread, so that they also suit levels that training never saw.
        spread = abs(past[:, :1] - past[:, :1].mean(dim=2, keepdim=True)).mean(dim=2, keepdim=True) + 0.01
        quantiles = middle.detach() + spread * torch.tensordot(
            self._ladder(), functional.softplus(torch.stack(gaps)), 1
        )
        mean = middle.detach() + (spread * self.skew(states.detach()) if self.skew else 0)
        return torch.cat([middle[None], quantiles, mean[None]]).flatten(2)[..., : self.horizon]

    def loss(self, forecast: torch.Tensor, future: torch.Tensor) -> tuple[torch.Tensor, int]:
        """The summed loss that is least at the quantiles and the mean, and the count of the values that are not NaN."""
        known, errors = ~future.isnan(), future.nan_to_num() - forecast
        levels = forecast.new_tensor((0.5, *self.levels))[:, None, None]
        pinball = errors[:-1] * ((levels + errors[:-1].detach().sign().clamp(max=0)) * known)
        squares = 0.01 * (errors[-1] * known).square().sum() if self.skew else 0  # small, to leave clipping alone
        return pinball.sum() + squares, int(known.sum())

    @property
    def effects(self) -> dict[str, np.ndarray]:
        """The coefficients of each id that training gave any."""
        return {name: each for name, each in zip(self.ids, self.coefficients.cpu().numpy(), strict=True) if each.any()}

    def store_effects(self, coefficients: dict[str, np.ndarray]) -> None:
        for name, row in zip(self.ids, self.coefficients, strict=True):
            row[:] = torch.as_tensor(coefficients.get(name, 0.0))

    def _ladder(self) -> torch.Tensor:
        """A matrix that adds up the gaps from the median outwards, so that no quantiles cross.

        Each gap is weighted by its width in a normal distribution, where the usual interval's counts as 1.
        """
        normal = NormalDist(sigma=1 / NormalDist().inv_cdf(QUANTILES[1]))
        points = [normal.inv_cdf(level) for level in self.levels]
        inner = [max((other for other in points if 0 < other / point < 1), key=abs, default=0) for point in points]
        gaps = list(zip(points, inner, strict=True))
        return self.echo.new_tensor(
            [[(end - start) * (0 < end / point <= 1) for end, start in gaps] for point in points]
        )


def _zeroed(inputs: int, outputs: int) -> torch.nn.Linear:
    layer = torch.nn.Linear(inputs, outputs)
    for parameter in layer.parameters():
        torch.nn.init.zeros_(parameter)
    return layer
