"""Writing a graph as a model file."""

import json
import math
from typing import Any

import msgspec
import numpy as np
import safetensors.numpy

from grukit.equations.nodes import ordered
from grukit.errors import ModelError
from grukit.formats.common.safetensors_file import MAX_HEADER_BYTES
from grukit.formats.common.size_limits import check_size
from grukit.formats.model_file import description as d
from grukit.formats.model_file import index_maps
from grukit.graph import (
    Accumulate,
    Activation,
    Attend,
    Constant,
    Convolution,
    Embedding,
    Gather,
    Graph,
    Last,
    LayerNorm,
    Linear,
    Operation,
    Pointwise,
    RecurrentStack,
    Reduce,
    Reverse,
    Scan,
    Weights,
    Window,
)
from grukit.graph.metadata import Metadata
from grukit.graph.onnx.standard_nodes import direction_name
from grukit.graph.quantization import bfloat16_bits, is_exact, quantized

Numbers = dict[Operation | RecurrentStack, int]  # the place of each among the file's operations


def encode(graph: Graph, precision: Any) -> bytes:
    """The content of the file. What several nodes share is stored once."""
    numbers: Numbers = {}
    nodes = []
    for node in graph.nodes:
        number = numbers.setdefault(getattr(node.operation, "stack", node.operation), len(numbers))
        match node.operation:
            case Scan(along_time=False) | Scan(masked=True) | Scan(given_state=True):
                number = numbers.setdefault(node.operation, len(numbers))
        nodes.append(d.NodeEntry(node.name, number, node.operands))
    entries, tensors = [], Weights()
    for operation, number in numbers.items():
        entry, arrays = _described(operation, numbers)
        entries.append(entry)
        fixed = isinstance(operation, Constant) or is_exact(operation, precision)
        for name, array in arrays.items():
            exact = array.ndim < 2 or fixed or name.startswith("initial.")
            stored = _stored(array, "float32" if exact else precision)
            tensors |= {f"{number}.{name}{suffix}": np.asarray(each, order="C") for suffix, each in stored.items()}
    check_size("the model", sum(each.nbytes for each in tensors.values()))
    inputs = [
        d.InputEntry(port.name, port.axes, bool(port.integer), port.merged, port.longest) for port in graph.inputs
    ]
    outputs = [d.OutputEntry(port.name, port.value, port.axes, port.merged, port.short) for port in graph.outputs]
    description = d.Description(
        2,
        precision,
        inputs,
        outputs,
        graph.carries,
        graph.lengths,
        graph.state_names,
        entries,
        nodes,
        graph.state_outputs,
        msgspec.UNSET if graph.metadata == Metadata() else graph.metadata,
    )
    description.check_uses()
    text = json.dumps(msgspec.to_builtins(description), separators=(",", ":"))
    content = safetensors.numpy.save(tensors | {d.CHECKSUM: d.checksum(text, tensors)}, {d.DESCRIPTION: text})
    if int.from_bytes(content[:8], "little") > MAX_HEADER_BYTES:
        raise ModelError(f"the model's description takes more than the {MAX_HEADER_BYTES >> 20} MiB that a file allows")
    return content


def _stored(array: np.ndarray, precision: str) -> Weights:
    """The tensors that hold an array, by the suffixes of their names."""
    if precision == "int8":
        values, scales = quantized(array.reshape(len(array), -1))
        return {"": values.reshape(array.shape), ".scale": scales}
    return {"": bfloat16_bits(array) if precision == "bfloat16" else array}


def _described(operation: Operation | RecurrentStack, numbers: Numbers) -> tuple[d.OperationEntry, Weights]:
    """An operation's entry in the description, and its arrays by name."""
    entry: d.OperationEntry
    arrays: dict[str, np.ndarray | None] = {}
    match operation:
        case RecurrentStack() as layer:
            direction: Any = direction_name(layer.reverse)
            entry = d.RecurrentEntry(
                equations=layer.equations.to_data(),
                num_layers=layer.num_layers,
                direction=direction,
                shared=layer.shares_directions,
                flip_output=bool(layer.flip_output),
                initial=layer.initial is not None,
                dropout=float(layer.dropout),
                recurrent_dropout=float(layer.recurrent_dropout),
                sizes=msgspec.UNSET if layer.equations.has_one_size else (layer.input_sizes, layer.hidden_size),
            )
            prefixes = d.prefixes(layer.num_layers, layer.reverse, layer.shares_directions)
            for prefix, weights in zip(prefixes, layer.weights, strict=True):
                arrays |= {prefix + symbol: array for symbol, array in weights.items()}
            arrays |= {f"initial.{index}": each for index, each in enumerate(layer.initial or ())}
        case Linear(weight, bias):
            entry, arrays = d.LinearEntry(bias is not None), {"weight": weight, "bias": bias}
        case Embedding(weight, padding_index):
            index = None if padding_index is None else int(padding_index)
            entry, arrays = d.EmbeddingEntry(index), {"weight": weight}
        case LayerNorm(size, gain, shift, epsilon):
            entry = d.LayerNormEntry(int(size), float(epsilon), gain is not None, shift is not None)
            arrays = {"gain": gain, "shift": shift}
        case Activation(name, parameters):
            entry = d.ActivationEntry(name, [float(each) for each in parameters])
        case Scan(stack, along_time, masked, given_state):
            entry = d.ScanEntry(numbers[stack], bool(along_time), bool(masked), bool(given_state))
        case Constant(array, trainable):
            entry, arrays = d.ConstantEntry(bool(trainable)), {"value": array}
        case Gather(indices):
            entry, arrays = d.GatherEntry(indices.shape), {"index": index_maps.compressed(indices)}
        case Pointwise(expression):
            places = {each: place for place, each in enumerate(ordered([expression]))}
            entry = d.PointwiseEntry([(each.op, [places[arg] for arg in each.args], each.value) for each in places])
        case Convolution(weight, bias, groups, strides, dilations, pads, spreads, fixed):
            entry = d.ConvolutionEntry(bias is not None, groups, strides, dilations, pads, spreads, fixed)
            arrays = {"weight": weight, "bias": bias}
        case Reduce(kind, axes):
            entry = d.ReduceEntry(kind, axes)
        case Window(taps, dilation, stride, before, after, fill):
            spelled: Any = float(fill) if math.isfinite(fill) else str(float(fill))  # JSON has no infinity
            entry = d.WindowEntry(taps, dilation, stride, before, after, spelled)
        case Accumulate(kind):
            entry = d.AccumulateEntry(kind)
        case Last():
            entry = d.LastEntry(operation.fewest)
        case Reverse():
            entry = d.ReverseEntry()
        case Attend(causal):
            entry = d.AttendEntry(bool(causal))
    return entry, {name: array for name, array in arrays.items() if array is not None}
