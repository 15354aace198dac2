"""`grukit compile`: the objects are linked into programs, and run."""

import json
import platform
import shutil
import subprocess

import interpreter
import numpy as np
import pytest
import torch
from graphs import RandomGraph
from networks import chain, expected, stack

import grukit
from grukit import graph
from grukit.cli import main
from grukit.cpu.codegen.target import host
from grukit.cpu.programs.c_entry import NativeModel
from grukit.deploy.header import header
from grukit.graph.passes.lowering import used_inputs
from grukit.graph.timing import obstacle
from grukit.runtime import Model

# Reads frames, and writes the outputs of `run` and then, after a reset, of `step`.
PROGRAM = """
#include <stdio.h>
#include "model.h"
static model_state state;
#ifdef MODEL_TOKENS
static int32_t x[40], unknown = MODEL_TOKENS;
#else
static float x[40 * MODEL_INPUT_SIZE];
#endif
static float y[40 * MODEL_OUTPUT_SIZE];
int main(void) {
    if (fread(x, sizeof x, 1, stdin) != 1) return 1;
#ifdef MODEL_WORK_SIZE
    static float work[MODEL_WORK_SIZE(40)];
    for (int i = 0; i < 2; i++, model_reset(&state)) {
        model_run(&state, x, y, 40, work);
        fwrite(y, sizeof y, 1, stdout);
    }
#else
    if (model_run(&state, x, y, 40)) return 2;
    fwrite(y, sizeof y, 1, stdout);
    model_reset(&state);
#ifdef MODEL_TOKENS
    if (model_step(&state, &unknown, y) != -1) return 3;
#endif
    for (int t = 0; t < 40; t++) model_step(&state, x + t * MODEL_INPUT_SIZE, y + t * MODEL_OUTPUT_SIZE);
    fwrite(y, sizeof y, 1, stdout);
#endif
}
"""
SCRIPT = """
const fs = require("fs"), x = JSON.parse(fs.readFileSync(0));
const e = new WebAssembly.Instance(new WebAssembly.Module(fs.readFileSync("model.wasm"))).exports;
const state = e.memory.grow(16) * 65536, input = state + 2 ** 19, output = input + 2 ** 18;
new Float32Array(e.memory.buffer, input).set(x);
e.model_run(state, input, output, 40);
console.log(JSON.stringify([...new Float32Array(e.memory.buffer, output, 120)]));
"""


@pytest.fixture
def run(tmp_path, unavailable):
    def run(*command, data=b""):
        if not (tmp_path / command[0]).exists() and not shutil.which(command[0]):
            unavailable(f"{command[0]} is not installed")
        return subprocess.run(command, input=data, stdout=subprocess.PIPE, cwd=tmp_path, check=True, timeout=120).stdout

    return run


def compiled(network, folder, *options):
    """Input frames, and their outputs by the reference."""
    grukit.save(network, folder / "saved.safetensors")
    with pytest.raises(SystemExit, match="0"):
        main(["compile", str(folder / "saved.safetensors"), "--out", str(folder), *options])
    (folder / "main.c").write_text(PROGRAM)
    rng = np.random.default_rng(0)
    x = rng.integers(0, 17, (40, 1), np.int32) if network.tokens else rng.normal(size=(40, 1, 5)).astype(np.float32)
    return x, expected(network, x)[0].ravel()


NETWORKS = {"floats": chain(), "tokens": chain(tokens=True), "both directions": chain(reverse=(False, True))}
STRICT = ("-std=c99", "-Wall", "-Wextra", "-pedantic", "-Werror", "main.c", "model.o")


@pytest.mark.parametrize("kind", NETWORKS)
def test_the_host_object_needs_no_library_and_agrees(kind, tmp_path, run):
    x, want = compiled(NETWORKS[kind], tmp_path)
    assert run("nm", "--undefined-only", "model.o") == b""
    run("cc", *STRICT)
    np.testing.assert_allclose(np.frombuffer(run("./a.out", data=x.tobytes()), np.float32), np.tile(want, 2), atol=1e-5)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
def test_aarch64_under_emulation(precision, tmp_path, run):
    x, want = compiled(chain(), tmp_path, "--target", "aarch64-linux-gnu", "--precision", precision)
    if precision != "float32":
        want = grukit.load(tmp_path / "saved.safetensors", precision=precision)(x)[0].ravel()
    assert run("aarch64-linux-gnu-nm", "--undefined-only", "model.o") == b""
    assert b".4s" in run("aarch64-linux-gnu-objdump", "-d", "model.o")  # NEON
    run("aarch64-linux-gnu-gcc", "-static", *STRICT)
    got = np.frombuffer(
        run(*["qemu-aarch64"] * (platform.machine() != "aarch64"), "./a.out", data=x.tobytes()), np.float32
    )
    np.testing.assert_allclose(got, np.tile(want, 2), atol=5e-3 if precision == "bfloat16" else 2e-5)


