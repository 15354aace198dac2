"""Examples in the one form that every reader gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, Literal

import numpy as np
import pandas as pd

from grukit.errors import DataError
from grukit.tasks.data.sources import display_path

Kind = Literal["text", "audio", "array"]


@dataclass(frozen=True)
class Examples:
    """Inputs, with a label for each or for each of their steps. A step without a label has "" or NaN."""

    source: str
    kind: Kind
    inputs: Sequence[Any]  # texts or tuples of tokens; Recordings; or arrays of (steps, features), NaN where missing
    labels: Sequence[Any] | None  # texts or numbers, or an array of those for each input
    referenced_files: Sequence[Path] = ()  # what the source refers to: a table's recordings, or IDX labels
    times: Sequence[np.ndarray] | None = None  # of each input's steps, in seconds or in the table's own unit
    keys: pd.DataFrame | None = None  # for each row of a long table, its id and its time, under the frame's index
    rows: Sequence[np.ndarray] | None = None  # the positions in `keys` of each input's steps
    id_columns: Sequence[str] = ()
    groups: Sequence[int] | None = None  # where each row is an example: the number of its --id
    index: pd.Index | None = None  # where each row of a frame is an example: the frame's index
    columns: list[str] | None = None  # where the inputs were given as frames: their columns

    def take(self, chosen: Sequence[int] | np.ndarray) -> "Examples":
        return self._rebuilt(lambda items: [items[row] for row in chosen])

    def cut(self, spans: Sequence[tuple[int, slice]]) -> "Examples":
        """New examples, each a span of the steps of one of these. Their labels must be by step."""
        return self._rebuilt(lambda items: [items[row][span] for row, span in spans])

    def _rebuilt(self, change: Callable[[Any], Any]) -> "Examples":
        present = {name: items for name in _BY_EXAMPLE if (items := getattr(self, name)) is not None}
        return replace(self, index=None, **{name: change(items) for name, items in present.items()})

    @property
    def names(self) -> Sequence[object]:
        """The name of each input in a table of predictions: its text, its path or its number."""
        if self.kind == "array":
            return range(len(self.inputs))
        return [display_path(item.path) for item in self.inputs] if self.kind == "audio" else self.inputs

    @property
    def answers(self) -> Sequence[Any]:
        if self.labels is None:
            raise DataError(
                f"{self.source} has no labels. Put audio or texts in one folder for each label, or list them in a "
                "table; give arrays as (x, y), or as x and y in one .npz file; keep IDX labels beside their images."
            )
        return self.labels

    @property
    def by_step(self) -> bool:
        return isinstance(self.answers[0], np.ndarray)

    def table(self, columns: dict[str, Any], by_step: bool = False) -> pd.DataFrame:
        """Predictions beside what they are of. Those for the rows of a table come in its order, with its index."""
        lengths = np.array([len(item) if by_step else 1 for item in self.inputs])
        owners = np.repeat(np.arange(len(lengths)), lengths)
        if self.keys is not None and self.rows is not None:
            rows = np.concatenate([steps[:length] for steps, length in zip(self.rows, lengths, strict=True)])
            keys = self.keys.iloc[rows] if by_step else self.keys[self.id_columns].iloc[rows].reset_index(drop=True)
        else:
            rows, steps = np.arange(len(owners)), np.concatenate([*map(np.arange, lengths)])
            keys = pd.DataFrame({"input": owners, "step": steps} if by_step else {"input": self.names})
            keys = keys if self.index is None else keys.set_axis(self.index[owners])
        table = keys.rename(columns={name: f"{name}_given" for name in columns}).reset_index(drop=True)
        table = pd.concat([table, pd.DataFrame(columns)], axis=1).set_axis(keys.index)
        return table.iloc[rows.argsort()] if by_step else table


_BY_EXAMPLE = ("inputs", "labels", "times", "rows", "groups")
