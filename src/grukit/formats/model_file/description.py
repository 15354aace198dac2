"""What the JSON of a model file may hold, and the rules that its writer and its reader share."""

import hashlib
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
import numpy as np

from grukit.errors import ModelError
from grukit.formats.common.declarations import Declared
from grukit.graph import Axes, StateOutput
from grukit.graph.layers import MAX_LAYERS
from grukit.graph.metadata import Metadata
from grukit.graph.model_graph import MAX_AXES, MAX_GRAPH_NODES, MAX_PORTS

VERSION = 2
DESCRIPTION = "grukit"  # The metadata has only this key, because safetensors writes several keys in a random order.
CHECKSUM = "sha256"  # the name of the tensor that holds the checksum
MAX_TERMS = 200_000  # of all nodes' expressions together. Nodes can share one, so the file's size does not bound them.

Precision = Literal["float32", "bfloat16", "int8"]
Index = Annotated[int, msgspec.Meta(ge=0)]


class Entry(Declared, tag_field="kind"):
    """An operation in the description. Its fields are written in the order in which they are declared."""


class RecurrentEntry(Entry, tag="recurrent"):
    equations: dict[str, Any]  # Equations.from_data checks these.
    num_layers: Annotated[int, msgspec.Meta(ge=1, le=MAX_LAYERS)]
    direction: Literal["forward", "reverse", "bidirectional"]
    shared: bool
    flip_output: bool
    initial: bool
    dropout: float
    recurrent_dropout: float
    # The size of each input, and the hidden size. They are left out if the first input matrix tells them.
    sizes: tuple[tuple[int, ...], int] | msgspec.UnsetType = msgspec.UNSET


class LinearEntry(Entry, tag="linear"):
    bias: bool


class EmbeddingEntry(Entry, tag="embedding"):
    padding_index: int | None


class LayerNormEntry(Entry, tag="layer_norm"):
    size: int
    epsilon: float
    gain: bool
    shift: bool


class ActivationEntry(Entry, tag="activation"):
    name: str
    parameters: list[float]


class ScanEntry(Entry, tag="scan"):
    """Another use of a recurrent entry than the plain one along time."""

    recurrent: Index
    along_time: bool
    masked: bool
    given_state: bool


class ConstantEntry(Entry, tag="constant"):
    trainable: bool


class GatherEntry(Entry, tag="gather"):
    shape: Annotated[tuple[Annotated[int, msgspec.Meta(ge=1)], ...], msgspec.Meta(max_length=MAX_AXES)]


class PointwiseEntry(Entry, tag="pointwise"):
    # Each is an operation, the indices of earlier nodes, and a value. The last is the result.
    nodes: Annotated[list[tuple[str, list[Index], int | float | None]], msgspec.Meta(min_length=1)]


class ConvolutionEntry(Entry, tag="convolution"):
    bias: bool
    groups: int
    strides: tuple[int, ...]
    dilations: tuple[int, ...]
    pads: tuple[tuple[int, int], ...]
    spreads: tuple[int, ...]
    fixed: bool = False


class ReduceEntry(Entry, tag="reduce"):
    reduction: Literal["sum", "max"]
    axes: tuple[int, ...]


class WindowEntry(Entry, tag="window"):
    taps: int
    dilation: int
    stride: int
    before: int
    after: int
    fill: Annotated[float, msgspec.Meta(ge=-3.4028235e38, le=3.4028235e38)] | Literal["inf", "-inf", "nan"]


class AccumulateEntry(Entry, tag="accumulate"):
    reduction: Literal["sum", "max"]


class LastEntry(Entry, tag="last"):
    fewest: Index = 0


class ReverseEntry(Entry, tag="reverse"):
    pass


class AttendEntry(Entry, tag="attend"):
    causal: bool


LayerEntry = RecurrentEntry | LinearEntry | EmbeddingEntry | LayerNormEntry | ActivationEntry
OperationEntry = (
    LayerEntry | ScanEntry | ConstantEntry | GatherEntry | PointwiseEntry | ConvolutionEntry | ReduceEntry
    | WindowEntry | AccumulateEntry | LastEntry | ReverseEntry | AttendEntry
)  # fmt: skip


class InputEntry(Declared):
    name: str
    axes: Axes
    integer: bool
    merged: bool = False
    longest: Index | None = None


class OutputEntry(Declared):
    name: str
    value: Index
    axes: Axes
    merged: bool = False
    short: Index = 0


class NodeEntry(Declared):
    name: str
    operation: Index
    operands: tuple[Index, ...]


class Description(Declared):
    version: Literal[2]
    precision: Precision
    inputs: Annotated[list[InputEntry], msgspec.Meta(max_length=MAX_PORTS)]
    outputs: Annotated[list[OutputEntry], msgspec.Meta(max_length=MAX_PORTS)]
    carries: tuple[tuple[str, str], ...]
    lengths: str | None
    state_names: tuple[tuple[str | None, str | None], ...]
    operations: Annotated[list[OperationEntry], msgspec.Meta(max_length=2 * MAX_GRAPH_NODES)]
    nodes: Annotated[list[NodeEntry], msgspec.Meta(max_length=MAX_GRAPH_NODES)]
    state_outputs: Annotated[tuple[StateOutput, ...], msgspec.Meta(max_length=MAX_PORTS)] = ()
    metadata: Metadata | msgspec.UnsetType = msgspec.UNSET

    def check_uses(self) -> None:
        used = [node.operation for node in self.nodes]
        used += [each.recurrent for each in self.operations if isinstance(each, ScanEntry)]
        if odd := set(used) ^ set(range(len(self.operations))):
            raise ModelError(f"operation {min(odd)} is missing, or belongs to no node")
        if sum(len(getattr(self.operations[each], "nodes", ())) for each in used) > MAX_TERMS:
            raise ModelError(f"the pointwise expressions of a model file may have {MAX_TERMS:,} operations in all")


class Version1(Declared):
    """A chain. Its layers and their tensors are the operations and the tensors of version 2."""

    version: Literal[1]
    precision: Precision
    batch_first: bool
    operations: Annotated[list[LayerEntry], msgspec.Meta(max_length=MAX_LAYERS)] = msgspec.field(name="layers")


def prefixes(num_layers: int, reverse: tuple[bool, ...], shared: bool) -> list[str]:
    """How the names of the tensors start, for each layer and direction."""
    return [f"l{layer}{'_reverse' * (back and not shared)}." for layer in range(num_layers) for back in reverse]


def checksum(text: str, tensors: Mapping[str, np.ndarray]) -> np.ndarray:
    digest = hashlib.sha256(text.encode())
    for name in sorted(tensors):
        digest.update(tensors[name].reshape(-1).view(np.uint8).data)
    return np.frombuffer(digest.digest(), np.uint8)
