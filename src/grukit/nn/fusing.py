"""Turn a model's torch.nn layers into grukit's, and back, in place."""

import warnings
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from grukit.errors import ArgumentTypeError, ModelError
from grukit.nn.backends import precision
from grukit.nn.family import GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell
from grukit.nn.stack import Stack
from grukit.nn.torch_hooks.subclassing import TORCH_CLASSES, torch_class_of

M = TypeVar("M", bound=torch.nn.Module)

TWINS: dict[type, type] = dict(zip(TORCH_CLASSES, (GRU, LSTM, RNN, GRUCell, LSTMCell, RNNCell), strict=True))
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


def fuse(model: M) -> M:
    """Make each torch.nn GRU, LSTM and RNN, and each of their cells, in `model` a grukit layer, and return the model.

    The modules stay the same objects, with their parameters, state-dict keys, hooks and mode, so optimisers and
    checkpoints carry on. A warning names any that are left as they are, with the reason.

    Example:
        model = grukit.fuse(torch.nn.ModuleDict({"encoder": torch.nn.GRU(16, 32), "head": torch.nn.Linear(32, 1)}))
    """

    def convert(module: torch.nn.Module) -> None:
        twin = twin_of(module)
        _become(module, _blank(torch_class_of(type(module)), module), twin)

    def is_torchs(module: torch.nn.Module) -> bool:
        return isinstance(module, torch.nn.RNNBase | torch.nn.RNNCellBase) and not isinstance(module, Stack)

    return _converted("fuse", model, is_torchs, convert)


def unfuse(model: M) -> M:
    """Make each grukit GRU, LSTM and RNN, and each of their cells, in `model` torch's own layer, and return the model.

    This is the way back from `fuse`, for tools that know only torch's exact classes, such as `quantize_dynamic` and
    `torch.jit.script`. The modules stay the same objects, as in `fuse`. torch's layers take no `lengths` or `resets`.
    A warning names any layer that torch cannot reproduce, such as another cell or a GRU with `reset_after=False`.

    Example:
        small = torch.ao.quantization.quantize_dynamic(grukit.unfuse(copy.deepcopy(model)))
    """

    def convert(module: Any) -> None:
        kind = torch_class_of(type(module))
        if kind is None or module.recurrent_dropout:
            raise ModelError("torch has no layer with its cell and options")
        _become(module, _blank(TWINS[kind], module), _blank(kind, module))
        module.to()  # torch's layer lists its weights anew whenever it is moved

    return _converted("unfuse", model, lambda module: isinstance(module, Stack), convert)


def _converted(name: str, model: M, chosen: Callable[[Any], bool], convert: Callable[[Any], None]) -> M:
    if not isinstance(model, torch.nn.Module):
        raise ArgumentTypeError(f"{name} takes a torch.nn.Module, not a value of type {type(model).__name__}")
    left = []
    for path, module in model.named_modules():
        if chosen(module):
            try:
                convert(module)
            except ModelError as reason:
                left.append(f"{path or 'the model'} ({type(module).__name__}): {reason}")
    if left:
        warnings.warn(f"grukit.{name} left as they are: " + "; ".join(left), stacklevel=3)
    return model


def twin_of(module: Any) -> Stack:
    """The grukit layer, on the meta device, that computes what a torch layer does if given its parameters."""
    kind = torch_class_of(type(module))
    if kind is None:
        raise ModelError("grukit has no twin of this class; its layers take single steps with .step()")
    twin = _blank(TWINS[kind], module)
    for name, expected in twin.named_parameters():
        if parametrize.is_parametrized(module, name):  # reading it could run a step of spectral norm
            continue
        found = getattr(module, name, None)
        if not isinstance(found, torch.Tensor) or found.shape != expected.shape or found.dtype not in precision.FLOATS:
            raise ModelError(f"its {name} is not a floating-point tensor of shape {tuple(expected.shape)}")
    return twin


def _blank(kind: Any, like: Any) -> Any:
    """A layer of this class, torch's or ours, with the settings of `like` and without weights."""
    if issubclass(kind, torch.nn.RNNCellBase):
        activation = {"nonlinearity": like.nonlinearity} if issubclass(kind, torch.nn.RNNCell) else {}
        return kind(like.input_size, like.hidden_size, bool(like.bias), device="meta", **activation)
    options: dict[str, Any] = {name: bool(getattr(like, name)) for name in ("bias", "batch_first", "bidirectional")}
    if issubclass(kind, torch.nn.LSTM):
        options["proj_size"] = like.proj_size
    if issubclass(kind, torch.nn.RNN):
        options["nonlinearity"] = like.mode.removeprefix("RNN_").lower()
    blank = kind(like.input_size, like.hidden_size, like.num_layers, device="meta", **options)
    blank.dropout = like.dropout
    return blank


def _become(module: torch.nn.Module, old: torch.nn.Module, new: torch.nn.Module) -> None:
    """Give `module` the class and settings of `new` in place of those of `old`, and keep all that its user added."""
    # A subclass that only builds its weights in its own way loses nothing by this. One with methods would.
    added = [each for each in parametrize.type_before_parametrizations(module).__mro__ if not isinstance(old, each)]
    added = [each for each in added if each.__module__ != "abc"]
    own = {name for each in added for name, value in vars(each).items() if callable(value) or name[:2] != "__"}
    if own := (own - {"__init__"}) | ({"forward"} & vars(module).keys()):
        raise ModelError(f"it has its own {'forward' if 'forward' in own else min(own)}")
    if taken := set(dir(module)).difference(dir(old), dir(type(module))).intersection(dir(new)):
        raise ModelError(f"the new layer needs the name of its attribute {min(taken)}")
    kind: type = type(new)
    if parametrize.is_parametrized(module):  # its class was made for it alone, and holds a property for each tensor
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    for name in vars(old).keys() - _OF_EVERY_MODULE:
        vars(module).pop(name, None)
    vars(module).update({name: value for name, value in vars(new).items() if name not in _OF_EVERY_MODULE})
    module.__class__ = kind
