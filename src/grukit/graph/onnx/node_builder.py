"""An ONNX graph under construction."""

import itertools
from collections.abc import Collection, Iterator, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from grukit.equations import Node

OPSET = 18
END = np.iinfo(np.int64).max  # of a slice that runs to the end of its axis
_AXES_INPUT_SINCE = {"Squeeze": 13, "Unsqueeze": 13, "ReduceMean": 18}  # before that opset, they are an attribute


class NodeBuilder:
    """`g.Add(a, b)` appends a node and returns the name of its output. Arrays and numbers become constants."""

    def __init__(
        self, opset: int = OPSET, real: int = TensorProto.FLOAT, reserved: Collection[str] = (), prefix: str = ""
    ) -> None:
        """`real` is the type of all real numbers. No generated name is among `reserved`, and each has the `prefix`."""
        self.opset, self.real, self._reserved, self._prefix = opset, real, reserved, prefix
        self.nodes: list[NodeProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self.constants: list[TensorProto] = []
        self._truths: dict[str, str] = {}  # A comparison is a float in the equations. This maps each to its bool.
        self._numbers: Iterator[int] = itertools.count()

    def __getattr__(self, operator: str) -> Any:
        return lambda *inputs, **attributes: self.node(operator, inputs, 1, **attributes)[0]

    def inner(self) -> "NodeBuilder":
        """For the body of a loop."""
        body = NodeBuilder(self.opset, self.real, self._reserved, self._prefix)
        body._numbers = self._numbers
        return body

    def node(self, operator: str, inputs: Sequence[Any], outputs: int, **attributes: Any) -> list[str]:
        if len(inputs) == 2 and self.opset < _AXES_INPUT_SINCE.get(operator, 0):
            inputs, attributes = inputs[:1], attributes | {"axes": inputs[1]}
        results = [self.name(operator) for _ in range(outputs)]
        arguments = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, arguments, results, results[0], **attributes))
        return results

    def name(self, stem: str) -> str:
        names = (f"{self._prefix}{stem}_{number}" for number in self._numbers)
        return next(name for name in names if name not in self._reserved)

    def constant(self, value: Any, name: str | None = None) -> str:
        array = np.asarray(value, np.int64 if isinstance(value, list | int) else None)
        if array.dtype.kind == "f":
            array = array.astype(helper.tensor_dtype_to_np_dtype(self.real), copy=False)
        self.constants.append(numpy_helper.from_array(array, name or self.name("constant")))
        return self.constants[-1].name

    def input(self, name: str, kind: int, shape: Sequence[Any] | None, default: np.ndarray | None = None) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name if default is None else self.constant(default, name)

    def output(self, name: str, value: str, shape: Sequence[Any] | None) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name], self.name("Identity")))
        self.outputs.append(helper.make_tensor_value_info(name, self.real, shape))

    def graph(self, name: str) -> GraphProto:
        """Whatever no output needs is left out."""
        needed, nodes = {each.name for each in (*self.inputs, *self.outputs)}, []
        for node in reversed(self.nodes):
            if needed.intersection(node.output):
                nodes.append(node)
                inside = [inner for attribute in node.attribute for inner in attribute.g.node]
                needed.update(each for reader in (node, *inside) for each in reader.input)
        constants = [each for each in self.constants if each.name in needed]
        return helper.make_graph(nodes[::-1], name, self.inputs, self.outputs, constants)

    def sizes(self, x: str, start: int, end: int) -> str:
        """A part of x's shape. The TorchScript exporter would overlook Shape's own `start` and `end`."""
        return self.Slice(self.Shape(x), [start], [end], [0])

    def joined(self, values: Sequence[Any], axis: int) -> str:
        return self.Concat(*values, axis=axis) if len(values) > 1 else values[0]

    def transposed(self, x: str, order: Sequence[int]) -> str:
        return x if list(order) == sorted(order) else self.Transpose(x, perm=[int(each) for each in order])

    def padded(self, x: str, rank: int, axis: int, before: int, after: int, fill: float = 0.0) -> str:
        """Pad's input `axes` would be shorter, but ONNX Runtime's optimiser overlooks it when it moves a transpose."""
        pads = [side * (each == axis) for side in (before, after) for each in range(rank)]
        return self.Pad(x, pads, float(fill)) if before or after else x

    def valid_steps(self, x: str, lengths: str, rank: int = 3) -> str:
        """(time, batch, 1...) bool: whether a step of x, which has time first, lies within its row's length."""
        steps = self.Unsqueeze(self.Range(0, self.Squeeze(self.sizes(x, 0, 1)), 1), list(range(1, rank)))
        return self.Less(steps, self.Unsqueeze(lengths, list(range(1, rank - 1))) if rank > 2 else lengths)

    def pointwise(self, node: Node, args: list[str], under_logarithm: bool) -> str:
        """A constant or a pointwise operation of the equations."""
        match node.op:
            case "constant":
                return self.constant(node.value)
            case "less" | "less_equal":
                truth = self.Less(*args) if node.op == "less" else self.LessOrEqual(*args)
                self._truths[number := self.Cast(truth, to=self.real)] = truth
                return number
            case "where":
                return self.Where(self._truths.get(args[0]) or self.Greater(args[0], 0.0), *args[1:])
            case "expm1":
                return self.Sub(self.Exp(args[0]), 1.0)
            case "log1p":
                return self.Log(self.Add(args[0], 1.0))
            case "sigmoid" if under_logarithm:  # ONNX Runtime's Sigmoid has no relative accuracy near 0
                return self.Reciprocal(self.Add(self.Exp(self.Neg(args[0])), 1.0))
        return self.node(node.op.capitalize(), args, 1)[0]
