"""A Scan or Loop node whose body is a cell, read back into equations. This is how a cell without a native node returns.

The body says everything, so nothing is taken on trust. The input products stand before the loop, and are read with it.
"""

import operator
from collections.abc import Callable, Mapping, MutableMapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto

from grukit.equations import Node
from grukit.equations.nodes import (
    FRESH,
    ONE,
    POINTWISE,
    ZERO,
    evaluate,
    input_node,
    lift,
    node,
    parameter,
    rebuilt,
    state,
)
from grukit.equations.traced_cell import ARITIES, MAX_NODES
from grukit.errors import CellError, ModelError
from grukit.formats.common.foreign_weights import float_weights
from grukit.formats.onnx.onnx_file import OnnxFile
from grukit.formats.onnx.operators.indexing import concatenated
from grukit.formats.onnx.operators.recurrent import scanned
from grukit.formats.onnx.symbolic.along_time import applied, sliced
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.formats.onnx.translation.cell_sizes import stack_of
from grukit.graph import Accumulate, Last, RecurrentStack, Weights
from grukit.graph.onnx.loops import VALID


def _reciprocal(a: Node) -> Node:
    """The export spells a sigmoid out where its logarithm is taken."""
    spelled = a.op == "add" and a.args[1] is ONE and a.args[0].op == "exp" and a.args[0].args[0].op == "neg"
    return node("sigmoid", a.args[0].args[0].args[0]) if spelled else 1 / a


def _where(condition: Node, a: Node, b: Node) -> Node:
    positive = condition.op == "less" and condition.args[0] is ZERO
    return node("where", condition.args[1] if positive else condition, a, b)


_FUNCTIONS: dict[str, Callable[..., Node]] = {
    "Greater": operator.gt,
    "LessOrEqual": operator.le,
    "GreaterOrEqual": operator.ge,
}
_FUNCTIONS |= {"Reciprocal": _reciprocal, "Where": _where}
_POINTWISE = {op.capitalize(): op for op in POINTWISE}
_IN_CELLS = {*_FUNCTIONS, *_POINTWISE, "Identity", "Expand", "Cast", "MatMul", "ReduceMean"}


class _InBlocks(NamedTuple):
    """A value whose features are reshaped to (blocks, 1, size), around a product with a block-diagonal matrix."""

    value: Node
    blocks: int
    size: int


class NoCellError(ModelError):
    def __init__(self, reason: str) -> None:
        super().__init__(
            f"a Scan or Loop is not supported unless it is a recurrent cell, and {reason}: export one step with its "
            "state as an input and an output, or save the torch module with grukit.save"
        )


class _Direction(NamedTuple):
    stack: RecurrentStack
    inputs: tuple[str, ...]
    lengths: str
    starts: list[OnnxTensor]  # each (rows, size); empty for a fresh start
    finals: Sequence[str]
    output: str


class CellLoops:
    """Reads the loops of one file. A loop backwards joins the like one forwards before it, as a bidirectional layer."""

    def __init__(self, b: TensorBuilder, file: OnnxFile) -> None:
        self._b, self._file = b, file
        self._nodes = list(file.model.graph.node)
        self._places = {name: place for place, each in enumerate(self._nodes) for name in each.output}
        self._forward: _Direction | None = None

    def results(self, loop: NodeProto, values: MutableMapping[str, Any]) -> list[Any]:
        try:
            if running := _running_maximum(self._b, loop, values):
                return running
            self._add(_LoopReading(self._file, self._nodes, self._places, loop, values).direction(), values)
        except ModelError:
            raise
        except (CellError, AttributeError, LookupError, TypeError, ValueError) as error:  # A body may hold anything.
            raise NoCellError(f"its body does not make equations ({error!s:.200})") from error
        return [values.get(name) for name in loop.output]

    def _add(self, own: _Direction, values: MutableMapping[str, Any]) -> None:
        b, other, directions = self._b, self._forward, [own]
        self._forward = own if own.stack.reverse == (False,) else None
        stack = own.stack
        if other and stack.reverse == (True,) and _alike(own, other):
            directions = [other, own]
            stack = replace(other.stack, weights=other.stack.weights + stack.weights, reverse=(False, True))

        if own.lengths:  # Those count from the first step, so the output is flipped only after it is masked.
            stack = replace(stack, flip_output=False)

        def joined(parts: Sequence[OnnxTensor]) -> OnnxTensor:
            return b.moved(lambda *frames: np.stack(frames), ((), *parts[0].axes), *parts)

        starts = [joined(parts) for parts in zip(*(each.starts for each in directions), strict=True)]
        x = concatenated(b, [values[name] for name in own.inputs], 2)
        y, *finals = scanned(b, stack, x, values[own.lengths] if own.lengths else None, starts)
        for index, each in enumerate(directions):
            output = b.moved(lambda frame, index=index: np.split(frame, len(directions), -1)[index], y.axes, y)
            if each.stack.flip_output and not stack.flip_output:
                output = sliced(b, output, 0, -1, -(2**62), -1)
            values[each.output] = output
            for name, final in zip(each.finals, finals, strict=False):
                values[name] = b.moved(operator.itemgetter(index), final.axes[1:], final)


