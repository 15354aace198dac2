"""How a cell's symbols are stacked into a layer's tensors, and what they start from."""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

from grukit.equations import CellError, Equations
from grukit.equations.sizes import InputSize
from grukit.graph.torch_keys import TORCH_GATES, TORCH_PREFIXES

STATISTICS = ("running_mean", "running_var")
OF_NORMS = ("norm_gain", "norm_shift", *STATISTICS)


class Group(NamedTuple):
    """One tensor, which stacks symbols of one shape along its first axis."""

    name: str
    symbols: tuple[str, ...]
    start: Literal["uniform", "glorot", "orthogonal", "ones", "zeros"]

    def bounds(self, shape: Sequence[int], hidden: int) -> tuple[float, float]:
        """The range of the first values of a symbol of this shape. An orthogonal matrix has none."""
        if self.start in ("ones", "zeros"):
            return (float(self.start == "ones"),) * 2
        bound = math.sqrt(6 / sum(shape)) if self.start == "glorot" else 1 / math.sqrt(hidden)
        return -bound, bound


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


def shapes_of(equations: Equations, input_size: InputSize, hidden_size: int) -> dict[str, tuple[int, ...]]:
    """The shape of each trained parameter, and of each running statistic of batch norm."""
    shapes = equations.shapes(input_size, hidden_size)
    for norm in equations.batch_norms:
        shapes |= dict.fromkeys((norm.mean, norm.variance), shapes[norm.gain])
    return shapes
