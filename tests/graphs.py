"""Random graphs, and inputs for them."""

import math
import random

import numpy as np
from networks import drawn, stack

from grukit import graph as g
from grukit.equations import maximum, tanh

CELLS = ("gru", "gru0", "lstm", "caru", "sligru", "libru", "mingru")


class RandomGraph:
    """`kind` is "streams", "whole" (it may need the end of its input) or "step" (no time axis, and a carry)."""

    def __init__(self, seed, kind, size=9):
        self.draw, self.rng, self.builder = random.Random(seed), np.random.default_rng(seed), g.GraphBuilder()
        self.kind, builder = kind, self.builder
        shape = self.draw.choice([(5,), (19,), (3, 6), (7, 16), (2, 9, 4), (34, 3)])
        self.values = [builder.input("x", self.laid_out(shape, kind != "step"))]
        if kind == "step" or self.draw.random() < 0.3:
            self.values.append(builder.input("other", self.laid_out(shape, False)))
            self.values.append(self.combined(self.values[0]))
        makers = [self.moved, self.moved, self.shuffled, self.combined, self.combined, self.linear, self.convolved]
        makers += [self.convolved, self.normalised, self.reduced, self.multiplied, self.scanned_within]
        makers += [self.windowed, self.windowed, self.scanned, self.accumulated] * (kind != "step")
        makers += [self.reversed, self.attended, self.summed_up] * (kind == "whole")
        for _ in range(size):
            x = self.values[-1] if self.draw.random() < 0.8 else self.draw.choice(self.values)
            if math.prod(x.shape) > 600 or len(x.shape) > 4:
                x = builder.move(lambda index: index.reshape(-1)[:60].reshape(-1, 1).T, x)
            self.values.append(self.draw.choice(makers)(x))
        outputs = [self.values[-1], self.draw.choice(self.values)]
        if outputs[0].clock and self.draw.random() < 0.4:
            outputs.append(builder.over_time(outputs[0], self.draw.choice(["mean", "max"])))
        for index, value in enumerate(outputs):
            builder.output(f"y{index}", value, self.laid_out(value.shape, value.clock))
        if kind == "step":
            mixed = builder.move(
                lambda a, b: np.resize(np.append(a.ravel()[2:], b), shape), *self.values[1 :: len(self.values) - 2]
            )
            builder.output("other_out", builder.pointwise(tanh, mixed), self.laid_out(shape, False))
        self.graph = builder.finish({"other_out": "other"} if kind == "step" else None)

    def laid_out(self, shape, timed):
        axes = list(shape)
        for name in ["batch"] + ["time"] * bool(timed):
            axes.insert(self.draw.randint(0, len(axes)), name)
        return tuple(axes)

    def inputs(self, steps, batch):
        sizes = {"time": steps, "batch": batch}
        return {
            port.name: self.rng.normal(size=[sizes.get(each, each) for each in port.axes]).astype(np.float32)
            for port in self.graph.inputs
        }

    def moved(self, x):
        order, axis = self.rng.permutation(len(x.shape)), self.draw.randrange(len(x.shape))
        pads = [(self.draw.randint(0, 2), self.draw.randint(0, 1)) for _ in x.shape]
        other = self.partner(x)
        moves = [
            lambda a, b: a.transpose(order),
            lambda a, b: np.pad(a, pads, constant_values=-1),
            lambda a, b: np.flip(a, axis)[..., ::2],
            lambda a, b: np.concatenate([a, b], axis),
            lambda a, b: np.stack([a, b], -1).reshape(*a.shape[:-1], -1),
            lambda a, b: a.reshape(a.shape[-1], -1),
        ]
        return self.builder.move(self.draw.choice(moves), x, other)

    def shuffled(self, x):
        return self.builder.move(lambda a: self.rng.permutation(a.ravel()).reshape(a.shape), x)

    def partner(self, x):
        fitting = [each for each in self.values if each.clock in (x.clock, None) and each.number != x.number]
        return self.builder.move(lambda a: np.resize(a, x.shape), self.draw.choice(fitting or [x]))

    def combined(self, x):
        function = self.draw.choice([lambda a, b, c: tanh(a * c + b), lambda a, b, c: maximum(a, b) - c])
        constant = drawn(self.rng, *(self.draw.choice([1, size]) for size in x.shape))
        return self.builder.pointwise(function, x, self.partner(x), constant)

    def linear(self, x):
        x = self.builder.reshape(x, [-1]) if self.draw.random() < 0.4 else x
        weight = drawn(self.rng, self.draw.choice([1, 6, 16, 37, 150]), x.shape[-1])
        if self.draw.random() < 0.3:
            weight *= abs(np.subtract(*np.meshgrid(*(np.linspace(0, 1, n) for n in weight.shape), indexing="ij"))) < 0.1
        return self.builder.add(g.Linear(weight, drawn(self.rng, len(weight))), x)

    def convolved(self, x):
        draw, axes = self.draw, self.draw.randint(0, min(2, len(x.shape) - 1))
        groups = draw.choice([each for each in range(1, x.shape[-1] + 1) if x.shape[-1] % each == 0])
        kernel, dilations, strides, spreads = ([draw.randint(1, top) for _ in range(axes)] for top in (3, 2, 2, 2))
        pads = [(draw.randint(0, 1), (taps - 1) * gap) for taps, gap in zip(kernel, dilations, strict=True)]
        weight = drawn(self.rng, groups * draw.choice([1, 1, 3, 8]), *kernel, x.shape[-1] // groups)
        settings = {"groups": groups, "strides": strides, "dilations": dilations, "pads": pads, "spreads": spreads}
        return self.builder.convolve(x, weight, drawn(self.rng, len(weight)), **settings)

    def normalised(self, x):
        norm = g.LayerNorm(x.shape[-1], 1 + drawn(self.rng, x.shape[-1]), None, 0.1)
        return self.builder.add(self.draw.choice([norm, g.Activation("softmax"), g.Activation("relu")]), x)

    def reduced(self, x):
        axes = self.draw.sample(range(len(x.shape)), self.draw.randint(1, len(x.shape)))
        return self.builder.reduce(x, self.draw.choice(["mean", "max", "min"]), axes, keep=True)

    def multiplied(self, x):
        heads, rows, depth, columns = (self.draw.choice(each) for each in ([1, 3], [2, 9, 17], [1, 5], [3, 16, 21]))
        a = self.builder.move(lambda a: np.resize(a, (heads, rows, depth)), x)
        b = self.builder.move(lambda a: np.resize(a, (columns, heads, depth)).transpose(1, 2, 0), self.partner(x))
        return self.builder.pointwise(tanh, self.builder.matmul(a, b))

    def scanned_within(self, x):
        return self.scanned(self.builder.move(np.atleast_2d, x), along_time=False)

    def scanned(self, x, along_time=True):
        if along_time and not x.clock:
            return x
        draw, builder = self.draw, self.builder
        x = builder.reshape(x, [-1]) if along_time and draw.random() < 0.5 else x
        reverse = draw.choice([(False,), (True,), (False, True)][: 1 if along_time and self.kind == "streams" else 3])
        flipped, initial = reverse == (True,) and draw.random() < 0.5, draw.random() < 0.2
        layers = stack(
            draw.choice(CELLS),
            x.shape[-1],
            draw.choice([4, 9, 48]),
            draw.randint(1, 2),
            reverse,
            False,
            initial,
            flipped,
        )
        masked, given, rows = draw.random() < 0.3, draw.random() < 0.3, x.shape[: -2 + along_time]
        operands = [x] + [
            builder.pointwise(lambda a: a > 0, builder.move(lambda a: np.resize(a, x.shape[:-1]), self.values[0]))
        ] * (masked := masked and x.clock == self.values[0].clock)
        states = [abs(drawn(self.rng, *rows, len(layers.weights), size)) for size in layers.state_sizes]
        if layers.equations.name == "libru" and initial:  # its state must be positive
            given = True
        operands += [builder.constant(each) for each in states] * given
        output, *finals = builder.results(g.Scan(layers, along_time, masked, given), *operands)
        if not along_time or self.kind == "whole":
            self.values.append(finals[-1])
        return output

    def windowed(self, x):
        if not x.clock:
            return x
        draw = self.draw
        taps, dilation = draw.randint(1, 3), draw.randint(1, 2)
        before = draw.randint(-1, (taps - 1) * dilation + 1)
        after = (taps - 1) * dilation - before if draw.random() < 0.6 else draw.randint(-1, 2)
        return self.builder.add(
            g.Window(taps, dilation, draw.choice([1, 1, 1, 2, 3]), before, after, draw.choice([0.0, -1.5])), x
        )

    def accumulated(self, x):
        return (
            self.builder.pointwise(tanh, self.builder.add(g.Accumulate(self.draw.choice(["sum", "max"])), x))
            if x.clock
            else x
        )

    def reversed(self, x):
        return self.builder.add(g.Reverse(), x) if x.clock else x

    def summed_up(self, x):
        return self.builder.pointwise(lambda a, b: a - b, x, self.builder.over_time(x, "mean")) if x.clock else x

    def attended(self, x):
        if not x.clock:
            return x
        query = self.builder.move(lambda a: np.resize(a, x.shape), self.draw.choice(self.values))
        bias = [self.builder.move(lambda a: a.flat[0], x)] * self.draw.randint(0, 1)
        return self.builder.add(g.Attend(bool(query.clock) and self.draw.random() < 0.5), query, x, x, *bias)
