"""Which equations are those of a standard ONNX node (GRU, LSTM or RNN), and how their weights fill that node's.

Cells are recognised by the form of their equations, so a user's own cell gets a native node too.
"""

import itertools
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

from grukit.equations import Equations, Node, clip, functions, where
from grukit.equations.nodes import INPUT, ONE, evaluate, lift, parameter, state

Terms = dict[Node, float]  # a sum: each node times its factor

DIRECTIONS: dict[str, tuple[bool, ...]] = {"forward": (False,), "reverse": (True,), "bidirectional": (False, True)}
USUAL = {"GRU": ("Sigmoid", "Tanh"), "LSTM": ("Sigmoid", "Tanh", "Tanh"), "RNN": ("Tanh",)}  # each node's activations

# The activations of ONNX's recurrent nodes, with the defaults of their alpha and beta (None: there is none).
FUNCTIONS: dict[str, tuple[Callable[..., Node], tuple[float | None, ...]]] = {
    "Sigmoid": (functions.sigmoid, ()),
    "Tanh": (functions.tanh, ()),
    "Relu": (functions.relu, ()),
    "Softplus": (functions.softplus, ()),
    "Softsign": (functions.softsign, ()),
    "LeakyRelu": (functions.leaky_relu, (0.01,)),
    "Elu": (functions.elu, (1.0,)),
    "HardSigmoid": (functions.hard_sigmoid, (0.2, 0.5)),
    "ThresholdedRelu": (lambda a, alpha: where(a <= alpha, 0, a), (1.0,)),
    "ScaledTanh": (lambda a, alpha, beta: alpha * functions.tanh(beta * a), (None, None)),
    "Affine": (lambda a, alpha, beta: alpha * a + beta, (1.0, 0.0)),
}


def direction_name(reverse: tuple[bool, ...]) -> str:
    return next(name for name, each in DIRECTIONS.items() if each == reverse)


class Function(NamedTuple):
    """An activation of ONNX's, with the bound on its argument."""

    name: str
    parameters: tuple[float, ...] = ()
    bound: float | None = None

    def __call__(self, a: Node) -> Node:
        return FUNCTIONS[self.name][0](a if self.bound is None else clip(a, -self.bound, self.bound), *self.parameters)

    @property
    def centred(self) -> bool:
        """Whether f(a) + f(-a) = 1."""
        return self.name == "Sigmoid" or (self.name == "HardSigmoid" and self.parameters[1] == 0.5)


class Gate(NamedTuple):
    """One block of each of a node's weights, as sums of a cell's parameters."""

    input: Terms
    recurrent: Terms
    input_bias: Terms
    recurrent_bias: Terms

    def times(self, factor: float) -> "Gate":
        return Gate(*(_times(part, factor) for part in self))


@dataclass(frozen=True)
class Standard:
    operator: str
    functions: tuple[Function, ...]
    gates: tuple[Gate, ...]  # in the node's order
    reset_after: bool = False

    def attributes(self, hidden_size: int, reverse: tuple[bool, ...]) -> dict[str, Any]:
        """Those that differ from the defaults, which every runtime knows."""
        used = self.functions * len(reverse)
        usual = all(each.name == name for each, name in zip(self.functions, USUAL[self.operator], strict=True))
        attributes = {
            "hidden_size": hidden_size,
            "direction": direction_name(reverse),
            "activations": [] if usual else [each.name for each in used],
            "activation_alpha": [alpha for each in used for alpha in each.parameters[:1]],
            "activation_beta": [beta for each in used for beta in each.parameters[1:]],
            "clip": used[0].bound,
            "linear_before_reset": int(self.reset_after),
        }
        return {name: value for name, value in attributes.items() if value}

    def blocks(self, weights: Mapping[str, Any], zeros: tuple[Any, Any, Any]) -> list[list[Any]]:
        """For one direction, the blocks of W, of R and (if there is any bias) of B, as arrays or as tensors.

        `zeros` has one block of each.
        """

        def total(terms: Terms, zero: Any) -> Any:
            values = [zero + 1 if each is ONE else weights[each.value] for each in terms]
            scaled = [
                each if factor == 1 else each * factor for each, factor in zip(values, terms.values(), strict=True)
            ]
            return sum(scaled[1:], scaled[0]) if scaled else zero

        inputs, recurrents, input_biases, recurrent_biases = zip(*self.gates, strict=True)
        parts = [inputs, recurrents] + [input_biases + recurrent_biases] * any(input_biases + recurrent_biases)
        return [[total(terms, zero) for terms in part] for part, zero in zip(parts, zeros, strict=False)]


