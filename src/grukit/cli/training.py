"""The commands that train models and use them."""

import inspect
from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from grukit.cli import reports
from grukit.extras import needs

TaskName = Annotated[str, Argument(help="music, text, classify, transcribe, translate or forecast.")]
Data = Annotated[Path, Argument(help="The file or folder to learn from.")]
RunFolder = Annotated[Path, Argument(help="The folder that `grukit train` wrote.")]
Device = Annotated[str | None, Option(help="A torch device, such as cpu or cuda:1. Default: a GPU, if there is one.")]
Resume = Annotated[bool, Option("--resume", help="Carry on from the last checkpoint in --out.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is at --out.")]

# The fields of `Settings` that `train` and `compare` share: type, help, and the panel of --help.
_SETTINGS: dict[str, tuple[Any, str, str]] = {
    "valid": (Path, "Validation data, in place of a part of DATA.", "Data"),
    "test": (Path, "Test data, in place of a part of DATA.", "Data"),
    "split": (str, "Training, validation and test parts, as counts or fractions: 0.8,0.1,0.1.", "Data"),
    "input": (list[str], "A column to read. May be repeated.", "Data"),
    "label": (list[str], "A column to predict. May be repeated.", "Data"),
    "date": (list[str], "forecast: a column that holds the date or a part of it. May be repeated.", "Data"),
    "date_format": (str, "forecast: how dates are written, such as %d/%m/%Y.", "Data"),
    "horizon": (int, "forecast: how many steps ahead.", "Data"),
    "hidden": (int, "Hidden units in each layer.", "Model"),
    "layers": (int, "Recurrent layers.", "Model"),
    "dropout": (float, "The share of values dropped in training.", "Model"),
    "attention": (bool, "translate: whether the decoder attends to the source.", "Model"),
    "epochs": (int, "Passes over the training data.", "Training"),
    "minutes": (float, "Time to train for. With --epochs, the first limit reached ends the run.", "Training"),
    "patience": (int, "Stop after this many epochs without a better validation score.", "Training"),
    "batch": (int, "Examples in a step, over all processes.", "Training"),
    "learning_rate": (float, "The highest learning rate.", "Training"),
    "weight_decay": (float, "Decay of the weight matrices.", "Training"),
    "seed": (int, "Seed of the weights, the batches and dropout. It never changes the split.", "Training"),
}


def _with_settings(command: Callable[..., None]) -> Callable[..., None]:
    """Show typer the shared settings in place of a command's `**settings`."""
    signature = inspect.signature(command)
    shared = [
        inspect.Parameter(
            name,
            inspect.Parameter.KEYWORD_ONLY,
            default=None,
            annotation=Annotated[kind | None, Option(help=text, rich_help_panel=panel)],
        )
        for name, (kind, text, panel) in _SETTINGS.items()
    ]
    own = list(signature.parameters.values())[:-1]
    command.__signature__ = signature.replace(parameters=[*own, *shared])  # type: ignore[attr-defined]
    command.__annotations__ = {parameter.name: parameter.annotation for parameter in (*own, *shared)}
    return command


def _parsed(settings: dict[str, Any]) -> dict[str, Any]:
    given = {name: value for name, value in settings.items() if value not in (None, [])}
    if "split" in given:
        try:
            given["split"] = tuple(float(part) for part in given["split"].split(","))
        except ValueError:
            raise ValueError(f"--split takes numbers, such as 0.8,0.1,0.1, not {given['split']!r}") from None
    return given


def _tasks() -> Any:
    with needs("tasks", "Training"):
        from grukit import tasks
    return tasks


