"""Any torch module as a graph: traced by torch.onnx.export, and then checked against the module at other sizes."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from copy import deepcopy
from typing import Any

import numpy as np
import torch
from torch import Tensor

from grukit.errors import ArgumentError, ModelError
from grukit.formats.common.file_errors import library_errors
from grukit.formats.onnx.from_torch.examples import (
    WithFlatArguments,
    as_numpy,
    batch_axes,
    flat_tensors,
    named_outputs,
    other_case,
    port_names,
    time_axes,
)
from grukit.formats.onnx.from_torch.tracing import noting_packed_sequences, traced
from grukit.formats.onnx.translation.whole_model import Reading, translated
from grukit.graph import Axes, Graph
from grukit.runtime import Model

TOLERANCE = 2e-3  # of an output's largest value: above the rounding of a deep model, and far below a wrong graph
_FROZEN = "A Python loop over time, or int() of a size, is frozen by tracing: use a layer, or leave time_axis out"


def graph_of_module(module: torch.nn.Module, example: Any, time_axis: Any = None) -> Graph:
    """What the module computes in eval mode. Without `time_axis`, that is one step."""
    arguments = example if isinstance(example, tuple) else (example,)
    module, inputs = _in_full_precision(module, flat_tensors(arguments))
    if any(isinstance(each, tuple | list) for each in arguments):
        module = WithFlatArguments(module, arguments)
    times = time_axes(inputs, time_axis)
    with _evaluating(module):
        with noting_packed_sequences(module) as packed, library_errors("the module fails on the example: {}"):
            outputs, again = (named_outputs(module, inputs) for _ in range(2))
        _check_outputs(outputs, again)
        batches = batch_axes(module, inputs, times)
        # The TorchScript exporter takes seconds where the other takes minutes, but it knows fewer operations and
        # freezes more sizes. The last resort keeps the example's batch.
        attempts = [(batches, False), (batches, True)]
        attempts += [([None] * len(inputs), False)] * any(each is not None for each in batches)
        faults: list[ModelError] = []
        for rows, dynamo in attempts:
            try:
                return _checked(module, inputs, list(outputs), times, rows, dynamo, packed)
            except ModelError as error:
                faults.append(error)
    reasons = dict[str, str]()
    for (_, dynamo), fault in zip(attempts[:2], faults, strict=False):
        reasons.setdefault(str(fault), f"With torch's dynamo exporter: {fault}" if dynamo else str(fault))
    raise ModelError("\n".join(reasons.values())) from faults[0]


def _in_full_precision(module: torch.nn.Module, inputs: list[Tensor]) -> tuple[torch.nn.Module, list[Tensor]]:
    """A model computes in float32, so a module of half precision is traced and compared as a float32 copy."""
    types = {each.dtype for each in (*module.parameters(), *module.buffers())}
    if types & {torch.float16, torch.bfloat16}:
        with library_errors("the module cannot be copied ({}): call its float() first"):
            module, types = deepcopy(module).float(), {torch.float32}
    if torch.float64 in types:
        return module, inputs
    return module, [x.float() if x.is_floating_point() else x for x in inputs]


def _check_outputs(outputs: dict[str, Any], again: dict[str, Any]) -> None:
    """They are those of two calls on the example."""
    for name, each in outputs.items():
        if not isinstance(each, Tensor) or each.is_complex():
            kind = "complex" if isinstance(each, Tensor) else f"of the type {type(each).__name__}"
            raise ModelError(f"the module's {name} is {kind}: return real tensors, alone or in a tuple, list or dict")
        if not _agree(as_numpy(again[name]), as_numpy(each)):
            raise ModelError(
                f"the module's {name} differs between two calls on the example. If the module keeps its state in an "
                "attribute, drop that state or make it an argument. If it draws random numbers, stop that in eval mode"
            )


def _agree(found: np.ndarray, wanted: np.ndarray) -> bool:
    wanted = wanted * 1.0
    bound = TOLERANCE * np.abs(wanted[np.isfinite(wanted)]).max(initial=1e-3)
    return found.shape == wanted.shape and np.allclose(found, wanted, 0, bound, equal_nan=True)


def _checked(
    module: torch.nn.Module,
    inputs: list[Tensor],
    outputs: list[str],
    times: Sequence[Any],
    batches: Sequence[Any],
    dynamo: bool,
    packed: list[torch.nn.Module],
) -> Graph:
    names = port_names("input", len(inputs))
    free = [{time: "time", batch: "batch"} for time, batch in zip(times, batches, strict=True)]
    axes: dict[str, Axes] = {
        name: tuple(roles.get(axis, size) for axis, size in enumerate(x.shape))  # type: ignore[misc]
        for name, x, roles in zip(names, inputs, free, strict=True)
    }
    other = other_case(module, inputs, times, batches)
    if other is None:
        raise ModelError("the module fails at another length: check time_axis, or leave it out to keep the length")
    file = traced(module, other[0] if dynamo else inputs, axes, outputs, dynamo, packed)  # Dynamo fixes sizes of 1.
    try:
        graph = translated(file, Reading(axes))
    except ModelError as error:
        raise ModelError(
            f"the module cannot be saved: {error}" + f". {_FROZEN}" * ("fixed size" in str(error))
        ) from error
    model, port = Model(graph), graph.inputs[next((i for i, each in enumerate(times) if each is not None), 0)]
    # An unpacked sequence is as long as its longest row, and only in `other` is that sure to fill the time axis.
    cases = [other] if packed else [(inputs, named_outputs(module, inputs)), other]
    if port.merged or port.longest is not None:  # Not every length is one that the model takes.
        steps = inputs[port.value].shape[times[port.value]]
        frames = min(-(-steps // port.hop), port.longest or steps)
        lengths = frames, 2 * frames + 1 if 2 * frames < (port.longest or math.inf) else max(1, frames - 1)
        cases = [each for n in lengths if (each := other_case(module, inputs, times, batches, n * port.hop))]
        if len(cases) < 2:
            raise ModelError(f"the module fails at other multiples of its stride, {port.hop}: leave time_axis out")
    for given, expected in cases:
        try:
            found = model.run({name: as_numpy(x) for name, x in zip(names, given, strict=True)})
        except ArgumentError as error:
            raise ModelError(f"its trace refuses an input that the module takes: {error}. {_FROZEN}") from error
        for name, wanted in expected.items():
            if not _agree(found[name], as_numpy(wanted)):
                shapes = [tuple(x.shape) for x in given]
                raise ModelError(f"its trace does not give the module's {name} for inputs of {shapes}. {_FROZEN}")
    return graph


@contextmanager
def _evaluating(module: torch.nn.Module) -> Iterator[None]:
    """The fast path of torch's transformers is off, because it alone gives zeros for the padding."""
    modes, fast = {each: each.training for each in module.modules()}, torch.backends.mha.get_fastpath_enabled()
    module.eval()
    torch.backends.mha.set_fastpath_enabled(False)
    try:
        yield
    finally:
        torch.backends.mha.set_fastpath_enabled(fast)
        for each, training in modes.items():
            each.training = training
