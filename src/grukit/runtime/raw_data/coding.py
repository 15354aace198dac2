"""Texts, recordings and tables as the inputs of a run's model, and its outputs as labels, texts and columns."""

import unicodedata
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Sequence
from itertools import groupby
from typing import Any

import numpy as np

from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.graph import Graph
from grukit.runtime.arrays import FLOAT, TOKEN, as_array, numbers
from grukit.runtime.raw_data import tables, tokens

BLANK = 0  # the first symbol of a transcriber


def encode(graph: Graph, data: Any, times: Any) -> Any:
    metadata = graph.metadata
    if metadata.table is not None:
        return tables.forecast_inputs(graph, data, times) if metadata.forecast else tables.steps(graph, data, times)
    if times is not None:
        raise ArgumentError("times belong to the rows of a table, and this model reads none: leave them out")
    if metadata.vocabulary:
        return _text_inputs(graph, data)
    return _hops(graph, data) if metadata.sample_rate else numbers(data, "the data")


def decode(graph: Graph, output: Any) -> Any:
    metadata, port, values = graph.metadata, graph.free_outputs[0], numbers(output, "the output")
    if metadata.forecast:
        return tables.forecast_columns(graph, values)
    names = metadata.labels or metadata.output_columns
    if not names:
        raise ArgumentError("the model has no labels or names for its output: use the numbers as they are")
    if values.ndim not in (1, 1 + ("time" in port.axes)) or values.shape[-1] != len(names):
        raise ArgumentError(
            f"decode takes the output of one example, with {len(names)} numbers last, not {values.shape}"
        )
    if metadata.task == "transcribe":
        return transcript(names, np.atleast_2d(values).argmax(axis=1))
    if not metadata.labels:
        return dict(zip(names, values.T, strict=True))
    return names[values.argmax()] if values.ndim == 1 else [names[each] for each in values.argmax(axis=1)]


def transcript(symbols: Sequence[str], path: Iterable[int]) -> str:
    """Decode greedily: `path` has the likeliest symbol of each step, whose repeats and blanks are dropped."""
    text = "".join(symbols[number] for number, _ in groupby(path) if number != BLANK)
    return " ".join(unicodedata.normalize("NFC", text).split())


def _hops(graph: Graph, data: Any) -> np.ndarray:
    samples, hop = as_array(data, "the samples"), graph.free_inputs[0].type.size
    if samples.dtype.kind != "f" or samples.ndim != 1:
        raise ArgumentTypeError(
            f"the model takes one channel of floats from -1 to 1, {graph.metadata.sample_rate:,} a second, not "
            f"{samples.dtype} {samples.shape}: divide 16-bit samples by 32768, and average the channels"
        )
    marks = graph.metadata.end_marks
    padding = 0, marks + -(len(samples) + marks) % hop
    return np.pad(samples.astype(FLOAT, copy=False), padding, constant_values=np.nan if marks else 0).reshape(-1, hop)


def _text_inputs(graph: Graph, text: Any) -> Any:
    metadata, by_step = graph.metadata, "time" in graph.free_outputs[0].axes
    places = {token: number for number, token in enumerate(metadata.vocabulary)}
    if isinstance(text, list | tuple) and by_step and all(isinstance(word, str) for word in text):
        text = tuple(text)
    elif not isinstance(text, str):
        raise ArgumentTypeError(f"the model takes one text{', or its words' * by_step}, not a {type(text).__name__}")
    if metadata.token_unit is None:  # The first character stands for all that are unknown.
        characters = np.array([places.get(each, 0) for each in "".join(text)])
        return (characters[:, None] == np.arange(len(places))).astype(FLOAT)
    text = tokens.words_to_tag(text) if by_step else text
    found = tokens.tokens_of(text, metadata.token_unit) or [""]
    numbered = np.array([places.get(token) or tokens.UNKNOWN for token in found], TOKEN)
    if not metadata.ngram_buckets:
        return numbered
    slots, buckets = graph.free_inputs[-1].type.size, metadata.ngram_buckets
    if by_step:
        groups = [_counted(buckets, _hashed(ngrams)) for ngrams in tokens.in_context(text)]
    else:
        letters = [tokens.BUCKETS + each for each in _hashed(tokens.character_ngrams(text))]
        pairs = _counted(buckets, _hashed(tokens.word_ngrams(text)) + letters)
        groups = [pairs[start : start + slots] for start in range(0, len(pairs), slots)]
    listed = np.zeros((max(len(numbered), len(groups)), slots, 2), TOKEN)
    for step, group in zip(listed, groups, strict=False):
        step[: len(group)] = group[:slots]
    numbered = np.pad(numbered, (0, len(listed) - len(numbered)))
    return {"tokens": numbered, "ngrams": listed[..., 0], "counts": listed[..., 1]}


def _hashed(ngrams: Iterable[str]) -> list[int]:
    """The buckets that scikit-learn's FeatureHasher gives in training."""
    import mmh3

    return [abs(mmh3.hash(each.encode("utf-8", "replace"))) % tokens.BUCKETS for each in ngrams]


def _counted(buckets: Sequence[int], hashes: list[int]) -> np.ndarray:
    """For each distinct hash that the model knows: its number, and how often it occurs."""
    found = ((bisect_right(buckets, each), each, count) for each, count in Counter(hashes).items())
    return np.array([(number, count) for number, each, count in found if buckets[number - 1] == each]).reshape(-1, 2)
