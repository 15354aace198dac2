"""Learning curves and comparisons as PNG files. No window opens, and pyplot's global state is not touched."""

import io
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import pandas as pd
from matplotlib.figure import Figure

from grukit.tasks import run_folder


def save(figure: Figure, path: Path, kind: str = "plot") -> None:
    """Write a figure as PNG. The file records its `kind`, by which `is_own_plot` knows it again."""
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110, metadata={"Software": _stamp(kind)})
    run_folder.write(path, picture.getvalue())


def is_own_plot(path: Path, kind: str) -> bool:
    """Whether this is a plot of this kind that `save` wrote. A link is not, whatever it points to."""
    if path.is_symlink() or not path.is_file():
        return False
    with path.open("rb") as file:
        return f"tEXtSoftware\0{_stamp(kind)}".encode("ascii") in file.read(256)


def plot_curves(path: Path, curves: pd.DataFrame, best_epoch: float) -> None:
    """Plot the last two columns of curves.csv: the training loss and the validation score."""
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    for number, name in enumerate(curves.columns[-2:], 1):
        title = name.replace("valid_", "validation ").replace("_", " ")
        axes = figure.add_subplot(1, 2, number, xlabel="epoch", title=title)
        axes.plot(curves["epoch"], curves[name], marker=".")
    axes.axvline(best_epoch, color="grey", linestyle="--", label="the weights that were saved")
    axes.legend(frameon=False)
    save(figure, path)


def plot_comparison(
    path: Path, summaries: Sequence[Mapping[str, Any]], scores: Sequence[Sequence[float]], metric: str
) -> None:
    """Plot each cell's test scores and its mean training time. `scores` has the seeds' scores for each summary."""
    figure = Figure(figsize=(9, 1.4 + 0.4 * len(scores)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    for row, (summary, values) in enumerate(zip(summaries, scores, strict=True)):
        left.plot(values, [row] * len(values), "o", color="C0", alpha=0.5)
        left.plot(summary["test"], row, "|", color="black", markersize=18)
    names = [
        summary["cell"] + f" ({summary['diverged']} diverged)" * bool(summary["diverged"]) for summary in summaries
    ]
    left.set(xlabel=f"test {metric}: each seed, and the mean", yticks=range(len(scores)), yticklabels=names)
    right.barh(range(len(scores)), [summary["seconds"] for summary in summaries], height=0.5)
    right.set(xlabel="seconds of training", ylim=(len(scores) - 0.5, -0.5))
    save(figure, path)


def _stamp(kind: str) -> str:
    return f"grukit {kind}"
