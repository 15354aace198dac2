"""The arrays and attributes of an HDF5 file, without following it to any other file."""

import io
import math
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from grukit.formats.source import check_growth
from grukit.formats.tensors import from_bfloat16

MAX_OBJECTS = 200_000
_BUILT_IN_FILTERS = (h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except (OSError, SystemError) as error:  # h5py raises the second for a damaged link
        raise ValueError(f"its HDF5 data is damaged or incomplete ({error!s:.200}): copy or save it again") from error


class Hdf5File:
    """Open only while it is read from, so that Keras can write to the file again."""

    def __init__(self, content: Path | bytes) -> None:
        self._content = content
        self._unpacked = 0
        self._paths: dict[str, str] = {}  # Keras 2 on Windows wrote backslashes

        def refusal(path: str, link: Any) -> str | None:
            self._paths[path.replace("\\", "/")] = path
            if not isinstance(link, h5py.HardLink):
                return f"{path!r:.200} is a link to another place or file, which is not followed"
            return f"it holds more than {MAX_OBJECTS:,} objects" if len(self._paths) > MAX_OBJECTS else None

        with self._opened() as file:
            if reason := file.visititems_links(refusal):  # the first value ends the visit
                raise ValueError(reason)

    @contextmanager
    def _opened(self) -> Iterator[h5py.File]:
        content = io.BytesIO(self._content) if isinstance(self._content, bytes) else self._content
        with _reading(), h5py.File(content, "r", locking=False) as file:
            yield file

    @property
    def paths(self) -> list[str]:
        return list(self._paths)

    def __contains__(self, path: str) -> bool:
        return path in self._paths

    def text(self, path: str, name: str) -> str | None:
        """An attribute. The path of the root is empty."""
        if path and path not in self:
            return None
        with self._opened() as file:
            value = (file[self._paths[path]] if path else file).attrs.get(name)
        return None if value is None else _decoded(value)

    def texts(self, path: str, name: str) -> list[str]:
        """An attribute that lists names. Keras splits a long one into name0, name1..."""
        with self._opened() as file:
            stored = (file[self._paths[path]] if path else file).attrs
            parts = [name] if name in stored else [f"{name}{index}" for index in range(len(stored))]
            return [_decoded(each) for part in parts for each in stored.get(part, ())]

    def array(self, path: str) -> np.ndarray:
        with self._opened() as file:
            dataset = file[self._paths[path]]
            layout = dataset.id.get_create_plist()
            if dataset.external or dataset.is_virtual:
                raise ValueError(f"the data of {path!r:.200} lies in another file, which is not read")
            if any(layout.get_filter(index)[0] not in _BUILT_IN_FILTERS for index in range(layout.get_nfilters())):
                raise ValueError(f"{path!r:.200} is compressed by a plug-in of HDF5, which is not loaded")
            self._unpacked += math.prod(dataset.shape) * dataset.dtype.itemsize
            check_growth(f"the array {path!r:.200}", self._unpacked, file.id.get_filesize())
            array = np.asarray(dataset[()])
            return from_bfloat16(array.view("<u2")) if dataset.attrs.get("dtype") == "bfloat16" else array


def _decoded(value: Any) -> str:
    return value.decode() if isinstance(value, bytes) else str(value)
