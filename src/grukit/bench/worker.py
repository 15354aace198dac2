"""What runs inside a peer's process."""

import ctypes
import gc
import multiprocessing
import os
import pkgutil
import re
import signal
import statistics
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np

from grukit.bench.cases import Case, TimedCall, Ways
from grukit.bench.peers import PEERS

CHECKED_STEPS = 3  # a step's result is compared once its state matters
_offered: dict[str, Ways] = {}  # by column
_chosen: dict[str, TimedCall] = {}


def start(threads: int) -> None:
    """Give every peer the same cores, and end with the parent."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    os.environ["OMP_NUM_THREADS"] = os.environ["NPROC"] = str(threads)  # XLA reads NPROC
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _ways(peer: str, case: Case) -> Ways:
    return pkgutil.resolve_name(f"grukit.bench.peers.{PEERS[peer]}")(case)


def _times(call: TimedCall, seconds: float, least: int = 1) -> list[float]:
    run, clock, times = call.run, time.perf_counter, list[float]()
    gc.disable()  # as timeit does
    with call.context():
        after = clock()
        end = after + seconds
        while after < end or len(times) < least:
            before = clock()
            run()
            after = clock()
            times.append(after - before)
    gc.enable()
    return times


@contextmanager
def _apart(wanted: bool) -> Iterator[None]:
    """Keep this thread on one core, and the process's other threads on the rest.

    Beside other work, Linux may leave two of a pool's threads on one core, where each spins while the other should run.
    """

    def place(own: list[int], others: list[int]) -> None:
        for thread in map(int, os.listdir("/proc/self/task")):
            with suppress(ProcessLookupError):
                os.sched_setaffinity(thread, own if thread == threading.get_native_id() else others)

    cores = sorted(os.sched_getaffinity(0)) if wanted else []
    if len(cores) > 1:
        place(cores[:1], cores[1:])
    yield
    if len(cores) > 1:
        place(cores, cores)


def _wait_for_quiet() -> None:
    """Thread pools spin after their work, and would take the cores from the next peer."""
    nap = 0.011  # the time of other threads is only counted at a tick of the scheduler, up to 10 ms apart
    for _ in range(100):
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 10:
            return


def prepare(column: str, peer: str, case: Case) -> list[list[np.ndarray]]:
    """Build and compile. Returns the flat results of each of the peer's ways."""
    _offered[column], found = _ways(peer, case), []
    for call in _offered[column].values():
        with call.context():
            outputs = [call.run() for _ in range(CHECKED_STEPS if case.job == "step" else 1)]
            found.append([np.array(each).ravel() for each in call.results(outputs[-1])])
    _wait_for_quiet()
    return found


def choose(column: str, seconds: float, pin: bool) -> str:
    """Keep the fastest way, and return its name."""
    ways, medians = _offered.pop(column), {}
    for name, call in ways.items() if len(ways) > 1 else ():
        with _apart(pin):
            medians[name] = statistics.median(_times(call, seconds))
        _wait_for_quiet()
    name = min(ways, key=lambda name: medians.get(name, 0))
    _chosen[column] = ways[name]
    return name


def turn(column: str, seconds: float, least: int, pin: bool) -> np.ndarray:
    """The time of each call."""
    with _apart(pin):
        times = _times(_chosen[column], seconds, least)
    _wait_for_quiet()
    return np.array(times[1:] or times)  # the first has to wake the threads and fill the caches


def _once(peer: str, case: Case) -> float:
    return _times(next(iter(_ways(peer, case).values())), 0)[0]


def first_call(peer: str, case: Case, cache: str) -> float:
    """Seconds, with this kernel cache. A layer of another size goes first, so that imports are not counted."""
    _once(peer, case.resized(hidden=case.shape.hidden + 1))
    os.environ["GRUKIT_CACHE_DIR"] = cache
    return _once(peer, case)


def peak_memory(peer: str, case: Case) -> float:
    """By how many bytes the first call at this size raises the resident memory, code aside. Needs Linux and glibc."""

    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0])

    _once(peer, case.resized(time=min(case.shape.time, 20), batch=min(case.shape.batch, 2)))  # loads the kernels
    call = next(iter(_ways(peer, case).values()))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # or the call could reuse freed pages unseen
    Path("/proc/self/clear_refs").write_text("5")  # restarts the high-water mark
    before = status("VmRSS") - status("RssFile")
    with call.context():
        _held = call.run()
    return max(status("VmHWM") - status("RssFile") - before, 4096)
