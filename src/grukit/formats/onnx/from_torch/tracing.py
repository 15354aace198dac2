"""Runs torch's exporters on a module. grukit's own layers stay whole, each as one node."""

import io
import logging
import warnings
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import replace
from functools import partial
from typing import Any

import onnx
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from grukit.errors import ModelError
from grukit.formats.common.file_errors import library_errors
from grukit.formats.onnx.from_torch.examples import as_numpy
from grukit.formats.onnx.from_torch.spellings import on_traced_packing, respelled
from grukit.formats.onnx.onnx_file import OnnxFile, operator
from grukit.graph import Axes, RecurrentStack
from grukit.nn.conversion.layers import recurrent_of
from grukit.nn.fusing import fuse, unfuse
from grukit.nn.stack import Stack
from grukit.nn.torch_hooks import private


@contextmanager
def noting_packed_sequences(module: torch.nn.Module) -> Iterator[list[torch.nn.Module]]:
    """The layers that are given one."""
    packed: list[torch.nn.Module] = []

    def note(layer: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        packed.extend(layer for x in arguments if type(x) is PackedSequence)

    with ExitStack() as hooks:
        for each in module.modules():
            if isinstance(each, torch.nn.RNNBase | Stack):
                hooks.enter_context(each.register_forward_pre_hook(note))
        yield packed


class _TracedFile(OnnxFile):
    """In it, each of grukit's layers is one node, which points into `stacks`."""

    stacks: list[RecurrentStack]

    def attributes(self, node: onnx.NodeProto) -> dict[str, Any]:
        if operator(node) == "grukit.Stack":
            return {"stack": self.stacks[node.attribute[0].i]}
        return super().attributes(node)


class _StackNode(torch.autograd.Function):
    """Only the shapes of what `forward` returns reach the graph."""

    @staticmethod
    def forward(context: Any, index: int, stack: Any, x: Tensor, *rest: Any) -> Any:
        finals = (x.new_zeros(len(stack().weights), x.shape[1], size) for size in stack().state_sizes)
        return x.new_zeros(*x.shape[:2], stack().output_size), *finals

    @staticmethod
    def symbolic(g: Any, index: int, stack: Any, *inputs: Any) -> Any:
        absent = g.op("prim::Constant")
        absent.setType(torch.OptionalType.ofTensor())
        given = (absent if each is None else each for each in inputs)
        results = g.op("grukit::Stack", *given, index_i=index, outputs=1 + len(stack().state_sizes))
        for result, size in zip(results, (stack().output_size, *stack().state_sizes), strict=True):
            result.setType(inputs[0].type().with_sizes([None, None, size]))
        return results


def _as_node(index: int, stack: RecurrentStack, call: Any, is_step: bool = False) -> Any:
    if call.timeline.resets is not None:
        raise ModelError("a layer in it is given resets: save it without them, and reset the rows of a stream instead")
    x, *states = (each[None] if call.is_cell else each for each in (call.x, *call.states))
    operands = [x, call.timeline.lengths, *states]
    shapes = [(*x.shape[:2], stack.output_size), *((len(stack.weights), x.shape[1], n) for n in stack.state_sizes)]
    if torch.jit.is_tracing():
        y, *finals = _StackNode.apply(index, lambda: stack, *operands)
    else:
        y, *finals = torch.onnx.ops.symbolic_multi_out(
            "grukit::Stack", operands, {"index": index}, dtypes=[x.dtype] * len(shapes), shapes=shapes, version=1
        )
    return [each[0] for each in finals] if call.is_cell else [y, *finals]


def traced(
    module: torch.nn.Module,
    inputs: list[Tensor],
    axes: dict[str, Axes],
    outputs: list[str],
    dynamo: bool,
    packed: list[torch.nn.Module],
) -> OnnxFile:
    free = {
        name: {axis: role for axis, role in enumerate(each) if isinstance(role, str)} for name, each in axes.items()
    }
    content = io.BytesIO()
    with ExitStack() as undo, warnings.catch_warnings(action="ignore"), library_errors("torch cannot trace it: {}"):
        undo.enter_context(respelled(module))
        undo.enter_context(private.without_printed_traces())
        undo.enter_context(redirect_stderr(io.StringIO()))  # Dynamo prints the whole of a trace that it fails on.
        for log in map(logging.getLogger, ("torch.onnx", "torch.fx")):
            undo.callback(log.setLevel, log.level)
            log.setLevel(logging.ERROR)
        for each in module.modules():
            # Dynamo would freeze the length of torch's layers, and only grukit's take the lengths of packed rows.
            if (dynamo or each in packed) and type(each) in (torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN):
                undo.callback(unfuse, fuse(each))
            if each in packed:
                if not isinstance(each, Stack):
                    raise ModelError(f"its {type(each).__name__} is given a packed sequence: use torch's own class")
                vars(each)["forward"] = partial(on_traced_packing, each)
                undo.callback(vars(each).pop, "forward")
        layers = [each for each in module.modules() if isinstance(each, Stack)]
        stacks = [replace(recurrent_of(each), flip_output=False) for each in layers]  # The trace holds the flip.
        for index, (layer, stack) in enumerate(zip(layers, stacks, strict=True)):
            vars(layer)["_run"] = partial(_as_node, index, stack)
            undo.callback(vars(layer).pop, "_run")
        options: dict[str, Any] = {"input_names": list(axes), "output_names": outputs, "opset_version": 20}
        example = tuple(x.clone() for x in inputs)
        if dynamo:
            shapes = torch.export.ShapesCollection()
            for x, roles in zip(example, free.values(), strict=True):
                shapes[x] = dict.fromkeys(roles, torch.export.Dim.DYNAMIC)
            options["dynamic_shapes"] = shapes.dynamic_shapes(module, example)
            try:
                model = torch.onnx.export(module, example, verbose=False, **options).model_proto  # type: ignore[union-attr]
            except torch.onnx.OnnxExporterError as error:  # It starts with a page of advice.
                raise error.__cause__ or error from None
        else:
            torch.onnx.export(module, example, content, dynamo=False, dynamic_axes=free, **options)  # type: ignore[arg-type]
            model = onnx.load_from_string(content.getvalue())
    file = _TracedFile(model)
    file.stacks = stacks
    for name, x in zip(axes, inputs, strict=True):  # The exporter drops an input that nothing reads.
        kind = onnx.helper.np_dtype_to_tensor_dtype(as_numpy(x).dtype)
        file.inputs.setdefault(name, onnx.helper.make_tensor_value_info(name, kind, None))
    return file
