"""Keras models that use every supported layer. They are written so that Keras 2 builds them too."""

import numpy as np

STEPS = {"return_sequences": True}
STATES = {"return_sequences": True, "return_state": True}


def last_steps(keras, k, x, tokens, state):
    return [
        k.Dense(2)(k.GRU(3)(x)),
        k.LSTM(3, go_backwards=True, return_state=True)(x),
        k.Bidirectional(k.LSTM(2, return_state=True))(x),
        *(k.Bidirectional(k.SimpleRNN(2), mode)(x) for mode in ("sum", "mul", None)),
    ]


def directions(keras, k, x, tokens, state):
    return [
        *(k.Bidirectional(k.SimpleRNN(2, **STEPS), mode)(x) for mode in ("ave", "mul", None)),
        k.Bidirectional(k.GRU(2, **STEPS), backward_layer=k.SimpleRNN(3, go_backwards=True, **STEPS))(x),
    ]


def initial_states(keras, k, x, tokens, state):
    _, h, c = k.LSTM(4, **STATES)(x)
    return [
        k.LSTM(4, **STATES)(k.Embedding(5, 2)(tokens), initial_state=[h, c]),
        k.Bidirectional(k.LSTM(4, **STATES))(x, initial_state=[state, h, c, k.Dense(4)(state)]),
    ]


def masks(keras, k, x, tokens, state):
    words, frames = k.Embedding(5, 4, mask_zero=True)(tokens), k.Masking(0.5)(x)
    return [
        k.GRU(2)(k.GRU(3, **STEPS)(words)),
        k.GRU(2)(k.Bidirectional(k.GRU(2, **STEPS))(k.Dropout(0.5)(k.Dense(2)(frames)))),
        k.Bidirectional(k.LSTM(2))(k.BatchNormalization()(frames)),
        k.GRU(4, **STATES)(words, initial_state=state),
        k.GRU(4, go_backwards=True, **STEPS)(frames, initial_state=state),
        k.GRU(4, **STEPS)(words, initial_state=state, mask=tokens > 0),
        k.GRU(4, go_backwards=True)(x, initial_state=state, mask=tokens > 0),
        k.SimpleRNN(2, zero_output_for_mask=True)(words),
        k.GlobalAveragePooling1D()(k.TimeDistributed(k.Dense(2))(words)),
        k.GlobalAveragePooling1D()(keras.Sequential([k.Dense(2)])(frames)),
        k.GlobalAveragePooling1D()(k.Conv1D(2, 1)(frames)),
        k.GlobalAveragePooling1D()(k.Rescaling(2.0)(frames)),
    ]


def merged_masks(keras, k, x, tokens, state):
    parts = k.Embedding(5, 4, mask_zero=True)(tokens), k.Masking(0.5)(x), k.Dense(4)(x)
    merges = k.Add, k.Multiply, k.Maximum, k.Concatenate
    merged = [merge()(list(parts[:count])) for merge in merges for count in (2, 3)]
    return [merged, [k.GlobalAveragePooling1D()(each) for each in merged]]


def convolutions(keras, k, x, tokens, state):
    return [
        k.Conv1D(2, 3, padding="causal", dilation_rate=2, activation="relu")(x),
        k.Conv1D(6, 4, padding="same", groups=2, use_bias=False)(x),
        k.Conv1D(2, 3, 2, "same")(k.Conv1D(3, 2, 2)(x)),
        k.Conv1D(2, 6, 3, "same")(x),
        k.SeparableConv1D(3, 3, padding="same", depth_multiplier=2)(x),
        k.DepthwiseConv1D(2, 2, depth_multiplier=2)(x),
        k.Conv1DTranspose(2, 4, padding="same")(x),
        k.Cropping1D((2, 1))(k.ZeroPadding1D((1, 3))(x)),
    ]


def spectrograms(keras, k, x, tokens, state):
    image = k.Reshape((-1, 6, 2))(k.Dense(12)(x))
    return [
        k.Conv2D(3, (3, 2), (2, 2), "same")(image),
        k.SeparableConv2D(3, 2, dilation_rate=(2, 1))(image),
        k.DepthwiseConv2D(3, padding="same", depth_multiplier=2)(k.ZeroPadding2D(((1, 0), (0, 2)))(image)),
        k.Conv2DTranspose(2, 3, (1, 2))(image),
        k.Conv2D(2, 2)(k.Permute((2, 1, 3))(image)),
        k.MaxPooling2D((3, 4), 2, "same")(image),
        k.AveragePooling2D(2)(k.Cropping2D(1)(image)),
        k.GlobalMaxPooling2D()(image),
        k.TimeDistributed(k.GRU(2))(image),
        k.TimeDistributed(keras.Sequential([k.Conv1D(2, 2), k.BatchNormalization(), k.Flatten()]))(image),
    ]


def pooling(keras, k, x, tokens, state):
    return [
        k.MaxPooling1D()(x),
        k.MaxPooling1D(3, 2, "same")(x),
        k.AveragePooling1D(3, 1)(x),
        k.AveragePooling1D(3, 1, "same")(x),
        k.GlobalMaxPooling1D()(x),
        k.GlobalAveragePooling1D(keepdims=True)(x),
        k.GlobalAveragePooling1D("channels_first")(x),
    ]


