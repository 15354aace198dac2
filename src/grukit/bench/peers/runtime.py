"""One layer in grukit's `Model` and `Stream`."""

import subprocess
import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np

import grukit
from grukit.bench.cases import NOISY_FRAMES, Candidates, Case, TimedCall
from grukit.graph import RecurrentStack, chain

FIRST_STEP = """
import sys, grukit
model = grukit.load(sys.argv[1])
model.stream().step([0.0] * model.input_size)
"""


def _model(case: Case) -> grukit.Model:
    layer = RecurrentStack(case.equations, tuple(case.weights()), (False, True)[: case.shape.directions])
    return grukit.Model(chain([layer]), case.precision, case.threads)


def ours(case: Case) -> Candidates:
    model, x, batch = _model(case), case.x(), case.shape.batch
    if case.job == "sequence":
        return {"": TimedCall(partial(model, x), lambda found: [found[0]])}
    stream, frame = (model.stream(), x[0, 0]) if batch == 1 else (model.stream(batch), x[0])
    if case.silent:
        stream.run(np.stack([frame] * NOISY_FRAMES))
        frame = np.zeros_like(frame)
    return {"": TimedCall(partial(stream.step, frame))}


def new_process(case: Case) -> Candidates:
    """Start Python, import grukit, load a model, take one step and exit."""
    folder = tempfile.TemporaryDirectory()  # lasts as long as `run`, which refers to it

    def path() -> Path:
        return Path(folder.name, "model.safetensors")

    grukit.save(_model(case), path())
    return {"": TimedCall(lambda: subprocess.run([sys.executable, "-c", FIRST_STEP, path()], check=True), lambda _: [])}
