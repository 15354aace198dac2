"""Fourier transforms. A complex number is a last axis of two."""

import math
from dataclasses import replace

import numpy as np

from grukit.errors import ModelError
from grukit.formats.onnx.operators.indexing import padded
from grukit.formats.onnx.operators.pointwise import apply
from grukit.formats.onnx.operators.windows import unfolded
from grukit.formats.onnx.symbolic.rules import NodeCall, rule
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder
from grukit.graph import Convolution, Window, sound

SMALLEST_FACTORED = 32  # points; a smaller transform is as fast as one product


@rule("STFT")
def short_time_transform(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, (hop,), window = call[0], call.integers(1, "frame_step"), call.weights(2, "window", None)
    if x.rank == 2:  # torch's TorchScript exporter leaves out the last axis.
        x = b.unsqueezed(x, [2])
    (size,) = call.integers(3, "frame_length", np.shape(window) or [0])
    if x.rank != 3 or (window is not None and len(window) != size):
        raise ModelError("it needs a signal of three axes, and a window that is as long as a frame")
    x = unfolded(b, x, 1, Window(size, stride=hop))
    return _transformed(b, x, np.ones(size) if window is None else window, False, bool(call.get("onesided", 1)))


@rule("DFT")
def transform(b: TensorBuilder, call: NodeCall) -> OnnxTensor:
    x, inverse, onesided = call[0], bool(call.get("inverse")), bool(call.get("onesided"))
    (axis,) = map(x.axis, call.integers(2, "axis", [-2 if call.opset >= 20 else 1]))
    if axis == x.rank - 1:
        raise ModelError("its axis is that of the real and imaginary parts")
    x.require_fixed(axis)
    given, from_half = x.shape[axis], inverse and onesided
    (size,) = call.integers(1, "dft_length", [2 * (given - 1) if from_half else given])
    if size < 1:
        raise ModelError(f"its dft_length is {size}")
    b.reserve([size])
    x = padded(b, x, axis, 0, (size // 2 + 1 if from_half else size) - given, 0)
    order = [*(each for each in range(x.rank - 1) if each != axis), axis, x.rank - 1]
    result = _transformed(b, b.permuted(x, order), np.ones(size), inverse, onesided)
    return b.permuted(result, np.argsort(order).tolist())


def _transformed(b: TensorBuilder, x: OnnxTensor, window: np.ndarray, inverse: bool, onesided: bool) -> OnnxTensor:
    """Along the axis before the last. With `onesided`, the signal is real and its spectrum has only the lower half."""
    x.require_fixed(x.rank - 1)
    (*rows, _, parts), size = x.frame.shape, len(window)
    if parts not in ((1 + inverse,) if onesided else (1, 2)):
        raise ModelError(f"its input has {parts} numbers for each value, which does not suit it")
    if onesided and math.prod(rows) == 1 and size >= SMALLEST_FACTORED and size % 2 == 0:
        flat = b.reshape(b.value(x), [-1, 2] if inverse else [-1])
        frame = sound.waveform(b, flat, window) if inverse else sound.spectrum(b, flat, window, size)
    else:
        b.reserve([size, 4 * size])
        x = x if (window == 1).all() else apply(b, "Mul", x, OnnxTensor.of(window[:, None].astype(np.float32)))
        matrix = Convolution(_matrix(size, parts, inverse, onesided), fixed=True)
        frame = b.add(matrix, b.reshape(b.value(x), [math.prod(rows), -1]))
    return replace(x, frame=b.reshape(frame, [*rows, -1, 1 if inverse and onesided else 2]), slope=0)


def _matrix(size: int, parts: int, inverse: bool, onesided: bool) -> np.ndarray:
    """The transform of each real and imaginary unit, as a column."""
    points = size // 2 + 1 if inverse and onesided else size
    units = np.kron(np.eye(points), np.array([[1], [1j]])[:parts])
    if onesided:
        columns = np.fft.irfft(units, size) if inverse else np.fft.rfft(units.real)
    else:
        columns = (np.fft.ifft if inverse else np.fft.fft)(units)
    return columns.view(np.float64).T.astype(np.float32, order="C")
