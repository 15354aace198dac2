"""What the forward and the backward scan have in common: the fields of a row, and the values at hand in each step."""

from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from grukit.cpu.codegen.ir import BYTES, Index, Pointer, Truth, Value, as_value, when
from grukit.cpu.codegen.target import Target
from grukit.cpu.codegen.vectors import Record, Width
from grukit.cpu.kernels.pointwise import Place, RowLoops, Writes
from grukit.cpu.kernels.row_block import RowBlock, SequenceView
from grukit.cpu.threads.cost_model import Workload
from grukit.cpu.threads.group import ThreadGroup
from grukit.equations.nodes import FRESH, Node, parameter
from grukit.equations.plan import Plan, plan_of
from grukit.equations.schedule import Phase, schedule
from grukit.equations.sizes import InputSize


@dataclass(frozen=True)
class States:
    """One array of (rows, size) for each of the cell's states."""

    arrays: Sequence[Pointer]
    row_stride: Index | tuple[int, ...]  # a tuple has one for each array
    given: Sequence[Truth] | None = None  # one that is not given counts as zeros

    def at(self, index: int, row: Index) -> Pointer:
        stride = self.row_stride[index] if isinstance(self.row_stride, tuple) else self.row_stride
        return self.arrays[index] + row * stride


@dataclass(frozen=True)
class ScanInputs:
    """What one direction's scan is given, besides its sequences."""

    block: RowBlock
    constants: Pointer  # the hoisted values
    initial: States
    started: Truth = True  # whether a state precedes the first step
    started_rows: Pointer | None = None  # or that for each row, as a number, with the row stride of `initial`
    mask: Pointer | None = None  # (rows, `Sizes.mask`)
    saved: Pointer | None = None  # (frames, saved width); a pointer to i16 holds them as bfloat16
    saved_stride: Index = 0  # 0 sends all frames to one place, when no activations are to be saved
    batch: Index = 0
    band: Index = 1  # as in `RowBlock.frame_number`
    odd_call: Truth = False  # true at every other call of a stream, which is one step on one thread


