"""The layer for any cell."""

import json
from types import SimpleNamespace
from typing import Any

import keras
from keras import ops

from grukit.arrays import settings
from grukit.arrays.library import Array
from grukit.arrays.options import batch_statistics, prepared
from grukit.equations import Cell, Equations
from grukit.equations.sizes import sizes_of
from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.graph.keras_keys import OWN_CELL, PACKAGE
from grukit.graph.layers import MAX_FEATURES
from grukit.keras import activations, backends, calls
from grukit.keras.weights import SETTINGS, CellWeights

_FLAGS = ("return_sequences", "return_state", "go_backwards", "stateful", "unroll", "zero_output_for_mask")
_OF_EVERY_LAYER = ("name", "dtype", "trainable", "autocast", "activity_regularizer", "input_shape", "input_dim")

# What `help()` shows for every layer, after the cell's own description.
MANUAL = """Keyword args:
        activation, recurrent_activation: of the candidate and of the gates: one of Keras's activations, its name, or
            a function of grukit.equations. The defaults are the cell's.
        use_bias: whether the cell has its biases.
        kernel_initializer, recurrent_initializer, bias_initializer: for the matrices of an input, the other matrices
            and the biases. By default they start as in grukit.nn. `_regularizer` and `_constraint` go with each too.
        dropout, recurrent_dropout: the rates at which training hides the first input's features, and the units that
            enter the recurrent products. Each row has one mask for the whole sequence.
        layer_norm, zoneout, blocks, and the cell's own options: as the layers of grukit.nn take them.
        seed: of the first weights, dropout and zoneout.
        return_sequences, return_state, go_backwards, stateful, zero_output_for_mask: as in `keras.layers.GRU`.
        unroll: is accepted, and changes nothing.

    Call:
        output = layer(sequences, initial_state=None, mask=None, training=False)

        `sequences` is (batch, time, features), or a list of those for a cell with several inputs, and `initial_state`
        has (batch, units) for each state.
    """


