"""Turns a model of spectra into one from samples to samples, by putting an STFT before it and the inverse after it.

The result transforms only whole windows, and the first starts at the first sample. To centre them, the caller pads.
"""

import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from typing import Literal, NamedTuple

import msgspec
import numpy as np

from grukit.equations import sqrt, where
from grukit.errors import ArgumentError
from grukit.graph import sound
from grukit.graph.builder import GraphBuilder, GraphValue
from grukit.graph.metadata import Stft
from grukit.graph.model_graph import Axes, Graph, Port
from grukit.graph.operations import Clock, Window

# A model that is one step has no windows along time, so it carries these two inputs instead.
PAST_SAMPLES, OVERLAP = "past_samples", "overlap"
SMALLEST_ENVELOPE = 1e-11  # that the inverse divides by, as in torch.istft


class Convention(NamedTuple):
    """What the shapes of a model's inputs and outputs cannot tell."""

    order: Literal["interleaved", "halves"] | None = None  # of real and imaginary parts that share an axis
    output: Literal["mask", "magnitude"] | None = None  # Without either, the output is a complex spectrum.


class _Spectrum(NamedTuple):
    """The ports that hold one spectrum."""

    ports: tuple[Port, ...]
    places: np.ndarray  # (bins, 2), or (bins, 1) if it is real: where each number lies in the ports' joined frames


def with_stft(graph: Graph, stft: Stft, convention: Convention) -> Graph:
    """Its input is "samples" and its first output "sound", each a hop a frame. Other outputs and the carries stay."""
    if graph.metadata.stft:
        raise ArgumentError(f"the model takes samples already, with the STFT {graph.metadata.stft}: leave stft out")
    envelope = sound.squared_window(stft).sum(0)
    if envelope.min() < SMALLEST_ENVELOPE:
        raise ArgumentError(f"the STFT {stft} has no inverse, because its windows miss some samples: use a shorter hop")
    taken, given = _spectra(graph, stft, convention)
    builder, window = GraphBuilder(), sound.window_of(stft)
    leading: Axes = ("batch",) if graph.batched else ()
    leading += ("time",) if graph.timed else ()
    scale, carries = stft.size**-0.5 if stft.normalized else 1, dict(graph.carries)

    builder.name = "stft"
    hops = builder.input("samples", (*leading, stft.hop))
    recent, past = _recent(builder, hops, stft, leading)
    bins = sound.spectrum(
        builder, builder.move(lambda index: index.ravel()[: stft.size], recent), window * scale, stft.size
    )
    features = bins if taken.places.shape[1] == 2 else _magnitude(builder, bins)
    values = dict(zip((port.value for port in taken.ports), _laid_out(builder, features, taken), strict=True))
    values |= {
        port.value: builder.input(port.name, port.axes) for port in graph.inputs if port.name in carries.values()
    }
    for node, results in graph:
        builder.name = node.name
        values |= zip(results, builder.results(node.operation, *(values[each] for each in node.operands)), strict=True)

    builder.name = "istft"
    result = builder.move(
        lambda *indices: np.concatenate([each.ravel() for each in indices])[given.places],
        *(values[port.value] for port in given.ports),
    )
    frame = sound.waveform(
        builder, _applied(builder, result, bins, convention), window / scale / np.resize(envelope, stft.size)
    )
    samples, overlap = _overlap_added(builder, frame, stft, leading)
    builder.output("sound", samples, (*leading, stft.hop))
    for port in graph.outputs:
        if port not in given.ports:
            builder.output(port.name, values[port.value], port.axes, port.merged, port.short)
    for name, value in ((PAST_SAMPLES, past), (OVERLAP, overlap)):
        if value is not None:
            builder.output(f"{name}_out", value, (*leading, *value.shape))
            carries[f"{name}_out"] = name
    whole, longest = builder.finish(carries), taken.ports[0].longest
    inputs = (replace(whole.inputs[0], longest=longest and longest + stft.taps - 1), *whole.inputs[1:])
    return replace(whole, inputs=inputs, metadata=msgspec.structs.replace(graph.metadata, stft=stft))


def _recent(builder: GraphBuilder, hops: GraphValue, stft: Stft, leading: Axes) -> tuple[GraphValue, GraphValue | None]:
    """The hops of one window, and those of them that a model of one step must carry."""
    if stft.taps == 1:
        return hops, None
    if hops.clock:
        return builder.add(Window(stft.taps), hops), None
    recent = builder.concatenate([builder.input(PAST_SAMPLES, (*leading, (stft.taps - 1) * stft.hop)), hops])
    return recent, builder.move(lambda index: index[stft.hop :], recent)


def _overlap_added(
    builder: GraphBuilder, frame: GraphValue, stft: Stft, leading: Axes
) -> tuple[GraphValue, GraphValue | None]:
    """The hop that a frame completes, and the unfinished ones that a model of one step must carry."""
    taps, hop = stft.taps, stft.hop
    if taps == 1:
        return frame, None
    frame = builder.move(lambda index: np.pad(index, (0, -stft.size % hop), constant_values=-1), frame)
    if frame.clock:
        frames, ages = builder.add(Window(taps, before=taps - 1, after=taps - 1), frame), np.arange(taps)
        parts = builder.move(lambda index: index.reshape(taps, taps, hop)[ages, ages[::-1]], frames)
        return builder.reduce(parts, "sum", [0]), None
    overlap = builder.input(OVERLAP, (*leading, (taps - 1) * hop))
    overlap = builder.move(lambda index: np.pad(index, (0, hop), constant_values=-1), overlap)
    total = builder.pointwise(lambda a, b: a + b, frame, overlap)
    return builder.move(lambda index: index[:hop], total), builder.move(lambda index: index[hop:], total)


