"""The names that `--target` and `--cpu` take."""

import re

from grukit.cpu.codegen.target import Target, described, host
from grukit.errors import ArgumentError

# Its vectors become loops over their lanes, and its indices have the size of a pointer.
C_SOURCE = Target("c", "any", "", vector_bytes=32, registers=8, compact=True)
_AVX512 = "+sse2,+avx2,+avx512f,+avx512bw,+avx512vl"
# For each architecture, its processors and their features. The first runs everywhere.
PROCESSORS = {
    "x86_64": {
        "x86-64": "+sse2",
        "x86-64-v3": "+sse2,+avx2",
        "x86-64-v4": _AVX512,
        "alderlake": "+sse2,+avx2,+avxvnni",
        **dict.fromkeys(("cascadelake", "znver4"), f"{_AVX512},+avx512vnni"),
    },
    "aarch64": {"generic": "+neon", **dict.fromkeys(("cortex-a55", "cortex-a76", "neoverse-n1"), "+neon,+dotprod")},
    "armv7": {"generic": "+neon", "cortex-a7": "+neon"},
    "thumbv6m": {"cortex-m0": "", "cortex-m0plus": ""},
    "thumbv7m": {"cortex-m3": ""},
    "thumbv7em": {"cortex-m4": "+dsp", "cortex-m7": "+dsp,-fp64"},  # many an M7 has no double precision
    "thumbv8m.main": {"cortex-m33": "+dsp"},
    "thumbv8.1m.main": {"cortex-m55": "+dsp,+mve.fp"},
    "riscv32": {"rv32imc": "+m,+c", "rv32imac": "+m,+a,+c", "rv32imafc": "+m,+a,+f,+c"},
    "riscv64": {"rv64gc": "+m,+a,+f,+d,+c"},
    "wasm32": {"generic": "+simd128", "mvp": ""},
}
# For each name, its triple, and its processor unless that is the architecture's first.
TARGETS: dict[str, tuple[str, str | None]] = {
    "x86_64": ("x86_64-unknown-linux-gnu", None),
    "aarch64": ("aarch64-unknown-linux-gnu", None),
    "armv7": ("armv7-unknown-linux-gnueabihf", None),
    "riscv64": ("riscv64-unknown-linux-gnu", None),
    "windows": ("x86_64-pc-windows-msvc", None),
    "macos": ("arm64-apple-macosx11.0", None),
    "cortex-m0": ("thumbv6m-none-eabi", None),
    "cortex-m3": ("thumbv7m-none-eabi", None),
    "cortex-m4": ("thumbv7em-none-eabihf", None),
    "cortex-m4-nofpu": ("thumbv7em-none-eabi", None),
    "cortex-m7": ("thumbv7em-none-eabihf", "cortex-m7"),
    "cortex-m33": ("thumbv8m.main-none-eabihf", None),
    "cortex-m55": ("thumbv8.1m.main-none-eabihf", None),
    "rv32imc": ("riscv32-unknown-none-elf", None),
    "rv32imafc": ("riscv32-unknown-none-elf", "rv32imafc"),
    "wasm32": ("wasm32-unknown-unknown", None),
}
OTHER_SPELLINGS = {
    "native": "host",
    "esp32": "c",
    "esp32-s2": "c",
    "esp32-s3": "c",
    "arduino": "c",
    "x86-64": "x86_64",
    "arm64": "aarch64",
    "cortex-m0+": "cortex-m0",
    "cortex-m0plus": "cortex-m0",
    "cortex-m4f": "cortex-m4",
    "riscv32": "rv32imc",
    "esp32-c3": "rv32imc",
    "esp32-c6": "rv32imc",
    "wasm": "wasm32",
}


def target_named(name: str, cpu: str | None = None) -> Target:
    """`name` is `c`, `host`, a key of `TARGETS`, or a triple of one of their architectures."""
    key = OTHER_SPELLINGS.get(name.lower(), name.lower())
    if key == "c":
        if cpu is not None:
            raise ArgumentError("C source is for any processor: leave --cpu out, and name it to the C compiler")
        return C_SOURCE
    if key == "host" and cpu is None:
        return host()
    triple, usual_cpu = (host().triple, None) if key == "host" else TARGETS.get(key, (name, None))
    architecture = triple.partition("-")[0].replace("arm64", "aarch64")
    if architecture not in PROCESSORS or not re.fullmatch(r"[\w.]+(-[\w.]+){1,3}", triple, re.ASCII):
        raise ArgumentError(
            f"{name!r} is not a target. c gives source for any processor; object files are for host, "
            f"{', '.join(TARGETS)}, or a triple such as aarch64-linux-android"
        )
    processors = PROCESSORS[architecture]
    cpu = (cpu or usual_cpu or next(iter(processors))).lower()
    if cpu not in processors:
        raise ArgumentError(f"the processor for {name} must be one of {', '.join(processors)}, not {cpu!r}")
    features = processors[cpu]
    if architecture in ("thumbv6m", "thumbv7m") and triple.endswith("eabihf"):
        raise ArgumentError(f"{cpu} has no floating-point unit, so its triple ends in -eabi: use --target {cpu}")
    if architecture.startswith("thumb") and not triple.endswith("eabihf"):
        features = "+dsp," * ("+dsp" in features) + "-fpregs,-mve,+soft-float"
    if architecture.startswith("riscv"):  # LLVM knows these by their features alone
        cpu = f"generic-{cpu[:4]}"
    triple = re.sub(r"^([^-]+)-(?=linux|none|windows)", r"\1-unknown-", triple)  # LLVM needs a vendor
    return described(triple.replace("w64-mingw32", "w64-windows-gnu"), cpu, features)
