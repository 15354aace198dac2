"""`grukit.keras.Recurrent` and its subclasses. The file holds their equations as data, so no code is run."""

from grukit.arrays.weights import shapes_of
from grukit.equations import CellError, Equations
from grukit.errors import ModelError
from grukit.formats.common.declarations import parse_json
from grukit.formats.keras.stored_layer import StoredLayer
from grukit.graph import RecurrentStack
from grukit.graph.keras_keys import stored_symbols


def own_stack(stored: StoredLayer, direction: int) -> RecurrentStack:
    config = stored.directions[direction].config
    sizes = tuple(config.input_sizes), config.units
    try:
        equations = Equations.from_data(parse_json(config.equations, "the text of its equations"))
        shapes = shapes_of(equations, *sizes)
    except CellError as error:
        raise ModelError(str(error)) from None
    symbols = stored_symbols(equations)
    arrays = stored.take(direction, **{f"weight {symbol}": shapes[symbol][::-1] for symbol in symbols})
    weights = {symbol: array.T.copy() for symbol, array in zip(symbols, arrays, strict=True)}
    declared = None if equations.has_one_size else sizes
    return RecurrentStack(equations, (weights,), (config.go_backwards,), config.go_backwards, declared_sizes=declared)
