"""Training a model to listen without end.

Each row of a batch carries on from the state in which some row of the batch before ended, so the model meets every
example after others. Recordings also get pauses and noise around them, and further rows hear nothing else for many
batches on end.
"""

import math
from functools import cache
from typing import Any, NamedTuple

import numpy as np
import torch

from grukit.tasks.data import audio
from grukit.tasks.layers import map_state

CARRIED_BATCHES = 80  # then all rows start afresh, and a checkpoint can be taken
FRESH_SHARE = 0.3  # of the rows, which start as a single example does in `predict`
IDLE_SHARE, IDLE_BATCHES = 0.25, 30  # further rows without an example, and how long one stays so on average
ABRUPT_SHARE = 0.35  # of the recordings, which have no pause before them; as many have none after them
CONTEXT = 2  # steps at the start of a scene that only fill the convolution's window
PAUSE = 24  # frames: a scene has two of these beside its longest recording. One must outlast an encoder's delay
GAIN, TILT, STRETCH = 12, 6, 0.15  # the most by which a recording's level, its spectrum's slope and its pace change
NOISE = (-105, -15)  # the range of a noise's level, in decibels of full scale
LEAST_CLEARANCE = 20  # decibels from a recording's loudest point down to the noise under it
CLEAN_SHARE, BURST_SHARE = 0.3, 0.3  # of the rows: without steady noise, and with another noise in their pause


class Scene(NamedTuple):
    """A batch, encoded. The rows that have an example come first, and any idle ones after them."""

    steps: torch.Tensor  # (rows, time, features)
    lengths: torch.Tensor  # (rows,)
    starts: torch.Tensor  # (rows,): the first step of the example, or the row's length if it has none
    ends: torch.Tensor  # (examples,): the last step of each
    sources: torch.Tensor  # (rows,): the row of the batch before that each carries on, or -1

    def carried_on(self, state: Any) -> Any:
        """The state at the start of this batch, from that at the end of the one before."""
        return map_state(lambda each: each.detach()[:, self.sources] * (self.sources >= 0).to(each)[:, None], state)


def chained(batches: list[np.ndarray]) -> list[np.ndarray]:
    """Give each row of each batch a second column, which says whether the next batch carries on from it."""
    return [
        np.column_stack([rows, np.full(len(rows), bool(number % CARRIED_BATCHES) and number < len(batches))])
        for number, rows in enumerate(batches, 1)
    ]


def scene(encoder: Any, batch: tuple[torch.Tensor, torch.Tensor], earlier: int, rate: int | None, vary: bool) -> Scene:
    """Stage examples and their lengths, after `earlier` rows. `rate` is that of recordings, which `vary` changes."""
    x, lengths = batch
    count, idle = len(x), math.ceil(IDLE_SHARE * len(x)) if rate else 0
    sources = torch.randint(earlier, (count + idle,)) if earlier else torch.full((count + idle,), -1)
    sources[:count][torch.rand(count) < FRESH_SHARE] = -1
    if not rate:
        return Scene(encoder(x, lengths)[0], lengths, torch.zeros_like(lengths), lengths - 1, sources)
    same = (torch.arange(-idle, 0) + earlier).clamp(min=-1)
    sources[count:] = torch.where(torch.rand(idle) < 1 / IDLE_BATCHES, sources[count:], same)
    power, lengths = _varied(x.cpu(), lengths) if vary else (audio.power_of(x.cpu()), lengths)
    stride, is_fresh = encoder.stride, sources < 0
    context, total = CONTEXT * stride, stride * (CONTEXT + math.ceil((int(lengths.max()) + 2 * PAUSE) / stride))
    pause_before, pause_after = torch.rand(2, count) > ABRUPT_SHARE
    starts = context + (torch.rand(count) * (total - context - PAUSE - lengths) * pause_before).long()
    places = torch.arange(total) - starts[:, None]
    inside = (places >= 0) & (places < lengths[:, None])
    words = power[torch.arange(count)[:, None], places.clamp(0, power.shape[1] - 1)] * inside[:, :, None]
    heard = _noises(words.amax(dim=(1, 2)), inside, idle, rate)
    heard[:count] += words
    heard[is_fresh, :context] = 0
    steps, _ = encoder(audio.frames_of(heard).to(x.device), torch.full_like(sources, total))
    steps = steps[:, CONTEXT : total // stride]
    rows = torch.full((count + idle,), steps.shape[1])
    first, last = ((each - context) // stride for each in (starts, starts + lengths - 1))
    rows[:count] = torch.where(pause_after, rows[:count], last + 2 + encoder.delay)
    return Scene(steps, rows, torch.cat([first, rows[count:]]), last, sources)


def _varied(frames: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """The power and the lengths of recordings at another pace, level and slope, with bands and a span blanked."""
    count = len(frames)
    stretched = (lengths * torch.exp(STRETCH * _either_way(count))).ceil().long()
    places = (torch.arange(int(stretched.max())) + 0.5) * (lengths / stretched)[:, None]
    frames = frames[torch.arange(count)[:, None], places.long().clamp(max=frames.shape[1] - 1)]
    power = audio.power_of(frames) * _colours(GAIN * _either_way(count), TILT)
    return power * audio.spec_augment(torch.ones_like(power), stretched), stretched


def _noises(peaks: torch.Tensor, inside: torch.Tensor, idle: int, rate: int) -> torch.Tensor:
    """The power of a steady noise in each row, and of a burst outside its example, as (rows, frames, bands)."""
    rows, frames, white = len(inside) + idle, inside.shape[1], _white_noise(rate)
    steady, burst = NOISE[0] + (NOISE[1] - NOISE[0]) * torch.rand(2, rows)
    loudest = 10 * peaks.clamp(min=1e-12).log10() - LEAST_CLEARANCE
    steady[: len(peaks)] = loudest - 60 * torch.rand(len(peaks))
    middles, reaches = frames * torch.rand(2, rows, 1)
    during = (abs(torch.arange(frames) - middles) < reaches) & (torch.rand(rows, 1) < BURST_SHARE)
    during[: len(inside)] &= ~inside
    levels = _colours(steady, 2 * TILT) * (torch.rand(rows, 1, 1) > CLEAN_SHARE)
    levels = levels + _colours(burst, 2 * TILT) * during[:, :, None]
    return levels * white[(torch.randint(len(white), (rows, 1)) + torch.arange(frames)) % len(white)]


def _colours(decibels: torch.Tensor, tilt: float) -> torch.Tensor:
    """Factors on power, (rows, 1, bands): these gains, with a random slope of up to `tilt` decibels at each end."""
    slopes = tilt * _either_way(len(decibels))[:, None] * torch.linspace(-1, 1, audio.BANDS)
    return 10 ** ((decibels[:, None] + slopes)[:, None] / 10)


def _either_way(count: int) -> torch.Tensor:
    return 2 * torch.rand(count) - 1


@cache
def _white_noise(rate: int) -> torch.Tensor:
    """The power in the frames of ten seconds of it, with a mean of 1."""
    samples = np.random.default_rng(0).normal(size=10 * rate).astype(np.float32)
    power = audio.power_of(torch.from_numpy(audio.log_mel(samples, rate, causal=True)))[10:]
    return power / power.mean()