def _parts(builder: GraphBuilder, bins: GraphValue) -> tuple[GraphValue, GraphValue]:
    return builder.move(lambda index: index[:, :1], bins), builder.move(lambda index: index[:, 1:], bins)


def _magnitude(builder: GraphBuilder, bins: GraphValue) -> GraphValue:
    return builder.pointwise(lambda real, imaginary: sqrt(real * real + imaginary * imaginary), *_parts(builder, bins))


def _applied(builder: GraphBuilder, result: GraphValue, bins: GraphValue, convention: Convention) -> GraphValue:
    """The spectrum that the model's result stands for."""
    if convention.output is None:
        return result
    if convention.output == "magnitude":  # It takes the input's phase, which is 0 where that is silent.
        operands = result, bins, _magnitude(builder, bins), builder.constant([1, 0])
        return builder.pointwise(
            lambda new, z, old, one: new * where(old > 0, z / where(old > 0, old, 1), one), *operands
        )
    if result.shape[1] == 1:
        return builder.pointwise(lambda mask, z: mask * z, result, bins)
    swapped, signs = builder.move(lambda index: index[:, ::-1], bins), builder.constant([-1, 1])
    return builder.pointwise(
        lambda real, imaginary, z, other, sign: real * z + imaginary * other * sign,
        *(*_parts(builder, result), bins, swapped, signs),
    )


def _laid_out(builder: GraphBuilder, features: GraphValue, spectrum: _Spectrum) -> list[GraphValue]:
    sources = np.split(np.argsort(spectrum.places, axis=None), len(spectrum.ports))
    return [
        builder.move(partial(np.take, indices=order.reshape(port.shape)), features)
        for port, order in zip(spectrum.ports, sources, strict=True)
    ]


def _spectra(graph: Graph, stft: Stft, convention: Convention) -> tuple[_Spectrum, _Spectrum]:
    """The one that the model takes, and the one that it gives."""
    used = {each for node in graph.nodes for each in node.operands} | {port.value for port in graph.outputs}
    inputs = [port for port in graph.free_inputs if port.value in used]
    taken, given = _found(inputs, "input", stft, convention), _found(graph.free_outputs, "output", stft, convention)
    if others := [port for port in inputs if port not in taken.ports]:
        raise ArgumentError(
            f"beside the spectrum the model takes {_listed(others)}, which sound cannot give. If those are states, "
            "name the output that feeds each with carry (--carry OUTPUT=INPUT)"
        )
    for port in (*taken.ports, *given.ports):
        if port.merged or graph.types[port.value].clock != (Clock() if graph.timed else None):
            raise ArgumentError(f"{_listed([port])} does not have one frame for each frame of the model's input")
    real = [each for each in (taken, given) if each.places.shape[1] == 1]
    if real and not convention.output:
        raise ArgumentError(
            f"{_listed(real[0].ports)} has one number for each frequency, and no phase. If the model takes magnitudes "
            f"or a spectrum, say what it gives: {stft},mask for gains, or {stft},magnitude. Other features, such as "
            "logarithms, must be computed inside the model"
        )
    if convention.output == "magnitude" and given.places.shape[1] == 2:
        raise ArgumentError(f"{_listed(given.ports)} is complex, so it is not a magnitude: leave that word out")
    return taken, given


def _found(ports: Sequence[Port], side: str, stft: Stft, convention: Convention) -> _Spectrum:
    bins, numbers = stft.bins, np.arange(2 * stft.bins)
    interleaved, halves = numbers.reshape(bins, 2), numbers.reshape(2, bins).T
    layouts: dict[tuple[int, ...], np.ndarray] = {(bins, 2): interleaved, (2, bins): halves, (bins,): halves[:, :1]}
    layouts[2 * bins,] = halves if convention.order == "halves" else interleaved
    sizes = {port: tuple(size for size in port.shape if size > 1) for port in ports if not port.integer}
    fitting = [port for port in sizes if sizes[port] in layouts]
    if not fitting:
        raise ArgumentError(
            f"an STFT of {stft.size} has {bins} frequencies, so a frame of its spectrum is ({bins}, 2), (2, {bins}), "
            f"({2 * bins}) or ({bins}), but the model's {side}s are {_listed(ports)}. Check the size; and if the model "
            "was saved for a fixed number of frames, save it with time_axis"
        )
    if [sizes[port] for port in fitting] == [(bins,)] * 2:
        for pair in (fitting, fitting[::-1]):
            if [_part_named(port.name) for port in pair] == ["real", "imaginary"]:
                return _Spectrum(tuple(pair), halves)
    if len(fitting) > 1:
        raise ArgumentError(
            f"the {side}s {_listed(fitting)} could each be the spectrum. Keep one of them, carry those that are states "
            "(--carry OUTPUT=INPUT), or name a pair real and imag"
        )
    if sizes[fitting[0]] == (2 * bins,) and not convention.order:
        raise ArgumentError(
            f"{_listed(fitting)} does not show the order of its real and imaginary parts: give {stft},interleaved if "
            f"they alternate, or {stft},halves if all the real parts come first"
        )
    return _Spectrum((fitting[0],), layouts[sizes[fitting[0]]])


def _part_named(name: str) -> str | None:
    words = {each.lower() for each in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
    real, imaginary = bool(words & {"real", "re"}), bool(words & {"imaginary", "imag", "im"})
    return None if real == imaginary else "real" if real else "imaginary"


def _listed(ports: Sequence[Port]) -> str:
    return f"{', '.join(f'{port.name!r:.80} {port.axes}' for port in ports):.400}"
