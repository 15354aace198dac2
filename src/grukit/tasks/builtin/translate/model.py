"""An encoder and a decoder with attention, and beam search."""

import math
from functools import partial
from typing import Any, NamedTuple

import torch

from grukit.tasks.layers import Dropout, map_state, recurrent
from grukit.tasks.settings import Settings

PAD, UNKNOWN, START, END = range(4)
LOSS_BLOCK = 256  # tokens


class EncodedSource(NamedTuple):
    summary: torch.Tensor  # (sentences, hidden)
    values: torch.Tensor  # (sentences, source tokens, hidden)
    padding: torch.Tensor  # (sentences, 1, source tokens): 0 at a token, -inf after the end


class EncoderDecoder(torch.nn.Module):
    """The decoder reads the encoder's summary at every step (Cho et al. 2014), which suits the state of any cell.

    Attention acts on the decoder's output and is not fed back, so that training runs a whole sentence in one call.
    """

    def __init__(self, settings: Settings, source_tokens: int, target_tokens: int) -> None:
        super().__init__()
        hidden, half = settings.hidden, math.ceil(settings.hidden / 2)
        stack = {"layers": settings.layers, "dropout": settings.dropout, "batch_first": True}
        self.source_embedding = torch.nn.Embedding(source_tokens, hidden)
        self.target_embedding = torch.nn.Embedding(target_tokens, hidden)  # also the output layer
        for embedding in (self.source_embedding, self.target_embedding):
            torch.nn.init.normal_(embedding.weight, std=hidden**-0.5)
        self.scale = hidden**0.5
        self.encoder = recurrent(settings.cell, hidden, half, bidirectional=True, **stack)  # type: ignore[arg-type]
        self.decoder = recurrent(settings.cell, hidden, hidden, **stack)  # type: ignore[arg-type]
        self.summarise = torch.nn.Linear(2 * half, hidden)
        self.query = torch.nn.Linear(hidden, 2 * half, bias=False) if settings.attention else None
        self.combine = torch.nn.Linear(hidden + 2 * half * bool(settings.attention), hidden)
        self.norm = torch.nn.LayerNorm(hidden)
        self.bias = torch.nn.Parameter(torch.zeros(target_tokens))
        self.drop = Dropout(settings.dropout)

    def encode(self, source: torch.Tensor) -> EncodedSource:
        lengths = (source != PAD).sum(1)
        values, _ = self.encoder(self.drop(self.source_embedding(source) * self.scale), lengths=lengths)
        forward, backward = values.chunk(2, dim=2)
        ends = torch.cat([forward[torch.arange(len(source)), lengths - 1], backward[:, 0]], dim=1)
        return EncodedSource(self.summarise(ends), values, torch.where(source == PAD, -torch.inf, 0.0)[:, None])

    def decode(self, previous: torch.Tensor, encoded: EncodedSource, state: Any = None, lengths: Any = None) -> Any:
        """Features for the next token, (rows, steps, hidden), and the state. A sentence's beams are adjacent rows."""
        sentences = len(encoded.summary)
        summary = encoded.summary.repeat_interleave(len(previous) // sentences, dim=0)[:, None]
        output, state = self.decoder(self.drop(self.target_embedding(previous) * self.scale) + summary, state, lengths)
        if self.query is not None:
            queries = self.query(output).view(sentences, -1, encoded.values.shape[2])
            weights = torch.baddbmm(encoded.padding, queries, encoded.values.mT, alpha=4 / self.scale).softmax(2)
            output = torch.cat([output, (weights @ encoded.values).view(*previous.shape, -1)], dim=2)
        return self.drop(self.norm(torch.nn.functional.gelu(self.combine(output)))), state

    def logits(self, features: torch.Tensor) -> torch.Tensor:
        return torch.nn.functional.linear(features, self.target_embedding.weight, self.bias)

    def summed_loss(self, features: torch.Tensor, targets: torch.Tensor) -> torch.Tensor:
        """Cross-entropy of the `logits` of (tokens, hidden) features."""
        return _OutputLoss.apply(features, self.target_embedding.weight, self.bias, targets)


class _OutputLoss(torch.autograd.Function):
    """The output layer, its loss and their gradients, a block of tokens at a time.

    The logits of a whole batch would be its largest array by far, and would be written and read five times.
    """

    @staticmethod
    def forward(
        ctx: Any, features: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor, targets: torch.Tensor
    ) -> torch.Tensor:
        loss, of_features = features.new_zeros(()), torch.empty_like(features)
        of_weight, of_bias = torch.zeros_like(weight), torch.zeros_like(bias)
        size = LOSS_BLOCK if features.is_cpu else len(features)
        for block, wanted, of_block in zip(
            *(part.split(size) for part in (features, targets[:, None], of_features)), strict=True
        ):
            log_chances = torch.addmm(bias, block, weight.T).log_softmax(1)
            loss -= log_chances.gather(1, wanted).sum()
            if ctx.needs_input_grad[0]:
                errors = log_chances.exp_().scatter_add_(1, wanted, block.new_full(wanted.shape, -1))
                torch.mm(errors, weight, out=of_block)
                of_weight.addmm_(errors.T, block)
                of_bias += errors.sum(0)
        ctx.save_for_backward(of_features, of_weight, of_bias)
        return loss

    @staticmethod
    def backward(ctx: Any, gradient: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        return *(part * gradient for part in ctx.saved_tensors), None


def beam_search(model: EncoderDecoder, source: torch.Tensor, width: int, limits: torch.Tensor) -> list[list[int]]:
    """For each sentence, the hypothesis of at most `limits` tokens with the best log probability per token."""
    sentences, device = len(source), source.device
    encoded, state = model.encode(source), None
    tokens = torch.full((sentences, width, 1), START, device=device)
    scores = torch.full((sentences, width), -torch.inf, device=device)
    scores[:, 0] = 0
    results: list[list[int]] = [[] for _ in range(sentences)]
    best = torch.full((sentences,), -torch.inf, device=device)
    open_sentences = torch.arange(sentences, device=device)
    while len(open_sentences):
        step = tokens.shape[2]
        features, state = model.decode(tokens[:, :, -1].reshape(-1, 1), encoded, state)
        choices = model.logits(features).log_softmax(2).view(len(tokens), width, -1)
        choices[:, :, :END] = -torch.inf
        choices[limits[open_sentences] < step, :, END + 1 :] = -torch.inf
        scores, chosen = choices.add_(scores[:, :, None]).flatten(1).topk(width)
        rows = torch.arange(len(tokens), device=device)[:, None] * width + chosen // choices.shape[2]
        tokens = torch.cat([tokens.flatten(0, 1)[rows], (chosen % choices.shape[2])[:, :, None]], dim=2)

        ended = tokens[:, :, -1] == END
        finished, beams = torch.where(ended, scores / step, -torch.inf).max(1)
        for row in (finished > best[open_sentences]).nonzero()[:, 0].tolist():
            sentence = int(open_sentences[row])
            best[sentence], results[sentence] = finished[row], tokens[row, beams[row], 1:-1].tolist()
        scores = scores.masked_fill(ended, -torch.inf)

        # A sentence is closed once no live hypothesis has a better mean so far than its best finished one.
        keep = scores.max(1).values / step > best[open_sentences]
        open_sentences, tokens, scores = open_sentences[keep], tokens[keep], scores[keep]
        encoded = EncodedSource(*(part[keep] for part in encoded))
        state = map_state(partial(torch.index_select, dim=1, index=rows[keep].flatten()), state)
    return results
