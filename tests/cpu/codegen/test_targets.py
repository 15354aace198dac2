"""Processors that the tests may not be running on."""

import re
from dataclasses import replace

import numpy as np
import pytest
from networks import chain, expected, stack

from grukit import graph
from grukit.cells import gru
from grukit.cpu.codegen import jit as compiler
from grukit.cpu.codegen.target import host
from grukit.cpu.kernels.products import byte_dots, precisions
from grukit.cpu.programs import inference
from grukit.cpu.programs.c_entry import NativeModel
from grukit.cpu.programs.training import BackwardProgram, ForwardProgram
from grukit.cpu.threads.cost_model import Workload, split
from grukit.deploy import runners
from grukit.deploy.build import build
from grukit.deploy.targets import target_named
from grukit.graph import Recurrence
from grukit.runtime import Model

AVX512 = target_named("x86_64", "x86-64-v4")
ZEN4 = replace(AVX512, cpu="znver4", features=AVX512.features + ",+avx512bf16,+avx512vnni")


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


@pytest.mark.parametrize(
    ("target", "precision", "instruction"),
    [(ZEN4, "int8", "vpdpbusd"), (ZEN4, "bfloat16", "vdpbf16ps"), (target_named("macos"), "int8", "sdot")],
)
def test_dot_product_instructions_are_used(target, precision, instruction):
    source = compiler.generated(target, NativeModel(chain(), "model", target, precision)._emit)
    assert instruction in assembly(source, target)


@pytest.mark.parametrize("depth", [5, 1030])
def test_int8_operands_of_16_bits_give_the_same_sums_without_vnni(depth, monkeypatch):
    monkeypatch.setattr(byte_dots, "NOISE_SHARE", 0)
    rng = np.random.default_rng(0)
    weight, x = rng.normal(size=(37, depth)), rng.normal(size=(3, 7, depth))
    weight[:2], x[0, :2], x[1, 0, 3], x[1, 1, 3] = [[1], [-1]], [[1], [-1]], 1e4, -np.inf  # the largest sums; outliers
    network = graph.chain((graph.Linear(weight.astype(np.float32)),))
    got = Model(network, "int8")(x)[0]
    without = replace(host(), features=re.sub(r"\+(\w*vnni|dotprod)\b", r"-\1", host().features))
    monkeypatch.setattr(inference, "host", lambda: without)
    np.testing.assert_array_equal(got, Model(network, "int8")(x)[0])
    np.testing.assert_allclose(got[0, :2, :2], depth * np.array([[1, -1], [-1, 1]]), rtol=1e-5)


def test_the_bfloat16_dot_product_on_any_machine(monkeypatch, tmp_path):
    monkeypatch.setenv("GRUKIT_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(precisions, "has_bfloat16", lambda target: True)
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


@pytest.mark.parametrize(("name", "cpu"), [("aarch64", "cortex-a55"), ("aarch64", None), ("cortex-m4", None)])
def test_int8_on_arm_gives_this_processors_results_beside_outliers(name, cpu, unavailable):
    x = np.random.default_rng(0).normal(size=(6, 37)).astype(np.float32)
    x[1, 3], x[2, 4], x[3], x[5, 36] = 1e4, -np.inf, 0, np.nan
    model = Model(graph.chain((stack("gru", 37, 21),)), "int8")
    try:
        got = np.frombuffer(runners.run(build(model, target_named(name, cpu)), x.tobytes(), 6)[0], np.float32)
    except runners.CannotRunError as reason:
        unavailable(str(reason))
    assert np.isfinite(got[:-21]).all() and np.isnan(got[-21:]).all()
    np.testing.assert_allclose(got, model(x)[0].ravel(), atol=1e-3)
