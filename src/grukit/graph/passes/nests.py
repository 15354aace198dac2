"""Builds the loop nests of one frame. It picks each result's layout, and fuses pointwise work into its producer."""

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import pairwise, takewhile
from typing import Any, TypeVar

import numpy as np

from grukit.equations import Node
from grukit.equations.nodes import REDUCTIONS, evaluate, ordered, rebuilt, state
from grukit.graph.passes.steps import OFFSET_BITS, OFFSET_MASK, Buffer, Loop, Nest, Space, Step, View
from grukit.graph.quantization import bfloat16_bits, quantized
from grukit.graph.timing import Timing

COLUMNS = 16  # fill the widest vector. Layouts must not depend on the target, because a stream's state shows them
HEAVY_WEIGHTS = 16_384  # more than the nearest cache holds, so that reading them again costs more than copying operands
MOST_FUSED = 64  # operations in one nest, whose code would otherwise take long to compile
S = TypeVar("S", bound=Step)


def numbers_in(view: View) -> list[int]:
    """Those of the buffers that a view reads."""
    lowest, highest = int(view.min()) >> OFFSET_BITS, int(view.max()) >> OFFSET_BITS
    found = [highest] if lowest == highest else np.unique(view >> OFFSET_BITS).tolist()
    return [each for each in found if each >= 0]


