"""The checks of `grukit.keras`, for whichever back end KERAS_BACKEND names. test_keras.py runs them under each."""

import json
import os
import subprocess
import sys
import zipfile

import keras
import numpy as np
import pytest
from keras import layers, ops

import grukit
from grukit import cells
from grukit import keras as ours
from grukit.equations import cell, sigmoid, tanh
from grukit.errors import ArgumentError, ArgumentTypeError, CellError, ModelError

BACKEND = keras.backend.backend()
EVERYTHING = bool(os.environ.get("GRUKIT_TEST_ALL"))
thorough = pytest.mark.skipif(not EVERYTHING or BACKEND == "jax", reason="runs with GRUKIT_TEST_ALL=1, but not in JAX")
# Whole, padded on the right, padded on the left, with holes, and empty.
MASK = np.array([[each == "x" for each in row] for row in ("xxxxxx", "xxx...", "..xxxx", ".x..x.", "......")])


def noise(*shape, seed=0):
    return np.random.default_rng([seed, *shape]).normal(size=shape).astype("float32")


X = noise(5, 6, 3)


def randomised(layer):
    layer.set_weights(
        [0.4 * noise(*each.shape, seed=index) + 2 * ("_var_" in each.name) for index, each in enumerate(layer.weights)]
    )
    return layer


def assert_same(found, expected, tolerance=3e-5):
    for pair in zip(keras.tree.flatten(found), keras.tree.flatten(expected), strict=True):
        got, wanted = (np.asarray(ops.convert_to_numpy(each), "float64") for each in pair)
        np.testing.assert_allclose(got, wanted, rtol=tolerance, atol=tolerance, equal_nan=False)


def with_gradients(layer, x, states=None, **options):
    """The results, and the gradients of the weights, the input and the states."""

    def loss(results):
        return sum(ops.sum(ops.multiply(each, noise(*each.shape))) for each in keras.tree.flatten(results))

    x, states, options = keras.tree.map_structure(
        lambda each: ops.convert_to_tensor(each) if isinstance(each, np.ndarray) else each, (x, states, options)
    )
    given, fixed = [x, *(states or [])], [each.value for each in layer.non_trainable_variables]
    if BACKEND == "jax":
        import jax

        def pure(weights, given):
            results = layer.stateless_call(weights, fixed, given[0], initial_state=given[1:] or None, **options)[0]
            return loss(results), results

        gradients, results = jax.jit(jax.grad(pure, (0, 1), has_aux=True))(
            [w.value for w in layer.trainable_weights], given
        )
        return results, gradients
    leaves = [each.value for each in layer.trainable_weights] + given
    if BACKEND == "torch":
        import torch

        results = layer(
            x.requires_grad_(), initial_state=[each.requires_grad_() for each in states or []] or None, **options
        )
        return results, torch.autograd.grad(loss(results), leaves)
    import tensorflow as tf

    with tf.GradientTape() as tape:
        tape.watch(given)
        total = loss(results := layer(x, initial_state=states, **options))
    return results, [tf.convert_to_tensor(each) for each in tape.gradient(total, leaves)]


SEQUENCES = {"return_sequences": True, "return_state": True}
DROPPING = {"dropout": 0.3, "seed": 7}
STANDARD = {
    "backwards from a state": ("GRU", SEQUENCES | {"go_backwards": True}, 1, MASK),
    "recurrent dropout": ("LSTM", DROPPING | {"recurrent_dropout": 0.4, "return_state": True}, 2, None),
}
if EVERYTHING:
    STANDARD |= {
        "plain": ("GRU", {"go_backwards": True, "return_sequences": True} | DROPPING, 0, None),
        "all dropped": ("SimpleRNN", {"dropout": 1.0}, 1, None),
        "last output": ("GRU", {}, 1, MASK),
        "last output or zeros": ("GRU", {"zero_output_for_mask": True}, 1, MASK),
        "unrolled": ("GRU", SEQUENCES | {"unroll": True, "zero_output_for_mask": True}, 1, MASK),
        "reset before": (
            "GRU",
            {"reset_after": False, "activation": "leaky_relu", "recurrent_dropout": 0.3, "seed": 1},
            0,
            None,
        ),
        "no bias": ("LSTM", SEQUENCES | {"use_bias": False, "recurrent_activation": "hard_sigmoid"}, 0, MASK),
        "simple": ("SimpleRNN", DROPPING | {"recurrent_dropout": 0.2, "activation": None}, 1, MASK),
    }


