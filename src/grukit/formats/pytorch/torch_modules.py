"""torch.nn's GRU, LSTM and RNN, and their cells, from the keys of a state dict."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from grukit import cells
from grukit.errors import ArgumentError, ModelError
from grukit.formats.common.foreign_weights import by_gate, float_weights, traced
from grukit.formats.common.model_reader import ImportedModel, Reference, of_chain, running_reference
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.graph import Activation, RecurrentStack, Weights, chain
from grukit.graph.torch_keys import TORCH_GATES, TORCH_PREFIXES

# This matches the keys of those modules, also after pruning or a parametrisation, and the keys of grukit's other cells.
KEY = re.compile(
    r"(?P<module>(?:.*?\.)??)(?P<own>(?:parametrizations\.)?"
    r"(?:(?:weight|bias)_(?:ih|hh|hr)(?![a-z]).*|(?:weight_x|weight_h|weight_norm_x|gain)_l\d+(?:_reverse)?"
    r"|initial_state_[hc]))"
)
OWN_LAYER = "it is one of grukit's own layers, not torch's: load the state dict into that layer, then use grukit.save"
_BY_GATE_COUNT = {len(gates): (name.upper(), gates) for name, gates in TORCH_GATES.items()}


def read(arrays: Mapping[str, np.ndarray], unrecorded: UnrecordedSettings) -> ImportedModel:
    """Read one module, whose keys have lost their prefix. The file does not record batch_first, so time is first."""
    unchecked = "whether the module was torch's own, and not another class with the same keys"
    unchecked += ", and how grukit applies the pruning masks" * any(key.endswith("_mask") for key in arrays)
    arrays = _unpruned(arrays)
    if any(key.startswith(("weight_x", "weight_h_", "weight_norm_x", "gain", "initial_state")) for key in arrays):
        raise ModelError(OWN_LAYER)
    count = sum(bool(re.fullmatch(r"weight_ih_l\d+", key)) for key in arrays)
    layers = [f"_l{index}" for index in range(count)] or [""]  # The keys of a cell have no suffix.
    directions = ["", "_reverse"] if any(key.endswith("_reverse") for key in arrays) else [""]
    bias = any(key.startswith("bias") for key in arrays)
    names, projects = list(TORCH_PREFIXES)[: 4 if bias else 2], "weight_hr_l0" in arrays
    ends = [layer + direction for layer in layers for direction in directions]
    expected = [name + end for end in ends for name in names + ["weight_hr"] * projects]
    if unknown := [key for key in arrays if key not in expected]:
        raise ModelError(
            f"its key {unknown[0]!r:.80} is not torch.nn.GRU's: remove any reparametrisation before saving"
        )
    if missing := [key for key in expected if key not in arrays]:
        raise ModelError(f"its key {missing[0]} is missing")

    rows, hidden = float_weights(expected[1], arrays[expected[1]], None, None).shape
    options: dict[str, Any] = {}
    if projects:
        options["proj_size"], hidden = float_weights("weight_hr_l0", arrays["weight_hr_l0"], hidden, rows // 4).shape
    if not hidden or rows / hidden not in _BY_GATE_COUNT:
        raise ModelError(f"its {expected[1]} of the shape {(rows, hidden)} is that of no GRU, LSTM or RNN")
    kind, gates = _BY_GATE_COUNT[rows // hidden]
    weights: list[Weights] = []
    for end in ends:
        weights.append({})
        for name in names:
            shape = (rows, None) if name.startswith("weight") else (rows,)
            weights[-1] |= by_gate(TORCH_PREFIXES[name], gates, float_weights(name + end, arrays[name + end], *shape))
        if projects:
            weights[-1]["W_hr"] = float_weights("weight_hr" + end, arrays["weight_hr" + end], None, None)
    activation = None
    if kind == "RNN":
        activation = unrecorded.ask(activation="tanh")["activation"]
        if activation not in ("tanh", "relu"):
            raise ArgumentError(f"the activation of torch's RNN is 'tanh' or 'relu', not {activation!r:.60}")
        options["activation"] = Activation(activation)
    equations, sizes = traced(cells.CELLS[kind.lower()], bias, **options), ((arrays[expected[0]].shape[1],), hidden)
    layer = RecurrentStack(equations, tuple(weights), (False, True)[: len(directions)], declared_sizes=sizes)
    state = {key + "_l0" * (layers == [""]): array for key, array in arrays.items()}
    run = partial(_run_in_torch, kind, layer, state, activation)
    return ImportedModel(
        chain((layer,)), [Reference(f"the stored tensors in PyTorch's {kind}", of_chain(run), unchecked)]
    )


def _unpruned(arrays: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
    """torch.nn.utils.prune keeps a weight as its original values and a mask."""
    plain = dict(arrays)
    for key in [key.removesuffix("_orig") for key in arrays if key.endswith("_orig")]:
        if f"{key}_mask" in arrays and arrays[f"{key}_mask"].shape == arrays[f"{key}_orig"].shape:
            plain[key] = plain.pop(f"{key}_orig") * plain.pop(f"{key}_mask")
    return plain


def _run_in_torch(kind: str, layer: RecurrentStack, state: Weights, activation: Any, x: np.ndarray) -> np.ndarray:
    """The gates are not taken from `layer`, and torch checks its sizes against the stored tensors."""
    settings: dict[str, object] = {"bias": bool(layer.equations.biases), "bidirectional": layer.directions == 2}
    if activation:
        settings["nonlinearity"] = activation
    if "W_hr" in layer.equations.symbols:
        settings["proj_size"] = layer.state_sizes[0]
    with running_reference():
        import torch

        module = getattr(torch.nn, kind)(layer.input_size, layer.hidden_size, layer.num_layers, **settings)
        module.load_state_dict({key: torch.tensor(array) for key, array in state.items()})
        return module(torch.tensor(x))[0].detach().numpy()
