"""Rows that are sorted and later put back, as around a packed sequence.

Rows never meet, so their order does not matter, and a sort is left out. That is right only if no operator takes two
tensors whose rows are in different orders, and if the outputs are in the inputs' order. This module checks it.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np
from onnx import NodeProto

from grukit.formats.onnx.symbolic.sizes import BATCH, FreeAxisError
from grukit.formats.onnx.symbolic.tensors import OnnxTensor

GIVEN = ""  # the order of the inputs. Any other is named after the sort that makes it
_ROW_NUMBERS = OnnxTensor(np.zeros(1, np.int64), ((BATCH,),), "i", row_slope=1)
_REFUSAL = "it mixes the rows of a batch, which were sorted and not put back"


class RowOrders:
    def __init__(self) -> None:
        self._orders: dict[str, str] = {}  # of each value's rows
        self._targets: dict[str, str] = {}  # for the indices of a sort: the order whose rows they number

    def reordered(self, node: NodeProto, operands: Sequence[Any]) -> list[OnnxTensor] | None:
        """The results of a node that sorts rows or puts them back. For any other, note their order and return None."""
        names, kind = node.input, node.op_type
        settings = {each.name: each.i for each in node.attribute}
        orders, targets = [self._orders.get(each, GIVEN) for each in names], [self._targets.get(each) for each in names]
        if kind == "TopK" and len(operands) == len(node.output) == 2 and _are_all_rows(*operands):
            if targets[0] is None:
                self._orders |= dict.fromkeys(node.output, node.output[1])
            elif settings.get("largest", 1) or not settings.get("sorted", 1):
                raise FreeAxisError(_REFUSAL)
            else:  # Sorting the indices of a sort gives its inverse.
                self._orders[node.output[1]] = targets[0]
            self._targets[node.output[1]] = orders[0]
            return [operands[0] if targets[0] is None else _ROW_NUMBERS, _ROW_NUMBERS]
        by_sorted_rows = len(targets) > 1 and targets[1] is not None
        if kind in ("ScatterElements", "Scatter") and by_sorted_rows and getattr(operands[-1], "counts_rows", False):
            if targets[-1] is None and "reduction" not in settings:
                self._orders[node.output[0]], self._targets[node.output[0]] = targets[1] or GIVEN, orders[1]
                return [_ROW_NUMBERS]
        elif kind == "Gather" and by_sorted_rows and targets[0] is None:
            x = operands[0]
            of_rows = isinstance(x, OnnxTensor) and x.axes[x.axis(settings.get("axis", 0))] == (BATCH,)
            if of_rows and not x.row_slope and (x.is_known or orders[0] == targets[1]):
                self._orders[node.output[0]] = orders[1]
                return [x]
        elif kind in ("Cast", "Identity") and targets and targets[0] is not None:
            self._orders[node.output[0]], self._targets[node.output[0]] = orders[0], targets[0]
            return [_ROW_NUMBERS]
        differing = {order for order, x in zip(orders, operands, strict=True) if _differs_by_row(x)}
        if len(differing) > 1 or (kind != "Shape" and any(each is not None for each in targets)):
            raise FreeAxisError(_REFUSAL)
        self._orders |= dict.fromkeys(node.output, differing.pop() if differing else GIVEN)
        return None

    def rename(self, inner: Sequence[str], outer: Sequence[str]) -> None:
        """The outputs of a branch become those of its node."""
        for table in (self._orders, self._targets):
            table.update({new: table[old] for old, new in zip(inner, outer, strict=True) if old in table})

    def check_output(self, name: str, x: Any) -> None:
        if name in self._targets or (_differs_by_row(x) and self._orders.get(name, GIVEN) != GIVEN):
            raise FreeAxisError(_REFUSAL)


def _are_all_rows(x: Any, count: Any) -> bool:
    tensors = isinstance(x, OnnxTensor) and isinstance(count, OnnxTensor)
    return tensors and x.axes == ((BATCH,),) and count.is_known and count.frame.ravel().tolist() == [BATCH.size]


def _differs_by_row(x: Any) -> bool:
    """A range of rows is what it is in any order."""
    return x is not None and not (isinstance(x, OnnxTensor) and isinstance(x.frame, np.ndarray))