@pytest.mark.parametrize("name", STANDARD)
def test_values_and_gradients_are_those_of_keras_own_layer(name):
    kind, options, states, mask = STANDARD[name]
    found = []
    for module in (ours, layers):
        (layer := getattr(module, kind)(4, **options)).build(X.shape)
        x = (
            np.where(MASK[..., None], X, np.nan)
            if module is ours and mask is not None and BACKEND != "tensorflow"
            else X
        )
        given = [noise(5, 4, seed=each) for each in range(states)] or None
        found.append(with_gradients(randomised(layer), x, given, mask=mask, training=True))
    assert_same(*found)


def test_fit_saving_and_loading_give_what_keras_own_layers_give(tmp_path):
    tokens, y, found = np.where(MASK, np.arange(1, 7), 0), noise(5, 6, 8), []
    for module in (layers, ours):
        keras.utils.set_random_seed(0)
        settings = {"kernel_regularizer": "l2", "recurrent_constraint": keras.constraints.MaxNorm(0.5), "dropout": 0.3}
        stack = [
            layers.Embedding(7, 3, mask_zero=True),
            layers.Bidirectional(module.GRU(4, return_sequences=True, **settings)),
            module.GRU(8, return_sequences=True),
        ]
        model = randomised(keras.Sequential([keras.Input((None,), dtype="int32"), *stack]))
        model.compile(keras.optimizers.SGD(0.1), "mse")
        found.append(
            [np.array(model.fit(tokens, y, epochs=2, shuffle=False, verbose=0).history["loss"]), model.get_weights()]
        )
    assert_same(*found)
    model.save(tmp_path / "model.keras")
    again = keras.saving.load_model(tmp_path / "model.keras")
    assert type(again.layers[1].backward_layer) is ours.GRU
    expected = model.predict(tokens, verbose=0)
    assert_same([again.predict(tokens, verbose=0), grukit.load(tmp_path / "model.keras")(tokens)[0]], [expected] * 2)


@thorough
def test_a_stateful_lstm_carries_its_state_as_keras_own_does():
    found = []
    for module in (ours, layers):
        (layer := module.LSTM(4, stateful=True)).build(X.shape)
        found.append([randomised(layer)(X), layer(X), layer.reset_state() or layer(X)])
    assert_same(*found)


def test_a_stateful_gru_carries_on_through_fit_and_predict():
    layer, whole = ours.GRU(4, return_sequences=True, stateful=True), layers.GRU(4, return_sequences=True)
    model = randomised(keras.Sequential([keras.Input(batch_shape=(5, 2, 3)), layer]))
    whole.build(X.shape)
    model.compile(keras.optimizers.SGD(0.0), "mse")
    model.fit(np.concatenate([X[:, :2], X[:, 2:4]]), noise(10, 2, 4), 5, shuffle=False, verbose=0)
    assert_same(model.predict(X[:, 4:], 5, verbose=0), randomised(whole)(X)[:, 4:])


def test_masks_travel_through_an_encoder_and_a_decoder_as_with_keras_own_layers(tmp_path):
    given, found = X * MASK[..., None], []
    for module in (layers, ours):
        masked = layers.Masking()(x := keras.Input((None, 3)))
        state = module.GRU(4)(module.SimpleRNN(4, return_sequences=True)(masked))
        model = randomised(keras.Model(x, module.GRU(4, return_sequences=True)(masked, initial_state=state)))
        found.append(model(given))
    model.save(tmp_path / "model.keras")
    assert_same([found[1], grukit.load(tmp_path / "model.keras")(given)[0]], [found[0]] * 2)


