"""Kernels as built-in functions of Python, which fill in a job from their arguments.

Through ctypes, checking a few arrays and finding their addresses takes longer than a small kernel runs. So that is
generated code too. It uses only Python's stable C interface.
"""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import numpy as np

from grukit.cpu.codegen.ir import (
    Pointer,
    Type,
    Value,
    Variable,
    as_value,
    call,
    constant,
    define,
    external,
    instruction,
    loop,
    on_stack,
    return_if,
    select,
    when,
)
from grukit.cpu.codegen.jit import Library
from grukit.cpu.programs.job import Fields

ADDRESS, INT, WORD = Type("ptr"), Type("i32"), Type("i64")
FITS, WRONG = 0, 1  # a reader's verdicts; it may add its own

# A plan is these words, the job as far as it is known, then each parameter's words followed by its details.
_HEAD = _KERNEL, _NONE, _MISFIT, _WORDS, _PARAMETERS = range(5)
_PARAMETER = _READER, _PLACE, _OPTIONAL, _DETAILS = range(4)
_FASTCALL = 0x80  # Python's name for the convention (self, arguments, count)
_BUFFER_WORDS = 10  # in a Py_buffer
_START, _LENGTH, _RANK, _FORMAT, _SHAPE, _STRIDES = 0, 2, 4, 5, 6, 7  # the rank is the second half of its word
_CONTIGUOUS, _DESCRIBED = 0, 0x1C  # requests for a buffer: PyBUF_SIMPLE and PyBUF_RECORDS_RO


class Misfit(ValueError):
    """Raised, before the kernel runs, with the position of an argument and its reader's verdict."""


class Parameter(NamedTuple):
    field: str  # those of one name take its places in turn
    reader: int  # a native function of (object, details, place in the job) that fills the place and gives a verdict
    details: tuple[int, ...]
    optional: bool = False  # None, or no argument at the end, leaves the field as it is


@lru_cache(maxsize=1024)
def buffer(field: str, size: int, optional: bool = False) -> Parameter:
    """Anything contiguous that holds at least `size` bytes."""
    return Parameter(field, _library().address("read_buffer"), (size,), optional)


def floats_into(field: str, shape: tuple[int, ...]) -> Parameter:
    """float32 or float64 values with one or two axes and any strides, copied to the address that the field holds."""
    return Parameter(field, _library().address("copy_floats"), (len(shape), *shape))


def bind(
    kernel: tuple[Library, str] | None,
    fields: Fields,
    known: Mapping[str, int | np.ndarray],
    parameters: Sequence[Parameter],
) -> Callable[..., Any]:
    """A function that runs the kernel, without the GIL, on a job of `known` and its arguments. Other fields are 0.

    A known array gives its address, and lives as long as the function.
    With no kernel, the function returns the job.
    """
    address = kernel[0].address(kernel[1]) if kernel else 0
    words: list[Any] = [0] * len(fields)
    places = _places(fields).copy()
    for name, each in known.items():
        words[places[name]] = each.ctypes.data if type(each) is np.ndarray else each
    plan = [address, id(None), id(Misfit), len(fields), len(parameters), *words]
    for field, reader, details, optional in parameters:
        plan += reader, places[field], optional, len(details), *details
        places[field] += 1
    return _new_function(_method(), (struct.pack(f"{len(plan)}q", *plan), kernel, *known.values()), None)


@cache
def _places(fields: Fields) -> dict[str, int]:
    return {name: fields.index(name) for name in fields}


def _view(argument: Pointer, request: int) -> Pointer:
    view = on_stack(WORD, _BUFFER_WORDS)
    return_if(external("PyObject_GetBuffer", INT, argument, view, constant(INT, request)) != 0, as_value(WRONG))
    return view


def _read_buffer(argument: Pointer, details: Pointer, place: Pointer) -> Value:
    view = _view(argument, _CONTIGUOUS)
    place.store(view[_START])
    fits = view[_LENGTH] >= details[0]
    external("PyBuffer_Release", None, view)  # the caller holds the object itself
    return select(fits, FITS, WRONG)


