"""The commands that read and convert model files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from grukit.cli.reports import print_table
from grukit.errors import ArgumentError

# Every command that opens a model takes these. `unrecorded` turns `SetOptions` into keyword arguments of grukit.load.
ModelFile = Annotated[Path, Argument(help="A grukit, ONNX, Keras, PyTorch or plug-in file, or a run's folder.")]
LayerName = Annotated[str | None, Option(help="Only this recurrent layer, by the name that `grukit inspect` shows.")]
Defaults = Annotated[bool, Option("--defaults", help="What the file does not record is its framework's default.")]
SetOptions = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="NAME=VALUE", help="What the file does not record, such as activation=relu. May be repeated."
    ),
]
CarryOptions = Annotated[
    list[str] | None,
    Option("--carry", metavar="OUTPUT=INPUT", help="An output that is the next step's input. May be repeated."),
]
ShapeOptions = Annotated[
    list[str] | None,
    Option("--shape", metavar="INPUT=1,576", help="The shape of an ONNX input with free sizes. May be repeated."),
]
StftOption = Annotated[
    str | None,
    Option(metavar="512,256,sqrt-hann", help="The size, hop and window of a model of spectra. It then takes samples."),
]
SampleRate = Annotated[int | None, Option(help="The rate at which the model was trained, if it does not record it.")]


def _pairs(options: Iterable[str], usage: str) -> dict[str, str]:
    """Names are the file's, so their letter case counts."""
    pairs: dict[str, str] = {}
    for option in options:
        name, _, value = (part.strip() for part in option.rpartition("="))
        if not (name and value) or name in pairs:
            raise ArgumentError(f"{usage}, once for each name; not {option!r}")
        pairs[name] = value
    return pairs


def carried(options: Iterable[str] | None) -> dict[str, str] | None:
    return _pairs(options, "--carry takes OUTPUT=INPUT, such as stateN=state") if options else None


def shaped(options: Iterable[str] | None) -> dict[str, tuple[int, ...]] | None:
    usage = "--shape takes INPUT=SIZES, such as input=1,576"
    sizes = {name: text.split(",") for name, text in _pairs(options or (), usage).items()}
    if not all(size.strip().isdecimal() for each in sizes.values() for size in each):
        raise ArgumentError(f"{usage}; not {' '.join(options or ())!r}")
    return {name: tuple(map(int, each)) for name, each in sizes.items()} or None


def unrecorded(settings: Iterable[str] | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for setting in settings or ():
        name, equals, text = (part.strip() for part in setting.lower().partition("="))
        if not (name and equals and text):
            raise ArgumentError(f"--set takes NAME=VALUE, such as activation=relu, not {setting!r}")
        if name in ("path", "precision", "threads", "layer", "defaults", "carry", "shapes", "stft", "sample_rate"):
            raise ArgumentError(f"{name} is not a setting of the model: see --help for the command's own options")
        values[name.replace("-", "_")] = (
            int(text) if text.isdecimal() else {"true": True, "false": False}.get(text, text)
        )
    return values


def _printable(text: str) -> str:
    """Escape control characters. Names come from the file, and must not send commands to the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def process_recording(
    model: Path, recording: str | None, out: Path | None, knobs: dict[str, float], overwrite: bool, **options: Any
) -> None:
    """What `grukit predict` does with a model file. `options` are those of `grukit.load`."""
    from grukit.formats import atomic, load
    from grukit.formats.sound.recordings import heard_in_file, process_file

    loaded = load(model, **options)
    known = loaded.metadata
    if known.task and not known.sample_rate:
        raise ArgumentError(f"`predict` runs a model file only on sound: give the folder of the {known.task!r:.40} run")
    if known.sample_rate and (known.labels or known.output_columns):
        if recording is None or out or knobs:
            raise ArgumentError(f"this model takes a recording and prints its answer: grukit predict {model} IN.wav")
        answer = heard_in_file(loaded, Path(recording))
        text = ", ".join(f"{name}: {x}" for name, x in answer.items()) if isinstance(answer, dict) else str(answer)
        print(_printable(text))
        return
    if recording is None or out is None:
        raise ArgumentError(f"the model takes a recording and writes one: grukit predict {model} IN.wav --out OUT.wav")
    atomic.check_target(out, [model], overwrite=True)
    print(f"Wrote {out} ({process_file(loaded, Path(recording), out, knobs, overwrite):,.1f} s).")


def inspect(
    file: ModelFile, settings: SetOptions = None, carry: CarryOptions = None, shape: ShapeOptions = None
) -> None:
    """List a model file's operations and parameters, and the work, memory and delay of a frame."""
    from grukit.formats.summary import summarise

    summary = summarise(file, unrecorded(settings), carried(carry), shaped(shape))
    print(_printable(f"{file}: {summary.format}" + f", {summary.precision}" * (summary.precision != "float32")))
    print(f"Conventions: {summary.conventions}.\n")
    rows = (
        (_printable(row.name), row.kind, row.inputs, row.outputs, f"{row.parameters:,}", _printable(row.details))
        for row in summary.rows
    )
    print_table(("layer", "kind", "in", "out", "parameters", "details"), rows, words=("kind", "details"))
    print(f"\n{summary.parameters:,} parameters" + ("." if summary.whole else " in these recurrent layers."))
    for fact in summary.facts:
        print(_printable(fact))
    for name, equations in summary.equations.items():
        print(f"\nThe cell {name}:", *equations.splitlines(), sep="\n    ")
    for note in summary.notes:
        print(_printable(note))


def convert(
    source: ModelFile,
    target: Annotated[Path, Argument(help="The file to write: .safetensors, .onnx, or .json for RTNeural.")],
    layer: LayerName = None,
    carry: CarryOptions = None,
    shape: ShapeOptions = None,
    stft: StftOption = None,
    sample_rate: SampleRate = None,
    settings: SetOptions = None,
    defaults: Defaults = False,
    batch_first: Annotated[
        bool | None, Option("--batch-first/--time-first", help="The result's layout. Default: the source's.")
    ] = None,
    precision: Annotated[str | None, Option(help="float32, bfloat16 or int8, for .safetensors.")] = None,
    lengths: Annotated[bool, Option("--lengths", help="Give an ONNX result an input for the rows' lengths.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace TARGET if it exists.")] = False,
) -> None:
    """Convert a model, compare the result with the source in its own program, and say what that has checked."""
    from grukit.formats.common.unrecorded import UnrecordedSettings
    from grukit.formats.convert import convert as convert_file

    check = convert_file(
        source,
        target,
        UnrecordedSettings(unrecorded(settings), defaults),
        layer=layer,
        carry=carried(carry),
        shapes=shaped(shape),
        stft=stft,
        sample_rate=sample_rate,
        batch_first=batch_first,
        precision=precision,
        lengths=lengths,
        overwrite=overwrite,
    )
    print(f"Wrote {target} ({target.stat().st_size:,} bytes).")
    for note in check.notes:
        print(_printable(f"{note}."))
    if not check.differences:
        print(f"The result was not checked: that needs {check.result_program}.")
        return
    calls = f", over {check.calls} calls with carried state" * (check.calls > 1)
    *others, (written, difference) = check.differences.items()
    print(
        f"Largest difference: {difference:.2e}, between the {written} result in {check.result_program} and "
        f"{check.reference}, on random input of the shape {' and '.join(map(str, check.input_shapes))}{calls}. "
        f"Outputs reach {check.largest_output:.3g}."
    )
    for other, difference in others:
        print(f"In {other} the largest difference is {difference:.2e}.")
    for unchecked in check.unchecked:
        print(_printable(f"Not checked: {unchecked}."))
