"""Layers as instances of torch's classes, where they compute the same and only there.

`grukit.nn.GRU` derives from `torch.nn.GRU`, so that `isinstance` finds it. With an option such as `reset_after=False`
it is another model, which a tool that copies weights must not take for torch's. Such a layer gets a subclass whose
method resolution order leaves torch's recurrent classes out.
"""

import copyreg
from functools import cache
from typing import Any

import torch

from grukit.nn.torch_hooks import tools

TORCH_CLASSES = (torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN, torch.nn.GRUCell, torch.nn.LSTMCell, torch.nn.RNNCell)
_TORCH_BASES = (torch.nn.RNNBase, torch.nn.RNNCellBase)


class OrdinaryModule(torch.nn.Module):
    """Placed before a class of torch's, it undoes that class's bookkeeping of weights for cuDNN."""


for _name, _method in vars(torch.nn.Module).items():
    if callable(_method) and _name in vars(torch.nn.RNNBase):
        setattr(OrdinaryModule, _name, _method)


def torch_class_of(kind: type) -> type | None:
    return next((each for each in TORCH_CLASSES if issubclass(kind, each)), None)


class _Unannounced:
    """As a first base, it keeps a new subclass from the `__init_subclass__` hooks of a user's class."""

    def __init_subclass__(cls) -> None:
        pass


@cache
def unlike_torch(kind: type) -> type:
    """The subclass of `kind`, of the same name, that is not a subclass of torch's layer."""

    class WithoutTorch(type(kind)):  # type: ignore[misc]
        def mro(cls) -> list[type]:
            return [each for each in super().mro() if each not in (*TORCH_CLASSES, *_TORCH_BASES)]

    made = WithoutTorch(kind.__name__, (_Unannounced, kind), {"__module__": kind.__module__, "__doc__": kind.__doc__})
    recipe: Any = unlike_torch, (kind,)  # pickle could not find the class by its name, which is also that of `kind`
    copyreg.pickle(WithoutTorch, lambda each: recipe if each is made else each.__qualname__)
    tools.introduce(made, None)
    return made
