"""Turn a model's torch.nn layers into grukit's, in place."""

import warnings
from typing import Any, TypeVar

import torch
from torch.nn.utils import parametrize

from grukit.nn import precision
from grukit.nn.family import GRU, LSTM, RNN, GRUCell
from grukit.nn.stack import Stack

M = TypeVar("M", bound=torch.nn.Module)

TWINS: dict[type, type] = {torch.nn.GRU: GRU, torch.nn.LSTM: LSTM, torch.nn.RNN: RNN, torch.nn.GRUCell: GRUCell}
_OF_EVERY_MODULE = frozenset(vars(torch.nn.Module()))


def fuse(model: M) -> M:
    """Make each torch.nn GRU, GRUCell, LSTM and RNN in `model` a grukit layer, and return the model.

    The modules stay the same objects, with their parameters, hooks and mode. A warning names any that are left.
    """
    if not isinstance(model, torch.nn.Module):
        raise TypeError(f"fuse takes a torch.nn.Module, not a value of type {type(model).__name__}")
    left = []
    for name, module in model.named_modules():
        if isinstance(module, torch.nn.RNNBase | torch.nn.RNNCellBase):
            try:
                _check_nothing_is_lost(module)
                _become(module, twin_of(module))
            except ValueError as reason:
                left.append(f"{name or 'the model'} ({type(module).__name__}): {reason}")
    if left:
        warnings.warn("grukit.fuse left as they are: " + "; ".join(left), stacklevel=2)
    return model


def twin_of(module: Any) -> Stack:
    """The grukit layer, on the meta device, that computes what a torch layer does if given its parameters."""
    kind = next((TWINS[each] for each in type(module).__mro__ if each in TWINS), None)
    if kind is None:
        raise ValueError("grukit has no twin of this class; its layers take single steps with .step()")
    if kind is GRUCell:
        twin = GRUCell(module.input_size, module.hidden_size, module.bias, "meta")
    else:
        options = {"activation": module.mode.removeprefix("RNN_")} if kind is RNN else {}
        options |= {name: getattr(module, name) for name in ("bias", "batch_first", "bidirectional", "proj_size")}
        twin = kind(module.input_size, module.hidden_size, module.num_layers, device="meta", **options)
        twin.dropout = module.dropout
    for name, expected in twin.named_parameters():
        if parametrize.is_parametrized(module, name):  # reading it could run a step of spectral norm
            continue
        found = getattr(module, name, None)
        if not isinstance(found, torch.Tensor) or found.shape != expected.shape or found.dtype not in precision.FLOATS:
            raise ValueError(f"its {name} is not a floating-point tensor of shape {tuple(expected.shape)}")
    return twin


def _check_nothing_is_lost(module: torch.nn.Module) -> None:
    """A subclass that only builds its weights in its own way can become a grukit layer; one with methods cannot."""
    kind = parametrize.type_before_parametrizations(module)
    added = [each for each in kind.__mro__ if each.__module__ not in ("builtins", "abc") and not _is_torchs(each)]
    own = {name for each in added for name, value in vars(each).items() if callable(value) or name[:2] != "__"}
    if own := (own - {"__init__"}) | ({"forward"} & vars(module).keys()):
        raise ValueError(f"it has its own {'forward' if 'forward' in own else min(own)}")


def _is_torchs(kind: type) -> bool:
    return kind.__module__ in ("torch.nn.modules.rnn", "torch.nn.modules.module")


def _become(module: torch.nn.Module, twin: Stack) -> None:
    kind: type = type(twin)
    settings = {name: value for name, value in vars(twin).items() if name not in _OF_EVERY_MODULE}
    theirs = {*vars(module), *module._parameters, *module._buffers, *module._modules} - _OF_EVERY_MODULE
    torchs = {*torch.nn.RNNBase.__constants__, "nonlinearity", "_all_weights"}
    if taken := (theirs - torchs) & {*settings, *dir(kind)}:
        raise ValueError(f"grukit's layer needs the name of its attribute {min(taken)}")
    if parametrize.is_parametrized(module):  # its class was made for it alone, and holds a property for each tensor
        kind = type(f"Parametrized{kind.__name__}", (kind,), dict(vars(type(module))))
    for name in ("_flat_weights", "_flat_weight_refs", "_all_weights", "nonlinearity", "mode", "dropout"):
        vars(module).pop(name, None)
    vars(module).update(settings)
    module.__class__ = kind
