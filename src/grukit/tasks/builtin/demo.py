"""The demo: it trains a character model on Python's language reference, and times it beside torch.nn.GRU."""

import statistics
import time
from collections.abc import Callable, Iterator
from pydoc_data.topics import topics
from typing import Any

import torch

from grukit.tasks.builtin.text import Text
from grukit.tasks.layers import TORCH_GRU, count_parameters
from grukit.tasks.processes import Processes
from grukit.tasks.settings import PredictOptions, Settings
from grukit.tasks.trainer import Progress, Trainer

PROMPT = "A function "
TIMED_ROUNDS, TIMED_STEPS = 5, 4


class Demo:
    def __init__(self, cell: str, seconds: float) -> None:
        paragraphs = (paragraph for topic in topics.values() for paragraph in topic.split("\n\n"))
        self.text = "\n\n".join(dict.fromkeys(paragraphs))  # topics overlap, and a repeat would be in two splits
        self.cell, self.seconds = cell, seconds
        self.trainer = self._trainer(cell)
        self.parameters = count_parameters(self.trainer.model)

    def train(self, on_progress: Callable[[Progress], None]) -> tuple[float, float]:
        """Train, and return the model's and the baseline's loss on the test text, in nats per character."""
        task, test = self.trainer.task, self.trainer.splits.test
        self.model: Any = self.trainer.fit(on_progress)
        with torch.no_grad():
            return task.score(self.model, test, True)["nll"], task.baseline(test)["nll"]

    @torch.no_grad()
    def sample(self) -> Iterator[str]:
        yield from self.trainer.task.predict(self.model, PredictOptions(PROMPT, length=400, temperature=0.6))

    def step_seconds(self) -> tuple[float, float]:
        """The median time of a whole training step with our layer and with torch.nn.GRU, in alternating rounds."""
        times: dict[Trainer, list[float]] = {self._trainer(self.cell): [], self._trainer(TORCH_GRU): []}
        for _ in range(TIMED_ROUNDS):
            for trainer, found in times.items():
                for _ in range(TIMED_STEPS):
                    start = time.perf_counter()
                    trainer.step()
                    found.append(time.perf_counter() - start)
        ours, theirs = map(statistics.median, times.values())
        return ours, theirs

    def _trainer(self, cell: str) -> Trainer:
        settings = Settings(
            "text", "Python's reference", cell=cell, hidden=128, layers=1, batch=16, minutes=self.seconds / 60
        )
        processes = Processes("cpu")
        task = Text(settings)
        return Trainer(task, task.split(self.text), processes)
