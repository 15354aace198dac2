"""The kernels compile for real chips. `GRUKIT_TEST_ALL=1` tries every cell, which takes some minutes."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest

from grukit.cells import ONE_SIZE_CELLS

SHARED_MEMORY = 99 * 1024  # of sm_86 and sm_89; sm_80 has 163 KiB and sm_90 227 KiB
NORM, RESETS = {"layer_norm": True}, {"recurrent_dropout": 0.5}
# (cell, hidden, precision, options), and the type that tensor cores must work in. The sizes fill their regimes.
CASES = {
    80: [
        (("gru", 128, "float32", {}), None),
        (("lstm", 64, "tf32", {}), "tf32"),
        (("caru", 257, "bfloat16", RESETS), "bf16"),
        (("mingru", 1, "float16", NORM), None),
    ],
    90: [
        (("mgu", 128, "float16", RESETS), "f16"),
        (("sligru", 1000, "float32", {}), None),
        (("fastgrnn", 40, "float32", {"rank": 3}), None),
    ],
}
if os.environ.get("GRUKIT_TEST_ALL"):
    for index, name in enumerate(ONE_SIZE_CELLS):
        kind, cores = [("tf32", "tf32"), ("bfloat16", "bf16"), ("float16", "f16")][index % 3]
        cores, resets = (None, {}) if name == "mingru" else (cores, RESETS)
        more = [((name, 128, "float32", NORM if index % 2 else {}), None)]
        more += [((name, 64, kind, resets), cores), ((name, 300, kind, {}), cores)]
        CASES = {capability: cases + more for capability, cases in CASES.items()}


def python(*arguments, **variables):
    settings = os.environ | {"GRUKIT_BACKEND": "triton"} | variables
    done = subprocess.run([sys.executable, *arguments], env=settings, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stdout


@pytest.mark.parametrize("capability", CASES)
def test_kernels_fit_the_chip(capability, device, tmp_path):
    program, cases = Path(__file__).with_name("compiling.py"), json.dumps([case for case, _ in CASES[capability]])
    printed = python(program, str(capability), cases, TRITON_INTERPRET="0", TRITON_CACHE_DIR=str(tmp_path))
    for (case, cores), kernels in zip(CASES[capability], json.loads(printed), strict=True):
        assert len(kernels) >= 2, case
        for kernel in kernels:
            assert kernel["binary"] and kernel["shared"] <= SHARED_MEMORY and kernel["offsets"] == ["i64"], case
        assert {each for kernel in kernels for each in kernel["products"]} == {cores} - {None}, case


@pytest.mark.parametrize("order", ["triton, llvmlite.binding", "llvmlite.binding, triton"])
def test_triton_and_llvmlite_load_in_either_order(order, device, tmp_path):
    """Each brings an LLVM of its own, and both then generate code."""
    program = tmp_path / "both.py"
    program.write_text(f"""
import {order}
import numpy as np
from triton.backends.compiler import GPUTarget
from triton.compiler import ASTSource
from grukit import cells, graph, runtime

@triton.jit
def kernel(out):
    triton.language.store(out, 1.0)

print(len(triton.compile(ASTSource(kernel, {{"out": "*fp32"}}), GPUTarget("cuda", 80, 32)).asm["cubin"]) > 0)
equations = cells.mingru.trace()
weights = {{symbol: np.ones(shape, np.float32) for symbol, shape in equations.shapes(1, 1).items()}}
model = runtime.Model(graph.chain([graph.RecurrentStack(equations, [weights])]))
print(round(float(model(np.ones((1, 1, 1), np.float32))[0].item()), 4))
""")
    caches = dict.fromkeys(("TRITON_CACHE_DIR", "GRUKIT_CACHE_DIR"), str(tmp_path))
    assert python(program, TRITON_INTERPRET="0", GRUKIT_BACKEND="", **caches).split() == ["True", "1.7616"]
