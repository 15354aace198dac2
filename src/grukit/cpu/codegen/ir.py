"""LLVM IR as text, written through values with overloaded operators.

Python numbers stand for constants, so the same code works on what is known now and what is known only at run time.
"""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from grukit.cpu.codegen.target import Target

BYTES = {"i1": 1, "i8": 1, "i16": 2, "bfloat": 2, "i32": 4, "float": 4, "i64": 8, "double": 8}


class Type(NamedTuple):
    element: str
    lanes: int = 0  # 0: a scalar

    def __str__(self) -> str:
        return f"<{self.lanes} x {self.element}>" if self.lanes else self.element

    @property
    def is_float(self) -> bool:
        return self.element in ("float", "double")

    @property
    def suffix(self) -> str:
        """As in the name of an intrinsic."""
        element = {"float": "f32", "double": "f64"}.get(self.element, self.element)
        return f"v{self.lanes}{element}" if self.lanes else element


@dataclass
class Module:
    """While it is entered, everything that is emitted goes into it."""

    target: Target
    definitions: list[str] = field(default_factory=list)
    declarations: dict[str, str] = field(default_factory=dict)
    subroutines: dict[Any, tuple[str, Type | None]] = field(default_factory=dict)
    lines: list[str] = field(default_factory=list)  # of the function being written
    allocations: list[str] = field(default_factory=list)
    names: int = 0

    def __enter__(self) -> "Module":
        self._token = _module.set(self)
        return self

    def __exit__(self, *error: object) -> None:
        _module.reset(self._token)

    def __str__(self) -> str:
        return "\n".join([f'target triple = "{self.target.triple}"', *self.declarations.values(), *self.definitions])


_module: ContextVar[Module] = ContextVar("module")
module = _module.get


def index_type() -> Type:
    return Type(f"i{module().target.index_bits}")


def fresh_name(stem: str = "v") -> str:
    current = module()
    current.names += 1
    return f"{stem}{current.names}"


def statement(text: str) -> None:
    module().lines.append("  " + text)


def instruction(result: Type, text: str) -> "Value":
    name = "%" + fresh_name()
    statement(f"{name} = {text}")
    return Value(result, name)


def _operator(on_integers: str, on_floats: str = "", reflected: bool = False) -> Callable[["Value", Any], "Value"]:
    def apply(self: "Value", other: Any) -> "Value":
        a, b = alike(other, self) if reflected else alike(self, other)
        op = on_floats if a.type.is_float else on_integers
        return instruction(a.type._replace(element="i1") if "cmp" in op else a.type, f"{op} {a}, {b.name}")

    return apply


