"""The kernels as torch operators, for whatever records or intercepts a call: compile, export, tracers and modes.

`grukit::recurrence` is what a graph holds. It decomposes into `grukit::forward`, whose gradient is `grukit::backward`.
Each takes `Recurrence.key`, so a saved graph runs in any process that has imported grukit.nn. A graph is traced without
values, so its lengths are checked here, when it runs.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grukit.errors import ArgumentError
from grukit.graph import Recurrence
from grukit.graph.lengths import padded_rows
from grukit.nn.backends import choice, precision
from grukit.nn.backends.interface import Call, Gradients, Kernels, Results, state_shapes, warn_slow, with_time_axis
from grukit.nn.backends.plain import PlainTorch
from grukit.nn.backends.timeline import Timeline
from grukit.nn.torch_hooks import autograd, onnx_export, private

_CALL = (
    "str key, Tensor x, Tensor[] weights, Tensor[] states, "
    "Tensor? lengths, Tensor? batch_sizes, Tensor? resets, Tensor? mask"
)
_library = torch.library.Library("grukit", "DEF")
_library.define(f"recurrence({_CALL}, *, bool bfloat16=False) -> Tensor[]")  # the output and the final states
_library.define(f"forward({_CALL}, bool save, *, bool bfloat16=False) -> Tensor[]")  # those, and the saved activations
_library.define(f"backward(Tensor saved, Tensor?[] seeds, bool needs_x, bool needs_weights, {_CALL}) -> Tensor[]")


def run(key: str, call: Call) -> Results:
    return torch.ops.grukit.recurrence(*_flat(key, call), bfloat16=call.bfloat16)


def run_plainly(recurrence: Recurrence, call: Call) -> Results:
    """Run a call whose timeline has not been checked as plain operations. Any lengths that have values are checked."""
    lengths = call.timeline.lengths
    if lengths is not None and not torch.compiler.is_compiling() and not torch.jit.is_tracing():
        values = torch.func.debug_unwrap(lengths)
        if type(values) is Tensor:
            padded_rows(values.flatten().tolist(), call.x.shape[0])
    return PlainTorch(recurrence).run(call)


def run_transformed(recurrence: Recurrence, call: Call) -> Results:
    """Under a transform an operator would not do: jvp through one silently gives zeros."""
    warn_slow("vmap, jvp or forward-mode differentiation is active, or grad is nested or compiled")
    return run_plainly(recurrence, call)


def run_for_onnx(recurrence: Recurrence, call: Call) -> Results:
    return with_time_axis(lambda sequence: onnx_export.export(recurrence, sequence), call)


class OperatorKernels(Kernels):
    """Kernels whose every call is an operator's."""

    def __init__(self, kernels: Kernels) -> None:
        super().__init__(kernels.recurrence)
        self.name, self.saved_width = kernels.name, kernels.saved_width

    def forward(self, call: Call, save: bool) -> tuple[Results, Tensor | None]:
        *results, saved = torch.ops.grukit.forward(*_flat(self.recurrence.key, call), save, bfloat16=call.bfloat16)
        return results, saved

    def backward(self, call: Call, saved: Tensor, seeds: Gradients, needs_x: bool, needs_weights: bool) -> Gradients:
        if not saved.numel():  # the call was traced without gradients
            saved = self.forward(call, True)[1]  # type: ignore[assignment]
        flat = _flat(self.recurrence.key, call)
        found = iter(torch.ops.grukit.backward(saved, list(seeds), needs_x, needs_weights, *flat))
        return [next(found) if needed else None for needed in _needs(call, needs_x, needs_weights)]


def _needs(call: Call, needs_x: bool, needs_weights: bool) -> list[bool]:
    return [needs_x] + [needs_weights] * len(call.weights) + [True] * len(call.states)


def _flat(key: str, call: Call) -> tuple[Any, ...]:
    timeline = call.timeline
    rows = timeline.lengths, timeline.batch_sizes, timeline.resets
    return key, call.x, list(call.weights), list(call.states), *rows, call.mask


def _gathered(x: Tensor, weights: Sequence[Tensor], states: Sequence[Tensor], *rest: Any) -> Call:
    """The inverse of `_flat`, less the key. The rows of a packed sequence are counted when its timeline is checked."""
    lengths, batch_sizes, resets, mask = rest
    if x.dim() not in ((2, 3) if batch_sizes is None else (2,)):
        raise ArgumentError(f"the input has the shape {tuple(x.shape)}, which is not what this graph was made for")
    steps, batch = x.shape[:2] if x.dim() == 3 else (1, x.shape[0])
    return Call(x, weights, states, Timeline(steps, batch, lengths, batch_sizes, resets), mask)


def _checked(*arguments: Any) -> Call:
    call = _gathered(*arguments)
    timeline, batch = call.timeline, call.timeline.batch
    if timeline.lengths is not None and (timeline.lengths.shape, timeline.lengths.dtype) != ((batch,), torch.int64):
        raise ArgumentError(f"lengths must be int64 of the shape ({batch},), not {tuple(timeline.lengths.shape)}")
    if timeline.batch_sizes is not None and (timeline.batch_sizes.dim(), timeline.batch_sizes.dtype) != (
        1,
        torch.int64,
    ):
        raise ArgumentError("a packed sequence's batch_sizes must be int64, one for each step")
    return call._replace(timeline=timeline.checked(len(call.x)))


