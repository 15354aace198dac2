"""A Keras layer's settings together with its arrays."""

from collections.abc import Callable, Hashable
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from grukit.errors import ModelError
from grukit.formats.common.foreign_weights import float_weights
from grukit.formats.keras.configuration import ConfiguredLayer
from grukit.formats.keras.declarations import ActivationConfig
from grukit.graph import Activation
from grukit.graph.keras_keys import ACTIVATIONS

T = TypeVar("T")


@dataclass(frozen=True)
class StoredLayer:
    layer: ConfiguredLayer
    # A list for each direction, or for each product of a multi-head attention, in the order in which Keras makes them.
    arrays: list[list[np.ndarray]]
    version: tuple[int, ...]  # of Keras, whose releases differ in the hard sigmoid and in how they treat masks
    operations: dict[Hashable, Any] = field(default_factory=dict)  # those that `shared` has made

    @property
    def kind(self) -> str:
        return self.layer.kind

    @property
    def config(self) -> Any:
        return self.layer.config

    @property
    def directions(self) -> list[ConfiguredLayer]:
        return self.layer.directions or [self.layer]

    def activation(self, key: str, name: ActivationConfig) -> Activation:
        name = "linear" if name is None else name
        if not isinstance(name, str) or name not in ACTIVATIONS:
            shown = name.get("config") if isinstance(name, dict) and name.get("class_name") == "function" else name
            raise ModelError(f"its {key} {shown!r:.80} is not one of {', '.join(ACTIVATIONS)}")
        return Activation(name, (0.2, 0.5)) if name == "hard_sigmoid" and self.version < (3,) else ACTIVATIONS[name]

    def activations(self) -> list[Activation]:
        """All that its settings name."""
        configs, keys = [each.config for each in self.directions], ("activation", "recurrent_activation")
        return [self.activation(key, getattr(each, key)) for each in configs for key in keys if hasattr(each, key)]

    def take(self, group: int = 0, **shapes: tuple[int | None, ...] | None) -> list[Any]:
        """The arrays of one group, checked against `shapes`. A shape of None stands for an array that is absent."""
        arrays = self.arrays[group] if group < len(self.arrays) else []
        wanted = {name: shape for name, shape in shapes.items() if shape is not None}
        if len(arrays) != len(wanted):
            raise ModelError(f"the file has {len(arrays)} arrays for it, where these are expected: {', '.join(wanted)}")
        checked = {
            name: float_weights(f"its {name}", array, *shape)
            for (name, shape), array in zip(wanted.items(), arrays, strict=True)
        }
        return [checked.get(name) for name in shapes]

    def shared(self, key: Hashable, make: Callable[[], T]) -> T:
        """Make an operation once, so that all calls of the layer share its weights in the graph too."""
        if key not in self.operations:
            self.operations[key] = make()
        return self.operations[key]
