"""Which steps of which rows are valid, in padded and packed batches."""

import torch
from torch import Tensor

from grukit.nn import transforms


def check_lengths(lengths: Tensor, time: int) -> None:
    """Refuse a length outside the time axis. While tracing there are no values: the operator asks again when run."""
    if torch.compiler.is_compiling():
        return
    if transforms.transformed():
        lengths = torch.func.debug_unwrap(lengths)
    if type(lengths) is not Tensor or torch.jit.is_tracing():
        return
    values = (lengths if lengths.dim() == 1 else lengths.flatten()).tolist()
    if values and (min(values) < 0 or max(values) > time):
        row, length = next((row, length) for row, length in enumerate(values) if not 0 <= length <= time)
        fault = "is negative" if length < 0 else f"is more than the input's {time} steps"
        raise ValueError(f"lengths[{row}] = {length} {fault}: each length must lie between 0 and {time}")


def valid_steps(lengths: Tensor, time: int, device: torch.device) -> Tensor:
    """(time, batch), true before each row's end."""
    return torch.arange(time, device=device)[:, None] < lengths.to(device)


def unpacking(batch_sizes: Tensor, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
    """For packed frames: each row's length, the frame at each (time, batch) place, and each frame's flat place."""
    valid = torch.arange(int(batch_sizes[0]), device="cpu") < batch_sizes[:, None]
    frame_at = valid.flatten().cumsum(0).view_as(valid) - 1  # padding repeats the frame before it
    return valid.sum(0), frame_at.to(device), valid.flatten().nonzero()[:, 0].to(device)


def flipped(frames: Tensor, lengths: Tensor | None, batch_sizes: Tensor | None) -> Tensor:
    """Each row's valid steps last first. Padding stays where it is."""
    if batch_sizes is not None:
        lengths, frame_at, places = unpacking(batch_sizes, frames.device)
        return flipped(frames[frame_at], lengths, None).flatten(0, 1)[places]
    if lengths is None:
        return frames.flip(0)
    steps = torch.arange(frames.shape[0], device=frames.device)[:, None]
    mirrored = lengths.to(frames.device) - 1 - steps
    return frames.gather(0, torch.where(mirrored >= 0, mirrored, steps)[..., None].expand_as(frames))
