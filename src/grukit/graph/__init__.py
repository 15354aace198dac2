"""A model as plain data."""

from grukit.graph.builder import GraphBuilder, GraphValue, chain, layers_of
from grukit.graph.layers import Activation, Embedding, Layer, LayerNorm, Linear, RecurrentStack, Weights
from grukit.graph.model_graph import Axes, Graph, GraphNode, Port, StateOutput
from grukit.graph.operations import (
    Accumulate,
    Attend,
    Clock,
    Constant,
    Convolution,
    Gather,
    Last,
    Operation,
    Pointwise,
    Reduce,
    Reverse,
    Scan,
    ValueType,
    Window,
)
from grukit.graph.recurrence import Recurrence

__all__ = [
    "Accumulate",
    "Activation",
    "Attend",
    "Axes",
    "Clock",
    "Constant",
    "Convolution",
    "Embedding",
    "Gather",
    "Graph",
    "GraphBuilder",
    "GraphNode",
    "GraphValue",
    "Last",
    "Layer",
    "LayerNorm",
    "Linear",
    "Operation",
    "Pointwise",
    "Port",
    "Recurrence",
    "RecurrentStack",
    "Reduce",
    "Reverse",
    "Scan",
    "StateOutput",
    "ValueType",
    "Weights",
    "Window",
    "chain",
    "layers_of",
]
