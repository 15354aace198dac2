"""Polyphonic music: from the chords so far, the probability of each piano key in the next one."""

import math
import os
from collections.abc import Collection, Iterator
from dataclasses import replace
from itertools import count, pairwise
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn.functional import binary_cross_entropy_with_logits
from torch.nn.utils.rnn import pad_sequence

from grukit.errors import ArgumentError, DataError
from grukit.graph import Activation, Graph, chain
from grukit.graph.metadata import Metadata
from grukit.nn.conversion.layers import layer_of
from grukit.tasks import batching, run_folder
from grukit.tasks.data import piano_rolls
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.piano_rolls import KEYS, Piece
from grukit.tasks.data.splits import NO_PART, Splits, given_parts, read_part, report_overlap, split_sizes
from grukit.tasks.layers import Dropout, recurrent
from grukit.tasks.settings import PredictOptions, Settings, Source
from grukit.tasks.task import Scores, Task, sampling

Rolls = list[torch.Tensor]  # each (steps, 88), bool

WINDOW = 256  # training cuts longer pieces into windows of at most this many steps
SCORED_STEPS = 65_536  # in one batch, when scoring
DEFAULT_GRID = 2  # steps per beat for rolls, which do not say how long a step is

# A small collection is limited by overfitting, so it is augmented. A large one is limited by the speed of learning.
FEW_STEPS, MANY_STEPS = 15_000, 50_000
TRANSPOSED_SHARE, MAX_SEMITONES, KEY_DROPOUT = 0.6, 5, 0.1  # beyond FEW_STEPS, the shares fall in proportion


class NextChord(torch.nn.Module):
    def __init__(
        self, layer: torch.nn.Module, hidden: int, dropout: float, augmentation: float, frequencies: list[float]
    ) -> None:
        super().__init__()
        self.drop_keys, self.recurrent, self.drop = Dropout(KEY_DROPOUT * augmentation), layer, Dropout(dropout)
        self.keys = torch.nn.Linear(hidden, KEYS)
        self.keys.bias.data = torch.logit(torch.tensor(frequencies))  # training starts from the baseline

    def forward(self, chords: torch.Tensor, state: Any = None, lengths: Any = None) -> tuple[torch.Tensor, Any]:
        output, state = self.recurrent(self.drop_keys(chords), state, lengths)
        return self.keys(self.drop(output)), state


