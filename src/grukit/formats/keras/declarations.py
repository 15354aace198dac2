"""The settings that each supported class of Keras may have. One that is not declared here is refused by name."""

from typing import Annotated, Any, Literal

import msgspec

from grukit.formats.common.declarations import Declared
from grukit.graph.layers import MAX_FEATURES

Size = Annotated[int, msgspec.Meta(ge=1, le=MAX_FEATURES)]
Count = Annotated[int, msgspec.Meta(ge=0, le=MAX_FEATURES)]
# msgspec 0.23 crashes on a union of a bounded number and a tuple of fixed length, so this is a list.
Pair = list[Count]
Real = Annotated[float, msgspec.Meta(ge=-3.4e38, le=3.4e38)]
ActivationConfig = str | dict[str, Any] | None  # A dict describes a function of the user's.


class SequenceConfig(Declared):
    units: Size
    return_sequences: bool = False
    return_state: bool = False
    go_backwards: bool = False
    stateful: bool = False
    time_major: bool = False
    zero_output_for_mask: bool = False


class OwnConfig(SequenceConfig, kw_only=True):
    """Of `grukit.keras.Recurrent`."""

    equations: str
    input_sizes: list[Size]


class RecurrentConfig(SequenceConfig):
    activation: ActivationConfig = "tanh"
    use_bias: bool = True


class LstmConfig(RecurrentConfig, kw_only=True):
    recurrent_activation: ActivationConfig  # This has no default, because Keras changed its own.


class GruConfig(LstmConfig, kw_only=True):
    reset_after: bool = False  # Only versions that always reset before the product leave this out.


class WrapperConfig(Declared):
    layer: dict[str, Any]


class BidirectionalConfig(WrapperConfig):
    backward_layer: dict[str, Any] | None = None
    merge_mode: Literal["concat", "sum", "ave", "mul"] | None = "concat"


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


class MaskingConfig(Declared):
    mask_value: Real = 0.0


class AxisConfig(Declared):
    axis: int | list[int] = -1


class NormConfig(AxisConfig):
    epsilon: Annotated[float, msgspec.Meta(ge=0, le=1e30)] = 1e-3
    center: bool = True
    scale: bool = True


class LayerNormConfig(NormConfig):
    rms_scaling: Literal[False] = False


class BatchNormConfig(NormConfig):
    renorm: Literal[False] = False


class GroupNormConfig(NormConfig):
    groups: Annotated[int, msgspec.Meta(ge=-1, le=MAX_FEATURES)] = 32  # -1 is one for each channel


class RmsNormConfig(AxisConfig):
    epsilon: Annotated[float, msgspec.Meta(ge=0, le=1e30)] = 1e-6


class NormalizationConfig(Declared):
    axis: int | list[int] | None = -1
    mean: Real | list[Any] | None = None
    variance: Real | list[Any] | None = None
    invert: bool = False


class RescalingConfig(Declared):
    scale: Real | list[Any]
    offset: Real | list[Any] = 0.0


class EluConfig(Declared):
    alpha: Real = 1.0


class LeakyReluConfig(Declared):
    alpha: Real = 0.3  # Keras 2's name for negative_slope
    negative_slope: Real | None = None


class ReluConfig(Declared):
    max_value: Real | None = None
    negative_slope: Real = 0.0
    threshold: Annotated[float, msgspec.Meta(ge=0, le=0)] = 0.0


class PreluConfig(Declared):
    shared_axes: list[int] | None = None


class LayoutConfig(Declared, kw_only=True):
    data_format: Literal["channels_last", "channels_first"] = "channels_last"


class ConvolutionConfig(LayoutConfig):
    kernel_size: list[Size]
    strides: list[Size]
    padding: Literal["valid", "same", "causal"]
    filters: Size | None = None  # A depthwise convolution has none.
    dilation_rate: list[Size] | None = None
    groups: Size = 1
    depth_multiplier: Size = 1
    output_padding: Count | list[Count] | None = None
    activation: ActivationConfig = None
    use_bias: bool = True


