"""Convolutions and pooling, along time and along the other axes."""

from typing import Any, NamedTuple

import numpy as np

from grukit.equations import Node, maximum, where
from grukit.errors import ModelError
from grukit.formats.keras.stored_layer import StoredLayer
from grukit.formats.keras.translation.framewise import activation
from grukit.formats.keras.translation.tensors import KerasTensor, check_frame, combine, needs_fixed_length, tensor
from grukit.graph import Convolution, Window
from grukit.graph.builder import Reduction


class _Slide(NamedTuple):
    """How a window moves along one axis."""

    taps: int
    stride: int = 1
    dilation: int = 1
    padding: str | tuple[int, int] = "valid"
    spread: int = 1  # the stride of a transposed convolution

    @property
    def span(self) -> int:
        return (self.taps - 1) * self.dilation + 1

    def pads(self, size: int) -> tuple[int, int]:
        if isinstance(self.padding, tuple):
            return self.padding
        if self.padding != "same":
            return (self.span - 1) * (self.padding == "causal"), 0
        before = max(0, self.span - 1 - (size - 1) % self.stride) // 2
        return before, self.span - 1 - before  # This gives size / stride windows, rounded up.


def channels_last(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    """The input of a layer whose class has 1D or 2D in its name."""
    if x.rank != 3 + ("2D" in stored.kind):
        raise ModelError(f"its input has {x.rank} axes")
    return x.with_axis_moved(1, -1) if stored.config.data_format == "channels_first" else x


def in_own_layout(stored: StoredLayer, y: KerasTensor) -> KerasTensor:
    return y.with_axis_moved(-1, 1) if stored.config.data_format == "channels_first" else y


def _slides(x: KerasTensor, padding: str, *settings: list[int]) -> list[_Slide]:
    if any(len(each) != x.rank - 2 for each in settings):
        raise ModelError(f"its sizes and strides are not those of {x.rank - 2} axes")
    return [_Slide(*own)._replace(padding=padding) for own in zip(*settings, strict=True)]


def _ones(x: KerasTensor) -> KerasTensor:
    """One for each step."""
    return combine(lambda _: 1, x.move(lambda _: np.full([1] * x.rank, -1), time=x.time, rows=1))


def _along_time(x: KerasTensor, slide: _Slide, fill: float = 0.0) -> KerasTensor:
    """Each frame is one window, whose taps stand in the place of the time axis."""
    assert x.time
    if slide.spread > 1:
        raise needs_fixed_length("it makes more steps than it takes")
    # With a stride, "same" pads by an amount that depends on the length. If that is free, each row chooses its own.
    choices = sorted({slide.pads(size) for size in ([x.steps] if x.steps else range(1, slide.stride + 1))})
    windows = [x.apply(Window(slide.taps, slide.dilation, slide.stride, *pads, fill)).frame for pads in choices]
    builder, chosen = x.builder, windows[0]
    if len(choices) > 1:
        steps, count = (
            builder.over_time(builder.reshape(each.frame, ()), "sum")
            for each in (_ones(x), _ones(x).padded(x.time, 0, 0, slide.stride))
        )
        total = builder.pointwise(lambda steps, count: (count - 1) * slide.stride + slide.span - steps, steps, count)
        for (before, _), window in zip(choices[1:], windows[1:], strict=True):
            chosen = builder.pointwise(lambda a, b, *both: where(a >= b, *both), total, 2 * before, window, chosen)
    place = x.time - (x.rows == 1)
    return KerasTensor(builder, builder.move(lambda index: np.moveaxis(index, 0, place), chosen), rows=x.rows)


def _convolve(
    stored: StoredLayer, x: KerasTensor, weight: np.ndarray, bias: Any, groups: int, slides: list[_Slide]
) -> KerasTensor:
    """`weight` is (*kernel, inputs / groups, outputs)."""
    time, slides = x.time, list(slides)
    if time:
        x, slides[time - 1] = _along_time(x, slides[time - 1]), _Slide(slides[time - 1].taps)
    _, strides, dilations, _, spreads = zip(*slides, strict=True)
    pads = tuple(slide.pads(size) for slide, size in zip(slides, x.shape[1:], strict=False))
    settings = groups, strides, dilations, pads, spreads
    y = x.apply(
        stored.shared((weight.shape, settings), lambda: Convolution(np.moveaxis(weight, -1, 0).copy(), bias, *settings))
    )
    return y.move(lambda index: index, time=time)


def convolution(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    config, x = stored.config, channels_last(stored, x)
    kernel, channels, multiplier = tuple(config.kernel_size), x.size(-1), config.depth_multiplier
    slides = _slides(x, config.padding, config.kernel_size, config.strides, config.dilation_rate or [1] * len(kernel))
    filters = channels * multiplier if stored.kind.startswith("Depthwise") else config.filters
    bias_shape = (filters,) if config.use_bias else None
    if filters is None or channels % config.groups or (config.groups > 1 and stored.kind not in ("Conv1D", "Conv2D")):
        raise ModelError(f"its filters={filters} and groups={config.groups} do not suit {channels} channels")
    if stored.kind.startswith("Depthwise"):
        weight, bias = stored.take(kernel=(*kernel, channels, multiplier), bias=bias_shape)
        y = _convolve(stored, x, weight.reshape(*kernel, 1, -1), bias, channels, slides)
    elif stored.kind.startswith("Separable"):
        depthwise, pointwise, bias = stored.take(
            depthwise_kernel=(*kernel, channels, multiplier),
            pointwise_kernel=(*[1] * len(kernel), channels * multiplier, filters),
            bias=bias_shape,
        )
        y = _convolve(stored, x, depthwise.reshape(*kernel, 1, -1), None, channels, slides)
        linear = stored.shared("pointwise", lambda: Convolution(pointwise.reshape(-1, filters).T.copy(), bias))
        y = y.apply(linear)
    elif stored.kind.endswith("Transpose"):
        weight, bias = stored.take(kernel=(*kernel, filters, channels), bias=bias_shape)
        extra = config.output_padding if isinstance(config.output_padding, list) else [config.output_padding] * 2
        if len(extra) < len(slides):
            raise ModelError(f"its output_padding is not that of {len(slides)} axes")
        slides = [_transposed(slide, own) for slide, own in zip(slides, extra, strict=False)]
        y = _convolve(stored, x, np.flip(weight, tuple(range(len(kernel)))).swapaxes(-1, -2), bias, 1, slides)
    else:
        weight, bias = stored.take(kernel=(*kernel, channels // config.groups, filters), bias=bias_shape)
        y = _convolve(stored, x, weight, bias, config.groups, slides)
    return activation(stored, in_own_layout(stored, y))


def _transposed(slide: _Slide, extra: int | None) -> _Slide:
    """The plain convolution over a spread input that equals a transposed one. `extra` is its output_padding."""
    reach = slide.span - 1
    if slide.padding == "valid":
        pads = reach, reach + (max(0, slide.stride - slide.span) if extra is None else extra)
    else:
        total = reach - 1 + (slide.stride if extra is None else slide.span % 2 + extra)
        pads = (before := min(reach, (total + 1) // 2)), total - before
    return _Slide(slide.taps, 1, slide.dilation, pads, slide.stride)


def pooling(stored: StoredLayer, x: KerasTensor) -> KerasTensor:
    """One axis after the other. The padding counts neither in a maximum nor in a mean."""
    config, x = stored.config, channels_last(stored, x)
    kind: Reduction = "max" if "Max" in stored.kind else "mean"
    for axis, slide in enumerate(_slides(x, config.padding, config.pool_size, config.strides), 1):
        if axis == x.time:
            y = _along_time(x, slide, -np.inf if kind == "max" else 0.0).reduced(kind, [axis], keep=True)
            if kind == "mean" and config.padding == "same":
                y = combine(Node.__truediv__, y, _along_time(_ones(x), slide).reduced(kind, [axis], keep=True))
            x = y.move(lambda index: index, time=axis)
            continue
        size = x.shape[axis]
        before, after = slide.pads(size)
        starts = np.arange(-before, size + after - slide.taps + 1, slide.stride)
        check_frame((len(starts), slide.taps))
        positions = starts[:, None] + np.arange(slide.taps)
        nearest = positions.clip(0, size - 1)
        x = x.taken(nearest if kind == "max" else positions, axis).reduced(kind, [axis + 1])
        if kind == "mean" and config.padding == "same":
            share = (positions == nearest).mean(1, np.float32).reshape(-1, *[1] * (x.rank - 1 - axis))
            x = combine(Node.__truediv__, x, x.constant(share))
    return in_own_layout(stored, x)


def global_pooling(stored: StoredLayer, x: KerasTensor, mask: Any = None) -> KerasTensor:
    mask = (mask or x.mask) if stored.kind == "GlobalAveragePooling1D" else None  # The others ignore masks.
    x = channels_last(stored, x)
    axes = list(range(1, x.rank - 1))
    if mask is None:
        y = x.reduced("max" if "Max" in stored.kind else "mean", axes, keep=True)
    else:
        mask = tensor(mask).expanded(-1)
        total = combine(lambda valid, a: where(valid, a, 0), mask, x).reduced("sum", axes, keep=True)
        # A stream may start with masked steps, where Keras would divide by zero.
        y = combine(lambda a, count: a / maximum(count, 1), total, mask.reduced("sum", axes, keep=True))
    if stored.config.keepdims:
        return in_own_layout(stored, y)
    return y.move(lambda index: index.squeeze(tuple(axes)), time=y.time and 1)
