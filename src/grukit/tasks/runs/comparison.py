"""Comparing cells on the same data, at equal parameter counts and over several seeds."""

import bisect
import itertools
import math
import os
import statistics
import tempfile
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

import grukit
from grukit.errors import ArgumentError, DivergenceError, RunError
from grukit.extras import needs
from grukit.tasks import run_folder
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.tables.writing import csv_text
from grukit.tasks.layers import TORCH_GRU, check_cell, count_parameters, recurrent
from grukit.tasks.processes import Processes
from grukit.tasks.run_folder import RunRecord
from grukit.tasks.runs.outputs import check_run_folder, refuse_links, refuse_replacing
from grukit.tasks.runs.training import PreparedTask, memory_advice, train_prepared
from grukit.tasks.settings import MAX_HIDDEN, PathLike, Settings, given_options
from grukit.tasks.task import Task
from grukit.tasks.trainer import Trainer

TABLE, PLOT = "comparison.csv", "comparison.png"
TIMED_STEPS = 100


@dataclass
class CellResult:
    """One cell's results in a `Comparison`.

    Attributes:
        cell: The cell's name.
        hidden, parameters: The hidden size that it was given, and the parameter count of its whole model.
        valid, test, seconds: The scores and the training time of each seed that did not diverge.
        diverged: The number of seeds that diverged.
        step_microseconds: The time of one streaming step through its recurrent layers.

    Example:
        print(comparison.entries[0].summary()["test"])
    """

    cell: str
    hidden: int
    parameters: int
    valid: list[float] = field(default_factory=list)
    test: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    diverged: int = 0
    step_microseconds: float = math.nan

    def summary(self) -> dict[str, Any]:
        """The cell's row of comparison.csv: means over the seeds, and the test score's sample standard deviation.

        If any seed diverged, the scores are NaN, because a mean of the other seeds would flatter the cell.
        """
        valid, test = ([], []) if self.diverged else (self.valid, self.test)
        columns = {"valid": valid, "test": test, "seconds": self.seconds}
        means = {name: statistics.fmean(values or [math.nan]) for name, values in columns.items()}
        spread = statistics.stdev(test) if len(test) > 1 else math.nan
        return vars(self) | means | {"test_spread": spread, "seeds": len(self.test) + self.diverged}


@dataclass
class Comparison:
    """What `compare` returns.

    Attributes:
        path: The folder with the runs, comparison.csv and comparison.png.
        metric: The name of the score, such as "accuracy".
        baseline_name, baseline: The trivial predictor, and its score on the test part.
        entries: A `CellResult` for each cell, in the order in which the cells were given.

    Example:
        print(comparison.baseline, {entry.cell: entry.test for entry in comparison.entries})
    """

    path: Path
    metric: str
    baseline_name: str
    baseline: float
    entries: list[CellResult]


def compare(
    task: str,
    data: PathLike,
    cells: Sequence[str] = ("gru", "mgu", "lstm"),
    seeds: int = 3,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    on_progress: Callable[..., None] | None = None,
    **options: Any,
) -> Comparison:
    """Train several cells on the same data, at equal parameter counts and over several seeds, as `grukit compare` does.

    Args:
        task, data, resume, overwrite, device: As for `train`.
        cells: The names of the cells.
        seeds: The number of runs of each cell.
        out: The folder for the runs, the table and the plot. The default is a new folder under runs/.
        on_progress: A function that is called after every step with the run's `Progress`, and its name as `name=`.
        **options: The fields of `Settings`, apart from `cell`. `hidden` is the size of the first cell. Each other cell
            gets the size at which its model is nearest to the first in parameters.

    Returns:
        A `Comparison`. A run that diverges raises no error, but leaves its cell without a mean score.

    Example:
        comparison = tasks.compare("music", "chorales.json", ["gru", "lstm"], seeds=2, hidden=46)
        print([entry.summary() for entry in comparison.entries])
    """
    with needs("tasks", "Plotting"):
        from grukit.tasks.plots import plot_comparison

    cells = list(dict.fromkeys(map(check_cell, cells.split(",") if isinstance(cells, str) else cells)))
    if not cells or seeds < 1:
        raise ArgumentError("a comparison needs at least one cell and one seed")
    if resume and out is None:
        raise ArgumentError("--resume needs the --out folder of the comparison to carry on")
    processes = Processes(device)
    if "cell" in (asked := given_options(Settings, options)):
        raise ArgumentError("a comparison takes `cells`, and no `cell`")
    settings = Settings(task, data, cell=cells[0], **asked)  # type: ignore[arg-type]
    path = processes.run_in_first(partial(_fresh_folder, task)) if out is None else Path(out)
    runs = {
        (cell, seed): path / f"{cell}-seed{seed}"
        for cell in cells
        for seed in range(settings.seed, settings.seed + seeds)
    }
    resumed = processes.run_in_first(partial(_check_folder, path, list(runs.values()), settings, resume, overwrite))

    prepared = PreparedTask.of(settings, processes, resumed)
    first = prepared.task
    entries = {cell: CellResult(cell, *_matching_size(first, cell)) for cell in cells}
    for (cell, seed), run_path in runs.items():
        entry = entries[cell]
        variant = replace(prepared, task=_variant(first, cell=cell, hidden=entry.hidden, seed=seed))
        show = partial(on_progress, name=run_path.name) if on_progress else None
        try:
            if seed == settings.seed:
                _warm_up(variant, processes)
            run = train_prepared(variant, run_path, processes, resume, overwrite, show)
            if not math.isfinite(run.metrics["valid"][first.metric] + run.metrics["test"][first.metric]):
                raise DivergenceError(f"its final {first.metric} is not finite.")
        except DivergenceError as error:
            tell_user(f"{run_path.name} diverged, so {cell} gets no mean score: {error}")
            entry.diverged += 1
            continue
        entry.valid.append(run.metrics["valid"][first.metric])
        entry.test.append(run.metrics["test"][first.metric])
        entry.seconds.append(run.metrics["seconds"])
        if math.isnan(entry.step_microseconds):
            entry.step_microseconds = processes.run_in_first(partial(step_microseconds, cell, run.model))

    def write_results() -> None:
        summaries = [entry.summary() for entry in entries.values()]
        run_folder.write(path / TABLE, csv_text(pd.DataFrame(summaries)))
        plot_comparison(path / PLOT, summaries, [entry.test for entry in entries.values()], first.metric)

    processes.run_in_first(write_results)
    baseline = first.baseline(prepared.splits.test)[first.metric]
    return Comparison(path, first.metric, first.baseline_name, float(baseline), list(entries.values()))


