import json

import h5py
import numpy as np
import pytest
from formats.keras.models import STEPS, reconfigured, saved, sequential, shaken
from formats.support import DATA, assert_close, flat, noise, places

import grukit
from grukit.errors import GrukitError

pytestmark = pytest.mark.filterwarnings("ignore:::keras")
X = noise(2, 6, 3)


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_every_recurrent_layer_against_keras(suffix, keras, tmp_path):
    k, x = keras.layers, keras.Input((None, 3))
    options = {"return_state": True} | STEPS
    layers = [
        k.GRU(4, name="z", **options),
        k.GRU(4, reset_after=False, recurrent_activation="hard_sigmoid", **options),
        k.GRU(4, reset_after=False, use_bias=False, activation="relu", **options),
        k.GRU(4, use_bias=False, go_backwards=True, activation="leaky_relu", **options),
        k.LSTM(4, activation="softsign", **options),
        k.SimpleRNN(4, activation="gelu", **options),
        k.RNN(k.GRUCell(4, activation=None), **options),
        k.Bidirectional(k.GRU(4, **options), name="a"),
        k.Bidirectional(k.GRU(4, **options), merge_mode="ave"),
        k.Bidirectional(k.SimpleRNN(4, **options), merge_mode="sum"),
    ]
    source = shaken(keras.Model(x, [each(x)[0] for each in layers]))
    models = grukit.load_layers(saved(source, tmp_path / f"m{suffix}"))
    assert list(models) == [each.name for each in layers]
    for layer, model in zip(layers, models.values(), strict=True):
        (output, *states), (expected, *their_states) = flat(model(X)), flat(layer(X))
        assert model.batch_first
        assert_close(output, expected)
        assert_close([each for state in states for each in state], their_states if states else [])


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_plain_chain_opens_whole(suffix, keras, tmp_path):
    k, inner = keras.layers, keras.Input((None, 4))
    layers = [
        k.Embedding(9, 4),
        k.Dropout(0.5),
        keras.Model(inner, k.Dense(4, "swish")(k.GRU(5, return_state=True, **STEPS)(inner)[0])),
        k.LayerNormalization(center=False, scale=False),
        k.GRU(3, go_backwards=True, **STEPS),
        k.LayerNormalization(scale=False),
        k.ReLU(0.5, 0.2),
        k.TimeDistributed(k.Dense(6, "hard_sigmoid", use_bias=False)),
        k.LayerNormalization(),
        k.LeakyReLU(0.1),
        k.ELU(0.4),
        k.Activation("relu6"),
        k.Softmax(),
    ]
    source = shaken(keras.Sequential([keras.Input((None,), dtype="int32"), *layers]))
    model, tokens = grukit.load(saved(source, tmp_path / f"m{suffix}")), np.arange(8).reshape(2, 4)
    assert_close(flat(model(tokens))[0], source(tokens))


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
def test_a_model_that_is_fed_its_state_opens_whole(suffix, keras, tmp_path):
    h, x = keras.Input((4,)), keras.Input((None, 3))
    output, state = keras.layers.GRU(4, return_state=True, **STEPS)(x, initial_state=h)
    source, start = shaken(keras.Model([h, x], [keras.layers.Dense(2)(output), state])), noise(1, 2, 4)
    model = grukit.load(saved(source, tmp_path / f"m{suffix}"))
    output, (state,) = model(X, [start])
    assert_close((output, state[0]), source([start[0], X]))


@pytest.mark.parametrize("name", ["keras2.h5", "keras2.keras"])
def test_files_of_keras_2(name):
    stored = np.load(DATA / "keras2.npz")
    assert list(grukit.load_layers(DATA / name)) == ["first", "second", "third"]
    assert_close(flat(grukit.load(DATA / name)(stored["x"]))[0], stored["model"])


def test_keras_2_resets_before_where_its_configuration_is_silent(written):
    path = written((DATA / "keras2.h5").read_bytes(), "m.h5")
    with h5py.File(path, "r+") as file:
        config = json.loads(file.attrs["model_config"])
        del config["config"]["layers"][1]["config"]["reset_after"]
        file.attrs["model_config"] = json.dumps(config["config"]["layers"][1:]).join(
            ('{"class_name":"Sequential","config":', "}")
        )
    stored = np.load(DATA / "keras2.npz")
    assert_close(flat(grukit.load(path)(stored["x"]))[0], stored["model"])


