"""`grukit inspect`, and which files `grukit convert` replaces. tests/formats/test_convert.py tests its check."""

import os
import re
from pathlib import Path

import onnx
import pytest
import torch
from formats.support import DATA, command, leaky, one_node
from torch.nn.utils.parametrizations import weight_norm

import grukit
from grukit import nn


@pytest.fixture(autouse=True)
def in_an_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def test_inspect_a_chain():
    code, text = command("inspect", DATA / "keras2.h5")
    assert code == 0 and "Keras 2.15" in text and "gate order z, r, h" in text
    assert (
        "first gru 3 4 96 hidden 4, forward, batch first, reset before, gate_activation=hard_sigmoid(0.2, 0.5)" in text
    )
    assert "third gru 4 3 63 hidden 3, reverse, batch first, reset after, bias=False, output reversed" in text
    assert "279 parameters." in text  # as Keras counts them


def test_inspect_shows_a_users_equations_and_what_a_file_leaves_open():
    grukit.save(nn.Recurrent(leaky, 3, 4), "m.safetensors", "int8")
    assert re.search(
        r"version 2, int8.*The cell leaky: .*gate = sigmoid\(W_g @ x", command("inspect", "m.safetensors")[1]
    )
    modules = {"a\x1b[2J": torch.nn.RNN(3, 4), "b": weight_norm(torch.nn.LSTM(3, 4), "weight_hh_l0")}
    torch.save(torch.nn.ModuleDict(modules).state_dict(), "m.pt")
    code, text = command("inspect", "m.pt")
    assert code == 0 and r"a\x1b[2J rnn 3 4 36" in text and "\x1b" not in text
    assert "Refused: layer 'b': " in text and "usual values: activation='tanh'" in text


def test_inspect_counts_shared_weights_once_and_no_statistics():
    layer = nn.LiGRU(3, 4, num_layers=2, bidirectional=True, share_directions=True)
    net = nn.Sequential(torch.nn.Embedding(7, 3), layer, torch.nn.LayerNorm(8), torch.nn.Linear(8, 2), torch.nn.ReLU())
    grukit.save(net, "m.safetensors")
    assert f" {sum(each.numel() for each in net.parameters())} parameters." in command("inspect", "m.safetensors")[1]


def test_inspect_shows_a_file_that_has_no_defaults(shared):
    code, text = command("inspect", shared / "models/dtln/model.h5")
    assert code == 0 and "lstm_3 lstm 128 128" in text and "To open it, pass gate_activation='sigmoid'" in text


def test_convert_never_replaces_its_input():
    onnx.save(one_node(), "m.onnx", save_as_external_data=True, location="weights.safetensors", size_threshold=0)
    os.link("m.onnx", "twin.onnx")
    before = {name: Path(name).read_bytes() for name in os.listdir()}
    for name in before:
        code, text = command("convert", "m.onnx", name, "--overwrite")
        assert code == 1 and "never overwritten" in text
    assert {name: Path(name).read_bytes() for name in os.listdir()} == before


@pytest.mark.skipif(os.name == "nt", reason="Windows lets only privileged users make symbolic links")
def test_convert_sees_through_a_symbolic_link():
    onnx.save(one_node(), "m.onnx")
    os.symlink("m.onnx", "link.onnx")
    for names in (("m.onnx", "link.onnx"), ("link.onnx", "m.onnx")):
        assert "never overwritten" in command("convert", *names, "--overwrite")[1]


def test_convert_replaces_no_file_of_a_run_and_others_only_when_told():
    os.mkdir("run")
    grukit.save(torch.nn.GRU(3, 5), "run/model.safetensors")
    weights, other = Path("run/weights.safetensors"), Path("run/other.onnx")
    for each in (weights, other):
        each.write_bytes(b"precious")
    for name in ("run/model.safetensors", weights):
        assert "never overwritten" in command("convert", "run", name, "--overwrite")[1]
    assert "pass --overwrite" in command("convert", "run", other)[1] and other.read_bytes() == b"precious"
    assert command("convert", "run", other, "--overwrite")[0] == 0
    assert weights.read_bytes() == b"precious" and grukit.load(other).output_size == 5