class Music(Task[Rolls]):
    defaults: ClassVar = {
        "hidden": 160,
        "layers": 1,
        "dropout": 0.15,
        "batch": 8,
        "learning_rate": 1e-2,
        "weight_decay": 0.1,
    }
    options = ("streaming",)
    predict_options = ("length", "temperature", "seed")
    metric = chosen_by = "nll"
    baseline_name = "key frequencies"
    writes_out = True

    def __init__(self, settings: Settings, *arguments: Any, **keywords: Any) -> None:
        if settings.hidden and settings.dropout is None:  # a narrow layer has no units to spare
            share = self.defaults["dropout"] * min(2, settings.hidden / self.defaults["hidden"])
            settings = replace(settings, dropout=round(share, 3))
        super().__init__(settings, *arguments, **keywords)

    def prepare(self) -> Splits[Rolls]:
        parts = self._parts()
        self.fitted.setdefault("steps_per_beat", piano_rolls.fitting_grid(parts["train"]) or DEFAULT_GRID)
        train, valid, test = (self._rolls(parts[name], f"the {name} part") for name in ("train", "valid", "test"))
        # A run that resumes keeps the figures that it started with, even if its release read a MIDI file differently.
        down = torch.stack([roll.sum(0) for roll in train]).sum(0)
        self.fitted.setdefault("steps", sum(map(len, train)))
        self.fitted.setdefault("frequencies", ((down + 0.5) / (self.fitted["steps"] + 1)).tolist())
        return Splits([window for roll in train for window in _windows(roll)], valid, test)

    def read(self, source: Source) -> Rolls:
        return self._rolls(read_part(source, piano_rolls.read_pieces, "test"), str(source))

    def build(self) -> NextChord:
        settings = self.settings
        layer = recurrent(settings.cell, KEYS, settings.hidden, settings.layers, settings.dropout)
        return NextChord(layer, settings.hidden, settings.dropout, self._augmentation, self.fitted["frequencies"])

    def batches(self, data: Rolls, rng: np.random.Generator) -> list[np.ndarray]:
        return batching.by_length(np.array([len(roll) for roll in data]), self.settings.batch, rng)

    def default_epochs(self, batches: int) -> int:
        return math.ceil(3000 / batches)

    def loss(self, model: NextChord, data: Rolls, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        """Binary cross-entropy, summed over the keys, for every step but the first of each piece."""
        pieces = [data[row] for row in rows]
        if model.training:
            pieces = [
                _transposed(piece) if torch.rand(()) < TRANSPOSED_SHARE * self._augmentation else piece
                for piece in pieces
            ]
        chords = pad_sequence(pieces).to(self.device, torch.float32)  # (time, batch, keys)
        lengths = torch.tensor([len(piece) - 1 for piece in pieces])
        valid = (torch.arange(len(chords) - 1)[:, None] < lengths).to(self.device)
        logits, _ = model(chords[:-1], lengths=lengths)
        return binary_cross_entropy_with_logits(logits[valid], chords[1:][valid], reduction="sum"), int(lengths.sum())

    def score(self, model: NextChord, data: Rolls, final: bool) -> Scores:
        lengths = np.array([len(roll) for roll in data])
        batches = batching.by_length(lengths, max(1, min(32, SCORED_STEPS // int(lengths.max()))))
        total = sum(float(self.loss(model, data, rows)[0]) for rows in batches)
        return {"nll": total / (lengths - 1).sum()}

    def baseline(self, data: Rolls) -> Scores:
        down = sum(roll[1:].sum(0) for roll in data) / sum(len(roll) - 1 for roll in data)
        logits = torch.logit(torch.tensor(self.fitted["frequencies"]))
        return {"nll": float(binary_cross_entropy_with_logits(logits, torch.as_tensor(down), reduction="sum"))}

    def predict(self, model: NextChord, options: PredictOptions) -> Iterator[str]:
        """Continue the first piece of the input, or start from silence, and write the whole as MIDI."""
        if options.out and options.out.suffix.lower() in (".csv", ".txt"):
            raise ArgumentError(f"music is written as MIDI, not as {options.out.suffix}. End --out in .mid.")
        chords = [torch.zeros(KEYS)]
        if options.input is not None:
            pieces = read_part(options.input, piano_rolls.read_pieces, "test")
            if len(pieces) > 1:
                tell_user(f"{options.input} has {len(pieces):,} pieces: the first is continued.")
            chords = list(self._roll(pieces[0]).float()) or chords
        generator, temperature = sampling(options)
        length, unheard, state = options.length or 128, torch.stack(chords), None
        for _ in range(length):
            logits, state = model(unheard[:, None].to(self.device), state)
            noise = torch.logit(torch.rand(KEYS, generator=generator), eps=1e-7)
            chords.append((logits[-1, 0].cpu() > temperature * noise).float())
            unheard = chords[-1][None]
        names = ((options.run or Path()) / f"sample-{number}.mid" for number in count(1))
        out = options.out or next(name for name in names if not os.path.lexists(name))
        roll = torch.stack(chords if options.input else chords[1:]).numpy()
        run_folder.write(out, piano_rolls.midi_bytes(roll, self.fitted["steps_per_beat"]))
        yield f"Wrote {out}, with {length:,} new steps.\n"

    def graph(self, model: NextChord) -> Graph:
        notes = tuple(str(piano_rolls.LOWEST_NOTE + key) for key in range(KEYS))
        graph = chain([layer_of(model.recurrent), layer_of(model.keys), Activation("sigmoid")])
        return replace(graph, metadata=Metadata(task="music", input_columns=notes, output_columns=notes))

    def uses_muon(self) -> bool:
        return self.fitted["steps"] >= MANY_STEPS

    @property
    def _augmentation(self) -> float:
        """How strongly training is augmented, from 0 to 1. Without dropout it is 0, so that there is no noise."""
        return min(1.0, FEW_STEPS / self.fitted["steps"]) if self.settings.dropout else 0.0

    def _parts(self) -> dict[str, list[Piece]]:
        settings = self.settings
        pieces, given = given_parts(settings, self._own_parts(), piano_rolls.read_pieces)
        scored = {_content(piece) for name in settings.given_files for piece in given[name]}  # DATA's own split stands
        kept = [piece for piece in pieces if _content(piece) not in scored]
        report_overlap(str(settings.data), len(pieces) - len(kept), len(pieces), "piece")
        return ({"train": kept} if len(given) == 2 and not settings.split else self._divide(kept, given)) | given

    def _own_parts(self) -> dict[str, list[Piece]]:
        """DATA's pieces by part. Those that are to be divided are under "train"."""
        data, split = self.settings.data, self.settings.split
        parts = piano_rolls.read_pieces(data)
        if len(parts) == 1 or (split and self.run_format == 1):
            return {"train": [piece for pieces in parts.values() for piece in pieces]}
        if NO_PART in parts and "train" in parts and not split:
            raise DataError(f"{data} has pieces in none of train, valid and test. Move them, or use --split.")
        if not (train := [*parts.pop("train", ()), *parts.pop(NO_PART, ())]):
            raise DataError(f"{data} has no part to train on. Add one called train.")
        return {"train": train} | parts

    def _divide(self, pieces: list[Piece], given: Collection[str]) -> dict[str, list[Piece]]:
        """Whole pieces go to the parts at random, always in the same way. Copies of a piece count once."""
        distinct = list({_content(piece): piece for piece in pieces}.values())
        if len(distinct) < len(pieces):
            tell_user(f"{self.settings.data}: left out {len(pieces) - len(distinct):,} exact copies of other pieces.")
        order = iter(np.random.default_rng(0).permutation(len(distinct)))
        sizes = split_sizes(self.settings, len(distinct), "piece(s)", given=given)
        return {
            part: [distinct[next(order)] for _ in range(size)] for part, size in zip(Splits._fields, sizes, strict=True)
        }

    def _roll(self, piece: Piece) -> torch.Tensor:
        return torch.from_numpy(
            piece.roll(self.fitted["steps_per_beat"]) if isinstance(piece, piano_rolls.MidiNotes) else piece
        )

    def _rolls(self, pieces: list[Piece], where: str) -> Rolls:
        kept = [roll for roll in map(self._roll, pieces) if len(roll) > 1]
        if not kept:
            raise DataError(f"{where} has no piece of two steps or more, so there is nothing to predict.")
        if len(kept) < len(pieces):
            tell_user(f"{where}: left out {len(pieces) - len(kept):,} piece(s) of fewer than two steps.")
        return kept


def _content(piece: Piece) -> bytes:
    return (piece.notes if isinstance(piece, piano_rolls.MidiNotes) else piece).tobytes()


def _transposed(roll: torch.Tensor) -> torch.Tensor:
    """Transpose a roll into a random nearby key, without pushing a note off the keyboard."""
    used = np.flatnonzero(roll.numpy().any(0))
    down, up = min(MAX_SEMITONES, used.min(initial=KEYS)), min(MAX_SEMITONES, KEYS - 1 - used.max(initial=0))
    return roll.roll(int(torch.randint(-down, up + 1, ())), dims=1)


def _windows(roll: torch.Tensor) -> Rolls:
    """Cut a roll into nearly equal windows. They overlap by one step, so that every step is predicted once."""
    predicted = len(roll) - 1
    edges = np.linspace(0, predicted, math.ceil(predicted / WINDOW) + 1).astype(int)
    return [roll[start : end + 1] for start, end in pairwise(edges)]
