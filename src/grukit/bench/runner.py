"""Takes the measurements of a row: starts the peers' processes, checks that they agree, and gives them turns."""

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
from grukit.bench.peers import NEVER_PINNED, ROOFLINE
from grukit.bench.sections import Section

# The relative error, in the Euclidean norm, of the output and of the gradients. Those are looser because a ReLU
# within rounding of its kink passes a whole gradient or none.
TOLERANCES = {"float32": (1e-4, 1e-2), "bfloat16": (1e-2,), "int8": (5e-2,)}
TAIL_CALLS = 1000  # in each turn, where the 99.9th percentile is wanted
LEAST_ROUNDS, PATIENCE = 3, 4  # after these rounds a peer stops once it has used this many times its share of the time

Entries = Mapping[str, tuple[str, Case]]  # by column: a peer, and its variant of the row's case


@dataclass
class Row:
    case: Case
    values: dict[str, float] = field(default_factory=dict)  # by column: the median in seconds, or bytes
    tails: dict[str, float] = field(default_factory=dict)
    rounds: dict[str, list[float]] = field(default_factory=dict)  # the median of each
    settings: dict[str, str] = field(default_factory=dict)  # the way that was fastest
    missing: dict[str, str] = field(default_factory=dict)  # the package that a column lacks
    disagreements: list[str] = field(default_factory=list)


def _norm(values: np.ndarray) -> float:
    return float(np.square(values, dtype=float).sum() ** 0.5)  # not by BLAS, whose threads would spin into the turns


def disagreements(entries: Entries, results: Mapping[str, list[list[np.ndarray]]]) -> list[str]:
    """Compares every way of every peer with the most precise one that computes the same function."""
    references: dict[Case, tuple[str, list[np.ndarray]]] = {}
    found = []
    for column in sorted(results, key=lambda column: entries[column][1].precision != "float32"):
        case = entries[column][1]
        for arrays in filter(None, results[column]):
            other, expected = references.setdefault(case.function, (column, arrays))
            for index, (got, wanted) in enumerate(zip(arrays, expected, strict=True)):
                error = _norm(got - wanted) / max(_norm(wanted), 1e-30)
                if not error <= TOLERANCES[case.precision][min(index, 1)]:
                    part = ("output", "input gradient", "weight gradients")[index]
                    found.append(f"{column} and {other} differ by {error:.1e} in the {part}")
    return found


class Runner:
    def __init__(self, threads: int, rounds: int, seconds: float, pin: bool = False) -> None:
        self.threads, self.rounds, self.seconds, self.pin = threads, rounds, seconds, pin
        self._processes: dict[str, ProcessPoolExecutor] = {}

    def __enter__(self) -> "Runner":
        return self

    def __exit__(self, *error: object) -> None:
        for process in self._processes.values():
            process.shutdown(cancel_futures=True)

    def measure(self, section: Section, case: Case) -> Row:
        row = Row(case)
        entries = {name: (column.peer, column.change(case)) for name, column in section.columns.items()}
        try:
            if section.method == "time":
                self._time(row, entries, TAIL_CALLS if section.tails else 1)
            elif section.method == "memory":
                row.values = {name: self._afresh(worker.peak_memory, *entry) for name, entry in entries.items()}
            else:
                self._first_calls(row, entries)
        except ModuleNotFoundError as error:
            row.missing = dict.fromkeys(entries, _package(error))
        return row

    def _time(self, row: Row, entries: Entries, least: int) -> None:
        def ask(name: str, function: Callable[..., Any], *arguments: Any) -> Future[Any]:
            return self._process(entries[name][0]).submit(function, name, *arguments)

        results = {}
        for name, future in {name: ask(name, worker.prepare, *entry) for name, entry in entries.items()}.items():
            try:
                results[name] = future.result()
            except ModuleNotFoundError as error:
                row.missing[name] = _package(error)
        row.disagreements = disagreements(entries, results)
        if row.disagreements:
            return
        pins = {name: self.pin and entries[name][0] not in NEVER_PINNED for name in results}
        row.settings = {name: ask(name, worker.choose, self.seconds / 2, pins[name]).result() for name in results}
        turns: dict[str, list[np.ndarray]] = {name: [] for name in results}
        for index in range(self.rounds):
            for name, taken in turns.items():
                if index < LEAST_ROUNDS or sum(map(np.sum, taken)) < PATIENCE * self.rounds * self.seconds:
                    taken.append(ask(name, worker.turn, self.seconds, least, pins[name]).result())
        for name, taken in turns.items():
            row.rounds[name] = [float(np.median(times)) for times in taken]
            row.values[name] = (
                float(min(map(np.min, taken))) if name == ROOFLINE else statistics.median(row.rounds[name])
            )
            if least > 1:
                row.tails[name] = float(np.percentile(np.concatenate(taken), 99.9))

    def _first_calls(self, row: Row, entries: Entries) -> None:
        """The first column finds an empty kernel cache, and fills it for the second."""
        for _ in range(min(self.rounds, LEAST_ROUNDS)):
            with tempfile.TemporaryDirectory() as cache:
                for name, entry in entries.items():
                    row.rounds.setdefault(name, []).append(self._afresh(worker.first_call, *entry, cache))
        row.values = {name: statistics.median(times) for name, times in row.rounds.items()}

    def _process(self, peer: str) -> ProcessPoolExecutor:
        if peer not in self._processes:
            self._processes[peer] = self._started("spawn")
        return self._processes[peer]

    def _afresh(self, function: Callable[..., float], *arguments: Any) -> float:
        """In a new process, forked from one that has only imported torch and what its first backward imports."""
        multiprocessing.set_forkserver_preload(["torch", "torch.fx.experimental.symbolic_shapes"])
        with self._started("forkserver") as process:
            return process.submit(function, *arguments).result()

    def _started(self, method: str) -> ProcessPoolExecutor:
        return ProcessPoolExecutor(1, multiprocessing.get_context(method), worker.start, (self.threads,))


def _package(error: ImportError) -> str:
    return (error.name or str(error)).partition(".")[0]
