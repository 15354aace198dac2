"""An ONNX graph under construction, and equations as its nodes."""

import itertools
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
from onnx import GraphProto, NodeProto, TensorProto, ValueInfoProto, helper, numpy_helper

from grukit.equations import Node
from grukit.equations.nodes import evaluate, having, ordered
from grukit.graph.onnx_scan import Loop

_OPERATORS = {op: op.capitalize() for op in ("add", "sub", "mul", "div", "neg", "tanh", "exp", "log", "sqrt", "less")}
_OPERATORS |= {"less_equal": "LessOrEqual", "sigmoid": "Sigmoid", "sin": "Sin", "cos": "Cos"}


class OnnxGraphBuilder:
    """`g.Add(a, b)` appends a node and returns the name of its output. Arrays and numbers become constants."""

    def __init__(self, outer: "OnnxGraphBuilder | None" = None) -> None:
        self.nodes: list[NodeProto] = []
        self.inputs: list[ValueInfoProto] = []
        self.outputs: list[ValueInfoProto] = []
        self.constants: list[TensorProto] = []
        self.truths: dict[str, str] = {}  # A comparison is a float in the equations. This maps each to its bool.
        self._numbers: Iterator[int] = outer._numbers if outer else itertools.count()

    def __getattr__(self, operator: str) -> Any:
        return lambda *inputs, **attributes: self.node(operator, inputs, 1, **attributes)[0]

    def node(self, operator: str, inputs: Sequence[Any], outputs: int, **attributes: Any) -> list[str]:
        name = self.name(operator)
        results = [f"{name}.{index}" for index in range(outputs)]
        arguments = [each if isinstance(each, str) else self.constant(each) for each in inputs]
        self.nodes.append(helper.make_node(operator, arguments, results, name, **attributes))
        return results

    def name(self, stem: str) -> str:
        return f"{stem}_{next(self._numbers)}"

    def constant(self, value: Any, name: str | None = None) -> str:
        array = np.asarray(value)
        array = array.astype(np.float32, copy=False) if array.dtype.kind == "f" else array
        self.constants.append(numpy_helper.from_array(array, name or self.name("constant")))
        return self.constants[-1].name

    def input(self, name: str, kind: int, shape: Sequence[Any] | None, default: np.ndarray | None = None) -> str:
        self.inputs.append(helper.make_tensor_value_info(name, kind, shape))
        return name if default is None else self.constant(default, name)

    def output(self, name: str, value: str, kind: int, shape: Sequence[Any] | None) -> None:
        self.nodes.append(helper.make_node("Identity", [value], [name], self.name("Identity")))
        self.outputs.append(helper.make_tensor_value_info(name, kind, shape))

    def graph(self, name: str) -> GraphProto:
        """Casts that nothing reads are left out, because a runtime would compute them at every step."""
        read = {each for node in self.nodes for each in node.input}
        nodes = [node for node in self.nodes if node.output[0] in read or node.output[0] not in self.truths]
        return helper.make_graph(nodes, name, self.inputs, self.outputs, self.constants)


class CellLowering:
    """Emits the equations of one direction. Each value has the shape (..., hidden), or one that broadcasts to it."""

    def __init__(self, loop: Loop, weights: Mapping[str, str], hidden_size: int) -> None:
        """`weights` names a constant for each symbol; the matrices are transposed."""
        roots = [*loop.updates, loop.output]
        self._weights, self._hidden_size = weights, hidden_size
        self._under_logarithm = any(each.op == "log" for each in ordered(roots))
        # The values that have an entry for each row and unit.
        self._wide = having(
            roots, lambda each, args: each.op in ("input", "state") or (each.op != "mean" and any(args))
        )

    def emit(self, g: OnnxGraphBuilder, roots: Sequence[Node], known: dict[Node, str]) -> list[str]:
        return evaluate(roots, known, lambda each, args: self._node(g, each, args))

    def as_state(self, g: OnnxGraphBuilder, node: Node, value: str, like: str) -> str:
        return value if node in self._wide else g.Expand(value, g.Shape(like))

    def _node(self, g: OnnxGraphBuilder, node: Node, args: list[str]) -> str:
        if node.op == "constant":
            return g.constant(node.value)
        if node.op == "parameter":
            return self._weights[node.value]
        if node.op in ("less", "less_equal"):
            truth = g.node(_OPERATORS[node.op], args, 1)[0]
            g.truths[number := g.Cast(truth, to=TensorProto.FLOAT)] = truth
            return number
        if node.op == "where":
            return g.Where(g.truths.get(args[0]) or g.Greater(args[0], 0.0), *args[1:])
        if node.op in ("product", "mean"):
            operand = args[0] if node.args[0] in self._wide else g.Expand(args[0], [self._hidden_size])
            return g.ReduceMean(operand, [-1]) if node.op == "mean" else g.MatMul(operand, self._weights[node.value])
        if node.op == "expm1":
            return g.Sub(g.Exp(args[0]), 1.0)
        if node.op == "log1p":
            return g.Log(g.Add(args[0], 1.0))
        if node.op == "sigmoid" and self._under_logarithm:  # ONNX Runtime's Sigmoid has no relative accuracy near 0
            return g.Reciprocal(g.Add(g.Exp(g.Neg(args[0])), 1.0))
        return g.node(_OPERATORS[node.op], args, 1)[0]
