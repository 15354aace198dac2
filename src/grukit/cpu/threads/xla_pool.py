"""A parallel-for over XLA's thread pool, for a kernel that runs as a custom call.

XLA can only be asked to start a function at some time. The caller may itself be one of the pool's threads, so it never
waits for a helper to come: it runs tasks until none is left. A helper that comes after the call has ended still reads
the request, which therefore lies on the heap until its last user lets go.
"""

from grukit.cpu.codegen.atomics import load_acquire, pause, read_modify_write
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
    loop,
    on_stack,
    repeat_while,
    smaller,
    subroutine,
    when,
)

# From XLA's c_api.h: words of a call frame, and of the table of functions that it points to.
_API, _CONTEXT = 2, 3
CREATE_ERROR, _DESTROY_ERROR, _SCHEDULE, _COUNT_THREADS = 6, 8, 17, 18

_NEXT, _LAST, _DONE, _USERS, _BODY, _ARGUMENT = _REQUEST = range(6)
_WORD, _ADDRESS = Type("i64"), Type("ptr")


def call_xla(frame: Pointer, function: int, *fields: Value, result: Type | None = _ADDRESS) -> Value:
    """Emit a call of one of XLA's functions. Each takes a structure of its size, no extension, and these fields."""
    structure = on_stack(_WORD, 2 + len(fields))
    for word, value in enumerate((8 * (2 + len(fields)), 0, *fields)):
        structure[word] = value
    return call(((frame + _API).follow("i64") + function).follow("i8").name, result, structure)


def define_parallel_for() -> Pointer:
    """Emit the C function. The word before its argument must hold the address of the call frame."""
    helper = define("help", ["i64"], _help, exported=False)

    def parallel_for(first: Value, last: Value, grain: Value, body: Pointer, argument: Pointer) -> Value:
        frame, threads = (argument + -1).follow("i64"), on_stack(_WORD)
        request = Pointer("i64", external("malloc", _ADDRESS, as_value(8 * len(_REQUEST))).name)
        with when(request.is_given() == 0):
            call(body.name, None, first, last, argument)
        with when(request.is_given()):
            for word, value in zip(_REQUEST, (first, last, first, 1, body, argument), strict=True):
                request[word] = value
            threads.store(1)
            _failed(frame, call_xla(frame, _COUNT_THREADS, frame[_CONTEXT], threads))
            with loop(1, smaller(last - first, threads.load())):
                read_modify_write("add", request + _USERS, 1)
                with when(_failed(frame, call_xla(frame, _SCHEDULE, frame[_CONTEXT], helper, request))):
                    _let_go(request)
            _run_tasks(request)
            spins = Variable(0)
            with repeat_while(lambda: load_acquire(request + _DONE) < last):
                spins.value += 1
                pause(spins.value)
            _let_go(request)
        return constant(Type("i32"), 0)

    return define("parallel_for", [_WORD, _WORD, _WORD, "i8", "i64"], parallel_for, exported=False)


def _failed(frame: Pointer, error: Value) -> Value:
    """XLA may have no pool. That is no error here, since the caller then runs all the tasks."""
    failed = Pointer("i8", error.name).is_given()
    with when(failed):
        call_xla(frame, _DESTROY_ERROR, error, result=None)
    return failed


def _help(request: Pointer) -> None:
    _run_tasks(request)
    _let_go(request)


@subroutine
def _run_tasks(request: Pointer) -> None:
    task = Variable(read_modify_write("add", request + _NEXT, 1))
    with repeat_while(lambda: task.value < request[_LAST]):
        call((request + _BODY).follow("i8").name, None, task.value, task.value + 1, (request + _ARGUMENT).follow("i8"))
        read_modify_write("add", request + _DONE, 1)
        task.value = read_modify_write("add", request + _NEXT, 1)


def _let_go(request: Pointer) -> None:
    with when(read_modify_write("add", request + _USERS, -1) == 1):
        external("free", None, request)