def _copy_floats(argument: Pointer, details: Pointer, place: Pointer) -> Value:
    view = _view(argument, _DESCRIBED)
    code, rank = (view + _FORMAT).follow("i8"), (view + _RANK).to("i32")[1].to("i64")
    sizes, strides = ((view + each).follow("i64") for each in (_SHAPE, _STRIDES))
    fits = Variable((rank == details[0]) & ((code[0] == ord("f")) | (code[0] == ord("d"))))
    with when(fits.value), loop(0, rank) as axis:
        fits.value &= (code[1] == 0) & (sizes[axis] == details[1 + axis])
    for element in ("float", "double"):
        with when(fits.value & (code[0] == ord(element[0]))):
            start, columns, step = (view + _START).follow("i8"), sizes[rank - 1], strides[rank - 1]
            with loop(0, select(rank == 2, sizes[0], 1)) as row:
                source, copy = start + row * strides[0], place.follow("float") + row * columns
                with loop(0, columns) as column:
                    copy[column] = (source + column * step).to(element).load().to("float")
    external("PyBuffer_Release", None, view)
    return select(fits.value, FITS, WRONG)


def _call(own: Pointer, arguments: Pointer, count: Value) -> Value:
    packed = external("PyBytes_AsString", ADDRESS, external("PyTuple_GetItem", ADDRESS, own, as_value(0)))
    plan = Pointer("i64", packed.name)
    words, template = plan[_WORDS], plan + len(_HEAD)
    job = Pointer("i64", instruction(ADDRESS, f"alloca i64, {words}").name)
    with loop(0, words) as word:
        job[word] = template[word]
    start = Variable(words)
    with loop(0, plan[_PARAMETERS]) as index:
        parameter, argument = template + start.value, Variable(plan[_NONE])
        start.value += len(_PARAMETER) + parameter[_DETAILS]
        with when(index < count):
            argument.value = arguments[index]
        verdict = Variable((parameter[_OPTIONAL] == 0).to("i64"))
        with when(argument.value != plan[_NONE]):
            given = (arguments + index).follow("i8"), parameter + len(_PARAMETER), job + parameter[_PLACE]
            verdict.value = call((parameter + _READER).follow("i8").name, WORD, *given)
        with when(verdict.value != FITS):
            _raise((plan + _MISFIT).follow("i8"), index, verdict.value)
        return_if(verdict.value != FITS, Value(ADDRESS, "null"))
    kernel, none = (plan + _KERNEL).follow("i8"), (plan + _NONE).follow("i8")
    with when(kernel.is_given() == 0):
        return_if(True, external("PyBytes_FromStringAndSize", ADDRESS, job, 8 * words))
    thread = external("PyEval_SaveThread", ADDRESS)
    call(kernel.name, None, job)
    external("PyEval_RestoreThread", None, thread)
    return external("Py_NewRef", ADDRESS, none)


def _raise(kind: Pointer, *numbers: Value) -> None:
    external("PyErr_Clear", None)
    values = external("PyTuple_New", ADDRESS, as_value(len(numbers)))
    for index, number in enumerate(numbers):
        external("PyTuple_SetItem", INT, values, as_value(index), external("PyLong_FromLongLong", ADDRESS, number))
    external("PyErr_SetObject", None, kind, values)
    external("Py_DecRef", None, values)


def _emit() -> None:
    define("read_buffer", ["i8", "i64", "i64"], _read_buffer)
    define("copy_floats", ["i8", "i64", "i64"], _copy_floats)
    define("call", ["i8", "i64", WORD], _call)


@cache
def _library() -> Library:
    return Library.lasting("binding", _emit)


@cache
def _method() -> int:
    """The address of a PyMethodDef. Functions may outlive this module, so it is never freed."""
    name = ctypes.create_string_buffer(b"kernel")
    method = (ctypes.c_int64 * 4)(ctypes.addressof(name), _library().address("call"), _FASTCALL, 0)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((name, method)))
    return ctypes.addressof(method)


_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)
