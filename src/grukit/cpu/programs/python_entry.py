"""Kernels as built-in functions of Python, which fill in a job from their arguments.

Through ctypes, checking a few arrays and finding their addresses takes longer than a small kernel runs. So that is
generated code too, which calls Python's C interface.
"""

import ctypes
import struct
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any, NamedTuple, NoReturn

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
    repeat_while,
    return_if,
    select,
    when,
)
from grukit.cpu.codegen.jit import Library

ADDRESS, INT, WORD = Type("ptr"), Type("i32"), Type("i64")

Fields = tuple[str, ...]  # of a job: a structure of 64-bit integers and addresses. A repeated name makes an array

# A function's signature is packed as these words, the job as far as it is known, and then for each argument its own
# words followed by its details.
_HEAD = _KERNEL, _NONE, _JOB_WORDS, _ARGUMENTS = range(4)
_ARGUMENT = _READER, _FIELD, _OPTIONAL, _DETAILS = range(4)
_SIGNATURE, _CONVERTERS, _REFUSE = range(3)  # the first items of the function's `self`
_FASTCALL = 0x80  # Python's name for the calling convention (self, arguments, count)
_BUFFER_WORDS = 10  # in a Py_buffer
_START, _LENGTH, _RANK, _FORMAT, _SHAPE, _STRIDES = 0, 2, 4, 5, 6, 7  # the rank is the second half of its word
_CONTIGUOUS, _DESCRIBED = 0, 0x1C  # requests for a buffer: PyBUF_SIMPLE and PyBUF_RECORDS_RO


def _refuse(argument: Any) -> NoReturn:
    raise RuntimeError(f"a kernel was given a {type(argument).__name__} that does not fit it; this is a bug in grukit")


class Argument(NamedTuple):
    """How one of Python's arguments reaches a field of the job."""

    field: str  # arguments of one name fill its array in turn
    reader: int  # a native function of (object, details, field) that fills the field, and returns whether it could
    details: tuple[int, ...]
    optional: bool = False  # None, or no argument at the end, leaves the field as it is
    convert: Callable[[Any], Any] = _refuse  # gets None or what the reader declined; returns a better one, or raises


def buffer(field: str, size: int, optional: bool = False) -> Argument:
    """The address of anything contiguous that holds at least `size` bytes."""
    return Argument(field, _library().address("read_buffer"), (size,), optional)


def floats_into(field: str, shape: tuple[int, ...], convert: Callable[[Any], Any] = _refuse) -> Argument:
    """float32 or float64 values with one or two axes and any strides, copied to the address that the field holds."""
    return Argument(field, _library().address("copy_floats"), (len(shape), *shape), convert=convert)


def bind(
    library: Library, fields: Fields, known: Mapping[str, int | np.ndarray], arguments: Sequence[Argument]
) -> Callable[..., None]:
    """A function that runs the library's `entry`, without the GIL, on a job of `known` and its own arguments.

    Other fields are 0. A known array gives its address, and lives as long as the function.
    """
    job: list[Any] = [0] * len(fields)
    positions = _positions(fields).copy()
    for name, each in known.items():
        job[positions[name]] = each.ctypes.data if type(each) is np.ndarray else each
    words = [library.address("entry"), id(None), len(fields), len(arguments), *job]
    for field, reader, details, optional, _ in arguments:
        words += reader, positions[field], optional, len(details), *details
        positions[field] += 1
    signature, converters = struct.pack(f"{len(words)}q", *words), tuple(each.convert for each in arguments)
    return _new_function(_method(), (signature, converters, _refuse, library, *known.values()), None)


def called(function: Value, argument: Value) -> Pointer:
    """Emit a call of a Python function with one argument. The result is a new reference, or null after an error."""
    (passed := on_stack(ADDRESS)).store(argument)
    result = external("PyObject_Vectorcall", ADDRESS, function, passed, as_value(1), Value(ADDRESS, "null"))
    return Pointer("i8", result.name)


@cache
def _positions(fields: Fields) -> dict[str, int]:
    return {name: fields.index(name) for name in fields}


def _view(argument: Pointer, request: int) -> Pointer:
    view = on_stack(WORD, _BUFFER_WORDS)
    return_if(external("PyObject_GetBuffer", INT, argument, view, constant(INT, request)) != 0, as_value(False))
    return view


def _read_buffer(argument: Pointer, details: Pointer, field: Pointer) -> Value:
    view = _view(argument, _CONTIGUOUS)
    field.store(view[_START])
    fits = view[_LENGTH] >= details[0]
    external("PyBuffer_Release", None, view)  # the caller holds the object itself
    return fits


def _copy_floats(argument: Pointer, details: Pointer, field: Pointer) -> Value:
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
                source, copy = start + row * strides[0], field.follow("float") + row * columns
                with loop(0, columns) as column:
                    copy[column] = (source + column * step).to(element).load().to("float")
    external("PyBuffer_Release", None, view)
    return fits.value


def _item(items: Value, index: Any) -> Value:
    return external("PyTuple_GetItem", ADDRESS, items, as_value(index))


def _stack_array(element: str, count: Value) -> Pointer:
    return Pointer(element, instruction(ADDRESS, f"alloca {element}, {count}").name)


def _call(own: Pointer, objects: Pointer, count: Value) -> Value:
    signature = Pointer("i64", external("PyBytes_AsString", ADDRESS, _item(own, _SIGNATURE)).name)
    words, template, none = signature[_JOB_WORDS], signature + len(_HEAD), (signature + _NONE).follow("i8")
    job, converted = _stack_array("i64", words), _stack_array("ptr", signature[_ARGUMENTS])
    with loop(0, words) as word:
        job[word] = template[word]

    def fill(index: Value, argument: Pointer, given: Value) -> None:
        def read(value: Value) -> Value:
            place = job + argument[_FIELD]
            return call((argument + _READER).follow("i8").name, Type("i1"), value, argument + len(_ARGUMENT), place)

        declined = Variable(given == none)
        with when(declined.value == 0):
            declined.value = read(given) == 0
        with when(declined.value):
            external("PyErr_Clear", None)
            better = called(_item(_item(own, _CONVERTERS), index), given)
            fits.value = better.is_given()
            with when(fits.value):
                converted[held.value] = better
                held.value += 1
                fits.value = read(better)
                with when(fits.value == 0):
                    external("PyErr_Clear", None)
                    called(_item(own, _REFUSE), better)

    position, start, held, fits = Variable(0), Variable(words), Variable(0), Variable(True)
    with repeat_while(lambda: fits.value & (position.value < signature[_ARGUMENTS])):
        index, argument, given = position.value, template + start.value, Variable(none)
        with when(index < count):
            given.value = objects[index]
        with when((argument[_OPTIONAL] == 0) | (given.value != none)):
            fill(index, argument, given.value)
        position.value += 1
        start.value += len(_ARGUMENT) + argument[_DETAILS]
    with when(fits.value):
        thread = external("PyEval_SaveThread", ADDRESS)
        call((signature + _KERNEL).follow("i8").name, None, job)
        external("PyEval_RestoreThread", None, thread)
    with loop(0, held.value) as index:
        external("Py_DecRef", None, converted[index])
    return_if(fits.value == 0, Value(ADDRESS, "null"))
    return external("Py_NewRef", ADDRESS, none)


def _emit() -> None:
    define("read_buffer", ["i8", "i64", "i64"], _read_buffer)
    define("copy_floats", ["i8", "i64", "i64"], _copy_floats)
    define("call", ["i8", "ptr", WORD], _call)


def _library() -> Library:
    return Library.lasting("Python entry", _emit)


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
