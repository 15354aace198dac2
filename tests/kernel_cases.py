"""One call of the CPU kernels, between guard pages, against the float64 reference: values and every gradient."""

import os
import random
from dataclasses import dataclass, field
from itertools import compress
from unittest import mock

import reference
import torch
from guarded import guarded, guarded_work_area
from torch.nn.utils.rnn import pack_padded_sequence

from grukit.cells import CELLS
from grukit.cpu.codegen.ir import ceiling
from grukit.cpu.programs import job, training
from grukit.cpu.threads.cost_model import Split
from grukit.equations.norm_folding import folded_batch_norm
from grukit.equations.rewrites import with_recurrent_dropout
from grukit.graph import Recurrence
from grukit.nn.backends import cpu
from grukit.nn.backends.interface import Call
from grukit.nn.backends.timeline import Timeline


@dataclass
class Kernel:
    """What is compiled."""

    cell: object = "gru"  # a name, or (a cell, the same for the reference)
    inputs: int = 5
    hidden: int = 11
    reverse: tuple = (False,)
    dropout: bool = False
    dtype: torch.dtype = torch.float32
    bits: str = ""
    options: dict = field(default_factory=dict)
    bfloat16: bool = False  # where the processor lacks its instructions, their arithmetic is spelt out

    def check(self, seed, steps=None, batch=None):
        """A call whose sizes, rows, strides and split among threads are drawn from the seed."""
        draw = random.Random(seed)
        torch.manual_seed(seed)
        steps = draw.choice([0, 1, 2, 3, 7, 12, 21]) if steps is None else steps
        batch = draw.choice([1, 1, 2, 3, 5, 7, 13, 70]) if batch is None else batch
        groups, members, chunk = draw.randint(1, min(3, batch)), draw.choice([1, 1, 2, 3]), draw.choice([1, 2, 5, 30])
        blocks = draw.randint(max(groups, ceiling(batch, 64)), min(batch, groups + 2))
        chosen = Split(groups, members, blocks, ceiling(batch, blocks), chunk, draw.randint(0, 1), draw.random() < 0.7)

        def split(load, steps, batch, directions, threads, start_cost, whole):
            return chosen._replace(groups=1, blocks=1, rows=batch, chunk=steps, lag=0) if whole else chosen

        def new(dtype, *shape):
            kind = torch.empty(0, dtype=torch.float16 if dtype == torch.bfloat16 else dtype).numpy().dtype
            return torch.from_numpy(guarded(shape, kind, at_end=draw.random() < 0.8)).view(dtype)

        def allocator(*arguments):
            return lambda: new(*arguments)

        with (
            mock.patch.dict(os.environ, GRUKIT_VECTOR_BITS=self.bits),
            mock.patch.object(job, "work_area", guarded_work_area),
            mock.patch.object(training, "UNPACKED_FRAMES", draw.choice([0, 0, 64])),
            mock.patch.object(training, "split", split),
            mock.patch.object(cpu.precisions, "has_bfloat16", lambda target: True),
            mock.patch.multiple(cpu.memory, allocator=allocator, recycler=allocator),
        ):
            self._compare(draw, steps, batch, lambda values: new(self.dtype, *values.shape).copy_(values.detach()))

    def _compare(self, draw, steps, batch, placed):
        cell, oracle = (CELLS[self.cell], self.cell) if isinstance(self.cell, str) else self.cell
        traced = cell.trace(**self.options)
        equations = folded_batch_norm(with_recurrent_dropout(traced) if self.dropout else traced)
        shapes, directions = equations.shapes(self.inputs, self.hidden), len(self.reverse)
        recurrence = Recurrence(equations, self.inputs, self.hidden, tuple((each,) for each in shapes), self.reverse)
        kernels = cpu.CpuKernels(recurrence, self.dtype, self.bfloat16)

        def drawn(*shape, scale=1.0, low=-1.0):
            return (torch.empty(shape).uniform_(low, 1) * scale).double().requires_grad_()

        weights = [
            {name: drawn(*shape, scale=shape[-1] ** -0.5) for name, shape in shapes.items()} for _ in self.reverse
        ]
        x, state_shape = drawn(steps, batch, self.inputs), (directions, batch, self.hidden)
        states = [drawn(*state_shape, low=0.1) for _ in equations.states] if draw.random() < 0.6 else None
        rows = draw.choice(["whole", "lengths", "packed"]) if steps else "whole"
        lengths = None if rows == "whole" else torch.randint(int(rows == "packed"), steps + 1, (batch,))
        resets = torch.rand(steps, batch) < draw.choice([0.1, 1]) if draw.random() < 0.4 else None
        mask = (torch.rand(state_shape) < 0.7) * 1.25 if self.dropout else None
        sizes, padding = None, torch.zeros(steps, batch, 1, dtype=torch.bool)
        if rows == "packed":
            lengths = lengths.sort(descending=True).values
            sizes = pack_padded_sequence(x, lengths).batch_sizes
        if lengths is not None:
            padding = (torch.arange(steps)[:, None] >= lengths)[..., None]

        def laid_out(sequence):
            return pack_padded_sequence(sequence, lengths).data if rows == "packed" else sequence

        def strided(sequence):
            sequence = laid_out(sequence.masked_fill(padding, torch.nan))
            return placed(sequence.transpose(0, 1)).transpose(0, 1) if draw.random() < 0.3 else placed(sequence)

        neutral = {}
        for norm in traced.batch_norms:
            ones = torch.ones(self.hidden, dtype=torch.float64)
            neutral |= {norm.gain: ones, norm.mean: 0 * ones, norm.variance: ones - reference.EPSILON}
        options = {"reverse": self.reverse, "masks": mask} | self.options
        output, final = reference.run(
            oracle, [each | neutral for each in weights], x, states, lengths, resets, **options
        )
        results = [output, *(final if isinstance(final, tuple) else [final])]
        seeds = [torch.randn(each.shape).double() if draw.random() < 0.8 else None for each in results]
        flat = [each for direction in weights for each in direction.values()]
        loss = sum((each * seed).sum() for each, seed in zip(results, seeds, strict=True) if seed is not None)
        expected = torch.autograd.grad(loss + 0 * x.sum(), [x, *flat, *(states or ())], materialize_grads=True)

        given, flags = strided(x), None if resets is None else laid_out(resets)
        timeline = Timeline(steps, batch, lengths if rows == "lengths" else None, sizes, flags).checked(len(given))
        tensors = [placed(each) for each in flat], [placed(each) for each in states or ()]
        call = Call(given, *tensors, timeline, None if mask is None else placed(mask))
        got, saved = kernels.forward(call, save=True)
        self._agree(got, [laid_out(output), *results[1:]])
        assert torch.equal(kernels.run(call)[0], got[0])
        got[0].fill_(torch.nan)
        needs_x, needs_weights = draw.random() < 0.8, draw.random() < 0.9
        incoming = [None if each is None else placed(each) for each in seeds[1:]]
        from_output = None if seeds[0] is None else strided(seeds[0])
        found = kernels.backward(call, saved, [from_output, *incoming], needs_x, needs_weights)
        needs = [needs_x, *[needs_weights] * len(flat), *[True] * len(states or ())]
        assert [each is not None for each in found] == needs
        self._agree(compress(found, needs), compress([laid_out(expected[0]), *expected[1:]], needs))

    def _agree(self, results, expected):
        tolerance = 1e-10 if self.dtype == torch.float64 else 2e-2 if self.bfloat16 else 1e-4
        for got, want in zip(results, expected, strict=True):
            scale = 1 + want.detach().abs().max().item() if want.numel() else 1
            torch.testing.assert_close(got.double(), want.detach(), rtol=0, atol=tolerance * scale)
