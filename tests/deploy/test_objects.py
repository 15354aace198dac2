"""Object files: they are linked into programs, and run."""

import os
import re

import boards
import numpy as np
import pytest
from deploy.programs import EVERYTHING, STRICT, thorough, write
from networks import chain, expected, stack

from grukit import graph
from grukit.deploy import runners, tools
from grukit.deploy.footprint import footprint

NETWORKS = {"floats": chain(), "tokens": chain(tokens=True), "both directions": chain(reverse=(False, True))}


def frames(network):
    rng = np.random.default_rng(0)
    x = rng.integers(0, 17, (40, 1), np.int32) if network.tokens else rng.normal(size=(40, 1, 5)).astype(np.float32)
    return x, expected(network, x)[0].ravel()


@pytest.mark.parametrize("kind", NETWORKS)
@pytest.mark.parametrize("target", ["host", "c"])
def test_it_needs_no_library_and_agrees(target, kind, tmp_path, run):
    x, want = frames(NETWORKS[kind])
    write(tmp_path, NETWORKS[kind], target)
    if target == "c":
        run("cc", *STRICT, "-O1", "-fno-stack-protector", "-c", "model.c")
    assert run("nm", "--undefined-only", "model.o") == b""
    run("cc", *STRICT, "main.c", "model.o")
    np.testing.assert_allclose(np.frombuffer(run("./a.out", data=x.tobytes()), np.float32), np.tile(want, 2), atol=1e-5)


@pytest.mark.parametrize("precision", ["float32", "int8", *["bfloat16"] * EVERYTHING])
@pytest.mark.parametrize(
    "target", ["aarch64-linux-gnu", "armv7", "riscv64", "rv32imafc", pytest.param("rv32imc", marks=thorough)]
)
def test_under_emulation(target, precision, tmp_path, unavailable):
    """The Cortex-M cores run on boards of their own, among the tests of their kernels."""
    built, (x, want) = write(tmp_path, chain(), target, precision), frames(chain())
    try:
        got = np.frombuffer(runners.run(built, x.tobytes(), 40)[0], np.float32)
    except tools.CannotRunError as reason:
        unavailable(str(reason))
    np.testing.assert_allclose(got, want, atol=1e-5 if precision == "float32" else 3e-3)


@pytest.mark.parametrize(
    ("target", "mark", "helpers"),
    [
        ("cortex-m0", "Tag_CPU_arch: v6S-M", "__aeabi_"),
        ("thumbv7em-none-eabihf", "Tag_ABI_VFP_args: compatible", None),
        ("cortex-m4-nofpu", "Tag_CPU_arch: v7E-M", "__aeabi_"),
        ("ESP32-C3", "soft-float ABI", "__[a-z]+sf[23i]|__float"),
        ("rv32imafc", "single-float ABI", None),
        ("riscv64", "double-float ABI", None),
        ("aarch64", "AArch64", None),
    ],
)
def test_an_object_has_its_platforms_conventions_and_calls_only_the_compilers_arithmetic(
    target, mark, helpers, tmp_path, run
):
    write(tmp_path, chain(), target)
    description = run("readelf", "--wide", "--file-header", "--arch-specific", "--symbols", "model.o").decode()
    assert mark in description and ("Tag_FP_arch" in description) == target.endswith("hf")
    undefined = re.findall(r" UND (\S+)", description)
    assert all(re.match(helpers, each) for each in undefined) if helpers else not undefined


@pytest.mark.parametrize(("target", "system"), [("armv7", "arm-linux-gnueabihf"), ("aarch64", "aarch64-linux-gnu")])
def test_a_linux_object_links_into_a_shared_library(target, system, tmp_path, run):
    write(tmp_path, graph.chain((stack("gru", 5, 4),)), target)
    run(f"{system}-gcc", "-shared", "-Wl,-z,text", "model.o", "-o", "model.so")
    assert b"model_step" in run("readelf", "--dyn-syms", "model.so")


