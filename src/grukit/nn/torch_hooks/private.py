"""The one module that touches torch's private names.

torch has no public way to ask what it is doing to a call. Each name is tried when this module loads. If one is missing
or has changed, its question gets the cautious answer, which is slower and always right, and a warning says so.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from operator import attrgetter
from types import ModuleType
from typing import Any

import torch
import wrapt
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_compiling
from torch.jit import is_tracing

from grukit.errors import ArgumentError
from grukit.nn.backends.interface import warn_slow


def _changed(name: str) -> None:
    warn_slow(f"torch {torch.__version__} has changed {name}: a newer grukit may know it", "more slowly than it could")


def _found(name: str, works: Callable[[Any], bool], substitute: Callable[..., Any]) -> Any:
    """`torch.<name>` if it passes a trial, and otherwise `substitute` with a warning at its first use."""

    def warning(*arguments: Any) -> Any:
        if not is_compiling():
            _changed(f"torch.{name}")
        return substitute(*arguments)

    try:
        function = attrgetter(name)(torch)
        return function if works(function) else warning
    except Exception:  # whatever a changed function may raise
        return warning


def _assert_in_python(condition: Tensor, message: str) -> None:
    if not condition:
        raise ArgumentError(message)


_SAMPLE = torch.ones((), device="cpu")
_current_transform = _found("_C._functorch.peek_interpreter_stack", lambda ask: ask() is None, lambda: True)
_dispatch_modes = _found("_C._len_torch_dispatch_stack", lambda ask: type(ask()) is int, lambda: 1)
_assert_in_graph = _found("_assert_async", lambda check: check(_SAMPLE, "") is None, _assert_in_python)

# Whether a gradient stands for many, as with `is_grads_batched=True` or a vectorised Jacobian.
batched = _found("_C._functorch.is_legacy_batchedtensor", lambda ask: ask(_SAMPLE) is False, lambda _: True)

# The public torch.compiler.disable imports Dynamo at once, which takes seconds.
without_dynamo = getattr(torch, "_disable_dynamo", torch.compiler.disable)


@contextmanager
def without_printed_traces() -> Iterator[None]:
    """The TorchScript exporter prints the whole of a trace that it fails on, whatever its `verbose`."""
    printer = getattr(torch._C, "_jit_onnx_log", None)
    vars(torch._C)["_jit_onnx_log"] = lambda *_: None
    try:
        yield
    finally:
        vars(torch._C)["_jit_onnx_log"] = printer


def transformed() -> bool:
    """Whether vmap, grad, jvp or forward-mode differentiation is active. They see through torch's operations alone."""
    level = getattr(forward_ad, "_current_level", None)
    if type(level) is not int:
        _changed("torch.autograd.forward_ad._current_level")
        return True
    return level >= 0 or _current_transform() is not None


def only_grad() -> bool:
    """Whether the one active transform is a single `torch.func.grad` or `vjp`."""
    transform = _current_transform()
    try:
        return (transform.key().name, transform.level(), forward_ad._current_level) == ("Grad", 1, -1)
    except (AttributeError, TypeError):  # there is none, or torch has changed
        return False


def eager() -> bool:
    """Whether tensors hold values that Python may read, and nothing is recording what it does with them."""
    return not (is_compiling() or transformed() or _dispatch_modes() or is_tracing())


def require(condition: Tensor, message: str) -> None:
    """A check of values that a graph can hold."""
    if not is_compiling() and transformed():
        condition = torch.func.debug_unwrap(condition)
    _assert_in_graph(condition.all(), message)


def forward_hooks(module: torch.nn.Module) -> tuple[list[Any], list[Any]]:
    """The hooks that run before a module's `forward`, and those that run after it."""
    before, after = (vars(module).get(name) for name in ("_forward_pre_hooks", "_forward_hooks"))
    if before is None or after is None:
        raise ArgumentError(f"torch {torch.__version__} hides a module's hooks, which may change it: upgrade grukit")
    return list(before.values()), list(after.values())


def let_dynamo_trace(kind: type) -> None:
    """Dynamo refuses any instance of torch's recurrent layers, unless `allow_rnn` is set.

    That setting would also make it unroll torch's own layers. So it is set only while Dynamo takes in one of `kind`.
    """

    def patch(builder: ModuleType) -> None:
        def wrap_module(original: Any, _: Any, positional: Any, named: Any) -> Any:
            if not any(isinstance(each, kind) for each in positional):
                return original(*positional, **named)
            with builder.config.patch(allow_rnn=True):
                return original(*positional, **named)

        try:
            attrgetter("config.allow_rnn", "config.patch", "VariableBuilder.wrap_module")(builder)
        except AttributeError:
            _changed("how Dynamo treats recurrent layers, so that they may break a compiled graph")
        else:
            wrapt.wrap_function_wrapper(builder, "VariableBuilder.wrap_module", wrap_module)

    wrapt.register_post_import_hook(patch, "torch._dynamo.variables.builder")


class WeightLists:
    """The private lists of torch's recurrent layers, which much initialisation code reads. Ours are never stale."""

    weight_names: list[list[str]]

    @property
    def _all_weights(self) -> list[list[str]]:
        return self.weight_names

    @property
    def _flat_weights_names(self) -> list[str]:
        return [name for names in self.weight_names for name in names]

    @property
    def _flat_weights(self) -> list[Tensor | None]:
        return [getattr(self, name, None) for name in self._flat_weights_names]

    def _init_flat_weights(self) -> None:
        """There is nothing to refresh."""
