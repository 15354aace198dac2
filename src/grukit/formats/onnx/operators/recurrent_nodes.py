"""ONNX's GRU, LSTM and RNN nodes as layers."""

from typing import Any

import numpy as np
from onnx import NodeProto

from grukit import cells
from grukit.equations import Equations, Node, Parameters, cell, sigmoid, tanh
from grukit.equations.functions import Activation
from grukit.errors import ModelError
from grukit.formats.common.foreign_weights import by_gate, float_weights, traced
from grukit.graph import RecurrentStack, Weights
from grukit.graph.onnx.standard_nodes import DIRECTIONS, FUNCTIONS, USUAL, Function

GATES = {"GRU": "zrh", "LSTM": "iofg", "RNN": "h"}
INPUTS = ("X", "W", "R", "B", "sequence_lens", "initial_h", "initial_c", "P")
_ATTRIBUTES = {"hidden_size", "direction", "layout", "clip", "activations", "activation_alpha", "activation_beta"}
_OWN_ATTRIBUTES = {"GRU": {"linear_before_reset"}, "LSTM": {"input_forget"}, "RNN": set()}


@cell
def onnx_lstm(
    p: Parameters,
    x: Node,
    h: Node,
    c: Node,
    *,
    gate_activation: Activation = sigmoid,
    activation: Activation = tanh,
    output_activation: Activation = tanh,
    peepholes: bool = False,
    input_forget: bool = False,
) -> tuple[Node, Node]:
    """An LSTM with the options that ONNX has and PyTorch lacks."""

    def total(gate: str, seen: Node | None = None) -> Node:
        w, u, b_i, b_h = (getattr(p, prefix + gate) for prefix in ("W_", "U_", "b_i", "b_h"))
        plain = w @ x + b_i + u @ h + b_h
        return plain + getattr(p, f"P_{gate}") * seen if peepholes and seen is not None else plain

    i = gate_activation(total("i", c))
    f = 1 - i if input_forget else gate_activation(total("f", c))
    c = f * c + i * activation(total("g"))
    return gate_activation(total("o", c)) * output_activation(c), c


def inputs_of(node: NodeProto) -> dict[str, str]:
    """The node's inputs by their names in the specification, without the optional ones that it leaves out."""
    if len(node.input) > (8 if node.op_type == "LSTM" else 6):
        raise ModelError(f"a {node.op_type} node cannot have {len(node.input)} inputs")
    return {role: name for role, name in zip(INPUTS, node.input, strict=False) if name}


def is_batch_first(attributes: dict[str, Any]) -> bool:
    layout = attributes.get("layout", 0)
    if layout not in (0, 1):
        raise ModelError(f"its layout is {layout!r:.40}, not 0 or 1")
    return layout == 1


def stack_of(kind: str, given: dict[str, Any], stored: dict[str, np.ndarray]) -> RecurrentStack:
    """The layer with a node's attributes, and its arrays W, R, B and P."""
    gates = GATES[kind]
    if unknown := given.keys() - _ATTRIBUTES - _OWN_ATTRIBUTES[kind]:
        raise ModelError(f"its attribute {min(unknown)!r:.60} is not supported")
    reverse = DIRECTIONS.get(given.get("direction", "forward"))
    if reverse is None:
        raise ModelError(f"its direction is {given['direction']!r:.40}, not one of {', '.join(DIRECTIONS)}")
    hidden = given.get("hidden_size") or float_weights("R", stored["R"], None, None, None).shape[-1]
    rows = len(gates) * hidden
    shapes = {"W": (rows, None), "R": (rows, hidden), "B": (2 * rows,), "P": (3 * hidden,)}
    arrays = {
        role: float_weights(role, stored[role], len(reverse), *shape)
        for role, shape in shapes.items()
        if role in stored
    }
    equations = _equations(kind, given, len(reverse), "B" in arrays, "P" in arrays)
    weights = []
    for direction in range(len(reverse)):
        found: Weights = by_gate("W_", gates, arrays["W"][direction]) | by_gate("U_", gates, arrays["R"][direction])
        if "B" in arrays:
            found |= by_gate("b_", [side + gate for side in "ih" for gate in gates], arrays["B"][direction])
        if "P" in arrays:
            found |= by_gate("P_", "iof", arrays["P"][direction])
        weights.append({symbol: found[symbol] for symbol in equations.symbols})
    return RecurrentStack(equations, tuple(weights), reverse)


def _equations(kind: str, given: dict[str, Any], directions: int, bias: bool, peepholes: bool) -> Equations:
    functions = _functions(kind, given, directions)
    # Activations without parameters go by grukit's names, so that a usual node gives exactly the usual cell.
    named = [each.name.lower() if each[1:] == ((), None) else each for each in functions]
    if kind == "RNN":
        return traced(cells.rnn, bias, activation=named[0])
    options: dict[str, Any] = {"gate_activation": named[0], "activation": named[1]}
    if kind == "GRU":
        return traced(cells.gru, bias, reset_after=bool(given.get("linear_before_reset")), **options)
    input_forget = bool(given.get("input_forget"))
    if not peepholes and not input_forget and named[1] == named[2]:
        return traced(cells.lstm, bias, **options)
    return traced(
        onnx_lstm, bias, output_activation=named[2], peepholes=peepholes, input_forget=input_forget, **options
    )


def _functions(kind: str, given: dict[str, Any], directions: int) -> list[Function]:
    """The activations of one direction. Alphas and betas are dealt out in turn to the activations that take them."""
    count, bound = len(USUAL[kind]), given.get("clip")
    names = given.get("activations") or USUAL[kind] * directions
    if kind == "RNN" and len(names) == 2:
        names = names[:directions]  # The specification's default has two, whatever the direction.
    if len(names) != count * directions:
        raise ModelError(f"it has {len(names)} activations, where {count * directions} are expected")
    if bound is not None and not bound > 0:
        raise ModelError(f"its clip is {bound!r:.40}, which is not positive")
    if bound is not None and bound > 3.4e38:  # The largest float32 and infinity bound nothing.
        bound = None
    spelled = {name.lower(): name for name in FUNCTIONS}
    supplies = [iter(given.get(name, ())) for name in ("activation_alpha", "activation_beta")]
    functions = []
    for index, written in enumerate(names):
        if (name := spelled.get(written.lower())) is None:
            raise ModelError(f"its activations include {written!r:.40}, which is not one of {', '.join(FUNCTIONS)}")
        values: list[Any] = [next(each, default) for each, default in zip(supplies, FUNCTIONS[name][1], strict=False)]
        if None in values:
            raise ModelError(f"its activation {name} lacks an activation_alpha or an activation_beta")
        # An LSTM's third activation acts on the cell state, which is not clipped.
        functions.append(Function(name, tuple(values), None if index % count == 2 else bound))
    if functions[:count] != functions[-count:]:
        raise ModelError("its activations differ between the two directions, and a layer has one cell for both")
    return functions[:count]
