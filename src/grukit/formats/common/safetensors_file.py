"""A safetensors file, read with NumPy alone."""

from contextlib import ExitStack
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import safetensors

from grukit.errors import ModelError

MAX_HEADER_BYTES, MAX_AXES = 2**24, 32
_NUMPY_TYPES = ("F64", "F32", "F16", "I8", "U8", "U16")


def from_bfloat16(bits: np.ndarray) -> np.ndarray:
    return (bits.astype(np.uint32) << 16).view(np.float32)


class SafetensorsFile:
    """Opening checks the header against the file's length. A tensor is read when it is asked for."""

    def __init__(self, path: Path, closing: ExitStack) -> None:
        self._path = path
        with path.open("rb") as file:
            header_bytes = int.from_bytes(file.read(8), "little")
        if header_bytes > MAX_HEADER_BYTES:
            raise ModelError(f"its header claims {header_bytes:,} bytes, and the limit is {MAX_HEADER_BYTES:,}")
        try:
            self._file: Any = closing.enter_context(safetensors.safe_open(path, "numpy"))
        except safetensors.SafetensorError as error:
            raise ModelError(f"it is damaged or incomplete ({error!s:.200}): copy or save it again") from error
        self.metadata: dict[str, str] = self._file.metadata() or {}
        self.names: list[str] = self._file.keys()

    def read(self, name: str) -> np.ndarray:
        """A copy of the tensor, which stays valid after the file is closed."""
        stored, shape = self._file.get_slice(name).get_dtype(), self._file.get_slice(name).get_shape()
        if len(shape) > MAX_AXES or 0 in shape:
            raise ModelError(f"the tensor {name!r:.80} has the shape {shape!s:.80}, which no weights have")
        if stored == "BF16":
            tensor = self._raw[name]
            return from_bfloat16(np.frombuffer(tensor["data"], "<u2").reshape(tensor["shape"]))
        if stored not in _NUMPY_TYPES:
            raise ModelError(f"the tensor {name!r:.80} has the type {stored}, in which grukit reads no weights")
        return self._file.get_tensor(name)

    @cached_property
    def _raw(self) -> dict[str, Any]:
        """NumPy has no bfloat16, and the library gives plain bytes only for a whole file."""
        return dict(safetensors.deserialize(self._path.read_bytes()))
