"""Writes a module's constants and functions as C."""

from collections import Counter
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import pairwise
from typing import NamedTuple

from grukit.cpu.codegen.c_printer import spelling
from grukit.cpu.codegen.c_printer.lane_loops import grouped
from grukit.cpu.codegen.c_printer.parsing import (
    EachLane,
    For,
    Function,
    If,
    Instruction,
    Operand,
    Statement,
    While,
    listed,
    operands_of,
    parsed,
    walk,
)
from grukit.cpu.codegen.c_printer.simplifying import is_call, is_number, simplify
from grukit.cpu.codegen.c_printer.spelling import declared, enclosed
from grukit.cpu.codegen.ir import BYTES, Type

LONGEST_EXPRESSION = 60  # characters. A longer one gets a name
LANE = "lane"


def c_source(source: str, renamed: Mapping[str, str]) -> str:
    """All functions are static, and take `char *` for each pointer. The exported ones get the names in `renamed`."""
    constants, functions = parsed(source)
    names = {each.name: renamed.get(each.name, each.name.replace(".", "_")) for each in functions}
    needed, texts = {each.name for each in functions if each.exported}, []
    for function in reversed(functions):
        if function.name in needed:
            texts.append(_FunctionPrinter(function, names).text())
            needed |= {each.operation[1:] for each in walk(function.body) if isinstance(each, Instruction)}
    code = "\n".join(reversed(texts))
    arrays = [spelling.words(name, data) for name, data in constants.items() if f"(char *){name}" in code]
    return "\n".join([spelling.PRELUDE, spelling.helpers(code), *arrays, code])


class _Address(NamedTuple):
    """It becomes a pointer only where it is used, because on the way there it may lie outside its array."""

    base: str
    terms: tuple[str, ...] = ()
    constant: int = 0

    def moved(self, size: int, count: str) -> "_Address":
        if count.lstrip("-").isdecimal():
            return self._replace(constant=self.constant + size * int(count))
        return self._replace(terms=(*self.terms, count if size == 1 else f"{size} * {count}"))

    def __str__(self) -> str:
        offset = " + ".join([*self.terms, *[str(self.constant)] * bool(self.constant)]).replace("+ -", "- ")
        return f"{self.base} + {enclosed(offset)}" if offset else self.base


class _Lanes(NamedTuple):
    """A vector as evenly spaced elements of an array."""

    array: str
    start: int = 0
    step: int = 1

    def at(self, lane: int | str) -> str:
        if isinstance(lane, int) or not self.step:
            return f"{self.array}[{self.start + (self.step and self.step * int(lane))}]"
        return f"{self.array}[{f'{self.start} + ' * bool(self.start)}{f'{self.step} * ' * (self.step != 1)}{lane}]"


