"""A back end's call as a node of autograd's graph, with every derivative that torch can ask for."""

from collections.abc import Callable, Sequence
from itertools import compress
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from grukit.nn.backends import choice
from grukit.nn.backends.cudnn import TorchFunction
from grukit.nn.backends.interface import Backend, Call, Gradients, Kernels, Results, warn_slow
from grukit.nn.backends.plain import PlainTorch
from grukit.nn.torch_hooks import private
from grukit.nn.torch_hooks.tangents import tangent_results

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


def backward(
    kernels: Kernels, call: Call, saved: Tensor, seeds: Gradients, needs: Sequence[bool], as_operators: AsOperators
) -> Gradients:
    """From the gradients of the results to those of `call.inputs`. `needs` says which of these are wanted."""
    if not (given := [seed for seed in seeds if seed is not None]):
        return [None] * len(needs)
    if _is_batched(given) or (torch.is_grad_enabled() and not _is_direct([*given, *call.inputs])):
        return _recomputed(PlainTorch(kernels.recurrence).run, call, seeds, needs)
    wanted = needs[0], True in needs[1 : 1 + len(call.weights)]
    if torch.is_grad_enabled():  # create_graph=True
        return _KernelGradients.apply((kernels, call, saved, wanted, as_operators), *call.inputs, *seeds)
    return kernels.backward(call, saved, seeds, *wanted)


def _is_batched(seeds: Sequence[Tensor]) -> bool:
    return private.transformed() or any(map(private.batched, seeds))


def _is_direct(tensors: Gradients) -> bool:
    """Whether kernels may read these tensors, with nothing watching."""
    return private.eager() and _PLAIN_SEEDS.issuperset(map(type, tensors))


def _recomputed(plain: Callable[[Call], Results], call: Call, seeds: Gradients, needs: Sequence[bool]) -> Gradients:
    """A backward pass that runs the call again as plain operations, and lets autograd go through those."""
    warn_slow("its gradient is batched, or has derivatives that no kernel computes")
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        aliases = _aliases(call.inputs)
        results = plain(call.with_inputs(aliases))
    return _gradients(results, seeds, aliases, needs, again)


def _aliases(tensors: Sequence[Any]) -> list[Any]:
    """Without aliases, a weight's gradient would also take the paths through earlier calls that made x or a state."""
    return [each if each is None else each.view_as(each) for each in tensors]


def _gradients(results: Gradients, seeds: Gradients, of: Gradients, needs: Sequence[bool], again: bool) -> Gradients:
    """As `torch.autograd.grad`, with None for zeros. With `again`, the gradients can be differentiated."""
    pairs = [(a, seed) for a, seed in zip(results, seeds, strict=True) if not (a is None or seed is None)]
    if not (pairs := [pair for pair in pairs if pair[0].requires_grad]) or True not in needs:
        return [None] * len(needs)
    roots, given = zip(*pairs, strict=True)
    wanted: list[Any] = list(compress(of, needs))
    found = iter(torch.autograd.grad(roots, wanted, given, create_graph=again, allow_unused=True))
    return [next(found) if needed else None for needed in needs]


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


class _KernelGradients(torch.autograd.Function):
    """A backward pass that is itself to be differentiated: from the inputs and the seeds s to the gradients Jᵀ s.

    Their product with any v equals that of s with J v, the results' derivative along v. So the gradient of s is J v,
    and those of the inputs come from going back through J v from s. That is a call like any other, to any order.
    """

    @staticmethod
    def forward(context: Any, job: tuple[Kernels, Call, Tensor, Any, AsOperators], *tensors: Any) -> Gradients:
        kernels, call, saved, wanted, as_operators = job
        context.job = kernels.recurrence, _without_inputs(call), as_operators
        context.save_for_backward(*tensors)
        context.set_materialize_grads(False)
        return tuple(kernels.backward(call, saved, tensors[len(call.inputs) :], *wanted))

    @staticmethod
    def backward(context: Any, *direction: Tensor | None) -> tuple[Tensor | None, ...]:
        (recurrence, call, as_operators), needs, count = context.job, context.needs_input_grad[1:], len(direction)

        def run(key: str, call: Call) -> Results:
            return recorded(choice.for_call(key, call), call, as_operators)

        if not (given := [each for each in direction if each is not None]):
            return (None,) * (1 + len(needs))
        again, moved = torch.is_grad_enabled(), None
        with torch.enable_grad():
            aliases = _aliases(context.saved_tensors)
            call, seeds = call.with_inputs(aliases[:count]), aliases[count:]
            if _is_direct(given) and not _is_batched(given):
                moved = tangent_results(recurrence, call, direction, run)
            if moved is None:
                first = _recomputed(PlainTorch(recurrence).run, call, seeds, needs[:count])
                return None, *_gradients(first, direction, aliases, needs, again)
        of_seeds = [
            (each if again else each.detach()) if needed else None
            for each, needed in zip(moved, needs[count:], strict=True)
        ]
        return None, *_gradients(moved, seeds, call.inputs, needs[:count], again), *of_seeds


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
        if not (torch.is_grad_enabled() or _is_batched([seed for seed in seeds if seed is not None])):
            return None, *seeds, *[None] * len(inputs)
        needs = context.needs_input_grad[1 + len(seeds) :]
        return None, *[None] * len(seeds), *_recomputed(plain, call.with_inputs(inputs), seeds, needs)
