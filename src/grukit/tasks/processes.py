"""The processes that share a run: one, or several under `torchrun`."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from grukit.errors import ArgumentError, GrukitError
from grukit.extras import needs

Result = TypeVar("Result")


class Processes:
    """The processes that share a run: one, or all those that `torchrun` started.

    Each trains on its share of every batch. Only the first writes the run and measures the time.

    Args:
        device: A torch device, such as "cpu". The default is a GPU, where there is one.

    Attributes:
        device: This process's device.
        rank: This process's number, from 0.
        count: The number of processes.

    Example:
        trainer = Trainer(task, task.prepare(), Processes("cpu"))
    """

    def __init__(self, device: str | None = None) -> None:
        self.device = find_device(device)
        self.rank, self.count = 0, 1
        if int(os.environ.get("WORLD_SIZE", "1")) > 1:
            with needs("tasks", "Training in several processes"):
                from accelerate import PartialState
            state = PartialState(cpu=self.device.type == "cpu")
            self.rank, self.count = state.process_index, state.num_processes
            if self.device.type != "cpu":
                self.device = state.device

    def share(self, rows: np.ndarray) -> tuple[np.ndarray, float]:
        """This process's rows and their weight. If it gets none, it takes one at weight 0 to stay in step."""
        own = rows[self.rank :: self.count]
        return (own, 1.0) if len(own) else (rows[:1], 0.0)

    def all_reduce(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each tensor by its sum over the processes, in one exchange."""
        if self.count > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            torch.distributed.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view_as(tensor))

    def run_in_first(self, work: Callable[[], Result]) -> Result:
        """Call `work` in the first process only. Every process returns its result, or raises its user's error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (GrukitError, OSError) as error:
                outcome = [error]
        torch.distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


def find_device(name: str | None) -> torch.device:
    """The device with this name. Without a name it is a GPU where there is one, and otherwise the CPU."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).add(1).cpu().new_empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ArgumentError(f"torch cannot use the device {name!r} here. Try --device cpu.") from error
