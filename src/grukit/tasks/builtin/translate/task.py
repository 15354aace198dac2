"""Translation. Pairs of sentences are cut into subwords, and an encoder and a decoder learn from them."""

import base64
import io
import math
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import zip_longest
from pathlib import Path
from typing import Any, ClassVar

import numpy as np
import torch
from sacrebleu.metrics import BLEU
from sentencepiece import SentencePieceProcessor, SentencePieceTrainer

from grukit.errors import ArgumentError, DataError
from grukit.tasks import batching
from grukit.tasks.builtin.translate.model import END, PAD, START, UNKNOWN, EncoderDecoder, beam_search
from grukit.tasks.builtin.words import separate_words
from grukit.tasks.data.messages import tell_user
from grukit.tasks.data.sources import is_path, read_text
from grukit.tasks.data.splits import Splits, report_overlap, split_sizes
from grukit.tasks.data.tables.reading import is_table, read_table
from grukit.tasks.data.tables.sentence_pairs import Pair, read_pairs, sentence
from grukit.tasks.data.tables.table import as_text
from grukit.tasks.settings import InMemory, PredictOptions, Source
from grukit.tasks.task import Scores, Task

SUBWORDS = 3_000  # for each language; the output layer is the largest product of a step
MAX_HELD_OUT = 2_000  # source sentences in each of the validation and test parts, without --split
BEAM = 4
SEARCHED_ROWS = 512  # the number of hypotheses that advance together
CURLY_QUOTES = {"‘": "'", "’": "'", "“": '"', "”": '"'}  # read as straight ones where training never saw them
Tokens = list[list[int]]


