"""grukit's model file: safetensors, with the layers and each cell's equations as JSON in its metadata."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

import numpy as np
import safetensors.numpy

from grukit.equations import Equations
from grukit.formats.source import Found, Hints, Source, check_size
from grukit.formats.tensors import TensorFile, from_bfloat16
from grukit.graph import Activation, Embedding, Layer, LayerNorm, Linear, Network, RecurrentStack, Weights
from grukit.graph.network import MAX_LAYERS, statistics
from grukit.graph.onnx_nodes import DIRECTIONS, direction_name
from grukit.graph.quantization import PRECISIONS, bfloat16_bits, quantized

VERSION = 1
DESCRIPTION = "grukit"  # the one key of the metadata: the library would write two in either order
CHECKSUM = "sha256"  # a tensor

_NUMBER = (int, float)
_MODEL_FIELDS: dict[str, Any] = {"version": int, "precision": str, "batch_first": bool, "layers": list}
_LAYER_FIELDS: dict[str, dict[str, Any]] = {
    "recurrent": {
        "equations": dict,
        "num_layers": int,
        "direction": str,
        "shared": bool,
        "flip_output": bool,
        "initial": bool,
        "dropout": _NUMBER,
        "recurrent_dropout": _NUMBER,
    },
    "linear": {"bias": bool},
    "embedding": {"padding_index": (int, type(None))},
    "layer_norm": {"size": int, "gain": bool, "shift": bool, "epsilon": _NUMBER},
    "activation": {"name": str, "parameters": list},
}


def encode(network: Network, precision: str) -> bytes:
    """The content of the file."""
    entries: list[dict[str, Any]] = []
    tensors: dict[str, np.ndarray] = {}
    for index, layer in enumerate(network.layers):
        entry, arrays = _described(layer)
        entries.append(entry)
        for name, array in arrays.items():
            stored = {"": array}
            if array.ndim == 2 and not name.startswith("initial."):
                if precision == "int8":
                    stored = dict(zip(("", ".scale"), quantized(array), strict=True))
                elif precision == "bfloat16":
                    stored = {"": bfloat16_bits(array)}
            tensors |= {f"{index}.{name}{suffix}": np.ascontiguousarray(each) for suffix, each in stored.items()}
    check_size("the model", sum(each.nbytes for each in tensors.values()))
    model = {"version": VERSION, "precision": precision, "batch_first": bool(network.batch_first), "layers": entries}
    text = json.dumps(model, separators=(",", ":"))
    return safetensors.numpy.save(tensors | {CHECKSUM: _checksum(text, tensors)}, {DESCRIPTION: text})


def _described(layer: Layer) -> tuple[dict[str, Any], Weights]:
    """A layer's entry in the description, and its arrays by name."""
    entry: dict[str, Any]
    arrays: dict[str, np.ndarray | None] = {}
    match layer:
        case RecurrentStack():
            entry = {
                "kind": "recurrent",
                "equations": layer.equations.to_data(),
                "num_layers": layer.num_layers,
                "direction": direction_name(layer.reverse),
                "shared": layer.shares_directions,
                "flip_output": bool(layer.flip_output),
                "initial": layer.initial is not None,
                "dropout": float(layer.dropout),
                "recurrent_dropout": float(layer.recurrent_dropout),
            }
            prefixes = _prefixes(layer.num_layers, layer.reverse, layer.shares_directions)
            for prefix, weights in zip(prefixes, layer.weights, strict=True):
                arrays |= {prefix + symbol: array for symbol, array in weights.items()}
            arrays |= {f"initial.{index}": each for index, each in enumerate(layer.initial or ())}
        case Linear(weight, bias):
            entry, arrays = {"kind": "linear", "bias": bias is not None}, {"weight": weight, "bias": bias}
        case Embedding(weight, padding_index):
            index = None if padding_index is None else int(padding_index)
            entry, arrays = {"kind": "embedding", "padding_index": index}, {"weight": weight}
        case LayerNorm(size, gain, shift, epsilon):
            entry = {"kind": "layer_norm", "size": int(size), "epsilon": float(epsilon)}
            entry |= {"gain": gain is not None, "shift": shift is not None}
            arrays = {"gain": gain, "shift": shift}
        case Activation(name, parameters):
            entry = {"kind": "activation", "name": name, "parameters": [float(each) for each in parameters]}
    return entry, {name: array for name, array in arrays.items() if array is not None}


def _prefixes(num_layers: int, reverse: tuple[bool, ...], shared: bool) -> list[str]:
    """Of the tensors of each layer and direction."""
    return [f"l{layer}{'_reverse' * (back and not shared)}." for layer in range(num_layers) for back in reverse]


