"""What torch is doing to the current call. The package's only private torch calls are here."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling

_transform = torch._C._functorch.peek_interpreter_stack
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_tracing = torch._C._is_tracing
_is_batched = torch._C._functorch.is_legacy_batchedtensor

unwrapped = torch._C._functorch.unwrap_if_dead  # a tensor that outlived its transform, as an ordinary one
without_dynamo = torch._disable_dynamo  # torch.compiler.disable would import Dynamo now, which takes seconds

HANDLE = "_cdata"  # the attribute with the address of a tensor's implementation
PLAIN_TYPES = frozenset((Tensor, torch.nn.Parameter))  # a subclass may have no memory of its own


def transformed() -> bool:
    """Whether vmap, grad, jvp or forward-mode differentiation is active. They see through torch operations alone."""
    return _transform() is not None or forward_ad._current_level >= 0


def intercepted() -> bool:
    """Whether a tracer or a dispatch mode is watching. They see operators, but not what a kernel writes."""
    return _dispatch_modes() > 0 or _is_tracing()


def eager() -> bool:
    """Whether tensors hold values that Python may read, and nothing is recording what it does with them."""
    return not (  # spelled out, since single steps ask and more calls would show
        is_compiling()
        or _transform() is not None
        or forward_ad._current_level >= 0
        or _dispatch_modes()
        or _is_tracing()
    )


def untransformed_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """`function.apply` for an eager call, without the 12 µs in which it looks for transforms."""
    return super(torch.autograd.Function, function).apply  # type: ignore[misc]


def batched(gradient: Tensor) -> bool:
    """Whether it stands for many gradients, as with `is_grads_batched=True` or a vectorised Jacobian."""
    return _is_batched(gradient)


def require(condition: Tensor, message: str) -> None:
    """A check of values that a graph can hold."""
    if not is_compiling() and transformed():
        condition = torch.func.debug_unwrap(condition)
    torch._assert_async(condition.all(), message)
