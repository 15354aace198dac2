"""PyTorch layers for every cell."""

from grukit.extras import needs

with needs("torch", "grukit.nn"):
    import torch  # noqa: F401

from grukit.nn.backends.interface import SlowPathWarning
from grukit.nn.family import (
    CARU,
    GRU,
    GRU0,
    GRU1,
    GRU2,
    GRU3,
    LAYERS,
    LSTM,
    MGU,
    MGU1,
    MGU2,
    MGU3,
    RNN,
    GRUCell,
    LiBRU,
    LiGRU,
    MinGRU,
    SLiGRU,
)
from grukit.nn.fusing import fuse, unfuse
from grukit.nn.recurrent import Recurrent
from grukit.nn.sequential import Sequential

__all__ = [
    "CARU",
    "GRU",
    "GRU0",
    "GRU1",
    "GRU2",
    "GRU3",
    "LAYERS",
    "LSTM",
    "MGU",
    "MGU1",
    "MGU2",
    "MGU3",
    "RNN",
    "GRUCell",
    "LiBRU",
    "LiGRU",
    "MinGRU",
    "Recurrent",
    "SLiGRU",
    "Sequential",
    "SlowPathWarning",
    "fuse",
    "unfuse",
]
