"""Running a file's layers in Keras, to check a conversion.

Keras never opens the file, since its loaders can run code from one. It gets the arrays as they are stored, and those
settings that the reader has checked.
"""

import importlib.util
import os
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np

from grukit.formats.keras.entries import RECURRENT
from grukit.formats.keras.layers import IDLE, Stored

_SETTINGS = {"units", "use_bias", "activation", "recurrent_activation", "reset_after", "go_backwards", "input_dim"}
_SETTINGS |= {"output_dim", "axis", "epsilon", "center", "scale", "negative_slope", "max_value", "alpha"}


def run(layers: Sequence[Stored], x: np.ndarray) -> np.ndarray:
    if not importlib.util.find_spec("tensorflow"):
        os.environ.setdefault("KERAS_BACKEND", "torch" if importlib.util.find_spec("torch") else "jax")
    import keras

    def built(stored: Stored, **more: Any) -> Any:
        settings = {name: value for name, value in stored.config.items() if name in _SETTINGS}
        for name in ("activation", "recurrent_activation"):
            if settings.get(name) == "identity":
                settings[name] = "linear"
            elif settings.get(name) == "hard_sigmoid" and stored.version < 3:
                settings[name] = lambda a: keras.ops.clip(0.2 * a + 0.5, 0, 1)
        if stored.kind == "GRU":
            settings.setdefault("reset_after", False)
        return getattr(keras.layers, stored.kind)(**settings, **more)

    if not hasattr(keras, "ops"):
        raise ImportError("Keras 3 is needed", name="keras 3")
    with warnings.catch_warnings(action="ignore"):  # about Keras 2's names of arguments
        for stored in (each.unwrapped() for each in layers if each.unwrapped().kind not in IDLE):
            if stored.kind == "Bidirectional":
                forward, backward = (built(each, return_sequences=True) for each in stored.directions())
                layer = keras.layers.Bidirectional(forward, stored.config.get("merge_mode", "concat"), None, backward)
            else:
                layer = built(stored, **({"return_sequences": True} if stored.kind in RECURRENT else {}))
            layer.build(x.shape)
            layer.set_weights(stored.arrays)
            x = keras.ops.convert_to_numpy(layer(x))
    return x
