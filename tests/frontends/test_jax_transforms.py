"""Each of JAX's transformations gives what it gives for a GRU that is written in JAX."""

import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from frontends.test_jax import EVERYTHING, assert_same, drawn, noise, thorough

from grukit import cells
from grukit.jax import run


def by_hand(w, x, h, resets):
    def step(h, frame):
        x, h = frame[0], jnp.where(frame[1][..., None], 0, h)
        f = jax.nn.sigmoid(x @ w["W_f"].T + h @ w["U_f"].T + w["b_f"])
        h = (1 - f) * h + f * jnp.tanh(x @ w["W_h"].T + (f * h) @ w["U_h"].T + w["b_h"])
        return h, h

    return jax.lax.scan(step, h, (x, resets))[::-1]


def ours(w, x, h, resets):
    return run(cells.mgu, w, x, h, resets=resets)


def loss(layer):
    return lambda *arguments: sum(jnp.sin(each).sum() for each in layer(*arguments))


def several(tree):
    return jax.tree.map(lambda each: jnp.stack([each, each[::-1]]), tree)


def over_weights(layer):
    return jax.vmap(layer, (0, None, None, None))


def in_steps(layer):
    def stepped(w, x, h, resets):
        return jax.lax.scan(lambda h, frame: layer(w, frame[0], h, frame[1])[::-1], h, (x[:, None], resets[:, None]))

    return stepped


def gradient(layer):
    return jax.grad(loss(layer), (0, 1, 2))


def penalty(layer):
    return lambda *arguments: jnp.square(gradient(layer)(*arguments)[1]).sum()


def transposed_twice(f, w, x, h, r):
    results, pull_back = jax.vjp(lambda x: f(w, x, h, r), x)
    return jax.linear_transpose(pull_back, results)((x,))


ON_KERNELS = {
    "grad of vmap over rows": lambda f, *a: gradient(jax.vmap(f, (None, 1, 0, 1)))(*a),
    "vmap over batches": lambda f, w, x, h, r: jax.vmap(f, (None, 0, None, None))(w, several(x), h, r),
    "vmap over states": lambda f, w, x, h, r: jax.vmap(f, (None, None, 0, 0))(w, x, several(h), several(r)),
    "vmap of grad": lambda f, *a: jax.vmap(gradient(f), (None, 1, 0, 1))(*a),
    "grad of vmap over weights": lambda f, w, *a: gradient(over_weights(f))(several(w), *a),
    "grad of vmap twice over weights": lambda f, w, *a: gradient(over_weights(over_weights(f)))(
        several(several(w)), *a
    ),
    "vmap of grad of vmap": lambda f, w, *a: over_weights(gradient(over_weights(f)))(several(several(w)), *a),
    "grad of steps in a scan": lambda f, *a: gradient(in_steps(f))(*a),
    "checkpoint": lambda f, *a: gradient(jax.checkpoint(f))(*a),
    "jacrev of the state": lambda f, w, x, h, r: jax.jacrev(lambda h: f(w, x, h, r)[1])(h),
    "one weight": lambda f, w, *a: jax.grad(lambda u: f(w | {"U_f": u}, *a)[0].sum())(w["U_f"]),
}
AS_A_SCAN = {
    "hessian": lambda f, *a: jax.hessian(loss(f), 2)(*a),
    "jacfwd twice": lambda f, *a: jax.jacfwd(jax.jacfwd(loss(f), 2), 2)(*a),
    "gradient penalty": lambda f, *a: jax.grad(penalty(f))(*a),
    "grad of vmap of grad": lambda f, w, *a: jax.grad(lambda w: jax.vmap(penalty(f), (None, 1, 0, 1))(w, *a).sum())(w),
    "transposed twice": transposed_twice,
}


def arguments(steps=5, batch=2):
    return jax.tree.map(
        jnp.asarray, (drawn(cells.mgu, 3, 4), noise(steps, batch, 3), noise(batch, 4), noise(steps, batch) > 1)
    )


@pytest.mark.parametrize(
    "name", [*ON_KERNELS, *AS_A_SCAN] if EVERYTHING else ["grad of vmap over rows", "vmap of grad", "hessian"]
)
def test_a_transformation(name):
    transformed = (ON_KERNELS | AS_A_SCAN)[name]
    lowered = jax.jit(partial(transformed, ours)).lower(*arguments())
    assert_same(lowered.compile()(*arguments()), jax.jit(partial(transformed, by_hand))(*arguments()), 1e-4)
    assert name in AS_A_SCAN or ("@grukit_" in lowered.as_text() and "tanh" not in lowered.as_text())


def test_the_gradient_of_one_frame_in_a_scan_whatever_the_rule_for_broadcasting():
    given = arguments(batch=1)
    expected = jax.jit(gradient(in_steps(by_hand)))(*given)
    with jax.numpy_rank_promotion("raise"):
        assert_same(jax.jit(gradient(in_steps(ours)))(*given), expected, 1e-4)


