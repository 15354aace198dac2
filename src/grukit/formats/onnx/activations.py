"""The activations between layers, as ONNX operators. Reader and writer share the table."""

from typing import Any, NamedTuple


class Operator(NamedTuple):
    name: str
    parameters: dict[str, float] = {}  # noqa: RUF012  the attributes that hold an activation's, with ONNX's defaults
    fixed: dict[str, Any] = {}  # noqa: RUF012  attributes that must have these values


OPERATORS = {
    "identity": Operator("Identity"),
    "sigmoid": Operator("Sigmoid"),
    "tanh": Operator("Tanh"),
    "relu": Operator("Relu"),
    "leaky_relu": Operator("LeakyRelu", {"alpha": 0.01}),
    "elu": Operator("Elu", {"alpha": 1.0}),
    "selu": Operator("Selu"),
    "softplus": Operator("Softplus"),
    "softsign": Operator("Softsign"),
    "hard_sigmoid": Operator("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
    "hard_swish": Operator("HardSwish"),
    "mish": Operator("Mish"),
    "gelu": Operator("Gelu", fixed={"approximate": "none"}),
    "gelu_tanh": Operator("Gelu", fixed={"approximate": "tanh"}),
    "softmax": Operator("Softmax"),
    "log_softmax": Operator("LogSoftmax"),
}