def _running_maximum(b: TensorBuilder, loop: NodeProto, values: Mapping[str, Any]) -> list[OnnxTensor] | None:
    """The results of a Scan that is no cell, but the largest value so far, which ONNX has no operator for."""
    settings = {each.name: each for each in loop.attribute}
    if loop.op_type != "Scan" or settings.keys() != {"body", "num_scan_inputs"} or len(loop.input) != 2:
        return None
    body, (start, x) = settings["body"].g, (values[name] for name in loop.input)
    (largest, *copies), names = body.node, [each.name for each in body.input]
    outputs = [[each.name] for each in body.output]
    copied = [list(each.output) for each in copies if (each.op_type, each.input) == ("Identity", largest.output)]
    if (largest.op_type, sorted(largest.input), len(outputs)) != ("Max", sorted(names), 2) or copied != outputs:
        return None
    if start.number != -np.inf or not x.is_time(0):
        return None
    running = applied(b, Accumulate("max"), x, 0)
    return [b.squeezed(applied(b, Last(), running, 0), [0]), running]


def _alike(a: _Direction, b: _Direction) -> bool:
    return (
        len(
            {
                (each.stack.equations, (*each.stack.shapes(0).values(),), each.inputs, each.lengths, len(each.starts))
                for each in (a, b)
            }
        )
        == 1
    )


