"""Whole Keras models of every supported kind, against Keras itself."""

import json

import h5py
import interpreter
import numpy as np
import pytest
from formats.keras.examples import EXAMPLES, FIXED_ONLY, example_inputs, example_model
from formats.keras.models import STEPS, reconfigured, saved, sequential, shaken
from formats.support import DATA, assert_close, flat, noise, places

import grukit
from grukit.errors import GrukitError
from grukit.formats import detection
from grukit.formats.common.model_reader import CannotRunError
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.graph import layers_of

pytestmark = pytest.mark.filterwarnings("ignore:::keras")
TRIALS = 10


def imported(path):
    with detection.open_reader(path) as reader:
        return reader.whole(UnrecordedSettings())


def run(graph, *inputs):
    return list(interpreter.run(graph, dict(zip([port.name for port in graph.inputs], inputs, strict=True))).values())


@pytest.mark.parametrize("name", EXAMPLES)
def test_against_keras(name, keras, tmp_path):
    for steps, suffix in [(7, ".h5"), (7 if name in FIXED_ONLY else None, ".keras")]:
        source = example_model(keras, name, steps)
        graph = imported(saved(source, tmp_path / f"m{suffix}")).graph
        assert graph.timed == (name not in FIXED_ONLY)
        for length in [steps] if steps else [7, 8, 9]:  # A stride treats the end of each length differently.
            assert_close(run(graph, *example_inputs(length)), source(example_inputs(length)), 1e-4)


@pytest.mark.parametrize("name", ["masks", "spectrograms", "merges", "attention", "fixed_shapes"])
def test_the_compiled_model_against_keras(name, keras, tmp_path):
    source, inputs = example_model(keras, name, 7), example_inputs(7)
    model = grukit.load(saved(source, tmp_path / "m.keras"))
    outputs = model.run(dict(zip(("x", "tokens", "state"), inputs, strict=True)))
    assert_close(list(outputs.values()), source(inputs), 1e-4)


@pytest.mark.parametrize("name", [each for each in EXAMPLES if each not in FIXED_ONLY])
def test_both_references_of_convert_run_the_model(name, keras, tmp_path):
    inputs = dict(zip(("x", "tokens", "state"), example_inputs(7), strict=True))
    path = tmp_path / ("m.h5" if name == "nested" else "m.keras")  # Keras cannot load that model's shared layer.
    with detection.open_reader(saved(example_model(keras, name, 7), path)) as reader:
        graph, references, _ = reader.whole(UnrecordedSettings())
        expected = interpreter.run(graph, inputs)
        for reference in references:
            outputs = reference.run(inputs)
            assert outputs.keys() == expected.keys()
            assert_close(list(outputs.values()), list(expected.values()), 1e-4)
    assert ("Masking skips" in references[0].unchecked) == (name in ("masks", "merged_masks", "attention"))


@pytest.mark.parametrize("name", ["keras2_masks.h5", "keras2_attention.keras", "keras2_merges.h5"])
def test_graphs_of_keras_2(name):
    expected = np.load(DATA / "keras2_graphs.npz")
    outputs = run(imported(DATA / name).graph, *example_inputs(7))
    assert_close(outputs, [expected[key] for key in expected if key.startswith(name)], 1e-4)


def test_keras_is_no_reference_where_its_version_treats_masks_otherwise(keras):
    inputs = dict(zip(("x", "tokens", "state"), example_inputs(7), strict=True))
    with pytest.raises(CannotRunError, match="does not treat this model's masks as Keras 2"):
        imported(DATA / "keras2_masks.h5").references[1].run(inputs)
    graph, references, _ = imported(DATA / "keras2_merges.h5")
    assert_close(list(references[1].run(inputs).values()), run(graph, *inputs.values()), 1e-4)


def test_rnnoise(shared, keras):
    path, x = shared / "models/rnnoise/weights.hdf5", noise(1, 200, 42, scale=0.3)
    with h5py.File(path) as file:
        groups = file["model_weights"]

        def layer(made, name, inputs):
            made.build(inputs.shape)
            made.set_weights([groups[name][each][()] for each in groups[name].attrs["weight_names"]])
            return flat(made(inputs))[0]

        k = keras.layers
        dense = layer(k.Dense(24, "tanh"), "input_dense", x)
        voice = layer(k.GRU(24, **STEPS), "vad_gru", dense)
        hiss = layer(k.GRU(48, "relu", **STEPS), "noise_gru", np.concatenate([dense, voice, x], -1))
        clean = layer(k.GRU(96, **STEPS), "denoise_gru", np.concatenate([voice, hiss, x], -1))
        expected = {"denoise_output": layer(k.Dense(22, "sigmoid"), "denoise_output", clean)}
        expected["vad_output"] = layer(k.Dense(1, "sigmoid"), "vad_output", voice)
    model = grukit.load(path)
    outputs, stream = model.run({"main_input": x}), model.stream()
    frames = [stream.step(frame) for frame in x[0]]
    for name, each in expected.items():
        assert_close((outputs[name], np.stack([frame[name] for frame in frames])), (each, each[0]), 1e-4)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_stacked_cells(suffix, keras, tmp_path):
    k, x, h = keras.layers, keras.Input((None, 4)), keras.Input((4,))

    def stacked(**options):
        return k.RNN([k.LSTMCell(4), k.GRUCell(4, trainable=False), k.LSTMCell(4), k.SimpleRNNCell(4)], **options)

    masked = k.Masking(0.5)(x)
    outputs = [stacked()(masked), stacked(**STEPS, go_backwards=True, zero_output_for_mask=True)(masked)]
    outputs += [stacked(**STEPS, return_state=True)(x), k.RNN([k.GRUCell(4), k.GRUCell(4)])(x, initial_state=[h, -h])]
    source, inputs = shaken(keras.Model([x, h], keras.tree.flatten(outputs))), example_inputs(7)[::2]
    assert_close(run(imported(saved(source, tmp_path / f"m{suffix}")).graph, *inputs), source(inputs), 1e-4)


