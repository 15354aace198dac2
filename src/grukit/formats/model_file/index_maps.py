"""A gather's indices as their deflated differences. Movements of data are regular, so little is left of them."""

import math
import zlib

import numpy as np

from grukit.errors import ModelError


def compressed(index: np.ndarray) -> np.ndarray:
    differences = np.diff(index.reshape(-1), prepend=0).astype("<i4")
    return np.frombuffer(zlib.compress(differences.tobytes()), np.uint8)


def expanded(stored: np.ndarray, shape: tuple[int, ...]) -> np.ndarray:
    """No more is inflated than the shape has room for."""
    size, inflater = 4 * math.prod(shape), zlib.decompressobj()
    try:
        content = inflater.decompress(stored.tobytes(), size + 1)
    except zlib.error as error:
        raise ModelError(f"its indices are damaged ({error})") from None
    if len(content) != size or not inflater.eof or inflater.unused_data:
        raise ModelError(f"its indices do not fill the shape {shape}")
    return np.frombuffer(content, "<i4").cumsum(dtype=np.int32).reshape(shape)
