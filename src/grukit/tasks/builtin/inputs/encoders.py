"""The first layers of a model, for each kind of input."""

from typing import Any

import torch
from torch.nn import functional

from grukit.graph import Window
from grukit.runtime.raw_data.tokens import PADDING, UNKNOWN
from grukit.tasks.data import audio
from grukit.tasks.tracing.arrays import TracedArray


class TokenEncoder(torch.nn.Module):
    size = 64

    def __init__(self, tokens: int, dropout: float) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(tokens + UNKNOWN + 1, self.size, PADDING)
        torch.nn.init.normal_(self.embedding.weight, std=0.05)  # a rare word must not start as large noise
        self.word_dropout = dropout / 2

    def forward(self, tokens: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.training and self.word_dropout:
            hidden = (torch.rand(tokens.shape, device=tokens.device) < self.word_dropout) & (tokens != PADDING)
            tokens = tokens.masked_fill(hidden, UNKNOWN)
        return self.embedding(tokens), lengths


class AudioEncoder(torch.nn.Module):
    """A convolution over time, which keeps every `stride`th step.

    A `causal` one ends at the present frame, has silence before the start, and is smaller, to suit a microcontroller.
    It gives `delay` more steps, which hear silence after the end.
    """

    def __init__(self, stride: int, augment: bool, causal: bool, delay: int = 0) -> None:
        super().__init__()
        self.stride, self.augment = stride, augment and not causal  # a causal one is trained on scenes that are varied
        self.size, self.delay = 64 if causal else 96, delay
        self.window = Window(5, 1, stride, 4, delay * stride, audio.SILENCE) if causal else Window(7, 1, stride, 3, 3)
        self.convolution = torch.nn.Linear(self.window.taps * audio.BANDS, self.size)  # faster than Conv1d here
        self.norm = torch.nn.LayerNorm(self.size)

    def forward(self, frames: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        if self.training and self.augment:
            frames = audio.spec_augment(frames, lengths)
        window = self.window
        if isinstance(frames, TracedArray):
            windows = frames[0, 0].through(window).reshape(1, 1, -1)
        else:
            is_past_end = (torch.arange(frames.shape[1]) >= lengths[:, None]).to(frames.device)
            frames = frames.masked_fill(is_past_end[..., None], window.fill) if self.delay else frames
            padded = functional.pad(frames, (0, 0, window.before, window.after), value=window.fill).flatten(1)
            windows = padded.unfold(1, window.taps * audio.BANDS, window.stride * audio.BANDS)
            lengths = (lengths - 1) // self.stride + 1 + self.delay
        return self.norm(self.convolution(windows)).relu(), lengths


class ArrayEncoder(torch.nn.Module):
    def __init__(self, fitted: dict[str, Any]) -> None:
        super().__init__()
        self.has_gaps = fitted.get("gaps", False)
        self.size = (len(fitted["mean"]) + ("duration" in fitted)) * (3 if self.has_gaps else 1)

    def forward(self, steps: torch.Tensor, lengths: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        return steps, lengths
