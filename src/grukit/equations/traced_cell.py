"""A traced cell: its equations, the parameters that follow from them, and their form as plain data."""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple

from grukit.equations.nodes import INPUT, POINTWISE, Node, evaluate, lift, node, ordered
from grukit.errors import CellError

MAX_NODES = 1000
MAX_STATES = 8
MAX_MATRICES = 32
SYMBOL = re.compile(r"[^\W\d]\w{0,63}")
BIAS = re.compile(r"(b|B|bias|shift)(_\w*|\d+)?")
GAIN = re.compile(r"gain(_\w*|\d+)?")
ARITIES = dict.fromkeys((*POINTWISE, "mean", "product"), 1) | {"where": 3, "batch_norm": 3}
ARITIES |= dict.fromkeys(("add", "sub", "mul", "div", "less", "less_equal"), 2)
ARITIES |= dict.fromkeys(("constant", "input", "state", "parameter", "fresh", "mask"), 0)


class BatchNorm(NamedTuple):
    """The symbols around one batch-normalised input product."""

    matrix: str
    gain: str
    shift: str | None  # None without biases

    @property
    def mean(self) -> str:
        return f"running_mean_{self.matrix}"

    @property
    def variance(self) -> str:
        return f"running_var_{self.matrix}"

    @property
    def folded_shift(self) -> str:
        """The bias that takes the norm's place once it is folded into the matrix."""
        return self.shift or f"shift_{self.matrix}"


@dataclass(frozen=True)
class Equations:
    """One step of a traced cell, as `cell.trace()` and `layer.equations` give it. The first state is the output.

    `print` shows the equations, `shapes` lists the parameters, and `to_data` and `from_data` store them as JSON values.
    """

    name: str
    states: tuple[str, ...]
    updates: tuple[Node, ...]  # the next value of each state
    named: tuple[tuple[str, Node], ...] = ()  # the function's local variables: its gates and candidates
    options: tuple[tuple[str, Any], ...] = ()  # those that differ from the defaults; a user's function is "custom"

    def __post_init__(self) -> None:
        for name in (self.name, *self.states, *dict(self.named), *self.symbols):
            if not (isinstance(name, str) and SYMBOL.fullmatch(name) and name.isidentifier()):
                raise CellError(f"{name!r:.80} is not a name: use an identifier of at most 64 characters")
        if not 1 <= len(self.states) <= MAX_STATES:
            raise CellError(f"a cell has 1 to {MAX_STATES} states, not {len(self.states)}: def cell(p, x, h)")
        if len(self.updates) != len(self.states):
            raise CellError(
                f"the cell takes the states ({', '.join(self.states)}) and returns {len(self.updates)} value(s): "
                "return the next value of each state, in order"
            )
        if len(self.nodes) > MAX_NODES or sum(each.op == "product" for each in self.nodes) > MAX_MATRICES:
            raise CellError(f"a cell may have at most {MAX_NODES} operations and {MAX_MATRICES} products")
        if INPUT in self.updates or not self.input_matrices:
            raise CellError("the input must enter through a product, as in p.W @ x")
        for symbol, uses in Counter(self.input_matrices + self.recurrent_matrices + self.vectors).items():
            if uses > 1:
                raise CellError(f"p.{symbol} is used with two shapes: give each use a name of its own")
        uses_of = Counter(arg for each in self.nodes for arg in each.args) + Counter(self.updates)
        for each in self.nodes:
            if each.op == "batch_norm" and any(uses_of[arg] > 1 for arg in each.args if arg.op != "constant"):
                raise CellError(f"the batch norm of p.{each.args[0].value} must not share its product, gain or shift")
        for norm in self.batch_norms:
            if taken := ({norm.mean, norm.variance, norm.folded_shift} - {norm.shift}) & set(self.symbols):
                raise CellError(f"the batch norm of p.{norm.matrix} needs the name {min(taken)}: rename the parameter")

    @cached_property
    def nodes(self) -> tuple[Node, ...]:
        return tuple(ordered(self.updates))

    def _symbols(self, test: Callable[[Node], bool]) -> tuple[str, ...]:
        return tuple(dict.fromkeys(each.value for each in self.nodes if test(each)))

    @cached_property
    def input_matrices(self) -> tuple[str, ...]:
        return self._symbols(lambda each: each.op == "product" and each.args == (INPUT,))

    @cached_property
    def recurrent_matrices(self) -> tuple[str, ...]:
        return self._symbols(lambda each: each.op == "product" and each.args != (INPUT,))

    @cached_property
    def vectors(self) -> tuple[str, ...]:
        return self._symbols(lambda each: each.op == "parameter")

    @property
    def symbols(self) -> tuple[str, ...]:
        return self.input_matrices + self.recurrent_matrices + self.vectors

    @cached_property
    def biases(self) -> tuple[str, ...]:
        """The vectors that `bias=False` drops, known by name: b, B, bias or shift, with any suffix after `_`."""
        shifts = [norm.shift for norm in self.batch_norms]
        return tuple(symbol for symbol in self.vectors if BIAS.fullmatch(symbol) or symbol in shifts)

    @cached_property
    def gains(self) -> tuple[str, ...]:
        """The vectors that start at one."""
        gains = [norm.gain for norm in self.batch_norms]
        return tuple(symbol for symbol in self.vectors if GAIN.fullmatch(symbol) or symbol in gains)

    @cached_property
    def batch_norms(self) -> tuple[BatchNorm, ...]:
        norms = (each.args for each in self.nodes if each.op == "batch_norm")
        return tuple(BatchNorm(w.value, g.value, s.value if s.op == "parameter" else None) for w, g, s in norms)

    def uses(self, op: str) -> bool:
        return any(each.op == op for each in self.nodes)

    def shapes(self, input_size: int, hidden_size: int) -> dict[str, tuple[int, ...]]:
        """The shape of each trained parameter."""
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(self.input_matrices, (hidden_size, input_size))
        shapes |= dict.fromkeys(self.recurrent_matrices, (hidden_size, hidden_size))
        return shapes | dict.fromkeys(self.vectors, (hidden_size,))

    def rewritten(self, rule: Callable[[Node, list[Node]], Node]) -> "Equations":
        """Return the equations with each node replaced by `rule(node, its rewritten args)`."""
        new: dict[Node, Node] = {}
        updates = tuple(evaluate(self.updates, new, rule))
        alive = set(ordered(updates))
        named = tuple((name, new[old]) for name, old in self.named if new[old] in alive)
        return replace(self, updates=updates, named=named)

    def to_data(self) -> dict[str, Any]:
        """Return JSON values, in which each node is [operation, indices of earlier nodes, value]."""
        index = {each: position for position, each in enumerate(self.nodes)}
        return {
            "name": self.name,
            "states": list(self.states),
            "nodes": [[each.op, [index[arg] for arg in each.args], each.value] for each in self.nodes],
            "updates": [index[each] for each in self.updates],
            "named": {name: index[each] for name, each in self.named},
            "options": dict(self.options),
        }

    @classmethod
    def from_data(cls, data: Any) -> "Equations":
        """The inverse of `to_data`. It checks everything, because the data may come from any file."""
        kinds = {"name": str, "states": list, "nodes": list, "updates": list, "named": dict, "options": dict}
        if not isinstance(data, dict) or {key: type(value) for key, value in data.items()} != kinds:
            raise CellError(f"stored equations need exactly the fields {', '.join(kinds)}")
        if len(data["nodes"]) > MAX_NODES or len(data["named"]) > MAX_NODES:
            raise CellError(f"a cell may have at most {MAX_NODES} operations")
        if any(isinstance(value, list | dict) for value in data["options"].values()):
            raise CellError("a stored option must be a number, a name or a truth value")
        nodes: list[Node] = []

        def at(index: Any) -> Node:
            if type(index) is not int or not 0 <= index < len(nodes):
                raise CellError(f"stored equations refer to {index!r:.40}, which is not an earlier operation")
            return nodes[index]

        for entry in data["nodes"]:
            match entry:
                case [str(op), list(args), value] if ARITIES.get(op) == len(args):
                    nodes.append(_stored_node(op, [at(arg) for arg in args], value, len(data["states"])))
                case _:
                    raise CellError(f"{entry!r:.80} is not an operation that this version of grukit knows")
        updates = tuple(map(at, data["updates"]))
        alive = set(ordered(updates))
        named = tuple((name, at(index)) for name, index in data["named"].items() if at(index) in alive)
        return cls(data["name"], tuple(data["states"]), updates, named, tuple(data["options"].items()))

    def __reduce__(self) -> tuple[Any, ...]:
        return Equations.from_data, (self.to_data(),)  # pickle would recurse as deep as the graph is

    @cached_property
    def key(self) -> str:
        """`to_data` as text: the same in every process."""
        return json.dumps(self.to_data(), separators=(",", ":"))

    def __str__(self) -> str:
        names = {each: name for name, each in self.named if each.args}
        uses = Counter(arg for each in self.nodes for arg in each.args)
        text: dict[Node, tuple[str, int]] = {}
        lines: list[str] = []
        for each in self.nodes:
            text[each] = _spelled(each, [text[arg] for arg in each.args], self.states)
            if each in names or (uses[each] > 1 and len(text[each][0]) > 24):
                name = names.get(each, f"t{len(lines)}")
                lines.append(f"{name} = {text[each][0]}")
                text[each] = name, _ATOM
        updates = zip(self.states, self.updates, strict=True)
        return "\n".join(lines + [f"{name}' = {text[update][0]}" for name, update in updates])


