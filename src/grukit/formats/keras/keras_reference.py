"""Running a model in Keras, to check a conversion.

Keras's loader imports the modules and calls the functions that a file names. It therefore gets the file itself only if
every object in the configuration is on a list of harmless ones. Otherwise it gets layers that grukit builds from its
own reading, which checks the arithmetic but not the reading.
"""

import importlib.util
import os
import shutil
import tempfile
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from grukit.formats.common.model_reader import Arrays, CannotRunError, running_reference
from grukit.formats.keras.configuration import (
    MODELS,
    OWN,
    PASS_THROUGH,
    STACKED,
    TRAINING_SUFFIXES,
    ConfiguredLayer,
    dtype_policy,
    is_from_grukit,
)
from grukit.formats.keras.declarations import DECLARATIONS
from grukit.formats.keras.stored_layer import StoredLayer
from grukit.formats.keras.translation.functions import FUNCTIONS, function_name, function_options
from grukit.formats.keras.translation.whole_model import LAYER_OUTPUTS
from grukit.formats.keras.weight_layouts import KerasLayer
from grukit.formats.keras.weights_only import version_numbers
from grukit.formats.keras.wiring import Wiring, flattened, wiring_of
from grukit.graph.keras_keys import ACTIVATIONS, GATES

_HARMLESS_MODULES = [None, "keras", "keras.layers", "keras.initializers", "keras.regularizers", "keras.constraints"]
_HARMLESS_MODULES += ["keras.src.models.functional", "keras.src.ops.numpy", "keras.src.ops.nn", "keras.src.ops.core"]
_HARMLESS_CLASSES = {*MODELS, *DECLARATIONS, *PASS_THROUGH, "RNN", STACKED, *(f"{each}Cell" for each in GATES)}
_HARMLESS_CLASSES |= {"DTypePolicy", "FloatDTypePolicy", "__keras_tensor__", "__tuple__"}
_HARMLESS_CLASSES |= {"__slice__", "__ellipsis__", "__numpy__", "__tensor__", "TrueDivide", "Abs"}
_HARMLESS_CLASSES |= {name.title().replace("_", "") for name in FUNCTIONS}
_HARMLESS_CLASSES |= {"Zeros", "Ones", "Constant", "Orthogonal", "RandomNormal", "RandomUniform", "TruncatedNormal"}
_HARMLESS_CLASSES |= {f"{author}{kind}" for author in ("Glorot", "He", "Lecun") for kind in ("Normal", "Uniform")}
_HARMLESS_CLASSES |= {"VarianceScaling", "L1", "L2", "L1L2", "MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm"}
# The rebuilt layers take batches first and start from zeros. Not every version of Keras 3 knows the other settings.
_NOT_REBUILT = ("time_major", "stateful", "sparse", "rms_scaling", "renorm", "use_gate", "causal")


def check_harmless(objects: Sequence[dict[str, Any]]) -> None:
    """Raise CannotRunError unless Keras can load a configuration with these objects without running code from it."""
    for each in objects:
        name = each.get("class_name")
        own = isinstance(name, str) and is_from_grukit(name, each.get("module"), each.get("registered_name"))
        if (
            not own
            and each.keys() & {"class_name", "module", "registered_name"}
            and not (
                isinstance(name, str)
                and name in _HARMLESS_CLASSES
                and each.get("module") in _HARMLESS_MODULES
                and each.get("registered_name") in (None, name)
            )
        ):
            raise CannotRunError(f"the file names the object {name!r:.80}, for which Keras might run code from it")
        for key, value in each.items():
            if not isinstance(value, str):
                continue
            if (key.endswith("activation") and value not in ACTIVATIONS) or (
                key.endswith(TRAINING_SUFFIXES) and not value.isidentifier()
            ):
                raise CannotRunError(f"the file names the function {value!r:.80}, for which Keras might run code")
        if "float16" in str(dtype_policy(each)):
            raise CannotRunError("Keras would compute it in half precision, which is too coarse for the check")


@contextmanager
def _keras() -> Iterator[Any]:
    """Import Keras 3. Whatever it raises inside the block becomes a CannotRunError."""
    if not importlib.util.find_spec("tensorflow"):
        os.environ.setdefault("KERAS_BACKEND", "torch" if importlib.util.find_spec("torch") else "jax")
    with running_reference(), warnings.catch_warnings(action="ignore"):
        import keras

        if not hasattr(keras, "ops"):
            raise CannotRunError("the check needs Keras 3")
        import grukit.keras  # noqa: F401 - this registers its layers

        yield keras


def _loaded(keras: Any, path: Path, suffix: str) -> Any:
    """Keras goes by a file's suffix, and takes some names for addresses on the network, so it gets a copy."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(path, Path(folder, f"model{suffix}"))
        return keras.saving.load_model(copy, compile=False, safe_mode=True)


def installed_version() -> tuple[int, ...]:
    with _keras() as keras:
        return version_numbers(keras.__version__)


def _named(keras: Any, names: Any, outputs: Any) -> Arrays:
    return dict(zip(names, map(keras.ops.convert_to_numpy, keras.tree.flatten(outputs)), strict=False))


def run_file(path: Path, suffix: str, wiring: Wiring, inputs: Arrays) -> Arrays:
    """Run a whole file that `check_harmless` has passed. Inputs that are not given are states, and get zeros."""
    rows = len(next(iter(inputs.values())))
    with _keras() as keras:
        model = _loaded(keras, path, suffix)
        given = list(inputs.values())
        if len(wiring.inputs) > 1:
            declared = zip(wiring.inputs, keras.tree.flatten(model.input), strict=True)
            given = [inputs[key] if key in inputs else np.zeros((rows, *each.shape[1:]), "f") for key, each in declared]
        packed = given[0] if isinstance(model, keras.Sequential) else keras.tree.pack_sequence_as(model.input, given)
        return _named(keras, wiring.outputs, model(packed, training=False))


def run_layer_of_file(path: Path, suffix: str, place: Sequence[str], inputs: Arrays) -> Arrays:
    """Run one layer of such a file over all steps. `place` has the names of the nested models, and then the layer's."""
    with _keras() as keras:
        layer = _loaded(keras, path, suffix)
        for name in place:
            layer = layer.layer if isinstance(layer, keras.layers.TimeDistributed) else layer.get_layer(name)
        for each in (layer, getattr(layer, "forward_layer", layer), getattr(layer, "backward_layer", layer)):
            each.return_sequences, each.stateful = True, False
        return _named(keras, LAYER_OUTPUTS, layer(inputs["input"], training=False))


