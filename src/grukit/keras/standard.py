"""Keras's own recurrent layers with grukit's kernels in place of their loop. All else is inherited."""

from dataclasses import replace
from functools import lru_cache
from typing import Any, ClassVar

import keras
from keras import ops

from grukit.arrays.library import Array
from grukit.arrays.options import Prepared
from grukit.equations import CellError, Equations, Node
from grukit.equations.nodes import input_node, rebuilt, state
from grukit.graph import Recurrence
from grukit.graph.keras_keys import CELLS, GATES, PACKAGE
from grukit.keras import activations, backends, calls

# The kernels read the transposes of Keras's matrices. Copying those takes about as long as Keras's own loop needs for
# one step for every so many units, unless the call has many frames.
UNITS_FOR_A_STEP, FEW_FRAMES = 32, 128


class _OnKernels:
    kind: ClassVar[str]

    @property
    def variables(self: Any) -> list[Any]:
        """Under JAX, `fit` and `predict` carry only these from one batch to the next. Keras's leave the states out."""
        return [*super().variables, *(self.states or ())]  # type: ignore[misc]

    def inner_loop(
        self: Any, sequences: Array, initial_state: Any, mask: Any, training: bool = False
    ) -> tuple[Any, ...]:
        cell, gates, dtype = self.cell, GATES[self.kind], calls.accumulator(self)
        if not self._suits_kernels(*sequences.shape[:2]) or (equations := self._equations()) is None:
            return super().inner_loop(sequences, initial_state, mask, training)  # type: ignore[misc]
        x, features = ops.cast(sequences, dtype), cell.kernel.shape[0]
        calls.check_shape("the input", x, (None, None, features))
        states, mask = calls.checked_states(initial_state, self.state_size, x, dtype), calls.checked_mask(mask, x)
        # Keras draws the masks, so that a seed gives what it gives there. It may draw one for each gate.
        inputs, masks = [], []
        if training and cell.dropout:
            inputs = [x * ops.cast(each, dtype)[:, None] for each in keras.tree.flatten(cell.get_dropout_mask(x[:, 0]))]
        if training and 0 < cell.recurrent_dropout < 1:
            masks = [ops.cast(each, dtype) for each in keras.tree.flatten(cell.get_recurrent_dropout_mask(states[0]))]
        recurrence = _recurrence(equations, gates, features, cell.units, max(len(inputs), 1), len(masks))
        module = backends.current().library.module
        arrays = [module.swapaxes(ops.cast(each, dtype), 0, 1) for each in (cell.kernel, cell.recurrent_kernel)]
        if cell.use_bias:
            bias = ops.cast(cell.bias, dtype)
            arrays += [bias[0], bias[1]] if len(bias.shape) == 2 else [bias, module.zeros_like(bias)]
        x = module.concatenate(inputs, -1) if inputs else x
        # Under JAX, Keras's loop shows the given state before the first valid step, and its unrolled one never zeros.
        in_jax = keras.backend.backend() == "jax"
        zeros, before = self.zero_output_for_mask and not (in_jax and self.unroll), in_jax and not self.unroll
        prepared = Prepared(recurrence, x, arrays, None)
        output, finals = calls.run(self, prepared, states + masks, mask, zeros, states[0] if before else 0)
        return output, output, finals[: len(states)]  # `call` takes the one that `return_sequences` asks for

    def _suits_kernels(self: Any, batch: Any, steps: Any) -> bool:
        """Keras's own loop is at least as fast in a very short call, and under JAX on an accelerator."""
        if getattr(self, "use_cudnn", None) is True or not backends.has_kernels():
            return False
        known = isinstance(batch, int) and isinstance(steps, int)  # an exporter may leave them open
        if known and steps * UNITS_FOR_A_STEP <= self.units and steps * batch <= FEW_FRAMES:
            return False
        return keras.backend.backend() != "jax" or keras.distribution.list_devices()[0].startswith("cpu")

    def _equations(self: Any) -> Equations | None:
        functions = [
            getattr(self.cell, key) for key in ("activation", "recurrent_activation") if hasattr(self.cell, key)
        ]
        options, reset_after = tuple(map(activations.as_option, functions)), getattr(self.cell, "reset_after", True)
        if (equations := _traced(self.kind, options, bool(self.cell.use_bias), bool(reset_after))) is None:
            names = " and ".join(getattr(each, "__name__", type(each).__name__) for each in functions)
            backends.warn_slow(f"the kernels do not take the activations {names}")
        return equations


@lru_cache(maxsize=256)
def _traced(kind: str, functions: tuple[Any, ...], bias: bool, reset_after: bool) -> Equations | None:
    """None for an activation that cells do not know, and for a gate that leaves [0, 1]."""
    options = dict(zip(("activation", "gate_activation"), functions, strict=False))
    try:
        return CELLS[kind].trace(bias=bias, **options, **({} if reset_after else {"reset_after": False}))
    except CellError:
        return None


@lru_cache(maxsize=256)
def _recurrence(equations: Equations, gates: str, features: int, units: int, inputs: int, masks: int) -> Recurrence:
    """With several `inputs`, each gate reads its own. Each of the `masks` is a state that never changes."""
    held = [state(len(equations.states) + index) for index in range(masks)]

    def rule(each: Node, args: list[Node]) -> Node:
        if each.op == "product" and each.value in equations.input_matrices:
            args = [input_node(gates.index(each.value[-1]) % inputs)]
        elif each.op == "product" and held:
            args = [args[0] * held[gates.index(each.value[-1]) % masks]]
        return rebuilt(each, args)

    masked = equations.rewritten(rule)
    names = tuple(f"mask_{gate}" for gate in gates[:masks])
    masked = replace(
        masked, states=masked.states + names, updates=(*masked.updates, *held), inputs=tuple(gates[:inputs])
    )
    prefixes = ("W_", "U_", "b_i", "b_h") if equations.biases else ("W_", "U_")
    return Recurrence(
        masked, (features,) * inputs, units, tuple(tuple(each + gate for gate in gates) for each in prefixes)
    )


@keras.saving.register_keras_serializable(PACKAGE)
class GRU(_OnKernels, keras.layers.GRU):
    """`keras.layers.GRU`, with its arguments, its weights and its results, on grukit's kernels."""

    kind = "GRU"


@keras.saving.register_keras_serializable(PACKAGE)
class LSTM(_OnKernels, keras.layers.LSTM):
    """`keras.layers.LSTM`, with its arguments, its weights and its results, on grukit's kernels."""

    kind = "LSTM"


@keras.saving.register_keras_serializable(PACKAGE)
class SimpleRNN(_OnKernels, keras.layers.SimpleRNN):
    """`keras.layers.SimpleRNN`, with its arguments, its weights and its results, on grukit's kernels."""

    kind = "SimpleRNN"
