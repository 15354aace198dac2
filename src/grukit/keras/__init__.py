"""A Keras 3 layer for every cell. Under the JAX and torch back ends they run on grukit's kernels.

`GRU`, `LSTM` and `SimpleRNN` take the arguments and the weights of Keras's own, and `Recurrent` takes any cell.
Import this module before `keras.saving.load_model` opens a file that holds one of them.
"""

from grukit.extras import needs

with needs("keras-layers", "grukit.keras"):
    from grukit.keras.family import (
        AUGRU,
        CARU,
        GRU0,
        GRU1,
        GRU2,
        GRU3,
        GRUD,
        MGU,
        MGU1,
        MGU2,
        MGU3,
        RNN,
        FastGRNN,
        LiBRU,
        LiGRU,
        MinGRU,
        SLiGRU,
    )
    from grukit.keras.recurrent import Recurrent
    from grukit.keras.standard import GRU, LSTM, SimpleRNN

__all__ = [
    "AUGRU",
    "CARU",
    "GRU",
    "GRU0",
    "GRU1",
    "GRU2",
    "GRU3",
    "GRUD",
    "LSTM",
    "MGU",
    "MGU1",
    "MGU2",
    "MGU3",
    "RNN",
    "FastGRNN",
    "LiBRU",
    "LiGRU",
    "MinGRU",
    "Recurrent",
    "SLiGRU",
    "SimpleRNN",
]