def test_names_and_shared_weights(keras, tmp_path):
    left, right, twice = (
        keras.Input((None, 3), name="left"),
        keras.Input((None, 3), name="right"),
        keras.layers.Dense(2),
    )
    source = shaken(keras.Model({"right": right, "left": left}, {"b": twice(left), "a": twice(right)}))
    graph, inputs = (
        imported(saved(source, tmp_path / "m.keras")).graph,
        {"left": noise(2, 4, 3), "right": noise(2, 4, 3, seed=1)},
    )
    outputs, expected = interpreter.run(graph, inputs), source(inputs)
    assert_close([outputs[name] for name in "ab"], [expected[name] for name in "ab"])
    first, second = (node.operation for node in graph.nodes)
    assert first is second


def test_an_encoder_and_a_decoder_of_different_fixed_lengths(keras, tmp_path):
    k, past, future = keras.layers, keras.Input((6, 3)), keras.Input((4, 2))
    memory, state = k.GRU(5, return_state=True, **STEPS)(past)
    decoded = k.GRU(5, **STEPS)(future, initial_state=state)
    source = shaken(keras.Model([past, future], k.Concatenate()([decoded, k.Attention()([decoded, memory])])))
    inputs = [noise(2, 6, 3), noise(2, 4, 2)]
    assert_close(run(imported(saved(source, tmp_path / "m.h5")).graph, *inputs), source(inputs))


def test_time_major_chains_of_keras_2(keras, tmp_path):
    source = sequential(keras, keras.layers.GRU(4, **STEPS), keras.layers.Dense(2))
    with reconfigured(path := saved(source, tmp_path / "m.h5")) as config:
        config["config"]["layers"][1]["config"]["time_major"] = True
    graph, x = imported(path).graph, noise(2, 5, 3)
    assert layers_of(graph) and not graph.batch_first
    assert_close(run(graph, x.swapaxes(0, 1))[0].swapaxes(0, 1), source(x))


def test_all_that_is_not_supported_is_named_at_once(keras, tmp_path):
    k, x = keras.layers, keras.Input((None, 4))
    y = keras.ops.floor(
        k.EinsumDense("abc,cd->abd", (None, 2))(k.Dense(4, "exponential")(k.Lambda(lambda x: x, name="mine")(x)))
    )
    with pytest.raises(ValueError, match=r"'Lambda' \('mine'\).*ONNX.*'exponential'.*'EinsumDense'.*'ops.Floor'"):
        imported(saved(keras.Model(x, y), tmp_path / "m.keras"))


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda keras, k, x: k.Flatten()(x), "'Flatten'.*fixed number of steps"),
        (lambda keras, k, x: k.Conv1DTranspose(2, 3, 2)(x), "more steps than it takes"),
        (lambda keras, k, x: k.AdditiveAttention()([x, x]), "each pair of steps"),
        (lambda keras, k, x: k.Concatenate(1)([x, x]), "along time"),
        (lambda keras, k, x: k.Dropout(0.5)(x, training=True), "training=True"),
        (lambda keras, k, x: x - keras.ops.mean(x, axis=0, keepdims=True), "rows of a batch"),
    ],
)
def test_what_the_graph_cannot_hold_is_refused_with_its_reason(call, message, keras, tmp_path):
    x = keras.Input((None, 4))
    with pytest.raises(ValueError, match=message):
        imported(saved(keras.Model(x, call(keras, keras.layers, x)), tmp_path / "m.keras"))


@pytest.mark.parametrize("name", ["convolutions", "spectrograms", "merges", "nested", "attention", "fixed_shapes"])
def test_a_damaged_configuration_raises_only_grukits_errors(name, keras, tmp_path):
    path, random = saved(example_model(keras, name, 7), tmp_path / "m.h5"), np.random.default_rng(0)
    with reconfigured(path) as sound:
        text, refused = json.dumps(sound), 0
    for _ in range(TRIALS):
        with reconfigured(path) as config:
            config |= json.loads(text)
            found = [each for each in places(config) if not str(each[1]).endswith(("izer", "constraint", "dtype"))]
            container, key = found[random.integers(len(found))]
            container[key] = [-1, 0, 2, 10**6, 10**30, None, True, "?", [], [[]], [3, 3, 3], {}][random.integers(12)]
        try:
            imported(path)
        except GrukitError:
            refused += 1
    assert refused
