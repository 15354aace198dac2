"""The kernels as torch operators, for whatever records or intercepts a call: compile, export, tracers and modes.

`grukit::recurrence` is what a graph holds. It decomposes into `grukit::forward`, whose gradient is `grukit::backward`.
Each takes `Recurrence.key`, so a saved graph runs in any process that has imported grukit.nn.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from grukit.graph import Recurrence
from grukit.nn import choice, gradients, lowering, precision, rows, transforms
from grukit.nn.backend import Call, Kernels

_CALL = (
    "str key, Tensor x, Tensor[] weights, Tensor[] states, "
    "Tensor? lengths, Tensor? batch_sizes, Tensor? resets, Tensor? mask"
)
_library = torch.library.Library("grukit", "DEF")
_library.define(f"recurrence({_CALL}) -> Tensor[]")  # the output and the final states
_library.define(f"forward({_CALL}, bool keep) -> Tensor[]")  # those, and what is kept
_library.define(f"backward(Tensor kept, Tensor?[] seeds, bool needs_input, bool needs_weights, {_CALL}) -> Tensor[]")


def run(key: str, call: Call) -> tuple[Tensor, list[Tensor]]:
    output, *finals = torch.ops.grukit.recurrence(*_flat(key, call))
    return output, finals


def run_transformed(recurrence: Recurrence, call: Call) -> tuple[Tensor, list[Tensor]]:
    choice.warn_slow("vmap, grad, jvp or forward-mode differentiation is active")
    return lowering.run(recurrence, call)


def lower_for_onnx(recurrence: Recurrence, call: Call) -> tuple[Tensor, list[Tensor]]:
    """The hook for torch.onnx.export."""
    from grukit.nn import onnx_export

    return onnx_export.export(recurrence, call)


class OperatorKernels:
    """`Kernels` whose every call is an operator's."""

    def __init__(self, key: str) -> None:
        self.key = key

    def forward(self, call: Call, keep: bool) -> tuple[Tensor, list[Tensor], Tensor | None]:
        output, *finals, kept = torch.ops.grukit.forward(*_flat(self.key, call), keep)
        return output, finals, kept

    def backward(
        self,
        call: Call,
        kept: Tensor,
        output_gradient: Tensor | None,
        state_gradients: Sequence[Tensor | None],
        needs_input: bool,
        needs_weights: bool,
    ) -> tuple[Tensor | None, list[Tensor] | None, list[Tensor] | None]:
        seeds = [output_gradient, *state_gradients]
        found = torch.ops.grukit.backward(kept, seeds, needs_input, needs_weights, *_flat(self.key, call))
        end = needs_input + needs_weights * len(call.weights)
        return found[0] if needs_input else None, found[needs_input:end], found[end:]


def _flat(key: str, call: Call) -> tuple[Any, ...]:
    states = list(call.states or ())
    return key, call.x, list(call.weights), states, call.lengths, call.batch_sizes, call.resets, call.mask


def _gathered(key: str, x: Tensor, weights: list[Tensor], states: list[Tensor], *rest: Any) -> tuple[Recurrence, Call]:
    return Recurrence.from_key(key), Call(x, weights, states or None, *rest)


def _kernels(recurrence: Recurrence, x: Tensor) -> Kernels:
    kernels = choice.kernels_for(recurrence, x.device, x.dtype)
    if kernels is None:
        raise RuntimeError(f"this graph was made for generated kernels, but none serve {x.device} now: trace it again")
    return kernels


def _recurrence(*arguments: Any) -> list[Tensor]:
    recurrence, call = _gathered(*arguments)
    if torch.onnx.is_in_onnx_export():
        output, finals = lower_for_onnx(recurrence, call)
    elif transforms.transformed():
        output, finals = run_transformed(recurrence, call)
    elif choice.kernels_for(recurrence, call.x.device, call.x.dtype) is None:
        if call.lengths is not None:
            rows.check_lengths(call.lengths, call.x.shape[0])
        output, finals = lowering.run(recurrence, call)
    else:
        keep = gradients.are_needed(call.inputs)
        output, finals, _ = OperatorKernels(arguments[0]).forward(call, keep)
    return [output, *finals]