@thorough
def test_windows_under_wine(tmp_path, run):
    x, want = frames(chain())
    program = """
    #include "model.h"
    __declspec(dllimport) void *GetStdHandle(int), ExitProcess(int);
    __declspec(dllimport) int WriteFile(void *, void *, int, int *, void *);
    int _fltused, written;
    model_state state;
    float x[] = {NUMBERS}, y[40 * MODEL_OUTPUT_SIZE];
    void start(void) {
        ExitProcess(model_run(&state, x, y, 40) || !WriteFile(GetStdHandle(-11), y, sizeof y, &written, 0));
    }"""
    write(tmp_path, chain(), "windows", program=program.replace("NUMBERS", ", ".join(map(str, x.ravel()))))
    (tmp_path / "kernel32.def").write_text("LIBRARY kernel32.dll\nEXPORTS\nGetStdHandle\nExitProcess\nWriteFile\n")
    run("lld-link", "/machine:x64", "/def:kernel32.def", "/out:kernel32.lib")
    run("clang", "--target=x86_64-pc-windows-msvc", "-ffreestanding", "-c", "main.c", "-o", "main.obj")
    run("lld-link", "/entry:start", "/subsystem:console", "main.obj", "model.o", "kernel32.lib", "/out:main.exe")
    settings = {
        "WINEPREFIX": str(tmp_path / "wine"),
        "WINEDEBUG": "-all",
        "WINEDLLOVERRIDES": "winedbg.exe,mscoree,mshtml=d",
    }
    got = run("wine", "main.exe", env=os.environ | settings)
    np.testing.assert_allclose(np.frombuffer(got, np.float32), want, atol=1e-5)


@pytest.mark.parametrize(("target", "precision"), [("c", "float32"), ("cortex-m4", "int8"), ("cortex-m55", "bfloat16")])
def test_a_pruned_matrix_takes_less_flash(target, precision, tmp_path, run):
    for program in boards.PROGRAMS:
        run(program, "--version")
    rng = np.random.default_rng(0)
    weight = rng.choice(np.float32([-1, 1]), (48, 200)) * (rng.random((3, 200)) < 0.04).repeat(16, 0)  # exact in all
    x = rng.normal(size=(3, 200)).astype(np.float32)
    native = write(tmp_path, graph.chain((graph.Linear(weight),)), target, precision).native
    outputs = boards.run(tmp_path, "cortex-m4" if target == "c" else target, x).outputs
    np.testing.assert_allclose(outputs, x @ weight.T, atol=1e-3 if precision == "int8" else 1e-5)
    assert native.weight_bytes < 0.5 * weight.size * {"float32": 4, "bfloat16": 2, "int8": 1}[precision]


@pytest.mark.parametrize("core", ["cortex-m4", pytest.param("cortex-m55", marks=thorough)])
def test_an_object_with_floats_links_into_softfp_firmware(core, tmp_path, run, monkeypatch):
    for program in boards.PROGRAMS:
        run(program, "--version")
    monkeypatch.setitem(boards.BOARDS, core, boards.BOARDS[core]._replace(options=f"-mcpu={core} -mfloat-abi=softfp"))
    x, want = frames(chain())
    write(tmp_path, chain(), core, "int8")
    np.testing.assert_allclose(boards.run(tmp_path, core, x[:, 0]).outputs.ravel(), want, atol=3e-3)


def test_the_printed_sizes_are_those_on_a_board(tmp_path, run):
    for program in boards.PROGRAMS:
        run(program, "--version")
    printed = footprint(write(tmp_path, chain(), "cortex-m4"))
    flash, ram, stack = (int(printed[each].split()[0].replace(",", "")) for each in ("flash", "RAM", "stack"))
    measured = boards.run(tmp_path, "cortex-m4", frames(chain())[0][:2, 0])
    assert 0 <= measured.flash - flash < 800  # the firmware's own code
    assert 0 <= measured.ram - ram - 4 * (5 + 3) < 16  # and its two frames
    assert 0 <= stack - measured.stack < 64
