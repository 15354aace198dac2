"""Gradients that come from running a function again, so that autograd can go back through it."""

from collections.abc import Callable, Sequence
from itertools import compress
from typing import Any

import torch

from grukit.nn.backends.interface import Call, Gradients, Results, warn_slow


def plain_gradients(plain: Callable[[Call], Results], call: Call, seeds: Gradients, needs: Sequence[bool]) -> Gradients:
    """A backward pass through the call as plain operations."""
    warn_slow("its gradient is batched, or has derivatives that no kernel computes")
    return gradients(lambda inputs: plain(call.with_inputs(inputs)), call.inputs, seeds, needs)


def gradients(function: Callable[[Any], Gradients], tensors: Gradients, seeds: Gradients, needs: Sequence[bool]) -> Any:
    """From the gradients of `function(tensors)` to those of the tensors that `needs` marks. None stands for zeros."""
    seeded, again = [seed is not None for seed in seeds], torch.is_grad_enabled()
    if True not in needs:
        return [None] * len(needs)

    def seeded_results(*wanted: Any) -> list[Any]:
        return list(compress(function(_merged(wanted, needs, tensors)), seeded))

    wanted: list[Any] = list(compress(tensors, needs))
    given: list[Any] = list(compress(seeds, seeded))
    # Autograd itself would not record the tensors of a transform that has ended.
    if belong_to_transform(tensors) or not all(each.requires_grad for each in wanted):
        return _merged(torch.func.vjp(seeded_results, *wanted)[1](given), needs)
    with torch.enable_grad():
        # Without aliases, a weight's gradient would also take the paths through earlier calls that made x or a state.
        wanted = [each.view_as(each) for each in wanted]
        pairs = zip(seeded_results(*wanted), given, strict=True)
    if not (recorded := [(result, seed) for result, seed in pairs if result is not None and result.requires_grad]):
        return [None] * len(needs)
    roots, root_seeds = zip(*recorded, strict=True)
    return _merged(torch.autograd.grad(roots, wanted, root_seeds, create_graph=again, allow_unused=True), needs)


def belong_to_transform(tensors: Gradients) -> bool:
    return any(each is not None and torch.func.debug_unwrap(each) is not each for each in tensors)


def _merged(chosen: Sequence[Any], marks: Sequence[bool], others: Gradients = ()) -> list[Any]:
    """`chosen` in the marked places, and elsewhere `others` or None."""
    remaining = iter(chosen)
    return [
        next(remaining) if mark else other for mark, other in zip(marks, others or [None] * len(marks), strict=True)
    ]