class Value:
    """A scalar or vector. Integers are signed; a scalar beside a vector is broadcast."""

    def __init__(self, type: Type, name: str) -> None:
        self.type, self.name = type, name

    def __str__(self) -> str:
        return f"{self.type} {self.name}"

    def like(self, name: str) -> Any:
        """Another value of the same type."""
        return Value(self.type, name)

    def __bool__(self) -> bool:
        raise TypeError("this value is only known at run time: use `when` or `select`")

    __add__ = __radd__ = _operator("add", "fadd contract")
    __mul__ = __rmul__ = _operator("mul", "fmul contract")
    __sub__, __rsub__ = _operator("sub", "fsub contract"), _operator("sub", "fsub contract", reflected=True)
    __truediv__, __rtruediv__ = _operator("", "fdiv"), _operator("", "fdiv", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("udiv"), _operator("udiv", reflected=True)  # of counts, never negative
    __mod__ = _operator("urem")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = _operator("xor")
    __lshift__, __rshift__ = _operator("shl"), _operator("ashr")
    __lt__, __le__ = _operator("icmp slt", "fcmp olt"), _operator("icmp sle", "fcmp ole")
    __gt__, __ge__ = _operator("icmp sgt", "fcmp ogt"), _operator("icmp sge", "fcmp oge")
    __eq__: Any = _operator("icmp eq", "fcmp oeq")
    __ne__: Any = _operator("icmp ne", "fcmp une")

    def __neg__(self) -> "Value":
        return instruction(self.type, f"fneg {self}") if self.type.is_float else 0 - self

    def to(self, element: str) -> "Value":
        """Converted by value; a truth value becomes 0 or 1."""
        result = self.type._replace(element=element)
        if result == self.type:
            return self
        if self.type.element == "i1":
            return select(self, constant(result, 1), 0)
        if self.type.is_float and result.is_float:
            op = "fpext" if element == "double" else "fptrunc"
        elif self.type.is_float or result.is_float:
            op = "fptosi" if self.type.is_float else "sitofp"
        else:
            op = "sext" if BYTES[element] > BYTES[self.type.element] else "trunc"
        return instruction(result, f"{op} {self} to {result}")

    def bits_as(self, element: str) -> "Value":
        result = Type(element, self.type.lanes * BYTES[self.type.element] // BYTES[element])
        return instruction(result, f"bitcast {self} to {result}")

    def shuffled(self, order: Iterable[int], other: "Value | None" = None) -> "Value":
        """The lanes `order` of this vector followed by `other`, or by zeros."""
        picked = constant(Type("i32"), list(order))
        second = constant(self.type, 0) if other is None else other
        return instruction(Type(self.type.element, picked.type.lanes), f"shufflevector {self}, {second}, {picked}")

    def resized(self, lanes: int) -> "Value":
        """A scalar broadcast, or a vector cut short or filled up with zeros."""
        if lanes == self.type.lanes:
            return self
        if self.type.lanes:
            return self.shuffled(min(lane, self.type.lanes) for lane in range(lanes))
        single = Type(self.type.element, 1)
        return instruction(single, f"insertelement {single} poison, {self}, i32 0").shuffled([0] * lanes)

    def first_lane(self) -> "Value":
        return instruction(Type(self.type.element), f"extractelement {self}, i32 0")


Index = Any  # an int, or an integer Value
Truth = Any  # a bool, or a Value of i1


def constant(type: Type, number: float | Sequence[float]) -> Value:
    def spelled(each: float) -> str:
        if not type.is_float:
            return str(int(each))
        rounded = struct.unpack("f", struct.pack("f", each))[0] if type.element == "float" else each
        return "0x" + struct.pack(">d", rounded).hex()

    if isinstance(number, Sequence):
        listed = ", ".join(f"{type.element} {spelled(each)}" for each in number)
        return Value(Type(type.element, len(number)), f"<{listed}>")
    return Value(type, f"splat ({type.element} {spelled(number)})" if type.lanes else spelled(number))


def alike(*operands: Any, lanes: int = 0) -> list[Value]:
    """Numbers and values brought to one type; numbers alone become indices."""
    types = [each.type for each in operands if isinstance(each, Value)] or [index_type()]
    common = Type(types[0].element, max(lanes, *(each.lanes for each in types)))
    return [each.resized(common.lanes) if isinstance(each, Value) else constant(common, each) for each in operands]


def as_value(operand: Index) -> Value:
    return constant(Type("i1"), operand) if isinstance(operand, bool) else alike(operand)[0]


def select(condition: Truth, a: Any, b: Any) -> Any:
    if not isinstance(condition, Value):
        return a if condition else b
    a, b = alike(a, b, lanes=condition.type.lanes)
    return instruction(a.type, f"select {condition}, {a}, {b}")


def smaller(a: Any, b: Any) -> Any:
    """A NaN in `a` is passed on, here and in `larger`."""
    return select(b < a, b, a)


def larger(a: Any, b: Any) -> Any:
    return select(b > a, b, a)


def ceiling(count: Index, size: Index) -> Index:
    """How many pieces of `size` cover `count`."""
    return (count + (size - 1)) // size


def external(name: str, result: Type | None, *arguments: Value) -> Any:
    """Call an intrinsic, or a function of the C library."""
    types = ", ".join(str(each.type) for each in arguments)
    module().declarations[name] = f"declare {result or 'void'} @{name}({types})"
    return call("@" + name, result, *arguments)


def call(function: str, result: Type | None, *arguments: Value) -> Any:
    text = f"call {result or 'void'} {function}({', '.join(map(str, arguments))})"
    return instruction(result, text) if result else statement(text)


def fused(a: Any, b: Any, c: Any) -> Value:
    """a * b + c, in one instruction where the target has it."""
    operands = alike(a, b, c)
    return external(f"llvm.fmuladd.{operands[0].type.suffix}", operands[0].type, *operands)


def in_registers(values: Sequence[Value], registers: Sequence[str] = ()) -> list[Any]:
    """The same values, which LLVM no longer sees through. They pass through these registers, or any general ones."""
    if len(values) < 2 or not module().target.architecture.startswith(("thumb", "riscv")):
        return list(values)
    constraints = [f"={each}" for each in registers or ["r"] * len(values)] + list(map(str, range(len(values))))
    group = Type("{" + ", ".join(str(each.type) for each in values) + "}")
    passed = call(f'asm "", "{",".join(constraints)}"', group, *values)  # an instruction of no bytes
    return [
        each.like(instruction(each.type, f"extractvalue {passed}, {index}").name) for index, each in enumerate(values)
    ]


class Pointer(Value):
    def __init__(self, element: str, name: str) -> None:
        super().__init__(Type("ptr"), name)
        self.element = element

    def __add__(self, offset: Index) -> "Pointer":
        if isinstance(offset, int) and not offset:
            return self
        moved = instruction(self.type, f"getelementptr {self.element}, {self}, {as_value(offset)}")
        return Pointer(self.element, moved.name)

    def like(self, name: str) -> "Pointer":
        return Pointer(self.element, name)

    def to(self, element: str) -> "Pointer":
        return Pointer(element, self.name)

    def load(self, lanes: int = 0) -> Value:
        """Touches exactly `lanes` elements, whatever their number."""
        loaded = Type(self.element, lanes)
        return instruction(loaded, f"load {loaded}, {self}, align {BYTES.get(self.element, 4)}")

    def store(self, value: Any) -> None:
        value = value if isinstance(value, Value) else constant(Type(self.element), value)
        statement(f"store {value}, {self}, align {BYTES.get(self.element, 4)}")

    def __getitem__(self, offset: Index) -> Value:
        return (self + offset).load()

    def __setitem__(self, offset: Index, value: Any) -> None:
        (self + offset).store(value)

    def follow(self, element: str) -> "Pointer":
        """The pointer that is stored here."""
        return Pointer(element, self.to("ptr").load().name)

    def aligned(self, size: int) -> "Pointer":
        """The first address from here on that is a multiple of `size` bytes, a power of two."""
        address = instruction(index_type(), f"ptrtoint {self} to {index_type()}")
        return (self.to("i8") + (-address & (size - 1))).to(self.element)

    def is_given(self) -> Value:
        return instruction(Type("i1"), f"icmp ne {self}, null")


def on_stack(type: Type, count: int = 1) -> Pointer:
    name = "%" + fresh_name("local")
    module().allocations.append(f"  {name} = alloca {type}, i32 {count}")
    return Pointer(type.element, name)


class Variable:
    """A value that loops and branches change. LLVM keeps it in a register."""

    def __init__(self, initial: Any) -> None:
        initial = initial if isinstance(initial, Value) else as_value(initial)
        self._initial, self._place = initial, on_stack(initial.type)
        self.value = initial

    @property
    def value(self) -> Any:
        return self._initial.like(self._place.load(self._initial.type.lanes).name)

    @value.setter
    def value(self, new: Any) -> None:
        self._place.store(new)


@contextmanager
def _branch(condition: Truth, again: str | None = None) -> Iterator[None]:
    body, after = fresh_name("body"), fresh_name("after")
    statement(f"br {as_value(condition)}, label %{body}, label %{after}\n{body}:")
    yield
    statement(f"br label %{again or after}\n{after}:")


def when(condition: Truth) -> Any:
    return _branch(condition)


def return_if(condition: Truth, result: Value) -> None:
    with when(condition):
        statement(f"ret {result}\n{fresh_name('unreachable')}:")


@contextmanager
def repeat_while(condition: Callable[[], Truth]) -> Iterator[None]:
    test = fresh_name("test")
    statement(f"br label %{test}\n{test}:")
    with _branch(condition(), again=test):
        yield


@contextmanager
def loop(start: Index, stop: Index, step: Index = 1) -> Iterator[Index]:
    """As `for index in range(start, stop, step)`, with a positive step."""
    if all(isinstance(each, int) for each in (start, stop, step)) and start < stop <= start + step:
        yield start
        return
    counter = Variable(start)
    with repeat_while(lambda: counter.value < stop):
        index = counter.value
        yield index
        counter.value = index + step


def _define(name: str, types: Sequence[Any], body: Callable[..., Any], linkage: str) -> Type | None:
    current = module()
    outer = current.lines, current.allocations
    current.lines, current.allocations = [], []
    parameters = [
        Pointer(each, f"%argument{index}") if isinstance(each, str) else Value(each, f"%argument{index}")
        for index, each in enumerate(types)
    ]
    result = body(*parameters)
    statement(f"ret {'void' if result is None else result}")
    returned = None if result is None else result.type
    # Only with a frame pointer does LLVM align the stack for the wide vectors that it spills.
    own = "optsize" if current.target.compact else '"frame-pointer"="all" "min-legal-vector-width"="512"'
    attributes = f'noinline nounwind "no-builtins" {own}'
    head = f"define {linkage} {returned or 'void'} @{name}({', '.join(map(str, parameters))}) {attributes} {{"
    current.definitions.append("\n".join([head, *current.allocations, *current.lines, "}\n"]))
    current.lines, current.allocations = outer
    return returned


def define(name: str, types: Sequence[Type | str], body: Callable[..., Any], exported: bool = True) -> Pointer:
    """A function with a fixed name. A string among `types` is a pointer to such elements."""
    _define(name, types, body, "" if exported else "internal")
    return Pointer("i8", "@" + name)


def subroutine(body: Callable[..., Any]) -> Callable[..., Any]:
    """Emit calls of a function that is generated once for each combination of the arguments that are not Values."""

    def emit_call(*arguments: Any) -> Any:
        passed = [each for each in arguments if isinstance(each, Value)]
        types = tuple(each.element if isinstance(each, Pointer) else each.type for each in passed)
        key = (body, types, tuple(Value if isinstance(each, Value) else each for each in arguments))

        def specialised(*parameters: Value) -> Any:
            remaining = iter(parameters)
            return body(*(next(remaining) if isinstance(each, Value) else each for each in arguments))

        known = module().subroutines
        if key not in known:
            name = fresh_name(body.__name__.lstrip("_") + ".")
            known[key] = name, _define(name, types, specialised, "internal")
        return call("@" + known[key][0], known[key][1], *passed)

    return emit_call
