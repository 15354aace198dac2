"""The backward pass of a kernel call, for eager mode and for the operators alike."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from grukit.graph import Recurrence
from grukit.nn import choice, lowering, transforms
from grukit.nn.backend import Call

WHY_RECOMPUTED = "its gradient is batched, or is to be differentiated again (create_graph=True)"


def are_needed(inputs: Sequence[Tensor]) -> bool:
    return torch.is_grad_enabled() and any(each.requires_grad for each in inputs)


def with_own_rows(call: Call) -> Call:
    """Callers often refill their lengths and resets in place before backward, so those are copied."""
    lengths, batch_sizes, resets = (each if each is None else each.clone() for each in call[3:-1])
    return Call(call.x, call.weights, call.states, lengths, batch_sizes, resets, call.mask)


def needs_recomputing(seeds: Sequence[Tensor | None]) -> bool:
    batched = any(seed is not None and transforms.batched(seed) for seed in seeds)
    return batched or torch.is_grad_enabled() or transforms.transformed()


def backward(
    recurrence: Recurrence,
    kernels: Any,
    call: Call,
    kept: Tensor,
    seeds: Sequence[Tensor | None],
    needs: Sequence[bool],
) -> list[Tensor | None]:
    """From the gradients of the output and the final states to those of x, the weights and the states, as needed."""
    weights, states = call.weights, call.states or ()
    if all(seed is None for seed in seeds):
        return [None] * len(needs)
    if needs_recomputing(seeds):
        return _recomputed(recurrence, call, seeds, needs)
    if not kept.numel():  # the call was traced without gradients
        kept = kernels.forward(call, True)[2]
    needs_weights = any(needs[1 : 1 + len(weights)])
    of_x, of_weights, of_states = kernels.backward(call, kept, seeds[0], seeds[1:], needs[0], needs_weights)
    found = [of_x, *(of_weights or [None] * len(weights)), *(of_states or [None] * len(states))]
    return [gradient if needed else None for gradient, needed in zip(found, needs, strict=True)]


def _recomputed(
    recurrence: Recurrence, call: Call, seeds: Sequence[Tensor | None], needs: Sequence[bool]
) -> list[Tensor | None]:
    choice.warn_slow(WHY_RECOMPUTED)

    def plain(*inputs: Tensor) -> Sequence[Tensor]:
        output, finals = lowering.run(recurrence, Call.of(inputs, len(call.weights), *call[3:]))
        return output, *finals

    return through(plain, call.inputs, seeds, needs)


def through(
    plain: Callable[..., Sequence[Tensor]], inputs: Sequence[Any], seeds: Sequence[Tensor | None], needs: Sequence[bool]
) -> list[Tensor | None]:
    """A backward pass that runs `plain(*inputs)` again, so that it can be batched and differentiated in turn."""
    again = torch.is_grad_enabled()
    with torch.enable_grad():
        # Without aliases, a weight's gradient would also take the paths through earlier calls that made x or a state.
        aliases: list[Any] = [each if each is None else each.view_as(each) for each in inputs]
        results = zip(plain(*aliases), seeds, strict=True)
    pairs = [(result, seed) for result, seed in results if seed is not None and result.requires_grad]
    if not pairs:
        return [None] * len(needs)
    wanted = [each for each, needed in zip(aliases, needs, strict=True) if needed]
    roots, given = zip(*pairs, strict=True)
    found = iter(torch.autograd.grad(roots, wanted, given, create_graph=again, allow_unused=True))
    return [next(found) if needed else None for needed in needs]
