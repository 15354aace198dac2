"""A model as plain data: the hub of every conversion. It checks itself when it is made."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property
from typing import Literal, NamedTuple

from grukit.errors import ModelError
from grukit.graph.layers import Embedding, RecurrentStack
from grukit.graph.metadata import Metadata
from grukit.graph.operations import (
    Clock,
    Last,
    Operation,
    Scan,
    Shape,
    ValueType,
    Window,
    only_moves,
    result_types,
)

MAX_GRAPH_NODES = 10_000
MAX_PORTS = 256  # inputs, and outputs
MAX_AXES = 12  # of a frame
MAX_FRAME_VALUES = 2**24  # in one frame of one value
MAX_WORKING_VALUES = 2**26  # in one frame of all values together, with what windows remember

Axes = tuple[int | Literal["batch", "time"], ...]


@dataclass(frozen=True)
class Port:
    """An input or output, under the source's name. `axes` is its shape there; the sizes among them are the frame's."""

    name: str
    value: int
    axes: Axes
    integer: bool = False  # an input of whole numbers, such as tokens
    merged: bool = False  # The source has time and the axis after it as one, so a frame is a hop of its steps.
    short: int = 0  # the steps that the last hop of a merged output lacks
    longest: int | None = None  # the most frames of an input that the model's tables of positions hold

    def __post_init__(self) -> None:
        sizes = all(type(size) is int and size >= 1 for size in self.shape)
        if not sizes or max(self.axes.count("batch"), self.axes.count("time")) > 1:
            raise ModelError(f"{self.name!r:.80} has the axes {self.axes!r:.80}: only batch and time may be free")
        after_time = self.axes[self.axes.index("time") + 1 :][:1] if "time" in self.axes else ()
        if (self.merged and after_time in ((), ("batch",), (1,))) or not 0 <= self.short < self.hop:
            raise ModelError(f"{self.name!r:.80} has no hop of several steps after its time axis, {self.axes!r:.80}")

    @property
    def hop(self) -> int:
        """The source's steps in one frame."""
        return int(self.axes[self.axes.index("time") + 1]) if self.merged else 1

    @property
    def source_axes(self) -> Axes:
        after_time = self.axes.index("time") + 1 if self.merged else len(self.axes)
        return self.axes[:after_time] + self.axes[after_time + 1 :]

    def source_shape(self, frames: int, batch: int) -> Shape:
        free = {"time": frames * self.hop, "batch": batch}
        return tuple(free[each] if isinstance(each, str) else each for each in self.source_axes)

    @cached_property
    def shape(self) -> Shape:
        return tuple(size for size in self.axes if size not in ("batch", "time"))

    @property
    def time_first(self) -> list[int]:
        """The order of its axes that puts time first, then the batch, and then the frame."""
        return sorted(range(len(self.axes)), key=lambda axis: {"time": 0, "batch": 1}.get(str(self.axes[axis]), 2))

    @property
    def type(self) -> ValueType:
        """As an input."""
        return ValueType(self.shape, Clock() if "time" in self.axes else None)


class StateOutput(NamedTuple):
    """An output of the source that only rearranges final states, such as `h[-1]`, or that is one number."""

    name: str
    axes: Axes
    places: tuple[int, ...]  # of its frame's numbers among a row's final states, in order and flat; -1 for the fill
    fill: float = 0.0


@dataclass(frozen=True)
class GraphNode:
    operation: Operation
    operands: tuple[int, ...]
    name: str = ""  # the source's, for messages and for `load_layers`

    def __str__(self) -> str:
        kind = type(self.operation).__name__
        return f"{kind} {self.name!r:.80}" if self.name else kind


