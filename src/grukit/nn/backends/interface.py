"""What every back end is given, and what it offers."""

import warnings
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from grukit.errors import ArgumentError
from grukit.graph import Recurrence
from grukit.nn.backends.timeline import Timeline

Results = Sequence[Tensor]  # the output, then the final states. A cell's call has no output but its next states
Gradients = Sequence[Tensor | None]


class Call(NamedTuple):
    """The arguments of one layer, all directions together. Tensors may have any strides.

    x is (time, batch, input), or (frames, input) if the timeline is packed, and each state is (directions, batch,
    hidden). A cell's call has neither leading axis: x is (batch, input), and each state is (batch, hidden).
    Several inputs lie side by side in x, and each state has its own size in place of the hidden one.
    """

    x: Tensor
    weights: Sequence[Tensor]  # for each direction in turn, the arrays of `Recurrence.layout`
    states: Sequence[Tensor]  # empty where no state precedes
    timeline: Timeline
    mask: Tensor | None = None  # (directions, batch, hidden), already scaled, if the equations have recurrent dropout
    bfloat16: bool = False  # whether products may round their factors to bfloat16, although the tensors are float32

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that have gradients."""
        return self.x, *self.weights, *self.states

    def with_inputs(self, inputs: Sequence[Tensor]) -> "Call":
        end = 1 + len(self.weights)
        return Call(inputs[0], inputs[1:end], inputs[end:], self.timeline, self.mask, self.bfloat16)

    @property
    def is_cell(self) -> bool:
        return self.x.dim() == 2 and self.timeline.batch_sizes is None


class Backend(ABC):
    """Runs one `Recurrence`."""

    name: str  # as `layer.backend` shows it

    def __init__(self, recurrence: Recurrence) -> None:
        self.recurrence = recurrence

    @abstractmethod
    def run(self, call: Call) -> Results:
        """The output and the final states, as new tensors. The call's timeline must have been checked.

        The output has x's shape with directions × hidden features, and is zero past a row's length. A row without steps
        returns its given state, or zeros. A tensor that does not fit raises ArgumentError.
        """

    def source(self) -> str:
        """The generated code for people to read, or the equations where there is none."""
        return str(self.recurrence.equations)


class Kernels(Backend):
    """A back end that autograd cannot see into, and which has a backward pass of its own."""

    saved_width: int  # of the activations that one frame saves for the backward pass; known without compiling
    bfloat16 = False  # whether they have that type, and not the one that the state is carried in

    def run(self, call: Call) -> Results:
        return self.forward(call, False)[0]

    @abstractmethod
    def forward(self, call: Call, save: bool) -> tuple[Results, Tensor | None]:
        """The contiguous results of `run` and, with `save`, the saved activations: (frames, saved_width)."""

    @abstractmethod
    def backward(self, call: Call, saved: Tensor, seeds: Gradients, needs_x: bool, needs_weights: bool) -> Gradients:
        """From the gradients of the results to those of `call.inputs`, as new contiguous tensors. None is zeros in
        `seeds`, and in the result a gradient that is not needed. `saved` stays as it is."""


class SlowPathWarning(UserWarning):
    """A layer runs more slowly than it could, usually as a loop of plain torch operations. Its results are right.

    Each reason is reported once. Filter it like any warning: `warnings.simplefilter("ignore", nn.SlowPathWarning)`.
    """


@cache  # torch often resets Python's own record of the warnings that were shown
def warn_slow(reason: str, how: str = "as plain torch operations, which is many times slower") -> None:
    warnings.warn(f"grukit runs a layer {how}, because {reason}", SlowPathWarning, stacklevel=2)


def checked_tensor(tensor: Tensor | None, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Tensor:
    if tensor is None or (tensor.shape, tensor.dtype, tensor.device) != (tuple(shape), dtype, device):
        came = None if tensor is None else f"{tensor.dtype} {tuple(tensor.shape)} on {tensor.device}"
        raise ArgumentError(f"the layer needs a tensor of {dtype} {tuple(shape)} on {device}, but got {came}")
    return tensor


def check_weights(recurrence: Recurrence, call: Call) -> None:
    shapes = recurrence.shapes * len(recurrence.reverse)
    if len(call.weights) != len(shapes):
        raise ArgumentError(f"the layer needs {len(shapes)} weights, not {len(call.weights)}")
    for weight, shape in zip(call.weights, shapes, strict=True):
        checked_tensor(weight, shape, call.x.dtype, call.x.device)


def state_shapes(recurrence: Recurrence, batch: int, is_cell: bool) -> list[tuple[int, ...]]:
    leading = (batch,) if is_cell else (len(recurrence.reverse), batch)
    return [(*leading, size) for size in recurrence.sizes.states]


def mask_shape(recurrence: Recurrence, batch: int) -> tuple[int, ...]:
    return len(recurrence.reverse), batch, recurrence.sizes.mask


def with_time_axis(run: Callable[[Call], Results], call: Call) -> Results:
    """Run a call, which may be a cell's, by a function that knows only sequences."""
    if not call.is_cell:
        return run(call)
    _, *finals = run(call._replace(x=call.x[None], states=[each[None] for each in call.states]))
    return [each[0] for each in finals]


def states_by_layer(states: Sequence[Tensor], layers: int) -> Sequence[Sequence[Tensor]]:
    """Cut the states of a stack, each (layers × directions, batch, hidden), into those of each layer."""
    if layers == 1:
        return [states]
    parts = [each.chunk(layers) for each in states]
    return [[each[layer] for each in parts] for layer in range(layers)]


def joined_states(by_layer: Sequence[Sequence[Tensor]]) -> Sequence[Tensor]:
    return by_layer[0] if len(by_layer) == 1 else [torch.cat(each) for each in zip(*by_layer, strict=True)]
