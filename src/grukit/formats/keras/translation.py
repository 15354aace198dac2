"""Turning the layers of Keras into those of a network."""

from dataclasses import dataclass
from typing import Any

import numpy as np

from grukit import cells
from grukit.errors import ModelError
from grukit.formats.common.foreign_weights import by_gate, float_weights, traced
from grukit.formats.keras import configuration
from grukit.formats.keras.configuration import ActivationConfig, ConfiguredLayer
from grukit.graph import Activation, Embedding, Layer, LayerNorm, Linear, RecurrentStack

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


@dataclass(frozen=True)
class StoredLayer:
    """A layer's settings together with its arrays."""

    layer: ConfiguredLayer
    arrays: list[list[np.ndarray]]  # a list for each direction, in the order in which Keras creates them
    major_version: int  # Keras 2 and 3 have different hard sigmoids.

    @property
    def directions(self) -> list[ConfiguredLayer]:
        return self.layer.directions or [self.layer]

    def activation(self, key: str, name: ActivationConfig) -> Activation:
        name = "linear" if name is None else name
        if not isinstance(name, str) or name not in ACTIVATIONS:
            shown = name.get("config") if isinstance(name, dict) and name.get("class_name") == "function" else name
            raise ModelError(f"its {key} {shown!r:.80} is not one of {', '.join(ACTIVATIONS)}")
        return Activation(name, (0.2, 0.5)) if name == "hard_sigmoid" and self.major_version < 3 else ACTIVATIONS[name]

    def take(self, direction: int = 0, **shapes: tuple[int | None, ...] | None) -> list[Any]:
        """The arrays of one direction, checked against `shapes`. A shape of None stands for an array that is absent."""
        arrays, wanted = self.arrays[direction] if self.arrays else [], [name for name in shapes if shapes[name]]
        if len(arrays) != len(wanted):
            raise ModelError(f"the file has {len(arrays)} arrays for it, where these are expected: {', '.join(wanted)}")
        by_name = dict(zip(wanted, arrays, strict=True))
        return [shape and float_weights(f"its {name}", by_name[name], *shape) for name, shape in shapes.items()]


def recurrent_layers(stored: StoredLayer) -> list[Layer]:
    """A recurrent layer. If its directions are not concatenated, a linear layer that merges them follows it."""
    if stored.directions[0].kind not in GATES or len(stored.arrays) != len(stored.directions):
        raise ModelError(f"its weights are not those of the class {stored.layer.kind}")
    first, *others = (_one_direction(stored, index) for index in range(len(stored.directions)))
    if not others:
        return [first]
    if (first.reverse, others[0].reverse) != ((False,), (True,)):
        raise ModelError("go_backwards must be False in its forward layer and True in its backward layer")
    layouts = {each.config.time_major for each in stored.directions}
    if (first.equations, first.hidden_size) != (others[0].equations, others[0].hidden_size) or len(layouts) > 1:
        raise ModelError("its backward_layer has another cell, size or layout, but both directions must have the same")
    both = RecurrentStack(first.equations, first.weights + others[0].weights, (False, True))
    merge = stored.layer.config.merge_mode
    if merge not in ("concat", "sum", "ave"):
        raise ModelError(f"its merge_mode={merge!r:.40} is not supported: only concat, sum and ave are")
    if merge == "concat":
        return [both]
    return [both, Linear(np.tile(np.eye(both.hidden_size, dtype=np.float32) * (1 if merge == "sum" else 0.5), 2))]


def _one_direction(stored: StoredLayer, direction: int) -> RecurrentStack:
    kind, config = stored.directions[direction].kind, stored.directions[direction].config
    gates, reset_after = GATES[kind], kind == "GRU" and config.reset_after
    width = len(gates) * config.units
    bias_shape = ((2, width) if reset_after else (width,)) if config.use_bias else None
    kernel, recurrent_kernel, bias = stored.take(
        direction, kernel=(None, width), recurrent_kernel=(config.units, width), bias=bias_shape
    )
    weights = by_gate("W_", gates, kernel.T.copy()) | by_gate("U_", gates, recurrent_kernel.T.copy())
    if bias is not None:
        biases = bias if reset_after else (bias, np.zeros_like(bias))
        weights |= by_gate("b_i", gates, biases[0]) | by_gate("b_h", gates, biases[1])
    options: dict[str, Any] = {"activation": stored.activation("activation", config.activation)}
    if kind != "SimpleRNN":
        options["gate_activation"] = stored.activation("recurrent_activation", config.recurrent_activation)
    if any("softmax" in each.name for each in options.values()):
        raise ModelError("softmax is not supported as the activation of a cell")
    if kind == "GRU":
        options["reset_after"] = reset_after
    equations = traced({"GRU": cells.gru, "LSTM": cells.lstm, "SimpleRNN": cells.rnn}[kind], config.use_bias, **options)
    return RecurrentStack(equations, (weights,), (config.go_backwards,), flip_output=config.go_backwards)


def framewise_layers(stored: StoredLayer) -> list[Layer]:
    """The layers that do the work of a Keras layer that is not recurrent."""
    match config := stored.layer.config:
        case None:
            return []
        case configuration.DenseConfig(units):
            kernel, bias = stored.take(kernel=(None, units), bias=(units,) if config.use_bias else None)
            return [Linear(kernel.T.copy(), bias), *_activation_layers(stored)]
        case configuration.ActivationLayerConfig():
            return _activation_layers(stored)
        case configuration.EmbeddingConfig(tokens, size):
            if config.mask_zero:
                raise ModelError("mask_zero=True is not supported: a model takes its rows' lengths with each call")
            return [Embedding(*stored.take(embeddings=(tokens, size)))]
        case configuration.LayerNormConfig():
            gain, shift = stored.take(gamma=(None,) if config.scale else None, beta=(None,) if config.center else None)
            if gain is None and shift is None:
                return [LayerNorm(1, epsilon=config.epsilon)]  # The reader gives it the size of its neighbours.
            gain = np.ones_like(shift) if gain is None else gain
            return [LayerNorm(len(gain), gain, shift, config.epsilon)]
        case configuration.SoftmaxConfig():
            return [Activation("softmax")]
        case configuration.EluConfig(alpha):
            return [Activation("elu", (alpha,))]
        case configuration.LeakyReluConfig(alpha, slope):
            return [Activation("leaky_relu", (alpha if slope is None else slope,))]
        case configuration.ReluConfig(top, slope):
            below = Activation("leaky_relu", (slope,)) if slope else Activation("relu")
            return [below] if top is None else [below, Activation("clip", (-3.4e38, top))]
    raise ModelError("the file has no recurrent weights for it")


def _activation_layers(stored: StoredLayer) -> list[Layer]:
    activation = stored.activation("activation", stored.layer.config.activation)
    return [] if activation.name == "identity" else [activation]
