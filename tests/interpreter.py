"""The oracle for graphs: each row alone, in float64. A value is (frames, *frame), with one frame if it has no time."""

import math

import numpy as np

from grukit import graph as g
from grukit.equations.nodes import evaluate


def sigmoid(a):
    return np.exp(-np.logaddexp(0, -a))


def log_softmax(a):
    shifted = a - a.max(-1, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(-1, keepdims=True))


def elu(a, alpha=1.0):
    return np.where(a > 0, a, alpha * np.expm1(a))


ACTIVATIONS = {
    "tanh": np.tanh,
    "sigmoid": sigmoid,
    "identity": lambda a: a,
    "relu": lambda a: np.maximum(a, 0),
    "leaky_relu": lambda a, slope=0.01: np.where(a > 0, a, slope * a),
    "elu": elu,
    "selu": lambda a: 1.0507009873554805 * elu(a, 1.6732632423543772),
    "softplus": lambda a: np.logaddexp(0, a),
    "softsign": lambda a: a / (1 + abs(a)),
    "hard_sigmoid": lambda a, slope=1 / 6, offset=0.5: np.clip(a * slope + offset, 0, 1),
    "clip": lambda a, low=-1.0, high=1.0: np.clip(a, low, high),
    "silu": lambda a: a * sigmoid(a),
    "mish": lambda a: a * np.tanh(np.logaddexp(0, a)),
    "hard_swish": lambda a: a * np.clip(a / 6 + 0.5, 0, 1),
    "gelu": lambda a: a * (1 + np.vectorize(math.erf, otypes=[float])(a / 2**0.5)) / 2,
    "gelu_tanh": lambda a: a * (1 + np.tanh((2 / np.pi) ** 0.5 * (a + 0.044715 * a**3))) / 2,
    "softmax": lambda a: np.exp(log_softmax(a)),
    "log_softmax": log_softmax,
}
FUNCTIONS = {  # the others have NumPy's names
    "sub": np.subtract,
    "mul": np.multiply,
    "div": np.divide,
    "neg": np.negative,
    "pow": np.power,
    "sigmoid": sigmoid,
    "less": lambda a, b: np.less(a, b) * 1.0,
    "less_equal": lambda a, b: np.less_equal(a, b) * 1.0,
    "where": lambda condition, a, b: np.where(condition > 0, a, b),
    "mean": lambda a: np.mean(a, -1, keepdims=True),
}


def run(graph, inputs, lengths=None):
    """As `Model.run`: arrays by name and in the source's axes. An input that is left out is zero."""
    sizes = {"batch": 1, "time": 1}
    for port in graph.inputs:
        if port.name in inputs:
            sizes |= {a: n for a, n in zip(port.source_axes, np.shape(inputs[port.name]), strict=True) if a in sizes}
    hop, lengths = max(port.hop for port in graph.inputs), inputs.get(graph.lengths, lengths)
    sizes["time"] //= hop
    batch, steps = sizes["batch"], sizes["time"]
    given = []
    for port in graph.inputs:
        shape = [sizes.get(axis, axis) for axis in port.axes]
        array = np.asarray(inputs.get(port.name, np.zeros(shape)), float).reshape(shape).transpose(_order(port))
        leading = [sizes[axis] if axis in port.axes else 1 for axis in sizes]
        given.append(np.broadcast_to(array.reshape(*leading, *port.shape), (batch, leading[1], *port.shape)))
    outputs = {}
    for port in graph.outputs:
        clock = graph.types[port.value].clock
        outputs[port.name] = np.zeros((batch, _length(clock, steps), *port.shape))
    for row in range(batch):
        length = steps if lengths is None else int(lengths[row]) // hop
        own = [each[row, : _length(port.type.clock, length)] for each, port in zip(given, graph.inputs, strict=True)]
        values = run_row(graph, own, length)
        for port in graph.outputs:
            outputs[port.name][row, : len(values[port.value])] = values[port.value]
    for port in graph.outputs:
        array = outputs[port.name]
        leading = [size for size, axis in zip(array.shape, sizes, strict=False) if axis in port.axes]
        outputs[port.name] = array.reshape((*leading, *port.shape)).transpose(np.argsort(_order(port)))
        if port.merged:
            array, time = outputs[port.name], port.axes.index("time")
            array = array.reshape(*array.shape[:time], -1, *array.shape[time + 2 :])
            outputs[port.name] = array.take(range(array.shape[time] - port.short), time)
    return outputs


