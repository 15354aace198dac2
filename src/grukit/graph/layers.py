"""The operations that are also torch's layers. Each class checks itself when it is made."""

import inspect
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from grukit.equations import Equations, Node
from grukit.equations.functions import ACTIVATIONS, NORM_EPSILON
from grukit.equations.nodes import lift, state
from grukit.equations.norm_folding import folded_batch_norm, scale_and_shift
from grukit.equations.sizes import Sizes, sizes_of
from grukit.errors import CellError, ModelError
from grukit.graph.activations import OVER_FEATURES, UNIT_BY_UNIT

MAX_LAYERS = 256  # in one stack
MAX_FEATURES = 2**20

Weights = dict[str, np.ndarray]  # by symbol


def check_shape(name: str, array: np.ndarray, shape: tuple[int | None, ...]) -> None:
    """None in `shape` allows any size."""
    if array.ndim != len(shape) or any(want not in (None, got) for want, got in zip(shape, array.shape, strict=True)):
        raise ModelError(f"{name} has the shape {array.shape}, where {str(shape).replace('None', 'any')} is expected")


def statistics(equations: Equations) -> list[str]:
    """The symbols of the batch norms' running means and variances, which are kept among the weights."""
    return [name for norm in equations.batch_norms for name in (norm.mean, norm.variance)]


def check_weights(name: str, array: object, shape: tuple[int | None, ...]) -> None:
    if not isinstance(array, np.ndarray) or array.dtype not in (np.float32, np.float64):
        raise ModelError(f"{name} must be a float32 or float64 array, not {getattr(array, 'dtype', type(array))}")
    check_shape(name, array, shape)
    if not all(1 <= size <= MAX_FEATURES for size in array.shape):
        raise ModelError(f"{name} has the shape {array.shape}, but sizes run from 1 to {MAX_FEATURES:,}")


