"""How a cell's symbols are stacked into a layer's tensors, and what they start from."""

import math
from collections.abc import Sequence
from functools import cache, partial
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parametrize

from grukit import cells
from grukit.equations import CellError, Equations
from grukit.errors import ArgumentError
from grukit.graph import Recurrence
from grukit.graph.torch_keys import OPTIONS_PREFIX, TORCH_GATES, TORCH_PREFIXES

# The cells that torch has too, by the name of its function.
TORCH_CELLS: dict[str, tuple[Any, dict[str, str]]] = {
    "gru": (cells.gru, {}),
    "lstm": (cells.lstm, {}),
    "rnn_tanh": (cells.rnn, {}),
    "rnn_relu": (cells.rnn, {"activation": "relu"}),
}
SHOWN_BY_WEIGHTS = ("bias", "layer_norm", "blocks", "proj_size")  # options that change a layer's keys or shapes
STATISTICS = ("running_mean", "running_var")
OF_NORMS = ("norm_gain", "norm_shift", *STATISTICS)


class Group(NamedTuple):
    """One tensor, which stacks symbols of one shape along its first axis."""

    name: str
    symbols: tuple[str, ...]
    start: Literal["uniform", "glorot", "orthogonal", "ones", "zeros"]


def groups_of(equations: Equations) -> tuple[Group, ...]:
    """The tensors of one direction. With batch norms the first is their matrices, and the last are the norms' own.

    Symbols are stacked by name, so that rearranging a cell's expressions does not scramble its checkpoints.
    """
    norms = sorted(equations.batch_norms)
    if len({norm.shift is None for norm in norms}) > 1:
        raise CellError(f"either all batch norms of {equations.name} have a shift, or none has")
    of_norms = [
        Group("norm_gain", tuple(norm.gain for norm in norms), "ones"),
        Group("norm_shift", tuple(norm.shift for norm in norms if norm.shift), "zeros"),
        Group(STATISTICS[0], tuple(norm.mean for norm in norms), "zeros"),
        Group(STATISTICS[1], tuple(norm.variance for norm in norms), "ones"),
    ]
    groups = [Group("weight_norm_x", tuple(norm.matrix for norm in norms), "glorot")]
    left = set(equations.symbols) - {symbol for group in groups + of_norms for symbol in group.symbols}
    for name, prefix in TORCH_PREFIXES.items() if not norms else ():
        symbols = tuple(prefix + gate for gate in TORCH_GATES.get(equations.name, ""))
        kind = {"W_": equations.input_matrices, "U_": equations.recurrent_matrices}.get(prefix, equations.biases)
        if set(symbols) <= set(kind):
            groups.append(Group(name, symbols, "uniform"))
            left -= set(symbols)
    if equations.name == "lstm" and "W_hr" in left and "W_hr" in equations.recurrent_matrices:
        groups.append(Group("weight_hr", ("W_hr",), "uniform"))
        left.remove("W_hr")
    # Where symbols may differ in shape, each has a tensor of its own.
    stacks = equations.has_one_size and len(equations.block_matrices) in (0, len(equations.recurrent_matrices))
    for group in (
        Group("weight_x", equations.input_matrices, "glorot"),
        Group("weight_h", equations.recurrent_matrices, "orthogonal"),
        Group("bias", equations.biases, "uniform"),
        Group("gain", equations.gains, "ones"),
        Group("vector", equations.vectors, "uniform"),
    ):
        symbols = tuple(sorted(left.intersection(group.symbols)))
        kind_name = group.name.partition("_")[0]
        apart = [Group(f"{kind_name}_{symbol}", (symbol,), group.start) for symbol in symbols]
        groups += [group._replace(symbols=symbols)] if stacks else apart
        left -= set(group.symbols)
    return tuple(group for group in groups + of_norms if group.symbols)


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


def by_symbol(layout: Sequence[Sequence[str]], arrays: Sequence[Tensor]) -> dict[str, Tensor]:
    """Views of the arrays. They are slices, since the outputs of `chunk` may not be changed in place."""
    views: dict[str, Tensor] = {}
    for symbols, array in zip(layout, arrays, strict=True):
        size = array.shape[0] // len(symbols)
        views |= {symbol: array[index * size : (index + 1) * size] for index, symbol in enumerate(symbols)}
    return views


@torch.no_grad()
def initialise(array: Tensor, group: Group, equations: Equations, hidden: int) -> None:
    if array.is_meta:
        return
    if group.start == "uniform":  # as torch does it, draw for draw
        array.uniform_(-1 / math.sqrt(hidden), 1 / math.sqrt(hidden))
    elif group.start == "glorot":
        bound = math.sqrt(6 / (array.shape[1] + array.shape[0] // len(group.symbols)))
        array.uniform_(-bound, bound)
    elif group.start == "orthogonal":  # in float32 on the CPU: there is no QR in 16 bits, or on every device
        blocks = equations.blocks if group.symbols[0] in equations.block_matrices else 1
        for block in array.unflatten(0, (len(group.symbols), blocks, -1)).unbind(1):
            drawn = torch.empty(block.flatten(0, 1).shape, dtype=torch.float32, device="cpu")
            block.copy_(torch.nn.init.orthogonal_(drawn).view(block.shape))
    else:
        array.fill_(group.start == "ones")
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