def _order(port):
    """The permutation that puts batch and time first."""
    return sorted(range(len(port.axes)), key=lambda axis: {"batch": 0, "time": 1}.get(port.axes[axis], 2))


def _length(clock, steps):
    return 1 if clock is None else max(0, (steps + clock.extra) // clock.rate) * (steps > 0)


def run_row(graph, inputs, steps):
    """Every value of one row."""
    values = list(inputs)
    with np.errstate(all="ignore"):
        for node, results in graph:
            shape, clock = graph.types[results[0]]
            result = _apply(node.operation, [values[each] for each in node.operands], _length(clock, steps), shape)
            values += result if isinstance(result, list) else [result]
    return values


def _apply(operation, operands, frames, shape):
    x = operands[0] if operands else None
    match operation:
        case g.Constant(array):
            return array[None].astype(float)
        case g.Gather(index):
            flat = [_spread(each, frames).reshape(frames, math.prod(each.shape[1:])) for each in operands]
            return np.concatenate([*flat, np.zeros((frames, 1))], 1)[:, index]
        case g.Pointwise(expression):
            ranked = [np.expand_dims(each, tuple(range(1, len(shape) + 2 - each.ndim))) for each in operands]
            return _expressions([expression], ranked)[0] + np.zeros((frames, *shape))
        case g.Activation(name, parameters):
            return ACTIVATIONS[name](x, *parameters)
        case g.Reduce(kind, axes):
            return getattr(np, kind)(x, tuple(axis + 1 for axis in axes), keepdims=True)
        case g.LayerNorm(_, gain, shift, epsilon):
            normal = (x - x.mean(-1, keepdims=True)) / np.sqrt(x.var(-1, keepdims=True) + epsilon)
            return normal * (1 if gain is None else gain) + (0 if shift is None else shift)
        case g.Linear(weight, bias):
            return x @ weight.T.astype(float) + (0 if bias is None else bias)
        case g.Embedding(weight):
            return weight[x.astype(int)].astype(float)
        case g.Convolution():
            return _convolution(operation, x, (frames, *shape))
        case g.Scan():
            return _scan(operation, operands, frames)
        case g.Window(taps, dilation, stride, before, _, fill):
            at = np.arange(frames)[:, None] * stride + np.arange(taps) * dilation - before
            return np.concatenate([x, np.full((1, *x.shape[1:]), fill)])[np.where((at >= 0) & (at < len(x)), at, -1)]
        case g.Accumulate(kind):
            return (np.add if kind == "sum" else np.maximum).accumulate(x)
        case g.Last():
            return x[-1:] if len(x) else np.zeros((1, *shape))
        case g.Reverse():
            return x[::-1]
        case g.Attend(causal):
            query, key, value, *bias = operands
            scores = np.einsum("q...d,k...d->...qk", query, key) + (bias[0] if bias else 0)
            scores = np.where(np.tri(len(query), len(key), dtype=bool) | (not causal), scores, -np.inf)
            blind = np.isneginf(scores).all(-1, keepdims=True)
            return np.einsum("...qk,k...d->q...d", np.exp(log_softmax(np.where(blind, 0, scores))) * ~blind, value)


def _spread(value, frames):
    return np.broadcast_to(value, (frames, *value.shape[1:]))


def _expressions(roots, states, inputs=(), weights=None, fresh=None, blocks=None):
    def apply(node, args):
        match node.op:
            case "constant":
                return np.array([node.value])
            case "state":
                return states[node.value]
            case "input":
                return inputs[node.value or 0]
            case "fresh":
                return fresh
            case "parameter":
                return weights[node.value].astype(float)
            case "product":
                matrix = weights[node.value].astype(float)
                count = (blocks or {}).get(node.value, 1)
                parts = np.split(args[0] + np.zeros(count * matrix.shape[1]), count, -1)
                return np.concatenate([a @ b.T for a, b in zip(parts, np.split(matrix, count), strict=True)], -1)
            case "sized":
                return args[0]
            case "batch_norm":
                mean, variance = (weights[f"running_{each}_{node.args[0].value}"] for each in ("mean", "var"))
                return (args[0] - mean) / np.sqrt(variance.astype(float) + 1e-5) * args[1] + args[2]
        return (FUNCTIONS.get(node.op) or getattr(np, node.op))(*args)

    return evaluate(roots, {}, apply)


def _convolution(operation, x, shape):
    weight, groups, result = operation.weight.astype(float), operation.groups, np.zeros(shape)
    for tap in np.ndindex(*operation.kernel):
        taken = x
        for number, offset in enumerate(tap):
            axis, spread = x.ndim - 1 - len(tap) + number, operation.spreads[number]
            at = np.arange(shape[axis]) * operation.strides[number] + offset * operation.dilations[number]
            at -= operation.pads[number][0]
            inside = (at >= 0) & (at % spread == 0) & (at // spread < x.shape[axis])
            padded = np.pad(taken, [(0, int(each == axis)) for each in range(x.ndim)])
            taken = padded.take(np.where(inside, at // spread, -1), axis)
        matrices = weight[:, *tap].reshape(groups, -1, weight.shape[-1])
        grouped = taken.reshape(*shape[:-1], groups, weight.shape[-1])
        result += np.einsum("...gi,goi->...go", grouped, matrices).reshape(shape)
    return result + (0 if operation.bias is None else operation.bias)


def _scan(scan, operands, frames):
    stack, count = scan.stack, len(scan.stack.input_sizes)
    stepped = [_spread(each, frames) for each in operands[: count + scan.masked]]
    if scan.masked:
        stepped[-1] = stepped[-1][..., None]
    stepped = [each[:, None] if scan.along_time else np.moveaxis(each, -2, 0) for each in stepped]  # steps first
    inputs, rows = stepped[:count], stepped[0].shape[1:-1]
    mask = stepped[-1] != 0 if scan.masked else np.ones((*stepped[0].shape[:-1], 1), bool)
    blocks = dict.fromkeys(stack.equations.block_matrices, stack.equations.blocks)
    initial = operands[count + scan.masked :] or stack.initial
    finals = [np.zeros((*rows, len(stack.weights), size)) for size in stack.state_sizes]
    for final, start in zip(finals, initial or (), strict=False):
        final[...] = start
    for layer in range(stack.num_layers):
        outputs = []
        for index, backward in enumerate(stack.reverse, layer * stack.directions):
            states, fresh = [each[..., index, :] for each in finals], np.full((*rows, 1), float(not initial))
            outputs.append(np.zeros((len(mask), *rows, stack.state_sizes[0])))
            for step in range(len(mask))[:: -1 if backward else 1]:
                frame = [each[step] for each in inputs]
                new = _expressions(stack.equations.updates, states, frame, stack.weights[index], fresh, blocks)
                states = [np.where(mask[step], after, before) for after, before in zip(new, states, strict=True)]
                fresh, outputs[-1][step] = np.where(mask[step], 0, fresh), states[0]
            for final, value in zip(finals, states, strict=True):
                final[..., index, :] = value
        inputs = [np.concatenate(outputs, -1), *inputs[1:]]
    output = inputs[0][::-1] if stack.flip_output else inputs[0]
    return [output[:, 0] if scan.along_time else np.moveaxis(output, 0, -2), *finals]
