"""`grukit bench`."""

import json
import re
import sys
from importlib import metadata
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from rich.console import Console

import grukit
from grukit.cli.files import carried, shaped
from grukit.cli.reports import print_table
from grukit.errors import ArgumentError
from grukit.extras import needs

if TYPE_CHECKING:
    from grukit.bench.cases import Shape
    from grukit.bench.report import ResultTable

SECTIONS_HELP = (
    "By default training, sequences and steps, in about a minute. Also models, cells, speechbrain, lstm, autocast, "
    "penalty, jax, keras, int8, pruned, one-step, options, packed, silence, peak, memory, growth, start and wide; "
    "or all."
)
MAX_VALUES = 2**28  # a gigabyte, of which the peers together hold some tens
PACKAGES = ("torch", "jax", "keras", "onnxruntime", "openvino", "tract", "speechbrain", "llvmlite", "triton")


def bench(
    names: Annotated[list[str] | None, typer.Argument(metavar="[SECTION]...", help=SECTIONS_HELP)] = None,
    shape: Annotated[
        list[str] | None,
        typer.Option(
            help="TIME,BATCH,INPUT,HIDDEN instead of the listed shapes, or INPUT=SIZES of --model. Repeatable."
        ),
    ] = None,
    drawn: Annotated[
        int, typer.Option(min=0, max=1000, help="Draw this many shapes instead of the listed, or calls for wide.")
    ] = 0,
    seed: Annotated[int, typer.Option(min=0, help="Of the drawn shapes, the weights and the inputs.")] = 0,
    cell: Annotated[list[str] | None, typer.Option(help="Of the other cells only this, at all shapes.")] = None,
    model: Annotated[
        list[Path] | None, typer.Option(exists=True, help="A model file to time in the section models. Repeatable.")
    ] = None,
    carry: Annotated[
        list[str] | None, typer.Option(metavar="OUTPUT=INPUT", help="An output of --model that feeds its next step.")
    ] = None,
    threads: Annotated[int | None, typer.Option(min=1, help="For every peer. Default: all cores.")] = None,
    device: Annotated[str, typer.Option(help="cpu, or cuda for the GPU's tables.")] = "cpu",
    rounds: Annotated[int, typer.Option(min=1, help="In each, every peer has one turn.")] = 5,
    seconds: Annotated[float, typer.Option(min=0, max=60, help="The length of a turn; at least one call.")] = 0.04,
    pin: Annotated[bool, typer.Option("--pin", help="On a busy Linux machine: keep a peer's threads apart.")] = False,
    json_file: Annotated[Path | None, typer.Option("--json", help="Write all measurements here.")] = None,
    plot: Annotated[Path | None, typer.Option(help="Write a chart of the speed-ups to this .svg file.")] = None,
) -> None:
    """Time grukit beside its peers, on the same weights and threads. A peer that is not installed is skipped."""
    from grukit.bench import sections
    from grukit.bench.report import ResultTable
    from grukit.bench.runner import Runner
    from grukit.cpu.threads.pool import usable_cores
    from grukit.formats import atomic

    names = names or ["models"] * bool(model)
    chosen = [section for name in sections.named(names, device) for section in sections.SECTIONS[name]]
    input_shapes = [text for text in shape or [] if "=" in text]
    shapes, threads = [_shape(text) for text in shape or [] if "=" not in text], threads or usable_cores()
    if threads > usable_cores():
        raise ArgumentError(f"--threads is {threads}, but this process may use only {usable_cores()} core(s)")
    if unknown := set(cell or []) - set(sections.OTHER_CELLS):
        raise ArgumentError(f"--cell takes {', '.join(sections.OTHER_CELLS)}, not {min(unknown)!r}")
    if sys.platform != "linux" and (pin or any(section.method == "memory" for section in chosen)):
        raise ArgumentError("--pin and the sections memory and growth need Linux: name the other sections")
    for path, suffix in ((json_file, ".json"), (plot, ".svg")):
        if path and (path.suffix.lower() != suffix or not path.parent.is_dir()):
            raise ArgumentError(f"cannot write {path}: name a {suffix} file in a folder that exists")
    if plot:
        if not any(figure.is_speedup for section in chosen for figure in section.figures):
            raise ArgumentError("there is nothing to plot: add a section that shows a speed-up, such as training")
        with needs("bench", "--plot"):
            from grukit.bench import chart
    of_models = [section for section in chosen if section.whole_models]
    if (model and not of_models) or ((carry or input_shapes) and len(model or []) != 1):
        raise ArgumentError("--model belongs to the section models, and --carry and --shape INPUT=... to one --model")
    model_cases = []
    if of_models:
        with needs("bench", "The section models"):
            from grukit.bench import example_models, model_files
        opened = [grukit.load(path, carry=carried(carry), shapes=shaped(input_shapes)) for path in model or []]
        model_cases = [
            case for each in zip(model or [], opened, strict=True) for case in model_files.cases(*each, seed)
        ]
        model_cases = model_cases if model else example_models.cases(seed)
    machine, versions = _machine(device, threads), _versions()
    print(f"{machine}\n{', '.join(f'{name} {version}' for name, version in versions.items())}", flush=True)

    tables, console = [], Console(stderr=True)
    with Runner(threads, rounds, seconds, pin) as runner:
        for section in chosen:
            cases: list[Any] = [case for case in model_cases if case.job in section.jobs]
            if not section.whole_models:
                cases = list(section.cases(shapes, drawn, cell or [], device=device, threads=threads, seed=seed))
            tables.append(table := ResultTable(section, []))
            for case in cases:
                if console.is_terminal:  # no spinner: its thread would take turns on the peers' cores
                    console.print(f"{section.title}: {len(table.rows)} of {len(cases)}", end="\r", highlight=False)
                table.rows.append(runner.measure(section, case))
            if console.is_terminal:
                console.print(" " * (len(section.title) + 16), end="\r")
            _print(table)
            if json_file:  # after each table, so that an interrupted run keeps what it has
                data = {
                    "machine": machine,
                    "versions": versions,
                    "pinned": pin,
                    "tables": [each.as_data() for each in tables],
                }
                atomic.write(json_file, json.dumps(data, indent=1).encode())
    if plot:
        atomic.write(plot, chart.svg(tables, machine))
    if any(row.disagreements for table in tables for row in table.rows):
        raise ArgumentError("some results disagree, so those rows were not timed: see the notes under the tables")