@dataclass(frozen=True)
class Sentences:
    pairs: list[Pair]
    sources: Tokens
    targets: Tokens

    @cached_property
    def lengths(self) -> np.ndarray:
        """The keys that batches are sorted by: the target's length, which costs most, and then the source's."""
        return np.array([len(t) + 1 - 1 / (len(s) + 1) for s, t in zip(self.sources, self.targets, strict=True)])

    @cached_property
    def references(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for source, target in self.pairs:
            found[source].append(target)
        return found


class Translate(Task[Sentences]):
    defaults: ClassVar = {
        "hidden": 256,
        "layers": 1,
        "dropout": 0.1,
        "batch": 128,
        "learning_rate": 2e-3,
        "attention": True,
    }
    options = ("input", "label", "id", "attention")
    predict_options = ("beam",)
    metric, chosen_by = "bleu", "nll"
    baseline_name = "copying the source"
    averaging = 0.03

    def prepare(self) -> Splits[Sentences]:
        """The pairs of an id, or else those of a source sentence in any letter case or punctuation, stay together."""
        settings = self.settings
        groups: dict[Any, list[Pair]] = defaultdict(list)
        pairs, self.fitted["columns"], ids = self._read_pairs(settings.data, settings.id or ())
        given = {name: self._read_pairs(path)[0] for name, path in settings.given_files.items()}
        for pair, number in _without_scored(str(settings.data), [*zip(pairs, ids, strict=True)], given.values()):
            groups[number if settings.id else _key(pair.source)].append(pair)
        keys = sorted(groups)
        share = min(0.1, MAX_HELD_OUT / (len(pairs) if settings.id else len(keys)))
        sizes = split_sizes(settings, len(keys), "id(s)" if settings.id else "source sentence(s)", (share, share))
        order = np.random.default_rng(0).permutation(len(keys))
        parts = np.split(order, np.cumsum(sizes[::-1]))[2::-1]  # the test part is cut first, so it is stable
        train, valid, test = ([pair for index in part for pair in groups[keys[index]]] for part in parts)
        if settings.id:  # one sentence may stand under several ids
            train = [
                pair for pair, _ in _without_scored(str(settings.data), [(pair, 0) for pair in train], [valid, test])
            ]
        self.fitted |= {side: _learn_subwords([getattr(pair, side) for pair in train]) for side in Pair._fields}
        return Splits(
            self._encode(train, "the training part"),
            self._encode(given.get("valid", valid), "the validation part"),
            self._encode(given.get("test", test), "the test part"),
        )

    def read(self, source: Source) -> Sentences:
        return self._encode(self._read_pairs(source)[0], str(source))

    def build(self) -> EncoderDecoder:
        return EncoderDecoder(self.settings, len(self._subwords["source"]), len(self._subwords["target"]))

    def batches(self, data: Sentences, rng: np.random.Generator) -> list[np.ndarray]:
        return batching.by_length(data.lengths, self.settings.batch, rng)

    def default_epochs(self, batches: int) -> int:
        return min(100, math.ceil(2000 / batches))

    def loss(self, model: EncoderDecoder, data: Sentences, rows: np.ndarray) -> tuple[torch.Tensor, float]:
        encoded = model.encode(self._padded([[*data.sources[row], END] for row in rows]))
        target = self._padded([[START, *data.targets[row], END] for row in rows])
        wanted = target[:, 1:] != PAD
        features, _ = model.decode(target[:, :-1], encoded, lengths=wanted.sum(1))
        return model.summed_loss(features[wanted], target[:, 1:][wanted]), int(wanted.sum())

    def score(self, model: EncoderDecoder, data: Sentences, final: bool) -> Scores:
        losses = [self.loss(model, data, rows) for rows in batching.by_length(data.lengths, self.settings.batch)]
        nll = {"nll": sum(float(loss) for loss, _ in losses) / sum(count for _, count in losses)}
        if not final:
            return nll
        sources = {pair.source: tokens for pair, tokens in zip(data.pairs, data.sources, strict=True)}
        return self._bleu_scores(self._translate(model, list(sources.values()), BEAM), data) | nll

    def baseline(self, data: Sentences) -> Scores:
        return self._bleu_scores(list(data.references), data)

    def predict(self, model: EncoderDecoder, options: PredictOptions) -> Iterator[str]:
        """Translate each line of the input into one line. An empty line stays empty."""
        if options.input is None:
            raise ArgumentError("give a sentence to translate, or a file with one sentence on each line")
        if isinstance(given := options.input, InMemory):
            cells = np.array(given.content, object)
            if cells.ndim > 1 and cells.shape[1] > 1:
                table = read_table(given)
                cells = table.text(table.find(self.fitted["columns"][0])).to_numpy()
            name, lines = given.name, [" ".join(as_text(cell).split()) for cell in cells.ravel()]
        elif is_path(given) and Path(given).is_file():
            if is_table(given) and not given.lower().removesuffix(".gz").endswith(".tsv"):
                raise DataError(f"{given} is a table. Save its sentences as a .txt file, one on each line.")
            name, lines = given, read_text(Path(given), self.settings.encoding).removesuffix("\n").split("\n")
        else:
            name, lines = "the input", given.removesuffix("\n").split("\n")
        if tabbed := sum("\t" in line.strip() for line in lines):
            tell_user(f"{name}: {tabbed:,} line(s) have a tab. Only what stands before it is translated.")
        where = lambda row: f"{name}, line {row + 1}"  # noqa: E731
        texts = [sentence(line.strip().partition("\t")[0], where, row) for row, line in enumerate(lines)]
        sources = self._tokens("source", [*map(self._composed, texts)], name)
        for start in range(0, len(sources), 4 * SEARCHED_ROWS):
            block = sources[start : start + 4 * SEARCHED_ROWS]
            yield "".join(f"{line}\n" for line in self._translate(model, block, options.beam or BEAM))

    @cached_property
    def _subwords(self) -> dict[str, SentencePieceProcessor]:
        return {side: SentencePieceProcessor(model_proto=base64.b64decode(self.fitted[side])) for side in Pair._fields}

    def _read_pairs(self, path: Source, id: Sequence[str] = ()) -> tuple[list[Pair], list[str], list[int]]:
        source, target = self.settings.input or (None,), self.settings.label or (None,)
        if len(source) > 1 or len(target) > 1:
            raise ArgumentError("translation takes one --input column and one --label column")
        trained = self.fitted.get("columns", ())
        pairs, columns, ids = read_pairs(path, source[0], target[0], trained, self.table_options, id)
        return [Pair(*map(self._composed, pair)) for pair in pairs], columns, ids

    def _composed(self, text: str) -> str:
        """Join each letter with its accents (NFC), so that both ways of storing them are the same text."""
        return text if self.run_format == 1 else unicodedata.normalize("NFC", text)

    def _bleu_scores(self, translations: list[str], data: Sentences) -> Scores:
        """BLEU against all the translations that the data has of each source, and against the first alone."""
        references, always_four = list(data.references.values()), self.run_format == 1
        return {
            "bleu": bleu(translations, references, always_four),
            "bleu_one_reference": bleu(translations, [texts[:1] for texts in references], always_four),
        }

    def _tokens(self, side: str, texts: Sequence[str], where: str) -> Tokens:
        subwords = self._subwords[side]
        plain = {ord(curly): straight for curly, straight in CURLY_QUOTES.items() if subwords[curly] == UNKNOWN}
        tokens = subwords.encode([text.translate(plain) for text in texts], num_threads=torch.get_num_threads())
        if unknown := sum(UNKNOWN in row for row in tokens):
            tell_user(
                f"{where}: {unknown:,} {side} sentence(s) have characters that training never saw, read as unknown."
            )
        return tokens

    def _encode(self, pairs: list[Pair], where: str) -> Sentences:
        sources, targets = zip(*pairs, strict=True)
        return Sentences(pairs, self._tokens("source", sources, where), self._tokens("target", targets, where))

    def _padded(self, rows: Tokens) -> torch.Tensor:
        longest = max(map(len, rows))
        padded = np.array([row + [PAD] * (longest - len(row)) for row in rows], np.int64)
        return torch.from_numpy(padded).to(self.device)

    def _translate(self, model: EncoderDecoder, sources: Tokens, beam: int) -> list[str]:
        lengths = np.array([len(source) for source in sources])
        limits = torch.tensor(np.where(lengths, 3 * lengths + 10, 0), device=self.device)
        translations = [""] * len(sources)
        for rows in batching.by_length(lengths, SEARCHED_ROWS // beam):
            found = beam_search(model, self._padded([[*sources[row], END] for row in rows]), beam, limits[rows])
            for row, tokens in zip(rows, found, strict=True):
                translations[row] = self._subwords["target"].decode(tokens)
        return translations


def _without_scored(source: str, rows: list[tuple[Pair, int]], scored: Iterable[list[Pair]]) -> list[tuple[Pair, int]]:
    """The pairs, each with its id, whose source sentence none of the `scored` parts has."""
    keys = [_key(pair.source) for pair, _ in rows]
    shared = {_key(pair.source) for pairs in scored for pair in pairs} & {*keys}
    report_overlap(source, len(shared), len({*keys}), "source sentence")
    return [row for row, key in zip(rows, keys, strict=True) if key not in shared]


def _key(source: str) -> str:
    return re.sub(r"\W+", "", source.casefold()) or source


def _learn_subwords(sentences: list[str]) -> str:
    """Train a SentencePiece model that knows every character of the sentences, and return it in base 64."""
    model = io.BytesIO()
    SentencePieceTrainer.train(
        sentence_iterator=iter(dict.fromkeys(sentences)),
        model_writer=model,
        model_type="bpe",
        vocab_size=max(SUBWORDS, 2 * len(set("".join(sentences)))),
        hard_vocab_limit=False,
        character_coverage=1.0,
        normalization_rule_name="identity",
        max_sentence_length=2**14,
        pad_id=PAD,
        unk_id=UNKNOWN,
        bos_id=START,
        eos_id=END,
        num_threads=1,
        minloglevel=2,
    )
    return base64.b64encode(model.getvalue()).decode()


def bleu(translations: list[str], references: list[list[str]], always_four: bool = False) -> float:
    """sacreBLEU's corpus score, given one or more references for each translation.

    References that are all shorter than four words have no 4-grams, and even perfect translations would score 0. Unless
    `always_four`, only the n-grams that they are long enough for are then counted.
    """
    references = [[separate_words(text) for text in texts] for texts in references]
    tokenize = BLEU().tokenizer
    longest = max(min(len(tokenize(text).split()) for text in texts) for texts in references)
    metric = BLEU(force=True, max_ngram_order=4 if always_four else min(4, max(1, longest)))
    return metric.corpus_score([*map(separate_words, translations)], [*zip_longest(*references)]).score
