"""Several cells on the same data, at equal parameter counts and over several seeds."""

import bisect
import itertools
import math
import os
import statistics
import tempfile
import timeit
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

import grukit
from grukit.extras import needs
from grukit.tasks import folder
from grukit.tasks.layers import TORCH_GRU, check_cell, recurrent
from grukit.tasks.processes import Processes
from grukit.tasks.runs import PathLike, Prepared, count_parameters, earlier_run, memory_advice, train_prepared
from grukit.tasks.settings import MAX_HIDDEN, Settings
from grukit.tasks.tables import csv_text
from grukit.tasks.task import Task, note
from grukit.tasks.trainer import Trainer

TABLE, PLOT = "comparison.csv", "comparison.png"
TIMED_STEPS = 100


@dataclass
class Entry:
    """One cell's results, with an item in each list for every seed that did not diverge."""

    cell: str
    hidden: int
    parameters: int
    valid: list[float] = field(default_factory=list)
    test: list[float] = field(default_factory=list)
    seconds: list[float] = field(default_factory=list)
    diverged: int = 0
    step_microseconds: float = math.nan

    def summary(self) -> dict[str, Any]:
        """Means over the seeds, and the test score's sample standard deviation."""
        means = {name: statistics.fmean(getattr(self, name) or [math.nan]) for name in ("valid", "test", "seconds")}
        spread = statistics.stdev(self.test) if len(self.test) > 1 else math.nan
        return vars(self) | means | {"test_spread": spread, "seeds": len(self.test)}


@dataclass
class Comparison:
    path: Path
    metric: str
    baseline_name: str
    baseline: float  # on the test split
    entries: list[Entry]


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
    on_progress: Callable[..., None] | None = None,  # gets a run's `Progress`, and its `name`
    **options: Any,
) -> Comparison:
    """What `grukit compare` does. `hidden` sizes the first cell; the others match its parameter count."""
    with needs("tasks", "Plotting"):
        from grukit.tasks.plots import plot_comparison

    cells = list(dict.fromkeys(map(check_cell, cells.split(",") if isinstance(cells, str) else cells)))
    if not cells or seeds < 1:
        raise ValueError("a comparison needs at least one cell and one seed")
    if resume and out is None:
        raise ValueError("--resume needs the --out folder of the comparison to carry on")
    processes = Processes(device)
    settings = Settings(task, os.fspath(data), cell=cells[0], **{k: v for k, v in options.items() if v is not None})
    path = processes.first(partial(_fresh_folder, task)) if out is None else Path(out)
    runs = {
        (cell, seed): path / f"{cell}-seed{seed}"
        for cell in cells
        for seed in range(settings.seed, settings.seed + seeds)
    }
    processes.first(partial(_check_free, path, list(runs.values()), resume, overwrite))

    prepared = Prepared.of(settings, processes)
    first = prepared.task
    entries = {cell: Entry(cell, *_matching_size(first, cell)) for cell in cells}
    for (cell, seed), run_path in runs.items():
        entry = entries[cell]
        variant = replace(prepared, task=_variant(first, cell=cell, hidden=entry.hidden, seed=seed))
        show = partial(on_progress, name=run_path.name) if on_progress else None
        try:
            if seed == settings.seed:
                _warm_up(variant, processes)
            run = train_prepared(variant, run_path, processes, resume, overwrite, show)
        except FloatingPointError as error:
            note(f"{run_path.name} is left out of the means: {error}")
            entry.diverged += 1
            continue
        entry.valid.append(run.metrics["valid"][first.metric])
        entry.test.append(run.metrics["test"][first.metric])
        entry.seconds.append(run.metrics["seconds"])
        if math.isnan(entry.step_microseconds):
            entry.step_microseconds = processes.first(partial(step_microseconds, cell, run.model))

    def write_results() -> None:
        summaries = [entry.summary() for entry in entries.values()]
        folder.write(path / TABLE, csv_text(list(summaries[0]), (list(summary.values()) for summary in summaries)))
        scores = {entry.cell: entry.test for entry in entries.values()}
        plot_comparison(path / PLOT, scores, [summary["seconds"] for summary in summaries], first.metric)

    processes.first(write_results)
    baseline = first.baseline(prepared.splits.test)[first.metric]
    return Comparison(path, first.metric, first.baseline_name, float(baseline), list(entries.values()))


def step_microseconds(cell: str, model: torch.nn.Module) -> float:
    """The time of `Stream.step` at batch 1, summed over the model's recurrent layers, each in one direction."""
    stacks: list[Any] = [
        module for module in model.modules() if hasattr(module, "num_layers") and hasattr(module, "step")
    ]
    with tempfile.TemporaryDirectory() as scratch, torch.random.fork_rng(devices=[]), torch.no_grad():
        total = 0.0
        for stack in stacks:
            layer = recurrent(cell, stack.input_size, stack.hidden_size, stack.num_layers).eval()
            frame = np.full(layer.input_size, 0.1, np.float32)
            if cell == TORCH_GRU:
                step = partial(layer.step, torch.from_numpy(frame)[None])
            else:
                grukit.save(layer, file := Path(scratch, "layer.safetensors"))
                step = partial(grukit.load(file).stream().step, frame)
            total += statistics.median(timeit.repeat(step, repeat=9, number=TIMED_STEPS)) / TIMED_STEPS
    return total * 1e6


def _variant(task: Task, **changes: Any) -> Task:
    return type(task)(replace(task.settings, **changes), task.fitted, task.device)


def _warm_up(prepared: Prepared, processes: Processes) -> None:
    """One step and one validation of a spare model, so that compiling a cell's kernels is not timed as its training."""
    with memory_advice(), torch.random.fork_rng(devices=[]):
        Trainer(_variant(prepared.task, minutes=1e-12), prepared.splits, processes).fit()


def _matching_size(task: Task, cell: str) -> tuple[int, int]:
    """The hidden size at which the whole model, with this cell, is nearest in parameters to the task's; and those."""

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
    return next(path for path in paths if not path.exists())


def _check_free(path: Path, runs: list[Path], resume: bool, overwrite: bool) -> None:
    """Refuse at the start what would otherwise be refused after hours."""
    if not (resume or overwrite) and any((path / name).exists() for name in (TABLE, PLOT)):
        raise FileExistsError(
            f"{path} already holds a comparison. Add --resume or --overwrite, or choose another --out."
        )
    for run in runs:
        earlier_run(run, resume, overwrite)