def _stored_node(op: str, args: list[Node], value: Any, states: int) -> Node:
    if op == "constant":
        return lift(value)
    if op == "state":
        valid = type(value) is int and 0 <= value < states
    elif op == "batch_norm":
        valid = value is None and args[0].args == (INPUT,) and args[1].op == "parameter"
        valid = valid and (args[2].op == "parameter" or args[2] is lift(0))
    else:
        valid = isinstance(value, str) if op in ("parameter", "product") else value is None
    if not valid:
        raise CellError(f"the stored operation {op} has invalid arguments or the invalid value {value!r:.40}")
    return node(op, *args, value=value)


_ATOM = 4
_INFIX = {"less": ("<", 0), "less_equal": ("<=", 0), "add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}


def _spelled(each: Node, args: list[tuple[str, int]], states: tuple[str, ...]) -> tuple[str, int]:
    """A node as text, and how tightly that text binds."""

    def arg(index: int, binding: int) -> str:
        return args[index][0] if args[index][1] >= binding else f"({args[index][0]})"

    if each.op in _INFIX:
        sign, binding = _INFIX[each.op]
        return f"{arg(0, max(binding, 1))} {sign} {arg(1, binding + 1)}", binding
    if each.op == "product":
        return f"{each.value} @ {arg(0, _ATOM)}", 2
    if each.op == "neg":
        return f"-{arg(0, _ATOM)}", 3
    if each.op == "state":
        return states[each.value], _ATOM
    if each.op == "constant":
        return f"{each.value:.8g}", _ATOM
    if not args:
        return "x" if each is INPUT else each.value or each.op, _ATOM
    return f"{each.op}({', '.join(text for text, _ in args)})", _ATOM
