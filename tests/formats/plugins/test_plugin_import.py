"""The JSON files of RTNeural, GuitarML and Neural Amp Modeler."""

import json

import numpy as np
import pytest
import torch
from formats.keras.models import STEPS, sequential
from formats.support import assert_close, command, flat, noise, places, shaken

import grukit
from grukit.errors import GrukitError
from grukit.formats import detection
from grukit.formats.common.unrecorded import UnrecordedSettings

pytestmark = pytest.mark.filterwarnings("ignore:::keras")
TRIALS = 60
DENSE = {"type": "dense", "activation": "", "shape": [None, None, 1], "weights": [[[2], [3]], [1]]}
PLAIN = {"in_shape": [None, None, 2], "layers": [DENSE]}


@pytest.fixture
def dumped(written):
    return lambda data: written(json.dumps(data, default=lambda each: each.tolist()).encode(), "model.json")


def samples(shared, name):
    return [np.loadtxt(shared / f"models/rtneural/{name}_{each}_python.csv", "f4")[None, :, None] for each in "xy"]


def test_rtneurals_own_expected_outputs(shared):
    model, (x, y) = grukit.load(shared / "models/rtneural/gru.json"), samples(shared, "gru")
    assert_close((model(x)[0], model.stream().run(x[0])), (y, y[0]))


def test_a_state_dict_in_json_gives_its_layers(shared):
    path, (x, y) = shared / "models/rtneural/gru_torch.json", samples(shared, "gru_torch")
    with pytest.raises(ValueError, match="does not say how its modules are connected"):
        grukit.load(path)
    layers, state = grukit.load_layers(path, batch_first=True), json.loads(path.read_bytes())
    assert_close(layers["gru2"](layers["gru"](x)[0])[0] @ np.transpose(state["dense.weight"]) + state["dense.bias"], y)


@pytest.fixture(scope="module")
def rtneural(keras):
    """A Keras model, and what RTNeural's exporter writes for it."""
    k = keras.layers
    layers = [
        (
            k.Conv1D(4, 3, padding="causal", dilation_rate=2, activation="elu"),
            "conv1d",
            {"kernel_size": [3], "dilation": [2]},
        ),
        (k.Conv1D(6, 2, padding="causal", groups=2), "conv1d", {"kernel_size": [2], "dilation": [1], "groups": 2}),
        (k.BatchNormalization(epsilon=2.0), "batchnorm", {"epsilon": 2.0}),
        (k.PReLU(shared_axes=[1]), "prelu", {}),
        (k.LSTM(3, **STEPS), "lstm", {}),
        (k.BatchNormalization(epsilon=2.0, center=False, scale=False), "batchnorm", {"epsilon": 2.0}),
        (k.GRU(4, **STEPS), "gru", {}),
        (k.Dense(2, "relu"), "time-distributed-dense", {}),
        (k.Activation("softmax"), "activation", {}),
    ]
    source = sequential(keras, *(each[0] for each in layers))
    described = [
        {"type": kind, "shape": layer.output.shape, "weights": layer.get_weights(), **more}
        | {"activation": layer.get_config().get("activation", "").replace("linear", "")}
        for layer, kind, more in layers
    ]
    return source, {"in_shape": [None, None, 3], "layers": described}


def test_every_layer_of_rtneural_against_keras(rtneural, dumped):
    (source, data), x = rtneural, noise(2, 12, 3)
    assert_close(grukit.load(dumped(data))(x)[0], source(x))
    assert list(grukit.load_layers(dumped(data))) == ["lstm_4", "gru_6"]


def test_the_skip_connection_and_gains_of_aida_x(dumped):
    x, extras = noise(1, 5, 2), {"in_skip": 1, "in_gain": 20, "out_gain": -40.0, "metadata": {"samplerate": 48000}}
    sound, knob = 10 * x[..., :1], x[..., 1:]
    assert_close(grukit.load(dumped(PLAIN | extras))(x)[0], (sound + 2 * sound + 3 * knob + 1) / 100)


def test_a_layer_that_the_exporter_did_not_know_is_left_out_only_on_request(dumped):
    path = dumped(PLAIN | {"layers": [{"type": "unknown", "shape": [[None, None, 2]], "weights": []}, DENSE]})
    for arguments in ({}, {"defaults": True}, {"skip_unknown": False}):
        with pytest.raises(ValueError, match=r"did not know the layers \['unknown_0'\]"):
            grukit.load(path, **arguments)
    assert_close(grukit.load(path, skip_unknown=True)(np.ones((1, 1, 2), "f4"))[0], np.full((1, 1, 1), 6))


def guitarml(kind="LSTM", inputs=2, skip=1, layers=1, bias=True):
    source = torch.nn.ModuleDict(
        {"rec": getattr(torch.nn, kind)(inputs, 4, layers), "lin": torch.nn.Linear(4, 1, bias)}
    )
    settings = {"model": "SimpleRNN", "input_size": inputs, "skip": skip, "output_size": 1, "unit_type": kind}
    settings |= {"num_layers": layers, "hidden_size": 4, "bias_fl": bias}
    return source, {"model_data": settings, "state_dict": shaken(source).state_dict()}