def memory_order(view: View) -> list[int]:
    """The axes from the outermost in memory to the innermost, judged by the lines through the view's centre."""

    def stride(axis: int) -> float:
        line = view[tuple(slice(None) if each == axis else size // 2 for each, size in enumerate(view.shape))]
        middle = len(line) // 2
        near = line[max(middle - 8, 0) : middle + 8].tolist()
        own = [each for each in near if each >= 0 and each >> OFFSET_BITS == int(line[middle]) >> OFFSET_BITS]
        gaps = sorted(abs(after - before) for before, after in pairwise(own))
        return (gaps[(len(gaps) - 1) // 2] if gaps else 0) or math.inf

    return sorted(range(view.ndim), key=stride, reverse=True)


def _rows_and_columns(shape: Sequence[int]) -> tuple[int, int]:
    columns = 1
    for size in reversed(shape):
        if columns < COLUMNS:
            columns *= size
    return math.prod(shape) // columns, columns


class NestBuilder:
    """Steps go to the end of `steps`, and run at the ticks of `timing`."""

    def __init__(self, precision: str) -> None:
        self.buffers: list[Buffer] = []
        self.steps: list[Step] = []
        self.timing: Timing | None = None
        self._precision, self._count = precision, 0
        self._writers: dict[int, tuple[int, list[Step], Step]] = {}  # of each buffer: when, where and which
        self._expressions: dict[int, Node] = {}  # of the buffers that a nest fills in its own order

    def buffer(self, size: int, space: Space = "scratch", **fields: Any) -> Buffer:
        fields.setdefault("timing", self.timing)
        self.buffers.append(Buffer(len(self.buffers), size, space, **fields))
        return self.buffers[-1]

    def constant(self, array: Any) -> View:
        values = np.asarray(array, np.float32)
        return self.buffer(values.size, "constant", array=values.reshape(-1)).view.reshape(values.shape)

    def buffers_of(self, *views: View) -> list[Buffer]:
        return [self.buffers[each] for each in dict.fromkeys(each for view in views for each in numbers_in(view))]

    def add(self, step: S) -> S:
        self.steps.append(step)
        self._count += 1
        self._writers |= {each.number: (self._count, self.steps, step) for each in step.targets}
        return step

    @contextmanager
    def inside(self, body: list[Step]) -> Iterator[None]:
        outer = self.steps, self.timing
        self.steps, self.timing = body, None
        yield
        self.steps, self.timing = outer

    def add_loop(self, loop: Loop) -> None:
        """A loop joins an earlier one that it does not depend on, because each then hides the other's latency."""
        needed = set(loop.sources)
        for step in reversed(self.steps[-16:]):
            if isinstance(step, Loop):
                if (step.turns, step.timing) == (loop.turns, loop.timing) and needed.isdisjoint(step.targets):
                    self.steps.remove(step)
                    loop.body[:0] = step.body
                break
            if any(each.space == "state" for each in step.targets):
                break
            needed.update(step.sources)
        self.add(loop)

    def _nest(self, shape: tuple[int, int], **fields: Any) -> Nest:
        nest = self.add(Nest(shape, timing=self.timing, **fields))
        nest.reads = self.buffers_of(*nest.operands, *([] if nest.terms is None else [nest.terms]))
        return nest

    def _write(self, nest: Nest, expression: Node, target: View | None = None) -> View:
        """Give a nest another result: by default in a new buffer, in the nest's own order."""
        if target is None:
            buffer = self.buffer(math.prod(nest.shape))
            target, self._expressions[buffer.number] = buffer.view.reshape(nest.shape), expression
        buffer = self.buffers[int(target[0, 0]) >> OFFSET_BITS]
        nest.results.append((expression, target))
        nest.writes.append(buffer)
        self._writers[buffer.number] = (
            self._writers[nest.writes[0].number] if nest.writes[1:] else (self._count, self.steps, nest)
        )
        return target

    def _host(self, operands: Sequence[View]) -> tuple[Nest, np.ndarray, dict[int, Node]] | None:
        """The nest that gives the latest operand, if pointwise work on these can join it.

        With it come the place in that nest of each number, and the expressions of the operands that it computes.
        """
        sources = [numbers_in(each) for each in operands]
        writers = [self._writers[each] for found in sources for each in found if each in self._writers]
        *_, nest = max((each for each in writers if each[1] is self.steps), key=lambda each: each[0], default=[None])
        if not isinstance(nest, Nest) or nest.timing != self.timing or math.prod(nest.shape) != operands[0].size:
            return None
        mostly_empty_vectors = nest.shape[1] < COLUMNS // 2 <= nest.shape[0]
        if mostly_empty_vectors or len(nest.results) >= MOST_FUSED:
            return None
        own = {each.number for each in nest.writes}
        inner = [index for index, found in enumerate(sources) if own.intersection(found)]
        places = operands[inner[0]] & OFFSET_MASK
        for index in inner:
            (number, *others), view = sources[index], operands[index]
            if others or number not in self._expressions or (view != places + (number << OFFSET_BITS)).any():
                return None
        if np.bincount(places.reshape(-1)).max() > 1:
            return None
        return nest, places, {index: self._expressions[sources[index][0]] for index in inner}

    def _leading(self, operands: Sequence[View]) -> View:
        """The operand whose layout a result follows: the largest that is not constant."""
        varying = [each for each in operands if any(buffer.array is None for buffer in self.buffers_of(each))]
        return max(varying, key=np.size, default=np.array(-1))

    def pointwise(self, expression: Node, *given: View) -> View:
        """`state(i)` stands for operand i."""
        shape = np.broadcast_shapes(*(each.shape for each in given))
        operands = [np.broadcast_to(each, shape) for each in given]
        if operands and (host := self._host(operands)):
            nest, places, known = host
            for index, view in enumerate(operands):
                if index not in known:
                    nest.operands.append(_placed(view, places, nest.shape))
                    nest.reads += self.buffers_of(view)
                    known[index] = state(len(nest.operands))
            result = self._write(nest, substituted(expression, known))
            return np.asarray(result[0, 0] + places)
        order = memory_order(np.broadcast_to(self._leading(given), shape))
        arranged = [shape[axis] for axis in order]
        split = _rows_and_columns(arranged)
        nest = self._nest(split, operands=[each.transpose(order).reshape(split) for each in operands])
        result = self._write(nest, substituted(expression, {index: state(index + 1) for index in range(len(given))}))
        return result.reshape(arranged).transpose(np.argsort(order))

    def store(self, view: View, target: View) -> None:
        """Copy to a contiguous target, which the view must not read."""
        view = np.broadcast_to(view, target.shape)
        fresh = self.buffers_of(target)[0].space == "alias"  # other targets may have readers that come after the host
        if fresh and (host := self._host([view])):
            nest, places, known = host
            if (np.diff(placed := _placed(target, places, nest.shape)) == 1).all():
                self._write(nest, known[0], placed)
                return
        whole = (np.diff(view.reshape(-1)) == 1).all()
        split = (1, view.size) if whole else _rows_and_columns(view.shape)
        self._write(self._nest(split, operands=[view.reshape(split)]), state(1), target.reshape(split))

    def whole_buffer(self, view: View) -> Buffer | None:
        """The buffer of computed floats that holds just these numbers, in any order."""
        found = self.buffers_of(view)
        if len(found) != 1 or (buffer := found[0]).size != view.size or buffer.space not in ("scratch", "port"):
            return None
        once = view.min() >= 0 and np.bincount((view & OFFSET_MASK).reshape(-1)).max() == 1
        return buffer if once and not buffer.integer and buffer.timing == self.timing else None

    def packed(self, view: View) -> View:
        """The same numbers as all of one buffer, in the order in which they lie now."""
        return view if self.whole_buffer(view) else self.copied(view, memory_order(view))

    def copied(self, view: View, order: Sequence[int] | None = None) -> View:
        """In a new buffer, with its axes in this order."""
        order = range(view.ndim) if order is None else order
        arranged = view.transpose(order)
        target = self.buffer(view.size).view.reshape(arranged.shape)
        self.store(arranged, target)
        return target.transpose(np.argsort(order))

    def contiguous(self, view: View) -> Buffer:
        """A buffer that holds just these numbers, in their order."""
        buffer = self.whole_buffer(view)
        if buffer and (view.reshape(-1) == buffer.view).all():
            return buffer
        return self.buffers_of(self.copied(view))[0]

    def in_one_buffer(self, view: View) -> View:
        found = self.buffers_of(view)
        return view if len(found) == 1 and found[0].array is None else self.copied(view, memory_order(view))

    def product(self, terms: View, weights: np.ndarray, bias: np.ndarray | None = None, fixed: bool = False) -> View:
        """(rows, groups, depth) of one buffer, and (columns, depth), give (rows, columns)."""
        scales, precision = None, "float32" if fixed else self._precision
        if precision == "int8":
            weights, scales = quantized(weights)
        else:
            weights = bfloat16_bits(weights) if precision == "bfloat16" else weights.astype(np.float32, copy=False)
        used = (terms >= 0).any((0, 1))
        if used.any() and not used.all():
            terms, weights = terms[..., used], weights[:, used]
        # The rows of a transposed convolution are mostly zeros, which a copy would turn into work.
        few_rows = weights.size >= HEAVY_WEIGHTS and len(terms) <= COLUMNS and np.mean(terms >= 0) > 0.5
        if not used.any() or (few_rows and np.ptp(terms - terms[:, :1, :1], axis=0).any()):
            terms = self.copied(terms)  # so that all rows are alike, and share one reading of the weights
        result = self._write(self._nest((len(terms), len(weights)), terms=terms, weights=weights), state(0))
        if scales is not None:
            result = self.pointwise(state(0) * state(1), result, self.constant(scales))
        return result if bias is None else self.pointwise(state(0) + state(1), result, self.constant(bias))

    def reduce(self, view: View, combine: str, axes: Sequence[int]) -> View:
        """The axes stay, with the size 1."""
        if all(view.shape[axis] == 1 for axis in axes):
            return view
        view = self.packed(view) if combine == "max" and view.min() < 0 else self.in_one_buffer(view)
        order = memory_order(view)
        kept = [axis for axis in order if axis not in axes]
        sizes = [view.shape[axis] for axis in kept]
        terms = view.transpose(kept + [axis for axis in order if axis in axes])
        split = _rows_and_columns(sizes)
        result = self._write(self._nest(split, terms=terms.reshape(*split, -1), combine=combine), state(0))
        return np.expand_dims(result.reshape(sizes).transpose(np.argsort(kept)), tuple(axes))

    def summed_product(self, a: View, b: View, axes: Sequence[int]) -> View:
        """As `reduce` of `a * b`, in the same layout. A product of matrices is summed without being stored."""
        shape, leading = np.broadcast_shapes(a.shape, b.shape), self._leading([a, b])
        factors, terms = (np.broadcast_to(each, shape) for each in (leading, a if leading is b else b))
        order = memory_order(factors)
        kept, summed = ([axis for axis in order if (axis in axes) == wanted] for wanted in (False, True))
        sizes = [shape[axis] for axis in kept]
        rows = math.prod(shape[axis] for axis in takewhile(lambda axis: not np.ptp(factors, axis).any(), kept))
        columns, depth = math.prod(sizes) // rows, math.prod(shape[axis] for axis in summed)
        shared = any(shape[axis] > 1 and not np.ptp(terms, axis).any() for axis in kept)
        if min(rows, depth) == 1 or columns < COLUMNS or not shared:
            return self.reduce(self.pointwise(state(0) * state(1), a, b), "sum", axes)
        terms = np.broadcast_to(self.in_one_buffer(a if leading is b else b), shape)
        terms, factors = (each.transpose(kept + summed).reshape(rows, columns, depth) for each in (terms, factors))
        panel = self.contiguous(np.pad(factors[0].T, [(0, 0), (0, -columns % COLUMNS)], constant_values=-1))
        nest = self._nest((rows, columns), terms=terms, panel=panel)
        nest.reads.append(panel)
        return np.expand_dims(self._write(nest, state(0)).reshape(sizes).transpose(np.argsort(kept)), tuple(axes))

    def products(self, operand: View, matrices: Sequence[np.ndarray], blocks: int = 1) -> list[View]:
        """Of one operand's last axis, as one nest. A block-diagonal matrix stacks its blocks along axis 0."""
        rows, depth = operand.shape[:-1], matrices[0].shape[1]
        terms = self.in_one_buffer(np.broadcast_to(operand, (*rows, blocks * depth))).reshape(-1, blocks, depth)
        by_block = np.concatenate([each.reshape(blocks, -1, depth) for each in matrices], 1)
        joined = self.product(terms, by_block.reshape(-1, depth)).reshape(*rows, blocks, -1)
        ends = np.cumsum([len(each) // blocks for each in matrices[:-1]], dtype=int)
        return [each.reshape(*rows, -1) for each in np.split(joined, ends, -1)]

    def equations(
        self,
        roots: Sequence[Node],
        leaves: Mapping[Node, View],
        weights: Mapping[str, np.ndarray] | None = None,
        blocks: Mapping[str, int] | None = None,
    ) -> list[View]:
        """Expressions that may hold parameters, and products and reductions along the last axis."""
        known, nodes, weights, blocks = dict(leaves), ordered(roots, leaves), weights or {}, blocks or {}
        shapes = {node: view.shape for node, view in known.items()}

        def computed(node: Node) -> View:
            if node not in known:
                used = list(dict.fromkeys(arg for each in ordered([node], known) for arg in each.args if arg in known))
                (expression,) = evaluate([node], {each: state(index) for index, each in enumerate(used)}, rebuilt)
                known[node] = self.pointwise(expression, *(known[each] for each in used))
            return known[node]

        for node in nodes:
            if node.op == "parameter":
                known[node] = self.constant(weights[node.value])
            elif node.op == "product" and node not in known:
                count, depth = blocks.get(node.value, 1), weights[node.value].shape[1]
                fellows = [each for each in nodes if each.op == "product" and each.args == node.args]
                fellows = [e for e in fellows if (blocks.get(e.value, 1), weights[e.value].shape[1]) == (count, depth)]
                results = self.products(computed(node.args[0]), [weights[each.value] for each in fellows], count)
                known |= dict(zip(fellows, results, strict=True))
            elif node.op == "sized":  # Whatever reads it broadcasts.
                known[node] = computed(node.args[0])
            elif node.op in REDUCTIONS:
                view = np.atleast_1d(computed(node.args[0]))
                known[node] = self.reduce(view, "sum" if node.op == "mean" else "max", [view.ndim - 1])
                if node.op == "mean":
                    known[node] = self.pointwise(state(0) * (1 / view.shape[-1]), known[node])
            if node in known:
                shapes[node] = known[node].shape
                continue
            shapes[node] = np.broadcast_shapes(*(shapes[each] for each in node.args))
            for each in node.args:  # what is the same for many numbers is computed once
                if each.args and COLUMNS * math.prod(shapes[each]) <= math.prod(shapes[node]):
                    computed(each)
            if node in roots:
                computed(node)
        return [known[each] for each in roots]


def _placed(view: View, places: np.ndarray, shape: tuple[int, int]) -> View:
    result = np.empty(view.size, np.int64)
    result[places.reshape(-1)] = view.reshape(-1)
    return result.reshape(shape)


def substituted(expression: Node, operands: Mapping[int, Node]) -> Node:
    return evaluate([expression], {state(index): node for index, node in operands.items()}, rebuilt)[0]
