"""The one place where a kernel's tasks are handed to threads.

Kernels own no threads. Their caller supplies a *parallel-for*: a C function of (first, last, grain, body, argument)
that calls `body(first, last, argument)` on ranges that cover the tasks, and returns when all are done. torch exports
one for its threads, and `pool` has one for programs without torch.
"""

import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from typing import Any

import numpy as np

from grukit.cpu.codegen.ir import Pointer, Type, Value, as_value, call, define, loop, subroutine, when
from grukit.cpu.codegen.maths import flushing_denormals

POLL_SECONDS = 0.1  # Windows delivers Ctrl-C only between waits


def launch(parallel_for: Pointer, tasks: Value, task: Callable[[Pointer, Value], None], argument: Pointer) -> None:
    """Emit code that runs `task(argument, index)` for each index below `tasks`. One task runs on the calling thread."""
    run = subroutine(task)

    def run_range(first: Value, last: Value, passed: Pointer) -> None:
        with flushing_denormals(), loop(first, last) as index:
            run(passed, index)

    body = define("tasks", [Type("i64"), Type("i64"), "i8"], run_range, exported=False)
    with when(tasks > 1):
        call(parallel_for.name, Type("i32"), as_value(0), tasks, as_value(1), body, argument)
    with when(tasks == 1):
        call(body.name, None, as_value(0), tasks, argument)


def interruptibly(kernel: Callable[..., None], *arguments: Any) -> None:
    """Run a long call on another thread, so that the main thread can handle signals such as Ctrl-C meanwhile.

    If a handler raises, the kernel is told to stop, and skips the rest of its work.
    """
    if threading.current_thread() is not threading.main_thread():  # no other thread handles signals
        return kernel(*arguments)
    stop, outcome = np.zeros(1, np.int64), Future[None]()

    def run() -> None:
        try:
            kernel(*arguments, stop=stop)
            outcome.set_result(None)
        except BaseException as error:  # it is raised again in the caller
            outcome.set_exception(error)

    worker = threading.Thread(target=run, name="grukit")
    try:
        try:
            worker.start()
        except RuntimeError:  # the system allows no more threads, or Python is exiting
            return kernel(*arguments)
        while not outcome.done():
            wait([outcome], POLL_SECONDS)
    finally:
        stop[0] = 1
        if worker.is_alive():
            worker.join()
    return outcome.result()
