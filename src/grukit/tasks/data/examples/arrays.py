"""Sequences from .npy, .npz and IDX files, from the UEA archive's .ts files, and from memory. None is unpickled."""

import gzip
import re
import zlib
from dataclasses import replace
from pathlib import Path
from tokenize import TokenError
from typing import Any
from zipfile import BadZipFile

import numpy as np
import pandas as pd

from grukit.errors import DataError
from grukit.tasks.data.examples.examples import Examples
from grukit.tasks.data.messages import first_few
from grukit.tasks.data.sources import read_text
from grukit.tasks.data.splits import PART_NAMES
from grukit.tasks.data.tables.table import as_text
from grukit.tasks.settings import InMemory

IDX_NAME = re.compile(r"idx\d-\w+(\.gz)?$", re.IGNORECASE)
IDX_TYPES = {0x08: "u1", 0x09: "i1", 0x0B: ">i2", 0x0C: ">i4", 0x0D: ">f4", 0x0E: ">f8"}
KEYS = {
    "values": ("x", "inputs", "data", "images", "features", "sequences"),
    "labels": ("y", "labels", "label", "targets", "target"),
    "lengths": ("lengths",),
}


def is_arrays(path: Path) -> bool:
    return path.suffix.lower() in (".npy", ".npz", ".ts") or bool(IDX_NAME.search(path.name))


def idx_labels_path(path: Path) -> Path | None:
    """The file of labels beside a file of IDX images, if there is one."""
    labels = path.with_name(path.name.replace("images", "labels").replace("idx3", "idx1"))
    return labels if IDX_NAME.search(path.name) and labels != path and labels.exists() else None


def _load(path: Path) -> dict[str, np.ndarray]:
    """A file's arrays by lower-case name. IDX images come with the file of labels beside them."""
    try:
        if IDX_NAME.search(path.name):
            labels = idx_labels_path(path)
            return {"x": _idx(path)} | ({"y": _idx(labels)} if labels else {})
        with path.open("rb") as file:
            loaded = np.load(file, allow_pickle=False)
            return {"x": loaded} if isinstance(loaded, np.ndarray) else {key.lower(): loaded[key] for key in loaded}
    except (ValueError, EOFError, BadZipFile, gzip.BadGzipFile, zlib.error, TokenError) as error:
        if "pickle" in str(error):
            raise DataError(
                f"{path} does not hold plain arrays, and Python objects are never loaded. Save it with numpy.savez, "
                "with sequences padded to one length and their true lengths in 'lengths'."
            ) from error
        raise DataError(f"{path} is damaged: {error}.") from error


def array_parts(path: Path, target: str, encoding: str | None) -> dict[str, Examples]:
    """Read the arrays called x and y, or x_train, y_train, x_test and so on. `target` is as in `ColumnReader`."""
    if path.suffix.lower() == ".ts":
        return {"train": _ts_file(path, target, encoding)}
    parts, labels = _parts(_load(path), str(path), target), idx_labels_path(path)
    return {name: replace(part, referenced_files=[labels] if labels else []) for name, part in parts.items()}


def memory_parts(data: InMemory, target: str) -> dict[str, Examples]:
    """Read a pair of inputs and labels, a dict of arrays with the names that a file would have, or inputs alone."""
    content = data.content
    if isinstance(content, tuple) and all(isinstance(item, str) for item in content):
        content = list(content)
    if isinstance(content, tuple) and len(content) != 2:
        raise DataError(f"{data} is a tuple of {len(content)}. Give a pair (x, y), or the inputs as a list.")
    if not isinstance(content, dict):
        content = dict(zip("xy", content, strict=True)) if isinstance(content, tuple) else {"x": content}
    return _parts({str(key).lower(): value for key, value in content.items()}, str(data), target)


def _parts(named: dict[str, Any], source: str, target: str) -> dict[str, Examples]:
    groups: dict[str, dict[str, Any]] = {"train": {}}
    for key, array in named.items():
        words = key.split("_")
        part = next((PART_NAMES[word] for word in words if word in PART_NAMES), "train")
        groups.setdefault(part, {})["_".join(word for word in words if word not in PART_NAMES)] = array
    if len(groups) == 2 and not groups["train"]:
        groups = {"train": groups.popitem()[1]}
    return {
        part: named_examples(arrays, f"{source} ({part})" if len(groups) > 1 else source, target)
        for part, arrays in groups.items()
    }


