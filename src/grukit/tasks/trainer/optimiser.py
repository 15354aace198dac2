"""Updating the weights: gradient clipping, AdamW and Muon, the learning rate schedule, and weight averaging."""

import copy
from typing import Any

import torch

from grukit.tasks.task import Task

WARM_UP_STEPS = 50
DECAY_SHARE = 0.6  # the rate is flat at first, so that a time limit that is far off leaves the result alone
FINAL_RATE = 0.02
MUON_MOMENTUM = 0.9
MUON_SIZE = 0.2  # the root mean square of an update: about AdamW's, so that both take the same learning rate


def rate_factor(step: int, planned_steps: float, done: float) -> float:
    """The factor on the learning rate. It rises over the first steps, stays at 1, and falls as `done` nears 1."""
    warm_up = min(WARM_UP_STEPS, planned_steps / 10)
    return min(1.0, (step + 1) / warm_up) * max(FINAL_RATE, min(1.0, (1 - done) / DECAY_SHARE))


def orthogonalised(matrix: torch.Tensor) -> torch.Tensor:
    """Move the singular values of a tall matrix near 1, by the iteration of Muon (Jordan et al. 2024)."""
    x = matrix.T / (matrix.norm() + 1e-20)
    for _ in range(5):
        gram = x @ x.T
        x = torch.addmm(x, torch.addmm(gram, gram, gram, beta=-4.775, alpha=2.0315), x, beta=3.4445)
    return x.T


class Muon(torch.optim.Optimizer):
    """Orthogonalised momentum in float32. torch.optim.Muon computes in bfloat16, which most CPUs only emulate."""

    def step(self) -> None:  # type: ignore[override]
        for group in self.param_groups:
            for matrix in group["params"]:
                momentum = self.state[matrix].setdefault("momentum", torch.zeros_like(matrix))
                momentum.lerp_(matrix.grad, 1 - MUON_MOMENTUM)
                update = orthogonalised(matrix.grad.lerp(momentum, MUON_MOMENTUM))
                update *= MUON_SIZE * matrix.numel() ** 0.5 / (update.norm() + 1e-20)
                matrix.mul_(1 - group["lr"] * group["weight_decay"]).sub_(update, alpha=group["lr"])


class Optimiser:
    """Updates a model, and keeps in `averaged` the running average of its weights, which is what gets scored."""

    def __init__(self, task: Task, model: torch.nn.Module) -> None:
        self.task, self.model = task, model
        self.averaged = copy.deepcopy(model).eval().requires_grad_(False)
        self.parameters = [parameter for parameter in model.parameters() if parameter.requires_grad]
        recurrent = {p for name, p in model.named_parameters() if ".weight_h" in name and task.uses_muon()}
        others, decay = [p for p in self.parameters if p not in recurrent], task.settings.weight_decay
        self.muon = Muon([{"params": [p for p in self.parameters if p in recurrent]}], {"weight_decay": decay})
        self.adam = torch.optim.AdamW(
            [
                {"params": [p for p in others if p.ndim > 1], "weight_decay": decay},
                {"params": [p for p in others if p.ndim <= 1], "weight_decay": 0.0},
            ],
            betas=(0.9, 0.99),
            fused=True,
        )

    def gradients(self, loss: torch.Tensor) -> list[torch.Tensor]:
        found = torch.autograd.grad(loss, self.parameters, materialize_grads=True)
        return [gradient.contiguous() for gradient in found]

    @torch.no_grad()
    def step(self, gradients: list[torch.Tensor], count: float, rate: float, step: int) -> bool:
        """Apply the gradients of a loss summed over `count` items. If they are not finite, only return False."""
        norm = torch.nn.utils.get_total_norm(gradients) / count
        if not torch.isfinite(norm):
            return False
        scale = min(1.0, self.task.max_gradient_norm / (float(norm) + 1e-12)) / count
        for parameter, gradient in zip(self.parameters, gradients, strict=True):
            parameter.grad = gradient * scale
        for method in (self.adam, self.muon):
            for group in method.param_groups:
                group["lr"] = self.task.settings.learning_rate * rate
            method.step()
        weight = 1 / (1 + self.task.averaging * step)
        for mean, current in zip(_tensors(self.averaged), _tensors(self.model), strict=True):
            if mean.is_floating_point():
                mean.lerp_(current, weight)
            else:
                mean.copy_(current)
        return True

    def state_dict(self) -> dict[str, Any]:
        return {name: getattr(self, name).state_dict() for name in ("model", "averaged", "adam", "muon")}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        for name, part in state.items():
            getattr(self, name).load_state_dict(part)


def _tensors(model: torch.nn.Module) -> list[torch.Tensor]:
    return [*model.parameters(), *model.buffers()]
