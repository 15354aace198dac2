"""Converting a file, and checking the result against the program that the source comes from."""

import math
import tempfile
from collections.abc import Callable, Mapping
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grukit.errors import ArgumentError, ModelError
from grukit.formats import atomic, detection, loading, saving
from grukit.formats.common.model_reader import CannotRunError, ImportedModel, Reference, of_chain
from grukit.formats.common.unrecorded import UnrecordedSettings, as_arguments
from grukit.graph import Graph
from grukit.runtime import Model

MAX_FRAMES = 2**20  # A source that fixes a larger input is not run.
STEPS, ROWS = 24, 2  # the size of the random input, where the source does not fix it
# The largest difference in float32, as a fraction of the largest output or of 1. Rounding stays far below this, and a
# wrong gate or bias goes far above it.
TOLERANCE = 1e-3
# The root mean square of the differences in int8 or bfloat16, as a fraction of that of the outputs. Single outputs of
# sound models move by more than this, so the largest difference cannot decide.
REDUCED_TOLERANCE = 0.1
RUN_FILES = (detection.RUN_MODEL, "weights.safetensors", "checkpoint.pt", "settings.json", "metrics.json", "curves.csv")


class ConversionCheck(NamedTuple):
    """What was compared with what, and what such a comparison cannot show."""

    reference: str
    result_program: str
    differences: dict[str, float]  # the largest difference in each precision; empty if the result could not be run
    largest_output: float
    input_shape: tuple[int, ...]
    notes: list[str]
    unchecked: list[str]


def convert(
    source: Path,
    target: Path,
    unrecorded: UnrecordedSettings,
    *,
    layer: str | None = None,
    batch_first: bool | None = None,
    precision: str | None = None,
    lengths: bool = False,
    overwrite: bool = False,
) -> ConversionCheck:
    """Write the model in `source` to `target`, unless the result disagrees with the source."""
    to_onnx = saving.is_onnx(target)
    with detection.open_reader(source) as reader:
        imported = loading.read_model(reader, layer, unrecorded)
        unrecorded.refuse_unused()
        inputs = [source / name for name in RUN_FILES] if source.is_dir() else [source]
        _check_target(target, [*inputs, *reader.external_files], overwrite)
        network = loading.with_layout(imported.graph, batch_first)
        precision = precision or ("float32" if to_onnx else reader.precision)
        # The loose tolerance of a reduced precision could hide a misreading, so float32 is always checked too.
        precisions = dict.fromkeys(("float32", precision))
        contents = {each: saving.encode(network, target, each, lengths) for each in precisions}
        notes: list[str] = []
        reference, x, expected = _expected(imported, notes)
    magnitudes = np.abs(expected[np.isfinite(expected)], dtype=np.float64)
    largest = float(magnitudes.max(initial=0))
    unchecked = [reference.unchecked] if reference.unchecked else []
    if unrecorded.answers:
        unchecked.append(f"whether {as_arguments(unrecorded.answers)} is right, which grukit took on trust")
    if not np.isfinite(expected).all():
        unchecked.append("the outputs that are NaN or infinite in the source too")
    program = "ONNX Runtime" if to_onnx else "grukit"
    run = partial(_run_in_onnx_runtime, network=network, lengths=lengths) if to_onnx else _run_in_grukit
    swap = network.batch_first != imported.graph.batch_first
    differences = {}
    for each, content in contents.items():
        try:
            errors = _errors(partial(run, content), x, expected, swap)
        except CannotRunError as error:
            if not isinstance(error.__cause__, ImportError):
                raise ModelError(f"{program} could not run the result, which was not written: {error}") from error
            break
        differences[each] = difference = float(errors.max(initial=0))
        if each == "float32":
            agrees = difference <= TOLERANCE * max(1, largest)
        else:
            agrees = bool(np.linalg.norm(errors) <= REDUCED_TOLERANCE * np.linalg.norm(magnitudes))
        if not agrees:
            raise ModelError(
                f"the {each} result in {program} differs from {reference.description} by {difference:.3g}, where "
                f"outputs reach {largest:.3g}. {target} was not written; grukit.save writes without this check"
            )
    atomic.write(target, contents[precision])
    return ConversionCheck(reference.description, program, differences, largest, x.shape, notes, unchecked)


def _check_target(target: Path, inputs: list[Path], overwrite: bool) -> None:
    if not target.exists():
        return
    if any(each.exists() and target.samefile(each) for each in inputs):
        raise ArgumentError(f"{target} belongs to the input, which is never overwritten: give the result another name")
    if not overwrite:
        raise FileExistsError(f"{target} exists already: choose another name, or pass --overwrite")


def _expected(imported: ImportedModel, notes: list[str]) -> tuple[Reference, np.ndarray, np.ndarray]:
    """The first reference that runs, a random input, and its output. Each one that does not run adds a note."""
    network = imported.graph
    for reference in imported.references:
        try:
            x = _random_input(network, reference.sizes)
            return reference, x, reference.run({network.inputs[0].name: x})[network.outputs[0].name]
        except CannotRunError as error:
            notes.append(f"Could not run {reference.description}: {error}")
    model, x = Model(network), _random_input(network, {})
    own = Reference("the source in grukit", of_chain(lambda x: model(x)[0]))
    if imported.references:
        own = Reference("grukit's own reading of the source", own.run, "whether grukit reads the source correctly")
    return own, x, model(x)[0]


def _random_input(network: Graph, sizes: Mapping[str, int | None]) -> np.ndarray:
    fixed = [sizes.get(str(axis)) for axis in network.inputs[0].axes[:2]]
    free = (ROWS, STEPS) if network.batch_first else (STEPS, ROWS)
    shape, random = tuple(size or usual for size, usual in zip(fixed, free, strict=True)), np.random.default_rng(0)
    if math.prod(shape) > MAX_FRAMES:
        raise CannotRunError(f"its input is fixed at {shape}, which is too large")
    if network.tokens:
        return random.integers(min(network.tokens.values()), size=shape)
    return random.standard_normal((*shape, *network.inputs[0].shape), np.float32)


def _errors(run: Callable[[np.ndarray], np.ndarray], x: np.ndarray, expected: np.ndarray, swap: bool) -> np.ndarray:
    """The sizes of the differences. With `swap`, the result has the axes of time and batch the other way round."""
    actual = run(x.swapaxes(0, 1)).swapaxes(0, 1) if swap else run(x)
    if actual.shape != expected.shape:
        return np.array([math.inf])
    differing = ~(np.isnan(expected) & np.isnan(actual)) & (expected != actual)  # A model may overflow on noise.
    return np.abs(expected[differing].astype(np.float64) - actual[differing])


def _run_in_grukit(content: bytes, x: np.ndarray) -> np.ndarray:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "result.safetensors")).write_bytes(content)
        return loading.load(path)(x)[0]


def _run_in_onnx_runtime(content: bytes, x: np.ndarray, network: Graph, lengths: bool) -> np.ndarray:
    from grukit.formats.onnx import onnx_reference

    time, batch = x.shape[:2][:: -1 if network.batch_first else 1]
    return onnx_reference.run(content, "output", {"input": x} | ({"lengths": np.full(batch, time)} if lengths else {}))
