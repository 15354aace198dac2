"""Any torch module as a graph: traced by torch.onnx.export, and then checked against the module at other sizes."""

import io
import logging
import math
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, redirect_stderr
from dataclasses import replace
from functools import partial
from itertools import islice, product
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from grukit.errors import ArgumentError, ArgumentTypeError, ModelError
from grukit.formats.common.file_errors import library_errors
from grukit.formats.onnx.onnx_file import OnnxFile, operator
from grukit.formats.onnx.torch_spellings import on_traced_packing, respelled
from grukit.formats.onnx.translation import Reading, translated
from grukit.graph import Axes, Graph, RecurrentStack
from grukit.nn.conversion.layers import recurrent_of
from grukit.nn.fusing import fuse, unfuse
from grukit.nn.stack import Stack
from grukit.nn.torch_hooks import private
from grukit.runtime import Model

TOLERANCE = 2e-3  # of an output's largest value: above the rounding of a deep model, and far below a wrong graph
_FROZEN = "A Python loop over time, or int() of a size, is frozen by tracing: use a layer, or leave time_axis out"


def graph_of_module(module: torch.nn.Module, example: Any, time_axis: Any = None) -> Graph:
    """What the module computes in eval mode. Without `time_axis`, that is one step."""
    arguments = example if isinstance(example, tuple) else (example,)
    inputs = _tensors(arguments)
    if any(isinstance(each, tuple | list) for each in arguments):
        module = _WithFlatArguments(module, arguments)
    times = _time_axes(inputs, time_axis)
    with _evaluating(module):
        with _noting_packed_sequences(module) as packed, library_errors("the module fails on the example: {}"):
            outputs = _outputs(module, inputs)
        batches = _batch_axes(module, inputs, times)
        # The TorchScript exporter takes seconds where the other takes minutes, but it knows fewer operations and
        # freezes more sizes. The last resort keeps the example's batch.
        attempts = [(batches, False), (batches, True)]
        attempts += [([None] * len(inputs), False)] * any(each is not None for each in batches)
        faults: list[ModelError] = []
        for rows, dynamo in attempts:
            try:
                return _checked(module, inputs, list(outputs), times, rows, dynamo, packed)
            except ModelError as error:
                faults.append(error)
    reasons = dict[str, str]()
    for (_, dynamo), fault in zip(attempts[:2], faults, strict=False):
        reasons.setdefault(str(fault), f"With torch's dynamo exporter: {fault}" if dynamo else str(fault))
    raise ModelError("\n".join(reasons.values())) from faults[0]


def _tensors(arguments: Sequence[Any]) -> list[Tensor]:
    if not arguments or not all(isinstance(each, Tensor | np.ndarray | tuple | list) for each in arguments):
        raise ArgumentTypeError("example must be a tensor, or a tuple with a tensor for each argument of forward")
    nested = (_tensors(each) if isinstance(each, tuple | list) else [each] for each in arguments)
    return [torch.as_tensor(each).detach() for group in nested for each in group]


