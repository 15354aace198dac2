"""What a back end with generated kernels offers the layers."""

from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple, Protocol

import numpy as np
from torch import Tensor

Result = tuple[Tensor, list[Tensor]]  # the output and the final states


class Call(NamedTuple):
    """The arguments of one layer, all directions together. Tensors may have any strides.

    A back end checks shapes, dtypes and indices again before they reach a kernel; the friendly errors are the layer's.
    """

    x: Tensor  # (time, batch, input), or (frames, input) with `batch_sizes`
    weights: Sequence[Tensor]  # for each direction in turn, the arrays of `Recurrence.layout`
    states: Sequence[Tensor] | None = None  # each (directions, batch, hidden); None: no state precedes
    lengths: Tensor | None = None  # (batch,) int64 on the CPU, in any order
    batch_sizes: Tensor | None = None  # of a packed sequence, int64 on the CPU; rows are then in its sorted order
    resets: Tensor | None = None  # bool, as x without its last axis: a boundary lies before each flagged step
    mask: Tensor | None = None  # (directions, batch, hidden), already scaled, if the equations have recurrent dropout

    @property
    def inputs(self) -> tuple[Tensor, ...]:
        """The tensors that have gradients."""
        return self.x, *self.weights, *(self.states or ())

    @staticmethod
    def of(inputs: Sequence[Tensor], weights: int, *rest: Tensor | None) -> "Call":
        """From its `inputs`, the number of its weights, and the fields after the states."""
        return Call(inputs[0], inputs[1 : 1 + weights], inputs[1 + weights :] or None, *rest)


def packed_rows(batch_sizes: Tensor, frames: int) -> tuple[np.ndarray, np.ndarray]:
    """Of a packed sequence, checked: the length of each row, and the first frame of each step."""
    return _packed_rows(batch_sizes.numpy().astype(np.int64, copy=False).tobytes(), frames)


@lru_cache(maxsize=1)  # each layer of a stack asks for the same ones, forward and backward
def _packed_rows(data: bytes, frames: int) -> tuple[np.ndarray, np.ndarray]:
    sizes = np.frombuffer(data, np.int64)
    valid = len(sizes) and 0 < sizes[-1] <= sizes[0] <= frames and not (sizes[1:] > sizes[:-1]).any()
    if not valid or (ends := sizes.cumsum())[-1] != frames:
        raise ValueError(
            f"a packed sequence's batch_sizes must be positive, never rise, and sum to its {frames} frames"
        )
    return np.searchsorted(-sizes, -np.arange(sizes[0])).astype(np.int64), ends - sizes


class Kernels(Protocol):
    """For one `Recurrence` and dtype. A back end's module has `kernels(recurrence, dtype)`, which caches them."""

    def forward(self, call: Call, keep: bool) -> tuple[Tensor, list[Tensor], Tensor | None]:
        """The output, the final states and, with `keep`, what backward needs. All are new and contiguous.

        The output is x's shape with directions × hidden features, and zero past a row's length. A row without steps
        returns its given state, or zeros. What is kept has the shape (frames, kept_width), where frames is the product
        of x's leading axes, and backward does not change it.
        """

    def backward(
        self,
        call: Call,
        kept: Tensor,
        output_gradient: Tensor | None,
        state_gradients: Sequence[Tensor | None],
        needs_input: bool,
        needs_weights: bool,
    ) -> tuple[Tensor | None, list[Tensor] | None, list[Tensor] | None]:
        """The gradients of x, of the weights and (if the call gave any) of the states: new and contiguous."""

    @property
    def kept_width(self) -> int:
        """Known without compiling."""

    def source(self) -> str:
        """The generated code, for people to read."""
