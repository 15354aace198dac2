"""Writes the Keras 2 files of this folder. It needs an environment of its own: tensorflow-cpu 2.15 and tf2onnx 1.16."""

import numpy as np
import tensorflow as tf
import tf2onnx
from tensorflow import keras

random = np.random.default_rng(0)
x = random.standard_normal((2, 6, 3)).astype(np.float32)
layers, every_step = keras.layers, {"return_sequences": True}


def built(*chain):
    model = keras.Sequential([keras.Input((None, 3)), *chain])
    model.set_weights([random.normal(0, 0.7, each.shape) for each in model.get_weights()])
    return model


model = built(
    layers.GRU(4, recurrent_activation="hard_sigmoid", reset_after=False, name="first", **every_step),
    layers.Bidirectional(layers.LSTM(2, **every_step), name="second"),
    keras.Sequential([layers.GRU(3, use_bias=False, go_backwards=True, name="third", **every_step), layers.Dense(2)]),
    layers.LeakyReLU(),
)
model.save("keras2.h5")
model.save("keras2.keras")

plain = built(layers.GRU(4, recurrent_activation="hard_sigmoid", name="only", **every_step))
plain.save_weights("keras2_weights.h5")
plain.save_weights("keras2.weights.h5")

exported = built(
    layers.Dense(5, activation="relu"),
    layers.Bidirectional(layers.GRU(4, **every_step)),
    layers.LSTM(3, **every_step),
    layers.Dense(2, activation="softmax"),
)
tf2onnx.convert.from_keras(exported, [tf.TensorSpec((None, None, 3))], opset=15, output_path="keras2.onnx")
np.savez("keras2.npz", x=x, model=model(x), plain=plain(x), exported=exported(x))
