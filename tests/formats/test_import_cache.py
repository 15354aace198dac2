"""The cache of imported graphs gives the same model as the file, or none."""

import os
from unittest import mock

import numpy as np
import onnx
import pytest
from onnx import TensorProto, helper, numpy_helper

import grukit
from grukit.formats import import_cache, loading, model_file


@pytest.fixture
def folder(tmp_path, monkeypatch):
    monkeypatch.setenv("GRUKIT_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(import_cache, "FEWEST_NODES", 1)
    return tmp_path / "cache"


def write(path, weight, **options):
    x, h, y, g = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [1, 2]) for name in "xhyg")
    nodes = [helper.make_node("MatMul", ["x", "w"], ["y"]), helper.make_node("Add", ["y", "h"], ["g"])]
    graph = helper.make_graph(nodes, "g", [x, h], [y, g], [numpy_helper.from_array(np.full((2, 2), weight, "f"), "w")])
    onnx.save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 14)]), path, **options)
    return path


def loaded(path, **options):
    """The model, and whether a reader opened its file."""
    with mock.patch.object(loading, "open_reader", wraps=loading.open_reader) as opening:
        return grukit.load(path, **options), opening.called


def weight(model):
    return next(node.operation.weight[0, 0] for node in model.graph.nodes if hasattr(node.operation, "weight"))


def test_other_content_or_options_are_imported_anew(folder, tmp_path):
    path = write(tmp_path / "m.onnx", 1)
    assert [loaded(path)[1] for _ in range(2)] == [True, False]
    model, opened = loaded(path, precision="int8", threads=1)
    assert (opened, model.precision, model.threads) == (False, "int8", 1)
    assert loaded(path, carry={"g": "h"})[0].graph.carries == (("g", "h"),) and not loaded(path)[0].graph.carries
    with pytest.raises(ValueError, match="activation has no place here"):
        loaded(path, activation="relu")
    before = path.stat()
    os.utime(write(path, 2), ns=(before.st_atime_ns, before.st_mtime_ns))
    assert weight(loaded(path)[0]) == 2
    assert os.name == "nt" or {each.stat().st_mode & 0o77 for each in folder.glob("*.graph")} == {0}


def test_a_damaged_or_misplaced_entry_is_ignored(folder, tmp_path):
    paths = [write(tmp_path / f"{each}.onnx", each) for each in (1, 2)]
    for path in paths:
        loaded(path)
    first, second = folder.glob("*.graph")
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-1])
    assert [(weight(model), opened) for model, opened in map(loaded, paths)] == [(1, True), (2, True)]


def test_external_data_is_read_each_time(folder, tmp_path):
    path = write(tmp_path / "m.onnx", 1, save_as_external_data=True, location="data", size_threshold=0)
    loaded(path)
    (tmp_path / "data").write_bytes(np.full(4, 3, "<f4").tobytes())
    assert weight(loaded(path)[0]) == 3


def test_a_public_model_comes_back_whole(folder, shared):
    (first, _), (second, opened) = (loaded(shared / "models/gtcrn/gtcrn.onnx") for _ in range(2))
    assert not opened and (second.graph.inputs, second.graph.outputs) == (first.graph.inputs, first.graph.outputs)
    assert model_file.encode(second.graph, "float32") == model_file.encode(first.graph, "float32")
