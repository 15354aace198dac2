"""Compares what a build computes with what its model does."""

from collections.abc import Callable, Mapping
from dataclasses import replace

import numpy as np

from grukit.cpu.programs.c_entry import NativeModel, starts_of
from grukit.deploy import runners
from grukit.deploy.build import Build
from grukit.deploy.tools import CannotRunError
from grukit.errors import ModelError
from grukit.graph import Graph, Port, timing
from grukit.runtime import Model

FRAMES = 24  # in a check, besides those that the model needs before it answers
SLOW_FRAMES = 4  # of each value that has a lower rate than the input
# Processors round differently, and in the smaller precisions some of them round the operands of a product too.
ROUNDING = {"float32": 1e-6, "int8": 1e-4, "bfloat16": 4e-3}
TOLERANCE = {"float32": 1e-3, "int8": 5e-3, "bfloat16": 3e-2}  # as a share of an output's largest value
MAGNIFIED = 30  # times the change that one such rounding of the input makes: some models magnify it a lot
# The input is narrowed until the model answers: some take only positive numbers, or an index among their floats.
DOMAINS: tuple[Callable[[np.ndarray], np.ndarray], ...] = (np.asarray, np.abs, lambda x: (x > 0).astype(x.dtype))

Frames = Mapping[str, np.ndarray]  # (frames, size) for each port


def checked(build: Build) -> str:
    """A sentence that says how the build was checked, or why it was not. A wrong build raises an error."""
    native, count, random = build.native, _frame_count(build.native), np.random.default_rng(0)
    inputs, expected = _example(build, count, random)
    if not any(np.isfinite(each).any() for each in expected.values()):
        return "Not checked: the model gives no finite output for random input."
    words = np.concatenate([each.view("<i4") for each in inputs.values()], 1)
    try:
        output, place = runners.run(build, words.tobytes(), count)
    except CannotRunError as reason:
        return f"Not checked: {reason}."
    except runners.CrashError as error:
        raise _failure(f"it stopped with a fault {error}") from error
    results = np.frombuffer(output, "<f4").reshape(-1, native.output_size)
    allowed, worst = _tolerances(build, inputs, expected, random), 0.0
    for port, start in zip(native.outputs, starts_of(native.outputs), strict=False):
        wanted = expected[port.name]
        difference = _distance(results[: len(wanted), start : start + port.type.size], wanted)
        if difference > allowed[port.name]:
            raise _failure(
                f"{place}, its output {port.name!r:.80} is off by {difference:.2g}, and reaches {_peak(wanted):.3g}"
            )
        worst = max(worst, difference)
    return (
        f"Checked {place}: on {count:,} random frames it differs from the model by at most {worst:.1e}. "
        f"Outputs reach {max(map(_peak, expected.values())):.3g}."
    )


def _example(build: Build, count: int, random: np.random.Generator) -> tuple[Frames, Frames]:
    """Random input of `count` frames, and the model's output for it."""
    drawn = {port.name: _drawn(port, build.native.graph, count, random) for port in build.native.inputs}
    for narrowed in DOMAINS:
        inputs = {name: each if each.dtype.kind == "i" else narrowed(each) for name, each in drawn.items()}
        outputs = _outputs(build, inputs)
        if all(np.isfinite(each[-1:]).all() for each in outputs.values()):
            break
    return inputs, outputs


def _tolerances(build: Build, inputs: Frames, expected: Frames, random: np.random.Generator) -> dict[str, float]:
    """How far each output of a right build may be from the model's."""
    precision = build.model.precision
    nearby = _outputs(build, {name: _nudged(each, precision, random) for name, each in inputs.items()})
    floats = expected
    if precision == "int8":  # The model may round operands to 8 bits, where compiled code keeps 16.
        floats = _outputs(replace(build, model=Model(build.model.graph)), inputs)
    return {
        name: TOLERANCE[precision] * _peak(wanted)
        + MAGNIFIED * _change(nearby[name], wanted)
        + 2 * _change(floats[name], wanted)
        + 1e-6
        for name, wanted in expected.items()
    }


def _failure(finding: str) -> ModelError:
    return ModelError(
        f"the compiled model failed its check, so nothing was written: {finding}. That is a fault in grukit or in the "
        "C compiler. Try another --target or --precision; --no-check writes the files all the same"
    )


def _frame_count(native: NativeModel) -> int:
    """Enough for every value to have some frames, and for the model to answer."""
    graph = native.graph
    filled = max([0, *(SLOW_FRAMES * each.clock.rate - each.clock.extra for each in graph.types if each.clock)])
    count = FRAMES + max(filled, timing.delay(graph) if native.streams else native.fewest_frames)
    return min(count, native.most_frames or count)


def _drawn(port: Port, graph: Graph, count: int, random: np.random.Generator) -> np.ndarray:
    shape = count, port.type.size
    if port.integer:
        return random.integers(graph.tokens.get(port.name, 2), size=shape).astype("<i4")
    return random.normal(0, 0.3 if graph.metadata.sample_rate else 1, shape).astype("<f4")


def _nudged(frames: np.ndarray, precision: str, random: np.random.Generator) -> np.ndarray:
    if frames.dtype.kind == "i":
        return frames
    return frames * (1 + ROUNDING[precision] * random.choice([-1, 1], frames.shape))


def _outputs(build: Build, inputs: Frames) -> Frames:
    """What the model gives for the frames of the C functions."""
    native, count = build.native, len(next(iter(inputs.values())))
    if native.streams:
        stream, outputs = build.model.stream(), []
        for index in range(count):
            result = stream.step({port.name: inputs[port.name][index].reshape(port.shape) for port in native.inputs})
            outputs.append(result if isinstance(result, dict) else {native.outputs[0].name: result})
        return {port.name: np.stack([each[port.name].reshape(-1) for each in outputs]) for port in native.outputs}
    results = build.model.run({port.name: _in_source_shape(port, inputs[port.name]) for port in native.inputs})
    return {port.name: _as_frames(port, results[port.name]) for port in native.outputs}


def _in_source_shape(port: Port, frames: np.ndarray) -> np.ndarray:
    frames = frames if "time" in port.axes else frames[:1]
    sizes = [len(frames) if each == "time" else 1 if isinstance(each, str) else each for each in port.axes]
    ordered = frames.reshape([sizes[axis] for axis in port.time_first]).transpose(np.argsort(port.time_first))
    return ordered.reshape(port.source_shape(len(frames), 1))


def _as_frames(port: Port, array: np.ndarray) -> np.ndarray:
    """An output in the source's shape as (frames, size). A last hop that is cut short is left out."""
    if port.merged:
        time = port.axes.index("time")
        array = array.take(range(array.shape[time] // port.hop * port.hop), time)
        array = array.reshape(*array.shape[:time], -1, port.hop, *array.shape[time + 1 :])
    return array.transpose(port.time_first).reshape(-1, port.type.size)


def _peak(frames: np.ndarray) -> float:
    return float(np.abs(frames[np.isfinite(frames)]).max(initial=0))


def _change(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference where both have a number: a nudge may leave the model's domain."""
    both = np.isfinite(a) & np.isfinite(b)
    return _distance(a[both], b[both])


def _distance(a: np.ndarray, b: np.ndarray) -> float:
    """The largest difference. It is infinite where only one of the two has a number."""
    with np.errstate(invalid="ignore"):
        both = np.isfinite(a) & np.isfinite(b)
        return float(
            np.where(both, np.abs(a - b), np.where(np.isfinite(a) == np.isfinite(b), 0, np.inf)).max(initial=0)
        )
