"""grukit's model file: safetensors, with the layers and each cell's equations as JSON in its metadata."""

import hashlib
import json
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np
import safetensors.numpy

from grukit.equations import Equations
from grukit.errors import ModelError
from grukit.formats.common.declarations import Declared, parse_json, validated
from grukit.formats.common.file_errors import errors_in
from grukit.formats.common.model_reader import ImportedModel, ModelReader
from grukit.formats.common.safetensors_file import SafetensorsFile, from_bfloat16
from grukit.formats.common.size_limits import check_size
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.graph import Activation, Embedding, Layer, LayerNorm, Linear, Network, RecurrentStack, Weights, chain
from grukit.graph.layers import MAX_LAYERS, statistics
from grukit.graph.onnx_nodes import DIRECTIONS, direction_name
from grukit.graph.quantization import bfloat16_bits, quantized

VERSION = 1
DESCRIPTION = "grukit"  # The metadata has only this key, because safetensors writes several keys in a random order.
CHECKSUM = "sha256"  # the name of the tensor that holds the checksum


class _Entry(Declared, tag_field="kind"):
    """A layer in the description. Its fields are written in the order in which they are declared."""


class _RecurrentEntry(_Entry, tag="recurrent"):
    equations: dict[str, Any]  # Equations.from_data checks these.
    num_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    direction: Literal["forward", "reverse", "bidirectional"]
    shared: bool
    flip_output: bool
    initial: bool
    dropout: float
    recurrent_dropout: float


class _LinearEntry(_Entry, tag="linear"):
    bias: bool


class _EmbeddingEntry(_Entry, tag="embedding"):
    padding_index: int | None


class _LayerNormEntry(_Entry, tag="layer_norm"):
    size: int
    epsilon: float
    gain: bool
    shift: bool


class _ActivationEntry(_Entry, tag="activation"):
    name: str
    parameters: list[float]


_LayerEntry = _RecurrentEntry | _LinearEntry | _EmbeddingEntry | _LayerNormEntry | _ActivationEntry


class _Description(Declared):
    version: Literal[1]
    precision: Literal["float32", "bfloat16", "int8"]
    batch_first: bool
    layers: Annotated[list[_LayerEntry], msgspec.Meta(max_length=MAX_LAYERS)]


def encode(network: Network, precision: Any) -> bytes:
    """The content of the file."""
    entries: list[_LayerEntry] = []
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
    description = _Description(1, precision, bool(network.batch_first), entries)
    text = json.dumps(msgspec.to_builtins(description), separators=(",", ":"))
    return safetensors.numpy.save(tensors | {CHECKSUM: _checksum(text, tensors)}, {DESCRIPTION: text})


def _described(layer: Layer) -> tuple[_LayerEntry, Weights]:
    """A layer's entry in the description, and its arrays by name."""
    entry: _LayerEntry
    arrays: dict[str, np.ndarray | None] = {}
    match layer:
        case RecurrentStack():
            direction: Any = direction_name(layer.reverse)
            entry = _RecurrentEntry(
                equations=layer.equations.to_data(),
                num_layers=layer.num_layers,
                direction=direction,
                shared=layer.shares_directions,
                flip_output=bool(layer.flip_output),
                initial=layer.initial is not None,
                dropout=float(layer.dropout),
                recurrent_dropout=float(layer.recurrent_dropout),
            )
            prefixes = _prefixes(layer.num_layers, layer.reverse, layer.shares_directions)
            for prefix, weights in zip(prefixes, layer.weights, strict=True):
                arrays |= {prefix + symbol: array for symbol, array in weights.items()}
            arrays |= {f"initial.{index}": each for index, each in enumerate(layer.initial or ())}
        case Linear(weight, bias):
            entry, arrays = _LinearEntry(bias is not None), {"weight": weight, "bias": bias}
        case Embedding(weight, padding_index):
            index = None if padding_index is None else int(padding_index)
            entry, arrays = _EmbeddingEntry(index), {"weight": weight}
        case LayerNorm(size, gain, shift, epsilon):
            entry = _LayerNormEntry(int(size), float(epsilon), gain is not None, shift is not None)
            arrays = {"gain": gain, "shift": shift}
        case Activation(name, parameters):
            entry = _ActivationEntry(name, [float(each) for each in parameters])
    return entry, {name: array for name, array in arrays.items() if array is not None}