def named_examples(arrays: dict[str, Any], source: str, target: str) -> Examples:
    """Find the sequences, labels and lengths among the arrays by the names in KEYS, and check them."""
    values, labels, lengths = (next((arrays[key] for key in keys if key in arrays), None) for keys in KEYS.values())
    if values is None:
        raise DataError(f"{source} holds {', '.join(arrays) or 'nothing'}: call the sequences x and the labels y.")
    index = values.index if isinstance(values, pd.Series | pd.DataFrame) else None
    if index is not None and isinstance(labels, pd.Series | pd.DataFrame) and _is_reordered(index, labels.index):
        raise DataError(
            f"{source}: x and y have the same index in different orders. To pair them by index, give y.loc[x.index]. "
            "To pair them by position, give y.to_numpy()."
        )
    columns, values = _column_names(values, source), _items(values, source, "x")
    inputs: list[Any]
    if any(isinstance(item, str) for item in values):
        kind, inputs = "text", [as_text(item) for item in values]
    elif all(np.ndim(item) == 1 and len(item) and isinstance(next(iter(item)), str) for item in values):
        kind, inputs = "text", [tuple(map(as_text, item)) for item in values]
        inputs = [item[0] for item in inputs] if isinstance(values, np.ndarray) and values.shape[1:] == (1,) else inputs
    else:
        kind, inputs = "array", _sequences(values, lengths, source)
    labels = None if labels is None else _labels(_items(labels, source, "y"), inputs, source, target)
    return Examples(source, kind, inputs, labels, index=index, columns=columns)  # type: ignore[arg-type]


def _is_reordered(first: pd.Index, second: pd.Index) -> bool:
    return len(first) == len(second) and not first.equals(second) and {*first} == {*second}


def _column_names(values: Any, source: str) -> list[str] | None:
    """The columns of a frame with an example in each row, or those of a frame for each example, which must agree."""
    frames = values if isinstance(values, list | tuple | pd.Series) else [values]
    named = {n: [*map(str, frame.columns)] for n, frame in enumerate(frames) if isinstance(frame, pd.DataFrame)}
    first = next(iter(named.values()), None)
    for number in [number for number, names in named.items() if names != first][:1]:
        raise DataError(
            f"{source}: x[{number}] has the columns {first_few(named[number])}, and those before it "
            f"{first_few(first or ())}. Give all of them the same columns, in one order."
        )
    return first


def _as_array(values: Any) -> np.ndarray:
    """An array with NaN for every kind of missing number: a masked one, or the NA of pandas."""
    if isinstance(values, pd.DataFrame | pd.Series) and values.isna().to_numpy().any():
        return values.to_numpy(object, na_value=np.nan)
    if np.ma.is_masked(values):
        return values.astype(float if values.dtype.kind in "buif" else object).filled(np.nan)
    return np.asarray(values)


def _items(values: Any, source: str, name: str) -> Any:
    """An array or a list, whose first axis is the examples."""
    if not isinstance(values, list | tuple):
        values = _as_array(values)
    if (isinstance(values, np.ndarray) and not values.ndim) or not len(values):
        raise DataError(f"{source}: {name} holds no examples. Give an array or a list.")
    return values


def _sequences(values: Any, lengths: Any, source: str) -> list[np.ndarray]:
    """Each example as (steps, features). Steps at its end that are all NaN are padding."""
    sequences = []
    for number, item in enumerate(values):
        try:
            item = _as_array(item)
            item = item.astype(float) if item.dtype == object else item
        except (ValueError, TypeError):
            item = np.array(None)
        if item.ndim not in (1, 2) or not item.size or item.dtype.kind not in "buif":
            shape = (len(values), *item.shape)
            raise DataError(
                f"{source}: the sequences must be numbers shaped (examples, steps, features) or (examples, steps), "
                f"but x[{number}] makes them {item.dtype} shaped {shape}."
            )
        sequences.append(item.reshape(len(item), -1))
        if (features := sequences[-1].shape[1]) != sequences[0].shape[1]:
            raise DataError(f"{source}: x[{number}] has {features} features a step, and x[0] {sequences[0].shape[1]}.")
    if lengths is not None:
        steps, lengths = max(map(len, sequences)), np.asarray(lengths)
        if lengths.shape != (len(sequences),) or not np.isin(lengths, np.arange(1, steps + 1)).all():
            raise DataError(f"{source}: 'lengths' must hold {len(sequences)} whole numbers from 1 to {steps}.")
        sequences = [item[:end] for item, end in zip(sequences, lengths.astype(int), strict=True)]
    for number, item in enumerate(sequences):
        if item.dtype.kind == "f" and not np.isfinite(item).all():
            for step, _ in np.argwhere(np.isinf(item))[:1]:
                raise DataError(f"{source}: x[{number}, {step}] is not finite. Put NaN where a value is missing.")
            sequences[number] = without_padding(item)
    return sequences


def without_padding(sequence: np.ndarray) -> np.ndarray:
    return sequence[: np.flatnonzero(~np.isnan(sequence).all(axis=1)).max(initial=0) + 1]


