"""Measuring one row: starting the peers' processes, checking that they agree, and timing them in turns."""

import multiprocessing
import statistics
import tempfile
from collections.abc import Callable, Mapping
from concurrent.futures import Future, ProcessPoolExecutor
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from grukit.bench import worker
from grukit.bench.cases import Case
from grukit.bench.model_cases import ModelCase
from grukit.bench.peers import NEVER_PINNED, ROOFLINE
from grukit.bench.tables import Section
from grukit.formats.common.model_reader import CannotRunError

# The relative error, in the Euclidean norm, of the output and of the gradients. Those are looser because a ReLU
# within rounding of its kink passes a whole gradient or none. Under autocast, torch rounds even the state to 16 bits.
TOLERANCES = {"float32": (1e-4, 1e-2), "bfloat16": (1e-2,), "int8": (5e-2,), "autocast": (5e-2, 2e-1)}
TAIL_CALLS = 1000  # in each turn, where the 99.9th percentile is wanted
# After MIN_ROUNDS, a slow peer stops once it has used MAX_OVERRUN times its share of the time.
MIN_ROUNDS, MAX_OVERRUN = 3, 4

Entries = Mapping[str, tuple[str, Case | ModelCase]]  # by column: a peer, and its variant of the row's case


@dataclass
class Row:
    case: Case | ModelCase
    values: dict[str, float] = field(default_factory=dict)  # by column: the median in seconds, or bytes
    tails: dict[str, float] = field(default_factory=dict)
    rounds: dict[str, list[float]] = field(default_factory=dict)  # the median of each round
    settings: dict[str, str] = field(default_factory=dict)  # the name of the fastest candidate
    missing: dict[str, str] = field(default_factory=dict)  # the package that a column lacks
    failures: dict[str, str] = field(default_factory=dict)  # why a peer could not run the model
    disagreements: list[str] = field(default_factory=list)


def _norm(values: np.ndarray) -> float:
    return float(np.square(values, dtype=float).sum() ** 0.5)  # BLAS would leave threads spinning during the timing.


def disagreements(entries: Entries, results: Mapping[str, list[list[np.ndarray]]]) -> list[str]:
    """Compare every candidate of every peer with the most precise one that computes the same function."""
    references: dict[Case | ModelCase, tuple[str, list[np.ndarray]]] = {}
    found = []
    for column in sorted(results, key=lambda column: entries[column][1].precision != "float32"):
        case = entries[column][1]
        for arrays in filter(None, results[column]):
            other, expected = references.setdefault(case.agreement_key, (column, arrays))
            for index, (got, wanted) in enumerate(zip(arrays, expected, strict=True)):
                error = _norm(got - wanted) / max(_norm(wanted), 1e-30)
                if not error <= TOLERANCES[case.precision][min(index, 1)]:
                    part = ("output", "input gradient", "weight gradients")[index]
                    found.append(f"{column} and {other} differ by {error:.1e} in the {part}")
    return found


def misreadings(entries: Entries, results: Mapping[str, list[list[np.ndarray]]]) -> dict[str, str]:
    """The peers that differ from the first column, provided that another peer confirms it."""
    ours, *peers = results
    found = {name: disagreements(entries, {each: results[each] for each in (ours, name)}) for name in peers}
    return {} if all(found.values()) else {name: f"{each[0]}." for name, each in found.items() if each}


class Runner:
    def __init__(self, threads: int, rounds: int, seconds: float, pin: bool = False) -> None:
        self.threads, self.rounds, self.seconds, self.pin = threads, rounds, seconds, pin
        self._processes: dict[str, ProcessPoolExecutor] = {}

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._processes.values():
            process.shutdown(cancel_futures=True)

    def measure(self, section: Section, case: Case | ModelCase) -> Row:
        row, entries = Row(case), section.entries(case)
        try:
            if section.method == "time":
                self._time(row, entries, TAIL_CALLS if section.tails else 1)
            elif section.method == "memory":
                row.values = {name: self._in_new_process(worker.peak_memory, *entry) for name, entry in entries.items()}
            else:
                self._first_calls(row, entries)
        except ModuleNotFoundError as error:
            row.missing = dict.fromkeys(entries, _package(error))
        return row

    def _time(self, row: Row, entries: Entries, min_calls: int) -> None:
        def ask(name: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
            return self._process(entries[name][0]).submit(function, name, *arguments)

        results = {}
        for name, future in {name: ask(name, worker.prepare, *entry) for name, entry in entries.items()}.items():
            try:
                results[name] = future.result()
            except ModuleNotFoundError as error:
                row.missing[name] = _package(error)
            except CannotRunError as error:
                row.failures[name] = str(error)
        if isinstance(row.case, ModelCase):
            row.failures |= misreadings(entries, results)
            results = {name: each for name, each in results.items() if name not in row.failures}
        row.disagreements = disagreements(entries, results)
        if row.disagreements:
            return
        pins = {name: self.pin and entries[name][0] not in NEVER_PINNED for name in results}
        row.settings = {name: ask(name, worker.choose, self.seconds / 2, pins[name]).result() for name in results}
        turns: dict[str, list[np.ndarray]] = {name: [] for name in results}
        for index in range(self.rounds):
            for name, taken in turns.items():
                if index < MIN_ROUNDS or sum(map(np.sum, taken)) < MAX_OVERRUN * self.rounds * self.seconds:
                    taken.append(ask(name, worker.turn, self.seconds, min_calls, pins[name]).result())
        for name, taken in turns.items():
            row.rounds[name] = [float(np.median(times)) for times in taken]
            row.values[name] = (
                float(min(map(np.min, taken))) if name == ROOFLINE else statistics.median(row.rounds[name])
            )
            if min_calls > 1:
                row.tails[name] = float(np.percentile(np.concatenate(taken), 99.9))

    def _first_calls(self, row: Row, entries: Entries) -> None:
        """The first column finds an empty kernel cache, and fills it for the second."""
        for _ in range(min(self.rounds, MIN_ROUNDS)):
            with tempfile.TemporaryDirectory() as cache:
                for name, entry in entries.items():
                    row.rounds.setdefault(name, []).append(self._in_new_process(worker.first_call, *entry, cache))
        row.values = {name: statistics.median(times) for name, times in row.rounds.items()}

    def _process(self, peer: str) -> ProcessPoolExecutor:
        if peer not in self._processes:
            self._processes[peer] = self._started("spawn")
        return self._processes[peer]

    def _in_new_process(self, function: Callable[..., float], *arguments: Any) -> float:
        """Where there is a fork server, it saves each process the imports of torch and of its first backward pass."""
        method = "forkserver" if "forkserver" in multiprocessing.get_all_start_methods() else "spawn"
        if method == "forkserver":
            multiprocessing.set_forkserver_preload(["torch", "torch.fx.experimental.symbolic_shapes"])
        with self._started(method) as process:
            return process.submit(function, *arguments).result()

    def _started(self, method: str) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context(method), worker.start, (self.threads,))


def _package(error: ImportError) -> str:
    return (error.name or str(error)).partition(".")[0]