def test_cortex_m4f_code_under_emulation(tmp_path, run):
    """A Linux program on a larger Arm core calls it: that core runs the M4F's Thumb and floating-point instructions."""
    x, want = compiled(chain(), tmp_path, "--target", "thumbv7em-none-eabihf")
    assert run("arm-linux-gnueabihf-nm", "--undefined-only", "model.o") == b""
    assert b"Tag_ABI_VFP_args: VFP registers" in run("arm-linux-gnueabihf-readelf", "-A", "model.o")
    run("arm-linux-gnueabihf-objcopy", "--remove-section=.ARM.attributes", "model.o")
    run("arm-linux-gnueabihf-gcc", "-static", *STRICT)
    got = np.frombuffer(run("qemu-arm", "./a.out", data=x.tobytes()), np.float32)
    np.testing.assert_allclose(got, np.tile(want, 2), atol=1e-5)


def test_webassembly(tmp_path, run):
    x, want = compiled(chain(), tmp_path, "--target", "wasm32")
    run("wasm-ld", "--no-entry", "--export=model_run", "model.o", "-o", "model.wasm")
    got = json.loads(run("node", "-e", SCRIPT, data=json.dumps(x.ravel().tolist()).encode()))
    np.testing.assert_allclose(got, want, atol=1e-5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "sparc-sun-solaris"], "not a target"),
        (["--target", 'aarch64-linux"\n'], "not a target"),
        (["--target", "x86_64", "--cpu", "z80"], "x86-64-v3"),
        (["--name", "a*/ b"], "C identifier"),
        (["--name", "mine"], "not written by grukit"),
    ],
)
def test_bad_options_are_named_and_write_nothing(options, message, tmp_path, capsys):
    grukit.save(graph.chain((stack("gru", 5, 4),)), tmp_path / "saved.safetensors")
    (tmp_path / "mine.h").write_text("int mine;")
    with pytest.raises(SystemExit, match="1"):
        main(["compile", str(tmp_path / "saved.safetensors"), "--out", str(tmp_path), *options])
    assert message in capsys.readouterr().err
    assert sorted(each.name for each in tmp_path.iterdir()) == ["mine.h", "saved.safetensors"]


# Reads 40 frames, and writes the outputs of one run.
JOINED = """
#include <stdio.h>
#include "model.h"
#ifndef MODEL_OUTPUT_FRAMES
#define MODEL_OUTPUT_FRAMES(frames) frames
#endif
static model_state state;
static float x[40 * MODEL_INPUT_SIZE], y[MODEL_OUTPUT_FRAMES(40) * MODEL_OUTPUT_SIZE];
int main(void) {
    if (fread(x, sizeof x, 1, stdin) != 1) return 1;
#ifdef MODEL_WORK_SIZE
    static float work[MODEL_WORK_SIZE(40)];
    model_run(&state, x, y, 40, work);
#else
    model_run(&state, x, y, 40);
#endif
    return fwrite(y, sizeof y, 1, stdout) != 1 || MODEL_OUTPUT_0_OFFSET;
}
"""


@pytest.mark.parametrize(("seed", "kind"), [(1, "streams"), (4, "streams"), (2, "whole"), (6, "whole"), (0, "step")])
def test_a_frame_joins_the_inputs_and_the_outputs_of_a_graph(seed, kind, tmp_path, run):
    drawn = RandomGraph(seed, kind)
    native, model = NativeModel(drawn.graph, "model", host()), Model(drawn.graph)
    (tmp_path / "model.o").write_bytes(native.object_file())
    (tmp_path / "model.h").write_text(header(native))
    (tmp_path / "main.c").write_text(JOINED)
    run("cc", *STRICT)
    ports = used_inputs(drawn.graph)
    frames = {port.name: drawn.rng.normal(size=(40, *port.shape)).astype(np.float32) for port in ports}
    x = np.concatenate([each.reshape(40, -1) for each in frames.values()], 1)
    sizes = np.cumsum([port.type.size for port in drawn.graph.free_outputs])
    got = np.split(np.frombuffer(run("./a.out", data=x.tobytes()), np.float32).reshape(-1, sizes[-1]), sizes[:-1], 1)
    if obstacle(drawn.graph):
        given = [frames.get(port.name, x)[: 40 if port.type.clock else 1] for port in drawn.graph.inputs]
        values = interpreter.run_row(drawn.graph, given, 40)
        wanted = [values[port.value] for port in drawn.graph.outputs]
    else:
        stream = model.stream()
        steps = [stream.step({name: each[step] for name, each in frames.items()}) for step in range(40)]
        wanted = [np.stack([each[port.name] for each in steps]) for port in drawn.graph.free_outputs]
    for output, want in zip(got, wanted, strict=True):
        np.testing.assert_allclose(output[: len(want)].ravel(), want.ravel(), atol=1e-4)


def test_a_cell_with_several_inputs_and_blocks(tmp_path, run):
    layer, x = grukit.nn.AUGRU(5, 12, 2, blocks=3), torch.rand(40, 6)  # An attention score lies in [0, 1].
    grukit.save(layer, tmp_path / "model.safetensors")
    native = NativeModel(grukit.load(tmp_path / "model.safetensors").graph, "model", host())
    (tmp_path / "model.o").write_bytes(native.object_file())
    (tmp_path / "model.h").write_text(header(native))
    (tmp_path / "main.c").write_text(PROGRAM)
    run("cc", *STRICT)
    for output in np.frombuffer(run("./a.out", data=x.numpy().tobytes()), np.float32).reshape(2, 40, 12):
        np.testing.assert_allclose(output, layer(x.split([5, 1], -1))[0].detach(), atol=1e-5)