@dataclass(frozen=True, eq=False)
class RecurrentStack:
    """A stack of layers of one cell, as one `torch.nn.GRU` is."""

    equations: Equations
    # For each layer and direction, in torch's order. Batch norms add their running statistics. Directions that share
    # their weights hold the same dict.
    weights: tuple[Weights, ...]
    reverse: tuple[bool, ...] = (False,)  # of each direction: (False,), (True,) or (False, True)
    flip_output: bool = False  # each row's valid outputs are returned last step first, as Keras's go_backwards does
    initial: tuple[np.ndarray, ...] | None = None  # each (layers × directions, size), for a call without a state
    dropout: float = 0.0  # these two only matter to training
    recurrent_dropout: float = 0.0
    # The size of each input, and the hidden size. The weights of a cell with `has_one_size` tell them.
    declared_sizes: tuple[tuple[int, ...], int] | None = None

    def __post_init__(self) -> None:
        if self.reverse not in ((False,), (True,), (False, True)):
            raise ModelError(f"directions must be forward, reverse, or forward and reverse; got reverse={self.reverse}")
        if not self.weights or len(self.weights) % self.directions:
            raise ModelError(
                f"{len(self.weights)} sets of weights do not make layers of {self.directions} direction(s)"
            )
        if self.num_layers > MAX_LAYERS:
            raise ModelError(f"a stack may have at most {MAX_LAYERS} layers")
        if self.flip_output and self.reverse != (True,):
            raise ModelError("only a layer that runs in reverse alone can return its output reversed")
        if self.equations.uses("mask") or not (0 <= self.dropout <= 1 and 0 <= self.recurrent_dropout < 1):
            raise ModelError("dropout must be given as a probability, not as part of the equations")
        self._check_sizes()
        for index, weights in enumerate(self.weights):
            shapes = self.shapes(index // self.directions)
            if weights.keys() != shapes.keys():
                raise ModelError(f"{self.equations.name} needs the weights {sorted(shapes)}, not {sorted(weights)}")
            for symbol, shape in shapes.items():
                check_weights(f"{symbol} of layer {index // self.directions}", weights[symbol], shape)
        if self.initial is not None:
            if len(self.initial) != len(self.equations.states):
                raise ModelError(f"{self.equations.name} needs {len(self.equations.states)} initial state(s)")
            for each, size in zip(self.initial, self.state_sizes, strict=True):
                check_weights("the initial state", each, (len(self.weights), size))

    def _check_sizes(self) -> None:
        if self.declared_sizes is None:
            if not self.equations.has_one_size:
                raise ModelError(f"{self.equations.name} needs the sizes of its inputs, and its hidden size")
            first = self.equations.input_matrices[0]
            check_weights(first, self.weights[0].get(first), (None, None))
        if len(self.input_sizes) != len(self.equations.inputs):
            raise ModelError(f"{self.equations.name} needs one size for each of its inputs, {self.equations.inputs}")
        if not all(1 <= size <= MAX_FEATURES for size in (*self.input_sizes, self.hidden_size)):
            raise ModelError(f"the sizes of a cell run from 1 to {MAX_FEATURES:,}, unlike {self.declared_sizes!r:.80}")
        try:
            first_layer, last_layer = self.sizes(0), self.sizes(self.num_layers - 1)
        except CellError as error:
            raise ModelError(str(error)) from None
        if first_layer.states != last_layer.states:
            raise ModelError(f"the layers of this stack of {self.equations.name} would have states of unlike sizes")

    @property
    def directions(self) -> int:
        return len(self.reverse)

    @property
    def num_layers(self) -> int:
        return len(self.weights) // self.directions

    @property
    def hidden_size(self) -> int:
        if self.declared_sizes:
            return self.declared_sizes[1]
        return self.weights[0][self.equations.input_matrices[0]].shape[0]

    @property
    def input_size(self) -> int:
        """Of the first input."""
        return self.input_sizes[0]

    @property
    def output_size(self) -> int:
        return self.directions * self.state_sizes[0]

    @property
    def input_sizes(self) -> tuple[int, ...]:
        """Of each of the cell's inputs."""
        if self.declared_sizes:
            return self.declared_sizes[0]
        return (self.weights[0][self.equations.input_matrices[0]].shape[1],)

    @property
    def state_sizes(self) -> tuple[int, ...]:
        """Of each of the cell's states."""
        return self.sizes(0).states

    @property
    def shares_directions(self) -> bool:
        return self.directions == 2 and all(a is b for a, b in zip(self.weights[::2], self.weights[1::2], strict=True))

    def sizes(self, layer: int) -> Sizes:
        """A later layer reads the output of the one before as its first input, and the same further inputs."""
        first, *further = self.input_sizes
        return sizes_of(self.equations, (self.output_size if layer else first, *further), self.hidden_size)

    def shapes(self, layer: int) -> dict[str, tuple[int, ...]]:
        """Of everything in one direction's weights."""
        shapes, norms = self.sizes(layer).shapes, self.equations.batch_norms
        return shapes | {name: shapes[norm.matrix][:1] for norm in norms for name in (norm.mean, norm.variance)}

    def folded(self) -> "RecurrentStack":
        """The same function, with each batch norm's running statistics folded into its matrix and a bias."""
        new = {id(weights): dict(weights) for weights in self.weights}
        for weights in new.values():
            for norm in self.equations.batch_norms:
                dtype = weights[norm.matrix].dtype
                symbols = norm.gain, norm.shift, norm.mean, norm.variance
                gain, shift, mean, variance = (each and weights.pop(each).astype(np.float64) for each in symbols)
                scale, shift = scale_and_shift(gain, shift, mean, variance, np.sqrt)
                weights[norm.matrix] = (weights[norm.matrix] * scale[:, None]).astype(dtype)
                weights[norm.folded_shift] = shift.astype(dtype)
        equations = folded_batch_norm(self.equations)
        return replace(self, equations=equations, weights=tuple(new[id(weights)] for weights in self.weights))


@dataclass(frozen=True, eq=False)
class Linear:
    weight: np.ndarray  # (outputs, inputs)
    bias: np.ndarray | None = None

    def __post_init__(self) -> None:
        check_weights("a linear layer's weight", self.weight, (None, None))
        if self.bias is not None:
            check_weights("a linear layer's bias", self.bias, (self.output_size,))

    @property
    def input_size(self) -> int:
        return self.weight.shape[1]

    @property
    def output_size(self) -> int:
        return self.weight.shape[0]


@dataclass(frozen=True, eq=False)
class Embedding:
    weight: np.ndarray  # (tokens, outputs)
    padding_index: int | None = None  # the token that training leaves alone

    def __post_init__(self) -> None:
        check_weights("an embedding's weight", self.weight, (None, None))
        if self.padding_index is not None and not 0 <= self.padding_index < len(self.weight):
            raise ModelError(f"the padding index {self.padding_index} is not one of {len(self.weight)} tokens")

    @property
    def output_size(self) -> int:
        return self.weight.shape[1]


@dataclass(frozen=True, eq=False)
class LayerNorm:
    size: int
    gain: np.ndarray | None = None
    shift: np.ndarray | None = None
    epsilon: float = NORM_EPSILON

    def __post_init__(self) -> None:
        if not (1 <= self.size <= MAX_FEATURES and 0 <= self.epsilon <= 1e30):
            raise ModelError(f"a layer norm cannot have the size {self.size} and the epsilon {self.epsilon}")
        if self.gain is None and self.shift is not None:
            raise ModelError("a layer norm with a shift needs a gain")
        for name, array in (("gain", self.gain), ("shift", self.shift)):
            if array is not None:
                check_weights(f"a layer norm's {name}", array, (self.size,))

    @property
    def input_size(self) -> int:
        return self.size

    output_size = input_size


@dataclass(frozen=True)
class Activation:
    name: str  # a key of UNIT_BY_UNIT or OVER_FEATURES
    parameters: tuple[float, ...] = ()  # such as leaky_relu's slope, or the bounds of clip

    def __post_init__(self) -> None:
        if self.name not in UNIT_BY_UNIT and self.name not in OVER_FEATURES:
            raise ModelError(f"{self.name!r:.60} is not among {', '.join([*UNIT_BY_UNIT, *OVER_FEATURES])}")
        allowed = len(inspect.signature(UNIT_BY_UNIT[self.name]).parameters) - 1 if self.name in UNIT_BY_UNIT else 0
        if len(self.parameters) > allowed:
            raise ModelError(f"{self.name} takes {allowed} parameter(s), not {len(self.parameters)}")
        for value in self.parameters:
            lift(value)
        self.of(state(0), 1)

    def of(self, value: Node, size: int) -> Node:
        """As equations, on `size` features."""
        if self.name in OVER_FEATURES:
            return OVER_FEATURES[self.name](value, size)
        return UNIT_BY_UNIT[self.name](value, *self.parameters)

    @property
    def as_option(self) -> str | Callable[[Node], Node]:
        """As a cell takes it: by name where cells know that, and otherwise as a function."""
        return self.name if self.name in ACTIVATIONS and not self.parameters else partial(self.of, size=1)


Layer = RecurrentStack | Linear | Embedding | LayerNorm | Activation
