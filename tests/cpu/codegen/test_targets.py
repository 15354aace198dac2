"""Processors that the tests may not be running on."""

from dataclasses import replace

import numpy as np
import pytest
from networks import chain, expected

from grukit.cells import gru
from grukit.cpu.codegen import jit as compiler
from grukit.cpu.kernels import dot_products as dots
from grukit.cpu.programs import inference
from grukit.cpu.programs.c_entry import NativeModel
from grukit.cpu.programs.training import BackwardProgram, ForwardProgram
from grukit.cpu.threads.cost_model import Workload, split
from grukit.deploy.targets import target_named
from grukit.graph import Recurrence
from grukit.runtime import Model

AVX512 = target_named("x86_64", "x86-64-v4")
ZEN4 = replace(AVX512, cpu="znver4", features=AVX512.features + ",+avx512bf16")


def assembly(source, target):
    module = compiler.llvm.parse_assembly(source)
    return compiler._machine(target, False).emit_assembly(module)


@pytest.mark.parametrize(("target", "instruction"), [(AVX512, "%zmm"), (target_named("aarch64"), "fmla")])
def test_the_layers_compile(target, instruction):
    equations = gru.trace()
    recurrence = Recurrence(equations, 9, 40, tuple((symbol,) for symbol in equations.symbols))
    for entry in (
        ForwardProgram(recurrence, "float", target, in_place=False),
        BackwardProgram(recurrence, "float", target, in_place=False),
    ):
        assert instruction in assembly(entry.source(), target)


@pytest.mark.parametrize(("precision", "instruction"), [("int8", "vpdpwssd"), ("bfloat16", "vdpbf16ps")])
def test_dot_product_instructions_are_used(precision, instruction):
    source = compiler.generated(ZEN4, NativeModel(chain(), "model", ZEN4, precision)._emit)
    assert instruction in assembly(source, ZEN4)


def test_the_bfloat16_dot_product_on_any_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("GRUKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(dots, "has_bfloat16", lambda target: True)
    x = np.random.default_rng(0).normal(size=(9, 5, 5))
    error = np.abs(Model(chain(), "bfloat16")(x)[0] - expected(chain(), x)[0]).max()
    assert 0 < error < 2e-3


@pytest.mark.parametrize("threads", [16, 64])
def test_many_cores_at_batch_32_share_columns_once_rows_run_out(threads):
    def chosen(hidden):
        return split(
            Workload(3 * hidden**2, 3 * hidden**2, hidden, 1, 16 * hidden), 100, 32, 1, threads, inference.START_COST
        )

    large, small = chosen(512), chosen(32)
    assert large.members > 1 and large.rows >= 2 and threads * 0.75 <= large.groups * large.members <= threads
    assert small.members == 1 and small.groups > 1