# In a pattern, each of these stands for any node, and each of the odd numbers for any constant.
_A, _B, _C = _UNKNOWN = tuple(parameter(f"?{index}") for index in range(3))
_NUMBERS = (1234.5, 2345.5)
# A factor of 1 leaves no trace in equations, so each activation has patterns with its parameters at 1 too.
_APPLICATIONS = [
    (name, numbers, function(_A, *numbers))
    for name, (function, defaults) in FUNCTIONS.items()
    for numbers in itertools.product(*((each, 1.0) for each in _NUMBERS[: len(defaults)]))
]
_H, _CELL = state(0), state(1)
_KEEPING = (_A * _H + (1 - _A) * _B, _B + _A * (_H - _B))  # a gate A near 1 keeps the state; B is the candidate
_TAKING = ((1 - _A) * _H + _A * _B, _H + _A * (_B - _H))


@lru_cache(maxsize=256)
def standard(equations: Equations) -> Standard | None:
    """The node that computes these equations, if there is one. Batch norms must have been folded."""
    if not equations.recurrent_matrices or len(equations.states) > 2:
        return None  # without a recurrent product, the node's would be all zeros and most of its work
    if not equations.has_one_size or equations.blocks > 1:
        return None
    forms = _Forms(equations)
    candidates = forms.lstm() if len(equations.states) == 2 else (*forms.rnn(), *forms.gru())
    for found in candidates:
        if len({each.bound for each in found.functions[:2]}) == 1:
            return found
    return None


class _Forms:
    """Each method yields every way to read the equations, or a part of them, in its form."""

    def __init__(self, equations: Equations) -> None:
        self.updates = equations.updates
        self.sums: dict[Node, Terms] = {}
        evaluate(self.updates, self.sums, _as_sum)

    def rnn(self) -> Iterator[Standard]:
        for function, gate in self.gate(self.updates[0]):
            yield Standard("RNN", (function,), (gate,))

    def lstm(self) -> Iterator[Standard]:
        h, c = self.updates
        for kept in _matches(_A * _CELL + _B * _C, c):
            for shown in _matches(_A * _B, h):
                last = next((each for each, a in _applications(shown[_B]) if a is c and each.bound is None), None)
                parts = [next(self.gate(each), None) for each in (kept[_B], shown[_A], kept[_A], kept[_C])]  # i o f c
                if last and len(found := [part for part in parts if part]) == 4:
                    used, gates = zip(*found, strict=True)
                    if len(set(used[:3])) == 1:
                        yield Standard("LSTM", (used[0], used[3], last), gates)

    def gru(self) -> Iterator[Standard]:
        for pattern in _KEEPING + _TAKING:
            for found in _matches(pattern, self.updates[0]):
                for function, update in self.gate(found[_A]):
                    if pattern in _TAKING:
                        if not function.centred:
                            continue
                        update = update.times(-1)  # 1 - σ(a) = σ(-a)
                    for activation, argument in _applications(found[_B]):
                        for reset, candidate, after in self.candidate(self.sums[argument], function):
                            yield Standard("GRU", (function, activation), (update, reset, candidate), after)

    def candidate(self, terms: Terms, gate_function: Function) -> Iterator[tuple[Gate, Gate, bool]]:
        """The reset gate, the candidate, and whether the reset acts after the product."""
        if (plain := _gate(terms, _H)) and gate_function.centred:
            # No reset gate. One without weights is exactly 1/2, so the recurrent weights are doubled.
            yield Gate({}, {}, {}, {}), plain._replace(recurrent=_times(plain.recurrent, 2)), False
        for term, factor in terms.items():
            before = term.op == "product"
            for found in _matches(_A * _H, term.args[0]) if before else _matches(_A * _B, term):
                reset = next((gate for function, gate in self.gate(found[_A]) if function == gate_function), None)
                if before:
                    candidate = _gate(terms, term.args[0])
                else:
                    outer = _gate({each: times for each, times in terms.items() if each is not term}, None)
                    inner = _gate(_times(self.sums[found[_B]], factor), _H)
                    if not outer or not inner or inner.input:
                        continue
                    biases = (each.input_bias | each.recurrent_bias for each in (outer, inner))
                    candidate = Gate(outer.input, inner.recurrent, *biases)
                if reset and candidate:
                    yield reset, candidate, not before

    def gate(self, value: Node) -> Iterator[tuple[Function, Gate]]:
        for function, argument in _applications(value):
            if gate := _gate(self.sums[argument], _H):
                yield function, gate


