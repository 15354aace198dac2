"""Dividing data into its training, validation and test parts."""

import re
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from grukit.errors import ArgumentError, DataError
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.settings import Settings, Source

Part = TypeVar("Part")

PART_NAMES = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("valid", "validation", "val", "dev"), "valid"),
    **dict.fromkeys(("test", "testing", "t10k"), "test"),
}
NO_PART = ""  # the name under which data that belongs to no part is listed
MIN_DISTINCT = 20  # with fewer different inputs than this, the parts are allowed to hold copies of the same input


class Splits(NamedTuple, Generic[Part]):
    """The training, validation and test parts of a task's data, in the form that the task chooses.

    Example:
        Splits(train=x[:800], valid=x[800:900], test=x[900:])
    """

    train: Part
    valid: Part
    test: Part


def split_sizes(
    settings: Settings, total: int, unit: str, held_out: tuple[float, float] = (0.1, 0.1), given: Collection[str] = ()
) -> tuple[int, int, int]:
    """How many of the `total` units (say "rows") of DATA go to training, validation and test.

    `held_out` has the shares of the last two without --split. A part that is `given`, or that --valid or --test
    supplies, gets 0. The sizes add up to less than `total` only where --split says so.
    """
    valid = 0 if settings.valid or "valid" in given else held_out[0]
    test = 0 if settings.test or "test" in given else held_out[1]
    split = settings.split or (1 - valid - test, valid, test)
    if sum(split) > 1 + 1e-9:
        train, valid, test = (int(part) for part in split)
    else:
        valid, test = (max(1, round(total * share)) if share else 0 for share in split[1:])
        train = round(total * sum(split)) - valid - test
    if train < 1:
        raise DataError(f"{settings.data} has {total:,} {unit}: too few to train, validate and test on")
    if (used := train + valid + test) > total:
        hint = ". For percentages, write fractions such as 0.8,0.1,0.1" * (used == 100)
        raise ArgumentError(f"--split asks for {used:,} {unit}, but {settings.data} has {total:,}{hint}")
    if used < total:
        tell_user(f"--split uses {used:,} of the {total:,} {unit} of {settings.data}, and trains on {train:,}.")
    return train, valid, test


def part_named(name: str) -> str:
    """The part that a name such as `train`, `dev.csv` or `testdata` stands for, or NO_PART."""
    word = re.sub(r"[-.]images[-.]idx.*|\..*", "", name.casefold())
    return PART_NAMES.get(word.removesuffix("data").removesuffix("set").strip("_- "), NO_PART)


def part_in_name(name: str) -> str:
    """The part that one word of a name such as `Coffee_TRAIN.tsv` or `wiki.valid.txt` stands for, or NO_PART."""
    parts = {PART_NAMES[word] for word in re.findall("[a-z]+", name.casefold()) if word in PART_NAMES}
    return parts.pop() if len(parts) == 1 else NO_PART


def read_part(path: Source, read: Callable[[Source], Mapping[str, Part]], part: str) -> Part:
    """Read all of a file or folder or, if it brings its own split, only this part."""
    parts = read(path)
    if len(parts) == 1:
        return next(iter(parts.values()))
    if part not in parts:
        raise DataError(f"{path} has the parts {first_few(parts)} and no {part!r} part. Give one of them on its own.")
    tell_user(f"{path}: took its {part} part.")
    return parts[part]


def given_parts(
    settings: Settings, own: Mapping[str, Part], read: Callable[[Source], Mapping[str, Part]]
) -> tuple[Part, dict[str, Part]]:
    """The data that is to be divided, and the parts that DATA's `own` split, --valid or --test has set apart."""
    parts = {name: part for name, part in own.items() if name != "train"}
    if parts and settings.split:
        tell_user(f"{settings.data}: --split divides its training part, and its other parts are unused.")
        parts = {}
    return own["train"], parts | {name: read_part(file, read, name) for name, file in settings.given_files.items()}


def report_overlap(source: str, shared: int, total: int, unit: str) -> None:
    """Tell the user how much is left out of training because the validation or test part has it too."""
    if shared == total:
        raise DataError(f"every {unit} of {source} is also in --valid or --test, so none can train.")
    if shared:
        tell_user(f"{source}: left out {shared:,} {unit}(s) that the validation or test part also has.")


def stratified(
    inputs: Sequence[Hashable], strata: Sequence[str], sizes: tuple[int, int, int], by_id: bool = False
) -> list[np.ndarray]:
    """The rows of each part. Copies of an input, or the rows of one id, stay together.

    The held-out parts come from the end of one fixed order, so they stay the same when training takes fewer rows.
    """
    numbers: dict[Hashable, int] = {}
    groups = np.array([numbers.setdefault(item, len(numbers)) for item in inputs])
    if len(numbers) < min(MIN_DISTINCT, len(inputs)) and not by_id:
        tell_user(
            f"there are only {len(numbers)} different inputs, so the test has copies of those that are trained on."
        )
        groups = np.arange(len(inputs))
    first_rows = np.unique(groups, return_index=True)[1]
    rng = np.random.default_rng(0)
    members: dict[str, list[int]] = {}
    for group in rng.permutation(len(first_rows)):
        members.setdefault(strata[first_rows[group]], []).append(group)
    position = np.empty(len(first_rows))
    for stratum in members.values():  # each stratum is spread evenly over the order
        position[stratum] = np.arange(len(stratum)) / len(stratum)
    order, count = np.argsort(position, kind="stable"), len(first_rows)
    train, valid, test = (max(1, round(size * count / len(inputs))) if size else 0 for size in sizes)
    held_out = max(0, count - valid - test)
    chosen = (
        order[: held_out if sum(sizes) == len(inputs) else min(train, held_out)],
        *np.split(order[held_out:], [valid]),
    )
    return [np.flatnonzero(np.isin(groups, part)) for part in chosen]
