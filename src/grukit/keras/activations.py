"""Keras's activations as options of a cell."""

from typing import Any

import keras

from grukit.graph.activations import UNIT_BY_UNIT
from grukit.graph.keras_keys import ACTIVATIONS

_BY_NAME = {name: each.as_option for name, each in ACTIVATIONS.items() if each.name in UNIT_BY_UNIT}


def as_option(activation: Any) -> Any:
    """What a cell takes for one of Keras's activations, its name or None. Anything else gives None."""
    if activation is None or isinstance(activation, str):
        return _BY_NAME.get((activation or "linear").lower())
    return next((option for name, option in _BY_NAME.items() if vars(keras.activations).get(name) is activation), None)