@pytest.mark.parametrize("settings", [("LSTM", 3, 1), ("GRU", 1, 0, 2, False), ("RNN", 1, 1)])
def test_guitarml_against_torch(settings, dumped):
    (source, data), x = guitarml(*settings), noise(9, 2, settings[1])
    (expected,) = flat(source.lin(source.rec(torch.tensor(x))[0]))
    assert_close(grukit.load(dumped(data))(x)[0], expected + x[..., :1] * settings[2])


def nam_in_numpy(data, x):
    numbers, hidden, layers = iter(data["weights"]), data["config"]["hidden_size"], []

    def take(*shape):
        return np.fromiter(numbers, float, np.prod(shape)).reshape(shape)

    for size in [1] + [hidden] * (data["config"]["num_layers"] - 1):
        layers.append([take(4 * hidden, size + hidden), take(4 * hidden), take(hidden), take(hidden)])
    head, bias, outputs = take(1, hidden), take(1), []
    for value in x:
        for layer in layers:
            matrix, offset, h, c = layer
            i, f, g, o = np.split(matrix @ np.concatenate([value, h]) + offset, 4)
            layer[3] = c = c / (1 + np.exp(-f)) + np.tanh(g) / (1 + np.exp(-i))
            layer[2] = value = np.tanh(c) / (1 + np.exp(-o))
        outputs.append(head @ value + bias)
    return np.array(outputs)


def nam():
    config = {"input_size": 1, "hidden_size": 2, "num_layers": 2}
    return {"version": "0.5.4", "architecture": "LSTM", "config": config, "weights": noise(83)}


def test_nam_starts_from_its_stored_state(shared, dumped):
    x = noise(300, 1, scale=0.3)
    for path in (shared / "models/nam/lstm.nam", dumped(nam())):
        model, expected = grukit.load(path), nam_in_numpy(json.loads(path.read_bytes()), x)
        assert_close((model(x[None])[0][0], model.stream().run(x)), (expected, expected), 1e-4)


def test_convert_says_what_it_could_not_check(dumped, tmp_path):
    code, text = command("convert", dumped(nam()), tmp_path / "nam.safetensors")
    assert code == 0 and "C++ library" in text and "whether grukit reads the source correctly" in text
    code, text = command("convert", dumped(guitarml(skip=0)[1]), tmp_path / "amp.safetensors")
    assert code == 0 and "the stored tensors in PyTorch" in text and "skip connection" in text


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (nam() | {"architecture": "WaveNet"}, "'WaveNet' is not supported"),
        (nam() | {"weights": noise(84)}, r"shape \(84,\), where \(83,\)"),
        (PLAIN | {"layers": [DENSE | {"type": "conv2d"}, DENSE | {"type": "x"}]}, "conv2d_0.*x_1.*not supported"),
        (PLAIN | {"layers": [DENSE | {"activation": "swish"}]}, "'swish'"),
        (PLAIN | {"layers": [DENSE | {"type": "gru", "activation": "relu"}]}, "would run it with tanh"),
        (PLAIN | {"layers": [DENSE | {"strides": 2}]}, "unknown field `strides`"),
        (PLAIN | {"in_skip": 2}, "skip connection of 2"),
        ({"model_data": {"model": "GatedConvNet"}}, "'GatedConvNet' is not supported"),
        ({"class_name": "Sequential", "config": {}}, "holds no weights"),
        ([1, 2], "not supported unless it is a model of RTNeural"),
    ],
)
def test_what_is_not_supported_is_refused_by_name(data, message, dumped):
    with pytest.raises(ValueError, match=message):
        grukit.load(dumped(data))


def test_tflite_is_refused_with_the_way_round(written):
    with pytest.raises(ValueError, match=r"TFLite.*Keras model.*tf2onnx"):
        grukit.load(written(b"\x08\0\0\0TFL3" + bytes(64), "model.tflite"))


def test_damaged_files_raise_only_grukits_errors(rtneural, dumped):
    random, refused = np.random.default_rng(0), 0
    for sound in (rtneural[1] | {"in_skip": 1, "in_gain": 1}, guitarml()[1], nam(), guitarml()[1]["state_dict"]):
        text = dumped(sound).read_bytes()
        for _ in range(TRIALS):
            data = json.loads(text)
            found = [each for each in places(data) if type(each[0][each[1]]) is not float]
            container, key = found[random.integers(len(found))]
            container[key] = [-1, 0, 10**6, 10**30, 1e300, None, True, "?", [], [[]], [3, 3], {}][random.integers(12)]
            try:
                with detection.open_reader(dumped(data)) as reader:
                    [reader.layer(name, UnrecordedSettings()) for name in reader.names]
                    reader.whole(UnrecordedSettings())
            except GrukitError:
                refused += 1
    assert refused > TRIALS