def test_weights_of_keras_2_get_its_hard_sigmoid():
    stored, said = np.load(DATA / "keras2.npz"), {"gate_activation": "hard_sigmoid", "defaults": True}
    assert_close(grukit.load(DATA / "keras2_weights.h5", **said)(stored["x"])[0], stored["plain"])
    assert_close(grukit.load(DATA / "keras2.weights.h5", keras_version=2, **said)(stored["x"])[0], stored["plain"])
    with pytest.raises(ValueError, match="does not record its keras_version"):
        grukit.load(DATA / "keras2.weights.h5", **said)


def test_a_file_of_weights_asks_for_what_it_does_not_record(keras, tmp_path):
    k = keras.layers
    layers = {
        "after": k.GRU(3, name="after", **STEPS),
        "before": k.GRU(3, reset_after=False, name="before", **STEPS),
        "odd": k.GRU(3, "relu", use_bias=False, reset_after=False, go_backwards=True, name="odd", **STEPS),
        "both": k.Bidirectional(k.LSTM(3, **STEPS), name="both"),
    }
    path = saved(sequential(keras, *layers.values()), tmp_path / "m.weights.h5")
    with pytest.raises(ValueError, match=r"does not record its activation, gate_activation.*defaults=True"):
        grukit.load_layers(path)
    with pytest.raises(ValueError, match="does not say how its layers are connected"):
        grukit.load(path, defaults=True)
    models = grukit.load_layers(path, defaults=True)
    models["odd"] = grukit.load(
        path, layer="odd", defaults=True, activation="relu", reset_after=False, go_backwards=True
    )
    assert models.keys() == layers.keys()
    for name, layer in layers.items():
        assert_close(models[name](X)[0], layer(X))


def test_a_layer_without_weights_is_not_dropped_from_a_file_of_weights(keras, tmp_path):
    source = sequential(keras, keras.layers.GRU(3, **STEPS), keras.layers.ReLU())
    with pytest.raises(ValueError, match="does not say how its layers are connected"):
        grukit.load(saved(source, tmp_path / "m.weights.h5"), defaults=True)


def test_layers_inside_a_users_class_are_found(keras, tmp_path):
    class GRU(keras.layers.Layer):
        def __init__(self, **options):
            super().__init__(**options)
            self.inside = keras.layers.GRU(4, name="inside", **STEPS)

        def build(self, shape):
            self.inside.build(shape)

        def call(self, x):
            return 2 * self.inside(x)

    source = sequential(keras, GRU())
    path = saved(source, tmp_path / "m.keras")
    with pytest.raises(ValueError, match=r"test_keras_import\.GRU.*not a supported layer"):
        grukit.load(path)
    assert_close(2 * grukit.load_layers(path, defaults=True)["inside"](X)[0], source(X))


@pytest.mark.parametrize(
    ("layers", "message"),
    [
        (lambda k: [k.GRU(2, **STEPS), k.Lambda(lambda x: x)], "'Lambda'.*holds code"),
        (lambda k: [k.GRU(2, "exponential", **STEPS)], "activation 'exponential'"),
        (lambda k: [k.Bidirectional(k.RNN([k.GRUCell(2), k.GRUCell(2)], **STEPS))], "StackedRNNCells"),
    ],
)
def test_what_cannot_be_held_is_refused_by_name(layers, message, keras, tmp_path):
    with pytest.raises(ValueError, match=message):
        grukit.load(saved(sequential(keras, *layers(keras.layers)), tmp_path / "m.keras"))


def weights_file(path, version, kind="lstm", bias=True):
    """A file of weights in the older layout, as `save_weights` of Keras 2 wrote it."""
    width = 4 * {"lstm": 4, "gru": 3}[kind]
    shapes = {"kernel": (3, width), "recurrent_kernel": (4, width)} | ({"bias": (width,)} if bias else {})
    with h5py.File(path, "w") as file:
        file.attrs.update({"layer_names": [kind]} | ({"keras_version": version} if version else {}))
        group = file.create_group(kind)
        group.attrs["weight_names"] = [f"{kind}/{name}:0" for name in shapes]
        for name, shape in shapes.items():
            group[f"{kind}/{name}:0"] = noise(*shape)
    return path