def _checksum(text: str, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


class OwnFile(Source):
    """All of it is checked when it is opened."""

    format = f"grukit model, version {VERSION}"
    conventions = "weights by the symbols of each cell's equations"

    def __init__(self, file: TensorFile) -> None:
        model = _parsed(file.metadata[DESCRIPTION])
        self.precision = model["precision"]
        self._tensors = {name: file.read(name) for name in file.names}  # each is taken out when a layer claims it
        checksum = self._tensors.pop(CHECKSUM, None)
        if checksum is not None and not np.array_equal(checksum, _checksum(file.metadata[DESCRIPTION], self._tensors)):
            raise ValueError("it is damaged or was edited, for its checksum is wrong: copy or save it again")
        layers = []
        for index, entry in enumerate(model["layers"]):
            try:
                layers.append(self._layer(f"{index}.", entry))
            except ValueError as error:
                raise ValueError(f"layer {index} is not valid: {error}") from error
        if self._tensors:
            raise ValueError(f"the tensor {min(self._tensors)!r:.80} belongs to no layer")
        self.network = Network(tuple(layers), model["batch_first"])
        self.names = [str(index) for index, layer in enumerate(layers) if isinstance(layer, RecurrentStack)]

    def layer(self, name: str, hints: Hints) -> Found:
        return Found(Network((self.network.layers[int(name)],), self.network.batch_first))

    def whole(self, hints: Hints) -> Found:
        return Found(self.network)

    def _layer(self, prefix: str, entry: Any) -> Layer:
        kind = entry.get("kind") if isinstance(entry, dict) else None
        if not isinstance(kind, str) or kind not in _LAYER_FIELDS:
            raise ValueError(f"its kind is {kind!r:.60}, not one of {', '.join(_LAYER_FIELDS)}")
        _check_fields(entry, _LAYER_FIELDS[kind] | {"kind": str})

        def optional(name: str) -> np.ndarray | None:
            return self._take(prefix + name) if entry[name] else None

        if kind == "linear":
            return Linear(self._matrix(prefix + "weight"), optional("bias"))
        if kind == "embedding":
            return Embedding(self._matrix(prefix + "weight"), entry["padding_index"])
        if kind == "layer_norm":
            return LayerNorm(entry["size"], optional("gain"), optional("shift"), entry["epsilon"])
        if kind == "activation":
            return Activation(entry["name"], tuple(entry["parameters"]))
        return self._recurrent(prefix, entry)

    def _recurrent(self, prefix: str, entry: dict[str, Any]) -> RecurrentStack:
        equations, reverse = Equations.from_data(entry["equations"]), DIRECTIONS.get(entry["direction"])
        if reverse is None or (entry["shared"] and len(reverse) == 1):
            raise ValueError(f"its direction must be one of {', '.join(DIRECTIONS)}, and only the last can be shared")
        if not 1 <= entry["num_layers"] <= MAX_LAYERS:
            raise ValueError(f"num_layers must be from 1 to {MAX_LAYERS}")
        matrices = equations.input_matrices + equations.recurrent_matrices
        vectors = [*equations.vectors, *statistics(equations)]
        prefixes = [prefix + each for each in _prefixes(entry["num_layers"], reverse, entry["shared"])]
        weights = {
            each: {symbol: self._matrix(each + symbol) for symbol in matrices}
            | {symbol: self._take(each + symbol) for symbol in vectors}
            for each in dict.fromkeys(prefixes)
        }
        states = range(len(equations.states))
        return RecurrentStack(
            equations,
            tuple(weights[each] for each in prefixes),
            reverse,
            entry["flip_output"],
            tuple(self._take(f"{prefix}initial.{index}") for index in states) if entry["initial"] else None,
            entry["dropout"],
            entry["recurrent_dropout"],
        )

    def _take(self, name: str) -> np.ndarray:
        if name not in self._tensors:
            raise ValueError(f"the tensor {name} is missing")
        return self._tensors.pop(name)

    def _matrix(self, name: str) -> np.ndarray:
        matrix = self._take(name)
        if self.precision == "float32":
            return matrix
        if matrix.ndim != 2 or matrix.dtype != (np.int8 if self.precision == "int8" else np.uint16):
            raise ValueError(f"{name} is not a matrix in {self.precision}")
        if self.precision == "bfloat16":
            return from_bfloat16(matrix)
        scales = self._take(f"{name}.scale")
        if scales.dtype != np.float32 or scales.shape != matrix.shape[:1] or not (np.abs(scales) < 2.6e36).all():
            raise ValueError(f"{name}.scale must hold one float32 for each row, which keeps the weights finite")
        return matrix * scales[:, None]


def _parsed(text: str) -> dict[str, Any]:
    try:
        model = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise ValueError(f"its description is damaged ({error!s:.100}): copy or save it again") from None
    version = model.get("version") if isinstance(model, dict) else None
    if type(version) is int and version > VERSION:
        raise ValueError(f"it is newer than this grukit, which reads version {VERSION}, not {version}: upgrade grukit")
    if version != VERSION:
        raise ValueError(f"its description is damaged: the version is {version!r:.40}, not {VERSION}")
    _check_fields(model, _MODEL_FIELDS)
    if model["precision"] not in PRECISIONS:
        raise ValueError(f"its precision is {model['precision']!r:.40}, not one of {', '.join(PRECISIONS)}")
    if len(model["layers"]) > MAX_LAYERS:
        raise ValueError(f"it has {len(model['layers']):,} layers, and the limit is {MAX_LAYERS}")
    return model


def _check_fields(entry: dict[str, Any], fields: dict[str, Any]) -> None:
    if odd := entry.keys() ^ fields.keys():
        raise ValueError(f"the field {min(odd)!r:.60} is {'missing' if min(odd) in fields else 'unknown'}")
    for name, kinds in fields.items():
        if type(entry[name]) not in (kinds if isinstance(kinds, tuple) else (kinds,)):
            raise ValueError(f"the field {name} cannot be {entry[name]!r:.60}")
