"""The training loop of every task.

All randomness is a function of the seed and the position in the run, so a checkpoint needs no generator's state, and a
run that resumes from any checkpoint takes the same steps as one that was never interrupted.
"""

import copy
import math
import time
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from typing import Any

import numpy as np
import torch

from grukit import nn
from grukit.errors import DivergenceError
from grukit.tasks.data.splits import Splits
from grukit.tasks.processes import Processes
from grukit.tasks.task import Task, higher_is_better
from grukit.tasks.trainer.notebook import notebook_display
from grukit.tasks.trainer.optimiser import Optimiser, rate_factor

CHECKPOINT_SECONDS = 2.0  # the least time between two checkpoints
CHECKPOINT_SHARE = 0.01  # checkpoints are taken less often if they would take more than this share of the time


@dataclass
class Progress:
    """Where a run stands. `on_progress` gets a copy of its own after every step.

    Attributes:
        step: The steps that are complete.
        epoch: The epochs that are complete.
        batch: The batches of the next epoch that are complete.
        seconds: The time spent on training and validation.
        done: The share of the run that is over, from 0 to 1, by steps or by time, whichever is further.
        loss: The mean training loss of the current epoch.
        history: For each validation, a dict of "epoch", "seconds", "loss" and the score "valid".
        best: The index in `history` of the best validation score.

    Example:
        tasks.train("text", "rhyme.txt", "rhyme", on_progress=lambda progress: print(progress.step, progress.loss))
    """

    step: int = 0
    epoch: int = 0
    batch: int = 0
    seconds: float = 0.0
    done: float = 0.0
    loss_sum: float = 0.0
    loss_count: float = 0.0
    history: list[dict[str, float]] = field(default_factory=list)
    best: int = 0

    def __str__(self) -> str:
        validation = f"  validation {self.history[-1]['valid']:.4g}" if self.history else ""
        return f"epoch {self.epoch + (self.batch > 0)}  loss {self.loss:.4g}{validation}"

    @property
    def loss(self) -> float:
        """The mean training loss of the current epoch, or of the last one if none is under way."""
        return self.loss_sum / self.loss_count if self.loss_count else self.history[-1]["loss"]