@pytest.mark.parametrize(
    ("version", "hard_gates", "reset_after"),
    [
        ("2.1.6-tf", True, False),
        ("2.2.4", True, False),
        ("2.3.1", False, False),
        ("2.3.0-tf", False, True),
        ("2.4.0", False, True),
    ],
)
def test_the_defaults_are_those_of_the_files_version(version, hard_gates, reset_after, tmp_path):
    model = grukit.load(weights_file(tmp_path / "m.h5", version, "gru", bias=False), defaults=True)
    options = dict(model.graph.recurrent[0].equations.options)
    assert ("gate_activation" in options, options.get("reset_after", True)) == (hard_gates, reset_after)


@pytest.mark.parametrize("version", ["2.2.4-tf", None])
def test_a_version_that_does_not_decide_the_defaults_has_none(version, tmp_path):
    path = weights_file(tmp_path / "m.h5", version, "gru", bias=False)
    with pytest.raises(ValueError, match=r"no default.*gate_activation='sigmoid'.* or gate_activation='hard_sigmoid'"):
        grukit.load(path, defaults=True)
    with pytest.raises(ValueError, match=r"no default.*reset_after=True"):
        grukit.load(path, defaults=True, gate_activation="sigmoid")
    assert grukit.load(path, defaults=True, gate_activation="sigmoid", reset_after=True).output_size == 4


@pytest.mark.parametrize("mode", ["r", "r+"])
def test_a_file_that_the_program_has_open(mode, tmp_path):
    with h5py.File(path := weights_file(tmp_path / "m.h5", "2.12.0"), mode):
        assert list(grukit.load_layers(path, defaults=True)) == ["lstm"]


@pytest.mark.parametrize("suffix", [".keras", ".h5"])
@pytest.mark.parametrize("nested", [False, True])
def test_frozen_weights_which_keras_lists_last(suffix, nested, keras, tmp_path):
    k = keras.layers
    mine = k.GRU(3, go_backwards=True, name="mine", **STEPS)
    layers = [k.Dense(3), k.Bidirectional(k.GRU(3, **STEPS)), k.LayerNormalization(), k.Dense(3)]
    layers += [k.Bidirectional(k.GRU(3, **STEPS), backward_layer=mine), k.GRU(3, reset_after=False, **STEPS)]
    source = sequential(keras, *([keras.Sequential(layers)] if nested else layers))
    for frozen in (layers[0], layers[1].forward_layer, layers[2].gamma, layers[3].kernel, layers[4].forward_layer):
        frozen.trainable = False
    layers[5].cell.kernel.trainable = False  # It has the shape of the recurrent kernel.
    assert_close(grukit.load(saved(source, tmp_path / f"m{suffix}"))(X)[0], source(X))


def test_a_half_frozen_bidirectional_in_a_file_of_weights(keras, tmp_path):
    source = sequential(keras, keras.layers.Bidirectional(keras.layers.GRU(3, **STEPS)))
    source.layers[0].forward_layer.trainable = False
    with h5py.File(path := saved(source, tmp_path / "m.h5"), "r+") as file:
        del file.attrs["model_config"]
    for each in (path, saved(source, tmp_path / "m.weights.h5")):
        assert_close(grukit.load(each, defaults=True)(X)[0], source(X))


def test_stacked_cells_and_nested_layers_are_not_misread_from_a_file_of_weights(keras, tmp_path):
    k = keras.layers
    sources = {
        "StackedRNNCells": sequential(keras, k.RNN([k.GRUCell(3), k.GRUCell(3)], **STEPS)),
        "how its layers are connected": sequential(keras, keras.Sequential([k.GRU(3, **STEPS), k.Dense(3)])),
    }
    for message, source in sources.items():
        with h5py.File(path := saved(source, tmp_path / "m.h5"), "r+") as file:
            del file.attrs["model_config"]
        for each in (path, saved(source, tmp_path / "m.weights.h5")):
            with pytest.raises(ValueError, match=message):
                grukit.load(each, defaults=True)