def step_microseconds(cell: str, model: torch.nn.Module) -> float:
    """The time of `Stream.step` at batch 1, summed over the model's recurrent layers, each in one direction."""
    stacks: list[Any] = [
        module for module in model.modules() if hasattr(module, "num_layers") and hasattr(module, "step")
    ]
    scratch_folder = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)  # Windows keeps a file that is in use
    with scratch_folder as scratch, torch.random.fork_rng(devices=[]), torch.no_grad():
        total = 0.0
        for number, stack in enumerate(stacks):
            layer = recurrent(cell, stack.input_size, stack.hidden_size, stack.num_layers).eval()
            frame = np.full(layer.input_size, 0.1, np.float32)
            if cell == TORCH_GRU:
                step = partial(layer.step, torch.from_numpy(frame)[None])
            else:
                grukit.save(layer, file := Path(scratch, f"{number}.safetensors"))
                step = partial(grukit.load(file).stream().step, frame)
            total += statistics.median(timeit.repeat(step, repeat=9, number=TIMED_STEPS)) / TIMED_STEPS
    return total * 1e6


def _variant(task: Task, **changes: Any) -> Task:
    return type(task)(replace(task.settings, **changes), task.fitted, task.device, task.run_format)


def _warm_up(prepared: PreparedTask, processes: Processes) -> None:
    """Train and validate a spare model for a step, so that compiling a cell's kernels is not timed as training."""
    with memory_advice(), torch.random.fork_rng(devices=[]):
        Trainer(_variant(prepared.task, minutes=1e-12), prepared.splits, processes).fit()


def _matching_size(task: Task, cell: str) -> tuple[int, int]:
    """The hidden size at which a model with this cell is nearest in parameters to the task's, and its count."""

    @cache
    def parameters(hidden: int, cell: str = cell) -> int:
        with torch.random.fork_rng(devices=[]):
            return count_parameters(_variant(task, cell=cell, hidden=hidden).build())

    upper = task.settings.hidden
    wanted = parameters(upper, task.settings.cell)
    while upper < MAX_HIDDEN and parameters(upper) < wanted:
        upper = min(MAX_HIDDEN, 2 * upper)
    above = 1 + bisect.bisect_left(range(1, upper), wanted, key=parameters)
    hidden = min(above, max(1, above - 1), key=lambda size: abs(parameters(size) - wanted))
    return hidden, parameters(hidden)


def _fresh_folder(task: str) -> Path:
    paths = (Path("runs", f"compare-{task}-{number}") for number in itertools.count(1))
    return next(path for path in paths if not os.path.lexists(path))


def _check_folder(path: Path, runs: list[Path], settings: Settings, resume: bool, overwrite: bool) -> RunRecord | None:
    """Refuse at the start what would otherwise be refused after hours. Returns the record of a run to resume."""
    if path.exists() and not path.is_dir():
        raise RunError(f"{path} is a file, and a comparison is a folder. Choose another --out.")
    results = [path / TABLE, path / PLOT]
    refuse_links(results)
    refuse_replacing(results, map(Path, settings.paths.values()), "the data to train on")
    if present := [file for file in results if file.exists()]:
        if not _is_comparison_table(path / TABLE):  # the table is written first, so our plot is never there alone
            raise RunError(f"{present[0]} is not from a comparison, which would replace it. Choose another --out.")
        if not (resume or overwrite):
            raise FileExistsError(
                f"{path} already holds a comparison. Add --resume or --overwrite, or choose another --out."
            )
    records = [check_run_folder(run, settings, resume, overwrite) for run in runs]
    return next(filter(None, records), None)


def _is_comparison_table(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.readline(1000).startswith(",".join(item.name for item in fields(CellResult)).encode("ascii"))
