"""The arrays and attributes of an HDF5 file, read without following the file to any other one."""

import math
from contextlib import ExitStack
from functools import partial
from typing import Any, BinaryIO

import h5py
import numpy as np

from grukit.errors import ModelError
from grukit.formats.common.file_errors import library_errors
from grukit.formats.common.safetensors_file import from_bfloat16
from grukit.formats.common.size_limits import check_growth

MAX_OBJECTS = 200_000
_BUILT_IN_FILTERS = (h5py.h5z.FILTER_DEFLATE, h5py.h5z.FILTER_SHUFFLE, h5py.h5z.FILTER_FLETCHER32, h5py.h5z.FILTER_LZF)
_h5py_errors = partial(library_errors, "its HDF5 data is damaged or incomplete ({}): copy or save it again")


class Hdf5File:
    """h5py gets a stream and not a path, so it takes no lock, and does not mind if the program has the file open."""

    def __init__(self, stream: BinaryIO, closing: ExitStack) -> None:
        self._unpacked = 0
        links: dict[Any, bool] = {}  # whether each path is a plain member of the file

        def visit(path: Any, link: Any) -> bool | None:
            links[path] = isinstance(link, h5py.HardLink)
            return len(links) > MAX_OBJECTS or None  # Any value but None ends the visit.

        with _h5py_errors():
            self._file = closing.enter_context(h5py.File(stream, "r"))
            self._file.visititems_links(visit)
            self._size = self._file.id.get_filesize()
        if len(links) > MAX_OBJECTS:
            raise ModelError(f"it holds more than {MAX_OBJECTS:,} objects")
        for path, plain in links.items():
            if not plain:
                raise ModelError(f"{path!r:.200} is a link to another place or file, which is not followed")
        self._paths = {_normalised(_decoded(path)): path for path in links}

    @property
    def paths(self) -> list[str]:
        return list(self._paths)

    def __contains__(self, path: str) -> bool:
        return path in self._paths

    def _member(self, path: str) -> Any:
        if path and path not in self:
            raise ModelError(f"it lacks {path!r:.200}, which it refers to: copy or save it again")
        with _h5py_errors():
            return self._file[self._paths[path]] if path else self._file

    def text(self, path: str, name: str) -> str | None:
        """An attribute, or None if it or its group is absent. The path of the root is empty."""
        if path and path not in self:
            return None
        with _h5py_errors():
            value = self._member(path).attrs.get(name)
        return None if value is None else _decoded(value)

    def texts(self, path: str, name: str) -> list[str]:
        """An attribute that lists names. Keras splits a long one into name0, name1 and so on."""
        with _h5py_errors():
            stored = self._member(path).attrs
            parts = [name] if name in stored else [f"{name}{index}" for index in range(len(stored))]
            values = [each for part in parts for each in stored.get(part, ())]
        return [_normalised(_decoded(each)) for each in values]

    def array(self, path: str) -> np.ndarray:
        dataset = self._checked(path)
        if dataset is None:
            raise ModelError(f"{path!r:.200} is not an array: copy or save it again")
        with _h5py_errors():
            array, marked = np.asarray(dataset[()]), str(dataset.attrs.get("dtype")) == "bfloat16"
        return from_bfloat16(array.view("<u2")) if marked and array.itemsize == 2 else array

    def check_all_arrays(self) -> None:
        """Call this before another program reads the file, which might then read arrays that grukit does not need."""
        self._unpacked = 0
        for path in self._paths:
            self._checked(path)

    def _checked(self, path: str) -> h5py.Dataset | None:
        """The dataset at `path` if it is safe to read, or None for a group."""
        dataset = self._member(path)
        if not isinstance(dataset, h5py.Dataset):
            return None
        with _h5py_errors():
            layout, elsewhere = dataset.id.get_create_plist(), dataset.external or dataset.is_virtual
            filters = [layout.get_filter(index)[0] for index in range(layout.get_nfilters())]
            self._unpacked += math.prod(dataset.shape) * dataset.dtype.itemsize
        if elsewhere:
            raise ModelError(f"the data of {path!r:.200} lies in another file, which is not read")
        if any(each not in _BUILT_IN_FILTERS for each in filters):
            raise ModelError(f"{path!r:.200} is compressed by a plug-in of HDF5, which is not loaded")
        check_growth(f"the array {path!r:.200}", self._unpacked, self._size)
        return dataset


def _decoded(value: Any) -> str:
    return value.decode("utf-8", "replace") if isinstance(value, bytes) else str(value)


def _normalised(path: str) -> str:
    """Keras 2 on Windows wrote backslashes into paths."""
    return path.replace("\\", "/")
