"""A model as plain data."""

from grukit.network.layers import Activation, Embedding, Layer, LayerNorm, Linear, Network, Recurrent, Weights
from grukit.network.recurrence import Recurrence

__all__ = ["Activation", "Embedding", "Layer", "LayerNorm", "Linear", "Network", "Recurrence", "Recurrent", "Weights"]
