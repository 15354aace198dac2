"""The effect task: a recurrent layer and a linear one, which take and give one sample at a time."""

import copy
import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch

from grukit import nn
from grukit.errors import ArgumentError, DataError
from grukit.formats.sound.recordings import process_file
from grukit.graph import Graph
from grukit.graph.metadata import Metadata
from grukit.nn.conversion import to_graph
from grukit.runtime import Model
from grukit.tasks.builtin.effect.pairs import Pair, listed_pairs
from grukit.tasks.builtin.effect.takes import Take, rate_of, read_takes
from grukit.tasks.data.audio import is_audio
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.splits import Splits, given_parts, read_part, report_overlap, split_sizes
from grukit.tasks.layers import TORCH_GRU, map_state, recurrent
from grukit.tasks.settings import PredictOptions, Source
from grukit.tasks.task import Scores, Task

CHUNK = 2048  # the samples that gradients flow back over. With fewer, the lowest frequencies are learnt worse
PASSAGE_CHUNKS = 16  # that a row reads before it jumps elsewhere
WARM_UP = 2048  # samples before a passage, which only bring the state to where it would be
# Then the state starts afresh, and a checkpoint can be taken. A model that starts afresh much sooner learns to drift.
CARRIED_PASSAGES = 8
STEPS = 10_000
INPUT_LEVEL = 0.5  # the root mean square of the sound that the layer gets
BASELINE_LAGS = 16  # A response peaks some samples after it starts, so the baseline delays the dry sound to suit.
SCORED_AT_ONCE = 2**16
PLOTTED = 400  # samples
FOLDED_CELLS = ("gru", "lstm", TORCH_GRU)  # Only one matrix reads their input, so it can take over the scaling.


class SampleBySample(torch.nn.Module):
    """It takes (time, batch, 1 + knobs), and gives (time, batch). The scales spare training the recordings' levels."""

    scales: torch.Tensor
    shifts: torch.Tensor

    def __init__(self, layer: torch.nn.Module, hidden: int, ranges: list[tuple[float, float]], level: float) -> None:
        """The range of each input becomes -1 to 1, and `level` is that of the output."""
        super().__init__()
        self.recurrent, self.output, self.level = layer, torch.nn.Linear(hidden, 1), level
        low, high = torch.tensor(ranges).T
        self.register_buffer("scales", 2 / (high - low), persistent=False)
        self.register_buffer("shifts", (low + high) / (low - high), persistent=False)

    def forward(self, x: torch.Tensor, state: Any = None) -> tuple[torch.Tensor, Any]:
        hidden, state = self.recurrent(x * self.scales + self.shifts, state)
        return self.output(hidden)[..., 0] * self.level, state


