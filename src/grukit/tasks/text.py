"""A character language model, which carries its state from one stretch of text to the next."""

import math
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from torch.nn.functional import cross_entropy

from grukit import nn
from grukit.tasks.layers import Dropout, map_state, recurrent
from grukit.tasks.settings import Request
from grukit.tasks.sources import files_below, given_parts, is_path, part_named, read_part, report_shared, unpacked
from grukit.tasks.tables import listed, read_text
from grukit.tasks.task import Scores, Splits, Task, note, sampler

UNKNOWN = "\ufffd"  # the first character of every alphabet; it stands for those that training never saw
STRETCH = 64  # characters that gradients flow back over
CARRIED_STRETCHES = 16  # then the state starts afresh, so the model learns to start, and a checkpoint can be taken
SCORED_ROW = 2048  # scoring reads up to 32 rows side by side, none shorter than this
EMBEDDING = 64
HELD_OUT = (0.03, 0.1)
IGNORED = -100  # as a target of cross_entropy


class NextCharacter(torch.nn.Module):
    def __init__(self, layer: torch.nn.Module, hidden: int, dropout: float, log_frequencies: torch.Tensor) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(len(log_frequencies), EMBEDDING)
        self.recurrent, self.drop = layer, Dropout(dropout)
        self.characters = torch.nn.Linear(hidden, len(log_frequencies))
        self.characters.bias.data = log_frequencies.float()  # training starts from the baseline
        self.embedding.weight.data[0] = 0  # an unknown character says nothing

    def forward(self, codes: torch.Tensor, state: Any = None) -> tuple[torch.Tensor, Any]:
        output, state = self.recurrent(self.embedding(codes), state)
        return self.characters(self.drop(output)), state


