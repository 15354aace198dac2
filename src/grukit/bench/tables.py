"""What a table of the benchmark is made of: its cases, its columns and the ratios that it shows."""

import math
import random
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, NamedTuple

from grukit.bench.cases import Case, Job, Shape
from grukit.bench.model_cases import ModelCase
from grukit.bench.peers import ROOFLINE

MEDIUM = [Shape(100, 16, 32, 64), Shape(100, 32, 64, 128)]
LARGE = [Shape(100, 64, 256, 256), Shape(50, 64, 512, 512)]
SHAPES: dict[Job, list[Shape]] = {
    "train": [
        *(Shape(1024, 32, 1, 64), Shape(500, 32, 114, 96), Shape(128, 8, 88, 46), *MEDIUM),
        *(Shape(1000, 1, 8, 32), Shape(200, 1, 64, 128), *LARGE),
    ],
    "sequence": [
        *(Shape(2048, 1, 1, 64), Shape(29, 1, 13, 20), Shape(60, 1, 9, 64), Shape(33, 1, 8, 4, 2)),
        *(Shape(1000, 1, 256, 256), Shape(500, 1, 400, 400), *MEDIUM, *LARGE),
    ],
    "step": [
        *(Shape(1, 1, 8, 16), Shape(1, 1, 24, 48), Shape(1, 1, 1, 64), Shape(1, 1, 114, 96)),
        *(Shape(1, 1, 256, 256), Shape(1, 1, 400, 400), Shape(1, 33, 8, 8)),
    ],
}
SHAPES_PER_CELL = 2  # each pair of a cell and a shape compiles its own kernels


class Column(NamedTuple):
    peer: str
    change: Callable[[Any], Any] = lambda case: case


def varied(peer: str, **changes: Any) -> Column:
    return Column(peer, partial(replace, **changes))


class Figure(NamedTuple):
    """The smallest of the columns in `numerators`, divided by the column `denominator` if there is one."""

    title: str
    numerators: tuple[str, ...]
    denominator: str | None = "grukit"
    is_cost: bool = False  # less is better
    where: Callable[[Any], bool] = lambda case: True

    @property
    def is_speedup(self) -> bool:
        return not self.is_cost and ROOFLINE not in self.numerators


def cost(column: str, denominator: str | None) -> Figure:
    title = f"{column} ÷ {denominator}" if denominator else column
    return Figure(title, (column,), denominator, is_cost=True)


@dataclass(frozen=True)
class Section:
    title: str
    jobs: tuple[Job, ...]
    columns: Mapping[str, Column]
    figures: Sequence[Figure]
    shapes: Sequence[Shape] | None = None  # instead of each job's usual ones
    where: Callable[[Shape], bool] = lambda shape: True
    cells: Sequence[str] = ("gru",)
    method: Literal["time", "memory", "first call"] = "time"
    tails: bool = False  # whether the 99.9th percentile is shown too
    whole_models: bool = False  # whether the rows come from `model_cases`, and not from `cases`
    worst_first: bool = False  # whether the rows are sorted by the first figure, and show only their fastest peer

    def entries(self, case: Case | ModelCase) -> dict[str, tuple[str, Case | ModelCase]]:
        """For each column: its peer, and its variant of the case."""
        return {name: (column.peer, column.change(case)) for name, column in self.columns.items()}

    def label(self, case: Case | ModelCase) -> str:
        cell = [case.cell] if isinstance(case, Case) and len(self.cells) > 1 else []
        return " ".join([*cell, *[case.job] * (len(self.jobs) > 1), case.label])

    def cases(
        self, given: Sequence[Shape] = (), drawn: int = 0, only: Sequence[str] = (), **settings: Any
    ) -> Iterator[Case]:
        """The cases at the given and the drawn shapes, or else at the section's own, which many cells take in turn.

        `only` picks some of the section's cells, and each of those then has all the shapes.
        """
        cells = only if only and len(self.cells) > 2 else self.cells
        rotates = len(cells) > 2 and not only
        for job in self.jobs:
            own = [shape for shape in self.shapes or SHAPES[job] if self.where(shape)]
            chosen = [*given, *draw(job, drawn, settings.get("seed", 0), self.where)]
            for index, cell in enumerate(cells):
                turns = range(index * SHAPES_PER_CELL, (index + 1) * SHAPES_PER_CELL)
                for shape in chosen or ([own[turn % len(own)] for turn in turns] if rotates else own):
                    yield Case(job, shape._replace(time=1) if job == "step" else shape, cell, **settings)


def draw(job: Job, count: int, seed: int, where: Callable[[Shape], bool]) -> list[Shape]:
    """Sizes that are uniform in their logarithm, with no more work in a call than the largest listed shape has."""
    source, shapes = random.Random(f"{job} {seed}"), list[Shape]()

    def size(lowest: int, highest: int) -> int:
        return round(math.exp(source.uniform(math.log(lowest), math.log(highest))))

    def work(shape: Shape) -> int:
        return shape.time * shape.batch * shape.hidden * (shape.input + shape.hidden)

    while len(shapes) < count:
        alone = source.random() < {"train": 0.2, "sequence": 0.5, "step": 0.8}[job]
        shape = Shape(size(20, 1000), 1 if alone else size(2, 96), size(1, 512), size(4, 600))
        if where(shape) and work(shape) <= work(LARGE[-1]):
            shapes.append(shape)
    return shapes
