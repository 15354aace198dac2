"""Comparing cells on the same data, at equal parameter counts and over several seeds."""

import bisect
import copy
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
from grukit.tasks.builtin import task_class
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.tables.writing import csv_text
from grukit.tasks.layers import TORCH_GRU, check_cell, count_parameters, recurrent
from grukit.tasks.processes import Processes
from grukit.tasks.run_folder import RunRecord
from grukit.tasks.runs.outputs import check_run_folder, refuse_links, refuse_replacing
from grukit.tasks.runs.training import PreparedTask, memory_advice, train_prepared
from grukit.tasks.settings import MAX_HIDDEN, OwnCell, PathLike, Settings, given_options
from grukit.tasks.task import Task
from grukit.tasks.trainer import Trainer

TABLE, PLOT = "comparison.csv", "comparison.png"
BASELINES = ("strong_baseline", "baseline")
TIMED_STEPS = 100


@dataclass
class CellResult:
    """One cell's results. `valid`, `test` and `seconds` have an entry for each seed that did not diverge."""

    cell: str
    hidden: int
    parameters: int
    valid: list[float] = field(default_factory=list)
    test: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    diverged: int = 0
    step_microseconds: float = math.nan

    def summary(self) -> dict[str, Any]:
        """The cell's row of the table: means over the seeds, and the test score's sample standard deviation.

        If any seed diverged, the scores are NaN, because a mean of the other seeds would flatter the cell.
        """
        valid, test = ([], []) if self.diverged else (self.valid, self.test)
        columns = {"valid": valid, "test": test, "seconds": self.seconds}
        means = {name: statistics.fmean(values or [math.nan]) for name, values in columns.items()}
        spread = statistics.stdev(test) if len(test) > 1 else math.nan
        return vars(self) | means | {"test_spread": spread, "seeds": len(self.test) + self.diverged}


