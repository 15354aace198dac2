"""A chain of recurrent layers and modules that work frame by frame."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.nn.utils.rnn import PackedSequence

from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.nn import arguments
from grukit.nn.backends.timeline import valid_steps
from grukit.nn.family import SingleStep
from grukit.nn.recurrent import Recurrent, State


class Sequential(torch.nn.Sequential):
    """`torch.nn.Sequential` that is called like a layer. Its state has one entry for each recurrent layer in it.

    It holds recurrent layers, and modules that work frame by frame, such as `Linear`, `Embedding` and activations. Past
    a row's length the input is ignored and the output is zero, as with a layer. `grukit.save` stores such a chain.

    Example:
        net = nn.Sequential(torch.nn.Linear(16, 32), nn.GRU(32, 32), torch.nn.Linear(32, 3))
        y, state = net(x[:30])
        y, state = net(x[30:], state)
    """

    def forward(
        self, input: Any, hx: Sequence[State] | None = None, lengths: Any = None, resets: Any = None
    ) -> tuple[Any, tuple[State, ...]]:
        """Return the output and the final states. `lengths` and `resets` go to every recurrent layer."""
        modules = list(self)
        count = sum(isinstance(module, Recurrent | Sequential | torch.nn.RNNBase) for module in modules)
        if hx is not None and not (isinstance(hx, tuple | list) and len(hx) == count):
            raise ArgumentError(
                f"the state must be a tuple with an entry for each of {count} recurrent layer(s), "
                f"not {arguments.described(hx)}"
            )
        valid = None if lengths is None else self._valid_steps(input, lengths)
        x = input if valid is None or isinstance(modules[0], Recurrent) else _zeroed(input, valid)
        finals: list[State] = []
        for module in modules:
            given = hx[len(finals)] if hx is not None and len(finals) < count else None
            if isinstance(module, Recurrent | Sequential):
                x, final = module(x, given, lengths, resets)
                finals.append(final)
            elif isinstance(module, torch.nn.RNNBase):
                if lengths is not None or resets is not None:
                    raise ArgumentError("torch's own layers take no lengths or resets: call grukit.fuse on the model")
                x, final = module(x, given)
                finals.append(final)
            elif isinstance(module, SingleStep | torch.nn.RNNCellBase):
                raise ArgumentTypeError(
                    f"{type(module).__name__} takes one step, not a sequence: use a layer such as nn.GRU"
                )
            elif isinstance(x, PackedSequence):
                x = x._replace(data=module(x.data))
            else:
                x = module(x)
        return x if valid is None or isinstance(modules[-1], Recurrent) else _zeroed(x, valid), tuple(finals)

    def _valid_steps(self, x: Any, lengths: Any) -> Tensor | None:
        """Laid out as x's leading axes. None where a layer is going to refuse the call."""
        layouts = {module.batch_first for module in self.modules() if isinstance(module, Recurrent)}
        if len(layouts) > 1:
            raise ArgumentError("lengths need one layout, but only some of these layers have batch_first=True")
        x = x[0] if type(x) in (tuple, list) and x else x  # the first of a cell's several inputs
        if not layouts or not isinstance(x, Tensor):
            return None
        leading = x.shape[:-1] if x.is_floating_point() else x.shape  # integers are an embedding's tokens
        if len(leading) == 1:
            return valid_steps(arguments.lengths(lengths, 1, True), leading[0], x.device)[:, 0]
        if not leading:
            return None
        time, batch = (leading[1], leading[0]) if True in layouts else leading[:2]
        valid = valid_steps(arguments.lengths(lengths, batch, False), time, x.device)
        return valid.T if True in layouts else valid


def _zeroed(x: Tensor, valid: Tensor) -> Tensor:
    """Padding may hold NaN or no token at all: it must not reach a first layer, nor its gradients."""
    return torch.where(valid[(..., *[None] * (x.dim() - valid.dim()))], x, 0)
