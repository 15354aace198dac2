"""The layers that the tasks build their models from."""

import json
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

from grukit import nn
from grukit.cells import CELLS
from grukit.equations import Equations
from grukit.errors import ArgumentError, RunError
from grukit.tasks.settings import OwnCell, as_cell

GRUD = "grud"  # the cell for gaps, which takes values, whether each was observed, and the time since it last was
TORCH_GRU = "torch-gru"  # this cell name builds the same model on torch.nn.GRU, to measure against


class TorchGRU(torch.nn.GRU):
    """torch.nn.GRU with the call shape of grukit's layers."""

    backend = "torch.nn.GRU"

    def forward(self, x: torch.Tensor, hx: Any = None, lengths: Any = None) -> Any:  # type: ignore[override]
        if lengths is None:
            return super().forward(x, hx)
        packed = pack_padded_sequence(x, torch.as_tensor(lengths).cpu(), self.batch_first, enforce_sorted=False)
        output, state = super().forward(packed, hx)
        return pad_packed_sequence(output, self.batch_first, total_length=x.shape[int(self.batch_first)])[0], state

    def step(self, x: torch.Tensor, state: Any = None) -> Any:
        output, state = super().forward(x.unsqueeze(int(self.batch_first)), state)
        return output.squeeze(int(self.batch_first)), state


class Dropout(torch.nn.Dropout):
    """Dropout that draws 16 random bits for each value.

    On a CPU, torch's own draws a double for each value, which can take as long as the recurrent layer itself.
    """

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        if not (self.training and self.p) or x.device.type != "cpu":
            return super().forward(x)
        bits = torch.empty(-(-x.numel() // 4), dtype=torch.int64).random_(-(2**63), None)
        draws = bits.view(torch.int16)[: x.numel()].view(x.shape)
        dropped = round(self.p * 2**16)
        return x * draws.to(x.dtype).ge_(dropped - 2**15).mul_(2**16 / (2**16 - dropped))


def recurrent(cell: Any, input_size: Any, hidden: int, layers: int = 1, dropout: float = 0.0, **options: Any) -> Any:
    """Make recurrent layers of a cell, as `Settings.cell` gives it: by name, or as a user's own.

    `dropout` acts between the layers, and `options` are those of `nn.Recurrent`.

    Example:
        layer = tasks.recurrent(settings.cell, 2, settings.hidden, settings.layers, batch_first=True)
    """
    options["dropout"] = dropout if layers > 1 else 0.0
    if (cell := check_cell(cell)) == GRUD and not isinstance(input_size, tuple):
        raise ArgumentError("GRU-D is for numbers with gaps, in classify, tag and regress: choose another cell")
    if not isinstance(cell, OwnCell):
        return {**nn.LAYERS, TORCH_GRU: TorchGRU}[cell](input_size, hidden, layers, **options)
    try:
        equations = Equations.from_data(json.loads(cell.equations))
    except (ValueError, RecursionError) as error:
        raise RunError(f"the stored equations of the cell {cell} are damaged ({error}). Train again.") from error
    return nn.Recurrent(equations, input_size, hidden, layers, **options)


def check_cell(given: Any) -> str | OwnCell:
    """Return a cell in the form that the settings hold, and refuse a name that is unknown."""
    names = [name for name, each in CELLS.items() if len(each.inputs) == 1 or name == GRUD]
    if isinstance(cell := as_cell(given), str) and cell not in (*names, TORCH_GRU):
        raise ArgumentError(f"there is no cell {given!r}: choose from {', '.join(names)} or {TORCH_GRU}")
    return cell


def map_state(change: Callable[[torch.Tensor], torch.Tensor], state: Any) -> Any:
    """Apply a function to a layer's state, or to each in a tuple such as an LSTM's. None stays None."""
    if isinstance(state, tuple):
        return tuple(map_state(change, each) for each in state)
    return None if state is None else change(state)


def count_parameters(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())