def demo(
    cell: Annotated[str, Option(help="A name from `grukit info`.")] = "gru",
    seconds: Annotated[float, Option(min=0.1, help="Time to train for.")] = 20,
) -> None:
    """Train a small character model on text that Python ships, sample from it, and time it beside torch.nn.GRU."""
    with needs("torch", "The demo"):
        from grukit.tasks.demo import Demo

    shown = Demo(cell, seconds)
    print(
        f"Training a {cell} of {shown.parameters:,} parameters for {seconds:g} s on Python's language reference "
        f"({len(shown.text):,} characters).",
        flush=True,
    )
    with reports.progress_bar() as show:
        loss, baseline = shown.train(show)
    print(f"Test loss {loss:.2f} nats per character; character frequencies give {baseline:.2f}. It writes:\n")
    reports.print_pieces(shown.sample())
    ours, theirs = shown.step_seconds()
    print(
        f"\nA whole training step takes {ours * 1e3:.1f} ms (back end {shown.model.recurrent.backend}), and "
        f"{theirs * 1e3:.1f} ms on torch.nn.GRU: {theirs / ours:.1f} times the speed."
    )


@_with_settings
def train(
    task: TaskName,
    data: Data,
    out: Annotated[Path, Option(help="The folder for the run.")],
    cell: Annotated[str | None, Option(help="A name from `grukit info`.", rich_help_panel="Model")] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    device: Device = None,
    **settings: Any,
) -> None:
    """Train a model on your files. Each task has its own defaults, which the run's settings.json records."""
    with reports.progress_bar() as show:
        options = {"resume": resume, "overwrite": overwrite, "device": device, "cell": cell, **_parsed(settings)}
        run = _tasks().train(task, data, out, on_progress=show, **options)
    if reports.is_first_process():
        metrics, baseline = run.metrics, run.metrics["baseline"]
        reports.print_scores(baseline["name"], {part: (metrics[part], baseline[part]) for part in ("valid", "test")})
        early = ", stopped early" if metrics["stopped_early"] else ""
        print(
            f"\n{run.settings.cell}, {metrics['parameters']:,} parameters, back end {metrics['backend']}: "
            f"{metrics['epochs']:.4g} epochs in {metrics['seconds']:.1f} s{early}."
            f"\nThe weights of epoch {metrics['best_epoch']:.4g} are in {out}."
        )


def predict(
    run: RunFolder,
    input: Annotated[str | None, Argument(help="A file; or the text to continue, classify or translate.")] = None,
    out: Annotated[Path | None, Option(help="Write the result to this file.")] = None,
    length: Annotated[int | None, Option(help="music, text: how many steps or characters to make.")] = None,
    temperature: Annotated[float | None, Option(help="music, text: 0 takes the likeliest; 1 samples.")] = None,
    seed: Annotated[int | None, Option(help="music, text: makes the sample repeatable.")] = None,
    beam: Annotated[int | None, Option(help="translate: the width of the search.")] = None,
    overwrite: Overwrite = False,
    device: Device = None,
) -> None:
    """Use a trained run: continue music or text, classify, transcribe, translate or forecast."""
    options = {"out": out, "length": length, "temperature": temperature, "seed": seed, "beam": beam}
    reports.print_pieces(_tasks().Run(run, device).stream(input, overwrite=overwrite, **options))


def evaluate(
    run: RunFolder,
    data: Annotated[Path, Argument(help="Data in the run's form: all of it is scored, or its test part.")],
    json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
    device: Device = None,
) -> None:
    """Score a trained run on other data, beside the trivial baseline."""
    loaded = _tasks().Run(run, device)
    scores = loaded.evaluate(data)
    if json:
        reports.print_json(scores)
    else:
        reports.print_scores(loaded.task.baseline_name, {"": (scores["model"], scores["baseline"])})


@_with_settings
def compare(
    task: TaskName,
    data: Data,
    cells: Annotated[str, Option(help="Names from `grukit info`. --hidden sizes the first.")] = "gru,mgu,lstm",
    seeds: Annotated[int, Option(help="How many runs of each cell.")] = 3,
    out: Annotated[Path | None, Option(help="The folder for the runs. Default: a new one under runs/.")] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    device: Device = None,
    **settings: Any,
) -> None:
    """Train several cells at equal parameter counts, over several seeds, and give a table and a plot."""
    with reports.progress_bar() as show:
        options = {"resume": resume, "overwrite": overwrite, "device": device, **_parsed(settings)}
        comparison = _tasks().compare(task, data, cells, seeds, out, on_progress=show, **options)
    if reports.is_first_process():
        reports.print_comparison(comparison)
