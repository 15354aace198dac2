"""The table of rules, one for each ONNX operator, and what a rule is given."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from grukit.errors import ModelError
from grukit.formats.common.foreign_weights import float_weights
from grukit.formats.onnx.symbolic.sizes import FreeAxisError, Size
from grukit.formats.onnx.symbolic.tensors import OnnxTensor, TensorBuilder


@dataclass
class NodeCall:
    """A node, which ONNX has checked against its opset, with its operands."""

    operator: str
    inputs: Sequence[Any]  # tensors, with None for one that is left out
    attributes: dict[str, Any]
    opset: int
    outputs: Sequence[str]  # the names of its results, with "" for one that nothing reads

    def __getitem__(self, index: int) -> OnnxTensor:
        return self.inputs[index]

    def has(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def get(self, attribute: str, default: Any = None) -> Any:
        return self.attributes.get(attribute, default)

    def known(self, index: int, name: str, default: Any = None) -> Any:
        """The array of an input, or the attribute that older opsets have in its place."""
        if not self.has(index):
            return self.get(name, default)
        if not self[index].is_known:
            raise ModelError(f"its {name!r} depends on the model's input, where stored values are needed")
        if any(self[index].axes):
            raise FreeAxisError(f"its {name!r} has an axis of free size")
        return self[index].frame

    def sizes(self, index: int, name: str, default: Any = None) -> Any:
        """Such an argument as a list of whole numbers and free sizes, or None if it is absent."""
        if self.has(index) and self[index].kind != "i":
            raise ModelError(f"its {name} must be whole numbers")
        value = self.known(index, name, default)
        return None if value is None else np.ravel(value).tolist()

    def integers(self, index: int, name: str, default: Any = None) -> Any:
        values = self.sizes(index, name, default)
        if any(isinstance(each, Size) for each in values or ()):
            raise FreeAxisError(f"its {name} depend on a free size")
        return values

    def weights(self, index: int, name: str, *shape: int | None) -> Any:
        """A stored array of floats, or None if it is absent. Without `shape`, it may have any."""
        array = self.known(index, name)
        if array is None:
            return None
        return float_weights(name, array, *(shape or [None] * array.ndim)).reshape(array.shape)


Rule = Callable[[TensorBuilder, NodeCall], Any]  # returns a tensor, or a list of them
RULES: dict[str, Rule] = {}


def rule(*operators: str) -> Callable[[Rule], Rule]:
    def register(function: Rule) -> Rule:
        RULES.update(dict.fromkeys(operators, function))
        return function

    return register
