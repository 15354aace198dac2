"""The variables of one cell."""

from collections.abc import Mapping
from typing import Any

import keras
from keras import initializers, ops

from grukit.arrays.library import Array, Library
from grukit.arrays.weights import groups_of, shapes_of
from grukit.equations import Equations
from grukit.graph.keras_keys import stored_symbols

# The arguments that Keras's layers take for their weights, such as `kernel_initializer`, with the module of each.
SETTINGS = {
    f"{role}_{kind}": getattr(keras, f"{kind}s")
    for role in ("kernel", "recurrent", "bias")
    for kind in ("initializer", "regularizer", "constraint")
}


class CellWeights(keras.layers.Layer):
    """One variable for each symbol. Matrices are (inputs, outputs), which initialisers and constraints expect."""

    def create(
        self, equations: Equations, input_sizes: tuple[int, ...], units: int, settings: Mapping[str, Any], seed: Any
    ) -> None:
        shapes, groups = shapes_of(equations, input_sizes, units), groups_of(equations)
        starts = {symbol: bounds for symbol, *bounds in equations.starts}
        roles = dict.fromkeys(equations.input_matrices, "kernel") | dict.fromkeys(equations.biases, "bias")
        roles |= dict.fromkeys(equations.recurrent_matrices, "recurrent")
        for index, symbol in enumerate(stored_symbols(equations)):
            given = {
                name.partition("_")[2]: each
                for name, each in settings.items()
                if name.startswith(f"{roles.get(symbol)}_")
            }
            group = next(each for each in groups if symbol in each.symbols)
            own_seed = None if seed is None else seed + index
            if symbol not in starts and given.get("initializer"):
                given["initializer"] = _drawing_anew(given["initializer"], index)
            elif symbol not in starts and group.start == "orthogonal":
                blocks = equations.blocks if symbol in equations.block_matrices else 1
                given["initializer"] = _orthogonal(blocks, own_seed)
            else:
                low, high = starts.get(symbol) or group.bounds(shapes[symbol], units)
                uniform = initializers.RandomUniform(low, high, own_seed)
                given["initializer"] = uniform if low < high else initializers.Constant(low)
            trainable = symbol in equations.symbols
            self.add_weight(name=symbol, shape=shapes[symbol][::-1], trainable=trainable, autocast=False, **given)
        self.built = True

    def by_symbol(self) -> dict[str, Any]:
        return {each.name: each for each in self.weights}

    def arrays(self, library: Library, dtype: str) -> dict[str, Array]:
        """The values, with each matrix as the equations have it: (outputs, inputs)."""
        values = {symbol: ops.cast(each, dtype) for symbol, each in self.by_symbol().items()}
        return {
            symbol: library.module.swapaxes(each, 0, -1) if len(each.shape) == 2 else each
            for symbol, each in values.items()
        }


def _drawing_anew(initializer: Any, index: int) -> Any:
    """One of Keras's initialisers gives the same numbers at each call, which would make all gates alike."""
    config = initializer.get_config() if isinstance(initializer, initializers.Initializer) else {}
    if "seed" not in config or not isinstance(config["seed"], int | None):
        return initializer
    return initializer.from_config(config | {"seed": None if config["seed"] is None else config["seed"] + index})


def _orthogonal(blocks: int, seed: int | None) -> Any:
    def draw(shape: tuple[int, int], dtype: Any) -> Array:
        drawn = [initializers.Orthogonal(seed=None if seed is None else seed * blocks + each) for each in range(blocks)]
        return ops.concatenate([each((shape[0], shape[1] // blocks), dtype) for each in drawn], 1)

    return draw
