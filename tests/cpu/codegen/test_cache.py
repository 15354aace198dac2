import os
import shutil
import subprocess
import sys
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
from networks import expected, stack

import grukit
from grukit.cpu.codegen import cache, jit
from grukit.graph import chain
from grukit.runtime import Model

NETWORK, X = chain((stack("rnn", 2, 3),)), np.ones((4, 1, 2))


@pytest.fixture
def folder(tmp_path, monkeypatch):
    Model(NETWORK)(X)  # a process loads the binding once
    monkeypatch.setenv("GRUKIT_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


def compilations():
    with mock.patch.object(jit, "object_code", wraps=jit.object_code) as compiled:
        np.testing.assert_allclose(Model(NETWORK)(X)[0], expected(NETWORK, X)[0], atol=1e-6)
    return compiled.call_count


def test_a_damaged_kernel_is_compiled_again(folder):
    assert [compilations(), compilations()] == [1, 0]
    (file,) = folder.iterdir()
    good = file.read_bytes()
    for damaged in (b"", good[:40], good[:-1], good[:999] + bytes([good[999] ^ 1]) + good[1000:]):
        file.write_bytes(damaged)
        assert [compilations(), compilations()] == [1, 0]


def test_a_kernel_that_anybody_could_have_written_is_not_run(folder):
    compilations()
    next(folder.iterdir()).chmod(0o666)
    assert compilations() == 1


def test_a_cache_that_cannot_be_written_costs_only_time(folder):
    folder.write_text("a file is in the way")
    assert [compilations(), compilations()] == [1, 1]


def test_the_cache_is_bounded_and_leaves_other_files_alone(folder):
    folder.mkdir()
    (folder / "notes.txt").write_text("mine")
    for index in range(30):
        cache.write(cache.key(str(index)), b"code", cache.KERNELS._replace(most_files=8))
    assert len(list(folder.glob("*.kernel"))) <= 8 and (folder / "notes.txt").exists()


def test_processes_start_at_once_without_a_compiler_or_torch(folder, tmp_path):
    grukit.save(NETWORK, tmp_path / "model.safetensors")
    program = "import sys, grukit; print(grukit.load(sys.argv[1]).stream().step([1, 1])[0])"
    program += "; assert 'torch' not in sys.modules"
    command = [sys.executable, "-c", program, tmp_path / "model.safetensors"]
    started = [subprocess.Popen(command, stdout=subprocess.PIPE, env=os.environ | {"PATH": ""}) for _ in range(8)]
    for process in started:
        assert float(process.communicate()[0]) == pytest.approx(expected(NETWORK, X)[0][0, 0, 0], abs=1e-6)
        assert process.returncode == 0
    assert [each.suffix for each in folder.iterdir()] == [".kernel"] * 2  # the model's, and the binding


def test_a_change_to_any_module_that_a_generator_loads_changes_the_key(tmp_path):
    shutil.copytree(Path(grukit.__file__).parent, tmp_path / "grukit", ignore=shutil.ignore_patterns("__pycache__"))
    program = """
import importlib, pathlib, pkgutil, sys, grukit.cpu
from grukit.cpu.codegen import cache
for module in pkgutil.walk_packages(grukit.cpu.__path__, "grukit.cpu."):
    importlib.import_module(module.name)
files = [pathlib.Path(module.__file__) for name, module in sys.modules.items() if name.startswith("grukit")]
keys = {cache.key("")}
for file in files:
    assert file.is_relative_to(pathlib.Path.cwd())
    file.write_bytes(file.read_bytes() + b"#")
    cache._generator_digest.cache_clear()
    keys.add(cache.key(""))
assert len(keys) == len(files) + 1 > 30
"""
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
