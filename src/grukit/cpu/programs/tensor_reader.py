"""Tensors as arguments of a kernel. Generated code checks them through DLPack's table of C functions."""

import ctypes
from collections.abc import Callable
from typing import Any

from grukit.cpu.codegen.ir import (
    Pointer,
    Value,
    Variable,
    as_value,
    call,
    define,
    external,
    loop,
    on_stack,
    return_if,
    when,
)
from grukit.cpu.codegen.jit import Library
from grukit.cpu.programs.python_entry import INT, WORD, Argument, called

# From dlpack.h, major version 1: each type's code and bits, the words of a DLTensor, and the function that fills one.
_DTYPES = {"float32": (2, 32), "float64": (2, 64), "bfloat16": (4, 16), "bool": (6, 8)}
_DLTENSOR = _DATA, _DEVICE, _RANK_AND_DTYPE, _SIZES, _STRIDES, _BYTE_OFFSET = range(6)
_CPU, _MAJOR_VERSION, _FILL_DLTENSOR = 1, 1, 5

_FILL, _STORAGE, _STORAGE_BYTES, _STORAGE_OFFSET, _IS_NEGATED = range(5)  # the table of functions that the reader calls
_FUNCTIONS, _DESCRIPTOR, _ITEM_BYTES, _STRIDED, _RANK, _SHAPE = range(6)  # an argument's details

_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


class TensorReader:
    """Reads the tensors of one library. It must live as long as any function that is bound with its arguments."""

    def __init__(self, exchange_api: Any, *queries: Callable[[Any], Any]) -> None:
        """Raises ValueError unless `exchange_api` is a class's `__dlpack_c_exchange_api__` in a version that is known.

        DLPack does not say whether a tensor's memory is all there, so four `queries` do: a tensor's storage, that
        storage's size in bytes, the tensor's offset in it, and whether the tensor is lazily negated.
        """
        table = ctypes.cast(_capsule_pointer(exchange_api, b"dlpack_exchange_api"), ctypes.POINTER(ctypes.c_uint64))
        if table[0] & 0xFFFFFFFF != _MAJOR_VERSION or not table[_FILL_DLTENSOR]:
            raise ValueError("its version of DLPack is not known")
        self._queries, self._functions = queries, (ctypes.c_uint64 * 5)(table[_FILL_DLTENSOR], *map(id, queries))

    def argument(
        self,
        field: str,
        dtype: str,
        shape: tuple[int, ...],
        convert: Callable[[Any], Any],
        optional: bool,
        strided: bool,
    ) -> Argument:
        """A contiguous tensor. A `strided` one is contiguous only in its last axis, and fills two further fields: the
        strides of its first axis and of the one before the last."""
        code, bits = _DTYPES[dtype]
        descriptor = len(shape) | code << 32 | bits << 40 | 1 << 48
        details = (ctypes.addressof(self._functions), descriptor, bits // 8, strided, len(shape), *shape)
        return Argument(field, Library.lasting("tensor reader", _emit).address("read"), details, optional, convert)


def _emit() -> None:
    define("read", ["i8", "i64", "i64"], _read)


def _require(condition: Value) -> None:
    return_if(condition == 0, as_value(False))


def _integer(new: Pointer) -> Value:
    """The value of a new reference to a Python integer, which is then released."""
    _require(new.is_given())
    value = external("PyLong_AsLongLong", WORD, new)
    external("Py_DecRef", None, new)
    return value


def _read(tensor: Pointer, details: Pointer, field: Pointer) -> Value:
    functions, view = (details + _FUNCTIONS).follow("ptr"), on_stack(WORD, len(_DLTENSOR))
    _require(call(functions[_FILL].name, INT, tensor, view) == 0)
    _require(((view + _DEVICE).to("i32").load() == _CPU) & (view[_RANK_AND_DTYPE] == details[_DESCRIPTOR]))
    rank, strided, item_bytes = details[_RANK], details[_STRIDED] != 0, details[_ITEM_BYTES]
    sizes, strides = ((view + each).follow("i64") for each in (_SIZES, _STRIDES))
    count, reach, in_order = Variable(1), Variable(0), Variable(True)
    with loop(0, rank) as from_end:
        size, stride = sizes[axis := rank - 1 - from_end], strides[axis]
        _require(size == details[_SHAPE + axis])
        in_order.value &= (size == 1) | (stride == count.value) | (strided & (from_end > 0))
        count.value *= size
        reach.value += (size - 1) * stride
    field.store(address := view[_DATA] + view[_BYTE_OFFSET])
    with when(strided):
        field[1], field[2] = strides[0], strides[rank - 2]
    return_if(count.value == 0, as_value(True))

    first, storage = _integer(called(functions[_STORAGE_OFFSET], tensor)), called(functions[_STORAGE], tensor)
    _require(storage.is_given())
    size = called(functions[_STORAGE_BYTES], storage)
    external("Py_DecRef", None, storage)
    _require((first + reach.value) * item_bytes < _integer(size))
    _require(address != first * item_bytes)  # some gradients of zeros have no memory at all
    return in_order.value & (_integer(called(functions[_IS_NEGATED], tensor)) == 0)
