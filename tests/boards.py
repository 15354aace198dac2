"""Runs a compiled model on a bare Cortex-M board under QEMU, and measures its flash, RAM, stack and instructions."""

import re
import subprocess
from collections import Counter
from typing import NamedTuple

import numpy as np

PROGRAMS = ("arm-none-eabi-gcc", "arm-none-eabi-size", "qemu-system-arm")


class Board(NamedTuple):
    machine: str
    options: str  # of the C compiler
    flash: int = 0
    ram: int = 0x20000000
    ram_bytes: int = 2**19


BOARDS = {
    "cortex-m0": Board("microbit", "-mcpu=cortex-m0", ram_bytes=2**14),
    "cortex-m3": Board("mps2-an385", "-mcpu=cortex-m3"),
    "cortex-m4": Board("mps2-an386", "-mcpu=cortex-m4 -mfloat-abi=hard"),
    "cortex-m4-nofpu": Board("mps2-an386", "-mcpu=cortex-m4"),
    "cortex-m7": Board("mps2-an500", "-mcpu=cortex-m7 -mfloat-abi=hard -mfpu=fpv5-sp-d16"),
    "cortex-m33": Board("mps2-an505", "-mcpu=cortex-m33 -mfloat-abi=hard", 0x10000000, 0x38000000),
    "cortex-m55": Board("mps3-an547", "-mcpu=cortex-m55 -mfloat-abi=hard"),
}

# Steps through the frames of the file `input`, and writes their outputs and then the depth of the stack to `output`.
FIRMWARE = r"""
#include "model.h"
#define PAINTED 1024
extern uint32_t stack_top[];
static model_state state;
static uint32_t x[MODEL_INPUT_SIZE];
static float y[MODEL_OUTPUT_SIZE];

static int host(int operation, const void *first, const void *second, int third) {
    const void *volatile block[] = {first, second, (void *)third};
    register int result __asm__("r0") = operation;
    register const volatile void *argument __asm__("r1") = block;
    __asm__ volatile("bkpt 0xab" : "+r"(result) : "r"(argument) : "memory");
    return result;
}
static void fault(void) { host(0x20, (void *)0x20026, (void *)1, 0); }
static __attribute__((noinline)) void firmware(void) {
    void *input = (void *)host(1, "input", (void *)1, 5), *output = (void *)host(1, "output", (void *)5, 6);
    volatile uint32_t *top;
    int depth = PAINTED;
    __asm__("mov %0, sp" : "=r"(top));
    for (int i = 1; i <= PAINTED; i++) top[-i] = 0xA5A5A5A5;
    while (host(6, input, x, sizeof x) == 0) {
        if (model_step(&state, (void *)x, y)) fault();
        host(5, output, y, sizeof y);
    }
    while (depth && top[-depth] == 0xA5A5A5A5) depth--;
    host(5, output, &depth, 4);
    host(0x20, (void *)0x20026, 0, 0);
}
static void start(void) {
#ifdef __ARM_FP
    *(volatile uint32_t *)0xE000ED88 = 0xF << 20; /* switches the floating-point unit on */
#endif
    firmware();
}
__attribute__((section(".vectors"), used)) static const void *const vectors[] = {stack_top, start, fault, fault};
"""
LAYOUT = """SECTIONS {{
    .text {0.flash} : {{ KEEP(*(.vectors)) *(.text*) *(.rodata*) }}
    .bss {0.ram} (NOLOAD) : {{ *(.data*) *(.bss*) }}
    /DISCARD/ : {{ *(.ARM.exidx*) }}
    stack_top = {0.ram} + {0.ram_bytes};
}}"""


class Measured(NamedTuple):
    outputs: np.ndarray  # (frames, size)
    code: int  # bytes of the model's own instructions
    flash: int  # bytes of the whole program
    ram: int  # bytes of the whole program, with one frame of input and of output and without the stack
    stack: int  # bytes that a step takes
    profile: Counter  # instructions in each function, over all frames

    @property
    def instructions(self):
        """Of a step, on average."""
        return self.profile.total() / len(self.outputs)


def run(folder, board, frames, counted=False):
    """`folder` has model.h, and model.o or model.c. Counting is slow: about a million instructions a second."""

    def output(*command):
        return subprocess.run(command, cwd=folder, check=True, stdout=subprocess.PIPE, text=True, timeout=300).stdout

    board = BOARDS[board]
    compiler = "arm-none-eabi-gcc", "-O2", *board.options.split()
    (folder / "firmware.c").write_text(FIRMWARE, "utf-8")
    (folder / "firmware.ld").write_text(LAYOUT.format(board), "utf-8")
    (folder / "input").write_bytes(np.asarray(frames, "<i4" if frames.dtype.kind == "i" else "<f4").tobytes())
    if (folder / "model.c").exists():
        output(*compiler, "-c", "model.c")
    linking = "-nostartfiles", "-Wl,--fatal-warnings", "-T", "firmware.ld", "-o", "firmware"
    output(*compiler, "firmware.c", "model.o", *linking)
    one_by_one = ["-accel", "tcg,one-insn-per-tb=on"]
    if counted and "-singlestep" in output("qemu-system-arm", "-help"):  # its name before QEMU 8.1
        one_by_one = ["-singlestep"]
    tracing = [*one_by_one, "-d", "exec,nochain", "-D", "trace"] * counted
    output("qemu-system-arm", "-M", board.machine, "-display", "none", "-semihosting", "-kernel", "firmware", *tracing)
    profile = Counter()
    if counted:
        with (folder / "trace").open(encoding="utf-8") as lines:
            profile.update(line[line.rindex("]") + 1 :].strip() for line in lines if line.startswith("Trace"))
        (folder / "trace").unlink()
        profile = Counter(
            {name: n for name, n in profile.items() if not name.startswith(("firmware", "start", "host"))}
        )
    words = np.fromfile(folder / "output", "<f4")
    code = sum(map(int, re.findall(r"^\.text\S* +(\d+)", output("arm-none-eabi-size", "-A", "model.o"), re.MULTILINE)))
    text, data, zeros = map(int, output("arm-none-eabi-size", "firmware").splitlines()[1].split()[:3])
    stack = 4 * int(words[-1:].view("<i4")[0])
    return Measured(words[:-1].reshape(len(frames), -1), code, text + data, data + zeros, stack, profile)
