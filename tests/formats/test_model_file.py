import json
import os
import subprocess
import sys
import zlib
from contextlib import suppress
from random import Random

import interpreter
import numpy as np
import pytest
import safetensors
import safetensors.numpy
import torch
from formats.support import DATA, assert_close, leaky, noise, places, shaken
from graphs import RandomGraph

import grukit
from grukit import nn
from grukit.cells import ONE_SIZE_CELLS
from grukit.errors import ModelError
from grukit.formats import model_file
from grukit.graph import Convolution, GraphBuilder

pytestmark = pytest.mark.usefixtures("plain_torch")
VERSION_1 = DATA / "version1.safetensors"


def parts(path):
    with safetensors.safe_open(path, "numpy") as file:
        names = [name for name in list(file.keys()) if name != "sha256"]
        return json.loads(file.metadata()["grukit"]), {name: file.get_tensor(name) for name in names}


def rewrite(path, description, tensors):
    """Without a checksum, as another program might write it."""
    safetensors.numpy.save_file(tensors, path, {"grukit": json.dumps(description)})
    return path


@pytest.mark.parametrize("name", ONE_SIZE_CELLS)
def test_every_cell_comes_back_with_its_class_and_weights(name, tmp_path):
    layer = shaken(nn.LAYERS[name](3, 4, 2, batch_first=True, dropout=0.25, bidirectional=True))
    grukit.save(layer, tmp_path / "m.safetensors")
    model = grukit.load(tmp_path / "m.safetensors")
    back = model.to_torch()
    assert model.batch_first and repr(back) == repr(layer)
    torch.testing.assert_close(back.state_dict(), layer.state_dict(), rtol=0, atol=0)


@pytest.mark.parametrize(
    "options",
    [
        {"reverse": True, "flip_output": True},
        {"bidirectional": True, "share_directions": True},
        {"initial_state": (torch.ones(1, 4), -torch.ones(1, 4))},
        {"dtype": torch.float64, "bias": False, "layer_norm": True, "recurrent_dropout": 0.5},
    ],
)
def test_a_users_cell_comes_back_with_its_options(options, tmp_path):
    layer = shaken(nn.Recurrent(leaky, 3, 4, **options))
    grukit.save(layer, tmp_path / "m.safetensors")
    back, x = grukit.load(tmp_path / "m.safetensors").to_torch(), torch.tensor(noise(5, 2, 3)).to(options.get("dtype"))
    assert repr(back) == repr(layer)
    assert_close(back(x), layer(x), 0)


def test_a_file_of_version_1_runs_without_torch_onnx_or_h5py():
    script = (
        "import sys, numpy, grukit; stored = numpy.load(sys.argv[2]);"
        "output = grukit.load(sys.argv[1])(stored['x'])[0];"
        "assert abs(output - stored['output']).max() < 1e-5;"
        "assert not {'torch', 'onnx', 'h5py'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", script, VERSION_1, DATA / "version1.npz"], check=True)


def test_version_1_migrates_with_its_layers_and_tensors(tmp_path):
    grukit.save(grukit.load(VERSION_1), path := tmp_path / "m.safetensors")
    (old, old_tensors), (new, tensors), stored = parts(VERSION_1), parts(path), np.load(DATA / "version1.npz")
    assert new["version"] == 2 and new["operations"] == old["layers"]
    np.testing.assert_equal(tensors, old_tensors)
    assert_close(grukit.load(path)(stored["x"])[0], stored["output"])


@pytest.mark.parametrize("kind", ["whole", "streams", "step"])
def test_any_graph_comes_back_exactly(kind, tmp_path):
    for seed in range(25):
        made = RandomGraph(seed, kind)
        grukit.save(made.graph, path := tmp_path / "m.safetensors")
        back, inputs = grukit.load(path).graph, made.inputs(9, 2)
        assert (back.inputs, back.outputs, back.carries) == (made.graph.inputs, made.graph.outputs, made.graph.carries)
        np.testing.assert_equal(interpreter.run(back, inputs), interpreter.run(made.graph, inputs))


@pytest.mark.parametrize(("precision", "share"), [("float32", 1.05), ("bfloat16", 0.55), ("int8", 0.3)])
def test_shared_weights_and_index_maps_take_little_room(precision, share, tmp_path):
    b, weight = GraphBuilder(), noise(128, 3, 128)
    x, convolution = b.input("x", (128, 128)), Convolution(weight, None, 1, (1,), (1,), ((1, 1),), (1,))
    for _ in range(4):
        x = b.add(convolution, b.transpose(x, (1, 0)))
    b.output("y", x, x.shape)
    grukit.save(b.finish(), path := tmp_path / "m.safetensors", precision)
    assert path.stat().st_size < share * weight.nbytes
    nodes = grukit.load(path).graph.nodes
    assert nodes[1].operation is nodes[3].operation and abs(nodes[1].operation.weight - weight).max() < 0.02


