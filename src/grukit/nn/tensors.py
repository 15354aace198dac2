"""Tensors as arguments of the CPU kernels: checked in generated code, through torch's stable C interface."""

import ctypes
from collections.abc import Callable, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import torch
from llvmlite.binding import add_symbol
from torch import Tensor

from grukit.cpu.codegen.ir import (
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
from grukit.cpu.codegen.jit import Library
from grukit.cpu.programs.job import work_area
from grukit.cpu.programs.python_entry import ADDRESS, FITS, INT, WORD, WRONG, Misfit, Parameter
from grukit.nn.transforms import HANDLE

NEEDS_COPY = 2  # a verdict: the values are right, but not laid out as the kernel reads them

_TORCH = ctypes.CDLL(torch._C.__file__)
PARALLEL_FOR: Any = ctypes.cast(_TORCH.torch_parallel_for, ctypes.c_void_p).value

_CODES = {
    getattr(torch, name): getattr(_TORCH, f"aoti_torch_dtype_{name}")() for name in ("float32", "float64", "bool")
}
_PROPERTIES = {"device_type": INT, "layout": INT, "dtype": INT, "dim": WORD, "sizes": ADDRESS, "strides": ADDRESS}
_PROPERTIES |= {"storage_size": WORD, "storage_offset": WORD, "data_ptr": WORD}
_OBJECTS: Any = (ctypes.py_object * 3)()
_OBJECTS[:] = Tensor, HANDLE, "is_neg"  # what the reader needs of Python
_TABLE, _DTYPE, _ITEM_BYTES, _STRIDED, _RANK, _SHAPE = range(6)  # a parameter's details


@lru_cache(maxsize=1024)
def tensor(
    field: str, dtype: torch.dtype, shape: tuple[int, ...], optional: bool = False, strided: bool = False
) -> Parameter:
    """Of a `strided` one, only the last axis is contiguous: the two fields after it get its time and row strides."""
    details = (ctypes.addressof(_OBJECTS), _CODES[dtype], dtype.itemsize, strided, len(shape), *shape)
    return Parameter(field, _reader(), details, optional)


class BoundKernel(NamedTuple):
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
    return values[distinct].clone(memory_format=torch.contiguous_format).expand(values.shape)


def _refusal(parameter: Parameter, came: Any) -> str:
    dtype = next(dtype for dtype, code in _CODES.items() if code == parameter.details[_DTYPE])
    got = f"{came.dtype} {tuple(came.shape)} on {came.device}" if isinstance(came, Tensor) else type(came).__name__
    wanted = f"{dtype} {parameter.details[_SHAPE:]} in the CPU's memory, not freed or cut short"
    return f"for {parameter.field}, the CPU kernels need {wanted}; got {got}"


def _require(condition: Value) -> None:
    return_if(condition == 0, as_value(WRONG))


def _consumed(new: Value, function: str, result: Type) -> Value:
    """A C function of a new Python object, which is then let go."""
    _require(Pointer("i8", new.name).is_given())
    value = external(function, result, new)
    external("Py_DecRef", None, new)
    return value


def _read(argument: Pointer, details: Pointer, place: Pointer) -> Value:
    kind, handle_name, negation_name = ((details + _TABLE).follow("ptr")[index] for index in range(3))

    def get(name: str) -> Pointer:
        result = on_stack(_PROPERTIES[name])
        _require(external(f"aoti_torch_get_{name}", INT, handle, result) == 0)
        return result

    _require(external("PyObject_IsInstance", INT, argument, kind) == 1)
    handle = on_stack(WORD)  # the C interface takes a pointer to a pointer to the tensor's implementation
    handle.store(_consumed(external("PyObject_GetAttr", ADDRESS, argument, handle_name), "PyLong_AsLongLong", WORD))
    _require(get("device_type").load() == _TORCH.aoti_torch_device_type_cpu())
    _require(get("layout").load() == _TORCH.aoti_torch_layout_strided())
    rank, strided = details[_RANK], details[_STRIDED] != 0
    _require((get("dtype").load().to("i64") == details[_DTYPE]) & (get("dim").load() == rank))
    sizes, strides = get("sizes").follow("i64"), get("strides").follow("i64")
    first = get("storage_offset").load()
    count, last, in_order = Variable(1), Variable(first), Variable(True)
    with loop(0, rank) as from_end:
        size, stride = sizes[axis := rank - 1 - from_end], strides[axis]
        _require(size == details[_SHAPE + axis])
        in_order.value &= (size == 1) | (stride == count.value) | (strided & (from_end > 0))
        count.value *= size
        last.value += (size - 1) * stride
    place.store(get("data_ptr").load())
    with when(strided):
        place[1], place[2] = strides[0], strides[rank - 2]
    return_if(count.value == 0, as_value(FITS))
    _require(last.value * details[_ITEM_BYTES] < get("storage_size").load())
    without_memory = place.load() == first * details[_ITEM_BYTES]  # as some gradients of zeros are
    return_if(without_memory, as_value(NEEDS_COPY))
    method = external("PyObject_GetAttr", ADDRESS, argument, negation_name)
    negated = _consumed(_consumed(method, "PyObject_CallNoArgs", ADDRESS), "PyObject_IsTrue", INT) != 0
    return select(in_order.value & (negated == 0), FITS, NEEDS_COPY)


@cache
def _reader() -> int:
    for name in (f"aoti_torch_get_{each}" for each in _PROPERTIES):  # torch keeps its symbols from other libraries
        add_symbol(name, ctypes.cast(getattr(_TORCH, name), ctypes.c_void_p).value)
    library = Library.lasting(f"tensor reader {torch.__version__}", lambda: define("read", ["i8", "i64", "i64"], _read))
    return library.address("read")
