"""The options `stft` and `sample_rate` of every call and command that opens a model."""

import re
from collections.abc import Sequence
from dataclasses import replace
from numbers import Real
from typing import Any

import msgspec

from grukit.errors import ArgumentError
from grukit.graph import Graph
from grukit.graph.metadata import Stft
from grukit.graph.sound import WINDOWS
from grukit.graph.sound.spectral_models import with_stft
from grukit.graph.sound.spectrum_ports import Convention

# Speech models with windows up to this size nearly all work at this rate. Larger ones are found at many rates.
USUAL_RATE, LARGEST_USUAL_SIZE = 16_000, 512
_ORDERS, _OUTPUTS = ("interleaved", "halves"), ("mask", "magnitude")


def with_sound(graph: Graph, stft: str | Sequence[int | str] | None, sample_rate: int | None) -> Graph:
    if stft is not None:
        graph = with_stft(graph, *_parsed(stft))
    known = graph.metadata
    if sample_rate is not None:
        if not isinstance(sample_rate, Real) or sample_rate % 1:
            raise ArgumentError(f"sample_rate must be a whole number, such as 48000, not {sample_rate!r:.40}")
        if known.sample_rate not in (None, sample_rate) and not known.rate_is_assumed:
            raise ArgumentError(
                f"the model records that it was trained at {known.sample_rate} Hz, not {sample_rate}: leave the sample "
                "rate out. Sound at another rate is resampled"
            )
        return _at_rate(graph, int(sample_rate), assumed=False)
    if known.stft and known.sample_rate is None and known.stft.size <= LARGEST_USUAL_SIZE:
        return _at_rate(graph, USUAL_RATE, assumed=True)
    return graph


def doubts(graph: Graph) -> list[str]:
    """What a user should know about the sample rate."""
    known = graph.metadata
    if known.rate_is_assumed:
        return [f"The sample rate is assumed to be {known.sample_rate} Hz: give the model's own with --sample-rate"]
    if known.stft and known.sample_rate is None:
        return ["The sample rate is not recorded, so --sample-rate is needed before the model takes a recording"]
    return []


def _at_rate(graph: Graph, rate: int, assumed: bool) -> Graph:
    return replace(graph, metadata=msgspec.structs.replace(graph.metadata, sample_rate=rate, rate_is_assumed=assumed))


def _parsed(stft: Any) -> tuple[Stft, Convention]:
    text = ",".join(map(str, stft)) if isinstance(stft, tuple | list) else str(stft)
    spelled = re.sub(r"\s", "", text).lower().replace("_", "-")
    found = re.fullmatch(r"(\d{1,9}),(\d{1,9}),([a-z-]+)(?::(\d{1,9}))?((?:,[a-z]+)*)", spelled, re.ASCII)
    window: Any = found and found[3]
    if not found or window not in WINDOWS:
        raise ArgumentError(
            f"stft is the size, hop and window with which the model was trained, such as 512,256,sqrt-hann; not "
            f"{text!r:.80}. The windows are {', '.join(WINDOWS)}; hann:400 is one that is shorter than the size"
        )
    words: list[Any] = found[5].split(",")[1:]
    orders, outputs = ([each for each in words if each in kind] for kind in (_ORDERS, _OUTPUTS))
    if max(len(orders), len(outputs)) > 1 or {*words} - {*orders, *outputs, "normalized"}:
        raise ArgumentError(
            f"after its window, stft may have normalized, {' or '.join(_ORDERS)}, and {' or '.join(_OUTPUTS)}; "
            f"not {found[5][1:]!r:.80}"
        )
    settings = Stft(int(found[1]), int(found[2]), window, int(found[4]) if found[4] else None, "normalized" in words)
    return settings, Convention(next(iter(orders), None), next(iter(outputs), None))
