"""Training a run into a folder, and using it afterwards."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
import torch

import grukit
from grukit.extras import needs
from grukit.tasks import folder
from grukit.tasks.layers import TORCH_GRU, check_cell
from grukit.tasks.processes import Processes, find_device
from grukit.tasks.settings import Request, Settings, flag
from grukit.tasks.sources import fingerprint
from grukit.tasks.tables import SPREADSHEETS, csv_text
from grukit.tasks.task import Scores, Splits, Task, task_class
from grukit.tasks.trainer import Progress, Trainer

PathLike = str | os.PathLike[str]

_SOURCES = ("data", "valid", "test")  # compared by content when a run resumes, so they may move
_LIMITS = ("epochs", "minutes", "patience")  # may change when a run resumes, to make it longer or shorter
_NOT_WRITTEN = (*SPREADSHEETS, ".json", ".gz", ".zip", ".pdf", ".svg", ".jpg", ".wav", ".mp3")  # by any task
_START_AGAIN = "Train the run again, with --overwrite."


class Run:
    """A finished run: its `task`, `settings`, `metrics` and torch `model`."""

    def __init__(self, path: PathLike, device: str | None = None) -> None:
        self.path = Path(path)
        if not (self.path / folder.SETTINGS).is_file():
            raise ValueError(f"{self.path} is not a run: give the folder that `grukit train` wrote with --out.")
        if not (self.path / folder.METRICS).is_file():
            raise ValueError(f"the run in {self.path} has not finished. Repeat its `grukit train` with --resume.")
        place = find_device(device)
        with folder.reading(self.path / folder.METRICS, _START_AGAIN) as file:
            self.metrics: dict[str, Any] = folder.read_json(file)
        with folder.reading(self.path / folder.SETTINGS, _START_AGAIN) as file:
            stored = folder.read_json(file)
            self.settings = Settings(**stored["settings"])
            self.task = task_class(self.settings.task)(self.settings, stored["fitted"], place)
            with torch.random.fork_rng(devices=[]):
                self.model = self.task.build()
        with folder.reading(self.path / folder.WEIGHTS, "Write it again with `grukit train --resume`.") as file:
            self.model.load_state_dict(safetensors.torch.load_file(file))
        self.model.to(place).eval()

    def evaluate(self, data: PathLike) -> dict[str, Scores]:
        """The scores of the model and of the baseline on all of a file."""
        split = self.task.read(str(data))
        return {"model": _score(self.task, self.model, split), "baseline": self.task.baseline(split)}

    def predict(self, input: PathLike | None = None, **options: Any) -> str:
        """What `grukit predict` prints. The options are `overwrite` and the fields of `Request`."""
        return "".join(self.stream(input, **options))

    @torch.no_grad()
    def stream(self, input: PathLike | None = None, *, overwrite: bool = False, **options: Any) -> Iterator[str]:
        """Like `predict`, piece by piece as they are made."""
        request = Request(None if input is None else os.fspath(input), **options)
        for name, value in options.items():
            if value is not None and name not in ("out", *self.task.request_options):
                raise ValueError(f"a {self.settings.task} run has no use for {flag(name)}: leave it out")
        if request.out is not None:
            if request.out.suffix.lower() in _NOT_WRITTEN:
                raise ValueError(
                    f"predictions are not written as {request.out.suffix}. End --out in .csv, .txt or .mid."
                )
            if request.out.exists() and not overwrite:
                raise FileExistsError(f"{request.out} exists. Choose another --out, or add --overwrite.")
            request.out.parent.mkdir(parents=True, exist_ok=True)
        pieces = self.task.predict(self.model, replace(request, run=self.path, overwrite=overwrite))
        if request.out is None or self.task.writes_out:
            yield from pieces
        else:
            folder.write(request.out, "".join(pieces))


@dataclass(frozen=True)
class Prepared:
    """A task that has read its data, with a fingerprint of each source."""

    task: Task
    splits: Splits
    sources: dict[str, str]

    @classmethod
    def of(cls, settings: Settings, processes: Processes) -> "Prepared":
        task = task_class(settings.task)(settings, device=processes.device)
        check_cell(task.settings.cell)
        paths = {"data": settings.data, **settings.given_files}
        sources = {name: fingerprint(Path(path), task.fingerprints) for name, path in paths.items()}
        return cls(task, task.prepare(), sources)


def train(
    task: str,
    data: PathLike,
    out: PathLike,
    *,
    resume: bool = False,
    overwrite: bool = False,
    device: str | None = None,
    on_progress: Callable[[Progress], None] | None = None,
    **options: Any,
) -> Run:
    """What `grukit train` does. The options are the fields of `Settings`. The caller's random state is left alone."""
    out, processes = Path(out), Processes(device)
    asked = {name: value for name, value in options.items() if value is not None}
    settings = Settings(task, os.fspath(data), **asked)
    if stored := processes.first(partial(earlier_run, out, resume, overwrite)):
        started = Settings(**stored["settings"])
        _check_same(out, started, settings, ("task", *asked))
        settings = replace(started, data=settings.data, **asked)
    return train_prepared(Prepared.of(settings, processes), out, processes, resume, overwrite, on_progress)