@dataclass(frozen=True, eq=False)
class Graph:
    """Values are numbered in order: the inputs, then the results of each node."""

    inputs: tuple[Port, ...]
    nodes: tuple[GraphNode, ...]
    outputs: tuple[Port, ...]
    carries: tuple[tuple[str, str], ...] = ()  # each an output, and the input that it feeds in the next call
    lengths: str | None = None  # the name under which the source takes the rows' lengths
    # The source's input and output, or None, for each state of each scan along time. Only without carries.
    state_names: tuple[tuple[str | None, str | None], ...] = ()
    state_outputs: tuple[StateOutput, ...] = ()  # Only without carries, too.
    metadata: Metadata = field(default_factory=Metadata)
    types: tuple[ValueType, ...] = field(init=False, repr=False)  # of each value
    results: tuple[range, ...] = field(init=False, repr=False)  # the values of each node

    def __post_init__(self) -> None:
        if len(self.nodes) > MAX_GRAPH_NODES or max(len(self.inputs), len(self.outputs)) > MAX_PORTS:
            raise ModelError(f"a model may have {MAX_GRAPH_NODES:,} operations, and {MAX_PORTS} inputs and outputs")
        if [port.value for port in self.inputs] != list(range(len(self.inputs))):
            raise ModelError("the inputs must be the first values, in order")
        types, results, memory = [port.type for port in self.inputs], [], WorkingMemory()
        for port in self.inputs:
            memory.add(f"the input {port.name!r:.80}", port.type)
        for node in self.nodes:
            if not all(type(each) is int and 0 <= each < len(types) for each in node.operands):
                raise ModelError(f"{node} refers to a value that no earlier operation gives")
            new = memory.checked_types(node, [types[each] for each in node.operands])
            results.append(range(len(types), len(types) + len(new)))
            types += new
        object.__setattr__(self, "types", tuple(types))
        object.__setattr__(self, "results", tuple(results))
        self._check_ports()
        self._check_carries()
        self._check_state_outputs()
        _ = self.tokens

    def _check_ports(self) -> None:
        inputs = [port.name for port in self.inputs] + [self.lengths] * (self.lengths is not None)
        for names in (inputs, [port.name for port in self.outputs]):
            if len(set(names)) != len(names):
                raise ModelError(f"inputs, and outputs, need names of their own, not {names!r:.200}")
        for port in self.outputs:
            if port.value not in range(len(self.types)):
                raise ModelError(f"no operation gives the output {port.name!r:.80}")
            shape, clock = self.types[port.value]
            if port.shape != shape or ("time" in port.axes) != (clock is not None) or port.integer:
                raise ModelError(f"the output {port.name!r:.80} has frames of {shape}, which do not suit {port.axes}")
        if len({port.hop for port in self.inputs if "time" in port.axes}) > 1:
            raise ModelError("the inputs with a time axis must all have the same hop")
        if self.batched and (bare := [port.name for port in self.outputs if "batch" not in port.axes]):
            raise ModelError(f"the output {bare[0]!r:.80} has no batch axis: the rows of a batch cannot be combined")
        if not self.free_inputs or not self.free_outputs:
            raise ModelError("a model needs an input and an output, besides those that are carried")

    def _check_carries(self) -> None:
        inputs, outputs = ({port.name: port for port in ports} for ports in (self.inputs, self.outputs))
        for output, target in self.carries:
            if output not in outputs or target not in inputs:
                raise ModelError(
                    f"cannot carry {output!r:.80} to {target!r:.80}: "
                    f"the outputs are {list(outputs)!r:.300}, and the inputs {list(inputs)!r:.300}"
                )
            source, port = outputs[output], inputs[target]
            if source.shape != port.shape or "time" in (*source.axes, *port.axes) or port.integer:
                raise ModelError(
                    f"cannot carry {output!r:.80} {source.axes} to {target!r:.80} {port.axes}: "
                    "both must be real numbers of one shape, without a time axis"
                )
        scans = [node.operation for node in self.nodes if isinstance(node.operation, Scan)]
        states = sum(len(scan.stack.state_sizes) for scan in scans if scan.along_time)
        if self.state_names and (self.carries or len(self.state_names) != states):
            raise ModelError(
                f"{len(self.state_names)} names do not suit the {states} state(s) of a model without carries"
            )
        if len({target for _, target in self.carries}) != len(self.carries):
            raise ModelError("two outputs cannot be carried to one input")

    def _check_state_outputs(self) -> None:
        scans = [results for node, results in self if isinstance(node.operation, Scan) and node.operation.along_time]
        size = sum(self.types[each].size for results in scans for each in results[1:])
        for name, axes, places, _ in self.state_outputs:
            fits = "time" not in axes and Port(name, 0, axes).type.size == len(places)
            fits = fits and ("batch" in axes or max(places) < 0)
            if self.carries or not fits or len(axes) > MAX_AXES + 1 or not all(-1 <= each < size for each in places):
                raise ModelError(f"the output {name!r:.80} does not suit the final states of a model without carries")

    def __iter__(self) -> Iterator[tuple[GraphNode, range]]:
        """Each node, with its results."""
        return zip(self.nodes, self.results, strict=True)

    @property
    def timed(self) -> bool:
        """Whether an input has a time axis. If none has, the graph is one step."""
        return any("time" in port.axes for port in self.inputs)

    @property
    def batched(self) -> bool:
        return any("batch" in port.axes for port in self.inputs)

    @property
    def free_inputs(self) -> tuple[Port, ...]:
        """Those that are not carried."""
        return tuple(port for port in self.inputs if all(port.name != target for _, target in self.carries))

    @property
    def free_outputs(self) -> tuple[Port, ...]:
        return tuple(port for port in self.outputs if all(port.name != output for output, _ in self.carries))

    @property
    def batch_first(self) -> bool:
        """Whether the first input starts with the batch axis."""
        return self.free_inputs[0].axes[:1] == ("batch",)

    @property
    def recurrent(self) -> tuple[RecurrentStack, ...]:
        return tuple(node.operation.stack for node in self.nodes if isinstance(node.operation, Scan))

    @cached_property
    def used_values(self) -> set[int]:
        """Those that a node reads, or that are outputs."""
        return {each for node in self.nodes for each in node.operands} | {port.value for port in self.outputs}

    @cached_property
    def selections(self) -> tuple[GraphNode, ...]:
        """The nodes that need more than one frame in each row."""
        return tuple(node for node in self.nodes if isinstance(node.operation, Last) and node.operation.fewest > 1)

    @cached_property
    def tokens(self) -> dict[str, int]:
        """For each input that reaches an embedding unchanged, how many tokens all its embeddings know."""
        known: dict[int, int] = {}
        for node, results in reversed(list(self)):
            count = len(node.operation.weight) if isinstance(node.operation, Embedding) else known.get(results[0])
            if count is None:
                continue
            if isinstance(node.operation, Embedding) or only_moves(node.operation):
                known |= {each: min(count, known.get(each, count)) for each in node.operands}
        for port in self.inputs:
            if port.value in known and not port.integer:
                raise ModelError(f"the input {port.name!r:.80} reaches an embedding, so it must hold whole numbers")
        return {port.name: known[port.value] for port in self.inputs if port.value in known}


class WorkingMemory:
    """Counts the values of one frame, and refuses a graph as soon as it is past the limits."""

    def __init__(self) -> None:
        self._values = 0

    def add(self, name: str, value: ValueType, frames: int = 1) -> None:
        if len(value.shape) > MAX_AXES or min(value.shape, default=1) < 1 or value.size > MAX_FRAME_VALUES:
            raise ModelError(
                f"{name} has frames of {value.shape}, but a frame holds 1 to {MAX_FRAME_VALUES:,} values "
                f"in at most {MAX_AXES} axes"
            )
        self._values += frames * value.size
        if self._values > MAX_WORKING_VALUES:
            raise ModelError(f"at {name}, one frame needs more than {4 * MAX_WORKING_VALUES >> 20} MiB of memory")

    def checked_types(self, node: GraphNode, operands: list[ValueType]) -> list[ValueType]:
        try:
            types = result_types(node.operation, operands)
        except ModelError as error:
            raise ModelError(f"{node} is not valid: {error}") from None
        for each in types:
            frames = math.ceil(node.operation.span / node.operation.taps) if isinstance(node.operation, Window) else 1
            self.add(str(node), each, frames)
        return types
