"""Learning curves and comparisons as PNG files. No window opens, and pyplot's global state is not touched."""

import io
import os
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
from matplotlib.figure import Figure

from grukit.tasks import run_folder
from grukit.tasks.data.messages import tell_user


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
    axes.legend(loc="best", frameon=False)  # If it is left out, a busy machine gets a warning that this is slow.
    save(figure, path)


def _made_room(path: Path, kind: str, wanted: bool) -> bool:
    """Remove an earlier run's plot of a kind that only some runs have, and tell whether to draw a new one."""
    if is_own_plot(path, kind):
        path.unlink()
    if wanted and os.path.lexists(path):
        tell_user(f"{path} is not the run's own file, so no {kind} plot is drawn. metrics.json has its numbers.")
        return False
    return wanted


def plot_waveforms(path: Path, metrics: Mapping[str, Any]) -> None:
    """Plot an effect's result over the processed sound, in some stretches of the test part."""
    if not _made_room(path, "waveforms", "waveforms" in metrics):
        return
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    styles: dict[str, dict[str, Any]] = {"dry": {"color": "0.75", "linewidth": 0.8}, "model": {"linestyle": "--"}}
    for number, (title, sounds) in enumerate(metrics["waveforms"].items(), 1):
        axes = figure.add_subplot(2, 1, number, xlabel="milliseconds", title=f"the {title} stretch of the test part")
        for name, samples in sounds.items():
            axes.plot(
                np.arange(len(samples)) * 1000 / metrics["sample_rate"], samples, label=name, **styles.get(name, {})
            )
    figure.legend(*axes.get_legend_handles_labels(), loc="outside upper right", ncols=3, frameon=False)
    save(figure, path, "waveforms")


def plot_confusion(path: Path, confusion: Mapping[str, Any] | None) -> None:
    """Plot what each class of the test part was taken for."""
    if not _made_room(path, "confusion", confusion is not None) or confusion is None:
        return
    names, counts = [name[:30] for name in confusion["classes"]], np.array(confusion["counts"])
    shares, side = counts / counts.sum(axis=1, keepdims=True).clip(min=1), max(5, 3 + 0.13 * len(names))
    figure = Figure(figsize=(side, side), layout="constrained")
    axes = figure.add_subplot(xlabel="predicted", ylabel="true", title="test part, shaded by the share of each row")
    axes.imshow(shares, cmap="Blues", vmin=0, vmax=1)
    axes.set_xticks(range(len(names)), names, rotation=90, fontsize=7, parse_math=False)
    axes.set_yticks(range(len(names)), names, fontsize=7, parse_math=False)
    for row, column in np.argwhere(counts) if len(names) <= 20 else ():
        colour = "white" if shares[row, column] > 0.5 else "black"
        axes.text(column, row, str(counts[row, column]), ha="center", va="center", color=colour, fontsize=8)
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph|Matplotlib currently does not support")  # a script that the font lacks
        save(figure, path, "confusion")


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
