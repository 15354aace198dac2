"""The processes that share a run: one, or several under `torchrun`."""

import os
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import numpy as np
import torch

from grukit.extras import needs

Result = TypeVar("Result")


class Processes:
    """Each process trains on its share of every batch. The first one alone writes the run and keeps the clock."""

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
        """This process's rows and their weight. One that gets none repeats a row at weight 0, to stay in step."""
        own = rows[self.rank :: self.count]
        return (own, 1.0) if len(own) else (rows[:1], 0.0)

    def add_up(self, tensors: Sequence[torch.Tensor]) -> None:
        """Replace each tensor by its sum over the processes, in one exchange."""
        if self.count > 1:
            flat = torch.cat([tensor.flatten() for tensor in tensors])
            torch.distributed.all_reduce(flat)
            for tensor, total in zip(tensors, flat.split([tensor.numel() for tensor in tensors]), strict=True):
                tensor.copy_(total.view_as(tensor))

    def first(self, work: Callable[[], Result]) -> Result:
        """Do the work in the first process. All get its result, or its error."""
        if self.count == 1:
            return work()
        outcome: list[Any] = [None]
        if self.rank == 0:
            try:
                outcome = [work()]
            except (ValueError, OSError) as error:
                outcome = [error]
        torch.distributed.broadcast_object_list(outcome)
        if isinstance(outcome[0], Exception):
            raise outcome[0]
        return outcome[0]


def find_device(name: str | None) -> torch.device:
    """The device that was asked for; otherwise a GPU, where there is one."""
    if name is None:
        return torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        return torch.zeros(1, device=name).add(1).cpu().new_empty(0, device=name).device
    except (RuntimeError, AssertionError, ImportError) as error:
        raise ValueError(f"torch cannot use the device {name!r} here. Try --device cpu.") from error