def _forward(*arguments: Any) -> list[Tensor]:
    recurrence, call = _gathered(*arguments[:-1])
    if call.lengths is not None:
        rows.check_lengths(call.lengths, call.x.shape[0])
    output, finals, kept = _kernels(recurrence, call.x).forward(call, arguments[-1])
    return [output, *finals, output.new_empty(0, dtype=precision.accumulator(output.dtype)) if kept is None else kept]


def _forward_shapes(*arguments: Any) -> list[Tensor]:
    recurrence, call = _gathered(*arguments[:-1])
    x, directions, hidden = call.x, len(recurrence.reverse), recurrence.hidden_size
    carried = precision.accumulator(x.dtype)
    if call.batch_sizes is None:
        batch: Any = x.shape[1]
    else:
        batch = call.states[0].shape[1] if call.states else torch.library.get_ctx().new_dynamic_size()
    finals = [x.new_empty(directions, batch, hidden, dtype=carried) for _ in recurrence.equations.states]
    frames = x.shape[0] * (x.shape[1] if call.batch_sizes is None else 1)
    kept = (frames, _kernels(recurrence, x).kept_width) if arguments[-1] else (0,)
    output = x.new_empty(*x.shape[:-1], directions * hidden)
    return [output, *finals, x.new_empty(kept, dtype=carried)]


def _backward(kept: Tensor, seeds: list[Any], needs_input: bool, needs_weights: bool, *arguments: Any) -> list[Tensor]:
    recurrence, call = _gathered(*arguments)
    kernels = _kernels(recurrence, call.x)
    of_x, of_weights, of_states = kernels.backward(call, kept, seeds[0], seeds[1:], needs_input, needs_weights)
    return [*([] if of_x is None else [of_x]), *(of_weights or ()), *(of_states or ())]


def _backward_shapes(kept: Tensor, seeds: Any, needs_input: bool, needs_weights: bool, *arguments: Any) -> list[Tensor]:
    _, x, weights, states, *_ = arguments
    return [each.new_empty(each.shape) for each in [x] * needs_input + weights * needs_weights + states]


def _remember(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
    ctx.key = inputs[0]
    ctx.mark_non_differentiable(output[-1])
    ctx.set_materialize_grads(False)
    call = gradients.with_own_rows(_gathered(*inputs[:-1])[1])
    ctx.arrays, ctx.inputs = len(call.weights), len(call.inputs)
    ctx.save_for_backward(output[-1], *call.inputs, *call[3:])


def _differentiate(context: Any, seeds: list[Tensor | None]) -> tuple[Any, ...]:
    _, needs_input, needs_weights, needs_states, *rest = context.needs_input_grad
    needs = [needs_input, *needs_weights, *needs_states]
    recurrence, (kept, *saved) = Recurrence.from_key(context.key), context.saved_tensors
    call = Call.of(saved[: context.inputs], context.arrays, *saved[context.inputs :])
    of_x, *found = gradients.backward(recurrence, OperatorKernels(context.key), call, kept, seeds[:-1], needs)
    return None, of_x, found[: context.arrays], found[context.arrays :], *[None] * len(rest)


# After a graph break, Dynamo would trace into an operator's implementation.
for _name, _function, _dispatch_key in (
    ("recurrence", _recurrence, "CompositeImplicitAutograd"),
    ("recurrence", _recurrence, "FuncTorchBatched"),
    ("forward", _forward, "CompositeExplicitAutograd"),
    ("backward", _backward, "CompositeExplicitAutograd"),
):
    _library.impl(_name, transforms.without_dynamo(_function), _dispatch_key)
torch.library.register_fake("grukit::forward", _forward_shapes, lib=_library)
torch.library.register_fake("grukit::backward", _backward_shapes, lib=_library)
torch.library.register_autograd("grukit::forward", _differentiate, setup_context=_remember, lib=_library)
