"""RTNeural's list of layers, with the skip connection and the gains that AIDA-X adds to it."""

from dataclasses import replace
from typing import Annotated, Any

import msgspec
import numpy as np

from grukit import cells
from grukit.equations import sqrt, where
from grukit.errors import ArgumentError, ModelError
from grukit.formats.common.declarations import Declared, validated
from grukit.formats.common.file_errors import NoChainError, errors_in
from grukit.formats.common.foreign_weights import by_gates, traced
from grukit.formats.common.model_reader import ImportedModel
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.formats.plugins.json_arrays import Size, weights
from grukit.formats.plugins.plugin_reader import PluginReader, stated_rate, with_skip
from grukit.graph import Activation, GraphBuilder, GraphValue, Linear, RecurrentStack, Window
from grukit.graph.metadata import Metadata

GATES = {"gru": "zrh", "lstm": "ifgo"}
_TYPES = (*GATES, "dense", "time-distributed-dense", "conv1d", "prelu", "batchnorm", "activation")
ACTIVATIONS = ("tanh", "relu", "sigmoid", "softmax", "elu")
_SILENT = -90  # AIDA-X turns a gain of this many decibels or fewer into zero.

_Decibels = Annotated[float, msgspec.Meta(le=700)]
_Sizes = Size | Annotated[list[Size], msgspec.Meta(min_length=1, max_length=1)]


class _RtNeuralDescription(msgspec.Struct):
    """Its other fields describe the recording."""

    in_shape: Annotated[list[Size | None], msgspec.Meta(min_length=1)]
    layers: list[dict[str, Any]]
    in_skip: Annotated[int, msgspec.Meta(ge=0)] | None = None
    in_gain: _Decibels | None = None
    out_gain: _Decibels | None = None
    samplerate: Any = None
    metadata: Any = None
    knobs: tuple[tuple[str, float, float], ...] = ()  # grukit's own addition


class _Layer(Declared):
    type: str
    shape: Annotated[list[Size | None], msgspec.Meta(min_length=1)]
    weights: list[Any]
    activation: str = ""
    kernel_size: _Sizes | None = None
    dilation: _Sizes = 1
    groups: Size = 1
    epsilon: Annotated[float, msgspec.Meta(ge=0, le=1e30)] | None = None
    name: str = ""

    def take(self, **shapes: tuple[int | None, ...]) -> list[np.ndarray]:
        if len(self.weights) != len(shapes):
            raise ModelError(f"it has {len(self.weights)} arrays, where these are expected: {', '.join(shapes)}")
        return [weights(f"its {name}", each, *shapes[name]) for name, each in zip(shapes, self.weights, strict=True)]


class RtNeuralReader(PluginReader):
    def __init__(self, data: dict[str, Any]) -> None:
        self._file = validated(data, _RtNeuralDescription, "its description")
        self._layers = {f"{each.get('type')!s:.40}_{index}": each for index, each in enumerate(self._file.layers)}
        stacks = {}
        for name, each in self._layers.items():
            if each.get("type") in tuple(GATES):
                with errors_in(f"the layer {name!r}"):
                    stacks[name] = _stack(validated(each, _Layer, "its description"))
        super().__init__("RTNeural", "gate order z, r, h (LSTM: i, f, c, o); kernels transposed; reset after", stacks)

    def whole(self, unrecorded: UnrecordedSettings) -> ImportedModel:
        file, layers = self._file, self._supported_layers(unrecorded)
        if len(file.in_shape) > 3 or not (features := file.in_shape[-1]):
            raise NoChainError(f"its in_shape {file.in_shape!s:.80} does not end in one axis of features")
        builder = GraphBuilder()
        x = builder.input("input", ("batch", "time", features))
        if file.in_gain:  # The first feature is the sound, and the others are the settings of knobs.
            gains = np.array([_factor(file.in_gain)] + [1] * (features - 1), np.float32)
            x = builder.pointwise(lambda a, b: a * b, x, gains)
        y = x
        for name, each in layers.items():
            builder.name = name
            with errors_in(f"the layer {name!r}", NoChainError):
                layer = validated(each, _Layer, "its description")
                y = builder.add(self._stacks[name], y) if name in self._stacks else _add(builder, layer, y)
                if y.shape != (layer.shape[-1],):
                    raise ModelError(f"it gives {y.shape[0]} features, but its shape is {layer.shape!s:.80}")
        y = with_skip(builder, x, y, file.in_skip or 0)
        if file.out_gain:
            y = builder.pointwise(lambda a, b: a * b, y, _factor(file.out_gain))
        builder.output("output", y, ("batch", "time", *y.shape))
        recorded = file.metadata.get("samplerate") if isinstance(file.metadata, dict) else None
        metadata = Metadata(stated_rate(recorded) or stated_rate(file.samplerate), knobs=file.knobs)
        return ImportedModel(replace(builder.finish(), metadata=metadata), self.references)

    def _supported_layers(self, unrecorded: UnrecordedSettings) -> dict[str, Any]:
        unknown = [
            name for name, each in self._layers.items() if each.get("type") == "unknown" and not each.get("weights")
        ]
        others = [name for name, each in self._layers.items() if each.get("type") not in _TYPES and name not in unknown]
        if others:
            raise NoChainError(f"its layers {others!s:.400} are not supported: open the Keras model that it came from")
        if unknown:
            reason = (
                f"RTNeural's exporter did not know the layers {unknown!s:.200}, and RTNeural leaves them out. "
                "That is right for an InputLayer or a Dropout, but not for most others"
            )
            unrecorded.require("skip_unknown", reason, True)
            if "skip_unknown" in unrecorded.given and not unrecorded.ask(skip_unknown=True)["skip_unknown"]:
                raise ArgumentError(f"{reason}. Open the Keras model that it came from")
        return {name: each for name, each in self._layers.items() if name not in unknown}


