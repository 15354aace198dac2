"""Keras's own recurrent layers and grukit's, under the JAX and the torch back end."""

import os
from functools import partial

import numpy as np

from grukit.bench.cases import Candidates, Case, stacked
from grukit.graph.keras_keys import GATES


def _training(backend: str, is_ours: bool, case: Case) -> Candidates:
    """Under JAX the layer is jitted, as in `fit`. Under torch it runs eagerly, as in `fit` too."""
    os.environ["KERAS_BACKEND"] = backend  # Keras reads this when it is imported
    import keras

    import grukit.keras

    (time, batch, features, hidden, _), kind, (own,) = case.shape, case.cell.upper(), case.weights()
    layers = grukit.keras if is_ours else keras.layers
    layer = getattr(layers, kind)(hidden, return_sequences=True, zero_output_for_mask=True)
    layer.build((batch, time, features))
    kernel, recurrent_kernel, *biases = (stacked(own, each, GATES[kind]).T for each in ("W_", "U_", "b_i", "b_h"))
    layer.set_weights([kernel, recurrent_kernel, np.stack(biases) if kind == "GRU" else sum(biases)])
    layer.supports_masking = True  # without this, some versions of Keras warn that no mask is passed on
    mask = keras.ops.convert_to_tensor(np.arange(time) < case.row_lengths()[:, None]) if case.lengths else None
    weights, fixed = (
        [each.value for each in own] for own in (layer.trainable_variables, layer.non_trainable_variables)
    )
    if backend == "torch":
        from grukit.bench.peers.training import configure, training

        configure(case)
        return training(case, lambda x: layer(x, mask=mask), weights, batch_first=True)
    from grukit.bench.peers.jax_scan import jitted

    def forward(weights: list[object], x: object, mask: object) -> object:
        return layer.stateless_call(weights, fixed, x, mask=mask)[0]

    return {"": jitted(case, forward, weights, mask, batch_first=True)}


theirs_on_jax, ours_on_jax = partial(_training, "jax", False), partial(_training, "jax", True)
theirs_on_torch, ours_on_torch = partial(_training, "torch", False), partial(_training, "torch", True)
