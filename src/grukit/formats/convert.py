"""Converting a file, and checking the result against the program that the source comes from."""

import math
import tempfile
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grukit.errors import ModelError
from grukit.formats import atomic, detection, loading, saving
from grukit.formats.common.model_reader import Arrays, CannotRunError, ImportedModel, Reference
from grukit.formats.common.unrecorded import UnrecordedSettings, as_arguments
from grukit.formats.plugins import rtneural_writer
from grukit.formats.sound.options import doubts, with_sound
from grukit.graph import Graph, Port, layers_of
from grukit.graph.lengths import hop_of
from grukit.runtime import Model

MAX_INPUT_VALUES = 2**26  # A source that fixes a larger input is not run.
STEPS, ROWS = 24, 2  # the size of the random input, where the source does not fix it
CALLS = 8  # of a model with carries, each from the state that the last one left
# The largest difference in float32, as a fraction of the largest output or of 1. Rounding stays far below this, and a
# wrong gate or bias goes far above it.
TOLERANCE = 1e-3
# The root mean square of the differences in int8 or bfloat16, as a fraction of that of the outputs. Single outputs of
# sound models move by more than this, so the largest difference cannot decide.
REDUCED_TOLERANCE = 0.1
RUN_FILES = (detection.RUN_MODEL, "weights.safetensors", "checkpoint.pt", "settings.json", "metrics.json", "curves.csv")

Run = Callable[[Arrays], Arrays]


class ConversionCheck(NamedTuple):
    """What was compared with what, and what such a comparison cannot show."""

    reference: str
    result_program: str
    differences: dict[str, float]  # the largest difference in each precision; empty if the result could not be run
    largest_output: float
    input_shapes: list[tuple[int, ...]]
    calls: int
    notes: list[str]
    unchecked: list[str]


def convert(
    source: Path,
    target: Path,
    unrecorded: UnrecordedSettings,
    *,
    layer: str | None = None,
    carry: Mapping[str, str] | None = None,
    shapes: Mapping[str, Sequence[int]] | None = None,
    stft: str | None = None,
    sample_rate: int | None = None,
    batch_first: bool | None = None,
    precision: str | None = None,
    lengths: bool = False,
    overwrite: bool = False,
) -> ConversionCheck:
    """Write the model in `source` to `target`, unless the result disagrees with the source."""
    suffix = saving.suffix_of(target)
    with detection.open_reader(source) as reader:
        imported = loading.read_model(reader, layer, unrecorded, carry, shapes)
        unrecorded.refuse_unused()
        inputs = [source / name for name in RUN_FILES] if source.is_dir() else [source]
        atomic.check_target(target, [*inputs, *reader.external_files], overwrite)
        of_sound = with_sound(imported.graph, stft, sample_rate)
        graph = loading.with_layout(of_sound, batch_first)
        precision = precision or (reader.precision if suffix == ".safetensors" else "float32")
        content = saving.encode(graph, target, precision, lengths)
        notes: list[str] = []
        reference, calls, expected = _expected(imported, notes)
    unchecked = [reference.unchecked] if reference.unchecked else []
    if missing := [port.name for port in imported.graph.outputs if port.name not in expected]:
        unchecked.append(f"the outputs {', '.join(missing):.200}, which the reference does not give")
    if unrecorded.answers:
        unchecked.append(f"whether {as_arguments(unrecorded.answers)} is right, which grukit took on trust")
    if not all(np.isfinite(each).all() for each in expected.values()):
        unchecked.append("the outputs that are NaN or infinite in the source too")
    if stft:
        unchecked.append(
            f"whether the model was trained with the STFT {graph.metadata.stft}, which grukit took on trust"
        )
    if suffix == ".onnx" and (unnamed := [pair for pair in graph.carries if pair[0] != f"{pair[1]}_out"]):
        options = " ".join(f"--carry {output}={state}" for output, state in unnamed)
        notes.append(f"ONNX does not record what is carried, so the result needs {options:.200} again")
    if suffix == ".json":
        notes += rtneural_writer.remarks(graph)
    result = _Result(target, precision, lengths)
    if stft:  # The source's program knows only spectra, so the model is checked without its transforms, and with them.
        differences = result.differences(imported.graph, imported.graph, reference, calls, expected)
        result.differences(of_sound, graph, *_expected(ImportedModel(of_sound), notes))
    else:
        differences = result.differences(imported.graph, graph, reference, calls, expected)
    atomic.write(target, content)
    largest = max(float(np.abs(each[np.isfinite(each)]).max(initial=0)) for each in expected.values())
    given, notes = [calls[0][port.name].shape for port in imported.graph.free_inputs], notes + doubts(graph)
    return ConversionCheck(
        reference.description, result.program, differences, largest, given, len(calls), notes, unchecked
    )


