"""Keras's activations as options of a cell."""

from typing import Any

import keras

from grukit.graph.activations import UNIT_BY_UNIT
from grukit.graph.keras_keys import ACTIVATIONS

_BY_NAME = {name: each.as_option for name, each in ACTIVATIONS.items() if each.name in UNIT_BY_UNIT}
_FUNCTIONS = {getattr(keras.activations, name): name for name in _BY_NAME if hasattr(keras.activations, name)}


def as_option(activation: Any) -> Any:
    """What a cell takes for one of Keras's activations, its name or None. Anything else gives None."""
    names = (name for function, name in _FUNCTIONS.items() if function is activation)
    return _BY_NAME.get(
        activation.lower() if isinstance(activation, str) else next(names, "linear" * (activation is None))
    )
