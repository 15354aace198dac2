"""Run as a program: compiles, for one GPU and without it, the kernels that some layers launch, and prints a report.

The layers run as ever, on the CPU, and Triton stops short of each launch: what is compiled is what a GPU would get.
"""

import json
import re
import sys
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget

from grukit import nn
from grukit.cells import CELLS
from grukit.gpu import launch
from grukit.nn.backends import choice, precision


def computed_offsets(ir):
    """The types of what is added to pointers in Triton's IR, constants apart."""
    constants = set(re.findall(r"(%\S+) = arith\.constant", ir))
    offsets = re.findall(r"tt\.addptr \S+, (%\S+) .*, (?:tensor<[\dx]*)?(i\d+)", ir)
    return sorted({kind for name, kind in offsets if name not in constants})


def launch_all(cell, hidden, kind, options):
    torch.backends.cuda.matmul.fp32_precision = "tf32" if kind == "tf32" else "ieee"
    dtype = getattr(torch, kind, torch.float32)
    layer = nn.Recurrent(CELLS[cell], 2, hidden, dtype=dtype, **options)
    x = torch.zeros(2, 1, 2, dtype=dtype, requires_grad=True)  # Triton is apt to make a constant of the 1
    if not layer.recurrent_dropout:
        layer(x)[0].sum().backward()
        return
    layer.requires_grad_(False)  # every argument that may be None is then the other way round
    packed = torch.nn.utils.rnn.pack_padded_sequence(x, [2])
    layer(packed, resets=torch.zeros(2, dtype=torch.bool))[1][0].sum().backward()


def main(capability, cases):
    target = GPUTarget("cuda", capability, 32)
    driver = SimpleNamespace(get_current_device=int, get_current_stream=int, get_current_target=lambda: target)
    triton.runtime.driver.set_active(driver)
    run, report = triton.JITFunction.run, []

    def compile_only(self, *positional, warmup, **named):
        kernel = run(self, *positional, warmup=True, **named)
        report[-1].append(
            {
                "shared": kernel.metadata.shared,
                "binary": len(kernel.asm["cubin"]),
                "offsets": computed_offsets(kernel.asm["ttir"]),
                "products": sorted(set(re.findall(r"mma\.\S*\.f32\.(tf32|bf16|f16)", kernel.asm["ptx"]))),
            }
        )

    with (
        mock.patch.object(triton.JITFunction, "run", compile_only),
        mock.patch.object(launch, "check_device"),
        mock.patch.object(choice, "disagreement", return_value=None),
        mock.patch.object(precision, "operand_dtype", lambda x: x.dtype),
    ):
        for case in cases:
            report.append([])
            launch_all(*case)
    print(json.dumps(report))


if __name__ == "__main__":
    main(int(sys.argv[1]), json.loads(sys.argv[2]))
