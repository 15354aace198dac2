"""What the configuration of a Keras model may hold. A setting that is not declared here is refused by name."""

from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

import msgspec

from grukit.errors import ModelError
from grukit.formats.common.declarations import Declared, validated

MAX_DEPTH = 100  # for the JSON of a configuration, in which each nested model takes three levels
MODELS = ("Sequential", "Functional", "Model")
RECURRENT = ("GRU", "LSTM", "SimpleRNN")
# These layers return their input outside training, whatever their settings are.
PASS_THROUGH = {"InputLayer", "Identity", "ActivityRegularization", "Dropout", "SpatialDropout1D", "AlphaDropout"}
PASS_THROUGH |= {"GaussianDropout", "GaussianNoise"}

# These settings do not change the sequence that a layer returns outside training.
TRAINING_SUFFIXES = ("_initializer", "_regularizer", "_constraint")
_WITHOUT_EFFECT = {"name", "trainable", "dropout", "recurrent_dropout", "seed", "unit_forget_bias", "return_state"}
_WITHOUT_EFFECT |= {"unroll", "implementation", "use_cudnn", "enable_caching_device", "autocast"}
_WITHOUT_EFFECT |= {"batch_input_shape", "input_shape", "input_length"}  # A model takes any batch and any length.
_WITHOUT_EFFECT |= {"zero_output_for_mask"}  # A layer that makes a mask is refused.
_WITHOUT_EFFECT |= {"lora_rank", "lora_alpha"}  # A .keras file has LoRA's weights merged, and an .h5 file is refused.
# grukit computes in float32 under each of these. Any other policy is a quantisation.
_FLOAT_POLICIES = (None, "float16", "bfloat16", "float32", "float64", "mixed_float16", "mixed_bfloat16")

Size = Annotated[int, msgspec.Meta(ge=1)]
ActivationConfig = str | dict[str, Any] | None  # A dict describes a function of the user's.


class SerialisedLayer(msgspec.Struct):
    """A layer or a model. Keras adds fields about building and compiling, which are not needed."""

    class_name: str
    config: dict[str, Any] | list[Any]  # A Sequential of Keras 2.0 to 2.2 has just the list of its layers here.
    module: str | None = None
    registered_name: str | None = None
    inbound_nodes: list[dict[str, Any] | list[Any]] = []  # the calls of the layer in a functional model

    @property
    def kind(self) -> str:
        """The class. A user's own class gets its module in front, so that it never passes for one of Keras's."""
        module, name = self.module or "keras", self.class_name
        built_in = module.partition(".")[0] in ("keras", "tf_keras") and self.registered_name in (None, name)
        return name if built_in else f"{module}.{name}"

    @property
    def settings(self) -> dict[str, Any]:
        return self.config if isinstance(self.config, dict) else {"layers": self.config}

    @property
    def name(self) -> str:
        return str(self.settings.get("name", self.kind))

    @property
    def members(self) -> list["SerialisedLayer"]:
        """The layers of a model. Any other layer has none."""
        layers = self.settings.get("layers") if self.kind in MODELS else []
        return validated(layers, list[SerialisedLayer], f"the list of layers of {self.name!r:.200}")


class RecurrentConfig(Declared):
    units: Size
    activation: ActivationConfig = "tanh"
    use_bias: bool = True
    return_sequences: bool = False
    go_backwards: bool = False
    stateful: bool = False
    time_major: bool = False


class LstmConfig(RecurrentConfig, kw_only=True):
    recurrent_activation: ActivationConfig  # This has no default, because Keras changed its own.


class GruConfig(LstmConfig, kw_only=True):
    reset_after: bool = False  # Only versions that always reset before the product leave this out.


class BidirectionalConfig(Declared):
    layer: SerialisedLayer
    backward_layer: SerialisedLayer | None = None
    merge_mode: str | None = "concat"


class TimeDistributedConfig(Declared):
    layer: SerialisedLayer


class DenseConfig(Declared):
    units: Size
    activation: ActivationConfig = None
    use_bias: bool = True
    quantization_config: None = None


class ActivationLayerConfig(Declared):
    activation: ActivationConfig


