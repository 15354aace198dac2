"""SpeechBrain's LiGRU and SLiGRU, from the keys of a state dict."""

import re
from collections.abc import Mapping
from functools import partial
from typing import Any

import numpy as np

from grukit import cells
from grukit.equations import Node, Parameters, batch_norm, cell, layer_norm, relu, sigmoid
from grukit.equations.functions import Activation
from grukit.errors import ArgumentError, ModelError
from grukit.formats.common.foreign_weights import by_gate, float_weights, traced
from grukit.formats.common.model_reader import ImportedModel, Reference, of_chain, running_reference
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.graph import RecurrentStack, Weights, chain

KEY = re.compile(r"(?P<module>(?:.*\.)?)(?P<own>rnn\.\d+\.(?:[wu]\.weight|(?:layer_)?norm\.\w+|h_init|drop_mask\w+))")
MARK = "rnn.0.u.weight"  # Only this key identifies a light unit: other modules have a list of norms called rnn too.
UNUSED = ("drop_masks", "drop_mask_te", "num_batches_tracked")
ACTIVATIONS = ("relu", "tanh", "leaky_relu")
# These give the prefix of the symbols in each array. An array holds the candidate's block and then the gate's.
_PREFIXES = {"w.weight": "W_", "u.weight": "U_", "norm.weight": "gain_", "norm.bias": "shift_"}
_STATISTICS = {"norm.running_mean": "running_mean_W_", "norm.running_var": "running_var_W_"}
_AFFINE = {"layer_norm.weight": "gain_U_", "layer_norm.bias": "shift_U_"}


@cell
def speechbrain_ligru(
    p: Parameters,
    x: Node,
    h: Node,
    *,
    activation: Activation = relu,
    input_layer_norm: bool = False,
    stabilised: bool = False,
    affine: bool = False,
) -> Node:
    """LiGRU and SLiGRU with the options that SpeechBrain adds to the published cells."""
    if input_layer_norm:
        seen_z, seen_h = layer_norm(p.W_z @ x, p.W_h @ x)
        seen_z, seen_h = seen_z * p.gain_z + p.shift_z, seen_h * p.gain_h + p.shift_h
    else:
        seen_z, seen_h = batch_norm(p.W_z @ x, p.gain_z, p.shift_z), batch_norm(p.W_h @ x, p.gain_h, p.shift_h)
    recalled_z, recalled_h = layer_norm(p.U_z @ h, p.U_h @ h) if stabilised else (p.U_z @ h, p.U_h @ h)
    if affine:
        recalled_z, recalled_h = recalled_z * p.gain_U_z + p.shift_U_z, recalled_h * p.gain_U_h + p.shift_U_h
    z = sigmoid(seen_z + recalled_z)
    c = activation(seen_h + recalled_h)
    return z * h + (1 - z) * c


def read(arrays: Mapping[str, np.ndarray], unrecorded: UnrecordedSettings) -> ImportedModel:
    """Read one module, whose keys have lost their prefix."""
    count = sum(key.endswith(".u.weight") for key in arrays)
    statistics, affine = "rnn.0.norm.running_mean" in arrays, "rnn.0.layer_norm.weight" in arrays
    prefixes = _PREFIXES | (_STATISTICS if statistics else {}) | (_AFFINE if affine else {})
    expected = {f"rnn.{index}.{name}" for index in range(count) for name in prefixes}
    if odd := expected ^ {key for key in arrays if not key.endswith("h_init")}:
        raise ModelError(f"its key {min(odd)} is {'missing' if min(odd) in expected else 'unexpected'}")
    hidden = float_weights(MARK, arrays[MARK], None, None).shape[1]

    # A second layer shows whether the first is bidirectional, and an affine layer norm that the cell is SLiGRU.
    shown: dict[str, Any] = {"cell": "sligru"} if affine else {}
    if count > 1:
        shown["bidirectional"] = arrays["rnn.1.w.weight"].shape[-1:] == (2 * hidden,)
    choices = {"cell": "ligru", "activation": "relu", "bidirectional": False}
    asked = {name: value for name, value in choices.items() if name not in shown or name in unrecorded.given}
    chosen = shown | unrecorded.ask(**asked)
    for name, value in shown.items():
        if chosen[name] != value:
            raise ArgumentError(f"its weights show that {name} is {value!r}, not {chosen[name]!r:.60}")
    name, activation, both = (chosen[each] for each in choices)
    if name not in ("ligru", "sligru"):
        raise ArgumentError(f"its cell is 'ligru' or 'sligru', not {name!r:.60}")
    if activation not in ACTIVATIONS:
        raise ArgumentError(f"the activation {activation!r:.60} is not supported: only {', '.join(ACTIVATIONS)} are")

    if statistics and not affine:
        equations = traced(cells.CELLS[name], True, activation=activation)
    else:
        options = {"input_layer_norm": not statistics, "stabilised": name == "sligru", "affine": affine}
        equations = traced(speechbrain_ligru, True, activation=activation, **options)
    weights: list[Weights] = []
    starts = []
    for index in range(count):
        own: Weights = {}
        for ending, prefix in prefixes.items():
            key, shape = f"rnn.{index}.{ending}", (2 * hidden, None) if prefix in ("W_", "U_") else (2 * hidden,)
            own |= by_gate(prefix, "hz", float_weights(key, arrays[key], *shape))
        weights += [own] * (1 + both)  # The directions share their weights.
        start = arrays.get(f"rnn.{index}.h_init", np.zeros((1, hidden), np.float32))
        starts += [float_weights("h_init", start, 1, hidden)[0]] * (1 + both)
    initial = (np.stack(starts),) if np.any(starts) else None
    layer = RecurrentStack(equations, tuple(weights), (False, True)[: 1 + both], initial=initial)
    run = partial(_run_in_speechbrain, name, activation, layer, arrays)
    unchecked = "whether the module was SpeechBrain's own, and not another class with the same keys"
    reference = Reference("the stored tensors in SpeechBrain's layer", of_chain(run), unchecked)
    return ImportedModel(chain((layer,), batch_first=True), [reference])


def _run_in_speechbrain(
    name: str, activation: str, layer: RecurrentStack, arrays: Mapping[str, np.ndarray], x: np.ndarray
) -> np.ndarray:
    norm = "batchnorm" if layer.equations.batch_norms else "layernorm"
    settings = {"nonlinearity": activation, "num_layers": layer.num_layers, "bidirectional": layer.directions == 2}
    if name == "ligru":
        settings["normalization"] = norm
    else:
        settings |= {"ff_normalization": norm, "recurrent_elementwise_affine": "gain_U_z" in layer.equations.symbols}
    with running_reference():
        import torch
        from speechbrain.nnet import RNN

        module = (RNN.LiGRU if name == "ligru" else RNN.SLiGRU)(layer.hidden_size, x.shape, re_init=False, **settings)
        module.load_state_dict(module.state_dict() | {key: torch.tensor(array) for key, array in arrays.items()})
        return module.eval()(torch.tensor(x))[0].detach().numpy()