class Text(Task[torch.Tensor]):
    """A split is the indices of its characters in `fitted["alphabet"]`."""

    defaults: ClassVar = {
        "hidden": 192,
        "layers": 2,
        "dropout": 0.1,
        "batch": 32,
        "learning_rate": 8e-3,
        "weight_decay": 0.1,
    }
    request_options = ("length", "temperature", "seed")
    metric = chosen_by = "nll"
    baseline_name = "character frequencies"

    def prepare(self) -> Splits[torch.Tensor]:
        whole, given = given_parts(self.settings, _read(Path(self.settings.data)), _read)
        text = whole
        for scored in given.values():
            if len(scored) > STRETCH:  # a shorter one may recur by chance
                text = text.replace(scored, "")
        if len(text) < len(whole):
            report_shared(self.settings.data, len(whole) - len(text), len(whole), "character")
        return self.split(text, **given)

    def split(self, text: str, **given: str) -> Splits[torch.Tensor]:
        """The test text is the end. Without --split the validation text is the start, and otherwise the middle.

        That keeps the training text next to the test text, as in the customary split of nine tenths and one.
        """
        settings = self.settings
        train, valid, test = settings.split_sizes(len(text), "characters", HELD_OUT, given)
        train_start, valid_start = (0, train) if settings.split else (valid, 0)
        counts = np.bincount(_code_points(text[train_start : train_start + train]), minlength=ord(UNKNOWN) + 1)
        alphabet = [ord(UNKNOWN), *(point for point in np.flatnonzero(counts).tolist() if point != ord(UNKNOWN))]
        self.fitted |= {"alphabet": "".join(map(chr, alphabet)), "counts": counts[alphabet].tolist()}

        return Splits(
            self._scored(text[train_start : train_start + train], "the training part"),
            self._scored(given.get("valid", text[valid_start : valid_start + valid]), "the validation part"),
            self._scored(given.get("test", text[train + valid : train + valid + test]), "the test part"),
        )

    def read(self, path: str) -> torch.Tensor:
        return self._scored(read_part(path, _read, "test"), path)

    def build(self) -> NextCharacter:
        settings = self.settings
        layer = recurrent(settings.cell, EMBEDDING, settings.hidden, settings.layers, settings.dropout)
        return NextCharacter(layer, settings.hidden, settings.dropout, self._log_frequencies())

    def batches(self, data: torch.Tensor, rng: np.random.Generator) -> list[np.ndarray]:
        """Rows of (position, whether the state goes on). The text is a ring, cut at a random place every epoch."""
        stretches = math.ceil((len(data) - 1) / STRETCH)
        rows = min(self.settings.batch, stretches)
        steps = math.ceil(stretches / rows)
        lengths = [len(group) for group in np.array_split(range(steps), math.ceil(steps / CARRIED_STRETCHES))]
        run_lengths = np.repeat(lengths, rows)  # a run is the stretches that one row reads with one state
        order = rng.permutation(len(run_lengths))
        starts = np.empty_like(order)
        starts[order] = rng.integers(len(data)) + STRETCH * (np.cumsum(run_lengths[order]) - run_lengths[order])
        return [
            np.stack([first + STRETCH * step, np.full(rows, step < length - 1)], axis=1)
            for first, length in zip(starts.reshape(-1, rows), lengths, strict=True)
            for step in range(length)
        ]

    def default_epochs(self, batches: int) -> int:
        return min(100, math.ceil(2800 / batches))

    def loss(self, model: NextCharacter, data: torch.Tensor, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        positions = (rows[:, 0] + np.arange(STRETCH + 1)[:, None]) % len(data)
        codes = data[torch.from_numpy(positions)].to(self.device, torch.int64)  # (time, batch)
        logits, state = model(codes[:-1], self.carried)
        self.carried = map_state(torch.Tensor.detach, state) if rows[0, 1] else None
        return cross_entropy(logits.flatten(0, 1), codes[1:].flatten(), reduction="sum"), codes[1:].numel()

    def score(self, model: NextCharacter, data: torch.Tensor, final: bool) -> Scores:
        """Nats for each character but the first, each scored once."""
        count = len(data) - 1
        rows = min(32, max(1, count // SCORED_ROW))
        padding = (0, -count % rows)
        inputs = torch.nn.functional.pad(data[:-1], padding).view(rows, -1).T
        targets = torch.nn.functional.pad(data[1:], padding, value=IGNORED).view(rows, -1).T
        total, state = 0.0, None
        for given, wanted in zip(inputs.split(4 * STRETCH), targets.split(4 * STRETCH), strict=True):
            logits, state = model(given.to(self.device), state)
            total += float(
                cross_entropy(logits.flatten(0, 1), wanted.flatten().to(self.device).long(), reduction="sum")
            )
        return {"nll": total / count}

    def baseline(self, data: torch.Tensor) -> Scores:
        log_frequencies = self._log_frequencies()
        counts = torch.bincount(data[1:], minlength=len(log_frequencies))
        return {"nll": float(-(counts * log_frequencies).sum() / counts.sum())}

    def predict(self, model: NextCharacter, request: Request) -> Iterator[str]:
        """The input, and then its continuation one character at a time."""
        alphabet, prompt = self.fitted["alphabet"], request.input or ""
        if is_path(prompt) and Path(prompt).is_file():
            prompt = read_text(Path(prompt))
        generator, temperature = sampler(request, temperature=0.8)
        start = "\n" if "\n" in alphabet else alphabet[int(np.argmax(self.fitted["counts"]))]
        unread, state = self._encode(prompt or start, "the input"), None
        yield prompt
        for _ in range(request.length or 500):
            for codes in unread.split(SCORED_ROW):
                logits, state = model(codes[:, None].to(self.device), state)
            gumbel = -torch.empty(len(alphabet) - 1).exponential_(generator=generator).log()
            unread = 1 + (logits[-1, 0, 1:].cpu() + temperature * gumbel).argmax(0, keepdim=True)
            yield alphabet[int(unread)]
        yield "\n"

    def streamable(self, model: NextCharacter) -> torch.nn.Module:
        """From one-hot characters to the logits of the next."""
        one_hot = torch.nn.Linear(model.embedding.num_embeddings, model.embedding.embedding_dim, bias=False)
        one_hot.weight.data = model.embedding.weight.T.contiguous()
        return nn.Sequential(one_hot, model.recurrent, model.characters)

    def _log_frequencies(self) -> torch.Tensor:
        counts = torch.tensor(self.fitted["counts"], dtype=torch.float64) + 1
        return (counts / counts.sum()).log()

    def _scored(self, text: str, where: str) -> torch.Tensor:
        if len(text) < 2:
            raise ValueError(f"{where} has {len(text)} character(s), which is too little text. Give a longer one.")
        return self._encode(text, where)

    def _encode(self, text: str, where: str) -> torch.Tensor:
        alphabet, points = _code_points(self.fitted["alphabet"]), _code_points(text)
        table = np.zeros(0x110000, np.int32)
        table[alphabet] = np.arange(len(alphabet))
        codes = table[points]
        if len(unseen := points[(codes == 0) & (points != ord(UNKNOWN))]):
            examples = listed(map(chr, np.unique(unseen)))
            note(f"{where}: {len(unseen):,} character(s) that training never saw count as unknown: {examples}.")
        return torch.from_numpy(codes)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)


def _read(path: Path) -> dict[str, str]:
    """A file, or a folder's .txt and .md files in the order of their names; in parts, if all are named after one."""
    path = unpacked(path)
    if not path.is_dir():
        return {"train": read_text(path)}
    files = files_below(path, lambda name: name.removesuffix(".gz").endswith((".txt", ".md")), ".txt or .md")
    if not files:
        raise ValueError(f"{path} has no .txt or .md files. Name one text file, or a folder of those.")
    names = {file: part_named(file.relative_to(path).parts[0]) for file in files}
    if not (all(names.values()) and "train" in names.values()):
        names = dict.fromkeys(files, "train")
    return {part: "\n".join(read_text(file) for file in files if names[file] == part) for part in {*names.values()}}
