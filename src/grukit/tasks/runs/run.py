"""Using a run once it is trained."""

import copy
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

import pandas as pd
import torch

import grukit
from grukit.errors import ArgumentError, ArgumentTypeError, ModelError, RunError
from grukit.extras import needs
from grukit.runtime import Model
from grukit.tasks import run_folder
from grukit.tasks.builtin import task_class
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.sources import source_fingerprint
from grukit.tasks.data.tables.writing import csv_text
from grukit.tasks.processes import find_device
from grukit.tasks.run_folder import RunRecord
from grukit.tasks.runs.outputs import check_prediction, check_run_folder, has_model_file
from grukit.tasks.settings import (
    InMemory,
    PathLike,
    PredictOptions,
    as_source,
    given_options,
    reading_options,
    refuse_unused,
)
from grukit.tasks.task import Scores, Task


class Run:
    """A finished run: what `train` returns, or the folder that it or `grukit train` wrote.

    Args:
        path: The run's folder.
        device: A torch device, such as "cpu". The default is a GPU, where there is one.

    Attributes:
        path: The folder, or None for a run that is only in memory.
        settings: The run's `Settings`, with the task's defaults filled in.
        metrics: The content of metrics.json. Its "valid" and "test" entries hold the scores by name.
        curves: A DataFrame with the training loss and the validation score of each epoch.
        model: The trained torch module, in eval mode.
        task: The `Task`, whose `fitted` holds the vocabulary, the classes or the scaling.

    Raises:
        RunError: The folder is not a run, the run has not finished, or one of its files is damaged.

    Example:
        run = tasks.Run("reviews")
        print(run.metrics["test"], run.predict("a witty film"))
    """

    path: Path | None

    def __init__(self, path: PathLike, device: str | None = None) -> None:
        self.path = folder = Path(path)
        if not (folder / run_folder.SETTINGS).is_file():
            raise RunError(f"{folder} is not a run: give the folder that `grukit train` wrote with --out.")
        if not (folder / run_folder.METRICS).is_file():
            raise RunError(f"the run in {folder} has not finished. Repeat its `grukit train` with --resume.")
        place = find_device(device)
        self.metrics = dict(run_folder.read_json(folder / run_folder.METRICS))
        self._record = record = run_folder.read_record(folder)
        self._curves: pd.DataFrame | Path = folder / run_folder.CURVES
        self.settings = record.settings
        self.task = task_class(self.settings.task)(self.settings, record.fitted, place, record.format)
        with torch.random.fork_rng(devices=[]):
            self.model = self.task.build()
        run_folder.load_weights(folder, self.model)
        self.model.to(place).eval()

    @classmethod
    def in_memory(
        cls, record: RunRecord, task: Task, model: torch.nn.Module, metrics: dict[str, Any], curves: pd.DataFrame
    ) -> "Run":
        """The run that training has just finished, before any of it is written."""
        run = cls.__new__(cls)
        run.path, run._record, run._curves, run.settings = None, record, curves, record.settings
        run.task, run.model, run.metrics = task, model, metrics
        return run

    @property
    def curves(self) -> pd.DataFrame:
        return pd.read_csv(self._curves, encoding="utf-8") if isinstance(self._curves, Path) else self._curves

    def save(self, out: PathLike, *, overwrite: bool = False) -> None:
        """Write the run to a folder that `Run` and the commands open. It has no checkpoint, so it cannot be resumed.

        Example:
            tasks.train("classify", frame).save("reviews")
        """
        folder, self._curves = Path(out), self.curves
        if self.path and folder.exists() and folder.samefile(self.path):
            raise RunError(f"the run is in {folder} already. Give another folder.")
        check_run_folder(folder, self.settings, False, overwrite)
        release = run_folder.lock(folder)
        try:
            for name in run_folder.FILES:
                (folder / name).unlink(missing_ok=True)
            run_folder.write_record(folder, self._record._replace(model_file=has_model_file(self.settings)))
            write_results(folder, self)
        finally:
            release()

    def to_model(self) -> Model:
        """The run as a `grukit.Model`, which needs no torch. It is what the run's model file holds.

        Example:
            grukit.save(tasks.Run("reviews").to_model(), "reviews.onnx")
        """
        return Model(self.task.graph(self.model))

    def evaluate(self, data: Any, **options: Any) -> dict[str, Scores]:
        """Score the model and its baselines on other data. Nothing is written.

        Args:
            data: Data in a form that the task trains on. All of it is scored or, if it brings its own split, its test
                part.
            **options: `encoding`, `sheet`, `header`, `decimal`, `missing` and `date_format`, where they differ from
                those of training.

        Returns:
            The scores by name, under "model", under "baseline" and, where the task has one, under "strong_baseline".

        Example:
            run.evaluate("new_reviews.csv")["model"]["accuracy"]
        """
        task = self._reading(options)
        if options:
            raise ArgumentTypeError(f"there is no option {min(options)!r}: choose from {', '.join(reading_options())}")
        if not isinstance(source := as_source(data, "data"), str | InMemory):
            raise ArgumentTypeError(f"give a DataFrame, arrays or a path to score on, not {type(data).__name__}")
        part = task.read(source)
        if (counts := task.trained_on(self.model, part)) is None:
            if source_fingerprint(source, task.fingerprints) == self._record.sources.get("data"):
                tell_user(
                    f"{source} is what the run was trained on. Unless it brings its own test part, these scores "
                    "flatter the model."
                )
        elif counts[0]:
            tell_user(
                f"{source}: {counts[0]:,} of its {counts[1]:,} examples were trained on, which flatters the scores."
            )
        return all_scores(task, self.model, part)

    def predict(self, input: Any = None, *, overwrite: bool = False, **options: Any) -> Any:
        """Use the model, as `grukit predict` does.

        Args:
            input: A file or folder, a DataFrame, arrays, a list of texts, or one text. Music, text and forecast runs
                need none.
            overwrite: Whether `out` may be replaced. The input, the run's files and its data never are.
            **options: `out` is a file to write the result to. Music and text runs also take `length`, `temperature`
                and `seed`, translate runs take `beam`, and effects `knob`. Those of `evaluate` say
                how a file is written.

        Returns:
            A DataFrame where the command prints a table. Otherwise the text that it prints, without what goes to `out`.

        Example:
            run.predict("ROMEO:", length=200, temperature=0.8)
        """
        result, _ = self._predict(input, overwrite, options)
        return result if isinstance(result, pd.DataFrame) else "".join(result)

    def stream(self, input: Any = None, *, overwrite: bool = False, **options: Any) -> Iterator[str]:
        """Yield what the command prints, piece by piece, as it is made. The arguments are those of `predict`.

        Example:
            for piece in run.stream("ROMEO:"):
                print(piece, end="", flush=True)
        """
        result, written = self._predict(input, overwrite, options)
        if not written:
            yield from [csv_text(result)] if isinstance(result, pd.DataFrame) else result

    @torch.no_grad()
    def _predict(self, input: Any, overwrite: bool, options: dict[str, Any]) -> tuple[Any, bool]:
        """The task's table or its pieces of text, and whether that has been written to `out`."""
        task = self._reading(options)
        checked = PredictOptions(input, run=self.path, overwrite=overwrite, **given_options(PredictOptions, options))
        refuse_unused(checked, self.settings.task, task.predict_options)
        check_prediction(checked, self._record)
        out, is_plot = checked.out, checked.out is not None and checked.out.suffix.lower() == ".png"
        if is_plot and not task.writes_out:
            raise ArgumentError(f"the {self.settings.task} task draws no plot. End --out in .csv or .txt.")
        if out is not None:
            out.parent.mkdir(parents=True, exist_ok=True)
        result = task.predict(self.model, checked)
        if isinstance(result, pd.DataFrame):
            if out and not is_plot:
                run_folder.write(out, csv_text(result))
            return result, bool(out and not is_plot)
        if out is None or task.writes_out:
            return _without_gradients(result), False
        run_folder.write(out, "".join(result))
        return (), True

    def _reading(self, options: dict[str, Any]) -> Task:
        """The task, with those of `options` that say how a file is written. They are taken out of `options`."""
        task = copy.copy(self.task)
        changes = {name: value for name in reading_options() if (value := options.pop(name, None)) is not None}
        task.settings = replace(task.settings, **changes)
        return task


