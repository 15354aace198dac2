"""Threads that sleep until a model has work for them. A forked child starts its own."""

import os
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from typing import Any


class _Pool:
    def __init__(self) -> None:
        self.requests: SimpleQueue[tuple[Callable[[Any], None], Any]] = SimpleQueue()
        self.size, self.growing = 0, threading.Lock()


_pool = _Pool()
os.register_at_fork(after_in_child=_pool.__init__)  # type: ignore[misc]


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


def offer(function: Callable[[Any], None], argument: Any, helpers: int) -> None:
    """Have `helpers` threads call `function(argument)` soon. The caller must not depend on their coming."""
    if _pool.size < helpers:
        with _pool.growing, suppress(RuntimeError):  # the system allows no more threads, or Python is exiting
            while _pool.size < helpers:
                threading.Thread(target=_serve, args=(_pool.requests,), name="grukit", daemon=True).start()
                _pool.size += 1
    for _ in range(min(helpers, _pool.size)):
        _pool.requests.put((function, argument))


def _serve(requests: SimpleQueue[tuple[Callable[[Any], None], Any]]) -> None:
    while True:
        function, argument = requests.get()
        function(argument)
        del function, argument  # they keep a model's code alive
