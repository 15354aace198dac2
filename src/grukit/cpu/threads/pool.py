"""A parallel-for over threads of our own, for programs without torch.

The workers are Python's daemon threads, which sleep in generated code and never take the GIL again. A caller offers its
request to idle workers, runs tasks itself until none is left, and withdraws the offers that were not taken. So a call
never depends on a worker's coming.
"""

import ctypes
import os
import threading
from contextlib import suppress
from functools import cache

from grukit.cpu.codegen.atomics import compare_and_swap, load_acquire, pause, read_modify_write, store_release
from grukit.cpu.codegen.ir import (
    Pointer,
    Type,
    Value,
    Variable,
    call,
    constant,
    define,
    external,
    instruction,
    loop,
    module,
    on_stack,
    repeat_while,
    subroutine,
    when,
)
from grukit.cpu.codegen.jit import Library

MOST_THREADS = 1024

# The table starts with the number of workers. Each then has a record, on cache lines of its own, with these words:
# the address of the request on offer (plus `_TAKEN` while it is worked on) or 0, whether the worker is being woken,
# and the lock on which it sleeps.
_OFFER, _WAKING, _LOCK = range(3)
_RECORD_WORDS, _TAKEN = 16, 1
_NEXT, _LAST, _BODY, _ARGUMENT = _REQUEST = range(4)
_WORD, _INT = Type("i64"), Type("i32")

_growing = threading.Lock()


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def parallel_for() -> int:
    """The address of the C function. It uses the workers that `reserve` has started."""
    return _library().address("parallel_for")


def reserve(threads: int) -> None:
    """Start workers until, with the caller, there are this many threads, or as many as the system allows."""
    table, workers = _table(), min(threads, MOST_THREADS) - 1
    if table[0] < workers:
        with _growing, suppress(RuntimeError):  # the system allows no more threads, or Python is exiting
            while table[0] < workers:
                _start_worker((table[0] + 1) * _RECORD_WORDS)
                table[0] += 1


def _start_worker(record: int) -> None:
    table, serve = _table(), ctypes.CFUNCTYPE(None, ctypes.c_void_p)(_library().address("serve"))
    lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))()
    table[record + _OFFER], table[record + _WAKING], table[record + _LOCK] = 0, 1, lock  # a new lock is released
    threading.Thread(target=serve, args=(ctypes.addressof(table) + 8 * record,), name="grukit", daemon=True).start()


def _forget_workers() -> None:
    """A forked child has none of its parent's threads."""
    global _growing
    _growing = threading.Lock()
    if _table.cache_info().currsize:
        _table()[0] = 0


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_forget_workers)


@cache
def _table() -> "ctypes.Array[ctypes.c_int64]":
    address = ctypes.CFUNCTYPE(ctypes.c_void_p)(_library().address("table"))()
    return (ctypes.c_int64 * (MOST_THREADS * _RECORD_WORDS)).from_address(address)


def _library() -> Library:
    return Library.lasting("pool", _emit)


def _emit() -> None:
    words = MOST_THREADS * _RECORD_WORDS
    module().definitions.append(f"@workers = internal global [{words} x i64] zeroinitializer, align 128")
    define("table", [], lambda: Pointer("i64", "@workers"))
    define("serve", ["i64"], _serve)
    define("parallel_for", [_WORD, _WORD, _WORD, "i8", "i8"], _parallel_for)


@subroutine
def _run_tasks(request: Pointer) -> None:
    task = Variable(read_modify_write("add", request + _NEXT, 1))
    with repeat_while(lambda: task.value < request[_LAST]):
        call((request + _BODY).follow("i8").name, None, task.value, task.value + 1, (request + _ARGUMENT).follow("i8"))
        task.value = read_modify_write("add", request + _NEXT, 1)


def _serve(record: Pointer) -> None:
    with repeat_while(lambda: True):
        external("PyThread_acquire_lock", _INT, (record + _LOCK).follow("i8"), constant(_INT, 1))
        read_modify_write("xchg", record + _WAKING, 0)
        offer = load_acquire(record + _OFFER)
        with when(offer != 0), when(compare_and_swap(record + _OFFER, offer, offer + _TAKEN)):
            _run_tasks(Pointer("i64", instruction(Type("ptr"), f"inttoptr {offer} to ptr").name))
            store_release(record + _OFFER, 0)


def _parallel_for(first: Value, last: Value, grain: Value, body: Pointer, argument: Pointer) -> Value:
    table, request = Pointer("i64", "@workers"), on_stack(_WORD, len(_REQUEST))
    for word, value in zip(_REQUEST, (first, last, body, argument), strict=True):
        request[word] = value
    offer, workers = instruction(_WORD, f"ptrtoint {request} to i64"), load_acquire(table)
    wanted, asked = Variable(last - first - 1), Variable(0)
    with repeat_while(lambda: (wanted.value > 0) & (asked.value < workers)):
        asked.value += 1
        record = table + asked.value * _RECORD_WORDS
        with when(compare_and_swap(record + _OFFER, 0, offer)):
            wanted.value -= 1
            with when(read_modify_write("xchg", record + _WAKING, 1) == 0):  # a lock must not be released twice
                external("PyThread_release_lock", None, (record + _LOCK).follow("i8"))
    _run_tasks(request)
    with loop(1, asked.value + 1) as worker:
        record, spins = table + worker * _RECORD_WORDS, Variable(0)
        compare_and_swap(record + _OFFER, offer, 0)
        with repeat_while(lambda: load_acquire(record + _OFFER) == offer + _TAKEN):
            spins.value += 1
            pause(spins.value)
    return constant(_INT, 0)