class _FunctionPrinter:
    """A value that is used once is written where it is used. Any other gets a name."""

    def __init__(self, function: Function, names: Mapping[str, str]) -> None:
        self._function, self._names, self._variables = function, names, simplify(function)
        function.body = grouped(function.body, self._variables)
        statements = list(walk(function.body))
        self._uses = Counter(each.name for statement in statements for each in operands_of(statement))
        self._named = {each.name for statement in statements for each in _needing_names(statement)}
        self._lines: list[str] = []
        self._depth = 1
        self._scalars: dict[str, str] = {}  # and the values of the current lane
        self._vectors: dict[str, _Lanes] = {}
        self._addresses: dict[str, _Address] = {}
        self._declared: set[str] = set()
        self._unread: dict[str, str] = {}  # the types of waiting expressions that read what a store may change

    def text(self) -> str:
        function, parameters = self._function, []
        for each in function.parameters:
            name = each.name[1:]
            parameters.append(declared(each.type.element, "*" * bool(each.type.lanes) + name, bool(each.type.lanes)))
            if each.type.lanes:
                self._vectors[each.name] = _Lanes(name)
            if not self._uses[each.name]:
                self._line(f"(void){name};")
        for name, (kind, count) in function.stack.items():
            if self._uses[name] and name not in self._variables:
                element = "int64_t" if kind.element == "i64" else spelling.TYPES[kind.element]
                self._line(f"{element} {name[1:]}[{count * max(kind.lanes, 1)}];")
                self._addresses[name] = _Address(f"(char *){name[1:]}")
        self._block(function.body)
        result = function.type.element
        if function.type.lanes:
            result, parameters = "void", [*parameters, declared(result, "*result")]
        head = declared(result, f"{self._names[function.name]}({', '.join(parameters) or 'void'})")
        return "\n".join([f"static {head} {{", *self._lines, "}\n"])

    def _line(self, text: str) -> None:
        self._lines.append("  " * self._depth + text)

    @contextmanager
    def _braces(self, head: str) -> Iterator[None]:
        self._read_now()
        self._line(f"{head} {{")
        self._depth += 1
        yield
        self._depth -= 1
        self._line("}")

    def _block(self, statements: list[Statement]) -> None:
        for statement in statements:
            match statement:
                case If(condition, body):
                    with self._braces(f"if ({self._value(condition)})"):
                        self._block(body)
                case For(index, bounds, body):
                    name, (start, stop, step) = index.name[1:], map(self._value, bounds)
                    head = f"{declared(index.type.element, name)} = {start}; {name} < {stop}; {name} += {step}"
                    with self._braces(f"for ({head})"):
                        self._block(body)
                case While(test, condition, body):
                    with self._braces("for (;;)"):
                        self._block(test)
                        self._line(f"if (!{enclosed(self._value(condition))}) break;")
                        self._block(body)
                case EachLane(lanes, body):
                    self._each_lane(lanes, [each for each in body if isinstance(each, Instruction)])
                case Instruction():
                    self._instruction(statement)

    def _each_lane(self, lanes: int, body: list[Instruction]) -> None:
        inner_uses = Counter(each.name for instruction in body for each in instruction.operands)
        lasting = [each for each in body if each.result and self._uses[each.result] > inner_uses[each.result]]
        for instruction in body:
            for operand in instruction.operands:
                if operand.name.startswith("<") and operand.name not in self._vectors:
                    self._array(operand.name, f"lanes{len(self._lines)}", operand.type, self._all_lanes(operand))
            if instruction.operation == "store" and (place := self._undeclared(instruction.operands[1])):
                self._line(f"{declared(instruction.type.element, place)}[{lanes}];")
        for instruction in lasting:
            self._line(f"{declared(instruction.type.element, instruction.result[1:])}[{lanes}];")
            self._vectors[instruction.result] = _Lanes(instruction.result[1:])
        with self._braces(f"EACH_LANE({lanes})"):
            for instruction in body:
                self._instruction(instruction)
        self._vectors = {name: each for name, each in self._vectors.items() if not name.startswith("<")}

    def _instruction(self, instruction: Instruction) -> None:
        operation, kind, operands = instruction.operation, instruction.type, instruction.operands
        if operation == "getelementptr":
            count = spelling.signed(operands[1].type.element, self._value(operands[1]))
            count = operands[1].name if is_number(operands[1]) else count
            self._addresses[instruction.result] = self._address(operands[0]).moved(BYTES[instruction.element], count)
        elif operation == "shufflevector":
            self._shuffle(instruction)
        elif operation == "extractelement":
            self._define(instruction, self._value(operands[0], int(operands[1].name)))
        elif operation == "load" and operands[0].name in self._variables:
            self._define(instruction, operands[0].name[1:] + f"[{LANE}]" * bool(kind.lanes), reads=True)
        elif operation == "load":
            text = f"load_{kind.element}({self._lane_address(operands[0], kind)})"
            self._define(instruction, "(Index)" * (kind.element == "i64") + text, reads=True)
        elif operation == "store":
            value, place = self._value(operands[0]), operands[1]
            self._read_now()
            if place.name not in self._variables:
                self._line(f"store_{kind.element}({self._lane_address(place, kind)}, {value});")
            elif name := self._undeclared(place):
                self._line(f"{declared(kind.element, name)} = {value};")
            else:
                self._line(f"{place.name[1:]}{f'[{LANE}]' * bool(kind.lanes)} = {value};")
        elif operation == "ret" and kind.lanes:
            with self._braces(f"EACH_LANE({kind.lanes})"):
                self._line(f"result[{LANE}] = {self._value(operands[0])};")
        elif operation == "ret":
            self._line(f"return {self._value(operands[0])};")
        elif is_call(instruction):
            self._call(instruction)
        else:
            reads = any(each.name in self._unread for each in operands)
            self._define(instruction, spelling.expression(instruction, list(map(self._value, operands))), reads)

    def _call(self, call: Instruction) -> None:
        """A vector goes in and out as an array."""
        arguments, name = [], call.result[1:]
        for each in call.operands:
            if not each.type.lanes:
                arguments.append(self._value(each))
            elif (lanes := self._vectors.get(each.name)) and lanes[1:] == (0, 1):
                arguments.append(lanes.array)
            else:
                arguments.append(f"lanes{len(self._lines)}")
                self._array("", arguments[-1], each.type, self._all_lanes(each))
        self._read_now()
        if call.type.lanes:
            self._line(f"{declared(call.type.element, name)}[{call.type.lanes}];")
            self._vectors[call.result] = _Lanes(name)
        text = f"{self._names[call.operation[1:]]}({', '.join(arguments + [name] * bool(call.type.lanes))});"
        keeps = self._uses[call.result] and not call.type.lanes
        self._line(f"{declared(call.type.element, name, constant=True)} = {text}" if keeps else text)

    def _shuffle(self, shuffle: Instruction) -> None:
        first, second, order = shuffle.operands
        picks = [divmod(int(each), first.type.lanes) for each in listed(order)]
        source = self._vectors.get(first.name) if not any(which for which, _ in picks) else None
        steps = {b - a for (_, a), (_, b) in pairwise(picks)} or {1}
        if source and len(steps) == 1:
            self._vectors[shuffle.result] = _Lanes(
                source.array, source.start + source.step * picks[0][1], source.step * steps.pop()
            )
        else:
            lanes = [self._value((first, second)[which], lane) for which, lane in picks]
            self._array(shuffle.result, shuffle.result[1:], shuffle.type, lanes)

    def _array(self, value: str, name: str, kind: Type, lanes: list[str]) -> None:
        self._line(f"{declared(kind.element, name, constant=True)}[{len(lanes)}] = {{{', '.join(lanes)}}};")
        self._vectors[value] = _Lanes(name)

    def _define(self, instruction: Instruction, text: str, reads: bool = False) -> None:
        name, element = instruction.result, instruction.type.element
        if name in self._vectors:
            self._line(f"{self._vectors[name].at(LANE)} = {text};")
        elif self._uses[name] > 1 or name in self._named or len(text) > LONGEST_EXPRESSION or element == "ptr":
            self._line(f"{declared(element, name[1:], constant=True)} = {text};")
        else:
            self._scalars[name] = text
            self._unread |= {name: element} if reads else {}

    def _read_now(self) -> None:
        """Give names to the waiting expressions that must not be moved past a store, or into a loop."""
        for name, element in self._unread.items():
            self._line(f"{declared(element, name[1:], constant=True)} = {self._scalars.pop(name)};")
        self._unread.clear()

    def _undeclared(self, place: Operand) -> str | None:
        """A variable is declared at its first store, so that its room on the stack is free again after its block."""
        if place.name not in self._variables or place.name in self._declared:
            return None
        self._declared.add(place.name)
        return place.name[1:]

    def _value(self, operand: Operand, lane: int | str = LANE) -> str:
        name, element = operand.name, operand.type.element
        if name in self._vectors:
            return self._vectors[name].at(lane)
        if element == "ptr" and name != "null":
            return str(self._address(operand))
        if name.startswith("%"):
            self._unread.pop(name, None)
            return self._scalars.get(name, name[1:])
        return spelling.number(element, listed(operand)[int(lane)] if name.startswith("<") else name)

    def _all_lanes(self, operand: Operand) -> list[str]:
        return [self._value(operand, lane) for lane in range(operand.type.lanes)]

    def _address(self, pointer: Operand) -> _Address:
        base = f"(char *){pointer.name[1:]}" if pointer.name.startswith("@") else pointer.name[1:]
        return self._addresses.get(pointer.name) or _Address(base)

    def _lane_address(self, pointer: Operand, kind: Type) -> str:
        return f"{self._address(pointer)}" + f" + {BYTES[kind.element]} * {LANE}" * bool(kind.lanes)


def _needing_names(statement: Statement) -> list[Operand]:
    """The operands that would be written several times, or that a compiler would compute behind a branch."""
    if isinstance(statement, For):
        return statement.bounds
    if not isinstance(statement, Instruction):
        return []
    if statement.operation == "select":
        return statement.operands[1:]
    joins_truths = statement.operation in ("and", "or") and statement.type.element == "i1"
    repeats = statement.operation in ("getelementptr", "shufflevector")
    return [each for each in statement.operands if joins_truths or repeats or (is_call(statement) and each.type.lanes)]
