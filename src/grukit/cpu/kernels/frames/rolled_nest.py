"""The code of a rolled nest."""

import math
from collections.abc import Sequence
from itertools import chain

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Type,
    Value,
    Variable,
    constant,
    fused,
    loop,
    select,
    subroutine,
    when,
)
from grukit.cpu.codegen.maths import FUNCTIONS, OPERATIONS
from grukit.cpu.kernels.frames.addresses import DATA, Series
from grukit.cpu.kernels.frames.nest import combined, widened
from grukit.cpu.kernels.frames.rolling import Access, Depthwise, Product, Rolling
from grukit.cpu.kernels.products.rolled import multiply_row

_FLOAT = Type("float")
_SHARED_OPERATIONS = OPERATIONS | {name: subroutine(function) for name, function in FUNCTIONS.items()}


@subroutine
def rolled_nest(rolling: Rolling, *pointers: Pointer) -> None:
    with loop(0, rolling.shape[0]) as row:
        _Row(rolling, pointers, row).emit()


class _Row:
    def __init__(self, rolling: Rolling, pointers: Sequence[Pointer], row: Index) -> None:
        self._rolling, self._pointers, self._row = rolling, pointers, row
        accesses = [rolling.terms, *chain(*rolling.operands), *(access for _, access in rolling.results)]
        self._starts = {each: self._row_start(each) for each in accesses if each}
        self._patterns = {each: self._at(each.patterns, row) for each in accesses if each}

    def emit(self) -> None:
        rolling = self._rolling
        if isinstance(rolling.summing, Product):
            self._multiply(rolling.summing)
        elif isinstance(rolling.summing, Depthwise):
            self._convolve(rolling.summing)
        with loop(0, rolling.shape[1]) as column:
            values: list[Value] = []
            for op, args, value in rolling.expressions:
                if op == "constant":
                    values.append(constant(_FLOAT, value))
                elif op == "state":
                    values.append(self._loaded(rolling.operands[value - 1], 0, column) if value else self._sum(column))
                else:
                    values.append(_SHARED_OPERATIONS[op](*(values[each] for each in args)))
            for result, access in rolling.results:
                self._start(access, 0)[self._entry(access, 0, column)] = values[result]

    def _at(self, series: Series, index: Index) -> Index:
        return series.at(index, self._pointers[DATA])

    def _row_start(self, access: Access) -> Pointer:
        start, *others = (self._pointers[each] for each in access.pointers)
        for index, other in enumerate(others, 1):
            start = start.like(select(self._at(access.chosen, self._row) == index, other, start).name)
        return start + self._at(access.rows, self._row)

    def _start(self, access: Access, group: Index) -> Pointer:
        return self._starts[access] + self._at(access.groups, group)

    def _entry(self, access: Access, group: Index, entry: Index) -> Index:
        return self._at(access.entries, self._patterns[access] + group * access.group_pitch + entry)

    def _loaded(self, accesses: Sequence[Access], group: Index, entry: Index) -> Value:
        """Zero where none of the buffers has the number."""
        result = Variable(constant(_FLOAT, 0))
        for access in accesses:
            start, offset = self._start(access, group), self._entry(access, group, entry)
            with when(offset >= 0 if access.holes else True):
                result.value = start[offset].to("float")
        return result.value

    def _multiply(self, product: Product) -> None:
        panels, terms, sums = product.panels, self._rolling.terms, self._pointers[product.work]
        dot, depth = panels.dot, panels.depth
        assert terms is not None
        with loop(0, product.groups) as group:
            operand = sums + (self._rolling.shape[1] + panels.columns)
            prepared = operand + depth.padded
            if terms.entries.step == 1 and not terms.holes and self._starts[terms].element == "float":
                operand = self._start(terms, group) + self._entry(terms, group, 0)
            else:
                with loop(0, depth.size) as term:
                    operand[term] = self._loaded([terms], group, term)
            if dot.prepared_size(depth):
                dot.prepare(depth, operand, prepared)
                operand = prepared
            weights = self._pointers[DATA] + (product.weights + group * product.pitch)
            multiply_row(
                dot, depth, panels.panel, panels.pieces, weights, None, operand, sums + group * panels.result.size
            )

    def _convolve(self, depthwise: Depthwise) -> None:
        terms, columns, together = self._rolling.terms, self._rolling.shape[1], depthwise.together
        weights = self._pointers[DATA].to(depthwise.stored) + depthwise.weights
        assert terms is not None
        with loop(0, columns, together) as first:
            totals = [Variable(constant(_FLOAT, 0)) for _ in range(together)]
            with loop(0, depthwise.depth) as term:
                offset, own = self._entry(terms, 0, term), weights + (term * columns + first)
                with when(offset >= 0 if terms.holes else True):
                    start = self._start(terms, first) + offset
                    for index, total in enumerate(totals):
                        value = start[index * terms.groups.step].to("float")
                        total.value = fused(widened(own[index]), value, total.value)
            for index, total in enumerate(totals):
                (self._pointers[depthwise.work] + first)[index] = total.value

    def _sum(self, column: Index) -> Value:
        summing, terms = self._rolling.summing, self._rolling.terms
        if isinstance(summing, Product | Depthwise):
            return self._pointers[summing.work][column]
        assert summing is not None and terms is not None
        total = Variable(constant(_FLOAT, -math.inf if summing.combine == "max" else 0))
        first, start = self._at(summing.firsts, column), self._at(summing.weights, column)
        with loop(0, self._at(summing.lengths, column)) as term:
            value = self._loaded([terms], column // summing.group_columns, first + term)
            if summing.pointer is not None:
                weight = self._pointers[summing.pointer].to(summing.stored)[start + term * summing.step]
                total.value = fused(widened(weight), value, total.value)
            else:
                total.value = combined(summing.combine, total.value, value)
        return total.value