def _shape(text: str) -> "Shape":
    from grukit.bench.cases import Shape

    sizes = [int(each) for each in re.findall(r"\d+", text)]
    if not re.fullmatch(r"[\d\s,x×()]+", text) or len(sizes) != 4 or 0 in sizes:
        raise ArgumentError(
            f"--shape takes four positive sizes, TIME,BATCH,INPUT,HIDDEN as in 100,32,64,128: got {text!r}"
        )
    time, batch, features, hidden = sizes
    if max(time * batch, hidden) * (features + hidden) > MAX_VALUES:
        raise ArgumentError(f"--shape {text} is too large: its sequences or weights pass {MAX_VALUES:,} values")
    return Shape(time, batch, features, hidden)


def _machine(device: str, threads: int) -> str:
    from grukit.cpu.codegen.target import host

    if device == "cpu":
        return f"{host()}, {threads} thread{'s' * (threads > 1)}"
    with needs("gpu", "--device"):
        import torch
    if device not in [f"cuda{end}" for index in range(torch.cuda.device_count()) for end in ("", f":{index}")]:
        raise ArgumentError(f"torch finds no GPU called {device!r}: --device takes cpu, or cuda where there is one")
    return f"{torch.cuda.get_device_name(device)}, float32 without TF32"


def _versions() -> dict[str, str]:
    installed = {name: each.version for name in PACKAGES for each in metadata.distributions(name=name)}
    return {"grukit": grukit.__version__} | installed


def _print(table: "ResultTable") -> None:
    print(f"\n{table.section.title}")
    header, *rows = table.cells()
    if len(header) > 1:
        print_table(header, rows)
    if summaries := table.summary_cells():
        print()
        print_table(("", "geometric mean", "worst"), summaries)
    print(*table.notes(), sep="\n", end="\n" * bool(table.notes()), flush=True)
