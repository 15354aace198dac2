"""What a deployed model needs to know beside its operations. The model file stores it as it is declared here."""

import re
from typing import Literal

import msgspec

from grukit.errors import ModelError

SAMPLE_RATES = range(1_000, 768_001)
MAX_STFT_SIZE = 16_384
MAX_OVERLAP = 32  # windows that cover one sample

WindowName = Literal["hann", "sqrt-hann", "hamming", "blackman", "vorbis", "rectangular"]


class Stft(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """The arguments of `torch.stft`. Windows are periodic, and a shorter one lies in the middle of the transform."""

    size: int
    hop: int
    window: WindowName
    window_length: int | None = None
    normalized: bool = False

    def __post_init__(self) -> None:
        length = self.size if self.window_length is None else self.window_length
        if not (4 <= length <= self.size <= MAX_STFT_SIZE and 1 <= self.hop <= length and self.taps <= MAX_OVERLAP):
            raise ModelError(
                f"an STFT has a size from 4 to {MAX_STFT_SIZE:,}, a window no longer than that, and a hop from "
                f"1/{MAX_OVERLAP} of the size up to the window's length; not {self}"
            )

    @property
    def taps(self) -> int:
        """The hops that one transform reads."""
        return -(-self.size // self.hop)

    @property
    def bins(self) -> int:
        return self.size // 2 + 1

    def __str__(self) -> str:
        length = "" if self.window_length is None else f":{self.window_length}"
        return f"{self.size},{self.hop},{self.window}{length}" + ",normalized" * self.normalized


class TableLayout(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """How the rows of a table become steps: its `numbers`, then a 0 or 1 for each value of each of its `categories`."""

    numbers: tuple[str, ...] = ()
    categories: tuple[tuple[str, tuple[str, ...]], ...] = ()  # each a column and its values
    ids: tuple[str, ...] = ()  # the columns that tell sequences apart
    times: tuple[str, ...] = ()  # the columns that give a row's time
    wait: float | None = None  # The usual time from one row to the next, if that time is a last feature.
    missing_codes: tuple[float, ...] = ()  # numbers that stand for no value, such as -999

    @property
    def names(self) -> tuple[str, ...]:
        flags = (f"{name}={value}" for name, values in self.categories for value in values)
        return (*self.numbers, *flags, *["wait"] * bool(self.wait))


class ForecastLayout(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Of the columns of a `TableLayout`, the first `targets` are forecast, and the last `known` have a future."""

    horizon: int
    targets: int
    known: int = 0
    ids: tuple[str, ...] = ()  # those that have effects of their own, if any may
    shortest_wait: float | None = None  # between two rows, in seconds if they have dates
    longest_wait: float | None = None
    weekdays: str | None = None  # With a yearly cycle, the day is a last feature. These have rows, from Monday on.

    def suits(self, table: TableLayout) -> bool:
        fits = 1 <= self.targets <= len(table.numbers) and 0 <= self.known <= len(table.names) - self.targets
        return fits and 1 <= self.horizon <= 2**24 and bool(re.fullmatch("(?=.*1)[01]{7}", self.weekdays or "1" * 7))


class Metadata(msgspec.Struct, frozen=True, forbid_unknown_fields=True, omit_defaults=True):
    """Every field has a default, which a file leaves out, so that older files open when one is added."""

    sample_rate: int | None = None  # A model that has one takes sound: each frame of its input is consecutive samples.
    rate_is_assumed: bool = False  # Nobody stated the rate, so sound at another one is refused, and not resampled.
    stft: Stft | None = None  # the transform that was put around a model of spectra
    knobs: tuple[tuple[str, float, float], ...] = ()  # of an effect, after its sample: each name, lowest and highest
    task: str | None = None  # the one that trained it
    labels: tuple[str, ...] = ()  # of the output's classes
    vocabulary: tuple[str, ...] = ()  # the text of each token
    token_unit: Literal["word", "character"] | None = None  # None: the vocabulary is characters, given as one-hot rows
    ngram_buckets: tuple[int, ...] = ()  # rising: the hashes of the n-grams that are numbered from 1 on
    end_marks: Literal[0, 2, 3] = 0  # If not 0, a recording ends with at least this many NaN, up to a whole frame.
    table: TableLayout | None = None
    forecast: ForecastLayout | None = None
    input_columns: tuple[str, ...] = ()
    output_columns: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        if self.forecast and not (self.table and self.forecast.suits(self.table)):
            raise ModelError(f"{self.forecast!r:.200} does not suit the columns {self.table!r:.200}")
        if self.sample_rate is not None and not (type(self.sample_rate) is int and self.sample_rate in SAMPLE_RATES):
            raise ModelError(
                f"a sample rate is a whole number from {SAMPLE_RATES[0]:,} to {SAMPLE_RATES[-1]:,} a second, "
                f"not {self.sample_rate!r:.40}"
            )
