"""The commands that train models and use them."""

from collections.abc import Callable, Iterable
from inspect import Parameter, signature
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from grukit import tasks
from grukit.cli import files, reports
from grukit.errors import ArgumentError
from grukit.extras import needs
from grukit.tasks.settings import PredictOptions, Settings, flag, knob_values, option_specs, reading_options

TaskName = Annotated[
    str, Argument(help="music, text, classify, tag, regress, transcribe, translate, forecast or effect.")
]
Data = Annotated[Path, Argument(help="The file or folder to learn from.")]
RunFolder = Annotated[Path, Argument(help="The folder that `grukit train` wrote.")]
Device = Annotated[str | None, Option(help="A torch device, such as cpu or cuda:1. Default: a GPU, if there is one.")]
Resume = Annotated[bool, Option("--resume", help="Carry on from the last checkpoint in --out.")]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace what is at --out.")]


Command = Callable[..., None]


def _with_options(*declared: tuple[type, Iterable[str]]) -> Callable[[Command], Command]:
    """Show typer these options of classes in grukit.tasks.settings, in place of a command's `**options`."""

    def decorate(command: Command) -> Command:
        parameters = list(signature(command).parameters.values())[:-1]
        for options, names in declared:
            for name in names:
                spec = option_specs(options)[name]
                kind = spec.typed_as or options.__annotations__[name]
                annotation = Annotated[kind | None, Option(help=spec.help, rich_help_panel=spec.panel)]  # type: ignore[valid-type]
                parameters.append(Parameter(name, Parameter.KEYWORD_ONLY, default=None, annotation=annotation))
        command.__signature__ = signature(command).replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
        return command

    return decorate


def _given(options: dict[str, Any]) -> dict[str, Any]:
    """Typer gives None for an option that is left out, or an empty list if it may be repeated."""
    return {name: value for name, value in options.items() if value not in (None, [])}


def _baseline_names(metrics: dict[str, Any]) -> dict[str, str]:
    return {key: metrics[key]["name"] for key in ("strong_baseline", "baseline") if key in metrics}


def demo(
    cell: Annotated[str, Option(help="A name from `grukit info`.")] = "gru",
    seconds: Annotated[float, Option(min=0.1, help="Time to train for.")] = 20,
) -> None:
    """Train a small character model on text that Python ships, sample from it, and time it beside torch.nn.GRU."""
    with needs("tasks", "The demo"):
        from grukit.tasks.builtin.demo import Demo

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


@_with_options((Settings, option_specs(Settings)))
def train(
    task: TaskName,
    data: Data,
    out: Annotated[Path, Option(help="The folder for the run.")],
    resume: Resume = False,
    overwrite: Overwrite = False,
    device: Device = None,
    **options: Any,
) -> None:
    """Train a model on your files. Each task has its own defaults, which the run's settings.json records."""
    with reports.progress_bar() as show:
        options = {"resume": resume, "overwrite": overwrite, "device": device, **_given(options)}
        run = tasks.train(task, data, out, on_progress=show, **options)
    if reports.is_first_process():
        metrics, names = run.metrics, _baseline_names(run.metrics)
        parts = {
            part: {"model": metrics[part]} | {key: metrics[key][part] for key in names} for part in ("valid", "test")
        }
        reports.print_scores(names, parts)
        early = ", stopped early" if metrics["stopped_early"] else ""
        print(
            f"\n{run.settings.cell}, {metrics['parameters']:,} parameters, back end {metrics['backend']}: "
            f"{metrics['epochs']:.4g} epochs in {metrics['seconds']:.1f} s{early}."
            f"\nThe weights of epoch {metrics['best_epoch']:.4g} are in {out}."
        )


@_with_options((PredictOptions, option_specs(PredictOptions)), (Settings, reading_options()))
def predict(
    run: Annotated[Path, Argument(help="The folder that `grukit train` wrote, or the file of a model of sound.")],
    input: Annotated[str | None, Argument(help="A file; or the text to continue, classify or translate.")] = None,
    overwrite: Overwrite = False,
    device: Device = None,
    stft: files.StftOption = None,
    sample_rate: files.SampleRate = None,
    carry: files.CarryOptions = None,
    shape: files.ShapeOptions = None,
    **options: Any,
) -> None:
    """Use a trained run: continue music or text, classify, tag, regress, transcribe, translate or forecast.

    An effect, or any model file that turns sound into sound, takes a recording and writes the result to --out.
    """
    options = _given(options)
    if run.is_dir() or not (run.exists() or run.suffix):
        if for_files := _given({"stft": stft, "sample_rate": sample_rate, "carry": carry, "shape": shape}):
            raise ArgumentError(f"{flag(min(for_files))} is for a model file, but {run} is a run: leave it out")
        reports.print_pieces(tasks.Run(run, device).stream(input, overwrite=overwrite, **options))
    elif unused := _given({"device": device, **options}).keys() - {"out", "knob"}:
        raise ArgumentError(f"{flag(min(unused))} is for the folder of a run, but {run} is a file")
    else:
        knobs = knob_values(options.get("knob", ()))
        loading = {
            "stft": stft,
            "sample_rate": sample_rate,
            "carry": files.carried(carry),
            "shapes": files.shaped(shape),
        }
        files.process_recording(run, input, options.get("out"), knobs, overwrite, **loading)


@_with_options((Settings, reading_options()))
def evaluate(
    run: RunFolder,
    data: Annotated[Path, Argument(help="Data in the run's form: all of it is scored, or its test part.")],
    json: Annotated[bool, Option("--json", help="Print the scores as JSON.")] = False,
    device: Device = None,
    **options: Any,
) -> None:
    """Score a trained run on other data, beside its baselines."""
    loaded = tasks.Run(run, device)
    scores = loaded.evaluate(data, **_given(options))
    if json:
        reports.print_json(scores)
    else:
        reports.print_scores(_baseline_names(loaded.metrics), {"": scores})


@_with_options((Settings, [name for name in option_specs(Settings) if name != "cell"]))
def compare(
    task: TaskName,
    data: Data,
    cells: Annotated[str, Option(help="Names from `grukit info`. --hidden sizes the first.")] = "gru,mgu,lstm",
    seeds: Annotated[int, Option(help="How many runs of each cell.")] = 3,
    out: Annotated[Path | None, Option(help="The folder for the runs. Default: a new one under runs/.")] = None,
    resume: Resume = False,
    overwrite: Overwrite = False,
    device: Device = None,
    **options: Any,
) -> None:
    """Train several cells at equal parameter counts, over several seeds, and give a table and a plot."""
    if out is None and not resume:
        with needs("tasks", "Training"):
            from grukit.tasks.runs.comparison import fresh_folder

        out = tasks.Processes(device).run_in_first(lambda: fresh_folder(task))
    with reports.progress_bar() as show:
        options = {"resume": resume, "overwrite": overwrite, "device": device, **_given(options)}
        comparison = tasks.compare(task, data, cells, seeds, out, on_progress=show, **options)
    if reports.is_first_process():
        reports.print_comparison(comparison)
        print(f"The runs, this table and a plot are in {out}.")
