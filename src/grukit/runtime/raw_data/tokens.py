"""Cutting a text into the tokens and n-grams that a run's model reads. Training and loaded models share it."""

import re
import unicodedata
from collections.abc import Iterator, Sequence
from itertools import pairwise

PADDING, UNKNOWN = 0, 1  # the first two tokens of a vocabulary
WORD = re.compile(r"\w+|[^\w\s]")
BUCKETS = 2**21  # for each kind of n-gram. They are hashed, so that a run stores numbers and no second vocabulary
SPELT_CHARACTERS = 1000  # the start of a text that gives character n-grams; its words count to the end

Text = str | tuple[str, ...]  # a tuple is the user's own tokens


def tokens_of(text: Text, unit: str) -> list[str]:
    if isinstance(text, tuple):  # the user's own tokens stay one step each
        return [unicodedata.normalize("NFKC", token).casefold() for token in text]
    text = unicodedata.normalize("NFKC", text).casefold().replace("’", "'")
    return WORD.findall(text) if unit == "word" else list(" ".join(text.split()))


def words_to_tag(text: Text) -> tuple[str, ...]:
    return tuple(text.split() or [""]) if isinstance(text, str) else text


def word_ngrams(text: Text) -> list[str]:
    """The words, and each pair of neighbours."""
    words = WORD.findall(_normalised(text).lower())
    return words + [" ".join(pair) for pair in pairwise(words)]


def character_ngrams(text: Text) -> list[str]:
    """The runs of 2 to 5 characters in each word, which has a space at each end."""
    words = (f" {word} " for word in _normalised(text)[:SPELT_CHARACTERS].lower().split())
    return [word[at : at + size] for word in words for size in range(2, 6) for at in range(len(word) - size + 1)]


def in_context(words: Sequence[str]) -> Iterator[list[str]]:
    """For each word: itself, its neighbours, its ends and its letter case."""
    padded = ["", *map(str.casefold, words), ""]
    for given, before, word, after in zip(words, padded, padded[1:], padded[2:], strict=False):
        form = f"{given.istitle()}{given.isupper()}{given.isdigit()}"
        yield [f"={word}", f"<{before}", f">{after}", f"^{word[:3]}", f"${word[-3:]}", f"${word[-2:]}", f"~{form}"]


def _normalised(text: Text) -> str:
    return unicodedata.normalize("NFKC", text if isinstance(text, str) else " ".join(text))
