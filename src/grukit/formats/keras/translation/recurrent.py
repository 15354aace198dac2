"""GRU, LSTM, SimpleRNN, the layers of grukit.keras, and Bidirectional."""

from dataclasses import replace
from typing import Any

import msgspec
import numpy as np

from grukit.equations import Node, where
from grukit.errors import ModelError
from grukit.formats.common.foreign_weights import by_gates, traced
from grukit.formats.keras.configuration import OWN, RECURRENT
from grukit.formats.keras.stored_layer import StoredLayer
from grukit.formats.keras.translation.own_layers import own_stack
from grukit.formats.keras.translation.tensors import KerasTensor, combine, concatenate, needs_fixed_length, tensor
from grukit.formats.keras.wiring import flattened
from grukit.graph import Linear, RecurrentStack, Scan
from grukit.graph.keras_keys import CELLS, GATES

_MERGES = {"sum": Node.__add__, "ave": lambda a, b: (a + b) * 0.5, "mul": Node.__mul__}


def recurrent(
    stored: StoredLayer, inputs: Any, initial_state: Any = None, mask: Any = None, sequences_mask: Any = None
) -> list[KerasTensor]:
    stacks, config, is_own = stacks_of(stored), stored.directions[0].config, stored.directions[0].kind == OWN
    # Keras 2 lists the states with the sequence.
    x, *others = (tensor(each) for each in list(flattened([inputs, initial_state or []])) or [None])
    further, states = others[: len(stacks[0].input_sizes) - 1], others[len(stacks[0].input_sizes) - 1 :]
    if len(further) < len(stacks[0].input_sizes) - 1 or any(each.time != x.time for each in further):
        raise ModelError(f"its cell takes the sequences {', '.join(stacks[0].equations.inputs)}: load the whole model")
    mask, passed_on = _masks(stored, x, mask or sequences_mask, bool(states) and not is_own)
    if stored.kind == OWN:
        passed_on = mask.reversed() if mask and config.go_backwards else mask
    if x.rank != 3 or (mask is not None and tensor(mask).rank != 2):
        raise ModelError("its input must have the axes (batch, steps, features), and its mask (batch, steps)")
    if x.time == 2 or any(each.time for each in states) or (mask and mask.time != x.time):
        raise needs_fixed_length("it treats the steps as features")
    counts = [stack.directions * len(stack.state_sizes) for stack in stacks]
    if len(states) not in (0, sum(counts)):
        raise ModelError(f"it has {sum(counts)} states, but is given {len(states)}")
    both = len(stored.directions) == 2
    zeros = config.return_sequences if both else config.zero_output_for_mask  # at masked steps
    outputs: list[KerasTensor] = []
    finals: list[KerasTensor] = []
    for stack, count in zip(stacks, counts, strict=True):
        given, states = states[:count], states[count:]
        sequence, own = _scan(stack, [x, *further], mask, given)
        if mask and (zeros or given):
            sequence = _masked(sequence, mask, stack, zeros)
        if config.return_sequences:
            outputs.append(sequence.reversed() if both and outputs else sequence)
        elif mask and (zeros or given) and stack.directions == 1:
            outputs.append(sequence.last())
        else:
            outputs.append(concatenate(own[:: len(stack.state_sizes)], -1))
        finals += own
    if both:
        outputs = _merged(stored, outputs)
    return [
        each.with_mask(passed_on if config.return_sequences else None) for each in outputs
    ] + finals * config.return_state


def stacked_cells(stored: StoredLayer, inputs: Any, initial_state: Any = None, mask: Any = None) -> list[KerasTensor]:
    """One layer after the other. Only the last one's output is shaped by the settings of the RNN around them."""
    x, *states = (tensor(each) for each in list(flattened([inputs, initial_state or []])) or [None])
    if len(stored.arrays) != len(stored.directions):
        raise ModelError("its weights are not those of its cells")
    config, finals = stored.config, list[KerasTensor]()
    mask, passed_on = _masks(stored, x, mask, bool(states))
    if config.go_backwards:
        x, mask = x.reversed(), mask and tensor(mask).reversed()
    for index, layer in enumerate(stored.directions):
        is_last, count = index == len(stored.directions) - 1, 1 + (layer.kind == "LSTM")
        sequences = config.return_sequences or not is_last
        own = msgspec.structs.replace(layer.config, go_backwards=False, return_sequences=sequences, return_state=True)
        made = StoredLayer(replace(layer, config=own), [stored.arrays[index]], stored.version)
        x, *ends = recurrent(stored.shared(index, lambda made=made: made), x.with_mask(None), states[:count], mask)  # type: ignore[misc]
        states, finals = states[count:], finals + ends
    return [x.with_mask(passed_on if config.return_sequences else None), *finals * config.return_state]


