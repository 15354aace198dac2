"""Layers as instances of torch's classes, where they compute the same and only there.

`grukit.nn.GRU` derives from `torch.nn.GRU`, so that `isinstance` finds it. With an option such as `reset_after=False`
it is another model, which a tool that copies weights must not take for torch's. Such a layer gets a subclass whose
method resolution order leaves torch's recurrent classes out.
"""

from functools import cache
from typing import Any

import torch

TORCH_CLASSES = (torch.nn.GRU, torch.nn.LSTM, torch.nn.RNN, torch.nn.GRUCell)
_TORCH_BASES = (torch.nn.RNNBase, torch.nn.RNNCellBase)


class OrdinaryModule(torch.nn.Module):
    """Placed before a class of torch's, it undoes that class's bookkeeping of weights for cuDNN."""


for _name, _method in vars(torch.nn.Module).items():
    if callable(_method) and _name in vars(torch.nn.RNNBase):
        setattr(OrdinaryModule, _name, _method)


def torch_class_of(kind: type) -> type | None:
    return next((each for each in TORCH_CLASSES if issubclass(kind, each)), None)


@cache
def unlike_torch(kind: type) -> type:
    """The subclass of `kind`, of the same name, that is not a subclass of torch's layer."""

    class WithoutTorch(type(kind)):  # type: ignore[misc]
        def mro(cls) -> list[type]:
            return [each for each in super().mro() if each not in (*TORCH_CLASSES, *_TORCH_BASES)]

    def reduce(layer: Any, protocol: int) -> tuple[Any, ...]:
        return _new_unlike_torch, (kind,), layer.__getstate__()

    attributes = {"__module__": kind.__module__, "__doc__": kind.__doc__, "__reduce_ex__": reduce}
    return WithoutTorch(kind.__name__, (kind,), attributes)


def _new_unlike_torch(kind: type) -> Any:
    return object.__new__(unlike_torch(kind))
