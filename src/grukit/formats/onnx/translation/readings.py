"""Which axes of a file's inputs are time and batch.

A file only says that a size is free. The operators decide the rest, since nothing may act along the batch: the
readings are tried in turn, and the first that all operators suit is taken.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from itertools import product
from typing import Any

from grukit.errors import ArgumentError, ModelError
from grukit.formats.onnx.onnx_file import OnnxFile, declared_shape, operator
from grukit.formats.onnx.operators import recurrent_nodes
from grukit.formats.onnx.symbolic.sizes import BATCH, TIME
from grukit.formats.onnx.translation.whole_model import Reading, kind_of_input, needed
from grukit.graph.onnx.whole_graph import LENGTHS_NOTE

_TIME_NAMES = re.compile(r"time|seq|frame|step|len|sample|^[tsl]$", re.IGNORECASE)


def declared_axes(file: OnnxFile) -> dict[str, tuple[int | str, ...]]:
    """The shape of each input. A free size is its name, which may be empty."""
    for name, value in file.inputs.items():
        if declared_shape(value) is None:
            raise ModelError(f"its input {name!r:.80} has no shape: export it with one")
    dims = {name: value.type.tensor_type.shape.dim for name, value in file.inputs.items()}
    return {
        name: tuple(d.dim_value if d.dim_value > 0 else str(d.dim_param) for d in each) for name, each in dims.items()
    }


def free_readings(file: OnnxFile) -> Iterator[Reading]:
    """With each free size as time or batch. Where both would do, the size's name decides."""
    shapes, seen = declared_axes(file), []
    lengths = next((name for name, value in file.inputs.items() if value.doc_string == LENGTHS_NOTE), None)
    free = {name: [each for each in shape if isinstance(each, str)] for name, shape in shapes.items()}
    if max(map(len, free.values()), default=0) > 2:
        return
    for swapped, alone in product((False, True), ("by name", "batch", "time")):
        named: dict[str, Any] = {}
        axes: dict[str, Any] = {}
        for name in sorted(shapes, key=lambda each: -len(free[each])):
            timely = [bool(_TIME_NAMES.search(each)) for each in free[name]]
            if len(timely) == 2:
                roles = ["batch", "time"][:: -1 if (timely == [True, False]) != swapped else 1]
            else:
                roles = [alone if alone != "by name" else "time" if each else "batch" for each in timely]
            for index, size in enumerate(free[name]):
                if size in named and named[size] != roles[index]:
                    roles = roles[::-1] if len(roles) == 2 else [named[size]]
            named |= {size: role for size, role in zip(free[name], roles, strict=True) if size}
            axes[name] = tuple(roles.pop(0) if isinstance(each, str) else each for each in shapes[name])
        if axes not in seen:
            seen.append(axes)
            yield (reading := Reading({name: axes[name] for name in shapes}))
            if lengths:  # Only as the rows' own lengths can they say where a reversal starts.
                yield reading._replace(lengths=lengths)


def sized_readings(file: OnnxFile, given: Mapping[str, Sequence[int]]) -> Iterator[Reading]:
    """With the sizes that some inputs' shapes give: for all axes but the batch, and at last for all."""
    shapes, filled = declared_axes(file), {}
    named: dict[Any, int] = {}
    for name, shape in given.items():
        if name not in shapes:
            raise ArgumentError(f"it has no input {name!r:.80}, only {list(shapes)!r:.300}")
        filled[name] = _fitted(name, shapes[name], tuple(shape))
        named |= {a: n for a, n in zip(shapes[name], filled[name], strict=True) if isinstance(a, str) and a}
    axes: dict[str, Any] = {
        name: filled.get(name) or tuple(named.get(a, a) for a in shape) for name, shape in shapes.items()
    }
    if unknown := [name for name, shape in axes.items() if any(isinstance(each, str) for each in shape)]:
        raise ArgumentError(f"the shape of {unknown[0]!r:.80} is not known: give that input, or its shape in `shapes`")
    for free in (each for each in free_readings(file) if not each.lengths):
        pairs: dict[str, Any] = {name: list(zip(free.axes[name], sizes, strict=True)) for name, sizes in axes.items()}
        yield Reading({name: tuple(a if a == "batch" else n for a, n in each) for name, each in pairs.items()})
    yield Reading(axes)


def _fitted(name: str, declared: tuple[int | str, ...], shape: tuple[int, ...]) -> tuple[int, ...]:
    """A shape may leave out axes of size 1."""
    waiting, sizes = list(shape), []
    for axis in reversed(declared):
        left_out = not waiting or (axis == 1 and len(shape) < len(declared) and waiting[-1] != 1)
        sizes.append(1 if left_out else waiting.pop())
    if waiting or any(n < 1 or (isinstance(a, int) and a != n) for a, n in zip(declared, sizes[::-1], strict=True)):
        raise ArgumentError(f"the input {name!r:.80} has the shape {declared!r:.200}, which {shape} does not fit")
    return tuple(map(int, sizes[::-1]))


def chain_readings(file: OnnxFile) -> Iterator[Reading]:
    """As one sequence, with states and lengths. Layers in a row suit any length and batch, whatever the file fixes."""
    nodes, _ = needed(file.model.graph)
    recurrent = [node for node in nodes if operator(node) in recurrent_nodes.GATES]
    loops = [node for node in nodes if operator(node) in ("Scan", "Loop")]
    shapes = {name: declared_shape(value) for name, value in file.inputs.items()}
    for name, shape in shapes.items():
        tokens = kind_of_input(file, name) == "i"
        shape = [None] * (3 - tokens) if shape is None else shape
        if len(shape) != 3 - tokens or (len(shapes) > 1 and not recurrent + loops):
            continue
        others = {key: each for key, each in shapes.items() if key != name}
        lengths = [key for key, each in others.items() if kind_of_input(file, key) == "i" and len(each or [1]) == 1]
        states = {key: each for key, each in others.items() if key not in lengths[:1]}
        if not all(each and len(each) == 3 for each in states.values()):
            continue
        rows = 0 if recurrent and recurrent_nodes.is_batch_first(file.attributes(recurrent[0])) else 1
        rest: Any = {
            key: tuple("batch" if i == rows else n for i, n in enumerate(each or ())) for key, each in states.items()
        }
        widths = [()] if tokens else [(each,) for each in ([shape[2]] if shape[2] else _widths(file, nodes))]
        for roles, width in product((("time", "batch"), ("batch", "time")), widths):
            declared = {TIME if role == "time" else BATCH: n for role, n in zip(roles, shape, strict=False) if n}
            axes = {name: (*roles, *width)} | rest | dict.fromkeys(lengths[:1], ("batch",))
            yield Reading(axes, declared, next(iter(lengths), None))


def _widths(file: OnnxFile, nodes: Sequence[Any]) -> list[int]:
    """What the number of features may be, if the file leaves it free: a size of the first matrix."""
    matrices = {each.name: each.dims for each in file.model.graph.initializer if len(each.dims) > 1}
    return next((list(matrices[name][-2:]) for node in nodes for name in node.input if name in matrices), [])
