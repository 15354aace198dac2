import os
import re
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from formats.support import leaky, noise, one_node, shaken

import grukit
from grukit import nn
from grukit.cli import main
from grukit.formats.pytorch import layers

pytestmark = pytest.mark.filterwarnings("ignore:::keras")
DATA = Path(__file__).parent / "data"


@pytest.fixture
def command(capsys, tmp_path, monkeypatch):
    """Runs in an empty folder. Gives the exit code, and all that was printed with its spaces collapsed."""
    monkeypatch.chdir(tmp_path)

    def run(*arguments):
        with pytest.raises(SystemExit) as stopped:
            main(list(map(str, arguments)))
        return stopped.value.code, " ".join("".join(capsys.readouterr()).split())

    return run


def difference(result, program):
    code, text = result
    assert code == 0 and f"the source in {program}" in text, text
    return float(re.search(r"Largest difference: (\S+),", text)[1])


def test_inspect_a_chain(command):
    code, text = command("inspect", DATA / "keras2.h5")
    assert code == 0 and "Keras 2.15" in text and "gate order z, r, h" in text
    assert (
        "first gru 3 4 96 hidden 4, forward, batch first, reset before, gate_activation=hard_sigmoid(0.2, 0.5)" in text
    )
    assert "third gru 4 3 63 hidden 3, reverse, batch first, reset after, bias=False, output reversed" in text
    assert "279 parameters." in text  # as Keras counts them


def test_inspect_shows_a_users_equations_and_what_a_file_leaves_open(command):
    grukit.save(nn.Recurrent(leaky, 3, 4), "m.safetensors", "int8")
    assert re.search(
        r"version 1, int8.*The cell leaky: .*gate = sigmoid\(W_g @ x", command("inspect", "m.safetensors")[1]
    )
    modules = {"a\x1b[2J": torch.nn.RNN(3, 4), "b": torch.nn.LSTM(3, 4, proj_size=2)}
    torch.save(torch.nn.ModuleDict(modules).state_dict(), "m.pt")
    code, text = command("inspect", "m.pt")
    assert code == 0 and r"a\x1b[2J rnn 3 4 36" in text and "\x1b" not in text
    assert "Refused: layer 'b': an LSTM with proj_size" in text and "usual values: activation='tanh'" in text


def test_inspect_counts_shared_weights_once_and_no_statistics(command):
    layer = nn.LiGRU(3, 4, num_layers=2, bidirectional=True, share_directions=True)
    net = nn.Sequential(torch.nn.Embedding(7, 3), layer, torch.nn.LayerNorm(8), torch.nn.Linear(8, 2), torch.nn.ReLU())
    grukit.save(net, "m.safetensors")
    assert f" {sum(each.numel() for each in net.parameters())} parameters." in command("inspect", "m.safetensors")[1]


def test_convert_from_each_framework(command, keras, speechbrain, written):
    assert difference(command("convert", DATA / "keras2.h5", "keras.onnx"), "Keras") < 1e-5
    assert difference(command("convert", DATA / "keras2.onnx", "chain.onnx", "--time-first"), "ONNX Runtime") < 1e-5
    assert not grukit.load("chain.onnx").batch_first
    node = written(one_node(stored={"initial_h": noise(1, 1, 5)}, fed={"sequence_lens": [1]}, layout=1))
    assert difference(command("convert", node, "node.onnx", "--lengths"), "ONNX Runtime") < 1e-5

    torch.save(shaken(speechbrain.SLiGRU(4, (1, 1, 3), bidirectional=True)).state_dict(), "light.ckpt")
    code, text = command("convert", "light.ckpt", "light.onnx")
    assert code == 1 and "--set cell=ligru --set activation=relu --set bidirectional=false" in text
    said = ["--set", "cell=SLiGRU", "--set", "bidirectional=true", "--defaults"]
    assert difference(command("convert", "light.ckpt", "light.onnx", *said), "SpeechBrain") < 1e-5


def test_convert_one_layer_to_grukits_file_and_to_int8(command):
    torch.save(
        shaken(torch.nn.ModuleDict({"gru": torch.nn.GRU(3, 5), "head": torch.nn.Linear(5, 1)})).state_dict(), "m.pt"
    )
    code, text = command("convert", "m.pt", "m.safetensors")
    assert code == 1 and "--layer NAME" in text and not os.path.exists("m.safetensors")
    assert difference(command("convert", "m.pt", "m.safetensors", "--layer", "gru"), "PyTorch") < 1e-5
    assert (
        1e-5 < difference(command("convert", "m.safetensors", "s.safetensors", "--precision", "int8"), "grukit") < 0.1
    )


def test_convert_says_when_the_sources_runtime_is_absent(command, monkeypatch):
    monkeypatch.setitem(sys.modules, "keras", None)
    result = command("convert", DATA / "keras2_weights.h5", "m.onnx", "--defaults")
    assert difference(result, "grukit") < 1e-5 and "keras is not installed" in result[1]


def test_convert_writes_nothing_when_the_result_is_wrong(command, monkeypatch):
    monkeypatch.setitem(layers._BY_GATE_COUNT, 3, ("GRU", "zrh"))
    torch.save(shaken(torch.nn.GRU(3, 5)).state_dict(), "m.pt")
    code, text = command("convert", "m.pt", "m.onnx")
    assert code == 1 and "differs from the source in PyTorch" in text and os.listdir() == ["m.pt"]


def test_convert_never_overwrites_its_input(command, written):
    path = written(one_node())
    before = path.read_bytes()
    os.symlink(path, "link.onnx")
    os.link(path, "twin.onnx")
    for name in ("model.onnx", "./link.onnx", "twin.onnx"):
        code, text = command("convert", path, name, "--overwrite")
        assert code == 1 and "never overwritten" in text
    other = written(b"precious", "other.onnx")
    assert "pass --overwrite" in command("convert", path, other)[1] and other.read_bytes() == b"precious"
    assert command("convert", path, other, "--overwrite")[0] == 0 and path.read_bytes() == before


@pytest.mark.parametrize("name", ["keras2.onnx", "keras2.keras", "checkpoint"])
def test_damaged_foreign_files_get_a_message(name, written, tmp_path):
    torch.save(torch.nn.GRU(3, 4).state_dict(), tmp_path / "checkpoint", _use_new_zipfile_serialization=False)
    content, random = (tmp_path / name if name == "checkpoint" else DATA / name).read_bytes(), np.random.default_rng(0)
    refused = 0
    for _ in range(100):
        damaged = bytearray(content[: random.integers(len(content))] if random.random() < 0.2 else content)
        for place in random.integers(len(content), size=3):
            damaged[place : place + 1] = random.bytes(1)
        try:
            grukit.load(written(bytes(damaged), "damaged"))
        except ValueError as error:
            refused += "damaged: " in str(error)
    assert refused > 20