def test_a_changed_graph_is_refused_or_valid(tmp_path):
    random, path, opened = Random(0), tmp_path / "m.safetensors", 0
    for seed in range(20):
        grukit.save(RandomGraph(seed, "whole").graph, source := tmp_path / "source.safetensors")
        for _ in range(30):
            model, tensors = parts(source)
            if random.random() < 0.8:
                container, key = random.choice([each for each in places(model) if "equations" not in each])
                container[key] = random.choice(ODD)
            else:
                tensors[random.choice(sorted(tensors))] = np.ones(
                    random.choice([(), (5,), (2, 3)]), random.choice("fBb")
                )
            with suppress(ModelError):
                opened += bool(grukit.load(rewrite(path, model, tensors)))
    assert 0 < opened < 200


@pytest.mark.parametrize(
    ("shape", "differences", "message"),
    [([2], [1, 1], "outside 2 values"), ([2], [0] * 10**6, "do not fill"), ([2**20, 2**20], [0], "a frame holds")],
    ids=["outside", "too many", "too large"],
)
def test_hostile_indices(shape, differences, message, tmp_path):
    b = GraphBuilder()
    b.output("y", b.move(np.flip, b.input("x", (2,))), (2,))
    grukit.save(b.finish(), path := tmp_path / "m.safetensors")
    model, _ = parts(path)
    model["operations"][0]["shape"] = shape
    stored = np.frombuffer(zlib.compress(np.array(differences, "<i4").tobytes()), np.uint8)
    with pytest.raises(ModelError, match=message):
        grukit.load(rewrite(path, model, {"0.index": stored}))


def test_layers_of_a_chain_and_the_folder_of_a_run(tmp_path):
    net = shaken(nn.Sequential(torch.nn.Linear(3, 4), nn.GRU(4, 5), torch.nn.Tanh(), nn.MGU(5, 2)))
    grukit.save(net, tmp_path / "model.safetensors")
    layers, x = grukit.load_layers(tmp_path), noise(4, 1, 5)
    assert list(layers) == ["1", "3"]
    assert_close(layers["3"](x), net[3](torch.tensor(x)))


@pytest.mark.parametrize(("precision", "share", "error"), [("int8", 0.28, 1 / 254), ("bfloat16", 0.52, 2**-8)])
def test_smaller_precisions(precision, share, error, tmp_path):
    layer, paths = nn.GRU(256, 256), [tmp_path / f"{each}.safetensors" for each in ("full", "small", "again")]
    grukit.save(layer, paths[0])
    grukit.save(grukit.load(paths[0], precision=precision), paths[1])
    assert paths[1].stat().st_size < share * paths[0].stat().st_size
    model = grukit.load(paths[1])
    assert (model.precision, grukit.load(paths[1], precision="float32").precision) == (precision, "float32")
    assert (model.to_torch().weight_hh_l0 - layer.weight_hh_l0).abs().max() <= error / 16  # weights lie within 1/16
    grukit.save(model, paths[2])
    assert_close(list(parts(paths[2])[1].values()), list(parts(paths[1])[1].values()), 1e-9)


def test_a_small_convolution_keeps_its_weights_in_int8_and_opens_with_scales_too(tmp_path):
    path, builder, weight, x = tmp_path / "m.safetensors", GraphBuilder(), noise(16, 8), noise(5, 1, 8)
    builder.output(
        "y", builder.add(Convolution(weight), builder.input("x", ("time", "batch", 8))), ("time", "batch", 16)
    )
    model = grukit.Model(builder.finish(), "int8")
    grukit.save(model, path)
    for each in (model, grukit.load(path)):
        np.testing.assert_allclose(each(x)[0], x @ weight.T, atol=1e-5)
    values = np.rint(20 * weight).astype(np.int8)
    rewrite(path, parts(path)[0], {"0.weight": values, "0.weight.scale": np.full(16, 0.05, np.float32)})
    np.testing.assert_allclose(grukit.load(path)(x)[0], x @ values.T * 0.05, atol=1e-5)
    rewrite(path, parts(path)[0], {"0.weight": values})
    with pytest.raises(ModelError, match="convolution's weight"):
        grukit.load(path)


def test_a_failed_save_leaves_the_old_file(tmp_path, monkeypatch):
    path = tmp_path / "m.safetensors"
    grukit.save(nn.GRU(2, 2), path)
    before = path.read_bytes()

    def full_disk(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full_disk)
    with pytest.raises(OSError, match=r"m\.safetensors: No space left"):
        grukit.save(nn.GRU(2, 3), path)
    assert path.read_bytes() == before and os.listdir(tmp_path) == [path.name]


