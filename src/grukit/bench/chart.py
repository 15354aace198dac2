"""One chart of the speed-ups: a bar for the geometric mean, and a dot for each shape."""

import io
from collections.abc import Sequence

import matplotlib
from matplotlib.figure import Figure

from grukit.bench.report import ResultTable, Summary
from grukit.errors import ArgumentError


def svg(tables: Sequence[ResultTable], caption: str) -> bytes:
    bars: dict[str, Summary] = {}
    for table in tables:
        for summary in table.summaries():
            peers = [name for name in summary.figure.numerators if any(name in row.values for row in table.rows)]
            against = peers[0] if len(peers) == 1 else f"the best of {', '.join(peers[:-1])} and {peers[-1]}"
            if summary.figure.is_speedup:
                bars.setdefault(f"{table.section.title}\nagainst {against}", summary)
    if not bars:
        raise ArgumentError("there is nothing to plot, because no peer was timed: grukit's 'bench' extra installs them")
    figure = Figure(figsize=(9, 1 + 0.5 * len(bars)), layout="constrained")
    axes = figure.add_subplot(xscale="log", xlabel="times as fast: the geometric mean, and a dot for each shape")
    for line, summary in enumerate(bars.values()):
        values = [value for value in summary.values if value]
        axes.barh(line, summary.mean - 1, left=1, height=0.6, color="#8fbbe8")
        axes.plot(values, [line] * len(values), "o", color="#123c69", markersize=3.5)
        place = axes.get_yaxis_transform()
        axes.text(1.07, line, f"{summary.mean:.1f}×", transform=place, ha="right", va="center", weight="bold")
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_yticks(range(len(bars)), list(bars), fontsize=9)
    axes.tick_params(left=False)
    axes.invert_yaxis()
    axes.xaxis.set_major_locator(matplotlib.ticker.LogLocator(subs=(1, 2, 5)))
    axes.xaxis.set_major_formatter("{x:g}×")
    axes.xaxis.set_minor_formatter("")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.suptitle(caption, fontsize=9)
    picture = io.BytesIO()
    with matplotlib.rc_context({"svg.hashsalt": "grukit"}):  # the same figures give the same file
        figure.savefig(picture, format="svg", metadata={"Date": None})
    return picture.getvalue()
