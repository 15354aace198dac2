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
    instruction,
    loop,
    on_stack,
    return_if,
    when,
)
from grukit.cpu.codegen.jit import Library
from grukit.cpu.codegen.vectors import CACHE_LINE
from grukit.cpu.programs.training import LayerProgram
from grukit.cpu.threads.xla_pool import CREATE_ERROR, call_xla, define_parallel_for

_EXTENSION, _OPERANDS, _RESULTS, _ATTRIBUTES = 1, 7, 12, 20  # in a call frame; a list lies two words after its length
_BUFFER_DATA, _ARRAY_DATA = 3, 2
_EXTENSION_KIND, _METADATA, _IS_METADATA = 1, 3, 1  # two words of an extension, and the kind that asks for the version
_VERSION = (24, 0, 0 | 3 << 32)  # the structure's size, no extension, and version 0.3
_INVALID_ARGUMENT = 3
_BAD_LENGTH = b"grukit: a length is negative or more than the input's steps: each must lie between 0 and the steps\0"
_TABLES = ("order", "lengths")


class CustomCall(NamedTuple):
    """XLA must pass `signature` as the one attribute, and `work_bytes` of memory as a last result."""

    name: str
    address: int
    signature: np.ndarray
    work_bytes: int


def custom_call(
    program: LayerProgram,
    steps: int,
    batch: int,
    threads: int,
    known: Mapping[str, int],
    buffers: Sequence[tuple[str, int]],
) -> CustomCall:
    """`buffers` names the field of each operand and then of each result, with the index in that field's array.

    `order` and `lengths` come as int32. The call fails if a length lies outside the steps.
    """
    description = f"XLA {program.description} {program.target!r}"
    library = Library.lasting(description, partial(_emit, program))  # XLA never forgets a function
    planned, job = program.planned(steps, batch, threads), [0] * len(program.fields)
    for name, value in {**known, **planned.fields}.items():
        job[program.fields.index(name)] = value
    places = [program.fields.index(name) + index for name, index in (*buffers, ("work", 0))]
    name = f"grukit_{program.recurrence.equations.name}_{hashlib.sha256(description.encode()).hexdigest()[:24]}"
    work_bytes = 8 * len(_TABLES) * batch + CACHE_LINE + planned.work_bytes
    return CustomCall(name, library.address("handler"), np.array(job + places, np.int64), work_bytes)


def _emit(program: LayerProgram) -> None:
    program.emit()
    define("handler", ["i64"], partial(_handler, program.fields, define_parallel_for()))


def _handler(fields: Sequence[str], parallel_for: Pointer, frame: Pointer) -> Value:
    success, extension = Value(Type("ptr"), "null"), (frame + _EXTENSION).follow("i64")
    with when(extension.is_given()), when((extension + _EXTENSION_KIND).to("i32").load() == _IS_METADATA):
        for word, value in enumerate(_VERSION, 1):
            (extension + _METADATA).follow("i64")[word] = value
        return_if(True, success)

    signature = ((frame + _ATTRIBUTES).follow("i64").follow("i64") + _ARRAY_DATA).follow("i64")
    job, never_stop, place = on_stack(Type("i64"), 1 + len(fields)) + 1, on_stack(Type("i64")), Variable(len(fields))
    with loop(0, len(fields)) as word:
        job[word] = signature[word]
    for count in (_OPERANDS, _RESULTS):
        with loop(0, frame[count]) as index:
            job[signature[place.value]] = ((frame + count + 2).follow("i64") + index).follow("i64")[_BUFFER_DATA]
            place.value += 1
    field = {name: job + fields.index(name) for name in ("stop", "parallel_for", "work", "steps", "batch", *_TABLES)}
    job[-1] = frame
    never_stop.store(0)
    field["stop"].store(never_stop)
    field["parallel_for"].store(parallel_for)

    work, batch, bad = field["work"].follow("i64"), field["batch"].load(), Variable(False)
    for name, most in zip(_TABLES, (batch - 1, field["steps"].load()), strict=True):
        with when((table := field[name].follow("i32")).is_given()):
            with loop(0, batch) as row:
                work[row] = entry = table[row].to("i64")
                bad.value |= (entry < 0) | (entry > most)
            field[name].store(work)
        work += batch
    with when(bad.value):
        message = on_stack(Type("i8"), len(_BAD_LENGTH))
        for index, character in enumerate(_BAD_LENGTH):
            message[index] = character
        return_if(True, call_xla(frame, CREATE_ERROR, message, as_value(_INVALID_ARGUMENT)))
    field["work"].store(instruction(Type("i64"), f"ptrtoint {work} to i64") + (CACHE_LINE - 1) & -CACHE_LINE)
    call("@entry", None, job)
    return success