class _LoopReading:
    def __init__(
        self,
        file: OnnxFile,
        nodes: list[NodeProto],
        places: Mapping[str, int],
        loop: NodeProto,
        values: Mapping[str, Any],
    ) -> None:
        self._file, self._nodes, self._places, self._loop, self._values = file, nodes, places, loop, values
        self._known: dict[str, Any] = {}  # by name: a node of the equations, or a stored array
        self._weights: Weights = {}
        self._symbols: dict[str, str] = {}
        self._blocks: dict[str, int] = {}  # of each block-diagonal matrix

    def direction(self) -> _Direction:
        loop, body = self._loop, next((each.g for each in self._loop.attribute if each.name == "body"), GraphProto())
        carried, sequences, reverse = self._of_scan(body) if loop.op_type == "Scan" else self._of_loop(body)
        starts = [self._values[name] for name in loop.input[2 * (loop.op_type == "Loop") :][: len(carried)]]
        if len(loop.output) != len(carried) + 1 or any(each.rank != 2 for each in starts):
            raise NoCellError("it does not have states of the shape (batch, size) and one sequence of outputs")
        lengths = {name: found for name in sequences.values() if (found := self._lengths_of(name))}
        inputs = self._read_input_products({name for name in sequences.values() if name not in lengths})
        x = inputs[0]
        steps = self._values[loop.input[0]] if loop.op_type == "Loop" else None
        if (
            not all(self._is_like(name, x) for name in inputs)
            or len(lengths) > 1
            or (steps and not (steps.is_known and steps.frame.ravel().tolist() == [self._values[x].shape[0]]))
        ):
            raise NoCellError("it does not take each step of one sequence")
        self._known |= {inner: VALID if outer in lengths else self._known[outer] for inner, outer in sequences.items()}
        self._known |= {name: state(index) for index, name in enumerate(carried)}
        self._known |= {each.name: self._file.array(each) for each in body.initializer}
        for each in body.node:
            self._read(each)
        *updates, output = (self._operand(each.name) for each in body.output[-len(carried) - 1 :])
        if lengths:  # Past its length, a row keeps its states and gives zeros.
            kept = [*map(state, range(len(carried))), ZERO]
            if any(
                new.op != "where" or new.args[::2] != (VALID, old)
                for new, old in zip([*updates, output], kept, strict=True)
            ):
                raise NoCellError("it does something else than stop at each row's length")
            *updates, output = (each.args[1] for each in (*updates, output))
        if output is not updates[0]:
            raise NoCellError("its output is not its first state")
        sizes = [self._values[name].frame.shape[2] for name in inputs], [each.frame.shape[1] for each in starts]
        if updates[-1] is ZERO and len(updates) > 1 and starts[-1].shape[1] == 1:  # the flag of a fresh start
            flag = starts.pop()
            updates = evaluate(updates[:-1], {state(len(starts)): FRESH if flag.number else ZERO}, rebuilt)
            if flag.number == 1 and all(each.number == 0 for each in starts):
                starts = []
            elif flag.number != 0:
                raise NoCellError("an input decides which rows start afresh")
        stack = stack_of(updates, self._weights, self._blocks, *sizes)
        # A Loop goes forwards through reversed sequences, so its own output is last step first.
        stack = replace(stack, reverse=(reverse,), flip_output=reverse and loop.op_type == "Loop")
        return _Direction(stack, inputs, "".join(lengths.values()), starts, loop.output[:-1], loop.output[-1])

    def _of_scan(self, body: GraphProto) -> tuple[list[str], dict[str, str], bool]:
        """The body's names for the states, the sequence behind each of its frames, and whether they go backwards."""
        settings = {each.name: list(each.ints) or [each.i] for each in self._loop.attribute}
        count, names = settings["num_scan_inputs"][0], [each.name for each in body.input]
        directions = {each for side in ("input", "output") for each in settings.get(f"scan_{side}_directions", [0])}
        axes = [each for side in ("input", "output") for each in settings.get(f"scan_{side}_axes", [])]
        if len(directions) > 1 or any(axes) or not len(names) == len(self._loop.input) > count > 0:
            raise NoCellError("it does not go through all its sequences along their first axis and in one direction")
        return names[:-count], dict(zip(names[-count:], self._loop.input[-count:], strict=True)), 1 in directions

    def _of_loop(self, body: GraphProto) -> tuple[list[str], dict[str, str], bool]:
        names = [each.name for each in body.input]
        step, running, carried = names[0], names[1], names[2:]
        goes_on = [
            list(each.input) for each in body.node if each.op_type == "Identity" and body.output[0].name in each.output
        ]
        condition = self._values[self._loop.input[1]].number if self._loop.input[1] else 1
        if condition != 1 or (goes_on or [[body.output[0].name]]) != [[running]]:
            raise NoCellError("it may stop early")
        gathers = [each for each in body.node if each.op_type == "Gather" and each.input[1] == step]
        sequences = {each.output[0]: each.input[0] for each in gathers if not self._file.attributes(each).get("axis")}
        turned = {inner: source for inner, outer in sequences.items() if (source := self._reversal_of(outer))}
        if not sequences or len(turned) not in (0, len(sequences)):
            raise NoCellError("it does not go through its sequences in one direction")
        self._known[running] = ONE
        return carried, turned or sequences, bool(turned)

    def _producer(self, name: str, kind: str) -> NodeProto | None:
        found = self._nodes[self._places[name]] if name in self._places else None
        return found if found and found.op_type == kind and not found.domain else None

    def _reversal_of(self, name: str) -> str | None:
        if (source := self._producer(name, "Slice")) and len(source.input) == 5:
            start, end, axis, step = (self._values[each].number for each in source.input[1:])
            return source.input[0] if (start, axis, step) == (-1, 0, -1) and (end or 0) < -(2**31) else None
        return None

    def _lengths_of(self, name: str) -> str | None:
        """The lengths, if this sequence is 1 for each step before a row's length."""
        less = (cast := self._producer(name, "Cast")) and self._producer(cast.input[0], "Less")
        if less and (lengths := self._producer(less.input[1], "Unsqueeze")):
            steps, rows = (self._values[each] for each in less.input)
            if (
                isinstance(steps.frame, np.ndarray)
                and steps.rank == 3
                and rows.shape[1:] == (1,)
                and steps.shape[1:] == (1, 1)
            ):
                counts = (
                    steps.slope == 1 and not steps.frame.any()
                    if steps.axes[0]
                    else (steps.frame.ravel() == np.arange(steps.shape[0])).all()
                )
                return lengths.input[0] if counts else None
        return None

    def _read_input_products(self, frontier: set[str]) -> tuple[str, ...]:
        """Go back from the sequences, last node first, and return the cell's inputs.

        That ends when all come from one input through products, or when no more nodes can be part of a cell.
        """
        taken: list[NodeProto] = []
        while (
            len(frontier) > 1
            or not taken
            or any(each.op_type != "MatMul" for each in taken if frontier & set(each.input))
        ):
            latest = max(filter(self._sources, frontier), key=self._places.__getitem__, default=None)
            if latest is None or len(taken) > MAX_NODES:
                break
            taken.append(self._nodes[self._places[latest]])
            frontier = (frontier - {latest}) | self._sources(latest)
        inputs = tuple(sorted(sorted(frontier), key=lambda name: -self._values[name].frame.shape[-1]))  # flags last
        self._known |= {name: input_node(index) for index, name in enumerate(inputs)}
        for each in reversed(taken):
            self._read(each)
        return inputs

    def _sources(self, name: str) -> set[str]:
        """The sequences from which a cell could compute this one frame by frame, if it could."""
        made = self._nodes[self._places[name]] if name in self._places else None
        if not made or made.op_type not in _IN_CELLS:
            return set()
        operands = made.input[:1] if made.op_type == "Expand" else made.input
        sources = {each for each in operands if not self._values[each].is_stored}
        return sources if all(self._is_like(each, name) for each in sources) else set()

    def _is_like(self, name: str, other: str) -> bool:
        """Whether both are sequences of the same steps and rows."""
        a, b = self._values[name], self._values[other]
        return bool(a.rank == b.rank == 3 and (a.axes, a.shape[:2]) == (b.axes, b.shape[:2]))

    def _read(self, source: NodeProto) -> None:
        kind, inputs, result = source.op_type, source.input, source.output[0]
        if result in self._known or kind == "Shape":  # A shape only serves an Expand, which the equations imply.
            return
        attributes = self._file.attributes(source) if not source.domain else None
        if attributes is None:
            raise NoCellError(f"{kind:.80} has no place in a cell")
        if kind == "Constant" and "value" in attributes:
            self._known[result] = self._file.array(source.attribute[0].t)
        elif kind in ("Identity", "Expand") or (
            kind == "Cast" and attributes["to"] in (TensorProto.FLOAT, TensorProto.DOUBLE)
        ):
            self._known[result] = self._value(inputs[0])
        elif kind == "Reshape" or (kind == "MatMul" and isinstance(self._value(inputs[0]), _InBlocks)):
            self._known[result] = self._in_blocks(source)
        elif kind == "MatMul" and isinstance(matrix := self._value(inputs[1]), np.ndarray):
            operand = self._operand(inputs[0])
            symbol = self._symbol(
                "W" if operand.op == "input" else "U", inputs[1], float_weights(inputs[1], matrix.T, None, None)
            )
            self._known[result] = node("product", operand, value=symbol)
        elif (
            kind == "ReduceMean"
            and attributes.get("keepdims", 1)
            and list(self._value(inputs[1]) if inputs[1:] else attributes["axes"]) == [-1]
        ):
            self._known[result] = node("mean", self._operand(inputs[0]))
        elif kind in _FUNCTIONS:
            self._known[result] = _FUNCTIONS[kind](*map(self._operand, inputs))
        elif kind in _POINTWISE and len(inputs) == ARITIES[_POINTWISE[kind]]:
            self._known[result] = node(_POINTWISE[kind], *map(self._operand, inputs))
        else:
            raise NoCellError(f"this use of {kind:.80} has no place in a cell")

    def _in_blocks(self, source: NodeProto) -> _InBlocks | Node:
        """One of the three nodes of a block-diagonal product."""
        given, stored = map(self._value, source.input)
        if source.op_type == "MatMul":
            blocks = float_weights(source.input[1], stored, given.blocks, given.size, None)
            symbol = self._symbol("U", source.input[1], blocks.swapaxes(1, 2).reshape(-1, given.size))
            self._blocks[symbol] = given.blocks
            return _InBlocks(node("product", given.value, value=symbol), given.blocks, blocks.shape[2])
        match given, stored.tolist():
            case Node(), [0, count, 1, size] if min(count, size) > 0:
                return _InBlocks(given, count, size)
            case _InBlocks(value, count, size), [0, joined] if joined == count * size:
                return value
        raise NoCellError("this use of Reshape has no place in a cell")

    def _value(self, name: str) -> Any:
        if name in self._known:
            return self._known[name]
        if not (outer := self._values.get(name)) or not outer.is_stored:
            raise NoCellError(f"its body reads {name!r:.80}, which is neither a step of a sequence nor stored")
        return outer.frame

    def _operand(self, name: str) -> Node:
        value = self._value(name)
        if isinstance(value, Node):
            return value
        if not value.ndim:
            return lift(float(value.item()))
        if value.size != value.shape[-1]:
            raise NoCellError(f"its stored {name!r:.80} differs between the rows")
        return parameter(self._symbol("v", name, float_weights(name, value.reshape(-1), None)))

    def _symbol(self, stem: str, name: str, array: np.ndarray) -> str:
        symbol = self._symbols.setdefault(stem + name, f"{stem}_{len(self._symbols)}")
        self._weights[symbol] = array
        return symbol
