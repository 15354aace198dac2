"""What the trainer needs from a task."""

import importlib
import logging
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

import numpy as np
import torch

from grukit.extras import needs
from grukit.tasks.settings import TASK_OPTIONS, Request, Settings, flag

# Each is the class `Name` in the module `name`, imported when it is asked for.
TASKS = ("music", "text", "classify", "transcribe", "translate", "forecast")

Data = TypeVar("Data")
Scores = dict[str, float]

note = logging.getLogger("grukit.tasks").warning  # tells the user of rows left out, values filled in and the like


class Splits(NamedTuple, Generic[Data]):
    train: Data
    valid: Data
    test: Data


class Task(ABC, Generic[Data]):
    """One kind of problem. `Data` is the task's own form of a split; the trainer only passes it back."""

    defaults: ClassVar[dict[str, Any]]  # settings: hidden, layers, dropout, batch, learning_rate, and any others
    options: ClassVar[tuple[str, ...]] = ()  # those of TASK_OPTIONS that it takes
    request_options: ClassVar[tuple[str, ...]] = ()  # the fields of Request that it takes, besides input and out
    metric: ClassVar[str]  # the score that reports and comparisons lead with
    chosen_by: ClassVar[str]  # the validation score that picks the epoch
    baseline_name: ClassVar[str]
    writes_out: ClassVar[bool] = False  # `predict` writes `request.out` itself, and its text is only shown
    max_gradient_norm: ClassVar[float] = 1.0
    averaging: ClassVar[float] = 0.1  # the weights that are scored average over about this share of the steps so far

    def __init__(self, settings: Settings, fitted: dict[str, Any] | None = None, device: str | torch.device = "cpu"):
        for name in TASK_OPTIONS:
            if getattr(settings, name) is not None and name not in self.options:
                raise ValueError(f"the {settings.task} task has no use for {flag(name)}: leave it out")
        common: dict[str, Any] = {"cell": "gru", "weight_decay": 0.01, "patience": 10}
        self.settings = replace(settings, **(common | self.defaults | settings.given()))
        self.fitted = fitted or {}  # what `prepare` learnt from the training split; plain JSON, stored with the run
        self.device = torch.device(device)  # the model's; `loss` and `score` move their batches there
        self.fingerprints: dict[Path, str] = {}  # of the files that have been hashed for this run
        self.carried: Any = None  # state that `loss` hands from batch to batch; no checkpoint is taken while it is set

    @abstractmethod
    def prepare(self) -> Splits[Data]:
        """Read and split the files of the settings, and fill `fitted`. The split must not depend on the seed."""

    def read(self, path: str) -> Data:
        """All of a file as one split, encoded by `fitted`. A task that only ever meets the trainer can do without."""
        raise NotImplementedError

    @abstractmethod
    def build(self) -> torch.nn.Module:
        """A fresh model, from `settings` and `fitted` alone, around `layers.recurrent`."""

    @abstractmethod
    def batches(self, data: Data, rng: np.random.Generator) -> list[np.ndarray]:
        """One epoch: the examples of each batch, as many batches every time. Processes share out the first axis."""

    @abstractmethod
    def default_epochs(self, batches: int) -> int:
        """How long to train without --epochs, given the batches in an epoch."""

    @abstractmethod
    def loss(self, model: Any, data: Data, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        """The loss *summed* over a batch, and the count that makes it a mean. Draw noise from torch's generator."""

    @abstractmethod
    def score(self, model: Any, data: Data, final: bool) -> Scores:
        """Scores, in eval mode and without gradients. Only `chosen_by` is needed unless `final`."""

    @abstractmethod
    def baseline(self, data: Data) -> Scores:
        """The scores of a trivial predictor, which knows `fitted` at most."""

    def predict(self, model: Any, request: Request) -> Iterator[str]:
        """Text for the user, piece by piece, with its newlines. The caller writes it to `request.out`, if given."""
        raise NotImplementedError

    def uses_muon(self) -> bool:
        """Whether the recurrent matrices take Muon's updates, which learn long patterns sooner, and overfit sooner."""
        return False

    def calibrate(self, model: Any, valid: Data) -> None:
        """Adjust the chosen weights on the validation split, before they are scored and saved."""

    def streamable(self, model: Any) -> torch.nn.Module | None:
        """The model as `grukit.save` takes it, where it has such a form."""
        return None


def sampler(request: Request, temperature: float = 1.0) -> tuple[torch.Generator, float]:
    """The source of a sample's randomness, fresh unless the request has a seed, and its temperature."""
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if request.seed is None else request.seed)
    return generator, temperature if request.temperature is None else request.temperature


def higher_is_better(metric: str) -> bool:
    return metric in ("accuracy", "bleu")


def task_class(name: str) -> type[Task]:
    if name not in TASKS:
        raise ValueError(f"there is no task {name!r}: choose from {', '.join(TASKS)}")
    with needs("tasks", f"The {name} task"):
        return getattr(importlib.import_module(f"grukit.tasks.{name}"), name.capitalize())
