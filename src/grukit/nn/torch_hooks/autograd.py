"""A back end's call as a node of autograd's graph, with every derivative that torch can ask for."""

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor

from grukit.nn.backends.cudnn import TorchFunction
from grukit.nn.backends.interface import Backend, Call, Gradients, Kernels, Results, warn_slow
from grukit.nn.backends.plain import PlainTorch
from grukit.nn.torch_hooks import private

PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))  # a subclass may have no memory of its own
_PLAIN_SEEDS = PLAIN_TYPES | {type(None)}
_REQUIRES_GRAD = attrgetter("requires_grad")


def needs_gradients(inputs: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(map(_REQUIRES_GRAD, inputs))


def recorded(backend: Backend, call: Call, as_operators: Callable[[Kernels], Kernels]) -> Results:
    """Run an eager call that needs gradients. A backward pass that something watches goes through `as_operators`."""
    inputs = call.inputs
    if isinstance(backend, Kernels):
        return _KernelCall.apply((backend, call, as_operators), *inputs)
    if isinstance(backend, TorchFunction):
        results = backend.run(call)
        return _HigherDerivatives.apply((backend.run_plainly, call), *results, *inputs)
    return backend.run(call)


def backward(kernels: Kernels, call: Call, saved: Tensor, seeds: Gradients, needs: Sequence[bool]) -> Gradients:
    """From the gradients of the results to those of `call.inputs`. `needs` says which of these are wanted."""
    if not (given := [seed for seed in seeds if seed is not None]):
        return [None] * len(needs)
    if _beyond_kernels(given):
        return _recomputed(PlainTorch(kernels.recurrence).run, call, seeds, needs)
    return kernels.backward(call, saved, seeds, needs[0], True in needs[1 : 1 + len(call.weights)])


def _beyond_kernels(seeds: Sequence[Tensor]) -> bool:
    """Whether this backward pass is batched, or is itself to be differentiated."""
    return torch.is_grad_enabled() or private.transformed() or any(map(private.batched, seeds))


def _recomputed(plain: Callable[[Call], Results], call: Call, seeds: Gradients, needs: Sequence[bool]) -> Gradients:
    """A backward pass that runs the call again as plain operations, and lets autograd go through those."""
    warn_slow("its gradient is batched, or is to be differentiated again (create_graph=True)")
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Without aliases, a weight's gradient would also take the paths through earlier calls that made x or a state.
        aliases = [each.view_as(each) for each in call.inputs]
        results = zip(plain(call.with_inputs(aliases)), seeds, strict=True)
    pairs = [(result, seed) for result, seed in results if seed is not None and result.requires_grad]
    if not pairs:
        return [None] * len(needs)
    wanted = [each for each, needed in zip(aliases, needs, strict=True) if needed]
    roots, given = zip(*pairs, strict=True)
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
        if not private.eager() or not _PLAIN_SEEDS.issuperset(map(type, seeds)):
            kernels = as_operators(kernels)
        return None, *backward(kernels, call.with_inputs(inputs), saved, seeds, context.needs_input_grad[1:])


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
        if not _beyond_kernels([seed for seed in seeds if seed is not None]):
            return None, *seeds, *[None] * len(inputs)
        needs = context.needs_input_grad[1 + len(seeds) :]
        return None, *[None] * len(seeds), *_recomputed(plain, call.with_inputs(inputs), seeds, needs)
