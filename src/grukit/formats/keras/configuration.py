"""Reading the configuration of a Keras model, and checking each layer's settings against its declaration."""

from dataclasses import dataclass, field
from typing import Any

import msgspec

from grukit.cells import CELLS
from grukit.errors import ModelError
from grukit.formats.common.declarations import validated
from grukit.formats.keras.declarations import DECLARATIONS, BidirectionalConfig
from grukit.graph.keras_keys import GATES, PACKAGE

MAX_DEPTH = 100  # for the JSON of a configuration, in which each nested model takes three levels
MODELS = ("Sequential", "Functional", "Model")
CONTAINERS = (*MODELS, "TimeDistributed")
OWN = "grukit.Recurrent"  # the kind of each layer of grukit.keras that is not one of Keras's own with another loop
RECURRENT = (*GATES, OWN)
STACKED = "StackedRNNCells"
# These layers return their input outside training, whatever their settings are.
PASS_THROUGH = {"InputLayer", "Identity", "ActivityRegularization", "Dropout", "SpatialDropout1D", "AlphaDropout"}
PASS_THROUGH |= {"SpatialDropout2D", "GaussianDropout", "GaussianNoise"}

# These settings do not change what a layer returns outside training.
TRAINING_SUFFIXES = ("_initializer", "_regularizer", "_constraint", "dropout", "momentum")
_WITHOUT_EFFECT = {"name", "trainable", "seed", "unit_forget_bias", "synchronized", "renorm_clipping", "dtype"}
_WITHOUT_EFFECT |= {"unroll", "implementation", "use_cudnn", "enable_caching_device", "autocast", "flash_attention"}
# The shapes follow from the model's inputs.
_WITHOUT_EFFECT |= {"batch_input_shape", "input_shape", "input_length", "query_shape", "key_shape", "value_shape"}
_WITHOUT_EFFECT |= {"lora_rank", "lora_alpha"}  # A .keras file has LoRA's weights merged, and an .h5 file is refused.
# grukit computes in float32 under each of these. Any other policy is a quantisation.
_FLOAT_POLICIES = (None, "float16", "bfloat16", "float32", "float64", "mixed_float16", "mixed_bfloat16")
_WAYS_ROUND = {
    "Lambda": "it holds code, which is never run. Write it with built-in layers, or export the model to ONNX",
    "TextVectorization": "turn the text into tokens first, and save the model without that layer",
}


def is_from_grukit(class_name: str, module: Any, registered_name: Any) -> bool:
    """Whether Keras finds this among the layers of grukit.keras."""
    known = class_name.lower() in (*CELLS, "simplernn", "recurrent")
    modules = [f"grukit.keras.{each}" for each in ("standard", "recurrent", "family")]
    return known and module in modules and registered_name == f"{PACKAGE}>{class_name}"


class SerialisedLayer(msgspec.Struct):
    """A layer, an operation or a model. Keras adds fields about building and compiling, which are not needed."""

    class_name: str
    config: dict[str, Any] | list[Any]  # A Sequential of Keras 2.0 to 2.2 has just the list of its layers here.
    module: str | None = None
    registered_name: str | None = None
    inbound_nodes: list[dict[str, Any] | list[Any]] = []  # the calls of the layer in a functional model
    listed_name: str | None = msgspec.field(name="name", default=None)  # by which a functional model refers to it
    shared_object_id: int | None = None  # marks a layer that an earlier model contains too

    @property
    def kind(self) -> str:
        """The class. A user's own class gets its module in front, so that it never passes for one of Keras's.

        A function that was applied to tensors is "ops.Add" in Keras 3, and "tf.math.add" in Keras 2.
        """
        module, name = self.module or "keras", self.class_name
        if is_from_grukit(name, self.module, self.registered_name):
            return name if name in GATES else OWN
        if self.module is None and name.removeprefix(f"{PACKAGE}>") in GATES:  # as an .h5 file names them
            name = name.removeprefix(f"{PACKAGE}>")
        if module.partition(".")[0] not in ("keras", "tf_keras") or self.registered_name not in (None, name):
            return f"{module}.{name}"
        if name in ("TFOpLambda", "SlicingOpLambda"):
            return f"tf.{self.settings.get('function')}"
        # An .h5 file has no modules, but only a layer says whether it is trainable.
        called = any(isinstance(each, dict) for each in self.inbound_nodes)
        return f"ops.{name}" if called and "trainable" not in self.settings and name not in MODELS else name

    @property
    def is_function(self) -> bool:
        return self.kind.startswith(("ops.", "tf."))

    @property
    def settings(self) -> dict[str, Any]:
        return self.config if isinstance(self.config, dict) else {"layers": self.config}

    @property
    def name(self) -> str:
        return str(self.settings.get("name", self.listed_name or self.kind))

    @property
    def members(self) -> list["SerialisedLayer"]:
        """The layers of a model, or the one inside a TimeDistributed. Any other layer has none."""
        if self.kind not in CONTAINERS:
            return []
        layers = self.settings.get("layers") if self.kind in MODELS else [self.settings.get("layer")]
        return validated(layers, list[SerialisedLayer], f"the list of layers of {self.name!r:.200}")