def _labels(labels: Any, inputs: list[Any], source: str, target: str) -> list[Any]:
    count, labels = len(inputs), labels[:, :, 0] if getattr(labels, "shape", ())[2:] == (1,) else labels
    if len(labels) == count and (target == "tags" or (target == "number" and max(map(np.size, labels)) > 1)):
        for number, (item, steps) in enumerate(zip(inputs, labels, strict=True)):
            if isinstance(item, str) or np.ndim(steps) != 1 or len(steps) < len(item):
                raise DataError(
                    f"{source}: y[{number}] must have a label for each step of x[{number}], which must be a sequence "
                    "of numbers or a list of tokens."
                )
        return [_values(steps[: len(item)], source, target) for item, steps in zip(inputs, labels, strict=True)]
    if len({np.shape(label) for label in labels}) > 1:
        raise DataError(f"{source}: y has several labels for some examples. For a class at each step, train tag.")
    labels = np.asarray(labels, object if isinstance(labels, list | tuple) else None)
    if labels.ndim == 2 and labels.shape[1] > 1 and np.isin(labels, (0, 1)).all() and (labels.sum(1) == 1).all():
        labels = labels.argmax(axis=1)  # one-hot
    if labels.shape not in ((count,), (count, 1)):
        raise DataError(f"{source}: {count} sequences need {count} labels, but y is shaped {labels.shape}.")
    values = _values(labels.ravel(), source, target)
    for row in np.flatnonzero(pd.isna(values) | (values == ""))[:1]:
        raise DataError(f"{source}: y[{row}] is missing. Leave that example out.")
    return values.tolist()


def _values(labels: Any, source: str, target: str) -> np.ndarray:
    """Labels as numbers or as texts."""
    if target == "number":
        numbers = pd.to_numeric(pd.Series(list(labels)), errors="coerce").to_numpy(float, na_value=np.nan)
        for row in np.flatnonzero(~np.isfinite(numbers) & pd.notna(list(labels)))[:1]:
            raise DataError(f"{source}: y holds {list(labels)[row]!r}, which is no finite number.")
        return numbers
    for row, label in enumerate(labels := pd.Series(list(labels)).tolist()):
        if isinstance(label, float) and not (label.is_integer() or np.isnan(label)):
            raise DataError(f"{source}: y[{row}] is {label}, but a class is a whole number or a text. Train regress.")
    return np.array(
        [as_text(label.decode("latin-1") if isinstance(label, bytes) else label) for label in labels], object
    )


def _ts_file(path: Path, target: str, encoding: str | None) -> Examples:
    """A line for each example, with commas between steps, colons between features, and the label last."""
    lines = [(n, text) for n, line in enumerate(read_text(path, encoding).split("\n"), 1) if (text := line.strip())]
    tags = {words[0]: words[1:] for _, line in lines if line.startswith("@") and (words := line.lower().split())}
    data = [(number, line) for number, line in lines if not line.startswith(("@", "#", "%"))]
    if "@data" not in tags or not data:
        raise DataError(f"{path} is not a .ts file of time series: it has no line @data with examples below it.")
    labelled, stamped = (
        any(tags.get(tag, [])[:1] == ["true"] for tag in group)
        for group in (("@classlabel", "@targetlabel"), ("@timestamps",))
    )
    sequences, times, labels = [], [], []
    for number, line in data:
        if labelled:
            line, _, label = line.rpartition(":")
            labels.append(label.strip())
        try:
            frame = pd.concat(
                [_ts_feature(text, stamped) for text in re.split(r"(?<=\))\s*:" if stamped else ":", line)],
                axis=1,
                sort=True,
            )
        except (ValueError, pd.errors.InvalidIndexError) as error:
            raise DataError(f"{path}, line {number}: a value cannot be read ({str(error)[:80]}).") from error
        sequences.append(frame.to_numpy())
        times.append(frame.index.to_numpy(float))
    examples = named_examples({"x": sequences, "y": labels if labelled else None}, str(path), target)
    return replace(
        examples, times=[at[: len(item)] for at, item in zip(times, examples.inputs, strict=True)] if stamped else None
    )


def _ts_feature(text: str, stamped: bool) -> pd.Series:
    text = text.replace("?", "nan")
    if not stamped:
        return pd.Series(np.array(text.split(","), float))
    stamps, values = zip(*re.findall(r"\(([^,()]*),([^,()]*)\)", text), strict=True)
    if re.fullmatch(r"[\d. ]+", stamps[0]):
        return pd.Series(np.array(values, float), np.array(stamps, float))
    dates = pd.to_datetime(list(stamps), format="ISO8601", utc=True)
    return pd.Series(np.array(values, float), (dates - pd.Timestamp(0, tz="UTC")).total_seconds())


def _idx(path: Path) -> np.ndarray:
    content = gzip.decompress(path.read_bytes()) if path.suffix.lower() == ".gz" else path.read_bytes()
    if len(content) < 4 or content[:2] != b"\0\0" or content[2] not in IDX_TYPES:
        raise DataError(f"{path.name} does not start as an IDX file does")
    shape = np.frombuffer(content, ">u4", content[3], offset=4)
    return np.frombuffer(content, IDX_TYPES[content[2]], offset=4 + shape.nbytes).reshape(shape)
