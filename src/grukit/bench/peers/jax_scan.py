"""The GRU as a jitted `lax.scan`, with the input product outside it, rolled and unrolled."""

from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from grukit.bench.cases import Candidates, Case, TimedCall, stacked

jax.config.update("jax_platforms", "cpu")


def _gru(unroll: int, weights: list[Any], x: Any) -> Any:
    W, U, b_i, b_h = weights

    def step(h: Any, drive: Any) -> tuple[Any, Any]:
        (x_r, x_z, x_c), (h_r, h_z, h_c) = jnp.split(drive, 3, -1), jnp.split(h @ U + b_h, 3, -1)
        r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
        h = z * h + (1 - z) * jnp.tanh(x_c + r * h_c)
        return h, h

    return jax.lax.scan(step, jnp.zeros((x.shape[1], U.shape[0])), x @ W + b_i, unroll=unroll)[1]


@partial(jax.jit, static_argnums=0)
def _train(unroll: int, weights: list[Any], x: Any, gradient: Any) -> tuple[Any, ...]:
    output, backward = jax.vjp(partial(_gru, unroll), weights, x)
    return output, *backward(gradient)


def scan(case: Case) -> Candidates:
    (own,) = case.weights()
    weights = [jnp.asarray(stacked(own, prefix, "rzh").T) for prefix in ("W_", "U_", "b_i", "b_h")]
    x, gradient = jnp.asarray(case.x()), jnp.asarray(case.output_gradient())

    def results(found: tuple[Any, ...]) -> list[Any]:
        output, of_weights, of_x = found
        return [output, of_x, np.linalg.norm(np.concatenate([np.ravel(each) for each in of_weights], dtype=float))]

    def run(unroll: int) -> tuple[Any, ...]:
        return jax.block_until_ready(_train(unroll, weights, x, gradient))

    return {f"unroll={unroll}": TimedCall(partial(run, unroll), results) for unroll in (1, 4)}
