"""What the forward and the backward scan have in common: the fields of a row, and the values at hand in each step."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from grukit.cpu.codegen.ir import BYTES, Index, Pointer, Truth, Value, as_value, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Record, Width
from grukit.cpu.kernels.pointwise import Place, RowLoops, Writes
from grukit.cpu.kernels.row_block import RowBlock, SequenceView
from grukit.cpu.threads.cost_model import Workload
from grukit.cpu.threads.group import ThreadGroup
from grukit.equations.nodes import FRESH, MASK, Node, parameter
from grukit.equations.plan import Plan
from grukit.equations.schedule import schedule


@dataclass(frozen=True)
class States:
    """One array of (rows, hidden) for each of the cell's states."""

    arrays: Sequence[Pointer]
    row_stride: Index
    given: Sequence[Truth] | None = None  # one that is not given counts as zeros

    def at(self, index: int, row: Index) -> Pointer:
        return self.arrays[index] + row * self.row_stride


@dataclass(frozen=True)
class ScanInputs:
    """What one direction's scan is given, besides its sequences."""

    block: RowBlock
    constants: Pointer  # the hoisted values
    initial: States
    started: Truth = True  # whether a state precedes the first step
    started_rows: Pointer | None = None  # or that for each row, as a number, with the row stride of `initial`
    mask: Pointer | None = None  # (rows, hidden)
    saved: Pointer | None = None  # (frames, saved width)
    saved_stride: Index = 0  # 0 sends all frames to one place, when no activations are to be saved
    batch: Index = 0
    band: Index = 1  # as in `RowBlock.frame_number`
    odd_call: Truth = False  # true at every other call of a stream, which is one step on one thread


class Scan:
    """A plan at given sizes, with the layout of its work area. Constructing one emits no code."""

    def __init__(self, plan: Plan, input_size: int, hidden_size: int, element: str, target: Target) -> None:
        self.plan, self.target = plan, target
        self.width = Width.fitting(hidden_size, element, target)
        self.input_width = Width.fitting(input_size, element, target)
        self.row, self.frame = Record(self.width), Record(self.width)  # for each row of a block, and frame of a chunk
        self.frame.add("x", input_size)
        self.constants = Record(self.width)
        for node in plan.hoisted:
            self.constants.add(node, hidden_size)
        for node in plan.states:
            self.row.add(node, hidden_size)

    @property
    def workload(self) -> Workload:
        of_input, units = len(self.plan.input_products), self.width.padded
        return Workload(
            recurrent_weights=(len(self.plan.products) - of_input) * self.width.size * units,
            other_weights=of_input * self.input_width.size * units,
            units=units,
            phases=len(self.plan.operands),
            frame_bytes=self.frame.stride * BYTES[self.width.element],
        )

    def saved_offsets(self) -> tuple[dict[Node, int], int]:
        """The offset of each saved activation within a frame, which is not padded, and the size of that frame."""
        backward, offsets, size = self.plan.backward, {}, 0
        for node in sorted(backward.saved, key=backward.uniform.__contains__):
            offsets[node] = size
            size += 1 if node in backward.uniform else self.width.size
        return offsets, size

    def saved_places(self, given: ScanInputs, slot: Index, step: Index) -> dict[Node, Place]:
        if given.saved is None:
            return {}
        frame = given.saved + given.block.frame_number(slot, step, given.batch, given.band) * given.saved_stride
        single = self.plan.backward.uniform
        return {node: Place(frame + at, True, node in single) for node, at in self.saved_offsets()[0].items()}

    def available(self, given: ScanInputs, slot: Index, step: Index) -> dict[Node, Place | Value]:
        block = given.block
        places: dict[Node, Place | Value] = dict(self.fields(self.constants, given.constants, self.plan.hoisted))
        if FRESH in self.plan.nodes:
            started = given.started
            if given.started_rows is not None:
                started = given.started_rows[block.row(slot) * given.initial.row_stride] != 0
            fresh = ((step == 0) & (started == 0)) | block.restarts(slot, step)
            places[FRESH] = as_value(fresh).to(self.width.element)
        if given.mask is not None:
            places[MASK] = Place(given.mask + block.row(slot) * self.width.size, exact=True)
        return places

    @staticmethod
    def fields(record: Record, pointer: Pointer, nodes: Sequence[Node]) -> dict[Node, Place]:
        return {node: Place(pointer + record[node]) for node in nodes}

    def clear(self, record: Pointer, field: Node) -> None:
        self.width.sized(self.width.padded).clear(record + self.row[field])

    def load_states(self, states: States, row: Index, record: Pointer, fields: Sequence[Node]) -> None:
        for index, node in enumerate(fields):
            self.clear(record, node)
            with when(True if states.given is None else states.given[index]):
                self.width.copy(states.at(index, row), record + self.row[node])

    def store_states(self, states: States, row: Index, record: Pointer, fields: Sequence[Node]) -> None:
        for index, node in enumerate(fields):
            with when(True if states.given is None else states.given[index]):
                self.width.copy(record + self.row[node], states.at(index, row))

    def restart(self, block: RowBlock, slot: Index, step: Index, record: Pointer, fields: Sequence[Node]) -> None:
        """Zero these fields if a reset comes before `step`."""
        if block.resets is not None:
            with when(block.restarts(slot, step)):
                for node in fields:
                    self.clear(record, node)

    def on_parameters(self, vectors: Mapping[str, Pointer], more: Mapping[Node, Place], results: Writes) -> None:
        """Compute, outside the time loop, pointwise functions of the parameter vectors and of `more`."""
        places = {parameter(symbol): Place(vectors[symbol], exact=True) for symbol in self.plan.equations.vectors}
        places |= more
        if results:
            phases = schedule(places, [node for node, _ in results])
            RowLoops(self.width, phases, Record(self.width)).run(results[0][1].pointer, places, results)

    def hoist(self, vectors: Mapping[str, Pointer], constants: Pointer) -> None:
        self.on_parameters(vectors, {}, list(self.fields(self.constants, constants, self.plan.hoisted).items()))


def gather(
    group: ThreadGroup,
    block: RowBlock,
    span: tuple[Index, Index],
    width: Width,
    source: SequenceView,
    to: Pointer,
    stride: int,
) -> None:
    """Copy the block's frames of these steps into a chunk's records, which lie `stride` apart."""
    with group.share(block.count) as share, block.each_frame(*span, share) as (slot, step, frame):
        width.copy(block.at(source, slot, step), to + frame * stride)
