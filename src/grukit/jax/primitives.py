"""A layer's call as JAX primitives, so that every transformation knows what to do with it.

`forward` runs the layer. Its derivative is `tangent`, which is linear and whose transpose is `backward`. So `grad`
needs only the two kernels. Every other derivative, and every other platform, gets the same equations as a scan. The
saved activations are a shortcut that only the backward kernel takes, and have no derivative of their own.
"""

from collections.abc import Callable, Sequence
from functools import partial
from itertools import compress
from typing import Any

import jax
import jax.numpy as jnp
from jax.extend.core import Primitive, mapped_aval, unmapped_aval
from jax.interpreters import ad, batching, mlir, partial_eval

from grukit.arrays.library import Array
from grukit.jax import backends
from grukit.jax.backends import Call, Layer

Flags = tuple[bool, ...]  # one for each of `Call.inputs`


def run(layer: Layer, call: Call) -> list[Array]:
    """The output and the final states. The shapes and types must have been checked."""
    # Inside `shard_map`, weights that all devices share must be marked as each one's own, so that gradients are summed.
    axes = frozenset().union(*(jax.typeof(each).mat.varying for each in jax.tree.leaves(call)))
    call = jax.tree.map(
        lambda each: jax.lax.pcast(each, tuple(axes - jax.typeof(each).mat.varying), to="varying"), call
    )
    kernels = partial(_bind, _forward, layer=layer, save=False)
    if jax.default_backend() == "cpu":
        return kernels(call)
    # An accelerator is faster if JAX transforms the scan itself, and not these primitives.
    return jax.lax.platform_dependent(call, cpu=kernels, default=partial(backends.plain, layer))


def _bind(primitive: Primitive, *operands: Any, **fixed: Any) -> list[Array]:
    leaves, tree = jax.tree.flatten(operands)
    return primitive.bind(*leaves, tree=tree, **fixed)


def _flat(function: Callable[..., Any]) -> Callable[..., Any]:
    """A function of operands, as one of the leaves that `_bind` makes of them."""
    return lambda *leaves, tree, **fixed: function(*tree.unflatten(leaves), **fixed)


def _primitive(name: str, types: Callable[..., Any], plain: Callable[..., Any], native: Any = None) -> Primitive:
    """By default its derivative is that of `plain`, and `vmap` runs it for one example after another."""
    primitive = Primitive(f"grukit_{name}")
    primitive.multiple_results = True
    primitive.def_impl(lambda *leaves, **fixed: _compiled(primitive, tuple(fixed.items()), *leaves))
    primitive.def_abstract_eval(lambda *leaves, **fixed: _flat(types)(*_on_one_mesh(leaves), **fixed))
    ad.primitive_jvps[primitive] = partial(_plain_jvp, _flat(plain))
    batching.primitive_batchers[primitive] = partial(_one_by_one, primitive)

    def on_cpu(context: Any, *leaves: Any, **fixed: Any) -> Any:
        """An exported program must run without grukit, and a kernel needs a row and a step."""
        portable = context.module_context.lowering_parameters.for_export or not all(
            each.size for each in (context.avals_in[0], context.avals_out[0])
        )
        return mlir.lower_fun(_flat(plain if portable or not native else native))(context, *leaves, **fixed)

    mlir.register_lowering(primitive, mlir.lower_fun(_flat(plain)))
    mlir.register_lowering(primitive, on_cpu, platform="cpu")
    return primitive


def _on_one_mesh(types: Sequence[Any]) -> list[Any]:
    """An array that was never placed on devices has no mesh, but the results must have that of the others."""
    mesh = max((each.sharding.mesh for each in types), key=lambda each: not each.empty)
    return [each.update(sharding=each.sharding.update(mesh=mesh)) for each in types]


@partial(jax.jit, static_argnums=(0, 1))
def _jitted(primitive: Primitive, fixed: tuple[Any, ...], *leaves: Array) -> list[Array]:
    return primitive.bind(*leaves, **dict(fixed))


def _compiled(*arguments: Any) -> list[Array]:
    """A custom call exists only in compiled code, which JAX's debugging modes would leave to come back here."""
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        return _jitted(*arguments)


def _given(values: Sequence[Any]) -> list[Any]:
    """None in place of JAX's symbolic zeros."""
    return [None if type(each) is ad.Zero else each for each in values]


def _with_zeros(tangents: Sequence[Any], values: Sequence[Array]) -> list[Any]:
    """The inverse of `_given`."""
    pairs = zip(tangents, values, strict=True)
    return [ad.Zero(jax.typeof(value).to_tangent_aval()) if each is None else each for each, value in pairs]


def _filled(flags: Sequence[bool], chosen: Sequence[Any], others: Sequence[Any]) -> list[Any]:
    """`others`, with the `chosen` values in the flagged places."""
    remaining = iter(chosen)
    return [next(remaining) if flag else each for flag, each in zip(flags, others, strict=True)]


def _plain_jvp(plain: Callable[..., Any], leaves: Any, tangents: Any, **fixed: Any) -> Any:
    moving = [each is not None for each in _given(tangents)]
    chosen = list(compress(leaves, moving)), list(compress(tangents, moving))
    return jax.jvp(lambda *own: list(plain(*_filled(moving, own, leaves), **fixed)), *chosen)