class Trainer:
    """Trains a task's model with AdamW, and keeps the averaged weights that score best on the validation part.

    It seeds torch's generator and writes no files. For a built-in task, `train` does all of this and writes a run.

    Args:
        task: The `Task`, whose settings say how long to train.
        splits: What `task.prepare()` returned.
        processes: The `Processes` that share the run.

    Attributes:
        model: The model that is being trained.
        progress: The run's `Progress`.

    Example:
        trainer = Trainer(task, task.prepare(), Processes("cpu"))
        model = trainer.fit(lambda progress: print(progress.loss))
    """

    def __init__(self, task: Task, splits: Splits, processes: Processes) -> None:
        self.task, self.splits, self.processes = task, splits, processes
        self.progress = Progress()
        settings = task.settings
        torch.manual_seed(settings.seed)
        self.model = task.build().to(task.device).train()
        self.optimiser = Optimiser(task, self.model)
        if processes.count > 1:  # the optimiser's averaged copy is left as it is, because one process scores it alone
            for layer in self.model.modules():
                if isinstance(layer, nn.Recurrent):
                    layer.share_statistics = True
        self.best_weights: dict[str, torch.Tensor] = {}
        self.batches = self._epoch_batches()
        epochs = settings.epochs or (math.inf if settings.minutes else task.default_epochs(len(self.batches)))
        self.planned_steps = epochs * len(self.batches)
        self.planned_seconds = 60 * (settings.minutes or math.inf)
        self._origin = time.monotonic()  # the clock's reading at the run's start, had it never been interrupted

    def fit(
        self,
        on_progress: Callable[[Progress], None] | None = None,
        save: Callable[[dict[str, Any]], None] | None = None,
    ) -> torch.nn.Module:
        """Train to the end, and return the model that did best on the validation part, in eval mode.

        `on_progress` is called after every step; without it, a notebook shows a bar. `save` is called with
        `state_dict()` every few seconds.
        """
        progress, on_progress = self.progress, on_progress or notebook_display()
        self._origin = time.monotonic() - progress.seconds
        next_checkpoint = time.monotonic() + CHECKPOINT_SECONDS
        while not self._is_over():
            self.step()
            if progress.batch == len(self.batches) or progress.done >= 1:
                self._validate()
            if save and (self._is_over() or (self.task.carried is None and time.monotonic() >= next_checkpoint)):
                start = time.monotonic()
                save(self.state_dict())
                next_checkpoint = start + max(CHECKPOINT_SECONDS, (time.monotonic() - start) / CHECKPOINT_SHARE)
            if on_progress:
                done = 1.0 if self._is_over() else progress.done
                on_progress(replace(progress, done=done, history=progress.history.copy()))
        if progress.loss_count:  # the run resumed in the middle of an epoch, with a limit that had already passed
            self._validate()
        best = copy.deepcopy(self.optimiser.averaged)
        best.load_state_dict(self.best_weights)
        return best

    def step(self) -> None:
        """Learn from the next batch."""
        task, progress, processes = self.task, self.progress, self.processes
        self._seed_noise()
        rows, weight = processes.share(self.batches[progress.batch])
        own_loss, own_count = task.loss(self.model, self.splits.train, rows)
        gradients = self.optimiser.gradients(own_loss * weight)
        clock = time.monotonic() - self._origin if processes.rank == 0 else 0.0
        totals = gradients[0].new_tensor([own_loss.item() * weight, float(own_count) * weight, clock])
        processes.all_reduce([*gradients, totals])
        loss, count, progress.seconds = totals.tolist()
        rate = rate_factor(progress.step, self.planned_steps, progress.done)
        if not (math.isfinite(loss) and self.optimiser.step(gradients, count or 1.0, rate, progress.step)):
            raise self._diverged("loss" if not math.isfinite(loss) else "gradient")
        progress.step += 1
        progress.batch += 1
        progress.loss_sum += loss
        progress.loss_count += count or 1.0
        self._measure_done()

    @torch.enable_grad()
    def train_further(self, model: torch.nn.Module, data: Any) -> None:
        """Train the model that `fit` returned on other data, in this process alone and without validation.

        It takes half as many steps as led to the model, since nothing is left to show when it starts to overfit.
        """
        task, progress = self.task, self.progress
        steps = math.ceil(progress.history[progress.best]["epoch"] * len(self.batches) / 2)
        optimiser = Optimiser(task, copy.deepcopy(model).train().requires_grad_(True))
        rng = np.random.default_rng([task.settings.seed, progress.step])
        torch.manual_seed(task.settings.seed)
        batches = (rows for _ in range(steps) for rows in task.batches(data, rng))
        for step, rows in zip(range(steps), batches, strict=False):
            loss, count = task.loss(optimiser.model, data, rows)
            rate = rate_factor(step, steps, step / steps)
            if not optimiser.step(optimiser.gradients(loss), count or 1.0, rate, step):
                raise self._diverged("gradient")
        model.load_state_dict(optimiser.averaged.state_dict())

    def state_dict(self) -> dict[str, Any]:
        """A checkpoint: all that `load_state_dict` needs to carry the run on."""
        return {"progress": asdict(self.progress), "optimiser": self.optimiser.state_dict(), "best": self.best_weights}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        """Carry on from a checkpoint that `state_dict` gave for the same task and settings."""
        self.optimiser.load_state_dict(state["optimiser"])
        self.progress, self.best_weights = Progress(**state["progress"]), state["best"]
        self.batches = self._epoch_batches()
        self._measure_done()

    @property
    def stopped_early(self) -> bool:
        """Whether the validation score has not improved for `patience` epochs."""
        return len(self.progress.history) - self.progress.best > self.task.settings.patience

    def _is_over(self) -> bool:
        return self.progress.done >= 1 or self.stopped_early

    def _measure_done(self) -> None:
        progress = self.progress
        progress.done = min(1.0, max(progress.step / self.planned_steps, progress.seconds / self.planned_seconds))

    def _epoch_batches(self) -> list[np.ndarray]:
        rng = np.random.default_rng([self.task.settings.seed, self.progress.epoch])
        return self.task.batches(self.splits.train, rng)

    def _seed_noise(self) -> None:
        position = (self.task.settings.seed, self.progress.step, self.processes.rank)
        seed = int(np.random.SeedSequence(position).generate_state(1)[0])
        if self.task.device.type == "cpu":
            torch.default_generator.manual_seed(seed)  # torch.manual_seed visits every kind of device, which is slow
        else:
            torch.manual_seed(seed)

    def _validate(self) -> None:
        task, progress, model = self.task, self.progress, self.optimiser.averaged
        with torch.no_grad():
            score = self.processes.run_in_first(
                lambda: float(task.score(model, self.splits.valid, False)[task.chosen_by])
            )
        if not math.isfinite(score):
            raise self._diverged("validation score")
        epoch = progress.step / len(self.batches)
        progress.history.append({"epoch": epoch, "seconds": progress.seconds, "loss": progress.loss, "valid": score})
        best = progress.history[progress.best]["valid"]
        if score >= best if higher_is_better(task.chosen_by) else score <= best:
            progress.best = len(progress.history) - 1
            self.best_weights = copy.deepcopy(model.state_dict())
        progress.loss_sum = progress.loss_count = 0.0
        if progress.batch == len(self.batches):
            progress.epoch, progress.batch = progress.epoch + 1, 0
            self.batches = self._epoch_batches()

    def _diverged(self, what: str) -> DivergenceError:
        settings = self.task.settings
        return DivergenceError(
            f"the {what} is not finite at step {self.progress.step + 1:,}, so training has stopped. Start again with "
            f"--overwrite and a smaller rate, such as --learning-rate {settings.learning_rate / 10:.2g}, or a cell "
            "whose state is bounded, such as --cell gru."
        )