def test_a_stateful_layer_opens_only_when_the_caller_carries_its_state(keras, tmp_path):
    source = shaken(keras.Sequential([keras.Input(batch_shape=(2, 3, 3)), keras.layers.GRU(4, stateful=True, **STEPS)]))
    path = saved(source, tmp_path / "m.keras")
    for load in (grukit.load, grukit.load_layers):
        for arguments in ({}, {"defaults": True}, {"stateful": True}):
            with pytest.raises(ValueError, match=r"stateful=True.*model\.stream\(\).*stateful=False"):
                load(path, **arguments)
    model = grukit.load(path, stateful=False)
    first, state = model(X[:, :3])
    assert_close((first, model(X[:, 3:], state)[0]), (source(X[:, :3]), source(X[:, 3:])))


@pytest.mark.parametrize(
    ("index", "settings", "message"),
    [
        (1, {"peepholes": True}, "unknown field `peepholes`"),
        (1, {"go_backwards": "no"}, "Expected `bool`.*go_backwards"),
        (1, {"dtype": "int8_from_float32"}, "before quantisation"),
        (1, {"units": 5}, "kernel has the shape"),
        (2, {"units": 5}, "kernel has the shape"),
        (2, {"quantization_config": {"mode": "int8"}}, "quantization_config"),
        (3, {"rms_scaling": True}, "rms_scaling"),
        (4, {"threshold": 0.5}, "threshold"),
    ],
)
def test_no_setting_is_ignored(index, settings, message, keras, tmp_path):
    k = keras.layers
    path = saved(sequential(keras, k.GRU(4, **STEPS), k.Dense(2), k.LayerNormalization(), k.ReLU()), tmp_path / "m.h5")
    with reconfigured(path) as config:
        config["config"]["layers"][index]["config"] |= settings
    with pytest.raises(ValueError, match=message):
        grukit.load(path)


def test_a_damaged_configuration_is_refused_or_makes_no_difference(keras, tmp_path):
    k, x = keras.layers, keras.Input((None, 3))
    source = shaken(keras.Model(x, k.TimeDistributed(k.Dense(2))(k.Bidirectional(k.RNN(k.GRUCell(2), **STEPS))(x))))
    content, random, opened = saved(source, tmp_path / "m.h5").read_bytes(), np.random.default_rng(0), 0
    for _ in range(300):
        (path := tmp_path / "damaged.h5").write_bytes(content)
        with reconfigured(path) as config:
            container, key = (found := list(places(config)))[random.integers(len(found))]
            container[key] = [-1, 10**30, "?", [], [[]], {}, {"config": 1}][random.integers(7)]
        try:
            model = grukit.load(path)
        except GrukitError:
            continue
        opened += 1
        assert_close(model(X)[0], source(X))
    assert 30 < opened < 270


def test_an_argument_with_no_place_is_refused():
    with pytest.raises(ValueError, match="argument activation has no place"):
        grukit.load(DATA / "keras2.h5", activation="relu")


@pytest.mark.parametrize("way", ["link", "storage", "virtual", "size"])
def test_no_array_comes_from_another_file_or_from_nothing(way, written, tmp_path):
    path, other = written((DATA / "keras2.weights.h5").read_bytes(), "m.weights.h5"), tmp_path / "other.h5"
    with h5py.File(other, "w") as file:
        file["kernel"] = noise(3, 12)
    with h5py.File(path, "r+") as file:
        group = file["layers/gru/cell/vars"]
        del group["0"]
        if way == "link":
            group["0"] = h5py.ExternalLink(other, "kernel")
        elif way == "storage":
            group.create_dataset("0", (3, 12), "f4", external=[(other, 0, 144)])
        elif way == "virtual":
            layout = h5py.VirtualLayout((3, 12), "f4")
            layout[:] = h5py.VirtualSource(other, "kernel", (3, 12))
            group.create_virtual_dataset("0", layout)
        else:
            group.create_dataset("0", (10**6, 10**6), "f4", chunks=True)
    with pytest.raises(ValueError, match="far more than the file holds" if way == "size" else "another.* file"):
        grukit.load_layers(path, defaults=True)
