"""The one place where a kernel's tasks are handed to threads.

Kernels own no threads. Their caller supplies a *parallel-for*: a C function of (first, last, grain, body, argument)
that calls `body(first, last, argument)` on ranges that cover the tasks, and returns when all are done. torch exports
one for its threads, and `pool` has one for programs without torch.
"""

from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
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
    """Run a long call on another thread, so that this one can handle signals such as Ctrl-C meanwhile.

    If a handler raises, the kernel is told to stop, and skips the rest of its work.
    """
    stop = np.zeros(1, np.int64)
    with ThreadPoolExecutor(1, "grukit") as executor:
        try:
            outcome = executor.submit(kernel, *arguments, stop=stop)
            while not outcome.done():
                wait([outcome], POLL_SECONDS)
        finally:
            stop[0] = 1
    outcome.result()
