"""Turns a model of spectra into one from samples to samples, by putting an STFT before it and the inverse after it.

The result transforms only whole windows, and the first starts at the first sample. To centre them, the caller pads.
"""

from dataclasses import replace
from functools import partial

import msgspec
import numpy as np

from grukit.equations import sqrt, where
from grukit.errors import ArgumentError
from grukit.graph.builder import GraphBuilder, GraphValue
from grukit.graph.metadata import Stft
from grukit.graph.model_graph import Axes, Graph
from grukit.graph.operations import Window
from grukit.graph.sound import fourier
from grukit.graph.sound.spectrum_ports import Convention, SpectrumPorts, spectrum_ports

# A model that is one step has no windows along time, so it carries these two inputs instead.
PAST_SAMPLES, OVERLAP = "past_samples", "overlap"
SMALLEST_ENVELOPE = 1e-11  # that the inverse divides by, as in torch.istft


def with_stft(graph: Graph, stft: Stft, convention: Convention) -> Graph:
    """Its input is "samples" and its first output "sound", each a hop a frame. Other outputs and the carries stay."""
    if graph.metadata.stft:
        raise ArgumentError(f"the model takes samples already, with the STFT {graph.metadata.stft}: leave stft out")
    envelope = fourier.squared_window(stft).sum(0)
    if envelope.min() < SMALLEST_ENVELOPE:
        raise ArgumentError(f"the STFT {stft} has no inverse, because its windows miss some samples: use a shorter hop")
    taken, given = spectrum_ports(graph, stft, convention)
    builder, window = GraphBuilder(), fourier.window_of(stft)
    leading: Axes = ("batch",) if graph.batched else ()
    leading += ("time",) if graph.timed else ()
    scale, carries = stft.size**-0.5 if stft.normalized else 1, dict(graph.carries)

    builder.name = "stft"
    hops = builder.input("samples", (*leading, stft.hop))
    recent, past = _recent(builder, hops, stft, leading)
    bins = fourier.spectrum(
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
    frame = fourier.waveform(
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


def _laid_out(builder: GraphBuilder, features: GraphValue, spectrum: SpectrumPorts) -> list[GraphValue]:
    sources = np.split(np.argsort(spectrum.places, axis=None), len(spectrum.ports))
    return [
        builder.move(partial(np.take, indices=order.reshape(port.shape)), features)
        for port, order in zip(spectrum.ports, sources, strict=True)
    ]