class _Result(NamedTuple):
    target: Path
    precision: str
    lengths: bool

    @property
    def program(self) -> str:
        return "ONNX Runtime" if saving.suffix_of(self.target) == ".onnx" else "grukit"

    def differences(
        self, source: Graph, graph: Graph, reference: Reference, calls: list[Arrays], expected: Arrays
    ) -> dict[str, float]:
        """The largest in each precision, between `expected` and the stored `graph`. Large ones are refused."""
        target, program, differences = self.target, self.program, {}
        magnitudes = {name: np.abs(each[np.isfinite(each)], dtype=np.float64) for name, each in expected.items()}
        # The loose tolerance of a reduced precision could hide a misreading, so float32 is always checked too.
        for each in dict.fromkeys(("float32", self.precision)):
            content = saving.encode(graph, target, each, self.lengths)
            try:
                run = (
                    _in_grukit(content, graph)
                    if program == "grukit"
                    else _in_onnx_runtime(content, graph, self.lengths)
                )
                actual = _results(_laid_out(run, source, graph), source, calls)
            except CannotRunError as error:
                if not isinstance(error.__cause__, ImportError):
                    raise ModelError(f"{program} could not run the result, which was not written: {error}") from error
                break
            differences[each] = 0.0
            for name, sizes in magnitudes.items():  # Each is judged at its own scale, so a large one hides no other.
                errors, largest = _errors(actual[name], expected[name]), sizes.max(initial=0)
                differences[each] = max(differences[each], float(errors.max(initial=0)))
                if each == "float32":
                    agrees = errors.max(initial=0) <= TOLERANCE * max(1, largest)
                else:
                    agrees = np.linalg.norm(errors) <= REDUCED_TOLERANCE * np.linalg.norm(sizes)
                if not agrees:
                    raise ModelError(
                        f"the {each} result in {program} differs from {reference.description} by {errors.max():.3g} in "
                        f"{name!r:.80}, which reaches {largest:.3g}. {target} was not written; grukit.save writes "
                        "without this check"
                    )
        return differences


def _expected(imported: ImportedModel, notes: list[str]) -> tuple[Reference, list[Arrays], Arrays]:
    """The first reference that runs, random inputs, and its outputs. Each one that does not run adds a note."""
    graph = imported.graph
    for reference in imported.references:
        try:
            calls = _random_inputs(graph, reference.sizes)
            return reference, calls, _results(reference.run, graph, calls)
        except CannotRunError as error:
            notes.append(f"Could not run {reference.description}: {error}")
    own, calls = Reference("the source in grukit", Model(graph).run), _random_inputs(graph, {})
    if imported.references:
        own = Reference("grukit's own reading of the source", own.run, "whether grukit reads the source correctly")
    return own, calls, _results(own.run, graph, calls)