@dataclass
class ConfiguredLayer:
    """A layer's class, with those of its settings that affect its result."""

    kind: str
    config: Any  # an instance of DECLARATIONS[kind], or None for a layer that passes its input through
    # A Bidirectional has its forward and its backward layer here, and stacked cells each as a layer of its own.
    directions: list["ConfiguredLayer"] = field(default_factory=list)


def configured(kind: str, settings: dict[str, Any]) -> ConfiguredLayer:
    """Check a layer's settings. RNN(GRUCell) becomes a GRU."""
    if kind in PASS_THROUGH:
        return ConfiguredLayer(kind, None)
    if kind == "RNN":
        cell = validated(settings.get("cell"), SerialisedLayer, "its cell")
        if cell.kind == STACKED:
            layers = [
                configured("RNN", settings | {"cell": each})
                for each in validated(cell.settings.get("cells"), list[Any], "its cells")
            ]
            if not layers or any(each.directions for each in layers):
                raise ModelError("its StackedRNNCells must hold plain cells")
            return ConfiguredLayer(STACKED, layers[-1].config, layers)
        if cell.kind not in [f"{each}Cell" for each in GATES]:
            raise ModelError(f"the class {cell.kind!r:.80} is not supported: only the cells of {tuple(GATES)} are")
        kind = cell.kind.removesuffix("Cell")
        settings = {key: value for key, value in settings.items() if key != "cell"} | cell.settings
    if kind not in DECLARATIONS:
        raise ModelError(f"it is not a supported layer: {_WAYS_ROUND.get(kind, 'try exporting the model to ONNX')}")
    if (policy := dtype_policy(settings)) not in _FLOAT_POLICIES:
        raise ModelError(f"its dtype {policy!r:.60} is not supported: use the model as it was before quantisation")
    declaration = DECLARATIONS[kind]
    effective = {
        key: value
        for key, value in settings.items()
        if key in declaration.__struct_fields__ or not (key in _WITHOUT_EFFECT or key.endswith(TRAINING_SUFFIXES))
    }
    config = validated(effective, declaration, "its configuration")
    return ConfiguredLayer(kind, config, _directions(config) if isinstance(config, BidirectionalConfig) else [])


def cells_in(layer: SerialisedLayer | None) -> list[SerialisedLayer]:
    """The cells of an RNN of StackedRNNCells. Any other layer has none."""
    match layer.settings if layer and layer.kind == "RNN" else None:
        case {"cell": {"class_name": "StackedRNNCells", "config": {"cells": cells}}}:
            return validated(cells, list[SerialisedLayer], "its cells")
    return []


def _directions(config: BidirectionalConfig) -> list[ConfiguredLayer]:
    serialised = validated([config.layer, config.backward_layer or config.layer], list[SerialisedLayer], "its layer")
    if any(each.kind not in (*RECURRENT, "RNN") for each in serialised):
        raise ModelError(f"a Bidirectional is supported only around one of {', '.join(RECURRENT)}")
    forward, backward = (configured(each.kind, each.settings) for each in serialised)
    if forward.directions or backward.directions:
        raise ModelError(
            "a Bidirectional is not supported around StackedRNNCells: give each direction an RNN of its own"
        )
    if config.backward_layer is None:
        backward.config.go_backwards = not forward.config.go_backwards
    for setting in ("return_sequences", "return_state", "time_major"):
        if getattr(forward.config, setting) != getattr(backward.config, setting):
            raise ModelError(f"its backward_layer differs from its forward layer in {setting}")
    if forward.config.go_backwards == backward.config.go_backwards:
        raise ModelError("its backward_layer has the same go_backwards as its forward layer")
    return [forward, backward]


def dtype_policy(settings: dict[str, Any]) -> Any:
    match settings.get("dtype"):
        case {"config": {"name": name}}:
            return name
        case other:
            return other


def all_objects(data: Any, depth: int = 0) -> list[dict[str, Any]]:
    """Every dict in a configuration, at any depth up to the limit."""
    if not isinstance(data, dict | list):
        return []
    if depth > MAX_DEPTH:
        raise ModelError(f"its configuration nests deeper than {MAX_DEPTH} levels")
    found = [data] if isinstance(data, dict) else []
    for each in data.values() if isinstance(data, dict) else data:
        found += all_objects(each, depth + 1)
    return found


def with_plain_lists(data: Any) -> Any:
    """Keras wraps tuples and arrays in objects. This replaces them by their values."""
    match data:
        case (
            {"class_name": "__tuple__", "config": value}
            | {"class_name": "__tuple__", "items": value}
            | {"class_name": "__numpy__" | "__tensor__", "config": {"value": value}}
        ):
            return with_plain_lists(value)
        case dict():
            return {key: with_plain_lists(each) for key, each in data.items()}
        case list():
            return [with_plain_lists(each) for each in data]
    return data
