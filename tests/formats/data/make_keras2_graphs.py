"""Writes the Keras 2 graphs of this folder. It needs an environment of its own, with tensorflow-cpu 2.15."""

import runpy

import numpy as np
from tensorflow import keras

examples, expected = runpy.run_path("../keras/examples.py"), {}
for name, suffix in (("masks", "h5"), ("attention", "keras"), ("merges", "h5")):
    model = examples["example_model"](keras, name, None)
    model.save(path := f"keras2_{name}.{suffix}")
    expected |= {f"{path} {index}": each for index, each in enumerate(model(examples["example_inputs"](7)))}
np.savez_compressed("keras2_graphs.npz", **expected)
