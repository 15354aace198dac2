"""What `grukit compile` says, checks and refuses."""

import re
from dataclasses import replace

import pytest
from deploy.programs import STRICT, compile_command, write
from graphs import RandomGraph
from networks import stack

from grukit import graph
from grukit.deploy import build, tools
from grukit.deploy.check import checked
from grukit.equations import log

SMALL = graph.chain((stack("gru", 5, 4),))


def listing(folder):
    return sorted(each.name for each in folder.iterdir())


@pytest.mark.parametrize("target", ["c", "host", "cortex-m3", "cortex-m55", "wasm32"])
def test_it_gives_the_sizes_and_runs_the_result(target, tmp_path, unavailable):
    code, text = compile_command(tmp_path, SMALL, "--target", target)
    if "Not checked: that needs" in text:
        unavailable(text)
    assert code == 0 and re.search(r"flash [\d,]+ bytes.* RAM [\d,]+ bytes.* Checked ", text)
    assert bool(re.search(r"stack [1-9][\d,]* bytes", text)) == (target != "wasm32")


@pytest.mark.parametrize(("seed", "kind"), [(1, "streams"), (4, "streams"), (2, "whole"), (6, "whole"), (0, "step")])
def test_graphs_of_several_inputs_and_outputs_pass(seed, kind, tmp_path, run):
    run("cc", "--version")
    assert checked(write(tmp_path, RandomGraph(seed, kind).graph, "host")).startswith("Checked")


@pytest.mark.parametrize(
    ("target", "reason"),
    [("c", "needs a C compiler"), ("cortex-m4", "needs arm-none-eabi-gcc"), ("rv32imc", "needs qemu-riscv32")],
)
def test_without_the_tools_it_says_what_it_lacks(target, reason, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr(tools.util, "find_spec", lambda name: None)
    code, text = compile_command(tmp_path, SMALL, "--target", target)
    assert code == 0 and f"Not checked: that {reason}" in text and "model.h" in listing(tmp_path)


@pytest.mark.parametrize(
    ("right", "wrong", "message"),
    [("1.0f - ", "0.9f - ", "is off by"), ("return (int)(int32_t)run(", "__builtin_trap(); return run(", "a fault")],
)
def test_a_failed_check_writes_nothing(right, wrong, message, tmp_path, monkeypatch, run):
    run("cc", "--version")
    source = build.source
    monkeypatch.setattr(build, "source", lambda native: source(native).replace(right, wrong))
    code, text = compile_command(tmp_path, SMALL, "--target", "c")
    assert code == 1 and "failed its check" in text and message in text and listing(tmp_path) == ["saved.safetensors"]
    assert compile_command(tmp_path, SMALL, "--target", "c", "--no-check")[0] == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--target", "sparc-sun-solaris"], "not a target"),
        (["--target", 'aarch64-linux"\n'], "not a target"),
        (["--target", "x86_64", "--cpu", "z80"], "x86-64-v3"),
        (["--target", "thumbv6m-none-eabihf"], "no floating-point unit"),
        (["--target", "c", "--cpu", "cortex-m4"], "leave --cpu out"),
        (["--name", "a*/ b"], "C identifier"),
        (["--name", "mine"], "not written by grukit"),
    ],
)
def test_bad_options_are_named_and_write_nothing(options, message, tmp_path):
    (tmp_path / "mine.h").write_text("int mine;")
    code, text = compile_command(tmp_path, SMALL, *options)
    assert code == 1 and message in text and listing(tmp_path) == ["mine.h", "saved.safetensors"]


def test_another_target_removes_the_files_that_no_longer_fit_the_header(tmp_path):
    assert compile_command(tmp_path, SMALL, "--no-check")[0] == 0
    code, text = compile_command(tmp_path, SMALL, "--target", "c", "--no-check")
    assert code == 0 and "model.o: removed" in text and listing(tmp_path) == ["model.c", "model.h", "saved.safetensors"]
    (tmp_path / "model.c").write_text("/* edited */")
    assert compile_command(tmp_path, SMALL, "--no-check")[0] == 0
    assert (tmp_path / "model.c").read_text() == "/* edited */"


@pytest.mark.parametrize("target", ["c", "host"])
def test_a_model_without_weights(target, tmp_path, run):
    run("cc", "--version")
    builder = graph.GraphBuilder()
    builder.output("y", builder.pointwise(lambda a: a * a, builder.input("x", ("time", 3))), ("time", 3))
    assert checked(write(tmp_path, builder.finish(), target)).startswith("Checked")


def test_a_model_that_takes_only_positive_numbers_is_checked_on_those(tmp_path, run):
    run("cc", "--version")
    builder = graph.GraphBuilder()
    logarithms = builder.pointwise(log, builder.input("x", ("time", 40)))
    builder.output("y", builder.add(stack("gru", 40, 3), logarithms), ("time", 3))
    assert checked(write(tmp_path, builder.finish(), "c")).startswith("Checked")


def test_a_run_refuses_more_frames_than_the_model_has_positions(tmp_path, run):
    network = graph.chain((stack("gru", 5, 4, reverse=(False, True)),))
    program = """
    #include "model.h"
    model_state state;
    float x[9 * MODEL_INPUT_SIZE], y[9 * MODEL_OUTPUT_SIZE], work[MODEL_WORK_SIZE(9)];
    int main(void) {
        return model_run(&state, x, y, MODEL_MOST_FRAMES, work) || model_run(&state, x, y, 9, work) != -1;
    }
    """
    built = write(tmp_path, replace(network, inputs=(replace(network.inputs[0], longest=8),)), "c", program=program)
    run("cc", *STRICT, "main.c", "model.c")
    run("./a.out")
    assert "on 8 random frames" in checked(built)


def test_a_run_refuses_fewer_frames_than_the_model_selects(tmp_path, run):
    builder = graph.GraphBuilder()
    backwards = builder.add(graph.Reverse(), builder.input("x", ("time", 1)))
    builder.output("y", builder.add(graph.Last(fewest=3), backwards), (1,))
    program = """
    #include "model.h"
    model_state state;
    float x[] = {7, 8, 9}, y[1], work[MODEL_WORK_SIZE(3)];
    int main(void) {
        if (model_run(&state, x, y, 2, work) != -1) return 1;
        return model_run(&state, x, y, MODEL_FEWEST_FRAMES, work) || y[0] != 7;
    }
    """
    write(tmp_path, builder.finish(), "c", program=program)
    run("cc", *STRICT, "main.c", "model.c")
    run("./a.out")


def test_an_assumed_sample_rate_is_named(tmp_path):
    gains = graph.chain((stack("gru", 9, 9),))
    assert "assumed to be 16000 Hz" in compile_command(tmp_path, gains, "--stft", "16,8,hann,mask", "--no-check")[1]
