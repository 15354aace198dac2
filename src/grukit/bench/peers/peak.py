"""The roofline: as many operations as a case's matrix products have, as fused multiply-adds on registers alone."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

import numpy as np

from grukit.bench.cases import Call, Case, Ways
from grukit.cpu.codegen import ir
from grukit.cpu.codegen.jit import Library, generated
from grukit.cpu.codegen.target import host

HEAD = 4  # floats at the start of a job: the number of turns as an int64, a factor and an addend


class Chains:
    """Independent chains of `value = value * factor + addend`, enough of them to hide the instruction's latency."""

    def __init__(self) -> None:
        target = host()
        self.count, self.lanes = target.registers - 4, target.vector_bytes // 4
        self.operations_per_turn = 2 * self.count * self.lanes
        self._kernel = Library(generated(target, self._emit), target, self._emit).function("chains")

    def _emit(self) -> None:
        def body(job: ir.Pointer) -> None:
            turns, factor, addend = job.to("i64")[0], job[2].resized(self.lanes), job[3].resized(self.lanes)
            places = [job + (HEAD + index * self.lanes) for index in range(self.count)]
            chains = [ir.Variable(place.load(self.lanes)) for place in places]
            with ir.loop(0, turns):
                for chain in chains:
                    chain.value = ir.fused(chain.value, factor, addend)
            for place, chain in zip(places, chains, strict=True):
                place.store(chain.value)

        ir.define("chains", ["float"], body)

    def run(self, turns: int) -> np.ndarray:
        """The chains' last values. Each counts its turns, as far as a float can."""
        job = np.zeros(HEAD + self.count * self.lanes, np.float32)
        job[:2].view(np.int64)[0], job[2:HEAD] = turns, 1
        self._kernel(ctypes.c_char_p(job.ctypes.data))
        return job[HEAD:]


def multiply_adds(case: Case) -> Ways:
    chains, pool = Chains(), ThreadPoolExecutor(case.threads)
    turns = case.operations // (chains.operations_per_turn * case.threads)

    def run() -> None:
        others = [pool.submit(chains.run, turns) for _ in range(case.threads - 1)]
        chains.run(turns)
        for each in others:
            each.result()

    return {"": Call(run, lambda _: [])}
