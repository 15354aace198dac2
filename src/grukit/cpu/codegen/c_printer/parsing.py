"""The text of the IR builder as trees of statements. Its branches are only those of `when` and `repeat_while`."""

import re
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import NamedTuple

from grukit.cpu.codegen.ir import Type

_TYPE = r"<\d+ x \w+>|i\d+|float|double|ptr"
_VALUE = r"[%@][\w.]+|splat \([^)]*\)|<[^>]*>|-?\w+"
_OPERAND = re.compile(rf"(?<![%@\w])({_TYPE}) (?!to )({_VALUE})")
_HEAD = re.compile(rf"define (internal)? *(void|{_TYPE}) @([\w.]+)\((.*?)\)")
_CONSTANT = re.compile(r'@(\w+) = private constant \[\d+ x i8\] c"([^"]*)"')
_FLAGS = re.compile(r" (?:contract|nsw|nuw|inbounds)\b")
BINARY = {"add", "sub", "mul", "udiv", "urem", "and", "or", "xor", "shl", "ashr", "fadd", "fsub", "fmul", "fdiv"}
CASTS = {"sext", "zext", "trunc", "sitofp", "fptosi", "bitcast"}


class Operand(NamedTuple):
    """A vector may have a scalar's name, which then stands for each of its lanes."""

    type: Type
    name: str  # %value, @global, a number, or a <list> of numbers


@dataclass(eq=False)
class Instruction:
    operation: str  # a comparison's is its predicate, and a call's is the @function
    type: Type  # of the result, which may be void, or of what a store writes
    operands: list[Operand]
    result: str = ""
    element: str = ""  # what an address counts in


@dataclass(eq=False)
class If:
    condition: Operand
    body: list["Statement"]


@dataclass(eq=False)
class While:
    test: list["Statement"]
    condition: Operand
    body: list["Statement"]


@dataclass(eq=False)
class For:
    index: Operand
    bounds: list[Operand]  # start, stop and step
    body: list["Statement"]


@dataclass(eq=False)
class EachLane:
    lanes: int
    body: list["Statement"]


Statement = Instruction | If | While | For | EachLane


@dataclass(eq=False)
class Function:
    name: str
    exported: bool
    type: Type
    parameters: list[Operand]
    body: list[Statement] = field(default_factory=list)
    stack: dict[str, tuple[Type, int]] = field(default_factory=dict)  # each allocation's type and count


def walk(statements: list[Statement]) -> Iterator[Statement]:
    for statement in statements:
        yield statement
        if not isinstance(statement, Instruction):
            yield from walk([*getattr(statement, "test", ()), *statement.body])


def operands_of(statement: Statement) -> list[Operand]:
    if isinstance(statement, Instruction):
        return statement.operands
    if isinstance(statement, EachLane):
        return []
    return statement.bounds if isinstance(statement, For) else [statement.condition]


def parsed(source: str) -> tuple[dict[str, bytes], list[Function]]:
    """A module's constants, and its functions, each of which comes after those that it calls."""
    constants, functions, lines = {}, [], (line.strip() for line in source.splitlines())
    for line in lines:
        if found := _CONSTANT.match(line):
            constants[found[1]] = bytes.fromhex(found[2].replace("\\", ""))
        elif found := _HEAD.match(line):
            function = Function(found[3], not found[1], _type(found[2]), _operands(found[4]))
            function.body = _block(lines, function, end="}")
            functions.append(function)
        elif line and not line.startswith(("target ", "declare ")):
            raise NotImplementedError(f"the C printer does not know {line:.200}")
    return constants, functions


def _block(lines: Iterator[str], function: Function, end: str) -> list[Statement]:
    """The statements up to the line `end`."""
    statements: list[Statement] = []
    test_start = None  # of the loop whose condition is being computed
    for line in lines:
        if line == end:
            break
        if line.startswith("br i1"):
            condition, body = _operands(line)[0], _block(lines, function, end=line.rpartition("%")[2] + ":")
            if test_start is None:
                statements.append(If(condition, body))
            else:
                statements[test_start:], test_start = [While(statements[test_start:], condition, body)], None
        elif line.startswith("test"):
            test_start = len(statements)
        elif found := re.fullmatch(rf"(%\w+) = alloca ({_TYPE}), i32 (\d+)", line):
            function.stack[found[1]] = _type(found[2]), int(found[3])
        elif not line.startswith("br label") and not line.endswith(":") and line != "ret void":
            statements.append(_instruction(_FLAGS.sub("", line)))
    return statements


def _instruction(line: str) -> Instruction:
    result, _, text = line.rpartition(" = ")
    operation, _, rest = text.partition(" ")
    if operation == "call":
        returned, function, arguments = re.split(r" (@[\w.]+)\(", rest, maxsplit=1)
        return Instruction(function, _type(returned), _operands(arguments), result)
    if compares := operation in ("icmp", "fcmp"):
        operation, _, rest = rest.partition(" ")
    first, *others = operands = _operands(rest)
    if compares or operation in BINARY:
        operands = _operands(_typed_twice(rest))
        return Instruction(operation, Type("i1", first.type.lanes) if compares else first.type, operands, result)
    match operation:
        case "load":
            return Instruction(operation, _type(rest.partition(",")[0]), operands, result)
        case "getelementptr":
            return Instruction(operation, first.type, operands, result, rest.partition(",")[0])
        case "select":
            return Instruction(operation, others[0].type, operands, result)
        case "shufflevector":
            return Instruction(operation, Type(first.type.element, others[1].type.lanes), operands, result)
        case "extractelement":
            return Instruction(operation, Type(first.type.element), operands, result)
        case "insertelement" | "store" | "fneg" | "ret":
            return Instruction(operation, first.type, operands, result)
    if operation in CASTS:
        return Instruction(operation, _type(rest.rpartition(" to ")[2]), operands, result)
    raise NotImplementedError(f"the C printer does not know {line:.200}")


def _typed_twice(text: str) -> str:
    """A binary instruction names the type of its first operand only."""
    first = _OPERAND.match(text)
    assert first
    return f"{first[0]}, {first[1]} {text[first.end() + 2 :]}"


def _operands(text: str) -> list[Operand]:
    return [
        Operand(_type(kind), name.split()[-1][:-1] if name.startswith("splat") else name)
        for kind, name in _OPERAND.findall(text)
    ]


def _type(text: str) -> Type:
    lanes, _, element = text.strip("<>").rpartition(" x ")
    return Type(element, int(lanes or 0))


def listed(operand: Operand) -> list[str]:
    """The lanes of a constant vector."""
    if operand.name.startswith("<"):
        return [each.split()[1] for each in operand.name[1:-1].split(", ")]
    return [operand.name] * operand.type.lanes
