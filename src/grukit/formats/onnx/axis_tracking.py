"""Tracking the axes of the sequence through an ONNX graph.

Exporters wrap layers in transposes and reshapes. Following which axis holds what through them shows whether every
layer acts on the features of a frame, and along which of the input's axes time runs.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from grukit.errors import ModelError
from grukit.graph import Layer, RecurrentStack
from grukit.graph.layers import MAX_LAYERS


class AxisPart(NamedTuple):
    """What runs along an axis: "first" or "second" of the input's axes, "direction" or "feature"."""

    role: str
    size: int


Axis = tuple[AxisPart, ...]  # a reshape can merge several parts into one axis


def roles_along(*axes: Axis) -> list[list[str]]:
    """The roles along each axis. Parts of size 1 are left out, because their place does not matter."""
    return [[part.role for part in axis if part.size != 1] for axis in axes]


@dataclass(frozen=True)
class TrackedSequence:
    """The sequence at one point of the graph."""

    axes: tuple[Axis, ...]
    layers: tuple[Layer, ...] = ()
    tokens: bool = False
    half: int | None = None  # the index of a direction that was sliced out, and is yet to be joined to the other

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(part.size for part in axis) for axis in self.axes)

    def axis(self, index: int) -> Axis:
        if not -len(self.axes) <= index < len(self.axes):
            raise ModelError(f"it names the axis {index}, but its input has {len(self.axes)} axes")
        return self.axes[index]

    def check_features(self, axis: int = -1) -> None:
        *others, last = roles_along(*self.axes) or [["missing"]]
        mixed = any(role in ("direction", "feature") for each in others for role in each)
        wrong = axis not in (-1, len(others)) or last not in ([], ["feature"], ["direction"], ["direction", "feature"])
        if self.tokens or self.half is not None or mixed or wrong:
            raise ModelError("it does not act on the features of each frame")

    def then(self, layer: Layer, axis: int = -1) -> "TrackedSequence":
        self.check_features(axis)
        if len(self.layers) >= MAX_LAYERS:
            raise ModelError(f"a model may have at most {MAX_LAYERS} layers")
        features = AxisPart("feature", getattr(layer, "output_size", self.shape[-1]))
        return TrackedSequence((*self.axes[:-1], (features,)), (*self.layers, layer))

    def flipped(self, last: RecurrentStack) -> "TrackedSequence":
        """The same sequence, with the output of its last layer reversed in time."""
        return replace(self, layers=(*self.layers[:-1], replace(last, flip_output=not last.flip_output)))

    def reshaped(self, shape: tuple[int, ...]) -> "TrackedSequence":
        parts, axes = [part for axis in self.axes for part in axis if part.size != 1], []
        for size in shape:
            taken: list[AxisPart] = []
            while parts and math.prod(part.size for part in taken) < size:
                taken.append(parts.pop(0))
            axes.append(tuple(taken))
        sequence = replace(self, axes=tuple(axes))
        if parts or sequence.shape != shape:
            raise ModelError("it splits the time, the batch or the features")
        return sequence


def rejoined(forward: TrackedSequence, backward: TrackedSequence, axis: int) -> TrackedSequence:
    if (
        (forward.half, backward.half) != (0, 1)
        or forward.layers is not backward.layers
        or forward.axes != backward.axes
    ):
        raise ModelError("it joins two branches")
    sequence = replace(forward, axes=(*forward.axes[:-1], (AxisPart("direction", 2), *forward.axes[-1])), half=None)
    sequence.check_features(axis)
    return sequence
