"""Progress bars and tables of scores."""

import json
import os
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import TYPE_CHECKING

from rich import box, progress
from rich.console import Console
from rich.table import Column, Table

if TYPE_CHECKING:
    import pandas as pd

    from grukit.tasks.trainer import Progress

LOG_LINES = 10  # how often progress is printed where there is no terminal to draw a bar on


def is_first_process() -> bool:
    return os.environ.get("RANK", "0") == "0"


@contextmanager
def progress_bar() -> Iterator[Callable[..., None]]:
    """Show progress. The context gives a function to call with a run's `Progress`, and optionally its name."""
    console = Console(stderr=True, markup=False, highlight=False, soft_wrap=True)
    columns = (
        progress.BarColumn(bar_width=24),
        progress.TaskProgressColumn(),
        progress.TimeElapsedColumn(),
        progress.TextColumn("{task.description}", markup=False),
    )
    drawn = console.is_terminal and is_first_process()
    with progress.Progress(*columns, console=console, transient=True, refresh_per_second=4, disable=not drawn) as bar:
        line, printed = bar.add_task("reading the data", total=None), ("", 0)

        def show(state: "Progress", name: str = "") -> None:
            nonlocal printed
            text = f"{name}  {state}".strip()
            if drawn:  # a complete bar would stop its clock while the test part is still being scored
                bar.update(line, description=text, completed=min(state.done, 0.9999), total=1)
            elif (mark := (name, int(state.done * LOG_LINES))) != printed:
                printed = mark
                console.print(f"{state.done:4.0%} {state.seconds:4.0f} s  {text}")

        try:
            yield show
        except KeyboardInterrupt as stop:
            console.print("Stopped.", *getattr(stop, "__notes__", ()))
            raise


def print_table(header: Sequence[str], rows: Iterable[Sequence[str]], words: Container[str] = ()) -> None:
    """Print a table whose first column has names. The others are aligned as numbers, unless `words` lists them."""
    table = Table(Column(header[0], no_wrap=True), box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for title in header[1:]:
        table.add_column(title, justify="left" if title in words else "right", overflow="fold")
    for row in rows:
        table.add_row(*row)
    console = Console(markup=False, highlight=False, emoji=False)
    if not console.is_terminal:
        console.width = 1000  # a file or a pipe gets each row on one line
    console.print(table)


def print_scores(baselines: Mapping[str, str], parts: Mapping[str, Mapping[str, Mapping[str, float]]]) -> None:
    """Each part has scores under "model" and under the keys of `baselines`, whose values are their names."""
    rows = [
        (
            f"{part} {metric}".strip(),
            *(f"{scores[key][metric]:.4f}" if metric in scores[key] else "" for key in ("model", *baselines)),
        )
        for part, scores in parts.items()
        for metric in scores["model"]
    ]
    print_table(("", "model", *(f"baseline: {name}" for name in baselines.values())), rows)


def print_json(content: object) -> None:
    print(json.dumps(content, indent=2))


def print_pieces(pieces: Iterable[str]) -> None:
    for piece in pieces:
        print(piece, end="", flush=True)


def print_comparison(table: "pd.DataFrame") -> None:
    rows, metric = [], table.attrs["metric"]
    for row in table.itertuples():
        valid, test = f"{row.valid:.4f}", f"{row.test:.4f}" + f" ± {row.test_spread:.4f}" * (row.seeds > 1)
        if row.diverged:
            valid, test = "", f"{row.diverged} of {row.seeds} diverged"
        times = (f"{row.seconds:.1f}", f"{row.step_microseconds:.1f}")
        rows.append((row.cell, str(row.hidden), f"{row.parameters:,}", valid, test, *times))
    print_table(
        ("cell", "hidden", "parameters", f"valid {metric}", f"test {metric}", "training s", "µs per step"), rows
    )
    print()
    for name, score in table.attrs["baselines"].items():
        print(f"Baseline ({name}): test {metric} {score:.4f}.")
