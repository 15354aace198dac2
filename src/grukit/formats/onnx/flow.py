"""The sequence on its way through an ONNX graph.

Exporters wrap layers in transposes and reshapes. Following which axis holds what through them shows whether every
layer acts on the features of a frame, and along which of the input's axes time runs.
"""

import math
from dataclasses import dataclass, replace
from typing import NamedTuple

from grukit.graph import Layer, RecurrentStack
from grukit.graph.network import MAX_LAYERS


class Part(NamedTuple):
    """What runs along an axis: "first" or "second" of the input's axes, "direction" or "feature"."""

    role: str
    size: int


Axis = tuple[Part, ...]  # a reshape can merge several parts into one axis


def roles_along(*axes: Axis) -> list[list[str]]:
    """The roles along each axis, less those of size 1, whose place does not matter."""
    return [[part.role for part in axis if part.size != 1] for axis in axes]


@dataclass(frozen=True)
class Flow:
    """The sequence at one point of the graph."""

    axes: tuple[Axis, ...]
    layers: tuple[Layer, ...] = ()
    tokens: bool = False
    half: int | None = None  # one direction of the last layer's output, cut out to be joined to the other

    @property
    def shape(self) -> tuple[int, ...]:
        return tuple(math.prod(part.size for part in axis) for axis in self.axes)

    def check_features(self, axis: int = -1) -> None:
        *others, last = roles_along(*self.axes)
        mixed = any(role in ("direction", "feature") for each in others for role in each)
        wrong = axis not in (-1, len(others)) or last not in ([], ["feature"], ["direction"], ["direction", "feature"])
        if self.tokens or self.half is not None or mixed or wrong:
            raise ValueError("it does not act on the features of each frame")

    def then(self, layer: Layer, axis: int = -1) -> "Flow":
        self.check_features(axis)
        if len(self.layers) >= MAX_LAYERS:
            raise ValueError(f"a model may have at most {MAX_LAYERS} layers")
        features = Part("feature", getattr(layer, "output_size", self.shape[-1]))
        return Flow((*self.axes[:-1], (features,)), (*self.layers, layer))

    def flipped(self, last: RecurrentStack) -> "Flow":
        """With the output of its last layer turned round in time."""
        return replace(self, layers=(*self.layers[:-1], replace(last, flip_output=not last.flip_output)))

    def reshaped(self, shape: tuple[int, ...]) -> "Flow":
        parts, axes = [part for axis in self.axes for part in axis if part.size != 1], []
        for size in shape:
            taken: list[Part] = []
            while parts and math.prod(part.size for part in taken) < size:
                taken.append(parts.pop(0))
            axes.append(tuple(taken))
        flow = replace(self, axes=tuple(axes))
        if parts or flow.shape != shape:
            raise ValueError("it splits the time, the batch or the features")
        return flow


def rejoined(forward: Flow, backward: Flow, axis: int) -> Flow:
    if (
        (forward.half, backward.half) != (0, 1)
        or forward.layers is not backward.layers
        or forward.axes != backward.axes
    ):
        raise ValueError("it joins two branches")
    flow = replace(forward, axes=(*forward.axes[:-1], (Part("direction", 2), *forward.axes[-1])), half=None)
    flow.check_features(axis)
    return flow
