"""Atomic operations on 64-bit words, and the pause of a thread that spins on one."""

from grukit.cpu.codegen.ir import (
    Index,
    Pointer,
    Type,
    Value,
    as_value,
    constant,
    external,
    instruction,
    module,
    statement,
    when,
)

SPINS_BEFORE_YIELDING = 2000

_WORD = Type("i64")


def load_acquire(word: Pointer) -> Value:
    return instruction(_WORD, f"load atomic i64, {word} acquire, align 8")


def store_release(word: Pointer, value: Index) -> None:
    statement(f"store atomic {as_value(value)}, {word} release, align 8")


def compare_and_swap(word: Pointer, expected: Index, new: Index) -> Value:
    """Store `new` if the word holds `expected`, and return whether it did."""
    text = f"cmpxchg {word}, {as_value(expected)}, {as_value(new)} acq_rel acquire"
    return instruction(Type("i1"), f"extractvalue {instruction(Type('{i64, i1}'), text)}, 1")


def read_modify_write(operation: str, word: Pointer, value: Index) -> Value:
    """Apply LLVM's `add` or `xchg` to the word, and return what it held before."""
    return instruction(_WORD, f"atomicrmw {operation} {word}, {as_value(value)} acq_rel")


def pause(spins: Value) -> None:
    """One turn of a wait. After many, the thread yields: the one that it waits for may need this core."""
    target = module().target
    if target.architecture == "x86_64":
        external("llvm.x86.sse2.pause", None)
    elif target.architecture == "aarch64":
        external("llvm.aarch64.hint", None, constant(Type("i32"), 1))
    with when(spins > SPINS_BEFORE_YIELDING):
        external("SwitchToThread" if "windows" in target.triple else "sched_yield", Type("i32"))
