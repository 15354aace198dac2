"""The factored Fourier transform, against NumPy's."""

import interpreter
import numpy as np
import pytest

import grukit
from grukit.errors import ModelError
from grukit.graph import GraphBuilder, costs, sound


def graph_of(shape, function):
    builder = GraphBuilder()
    y = function(builder, builder.input("x", ("time", *shape)))
    builder.output("y", y, ("time", *y.shape))
    return builder.finish()


@pytest.mark.parametrize("size", [4, 6, 7, 9, 15, 30, 45, 101, 256, 320, 400, 441, 512, 882, 960, 2048])
def test_the_transform_and_its_inverse_are_numpys(size):
    random = np.random.default_rng(size)
    for length in (size, size * 3 // 4):
        x, window = random.standard_normal((2, length)), random.random(length)
        graph = graph_of([length], lambda builder, x, window=window: sound.spectrum(builder, x, window, size))
        actual = interpreter.run(graph, {"x": x})["y"] @ [1, 1j]
        np.testing.assert_allclose(actual, np.fft.rfft(x * window, size), atol=1e-6 * size**0.5)
    bins, window = random.standard_normal((2, size // 2 + 1, 2)), random.random(size)
    graph = graph_of(bins.shape[1:], lambda builder, x: sound.waveform(builder, x, window))
    expected = np.fft.irfft(bins @ [1, 1j], size) * window
    np.testing.assert_allclose(interpreter.run(graph, {"x": bins})["y"], expected, atol=1e-6)


@pytest.mark.parametrize("precision", ["float32", "int8"])
def test_log_mel_streams_and_keeps_its_accuracy_in_a_file_of_any_precision(precision, tmp_path):
    hop, window, edges = 80, np.hanning(200), np.geomspace(2, 120, 22)
    filters = np.stack([np.interp(np.arange(129), edges[band : band + 3], [0, 1, 0]) for band in range(20)], 1)
    graph = graph_of([hop], lambda builder, x: sound.log_mel(builder, x, window, 256, filters, 1e-6))
    grukit.save(graph, tmp_path / "mel.safetensors", precision)
    model, x = grukit.load(tmp_path / "mel.safetensors"), np.random.default_rng(0).standard_normal((9, hop))
    frames = np.lib.stride_tricks.sliding_window_view(np.pad(x.reshape(-1), (200 - hop, 0)), 200)[::hop]
    expected = np.log(abs(np.fft.rfft(frames * window, 256)) ** 2 @ filters + 1e-6)
    stream = model.stream()
    np.testing.assert_allclose([stream.step(each) for each in x], expected, atol=1e-4)
    assert (model.precision, model.delay, costs.parameters(model.graph)) == (precision, 0, 0)


def test_a_size_with_a_large_prime_factor_is_refused():
    with pytest.raises(ModelError, match="1031 points"):
        graph_of([1031], lambda builder, x: sound.spectrum(builder, x, np.ones(1031), 1031))
