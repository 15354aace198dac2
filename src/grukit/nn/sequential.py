"""A chain of recurrent layers and modules that work frame by frame."""

from collections.abc import Sequence
from typing import Any

import torch
from torch.nn.utils.rnn import PackedSequence

from grukit.nn import arguments
from grukit.nn.family import GRUCell
from grukit.nn.recurrent import Recurrent, State


class Sequential(torch.nn.Sequential):
    """`torch.nn.Sequential` that is called like a layer. Its state has one entry for each recurrent layer in it."""

    def forward(
        self, input: Any, state: Sequence[State] | None = None, lengths: Any = None, resets: Any = None
    ) -> tuple[Any, tuple[State, ...]]:
        modules = list(self)
        count = sum(isinstance(module, Recurrent | Sequential | torch.nn.RNNBase) for module in modules)
        if state is not None and not (isinstance(state, tuple | list) and len(state) == count):
            raise ValueError(
                f"the state must be a tuple with an entry for each of {count} recurrent layer(s), "
                f"not {arguments.described(state)}"
            )
        x = input
        finals: list[State] = []
        for module in modules:
            given = state[len(finals)] if state is not None and len(finals) < count else None
            if isinstance(module, Recurrent | Sequential):
                x, final = module(x, given, lengths, resets)
                finals.append(final)
            elif isinstance(module, torch.nn.RNNBase):
                if lengths is not None or resets is not None:
                    raise ValueError("torch's own layers take no lengths or resets: call grukit.fuse on the model")
                x, final = module(x, given)
                finals.append(final)
            elif isinstance(module, GRUCell | torch.nn.RNNCellBase):
                raise TypeError(f"{type(module).__name__} takes one step, not a sequence: use a layer such as nn.GRU")
            elif isinstance(x, PackedSequence):
                x = x._replace(data=module(x.data))
            else:
                x = module(x)
        return x, tuple(finals)