@thorough
def test_the_debugging_modes():
    weights, x, *others = arguments()
    with jax.debug_nans(), pytest.raises(FloatingPointError):
        ours(weights | {"W_f": np.full((4, 3), np.nan)}, x, *others)
    with jax.disable_jit(), jax.debug_nans():
        found = gradient(ours)(*arguments())
    assert_same(found, jax.jit(gradient(by_hand))(*arguments()), 1e-4)


@thorough
def test_another_platform_gets_a_scan_and_so_does_an_export_with_free_sizes(monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(jax, "default_backend", lambda: "gpu")
        beside_a_gpu = jax.jit(gradient(ours)).trace(*arguments(steps=3))
    assert "@grukit_" in beside_a_gpu.lower().as_text()
    assert "@grukit_" not in beside_a_gpu.lower(lowering_platforms=("cuda",)).as_text()
    for_gpu = jax.jit(gradient(ours)).trace(*arguments()).lower(lowering_platforms=("cuda",)).as_text()
    assert "custom_call" not in for_gpu and "while" in for_gpu
    free = jax.export.symbolic_args_specs(arguments(), (None, "time, batch, _", "batch, _", "time, batch"))
    exported = jax.export.export(jax.jit(gradient(ours)))(*free)
    assert_same(exported.call(*arguments()), jax.jit(gradient(by_hand))(*arguments()), 1e-4)


def test_calls_that_use_xlas_threads_agree_from_several_threads_and_leave_the_floating_point_mode_alone():
    given = jax.tree.map(jnp.asarray, (drawn(cells.mgu, 3, 4), noise(200, 64, 3), noise(64, 4), noise(200, 64) > 2))
    function = jax.jit(gradient(ours))
    side_by_side = jax.jit(jax.vmap(gradient(ours), (0, None, None, None)))(several(given[0]), *given[1:])
    assert_same(jax.tree.map(lambda each: each[0], side_by_side), function(*given), 2e-3)
    with ThreadPoolExecutor(4) as threads:
        first, *others = threads.map(lambda _: jax.device_get(function(*given)), range(16))
    assert_same(others, [first] * 15, 0)
    assert_same(first, jax.jit(gradient(by_hand))(*given), 2e-3)
    assert np.float32(1e-38) / np.float32(16) > 0


SEVERAL_DEVICES = """
import sys
import jax, jax.numpy as jnp, numpy as np
from jax.sharding import AxisType, NamedSharding, PartitionSpec as P
from grukit import cells
from grukit.jax import run

hits = []
jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
shapes = cells.mgu.trace().shapes(3, 4) | {"x": (5, 4, 3)}
w = {name: np.random.default_rng(0).normal(size=shape).astype("float32") for name, shape in shapes.items()}
x, lengths = w.pop("x"), np.array([5, 0, 2, 4], "int32")

def layer(w, x, lengths):
    return run(cells.mgu, w, x, lengths=lengths)[0]

def gradients(layer, *arguments):
    return jax.tree.leaves(jax.jit(jax.grad(lambda *given: jnp.sin(layer(*given)).sum(), (0, 1)))(*arguments))

expected = gradients(layer, w, x, lengths)
if sys.argv[1] == "again":
    assert any(hits), "the compilation cache was not used"
for kind in (AxisType.Auto, AxisType.Explicit) if sys.argv[1] == "again" else ():
    mesh, specs = jax.make_mesh((2,), ("rows",), (kind,)), (P(), P(None, "rows"), P("rows"))
    placed = [jax.device_put(each, NamedSharding(mesh, spec)) for each, spec in zip((w, x, lengths), specs)]
    with jax.set_mesh(mesh):
        for function in (layer, jax.shard_map(layer, in_specs=specs, out_specs=specs[1])):
            for got, wanted in zip(gradients(function, *placed), expected):
                np.testing.assert_allclose(got, wanted, atol=1e-5)
        ensemble = jax.device_put(jax.tree.map(lambda each: np.stack([each] * 2), w), NamedSharding(mesh, P("rows")))
        found = gradients(jax.vmap(layer, (0, None, None)), ensemble, x, lengths)
        np.testing.assert_allclose(found[-1], 2 * np.asarray(expected[-1]), atol=1e-5)
assert "torch" not in sys.modules
"""


@thorough
def test_several_devices_and_the_compilation_cache_in_a_process_without_torch(tmp_path):
    settings = {"JAX_NUM_CPU_DEVICES": "2", "JAX_COMPILATION_CACHE_DIR": str(tmp_path)}
    settings["JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS"] = "0"
    for turn in ("first", "again"):
        subprocess.run([sys.executable, "-c", SEVERAL_DEVICES, turn], env=os.environ | settings, check=True)
