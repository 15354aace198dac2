"""One layer of a cell: a native recurrent node where its equations fit one, and else a Scan for each direction."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

from onnx import TensorProto

from grukit.equations import Equations, Node
from grukit.equations.nodes import evaluate, having, ordered
from grukit.equations.sizes import Sizes
from grukit.graph.onnx.loops import RESTART, VALID, ExportedLoop, loop
from grukit.graph.onnx.node_builder import END, NodeBuilder
from grukit.graph.onnx.standard_nodes import Standard, standard


class LayerValues(NamedTuple):
    """The names of what a layer is given. What it is not given is empty."""

    inputs: Sequence[str]  # each (time, batch, size)
    weights: Sequence[str]  # as `LayerLowering.operands` gives them
    states: Sequence[str] = ()  # each (directions, batch, size)
    fresh: str = ""  # (batch, 1): 1 where the states stand for none. Without it, only missing states do
    lengths: str = ""  # (batch,) int64
    mask: str = ""  # (time, batch, 1): a step with 0 keeps the states, and its output is the first of them
    resets: str = ""  # (time, batch, 1)
    dropout: str = ""  # (directions, batch, `Sizes.mask`)


@dataclass(frozen=True)
class LayerLowering:
    equations: Equations  # with batch norms folded
    sizes: Sizes
    reverse: tuple[bool, ...]
    needs_loop: bool  # The native nodes have no masks and no resets, and ONNX Runtime's have no float64.

    @cached_property
    def native(self) -> Standard | None:
        return None if self.needs_loop else standard(self.equations)

    def operands(self, weights: Sequence[Mapping[str, Any]], library: Any) -> list[Any]:
        """The weights of each direction, as the nodes take them. `library` is NumPy or torch."""
        if not self.native:
            return [self._transposed(symbol, own[symbol]) for own in weights for symbol in self.sizes.shapes]
        matrices = self.equations.input_matrices[0], self.equations.recurrent_matrices[0]
        zeros = [library.zeros_like(weights[0][symbol]) for symbol in matrices]
        blocks = (self.native.blocks(own, (zeros[0], zeros[1], zeros[0][:, 0])) for own in weights)
        directions = [[library.concatenate(part) for part in each] for each in blocks]
        return [library.stack(part) for part in zip(*directions, strict=True)]

    def _transposed(self, symbol: str, array: Any) -> Any:
        """A block-diagonal matrix becomes (blocks, columns, rows)."""
        if (blocks := self.sizes.blocks.get(symbol, 1)) > 1:
            return array.reshape(blocks, -1, array.shape[1]).swapaxes(1, 2)
        return array.T if array.ndim == 2 else array

    def emit(self, g: NodeBuilder, given: LayerValues) -> list[str]:
        """The output, (time, batch, directions × size), and then the final states."""
        if self.native:
            return self._node(g, self.native, given)
        outputs, *finals = zip(*(self._scan(g, index, given) for index in range(len(self.reverse))), strict=True)
        return [g.joined(outputs, 2), *(g.joined([g.Unsqueeze(each, [0]) for each in own], 0) for own in finals)]

    def _node(self, g: NodeBuilder, native: Standard, given: LayerValues) -> list[str]:
        hidden, lengths = self.sizes.states[0], given.lengths and g.Cast(given.lengths, to=TensorProto.INT32)
        inputs = [*given.inputs, *[*given.weights, ""][:3], lengths, *given.states]
        y, *finals = g.node(
            native.operator, inputs, 1 + len(self.sizes.states), **native.attributes(hidden, self.reverse)
        )
        if lengths and given.states:  # For a row without steps, ONNX Runtime returns zeros and not the given state.
            empty = g.Unsqueeze(g.Equal(given.lengths, 0), [1])
            finals = [g.Where(empty, *pair) for pair in zip(given.states, finals, strict=True)]
        if len(self.reverse) == 1:
            return [g.Squeeze(y, [1]), *finals]
        return [g.Reshape(g.Transpose(y, perm=[0, 2, 1, 3]), [0, 0, -1]), *finals]

    def _scan(self, g: NodeBuilder, direction: int, given: LayerValues) -> list[str]:
        reverse, flags = self.reverse[direction], self._flags(g, self.reverse[direction], given)
        plan = loop(self.equations, self.sizes, VALID in flags, RESTART in flags, holds=bool(given.mask))
        weights = dict(zip(self.sizes.shapes, given.weights[direction * len(self.sizes.shapes) :], strict=False))
        cell = _CellNodes(plan, self.sizes, weights)
        inputs = {each: given.inputs[each.value or 0] for each in self.equations.nodes if each.op == "input"}
        sequences = dict(zip(plan.ahead, cell.emit(g, plan.ahead, inputs, 2), strict=True)) | flags

        def filled(value: Any, size: int) -> str:
            return g.Expand(value, g.Concat(g.sizes(given.inputs[0], 1, 2), [size], axis=0))

        start = [g.Gather(each, direction) for each in given.states] or [
            filled(0.0, each) for each in self.sizes.states
        ]
        if self.equations.uses("fresh"):
            start.append(filled(given.fresh or float(not given.states), 1))
        body, roots = g.inner(), [*plan.updates, plan.output]
        known = {each: body.input(g.name("step"), g.real, [None, None]) for each in (*plan.carried, *sequences)}
        likes = [known[each] for each in (*plan.carried, plan.carried[0])]
        for mask in self.sizes.masks:
            known[mask] = g.Slice(g.Gather(given.dropout, direction), [0], [mask.value], [1])
        for root, value, like in zip(roots, cell.emit(body, roots, known, 1), likes, strict=True):
            body.output(
                g.name("next"), value if root in cell.by_row else body.Expand(value, body.Shape(like)), [None, None]
            )
        *finals, y = g.node(
            "Scan",
            [*start, *sequences.values()],
            len(roots),
            body=body.graph("step"),
            num_scan_inputs=len(sequences),
            scan_input_directions=[int(reverse)] * len(sequences),
            scan_output_directions=[int(reverse)],
        )
        return [y, *finals[: len(self.sizes.states)]]

    def _flags(self, g: NodeBuilder, reverse: bool, given: LayerValues) -> dict[Node, str]:
        """The loop's sequences that say which steps are valid, and which restart."""
        flags = {VALID: given.mask} if given.mask else {}
        if given.lengths:
            valid = g.Cast(g.valid_steps(given.inputs[0], given.lengths), to=g.real)
            flags[VALID] = g.Mul(valid, given.mask) if given.mask else valid
        if given.resets:
            resets = g.Mul(given.resets, flags[VALID]) if flags else given.resets
            # Going back, the boundary before a step is met after that step.
            flags[RESTART] = g.Slice(g.padded(resets, 3, 0, 0, 1), [1], [END], [0]) if reverse else resets
        return flags


