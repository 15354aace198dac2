"""How the axes of users' arrays map to the batch, the time and the frames that kernels take."""

import math
from collections.abc import Sequence
from functools import cache
from typing import NamedTuple

import numpy as np

from grukit.errors import ArgumentError
from grukit.graph import Axes, Graph, Port
from grukit.graph.lengths import whole_hops

Shape = tuple[int, ...]
FREE = ("batch", "time")


def without_ones(shape: Shape) -> Shape:
    """A frame with an axis keeps one."""
    return tuple(size for size in shape if size != 1) or shape[:1]


@cache
def _inverse(order: Shape) -> Shape:
    return tuple(map(order.index, range(len(order))))


class Form(NamedTuple):
    """One way in which a call's arrays may be laid out."""

    batched: bool
    stacked: bool = False  # a graph that is one step is given a sequence of them, along a new first axis
    squeezed: bool = False  # the axes of size 1 are left out

    def axes(self, port: Port, graph: Graph) -> Axes:
        ones = self.squeezed and max(port.shape, default=1) > 1
        axes = [each for each in port.axes if (self.batched or each != "batch") and not (ones and each == 1)]
        if self.squeezed and not ones:
            axes = [*(each for each in axes if each != 1), *port.shape[:1]]
        time: Axes = ("time",) if self.stacked else ()
        batch: Axes = ("batch",) if self.batched and not graph.batched else ()
        return (*time, *batch, *axes)

    def source_axes(self, port: Port, graph: Graph) -> Axes:
        """As users have them: without the axis of a hop, which is part of their time axis."""
        axes = self.axes(port, graph)
        after_time = axes.index("time") + 1 if port.merged else len(axes)
        return axes[:after_time] + axes[after_time + 1 :]


class Arrangement(NamedTuple):
    """One array of a call. Kernels need each frame in one piece, so batch and time may have to be moved forward."""

    axes: Axes
    shape: Shape  # as the kernel has it
    order: Shape | None  # the user's axes in the kernel's order, unless that changes nothing
    strides: tuple[int, int]  # along time, and along the batch

    @staticmethod
    def of(axes: Axes, steps: int, batch: int) -> "Arrangement":
        shape = tuple({"time": steps, "batch": batch}.get(each, each) for each in axes)  # type: ignore[arg-type]
        order = sorted(range(len(axes)), key=lambda axis: axes[axis] not in FREE)
        long = [axis for axis in order if shape[axis] != 1]
        moved = tuple(shape[axis] for axis in order)
        stride = {axes[axis]: math.prod(moved[place + 1 :]) for place, axis in enumerate(order)}
        strides = stride.get("time", 0), stride.get("batch", 0)
        return (
            Arrangement(axes, shape, None, strides)
            if long == sorted(long)
            else Arrangement(axes, moved, tuple(order), strides)
        )

    def to_user(self, array: np.ndarray) -> np.ndarray:
        return array if self.order is None else array.transpose(_inverse(self.order)).copy()

    def within(self, lengths: Sequence[int], steps: int) -> np.ndarray | None:
        """Which numbers of the user's array lie within their row's length."""
        if "time" not in self.axes:
            return None
        along = {name: [-1 if each == name else 1 for each in self.axes] for name in FREE}
        return np.arange(steps).reshape(along["time"]) < np.reshape(lengths, along["batch"])


def matched(
    graph: Graph, ports: Sequence[Port], shapes: Sequence[Shape], forms: Sequence[Form]
) -> tuple[Form, int, int]:
    """The first form that the shapes have, with the frames and the rows."""
    for form in forms:
        sizes: dict[object, int] = {}
        for port, shape in zip(ports, shapes, strict=True):
            axes = form.source_axes(port, graph)
            wanted = [
                sizes.setdefault(axis, size) if axis in FREE else axis for axis, size in zip(axes, shape, strict=False)
            ]
            if len(axes) != len(shape) or tuple(wanted) != shape:
                break
        else:
            return form, whole_hops(sizes.get("time", 1), max(port.hop for port in ports)), sizes.get("batch", 1)
    names = [port.name for port in ports] if len(ports) > 1 else ["x"]
    spelled = [f"({', '.join(map(str, forms[0].source_axes(port, graph)))})" for port in ports]
    others = ", or that without the batch" * any(each.batched != forms[0].batched for each in forms)
    others += ", or a sequence of those" * any(each.stacked != forms[0].stacked for each in forms)
    listed = " and ".join(f"{name} must have the shape {shape}" for name, shape in zip(names, spelled, strict=True))
    raise ArgumentError(f"{listed}{others}, not {' and '.join(map(str, shapes))}")