def _prefixes(num_layers: int, reverse: tuple[bool, ...], shared: bool) -> list[str]:
    """How the names of the tensors start, for each layer and direction."""
    return [f"l{layer}{'_reverse' * (back and not shared)}." for layer in range(num_layers) for back in reverse]


def _checksum(text: str, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)


class ModelFileReader(ModelReader):
    """The whole file is checked when it is opened."""

    format = f"grukit model, version {VERSION}"
    conventions = "weights by the symbols of each cell's equations"

    def __init__(self, file: SafetensorsFile) -> None:
        model = _parsed(file.metadata[DESCRIPTION])
        self.precision = model.precision
        self._tensors = {name: file.read(name) for name in file.names}  # Each layer removes its own from these.
        checksum = self._tensors.pop(CHECKSUM, None)
        if checksum is not None and not np.array_equal(checksum, _checksum(file.metadata[DESCRIPTION], self._tensors)):
            raise ModelError("its checksum is wrong, so it is damaged or was edited: copy or save it again")
        layers = []
        for index, entry in enumerate(model.layers):
            with errors_in(f"layer {index} is not valid"):
                layers.append(self._layer(f"{index}.", entry))
        if self._tensors:
            raise ModelError(f"the tensor {min(self._tensors)!r:.80} belongs to no layer")
        self.network = Network(tuple(layers), model.batch_first)
        self.names = [str(index) for index, layer in enumerate(layers) if isinstance(layer, RecurrentStack)]

    def layer(self, name: str, unrecorded: UnrecordedSettings) -> ImportedModel:
        return ImportedModel(chain((self.network.layers[int(name)],), self.network.batch_first))

    def whole(self, unrecorded: UnrecordedSettings) -> ImportedModel:
        return ImportedModel(chain(self.network.layers, self.network.batch_first))

    def _layer(self, prefix: str, entry: _LayerEntry) -> Layer:
        def optional(name: str, present: bool) -> np.ndarray | None:
            return self._take(prefix + name) if present else None

        match entry:
            case _LinearEntry(bias):
                return Linear(self._matrix(prefix + "weight"), optional("bias", bias))
            case _EmbeddingEntry(padding_index):
                return Embedding(self._matrix(prefix + "weight"), padding_index)
            case _LayerNormEntry(size, epsilon, gain, shift):
                return LayerNorm(size, optional("gain", gain), optional("shift", shift), epsilon)
            case _ActivationEntry(name, parameters):
                return Activation(name, tuple(parameters))
        return self._recurrent(prefix, entry)

    def _recurrent(self, prefix: str, entry: _RecurrentEntry) -> RecurrentStack:
        equations, reverse = Equations.from_data(entry.equations), DIRECTIONS[entry.direction]
        if entry.shared and len(reverse) == 1:
            raise ModelError("only a bidirectional layer can share its weights between directions")
        matrices = equations.input_matrices + equations.recurrent_matrices
        vectors = [*equations.vectors, *statistics(equations)]
        prefixes = [prefix + each for each in _prefixes(entry.num_layers, reverse, entry.shared)]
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
            entry.flip_output,
            tuple(self._take(f"{prefix}initial.{index}") for index in states) if entry.initial else None,
            entry.dropout,
            entry.recurrent_dropout,
        )

    def _take(self, name: str) -> np.ndarray:
        if name not in self._tensors:
            raise ModelError(f"the tensor {name} is missing")
        return self._tensors.pop(name)

    def _matrix(self, name: str) -> np.ndarray:
        matrix = self._take(name)
        if self.precision == "float32":
            return matrix
        if matrix.ndim != 2 or matrix.dtype != (np.int8 if self.precision == "int8" else np.uint16):
            raise ModelError(f"{name} is not a matrix in {self.precision}")
        if self.precision == "bfloat16":
            return from_bfloat16(matrix)
        scales = self._take(f"{name}.scale")
        if scales.dtype != np.float32 or scales.shape != matrix.shape[:1] or not (np.abs(scales) < 2.6e36).all():
            raise ModelError(f"{name}.scale must hold one float32 for each row, which keeps the weights finite")
        return matrix * scales[:, None]


def _parsed(text: str) -> _Description:
    data = parse_json(text, "its description")
    match data:
        case {"version": int(version)} if version > VERSION:
            raise ModelError(
                f"it is newer than this grukit, which reads version {VERSION}, not {version}: upgrade grukit"
            )
    return validated(data, _Description, "its description")
