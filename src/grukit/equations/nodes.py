"""The graph that a cell is traced into. Every node stands for a vector of units in each row of the batch."""

import math
import numbers
import operator
import sys
import threading
import traceback
from collections.abc import Callable, Container, Iterable, MutableMapping
from contextvars import ContextVar
from types import CodeType
from typing import Any, NoReturn, TypeVar, cast
from weakref import WeakValueDictionary

from grukit.errors import CellError

T = TypeVar("T")

# The pointwise operations, by their meaning on floats. A comparison gives 1 or 0.
POINTWISE: dict[str, Callable[..., float]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.truediv,
    "neg": operator.neg,
    "sigmoid": lambda a: math.exp(min(a, 0)) / (1 + math.exp(-abs(a))),
    "tanh": math.tanh,
    "exp": math.exp,
    "expm1": math.expm1,
    "log": math.log,
    "log1p": math.log1p,
    "sqrt": math.sqrt,
    "sin": math.sin,
    "cos": math.cos,
    "less": lambda a, b: float(a < b),
    "less_equal": lambda a, b: float(a <= b),
    "where": lambda condition, a, b: a if condition > 0 else b,
}
REDUCTIONS = ("mean", "peak")  # over a row's units; `peak`, the maximum, serves softmax and has no derivative


class Node:
    """A value inside a cell: an input, a state, a parameter, or an operation on other nodes.

    Nodes support `+ - * / **`, `abs`, the comparisons `< <= > >=`, and `p.W @ value`. They hold no numbers, because a
    cell runs only once, to record its equations. Equal nodes are one object, so a repeated expression is computed once.

    Besides POINTWISE and REDUCTIONS, `op` is one of
      constant (value: the number), input (value: its index, or None for the first), state (value: its index),
      parameter (value: a vector's symbol), fresh (1 where no state precedes), mask (of recurrent dropout),
      product (value: a matrix's symbol; args: the operand), batch_norm (args: an input product, gain, shift),
      sized (value: a size, or "input N" for the size of that input),
    and in backward graphs
      gradient (value: a label and a size), transposed (value: symbols; the sum of their transposes times the args).
    """

    __slots__ = ("__weakref__", "args", "op", "value")
    __array_ufunc__ = None  # NumPy scalars then defer to the reflected operators
    op: str
    args: tuple["Node", ...]
    value: Any

    __hash__ = object.__hash__

    def __eq__(self, other: object) -> bool:
        if type(other) is not Node and isinstance(other, numbers.Number):  # `if a != 0` would always hold
            raise CellError("== and != cannot see values: compare with <, <=, > or >=, and choose with where")
        return self is other

    def __repr__(self) -> str:
        return f"<{self.op}>" if self.value is None else f"<{self.op} {self.value}>"

    def __add__(self, other: "Operand") -> "Node":
        return node("add", self, other)

    def __radd__(self, other: "Operand") -> "Node":
        return node("add", other, self)

    def __sub__(self, other: "Operand") -> "Node":
        return node("sub", self, other)

    def __rsub__(self, other: "Operand") -> "Node":
        return node("sub", other, self)

    def __mul__(self, other: "Operand") -> "Node":
        return node("mul", self, other)

    def __rmul__(self, other: "Operand") -> "Node":
        return node("mul", other, self)

    def __truediv__(self, other: "Operand") -> "Node":
        return node("div", self, other)

    def __rtruediv__(self, other: "Operand") -> "Node":
        return node("div", other, self)

    def __neg__(self) -> "Node":
        return node("neg", self)

    def __abs__(self) -> "Node":
        return node("where", self < 0, -self, self)

    def __lt__(self, other: "Operand") -> "Node":
        return node("less", self, other)

    def __le__(self, other: "Operand") -> "Node":
        return node("less_equal", self, other)

    def __gt__(self, other: "Operand") -> "Node":
        return node("less", other, self)

    def __ge__(self, other: "Operand") -> "Node":
        return node("less_equal", other, self)

    def __pow__(self, exponent: "Operand") -> "Node":
        return _power(self, lift(exponent))

    def __rpow__(self, base: "Operand") -> "Node":
        return _power(lift(base), self)

    def __matmul__(self, operand: "Operand") -> "Node":
        if self.op != "parameter":
            raise CellError("the left side of @ must be a parameter alone: write p.W @ x, r * (p.U @ h) or -(p.U @ h)")
        return node("product", operand, value=self.value)

    def __bool__(self) -> NoReturn:
        raise CellError("a cell is traced once, so `if`, `min` and `max` cannot see values: use where or maximum")

    def __getitem__(self, index: object) -> NoReturn:
        raise CellError(
            "a value cannot be sliced or unpacked: give each part its own product, as in sized(p.V @ x, 2), "
            'or pass it as an input of its own with @cell(inputs=("x", "part"))'
        )

    def __getattr__(self, name: str) -> NoReturn:
        remedy = next((remedy for names, remedy in _REMEDIES.items() if name in names), _USE_FUNCTIONS)
        raise AttributeError(f"a cell's values have no .{name}: {remedy}")

    def _foreign(*arguments: Any, **keywords: Any) -> NoReturn:
        raise CellError(f"a cell cannot call torch, NumPy or math on its values: {_USE_FUNCTIONS}")

    __float__ = __array__ = _foreign

    @classmethod
    def __torch_function__(cls, function: Any, *rest: Any, **keywords: Any) -> NoReturn:
        name = getattr(function, "__name__", "")
        for remedy in (remedy for names, remedy in _REMEDIES.items() if name in names):
            raise CellError(f"a cell cannot call torch.{name}: {remedy}")
        cls._foreign()


