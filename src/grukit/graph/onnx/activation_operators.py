"""The activations between layers, as ONNX operators. The reader and the writer share this table."""

from typing import Any, NamedTuple


class ActivationOperator(NamedTuple):
    name: str
    parameters: dict[str, float] = {}  # noqa: RUF012  the attributes that hold the parameters, with their defaults
    fixed: dict[str, Any] = {}  # noqa: RUF012  attributes that must have these values


OPERATORS = {
    "identity": ActivationOperator("Identity"),
    "sigmoid": ActivationOperator("Sigmoid"),
    "tanh": ActivationOperator("Tanh"),
    "relu": ActivationOperator("Relu"),
    "leaky_relu": ActivationOperator("LeakyRelu", {"alpha": 0.01}),
    "elu": ActivationOperator("Elu", {"alpha": 1.0}),
    "selu": ActivationOperator("Selu"),
    "softplus": ActivationOperator("Softplus"),
    "softsign": ActivationOperator("Softsign"),
    "hard_sigmoid": ActivationOperator("HardSigmoid", {"alpha": 0.2, "beta": 0.5}),
    "hard_swish": ActivationOperator("HardSwish"),
    "mish": ActivationOperator("Mish"),
    "gelu": ActivationOperator("Gelu", fixed={"approximate": "none"}),
    "gelu_tanh": ActivationOperator("Gelu", fixed={"approximate": "tanh"}),
    "softmax": ActivationOperator("Softmax"),
    "log_softmax": ActivationOperator("LogSoftmax"),
}