def _masks(stored: StoredLayer, x: KerasTensor, argument: Any, beside_states: bool) -> tuple[Any, Any]:
    """The mask that the layer uses, and the one that it passes on. `argument` is the one that its call names."""
    explicit = next(flattened([argument]), None)
    overlooked = beside_states and stored.version >= (3,)  # Keras 3 finds a mask only in a call with one tensor.
    passes_explicit = not (3,) <= stored.version < (3, 11)
    return explicit or (None if overlooked else x.mask), (explicit if passes_explicit else None) or x.mask


def _scan(
    stack: RecurrentStack, inputs: list[KerasTensor], mask: KerasTensor | None, given: list[KerasTensor]
) -> tuple[KerasTensor, list[KerasTensor]]:
    """The output, and the final states. Keras lists the states of one direction before those of the other."""
    x, count = inputs[0], len(stack.state_sizes)
    inputs = [each.expanded(-1) if each.rank == 2 else each for each in inputs]
    starts = [concatenate([each.expanded(1) for each in given[index::count]], 1) for index in range(len(given[:count]))]
    scan = Scan(stack, along_time=x.time is not None, masked=mask is not None, given_state=bool(given))
    output, *states = x.builder.results(scan, *(each.frame for each in (*inputs, mask, *starts) if each))
    finals = [KerasTensor(x.builder, each, rows=x.rows) for each in states]
    return x.with_frame(output), [each.taken(np.array(side), 1) for side in range(stack.directions) for each in finals]


def _masked(sequence: KerasTensor, mask: KerasTensor, stack: RecurrentStack, zeros: bool) -> KerasTensor:
    """Without `zeros`, a masked step repeats the output before it, and only steps before the first output are zero."""
    mask = mask.reversed() if stack.flip_output else mask
    shown = mask if zeros else mask.any_so_far()
    return combine(lambda valid, a: where(valid, a, 0), shown.expanded(-1), sequence)


def _merged(stored: StoredLayer, outputs: list[KerasTensor]) -> list[KerasTensor]:
    """`outputs` has one tensor for each direction, or one in which they are concatenated."""
    mode = stored.config.merge_mode
    if mode == "concat":
        return [concatenate(outputs, -1)]
    if len(outputs) == 1:
        (both,), size = outputs, outputs[0].shape[-1] // 2
        if mode in ("sum", "ave"):  # As a linear layer, this keeps the model a chain of torch's layers.
            weight = np.tile(np.eye(size, dtype=np.float32) * (1 if mode == "sum" else 0.5), 2)
            return [both.apply(stored.shared("merge", lambda: Linear(weight)))]
        outputs = [both.taken(start + np.arange(size), both.rank - 1) for start in (0, size)]
    return outputs if mode is None else [combine(_MERGES[mode], *outputs)]


def stacks_of(stored: StoredLayer) -> list[RecurrentStack]:
    """One stack, or two for a Bidirectional whose directions differ, or one for each of stacked cells."""

    def make() -> list[RecurrentStack]:
        if stored.directions[0].kind not in RECURRENT or len(stored.arrays) != len(stored.directions):
            raise ModelError(f"its weights are not those of the class {stored.kind}")
        stacks = [_one_direction(stored, index) for index in range(len(stored.directions))]
        first, last = stacks[0], stacks[-1]
        if (first.equations, first.hidden_size) == (last.equations, last.hidden_size) and first.reverse < last.reverse:
            return [replace(first, weights=first.weights + last.weights, reverse=(False, True))]
        return stacks

    return stored.shared("stacks", make)


def _one_direction(stored: StoredLayer, direction: int) -> RecurrentStack:
    kind, config = stored.directions[direction].kind, stored.directions[direction].config
    if kind == OWN:
        return own_stack(stored, direction)
    gates, reset_after = GATES[kind], kind == "GRU" and config.reset_after
    width = len(gates) * config.units
    bias_shape = ((2, width) if reset_after else (width,)) if config.use_bias else None
    kernel, recurrent_kernel, bias = stored.take(
        direction, kernel=(None, width), recurrent_kernel=(config.units, width), bias=bias_shape
    )
    weights = by_gates(gates, W_=kernel.T, U_=recurrent_kernel.T)
    if bias is not None:
        biases = bias if reset_after else (bias, np.zeros_like(bias))
        weights |= by_gates(gates, b_i=biases[0], b_h=biases[1])
    options: dict[str, Any] = {"activation": stored.activation("activation", config.activation)}
    if kind != "SimpleRNN":
        options["gate_activation"] = stored.activation("recurrent_activation", config.recurrent_activation)
    if any("softmax" in each.name for each in options.values()):
        raise ModelError("softmax is not supported as the activation of a cell")
    if kind == "GRU":
        options["reset_after"] = reset_after
    equations = traced(CELLS[kind], config.use_bias, **options)
    return RecurrentStack(equations, (weights,), (config.go_backwards,), flip_output=config.go_backwards)
