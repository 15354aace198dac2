"""A layer's tensors: how they compare with those of torch's layers, their first values, and freezing them."""

from collections.abc import Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from grukit import cells
from grukit.arrays.library import by_symbol
from grukit.arrays.weights import Group, groups_of
from grukit.equations import Equations
from grukit.errors import ArgumentError
from grukit.graph import Recurrence
from grukit.graph.torch_keys import OPTIONS_PREFIX, TORCH_GATES

# The cells that torch has too, by the name of its function.
TORCH_CELLS: dict[str, tuple[Any, dict[str, str]]] = {
    "gru": (cells.gru, {}),
    "lstm": (cells.lstm, {}),
    "rnn_tanh": (cells.rnn, {}),
    "rnn_relu": (cells.rnn, {"activation": "relu"}),
}
SHOWN_BY_WEIGHTS = ("bias", "layer_norm", "blocks", "proj_size")  # options that change a layer's keys or shapes


def torch_function(recurrence: Recurrence) -> str | None:
    """The name of torch's function that takes these weights and computes the same, whatever the cell is called."""
    if (
        recurrence.reverse not in ((False,), (False, True))
        or recurrence.equations.blocks > 1
        or len(recurrence.sizes.inputs) > 1
    ):
        return None
    return _torch_functions().get((recurrence.equations.updates, recurrence.layout))


def is_projected_lstm(equations: Equations) -> bool:
    """Whether these are the equations of `torch.nn.LSTM` with `proj_size`."""
    options = {name: value for name, value in equations.options if name in ("bias", "proj_size")}
    if equations.name != "lstm" or type(options.get("proj_size")) is not int or equations.blocks > 1:
        return False
    return equations.updates == cells.lstm.trace(**options).updates


@cache
def _torch_functions() -> dict[tuple[Any, ...], str]:
    found = {}
    for name, (cell, options) in TORCH_CELLS.items():
        for equations in (cell.trace(bias=bias, **options) for bias in (True, False)):
            found[equations.updates, tuple(group.symbols for group in groups_of(equations))] = name
    return found


def record_options(module: torch.nn.Module, equations: Equations, layer_options: dict[str, bool]) -> None:
    """Give the module a buffer whose name lists the options which leave no trace in the weights, if there are any.

    Any copy of its state dict then has that key too, and no layer with other options loads it silently. Its value means
    nothing, so the dict may be cast or averaged. A dict without such a key loads, as those of release 0.1.0 must.
    """
    options = {name: value for name, value in equations.options if name not in SHOWN_BY_WEIGHTS} | layer_options
    if not options and equations.name in TORCH_GATES and not _is_built_in(equations):
        options = {"cell": "custom"}  # a user's cell of the same name has torch's keys
    if options:
        listed = ",".join(f"{name}={value}" for name, value in sorted(options.items()))
        key = f"{OPTIONS_PREFIX}{listed})".replace(".", "_")  # a dot would start a submodule's name
        module.register_buffer(key, next(module.parameters()).new_zeros(()))
        module.register_load_state_dict_pre_hook(partial(_supply_key, key))


def _is_built_in(equations: Equations) -> bool:
    return equations.updates == cells.CELLS[equations.name].trace(**dict(equations.options)).updates


def clear_options(module: torch.nn.Module) -> None:
    """Zero the buffer of `record_options`, in which `to_empty` leaves any bits."""
    for name, buffer in module.named_buffers():
        if name.startswith(OPTIONS_PREFIX):
            buffer.zero_()


def _supply_key(key: str, module: torch.nn.Module, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    state_dict.setdefault(prefix + key, torch.zeros(()))


@torch.no_grad()
def initialise(array: Tensor, group: Group, equations: Equations, hidden: int) -> None:
    if array.is_meta:
        return
    if group.start == "orthogonal":  # in float32 on the CPU: there is no QR in 16 bits, or on every device
        blocks = equations.blocks if group.symbols[0] in equations.block_matrices else 1
        for block in array.unflatten(0, (len(group.symbols), blocks, -1)).unbind(1):
            drawn = torch.empty(block.flatten(0, 1).shape, dtype=torch.float32, device="cpu")
            block.copy_(torch.nn.init.orthogonal_(drawn).view(block.shape))
    else:  # as torch does it, draw for draw
        low, high = group.bounds((len(array) // len(group.symbols), *array.shape[1:]), hidden)
        array.uniform_(low, high) if low < high else array.fill_(low)
    views = by_symbol([group.symbols], [array])
    for symbol, low, high in equations.starts:
        if symbol in views:
            views[symbol].uniform_(low, high)


class Frozen(torch.nn.Module):
    """A parametrisation that takes some rows of a tensor from a buffer, which no optimiser can change."""

    rows: Tensor
    values: Tensor

    def __init__(self, array: Tensor, group: Group, symbols: Sequence[str]) -> None:
        super().__init__()
        rows = torch.tensor([each in symbols for each in group.symbols], device=array.device)
        self.register_buffer("rows", rows.repeat_interleave(len(array) // len(rows)).view(-1, *[1] * (array.dim() - 1)))
        self.register_buffer("values", array.detach().clone())

    def forward(self, array: Tensor) -> Tensor:
        return torch.where(self.rows, self.values, array)


def unfreeze(module: torch.nn.Module) -> None:
    """Remove each `Frozen` from a module, and leave the frozen values in its parameters."""
    for name, chain in list(getattr(module, "parametrizations", {}).items()):
        frozen = [isinstance(each, Frozen) for each in chain]
        if all(frozen):
            parametrize.remove_parametrizations(module, name)
        elif any(frozen):
            raise ArgumentError(f"{name} has another parametrisation too: use torch's remove_parametrizations")
