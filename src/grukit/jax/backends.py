"""The two ways in which JAX runs a layer: as a custom call of the CPU kernels, and as a scan of its own operations."""

import ctypes
from collections.abc import Sequence
from functools import cache, lru_cache
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from grukit.arrays.library import Array, Library, by_symbol
from grukit.arrays.scan import scan
from grukit.cpu.codegen.target import Target, host
from grukit.cpu.programs.job import sequence_fields
from grukit.cpu.programs.training import BackwardProgram, ForwardProgram, LayerProgram
from grukit.cpu.programs.xla_entry import Buffer, custom_call
from grukit.cpu.threads.pool import usable_cores
from grukit.graph import Recurrence

JAX = Library(
    jnp,
    jax.nn.sigmoid,
    jnp.astype,
    lambda value, like: jnp.asarray(value, like.dtype),
    lambda step, carry, sequences, reverse: jax.lax.scan(step, carry, sequences, reverse=reverse),
    inner=jnp.inner,
)
_ELEMENTS = {"float32": "float", "float64": "double"}


class Layer(NamedTuple):
    """What is fixed when a call is traced. The recurrence has one direction."""

    recurrence: Recurrence
    batch_first: bool
    examples: int = 1  # that a `vmap` around the custom call maps over

    @property
    def row_axis(self) -> int:
        return int(not self.batch_first)

    def __repr__(self) -> str:  # as a jaxpr shows it
        return f"{self.recurrence.equations.name}({self.recurrence.input_size}, {self.recurrence.hidden_size})"


class Call(NamedTuple):
    """The arrays of one call. All floating-point ones are float32, or all are float64."""

    x: Array  # (time, batch, features) or (batch, time, features), with several inputs side by side
    weights: Sequence[Array]  # the arrays of `Recurrence.layout`
    states: Sequence[Array]  # each (batch, size); empty where no state precedes
    lengths: Array | None = None  # (batch,) int32, whose values have not been checked
    resets: Array | None = None  # bool, as x without its features
    mask: Array | None = None  # of recurrent dropout: (batch, `Sizes.mask`)

    @property
    def inputs(self) -> list[Array]:
        """The arrays that have gradients."""
        return [self.x, *self.weights, *self.states]

    def with_inputs(self, inputs: Sequence[Array]) -> "Call":
        end = 1 + len(self.weights)
        return self._replace(x=inputs[0], weights=list(inputs[1:end]), states=list(inputs[end:]))


def valid_steps(lengths: Array, steps: int) -> Array:
    """(time, batch), true before each row's end."""
    return jnp.arange(steps)[:, None] < lengths[None]


def plain(layer: Layer, call: Call) -> list[Array]:
    """The output and the final states. No error can be raised here, so a row whose length is impossible gives NaN."""

    def time_first(sequence: Array) -> Array:
        return sequence.swapaxes(0, 1) if layer.batch_first and sequence is not None else sequence

    recurrence, x, lengths = layer.recurrence, time_first(call.x), call.lengths
    sizes, weights = recurrence.sizes, by_symbol(recurrence.layout, call.weights)
    valid = None if lengths is None else valid_steps(lengths, x.shape[0])
    flags = valid, time_first(call.resets)
    with jax.numpy_rank_promotion("allow"):  # whatever the caller has chosen, the equations broadcast their vectors
        (output,), finals = scan(
            JAX, sizes, weights, x, call.states, *flags, call.mask, recurrence.reverse[0], sizes.updates[:1]
        )
    if lengths is not None:  # as a factor, it reaches the derivatives too
        factor = jnp.where((lengths < 0) | (lengths > x.shape[0]), jnp.nan, 1).astype(x.dtype)[:, None]
        output, finals = output * factor[None], [each * factor for each in finals]
    return [time_first(output), *finals]


def saved_width(layer: Layer) -> int:
    """Of the activations that one frame saves for the backward pass."""
    return sum(map(layer.recurrence.sizes, layer.recurrence.plan.backward.saved))


