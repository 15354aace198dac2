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

from grukit.bench.cases import Candidates, Case, TimedCall
from grukit.bench.model_cases import ModelCase
from grukit.bench.peers import PEERS

_prepared: dict[str, Candidates] = {}  # by column
_chosen: dict[str, TimedCall] = {}


def start(threads: int) -> None:
    """Give every peer the same cores, and make the process end when its parent does."""
    if hasattr(os, "sched_setaffinity"):
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    os.environ["OMP_NUM_THREADS"] = os.environ["NPROC"] = str(threads)  # XLA reads NPROC
    signal.signal(signal.SIGINT, signal.SIG_IGN)

    def watch() -> None:
        multiprocessing.parent_process().join()  # type: ignore[union-attr]
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()


def _candidates(peer: str, case: Case | ModelCase) -> Candidates:
    return pkgutil.resolve_name(f"grukit.bench.peers.{PEERS[peer]}")(case)


def _times(call: TimedCall, seconds: float, min_calls: int = 1) -> list[float]:
    run, clock, times = call.run, time.perf_counter, list[float]()
    gc.disable()  # as timeit does
    with call.context():
        after = clock()
        end = after + seconds
        while after < end or len(times) < min_calls:
            before = clock()
            run()
            after = clock()
            times.append(after - before)
    gc.enable()
    return times


@contextmanager
def _pinned(wanted: bool) -> Iterator[None]:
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
    # The time of other threads is only counted at the scheduler's ticks, which are up to 16 ms apart on Windows.
    nap = 0.017
    for _ in range(100):
        used = time.process_time()
        time.sleep(nap)
        if time.process_time() - used < nap / 10:
            return


def prepare(column: str, peer: str, case: Case | ModelCase) -> list[list[np.ndarray]]:
    """Build and compile the peer's candidates, and return the flat results of each."""
    _prepared[column], found = _candidates(peer, case), []
    for call in _prepared[column].values():
        with call.context():
            outputs = [call.run() for _ in range(case.checked_calls)]
            found.append([np.array(each).ravel() for each in call.results(outputs[-1])])
    _wait_for_quiet()
    return found


def choose(column: str, seconds: float, pin: bool) -> str:
    """Keep the fastest candidate, and return its name."""
    candidates, medians = _prepared.pop(column), {}
    for name, call in candidates.items() if len(candidates) > 1 else ():
        with _pinned(pin):
            medians[name] = statistics.median(_times(call, seconds))
        _wait_for_quiet()
    name = min(candidates, key=lambda name: medians.get(name, 0))
    _chosen[column] = candidates[name]
    return name


def turn(column: str, seconds: float, min_calls: int, pin: bool) -> np.ndarray:
    """Call the chosen candidate for that long, and return the time of each call."""
    with _pinned(pin):
        times = _times(_chosen[column], seconds, min_calls)
    _wait_for_quiet()
    return np.array(times[1:] or times)  # The first call has to wake the threads and fill the caches.


def _time_one_call(peer: str, case: Case) -> float:
    return _times(next(iter(_candidates(peer, case).values())), 0)[0]


def first_call(peer: str, case: Case, cache: str) -> float:
    """The seconds that it takes with this kernel cache. Another layer goes first, so imports are not counted."""
    _time_one_call(peer, case.resized(hidden=case.shape.hidden + 1))
    os.environ["GRUKIT_CACHE_DIR"] = cache
    return _time_one_call(peer, case)


def peak_memory(peer: str, case: Case) -> float:
    """The bytes by which the first call raises the resident memory, without code. This needs Linux and glibc."""

    def status(field: str) -> int:
        return 1024 * int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text("utf-8"))[0])

    small = case.resized(time=min(case.shape.time, 20), batch=min(case.shape.batch, 2))
    _time_one_call(peer, small)  # This loads the kernels.
    call = next(iter(_candidates(peer, case).values()))
    gc.collect()
    ctypes.CDLL(None).malloc_trim(0)  # Otherwise the call could reuse freed pages, which would not show.
    Path("/proc/self/clear_refs").write_text("5", "ascii")  # restarts the high-water mark
    before = status("VmRSS") - status("RssFile")
    with call.context():
        _held = call.run()
    return max(status("VmHWM") - status("RssFile") - before, 4096)
