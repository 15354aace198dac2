"""Finds counted loops, folds constants and drops dead code, of which a C compiler would otherwise warn."""

import operator
from collections import defaultdict
from collections.abc import Callable, Collection
from dataclasses import replace

from grukit.cpu.codegen.c_printer.parsing import (
    For,
    Function,
    If,
    Instruction,
    Operand,
    Statement,
    While,
    listed,
    operands_of,
    walk,
)

_ON_NUMBERS: dict[str, Callable[..., int]] = {
    **{"add": operator.add, "sub": operator.sub, "mul": operator.mul, "and": operator.and_, "or": operator.or_},
    **{"slt": operator.lt, "sle": operator.le, "sgt": operator.gt, "sge": operator.ge},
    **{"eq": operator.eq, "ne": operator.ne, "udiv": operator.floordiv, "urem": operator.mod},
    **{"shl": operator.lshift, "ashr": operator.rshift, "sext": int},
}
_NEUTRAL = {"add": "0", "sub": "0", "or": "0", "mul": "1", "udiv": "1"}  # as the second operand
_COMMUTING = ("add", "or", "mul", "and")
_COMPARISONS = ("slt", "sle", "sgt", "sge", "eq", "ne")


def simplify(function: Function) -> set[str]:
    """Return its variables: the places on its stack that are only ever loaded and stored whole."""
    function.body = _folded(function.body, {})
    variables = {name for name, (_, count) in function.stack.items() if count == 1}
    for statement in walk(function.body):
        whole = isinstance(statement, Instruction) and statement.operation in ("load", "store")
        variables -= {each.name for each in operands_of(statement)[: -1 if whole else None]}
    function.body = _kept(function.body, _live(function.body, variables))
    return variables


def is_number(operand: Operand) -> bool:
    return operand.name.lstrip("-").isdecimal()


def _folded(statements: list[Statement], names: dict[str, str]) -> list[Statement]:
    """`names` holds the simpler name of each value that has one."""

    def renamed(operand: Operand) -> Operand:
        return Operand(operand.type, names.get(operand.name, operand.name))

    result: list[Statement] = []
    for before, statement in zip([None, *statements], statements, strict=False):
        if isinstance(statement, Instruction):
            statement.operands = list(map(renamed, statement.operands))
            broadcasts = isinstance(before, Instruction) and before.operation == "insertelement"
            if (same := _equivalent(statement, broadcasts)) is not None:
                names[statement.result] = same
            else:
                result.append(_without_unpicked(statement) if statement.operation == "shufflevector" else statement)
        elif isinstance(statement, If):
            if (condition := renamed(statement.condition)).name != "0":
                body = _folded(statement.body, names)
                result += body if is_number(condition) else [If(condition, body)]
        elif isinstance(statement, While) and result and (loop := _counted(result[-1], statement)):
            result.pop()
            loop.bounds = list(map(renamed, loop.bounds))
            turns = range(*(int(each.name) for each in loop.bounds)) if all(map(is_number, loop.bounds)) else None
            if turns is None or len(turns) > 1:
                result.append(replace(loop, body=_folded(loop.body, names)))
            elif turns:
                names[loop.index.name] = str(turns[0])
                result += _folded(loop.body, names)
        elif isinstance(statement, While):
            test = _folded(statement.test, names)
            result.append(While(test, renamed(statement.condition), _folded(statement.body, names)))
    return result


def _without_unpicked(shuffle: Instruction) -> Instruction:
    """A vector of which a shuffle takes no lane need not be computed."""
    *vectors, order = shuffle.operands
    picked = {int(each) // vectors[0].type.lanes for each in listed(order)}
    vectors = [each if index in picked else Operand(each.type, "poison") for index, each in enumerate(vectors)]
    return replace(shuffle, operands=[*vectors, order])


def _counted(before: Statement, loop: While) -> For | None:
    """The loop as `ir.loop` was given it, if it came from there."""
    match before, loop.test, loop.body:
        case (
            Instruction("store", _, [start, counter]),
            [Instruction("load", _, [tested]), Instruction("slt", _, [_, stop])],
            [
                Instruction("load", _, [read], name),
                *body,
                Instruction("add", _, [index, step], following),
                Instruction("store", _, [stored, written]),
            ],
        ) if counter == tested == read == written and (index.name, stored.name) == (name, following):
            return For(index, [start, stop, step], body)
    return None


def _equivalent(instruction: Instruction, broadcasts: bool) -> str | None:
    """The name of a number or an earlier value that it equals."""
    operation, operands = instruction.operation, instruction.operands
    names = [each.name for each in operands]
    if operation == "insertelement":  # which only starts a broadcast
        return names[1]
    if operation == "shufflevector" and broadcasts:
        return names[0]
    if operation == "select":
        return names[2] if names[0] == "0" else names[1] if is_number(operands[0]) or names[1] == names[2] else None
    if operation not in _ON_NUMBERS:
        return None
    if all(map(is_number, operands)):
        return str(int(_ON_NUMBERS[operation](*map(int, names))))
    if operation in _COMPARISONS and names[0] == names[1]:
        return str(int(_ON_NUMBERS[operation](0, 0)))
    neutral = "1" if operation == "and" and instruction.type.element == "i1" else _NEUTRAL.get(operation)
    for other, known in [names, names[::-1]][: len(names) == 2 and 1 + (operation in _COMMUTING)]:
        if known == neutral:
            return other
        if known == "0" and operation in ("mul", "and"):
            return known
    return None


def _live(body: list[Statement], variables: Collection[str]) -> set[Statement]:
    """The statements that have an effect, those that they need, and the loops and branches around them all."""
    sources: dict[str, list[Statement]] = defaultdict(list)
    around: dict[Statement, Statement] = {}
    waiting: list[Statement] = []
    for statement in walk(body):
        if not isinstance(statement, Instruction):
            around |= dict.fromkeys([*getattr(statement, "test", ()), *statement.body], statement)
        elif statement.operation == "store" and statement.operands[1].name in variables:
            sources[statement.operands[1].name].append(statement)
        elif statement.operation in ("store", "ret") or is_call(statement):
            waiting.append(statement)
        else:
            sources[statement.result].append(statement)
    live: set[Statement] = set()
    while waiting:
        if (statement := waiting.pop()) not in live:
            live.add(statement)
            waiting += [source for each in operands_of(statement) for source in sources.pop(each.name, ())]
            waiting += [around[statement]] if statement in around else []
    return live


def is_call(instruction: Instruction) -> bool:
    return instruction.operation.startswith("@") and not instruction.operation.startswith("@llvm.")


def _kept(statements: list[Statement], live: set[Statement]) -> list[Statement]:
    kept = [each for each in statements if each in live]
    for statement in kept:
        if isinstance(statement, While):
            statement.test = _kept(statement.test, live)
        if not isinstance(statement, Instruction):
            statement.body = _kept(statement.body, live)
    return kept
