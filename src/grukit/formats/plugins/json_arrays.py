"""Weights that are written as lists of numbers."""

from typing import Annotated, Any

import msgspec
import numpy as np

from grukit.errors import ModelError
from grukit.formats.common.foreign_weights import float_weights
from grukit.graph.layers import MAX_FEATURES

Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_FEATURES)]


def weights(name: str, numbers: Any, *shape: int | None) -> np.ndarray:
    """As float32, in which the plug-ins compute. Without `shape`, any is allowed."""
    try:
        array = np.asarray(numbers)
    except ValueError:
        raise ModelError(f"the lists of {name} differ in length") from None
    if array.dtype.kind not in "if":
        raise ModelError(f"{name} holds something other than numbers")
    with np.errstate(over="ignore"):
        return float_weights(name, array.astype(np.float32), *(shape or array.shape))
