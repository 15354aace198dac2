"""The roofline: as many operations as a case's matrix products have, as fused multiply-adds on registers alone."""

from concurrent.futures import ThreadPoolExecutor

from grukit.bench.cases import Candidates, Case, TimedCall
from grukit.cpu.programs.peak import PeakProgram


def multiply_adds(case: Case) -> Candidates:
    program, pool = PeakProgram(), ThreadPoolExecutor(case.threads)
    turns = case.operations // (program.operations_per_turn * case.threads)

    def run() -> None:
        others = [pool.submit(program.run, turns) for _ in range(case.threads - 1)]
        program.run(turns)
        for each in others:
            each.result()

    return {"": TimedCall(run, lambda _: [])}
