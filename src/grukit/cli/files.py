"""The commands that read and convert model files."""

from collections.abc import Iterable
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Option

from grukit.cli.reports import print_table

# For any command that opens a model. `unrecorded` turns `Settings` into the keyword arguments of grukit.load.
ModelFile = Annotated[Path, Argument(help="A .safetensors, .onnx, .keras, .h5 or PyTorch file, or a run's folder.")]
LayerName = Annotated[str | None, Option(help="Only this recurrent layer, by the name that `grukit inspect` shows.")]
Defaults = Annotated[bool, Option("--defaults", help="What the file does not record is its framework's default.")]
Settings = Annotated[
    list[str] | None,
    Option(
        "--set", metavar="NAME=VALUE", help="What the file does not record, such as activation=relu. May be repeated."
    ),
]


def unrecorded(settings: Iterable[str] | None) -> dict[str, Any]:
    values: dict[str, Any] = {}
    for setting in settings or ():
        name, equals, text = (part.strip() for part in setting.lower().partition("="))
        if not (name and equals and text):
            raise ValueError(f"--set takes NAME=VALUE, such as activation=relu, not {setting!r}")
        if name in ("path", "precision", "threads", "layer", "defaults"):
            raise ValueError(f"{name} is not a setting of the model: see --help for the command's own options")
        values[name.replace("-", "_")] = (
            int(text) if text.isdecimal() else {"true": True, "false": False}.get(text, text)
        )
    return values


def _inert(text: str) -> str:
    """Names come from the file, and must not steer the terminal."""
    return "".join(each if each.isprintable() else ascii(each)[1:-1] for each in text)


def inspect(file: ModelFile, settings: Settings = None) -> None:
    """List a model file's layers, sizes, conventions and parameter counts."""
    from grukit.formats.source import Hints
    from grukit.formats.summary import summarise

    summary = summarise(file, Hints(unrecorded(settings)))
    print(_inert(f"{file}: {summary.format}" + f", {summary.precision}" * (summary.precision != "float32")))
    print(f"Conventions: {summary.conventions}.\n")
    rows = (
        (_inert(row.name), row.kind, str(row.inputs), str(row.outputs), f"{row.parameters:,}", _inert(row.details))
        for row in summary.rows
    )
    print_table(("layer", "kind", "in", "out", "parameters", "details"), rows, words=("kind", "details"))
    total = sum(row.parameters for row in summary.rows)
    print(f"\n{total:,} parameters" + ("." if summary.whole else " in these recurrent layers."))
    for name, equations in summary.equations.items():
        print(f"\nThe cell {name}:", *equations.splitlines(), sep="\n    ")
    for note in summary.notes:
        print(_inert(note))


def convert(
    source: ModelFile,
    target: Annotated[Path, Argument(help="The file to write: .safetensors or .onnx.")],
    layer: LayerName = None,
    settings: Settings = None,
    defaults: Defaults = False,
    batch_first: Annotated[
        bool | None, Option("--batch-first/--time-first", help="The result's layout. Default: the source's.")
    ] = None,
    precision: Annotated[str | None, Option(help="float32, bfloat16 or int8, for .safetensors.")] = None,
    lengths: Annotated[bool, Option("--lengths", help="Give an ONNX result an input for the rows' lengths.")] = False,
    overwrite: Annotated[bool, Option("--overwrite", help="Replace TARGET if it exists.")] = False,
) -> None:
    """Convert a model, run the result against the source's own runtime, and print the largest difference."""
    from grukit.formats import conversion
    from grukit.formats.source import Hints

    check = conversion.convert(
        source,
        target,
        layer=layer,
        hints=Hints(unrecorded(settings), defaults),
        batch_first=batch_first,
        precision=precision,
        lengths=lengths,
        overwrite=overwrite,
    )
    print(f"Wrote {target} ({target.stat().st_size:,} bytes).")
    for note in check.notes:
        print(_inert(f"{note}."))
    if check.difference is None:
        print(f"The result was not checked: that needs {check.result_program}.")
    else:
        print(
            f"Largest difference: {check.difference:.2e}, between the result in {check.result_program} and the source "
            f"in {check.source_program}, on random input of the shape {check.shape}. "
            f"Outputs reach {check.largest_output:.3g}."
        )
