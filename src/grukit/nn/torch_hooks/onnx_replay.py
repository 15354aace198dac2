"""Copying the nodes of an ONNX graph into the graph that one of torch's exporters is building."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch


def into_onnxscript(graph: Any, values: Sequence[Any]) -> list[Any]:
    """Return the graph's outputs, given its inputs."""
    from onnxscript import evaluator, ir, opset18

    parsed: Any = ir.from_proto(graph)
    constants: Any = [opset18.Constant(value=each.const_value) for each in parsed.initializers.values()]
    ir.convenience.replace_all_uses_with([*parsed.inputs, *parsed.initializers.values()], [*values, *constants])
    nodes, outputs = list(parsed), list(parsed.outputs)
    parsed.outputs.clear()
    parsed.remove(nodes)
    evaluator.default().nodes.extend(nodes)  # type: ignore[attr-defined]
    return [opset18.Identity(each) for each in outputs]


def into_torchscript(g: Any, graph: Any, values: Sequence[Any], outer: dict[str, Any] | None = None) -> list[Any]:
    """Return the graph's outputs, given its inputs and the values around it."""
    from onnx import helper, numpy_helper

    known = (outer or {}) | {each.name: value for each, value in zip(graph.input, values, strict=True)}
    known |= {each.name: _constant(g, numpy_helper.to_array(each)) for each in graph.initializer}
    for node in graph.node:
        inputs = [known[name] if name else _absent(g) for name in node.input]
        attributes = {each.name: helper.get_attribute_value(each) for each in node.attribute}
        if node.op_type == "Scan":
            results = _loop(g, inputs, attributes, known)
        else:
            results = g.op(node.op_type, *inputs, outputs=len(node.output), **dict(map(_typed, attributes.items())))
        known |= zip(node.output, results if len(node.output) > 1 else [results], strict=True)
    return [known[each.name] for each in graph.output]


def _constant(g: Any, value: Any) -> Any:
    return g.op("Constant", value_t=torch.tensor(value, device="cpu"))


def _absent(g: Any) -> Any:
    absent = g.op("prim::Constant")
    absent.setType(torch.OptionalType.ofTensor())
    return absent


def _typed(attribute: tuple[str, Any]) -> tuple[str, Any]:
    """The exporter wants an attribute's name to end in its type, and text as str."""
    name, value = attribute
    first = value[0] if isinstance(value, list) else value
    if isinstance(first, bytes):
        return f"{name}_s", [each.decode() for each in value] if isinstance(value, list) else first.decode()
    return f"{name}_{'f' if isinstance(first, float) else 'i'}", value


def _loop(g: Any, inputs: list[Any], scan: dict[str, Any], known: dict[str, Any]) -> list[Any]:
    """A Scan in one direction and with one sequence of outputs, as a Loop: this exporter writes no other body."""

    def in_order(sequence: Any) -> Any:
        backwards = [_constant(g, [each]) for each in (-1, -(2**62), 0, -1)]
        return g.op("Slice", sequence, *backwards) if scan["scan_output_directions"][0] else sequence

    start, sequences = (
        inputs[: -scan["num_scan_inputs"]],
        [in_order(each) for each in inputs[-scan["num_scan_inputs"] :]],
    )
    steps = g.op("Gather", g.op("Shape", sequences[0]), _constant(g, 0))
    *finals, y = g.op("Loop", steps, _constant(g, True), *start, outputs=len(start) + 1)
    body = replace(g, block=y.node().addBlock())
    real = torch.float64 if scan["body"].input[0].type.tensor_type.elem_type == 11 else torch.float32

    def typed(value: Any, dtype: torch.dtype, rank: int) -> Any:
        return value.setType(
            torch.TensorType.create_from_tensor(torch.empty((), dtype=dtype, device="cpu")).with_sizes([None] * rank)
        )

    step, running = (typed(body.block.addInputToBlock(), dtype, 0) for dtype in (torch.int64, torch.bool))
    states = [typed(body.block.addInputToBlock(), real, 2) for _ in start]
    frames = [body.op("Gather", each, step) for each in sequences]
    body.block.registerOutput(typed(body.op("Identity", running), torch.bool, 0))
    for result in into_torchscript(body, scan["body"], [*states, *frames], known):
        body.block.registerOutput(typed(result, real, 2))
    return [*(typed(each, real, 2) for each in finals), in_order(typed(y, real, 3))]
