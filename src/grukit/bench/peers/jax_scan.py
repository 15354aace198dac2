"""The GRU in JAX: as grukit runs it, and as a `lax.scan` with the input product outside it, rolled and unrolled."""

from collections.abc import Callable
from functools import partial
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import grukit.jax
from grukit import cells
from grukit.bench.cases import WEIGHT_SETS, Candidates, Case, TimedCall, stacked

jax.config.update("jax_platforms", "cpu")

Layer = Callable[[Any, Any, Any, Any], tuple[Any, Any]]  # from weights, x, state and resets to output and state


def _gru(unroll: int, weights: list[Any], x: Any, h: Any, resets: Any) -> tuple[Any, Any]:
    W, U, b_i, b_h = weights

    def step(h: Any, frame: tuple[Any, Any]) -> tuple[Any, Any]:
        drive, reset = frame
        h = h if reset is None else jnp.where(reset[..., None], 0, h)
        (x_r, x_z, x_c), (h_r, h_z, h_c) = jnp.split(drive, 3, -1), jnp.split(h @ U + b_h, 3, -1)
        r, z = jax.nn.sigmoid(x_r + h_r), jax.nn.sigmoid(x_z + h_z)
        h = z * h + (1 - z) * jnp.tanh(x_c + r * h_c)
        return h, h

    return jax.lax.scan(step, h, (x @ W + b_i, resets), unroll=unroll)[::-1]


def scan(case: Case) -> Candidates:
    (own,) = case.weights()
    weights = [stacked(own, prefix, "rzh").T for prefix in ("W_", "U_", "b_i", "b_h")]
    unrolls = (1,) if case.transform == "steps" else (1, 4)
    return {f"unroll={unroll}": _transformed(case, partial(_gru, unroll), weights) for unroll in unrolls}


def ours(case: Case) -> Candidates:
    def layer(weights: Any, x: Any, h: Any, resets: Any) -> tuple[Any, Any]:
        return grukit.jax.run(cells.gru, weights, x, h, resets=resets)

    return {"": _transformed(case, layer, case.weights()[0])}


def _transformed(case: Case, layer: Layer, weights: Any) -> TimedCall:
    by_rows = jax.vmap(layer, (None, 1, 0, 1), (1, 0))

    def forward(weights: Any, x: Any, h: Any, resets: Any) -> Any:
        def step(h: Any, frame: Any) -> tuple[Any, Any]:
            output, h = by_rows(weights, frame[0][None], h, None if resets is None else frame[1][None])
            return h, output[0]

        if case.transform == "steps":
            return jax.lax.scan(step, h, (x, resets))[1]
        if case.transform == "weights":  # an ensemble, whose output is the mean of its members'
            return jax.vmap(lambda own: layer(own, x, h, resets)[0])(weights).mean(0)
        return (by_rows if case.transform == "rows" else layer)(weights, x, h, resets)[0]

    if case.transform == "weights":
        weights = jax.tree.map(lambda each: np.stack([each] * WEIGHT_SETS), weights)
    h = np.zeros((case.shape.batch, case.shape.hidden), np.float32)
    return jitted(case, forward, weights, h, case.reset_flags() if case.resets else None)


def jitted(case: Case, forward: Callable[..., Any], weights: Any, *others: Any, batch_first: bool = False) -> TimedCall:
    """`forward` takes the weights, x and the others. Training goes back from a dense gradient to x and every weight."""

    def laid_out(sequence: Any) -> Any:
        return np.swapaxes(sequence, 0, 1) if batch_first else sequence

    @jax.jit
    def job(weights: Any, x: Any, gradient: Any, *others: Any) -> tuple[Any, ...]:
        if case.job != "train":
            return (forward(weights, x, *others),)
        output, backward = jax.vjp(lambda *inputs: forward(*inputs, *others), weights, x)
        return output, *backward(gradient)[::-1]

    def results(found: tuple[Any, ...]) -> list[Any]:
        flat = [np.concatenate([*map(np.ravel, jax.tree.leaves(each))], dtype=float) for each in found[2:]]
        return [*map(laid_out, found[:2]), *map(np.linalg.norm, flat)]

    arguments = jax.tree.map(jnp.asarray, (weights, laid_out(case.x()), laid_out(case.output_gradient()), *others))
    return TimedCall(lambda: jax.block_until_ready(job(*arguments)), results)
