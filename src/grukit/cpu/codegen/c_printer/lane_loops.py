"""Groups vector instructions into loops over their lanes.

Such a loop has a fixed length, and writes either arrays of its own or memory, but never both reads and writes memory.
So a compiler can make vector instructions of it again without knowing anything about the pointers.
"""

from collections.abc import Collection
from dataclasses import replace

from grukit.cpu.codegen.c_printer.parsing import EachLane, Instruction, Statement, While
from grukit.cpu.codegen.c_printer.simplifying import is_call


def grouped(statements: list[Statement], variables: Collection[str]) -> list[Statement]:
    result: list[Statement] = []
    loop: EachLane | None = None  # the last of `result`, while it can take more
    made: set[str] = set()  # its values
    for statement in statements:
        if not isinstance(statement, Instruction):
            result.append(replace(statement, body=grouped(statement.body, variables)))
            if isinstance(result[-1], While):
                result[-1].test = grouped(result[-1].test, variables)
            loop = None
            continue
        operation, lanes = statement.operation, statement.type.lanes
        writes_memory = operation == "store" and statement.operands[1].name not in variables
        if lanes and operation not in ("shufflevector", "ret") and not is_call(statement):
            if loop is None or loop.lanes != lanes or writes_memory:
                result.append(loop := EachLane(lanes, []))
                made = set()
            loop.body.append(statement)
            made.add(statement.result)
            loop = None if writes_memory else loop
        elif loop and statement.result and not is_call(statement) and made.isdisjoint(_names(statement)):
            result.insert(-1, statement)  # an address or a scalar, which can as well come before the loop
        else:
            result.append(statement)
            loop = None
    return result


def _names(instruction: Instruction) -> list[str]:
    return [each.name for each in instruction.operands]