def test_single_steps_agree_with_a_whole_sequence():
    """Keras's own loop runs the steps, and the kernels the sequence."""
    (layer := ours.GRU(32, return_sequences=True)).build(X.shape)
    whole = randomised(layer)(X)
    assert_same(layer(X[:, 5:], initial_state=whole[:, 4]), whole[:, 5:])


@pytest.mark.skipif(BACKEND != "torch", reason="the other back ends export through TensorFlow")
def test_a_masked_model_exports_to_onnx(tmp_path):
    import onnxruntime

    stack = [layers.Masking(), ours.MGU(4, return_sequences=True), ours.GRU(4, go_backwards=True)]
    model, x = randomised(keras.Sequential([keras.Input((6, 3)), *stack])), X * MASK[..., None]
    expected = model(x)
    model.export(tmp_path / "model.onnx", format="onnx", verbose=False)
    session = onnxruntime.InferenceSession(tmp_path / "model.onnx")
    (port,) = session.get_inputs()
    rows = slice(3, 4) if port.shape[0] == 1 else slice(None)  # older versions of Keras fix the batch
    assert_same(session.run(None, {port.name: x[rows]}), [expected[rows]])


@pytest.mark.skipif(BACKEND != "tensorflow", reason="the other back ends always know the length")
def test_a_graph_of_tensorflow_may_leave_the_length_open():
    import tensorflow as tf

    (layer := ours.CARU(4, return_sequences=True)).build(X.shape)
    expected = looped(caru_by_hand, values_of(randomised(layer)), X, MASK)
    signature = [tf.TensorSpec((None, None, 3)), tf.TensorSpec((None, None), "bool")]
    assert_same(tf.function(lambda x, mask: layer(x, mask=mask), input_signature=signature)(X, MASK), expected)


@pytest.mark.skipif(BACKEND == "tensorflow", reason="every layer is Keras operations there")
def test_an_unknown_activation_runs_keras_own_loop_with_a_warning():
    theirs, layer = (module.GRU(4, activation=lambda a: ops.sin(a)) for module in (layers, ours))
    for each in (theirs, layer):
        each.build(X.shape)
    with pytest.warns(UserWarning, match="do not take the activations <lambda>"):
        assert_same(randomised(layer)(X), randomised(theirs)(X))


def logistic(a):
    return 1 / (1 + np.exp(-a))


def caru_by_hand(w, x, h):
    a = x @ w["W_vn"] + w["B_vn"]
    if h is None:
        return a
    l = logistic(a) * logistic(h @ w["W_hz"] + w["B_hz"] + x @ w["W_vz"] + w["B_vz"])
    return (1 - l) * h + l * np.tanh(h @ w["W_hn"] + w["B_hn"] + a)


def looped(step, weights, x, mask, states=None):
    """Each row by itself, in float64. A masked step repeats the output before it."""
    outputs = []
    for row in range(len(x)):
        h, shown = None if states is None else states[row], np.zeros(4)
        for frame, valid in zip(x[row].astype("float64"), mask[row], strict=True):
            if valid:
                shown = h = step(weights, frame, h)
            outputs.append(shown)
    return np.reshape(outputs, (*x.shape[:2], 4))


def values_of(layer):
    return {symbol: ops.convert_to_numpy(each).astype("float64") for symbol, each in layer.symbols().items()}


def test_another_cell_agrees_with_a_loop_in_values_and_gradients():
    (layer := ours.CARU(4, return_sequences=True, go_backwards=True)).build(X.shape)
    output, gradients = with_gradients(randomised(layer), np.where(MASK[..., None], X, np.nan), mask=MASK)
    point = values_of(layer) | {"x": X}
    along = {name: noise(*each.shape, seed=9).astype("float64") for name, each in point.items()}

    def moved(distance):
        values = {name: each + distance * along[name] for name, each in point.items()}
        return looped(caru_by_hand, values, values["x"][:, ::-1], MASK[:, ::-1])

    slope = np.vdot(moved(1e-6) - moved(-1e-6), noise(5, 6, 4)) / 2e-6
    found = sum(map(np.vdot, map(ops.convert_to_numpy, keras.tree.flatten(gradients)), along.values()))
    assert_same([output, np.array(found)], [moved(0), np.array(slope)], 1e-4)