def run_rebuilt_layer(stored: StoredLayer, inputs: Arrays) -> Arrays:
    with _keras() as keras:
        return _named(keras, LAYER_OUTPUTS, _call_rebuilt(keras, stored, [inputs["input"]], {}))


def run_rebuilt(
    model: KerasLayer, stored: Mapping[KerasLayer, StoredLayer], major_version: int, inputs: Arrays
) -> Arrays:
    """Run Keras layers that are built from the settings and the arrays, and connected, as grukit read them."""

    def call(layer: KerasLayer, arguments: list[Any], options: dict[str, Any]) -> list[Any]:
        assert layer.serialised
        if layer.serialised.is_function:
            name = function_name(layer.serialised.kind)
            options = function_options(layer.serialised.kind, layer.serialised.settings, options)
            arguments = arguments + [options.pop(key) for key in ("y", "key") if key in options]
            if name == "get_item" and isinstance(arguments[1], list):
                arguments[1] = tuple(arguments[1])
            return [getattr(keras.ops, name)(*arguments, **options)]
        if layer.kind in MODELS:
            inner = wiring_of(layer, major_version)
            return inner.run(inner.in_order(arguments[0]), call)
        if layer.kind == "TimeDistributed":
            x = arguments[0]
            (y,) = call(layer.members[0], [keras.ops.reshape(x, (-1, *x.shape[2:]))], {})
            y = keras.ops.reshape(y, (*x.shape[:2], *y.shape[1:]))
            masked = keras.layers.TimeDistributed(keras.layers.Identity())(x)  # Its mask is the one that y needs.
            return [keras.layers.Lambda(lambda _: y, mask=lambda _, mask: mask)(masked)]
        return _call_rebuilt(keras, stored[layer], arguments, options)

    with _keras() as keras:
        wiring = wiring_of(model, major_version)
        wiring = wiring if wiring.inputs.keys() <= inputs.keys() else wiring.without_states()
        tensors = [keras.ops.convert_to_tensor(inputs[name]) for name in wiring.inputs]
        return _named(keras, wiring.outputs, wiring.run(tensors, call))


def _call_rebuilt(keras: Any, stored: StoredLayer, arguments: list[Any], options: dict[str, Any]) -> list[Any]:
    if stored.config is None:
        return arguments[:1]
    if stored.kind == STACKED:
        raise CannotRunError("grukit does not build StackedRNNCells again")
    layer, *backward = (_rebuilt(keras, each, stored.version[0]) for each in stored.directions)
    if backward:
        layer = keras.layers.Bidirectional(layer, stored.config.merge_mode, None, *backward)
    if stored.directions[0].kind in GATES:  # Keras 2 lists the states with the sequence.
        x, *states = flattened(arguments)
        arguments, options = [x], options | ({"initial_state": states} if states else {})
    if getattr(stored.config, "causal", False):
        options = options | {"use_causal_mask": True}

    stand_ins = keras.tree.map_structure(  # These build the layer, and leave the real tensors their masks.
        lambda each: keras.KerasTensor(each.shape, each.dtype) if keras.ops.is_tensor(each) else each,
        [arguments, options],
    )
    layer(*stand_ins[0], **stand_ins[1])
    layer.set_weights([array for arrays in stored.arrays for array in arrays])
    getattr(layer, "finalize_state", lambda: None)()
    return keras.tree.flatten(layer(*arguments, **options))


def _rebuilt(keras: Any, layer: ConfiguredLayer, major_version: int) -> Any:
    from grukit.keras import Recurrent

    arguments = _arguments(layer, major_version)
    return Recurrent.from_config(arguments) if layer.kind == OWN else getattr(keras.layers, layer.kind)(**arguments)


def _arguments(layer: ConfiguredLayer, major_version: int) -> dict[str, Any]:
    if layer.kind == "LeakyReLU":
        slope = layer.config.negative_slope
        return {"negative_slope": layer.config.alpha if slope is None else slope}
    arguments = {
        field.name: value
        for field in msgspec.structs.fields(layer.config)
        if field.name not in _NOT_REBUILT and (value := getattr(layer.config, field.name)) != field.default
    }
    for key in ("activation", "recurrent_activation"):
        if arguments.get(key) == "identity":
            arguments[key] = "linear"
        elif arguments.get(key) == "hard_sigmoid" and major_version < 3:
            arguments[key] = _hard_sigmoid_of_keras_2
    if layer.kind == "BatchNormalization" and isinstance(layer.config.axis, list):
        (arguments["axis"],) = layer.config.axis
    return arguments | ({"reset_after": layer.config.reset_after} if layer.kind == "GRU" else {})


def _hard_sigmoid_of_keras_2(a: Any) -> Any:
    import keras

    return keras.ops.clip(0.2 * a + 0.5, 0, 1)