@keras.saving.register_keras_serializable(PACKAGE)
class Recurrent(keras.layers.Layer):
    __doc__ = f"""A layer of any cell, with the arguments and the call of `keras.layers.GRU`.

    Args:
        cell: a function decorated with `@cell`, or ready equations. A saved model holds the equations as data.
        units: the features of a state.

    {MANUAL}
    Example:
        layer = grukit.keras.Recurrent(grukit.cells.mgu, 32, return_sequences=True, layer_norm=True)
    """

    def __init__(
        self,
        cell: Cell | Equations,
        units: int,
        *,
        use_bias: bool = True,
        dropout: float = 0.0,
        recurrent_dropout: float = 0.0,
        seed: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__(**{name: options.pop(name) for name in _OF_EVERY_LAYER if name in options})
        for name in _FLAGS:
            setattr(self, name, settings.flag(name, options.pop(name, False)))
        for name, module in SETTINGS.items():
            setattr(self, name, module.get(options.pop(name, None)))
        if "bias" in options or {"recurrent_activation", "gate_activation"} <= options.keys():
            raise ArgumentError("a Keras layer takes use_bias and recurrent_activation, not bias and gate_activation")
        options = {
            "gate_activation" if name == "recurrent_activation" else name: each for name, each in options.items()
        }
        options |= {
            name: activations.as_option(each) or each for name, each in options.items() if name.endswith("activation")
        }
        self.equations = settings.traced(cell, settings.flag("use_bias", use_bias), options)
        self.units, self.dropout = settings.size("units", units, MAX_FEATURES), settings.probability("dropout", dropout)
        self.recurrent_dropout = settings.recurrent_dropout(recurrent_dropout, self.equations)
        self.seed, self.seed_generator = seed, keras.random.SeedGenerator(seed)
        self.cell = CellWeights(name=OWN_CELL, dtype=self.dtype_policy, trainable=self.trainable)
        self.supports_masking = True
        self.supports_jit = keras.backend.backend() != "tensorflow"  # whose XLA cannot differentiate `ops.scan`
        self._input_sizes: tuple[int, ...] = ()
        self._carried = SimpleNamespace(variables=[])  # out of Keras's sight, which would count them as weights

    def build(self, sequences_shape: Any, initial_state_shape: Any = None) -> None:
        shapes = self._shapes(sequences_shape)
        self._input_sizes = settings.input_sizes([each[-1] for each in shapes])
        self.cell.create(
            self.equations, self._input_sizes, self.units, {key: getattr(self, key) for key in SETTINGS}, self.seed
        )
        if self.stateful:  # the states, and whether each row has taken a step
            if (batch := shapes[0][0]) is None:
                raise ArgumentError("a stateful layer needs a fixed batch: begin with keras.Input(batch_shape=...)")
            carried = [(batch, size) for size in self._state_sizes(self._input_sizes)] + [(batch,)]
            dtype = calls.accumulator(self)
            self._carried.variables = [keras.Variable("zeros", each, dtype, False, False) for each in carried]

    def call(
        self,
        sequences: Any,
        initial_state: Any = None,
        mask: Any = None,
        training: bool = False,
        sequences_mask: Any = None,
    ) -> Any:
        """Keras fills in `mask` only in a call with one tensor argument, and `sequences_mask` in any other."""
        results = self._run(sequences, initial_state, sequences_mask if mask is None else mask, bool(training))
        output, *states = (ops.cast(each, self.compute_dtype) for each in results)
        return (output, *states) if self.return_state else output

    def _run(self, given: Any, initial_state: Any, mask: Any, training: bool) -> list[Array]:
        equations, dtype, library = self.equations, calls.accumulator(self), backends.current().library
        inputs = [ops.cast(each, dtype) for each in keras.tree.flatten(given)]
        shapes = self._shapes([tuple(each.shape) for each in inputs])
        inputs = [each if len(each.shape) == 3 else each[..., None] for each in inputs]
        for name, each, size in zip(equations.inputs, inputs, self._input_sizes, strict=True):
            calls.check_shape(f"the input {name}", each, (*shapes[0][:2], size))
        x, rows, mask = inputs[0], ops.shape(inputs[0])[0], calls.checked_mask(mask, inputs[0])
        states, fresh, sizes = [], None, self._state_sizes(self._input_sizes)
        if self.stateful:
            *carried, started = self._carried.variables
            calls.check_shape("the input of a stateful layer", x, (started.shape[0], None, None))
            if initial_state is None:
                initial_state, fresh = carried, ops.equal(started, 0) if equations.uses("fresh") else None
        if initial_state is not None:
            states = calls.checked_states(initial_state, sizes, x, dtype)

        def uniform(shape: tuple[int, ...]) -> Array:
            return keras.random.uniform(shape, dtype=dtype, seed=self.seed_generator)

        if training and self.dropout:
            visible = ops.cast(uniform((rows, 1, x.shape[-1])) >= self.dropout, dtype)
            inputs[0] = x = x * visible / (1 - self.dropout or 1)
        weights = self.cell.arrays(library, dtype)
        if training and self.trainable and equations.batch_norms:  # as in Keras, a frozen batch norm does not measure
            measured, moved = batch_statistics(library, equations, weights, x, mask)
            weights |= measured
            for symbol, value in moved.items():
                self.cell.by_symbol()[symbol].assign(ops.stop_gradient(value))
        draws = self.recurrent_dropout, uniform if training else None
        layer = prepared(library, equations, self.units, weights, inputs, rows, *draws, reverse=False)
        output, finals = calls.run(self, layer, states, mask, self.zero_output_for_mask, fresh=fresh)
        if self.stateful:
            stepped = 1 if mask is None or fresh is None else ops.cast(ops.any(mask, 1), dtype)
            for variable, value in zip(self._carried.variables, (*finals, ops.maximum(started, stepped)), strict=True):
                variable.assign(ops.stop_gradient(value))
        return [output, *finals]

    def _shapes(self, given: Any) -> list[tuple[Any, ...]]:
        """The shape of each input. A further input of size 1 may leave out its last axis."""
        names, listed = self.equations.inputs, given if isinstance(given[0], tuple | list) else [given]
        if len(listed) != len(names):
            raise ArgumentTypeError(f"the layer takes the input(s) {', '.join(names)}, but got {len(listed)} tensor(s)")
        shapes = [(*each, 1) if index and len(each) == 2 else tuple(each) for index, each in enumerate(listed)]
        for name, shape in zip(names, shapes, strict=True):
            if len(shape) != 3 or shape[-1] is None:
                raise ArgumentError(f"the input {name} has the shape {shape}, but must be (batch, time, features)")
        return shapes

    def _state_sizes(self, input_sizes: tuple[int, ...]) -> tuple[int, ...]:
        return sizes_of(self.equations, input_sizes, self.units).states

    def compute_output_shape(self, sequences_shape: Any, initial_state_shape: Any = None) -> Any:
        shapes = self._shapes(sequences_shape)
        states = [(shapes[0][0], size) for size in self._state_sizes(tuple(each[-1] for each in shapes))]
        output = (*shapes[0][:2], states[0][1]) if self.return_sequences else states[0]
        return (output, *states) if self.return_state else output

    def compute_mask(self, _: Any, mask: Any) -> Any:
        mask = keras.tree.flatten(mask)[0] if self.return_sequences else None
        mask = ops.flip(mask, 1) if self.go_backwards and mask is not None else mask  # as the output is
        return [mask, *[None] * len(self.equations.states)] if self.return_state else mask

    @property
    def states(self) -> list[Any] | None:
        """The variables that hold a stateful layer's states."""
        return self._carried.variables[:-1] or None

    @property
    def variables(self) -> list[Any]:
        """Under JAX, `fit` and `predict` carry only these from one batch to the next."""
        return [*super().variables, *self._carried.variables]

    def reset_state(self) -> None:
        """Let a stateful layer start afresh."""
        for each in self._carried.variables:
            each.assign(ops.zeros(each.shape, each.dtype))

    reset_states = reset_state  # Keras's layers have both names

    def symbols(self) -> dict[str, Any]:
        """The variables by the symbols of the equations, such as `W_z`. As in Keras, a matrix is (inputs, outputs)."""
        return self.cell.by_symbol()

    def get_config(self) -> dict[str, Any]:
        own = {name: getattr(self, name) for name in ("units", "dropout", "recurrent_dropout", "seed", *_FLAGS)}
        own |= {name: module.serialize(getattr(self, name)) for name, module in SETTINGS.items() if getattr(self, name)}
        return super().get_config() | own | {"equations": self.equations.key, "input_sizes": list(self._input_sizes)}

    @classmethod
    def from_config(cls, config: dict[str, Any]) -> "Recurrent":
        own = {name: each for name, each in config.items() if name != "input_sizes"}  # those are for grukit.load
        return cls(cell=Equations.from_data(json.loads(own.pop("equations"))), **own)
