"""A layer's program as a custom call of XLA: a C function that fills in a job from XLA's call frame.

The structures are those of `xla/ffi/api/c_api.h`, read as 64-bit words. No address appears in XLA's module, so its
compilation cache serves other processes too.
"""

import hashlib
from collections.abc import Mapping, Sequence
from functools import partial
from typing import NamedTuple

import numpy as np

from grukit.cpu.codegen.ir import (
    Pointer,
    Type,
    Value,
    Variable,
    as_value,
    call,
    define,
    external,
    loop,
    on_stack,
    return_if,
    select,
    when,
)
from grukit.cpu.codegen.jit import Library
from grukit.cpu.codegen.vectors import CACHE_LINE
from grukit.cpu.programs.training import LayerProgram
from grukit.cpu.threads.xla_pool import CREATE_ERROR, call_xla, define_parallel_for

_EXTENSION, _OPERANDS, _RESULTS, _ATTRIBUTES = 1, 7, 12, 20  # in a call frame; a list lies two words after its length
_BUFFER_DATA, _BUFFER_SIZES, _ARRAY_DATA = 3, 5, 2
_EXTENSION_KIND, _METADATA, _IS_METADATA = 1, 3, 1  # two words of an extension, and the kind that asks for the version
_VERSION = (24, 0, 0 | 3 << 32)  # the structure's size, no extension, and version 0.3
_INVALID_ARGUMENT, _RESOURCE_EXHAUSTED = 3, 8  # XLA's codes
_ERRORS = {
    _INVALID_ARGUMENT: "a length is negative or more than the input's steps: each must lie between 0 and the steps",
    _RESOURCE_EXHAUSTED: "there is no memory for the work area of a kernel",
}
_TABLES = ("order", "lengths")
# A signature has these words, then the job, and then each buffer's field and bytes.
_HEAD = _EXAMPLES, _SIDE_BY_SIDE, _WORK_BYTES = range(3)


class Buffer(NamedTuple):
    field: str
    position: int  # in that field's array
    bytes: int  # of one example


class CustomCall(NamedTuple):
    """XLA must pass `signature` as the one attribute."""

    name: str
    address: int
    signature: np.ndarray


def custom_call(
    program: LayerProgram,
    examples: int,
    steps: int,
    batch: int,
    threads: int,
    known: Mapping[str, int],
    buffers: Sequence[Buffer],
) -> CustomCall:
    """`buffers` describes the operands and then the results. `order` and `lengths` come as int32, and the call fails if
    a length lies outside the steps.

    With several `examples`, as under `vmap`, the program runs once for each. Every buffer then has a leading axis for
    them, whose size is 1 if they share it.
    """
    description = f"XLA {program.description} {program.target!r}"
    library = Library.lasting(description, partial(_emit, program))  # XLA never forgets a function
    side_by_side = examples >= threads and program.planned(steps, examples * batch, threads).fields["threaded"]
    planned, job = program.planned(steps, batch, 1 if side_by_side else threads), [0] * len(program.fields)
    for name, value in {**known, **planned.fields}.items():
        job[program.fields.index(name)] = value
    signature = [examples, side_by_side, 8 * len(_TABLES) * batch + CACHE_LINE + planned.work_bytes, *job]
    for each in buffers:
        signature += program.fields.index(each.field) + each.position, each.bytes
    name = f"grukit_{hashlib.sha256(description.encode()).hexdigest()[:24]}"
    return CustomCall(name, library.address("handler"), np.array(signature, np.int64))


def _emit(program: LayerProgram) -> None:
    program.emit()
    parallel_for = define_parallel_for()
    types: list[Type | str] = [Type("i64"), Type("i64"), "i64"]
    examples = define("examples", types, partial(_run_examples, program.fields, parallel_for), exported=False)
    define("handler", ["i64"], partial(_handler, parallel_for, examples))


