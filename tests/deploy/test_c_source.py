"""`--target c`: strict compilers, sanitisers and other processors, against the interpreter."""

import os
import runpy
from dataclasses import replace

import boards
import interpreter
import numpy as np
import pytest
import soundfile
import torch
from deploy.programs import EVERYTHING, SANITISED, STRICT, WARNINGS, thorough, write
from formats.support import command, session
from graphs import RandomGraph
from networks import chain, expected, stack

import grukit
from grukit import graph
from grukit.cells import ONE_SIZE_CELLS
from grukit.equations import sin, where
from grukit.graph import timing
from grukit.graph.metadata import Metadata

SEEDS = range(*map(int, os.environ.get("GRUKIT_GRAPH_SEEDS", "0,12" if EVERYTHING else "0,3").split(",")))
X = np.random.default_rng(0).normal(size=(40, 1, 5)).astype(np.float32)


def outputs(run, x, *compiler):
    """Those of `run`, which `step` must repeat."""
    run(*compiler, "main.c", "model.c")
    ran, stepped = np.frombuffer(
        run("./a.out", data=x.tobytes(), env={"ASAN_OPTIONS": "detect_leaks=0"}), "f4"
    ).reshape(2, -1)
    np.testing.assert_array_equal(ran, stepped)
    return ran


def frames_by_the_interpreter(drawn, inputs):
    """For each output, what a program gets in its first frames, or in its last one if that sums a stream up."""
    network, streams = drawn.graph, timing.obstacle(drawn.graph) is None
    if drawn.kind == "step":
        steps, carried = [], np.zeros((1, *network.inputs[1].shape))
        for frame in inputs["x"]:
            steps.append(values := interpreter.run_row(network, [frame[None], carried], 1))
            carried = values[network.outputs[-1].value]
        return [(np.concatenate([each[port.value] for each in steps]), 0) for port in network.free_outputs]
    given = [inputs[port.name][: None if port.type.clock else 1] for port in network.inputs]
    values, wanted = interpreter.run_row(network, given, len(inputs["x"]) if streams else 40), []
    for port in network.outputs:
        if not streams:
            wanted.append((values[port.value], 0))
        elif clock := network.types[port.value].clock:
            delay = timing.delay(network)
            wanted.append((values[port.value].repeat(clock.rate, 0)[: max(40 - delay, 0)], delay))
        else:
            wanted.append((values[port.value][:0], 0))
    return wanted