class _CellNodes:
    """Emits the equations of one direction. `weights` names a value for each symbol, with matrices transposed."""

    def __init__(self, plan: ExportedLoop, sizes: Sizes, weights: Mapping[str, str]) -> None:
        roots, self._sizes, self._weights = [*plan.updates, plan.output], sizes, weights
        self._under_logarithm = any(each.op == "log" for each in ordered(roots))
        # The values that have an entry for each row. The others are vectors or numbers, which broadcast.
        self.by_row = having(roots, lambda each, args: each.op in ("input", "state", "mask") or any(args))

    def emit(self, g: NodeBuilder, roots: Sequence[Node], known: dict[Node, str], leading: int) -> list[str]:
        """The inputs and states have `leading` axes before their features."""
        return evaluate(roots, known, lambda each, args: self._node(g, each, args, leading * (each in self.by_row)))

    def _node(self, g: NodeBuilder, node: Node, args: list[str], leading: int) -> str:
        match node.op:
            case "parameter":
                return self._weights[node.value]
            case "sized":
                return g.Expand(args[0], [node.value])
            case "mean":
                return g.ReduceMean(args[0], [-1])
            case "product":
                return self._product(g, node.value, args[0] if leading else g.Expand(args[0], [1]), leading)
        return g.pointwise(node, args, self._under_logarithm)

    def _product(self, g: NodeBuilder, symbol: str, operand: str, leading: int) -> str:
        blocks, (rows, depth), kept = self._sizes.blocks[symbol], self._sizes.shapes[symbol], [0] * leading
        if blocks == 1:
            return g.MatMul(operand, self._weights[symbol])
        return g.Reshape(g.MatMul(g.Reshape(operand, [*kept, blocks, 1, depth]), self._weights[symbol]), [*kept, rows])