@torch.no_grad()
def _without_gradients(pieces: Iterator[str]) -> Iterator[str]:
    yield from pieces


@torch.no_grad()
def all_scores(task: Task, model: torch.nn.Module, data: Any) -> dict[str, Scores]:
    """The final scores of the model and of its baselines."""
    found = {
        "model": task.score(model, data, True),
        "baseline": task.baseline(data),
        "strong_baseline": task.strong_baseline(model, data),
    }
    return {key: {name: float(value) for name, value in scores.items()} for key, scores in found.items() if scores}


def write_results(out: Path, run: Run) -> None:
    with needs("tasks", "Plotting"):
        from grukit.tasks.plots import plot_confusion, plot_curves, plot_waveforms

    (out / run_folder.METRICS).unlink(missing_ok=True)  # earlier scores must never stand beside the new weights
    run_folder.write_weights(out, run.model)
    if has_model_file(run.settings):
        try:
            grukit.save(run.to_model(), out / run_folder.MODEL)
        except ModelError as error:  # It is past a limit of the graph or the file, which must not cost the run.
            (out / run_folder.MODEL).unlink(missing_ok=True)
            tell_user(f"the run has no {run_folder.MODEL}, so only `predict` can use it: {error}.")
    run_folder.write(out / run_folder.CURVES, csv_text(run.curves))
    plot_curves(out / run_folder.CURVES_PLOT, run.curves, run.metrics["best_epoch"])
    plot_confusion(out / run_folder.CONFUSION_PLOT, run.metrics.get("confusion"))
    plot_waveforms(out / run_folder.WAVEFORMS_PLOT, run.metrics)
    run_folder.write_json(out / run_folder.METRICS, run.metrics)
