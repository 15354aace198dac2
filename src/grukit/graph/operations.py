"""The operations of a graph, and the rule that gives the types of their results. Each checks itself when it is made."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import numpy as np

from grukit.equations import Node
from grukit.equations.nodes import POINTWISE, node, ordered
from grukit.equations.traced_cell import MAX_NODES
from grukit.errors import ModelError
from grukit.graph.layers import Activation, Embedding, LayerNorm, Linear, RecurrentStack, check_weights

MAX_SPAN = 2**20  # of a window, a stride or a padding

Shape = tuple[int, ...]


class Clock(NamedTuple):
    """How many frames a value has, given the steps of the model's input."""

    rate: int = 1
    extra: int = 0

    def length(self, steps: int) -> int:
        return max(0, (steps + self.extra) // self.rate) if steps else 0

    def __str__(self) -> str:
        steps = f"time {self.extra:+}" if self.extra else "time"
        return steps if self.rate == 1 else f"({steps}) // {self.rate}"


class ValueType(NamedTuple):
    """Each row of a batch has one frame of this shape or, with a clock, a sequence of them."""

    shape: Shape
    clock: Clock | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def _require(holds: object, message: str) -> None:
    if not holds:
        raise ModelError(message)


def _whole(numbers: Sequence[object], lowest: int) -> bool:
    return all(type(each) is int and lowest <= each <= MAX_SPAN for each in numbers)


@dataclass(frozen=True, eq=False)
class Constant:
    array: np.ndarray
    trainable: bool = False

    def __post_init__(self) -> None:
        check_weights("a constant", self.array.reshape(-1)[:1], (None,))


@dataclass(frozen=True, eq=False)
class Gather:
    """All movement of data within a frame. `index` counts through the operands' frames, flattened and joined."""

    index: np.ndarray  # in the shape of the result; -1 gives zero

    def __post_init__(self) -> None:
        valid = isinstance(self.index, np.ndarray) and self.index.dtype.kind == "i" and self.index.size
        _require(valid and self.index.min() >= -1, "a gather needs at least one index, each a whole number from -1 on")


@dataclass(frozen=True)
class Pointwise:
    """An expression in which `state(i)` stands for operand i. The operands' frames broadcast as NumPy's arrays do."""

    expression: Node

    def __post_init__(self) -> None:
        nodes = ordered([self.expression])
        _require(len(nodes) <= MAX_NODES, f"an expression may have at most {MAX_NODES} operations")
        for each in nodes:
            _require(each.op in (*POINTWISE, "state", "constant"), f"{each.op} is not a pointwise operation")

    def __reduce__(self) -> tuple[Any, ...]:
        return _unpickled_pointwise, (listed([self.expression])[0],)  # equal nodes must become one object again


Listing = tuple[tuple[str, tuple[int, ...], Any], ...]  # each an operation, the places of its arguments, and its value


def listed(roots: Sequence[Node]) -> tuple[Listing, tuple[int, ...]]:
    """Expressions as plain data, and the places of their results."""
    index = {each: place for place, each in enumerate(ordered(roots))}
    listing = tuple((each.op, tuple(index[arg] for arg in each.args), each.value) for each in index)
    return listing, tuple(index[each] for each in roots)


def _unpickled_pointwise(listing: Listing) -> Pointwise:
    nodes: list[Node] = []
    for op, args, value in listing:
        nodes.append(node(op, *(nodes[each] for each in args), value=value))
    return Pointwise(nodes[-1])


@dataclass(frozen=True)
class Reduce:
    """Over some axes of the frame, which stay with the size 1."""

    kind: Literal["sum", "max"]
    axes: tuple[int, ...]

    def __post_init__(self) -> None:
        _require(self.kind in ("sum", "max"), f"a reduction is a sum or a max, not {self.kind!r:.40}")
        _require(_whole(self.axes, 0) and len(set(self.axes)) == len(self.axes), f"{self.axes} are not distinct axes")


@dataclass(frozen=True, eq=False)
class Convolution:
    """Over the axes before the last, which holds the channels. With no such axes it is a grouped linear layer."""

    weight: np.ndarray  # (outputs, *kernel, inputs / groups)
    bias: np.ndarray | None = None
    groups: int = 1
    strides: tuple[int, ...] = ()
    dilations: tuple[int, ...] = ()
    pads: tuple[tuple[int, int], ...] = ()  # zeros before and after, added after spreading; negative ones crop
    spreads: tuple[int, ...] = ()  # the input's positions lie this far apart, with zeros between: a transposed stride
    fixed: bool = False  # a transform, such as Fourier's: it is not trained, and stays float32 in every precision

    def __post_init__(self) -> None:
        check_weights("a convolution's weight", self.weight, (None,) * max(2, np.ndim(self.weight)))
        if self.bias is not None:
            check_weights("a convolution's bias", self.bias, self.weight.shape[:1])
        settings = self.strides, self.dilations, self.pads, self.spreads
        _require(all(len(each) == len(self.kernel) for each in settings), "a convolution needs settings for each axis")
        positive = _whole((self.groups, *self.strides, *self.dilations, *self.spreads), 1)
        pads = all(len(pair) == 2 and _whole(pair, -MAX_SPAN) for pair in self.pads)
        _require(positive and pads, f"a convolution's groups, strides and dilations run from 1 to {MAX_SPAN:,}")
        _require(len(self.weight) % self.groups == 0, f"{len(self.weight)} outputs do not make {self.groups} groups")

    @property
    def kernel(self) -> Shape:
        return self.weight.shape[1:-1]

    def positions(self, given: Shape) -> Shape:
        axes = zip(given, self.kernel, self.strides, self.dilations, self.pads, self.spreads, strict=True)
        return tuple(
            ((size - 1) * spread + sum(pads) - (taps - 1) * dilation) // stride + 1
            for size, taps, stride, dilation, pads, spread in axes
        )


@dataclass(frozen=True, eq=False)
class Scan:
    """A stack of recurrent layers, along time or along the frame's axis before the last. Earlier axes are rows.

    The operands are the cell's inputs, then the mask if `masked`, then each initial state if `given_state`. The
    results are the output and each final state. A state is (*rows, layers × directions, size).
    """

    stack: RecurrentStack
    along_time: bool = True
    masked: bool = False  # a step whose mask is zero keeps the states, and its output is the first of them
    given_state: bool = False


@dataclass(frozen=True)
class Window:
    """Frame t of the result stacks the frames t·stride + k·dilation - before of the operand, for each tap k."""

    taps: int = 1
    dilation: int = 1
    stride: int = 1
    before: int = 0  # frames of `fill` at each end of the row; negative counts crop it
    after: int = 0
    fill: float = 0.0

    def __post_init__(self) -> None:
        valid = _whole((self.taps, self.dilation, self.stride), 1) and _whole((self.before, self.after), -MAX_SPAN)
        _require(valid and self.span <= MAX_SPAN, f"a window along time spans from 1 to {MAX_SPAN:,} frames")

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    @property
    def changes_nothing(self) -> bool:
        return self.taps == self.stride == 1 and self.before == self.after == 0


@dataclass(frozen=True)
class Accumulate:
    """The sum or maximum of the frames so far."""

    kind: Literal["sum", "max"]

    def __post_init__(self) -> None:
        _require(self.kind in ("sum", "max"), f"a running reduction is a sum or a max, not {self.kind!r:.40}")


@dataclass(frozen=True)
class Last:
    """A row's last frame, or zeros if it has none."""

    fewest: int = 0  # frames that a row of a call must have, because the source selects steps by their place

    def __post_init__(self) -> None:
        _require(type(self.fewest) is int and self.fewest >= 0, f"a row cannot have {self.fewest!r:.40} frames")


@dataclass(frozen=True)
class Reverse:
    """A row's frames, last first."""


@dataclass(frozen=True)
class Attend:
    """softmax(query · key + bias) over the keys' time, times the values.

    The operands are the query and key, (*heads, size), the value, (*heads, its size), and optionally the bias of each
    key, ().
    """

    causal: bool = False  # frame t of the query sees the keys up to t


Operation = (
    Constant | Gather | Pointwise | Activation | Reduce | LayerNorm | Linear | Convolution | Embedding
    | Scan | Window | Accumulate | Last | Reverse | Attend
)  # fmt: skip


def only_moves(operation: Operation) -> bool:
    """Whether each number of the result is one of an operand's, or zero. Tokens stay valid through such operations."""
    return isinstance(operation, Gather | Reverse) or (isinstance(operation, Window) and not operation.fill)


def result_types(operation: Operation, operands: Sequence[ValueType]) -> list[ValueType]:
    """Raises a ModelError if the operands do not suit the operation."""
    shapes = [each.shape for each in operands]
    match operation:
        case Constant(array):
            _require(not operands, "a constant has no operands")
            return [ValueType(array.shape)]
        case Gather(index):
            size = sum(each.size for each in operands)
            _require(operands and index.max() < size, f"the index {index.max()} lies outside {size} values")
            return [ValueType(index.shape, _shared_clock(operands))]
        case Pointwise(expression):
            used = [each.value for each in ordered([expression]) if each.op == "state"]
            _require(operands and all(each in range(len(operands)) for each in used), "an operand is missing")
            try:
                return [ValueType(np.broadcast_shapes(*shapes), _shared_clock(operands))]
            except ValueError as error:
                raise ModelError(f"the frames {shapes} cannot be combined: {error}") from None
        case Scan():
            return _scan_types(operation, operands)
        case Attend(causal):
            _require(len(operands) in (3, 4) and all(each.clock for each in operands[1:]), "keys must be a sequence")
            query, key, value, *bias = shapes
            fits = query and value and query == key and key[:-1] == value[:-1] and bias in ([], [()])
            _require(fits, f"the frames {shapes} do not make a query, a key, a value and a bias")
            _require(operands[0].clock or not causal, "causal attention needs a sequence of queries")
            _shared_clock(operands[1:])
            return [ValueType(value, operands[0].clock)]
    _require(len(operands) == 1, f"it takes one operand, not {len(operands)}")
    return [_unary_type(operation, *operands[0])]


def _unary_type(operation: Operation, shape: Shape, clock: Clock | None) -> ValueType:
    match operation:
        case Activation():
            _require(shape or not operation.name.endswith("softmax"), "a softmax needs an axis")
        case Reduce(_, axes):
            _require(max(axes, default=-1) < len(shape), f"a frame of {shape} lacks the axes {axes}")
            shape = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
        case Linear() | LayerNorm():
            _require(shape[-1:] == (operation.input_size,), f"it takes {operation.input_size} features, not {shape}")
            shape = (*shape[:-1], operation.output_size)
        case Embedding():
            shape = (*shape, operation.output_size)
        case Convolution(weight, _, groups):
            rows, channels = len(shape) - weight.ndim + 1, groups * weight.shape[-1]
            _require(rows >= 0 and shape[-1] == channels, f"it takes {channels} channels last, not a frame of {shape}")
            shape = (*shape[:rows], *operation.positions(shape[rows:-1]), len(weight))
        case _ if clock is None:
            raise ModelError("it works along time, but its operand has no time axis")
        case Window(taps, _, stride, before, after):
            extra = clock.extra + clock.rate * (before + after - operation.span + stride)
            shape, clock = (taps, *shape), Clock(clock.rate * stride, extra)
            _require(max(clock.rate, abs(extra)) <= MAX_SPAN, f"windows together span at most {MAX_SPAN:,} frames")
        case Last():
            clock = None
    return ValueType(shape, clock)


def _scan_types(scan: Scan, operands: Sequence[ValueType]) -> list[ValueType]:
    stack = scan.stack
    _require(operands and len(operands[0].shape) >= 2 - scan.along_time, "its input has too few axes")
    leading = operands[0].shape[:-1]
    rows = leading if scan.along_time else leading[:-1]
    states = [(*rows, len(stack.weights), size) for size in stack.state_sizes]
    stepped = [(*leading, size) for size in stack.input_sizes] + [leading] * scan.masked
    wanted, given = stepped + states * scan.given_state, [each.shape for each in operands]
    _require(given == wanted, f"it takes frames of {wanted}, not {given}")
    clock = _shared_clock(operands)
    if scan.along_time:
        timed = [each.clock is not None for each in operands]
        _require(timed[0] and not any(timed[len(stepped) :]), "its input must have a time axis, and its state none")
    finals = [ValueType(shape, None if scan.along_time else clock) for shape in states]
    return [ValueType((*leading, stack.output_size), clock), *finals]


def _shared_clock(operands: Sequence[ValueType]) -> Clock | None:
    clocks = {each.clock for each in operands if each.clock}
    _require(len(clocks) < 2, f"its operands differ in length: {' and '.join(sorted(map(str, clocks)))}")
    return next(iter(clocks), None)
