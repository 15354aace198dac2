"""C programs around compiled models, as users write them."""

import os

import pytest
from formats.support import command

import grukit
from grukit.deploy.build import build
from grukit.deploy.targets import target_named
from grukit.runtime import Model

EVERYTHING = bool(os.environ.get("GRUKIT_TEST_ALL"))
thorough = pytest.mark.skipif(not EVERYTHING, reason="runs with GRUKIT_TEST_ALL=1")
WARNINGS = ("-Wall", "-Wextra", "-Werror", "-pedantic")
STRICT = ("-std=c99", *WARNINGS)
SANITISED = ("-fsanitize=address,undefined,float-cast-overflow", "-fno-sanitize-recover=all")

# Reads 40 frames, and writes the outputs of `run`, and then of `step` after a reset or else of a second `run`.
# It uses only what 0.1.0 had.
PROGRAM = """
#include <stdio.h>
#include "model.h"
#ifndef MODEL_OUTPUT_FRAMES
#define MODEL_OUTPUT_FRAMES(frames) frames
#endif
static model_state state;
#ifdef MODEL_TOKENS
static int32_t x[40], unknown = MODEL_TOKENS;
#else
static float x[40 * MODEL_INPUT_SIZE];
#endif
static float y[MODEL_OUTPUT_FRAMES(40) * MODEL_OUTPUT_SIZE];
int main(void) {
    if (fread(x, sizeof x, 1, stdin) != 1) return 1;
#ifdef MODEL_WORK_SIZE
    static float work[MODEL_WORK_SIZE(40)];
    for (int i = 0; i < 2; i++) {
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
    return 0;
}
"""


def write(folder, graph, target, precision="float32", name="model", program=PROGRAM):
    """The files of a build, and main.c."""
    built = build(Model(graph, precision), target_named(target), name)
    for file, content in built.files.items():
        (folder / file).write_bytes(content)
    (folder / "main.c").write_text(program, "utf-8")
    return built


def compile_command(folder, source, *options):
    grukit.save(source, folder / "saved.safetensors")
    return command("compile", folder / "saved.safetensors", "--out", folder, *options)
