"""Equations as text for people to read."""

from collections import Counter
from collections.abc import Sequence

from grukit.equations.nodes import Node, ordered

_ATOM = 4
_INFIX = {"less": ("<", 0), "less_equal": ("<=", 0), "add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}


def spelled(
    inputs: Sequence[str], states: Sequence[str], updates: Sequence[Node], named: Sequence[tuple[str, Node]]
) -> str:
    """One line for each named or repeated value, and one for each next state."""
    nodes, names = ordered(updates), {each: name for name, each in named if each.args}
    uses = Counter(arg for each in nodes for arg in each.args)
    text: dict[Node, tuple[str, int]] = {}
    lines: list[str] = []
    for each in nodes:
        text[each] = _term(each, [text[arg] for arg in each.args], inputs, states)
        if each in names or (uses[each] > 1 and len(text[each][0]) > 24):
            name = names.get(each, f"t{len(lines)}")
            lines.append(f"{name} = {text[each][0]}")
            text[each] = name, _ATOM
    return "\n".join(lines + [f"{name}' = {text[update][0]}" for name, update in zip(states, updates, strict=True)])


def _term(each: Node, args: list[tuple[str, int]], inputs: Sequence[str], states: Sequence[str]) -> tuple[str, int]:
    """Return a node as text, and how tightly that text binds."""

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
    if each.op == "input":
        return inputs[each.value or 0], _ATOM
    if each.op == "sized":
        size = each.value if isinstance(each.value, int) else inputs[int(each.value.removeprefix("input "))]
        return f"sized({args[0][0]}, {size})", _ATOM
    if not args:
        return each.value or each.op, _ATOM
    return f"{each.op}({', '.join(text for text, _ in args)})", _ATOM
