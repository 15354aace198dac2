"""Matrices in fewer bits."""

import numpy as np

from grukit.errors import ModelError
from grukit.graph.operations import Convolution

PRECISIONS = ("float32", "bfloat16", "int8")
SMALL_CONVOLUTION = 1024  # weights


def is_exact(operation: object, precision: str) -> bool:
    """Whether it is a convolution whose weights are not rounded.

    int8 would save a small one little. Its few weights meet every position, and their errors do not average out.
    """
    if not isinstance(operation, Convolution):
        return False
    return operation.fixed or (precision == "int8" and operation.weight.size <= SMALL_CONVOLUTION)


def quantized(matrix: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """int8 values and a float32 scale for each row, whose product is near `matrix`."""
    scales = (np.abs(matrix).max(axis=1) / 127).astype(np.float32)
    if not np.isfinite(scales).all():
        raise ModelError("a weight is NaN or infinite, which int8 cannot hold: use float32, or mend the model")
    values = np.rint(matrix / np.where(scales > 0, scales, 1)[:, None])
    return np.clip(values, -127, 127).astype(np.int8), scales


def bfloat16_bits(matrix: np.ndarray) -> np.ndarray:
    """The upper halves of the float32 values, rounded to nearest even, as uint16."""
    bits = np.ascontiguousarray(matrix, np.float32).view(np.uint32)
    rounded = (bits + (0x7FFF + ((bits >> 16) & 1))) >> 16
    return np.where(np.isnan(matrix), 0x7FC0, rounded).astype(np.uint16)
