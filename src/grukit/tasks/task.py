"""What the trainer needs from a task."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np
import pandas as pd
import torch

from grukit.errors import ModelError
from grukit.graph import Graph
from grukit.tasks.data.splits import Splits
from grukit.tasks.data.tables.table import TableOptions
from grukit.tasks.run_folder import RUN_FORMAT
from grukit.tasks.settings import PredictOptions, Settings, Source, refuse_unused

Data = TypeVar("Data")
Scores = dict[str, float]


class Task(ABC, Generic[Data]):
    """One kind of problem: its data, its model, its loss and its scores. Subclass it to train on a `Trainer`.

    A subclass sets `defaults`, `metric`, `chosen_by` and `baseline_name`, and writes the abstract methods. `Data` is
    its own form of one part of the data, which the trainer only passes back to it.

    Args:
        settings: The options of the run. Those that are None are taken from `defaults`.
        fitted: What an earlier `prepare` learnt, when a run is opened or resumed.
        device: Where the model is.
        run_format: The format in which the run was started.

    Example:
        task = Adding(Settings("adding", "random numbers", epochs=3))  # from examples/adding_problem.py
        splits = task.prepare()
        model = Trainer(task, splits, Processes("cpu")).fit()
        print(task.score(model, splits.test, True))
    """

    defaults: ClassVar[dict[str, Any]]  # of hidden, layers, dropout, batch, learning_rate and any other setting
    options: ClassVar[tuple[str, ...]] = ()  # the task-specific settings that it accepts
    predict_options: ClassVar[tuple[str, ...]] = ()  # the task-specific options of `predict` that it accepts
    metric: ClassVar[str]  # the score that reports and comparisons show first
    chosen_by: ClassVar[str]  # the validation score that picks the best epoch
    baseline_name: ClassVar[str]
    strong_baseline_name = ""  # of a simple model that a practitioner would try first, where the task has one
    writes_out: ClassVar[bool] = False  # whether `predict` writes `out` itself: music, or the plot of a table
    writes_sound: ClassVar[bool] = False  # whether that is an audio file
    max_gradient_norm: ClassVar[float] = 1.0
    averaging: ClassVar[float] = 0.1  # the scored weights are an average over about this share of the steps so far

    def __init__(
        self,
        settings: Settings,
        fitted: dict[str, Any] | None = None,
        device: str | torch.device = "cpu",
        run_format: int = RUN_FORMAT,
    ) -> None:
        refuse_unused(settings, settings.task, self.options)
        common: dict[str, Any] = {"cell": "gru", "weight_decay": 0.01, "patience": 10}
        self.settings = replace(settings, **(common | self.defaults | settings.given()))
        self.fitted = {} if fitted is None else fitted  # plain JSON, because it is stored with the run
        self.device = torch.device(device)  # `loss` and `score` move their batches there
        self.run_format = run_format
        self.fingerprints: dict[Path, str] = {}  # the files that have been hashed, so that none is hashed twice
        self.referenced_files: list[Path] = []  # `prepare` lists here the files that its data refers to
        self.carried: Any = None  # state that `loss` hands to the next batch; no checkpoint is taken while it is set

    @property
    def table_options(self) -> TableOptions:
        return TableOptions.of(self.settings, self.run_format)

    @abstractmethod
    def prepare(self) -> Splits[Data]:
        """Read and split the data, and put what is learnt from the training part, such as a vocabulary, in `fitted`.

        The split must not depend on the seed.
        """

    def read(self, source: Source) -> Data:
        """Read a whole file, or data in memory, as one part, encoded by `fitted`. Only `Run.evaluate` needs this."""
        raise NotImplementedError

    @abstractmethod
    def build(self) -> torch.nn.Module:
        """Make an untrained model from `settings` and `fitted` alone. `tasks.recurrent` makes its recurrent layers."""

    @abstractmethod
    def batches(self, data: Data, rng: np.random.Generator) -> list[np.ndarray]:
        """The rows of each batch of one epoch. Every epoch must have the same number of batches.

        Where there are several processes, each batch is divided among them along its first axis.
        """

    @abstractmethod
    def default_epochs(self, batches: int) -> int:
        """The number of epochs when none is asked for, given the number of batches in an epoch."""

    @abstractmethod
    def loss(self, model: Any, data: Data, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        """The loss *summed* over a batch, and the count to divide it by. Draw any noise from torch's generator."""

    @abstractmethod
    def score(self, model: Any, data: Data, final: bool) -> Scores:
        """The scores by name. It is called in eval mode without gradients. Unless `final`, `chosen_by` is enough."""

    @abstractmethod
    def baseline(self, data: Data) -> Scores:
        """The scores of a trivial predictor, which may use `fitted` and nothing else."""

    def strong_baseline(self, model: Any, data: Data) -> Scores:
        """The scores of the simple model that `strong_baseline_name` names. Its weights may be part of `model`."""
        return {}

    def predict(self, model: Any, options: PredictOptions) -> Iterator[str] | pd.DataFrame:
        """Return a table, or yield text with its newlines. The caller prints it, or writes it to `options.out`."""
        raise NotImplementedError

    def uses_muon(self) -> bool:
        """Whether Muon updates the recurrent matrices. It learns long patterns sooner, and also overfits sooner."""
        return False

    def calibrate(self, model: Any, valid: Data) -> None:
        """Adjust the best model on the validation part, before it is scored and saved."""

    def details(self, model: Any, test: Data) -> dict[str, Any]:
        """Further entries for metrics.json, about the test part."""
        return {}

    def trained_on(self, model: Any, data: Data) -> tuple[int, int] | None:
        """How many of these examples the model has learnt from, and how many there are; None if it cannot tell."""
        return None

    def finish(self, model: Any, splits: Splits[Data], train_on: Callable[[Data], None]) -> dict[str, Any]:
        """Change the model after it is scored and before it is saved, and return further entries for metrics.json.

        `train_on(data)` trains `model` further, for half as many steps as led to its weights.
        """
        return {}

    def graph(self, model: Any) -> Graph:
        """What the run's model file holds: the way from raw inputs to what `predict` gives, with its metadata."""
        raise ModelError(f"a run of {self.settings.task} has no model file: use it through `predict`")


def sampling(options: PredictOptions, temperature: float = 1.0) -> tuple[torch.Generator, float]:
    """The random generator and the temperature of a sample. The generator is seeded afresh unless a seed is given."""
    generator = torch.Generator()
    generator.manual_seed(generator.seed() if options.seed is None else options.seed)
    return generator, temperature if options.temperature is None else options.temperature


def higher_is_better(metric: str) -> bool:
    return metric in ("accuracy", "bleu", "f1", "r2")
