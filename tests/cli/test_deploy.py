"""Which files `grukit compile` replaces, and `grukit info`."""

import os
from pathlib import Path

import pytest
import torch
from formats.support import command

import grukit

OBJECT, HEADER = Path("model.o"), Path("model.h")


@pytest.fixture(autouse=True)
def two_models(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, hidden in (("old", 2), ("new", 3)):
        grukit.save(torch.nn.RNN(2, hidden), f"{name}.safetensors")


def compiled(name):
    return command("compile", f"{name}.safetensors", "--out", ".")


def as_release_0_1_0():
    """That release wrote no checksums, and its object had a local symbol for its loop."""
    assert compiled("old")[0] == 0
    HEADER.write_bytes(HEADER.read_bytes().partition(b"\n/* grukit replaces")[0])
    OBJECT.write_bytes(b"\x7fELF\0model_reset\0model_step\0model_run\0sweep.12\0")


def with_windows_line_ends():
    assert compiled("old")[0] == 0
    HEADER.write_bytes(HEADER.read_bytes().replace(b"\n", b"\r\n"))


@pytest.mark.parametrize("earlier", [lambda: compiled("old"), as_release_0_1_0, with_windows_line_ends])
def test_compile_replaces_its_own_files(earlier):
    earlier()
    before = OBJECT.read_bytes()
    assert compiled("new")[0] == 0
    assert OBJECT.read_bytes() != before and b"MODEL_OUTPUT_SIZE 3" in HEADER.read_bytes()


@pytest.mark.parametrize("earlier", [lambda: None, lambda: compiled("old"), as_release_0_1_0])
@pytest.mark.parametrize("path", [OBJECT, HEADER])
def test_compile_keeps_a_file_that_the_user_wrote_or_edited(earlier, path):
    earlier()
    kept = HEADER.read_bytes() if path == HEADER and path.exists() else b""
    path.write_bytes(kept + b"int model_run, model_reset;\n")
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    code, text = compiled("new")
    assert code == 1 and "exists, and was not written by grukit" in text
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


def test_compile_finishes_after_it_was_stopped_between_its_two_files():
    assert compiled("new")[0] == 0
    HEADER.unlink()
    assert compiled("new")[0] == 0 and HEADER.exists()


def test_info_names_the_version_and_the_cells():
    code, text = command("info")
    assert code == 0 and f"grukit {grukit.__version__}" in text and all(name in text for name in grukit.cells.CELLS)
