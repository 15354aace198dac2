"""Training a run into a folder, and resuming it."""

import copy
import json
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import pandas as pd
import torch

from grukit.errors import ArgumentError, RunError
from grukit.tasks import run_folder
from grukit.tasks.builtin import task_class
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.sources import joint_fingerprint, source_fingerprint
from grukit.tasks.data.splits import Splits
from grukit.tasks.layers import check_cell, count_parameters
from grukit.tasks.processes import Processes
from grukit.tasks.run_folder import RUN_FORMAT, RunRecord
from grukit.tasks.runs.outputs import check_run_folder, has_model_file
from grukit.tasks.runs.run import Run, all_scores, write_results
from grukit.tasks.settings import PathLike, Settings, given_options
from grukit.tasks.task import Task
from grukit.tasks.trainer import Progress, Trainer

_PATHS = ("data", "valid", "test")  # a run that resumes compares their content, so the files may move
_LIMITS = ("epochs", "minutes", "patience")  # these may change when a run resumes, to make it longer or shorter
_REFERENCED = "referenced"  # among a run's hashes, the name of the one that covers `Task.referenced_files`


@dataclass(frozen=True)
class PreparedTask:
    """A task that has read its data, with the hashes of all that it read."""

    task: Task
    splits: Splits
    sources: dict[str, str]

    @classmethod
    def of(cls, settings: Settings, processes: Processes, resumed: RunRecord | None = None) -> "PreparedTask":
        fitted, run_format = (copy.deepcopy(dict(resumed.fitted)), resumed.format) if resumed else (None, RUN_FORMAT)
        task = task_class(settings.task)(settings, fitted, processes.device, run_format)
        check_cell(task.settings.cell)
        sources = {name: source_fingerprint(source, task.fingerprints) for name, source in settings.sources.items()}
        splits = task.prepare()
        if task.referenced_files:
            sources[_REFERENCED] = joint_fingerprint(task.referenced_files, task.fingerprints)
        return cls(task, splits, sources)