def forward(layer: Layer, call: Call, results: Sequence[Any]) -> list[Array]:
    """`results` describes the output, the final states and, if they are wanted, the saved activations."""
    fields = [("output", 0), *(("final", index) for index in range(len(layer.recurrence.sizes.states))), ("saved", 0)]
    return _run(ForwardProgram, layer, call, {}, dict(zip(fields, results, strict=False)))


def backward(
    call: Call, saved: Array, seeds: Sequence[Array | None], layer: Layer, wanted: Sequence[bool]
) -> list[Array]:
    """From the gradients of the output and the final states to those of the `wanted` ones of `call.inputs`."""
    output, *finals = seeds
    if output is None:  # one frame of zeros stands for all
        output = jnp.zeros(layer.recurrence.output_size, call.x.dtype)
    operands = {("saved", 0): saved, ("output_gradient", 0): output} | _numbered("final_gradient", finals)
    results = {("x_gradient", 0): call.x} | _numbered("weight_gradients", call.weights)
    results |= _numbered("initial_gradient", call.states)
    chosen = [field for field, needed in zip(results, wanted, strict=True) if needed]
    # The kernel writes the gradients of all weights, or of none.
    results = {field: each for field, each in results.items() if field[0] in dict(chosen)}
    found = dict(zip(results, _run(BackwardProgram, layer, call, operands, results), strict=True))
    return [found[field] for field in chosen]


def _numbered(field: str, arrays: Sequence[Array | None]) -> dict[tuple[str, int], Array]:
    return {(field, index): each for index, each in enumerate(arrays) if each is not None}


def _run(kind: Any, layer: Layer, call: Call, operands: dict[Any, Array], results: dict[Any, Any]) -> list[Array]:
    """The operands, besides those of the call, and the results are given by their fields in the job."""
    x, lengths = call.x, call.lengths
    steps, batch = x.shape[1 - layer.row_axis], x.shape[layer.row_axis]
    if lengths is not None and any((placed := jax.typeof(lengths).sharding).spec):  # a sort must see all rows
        lengths = jax.reshard(lengths, placed.update(spec=()))
    order = None if lengths is None else jnp.argsort(lengths, descending=True, dtype=jnp.int32)
    operands = operands | _numbered("weights", call.weights) | _numbered("initial", call.states)
    for field, each in {"x": x, "order": order, "lengths": lengths, "resets": call.resets, "mask": call.mask}.items():
        operands |= _numbered(field, [each])
    program = _program(kind, layer.recurrence, _ELEMENTS[x.dtype.name], host(), kind.suits_unpacked(steps, batch))
    known = {"frames": steps * batch}
    for (field, _), each in (operands | results).items():
        if (strides := sequence_fields(field)[1:])[0] in program.fields and each.ndim > 1:
            frame = each.shape[2] if each.ndim > 2 else 1
            known |= zip(strides, (frame, steps * frame) if layer.batch_first else (batch * frame, frame), strict=True)
    buffers = [
        Buffer(field, at, each.size * each.dtype.itemsize)
        for (field, at), each in (*operands.items(), *results.items())
    ]
    native = custom_call(program, layer.examples, steps, batch, usable_cores(), known, buffers)
    _register(native.name, native.address)
    shapes = [jax.ShapeDtypeStruct(each.shape, each.dtype) for each in results.values()]
    function = jax.ffi.ffi_call(native.name, shapes, vmap_method="expand_dims")
    return list(function(*operands.values(), signature=native.signature))


@lru_cache(maxsize=256)
def _program(kind: Any, recurrence: Recurrence, element: str, target: Target, in_place: bool) -> LayerProgram:
    return kind(recurrence, element, target, in_place)


@cache
def _register(name: str, address: int) -> None:
    jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(ctypes.c_void_p(address)), platform="cpu")
