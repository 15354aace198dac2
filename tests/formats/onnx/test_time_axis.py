"""What happens at the ends of a free time axis, and between its rates."""

import os
import random

import interpreter
import numpy as np
import onnx
import pytest
import torch
from formats.onnx.test_torch_modules import Net
from formats.support import assert_close, command, flat, noise, onnx_model, session, shaken
from onnx import helper
from torch import nn
from torch.nn import functional

import grukit
from grukit.formats.onnx.from_torch.torch_module import graph_of_module
from grukit.formats.onnx.onnx_reader import graph_of
from grukit.graph import GraphBuilder, timing

pytestmark = [pytest.mark.usefixtures("plain_torch"), pytest.mark.filterwarnings("ignore")]  # the exporters' own


def along(rnn, x):
    return rnn(x.transpose(1, 2))[0].transpose(1, 2)


def demucs(x, first, second, rnn, up, last):
    skip = first(x).relu()
    y = up(along(rnn, second(skip)))
    return last(y + skip[..., : y.shape[-1]])


def encoder_and_decoder():
    layers = nn.Conv1d(1, 3, 8, 4), nn.Conv1d(3, 4, 4, 2), nn.GRU(4, 4, batch_first=True)
    return shaken(Net(demucs, *layers, nn.ConvTranspose1d(4, 3, 4, 2), nn.ConvTranspose1d(3, 1, 7, 4)))


def random_layers(seed):
    """Strides down and up again, with every kind of padding and cropping between them."""
    draw = random.Random(seed)

    def local():
        taps, gap = draw.randint(1, 4), draw.randint(1, 2)
        before, after = draw.randint(0, 3), draw.randint(0, 3)
        return draw.choice(
            [
                nn.Conv1d(2, 2, taps, padding=before, dilation=gap),
                nn.Sequential(nn.ReflectionPad1d((before, after)), nn.Conv1d(2, 2, taps, dilation=gap)),
                nn.Sequential(nn.ReplicationPad1d((before, after)), nn.MaxPool1d(taps, 1)),
                nn.ReflectionPad1d((before, after)),
                nn.ConstantPad1d((before - 1, after - 1), 0.5),
                nn.AvgPool1d(3, 1, 1, count_include_pad=False),
                nn.GroupNorm(1, 2),
                Net(lambda x: torch.cat([x[..., -2:].tanh(), x, x.mean(2, keepdim=True)], 2)),
            ]
        )

    def up(stride):
        transposed = nn.ConvTranspose1d(2, 2, draw.randint(1, 7), stride, draw.randint(0, 2), draw.randint(0, 1))
        resized = nn.Upsample(scale_factor=stride, mode=draw.choice(["nearest", "linear"]))
        return draw.choice([transposed, transposed, resized])

    strides = [draw.randint(2, 3) for _ in range(draw.randint(0, 2))]
    down = [each for stride in strides for each in (nn.Conv1d(2, 2, draw.randint(1, 5), stride), local())]
    ups = draw.choice([strides[::-1], strides[::-1], [*strides, 2], strides[:1]])
    return shaken(nn.Sequential(local(), *down, *(each for stride in ups for each in (up(stride), local()))))


@pytest.mark.parametrize("seed", range(60 if os.environ.get("GRUKIT_TEST_ALL") else 12))
def test_random_strides_and_paddings(seed, tmp_path):
    module, free = random_layers(seed), {"x": {0: "batch", 2: "time"}}
    torch.onnx.export(
        module, torch.zeros(1, 2, 180), tmp_path / "m.onnx", input_names=["x"], dynamic_axes=free, dynamo=False
    )
    graph = graph_of(onnx.load(tmp_path / "m.onnx"))
    x, lengths = noise(2, 2, 216), [216, 180 if graph.inputs[0].merged else 191]
    (found,) = interpreter.run(graph, {"x": x}, lengths).values()
    for row, length in enumerate(lengths):
        (expected,) = flat(module(torch.tensor(x[row : row + 1, :, :length])))
        assert_close(found[row], np.pad(expected[0], [(0, 0), (0, (found.shape[2] - expected.shape[2]) * row)]), 1e-4)


