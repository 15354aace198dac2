"""Training on people's own files: one trainer, and one module for each task."""

from grukit.tasks.comparison import compare
from grukit.tasks.runs import Run, train

__all__ = ["Run", "compare", "train"]
