"""Keras's layers as a network's."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from grukit import cells
from grukit.formats.keras.entries import RECURRENT, kind_of
from grukit.formats.source import by_gate, floats, traced
from grukit.graph import Activation, Embedding, Layer, LayerNorm, Linear, RecurrentStack

GATES = {"GRU": "zrh", "LSTM": "ifgo", "SimpleRNN": "h"}
# These do nothing outside training.
IDLE = {"InputLayer", "Identity", "ActivityRegularization", "Dropout", "SpatialDropout1D", "AlphaDropout"}
IDLE |= {"GaussianDropout", "GaussianNoise"}
_SAME = ("tanh", "relu", "sigmoid", "elu", "selu", "softplus", "softsign", "silu", "mish", "gelu", "hard_swish")
_ACTIVATIONS = {name: Activation(name) for name in (*_SAME, "softmax", "log_softmax", "hard_sigmoid")} | {
    "linear": Activation("identity"),
    "identity": Activation("identity"),
    "swish": Activation("silu"),
    "hard_silu": Activation("hard_swish"),
    "leaky_relu": Activation("leaky_relu", (0.2,)),
    "relu6": Activation("clip", (0.0, 6.0)),
    "hard_tanh": Activation("clip", (-1.0, 1.0)),
}


@dataclass(frozen=True)
class Stored:
    """A layer as the file has it."""

    kind: str
    config: dict[str, Any]
    arrays: list[np.ndarray]
    version: int  # Keras's major one

    def inner(self, key: str, arrays: list[np.ndarray]) -> "Stored":
        return Stored(kind_of(self.config[key]), self.config[key]["config"], arrays, self.version)

    def unwrapped(self) -> "Stored":
        """TimeDistributed(Dense) is Dense, and RNN(GRUCell) is GRU."""
        if self.kind == "TimeDistributed":
            inner = self.inner("layer", self.arrays)
            return self if inner.kind in (*RECURRENT, "RNN", "Bidirectional") else inner
        if self.kind == "RNN":
            cell = self.inner("cell", self.arrays)
            kind = cell.kind.removesuffix("Cell")
            return replace(cell, kind=kind if kind in RECURRENT else cell.kind, config=self.config | cell.config)
        return self

    def directions(self) -> list["Stored"]:
        """The forward and the backward layer of a Bidirectional, or else this one."""
        if self.kind != "Bidirectional":
            return [self.unwrapped()]
        half = len(self.arrays) // 2
        forward = self.inner("layer", self.arrays[:half]).unwrapped()
        if self.config.get("backward_layer"):
            return [forward, self.inner("backward_layer", self.arrays[half:]).unwrapped()]
        config = forward.config | {"go_backwards": not forward.config.get("go_backwards")}
        return [forward, replace(forward, config=config, arrays=self.arrays[half:])]

    def activation(self, key: str) -> Activation:
        name = self.config.get(key) or "linear"
        if not isinstance(name, str) or name not in _ACTIVATIONS:
            shown = name.get("config") if isinstance(name, dict) and name.get("class_name") == "function" else name
            raise ValueError(f"its {key} {shown!r:.80} is not one of {', '.join(_ACTIVATIONS)}")
        return Activation(name, (0.2, 0.5)) if name == "hard_sigmoid" and self.version < 3 else _ACTIVATIONS[name]

    def take(self, **wanted: bool) -> list[Any]:
        """The arrays in order, with None for those that the configuration leaves out."""
        if len(self.arrays) != sum(map(bool, wanted.values())):
            names = ", ".join(name for name, present in wanted.items() if present)
            raise ValueError(f"the file has {len(self.arrays)} arrays for it, where these are expected: {names}")
        arrays = iter(self.arrays)
        return [next(arrays) if present else None for present in wanted.values()]


def recurrent(stored: Stored) -> list[Layer]:
    """A recurrent layer, and after it the linear one that merges its directions, if they are not concatenated."""
    first, *others = (_one_way(each) for each in stored.directions())
    if not others:
        return [first]
    if (first.reverse, others[0].reverse) != ((False,), (True,)):
        raise ValueError("its forward layer has go_backwards=True, which is not supported in a Bidirectional")
    if (first.equations, first.hidden_size) != (others[0].equations, others[0].hidden_size):
        raise ValueError("its backward_layer is of another cell or size, and a layer has one for both directions")
    both = RecurrentStack(first.equations, first.weights + others[0].weights, (False, True))
    merge = stored.config.get("merge_mode", "concat")
    if merge not in ("concat", "sum", "ave"):
        raise ValueError(f"its merge_mode={merge!r:.40} is not supported: only concat, sum and ave are")
    if merge == "concat":
        return [both]
    return [both, Linear(np.tile(np.eye(both.hidden_size, dtype=np.float32) * (1 if merge == "sum" else 0.5), 2))]


def _one_way(stored: Stored) -> RecurrentStack:
    kind, config = stored.kind, stored.config
    if kind not in GATES:
        raise ValueError(f"the class {kind!r:.80} is not supported: only {', '.join(GATES)} and their cells are")
    gates, hidden = GATES[kind], config["units"]
    width, reset_after = len(gates) * hidden, kind == "GRU" and bool(config.get("reset_after"))
    kernel, recurrent_kernel, bias = stored.take(kernel=True, recurrent_kernel=True, bias=config.get("use_bias", True))
    weights = by_gate("W_", gates, floats("its kernel", kernel, None, width).T.copy())
    weights |= by_gate("U_", gates, floats("its recurrent kernel", recurrent_kernel, hidden, width).T.copy())
    if bias is not None:
        bias = floats("its bias", bias, *(2,) * reset_after, width)
        biases = bias if reset_after else (bias, np.zeros_like(bias))
        weights |= by_gate("b_i", gates, biases[0]) | by_gate("b_h", gates, biases[1])
    options: dict[str, Any] = {"activation": stored.activation("activation")}
    if kind != "SimpleRNN":
        options["gate_activation"] = stored.activation("recurrent_activation")
    if any("softmax" in each.name for each in options.values()):
        raise ValueError("softmax is not supported as the activation of a cell")
    if kind == "GRU":
        options["reset_after"] = reset_after
    cell = {"GRU": cells.gru, "LSTM": cells.lstm, "SimpleRNN": cells.rnn}[kind]
    backwards = bool(config.get("go_backwards"))
    return RecurrentStack(traced(cell, bias is not None, **options), (weights,), (backwards,), flip_output=backwards)


def framewise(stored: Stored) -> list[Layer]:
    """A layer that is not recurrent."""
    kind, config = stored.kind, stored.config

    def on_features() -> None:
        if config.get("axis", -1) not in (-1, 2, [-1], [2]):
            raise ValueError(f"its axis={config['axis']!r:.40} is not that of the features")

    def vector(name: str, array: np.ndarray | None) -> Any:
        return None if array is None else floats(name, array, None)

    if kind in IDLE:
        return []
    if kind in ("Dense", "Activation"):
        activation = stored.activation("activation")
        after: list[Layer] = [] if activation.name == "identity" else [activation]
        if kind == "Activation":
            return after
        kernel, bias = stored.take(kernel=True, bias=config.get("use_bias", True))
        return [Linear(floats("its kernel", kernel, None, None).T.copy(), vector("its bias", bias)), *after]
    if kind == "Embedding":
        if config.get("mask_zero"):
            raise ValueError("mask_zero=True is not supported: a model takes the lengths of its rows with each call")
        return [Embedding(floats("its table", stored.take(embeddings=True)[0], None, None))]
    if kind == "LayerNormalization" and not config.get("rms_scaling"):
        on_features()
        gain, shift = (vector("its weight", each) for each in stored.take(gamma=config["scale"], beta=config["center"]))
        if gain is None and shift is None:
            return [LayerNorm(1, epsilon=config["epsilon"])]  # the chain knows its size
        gain = np.ones_like(shift) if gain is None else gain
        return [LayerNorm(len(gain), gain, shift, config["epsilon"])]
    if kind == "Softmax":
        on_features()
        return [Activation("softmax")]
    if kind in ("LeakyReLU", "ELU"):
        slope = config["negative_slope" if "negative_slope" in config else "alpha"]
        return [Activation("elu" if kind == "ELU" else "leaky_relu", (slope,))]
    if kind == "ReLU" and not config["threshold"]:
        slope, top = config["negative_slope"], config["max_value"]
        below = Activation("leaky_relu", (slope,)) if slope else Activation("relu")
        return [below] if top is None else [below, Activation("clip", (-3.4e38, top))]
    raise ValueError("it is not a supported layer, or not with these settings")
