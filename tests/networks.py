"""Networks with random weights, and their results by the float64 reference and torch's functions."""

import numpy as np
import reference
import torch
from torch.nn import functional

from grukit import graph
from grukit.cells import CELLS
from grukit.graph import Activation, Embedding, LayerNorm, Linear, RecurrentStack, layers_of

FUNCTIONS = reference.ACTIVATIONS | {
    "clip": functional.hardtanh,
    "silu": functional.silu,
    "mish": functional.mish,
    "hard_swish": functional.hardswish,
    "gelu": functional.gelu,
    "gelu_tanh": lambda a: functional.gelu(a, approximate="tanh"),
    "softmax": lambda a: a.softmax(-1),
    "log_softmax": lambda a: a.log_softmax(-1),
}


def drawn(rng, *shape):
    return (rng.uniform(-1, 1, shape) * shape[-1] ** -0.5).astype(np.float32)


def stack(cell, inputs, hidden, layers=1, reverse=(False,), shared=False, initial=False, flip_output=False):
    rng, equations, weights = np.random.default_rng(inputs + hidden), CELLS[cell].trace(), []
    for layer in range(layers):
        for direction in range(len(reverse)):
            shapes = equations.shapes(hidden * len(reverse) if layer else inputs, hidden)
            own = {symbol: drawn(rng, *shape) for symbol, shape in shapes.items()}
            for norm in equations.batch_norms:
                own |= {norm.mean: drawn(rng, hidden), norm.variance: 1.5 + drawn(rng, hidden)}
            weights.append(weights[-1] if shared and direction else own)
    start = tuple(drawn(rng, len(weights), hidden) for _ in equations.states) if initial else None
    return RecurrentStack(equations, tuple(weights), reverse, flip_output, start)


def chain(tokens=False, reverse=(False,), last_reverse=(False,)):
    rng, size = np.random.default_rng(1), 9 * len(reverse)
    first = Embedding(drawn(rng, 17, 13)) if tokens else Linear(drawn(rng, 13, 5), drawn(rng, 13))
    norm = LayerNorm(size, 1 + drawn(rng, size), drawn(rng, size))
    middle = (
        stack("caru", 13, 9, layers=2, reverse=reverse),
        norm,
        stack("lstm", size, 20 // len(last_reverse), reverse=last_reverse),
    )
    return graph.chain((first, Activation("tanh"), *middle, Linear(drawn(rng, 3, 20)), Activation("softmax")))


def as_arrays(value):
    return tuple(map(as_arrays, value)) if isinstance(value, tuple) else value.numpy()


def expected(network, x, state=None, lengths=None):
    x = torch.tensor(np.array(x))
    x = x.transpose(0, 1) if network.batch_first else x
    steps, batch = x.shape[:2]
    lengths = [steps] * batch if lengths is None else [int(each) for each in lengths]
    x, finals, bare = x if network.tokens else x.double(), [], len(network.nodes) == 1
    for layer in layers_of(network):
        match layer:
            case Embedding(weight):
                x = reference.double(weight)[x]
            case Linear(weight, bias):
                x = x @ reference.double(weight).T + (0 if bias is None else reference.double(bias))
            case LayerNorm(size, gain, shift, epsilon):
                x = functional.layer_norm(x, [size], reference.double(gain), reference.double(shift), epsilon)
            case Activation(name, parameters):
                x = FUNCTIONS[name](x, *parameters)
            case RecurrentStack():
                given = state if bare or state is None else state[len(finals)]
                if given is None and layer.initial:
                    given = [np.repeat(each[:, None], batch, 1) for each in layer.initial]
                x, final = reference.run(layer.equations.name, layer.weights, x, given, lengths, reverse=layer.reverse)
                finals.append(final)
                for row, length in enumerate(lengths if layer.flip_output else ()):
                    x[:length, row] = x[:length, row].flip(0)
    x = x * (torch.arange(steps)[:, None] < torch.tensor(lengths))[..., None]
    return as_arrays((x.transpose(0, 1) if network.batch_first else x, finals[0] if bare else tuple(finals)))
