"""Learning curves and comparisons as PNG files. No window opens, and pyplot's global state is not touched."""

import io
import math
import statistics
from collections.abc import Mapping, Sequence
from pathlib import Path

from matplotlib.figure import Figure

from grukit.tasks import folder
from grukit.tasks.trainer import Progress


def save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(alpha=0.25)
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=110)
    folder.write(path, picture.getvalue())


def plot_curves(path: Path, progress: Progress, metric: str) -> None:
    figure = Figure(figsize=(9, 3.5), layout="constrained")
    epochs = [point["epoch"] for point in progress.history]
    for index, (key, title) in enumerate({"loss": "training loss", "valid": f"validation {metric}"}.items()):
        axes = figure.add_subplot(1, 2, index + 1, xlabel="epoch", title=title)
        axes.plot(epochs, [point[key] for point in progress.history], marker=".")
    axes.axvline(epochs[progress.best], color="grey", linestyle="--", label="the weights that were kept")
    axes.legend(frameon=False)
    save(figure, path)


def plot_comparison(path: Path, scores: Mapping[str, Sequence[float]], seconds: Sequence[float], metric: str) -> None:
    """Each seed's test score by cell, and the mean training time."""
    figure = Figure(figsize=(9, 1.4 + 0.4 * len(scores)), layout="constrained")
    left, right = figure.subplots(1, 2, sharey=True, width_ratios=(2, 1))
    for row, values in enumerate(scores.values()):
        left.plot(values, [row] * len(values), "o", color="C0", alpha=0.5)
        left.plot(statistics.fmean(values or [math.nan]), row, "|", color="black", markersize=18)
    left.set(xlabel=f"test {metric}: each seed, and the mean", yticks=range(len(scores)), yticklabels=list(scores))
    right.barh(range(len(scores)), seconds, height=0.5)
    right.set(xlabel="seconds of training", ylim=(len(scores) - 0.5, -0.5))
    save(figure, path)
