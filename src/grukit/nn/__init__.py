"""PyTorch layers for every cell."""

from grukit.extras import needs

with needs("torch", "grukit.nn"):
    import torch  # noqa: F401

from grukit.nn.backends.interface import SlowPathWarning
from grukit.nn.family import (
    AUGRU,
    CARU,
    GRU,
    GRU0,
    GRU1,
    GRU2,
    GRU3,
    GRUD,
    LAYERS,
    LSTM,
    MGU,
    MGU1,
    MGU2,
    MGU3,
    RNN,
    FastGRNN,
    GRUCell,
    LiBRU,
    LiGRU,
    LSTMCell,
    MinGRU,
    RNNCell,
    SLiGRU,
)
from grukit.nn.fusing import fuse, unfuse
from grukit.nn.recurrent import Recurrent
from grukit.nn.sequential import Sequential

__all__ = [
    "AUGRU",
    "CARU",
    "GRU",
    "GRU0",
    "GRU1",
    "GRU2",
    "GRU3",
    "GRUD",
    "LAYERS",
    "LSTM",
    "MGU",
    "MGU1",
    "MGU2",
    "MGU3",
    "RNN",
    "FastGRNN",
    "GRUCell",
    "LSTMCell",
    "LiBRU",
    "LiGRU",
    "MinGRU",
    "RNNCell",
    "Recurrent",
    "SLiGRU",
    "Sequential",
    "SlowPathWarning",
    "fuse",
    "unfuse",
]