class EmbeddingConfig(Declared):
    input_dim: Size
    output_dim: Size
    mask_zero: bool = False
    sparse: bool = False  # This only chooses the type of the tensor in which Keras 2 returns the same values.
    quantization_config: None = None


class SoftmaxConfig(Declared):
    axis: int | list[int] = -1


class LayerNormConfig(SoftmaxConfig):
    epsilon: float = 1e-3
    center: bool = True
    scale: bool = True
    rms_scaling: Literal[False] = False


class EluConfig(Declared):
    alpha: float = 1.0


class LeakyReluConfig(Declared):
    alpha: float = 0.3  # Keras 2's name for negative_slope
    negative_slope: float | None = None


class ReluConfig(Declared):
    max_value: float | None = None
    negative_slope: float = 0.0
    threshold: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0.0


DECLARATIONS: dict[str, type[Declared]] = {
    "GRU": GruConfig,
    "LSTM": LstmConfig,
    "SimpleRNN": RecurrentConfig,
    "Bidirectional": BidirectionalConfig,
    "TimeDistributed": TimeDistributedConfig,
    "Dense": DenseConfig,
    "Activation": ActivationLayerConfig,
    "Embedding": EmbeddingConfig,
    "Softmax": SoftmaxConfig,
    "LayerNormalization": LayerNormConfig,
    "ELU": EluConfig,
    "LeakyReLU": LeakyReluConfig,
    "ReLU": ReluConfig,
}


@dataclass
class ConfiguredLayer:
    """A layer's class, with those of its settings that affect its result."""

    kind: str
    config: Any  # an instance of DECLARATIONS[kind], or None for a layer that passes its input through
    # A Bidirectional has its forward and its backward layer here.
    directions: list["ConfiguredLayer"] = field(default_factory=list)


def configured(kind: str, settings: dict[str, Any], feature_axis: int = 2) -> ConfiguredLayer:
    """Check a layer's settings. TimeDistributed(Dense) becomes a Dense, and RNN(GRUCell) becomes a GRU."""
    if kind in PASS_THROUGH:
        return ConfiguredLayer(kind, None)
    if kind == "RNN":
        cell = validated(settings.get("cell"), SerialisedLayer, "its cell")
        if cell.kind not in [f"{each}Cell" for each in RECURRENT]:
            raise ModelError(f"the class {cell.kind!r:.80} is not supported: only the cells of {RECURRENT} are")
        kind = cell.kind.removesuffix("Cell")
        settings = {key: value for key, value in settings.items() if key != "cell"} | cell.settings
    if kind not in DECLARATIONS:
        raise ModelError(f"the class {kind!r:.80} is not a supported layer")
    if (policy := dtype_policy(settings)) not in _FLOAT_POLICIES:
        raise ModelError(f"its dtype {policy!r:.60} is not supported: use the model as it was before quantisation")
    effective = {
        key: value
        for key, value in settings.items()
        if key != "dtype" and key not in _WITHOUT_EFFECT and not key.endswith(TRAINING_SUFFIXES)
    }
    config = validated(effective, DECLARATIONS[kind], "its configuration")
    if isinstance(config, SoftmaxConfig):
        if config.axis not in (-1, [-1], feature_axis, [feature_axis]):
            raise ModelError(f"its axis={config.axis!r:.40} is not that of the features")
        config.axis = -1
    if isinstance(config, TimeDistributedConfig):
        if config.layer.kind in (*RECURRENT, "RNN", "Bidirectional", "TimeDistributed"):
            raise ModelError(f"a TimeDistributed around the class {config.layer.kind} is not supported")
        return configured(config.layer.kind, config.layer.settings, feature_axis=1)
    if isinstance(config, BidirectionalConfig):
        return ConfiguredLayer(kind, config, _directions(config))
    return ConfiguredLayer(kind, config)


def _directions(config: BidirectionalConfig) -> list[ConfiguredLayer]:
    serialised = (config.layer, config.backward_layer or config.layer)
    forward, backward = (configured(each.kind, each.settings) for each in serialised)
    if forward.kind not in RECURRENT or backward.kind not in RECURRENT:
        raise ModelError(f"a Bidirectional is supported only around one of {', '.join(RECURRENT)}")
    if config.backward_layer is None:
        backward.config.go_backwards = not forward.config.go_backwards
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