def _one_by_one(primitive: Primitive, leaves: Any, axes: Any, **fixed: Any) -> Any:
    mapped = tuple(axis is not None for axis in axes)
    leaves = [each if axis is None else jnp.moveaxis(each, axis, 0) for each, axis in zip(leaves, axes, strict=True)]
    each: dict[str, Any] = {"inner": primitive, "mapped": mapped, "fixed": tuple(fixed.items())}
    # The custom call has one loop over examples. Any further `vmap` becomes a loop of JAX's.
    results = _plain_examples(leaves, **each) if primitive is _examples else _bind(_examples, leaves, **each)
    return results, [0] * len(results)


def _examples_types(leaves: Any, inner: Primitive, mapped: Flags, fixed: Any) -> list[Any]:
    first = next(compress(leaves, mapped))
    count, devices = first.shape[0], first.sharding.spec[0]
    one = [mapped_aval(count, 0, each) if flag else each for each, flag in zip(leaves, mapped, strict=True)]
    return [unmapped_aval(count, 0, each, devices) for each in inner.abstract_eval(*one, **dict(fixed))[0]]


def _plain_examples(leaves: Any, inner: Primitive, mapped: Flags, fixed: Any) -> list[Array]:
    return jax.lax.map(
        lambda own: inner.bind(*_filled(mapped, own, leaves), **dict(fixed)), [*compress(leaves, mapped)]
    )


def _native_examples(leaves: Any, inner: Primitive, mapped: Flags, fixed: Any) -> list[Array]:
    native: Any = {_forward: _native_forward, _tangent: _plain_tangent, _backward: backends.backward}[inner]
    layer = dict(fixed)["layer"]._replace(examples=next(compress(leaves, mapped)).shape[0])
    return jax.vmap(partial(_flat(native), **dict(fixed, layer=layer)), _axes(mapped))(*leaves)


def _examples_jvp(leaves: Any, tangents: Any, tree: Any, inner: Primitive, mapped: Flags, fixed: Any) -> Any:
    def one(own: Any, along: Any) -> Any:
        results, derivatives = ad.primitive_jvps[inner](own, _with_zeros(along, own), **dict(fixed))
        return results, _given(derivatives)

    results, derivatives = jax.vmap(one, (_axes(mapped),) * 2)(tuple(leaves), tuple(_given(tangents)))
    return results, _with_zeros(derivatives, results)


def _examples_transposed(seeds: Any, *leaves: Any, tree: Any, inner: Primitive, mapped: Flags, fixed: Any) -> Any:
    linear = [*map(ad.is_undefined_primal, leaves)]

    def one(own: Any, known: Any) -> Any:
        """The rules ask only which operands are unknown, and not for their types."""
        given = _filled(linear, [*compress(leaves, linear)], known)
        return ad.primitive_transposes[inner](own, *given, **dict(fixed))

    known = tuple(_filled(linear, [None] * len(leaves), leaves))
    found = jax.vmap(one, (0, _axes(mapped)))([*map(ad.instantiate_zeros, seeds)], known)
    return [each if each is None or flag else each.sum(0) for each, flag in zip(found, mapped, strict=True)]


def _axes(mapped: Flags) -> tuple[int | None, ...]:
    return tuple(0 if flag else None for flag in mapped)


def _of_inputs(layer: Layer, call: Call, moving: Flags) -> tuple[Any, ...]:
    """The scan as a function of some of the call's inputs, followed by those inputs."""
    return (
        lambda *own: backends.plain(layer, call.with_inputs(_filled(moving, own, call.inputs))),
        *compress(call.inputs, moving),
    )


def _forward_types(call: Call, layer: Layer, save: bool) -> list[Any]:
    """Each result lies on the devices as the rows of x do."""
    x, sizes = call.x, layer.recurrence.sizes.states

    def shaped(axes: Sequence[int], size: int) -> Any:
        placed = x.sharding.update(spec=(*(x.sharding.spec[axis] for axis in axes), None))
        return x.update(shape=(*(x.shape[axis] for axis in axes), size), sharding=placed, weak_type=False)

    results = [shaped((0, 1), sizes[0]), *(shaped((layer.row_axis,), size) for size in sizes)]
    # The activations are typed as bits, because those of padding are never written and could pass for NaN.
    saved = shaped((0, 1), backends.saved_width(layer)).update(dtype=jnp.dtype(f"uint{8 * x.dtype.itemsize}"))
    return results + [saved] * save


def _plain_forward(call: Call, layer: Layer, save: bool) -> list[Array]:
    saved = _forward_types(jax.tree.map(jax.typeof, call), layer, True)[-1]
    return backends.plain(layer, call) + [jnp.zeros(saved.shape, saved.dtype)] * save


def _native_forward(call: Call, layer: Layer, save: bool) -> list[Array]:
    return backends.forward(layer, call, _forward_types(jax.tree.map(jax.typeof, call), layer, save))


