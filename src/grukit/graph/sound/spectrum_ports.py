"""Finds the input and the output of a model that hold spectra, and how their numbers are laid out."""

import re
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from grukit.errors import ArgumentError
from grukit.graph.metadata import Stft
from grukit.graph.model_graph import Graph, Port
from grukit.graph.operations import Clock


class Convention(NamedTuple):
    """What the shapes of a model's inputs and outputs cannot tell."""

    order: Literal["interleaved", "halves"] | None = None  # of real and imaginary parts that share an axis
    output: Literal["mask", "magnitude"] | None = None  # Without either, the output is a complex spectrum.


class SpectrumPorts(NamedTuple):
    """The ports that hold one spectrum."""

    ports: tuple[Port, ...]
    places: np.ndarray  # (bins, 2), or (bins, 1) if it is real: where each number lies in the ports' joined frames


def spectrum_ports(graph: Graph, stft: Stft, convention: Convention) -> tuple[SpectrumPorts, SpectrumPorts]:
    """The spectrum that the model takes, and the one that it gives."""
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


def _found(ports: Sequence[Port], side: str, stft: Stft, convention: Convention) -> SpectrumPorts:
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
                return SpectrumPorts(tuple(pair), halves)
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
    return SpectrumPorts((fitting[0],), layouts[sizes[fitting[0]]])


def _part_named(name: str) -> str | None:
    words = {each.lower() for each in re.findall(r"[A-Z]?[a-z]+|[A-Z]+", name)}
    real, imaginary = bool(words & {"real", "re"}), bool(words & {"imaginary", "imag", "im"})
    return None if real == imaginary else "real" if real else "imaginary"


def _listed(ports: Sequence[Port]) -> str:
    return f"{', '.join(f'{port.name!r:.80} {port.axes}' for port in ports):.400}"
