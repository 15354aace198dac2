"""A whole Keras model as a graph: its inputs, the choice of the time axis, and the call of each layer."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any, NamedTuple

import msgspec

from grukit.errors import ModelError
from grukit.formats.common.declarations import validated
from grukit.formats.common.file_errors import errors_in
from grukit.formats.keras.configuration import MODELS, OWN, RECURRENT, STACKED
from grukit.formats.keras.declarations import CONVOLUTIONS, MERGES, POOLINGS, Size
from grukit.formats.keras.stored_layer import StoredLayer
from grukit.formats.keras.translation import attention, framewise, merging, recurrent, reshaping, windows
from grukit.formats.keras.translation.functions import FUNCTIONS, function_name, function_options
from grukit.formats.keras.translation.tensors import KerasBuilder, KerasTensor, tensor
from grukit.formats.keras.weight_layouts import KerasLayer, leaves
from grukit.formats.keras.wiring import Wiring, flattened, mapped, wiring_of
from grukit.graph import Axes, Graph, layers_of
from grukit.graph.model_graph import MAX_GRAPH_NODES

MAX_LENGTHS_TRIED = 4
LAYER_OUTPUTS = ("output", "backward_output")  # of a single layer; only merge_mode=None gives the second
_NO_MASK_AFTER_RECURRENT_LAYERS = (3, 16)  # In this version they use a mask, but do not pass it on.
_ATTENTION_TAKES_MASKS_OFF = (3, 8)  # From then on, later layers find no mask on what a MultiHeadAttention took.

_Translator = Callable[..., KerasTensor | list[KerasTensor]]
# These take one tensor, and its mask passes through them.
_KEEPING_MASKS: dict[str, _Translator] = {
    "Dense": framewise.dense,
    "Activation": framewise.activation,
    "ELU": framewise.elu,
    "LeakyReLU": framewise.leaky_relu,
    "ReLU": framewise.relu,
    "PReLU": framewise.prelu,
    "LayerNormalization": framewise.layer_norm,
    "BatchNormalization": framewise.batch_norm,
    "GroupNormalization": framewise.group_norm,
    "UnitNormalization": framewise.unit_norm,
    "Normalization": framewise.normalization,
    "Rescaling": framewise.rescaling,
}
_OF_ONE_TENSOR: dict[str, _Translator] = {
    **_KEEPING_MASKS,
    "RMSNormalization": framewise.rms_norm,
    "Embedding": framewise.embedding,
    "Masking": framewise.masking,
    "Softmax": framewise.softmax,
    **dict.fromkeys(CONVOLUTIONS, windows.convolution),
    **dict.fromkeys(POOLINGS, windows.pooling),
    **dict.fromkeys([f"Global{each}" for each in POOLINGS], windows.global_pooling),
    **dict.fromkeys(["ZeroPadding1D", "ZeroPadding2D", "Cropping1D", "Cropping2D"], reshaping.pad_or_crop),
    "UpSampling1D": reshaping.up_sampling,
    "Flatten": reshaping.flatten,
    "Reshape": reshaping.reshape,
    "Permute": reshaping.permute,
    "RepeatVector": reshaping.repeat_vector,
}
_TRANSLATORS: dict[str, _Translator] = {
    **_OF_ONE_TENSOR,
    **dict.fromkeys([*RECURRENT, "Bidirectional"], recurrent.recurrent),
    STACKED: recurrent.stacked_cells,
    **dict.fromkeys(MERGES, merging.elementwise),
    "Concatenate": merging.concatenation,
    "Dot": merging.dot,
    "Attention": attention.attention,
    "AdditiveAttention": attention.attention,
    "MultiHeadAttention": attention.multi_head_attention,
}

Shape = Annotated[tuple[Size | None, ...], msgspec.Meta(min_length=1)]


class InputConfig(msgspec.Struct):
    batch_shape: Shape | None = None
    batch_input_shape: Shape | None = None  # Keras 2's name, which a Sequential's first layer may have instead
    dtype: Any = None


class TranslatedModel(NamedTuple):
    graph: Graph
    sizes: dict[str, int | None]  # of batch and time, where the file fixes them


def translate(model: KerasLayer, stored: Mapping[KerasLayer, StoredLayer], major_version: int) -> TranslatedModel:
    """`stored` holds every layer that is neither a container nor a function."""
    wiring = wiring_of(model, major_version)
    time_major = {each.config.time_major for layer in stored if layer.recurrent for each in stored[layer].directions}
    shapes = {name: _input_shape(model, source.layer, stored) for name, source in wiring.inputs.items()}
    if True in time_major:
        shapes = {name: (*shape[1::-1], *shape[2:]) for name, shape in shapes.items()}

    def attempt(wiring: Wiring) -> TranslatedModel:
        """Only a real time axis streams, so a fixed length becomes an axis of the frame only if the layers need it."""
        own = {name: shapes[name] for name in wiring.inputs}
        for choice in (choices := _time_axes(own)):
            try:
                return _Translation(model, stored, major_version).run(wiring, own, choice, True in time_major)
            except ModelError:
                if choice is choices[-1]:
                    raise
        raise AssertionError("there is always a choice")

    # A chain of layers takes and returns its states in the `state` of a call, and not as inputs and outputs.
    joins = any(each.kind == OWN and each.config.input_sizes[1:] for own in stored.values() for each in own.directions)
    stateless = wiring if joins else wiring.without_states()  # which would take a cell's further inputs for states
    if stateless != wiring and len(stateless.inputs) == len(stateless.outputs) == 1:
        translated = attempt(stateless)
        translated = translated if layers_of(translated.graph) else attempt(wiring)
    else:
        translated = attempt(wiring)
    if True in time_major and (False in time_major or not layers_of(translated.graph)):
        raise ModelError("time_major=True is supported only in a chain of layers, and for all its recurrent layers")
    return translated


def translate_recurrent_layer(stored: StoredLayer, name: str) -> Graph:
    """The layer alone. It takes and returns its states in the `state` of a call."""
    builder, size = KerasBuilder(), recurrent.stacks_of(stored)[0].input_size
    leading: Axes = ("time", "batch") if stored.directions[0].config.time_major else ("batch", "time")
    x, builder.name = KerasTensor(builder, builder.input("input", (*leading, size)), time=1), name
    for key, output in zip(LAYER_OUTPUTS, flattened([_TRANSLATORS[stored.kind](stored, x)]), strict=False):
        builder.output(key, output.frame, (*leading, *output.frame.shape))
    return builder.finish()


def _input_config(model: KerasLayer, name: str) -> InputConfig:
    named = model.members[:1] if model.kind == "Sequential" else [each for each in model.members if each.name == name]
    settings = named[0].serialised.settings if named and named[0].serialised else {}
    return validated(settings, InputConfig, f"its input {name!r:.200}")


def _input_shape(model: KerasLayer, name: str, stored: Mapping[KerasLayer, StoredLayer]) -> tuple[int | None, ...]:
    config = _input_config(model, name)
    if shape := config.batch_shape or config.batch_input_shape:
        return shape
    if model.kind == "Sequential" and model.members and model.members[0].kind in MODELS:
        return _input_shape(model.members[0], next(iter(wiring_of(model.members[0], 2).inputs.values())).layer, stored)
    # A Sequential that was built by its first call may not say. Its first weights then show the features.
    first = next((stored[each] for each in leaves(model) if each in stored and stored[each].arrays), None)
    if model.kind == "Sequential" and first and any(each.recurrent for each in stored):
        if first.kind == "Embedding":
            return None, None
        if (
            first.kind in (*RECURRENT, STACKED, "Bidirectional", "Dense", "LayerNormalization")
            and first.arrays[0][0].ndim
        ):
            return None, None, len(first.arrays[0][0])
    raise ModelError(f"it does not record the shape of its input {name!r:.200}: start the model with an Input")


def _time_axes(shapes: Mapping[str, tuple[int | None, ...]]) -> list[dict[str, int]]:
    """The ways to give inputs a time axis, best first. Each maps the names of some inputs to that axis."""
    free = {name: shape.index(None, 1) for name, shape in shapes.items() if None in shape[1:]}
    if several := [name for name, shape in shapes.items() if shape[1:].count(None) > 1]:
        raise ModelError(f"its input {several[0]!r:.200} has several axes of free size, and only time may have one")
    if free:
        return [free]
    choices = []
    # Two axes are either a sequence of tokens or one vector of features.
    lengths = [{shape[1] or 0 for shape in shapes.values() if len(shape) >= rank} for rank in (3, 2)]
    for length in sorted(lengths[0] or lengths[1], reverse=True)[:MAX_LENGTHS_TRIED]:
        for rank in (2, 3):
            choice = {name: 1 for name, shape in shapes.items() if len(shape) >= rank and shape[1] == length}
            choices += [choice] * bool(choice and choice not in choices)
    return [*choices, {}]


class _Translation:
    def __init__(self, model: KerasLayer, stored: Mapping[KerasLayer, StoredLayer], major_version: int) -> None:
        self._model, self._stored, self._major_version = model, stored, major_version
        self._version = max((each.version for each in stored.values() if each.config), default=(3,))
        self._builder, self._calls = KerasBuilder(), 0
        self._unmasked: dict[int, KerasTensor] = {}  # by identity: tensors that have lost their masks

    def run(
        self, wiring: Wiring, shapes: Mapping[str, tuple[Any, ...]], times: Mapping[str, int], time_major: bool
    ) -> TranslatedModel:
        def axes(shape: tuple[int, ...], time: int | None) -> Axes:
            own: Axes = tuple("time" if axis == time else size if axis else "batch" for axis, size in enumerate(shape))
            return (*own[1::-1], *own[2:]) if time_major else own

        builder, inputs = self._builder, []
        builder.steps = next((shapes[name][axis] for name, axis in times.items()), None)
        for name, source in wiring.inputs.items():
            integer = str(_input_config(self._model, source.layer).dtype).startswith(("int", "uint", "bool"))
            frame = builder.input(name, axes(shapes[name], times.get(name)), integer)
            inputs.append(KerasTensor(builder, frame, times.get(name)))
        for name, output in zip(wiring.outputs, wiring.run(inputs, self._call), strict=True):
            builder.output(name, output.frame, axes(output.shape, output.time))
        batch = next((shape[0] for shape in shapes.values() if shape[0]), None)
        return TranslatedModel(builder.finish(), {"batch": batch, "time": builder.steps})

    def _call(self, layer: KerasLayer, arguments: list[Any], options: dict[str, Any]) -> list[KerasTensor]:
        assert layer.serialised
        self._calls += 1
        self._builder.name = layer.name
        arguments, options = mapped(
            lambda each: each.with_mask(None) if id(each) in self._unmasked else each, [arguments, options]
        )
        with errors_in(layer.title):
            if self._calls > MAX_GRAPH_NODES:
                raise ModelError(f"a model may call its layers {MAX_GRAPH_NODES:,} times")
            if layer.serialised.is_function:
                options = function_options(layer.serialised.kind, layer.serialised.settings, options)
                return [_called(FUNCTIONS[function_name(layer.serialised.kind)], arguments, options).with_mask(None)]
            if options.get("training"):
                raise ModelError("it is called with training=True, but a model runs only as it does outside training")
            options = {name: value for name, value in options.items() if name != "training" and value is not None}
            if not arguments:  # Its first argument was passed by name.
                arguments = [options.pop(name) for name in ("inputs", "sequences", "query") if name in options]
            if layer.kind in MODELS:
                return _called(self._nested, [layer, *arguments], options)
            if layer.kind == "TimeDistributed":
                results = _called(self._time_distributed, [layer, *arguments], options)
            else:
                results = self._layer(self._stored[layer], arguments, options)
        recurrent = (layer.recurrent and layer.kind != OWN) or layer.kind == "TimeDistributed"
        drops = recurrent and self._version == _NO_MASK_AFTER_RECURRENT_LAYERS
        return [each.with_mask(None) for each in results] if drops else results

    def _layer(self, stored: StoredLayer, arguments: list[Any], options: dict[str, Any]) -> list[KerasTensor]:
        if stored.config is None:
            return [tensor(each) for each in flattened(arguments[:1])]
        mask = None
        if stored.kind in _OF_ONE_TENSOR:
            x = tensor(arguments[0] if arguments else None)
            if stored.kind in _KEEPING_MASKS:
                mask = x.mask or options.get("mask")
                options = {name: value for name, value in options.items() if name != "mask"}
                mask = None if stored.kind in ("Normalization", "Rescaling") and self._version < (3,) else mask
        result = _called(_TRANSLATORS[stored.kind], [stored, *arguments], options)
        if stored.kind == "MultiHeadAttention" and self._version >= _ATTENTION_TAKES_MASKS_OFF:
            self._unmasked |= {
                id(each): each for each in flattened([arguments, options]) if isinstance(each, KerasTensor)
            }
        if stored.kind in _KEEPING_MASKS:
            return [result.with_mask(mask and tensor(mask))]
        return result if isinstance(result, list) else [result]

    def _nested(self, model: KerasLayer, inputs: Any, mask: Any = None) -> list[KerasTensor]:
        wiring = wiring_of(model, self._major_version)
        tensors = [tensor(each) for each in wiring.in_order(inputs)]
        for index, own in enumerate(wiring.in_order(mask)[: len(tensors)]):
            tensors[index] = tensors[index].with_mask(tensor(own)) if own else tensors[index]
        return wiring.run(tensors, self._call)

    def _time_distributed(self, layer: KerasLayer, inputs: Any, mask: Any = None) -> list[KerasTensor]:
        """Each step becomes a row."""
        x = tensor(inputs)
        mask, steps = x.mask or (mask and tensor(mask)), x.shape[1:2]

        def as_rows(y: KerasTensor) -> KerasTensor:
            time = y.time - 1 if y.time and y.time > 1 else None
            return y.move(lambda index: index.reshape(-1, *y.shape[2:]), time=time, rows=x.rows * steps[0])

        def as_steps(y: KerasTensor) -> KerasTensor:
            time = 1 if x.time == 1 else y.time and y.time + 1
            return y.move(lambda index: index.reshape(x.rows, *steps, *y.shape[1:]), time=time, rows=x.rows)

        if not steps:
            raise ModelError("its input has no steps")
        inner_mask = as_rows(mask) if mask and mask.rank > 2 else None
        results = self._call(layer.members[0], [replace(as_rows(x), mask=inner_mask)], {})
        if self._version >= (3,):  # Keras 3 passes on the mask that came in, and Keras 2 asks the inner layer.
            return [as_steps(each).with_mask(mask) for each in results]
        outer = mask and mask.reduced("max", range(2, mask.rank))
        return [as_steps(each).with_mask(as_steps(each.mask) if each.mask else outer) for each in results]


def _called(function: Callable[..., Any], arguments: list[Any], options: dict[str, Any]) -> Any:
    try:
        inspect.signature(function).bind(*arguments, **options)
    except TypeError as error:
        raise ModelError(f"its call is not supported: {error!s:.200}") from None
    return function(*arguments, **options)