def _gate(terms: Terms, recalled: Node | None) -> Gate | None:
    """A sum of input products, products of `recalled`, and biases."""
    gate = Gate({}, {}, {}, {})
    for term, factor in terms.items():
        if term.op == "product" and term.args[0] in (INPUT, recalled):
            (gate.input if term.args[0] is INPUT else gate.recurrent)[term] = factor
        elif term.op == "parameter" or term is ONE:
            (gate.recurrent_bias if gate.input_bias else gate.input_bias)[term] = factor
        else:
            return None
    return gate


def _times(terms: Terms, factor: float) -> Terms:
    return {term: each * factor for term, each in terms.items()}


def _as_sum(value: Node, args: list[Terms]) -> Terms:
    constants = [arg.value for arg in value.args if arg.op == "constant"]
    if value.op == "constant":
        return {ONE: value.value} if value.value else {}
    if value.op == "neg":
        return _times(args[0], -1)
    if value.op == "mul" and constants:
        return _times(args[value.args[0].op == "constant"], constants[0])
    if value.op in ("add", "sub"):
        added = _times(args[1], 1 if value.op == "add" else -1)
        return args[0] | {term: args[0].get(term, 0) + factor for term, factor in added.items()}
    return {value: 1}


def _applications(value: Node) -> Iterator[tuple[Function, Node]]:
    """The ways to write `value` as a function of an argument. The last function is the identity."""
    readings = [
        (Function(name, tuple(found[lift(each)].value if each in _NUMBERS else each for each in numbers)), found[_A])
        for name, numbers, pattern in _APPLICATIONS
        for found in _matches(pattern, value)
    ]
    for function, argument in (*readings, (Function("Affine", (1.0, 0.0)), value)):
        yield function, argument
        for found in _matches(clip(_A, *_NUMBERS), argument):
            low, high = (found[lift(each)].value for each in _NUMBERS)
            if -low == high > 0:
                yield function._replace(bound=high), found[_A]


def _matches(pattern: Node, value: Node, known: dict[Node, Node] | None = None) -> Iterator[dict[Node, Node]]:
    """The meanings of the pattern's nodes that make it `value`, with sums and products in either order."""
    known = known or {}
    if pattern in known:
        if known[pattern] is value:
            yield known
    elif pattern in _UNKNOWN or (pattern.value in _NUMBERS and value.op == "constant"):
        yield known | {pattern: value}
    elif (pattern.op, pattern.value) == (value.op, value.value):
        swaps = pattern.op in ("add", "mul")
        for args in (value.args, value.args[::-1]) if swaps else (value.args,):
            partial = [known | {pattern: value}]
            for part, arg in zip(pattern.args, args, strict=True):
                partial = [more for each in partial for more in _matches(part, arg, each)]
            yield from partial
