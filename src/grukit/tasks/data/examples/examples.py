"""Examples in the one form that every reader gives."""

from collections.abc import Sequence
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
    keys: pd.DataFrame | None = None  # for each row of a long table, its id and its time; for a frame, its index too
    rows: Sequence[np.ndarray] | None = None  # the positions in `keys` of each input's steps
    id_columns: Sequence[str] = ()

    def take(self, chosen: Sequence[int] | np.ndarray) -> "Examples":
        present = {name: items for name in _BY_EXAMPLE if (items := getattr(self, name)) is not None}
        changes: Any = {name: [items[row] for row in chosen] for name, items in present.items()}
        return replace(self, **changes)

    def cut(self, spans: Sequence[tuple[int, slice]]) -> "Examples":
        """New examples, each a span of the steps of one of these. Their labels must be by step."""
        present = {name: items for name in _BY_EXAMPLE if (items := getattr(self, name)) is not None}
        changes: Any = {name: [items[row][span] for row, span in spans] for name, items in present.items()}
        return replace(self, **changes)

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
        lengths = [len(item) for item in self.inputs] if by_step else []
        if self.keys is not None and self.rows is not None:
            rows = np.concatenate(self.rows) if by_step else np.array([steps[0] for steps in self.rows])
            keys = self.keys.iloc[rows] if by_step or not self.id_columns else self.keys[self.id_columns].iloc[rows]
            if not (by_step or self.id_columns):
                keys = keys.assign(input=self.names)
        elif by_step:
            steps = np.concatenate([np.arange(length) for length in lengths])
            keys = pd.DataFrame({"input": np.repeat(np.arange(len(lengths)), lengths), "step": steps})
        else:
            keys = pd.DataFrame({"input": self.names})
        keys = keys.rename(columns={name: f"{name}_given" for name in columns})
        table = pd.concat([keys.reset_index(drop=True), pd.DataFrame(columns)], axis=1)
        if self.rows is None or (self.id_columns and not by_step):
            return table
        return table.set_axis(keys.index).iloc[rows.argsort()]


_BY_EXAMPLE = ("inputs", "labels", "times", "rows")
