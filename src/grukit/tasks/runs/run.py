"""Using a run once it is trained."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch

from grukit.errors import RunError
from grukit.tasks import run_folder
from grukit.tasks.builtin import task_class
from grukit.tasks.processes import find_device
from grukit.tasks.runs.outputs import check_prediction
from grukit.tasks.settings import PathLike, PredictOptions, given_options, refuse_unused
from grukit.tasks.task import Scores, Task


class Run:
    """A finished run, opened from the folder that `train` or `grukit train` wrote.

    Args:
        path: The run's folder.
        device: A torch device, such as "cpu". The default is a GPU, where there is one.

    Attributes:
        path: The folder.
        settings: The run's `Settings`, with the task's defaults filled in.
        metrics: The content of metrics.json. Its "valid" and "test" entries hold the scores by name.
        model: The trained torch module, in eval mode.
        task: The `Task`, whose `fitted` holds the vocabulary, the classes or the scaling.

    Raises:
        RunError: The folder is not a run, the run has not finished, or one of its files is damaged.

    Example:
        run = tasks.Run("reviews")
        print(run.metrics["test"], run.predict("a witty film"))
    """

    def __init__(self, path: PathLike, device: str | None = None) -> None:
        self.path = Path(path)
        if not (self.path / run_folder.SETTINGS).is_file():
            raise RunError(f"{self.path} is not a run: give the folder that `grukit train` wrote with --out.")
        if not (self.path / run_folder.METRICS).is_file():
            raise RunError(f"the run in {self.path} has not finished. Repeat its `grukit train` with --resume.")
        place = find_device(device)
        self.metrics = dict(run_folder.read_json(self.path / run_folder.METRICS))
        record = run_folder.read_record(self.path)
        self.settings = record.settings
        self.task = task_class(self.settings.task)(self.settings, record.fitted, place, record.format)
        with torch.random.fork_rng(devices=[]):
            self.model = self.task.build()
        run_folder.load_weights(self.path, self.model)
        self.model.to(place).eval()

    def evaluate(self, data: PathLike) -> dict[str, Scores]:
        """Score the model and the baseline on other data. Nothing is written.

        Args:
            data: A file or folder in a form that the task trains on. All of it is scored or, if it brings its own
                split, its test part.

        Returns:
            The scores by name, under "model" and under "baseline".

        Example:
            run.evaluate("new_reviews.csv")["model"]["accuracy"]
        """
        part = self.task.read(str(data))
        return {"model": final_scores(self.task, self.model, part), "baseline": self.task.baseline(part)}

    def predict(self, input: PathLike | None = None, *, overwrite: bool = False, **options: Any) -> str:
        """Continue music or text, classify, transcribe, translate or forecast, as `grukit predict` does.

        Args:
            input: A file or folder, or the text itself. Music, text and forecast runs need none.
            overwrite: Whether `out` may be replaced. The input, the run's files and its data never are.
            **options: `out` is a file to write the result to. Music and text runs also take `length`, `temperature`
                and `seed`, and translate runs take `beam`.

        Returns:
            What the command would print: CSV for a table, and otherwise plain text. What goes to `out` is left out.

        Example:
            run.predict("ROMEO:", length=200, temperature=0.8)
        """
        return "".join(self.stream(input, overwrite=overwrite, **options))

    @torch.no_grad()
    def stream(self, input: PathLike | None = None, *, overwrite: bool = False, **options: Any) -> Iterator[str]:
        """Yield the text of `predict` piece by piece, as it is made. The arguments are the same.

        Example:
            for piece in run.stream("ROMEO:"):
                print(piece, end="", flush=True)
        """
        options = given_options(PredictOptions, options) | {"input": input}
        checked = PredictOptions(run=self.path, overwrite=overwrite, **options)
        refuse_unused(checked, self.settings.task, self.task.predict_options)
        check_prediction(checked, self.settings)
        if checked.out is not None:
            checked.out.parent.mkdir(parents=True, exist_ok=True)
        pieces = self.task.predict(self.model, checked)
        if checked.out is None or self.task.writes_out:
            yield from pieces
        else:
            run_folder.write(checked.out, "".join(pieces))


@torch.no_grad()
def final_scores(task: Task, model: torch.nn.Module, data: Any) -> Scores:
    return {name: float(value) for name, value in task.score(model, data, True).items()}