@pytest.mark.parametrize("kind", ["streams", "whole", "step"])
@pytest.mark.parametrize("seed", SEEDS)
def test_random_graphs(seed, kind, tmp_path, run):
    drawn = RandomGraph(seed, kind)
    steps = 80 if kind != "step" and timing.obstacle(drawn.graph) is None else 40  # a stream adds no padding at its end
    inputs = {port.name: drawn.rng.normal(size=(steps, *port.shape)).astype("f4") for port in drawn.graph.free_inputs}
    if "other" in inputs:
        inputs["other"][1:] = inputs["other"][0]
    native = write(tmp_path, drawn.graph, "c").native
    x = np.concatenate([inputs[port.name][:40].reshape(40, -1) for port in native.inputs], 1)
    compiler = [("gcc", "-O0", *SANITISED), ("gcc", "-O2"), ("clang", "-O2")][(seed + len(kind)) % 3]
    got = outputs(run, x, *compiler, *STRICT).reshape(-1, native.output_size)
    ends = np.cumsum([port.type.size for port in native.outputs])
    for own, (want, first) in zip(np.split(got, ends[:-1], 1), frames_by_the_interpreter(drawn, inputs), strict=True):
        np.testing.assert_allclose(own[first:][: len(want)].ravel(), want.ravel(), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("precision", ["float32", "bfloat16", "int8"])
@pytest.mark.parametrize(
    "compiler",
    [
        ("gcc", "-O2"),
        pytest.param(("gcc", "-O1", *SANITISED), marks=thorough),
        pytest.param(("clang", "-O2"), marks=thorough),
    ],
)
def test_every_cell_in_every_precision(compiler, precision, tmp_path, run):
    """They lie side by side, so that none hides the errors of another."""
    builder, wanted = graph.GraphBuilder(), []
    x = builder.input("x", ("time", "batch", 5))
    for index, name in enumerate(ONE_SIZE_CELLS):
        if precision == "float32" or index % 4 == 0:
            layer = stack(name, 5, 7 + index)
            builder.output(name, builder.add(layer, x), ("time", "batch", 7 + index))
            wanted.append(expected(graph.chain((layer,)), X)[0][:, 0])
    write(tmp_path, builder.finish(), "c", precision)
    got, want = outputs(run, X, *compiler, *STRICT), np.concatenate(wanted, 1).ravel()
    np.testing.assert_allclose(got, want, atol=2e-5 if precision == "float32" else 3e-2)


def test_a_cell_with_several_inputs_and_blocks(tmp_path, run):
    layer, x = grukit.nn.AUGRU(5, 12, 2, blocks=3), torch.rand(40, 6)  # An attention score lies in [0, 1].
    grukit.save(layer, tmp_path / "model.safetensors")
    write(tmp_path, grukit.load(tmp_path / "model.safetensors").graph, "c")
    want = layer(x.split([5, 1], -1))[0].detach().ravel()
    np.testing.assert_allclose(outputs(run, x.numpy(), "gcc", *STRICT), want, atol=1e-5)


@pytest.mark.parametrize(
    "compiler",
    [
        ("gcc", "-Ofast"),
        ("clang", "-Ofast"),
        ("clang", "-O2", "-funsafe-math-optimizations"),
        ("g++", "-x", "c++", "-std=c++11"),
        ("clang++", "-x", "c++", "-std=c++17"),
        ("clang", "-std=c99", "-U__GNUC__", "-U__clang__"),  # as another compiler sees it
    ],
    ids=" ".join,
)
def test_the_options_of_users_builds_do_not_change_the_result(compiler, tmp_path, run):
    """Models of tables and of sound take NaN for a missing value, and a saturated gate passes through infinity."""
    builder, layer, x = graph.GraphBuilder(), stack("gru", 5, 9), np.where(X > 1, np.nan, X)
    known = builder.pointwise(
        lambda a: where(a <= a, where(a < -1.5, 1e4 * a, sin(a)), 0), builder.input("x", ("time", "batch", 5))
    )
    builder.output("y", builder.add(layer, known), ("time", "batch", 9))
    write(tmp_path, builder.finish(), "c")
    want = expected(graph.chain((layer,)), np.nan_to_num(np.where(x < -1.5, 1e4 * x, np.sin(x))))[0].ravel()
    np.testing.assert_allclose(outputs(run, x, *compiler, *WARNINGS), want, atol=1e-5)


def test_on_a_microcontroller_the_weights_stay_in_flash(tmp_path, run):
    for program in boards.PROGRAMS:
        run(program, "--version")
    native = write(tmp_path, chain(), "c", "int8").native
    measured = boards.run(tmp_path, "cortex-m0", X[:, 0])  # It has 32-bit pointers, and faults on unaligned words.
    np.testing.assert_allclose(measured.outputs, expected(chain(), X)[0][:, 0], atol=3e-3)
    assert measured.ram < 4 * (native.state_size + native.work_size(1)) + 100


def test_it_compiles_where_an_int_has_16_bits(tmp_path, run):
    write(tmp_path, chain(tokens=True), "c", "int8")
    run("clang", "--target=msp430", "-ffreestanding", *STRICT, "-fsyntax-only", "model.c")


@pytest.mark.parametrize("target", ["c", "host"])
def test_two_models_link_into_one_cpp_program(target, tmp_path, run):
    program = """
    #include <cstdio>
    #include "run.h"
    #include "Second.h"
    int main() {
        static run_state first;
        static Second_state second;
        float x[RUN_INPUT_SIZE] = {1}, y[RUN_OUTPUT_SIZE + SECOND_OUTPUT_SIZE];
        run_step(&first, x, y), Second_step(&second, x, y + RUN_OUTPUT_SIZE);
        return std::fwrite(y, sizeof y, 1, stdout) != 1;
    }"""
    networks = {"run": graph.chain((stack("gru", 5, 4),)), "Second": graph.chain((stack("lstm", 5, 3),))}
    for name, network in networks.items():
        write(tmp_path, network, target, name=name, program=program)
        if target == "c":
            run("gcc", "-c", f"{name}.c")
    run("g++", *WARNINGS, "-x", "c++", "main.c", "-x", "none", "run.o", "Second.o")
    want = [expected(each, np.eye(1, 5)[None])[0].ravel() for each in networks.values()]
    np.testing.assert_allclose(np.frombuffer(run("./a.out"), "f4"), np.concatenate(want), atol=1e-5)


TEXTS = (
    'say "no"',
    "*/ int x; /*",
    "back\\",
    "??/",
    "two\nlines\r",
    "größe 猫 🐈",
    "\t1",
    "class",
    "restrict",
    "%s",
    "",
)


@pytest.mark.parametrize("compiler", [("gcc", "-std=c99"), ("g++", "-x", "c++")])
def test_users_names_stay_text(compiler, tmp_path, run):
    builder = graph.GraphBuilder()
    for text in TEXTS[:-1]:
        builder.output(f"{text} ", builder.pointwise(lambda a: -a, builder.input(text, ("time", 1))), ("time", 1))
    metadata = Metadata(labels=TEXTS, vocabulary=TEXTS[::-1], input_columns=TEXTS[:2])
    program = """
    #include <stdio.h>
    #include "model.h"
    const char *labels[] = MODEL_LABELS, *words[] = MODEL_VOCABULARY, *columns[] = MODEL_INPUT_COLUMNS;
    int main(void) {
        for (int i = 0; i < MODEL_LABEL_COUNT; i++) printf("%s|%s|", labels[i], words[MODEL_VOCABULARY_SIZE - 1 - i]);
        return printf("%s", columns[MODEL_INPUT_COLUMN_COUNT - 1]) < 0;
    }"""
    write(tmp_path, replace(builder.finish(), metadata=metadata), "c", program=program)
    run(*compiler, *WARNINGS, "main.c", "model.c")
    assert run("./a.out").decode("utf-8") == "".join(f"{each}|{each}|" for each in TEXTS) + TEXTS[1]


@pytest.mark.parametrize("target", ["c", "host"])
def test_a_frame_may_hold_tokens_beside_floats(target, tmp_path, run):
    builder, table = graph.GraphBuilder(), np.arange(12, dtype=np.float32).reshape(4, 3)
    x, token = builder.input("x", ("time", 3)), builder.input("id", ("time",), integer=True)
    builder.output(
        "y", builder.pointwise(lambda a, b: a * b, x, builder.add(graph.Embedding(table), token)), ("time", 3)
    )
    program = """
    #include <stdio.h>
    #include "model.h"
    int main(void) {
        static model_state state;
        model_number x[MODEL_INPUT_SIZE];
        float y[MODEL_OUTPUT_SIZE];
        for (int i = 0; i < 3; i++) x[MODEL_INPUT_0_OFFSET + i].real = -0.5f;
        x[MODEL_INPUT_1_OFFSET].whole = 3;
        if (model_step(&state, x, y)) return 1;
        x[MODEL_INPUT_1_OFFSET].whole = MODEL_INPUT_1_TOKENS;
        return model_step(&state, x, y) != -1 || fwrite(y, sizeof y, 1, stdout) != 1;
    }"""
    write(tmp_path, builder.finish(), target, program=program)
    run("gcc", *STRICT, "-O2", "main.c", "model.c" if target == "c" else "model.o")
    np.testing.assert_array_equal(np.frombuffer(run("./a.out"), "f4"), -0.5 * table[3])


@pytest.mark.parametrize("window", [graph.Window(3, stride=2, before=1, after=1), graph.Window(6)], ids=["2", "1"])
@pytest.mark.parametrize("summed", [False, True])
def test_the_header_says_how_many_frames_a_run_writes(window, summed, tmp_path, run):
    builder = graph.GraphBuilder()
    backwards = builder.add(graph.Reverse(), builder.input("x", ("time", 1)))
    builder.output("y", builder.reduce(builder.add(window, backwards), "sum", [0]), ("time", 1))
    if summed:
        builder.output("total", builder.over_time(backwards, "sum"), (1,))
    room = "< (stated ? stated : 1)" if summed else "!= stated"
    program = f"""
    #include <stdio.h>
    #include "model.h"
    model_state state;
    float x[9], y[20][MODEL_OUTPUT_SIZE], work[MODEL_WORK_SIZE(9)];
    int main(void) {{
        for (size_t frames = 1; frames <= 9; frames++) {{
            size_t written = 0, stated = MODEL_OUTPUT{"_0" * summed}_FRAMES(frames);
            for (int t = 0; t < 20; t++) y[t][0] = 1;
            model_run(&state, x, y[0], frames, work);
            for (int t = 0; t < 20; t++) written += y[t][0] == 0;
            if (written != stated || MODEL_OUTPUT_FRAMES(frames) {room}) return 1;
            putchar((int)written);
        }}
        return 0;
    }}"""
    write(tmp_path, builder.finish(), "c", program=program)
    run("gcc", *STRICT, "main.c", "model.c")
    assert list(run("./a.out")) == ([1, 1, 2, 2, 3, 3, 4, 4, 5] if window.stride == 2 else [0] * 5 + [1, 2, 3, 4])


# Copies a 16-bit mono WAV file through the model, and takes the model's latency out.
DENOISER = """
#include <stdio.h>
#include "model.h"
int main(void) {
    static model_state state;
    unsigned char header[44];
    int16_t hop[MODEL_INPUT_SIZE];
    float x[MODEL_INPUT_SIZE], y[MODEL_OUTPUT_SIZE];
    long taken = 0, given = -MODEL_LATENCY;
    if (!fread(header, 44, 1, stdin) || header[24] + 256L * header[25] != MODEL_SAMPLE_RATE) return 1;
    fwrite(header, 44, 1, stdout);
    do {
        int count = fread(hop, 2, MODEL_INPUT_SIZE, stdin);
        for (int i = 0; i < MODEL_INPUT_SIZE; i++) x[i] = i < count ? hop[i] / 32768.0f : 0;
        model_step(&state, x, y);
        taken += count;
        for (int i = 0; i < MODEL_OUTPUT_SIZE && given < taken; i++) {
            int16_t sample = y[i] * 32768;
            if (given++ >= 0) fwrite(&sample, 2, 1, stdout);
        }
    } while (given < taken);
    return 0;
}
"""


def gtcrn_as_one_step(folder, spectra, _):
    """The model's file, its output by ONNX Runtime, and the silence that its first frame needs."""
    step, frames = session(folder / "gtcrn.onnx"), []
    caches = {each.name: np.zeros(each.shape, np.float32) for each in step.get_inputs()[1:]}
    for frame in spectra.split(1, 2):
        y, *carried = step.run(None, {"mix": frame.numpy(), **caches})
        caches = dict(zip(caches, carried, strict=True))
        frames.append(torch.tensor(y))
    return folder / "gtcrn.onnx", torch.cat(frames, 2), 0


def gtcrn_as_a_module(folder, spectra, path):
    module = runpy.run_path(str(folder / "gtcrn.py"))["GTCRN"]().eval().requires_grad_(False)
    module.load_state_dict(torch.load(folder / "model_trained_on_dns3.tar", "cpu")["model"])
    grukit.save(module, path, example=spectra[:, :, :20], time_axis=2)
    return path, module(spectra), 256


@pytest.mark.filterwarnings("ignore")  # the exporter's own
@pytest.mark.parametrize("gtcrn", [gtcrn_as_one_step, pytest.param(gtcrn_as_a_module, marks=thorough)])
def test_gtcrn_as_c_cleans_a_recording(gtcrn, shared, tmp_path, run):
    folder, transform = shared / "models/gtcrn", (512, 256, 512, torch.hann_window(512).sqrt())
    samples, rate = soundfile.read(folder / "mix.wav", 3 * 16000, dtype="int16")
    noisy = samples / np.float32(32768)
    padded = torch.tensor(np.pad(noisy, (0, 512)))  # A stream hears silence before and after the recording.
    spectra = torch.view_as_real(torch.stft(padded, *transform, pad_mode="constant", return_complex=True))[None]
    model, enhanced, silence = gtcrn(folder, spectra, tmp_path / "gtcrn.safetensors")
    want = torch.istft(torch.view_as_complex(enhanced[0].contiguous()), *transform, length=len(noisy)).numpy()
    assert np.abs(want - noisy).max() > 0.05

    options = "--stft", "512,256,sqrt-hann", "--target", "c", "--no-check"
    assert command("compile", model, *options, "--out", tmp_path)[0] == 0
    (tmp_path / "main.c").write_text(DENOISER, "utf-8")
    run("gcc", *STRICT, "-O2", "main.c", "model.c")
    soundfile.write(tmp_path / "noisy.wav", np.pad(samples, (silence, 0)), rate, "PCM_16")
    (tmp_path / "clean.wav").write_bytes(run("./a.out", data=(tmp_path / "noisy.wav").read_bytes()))
    np.testing.assert_allclose(soundfile.read(tmp_path / "clean.wav")[0][silence:], want, atol=1e-4)
