"""A model of spectra as one from samples to samples, against torch's `stft` and `istft` around the source."""

import interpreter
import numpy as np
import pytest
import torch
from formats.support import assert_close, command, noise, session

import grukit
from grukit.equations import tanh
from grukit.errors import ArgumentError, ArgumentTypeError, ModelError
from grukit.formats.sound.options import with_sound
from grukit.graph import GraphBuilder, Linear, Reverse, Window, sound

WINDOWS = {
    "hann": torch.hann_window,
    "sqrt-hann": lambda size, dtype: torch.hann_window(size, dtype=dtype).sqrt(),
    "hamming": torch.hamming_window,
    "blackman": torch.blackman_window,
    "rectangular": torch.ones,
}


def of_spectra(bins, kind, shape=None):
    """It mixes each frame with others, so that a frame too many or too few shows."""
    builder, shape = GraphBuilder(), shape or (bins, 2)
    axes = ("batch", *shape) if kind == "one step" else ("batch", shape[0], "time", *shape[1:])
    x = builder.input("x", axes)
    if kind == "one step":
        other = builder.input("h", axes)
        builder.output("h_out", builder.pointwise(lambda a, h: a + 0.5 * h + 0.1, x, other), axes)
    else:
        window = Window(3, before=2) if kind == "causal" else Window(3, before=0, after=2)
        other = builder.pointwise(lambda a: a + 0.1, x)
        other = (
            builder.add(Reverse(), other)
            if kind == "offline"
            else builder.reduce(builder.add(window, other), "sum", [0])
        )
    other = builder.add(Linear(noise(shape[-1], shape[-1], scale=shape[-1] ** -0.5)), other)
    builder.output("y", builder.pointwise(lambda a, b: 0.5 * a + tanh(b), x, other), axes)
    return builder.finish({"h_out": "h"} if kind == "one step" else {})


def run_source(graph, frames):
    """(time, *frame) to the same."""
    if graph.timed:
        return np.moveaxis(interpreter.run(graph, {"x": np.moveaxis(frames, 0, 1)[None]})["y"][0], 1, 0)
    results = [{"h_out": np.zeros((1, *frames.shape[1:]))}]
    for frame in frames:
        results.append(interpreter.run(graph, {"x": frame[None], "h": results[-1]["h_out"]}))
    return np.concatenate([each["y"] for each in results[1:]])


def in_torch(function, x, size, hop, window, length=None, normalized=False):
    """`function` takes and gives (time, bins), complex."""
    settings = size, hop, length, WINDOWS[window](length or size, dtype=torch.float64)
    spectra = torch.stft(torch.tensor(x).double(), *settings, normalized=normalized, return_complex=True)
    result = torch.tensor(function(spectra.numpy().T).T)
    return torch.istft(result, *settings, normalized=normalized, length=len(x)).numpy()


def in_pairs(graph):
    return lambda z: run_source(graph, np.stack([z.real, z.imag], -1)) @ [1, 1j]