_USE_FUNCTIONS = 'use the functions of grukit.equations, as in tanh(a), or for an activation its name, such as "relu"'
# What to write in place of the methods and functions of torch that people try first.
_REMEDIES = {
    ("chunk", "split", "unbind", "narrow"): "give each gate its own matrix, as in p.W_z @ x and p.W_r @ x",
    ("T", "t", "mT", "transpose", "matmul", "mm", "linear"): "write a product with its matrix first, as in p.W @ x",
    ("cat", "concat", "concatenate", "hstack", "stack"): "add one product for each part, as in p.W @ x + p.U @ h",
    ("shape", "size", "view", "reshape", "expand", "unsqueeze"): "sizes follow from use, and sized(value, 8) fixes one",
    ("sum", "mean"): "write mean(value), which broadcasts against any size",
}


Operand = Node | float

_nodes: WeakValueDictionary[tuple[Any, ...], Node] = WeakValueDictionary()
_interning = threading.RLock()


def _intern(op: str, args: tuple[Node, ...], value: Any) -> Node:
    key = (op, tuple(map(id, args)), repr(value))  # a live node keeps its args, and so their ids, alive
    with _interning:
        found = _nodes.get(key)
        if found is None:
            found = _nodes[key] = Node()
            found.op, found.args, found.value = op, args, value
        return found


def lift(value: Any) -> Node:
    """Return a node as it is, and turn a plain number into a constant."""
    if isinstance(value, Node):
        return value
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise CellError(
            f"equations are made of the inputs, the states, parameters (p.name) and numbers, not {value!r:.60}"
        )
    if not abs(cast(float, value)) <= 3.4e38:
        raise CellError(f"a constant must be finite in float32, not {value!r:.60}")
    return _intern("constant", (), float(value))


ZERO, ONE = lift(0), lift(1)
INPUT, FRESH, MASK = (_intern(op, (), None) for op in ("input", "fresh", "mask"))


def node(op: str, *operands: Operand, value: Any = None) -> Node:
    """Build a node, folding constants and dropping additions of 0 and multiplications by 1."""
    args = tuple(map(lift, operands))
    if op in POINTWISE and all(arg.op == "constant" for arg in args):
        values = [arg.value for arg in args]
        try:
            return lift(POINTWISE[op](*values))
        except (ArithmeticError, ValueError):
            raise CellError(f"{op}({', '.join(map(str, values))}) has no finite value") from None
    if (op in ("add", "sub") and args[1] is ZERO) or (op in ("mul", "div") and args[1] is ONE):
        return args[0]
    if (op == "add" and args[0] is ZERO) or (op == "mul" and args[0] is ONE):
        return args[1]
    made = _intern(op, args, value)
    if args and (trace := active_trace.get()):
        trace.note(made)
    return made


class Trace:
    """What is learnt about a cell while it runs, besides its graph."""

    def __init__(self, code: CodeType) -> None:
        self._code = code
        self.lines: dict[Node, int] = {}  # the line of the cell that first made each node
        self.starts: dict[str, tuple[float, float]] = {}  # the range that a parameter's first values are drawn from

    def note(self, made: Node) -> None:
        lines = (line for frame, line in traceback.walk_stack(sys._getframe()) if frame.f_code is self._code)
        self.lines.setdefault(made, next(lines, self._code.co_firstlineno))


active_trace: ContextVar[Trace | None] = ContextVar("active_trace", default=None)


def _power(base: Node, exponent: Node) -> Node:
    """As in torch, a negative base needs a whole exponent. Here that exponent must also be a plain number."""
    if exponent.op == "constant" and exponent.value.is_integer():
        whole = int(exponent.value)
        if whole < 0:
            return 1 / base**-whole
        if whole > 16:
            return (base * base) ** (whole // 2) * base ** (whole % 2)
        return math.prod([base] * whole, start=ONE)
    if base.op == "constant" and base.value > 0:
        return node("exp", exponent * math.log(base.value))
    vanishes = (abs(base) <= 0) * (exponent >= 0)  # the logarithm must not see this zero, or the gradient would be NaN
    return node("where", vanishes, exponent <= 0, node("exp", exponent * node("log", node("where", vanishes, 1, base))))


def input_node(index: int) -> Node:
    return node("input", value=index or None)


def state(index: int) -> Node:
    return node("state", value=index)


def parameter(symbol: str) -> Node:
    return node("parameter", value=symbol)


def ordered(roots: Iterable[Node], given: Container[Node] = ()) -> list[Node]:
    """The nodes that `roots` need, arguments first, leaving out `given` nodes and what only they need."""
    done: dict[Node, None] = {}
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        current, ready = stack.pop()
        if ready:
            done[current] = None
        elif current not in done and current not in given:
            stack.append((current, True))
            stack.extend((arg, False) for arg in reversed(current.args))
    return list(done)


def evaluate(roots: Iterable[Node], known: MutableMapping[Node, T], apply: Callable[[Node, list[T]], T]) -> list[T]:
    """Return the values of `roots`. Each node that `known` lacks is added to it as `apply(node, its args' values)`."""
    roots = list(roots)
    for current in ordered(roots, known):
        known[current] = apply(current, [known[arg] for arg in current.args])
    return [known[root] for root in roots]


def rebuilt(original: Node, args: list[Node]) -> Node:
    """Return the same operation on other arguments."""
    return node(original.op, *args, value=original.value)


def having(roots: Iterable[Node], test: Callable[[Node, list[bool]], bool]) -> set[Node]:
    """The nodes with a property that follows from the node and from whether its arguments have it."""
    known: dict[Node, bool] = {}
    evaluate(roots, known, test)
    return {current for current, has in known.items() if has}
