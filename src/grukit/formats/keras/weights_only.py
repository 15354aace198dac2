"""The settings of a recurrent layer whose file holds only its weights."""

import re
from typing import Any

import numpy as np

from grukit.errors import ModelError
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.formats.keras.configuration import ConfiguredLayer, configured
from grukit.graph.keras_keys import GATES

# TensorFlow 1.13 to 2.1 all write this version, although their recurrent layers changed defaults in TensorFlow 2.0.
_SHARED_VERSION = "2.2.4-tf"


def version_numbers(version: str | None) -> tuple[int, ...]:
    """The major and the minor number, or an empty tuple if the file has no version."""
    return tuple(map(int, re.findall(r"\d{1,9}", version or "")[:2]))


def inferred_layer(
    arrays: list[list[np.ndarray]], version: str | None, older_layout: bool, unrecorded: UnrecordedSettings
) -> ConfiguredLayer:
    """The shapes show the cell and its size, and the caller gives the rest. `arrays` has a list for each direction."""
    if len(arrays[0]) not in (2, 3):
        raise ModelError(f"it has {len(arrays[0])} arrays, but a GRU, LSTM or SimpleRNN has two or three")
    shape, bias = arrays[0][1].shape, arrays[0][2] if len(arrays[0]) == 3 else None
    kind = next((kind for kind, gates in GATES.items() if len(shape) == 2 and shape[1] == len(gates) * shape[0]), None)
    if kind is None:
        raise ModelError(f"its recurrent kernel of the shape {shape} is that of no GRU, LSTM or SimpleRNN")

    # The newer layout has no version, but it is younger than both changes of the defaults.
    numbers, in_tensorflow = version_numbers(version), "-tf" in (version or "")
    ambiguous = version == _SHARED_VERSION or (older_layout and not numbers)
    hard_gates = not ambiguous and () < numbers < (2, 3)
    reset_before = not ambiguous and () < numbers < ((2, 3) if in_tensorflow else (2, 4))
    cause = f"several releases of Keras wrote the version {version}" if version else "it has no version of Keras"
    defaults: dict[str, Any] = {"activation": "tanh"}
    if kind != "SimpleRNN":
        defaults["gate_activation"] = "hard_sigmoid" if hard_gates else "sigmoid"
    if kind == "GRU" and bias is None:
        defaults["reset_after"] = not reset_before
    for name, choices in (("gate_activation", ("sigmoid", "hard_sigmoid")), ("reset_after", (True, False))):
        if ambiguous and name in defaults:
            reason = f"the file does not record its {name}, and {cause}, so it has no default. The first value is the "
            unrecorded.require(name, reason + "default of TensorFlow 2, and the second that of TensorFlow 1", *choices)
    defaults |= {"merge_mode": "concat"} if len(arrays) == 2 else {"go_backwards": False}

    settings = unrecorded.ask(**defaults) | {"units": shape[0], "use_bias": bias is not None}
    if kind != "SimpleRNN":
        settings["recurrent_activation"] = settings.pop("gate_activation")
    if kind == "GRU" and bias is not None:
        settings["reset_after"] = bias.ndim == 2
    if len(arrays) != 2:
        return configured(kind, settings)
    wrapper = {"merge_mode": settings.pop("merge_mode"), "layer": {"class_name": kind, "config": settings}}
    return configured("Bidirectional", wrapper)