@pytest.mark.parametrize(
    ("padding", "pads", "settings"),
    [
        (nn.ReflectionPad1d, (10, 10), (20, 3)),
        (nn.ReflectionPad1d, (0, 8), (5, 4, 0, 2)),
        (nn.ReplicationPad1d, (1, 3), (4, 2)),
    ],
)
def test_a_strided_window_mirrors_the_end_at_its_own_rate(padding, pads, settings, tmp_path):
    module = shaken(nn.Sequential(padding(pads), nn.Conv1d(2, 2, *settings)))
    graph = graph_of_module(module, torch.randn(1, 2, 24), 2)
    assert max(each.size for each in graph.types if each.clock and each.clock.rate == 1) == 2
    grukit.save(grukit.Model(graph), tmp_path / "m.onnx")
    graphs, exported = (graph, graph_of(onnx.load(tmp_path / "m.onnx"))), session(tmp_path / "m.onnx")
    for x in (noise(1, 2, steps) for steps in range(11, 17)):
        found = [interpreter.run(each, {"input": x})["output"] for each in graphs] + exported.run(None, {"input": x})
        assert_close(found, [module(torch.tensor(x))] * 3)


def test_an_encoder_with_its_decoder_goes_everywhere(tmp_path):
    module, x, path = encoder_and_decoder(), noise(2, 1, 96), tmp_path / "m.safetensors"
    grukit.save(module, path, example=torch.randn(1, 1, 61), time_axis=2)
    model, (expected,) = grukit.load(path), flat(module(torch.tensor(x)))
    padded = np.stack([expected[0], np.pad(flat(module(torch.tensor(x[1, None, :, :64])))[0][0], [(0, 0), (0, 32)])])
    grukit.save(model, tmp_path / "m.onnx", lengths=True)
    assert_close(session(tmp_path / "m.onnx").run(None, {"input": x, "lengths": np.array([96, 64])}), padded)
    for each in (model, model.to_torch()):
        assert_close([each(x)[0], each(x, lengths=[96, 64])[0]], [expected, padded])
        for wrong, lengths in ((x[..., :93], None), (x, [96, 61])):
            with pytest.raises(ValueError, match="hops of 8 steps"):
                each(wrong, lengths=lengths)
    stream = model.stream()
    frames = [*map(stream.step, x[0].reshape(-1, 8)), stream.finish().ravel()]
    assert_close(np.concatenate(frames[model.delay :]), expected[0, 0])
    assert "time × 8 - 5" in command("inspect", path)[1]
    assert command("convert", path, tmp_path / "again.onnx")[0] == 0
    assert_close(interpreter.run(grukit.load(tmp_path / "again.onnx").graph, {"input": x})["output"], expected)


@pytest.mark.parametrize(
    ("first", "second"), [(("time", 4), ("time", 2)), (("time", "batch", 4), ("time", "batch", 4)), ((4,), (4,))]
)
def test_hops_that_a_call_could_not_lay_out_are_refused(first, second):
    b = GraphBuilder()
    with pytest.raises(ValueError, match="hop"):
        b.output("y", b.input("x", first, merged=True), first)
        b.input("other", second, merged=True)
        b.finish()


def test_a_recurrent_layer_at_a_faster_rate_is_refused(tmp_path):
    module = Net(lambda x, up, rnn: along(rnn, up(x)), nn.Upsample(scale_factor=2), nn.GRU(2, 2, batch_first=True))
    torch.onnx.export(
        module,
        torch.zeros(1, 2, 4),
        tmp_path / "m.onnx",
        input_names=["x"],
        dynamic_axes={"x": {2: "time"}},
        dynamo=False,
    )
    with pytest.raises(ValueError, match=r"needs the shapes.*GRU.*only at the slowest rate"):
        graph_of(onnx.load(tmp_path / "m.onnx"))


def test_a_stream_knows_the_last_window_of_an_average_after_a_crop():
    module = nn.Sequential(nn.Conv1d(2, 2, 3), nn.AvgPool1d(3, 1, 1, count_include_pad=False))
    model, x = grukit.Model(graph_of_module(module, torch.randn(1, 2, 9), 2)), noise(1, 2, 7)
    stream = model.stream(1)
    assert_close(np.concatenate([stream.run(x), stream.finish()], 2)[..., model.delay :], module(torch.tensor(x)))


