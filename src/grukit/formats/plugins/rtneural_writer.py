"""A chain of layers as the JSON that RTNeural's `parseJson` loads, and with it plug-ins such as AIDA-X."""

import json
from typing import Any

import numpy as np

from grukit import cells
from grukit.errors import ModelError
from grukit.formats.common.foreign_weights import traced
from grukit.formats.plugins.rtneural import ACTIVATIONS, GATES
from grukit.graph import Activation, Graph, Linear, RecurrentStack, Weights, layers_of

_HOLDS = (
    f"RTNeural's JSON is written for a chain of standard GRU, LSTM and linear layers, where "
    f"{', '.join(ACTIVATIONS)} may follow a linear one"
)
_OTHERWISE = "`grukit compile --target c` gives source for a plug-in of any model"


def encode(graph: Graph) -> bytes:
    """RTNeural skips a kind of layer that it does not know without a word, so only its oldest kinds are written."""
    if (layers := layers_of(graph)) is None:
        raise ModelError(f"{_HOLDS}, but this model is not a chain. {_OTHERWISE}")
    entries: list[dict[str, Any]] = []
    for node, layer in zip(graph.nodes, layers, strict=True):
        after_linear = bool(entries) and entries[-1]["type"] == "dense" and not entries[-1]["activation"]
        match layer:
            case Linear(weight, bias):
                entries.append(_entry("dense", len(weight), weight.T, np.zeros(len(weight)) if bias is None else bias))
            case Activation(name, parameters) if after_linear and name in ACTIVATIONS and parameters in ((), (1,)):
                entries[-1]["activation"] = name
            case RecurrentStack():
                if reason := _obstacle(layer):
                    raise ModelError(f"{_HOLDS}, but {node} {reason}. {_OTHERWISE}")
                entries += [_recurrent(layer.equations.name, layer.hidden_size, each) for each in layer.weights]
            case _:
                raise ModelError(f"{_HOLDS}, but the model also has {node}. {_OTHERWISE}")
    known = {"samplerate": graph.metadata.sample_rate, "knobs": graph.metadata.knobs}
    content = {"in_shape": [None, None, graph.inputs[0].type.size], "layers": entries}
    return json.dumps({name: value for name, value in known.items() if value} | content).encode("ascii")


def remarks(graph: Graph) -> list[str]:
    """What a user should know before a plug-in loads the model."""
    return [
        f"Plug-ins set knobs from 0 to 1, but the model takes {name!r:.80} from {low:g} to {high:g}: train on values "
        "from 0 to 1, or scale them in the plug-in"
        for name, low, high in graph.metadata.knobs
        if low < 0 or high > 1
    ]


def _obstacle(stack: RecurrentStack) -> str | None:
    """Why RTNeural cannot run these layers, or None if it can."""
    name = stack.equations.name
    if name not in GATES:
        return f"has the cell {name}"
    if stack.equations.key not in [traced(cells.CELLS[name], bias).key for bias in (True, False)]:
        return f"has other equations than the standard {name.upper()}"
    if stack.reverse != (False,):
        return "runs backwards in time"
    return "starts from a stored state" if any(each.any() for each in stack.initial or ()) else None


def _recurrent(cell: str, hidden: int, weights: Weights) -> dict[str, Any]:
    def joined(prefix: str) -> np.ndarray:
        return np.concatenate([weights.get(prefix + gate, np.zeros(hidden)) for gate in GATES[cell]]).T

    biases = np.stack([joined("b_i"), joined("b_h")])
    return _entry(cell, hidden, joined("W_"), joined("U_"), biases if cell == "gru" else biases.sum(0))


def _entry(kind: str, size: int, *arrays: np.ndarray) -> dict[str, Any]:
    if not all(np.isfinite(each).all() for each in arrays):
        raise ModelError("a weight is NaN or infinite, which JSON cannot hold: mend the model")
    return {"type": kind, "activation": "", "shape": [None, None, size], "weights": [each.tolist() for each in arrays]}
