"""Which steps each row of a batch has, and where it restarts. A call is described once, here."""

from typing import NamedTuple

import torch
from torch import Tensor

from grukit.graph.lengths import WHOLE_ROWS, RowTables, packed_rows, padded_rows


class Timeline(NamedTuple):
    """The time axis of a padded batch, of a packed sequence, or of a single step."""

    steps: int
    batch: int
    lengths: Tensor | None = None  # of a padded batch: (batch,) int64 on the CPU, in any order
    batch_sizes: Tensor | None = None  # of a packed sequence: (steps,) int64 on the CPU. Its rows are in sorted order
    resets: Tensor | None = None  # bool, as x without its features: the state restarts before each flagged step
    tables: RowTables = WHOLE_ROWS  # what kernels read in place of `lengths` and `batch_sizes`; see `checked`

    def checked(self, frames: int) -> "Timeline":
        """Check the values of the lengths or batch sizes against x's first axis, and fill in `tables`.

        Only a checked timeline may reach a back end. It holds copies, because callers often refill their own tensors
        before the backward pass.
        """
        resets = None if self.resets is None else self.resets.clone()
        if self.batch_sizes is not None:
            batch_sizes = self.batch_sizes.clone()
            tables = packed_rows(batch_sizes.numpy(), frames)
            return Timeline(len(tables.starts), len(tables.lengths), None, batch_sizes, resets, tables)
        tables = WHOLE_ROWS if self.lengths is None else padded_rows(self.lengths.tolist(), self.steps)
        lengths = None if tables is WHOLE_ROWS else torch.frombuffer(tables.lengths, dtype=torch.int64)
        return Timeline(self.steps, self.batch, lengths, None, resets, tables)


def valid_steps(lengths: Tensor, time: int, device: torch.device) -> Tensor:
    """(time, batch), true before each row's end."""
    return torch.arange(time, device=device)[:, None] < lengths.to(device)


def unpacking(batch_sizes: Tensor, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For packed frames: each row's length, the frame at each (time, batch) place, and each frame's flat place."""
    valid = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
    frame_at = valid.flatten().cumsum(0).view_as(valid) - 1  # padding repeats the frame before it
    return valid.sum(0), frame_at.to(device), valid.flatten().nonzero()[:, 0].to(device)


def flipped(frames: Tensor, lengths: Tensor | None, batch_sizes: Tensor | None) -> Tensor:
    """Each row's valid steps, last first. Padding stays where it is."""
    if batch_sizes is not None:
        lengths, frame_at, places = unpacking(batch_sizes, frames.device)
        return flipped(frames[frame_at], lengths, None).flatten(0, 1)[places]
    if lengths is None:
        return frames.flip(0)
    steps = torch.arange(frames.shape[0], device=frames.device)[:, None]
    mirrored = lengths.to(frames.device) - 1 - steps
    return frames.gather(0, torch.where(mirrored >= 0, mirrored, steps)[..., None].expand_as(frames))
