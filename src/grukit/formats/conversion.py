"""Converting a file, and checking the result against the program that the source comes from."""

import math
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grukit.formats import atomic, load, opening, writing
from grukit.formats.source import Found, Hints
from grukit.graph import Network
from grukit.runtime import Model

MAX_FRAMES = 2**20  # a source that fixes a larger input is not run
STEPS, ROWS = 24, 2  # of the random input, where the source does not fix them
# Of the largest output, or of 1. Rounding stays far below this, and a wrong gate or bias goes far above it.
TOLERANCE = 1e-3


class Check(NamedTuple):
    source_program: str
    result_program: str
    difference: float | None  # the largest, over a random input; None if the result could not be run
    largest_output: float
    shape: tuple[int, ...]  # of the input
    notes: list[str]


def convert(
    source_path: Path,
    target: Path,
    *,
    layer: str | None = None,
    hints: Hints | None = None,
    batch_first: bool | None = None,
    precision: str | None = None,
    lengths: bool = False,
    overwrite: bool = False,
) -> Check:
    """Nothing is written if a result in the source's precision disagrees with the source."""
    hints, file = hints or Hints(), opening.located(source_path)
    if target.exists() and target.samefile(file):
        raise ValueError(f"{target} is the input, which is never overwritten: give the result another name")
    if target.exists() and not overwrite:
        raise FileExistsError(f"{target} exists already: choose another name, or pass --overwrite")
    with opening.opened(file) as source:
        found = opening.read(source, layer, hints)
        hints.refuse_unused()
    network, to_onnx = opening.laid_out(found.network, batch_first), writing.is_onnx(target)
    precision = precision or ("float32" if to_onnx else source.precision)
    content = writing.encode(network, target, precision, lengths)
    run = _in_onnx_runtime(content, network, lengths) if to_onnx else _in_grukit(content)
    check = _compared(found, run, "ONNX Runtime" if to_onnx else "grukit", network.batch_first)
    if precision == "float32" and not (check.difference or 0) <= TOLERANCE * max(1, check.largest_output):
        raise ValueError(
            f"the result in {check.result_program} differs from the source in {check.source_program} by "
            f"{check.difference:.3g}, where outputs reach {check.largest_output:.3g}. {target} was not written; "
            "grukit.save writes without this check"
        )
    atomic.write(target, content)
    return check


Run = Callable[[np.ndarray], np.ndarray]


def _in_grukit(content: bytes) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "result.safetensors")).write_bytes(content)
        model = load(path)
    return lambda x: model(x)[0]


def _in_onnx_runtime(content: bytes, network: Network, lengths: bool) -> Run:
    from grukit.formats.onnx import running

    def run(x: np.ndarray) -> np.ndarray:
        time, batch = x.shape[:2][:: -1 if network.batch_first else 1]
        return running.run(content, "output", {"input": x} | ({"lengths": np.full(batch, time)} if lengths else {}))

    return run


def _compared(found: Found, run: Run, program: str, batch_first: bool) -> Check:
    network, original, random = found.network, found.original, np.random.default_rng(0)
    free = (ROWS, STEPS) if network.batch_first else (STEPS, ROWS)
    shape = tuple(fixed or size for fixed, size in zip(original.sizes, free, strict=True)) if original else free
    notes = []
    if original and math.prod(shape) > MAX_FRAMES:
        notes.append(f"{original.program} did not check the source, whose input is fixed at {shape}")
        original, shape = None, free
    x: np.ndarray
    if network.tokens:
        x = random.integers(network.tokens, size=shape)
    else:
        x = random.standard_normal((*shape, network.sizes[0]), np.float32)
    expected, reference = None, "grukit"
    if original:
        try:
            expected, reference = original.run(x), original.program
        except ImportError as error:
            notes.append(f"{original.program} could not check the source: {error.name or error} is not installed")
        except RuntimeError as error:
            notes.append(f"{original.program} could not run the source: {error}")
    if expected is None:
        expected = Model(network)(x)[0]
    largest = float(np.abs(expected).max(initial=0, where=np.isfinite(expected)))
    try:
        actual = run(x) if batch_first == network.batch_first else run(x.swapaxes(0, 1)).swapaxes(0, 1)
    except ImportError as error:
        return Check(reference, program, None, largest, x.shape, [*notes, f"{error.name} is not installed"])
    except RuntimeError as error:
        raise ValueError(f"{program} could not run the result, which was not written: {error}") from error
    both = ~(np.isnan(expected) & np.isnan(actual)) & (expected != actual)  # a model may overflow on noise
    difference = float(np.abs(expected[both] - actual[both]).max(initial=0))
    return Check(reference, program, difference, largest, x.shape, notes)
