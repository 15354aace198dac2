"""A model as plain data."""

from grukit.graph.network import Activation, Embedding, Layer, LayerNorm, Linear, Network, RecurrentStack, Weights
from grukit.graph.recurrence import Recurrence

__all__ = [
    "Activation",
    "Embedding",
    "Layer",
    "LayerNorm",
    "Linear",
    "Network",
    "Recurrence",
    "RecurrentStack",
    "Weights",
]
