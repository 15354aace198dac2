"""Small Keras models for tests."""

import json
from contextlib import contextmanager

import h5py
from formats.support import noise

STEPS = {"return_sequences": True}


def shaken(model):
    model.set_weights([noise(*each.shape, seed=index, scale=0.6) for index, each in enumerate(model.get_weights())])
    return model


def sequential(keras, *layers):
    return shaken(keras.Sequential([keras.Input((None, 3)), *layers]))


def saved(model, path):
    (model.save_weights if path.name.endswith(".weights.h5") else model.save)(path)
    return path


@contextmanager
def reconfigured(path):
    """Gives the configuration of an .h5 file, and writes it back after the block."""
    with h5py.File(path, "r+") as file:
        yield (config := json.loads(file.attrs["model_config"]))
        file.attrs["model_config"] = json.dumps(config)