def _factor(decibels: float) -> float:
    return 10 ** (decibels / 20) if decibels > _SILENT else 0.0


def _stack(layer: _Layer) -> RecurrentStack:
    if layer.activation not in ("", "tanh"):
        raise ModelError(f"it was trained with {layer.activation!r:.40}, but RTNeural would run it with tanh")
    gates, hidden = GATES[layer.type], layer.shape[-1] or 0
    width = len(gates) * hidden
    kernel, recurrent_kernel, bias = layer.take(
        kernel=(None, width), recurrent_kernel=(hidden, width), bias=(2, width) if layer.type == "gru" else (width,)
    )
    for_x, for_h = bias if layer.type == "gru" else (bias, np.zeros_like(bias))
    own = by_gates(gates, W_=kernel.T, U_=recurrent_kernel.T, b_i=for_x, b_h=for_h)
    return RecurrentStack(traced(cells.CELLS[layer.type], True), (own,))


def _add(builder: GraphBuilder, layer: _Layer, x: GraphValue) -> GraphValue:
    """A layer that is not recurrent."""
    (features,), size = x.shape, layer.shape[-1]
    if layer.type.endswith("dense"):
        kernel, bias = layer.take(kernel=(features, size), bias=(size,))
        x = builder.add(Linear(kernel.T.copy(), bias), x)
    elif layer.type == "conv1d":  # It is always causal.
        taps, dilation = (each[0] if isinstance(each, list) else each for each in (layer.kernel_size, layer.dilation))
        kernel, bias = layer.take(kernel=(taps, None, size), bias=(size,))
        x = builder.add(Window(len(kernel), dilation or 1, before=(len(kernel) - 1) * (dilation or 1)), x)
        x = builder.reshape(builder.convolve(x, np.moveaxis(kernel, -1, 0).copy(), bias, groups=layer.groups), [-1])
    elif layer.type == "prelu":
        slopes = weights("its slopes", layer.weights).ravel()
        if len(slopes) not in (1, features):
            raise ModelError(f"it has {len(slopes)} slopes for {features} features")
        x = builder.pointwise(lambda a, slope: where(a < 0, a * slope, a), x, slopes)
    elif layer.type == "batchnorm":
        if (epsilon := layer.epsilon) is None:
            raise ModelError("it lacks its epsilon")
        names = ["gamma", "beta"] * (len(layer.weights) != 2) + ["mean", "variance"]
        *affine, mean, variance = layer.take(**dict.fromkeys(names, (features,)))
        statistics = builder.constant(mean), builder.constant(variance)
        x = builder.pointwise(lambda a, mean, variance: (a - mean) / sqrt(variance + epsilon), x, *statistics)
        x = builder.pointwise(lambda a, gain, shift: a * gain + shift, x, *affine) if affine else x
    if layer.activation not in ("", *ACTIVATIONS) or (layer.activation and layer.type in ("prelu", "batchnorm")):
        raise ModelError(f"RTNeural does not apply the activation {layer.activation!r:.40} to it")
    return builder.add(Activation(layer.activation), x) if layer.activation else x
