"""A kernel of multiply-adds on registers alone, which measures the processor's arithmetic peak."""

import numpy as np

from grukit.cpu.codegen.ir import Pointer, Variable, define, fused, loop
from grukit.cpu.codegen.jit import Library
from grukit.cpu.codegen.target import host
from grukit.cpu.programs.python_entry import bind, buffer


class PeakProgram:
    """Independent runs of `value = value * factor + addend`, enough of them to hide the instruction's latency."""

    def __init__(self) -> None:
        target = host()
        self._count, self._lanes = target.registers - 4, target.vector_bytes // 4
        self.operations_per_turn = 2 * self._count * self._lanes
        library = Library("arithmetic peak", target, lambda: define("entry", ["i64"], self._entry))
        arguments = [buffer("turns", 8), buffer("values", 4 * (2 + self._count * self._lanes))]
        self._kernel = bind(library, ("turns", "values"), {}, arguments)

    def _entry(self, job: Pointer) -> None:
        turns, values = job.follow("i64")[0], (job + 1).follow("float")  # the factor, the addend, then the runs' values
        factor, addend = (values[index].resized(self._lanes) for index in range(2))
        places = [values + (2 + index * self._lanes) for index in range(self._count)]
        runs = [Variable(place.load(self._lanes)) for place in places]
        with loop(0, turns):
            for run in runs:
                run.value = fused(run.value, factor, addend)
        for place, run in zip(places, runs, strict=True):
            place.store(run.value)

    def run(self, turns: int) -> np.ndarray:
        """The last value of each run, which counts its turns as far as a float can."""
        values = np.zeros(2 + self._count * self._lanes, np.float32)
        values[:2] = 1
        self._kernel(np.array([turns], np.int64), values)
        return values[2:]