def test_a_stateful_layer_starts_afresh_once_and_carries_on_through_predict():
    layer = ours.CARU(4, return_sequences=True, stateful=True, zero_output_for_mask=True)
    model = randomised(keras.Sequential([keras.Input(batch_shape=(5, 2, 3)), layers.Masking(), layer]))
    x, expected = X * MASK[..., None], looped(caru_by_hand, values_of(layer), X, MASK) * MASK[..., None]
    assert_same(np.concatenate([model.predict(each, 5, verbose=0) for each in np.split(x, 3, 1)], 1), expected)
    layer.reset_state()
    assert_same(model.predict(x[:, :2], 5, verbose=0), expected[:, :2])
    assert len(model.get_weights()) == len(layer.equations.symbols)


@thorough
def test_a_mask_counts_beside_a_given_state_and_reaches_the_next_layer(tmp_path):
    x, state = keras.Input((None, 3), name="x"), keras.Input((4,), name="state")
    first, second = ours.CARU(4, return_sequences=True, go_backwards=True), ours.CARU(4)
    model = randomised(keras.Model([x, state], second(first(layers.Masking()(x), initial_state=state))))
    inner = looped(caru_by_hand, values_of(first), X[:, ::-1], MASK[:, ::-1], noise(5, 4))
    expected, given = (
        looped(caru_by_hand, values_of(second), inner, MASK[:, ::-1])[:, -1],
        [X * MASK[..., None], noise(5, 4)],
    )
    model.save(tmp_path / "model.keras")
    loaded = grukit.load(tmp_path / "model.keras").run(dict(zip((x.name, state.name), given, strict=True)))
    assert_same([model.predict(given, verbose=0), *loaded.values()], [expected] * 2)


@thorough
def test_batch_norm_measures_the_valid_steps_and_options_draw_only_in_training():
    options = {"zoneout": 0.2, "recurrent_dropout": 0.2, "dropout": 0.0, "blocks": 2, "seed": 3}
    layer, twin = ours.LiGRU(4, **options), ours.LiGRU(4, **options)
    x = np.where(MASK[..., None], X, np.nan)
    first, same, second = (each(x, mask=MASK, training=True) for each in (layer, twin, layer))
    assert_same(first, same, 0)
    assert np.abs(ops.convert_to_numpy(first - second)).max() > 1e-3
    products, found = X[MASK] @ values_of(twin)["W_z"], values_of(twin)
    assert_same(found["running_mean_W_z"], 0.05 * products.mean(0))
    assert_same(found["running_var_W_z"], 0.95 + 0.05 * products.var(0, ddof=1))
    assert_same(layer(X), layer(X), 0)


@thorough
def test_mixed_precision_computes_in_float32():
    half, full = (ours.CARU(4, return_state=True, dtype=each) for each in ("mixed_bfloat16", "float32"))
    x = ops.cast(X, "bfloat16")
    for each in (half, full):
        each.build(X.shape)
    assert_same(randomised(half)(x), [ops.cast(each, "bfloat16") for each in randomised(full)(x)], 0)


@thorough
def test_float64_keeps_its_digits():
    (layer := ours.CARU(4, return_sequences=True, dtype="float64")).build(X.shape)
    weights = {each.name: noise(*each.shape).astype("float64") / 3 for each in layer.weights}
    layer.set_weights(list(weights.values()))
    assert_same(layer(X, mask=MASK), looped(caru_by_hand, weights, X, MASK), 1e-12)


@cell(inputs=("x", "score"))
def scored(p, x, score, h):
    return h + score * sigmoid(p.b_z) * (tanh(p.W @ x + p.U @ h + p.b) - h)