def test_a_causal_convolution_over_copies_of_the_edge_has_no_delay():
    module = nn.Sequential(nn.ReplicationPad1d((4, 0)), nn.Conv1d(2, 2, 3, dilation=2))
    assert timing.delay(graph_of_module(module, torch.randn(1, 2, 9), 2)) == 0


@pytest.mark.parametrize(
    "function",
    [
        lambda x: (x[:, :3], x[:, 2:7:2]),
        lambda x: x[:, : x.size(1) // 2 * 2].reshape(x.size(0), x.size(1) // 2, 4),
        lambda x: (
            x.unfold(1, 5, 2),
            x.argmax(1),
            functional.pixel_shuffle(x.repeat(1, 1, 2).transpose(1, 2)[..., None], 2),
        ),
        lambda x: functional.fold(x[..., 0].unfold(1, 5, 2).transpose(1, 2), (x.size(1), 1), (5, 1), stride=(2, 1)),
        lambda x: x[:, ::2].repeat_interleave(2, 1) + x,
        lambda x: torch.cat([torch.arange(2.0).expand(x.size(0), 1, 2), x], 1).cumsum(1),
    ],
)
def test_selecting_stacking_and_joining_steps(function):
    graph, x = graph_of_module(Net(function), torch.randn(1, 8, 2), 1), noise(3, 14, 2)
    assert_close(list(interpreter.run(graph, {"input": x}).values()), function(torch.tensor(x)))


def test_tables_of_positions_end(tmp_path):
    table = torch.randn(1, 30, 2)
    module = Net(lambda x, f: x + table[:, : x.size(1)] + f(torch.arange(x.size(1))), nn.Embedding(12, 2))
    grukit.save(module, tmp_path / "m.safetensors", example=torch.randn(1, 12, 2), time_axis=1)
    model, x = grukit.load(tmp_path / "m.safetensors"), noise(2, 13, 2)
    grukit.save(model, tmp_path / "m.onnx")
    expected, stream = module(torch.tensor(x[:, :12])), model.stream(2)
    assert_close(interpreter.run(grukit.load(tmp_path / "m.onnx").graph, {"input": x[:, :12]})["output"], expected)
    for each in (model, model.to_torch()):
        assert_close(each(x[:, :12])[0], expected)
        with pytest.raises(ValueError, match="ends after 12 steps"):
            each(x)
    assert_close(stream.run(x[:, :12]), expected)
    assert np.isnan(stream.step(x[:, 12])).all()


@pytest.mark.parametrize(("size", "hop", "rows"), [(32, 12, 1), (10, 4, 2)])
def test_an_stft_node(size, hop, rows):
    node = helper.make_node("STFT", ["x", "hop", "window"], ["y"])
    model = onnx_model([node], {"x": [rows, "time", 1]}, ["y"], {"hop": hop, "window": noise(size)})
    x = {"x": noise(rows, 77, 1)}
    assert_close(interpreter.run(graph_of(model), x)["y"], session(model.SerializeToString()).run(None, x), 1e-4)


def test_a_module_from_samples_to_samples_streams(tmp_path):
    def forward(x, rnn):
        settings = {"n_fft": 40, "hop_length": 16, "win_length": 36, "window": torch.hann_window(36)}
        spectra = torch.stft(x, **settings, return_complex=True)
        return torch.istft(spectra * along(rnn, spectra.abs()), **settings, length=x.shape[-1])

    module, x = shaken(Net(forward, nn.GRU(21, 21, batch_first=True))), noise(2, 160)
    grukit.save(module, tmp_path / "m.safetensors", example=torch.randn(1, 100), time_axis=1)
    model = grukit.load(tmp_path / "m.safetensors")
    stream, expected = model.stream(2), module(torch.tensor(x))
    streamed = np.concatenate([stream.run(x), stream.finish()], 1)[:, 16 * model.delay :]
    assert_close([model(x)[0], streamed], [expected, expected], 1e-4)
