"""A module's example: its axes of time and batch, and inputs of other sizes that are drawn from it."""

from collections.abc import Sequence
from itertools import islice, product
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grukit.errors import ArgumentError, ArgumentTypeError


def flat_tensors(arguments: Sequence[Any]) -> list[Tensor]:
    if not arguments or not all(isinstance(each, Tensor | np.ndarray | tuple | list) for each in arguments):
        raise ArgumentTypeError("example must be a tensor, or a tuple with a tensor for each argument of forward")
    nested = (flat_tensors(each) if isinstance(each, tuple | list) else [each] for each in arguments)
    return [torch.as_tensor(each).detach() for group in nested for each in group]


class WithFlatArguments(torch.nn.Module):
    """Takes the tensors one by one, where a module takes some together, as an LSTM's state."""

    def __init__(self, module: torch.nn.Module, arguments: tuple[Any, ...]) -> None:
        super().__init__()
        self.module, self._arguments = module, arguments

    def forward(self, *tensors: Tensor) -> Any:
        given = iter(tensors)

        def like(value: Any) -> Any:
            if isinstance(value, tuple | list):
                return getattr(value, "_make", type(value))(map(like, value))
            return next(given)

        return self.module(*like(self._arguments))


def time_axes(inputs: list[Tensor], time_axis: Any) -> list[int | None]:
    """One number stands for each input that has the first one's length on that axis."""
    given = list(time_axis) if isinstance(time_axis, tuple | list) else [time_axis]
    suits = all(
        k is None or (isinstance(k, int | np.integer) and -x.ndim <= k < x.ndim)
        for k, x in zip(given, inputs, strict=False)
    )
    if not suits or (isinstance(time_axis, tuple | list) and len(given) != len(inputs)):
        raise ArgumentError(f"time_axis must be an axis of the example, or one for each input, not {time_axis!r:.60}")
    axes = [None if k is None else int(k) % x.ndim for k, x in zip(given, inputs, strict=False)]
    first = axes[0]
    for x in inputs[len(axes) :]:
        axes.append(first if first is not None and x.shape[first : first + 1] == (inputs[0].shape[first],) else None)
    if len(lengths := {x.shape[axis] for x, axis in zip(inputs, axes, strict=True) if axis is not None}) > 1:
        raise ArgumentError(
            f"a model has one time axis, but the example has the lengths {sorted(lengths)} there: give None in "
            "time_axis for each input whose length is to stay fixed"
        )
    return axes


def batch_axes(module: torch.nn.Module, inputs: list[Tensor], times: list[int | None]) -> Sequence[int | None]:
    """The first axis besides time is the batch, if the module takes more rows there. Other inputs have it anywhere."""
    first = int(times[0] == 0)
    if inputs[0].ndim >= 2:
        rows = inputs[0].shape[first]
        others = [
            [*(axis for axis, size in enumerate(x.shape) if size == rows and axis != time), None]
            for x, time in zip(inputs[1:], times[1:], strict=True)
        ]
        for axes in islice(product([first], *others), 64):
            if other_case(module, inputs, [None] * len(inputs), axes):
                return axes
    return [None] * len(inputs)


def other_case(
    module: torch.nn.Module,
    inputs: list[Tensor],
    times: Sequence[int | None],
    batches: Sequence[int | None],
    steps: int | None = None,
) -> tuple[list[Tensor], dict[str, Tensor]] | None:
    """Inputs of another length and batch, drawn from the example, and their outputs. None if the module fails."""
    own = next((x.shape[time] for x, time in zip(inputs, times, strict=True) if time is not None), 0)
    # Some modules need the length to be a multiple of their stride, and some take none longer than the example.
    lengths = [steps] if steps else [2 * own + 3, 2 * own, own // 2 + 1, own // 2 or 2]
    for length, has_lengths in product(lengths, (True, False)):
        generator, varied = torch.Generator().manual_seed(0), []
        for x, time, batch in zip(inputs, times, batches, strict=True):
            if time is not None:
                x = x.index_select(time, torch.arange(length, device=x.device) % x.shape[time])
            if batch is not None:
                rows = 2 * x.shape[batch] + 1  # They stay in their order, which may be that of their lengths.
                x = x.index_select(batch, torch.arange(rows, device=x.device) * x.shape[batch] // rows)
            if has_lengths and time is None and x.ndim == 1 and x.dtype in (torch.int32, torch.int64):
                x = torch.where(x == x.max(), length, x.clamp(max=length)) if 0 < x.max() <= own else x
            if x.is_floating_point() and not ((x == 0) | (x == 1)).all():  # Masks stay masks.
                x = x * (0.5 + torch.rand(x.shape, generator=generator)).to(x)
            elif x.is_floating_point() and not x.any():
                x = torch.rand(x.shape, generator=generator).to(x)
            varied.append(x)
        try:
            return varied, named_outputs(module, varied)
        except Exception:  # The module is the user's, and may refuse a size with any error.
            continue
    return None


def named_outputs(module: torch.nn.Module, inputs: list[Tensor]) -> dict[str, Tensor]:
    def flat(value: Any) -> list[Tensor]:
        parts = list(value.values()) if isinstance(value, dict) else value
        return [leaf for each in parts for leaf in flat(each)] if isinstance(parts, list | tuple) else [value]

    with torch.no_grad():
        result = module(*(x.clone() for x in inputs))
    found = [each for each in flat(result) if each is not None]
    named = isinstance(result, dict) and all(isinstance(each, Tensor) for each in result.values())
    return dict(zip(map(str, result) if named else port_names("output", len(found)), found, strict=True))


def port_names(stem: str, count: int) -> list[str]:
    return [stem] if count == 1 else [f"{stem}_{index}" for index in range(count)]


def as_numpy(x: Tensor) -> np.ndarray:
    return (x.float() if x.is_floating_point() else x).cpu().numpy()