def test_a_users_cell_is_saved_as_data_and_opens_without_keras(tmp_path):
    inputs = keras.Input((None, 3), name="x"), keras.Input((None,), name="score")
    model = randomised(keras.Model(inputs, layers.Bidirectional(ours.Recurrent(scored, 4))(inputs)))
    expected = model.predict((X, MASK * 0.5), verbose=0)
    model.save(path := tmp_path / "model.keras")
    assert_same(keras.saving.load_model(path).predict((X, MASK * 0.5), verbose=0), expected)
    np.savez(tmp_path / "inputs.npz", x=X, score=MASK * np.float32(0.5))
    script = "import sys, numpy, grukit; (y,) = grukit.load('model.keras').run(dict(numpy.load('inputs.npz'))).values()"
    subprocess.run(
        [sys.executable, "-c", f"{script}; numpy.save('y', y); assert 'keras' not in sys.modules"],
        cwd=tmp_path,
        check=True,
    )
    assert_same(np.load(tmp_path / "y.npy"), expected)

    with zipfile.ZipFile(path) as source, zipfile.ZipFile(tmp_path / "damaged.keras", "w") as damaged:
        for name in source.namelist():
            damaged.writestr(
                name, source.read(name).replace(b"tanh", b"eval") if "config" in name else source.read(name)
            )
    with pytest.raises(ModelError, match=r"'eval'.* is not an operation"):
        grukit.load(tmp_path / "damaged.keras")


def test_weights_without_their_equations_do_not_pass_for_a_simple_rnn(tmp_path):
    keras.Sequential([keras.Input((None, 3)), ours.RNN(3, use_bias=False)]).save_weights(tmp_path / "own.weights.h5")
    with pytest.raises(ModelError, match="only a whole model has the equations"):
        grukit.load(tmp_path / "own.weights.h5", defaults=True)


def test_a_gru_opens_from_an_h5_file(tmp_path):
    model = randomised(keras.Sequential([keras.Input((None, 3)), ours.GRU(4, return_sequences=True)]))
    model.save(tmp_path / "model.h5")
    assert_same(grukit.load(tmp_path / "model.h5")(X)[0], model(X))


@pytest.mark.parametrize("name", cells.CELLS)
def test_every_cell_has_a_layer_that_its_configuration_rebuilds(name):
    (kind,) = [getattr(ours, each) for each in ours.__all__ if each.lower() == name]
    layer = kind(4, kernel_initializer="he_normal", bias_regularizer="l1", name="layer")
    assert kind.from_config(json.loads(json.dumps(layer.get_config()))).get_config() == layer.get_config()


def test_initialisers_and_regularisers_reach_their_symbols_and_gates_differ():
    layer = ours.MGU(
        4, kernel_initializer="he_normal", bias_initializer="ones", bias_regularizer=keras.regularizers.L1(1)
    )
    layer.build(X.shape)
    weights = values_of(layer)
    assert weights["W_f"].shape == (3, 4) and (weights["W_f"] != weights["W_h"]).all()
    assert_same([sum(layer.losses), weights["U_f"] @ weights["U_f"].T], [np.array(8), np.eye(4)])


@pytest.mark.parametrize("kind", [ours.MGU, *[ours.GRU] * (BACKEND != "tensorflow")])
def test_a_wrong_shape_is_refused(kind):
    (layer := kind(4)).build(X.shape)
    for message, x, options in (
        (r"the input.* has the shape \(5, 6, 2\)", X[..., :2], {}),
        (r"initial_state has the shape \(2, 4\)", X, {"initial_state": noise(2, 4)}),
        ("must hold the layer's 1 state", X, {"initial_state": [noise(5, 4)] * 2}),
        (r"the mask has the shape \(5, 5\)", X, {"mask": MASK[:, :5]}),
    ):
        with pytest.raises(ArgumentError, match=message):
            layer(x, **options)


def test_wrong_settings_are_refused():
    with pytest.raises(CellError, match="no option 'reset_after'"):
        ours.MGU(4, reset_after=True)
    with pytest.raises(ArgumentTypeError, match="x, a, but got 1"):
        ours.AUGRU(4)(X)
    with pytest.raises(ArgumentError, match="fixed batch"):
        ours.MGU(4, stateful=True)(keras.Input((6, 3)))


@pytest.mark.skipif(BACKEND != "jax", reason="the other back ends may import what they like")
def test_torch_is_not_imported():
    assert "torch" not in sys.modules