def _forward_jvp(leaves: Any, tangents: Any, tree: Any, layer: Layer, save: bool) -> Any:
    (call,), (along,) = tree.unflatten(leaves), tree.unflatten(_given(tangents))
    # One frame's weight gradients are outer products. XLA adds those to a loop's sums without ever storing them.
    if call.x.shape[:2] == (1, 1) and not save:
        return _plain_jvp(_flat(_plain_forward), leaves, tangents, tree=tree, layer=layer, save=False)
    *results, saved = _bind(_forward, call, layer=layer, save=True)
    derivatives = _bind(_tangent, call, saved, along.inputs, layer=layer)
    return results + [saved] * save, derivatives + _with_zeros([None], [saved]) * save


def _forward_batched(leaves: Any, axes: Any, tree: Any, layer: Layer, save: bool) -> Any:
    """Examples that share their weights become further rows of one call, unless each needs its own activations."""
    (call,), (mapped,) = tree.unflatten(leaves), tree.unflatten(axes)
    if save or any(axis is not None for axis in mapped.weights):
        return _one_by_one(_forward, leaves, axes, tree=tree, layer=layer, save=save)
    count = next(each.shape[axis] for each, axis in zip(leaves, axes, strict=True) if axis is not None)
    rows = layer.row_axis
    batch = [size for axis, size in enumerate(call.x.shape) if axis != mapped.x][rows]

    def joined(each: Array | None, axis: int | None, at: int = 0) -> Array | None:
        if each is None:
            return None
        each = jnp.broadcast_to(each, (count, *each.shape)) if axis is None else each
        return jax.lax.collapse(jnp.moveaxis(each, axis or 0, at), at, at + 2)

    x, resets = joined(call.x, mapped.x, rows), joined(call.resets, mapped.resets, rows)
    states, lengths = [*map(joined, call.states, mapped.states)], joined(call.lengths, mapped.lengths)
    whole = Call(x, call.weights, states, lengths, resets, joined(call.mask, mapped.mask))
    output, *finals = _bind(_forward, whole, layer=layer, save=False)
    output = output.reshape(*output.shape[:rows], count, batch, *output.shape[rows + 1 :])
    return [output, *(each.reshape(count, batch, each.shape[1]) for each in finals)], [rows] + [0] * len(finals)


def _forward_pruned(used: list[bool], equation: Any) -> Any:
    """Under `checkpoint` the first run's activations are never read."""
    if equation.params["save"] and not used[-1]:
        equation = equation.replace(outvars=equation.outvars[:-1], params={**equation.params, "save": False})
    return [any(used)] * len(equation.invars), equation if any(used) else None


def _plain_tangent(call: Call, saved: Array, tangents: Sequence[Array | None], layer: Layer) -> list[Array]:
    moving = tuple(each is not None for each in tangents)
    return jax.linearize(*_of_inputs(layer, call, moving))[1](*compress(tangents, moving))


def _tangent_transposed(seeds: Any, *leaves: Any, tree: Any, layer: Layer) -> list[Any]:
    call, saved, tangents = tree.unflatten(leaves)
    wanted = tuple(map(ad.is_undefined_primal, tangents))
    gradients = _bind(_backward, call, saved, _given(seeds), layer=layer, wanted=wanted)
    return _filled([*map(ad.is_undefined_primal, leaves)], gradients, [None] * len(leaves))


def _plain_backward(
    call: Call, saved: Array, seeds: Sequence[Array | None], layer: Layer, wanted: Flags
) -> list[Array]:
    results, pull_back = jax.vjp(*_of_inputs(layer, call, wanted))
    given = [seed is not None for seed in seeds]
    return list(pull_back(_filled(given, [*compress(seeds, given)], [*map(jnp.zeros_like, results)])))


def _backward_transposed(gradients: Any, *leaves: Any, tree: Any, layer: Layer, wanted: Flags) -> list[Any]:
    call, saved, seeds = tree.unflatten(leaves)
    tangents = _filled(wanted, [*map(ad.instantiate_zeros, gradients)], [None] * len(wanted))
    found = compress(_bind(_tangent, call, saved, tangents, layer=layer), map(ad.is_undefined_primal, seeds))
    return _filled([*map(ad.is_undefined_primal, leaves)], [*found], [None] * len(leaves))


_forward = _primitive("forward", _forward_types, _plain_forward, _native_forward)
ad.primitive_jvps[_forward] = _forward_jvp
batching.primitive_batchers[_forward] = _forward_batched
partial_eval.dce_rules[_forward] = _forward_pruned

_tangent = _primitive(
    "tangent", lambda call, saved, tangents, layer: _forward_types(call, layer, False), _plain_tangent
)
ad.primitive_transposes[_tangent] = _tangent_transposed

_backward = _primitive(
    "backward",
    lambda call, saved, seeds, layer, wanted: [*compress(call.inputs, wanted)],
    _plain_backward,
    backends.backward,
)
ad.primitive_transposes[_backward] = _backward_transposed

_examples = _primitive("examples", _examples_types, _plain_examples, _native_examples)
ad.primitive_jvps[_examples] = _examples_jvp
ad.primitive_transposes[_examples] = _examples_transposed
