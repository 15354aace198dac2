"""torch.onnx.export of a user's model around grukit's layers."""

from functools import partial

import interpreter
import numpy as np
import onnx
import pytest
import torch
from formats.support import assert_close, flat, leaky, noise, session, shaken

import grukit
from grukit import nn

pytestmark = [pytest.mark.usefixtures("plain_torch"), pytest.mark.filterwarnings("ignore")]  # the exporters' own


class Around(torch.nn.Module):
    """Runs each layer on the same frames: one export takes seconds, however many layers it has."""

    def __init__(self, *layers):
        super().__init__()
        self.front, self.layers = torch.nn.Linear(3, 3), torch.nn.ModuleList(layers)

    def forward(self, x):
        return tuple(tensor for layer in self.layers for tensor in tensors(layer(self.front(x))))


class Padded(Around):
    def forward(self, x, h, lengths, resets):
        return tuple(tensors([self.layers[0](x, h, lengths), self.layers[1](x, h, lengths, resets)]))


def tensors(value):
    return [value] if isinstance(value, torch.Tensor) else [tensor for each in value for tensor in tensors(each)]


def export(model, example, axes, path, dynamo):
    """`axes` has, for each input by name, the names of its free axes."""
    free = {"dynamic_shapes": [dict.fromkeys(each, torch.export.Dim.DYNAMIC) for each in axes.values()]}
    free = free if dynamo else {"dynamic_axes": axes}
    example = tuple(map(torch.tensor, example))
    torch.onnx.export(shaken(model), example, path, input_names=list(axes), dynamo=dynamo, verbose=False, **free)
    return [each.op_type for each in onnx.load(path).graph.node if each.op_type in ("GRU", "LSTM", "Scan", "Loop")]


@pytest.mark.parametrize("dynamo", [True, False])
def test_at_another_time_and_batch(dynamo, tmp_path):
    model = Around(
        nn.GRU(3, 5, 2, bidirectional=True),
        nn.MGU(3, 4, batch_first=True, gate_activation="hard_sigmoid"),
        nn.LiGRU(3, 4),
        nn.LSTM(3, 4, bias=False, initial_state=(torch.ones(1, 4), torch.ones(1, 4))),
        nn.Recurrent(leaky, 3, 4, reverse=True, flip_output=True),
    )
    found = export(model, [noise(4, 2, 3)], {"x": {0: "time", 1: "batch"}}, tmp_path / "m.onnx", dynamo)
    assert sorted(found) == ["GRU"] * 4 + ["LSTM"] + ["Scan" if dynamo else "Loop"]
    for x in (noise(11, 3, 3), noise(1, 1, 3)):
        assert_close(session(tmp_path / "m.onnx").run(None, {"x": x}), model(torch.tensor(x)))


@pytest.mark.parametrize("dynamo", [True, False])
def test_with_a_state_lengths_and_resets(dynamo, tmp_path):
    def inputs(time, lengths):
        resets = noise(time, len(lengths), seed=3) > 0.6
        return noise(time, len(lengths), 3), noise(2, len(lengths), 4), np.array(lengths), resets

    model = Padded(nn.GRU(3, 4, bidirectional=True), nn.CARU(3, 4, bidirectional=True))
    both = {0: "time", 1: "batch"}
    axes = {"x": both, "h": {1: "batch"}, "lengths": {0: "batch"}, "resets": both}
    export(model, inputs(5, [5, 2, 3]), axes, tmp_path / "m.onnx", dynamo)
    other = inputs(9, [3, 0, 9, 7])
    actual = session(tmp_path / "m.onnx").run(None, dict(zip(axes, other, strict=True)))
    assert_close(actual, model(*map(torch.tensor, other)))
    back = interpreter.run(grukit.load(tmp_path / "m.onnx").graph, dict(zip(axes, other, strict=True)))
    assert_close(list(back.values()), actual)


@pytest.mark.parametrize("dynamo", [True, False])
def test_many_loops_keep_their_own_values_and_come_back(dynamo, tmp_path):
    kinds = [nn.LiBRU, partial(nn.Recurrent, leaky), nn.CARU, partial(nn.SLiGRU, activation="selu")]
    model, x = Around(*(kind(3, 4, bidirectional=True) for kind in kinds)), noise(5, 3, 3)
    with torch.no_grad():
        export(model, [noise(4, 2, 3)], {"x": {0: "time", 1: "batch"}}, tmp_path / "m.onnx", dynamo)
    assert_close(session(tmp_path / "m.onnx").run(None, {"x": x}), model(torch.tensor(x)), 1e-4)
    back = interpreter.run(grukit.load(tmp_path / "m.onnx").graph, {"x": x})
    assert_close(list(back.values()), model(torch.tensor(x)), 1e-4)


@pytest.mark.parametrize("dynamo", [True, False])
@pytest.mark.parametrize("library", [torch.nn, nn])
def test_what_torch_exports_opens_whole(dynamo, library, tmp_path):
    class Tagger(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.head = torch.nn.Embedding(9, 7), torch.nn.Linear(140, 2)
            self.gru = library.GRU(7, 70, 2, batch_first=True, bidirectional=True)  # too large for weights to be folded

        def forward(self, tokens):
            output, state = self.gru(self.embedding(tokens))
            return self.head(output).log_softmax(-1), state

    model, tokens = Tagger(), np.random.default_rng(0).integers(9, size=(3, 8))
    export(model, [tokens[:2, :4]], {"tokens": {}}, tmp_path / "m.onnx", dynamo)
    loaded = grukit.load(tmp_path / "m.onnx")
    back = loaded.to_torch()
    assert loaded.batch_first
    torch.testing.assert_close(back[1].state_dict(), model.gru.state_dict(), rtol=0, atol=0)
    assert_close(flat(back(torch.tensor(tokens)))[0], model(torch.tensor(tokens))[0], 1e-3)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_loops_at_fixed_sizes_in_torchscript(dtype, tmp_path):
    model = Padded(nn.GRU(3, 4), nn.CARU(3, 4, reverse=True)).to(dtype)
    x, resets = torch.tensor(noise(5, 2, 3), dtype=dtype), noise(5, 2, seed=3) > 0.6
    model.forward = lambda x, lengths, resets: Padded.forward(model, x, None, lengths, resets)
    inputs = {"x": x.numpy(), "lengths": np.array([5, 2]), "resets": resets}
    export(model, inputs.values(), {name: {} for name in inputs}, tmp_path / "m.onnx", dynamo=False)
    inputs["lengths"] = np.array([0, 4])
    assert_close(session(tmp_path / "m.onnx").run(None, inputs), model(*map(torch.tensor, inputs.values())))