def train_prepared(
    prepared: Prepared,
    out: Path,
    processes: Processes,
    resume: bool,
    overwrite: bool,
    on_progress: Callable[[Progress], None] | None,
) -> Run:
    task, sources = prepared.task, prepared.sources
    settings = task.settings.given() | {name: os.path.abspath(getattr(task.settings, name)) for name in sources}
    with ExitStack() as stack, memory_advice(), torch.random.fork_rng(devices=[]):
        trainer = Trainer(task, prepared.splits, processes)

        def claim() -> None:
            stack.callback(folder.lock(out))
            if stored := earlier_run(out, resume, overwrite):
                _check_same(out, Settings(**stored["settings"]), task.settings, vars(task.settings))
                refitted = {name: task.fitted.get(name) for name in stored["fitted"]}  # an older run may record less
                if (stored["sources"], json.dumps(stored["fitted"])) != (sources, json.dumps(refitted)):
                    raise ValueError(f"the data has changed since {out} was started. Restore it, or start a new run.")
            for name in folder.FILES if overwrite else ():
                (out / name).unlink(missing_ok=True)
            folder.write_json(out / folder.SETTINGS, {"settings": settings, "sources": sources, "fitted": task.fitted})

        processes.first(claim)
        if checkpoint := processes.first(partial(_read_checkpoint, out)):
            with folder.reading(out / folder.CHECKPOINT, _START_AGAIN):
                trainer.load_state_dict(checkpoint)
        try:
            if processes.rank == 0:
                model = trainer.fit(on_progress, partial(folder.write_checkpoint, out / folder.CHECKPOINT))
            else:
                model = trainer.fit()
            processes.first(partial(_write_results, out, trainer, model))
        except (OSError, KeyboardInterrupt) as error:
            error.add_note(f"The run is kept in {out}. The same command with --resume carries it on.")
            raise
    return Run(out, str(processes.device))


def count_parameters(model: torch.nn.Module) -> int:
    return sum(parameter.numel() for parameter in model.parameters())


def earlier_run(out: Path, resume: bool, overwrite: bool) -> dict[str, Any] | None:
    """The record of the run to resume, if there is one. Refuses a folder in which training would lose something."""
    if resume and overwrite:
        raise ValueError("--resume carries a run on and --overwrite discards it: give one of them")
    if out.exists() and not out.is_dir():
        raise ValueError(f"{out} is a file, and a run is a folder. Choose another --out.")
    present = [name for name in folder.FILES if (out / name).exists()]
    if not present:
        return None
    if folder.SETTINGS not in present:
        raise ValueError(f"{out} is not a run, and training would replace its {present[0]}. Choose another --out.")
    with folder.reading(out / folder.SETTINGS, "Choose another --out, or remove the folder.") as file:
        content = folder.read_json(file)
        stored = {name: content[name] for name in ("settings", "sources", "fitted")}
        Settings(**stored["settings"])
    if overwrite:
        return None
    if not resume:
        raise FileExistsError(f"{out} already holds a run. Add --resume or --overwrite, or choose another --out.")
    if folder.METRICS in present and folder.CHECKPOINT not in present:
        raise ValueError(f"the run in {out} has finished and has no {folder.CHECKPOINT} to carry on from.")
    return stored


@contextmanager
def memory_advice() -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if isinstance(error, torch.OutOfMemoryError) or "can't allocate memory" in str(error):
            raise MemoryError("training ran out of memory. Try a smaller --batch, --hidden or --layers.") from error
        raise


def _check_same(out: Path, started: Settings, asked: Settings, names: Iterable[str]) -> None:
    for name in names:
        before, now = getattr(started, name), getattr(asked, name)
        if before != now and name not in (*_SOURCES, *_LIMITS):
            raise ValueError(f"{out} was started with {name} {before!r}, not {now!r}. Resume it as it was started.")


def _read_checkpoint(out: Path) -> dict[str, Any] | None:
    with folder.reading(out / folder.CHECKPOINT, _START_AGAIN) as file:
        return folder.read_checkpoint(file) if file.exists() else None


@torch.no_grad()
def _score(task: Task, model: torch.nn.Module, data: Any) -> Scores:
    return {name: float(value) for name, value in task.score(model, data, True).items()}


def _write_results(out: Path, trainer: Trainer, model: torch.nn.Module) -> None:
    with needs("tasks", "Plotting"):
        from grukit.tasks.plots import plot_curves

    task, progress, splits = trainer.task, trainer.progress, trainer.splits
    with torch.no_grad():
        task.calibrate(model, splits.valid)
    metrics = {
        "valid": _score(task, model, splits.valid),
        "test": _score(task, model, splits.test),
        "baseline": {
            "name": task.baseline_name,
            "valid": task.baseline(splits.valid),
            "test": task.baseline(splits.test),
        },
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
    (out / folder.METRICS).unlink(missing_ok=True)  # of an earlier end: it must not stand beside the new weights
    folder.write_weights(out / folder.WEIGHTS, model)
    if task.settings.cell != TORCH_GRU and (streamable := task.streamable(model)) is not None:
        grukit.save(streamable, out / folder.MODEL)
    header = ("epoch", "seconds", "training_loss", f"valid_{task.chosen_by}")
    folder.write(out / folder.CURVES, csv_text(header, (list(point.values()) for point in progress.history)))
    plot_curves(out / folder.CURVES_PLOT, progress, task.chosen_by)
    folder.write_json(out / folder.METRICS, metrics)
