"""`grukit compile`."""

from pathlib import Path
from typing import Annotated

import typer

import grukit
from grukit.cli import files
from grukit.errors import ArgumentError


def compile(
    model: files.ModelFile,
    out: Annotated[Path, typer.Option(help="The folder for NAME.h, and NAME.c or NAME.o.")],
    target: Annotated[
        str, typer.Option(help="c for portable source, host, or a processor such as aarch64, cortex-m4 or wasm32.")
    ] = "host",
    name: Annotated[str, typer.Option(help="The name of the files, and the start of each C name.")] = "model",
    cpu: Annotated[str | None, typer.Option(help="A newer processor than the baseline, such as x86-64-v3.")] = None,
    precision: Annotated[str | None, typer.Option(help="float32, bfloat16 or int8. Default: the file's.")] = None,
    check: Annotated[bool, typer.Option(help="Run the result, where that is possible, and compare it.")] = True,
    layer: files.LayerName = None,
    carry: files.CarryOptions = None,
    shape: files.ShapeOptions = None,
    stft: files.StftOption = None,
    sample_rate: files.SampleRate = None,
    settings: files.SetOptions = None,
    defaults: files.Defaults = False,
) -> None:
    """Write C source or an object file with the weights inside, and a header. They need no allocation or Python."""
    from grukit.deploy import output_folder
    from grukit.deploy.build import build
    from grukit.deploy.check import checked
    from grukit.deploy.footprint import footprint
    from grukit.deploy.targets import target_named
    from grukit.formats.sound.options import doubts

    chosen = target_named(target, cpu)
    if out.exists() and not out.is_dir():
        raise ArgumentError(f"--out is the folder for the files, but {out} is a file: choose another name")
    options = files.unrecorded(settings)
    options |= {"carry": files.carried(carry), "shapes": files.shaped(shape), "stft": stft, "sample_rate": sample_rate}
    loaded = grukit.load(model, precision, layer=layer, defaults=defaults, **options)
    built = build(loaded, chosen, name)
    verdict = checked(built) if check else "Not checked, because of --no-check."
    written, removed = output_folder.write(out, name, built.files)
    for path in written:
        print(f"{path}: {path.stat().st_size:,} bytes")
    for path in removed:
        print(f"{path}: removed, because it belonged to the earlier header")
    for label, text in footprint(built).items():
        print(f"{label:<7}{text}")
    for doubt in doubts(loaded.graph):
        print(f"{doubt}.")
    print(verdict)
