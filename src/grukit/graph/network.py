"""A chain of layers."""

from dataclasses import dataclass, fields

from grukit.equations import Equations
from grukit.errors import ModelError
from grukit.graph.layers import MAX_LAYERS, Activation, Embedding, Layer, RecurrentStack, check_shape, statistics

__all__ = ["MAX_LAYERS", "Network", "check_shape", "statistics"]


@dataclass(frozen=True, eq=False)
class Network:
    """A chain of layers. Only the first may be an embedding, and then the input is one integer a frame."""

    layers: tuple[Layer, ...]
    batch_first: bool = False

    def __post_init__(self) -> None:
        if not self.recurrent:
            raise ModelError("a model needs at least one recurrent layer")
        if sum(getattr(layer, "num_layers", 1) for layer in self.layers) > MAX_LAYERS:
            raise ModelError(f"a model may have at most {MAX_LAYERS} layers")
        for index, (layer, size) in enumerate(zip(self.layers, self.sizes, strict=False)):
            if isinstance(layer, Embedding) and index:
                raise ModelError(f"layer {index} is an embedding, which can only come first")
            if (wanted := getattr(layer, "input_size", size)) != size:
                raise ModelError(f"layer {index} ({type(layer).__name__}) takes {wanted} features, but is given {size}")

    @property
    def recurrent(self) -> tuple[RecurrentStack, ...]:
        return tuple(layer for layer in self.layers if isinstance(layer, RecurrentStack))

    @property
    def causal(self) -> bool:
        """Whether each output follows from the frames so far."""
        return not any(True in stack.reverse for stack in self.recurrent)

    @property
    def structure(self) -> str:
        """Everything but the values of the weights, as text."""

        def outline(value: object) -> object:
            if isinstance(value, dict):
                return sorted((symbol, array.shape) for symbol, array in value.items())
            if isinstance(value, tuple):
                return [outline(each) for each in value]
            return value.key if isinstance(value, Equations) else getattr(value, "shape", None) or value

        shared = [stack.shares_directions for stack in self.recurrent]
        layers = [(type(each).__name__, [outline(getattr(each, f.name)) for f in fields(each)]) for each in self.layers]
        return repr((layers, shared))

    @property
    def tokens(self) -> int | None:
        """How many integers the first layer knows, if it is an embedding."""
        return len(self.layers[0].weight) if isinstance(self.layers[0], Embedding) else None

    @property
    def sizes(self) -> list[int]:
        """The features before each layer, and after the last."""
        first = next(layer for layer in self.layers if not isinstance(layer, Activation))
        sizes = [getattr(first, "input_size", 1)]
        for layer in self.layers:
            sizes.append(getattr(layer, "output_size", sizes[-1]))
        return sizes