@pytest.mark.parametrize(
    ("model", "name", "options", "message"),
    [
        (nn.Sequential(nn.GRU(2, 2), torch.nn.Conv1d(2, 2, 1)), "m.safetensors", {}, "Conv1d"),
        (nn.GRU(2, 2), "m.pt", {}, r"must end in \.safetensors, \.onnx or \.json"),
        (nn.GRU(2, 2), "m.onnx", {"precision": "int8"}, "written in float32"),
        (nn.GRU(2, 2), "m.safetensors", {"precision": "int4"}, "int4"),
        (nn.GRU(2, 2), "missing/m.safetensors", {}, "No such file or directory"),
        ({"weight": 1}, "m.safetensors", {}, "not dict"),
    ],
)
def test_what_cannot_be_saved(model, name, options, message, tmp_path):
    with pytest.raises((ValueError, TypeError, OSError), match=message):
        grukit.save(model, tmp_path / name, **options)
    assert not os.listdir(tmp_path)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda content: b"", "empty"),
        (lambda content: content[:-1], "damaged or incomplete"),
        (lambda content: content[:-1] + bytes([content[-1] ^ 1]), "checksum"),
        (lambda content: (2**40).to_bytes(8, "little") + content[8:], "the limit is"),
        (lambda content: content.replace(b'version\\":1', b'version\\":3'), "newer.*upgrade grukit"),
        (lambda content: b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        (lambda content: b"<!DOCTYPE html>", "not a model file"),
        (lambda content: b'{"layers": []}', "JSON text, which is not supported"),
    ],
)
def test_damaged_files(change, message, written):
    with pytest.raises(ValueError, match=rf"m\.safetensors: .*{message}"):
        grukit.load(written(change(VERSION_1.read_bytes()), "m.safetensors"))


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda model, tensors: tensors.pop("1.l0.W_z"), r"1\.l0\.W_z is missing"),
        (lambda model, tensors: tensors.update(more=np.zeros(1)), "'more' belongs to no layer"),
        (lambda model, tensors: tensors.update({"1.l0.U_z": np.zeros((9, 9))}), "U_z of layer 0 has the shape"),
        (lambda model, tensors: model["layers"][1].update(num_layers=10**9), "num_layers"),
        (lambda model, tensors: model["layers"][1].update(peepholes=True), "unknown field `peepholes`"),
        (lambda model, tensors: model["layers"][1]["equations"]["nodes"].append(["exec", [], "x"]), "exec"),
        (lambda model, tensors: model["layers"].extend(model["layers"][-1:] * 300), "length <= 256.*layers"),
        (lambda model, tensors: model.update(precision="int8"), "not a matrix in int8"),
    ],
)
def test_invalid_descriptions(change, message, tmp_path):
    model, tensors = parts(VERSION_1)
    change(model, tensors)
    with pytest.raises(ValueError, match=message):
        grukit.load(rewrite(tmp_path / "m.safetensors", model, tensors))


ODD = [None, True, -1, 0, 1, 2, 7, 10**30, 0.5, 1e39, float("nan"), "", "add", "h", "W_z", "../x", [], [0], [[]], {}]


def test_a_changed_description_or_tensor_is_refused_or_runs(tmp_path):
    random, opened = Random(0), []
    for _ in range(500):
        model, tensors = parts(VERSION_1)
        shallow = [(each, key) for each in (model, *model["layers"]) for key in each]
        if options := random.choice([None, shallow, list(places(model))]):
            container, key = random.choice(options)
            container[key] = random.choice(ODD)
        else:
            name = random.choice(sorted(tensors))
            shape = random.choice([(), (0,), (1,), (4, 0), (3, 4, 1), tensors[name].shape])
            tensors[name] = np.zeros(shape, random.choice(["f2", "f4", "f8", "i1", "i8", "u2", "?"]))
        with suppress(ModelError):
            opened.append(grukit.load(rewrite(tmp_path / "m.safetensors", model, tensors)))
    assert 20 < len(opened) < 150
    for model in opened[::5]:  # Each may need a kernel of its own.
        assert model(np.zeros((1, 2), np.int64))[0].shape[:2] == (1, 2)


def test_no_flipped_bit_changes_the_result(written):
    content, stored, random = VERSION_1.read_bytes(), np.load(DATA / "version1.npz"), Random(0)
    opened = [grukit.load(written(content, "m.safetensors"))]
    for place in random.sample(range(len(content)), 300):
        flipped = content[:place] + bytes([content[place] ^ 1 << random.randrange(8)]) + content[place + 1 :]
        with suppress(ModelError):
            opened.append(grukit.load(written(flipped, "m.safetensors")))
    for model in opened:
        assert_close(model(stored["x"])[0], stored["output"])


@pytest.mark.parametrize("bug", [TypeError, KeyError, ValueError])
def test_a_bug_is_not_called_a_damaged_file(bug, monkeypatch):
    def broken(*arguments):
        raise bug("a bug")

    monkeypatch.setattr(model_file.reader, "Linear", broken)
    with pytest.raises(bug, match=r"^'?a bug'?$"):
        grukit.load(VERSION_1)
