"""The training loop that every task shares, and its optimiser."""

from grukit.tasks.trainer.loop import Progress, Trainer

__all__ = ["Progress", "Trainer"]