def _signature(frame: Pointer) -> Pointer:
    return ((frame + _ATTRIBUTES).follow("i64").follow("i64") + _ARRAY_DATA).follow("i64")


def _after_frame(frame: Pointer, words: int) -> Pointer:
    """Words on the stack that can be the argument of the parallel-for."""
    (start := on_stack(Type("i64"), 1 + words)).store(frame)
    return start + 1


def _handler(parallel_for: Pointer, run_examples: Pointer, frame: Pointer) -> Value:
    success, extension = Value(Type("ptr"), "null"), (frame + _EXTENSION).follow("i64")
    with when(extension.is_given()), when((extension + _EXTENSION_KIND).to("i32").load() == _IS_METADATA):
        for word, value in enumerate(_VERSION, 1):
            (extension + _METADATA).follow("i64")[word] = value
        return_if(True, success)
    signature, error = _signature(frame), _after_frame(frame, 1)
    error.store(0)
    with when(signature[_SIDE_BY_SIDE] != 0):
        call(parallel_for.name, Type("i32"), as_value(0), signature[_EXAMPLES], as_value(1), run_examples, error)
    with when(signature[_SIDE_BY_SIDE] == 0):
        call(run_examples.name, None, as_value(0), signature[_EXAMPLES], error)
    for code, text in _ERRORS.items():
        with when(error.load() == code):
            message = on_stack(Type("i8"), len(characters := f"grukit: {text}\0".encode()))
            for index, character in enumerate(characters):
                message[index] = character
            return_if(True, call_xla(frame, CREATE_ERROR, message, as_value(code)))
    return success


def _run_examples(fields: Sequence[str], parallel_for: Pointer, first: Value, last: Value, error: Pointer) -> None:
    frame = (error + -1).follow("i64")
    job, signature, never_stop = _after_frame(frame, len(fields)), _signature(frame), on_stack(Type("i64"))
    field = {name: job + fields.index(name) for name in ("stop", "parallel_for", "work", "steps", "batch", *_TABLES)}
    never_stop.store(0)
    work = Pointer("i8", external("malloc", Type("ptr"), signature[_WORK_BYTES]).name)
    with when(work.is_given() == 0):
        error.store(_RESOURCE_EXHAUSTED)
    with when(work.is_given()), loop(first, last) as example:
        with loop(0, len(fields)) as word:
            job[word] = signature[len(_HEAD) + word]
        for name, address in (("stop", never_stop), ("parallel_for", parallel_for), ("work", work)):
            field[name].store(address)
        word = Variable(len(_HEAD) + len(fields))
        for count in (_OPERANDS, _RESULTS):
            with loop(0, frame[count]) as index:
                buffer = ((frame + count + 2).follow("i64") + index).follow("i64")
                own = select((buffer + _BUFFER_SIZES).follow("i64").load() > 1, example, 0)
                job[signature[word.value]] = buffer[_BUFFER_DATA] + own * signature[word.value + 1]
                word.value += 2
        fits = _widen_tables(field)
        with when(fits):
            call("@entry", None, job)
        with when(fits == 0):
            error.store(_INVALID_ARGUMENT)
    external("free", None, work)


def _widen_tables(field: Mapping[str, Pointer]) -> Value:
    """Copy the tables as int64 to the start of the work area, which then begins after them. Return whether they fit."""
    work, batch, fits = field["work"].follow("i64"), field["batch"].load(), Variable(True)
    for name, most in zip(_TABLES, (batch - 1, field["steps"].load()), strict=True):
        with when((table := field[name].follow("i32")).is_given()):
            with loop(0, batch) as row:
                work[row] = entry = table[row].to("i64")
                fits.value &= (entry >= 0) & (entry <= most)
            field[name].store(work)
        work += batch
    field["work"].store((field["work"].load() + 8 * len(_TABLES) * batch + CACHE_LINE - 1) & -CACHE_LINE)
    return fits.value