def compare(
    task: str,
    data: Any,
    cells: Sequence[Any] = ("gru", "mgu", "lstm"),
    seeds: int = 3,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    on_progress: Callable[..., None] | None = None,
    **options: Any,
) -> pd.DataFrame:
    """Train several cells on the same data, at equal parameter counts and over several seeds, as `grukit compare` does.

    Args:
        task, data, resume, overwrite, device: As for `train`.
        cells: The cells' names, or functions with `@cell`.
        seeds: The number of runs of each cell.
        out: The folder for the runs, the table and the plot. Without it, nothing is written.
        on_progress: A function that is called after every step with the run's `Progress`, and its name as `name=`.
        **options: The fields of `Settings`, apart from `cell`. `hidden` is the size of the first cell. Each other cell
            gets the size at which its model is nearest to the first in parameters. `blend` is off unless it is given.

    Returns:
        A row for each cell, with its `hidden` size and `parameters`; the mean `valid` and `test` scores and training
        `seconds`; `test_spread`; the numbers of `seeds` and of those that `diverged`, which leave it without a score;
        and `step_microseconds`, the time of a streaming step. `attrs` holds the "metric" and, by their names, the
        test scores of the "baselines".

    Example:
        print(tasks.compare("music", "chorales.json", ["gru", "lstm"], seeds=2, hidden=46))
    """
    with needs("tasks", "Plotting"):
        from grukit.tasks.plots import plot_comparison

    given: Sequence[Any] = cells.split(",") if isinstance(cells, str) else cells
    cells = list(dict.fromkeys(map(check_cell, given)))
    if not cells or seeds < 1:
        raise ArgumentError("a comparison needs at least one cell and one seed")
    if resume and out is None:
        raise ArgumentError("--resume needs the --out folder of the comparison to carry on")
    processes = Processes(device)
    if "cell" in (asked := given_options(Settings, options)):
        raise ArgumentError("a comparison takes `cells`, and no `cell`")
    if len({*map(str, cells)}) < len(cells):
        raise ArgumentError(f"two of the cells {', '.join(map(str, cells))} have the same name: rename one")
    settings, path = Settings(task, data, cell=cells[0], **asked), None if out is None else Path(out)
    first_seed, resumed = settings.seed, None
    names = {(cell, seed): f"{cell}-seed{seed}" for cell in cells for seed in range(first_seed, first_seed + seeds)}
    if path:
        folders = [path / name for name in names.values()]
        resumed = processes.run_in_first(partial(_check_folder, path, folders, settings, resume, overwrite))
    if "blend" in task_class(task).options and settings.blend is None and not (resumed and resumed.format == 1):
        settings = replace(settings, blend=False)  # the linear model would hide how the cells differ

    prepared = PreparedTask.of(settings, processes, resumed)
    first = prepared.task
    entries = {cell: CellResult(str(cell), *_matching_size(first, cell)) for cell in cells}
    baselines = {first.baseline_name: float(first.baseline(prepared.splits.test)[first.metric])}
    for (cell, seed), name in names.items():
        entry = entries[cell]
        variant = replace(prepared, task=_variant(first, cell=cell, hidden=entry.hidden, seed=seed))
        show = partial(on_progress, name=name) if on_progress else None
        try:
            if seed == settings.seed:
                _warm_up(variant, processes)
            run = train_prepared(variant, path and path / name, processes, resume, overwrite, show)
            if not math.isfinite(run.metrics["valid"][first.metric] + run.metrics["test"][first.metric]):
                raise DivergenceError(f"its final {first.metric} is not finite.")
        except DivergenceError as error:
            tell_user(f"{name} diverged, so {cell} gets no mean score: {error}")
            entry.diverged += 1
            continue
        baselines = {
            run.metrics[key]["name"]: run.metrics[key]["test"][first.metric] for key in BASELINES if key in run.metrics
        }
        entry.valid.append(run.metrics["valid"][first.metric])
        entry.test.append(run.metrics["test"][first.metric])
        entry.seconds.append(run.metrics["seconds"])
        if math.isnan(entry.step_microseconds):
            entry.step_microseconds = processes.run_in_first(partial(step_microseconds, cell, run.model))

    table = pd.DataFrame(summaries := [entry.summary() for entry in entries.values()])
    table.attrs = {"metric": first.metric, "baselines": baselines}

    def write_results(folder: Path) -> None:
        run_folder.write(folder / TABLE, csv_text(table))
        plot_comparison(folder / PLOT, summaries, [entry.test for entry in entries.values()], first.metric)

    if path:
        processes.run_in_first(partial(write_results, path))
    return table


def step_microseconds(cell: str | OwnCell, model: torch.nn.Module) -> float:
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
    variant = copy.copy(task)  # with all that `prepare` has left in it
    variant.settings, variant.carried = replace(task.settings, **changes), None
    return variant


def _warm_up(prepared: PreparedTask, processes: Processes) -> None:
    """Train and validate a spare model for a step, so that compiling a cell's kernels is not timed as training."""
    with memory_advice(), torch.random.fork_rng(devices=[]):
        Trainer(_variant(prepared.task, minutes=1e-12), prepared.splits, processes).fit(lambda progress: None)


def _matching_size(task: Task, cell: str | OwnCell) -> tuple[int, int]:
    """The hidden size at which a model with this cell is nearest in parameters to the task's, and its count."""

    @cache
    def parameters(hidden: int, cell: str | OwnCell = cell) -> int:
        with torch.random.fork_rng(devices=[]):
            return count_parameters(_variant(task, cell=cell, hidden=hidden).build())

    upper = task.settings.hidden
    wanted = parameters(upper, task.settings.cell)
    while upper < MAX_HIDDEN and parameters(upper) < wanted:
        upper = min(MAX_HIDDEN, 2 * upper)
    above = 1 + bisect.bisect_left(range(1, upper), wanted, key=parameters)
    hidden = min(above, max(1, above - 1), key=lambda size: abs(parameters(size) - wanted))
    return hidden, parameters(hidden)


def fresh_folder(task: str) -> Path:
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
