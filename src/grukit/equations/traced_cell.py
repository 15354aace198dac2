"""A traced cell: its equations, the parameters that follow from them, and their form as plain data."""

import json
import re
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, NamedTuple

from grukit.equations.functions import sized
from grukit.equations.nodes import INPUT, POINTWISE, Node, evaluate, having, input_node, lift, node, ordered
from grukit.equations.sizes import InputSize, sizes_of
from grukit.equations.spelling import spelled
from grukit.errors import CellError

MAX_NODES = 1000
MAX_STATES = 8
MAX_INPUTS = 16  # of which zoneout takes one for each state
MAX_MATRICES = 32
SYMBOL = re.compile(r"[^\W\d]\w{0,63}")
BIAS = re.compile(r"(b|B|bias|shift)(_\w*|\d+)?")
GAIN = re.compile(r"gain(_\w*|\d+)?")
ARITIES = dict.fromkeys((*POINTWISE, "mean", "product", "sized"), 1) | {"where": 3, "batch_norm": 3}
ARITIES |= dict.fromkeys(("add", "sub", "mul", "div", "less", "less_equal"), 2)
ARITIES |= dict.fromkeys(("constant", "input", "state", "parameter", "fresh", "mask"), 0)


_OPTIONAL_FIELDS: dict[str, Any] = {"inputs": ["x"], "blocks": 1, "starts": []}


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
    inputs: tuple[str, ...] = ("x",)
    blocks: int = 1  # on the diagonal of each of `block_matrices`
    starts: tuple[tuple[str, float, float], ...] = ()  # the range of first values of each symbol that `starts_at` names
    places: tuple[tuple[Node, str], ...] = field(default=(), compare=False, repr=False)  # where nodes were written

    def __post_init__(self) -> None:
        if not 1 <= len(self.inputs) <= MAX_INPUTS:
            raise CellError(f"a cell has 1 to {MAX_INPUTS} inputs, not {len(self.inputs)}")
        if type(self.blocks) is not int or self.blocks < 1:
            raise CellError(f"blocks must be a whole number of at least 1, not {self.blocks!r:.60}")
        for name in (self.name, *self.inputs, *self.states, *dict(self.named), *self.symbols):
            if not (isinstance(name, str) and SYMBOL.fullmatch(name) and name.isidentifier()):
                raise CellError(f"{name!r:.80} is not a name: use an identifier of at most 64 characters")
        if not 1 <= len(self.states) <= MAX_STATES:
            raise CellError(f"a cell has 1 to {MAX_STATES} states, not {len(self.states)}: def cell(p, x, h)")
        if len(self.updates) != len(self.states):
            raise CellError(
                f"the cell takes the states ({', '.join(self.states)}) and returns {len(self.updates)} value(s): "
                "return the next value of each state, in order. If an argument is a further input, "
                f"declare it: @cell(inputs={(*self.inputs, self.states[0])})"
            )
        if len(self.nodes) > MAX_NODES or sum(each.op == "product" for each in self.nodes) > MAX_MATRICES:
            raise CellError(f"a cell may have at most {MAX_NODES} operations and {MAX_MATRICES} products")
        if not self.uses("input") or not self.symbols:
            raise CellError("a cell must use its input and have a parameter, as in p.W @ x")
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
        """The matrices that multiply an input itself."""
        return self._symbols(lambda each: each.op == "product" and each.args[0].op == "input")

    @cached_property
    def recurrent_matrices(self) -> tuple[str, ...]:
        """The matrices that multiply anything else."""
        return self._symbols(lambda each: each.op == "product" and each.args[0].op != "input")

    @property
    def matrices(self) -> tuple[str, ...]:
        return self.input_matrices + self.recurrent_matrices

    @cached_property
    def state_products(self) -> frozenset[Node]:
        """The products whose operand depends on a state, which `recurrent_dropout` and `blocks` act on.

        A state that only remembers inputs, as GRU-D's `last` does, counts as an input here.
        """

        def remembers_inputs(index: int) -> bool:
            sources = ordered([self.updates[index]])
            learns = any(each.op == "product" or (each.op == "state" and each.value != index) for each in sources)
            return index > 0 and not learns and any(each.op == "input" for each in sources)

        fed = having(self.updates, lambda e, args: (e.op == "state" and not remembers_inputs(e.value)) or any(args))
        return frozenset(each for each in fed if each.op == "product")

    @property
    def block_matrices(self) -> tuple[str, ...]:
        return self._symbols(self.state_products.__contains__) if self.blocks > 1 else ()

    @cached_property
    def has_one_size(self) -> bool:
        """Whether the cell has one input, which enters only through products, and all else has the hidden size."""
        pointwise = INPUT in self.updates or any(INPUT in each.args for each in self.nodes if each.op != "product")
        return len(self.inputs) == 1 and not pointwise and not self.uses("sized")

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

    def shapes(self, input_size: InputSize, hidden_size: int) -> dict[str, tuple[int, ...]]:
        """The shape of each trained parameter. A cell with several inputs takes a tuple of their sizes."""
        return dict(sizes_of(self, input_size, hidden_size).shapes)

    def place(self, value: Node) -> str:
        """Name the cell for an error message, with the line that made `value` if that is known."""
        return dict(self.places).get(value, f"cell {self.name}")

    def rewritten(self, rule: Callable[[Node, list[Node]], Node]) -> "Equations":
        """Return the equations with each node replaced by `rule(node, its rewritten args)`."""
        new: dict[Node, Node] = {}
        updates = tuple(evaluate(self.updates, new, rule))
        alive = set(ordered(updates))
        named = tuple((name, new[old]) for name, old in self.named if new[old] in alive)
        places = tuple((new[old], place) for old, place in reversed(self.places) if old in new)
        return replace(self, updates=updates, named=named, places=places)

    def to_data(self) -> dict[str, Any]:
        """Return JSON values, in which each node is [operation, indices of earlier nodes, value]."""
        index = {each: position for position, each in enumerate(self.nodes)}
        # Left out where they are the defaults, so that a cell which uses none of them can be read by every release.
        added = {"inputs": list(self.inputs), "blocks": self.blocks, "starts": list(map(list, self.starts))}
        return {
            "name": self.name,
            "states": list(self.states),
            "nodes": [[each.op, [index[arg] for arg in each.args], each.value] for each in self.nodes],
            "updates": [index[each] for each in self.updates],
            "named": {name: index[each] for name, each in self.named},
            "options": dict(self.options),
        } | {key: value for key, value in added.items() if value != _OPTIONAL_FIELDS[key]}

    @classmethod
    def from_data(cls, data: Any) -> "Equations":
        """The inverse of `to_data`. It checks everything, because the data may come from any file."""
        kinds = {"name": str, "states": list, "nodes": list, "updates": list, "named": dict, "options": dict}
        data = _OPTIONAL_FIELDS | data if isinstance(data, dict) else {}
        expected = kinds | {key: type(value) for key, value in _OPTIONAL_FIELDS.items()}
        if {key: type(value) for key, value in data.items()} != expected:
            raise CellError(f"stored equations need exactly the fields {', '.join(kinds)}")
        for start in data["starts"]:
            match start:
                case [str(), float(low), float(high)] if lift(low).value <= lift(high).value:
                    continue
            raise CellError(f"{start!r:.80} is not a symbol with a range of first values")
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
                    nodes.append(_stored_node(op, [at(arg) for arg in args], value, data))
                case _:
                    raise CellError(f"{entry!r:.80} is not an operation that this version of grukit knows")
        updates = tuple(map(at, data["updates"]))
        alive = set(ordered(updates))
        named = tuple((name, at(index)) for name, index in data["named"].items() if at(index) in alive)
        settings = (
            tuple(data["options"].items()),
            tuple(data["inputs"]),
            data["blocks"],
            tuple(map(tuple, data["starts"])),
        )
        return cls(data["name"], tuple(data["states"]), updates, named, *settings)

    def __reduce__(self) -> tuple[Any, ...]:
        return Equations.from_data, (self.to_data(),)  # pickle would recurse as deep as the graph is

    @cached_property
    def key(self) -> str:
        """`to_data` as text: the same in every process."""
        return json.dumps(self.to_data(), separators=(",", ":"))

    def __str__(self) -> str:
        return spelled(self.inputs, self.states, self.updates, self.named)


def _stored_node(op: str, args: list[Node], value: Any, data: dict[str, Any]) -> Node:
    if op == "constant":
        return lift(value)
    if op == "sized":
        inputs = {f"input {index}": input_node(index) for index in range(min(len(data["inputs"]), MAX_INPUTS))}
        return sized(args[0], inputs.get(value, value) if isinstance(value, str) else value)  # type: ignore[arg-type]
    if op == "state":
        valid = type(value) is int and 0 <= value < len(data["states"])
    elif op == "input":
        valid = value is None or (type(value) is int and 0 < value < len(data["inputs"]))
    elif op == "batch_norm":
        valid = value is None and args[0].args == (INPUT,) and args[1].op == "parameter"
        valid = valid and (args[2].op == "parameter" or args[2] is lift(0))
    else:
        valid = isinstance(value, str) if op in ("parameter", "product") else value is None
    if not valid:
        raise CellError(f"the stored operation {op} has invalid arguments or the invalid value {value!r:.40}")
    return node(op, *args, value=value)
