"""A character language model, which carries its state from one chunk of text to the next."""

import math
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import pandas as pd
import torch
from torch.nn.functional import cross_entropy

from grukit.errors import ArgumentError, DataError
from grukit.graph import Graph, Linear, chain
from grukit.graph.metadata import Metadata
from grukit.nn.conversion.layers import array_of, layer_of
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.sources import find_files, is_path, read_text, unpack
from grukit.tasks.data.splits import (
    Splits,
    given_parts,
    part_in_name,
    part_named,
    read_part,
    report_overlap,
    split_sizes,
)
from grukit.tasks.data.tables.documents import read_documents
from grukit.tasks.data.tables.reading import ARROW, JSON, SPREADSHEETS, is_table
from grukit.tasks.layers import Dropout, map_state, recurrent
from grukit.tasks.settings import InMemory, PredictOptions, Source
from grukit.tasks.task import Scores, Task, sampling

UNKNOWN_CHARACTER = "\ufffd"  # the first of every alphabet, which stands for the characters that training never saw
CHUNK = 64  # the number of characters that gradients flow back over
CARRIED_CHUNKS = 16  # then the state starts afresh, so the model learns to start, and a checkpoint can be taken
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
    """A part of the data is the indices of its characters in `fitted["alphabet"]`."""

    defaults: ClassVar = {
        "hidden": 192,
        "layers": 2,
        "dropout": 0.1,
        "batch": 32,
        "learning_rate": 8e-3,
        "weight_decay": 0.1,
    }
    options = ("input", "id", "streaming")
    predict_options = ("length", "temperature", "seed")
    metric = chosen_by = "nll"
    baseline_name = "character frequencies"

    def prepare(self) -> Splits[torch.Tensor]:
        settings = self.settings
        if (settings.id or settings.input) and not self._is_table(settings.data):
            raise ArgumentError(f"--id and --input name columns of a table, and {settings.data} is not one")
        whole, given = given_parts(settings, self._read(settings.data), self._read)
        documents = self._documents(settings.data) if settings.id else [whole]
        for scored in given.values():
            if len(scored) > CHUNK:  # a shorter one may recur by chance
                documents = [document.replace(scored, "") for document in documents]
        if len(text := "".join(documents)) < len(whole):
            report_overlap(str(settings.data), len(whole) - len(text), len(whole), "character")
        return self.split([*filter(None, documents)] if settings.id else text, **given)

    def split(self, text: str | list[str], **given: str) -> Splits[torch.Tensor]:
        """Divide characters, or the texts of ids. The test part is the end. Without --split the validation part is
        the start, and otherwise the middle.

        That keeps the training text next to the test text, as in the customary split of nine tenths and one.
        """
        settings = self.settings
        train, valid, test = split_sizes(settings, len(text), "ids" if settings.id else "characters", HELD_OUT, given)
        train_start, valid_start = (0, train) if settings.split else (valid, 0)

        def part(start: int, size: int) -> str:
            return text[start : start + size] if isinstance(text, str) else "".join(text[start : start + size])

        counts = np.bincount(_code_points(part(train_start, train)), minlength=ord(UNKNOWN_CHARACTER) + 1)
        alphabet = [
            ord(UNKNOWN_CHARACTER),
            *(point for point in np.flatnonzero(counts).tolist() if point != ord(UNKNOWN_CHARACTER)),
        ]
        self.fitted |= {"alphabet": "".join(map(chr, alphabet)), "counts": counts[alphabet].tolist()}

        return Splits(
            self._encode_part(part(train_start, train), "the training part"),
            self._encode_part(given.get("valid", part(valid_start, valid)), "the validation part"),
            self._encode_part(given.get("test", part(train + valid, test)), "the test part"),
        )

    def read(self, source: Source) -> torch.Tensor:
        return self._encode_part(read_part(source, self._read, "test"), str(source))

    def build(self) -> NextCharacter:
        settings = self.settings
        layer = recurrent(settings.cell, EMBEDDING, settings.hidden, settings.layers, settings.dropout)
        return NextCharacter(layer, settings.hidden, settings.dropout, self._log_frequencies())

    def batches(self, data: torch.Tensor, rng: np.random.Generator) -> list[np.ndarray]:
        """Each row is a position, and whether its state is carried on. The text is a ring, cut anew every epoch."""
        chunks = math.ceil((len(data) - 1) / CHUNK)
        rows = min(self.settings.batch, chunks)
        steps = math.ceil(chunks / rows)
        lengths = [len(group) for group in np.array_split(range(steps), math.ceil(steps / CARRIED_CHUNKS))]
        passage_lengths = np.repeat(lengths, rows)  # a passage is the chunks that one row reads with one state
        order = rng.permutation(len(passage_lengths))
        starts = np.empty_like(order)
        starts[order] = rng.integers(len(data)) + CHUNK * (np.cumsum(passage_lengths[order]) - passage_lengths[order])
        return [
            np.stack([first + CHUNK * step, np.full(rows, step < length - 1)], axis=1)
            for first, length in zip(starts.reshape(-1, rows), lengths, strict=True)
            for step in range(length)
        ]

    def default_epochs(self, batches: int) -> int:
        return min(100, math.ceil(2800 / batches))

    def loss(self, model: NextCharacter, data: torch.Tensor, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        positions = (rows[:, 0] + np.arange(CHUNK + 1)[:, None]) % len(data)
        codes = data[torch.from_numpy(positions)].to(self.device, torch.int64)  # (time, batch)
        logits, state = model(codes[:-1], self.carried)
        self.carried = map_state(torch.Tensor.detach, state) if rows[0, 1] else None
        return cross_entropy(logits.flatten(0, 1), codes[1:].flatten(), reduction="sum"), codes[1:].numel()

    def score(self, model: NextCharacter, data: torch.Tensor, final: bool) -> Scores:
        """The mean loss in nats. Every character but the first is scored once."""
        count = len(data) - 1
        rows = min(32, max(1, count // SCORED_ROW))
        padding = (0, -count % rows)
        inputs = torch.nn.functional.pad(data[:-1], padding).view(rows, -1).T
        targets = torch.nn.functional.pad(data[1:], padding, value=IGNORED).view(rows, -1).T
        total, state = 0.0, None
        for given, wanted in zip(inputs.split(4 * CHUNK), targets.split(4 * CHUNK), strict=True):
            logits, state = model(given.to(self.device), state)
            total += float(
                cross_entropy(logits.flatten(0, 1), wanted.flatten().to(self.device).long(), reduction="sum")
            )
        return {"nll": total / count}

    def baseline(self, data: torch.Tensor) -> Scores:
        log_frequencies = self._log_frequencies()
        counts = torch.bincount(data[1:], minlength=len(log_frequencies))
        return {"nll": float(-(counts * log_frequencies).sum() / counts.sum())}

    def predict(self, model: NextCharacter, options: PredictOptions) -> Iterator[str]:
        """Yield the input, and then its continuation one character at a time."""
        alphabet, prompt = self.fitted["alphabet"], options.input or ""
        if isinstance(prompt, InMemory):
            prompt = self._read(prompt)["train"]
        elif is_path(prompt) and Path(prompt).is_file():
            prompt = read_text(Path(prompt), self.settings.encoding)
        generator, temperature = sampling(options, temperature=0.8)
        start = "\n" if "\n" in alphabet else alphabet[int(np.argmax(self.fitted["counts"]))]
        unread, state = self._encode(prompt or start, "the input"), None
        yield prompt
        for _ in range(options.length or 500):
            for codes in unread.split(SCORED_ROW):
                logits, state = model(codes[:, None].to(self.device), state)
            gumbel = -torch.empty(len(alphabet) - 1).exponential_(generator=generator).log()
            unread = 1 + (logits[-1, 0, 1:].cpu() + temperature * gumbel).argmax(0, keepdim=True)
            yield alphabet[int(unread)]
        yield "\n"

    def graph(self, model: NextCharacter) -> Graph:
        """It maps a one-hot character to the logits of the next."""
        one_hot, alphabet = Linear(array_of(model.embedding.weight.T)), tuple(self.fitted["alphabet"])
        graph = chain([one_hot, layer_of(model.recurrent), layer_of(model.characters)])
        return replace(graph, metadata=Metadata(task="text", labels=alphabet, vocabulary=alphabet))

    def _is_table(self, source: Source) -> bool:
        """A table that is itself text, such as CSV, is learnt as it stands unless one of its columns is named."""
        if isinstance(source, InMemory):
            return isinstance(source.content, pd.DataFrame)
        name = unpack(Path(source)).name.lower()
        is_named = bool(self.settings.input or self.settings.id) and (is_table(name) or name.endswith(JSON))
        return is_named or name.endswith(SPREADSHEETS + ARROW)

    def _documents(self, source: Source) -> list[str]:
        return read_documents(source, self.settings.input or (), self.settings.id or (), self.table_options)

    def _read(self, source: Source) -> dict[str, str]:
        """Read a file, or a folder's text files in order. If all are named after parts, they give the split."""
        if self._is_table(source):
            return {"train": "".join(self._documents(source))}
        if isinstance(source, InMemory):
            texts = np.ravel(np.array(source.content, object))
            if not all(isinstance(text, str) for text in texts):
                raise DataError(f"{source} must be a list or a column of texts, which are read as lines.")
            return {"train": "\n".join(texts)}
        path, encoding, is_new = unpack(Path(source)), self.settings.encoding, self.run_format > 1
        if not path.is_dir():
            return {"train": read_text(path, encoding)}
        suffixes = (".txt", ".md", ".tokens", ".raw")[: None if is_new else 2]
        files = find_files(path, lambda name: name.removesuffix(".gz").endswith(suffixes), ".txt or .md")
        if not files:
            raise DataError(f"{path} has no .txt or .md files. Name one text file, or a folder of those.")
        tops = {file: file.relative_to(path).parts[0] for file in files}
        names = {file: part_named(top) or part_in_name(top) * is_new for file, top in tops.items()}
        if not (all(names.values()) and "train" in names.values()):
            names = dict.fromkeys(files, "train")
        return {
            part: "\n".join(read_text(file, encoding) for file in files if names[file] == part)
            for part in {*names.values()}
        }

    def _log_frequencies(self) -> torch.Tensor:
        counts = torch.tensor(self.fitted["counts"], dtype=torch.float64) + 1
        return (counts / counts.sum()).log()

    def _encode_part(self, text: str, where: str) -> torch.Tensor:
        if len(text) < 2:
            raise DataError(f"{where} has {len(text)} character(s), which is too little text. Give a longer one.")
        return self._encode(text, where)

    def _encode(self, text: str, where: str) -> torch.Tensor:
        alphabet, points = _code_points(self.fitted["alphabet"]), _code_points(text)
        table = np.zeros(0x110000, np.int32)
        table[alphabet] = np.arange(len(alphabet))
        codes = table[points]
        if len(unseen := points[(codes == 0) & (points != ord(UNKNOWN_CHARACTER))]):
            examples = first_few(map(chr, np.unique(unseen)))
            tell_user(f"{where}: {len(unseen):,} character(s) that training never saw count as unknown: {examples}.")
        return torch.from_numpy(codes)


def _code_points(text: str) -> np.ndarray:
    return np.frombuffer(text.encode("utf-32-le", "surrogatepass"), np.uint32)