def norms(keras, k, x, tokens, state):
    return [
        k.BatchNormalization()(x),
        k.BatchNormalization(center=False, scale=False, epsilon=0.1)(state),
        k.Normalization()(x),
        k.Normalization(mean=[1.0, 2.0, 3.0, 4.0], variance=[4.0, 3.0, 2.0, 1.0], invert=True)(x),
        k.Normalization(None, 0.3, 2.0)(x),
        k.GroupNormalization(2)(x),
        k.GroupNormalization(-1, 1, center=False)(k.Permute((2, 1))(x)),
        k.GroupNormalization(1, scale=False)(state),
        k.RMSNormalization()(x),
        keras.ops.stack([keras.ops.clip(x, -0.2, 0.4), keras.ops.where(x > 0, x**2, 0.1)], axis=2),
        k.UnitNormalization()(keras.ops.sin(keras.ops.flip(x, axis=1))),
        k.PReLU(shared_axes=[1])(x),
        k.Softmax(axis=1)(x),
    ]


def merges(keras, k, x, tokens, state):
    other, shared = k.Dense(4)(x), k.Dense(4)
    return [
        *(merge()([x, other]) for merge in (k.Subtract, k.Minimum, k.Concatenate)),
        k.Average()([x, other, shared(shared(x))]),
        k.Multiply()([x, state]),
        k.Dot((2, 1), normalize=True)([x, state]),
        k.Dot(1)([k.Softmax(axis=1)(k.Dense(1)(x)), x]),
        k.Dot(1)([state, shared(state)]),
        x[:, -1, 1:3] * 2.0 - (1.0 - x[:, 0])[:, :2],
        x[:, 1:-1] / 3.0,
    ]


def nested(keras, k, x, tokens, state):
    a, b, twice = keras.Input((None, 4)), keras.Input((4,)), k.Dense(4)
    inner = keras.Model([a, b], k.GRU(4, **STATES)(twice(a), initial_state=b))
    y, h = inner([x, state])
    return [inner([keras.Sequential([k.Dense(4)])(y), h]), twice(state)]


def attention(keras, k, x, tokens, state):
    words, query = k.Embedding(5, 4, mask_zero=True)(tokens), k.Reshape((1, 4))(state)
    block = k.Dense(4)(words)
    return [
        k.Attention(use_scale=True)([x, words]),
        k.Attention()([words, words, x], use_causal_mask=True),
        k.AdditiveAttention()([query, words], return_attention_scores=True),
        k.MultiHeadAttention(2, 3, 2, output_shape=5)(x, k.Dense(3)(x), use_causal_mask=True),
        k.MultiHeadAttention(2, 3)(words, words),
        k.GlobalAveragePooling1D()(k.Add()([block, k.MultiHeadAttention(1, 2)(block, block)])),
        k.MultiHeadAttention(2, 3, dropout=0.1, use_bias=False)(*[k.Masking(0.5)(x)] * 2),
        k.MultiHeadAttention(2, 3)(query, x),
    ]


def fixed_shapes(keras, k, x, tokens, state):
    scores = k.Activation("softmax")(k.Flatten()(k.Dense(1)(x)))
    return [
        k.Dense(2)(k.Flatten()(k.GRU(2, **STEPS)(x))),
        k.TimeDistributed(k.Dense(2))(k.LSTM(3, **STEPS)(k.RepeatVector(5)(k.LSTM(2)(x)))),
        k.Multiply()([x, k.Permute((2, 1))(k.RepeatVector(4)(scores))]),
        k.Concatenate(1)([k.Reshape((-1, 4))(x), k.UpSampling1D(2)(x)]),
        *(k.Conv1DTranspose(2, taps, 3, padding)(x) for taps in (2, 4) for padding in ("same", "valid")),
        k.LayerNormalization(axis=[1, 2])(x),
        k.BatchNormalization(axis=1)(k.PReLU()(x)),
        k.AdditiveAttention()([x, x], use_causal_mask=True),
        k.Attention(use_scale=True, score_mode="concat")([x, k.Masking(0.5)(x)]),
        k.MultiHeadAttention(2, 3)(x, x, return_attention_scores=True),
    ]


def fixed(example):
    """The same layers in a model that has to keep its steps in the frame."""
    return lambda keras, k, x, *others: [k.Flatten()(x), example(keras, k, x, *others)]


_FREE = last_steps, directions, initial_states, masks, merged_masks, convolutions, spectrograms, pooling, norms, merges
EXAMPLES = {each.__name__: each for each in (*_FREE, nested, attention)}
FIXED_ONLY = {f"fixed_{each.__name__}": fixed(each) for each in (masks, spectrograms, pooling, attention)}
FIXED_ONLY |= {"fixed_shapes": fixed_shapes}
EXAMPLES |= FIXED_ONLY


def _leaves(value):
    return [leaf for each in value for leaf in _leaves(each)] if isinstance(value, list | tuple) else [value]


def example_model(keras, name, steps):
    shapes = {"x": (steps, 4), "tokens": (steps,), "state": (4,)}
    inputs = [keras.Input(shape, name=key) for key, shape in shapes.items()]
    outputs = _leaves(EXAMPLES[name](keras, keras.layers, *inputs))
    model = keras.Model(inputs, [*outputs, *(keras.layers.Dropout(0.5)(each) for each in inputs)])
    random = np.random.default_rng(0)
    for weight in model.weights:
        values = random.normal(0, 0.6, tuple(weight.shape))
        if "count" not in weight.name:
            weight.assign(np.abs(values) + 0.1 if "variance" in weight.name else values)
    for layer in model.layers:
        getattr(layer, "finalize_state", lambda: None)()
    return model


def example_inputs(steps):
    """The rows have padding before, after and in the middle. It is 0.5 in the frames, and 0 in the tokens."""
    random = np.random.default_rng(0)
    x, tokens = random.standard_normal((3, steps, 4), np.float32), random.integers(1, 5, (3, steps))
    x[0, :3] = x[1, -1:] = x[2, 2:4] = 0.5
    tokens[0, :2] = tokens[1, -3:] = tokens[2, 3] = 0
    return [x, tokens, random.standard_normal((3, 4), np.float32)]