class PoolingConfig(LayoutConfig):
    pool_size: list[Size]
    strides: list[Size]
    padding: Literal["valid", "same"]


class GlobalPoolingConfig(LayoutConfig):
    keepdims: bool = False


class PaddingConfig(LayoutConfig):
    padding: list[Count | Pair]


class CroppingConfig(LayoutConfig):
    cropping: list[Count | Pair]


class UpSamplingConfig(Declared):
    size: Size


class ReshapeConfig(Declared):
    target_shape: list[Annotated[int, msgspec.Meta(ge=-1, le=2**31)]]


class PermuteConfig(Declared):
    dims: list[Size]


class RepeatVectorConfig(Declared):
    n: Size


class ConcatenateConfig(Declared):
    axis: int = -1


class DotConfig(Declared):
    axes: int | tuple[int, int]
    normalize: bool = False


class AttentionConfig(Declared):
    use_scale: bool
    score_mode: Literal["dot", "concat"] = "dot"
    causal: bool = False  # Later versions take use_causal_mask with each call instead.


class MultiHeadAttentionConfig(Declared):
    num_heads: Size
    key_dim: Size
    value_dim: Size | None = None
    use_bias: bool = True
    dropout: Real = 0.0  # This chooses between two ways of computing, which differ for masked queries.
    output_shape: Size | list[Size] | None = None
    attention_axes: tuple[Literal[1]] | None = None
    use_gate: Literal[False] = False
    sliding_window: None = None


CONVOLUTIONS = [
    form.format(axes)
    for form in ("Conv{}D", "SeparableConv{}D", "DepthwiseConv{}D", "Conv{}DTranspose")
    for axes in (1, 2)
]
POOLINGS = [f"{kind}Pooling{axes}D" for kind in ("Max", "Average") for axes in (1, 2)]
MERGES = ["Add", "Subtract", "Multiply", "Average", "Maximum", "Minimum"]

DECLARATIONS: dict[str, type[Declared]] = {
    "GRU": GruConfig,
    "LSTM": LstmConfig,
    "SimpleRNN": RecurrentConfig,
    "grukit.Recurrent": OwnConfig,
    "Bidirectional": BidirectionalConfig,
    "TimeDistributed": WrapperConfig,
    "Dense": DenseConfig,
    "Activation": ActivationLayerConfig,
    "Embedding": EmbeddingConfig,
    "Masking": MaskingConfig,
    "Softmax": AxisConfig,
    "LayerNormalization": LayerNormConfig,
    "BatchNormalization": BatchNormConfig,
    "GroupNormalization": GroupNormConfig,
    "RMSNormalization": RmsNormConfig,
    "UnitNormalization": AxisConfig,
    "Normalization": NormalizationConfig,
    "Rescaling": RescalingConfig,
    "ELU": EluConfig,
    "LeakyReLU": LeakyReluConfig,
    "ReLU": ReluConfig,
    "PReLU": PreluConfig,
    **dict.fromkeys(CONVOLUTIONS, ConvolutionConfig),
    **dict.fromkeys(POOLINGS, PoolingConfig),
    **dict.fromkeys([f"Global{each}" for each in POOLINGS], GlobalPoolingConfig),
    **dict.fromkeys(["ZeroPadding1D", "ZeroPadding2D"], PaddingConfig),
    **dict.fromkeys(["Cropping1D", "Cropping2D"], CroppingConfig),
    "UpSampling1D": UpSamplingConfig,
    "Flatten": LayoutConfig,
    "Reshape": ReshapeConfig,
    "Permute": PermuteConfig,
    "RepeatVector": RepeatVectorConfig,
    **dict.fromkeys(MERGES, Declared),
    "Concatenate": ConcatenateConfig,
    "Dot": DotConfig,
    "Attention": AttentionConfig,
    "AdditiveAttention": AttentionConfig,
    "MultiHeadAttention": MultiHeadAttentionConfig,
}