class ScanKernel:
    """A plan at given sizes, with the layout of its work area. Constructing one emits no code."""

    def __init__(self, plan: Plan, input_size: InputSize, hidden_size: int, element: str, target: Target) -> None:
        """The scan follows `self.plan`, which is the plan of the same equations at these sizes.

        Several inputs lie side by side in each frame of x, at `sizes.offsets`.
        """
        self.plan = plan = plan_of(plan.equations, input_size, hidden_size)
        self.sizes, self.target = plan.sizes, target
        self.width = Width.fitting(hidden_size, element, target)  # values of every size use its number of lanes
        self.input_width = self.fitting(sum(self.sizes.inputs))
        self.output_width = self.width_of(plan.states[0])
        self.row, self.frame = Record(self.width), Record(self.width)  # for each row of a block, and frame of a chunk
        # A chunk holds a copy of each frame of x, up to the end of the last input that a matrix multiplies.
        self._offsets = dict(zip(plan.inputs, self.sizes.offsets, strict=True))
        operands = [each.args[0] for each in plan.products if each.args[0] in self._offsets]
        self._copied = self.fitting(max((self._offsets[each] + self.sizes(each) for each in operands), default=1))
        self.frame.add("x", self._copied.size)
        self.constants = Record(self.width)
        for node in plan.hoisted:
            self.constants.add(node, self.sizes(node))
        for node in plan.states:
            self.row.add(node, self.sizes(node))

    def fitting(self, size: int) -> Width:
        return Width.fitting(size, self.width.element, self.target)

    def width_of(self, node: Node) -> Width:
        return self.width.sized(self.sizes(node))

    def block_rows(self, matrix: str) -> Width:
        """The rows of one block of a matrix. A matrix that is not block diagonal is a single block."""
        return self.width.sized(self.sizes.shapes[matrix][0] // self.sizes.blocks[matrix])

    @property
    def matrix_pieces(self) -> int:
        """The most pieces that a matrix has, when each piece is a vector's worth of the rows of one block."""
        return max((blocks * self.block_rows(each).vectors for each, blocks in self.sizes.blocks.items()), default=1)

    def loops(self, phases: Sequence[Phase], record: Record, placed: Collection[Node] = ()) -> RowLoops:
        return RowLoops(self.width, phases, record, placed, self.sizes)

    def in_frame(self, operand: Node) -> int:
        """The offset of an operand in a frame's record. Any operand but an input gets a field if it has none yet."""
        if operand in self._offsets:
            return self.frame["x"] + self._offsets[operand]
        return self.frame.add(operand, self.sizes(operand))

    def gather_inputs(
        self, group: ThreadGroup, block: RowBlock, span: tuple[Index, Index], x: SequenceView, frames: Pointer
    ) -> None:
        gather(group, block, span, self._copied, x, frames + self.frame["x"], self.frame.stride)

    def input_places(self, frame: Pointer) -> dict[Node, Place]:
        """Where each input lies in a frame of x, or of its gradient."""
        return {node: Place(frame + offset, exact=True) for node, offset in self._offsets.items()}

    @property
    def workload(self) -> Workload:
        return Workload(
            recurrent_weights=self.padded_weights(self.plan.step_products),
            other_weights=self.padded_weights(self.plan.input_products),
            units=self.width.padded,
            phases=len(self.plan.step_operands),
            frame_bytes=self.frame.stride * BYTES[self.width.element],
        )

    def padded_weights(self, products: Sequence[Node]) -> int:
        return sum(self.block_rows(each.value).padded * self.sizes.columns(each.value) for each in products)

    def saved_offsets(self) -> tuple[dict[Node, int], int]:
        """The offset of each saved activation within a frame, which is not padded, and the size of that frame."""
        offsets, size = {}, 0
        for node in sorted(self.plan.backward.saved, key=lambda each: self.sizes(each) == 1):
            offsets[node] = size
            size += self.sizes(node)
        return offsets, size

    def saved_places(self, given: ScanInputs, slot: Index, step: Index) -> dict[Node, Place]:
        if given.saved is None:
            return {}
        frame = given.saved + given.block.frame_number(slot, step, given.batch, given.band) * given.saved_stride
        return {
            node: Place(frame + at, True, is_gate=node.op == "sigmoid") for node, at in self.saved_offsets()[0].items()
        }

    def available(self, given: ScanInputs, x: SequenceView, slot: Index, step: Index) -> dict[Node, Place | Value]:
        """Where to find the values of `plan.available` for one frame."""
        block = given.block
        places: dict[Node, Place | Value] = dict(self.fields(self.constants, given.constants, self.plan.hoisted))
        places |= self.input_places(block.at(x, slot, step))
        if FRESH in self.plan.nodes:
            started = given.started
            if given.started_rows is not None:
                started = given.started_rows[block.row(slot) * given.initial.row_stride] != 0
            fresh = ((step == 0) & (started == 0)) | block.restarts(slot, step)
            places[FRESH] = as_value(fresh).to(self.width.element)
        if given.mask is not None:
            places |= dict.fromkeys(self.sizes.masks, Place(given.mask + block.row(slot) * self.sizes.mask, exact=True))
        return places

    @staticmethod
    def fields(record: Record, pointer: Pointer, nodes: Sequence[Node]) -> dict[Node, Place]:
        return {node: Place(pointer + record[node]) for node in nodes}

    def clear(self, record: Pointer, field: Node) -> None:
        self.width.sized(self.width_of(field).padded).clear(record + self.row[field])

    def load_states(self, states: States, row: Index, record: Pointer, fields: Sequence[Node]) -> None:
        for index, node in enumerate(fields):
            self.clear(record, node)
            with when(True if states.given is None else states.given[index]):
                self.width_of(node).copy(states.at(index, row), record + self.row[node])

    def store_states(self, states: States, row: Index, record: Pointer, fields: Sequence[Node]) -> None:
        for index, node in enumerate(fields):
            with when(True if states.given is None else states.given[index]):
                self.width_of(node).copy(record + self.row[node], states.at(index, row))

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
            self.loops(phases, Record(self.width)).run(results[0][1].pointer, places, results)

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
