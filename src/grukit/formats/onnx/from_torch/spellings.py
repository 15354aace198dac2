"""Functions of torch that its exporters refuse, freeze or get wrong, spelled with others while a module is traced."""

import inspect
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from types import EllipsisType
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from torch.nn.utils.rnn import PackedSequence
from torch.overrides import TorchFunctionMode


def _istft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: Any = None,
    return_complex: bool = False,
) -> Any:
    """The exporters freeze its length."""
    if return_complex:
        return NotImplemented
    hop, bins = hop_length or n_fft // 4, input[..., : n_fft // 2 + 1, :].transpose(-1, -2)
    frames = torch.fft.irfft(bins, n_fft, norm="ortho" if normalized else "backward")
    window = frames.new_ones(win_length or n_fft) if window is None else window
    window = functional.pad(window, ((n_fft - len(window)) // 2, (n_fft - len(window) + 1) // 2))
    start = n_fft // 2 * center
    end = (-start or None) if length is None else start + length
    squares = (window * window).expand(frames.shape[-2], n_fft)
    return _overlapped(frames * window, hop)[..., start:end] / _overlapped(squares, hop)[..., start:end]


def _overlapped(frames: Tensor, hop: int) -> Tensor:
    """The sum of (..., frames, size), each a hop later than the one before it."""
    size = int(frames.shape[-1])
    taps = -(-size // hop)
    parts = functional.pad(frames, (0, taps * hop - size)).split(hop, -1)
    total: Any = sum(functional.pad(each, (0, 0, tap, taps - 1 - tap)) for tap, each in enumerate(parts))
    return total.flatten(-2)[..., : size - taps * hop or None]


def _fold(
    input: Tensor, output_size: Any, kernel_size: Any, dilation: Any = 1, padding: Any = 0, stride: Any = 1
) -> Any:
    """The exporters need a fixed size. Only chunks along one axis are spelled out, as a dual-path model joins them."""
    settings = output_size, kernel_size, dilation, padding, stride
    sizes, kernel, gaps, pads, hops = (each if isinstance(each, tuple | list) else (each, each) for each in settings)
    axis = int(kernel[0] == 1)
    if (sizes[1 - axis], kernel[1 - axis], gaps[axis], pads[1 - axis]) != (1, 1, 1, 0) or input.dim() != 3:
        return NotImplemented
    chunks = input.reshape(input.shape[0], int(input.shape[1]) // kernel[axis], kernel[axis], -1).transpose(2, 3)
    total = functional.pad(_overlapped(chunks, hops[axis]), (0, hops[axis] - 1))
    return total[..., pads[axis] : pads[axis] + sizes[axis]].unsqueeze(3 - axis)


def _unfold(input: Tensor, *given: Any, **options: Any) -> Any:
    """The tensor's method, for which the exporters need a fixed size. `functional.unfold` has the same name."""
    named = dict(zip(("dimension", "size", "step"), given, strict=False)) | options
    if named.keys() != {"dimension", "size", "step"} or len(given) > 3:
        return NotImplemented
    axis, size = named["dimension"] % input.dim(), named["size"]
    starts = torch.arange(0, input.shape[axis] - size + 1, named["step"], device=input.device)
    places: Any = *[slice(None)] * axis, starts[:, None] + torch.arange(size, device=input.device)
    windows = input[places]
    return windows.permute(*range(axis + 1), *range(axis + 2, windows.dim()), axis + 1)


def _atan2(input: Tensor, other: Tensor) -> Tensor:
    """The exporters give NaN at the origin, as for the phase of silence, and -π for a negative real number."""
    angle = torch.atan(input / other.masked_fill(other == 0, 1))
    angle = torch.where(other < 0, torch.where(input < 0, angle - math.pi, angle + math.pi), angle)
    return torch.where(other == 0, input.sign() * (math.pi / 2), angle)


def _angle(input: Tensor) -> Any:
    return _atan2(input.imag, input.real) if input.is_complex() else NotImplemented


def _packed(input: Tensor, lengths: Tensor, batch_first: bool) -> tuple[Tensor, Tensor]:
    """In a trace, a packed sequence holds the padded rows, time first, and their lengths for its batch sizes."""
    return input.transpose(0, 1) if batch_first else input, lengths[None]


def _unpacked(data: Tensor, sizes: Tensor, batch_first: bool, fill: float, _: Any) -> tuple[Tensor, Tensor]:
    past = torch.arange(data.shape[0], device=data.device)[:, None] >= sizes.to(data.device)
    data = data.masked_fill(past[(..., *[None] * (data.dim() - 2))], fill)
    return data.transpose(0, 1) if batch_first else data, sizes[0]


def on_traced_packing(layer: Any, input: Any, hx: Any = None, **options: Any) -> Any:
    """The `forward` of a layer that is given what `_packed` makes."""
    if not isinstance(input, PackedSequence):
        return type(layer).forward(layer, input, hx, **options)

    def ordered(state: Any, rows: Tensor | None) -> Any:
        if state is None or rows is None:
            return state
        return state.index_select(1, rows) if isinstance(state, Tensor) else tuple(ordered(x, rows) for x in state)

    x = input.data.transpose(0, int(layer.batch_first))
    y, state = type(layer).forward(layer, x, ordered(hx, input.sorted_indices), input.batch_sizes[0], **options)
    return input._replace(data=y.transpose(0, int(layer.batch_first))), ordered(state, input.unsorted_indices)


def _pool(reduce: Callable[..., Tensor], axes: int, input: Tensor, kernel_size: Any, *more: Any, **options: Any) -> Any:
    """`max_pool1d(x, x.size(2))` takes all of an axis, whose size the exporters freeze."""
    kernel = list(kernel_size) if isinstance(kernel_size, tuple | list) else [kernel_size] * axes
    whole = [axis - axes for axis, size in enumerate(kernel) if not isinstance(size, int)]
    plain = not any(more) and not any(value for name, value in options.items() if name != "dilation")
    fits = all(size == (input.shape[axis] if axis in whole else 1) for axis, size in enumerate(kernel, -axes))
    return reduce(input, whole, True) if whole and plain and fits else NotImplemented


def _adaptive_pool(
    reduce: Callable[..., Tensor], axes: int, input: Tensor, output_size: Any, return_indices: bool = False
) -> Any:
    """The exporters need all sizes fixed. Here an axis may be kept, or be divided into parts of one size."""
    sizes = output_size if isinstance(output_size, tuple | list) else [output_size] * axes
    pooled = {input.dim() + axis: size for axis, size in enumerate(sizes, -axes) if size is not None}
    if return_indices or any(size != 1 and input.shape[axis] % size for axis, size in pooled.items()):
        return NotImplemented
    for axis, size in pooled.items():
        parts = input.reshape(*input.shape[:axis], size, -1, *input.shape[axis + 1 :]) if size != 1 else None
        input = reduce(input, axis, True) if parts is None else reduce(parts, axis + 1)
    return input


def _interpolate(input: Tensor, size: Any = None, scale_factor: Any = None, mode: str = "nearest", **more: Any) -> Any:
    """The dynamo exporter has a node for bilinear resizing, but spells linear resizing with computed indices."""
    if mode != "linear" or input.dim() != 3:
        return NotImplemented
    size, scale = (each[0] if isinstance(each, tuple | list) else each for each in (size, scale_factor))
    more |= {"scale_factor": (1.0, float(scale))} if size is None else {"size": (1, size)}
    return functional.interpolate(input.unsqueeze(2), mode="bilinear", **more).squeeze(2)


def _clamp(input: Tensor, min: Any = None, max: Any = None) -> Any:
    """The dynamo exporter fails on bounds such as `(1e-7, 1)`, of which only one is a float."""
    return input.clamp(float(min), float(max)) if {type(min), type(max)} == {int, float} else NotImplemented


def _assign(target: Tensor, index: Any, value: Any) -> Any:
    """`x[:, 1:] = y`, for a slice or an index of one axis. The exporters scatter by indices, which freezes sizes."""
    index = index if isinstance(index, tuple) else (index,)
    bounds = [each for part in index if type(part) is slice for each in (part.start, part.stop) if each is not None]
    if not all(type(each) in (int, slice, EllipsisType) for each in (*index, *bounds)):
        return NotImplemented
    chosen = [place for place, part in enumerate(index) if part is not ... and part != slice(None)]
    if len(chosen) != 1 or getattr(part := index[chosen[0]], "step", None):
        return NotImplemented
    axis = chosen[0] + (target.dim() - len(index) if ... in index[: chosen[0]] else 0)
    start, stop = (part.start, part.stop) if isinstance(part, slice) else (part, part + 1 or None)
    if isinstance(value, Tensor):
        value = value.to(target.dtype).expand_as(target[index])
    else:
        value = torch.full_like(target[index], value)
    kept = [slice(None)] * axis
    pieces = [target[(*kept, slice(start))]] if start else []
    pieces += [value if isinstance(part, slice) else value.unsqueeze(axis)]
    pieces += [] if stop is None else [target[(*kept, slice(stop, None))]]
    target.copy_(torch.cat(pieces, axis))
    return None


# By name, which a function shares with the tensor's method.
_SPELLINGS: dict[str, Callable[..., Any]] = {
    "istft": _istft,
    "fold": _fold,
    "unfold": _unfold,
    "atan2": _atan2,
    "arctan2": _atan2,
    "angle": _angle,
    "_pack_padded_sequence": _packed,
    "_pad_packed_sequence": _unpacked,
    "max_pool1d": partial(_pool, torch.amax, 1),
    "max_pool2d": partial(_pool, torch.amax, 2),
    "avg_pool1d": partial(_pool, torch.mean, 1),
    "avg_pool2d": partial(_pool, torch.mean, 2),
    "adaptive_max_pool2d": partial(_adaptive_pool, torch.amax, 2),
    "adaptive_avg_pool2d": partial(_adaptive_pool, torch.mean, 2),
    "interpolate": _interpolate,
    "clamp": _clamp,
    "clip": _clamp,
    "__setitem__": _assign,
}


class _Respelling(TorchFunctionMode):
    def __torch_function__(self, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        spelling = _SPELLINGS.get(getattr(function, "__name__", ""))
        result = spelling(*args, **kwargs or {}) if spelling else NotImplemented
        return function(*args, **kwargs or {}) if result is NotImplemented else result


def _without_detecting_masks(layer: torch.nn.Module, args: tuple[Any, ...], options: dict[str, Any]) -> Any:
    """Without a hint, a transformer looks at its mask's values to choose a kernel, which cannot be traced."""
    given = inspect.signature(layer.forward).bind(*args, **options).arguments
    hint = "is_causal" if isinstance(layer, torch.nn.TransformerEncoder) else "tgt_is_causal"
    return (), given | {hint: bool(given.get(hint))}


@contextmanager
def respelled(module: torch.nn.Module) -> Iterator[None]:
    """Only within the module's calls, so the exporters' own work is left alone."""
    mode = _Respelling()

    def enter(*_: Any) -> None:
        mode.__enter__()

    def leave(*_: Any) -> None:
        mode.__exit__(None, None, None)

    with ExitStack() as hooks:
        hooks.enter_context(module.register_forward_pre_hook(enter))
        hooks.enter_context(module.register_forward_hook(leave, always_call=True))
        for each in module.modules():
            if type(each) in (torch.nn.TransformerEncoder, torch.nn.TransformerDecoder):
                hooks.enter_context(each.register_forward_pre_hook(_without_detecting_masks, with_kwargs=True))
        yield
