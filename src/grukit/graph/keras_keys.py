"""How Keras names and holds recurrent layers. grukit's Keras layers follow this, and the importer reads it."""

from grukit import cells
from grukit.equations import Equations
from grukit.graph.layers import Activation, statistics

PACKAGE = "grukit"  # a file names one of grukit's layers as grukit>GRU
OWN_CELL = "grukit_cell"  # the name of the layer that holds the variables of `grukit.keras.Recurrent`
CELLS = {"GRU": cells.gru, "LSTM": cells.lstm, "SimpleRNN": cells.rnn}
GATES = {"GRU": "zrh", "LSTM": "ifgo", "SimpleRNN": "h"}
_SAME_NAME = ("tanh", "relu", "sigmoid", "elu", "selu", "softplus", "softsign", "silu", "mish", "gelu", "hard_swish")
ACTIVATIONS = {name: Activation(name) for name in (*_SAME_NAME, "softmax", "log_softmax", "hard_sigmoid")} | {
    "linear": Activation("identity"),
    "identity": Activation("identity"),
    "swish": Activation("silu"),
    "hard_silu": Activation("hard_swish"),
    "leaky_relu": Activation("leaky_relu", (0.2,)),
    "relu6": Activation("clip", (0.0, 6.0)),
    "hard_tanh": Activation("clip", (-1.0, 1.0)),
}


def stored_symbols(equations: Equations) -> list[str]:
    """The order of the variables of `grukit.keras.Recurrent`. Files hold them in this order, without their names."""
    return [*sorted(equations.symbols), *sorted(statistics(equations))]