def train(
    task: str,
    data: Any,
    out: PathLike | None = None,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Run:
    """Train a model, as `grukit train` does. The caller's random state is left alone.

    Args:
        task: "music", "text", "classify", "tag", "regress", "transcribe", "translate", "forecast" or "effect".
        data: The file or folder to learn from, a DataFrame, or a pair of inputs and labels.
        out: The folder for the run. If it holds a run already, `resume` or `overwrite` is needed. Without it,
            nothing is written until `Run.save` is called.
        resume: Carry on from the last checkpoint in `out`. Only `epochs`, `minutes` and `patience` may change.
        overwrite: Discard the run in `out`, once the data has been read.
        device: A torch device, such as "cpu". The default is a GPU, where there is one.
        on_progress: A function that is called with the run's `Progress` after every step.
        **options: The fields of `Settings`, such as `cell`, `hidden`, `epochs` or `split`.

    Returns:
        The finished `Run`, with the weights of the epoch that scored best on the validation part.

    Raises:
        ArgumentError: An option cannot be used.
        DataError: The data cannot be read, or does not suit the task.
        RunError, FileExistsError: `out` cannot be written or resumed without losing something.
        DivergenceError: The loss or the gradients stopped being finite.

    Example:
        run = tasks.train("forecast", "sales.csv", "sales", horizon=12)
        print(run.metrics["test"], run.predict())
    """
    folder, processes = None if out is None else Path(out), Processes(device)
    if resume and folder is None:
        raise ArgumentError("`resume` needs the folder of the run to carry on, as `out`")
    asked = given_options(Settings, options)
    settings = Settings(task, data, **asked)
    resumed = None
    if folder and (resumed := processes.run_in_first(partial(check_run_folder, folder, settings, resume, overwrite))):
        _check_same_settings(folder, resumed.settings, settings, ("task", *asked))
        settings = replace(resumed.settings, data=settings.data, **asked)
    prepared = PreparedTask.of(settings, processes, resumed)
    return train_prepared(prepared, folder, processes, resume, overwrite, on_progress)


def train_prepared(
    prepared: PreparedTask,
    out: Path | None,
    processes: Processes,
    resume: bool,
    overwrite: bool,
    on_progress: Callable[[Progress], None] | None,
) -> Run:
    task = prepared.task
    record = RunRecord(task.settings, prepared.sources, task.fitted, task.run_format, has_model_file(task.settings))
    with ExitStack() as stack, memory_advice(), torch.random.fork_rng(devices=[]):
        trainer = Trainer(task, prepared.splits, processes)
        if out is None:
            return _finish(record, trainer, trainer.fit(on_progress))

        def claim_folder() -> None:
            stack.callback(run_folder.lock(out))
            if resumed := check_run_folder(out, task.settings, resume, overwrite):  # it may have changed meanwhile
                _check_same_settings(out, resumed.settings, task.settings, vars(task.settings))
                _check_same_data(out, resumed, record)
            for name in run_folder.FILES if overwrite else ():
                (out / name).unlink(missing_ok=True)
            run_folder.write_record(out, record)

        processes.run_in_first(claim_folder)
        if checkpoint := processes.run_in_first(partial(run_folder.read_checkpoint, out)):
            run_folder.load_tensors(out / run_folder.CHECKPOINT, checkpoint["optimiser"]["model"], trainer.model)
            trainer.load_state_dict(checkpoint)
        try:
            if processes.rank == 0:
                model = trainer.fit(on_progress, partial(run_folder.write_checkpoint, out))
            else:
                model = trainer.fit()
            processes.run_in_first(lambda: write_results(out, _finish(record, trainer, model)))
        except (OSError, KeyboardInterrupt) as error:
            error.add_note(f"The run is kept in {out}. The same command with --resume carries it on.")
            raise
    run = Run(out, str(processes.device))
    run.task.settings = task.settings  # with any data in memory, which the folder does not keep
    return run


@contextmanager
def memory_advice() -> Iterator[None]:
    """Turn torch's ways of running out of memory into a MemoryError that says what to change."""
    try:
        yield
    except RuntimeError as error:
        on_cpu = "can't allocate memory" in str(error) or "not enough memory" in str(error)  # Windows says the second
        if on_cpu or isinstance(error, torch.OutOfMemoryError):
            raise MemoryError("training ran out of memory. Try a smaller --batch, --hidden or --layers.") from error
        raise


def _check_same_settings(out: Path, started: Settings, asked: Settings, names: Iterable[str]) -> None:
    for name in names:
        before, now = getattr(started, name), getattr(asked, name)
        if before != now and name not in (*_PATHS, *_LIMITS):
            raise RunError(f"{out} was started with {name} {before!r}, not {now!r}. Resume it as it was started.")


def _check_same_data(out: Path, started: RunRecord, now: RunRecord) -> None:
    sources = dict(now.sources)
    if unrecorded := started.format == 1 and _REFERENCED in sources.keys() - started.sources.keys():
        del sources[_REFERENCED]
    refitted = {name: now.fitted.get(name) for name in started.fitted}  # an older run may record less
    if (started.sources, json.dumps(started.fitted)) != (sources, json.dumps(refitted)):
        raise RunError(f"the data has changed since {out} was started. Restore it, or start a new run.")
    if unrecorded:
        tell_user(f"{out} has no hash of the files that its data refers to. They are checked from now on.")


@torch.no_grad()
def _finish(record: RunRecord, trainer: Trainer, model: torch.nn.Module) -> Run:
    """Calibrate and score the trained model."""
    task, progress, splits = trainer.task, trainer.progress, trainer.splits
    task.calibrate(model, splits.valid)
    valid, test = (all_scores(task, model, part) for part in splits[1:])
    names = {"baseline": task.baseline_name, "strong_baseline": task.strong_baseline_name}
    metrics = {
        "valid": valid["model"],
        "test": test["model"],
        **{key: {"name": name, "valid": valid[key], "test": test[key]} for key, name in names.items() if key in test},
        **task.details(model, splits.test),
        "parameters": count_parameters(model),
        "epochs": progress.history[-1]["epoch"],
        "best_epoch": progress.history[progress.best]["epoch"],
        "stopped_early": trainer.stopped_early,
        "seconds": progress.seconds,
        "backend": next((str(layer.backend) for layer in model.modules() if hasattr(layer, "backend")), None),
        "device": str(task.device),
        "threads": torch.get_num_threads(),
        "processes": trainer.processes.count,
    }
    metrics |= task.finish(model, splits, partial(trainer.train_further, model))
    curves = pd.DataFrame(progress.history).set_axis(
        ["epoch", "seconds", "training_loss", f"valid_{task.chosen_by}"], axis=1
    )
    return Run.in_memory(record, task, model, metrics, curves)
