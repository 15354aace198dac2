"""Types, numbers and single operations in C, free of undefined behaviour whatever the sizes of `int` and pointers.

An i32 is a `uint32_t`, whose arithmetic wraps as LLVM's does. An i64 is an index, which never overflows.
"""

import math
import re
import struct

import numpy as np

from grukit.cpu.codegen.c_printer.parsing import Instruction

TYPES = {"i1": "int", "i8": "int8_t", "i16": "int16_t", "i32": "uint32_t", "i64": "Index", "float": "float"}
TYPES |= {"ptr": "char *", "void": "void"}
_SYMBOLS = {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|", "xor": "^", "shl": "<<", "eq": "==", "ne": "!="}
_SYMBOLS |= {"fadd": "+", "fsub": "-", "fmul": "*", "fdiv": "/", "udiv": "/", "urem": "%"}
_SYMBOLS |= {"olt": "<", "ole": "<=", "ogt": ">", "oge": ">=", "oeq": "==", "une": "!="}
_SIGNED_SYMBOLS = {"slt": "<", "sle": "<=", "sgt": ">", "sge": ">=", "ashr": ">>"}

PRELUDE = """\
#include <float.h>
#include <stddef.h>
#include <stdint.h>

#if defined(__BYTE_ORDER__) && __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "The weights are laid out for a little-endian processor."
#endif
#if defined(FLT_EVAL_METHOD) && (FLT_EVAL_METHOD == 1 || FLT_EVAL_METHOD == 2)
#error "The activations need floats to be rounded as floats. On 32-bit x86, compile with -msse2 -mfpmath=sse."
#endif

/* The code relies on NaN, on infinity and on the order of additions, which -ffast-math and /fp:fast give up. */
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wunknown-pragmas"
#if defined(__FINITE_MATH_ONLY__) && __FINITE_MATH_ONLY__
#pragma clang diagnostic error "-Wignored-pragmas"
#else
#pragma clang diagnostic ignored "-Wignored-pragmas"
#endif
#pragma float_control(precise, on) /* If clang stops here, compile this file without -ffast-math or -Ofast. */
#elif defined(__GNUC__)
#pragma GCC optimize("no-unsafe-math-optimizations", "no-finite-math-only", "no-trapping-math", "tree-vectorize")
#elif defined(_MSC_VER)
#pragma float_control(precise, on)
#endif

/* The same words hold floats, integers and narrower weights. GCC's memcpy would not know that they are aligned. */
#if defined(__GNUC__)
#define HELPER static inline __attribute__((always_inline))
#define COPY(Type, to, from) \\
  { typedef Type __attribute__((may_alias)) Any; *(Any *)(void *)(to) = *(const Any *)(const void *)(from); }
#else
#include <string.h>
#define HELPER static inline
#define COPY(Type, to, from) memcpy(to, from, sizeof(Type));
#endif

/* The turns of such a loop are independent, so a compiler may take them together in vector instructions. */
#if defined(__clang__)
#pragma clang diagnostic ignored "-Wpass-failed"
#define EACH_LANE(count) _Pragma("clang loop vectorize(assume_safety)") for (Index lane = 0; lane < count; lane++)
#elif defined(__GNUC__) && __GNUC__ >= 8 /* Unrolled, they are slower, and GCC 12 gets their integer maxima wrong. */
#define EACH_LANE(count) _Pragma("GCC unroll 1") for (Index lane = 0; lane < count; lane++)
#else
#define EACH_LANE(count) for (Index lane = 0; lane < count; lane++)
#endif

#if PTRDIFF_MAX > INT32_MAX
typedef int64_t Index;
typedef uint64_t Count;
#else
typedef int32_t Index;
typedef uint32_t Count;
#endif
"""


def helpers(code: str) -> str:
    """The definitions of the small functions that `code` calls."""
    lines = []
    for action, element in sorted(set(re.findall(r"\b(load|store|as)_(\w+)\(", code))):
        kind = "int64_t" if element == "i64" else TYPES[element]
        if action == "load":
            text = f"{kind} load_{element}(const char *at) {{ {kind} a; COPY({kind}, &a, at)"
        elif action == "store":
            text = f"void store_{element}(char *at, {kind} a) {{ COPY({kind}, at, &a)"
        else:
            other = "float" if element == "i32" else "uint32_t"
            text = f"{kind} as_{element}({other} bits) {{ {kind} a; COPY({kind}, &a, &bits)"
        lines.append(f"HELPER {text}{' return a;' * (action != 'store')} }}\n")
    return "".join(lines)


def declared(element: str, name: str, constant: bool = False) -> str:
    if element == "ptr":
        return f"char *{'const ' * constant}{name}"
    return f"{'const ' * constant}{TYPES[element]} {name}"


def number(element: str, text: str) -> str:
    if text == "null":
        return "NULL"
    if element != "float":
        return f"UINT32_C({int(text) % 2**32})" if element == "i32" else text
    (value,) = struct.unpack(">d", bytes.fromhex(text[2:]))
    if not math.isfinite(value):
        return f"as_float(UINT32_C({np.float32(value).view(np.uint32):#x}))"
    return f"{np.float32(value)!s}f"


def enclosed(text: str) -> str:
    """In parentheses, unless it is a name, a number, a call or an element."""
    outer = text
    while (inner := re.sub(r"\([^()]*\)|\[[^\[\]]*\]", "@", outer)) != outer:
        outer = inner
    return text if re.fullmatch(r"@?[\w.]+@?", outer) else f"({text})"


def signed(element: str, text: str) -> str:
    return f"(int32_t){enclosed(text)}" if element == "i32" else enclosed(text)


def expression(instruction: Instruction, operands: list[str]) -> str:
    """One lane of an instruction that only computes."""
    operation, given, element = instruction.operation, instruction.operands[0].type.element, instruction.type.element
    a, *others = map(enclosed, operands)
    if operation in ("oeq", "ole", "oge", "une") and a == others[0]:  # clang's -ffast-math assumes that there is no NaN
        return f"(as_i32({a}) & UINT32_C(0x7fffffff)) {'>' if operation == 'une' else '<='} UINT32_C(0x7f800000)"
    if operation in ("udiv", "urem") and given == "i64":
        return f"(Index)((Count){a} {_SYMBOLS[operation]} (Count){others[0]})"
    if operation in _SYMBOLS or operation in _SIGNED_SYMBOLS:
        if operation in _SIGNED_SYMBOLS:
            text = f"{signed(given, a)} {_SIGNED_SYMBOLS[operation]} {signed(given, others[0])}"
        else:
            text = f"{a} {_SYMBOLS[operation]} {others[0]}"
        return f"({TYPES[element]})({text})" if element in ("i8", "i16") or operation == "ashr" else text
    if operation.startswith("@llvm.fmuladd."):
        return f"{a} * {others[0]} + {others[1]}"
    match operation:
        case "select":
            text = f"{a} ? {others[0]} : {others[1]}"
            return f"(Index)({text})" if element == "i64" else text  # two numbers alone would make an int
        case "fneg":
            return f"-{a}"
        case "bitcast" if instruction.type.lanes == instruction.operands[0].type.lanes:
            return operands[0] if element == given else f"as_{element}({operands[0]})"
        case "sext" | "trunc" | "sitofp":
            return f"({TYPES[element]}){signed(given, a)}"
        case "fptosi":
            return f"({TYPES[element]})(int32_t){a}"
    raise NotImplementedError(f"the C printer does not know {operation} of {instruction.operands[0].type}")


def words(name: str, data: bytes) -> str:
    """A constant array, which a microcontroller's linker leaves in flash."""
    digits = np.frombuffer(data or bytes(4), "<u4").astype(">u4").tobytes()
    lines = (digits[start : start + 40].hex(" ", 4).replace(" ", ",0x") for start in range(0, len(digits), 40))
    body = "".join(f"0x{line},\n" for line in lines)
    return f"static const uint32_t {name}[{len(digits) // 4}] = {{\n{body}}};\n"
