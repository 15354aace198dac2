"""A progress bar for notebooks."""

import sys
import time
from collections.abc import Callable
from typing import Any

BAR_WIDTH = 24
REFRESH_SECONDS = 0.25


def notebook_display() -> Callable[[Any], None] | None:
    """A function that shows a run's `Progress` on one line of a notebook's output. Elsewhere there is none."""
    ipython = sys.modules.get("IPython")  # a notebook's kernel has imported it
    if ipython is None or not hasattr(ipython.get_ipython(), "kernel"):
        return None
    line, due = ipython.display.display({"text/plain": ""}, raw=True, display_id=True), 0.0

    def show(progress: Any) -> None:
        nonlocal due
        if progress.done >= 1 or time.monotonic() >= due:
            bar = ("█" * round(BAR_WIDTH * progress.done)).ljust(BAR_WIDTH, "░")
            line.update({"text/plain": f"{bar} {progress.done:4.0%} {progress.seconds:.0f} s  {progress}"}, raw=True)
            due = time.monotonic() + REFRESH_SECONDS

    return show
