"""Tensors as arguments of the CPU kernels: checked in generated code, through torch's stable C interface."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, NamedTuple

import torch
from llvmlite.binding import add_symbol
from torch import Tensor

from grukit.cpu.binding import ADDRESS, FITS, INT, WORD, WRONG, Misfit, Parameter
from grukit.cpu.compiler import Library
from grukit.cpu.ir import (
    Pointer,
    Type,
    Value,
    Variable,
    as_value,
    define,
    external,
    loop,
    on_stack,
    return_if,
    select,
    when,
)
from grukit.cpu.job import work_area

NEEDS_COPY = 2  # a verdict: the values are right, but not laid out as the kernel reads them

_TORCH = ctypes.CDLL(torch._C.__file__)
PARALLEL_FOR: Any = ctypes.cast(_TORCH.torch_parallel_for, ctypes.c_void_p).value

_CODES = {
    getattr(torch, name): getattr(_TORCH, f"aoti_torch_dtype_{name}")() for name in ("float32", "float64", "bool")
}
_PROPERTIES = {"device_type": INT, "layout": INT, "dtype": INT, "dim": WORD, "sizes": ADDRESS, "strides": ADDRESS}
_PROPERTIES |= {"storage_size": WORD, "storage_offset": WORD, "data_ptr": WORD}
_OBJECTS = (Tensor, "_cdata", "is_neg")  # what the reader takes from Python
_LISTED = (ctypes.py_object * len(_OBJECTS))(*_OBJECTS)
_TABLE, _DTYPE, _ITEM_BYTES, _STRIDED, _RANK, _SHAPE = range(6)  # a parameter's details


def tensor(
    field: str, dtype: torch.dtype, shape: Sequence[int], optional: bool = False, strided: bool = False
) -> Parameter:
    """Of a `strided` one, only the last axis is contiguous: the two fields after it get its time and row strides."""
    details = (ctypes.addressof(_LISTED), _CODES[dtype], dtype.itemsize, strided, len(shape), *shape)
    return Parameter(field, _reader(), details, optional)


class Bound(NamedTuple):
    """A kernel at given sizes, whose function takes a work area before the parameters."""

    function: Callable[..., None]
    work_size: int
    parameters: Sequence[Parameter]

    def run(self, *arguments: Any) -> None:
        area, copied = work_area(self.work_size).bytes, -1
        while True:
            try:
                return self.function(area, *arguments)
            except Misfit as misfit:
                index, verdict = misfit.args[0] - 1, misfit.args[1]
            parameter, came = self.parameters[index], arguments[index]
            if verdict != NEEDS_COPY or index == copied:
                raise ValueError(_refusal(parameter, came))
            copy = _copy(came, bool(parameter.details[_STRIDED]))
            arguments, copied = (*arguments[:index], copy, *arguments[index + 1 :]), index


def _copy(values: Tensor, strided: bool) -> Tensor:
    """A sequence that repeats its frames, as the gradient of a sum does, is copied only once."""
    distinct = tuple(slice(None if stride else 1) for stride in values.stride()[:-1]) if strided else ()
    return values[distinct].resolve_neg().contiguous().expand(values.shape)


def _refusal(parameter: Parameter, came: Any) -> str:
    dtype = next(dtype for dtype, code in _CODES.items() if code == parameter.details[_DTYPE])
    got = f"{came.dtype} {tuple(came.shape)} on {came.device}" if isinstance(came, Tensor) else type(came).__name__
    wanted = f"{dtype} {parameter.details[_SHAPE:]} in the CPU's memory, not freed or cut short"
    return f"for {parameter.field}, the CPU kernels need {wanted}; got {got}"


def _read(argument: Pointer, details: Pointer, place: Pointer) -> Value:
    kind, name_of_handle, name_of_negation = (((details + _TABLE).follow("ptr") + index).load() for index in range(3))

    def require(condition: Value) -> None:
        return_if(condition == 0, as_value(WRONG))

    def taken(result: Value, convert: str, to: Type) -> Value:
        """A new Python object as a number."""
        require(Pointer("i8", result.name).is_given())
        number = external(convert, to, result)
        external("Py_DecRef", None, result)
        return number

    def get(name: str) -> Pointer:
        result = on_stack(_PROPERTIES[name])
        require(external(f"aoti_torch_get_{name}", INT, handle, result) == 0)
        return result

    require(external("PyObject_IsInstance", INT, argument, kind) == 1)
    handle = on_stack(WORD)  # the C interface takes a pointer to a pointer to the tensor's implementation
    handle.store(taken(external("PyObject_GetAttr", ADDRESS, argument, name_of_handle), "PyLong_AsLongLong", WORD))
    require(get("device_type").load() == _TORCH.aoti_torch_device_type_cpu())
    require(get("layout").load() == _TORCH.aoti_torch_layout_strided())
    require((get("dtype").load().to("i64") == details[_DTYPE]) & (get("dim").load() == details[_RANK]))
    rank, strided, sizes, strides = (
        details[_RANK],
        details[_STRIDED] != 0,
        *(get(each).follow("i64") for each in ("sizes", "strides")),
    )
    count, last, in_order = Variable(1), Variable(get("storage_offset").load()), Variable(True)
    with loop(0, rank) as from_end:
        size, stride = sizes[axis := rank - 1 - from_end], strides[axis]
        require(size == details[_SHAPE + axis])
        in_order.value &= (size == 1) | (stride == count.value) | (strided & (from_end > 0))
        count.value *= size
        last.value += (size - 1) * stride
    place.store(get("data_ptr").load())
    with when(strided):
        place[1], place[2] = strides[0], strides[rank - 2]
    return_if(count.value == 0, as_value(FITS))
    require((place.load() != 0) & (last.value * details[_ITEM_BYTES] < get("storage_size").load()))
    question = external("PyObject_GetAttr", ADDRESS, argument, name_of_negation)
    require(Pointer("i8", question.name).is_given())
    answer = external("PyObject_CallNoArgs", ADDRESS, question)
    external("Py_DecRef", None, question)
    return select(in_order.value & (taken(answer, "PyObject_IsTrue", INT) == 0), as_value(FITS), NEEDS_COPY)


@cache
def _reader() -> int:
    for name in (f"aoti_torch_get_{each}" for each in _PROPERTIES):  # torch keeps its symbols from other libraries
        add_symbol(name, ctypes.cast(getattr(_TORCH, name), ctypes.c_void_p).value)
    library = Library.lasting(f"tensor reader {torch.__version__}", lambda: define("read", ["i8", "i64", "i64"], _read))
    return library.address("read")
