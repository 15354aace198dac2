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
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from grukit.formats.common.model_reader import CannotRunError, running_reference
from grukit.formats.keras.configuration import (
    DECLARATIONS,
    MODELS,
    PASS_THROUGH,
    RECURRENT,
    TRAINING_SUFFIXES,
    ConfiguredLayer,
    dtype_policy,
)
from grukit.formats.keras.translation import ACTIVATIONS, StoredLayer

_HARMLESS_MODULES = [None, "keras", "keras.layers", "keras.initializers", "keras.regularizers", "keras.constraints"]
_HARMLESS_MODULES += ["keras.src.models.functional"]
_HARMLESS_CLASSES = {*MODELS, *DECLARATIONS, *PASS_THROUGH, "RNN", *(f"{each}Cell" for each in RECURRENT)}
_HARMLESS_CLASSES |= {"DTypePolicy", "FloatDTypePolicy", "__keras_tensor__", "__tuple__"}
# grukit does not read these layers, but they often stand beside a recurrent layer that it does read.
_HARMLESS_CLASSES |= {"Add", "Multiply", "Concatenate", "Masking", "Flatten", "RepeatVector", "BatchNormalization"}
_HARMLESS_CLASSES |= {"Conv1D", "MaxPooling1D", "AveragePooling1D", "GlobalMaxPooling1D", "GlobalAveragePooling1D"}
_HARMLESS_CLASSES |= {"Zeros", "Ones", "Constant", "Orthogonal", "RandomNormal", "RandomUniform", "TruncatedNormal"}
_HARMLESS_CLASSES |= {f"{author}{kind}" for author in ("Glorot", "He", "Lecun") for kind in ("Normal", "Uniform")}
_HARMLESS_CLASSES |= {"VarianceScaling", "L1", "L2", "L1L2", "MaxNorm", "MinMaxNorm", "NonNeg", "UnitNorm"}
# The rebuilt layers return every step, take batches first, start from zeros and are not quantised.
_NOT_REBUILT = ("return_sequences", "time_major", "stateful", "sparse", "quantization_config", "rms_scaling")


def check_harmless(objects: Sequence[dict[str, Any]]) -> None:
    """Raise CannotRunError unless Keras can load a configuration with these objects without running code from it."""
    for each in objects:
        name = each.get("class_name")
        if each.keys() & {"class_name", "module", "registered_name"} and not (
            isinstance(name, str)
            and name in _HARMLESS_CLASSES
            and each.get("module") in _HARMLESS_MODULES
            and each.get("registered_name") in (None, name)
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
        yield keras


def _loaded(keras: Any, path: Path, suffix: str) -> Any:
    """Keras goes by a file's suffix, and takes some names for addresses on the network, so it gets a copy."""
    with tempfile.TemporaryDirectory() as folder:
        copy = shutil.copyfile(path, Path(folder, f"model{suffix}"))
        return keras.saving.load_model(copy, compile=False, safe_mode=True)


def run_file(path: Path, suffix: str, sequence: str | None, x: np.ndarray) -> np.ndarray:
    """Run a whole file that `check_harmless` has passed. Inputs other than `sequence` are states, and get zeros."""
    with _keras() as keras:
        model = _loaded(keras, path, suffix)
        inputs: Any = x
        if len(model.inputs) > 1:
            inputs = keras.tree.map_structure(
                lambda each: x if each.name == sequence else np.zeros((len(x), *each.shape[1:]), np.float32),
                model.input,
            )
        outputs = [keras.ops.convert_to_numpy(each) for each in keras.tree.flatten(model(inputs, training=False))]
    return max(outputs, key=np.ndim)  # The sequence has one axis more than a state.


def run_layer_of_file(path: Path, suffix: str, place: Sequence[str], x: np.ndarray) -> np.ndarray:
    """Run one layer of such a file over all steps. `place` has the names of the nested models, and then the layer's."""
    with _keras() as keras:
        layer = _loaded(keras, path, suffix)
        for name in place:
            layer = layer.get_layer(name)
        for each in (layer, getattr(layer, "forward_layer", layer), getattr(layer, "backward_layer", layer)):
            each.return_sequences, each.stateful = True, False
        return keras.ops.convert_to_numpy(keras.tree.flatten(layer(x, training=False))[0])


def run_rebuilt(layers: Sequence[StoredLayer], x: np.ndarray) -> np.ndarray:
    """Run Keras layers that are built from the settings and the arrays as grukit read them."""
    for stored in (each for each in layers if each.layer.config is not None):
        arguments = [_arguments(each, stored.major_version) for each in stored.directions]
        with _keras() as keras:
            layer, *backward = (
                getattr(keras.layers, each.kind)(**own) for each, own in zip(stored.directions, arguments, strict=True)
            )
            if backward:
                layer = keras.layers.Bidirectional(layer, stored.layer.config.merge_mode, None, *backward)
            layer.build(x.shape)
            layer.set_weights([array for arrays in stored.arrays for array in arrays])
            x = keras.ops.convert_to_numpy(layer(x))
    return x


def _arguments(layer: ConfiguredLayer, major_version: int) -> dict[str, Any]:
    arguments = {key: value for key, value in msgspec.structs.asdict(layer.config).items() if key not in _NOT_REBUILT}
    for key in ("activation", "recurrent_activation"):
        if arguments.get(key) == "identity":
            arguments[key] = "linear"
        elif arguments.get(key) == "hard_sigmoid" and major_version < 3:
            arguments[key] = _hard_sigmoid_of_keras_2
    if layer.kind == "LeakyReLU":
        slope = layer.config.negative_slope
        return {"negative_slope": layer.config.alpha if slope is None else slope}
    return arguments | ({"return_sequences": True} if layer.kind in RECURRENT else {})


def _hard_sigmoid_of_keras_2(a: Any) -> Any:
    import keras

    return keras.ops.clip(0.2 * a + 0.5, 0, 1)
