"""The model of classify, tag and regress: an encoder, recurrent layers and a linear layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn import functional

from grukit.tasks.builtin.labelling.linear import LinearModel
from grukit.tasks.layers import GRUD, Dropout, recurrent
from grukit.tasks.settings import Settings
from grukit.tasks.tracing import sequences
from grukit.tasks.tracing.arrays import TracedArray


class Labeller(torch.nn.Module):
    """Gives scores of (batch, outputs), or of (batch, time, outputs) if `pooling` is None.

    Args:
        pooling: How a sequence's states become one vector. "peak" is each unit's maximum over time, which finds a
            feature wherever it is. "level" is their mean and the final state, which keep amounts. "last" is
            the final state alone, which can forget. "latched" is the latest state at which a learnt latch was open. It
            holds an answer through a pause of any length, in which a recurrent state would drift.
        linear: The linear model that is fitted after training, where the run has one.
    """

    def __init__(
        self, encoder: Any, settings: Settings, outputs: int, pooling: str | None, linear: LinearModel | None
    ) -> None:
        super().__init__()
        self.encoder, self.pooling, self.linear = encoder, pooling, linear
        self.directions = 1 + (settings.bidirectional is not False)
        layout = {"batch_first": True, "bidirectional": self.directions == 2}
        cell, size, layers, self.upper = settings.cell, encoder.size, settings.layers, None
        self.inputs = 3 if cell == GRUD and getattr(encoder, "has_gaps", False) else 1
        if self.inputs == 3:  # only the first layer has gaps to fill, so any above it are plain GRUs
            size, layers, above = (size // 3,) * 3, 1, layers - 1
            if above:
                width = self.directions * settings.hidden
                self.upper = recurrent("gru", width, settings.hidden, above, settings.dropout, **layout)
        self.recurrent = recurrent(cell, size, settings.hidden, layers, settings.dropout, **layout)
        self.dropout = Dropout(settings.dropout)
        self.output = torch.nn.Linear(self.directions * settings.hidden * (1 + (pooling == "level")), outputs)
        self.latch = torch.nn.Linear(settings.hidden, 1) if pooling == "latched" else None

    def forward(self, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        return self.decide(*self.encoder(x, lengths))

    def decide(self, x: torch.Tensor, lengths: torch.Tensor) -> torch.Tensor:
        states, (*_, final) = self.recur(x, lengths)
        last = (final[0] if isinstance(final, tuple) else final)[-self.directions :]
        if self.pooling == "peak":  # the states are zero in the padding, so after the relu it has no effect
            states = states.max(dim=1).values.relu()
        elif self.pooling == "level":
            states = torch.cat([states.sum(dim=1) / lengths.to(states)[:, None], *last], dim=1)
        elif self.latch is not None:
            return _latched(self.output(states), self.latch(states) > 0, lengths)
        return self.output(self.dropout(last[0] if self.pooling == "last" else states))

    def recur(self, x: torch.Tensor, lengths: torch.Tensor, state: Any = None) -> tuple[torch.Tensor, tuple[Any, ...]]:
        """The top layer's state at each step, and the final state of each stack, which a later call may be given."""
        lower, *upper = state or (None, None)
        states, final = self.recurrent(x.chunk(self.inputs, dim=2) if self.inputs > 1 else x, lower, lengths)
        if self.upper is None:
            return states, (final,)
        states, top = self.upper(self.dropout(states), *upper, lengths)
        return states, (final, top)


def _latched(scores: Any, is_open: Any, lengths: torch.Tensor) -> Any:
    """Each row's scores at the last step where the latch was open. Until it first opens, they pass through."""
    passes = is_open | (is_open.cumsum(1) < 1)
    if isinstance(scores, TracedArray):
        return sequences.last(sequences.held(scores[0], passes[0]))[None]
    steps = torch.arange(scores.shape[1])
    return scores[torch.arange(len(scores)), (steps * (passes[..., 0].cpu() & (steps < lengths[:, None]))).amax(dim=1)]


def adversarial_change(x: torch.Tensor, loss_at: Callable[[torch.Tensor], torch.Tensor], most: float) -> torch.Tensor:
    """The change to each example's embeddings, up to this share of their size, that raises the loss fastest.

    Training against it (Miyato et al., 2017) keeps the model from relying on a single rare word.
    """
    size = x.norm(dim=(1, 2), keepdim=True)
    (slope,) = torch.autograd.grad(loss_at(x.requires_grad_()), x)
    return functional.normalize(slope, dim=(1, 2)) * size * most * torch.rand_like(size)  # type: ignore[arg-type]