@pytest.mark.parametrize(
    ("kind", "stft"),
    [
        ("causal", (400, 160, "hann", None, False)),
        ("one step", (400, 160, "hamming", None, True)),
        ("one step", (32, 16, "sqrt-hann", None, False)),
        ("looking ahead", (32, 8, "blackman", None, False)),
        ("offline", (45, 10, "hann", 30, False)),
    ],
)
def test_sound_of_any_length_whole_or_in_chunks_equals_torch(kind, stft):
    size, hop, window, length, normalized = stft
    source, option = (
        of_spectra(size // 2 + 1, kind),
        f"{size},{hop},{window}:{length or size}" + ",normalized" * normalized,
    )
    model, random = grukit.Model(with_sound(source, option, 8000)), np.random.default_rng(0)
    stream = model.sound_stream(8000)
    for count in (size // 2 + 1, size, 7 * hop - 1, 7 * hop, 7 * hop + 1, 12 * hop + hop // 2):
        x = noise(count, 2, seed=count)
        expected = np.stack([in_torch(in_pairs(source), each, *stft) for each in x.T], 1)
        assert_close(model.process(x, 8000), expected, 2e-4)
        chunks = np.split(x[:, 0], np.sort(random.integers(0, count, 9)))
        assert_close(np.concatenate([*map(stream.process, chunks), stream.finish()]), expected[:, 0], 2e-4)
    for count in (0, 1, 2, size // 2):  # torch refuses these
        y = model.process(noise(count), 8000)
        assert y.shape == (count,) and np.isfinite(y).all()


def test_a_sound_may_end_before_the_first_result_is_due():
    builder = GraphBuilder()
    ahead = builder.add(Window(9, before=0, after=8), builder.input("x", ("time", 1)))
    builder.output("y", builder.reduce(ahead, "sum", [0]), ("time", 1))
    model = grukit.Model(with_sound(builder.finish(), None, 8000))
    assert_close(model.process(np.float32([1, 2, 4]), 8000), np.float32([7, 6, 4]))


def unchanged(*shapes, names=("x",), timed=True):
    builder, leading = GraphBuilder(), ("time",) * timed
    for name, shape in zip(names, shapes, strict=True):
        builder.output(f"new_{name}", builder.input(name, (*leading, *shape)), (*leading, *shape))
    return builder.finish()


@pytest.mark.parametrize("timed", [True, False])
def test_a_stream_of_hops_lags_as_stated(timed):
    model = grukit.Model(with_sound(unchanged((11, 2), timed=timed), (20, 8, "vorbis"), 8000))
    x, stream, lag = noise(10, 8), model.stream(), sound.lag(model.graph)
    assert_close(np.concatenate([stream.step(each) for each in x])[lag + 20 :], x.ravel()[20:-lag])


@pytest.mark.parametrize(
    ("shape", "words", "features", "applied"),
    [
        ((2, 9), "", lambda z: np.stack([z.real, z.imag], 1), lambda y, z: y[:, 0] + 1j * y[:, 1]),
        ((1, 18), ",halves", lambda z: np.hstack([z.real, z.imag]), lambda y, z: y[:, 0, :9] + 1j * y[:, 0, 9:]),
        ((18,), ",interleaved", lambda z: z.copy().view(float), lambda y, z: y.copy().view(complex)),
        ((9,), ",mask", np.abs, lambda y, z: y * z),
        ((9,), ",magnitude", np.abs, lambda y, z: y * np.exp(1j * np.angle(z))),
        ((9, 2), ",mask", lambda z: np.stack([z.real, z.imag], 2), lambda y, z: y @ [1, 1j] * z),
    ],
)
def test_layouts(shape, words, features, applied):
    source, x = of_spectra(9, "causal", shape), noise(48)
    expected = in_torch(lambda z: applied(run_source(source, features(z).reshape(-1, *shape)), z), x, 16, 8, "hann")
    hops = np.pad(x, 8, "reflect").reshape(1, -1, 8)
    actual = interpreter.run(with_sound(source, f"16,8,hann{words}", None), {"samples": hops})["sound"]
    assert_close(actual.ravel()[8:-8], expected)


def test_a_pair_of_inputs_is_told_apart_by_its_names():
    builder, x = GraphBuilder(), noise(48)
    imaginary, real = builder.input("specImag", ("time", 9)), builder.input("spec_real", ("time", 9))
    builder.output("re", builder.pointwise(lambda a: 2 * a, real), ("time", 9))
    builder.output("im", imaginary, ("time", 9))
    graph, hops = with_sound(builder.finish(), "16,8,hann", None), np.pad(x, 8, "reflect").reshape(-1, 8)
    expected = in_torch(lambda z: z + z.real, x, 16, 8, "hann")
    assert_close(interpreter.run(graph, {"samples": hops})["sound"].ravel()[8:-8], expected)


@pytest.mark.parametrize(
    ("graph", "stft", "message"),
    [
        (unchanged((9, 2)), "32,16,hann", r"17 frequencies.*'x' \('time', 9, 2\)"),
        (unchanged((18,)), "16,8,hann", "16,8,hann,interleaved"),
        (unchanged((9,)), "16,8,hann", "16,8,hann,mask"),
        (unchanged((9, 2)), "16,8,hann,magnitude", "is complex"),
        (unchanged((9,), (9,), names=("a", "b")), "16,8,hann", "could each be the spectrum"),
        (unchanged((9, 2), (4,), names=("a", "state")), "16,8,hann", "'state'.*--carry"),
        (unchanged((9, 2)), "16,16,hann", "no inverse"),
        (unchanged((9, 2)), "16,8", "size, hop and window"),
        (unchanged((9, 2)), "16,8,kaiser", "The windows are hann"),
        (unchanged((9, 2)), "16,8,hann,halves,interleaved", "after its window"),
        (unchanged((9, 2)), "16,0,hann", "an STFT has a size"),
        (with_sound(unchanged((9, 2)), "16,8,hann", None), "16,8,hann", "takes samples already"),
    ],
)
def test_what_does_not_fit_or_is_ambiguous_is_refused(graph, stft, message):
    with pytest.raises((ArgumentError, ModelError), match=message):
        with_sound(graph, stft, None)


def test_arrays_that_are_not_plain_sound_are_refused():
    model = grukit.Model(with_sound(unchanged((9, 2)), "16, 8, Sqrt_Hann", 8000))
    for samples, message in ((np.zeros(9, np.int16), "32768"), (np.zeros((2, 99)), "transpose"), ([np.nan], "NaN")):
        with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
            model.process(samples, 8000)
    with pytest.raises(ArgumentError, match="--stft"):
        grukit.Model(unchanged((9, 2))).process(noise(9), 8000)


@pytest.mark.parametrize("kind", ["causal", "one step"])
def test_the_result_is_inspected_exported_and_trained_like_any_model(kind, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    grukit.save(of_spectra(9, kind), "source.safetensors")
    for name in ("m.safetensors", "m.onnx"):
        code, text = command("convert", "source.safetensors", name, "--stft", "16,4,hann")
        assert code == 0 and "assumed to be 16000 Hz" in text, text
    text = command("inspect", "m.safetensors")[1]
    assert "4 parameters" in text and "STFT 16,4,hann" in text and "delay of 12 samples" in text
    model = grukit.load("m.safetensors")
    inputs = {
        port.name: noise(*(6 if size in ("batch", "time") else size for size in port.axes))
        for port in model.graph.inputs
    }
    module, expected = model.to_torch(), model.run(inputs)["sound"]
    assert_close(session("m.onnx").run(["sound"], inputs)[0], expected)
    assert_close(module.run(inputs)["sound"], expected)
    assert sum(each.numel() for each in module.parameters() if each.requires_grad) == 4


@pytest.mark.filterwarnings("ignore")  # the exporter's own
def test_a_module_that_takes_samples_itself_needs_only_its_rate(tmp_path):
    module = torch.nn.Sequential(
        torch.nn.Conv1d(1, 3, 8, 4, 2), torch.nn.Tanh(), torch.nn.ConvTranspose1d(3, 1, 8, 4, 2)
    )
    grukit.save(module, tmp_path / "m.safetensors", example=torch.zeros(1, 1, 40), time_axis=2)
    model, x = grukit.load(tmp_path / "m.safetensors", sample_rate=8000), noise(400)
    stream, expected = model.sound_stream(8000), module(torch.tensor(x)[None, None])[0, 0]
    assert_close(np.concatenate([*map(stream.process, np.split(x, [3, 101])), stream.finish()]), expected)
    assert model.process(x[:-3], 8000).shape == (397,)