def _random_inputs(graph: Graph, fixed: Mapping[str, int | None]) -> list[Arrays]:
    """For each call. Carried inputs are zero, and there are enough steps for every window to have some frames."""
    clocks = [each.clock for each in graph.types if each.clock]
    steps = max([STEPS, *(4 * clock.rate - clock.extra for clock in clocks)])
    steps = min(steps, *(port.longest or steps for port in graph.inputs))
    sizes: dict[int | str, int] = {"time": fixed.get("time") or steps, "batch": fixed.get("batch") or ROWS}
    random, free = np.random.default_rng(0), graph.free_inputs

    def drawn(port: Port) -> np.ndarray:
        shape = port.source_shape(sizes["time"], sizes["batch"])
        if fixed and math.prod(shape) > MAX_INPUT_VALUES:
            raise CannotRunError(f"its input is fixed at {shape}, which is too large")
        if port.integer:
            return np.asarray(random.integers(graph.tokens.get(port.name, 2), size=shape))
        return random.standard_normal(shape, np.float32) if port in free else np.zeros(shape, np.float32)

    lengths = (
        {graph.lengths: np.full(sizes["batch"] if graph.batched else 1, sizes["time"] * hop_of(graph))}
        if graph.lengths
        else {}
    )
    return [{port.name: drawn(port) for port in graph.inputs} | lengths for _ in range(CALLS if graph.carries else 1)]


def _results(run: Run, graph: Graph, calls: list[Arrays]) -> Arrays:
    """Each output, stacked over the calls. The program is fed its own carried outputs, so that errors add up."""
    results: list[Arrays] = []
    for inputs in calls:
        carried = {target: results[-1][output] for output, target in graph.carries if results and output in results[-1]}
        results.append(run({**inputs, **carried}))
    names = [port.name for port in graph.outputs if port.name in results[0]]
    return {name: np.stack([each[name] for each in results]) for name in names}


def _laid_out(run: Run, source: Graph, result: Graph) -> Run:
    """Make a program that runs `result` take and give arrays as `source` does, whose time and batch may be swapped."""

    def swapped(arrays: Arrays, ours: Sequence[Port], theirs: Sequence[Port]) -> Arrays:
        names = [a.name for a, b in zip(ours, theirs, strict=True) if a.axes != b.axes]
        return {name: each.swapaxes(0, 1) if name in names else each for name, each in arrays.items()}

    return lambda inputs: swapped(run(swapped(inputs, source.inputs, result.inputs)), source.outputs, result.outputs)


def _errors(actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
    if actual.shape != expected.shape:
        return np.array([math.inf])
    differing = ~(np.isnan(expected) & np.isnan(actual)) & (expected != actual)  # A model may overflow on noise.
    return np.abs(expected[differing].astype(np.float64) - actual[differing])


def _in_grukit(content: bytes, graph: Graph) -> Run:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "result")).write_bytes(content)
        model = loading.load(path, batch_first=graph.batch_first if layers_of(graph) else None)
    if (model.graph.inputs, model.graph.outputs) == (graph.inputs, graph.outputs) or not layers_of(graph):
        return model.run
    return lambda inputs: {graph.outputs[0].name: model(inputs[graph.inputs[0].name])[0]}  # JSON records no names.


def _in_onnx_runtime(content: bytes, graph: Graph, lengths: bool) -> Run:
    from grukit.formats.onnx import onnx_reference

    def run(inputs: Arrays) -> Arrays:
        fed = {port.name: inputs[port.name] for port in graph.inputs}
        sizes = {
            axis: size
            for port in graph.inputs
            for axis, size in zip(port.source_axes, fed[port.name].shape, strict=True)
        }
        full = np.full(sizes.get("batch", 1), sizes.get("time", 1))
        if layers_of(graph):  # A chain is written with names of its own, unless its cell names several inputs.
            fed = (fed if len(fed) > 1 else {"input": fed.popitem()[1]}) | ({"lengths": full} if lengths else {})
            return {graph.outputs[0].name: onnx_reference.run(content, fed)["output"]}
        return onnx_reference.run(
            content, fed | ({graph.lengths or "lengths": full} if lengths or graph.lengths else {})
        )

    return run
