"""The adding problem (Hochreiter and Schmidhuber 1997), and how far back a gradient reaches in each cell.

A sequence of random numbers has two of them marked, one in each half. The answer, at its end, is their sum. This is
also an example of a task of one's own on grukit's trainer.

    python examples/adding_problem.py gradients.png
"""

from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
import typer
from matplotlib.figure import Figure

from grukit.tasks import Processes, Settings, Splits, Task, Trainer, recurrent, shuffled

LOWEST_SHOWN = 1e-20


class LastOutput(torch.nn.Module):
    def __init__(self, cell: str, hidden: int) -> None:
        super().__init__()
        self.recurrent, self.answer = recurrent(cell, 2, hidden), torch.nn.Linear(hidden, 1)

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.answer(self.recurrent(x)[0][-1])[:, 0]


class Adding(Task[torch.Tensor]):
    """Each part of the data has the shape (steps, sequences, 2), and holds the numbers and the marks."""

    defaults: ClassVar = {"hidden": 32, "layers": 1, "batch": 32, "learning_rate": 1e-2, "patience": 1000}
    options = ("horizon",)
    metric = chosen_by = "mse"
    baseline_name = "always 1"
    averaging = 0.02

    def prepare(self) -> Splits[torch.Tensor]:
        steps, rng = self.settings.horizon, np.random.default_rng(0)

        def sequences(count: int) -> torch.Tensor:
            x = np.zeros((steps, count, 2), np.float32)
            x[:, :, 0] = rng.random((steps, count))
            for start, end in ((0, steps // 2), (steps // 2, steps)):
                x[rng.integers(start, end, count), range(count), 1] = 1
            return torch.from_numpy(x)

        return Splits(sequences(16_000), sequences(500), sequences(500))

    def build(self) -> LastOutput:
        return LastOutput(self.settings.cell, self.settings.hidden)

    def batches(self, data: torch.Tensor, rng: np.random.Generator) -> list[np.ndarray]:
        return shuffled(data.shape[1], self.settings.batch, rng)

    def default_epochs(self, batches: int) -> int:
        return 6

    def loss(self, model: Any, data: torch.Tensor, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        x = data[:, rows]
        return (model(x) - sums(x)).square().sum(), len(rows)

    def score(self, model: Any, data: torch.Tensor, final: bool) -> dict[str, float]:
        return {"mse": float((model(data) - sums(data)).square().mean())}

    def baseline(self, data: torch.Tensor) -> dict[str, float]:
        return self.score(lambda x: 1, data, True)


def sums(x: torch.Tensor) -> torch.Tensor:
    return x.prod(2).sum(0)


def reach(model: torch.nn.Module, x: torch.Tensor) -> np.ndarray:
    """The mean size of the answer's gradient with respect to the input, by the input's distance from the end."""
    x = x[:, :100].clone().requires_grad_()
    (gradient,) = torch.autograd.grad(model(x).sum(), x)
    return gradient.double().norm(dim=2).mean(1).flip(0).numpy()


def main(plot: Path, cells: str = "rnn,gru,mgu,lstm", steps: int = 600, epochs: int | None = None) -> None:
    """Train each cell, print its test error, and plot its gradients before and after."""
    figure = Figure(figsize=(9, 3.6), layout="constrained")
    panels = figure.subplots(1, 2, sharey=True)
    for cell in cells.split(","):
        task = Adding(Settings("adding", "random numbers", cell=cell, horizon=steps, epochs=epochs))
        trainer = Trainer(task, splits := task.prepare(), Processes("cpu"))
        panels[0].semilogy(reach(trainer.model, splits.test).clip(LOWEST_SHOWN / 10), label=cell)
        model = trainer.fit()
        panels[1].semilogy((gradients := reach(model, splits.test)).clip(LOWEST_SHOWN / 10))
        print(
            f"{cell}: test MSE {task.score(model, splits.test, True)['mse']:.5f} "
            f"({task.baseline_name}: {task.baseline(splits.test)['mse']:.3f}), gradient at the first step "
            f"{gradients[-1]:.1e}, {trainer.progress.seconds:.0f} s"
        )
    for panel, title in zip(panels, ("before training", "after training"), strict=True):
        panel.set(title=title, xlabel="steps before the answer", ylim=(LOWEST_SHOWN, 1e2))
    panels[0].set(ylabel="size of the answer's gradient")
    panels[0].legend(frameon=False)
    figure.savefig(plot, dpi=110)


if __name__ == "__main__":
    typer.run(main)