def _kernels(key: str, x: Tensor, bfloat16: bool = False) -> Kernels:
    backend = choice.for_tensors(key, x.device, x.dtype, bfloat16)
    if not isinstance(backend, Kernels):
        raise ArgumentError(f"this graph was made for generated kernels, but none serve {x.device} now: trace it again")
    return backend


def _recurrence(key: str, *arguments: Any, bfloat16: bool = False) -> list[Tensor]:
    recurrence, call = Recurrence.from_key(key), _gathered(*arguments)._replace(bfloat16=bfloat16)
    if torch.onnx.is_in_onnx_export():
        return list(run_for_onnx(recurrence, call))
    if private.transformed():
        return list(run_transformed(recurrence, call))
    backend = choice.for_tensors(key, call.x.device, call.x.dtype)
    if not isinstance(backend, Kernels):
        return list(run_plainly(recurrence, call))
    return list(OperatorKernels(backend).forward(call, autograd.needs_gradients(call.inputs))[0])


def _forward(key: str, *arguments: Any, bfloat16: bool = False) -> list[Tensor]:
    call, save = _checked(*arguments[:-1]), arguments[-1]
    results, saved = _kernels(key, call.x, bfloat16).forward(call, save)
    return [*results, call.x.new_empty(0, dtype=precision.accumulator(call.x.dtype)) if saved is None else saved]


def _forward_shapes(key: str, *arguments: Any, bfloat16: bool = False) -> list[Tensor]:
    recurrence, call, save = Recurrence.from_key(key), _gathered(*arguments[:-1]), arguments[-1]
    x, carried, batch = call.x, precision.accumulator(call.x.dtype), call.timeline.batch
    if call.timeline.batch_sizes is not None:
        batch = call.states[0].shape[1] if call.states else torch.library.get_ctx().new_dynamic_size()  # type: ignore[assignment]
    shapes = state_shapes(recurrence, batch, call.is_cell)
    saved = x.new_empty(0, dtype=carried)
    if save:
        kernels, frames = _kernels(key, x, bfloat16), call.timeline.steps * call.timeline.batch
        saved = x.new_empty(frames, kernels.saved_width, dtype=torch.bfloat16 if kernels.bfloat16 else carried)
    finals = [x.new_empty(shape, dtype=carried) for shape in shapes]
    output = [] if call.is_cell else [x.new_empty(*x.shape[:-1], recurrence.output_size)]
    return [*output, *finals, saved]


def _backward(saved: Tensor, seeds: Any, needs_x: bool, needs_weights: bool, key: str, *arguments: Any) -> list[Tensor]:
    call = _checked(*arguments)
    found = _kernels(key, call.x, saved.dtype == torch.bfloat16).backward(call, saved, seeds, needs_x, needs_weights)
    return [each for each in found if each is not None]


def _backward_shapes(saved: Tensor, seeds: Any, needs_x: bool, needs_weights: bool, key: str, *arguments: Any) -> Any:
    call = _gathered(*arguments)
    needs = _needs(call, needs_x, needs_weights)
    return [each.new_empty(each.shape) for each, needed in zip(call.inputs, needs, strict=True) if needed]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor], **_: Any) -> None:
    ctx.key, x, weights, states, *rows, mask, _save = inputs
    ctx.weights = len(weights)
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)
    copies = [each if each is None else each.clone() for each in rows]  # callers often refill theirs before backward
    ctx.save_for_backward(output[-1], x, *weights, *states, *copies, mask)


def _differentiate(context: Any, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    _, needs_x, needs_weights, needs_states, *rest = context.needs_input_grad
    saved, x, *tensors = context.saved_tensors
    call = _gathered(x, tensors[: context.weights], tensors[context.weights : -4], *tensors[-4:])
    kernels, needs = OperatorKernels(_kernels(context.key, x)), [needs_x, *needs_weights, *needs_states]
    of_x, *found = autograd.backward(kernels, call, saved, seeds[:-1], needs, OperatorKernels)
    return None, of_x, found[: context.weights], found[context.weights :], *[None] * len(rest)


# After a graph break, Dynamo would trace into an operator's implementation.
for _name, _function, _dispatch_key in (
    ("recurrence", _recurrence, "CompositeImplicitAutograd"),
    ("recurrence", _recurrence, "FuncTorchBatched"),
    ("forward", _forward, "CompositeExplicitAutograd"),
    ("backward", _backward, "CompositeExplicitAutograd"),
):
    _library.impl(_name, private.without_dynamo(_function), _dispatch_key)
torch.library.register_fake("grukit::forward", _forward_shapes, lib=_library)
torch.library.register_fake("grukit::backward", _backward_shapes, lib=_library)
torch.library.register_autograd("grukit::forward", _differentiate, setup_context=_remember, lib=_library)