class Effect(Task[list[Take]]):
    defaults: ClassVar = {
        "hidden": 40,
        "layers": 1,
        "dropout": 0.0,
        "batch": 4,
        "learning_rate": 1e-2,
        "weight_decay": 0.01,
        "patience": 100,  # Most of the gain comes at the end, when the learning rate falls.
    }
    options = ("input", "label", "known", "latency", "streaming")
    predict_options = ("knob",)
    metric = chosen_by = "esr"
    baseline_name = "the dry sound at its best gain"
    writes_out = writes_sound = True
    averaging, max_gradient_norm = 0.02, 0.05

    def prepare(self) -> Splits[list[Take]]:
        settings = self.settings
        pairs, given = given_parts(settings, self._listed(settings.data), self._listed)
        held_out = {each.wet.path.resolve() for part in given.values() for each in part}
        kept = [each for each in pairs if each.wet.path.resolve() not in held_out]
        report_overlap(str(settings.data), len(pairs) - len(kept), len(pairs), "pair")
        self.referenced_files += [each.path for part in (kept, *given.values()) for pair in part for each in pair[:2]]
        ranges = {name: sorted(each.knobs[name] for each in kept) for name in kept[0].knobs}
        knobs = [[name, values[0], values[-1]] for name, values in ranges.items() if values[0] < values[-1]]
        if knobs:
            tell_user(f"{settings.data}: the knobs are {first_few(name for name, _, _ in knobs)}.")
        if fixed := [name for name, values in ranges.items() if values[0] == values[-1]]:
            tell_user(f"{settings.data}: left out the knob(s) {first_few(fixed)}, which never move.")
        self.fitted |= {"sample_rate": rate_of(kept[0].dry), "knobs": knobs}
        whole, latencies = read_takes(kept, self.fitted["sample_rate"], self._knob_names, settings.latency)
        if settings.latency is None:
            span = " to ".join(map(str, sorted({min(latencies), max(latencies)})))
            swapped = " If it was not cut, the two may be swapped." * (max(latencies) < -16)
            tell_user(f"{settings.data}: the processed sound has a latency of {span} samples, now taken out.{swapped}")
        self.fitted["latency"] = int(np.median(latencies))

        total = sum(len(each.dry) for each in whole)
        parts: dict[str, list[Take]] = {name: [] for name in Splits._fields}
        ends = np.cumsum([0, *split_sizes(settings, total, "samples", given=given)]) / total
        for take in whole:  # Each is divided along time, so that every part has every setting of the knobs.
            places = np.round(ends * len(take.dry)).astype(int).tolist()
            for name, start, stop in zip(parts, places, places[1:], strict=False):
                parts[name].append(take.cut(start, stop))
        parts |= {name: self._takes(part) for name, part in given.items()}
        for name, part in parts.items():
            _check_audible(part, f"the {name} part of {settings.data}")
        if (shortest := min(len(each.dry) for each in parts["train"])) < WARM_UP:
            raise DataError(f"--split leaves only {shortest} samples of a recording to train on. Give training more.")
        dry, wet = _energies(parts["train"])
        self.fitted["lag"], gain = _best_lag_and_gain(parts["train"])
        count = sum(len(each.dry) for each in parts["train"])
        fitted = {"dry_level": (dry / count) ** 0.5, "wet_level": (wet / count) ** 0.5, "gain": gain}
        self.fitted |= {name: float(f"{value:.4g}") for name, value in fitted.items()}  # the same on any processor
        return Splits(**parts)

    def read(self, source: Source) -> list[Take]:
        return _check_audible(self._takes(read_part(source, self._listed, "test")), str(source))

    def build(self) -> SampleBySample:
        settings, fitted, hidden = self.settings, self.fitted, self.settings.hidden
        layer = recurrent(settings.cell, 1 + len(fitted["knobs"]), hidden, settings.layers, settings.dropout)
        if settings.cell in ("gru", TORCH_GRU):  # Its units start out remembering from one sample to hundreds.
            layer.bias_hh_l0.data[hidden : 2 * hidden] = torch.linspace(-2, 6, hidden)
        peak, knobs = fitted["dry_level"] / INPUT_LEVEL, [(low, high) for _, low, high in fitted["knobs"]]
        for each in layer.parameters():
            each.register_hook(_without_overflow)
        return SampleBySample(layer, hidden, [(-peak, peak), *knobs], fitted["wet_level"])

    def batches(self, data: list[Take], rng: np.random.Generator) -> list[np.ndarray]:
        """Each row is a take, a position in it, whether a passage starts there, and whether the state is carried on."""
        lengths, rows = np.array([len(each.dry) for each in data]), self.settings.batch
        chunks = min(PASSAGE_CHUNKS, lengths.min() // CHUNK)
        passages = CARRIED_PASSAGES * math.ceil(lengths.sum() / (rows * CHUNK * chunks * CARRIED_PASSAGES))
        takes = rng.choice(len(data), (passages, rows), p=lengths / lengths.sum())
        starts = rng.integers(0, lengths[takes] - chunks * CHUNK + 1)
        starts[starts < WARM_UP] = 0  # There the model starts afresh, as it will when it is used.
        return [
            np.stack(np.broadcast_arrays(own, first + CHUNK * step, step == 0, step < chunks - 1 or goes_on), axis=1)
            for own, first, goes_on in zip(
                takes, starts, np.arange(1, passages + 1) % CARRIED_PASSAGES > 0, strict=True
            )
            for step in range(chunks)
        ]

    def default_epochs(self, batches: int) -> int:
        return math.ceil(STEPS / batches)

    def uses_muon(self) -> bool:
        return True

    def loss(self, model: SampleBySample, data: list[Take], rows: np.ndarray) -> tuple[torch.Tensor, float]:
        takes, starts, state = [data[each] for each in rows[:, 0]], rows[:, 1], self.carried
        if rows[0, 2]:
            with torch.no_grad():
                state = model(self._input(takes, np.maximum(starts - WARM_UP, 0), WARM_UP), state)[1]
            state = map_state(torch.tensor(starts > 0, device=self.device)[:, None].mul, state)
        result, state = model(self._input(takes, starts, CHUNK), state)
        self.carried = map_state(torch.Tensor.detach, state) if rows[0, 3] else None
        wanted = np.stack([take.wet[start : start + CHUNK] for take, start in zip(takes, starts, strict=True)], 1)
        errors = result - torch.from_numpy(wanted).to(self.device)
        return errors.square().sum() / self.fitted["wet_level"] ** 2, errors.numel()

    def score(self, model: SampleBySample, data: list[Take], final: bool) -> Scores:
        """The error-to-signal ratio: the energy of the error, over that of the processed sound."""
        return _ratio(data, (self._result(model, each) for each in data))

    def baseline(self, data: list[Take]) -> Scores:
        gain, lag = self.fitted["gain"], self.fitted["lag"]
        return _ratio(data, (gain * each.late_dry(lag)[each.context :] for each in data))

    def details(self, model: SampleBySample, test: list[Take]) -> dict[str, Any]:
        """The loudest stretch of the test part, and the one with the largest error."""
        found: dict[str, tuple[float, dict[str, list[float]]]] = {}
        for take in test:
            sounds = {"dry": take.dry[take.context :], "processed": take.wet[take.context :]}
            sounds["model"] = self._result(model, take)
            for title, signal in (("loudest", sounds["processed"]), ("worst", sounds["model"] - sounds["processed"])):
                energies = np.add.reduceat(signal**2, range(0, len(signal), PLOTTED)) if len(signal) else np.array([-1])
                if energies.max() > found.get(title, (-1,))[0]:
                    stretch = slice(PLOTTED * energies.argmax(), PLOTTED * (energies.argmax() + 1))
                    shown = {name: [float(f"{x:.4g}") for x in each[stretch]] for name, each in sounds.items()}
                    found[title] = energies.max(), shown
        known = {name: self.fitted[name] for name in ("sample_rate", "latency")}
        return known | {"waveforms": {title: shown for title, (_, shown) in found.items()}}

    def predict(self, model: SampleBySample, options: PredictOptions) -> Iterator[str]:
        if not isinstance(options.input, str) or options.out is None:
            raise ArgumentError(
                "an effect takes a recording and writes one: grukit predict RUN IN.wav --out OUT.wav. For arrays, use "
                "run.to_model().process(samples, sample_rate)"
            )
        seconds = process_file(
            Model(self.graph(model)), Path(options.input), options.out, options.knob, options.overwrite
        )
        return iter([f"Wrote {options.out} ({seconds:,.1f} s).\n"])

    @torch.no_grad()
    def graph(self, model: SampleBySample) -> Graph:
        """With the scales inside the weights, a GRU or an LSTM is the two layers that plug-ins expect."""
        model = copy.deepcopy(model).cpu()
        if self.settings.cell == TORCH_GRU:  # grukit's own layer has the same weights.
            weights = model.recurrent.state_dict()
            with torch.random.fork_rng(devices=[]):
                model.recurrent = nn.GRU(len(model.scales), self.settings.hidden, self.settings.layers)
            model.recurrent.load_state_dict(weights)
        layers: list[torch.nn.Module] = [model.recurrent, model.output]
        for each in model.output.parameters():
            each.mul_(model.level)
        if self.settings.cell in FOLDED_CELLS:
            weight, bias = model.recurrent.get_parameter("weight_ih_l0"), model.recurrent.get_parameter("bias_ih_l0")
            bias.add_(weight @ model.shifts)
            weight.mul_(model.scales)
        else:
            layers.insert(0, torch.nn.utils.skip_init(torch.nn.Linear, len(model.scales), len(model.scales)))
            layers[0].load_state_dict({"weight": model.scales.diag(), "bias": model.shifts})
        knobs = tuple(map(tuple, self.fitted["knobs"]))
        columns = ("sample", *self._knob_names) if knobs else ()
        metadata = Metadata(self.fitted["sample_rate"], task="effect", knobs=knobs, input_columns=columns)
        return replace(to_graph(nn.Sequential(*layers)), metadata=metadata)

    @property
    def _knob_names(self) -> list[str]:
        return [name for name, _, _ in self.fitted["knobs"]]

    def _listed(self, source: Source) -> dict[str, list[Pair]]:
        own = source == self.settings.data or not any(map(is_audio, self.settings.input or ()))
        settings = self.settings if own else replace(self.settings, input=None, label=None)  # Those name DATA's files.
        return listed_pairs(source, settings, self.table_options)

    def _takes(self, pairs: list[Pair]) -> list[Take]:
        fitted = self.fitted
        return read_takes(pairs, fitted["sample_rate"], self._knob_names, self.settings.latency, fitted["latency"])[0]

    def _input(self, takes: list[Take], starts: Any, length: int) -> torch.Tensor:
        x = np.empty((length, len(takes), 1 + len(takes[0].knobs)), np.float32)
        x[..., 0] = np.stack([take.dry[start : start + length] for take, start in zip(takes, starts, strict=True)], 1)
        x[..., 1:] = [each.knobs for each in takes]
        return torch.from_numpy(x).to(self.device)

    def _result(self, model: SampleBySample, take: Take) -> np.ndarray:
        parts, state = [np.zeros(0, np.float32)], None
        for start in range(0, len(take.dry), SCORED_AT_ONCE):
            result, state = model(self._input([take], [start], min(SCORED_AT_ONCE, len(take.dry) - start)), state)
            parts.append(result[:, 0].cpu().numpy())
        return np.concatenate(parts)[take.context :]


def _without_overflow(gradient: torch.Tensor) -> torch.Tensor:
    """Over so many steps, one passage can overflow the gradient of a healthy model. Clipping does the rest."""
    return gradient.nan_to_num(0, 0, 0).clamp_(-1e12, 1e12)


def _dot(first: np.ndarray, second: np.ndarray) -> float:
    return float((first * second).sum(dtype=np.float64))


def _energies(takes: list[Take]) -> tuple[float, float]:
    """Of the dry and of the processed sound, where they are scored."""
    scored = [(each.dry[each.context :], each.wet[each.context :]) for each in takes]
    return sum(_dot(dry, dry) for dry, _ in scored), sum(_dot(wet, wet) for _, wet in scored)


def _best_lag_and_gain(takes: list[Take]) -> tuple[int, float]:
    """Those with which the dry sound comes nearest to the processed one."""
    overlaps = [sum(_dot(each.late_dry(lag), each.wet) for each in takes) for lag in range(BASELINE_LAGS)]
    lag = int(np.argmax(np.abs(overlaps)))
    return lag, overlaps[lag] / sum(_dot(late := each.late_dry(lag), late) for each in takes)


def _ratio(takes: list[Take], results: Iterator[np.ndarray]) -> Scores:
    errors = (result - take.wet[take.context :] for take, result in zip(takes, results, strict=True))
    return {"esr": sum(_dot(each, each) for each in errors) / _energies(takes)[1]}


def _check_audible(takes: list[Take], where: str) -> list[Take]:
    if not all(_energies(takes)):
        raise DataError(f"{where} is silent. Trim the silence from the recordings' ends, or change --split.")
    return takes
