"""A back end's call as a node of autograd's graph, with every derivative that torch can ask for."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from grukit.nn.backends import choice
from grukit.nn.backends.cudnn import TorchFunction
from grukit.nn.backends.interface import Backend, Call, Gradients, Kernels, Results
from grukit.nn.backends.plain import PlainTorch
from grukit.nn.backends.timeline import Timeline
from grukit.nn.torch_hooks import private
from grukit.nn.torch_hooks.recomputation import belong_to_transform, gradients, plain_gradients
from grukit.nn.torch_hooks.tangents import Tangent

PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))  # a subclass may have no memory of its own
_PLAIN_SEEDS = PLAIN_TYPES | {type(None)}
_REQUIRES_GRAD = attrgetter("requires_grad")

AsOperators = Callable[[Kernels], Kernels]


def needs_gradients(inputs: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, inputs))


def recorded(backend: Backend, call: Call, as_operators: AsOperators) -> Results:
    """Run an eager call that needs gradients. A backward pass that something watches goes through `as_operators`."""
    inputs = call.inputs
    if isinstance(backend, Kernels):
        return _KernelCall.apply((backend, call, as_operators), *inputs)
    if isinstance(backend, TorchFunction):
        results = backend.run(call)
        return _HigherDerivatives.apply((backend.run_plainly, call), *results, *inputs)
    return backend.run(call)


def recorded_under_grad(kernels: Kernels, call: Call, as_operators: AsOperators) -> Results:
    """Run a call inside a single `torch.func.grad` or `vjp`. Its timeline need not have been checked."""
    steps, batch, *rows, _ = call.timeline
    copies: list[Any] = [each if each is None else each.clone() for each in rows]  # callers often refill their own
    job = as_operators(kernels), _without_inputs(call._replace(timeline=Timeline(steps, batch, *copies))), as_operators
    return _KernelCallUnderGrad.apply(job, *call.inputs)[:-1]


def backward(
    kernels: Kernels, call: Call, saved: Tensor, seeds: Gradients, needs: Sequence[bool], as_operators: AsOperators
) -> Gradients:
    """From the gradients of the results to those of `call.inputs`. `needs` says which of these are wanted."""
    if not (given := [seed for seed in seeds if seed is not None]):
        return [None] * len(needs)
    if _is_batched(given):
        return plain_gradients(PlainTorch(kernels.recurrence).run, call, seeds, needs)
    wanted = needs[0], True in needs[1 : 1 + len(call.weights)]
    if torch.is_grad_enabled() or private.transformed():  # create_graph=True, which `torch.func.grad` always sets
        job = kernels, _without_inputs(call), saved, len(needs), wanted, as_operators
        return _KernelGradients.apply(job, *call.inputs, *seeds)
    return kernels.backward(call, saved, seeds, *wanted)


def _is_batched(seeds: Sequence[Tensor]) -> bool:
    return (private.transformed() and not private.only_grad()) or any(map(private.batched, seeds))


def _is_direct(tensors: Gradients) -> bool:
    """Whether kernels may read these tensors, with nothing watching."""
    return private.eager() and _PLAIN_SEEDS.issuperset(map(type, tensors))


def _without_inputs(call: Call) -> Call:
    """A node holds tensors only through `save_for_backward`, so that checkpointing and offloading see them."""
    return call.with_inputs((None,) * (1 + len(call.weights)))  # type: ignore[arg-type]


class _KernelCall(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, job: tuple[Kernels, Call, Any], *inputs: Tensor) -> tuple[Tensor, ...]:
        kernels, call, as_operators = job
        results, saved = kernels.forward(call, True)
        context.job = kernels, _without_inputs(call), as_operators
        context.save_for_backward(saved, *inputs)
        context.set_materialize_grads(False)
        return tuple(results)

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        (kernels, call, as_operators), (saved, *inputs) = context.job, context.saved_tensors
        if not _is_direct(seeds):
            kernels = as_operators(kernels)
        return None, *backward(
            kernels, call.with_inputs(inputs), saved, seeds, context.needs_input_grad[1:], as_operators
        )


class _KernelCallUnderGrad(torch.autograd.Function):
    """`_KernelCall` in the form that transforms need, which takes longer. Its last result is the saved activations."""

    @staticmethod
    def forward(job: tuple[Kernels, Call, Any], *inputs: Tensor) -> tuple[Tensor | None, ...]:
        results, saved = job[0].forward(job[1].with_inputs(inputs), True)
        return *results, saved

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Any, ...], results: tuple[Tensor, ...]) -> None:
        context.job, *inputs = arguments
        context.mark_non_differentiable(results[-1])
        context.save_for_backward(results[-1], *inputs)
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        return _KernelCall.backward(context, *seeds[:-1])


class _KernelGradients(torch.autograd.Function):
    """A backward pass that is itself to be differentiated: from the inputs and the seeds s to the gradients Jᵀ s.

    Their product with any v equals that of s with J v, the results' derivative along v. So the gradient of s is J v,
    and those of the inputs come from going back through J v from s. That is a call like any other, to any order.
    """

    @staticmethod
    def forward(job: tuple[Kernels, Call, Tensor, int, Any, AsOperators], *tensors: Any) -> Gradients:
        kernels, call, saved, inputs, wanted, _ = job
        return tuple(kernels.backward(call.with_inputs(tensors[:inputs]), saved, tensors[inputs:], *wanted))

    @staticmethod
    def setup_context(context: Any, arguments: tuple[Any, ...], _: Any) -> None:
        (kernels, call, *_, as_operators), *tensors = arguments
        context.job = kernels.recurrence, call, as_operators
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)

    @staticmethod
    def backward(context: Any, *direction: Tensor | None) -> tuple[Tensor | None, ...]:
        (recurrence, call, as_operators), tensors, count = context.job, context.saved_tensors, len(direction)
        needs, moves, moved = context.needs_input_grad[1:], [each is not None for each in direction], list[Tensor]()
        if not (given := [each for each in direction if each is not None]):
            return (None,) * (1 + len(needs))

        def plainly(own: Any) -> Gradients:
            return plain_gradients(PlainTorch(recurrence).run, call.with_inputs(own[:count]), own[count:], moves)

        def tangents(inputs: Any) -> Results:
            own = tangent.call(call.with_inputs(inputs))
            own = own._replace(timeline=own.timeline.checked(len(own.x)))
            moved.extend(tangent.results(recorded(choice.for_call(tangent.key, own), own, as_operators)))
            return moved

        tangent = Tangent(recurrence, call.with_inputs(direction))
        if not (tangent.key and _is_direct([*given, *tensors])) or _is_batched(given) or belong_to_transform(tensors):
            return None, *gradients(plainly, tensors, direction, needs)
        of_inputs = gradients(tangents, tensors[:count], tensors[count:], needs[:count])
        of_seeds = (each if torch.is_grad_enabled() else each.detach() for each in moved or tangents(tensors[:count]))
        return (
            None,
            *of_inputs,
            *(each if needed else None for each, needed in zip(of_seeds, needs[count:], strict=True)),
        )


class _HigherDerivatives(torch.autograd.Function):
    """Passes cuDNN's results on. Their gradients go back through cuDNN where it can serve, and otherwise round it."""

    @staticmethod
    def forward(context: Any, job: tuple[Callable[[Call], Results], Call], *tensors: Tensor) -> tuple[Tensor, ...]:
        plain, call = job
        results = len(tensors) - len(call.inputs)
        context.job = plain, _without_inputs(call)
        context.save_for_backward(*tensors[results:])
        context.set_materialize_grads(False)
        return tuple(each.detach() for each in tensors[:results])

    @staticmethod
    def backward(context: Any, *seeds: Tensor | None) -> tuple[Tensor | None, ...]:
        (plain, call), inputs = context.job, context.saved_tensors
        if not (torch.is_grad_enabled() or private.transformed() or _is_batched([e for e in seeds if e is not None])):
            return None, *seeds, *[None] * len(inputs)
        needs = context.needs_input_grad[1 + len(seeds) :]
        return None, *[None] * len(seeds), *plain_gradients(plain, call.with_inputs(inputs), seeds, needs)
