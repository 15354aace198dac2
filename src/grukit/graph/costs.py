"""The size of a graph, and the work that it takes."""

import math

import numpy as np

from grukit.graph.layers import LayerNorm, Linear, statistics
from grukit.graph.model_graph import Graph
from grukit.graph.operations import Constant, Convolution, Scan


def parameters(graph: Graph) -> int:
    """The trainable numbers. Shared arrays count once."""
    arrays: list[np.ndarray | None] = []
    for node in graph.nodes:
        match node.operation:
            case Scan(stack):
                fixed = statistics(stack.equations)
                arrays += [array for each in stack.weights for symbol, array in each.items() if symbol not in fixed]
            case Constant(array, trainable=True):
                arrays.append(array)
            case Convolution(fixed=True):
                pass
            case LayerNorm(_, gain, shift):
                arrays += [gain, shift]
            case operation:
                arrays += [getattr(operation, name, None) for name in ("weight", "bias")]
    return sum({id(each): each.size for each in arrays if each is not None}.values())


def multiply_adds(graph: Graph) -> int:
    """Those of the products, for each frame of the input on average. Attention, which grows with time, is left out."""
    total = 0.0
    for node, results in graph:
        shape, clock = graph.types[results[0]]
        match node.operation:
            case Scan(stack):
                each = float(sum(array.size for own in stack.weights for array in own.values() if array.ndim > 1))
            case Linear(weight):
                each = weight.size
            case Convolution(weight, spreads=spreads):
                each = weight.size / math.prod(spreads)
            case _:
                continue
        total += each * math.prod(shape[:-1]) / (clock.rate if clock else 1)
    return round(total)
