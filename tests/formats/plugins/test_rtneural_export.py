"""Writing RTNeural's JSON. The oracles are the files that RTNeural's own exporter wrote."""

import json

import numpy as np
import pytest
import torch
from formats.support import assert_close, command, noise, shaken

import grukit
from grukit import nn
from grukit.errors import ModelError


@pytest.mark.parametrize("name", ["gru", "gru_1d"])
def test_a_file_of_rtneural_is_written_back_as_it_was(name, shared, tmp_path):
    source = shared / f"models/rtneural/{name}.json"
    code, text = command("convert", source, tmp_path / "m.json", "--sample-rate", 48000)
    assert code == 0, text
    theirs, ours = (json.loads(path.read_bytes()) for path in (source, tmp_path / "m.json"))
    assert (ours["in_shape"][-1], ours["samplerate"]) == (theirs["in_shape"][-1], 48000)
    for mine, original in zip(ours["layers"], theirs["layers"], strict=True):
        assert original["type"].endswith(mine["type"]) and mine["shape"][-1] == original["shape"][-1]
        assert mine["type"] != "dense" or mine["activation"] == original["activation"]
        assert_close([*map(np.array, mine["weights"])], [*map(np.array, original["weights"])], 1e-7)
    assert grukit.load(tmp_path / "m.json").metadata.sample_rate == 48000


def test_stacks_and_layers_without_biases_give_what_torch_gives(tmp_path):
    layers = torch.nn.LSTM(2, 5, 2), torch.nn.GRU(5, 4, bias=False), torch.nn.Linear(4, 3, False), torch.nn.ELU()
    net, x = shaken(nn.Sequential(*layers)), noise(9, 1, 2)
    grukit.save(net, tmp_path / "m.safetensors")
    assert command("convert", tmp_path / "m.safetensors", tmp_path / "m.json")[0] == 0
    assert_close(grukit.load(tmp_path / "m.json", batch_first=False)(x)[0], net(torch.tensor(x))[0])


@pytest.mark.parametrize(
    "layers",
    [
        lambda: [nn.MGU(1, 4)],
        lambda: [nn.GRU(1, 4, reset_after=False)],
        lambda: [nn.GRU(1, 4, bidirectional=True)],
        lambda: [nn.GRU(1, 4), torch.nn.Tanh()],
        lambda: [nn.GRU(1, 4), torch.nn.Linear(4, 2), torch.nn.ELU(0.5)],
        lambda: [nn.GRU(1, 4), torch.nn.LayerNorm(4)],
    ],
)
def test_what_rtneural_would_run_differently_is_refused(layers, tmp_path):
    with pytest.raises(ModelError, match="--target c"):
        grukit.save(nn.Sequential(*layers()), tmp_path / "m.json")


def test_nam_records_its_rate(shared):
    assert grukit.load(shared / "models/nam/lstm.nam").metadata.sample_rate == 48000