class _WithFlatArguments(torch.nn.Module):
    """Takes the tensors one by one, where a module takes some together, as an LSTM's state."""

    def __init__(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.module, self._arguments = module, arguments

    def forward(self, *tensors: Tensor) -> Any:
        given = iter(tensors)

        def like(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return getattr(value, "_make", type(value))(map(like, value))
            return next(given)

        return self.module(*like(self._arguments))


def _time_axes(inputs: list[Tensor], time_axis: Any) -> list[int | None]:
    """One number stands for each input that has the first one's length on that axis."""
    given = list(time_axis) if isinstance(time_axis, tuple | list) else [time_axis]
    suits = all(
        k is None or (isinstance(k, int | np.integer) and -x.ndim <= k < x.ndim)
        for k, x in zip(given, inputs, strict=False)
    )
    if not suits or (isinstance(time_axis, tuple | list) and len(given) != len(inputs)):
        raise ArgumentError(f"time_axis must be an axis of the example, or one for each input, not {time_axis!r:.60}")
    axes = [None if k is None else int(k) % x.ndim for k, x in zip(given, inputs, strict=False)]
    first = axes[0]
    for x in inputs[len(axes) :]:
        axes.append(first if first is not None and x.shape[first : first + 1] == (inputs[0].shape[first],) else None)
    return axes


def _batch_axes(module: torch.nn.Module, inputs: list[Tensor], times: list[int | None]) -> Sequence[int | None]:
    """The first axis besides time is the batch, if the module takes more rows there. Other inputs have it anywhere."""
    first = int(times[0] == 0)
    if inputs[0].ndim >= 2:
        rows = inputs[0].shape[first]
        others = [
            [*(axis for axis, size in enumerate(x.shape) if size == rows and axis != time), None]
            for x, time in zip(inputs[1:], times[1:], strict=True)
        ]
        for axes in islice(product([first], *others), 64):
            if _other_case(module, inputs, [None] * len(inputs), axes):
                return axes
    return [None] * len(inputs)


def _other_case(
    module: torch.nn.Module,
    inputs: list[Tensor],
    times: Sequence[int | None],
    batches: Sequence[int | None],
    steps: int | None = None,
) -> tuple[list[Tensor], dict[str, Tensor]] | None:
    """Inputs of another length and batch, drawn from the example, and their outputs. None if the module fails."""
    own = next((x.shape[time] for x, time in zip(inputs, times, strict=True) if time is not None), 0)
    # Some modules need the length to be a multiple of their stride, and some take none longer than the example.
    lengths = [steps] if steps else [2 * own + 3, 2 * own, own // 2 + 1, own // 2 or 2]
    for length, has_lengths in product(lengths, (True, False)):
        generator, varied = torch.Generator().manual_seed(0), []
        for x, time, batch in zip(inputs, times, batches, strict=True):
            if time is not None:
                x = x.index_select(time, torch.arange(length, device=x.device) % x.shape[time])
            if batch is not None:
                rows = 2 * x.shape[batch] + 1  # They stay in their order, which may be that of their lengths.
                x = x.index_select(batch, torch.arange(rows, device=x.device) * x.shape[batch] // rows)
            if has_lengths and time is None and x.ndim == 1 and x.dtype in (torch.int32, torch.int64):
                x = torch.where(x == x.max(), length, x.clamp(max=length)) if 0 < x.max() <= own else x
            if x.is_floating_point() and not ((x == 0) | (x == 1)).all():  # Masks stay masks.
                x = x * (0.5 + torch.rand(x.shape, generator=generator)).to(x)
            elif x.is_floating_point() and not x.any():
                x = torch.rand(x.shape, generator=generator).to(x)
            varied.append(x)
        try:
            return varied, _outputs(module, varied)
        except Exception:  # The module is the user's, and may refuse a size with any error.
            continue
    return None


def _outputs(module: torch.nn.Module, inputs: list[Tensor]) -> dict[str, Tensor]:
    def flat(value: Any) -> list[Tensor]:
        parts = list(value.values()) if isinstance(value, dict) else value
        return [leaf for each in parts for leaf in flat(each)] if isinstance(parts, list | tuple) else [value]

    with torch.no_grad():
        result = module(*(x.clone() for x in inputs))
    found = [each for each in flat(result) if each is not None]
    named = isinstance(result, dict) and all(isinstance(each, Tensor) for each in result.values())
    return dict(zip(map(str, result) if named else _names("output", len(found)), found, strict=True))


def _names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def _checked(
    module: torch.nn.Module,
    inputs: list[Tensor],
    outputs: list[str],
    times: Sequence[Any],
    batches: Sequence[Any],
    dynamo: bool,
    packed: list[torch.nn.Module],
) -> Graph:
    names = _names("input", len(inputs))
    free = [{time: "time", batch: "batch"} for time, batch in zip(times, batches, strict=True)]
    axes: dict[str, Axes] = {
        name: tuple(roles.get(axis, size) for axis, size in enumerate(x.shape))  # type: ignore[misc]
        for name, x, roles in zip(names, inputs, free, strict=True)
    }
    other = _other_case(module, inputs, times, batches)
    if other is None:
        raise ModelError("the module fails at another length: check time_axis, or leave it out to keep the length")
    file = _traced(module, other[0] if dynamo else inputs, axes, outputs, dynamo, packed)  # Dynamo fixes sizes of 1.
    try:
        graph = translated(file, Reading(axes))
    except ModelError as error:
        raise ModelError(
            f"the module cannot be saved: {error}" + f". {_FROZEN}" * ("fixed size" in str(error))
        ) from error
    model, port = Model(graph), graph.inputs[next((i for i, each in enumerate(times) if each is not None), 0)]
    # An unpacked sequence is as long as its longest row, and only in `other` is that sure to fill the time axis.
    cases = [other] if packed else [(inputs, _outputs(module, inputs)), other]
    if port.merged or port.longest is not None:  # Not every length is one that the model takes.
        steps = inputs[port.value].shape[times[port.value]]
        frames = min(-(-steps // port.hop), port.longest or steps)
        lengths = frames, 2 * frames + 1 if 2 * frames < (port.longest or math.inf) else max(1, frames - 1)
        cases = [each for n in lengths if (each := _other_case(module, inputs, times, batches, n * port.hop))]
        if len(cases) < 2:
            raise ModelError(f"the module fails at other multiples of its stride, {port.hop}: leave time_axis out")
    for given, expected in cases:
        try:
            found = model.run({name: _array(x) for name, x in zip(names, given, strict=True)})
        except ArgumentError as error:
            raise ModelError(f"its trace refuses an input that the module takes: {error}. {_FROZEN}") from error
        for name, wanted in ((name, _array(each) * 1.0) for name, each in expected.items()):
            bound = TOLERANCE * np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
            if found[name].shape != wanted.shape or not np.allclose(found[name], wanted, 0, bound, equal_nan=True):
                shapes = [tuple(x.shape) for x in given]
                raise ModelError(f"its trace does not give the module's {name} for inputs of {shapes}. {_FROZEN}")
    return graph


def _array(x: Tensor) -> np.ndarray:
    return (x.float() if x.is_floating_point() else x).cpu().numpy()


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    """The fast path of torch's transformers is off, because it alone gives zeros for the padding."""
    modes, fast = {each: each.training for each in module.modules()}, torch.backends.mha.get_fastpath_enabled()
    module.eval()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        for each, training in modes.items():
            each.training = training


@contextmanager
def _noting_packed_sequences(module: torch.nn.Module) -> Iterator[list[torch.nn.Module]]:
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


def _traced(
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
        kind = onnx.helper.np_dtype_to_tensor_dtype(_array(x).dtype)
        file.inputs.setdefault(name, onnx.helper.make_tensor_value_info(name, kind, None))
    return file
