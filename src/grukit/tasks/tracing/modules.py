"""Running a task's torch module on traced arrays."""

import copy
from types import SimpleNamespace
from typing import Any, Self

import numpy as np
import torch

from grukit import equations, nn
from grukit.graph import RecurrentStack, Scan
from grukit.nn.conversion.layers import array_of, layer_of
from grukit.tasks.tracing.arrays import TracedArray

_LAYERS = (nn.Recurrent, torch.nn.GRU, torch.nn.Linear, torch.nn.LayerNorm, torch.nn.Embedding)
_OPERATORS = {"add": np.add, "sub": np.subtract, "mul": np.multiply, "matmul": np.matmul}


def _movement(name: str) -> Any:
    def method(self: "TracedTensor", *arguments: Any, **keywords: Any) -> Any:
        def apply(index: np.ndarray) -> Any:
            return getattr(torch.tensor(index), name)(*arguments, **keywords)

        return self.parts(apply) if name in ("split", "chunk") else self.moved(apply)

    return method


class TracedTensor(TracedArray):
    """A traced array with the methods and functions of torch that the tasks' models use."""

    flatten, unflatten, transpose = _movement("flatten"), _movement("unflatten"), _movement("transpose")
    split, chunk = _movement("split"), _movement("chunk")

    @classmethod
    def __torch_function__(cls, function: Any, _: Any, arguments: Any, keywords: Any = None) -> Any:
        name, keywords, (first, *rest) = function.__name__.strip("_"), keywords or {}, arguments
        if name in ("cat", "stack"):
            parts = [*map(_plain, first)]
            like = next(each for each in parts if isinstance(each, cls))
            return like.moved(lambda *indices: function([*map(torch.tensor, indices)], *rest, **keywords), *parts)
        if name == "pad":
            return first.moved(lambda index: function(torch.tensor(index), *rest, **keywords))
        if name == "tensordot":
            return (_plain(first) @ rest[0].flatten(1)).reshape(-1, *rest[0].shape[1:])
        if name == "softplus":
            return first.pointwise(equations.softplus, first)
        return _OPERATORS[name](*map(_plain, arguments))

    def __array_ufunc__(self, function: np.ufunc, method: str, *operands: Any, **_: Any) -> Any:
        return super().__array_ufunc__(function, method, *map(_plain, operands))

    def __getitem__(self, key: Any) -> Any:
        part = super().__getitem__(key)
        return part if isinstance(part, TracedArray) else torch.zeros(part.shape)

    def sum(self, dim: int, keepdim: bool = False) -> Self:
        return self.reduced("sum", dim, keepdim)

    def mean(self, dim: int, keepdim: bool = False) -> Self:
        return self.reduced("mean", dim, keepdim)

    def max(self, dim: int) -> SimpleNamespace:
        return SimpleNamespace(values=self.reduced("max", dim))

    def detach(self) -> Self:
        return self

    def to(self, _: Any) -> Self:
        return self

    def relu(self) -> Self:
        return self.pointwise(equations.relu, self)


def _plain(value: Any) -> Any:
    return array_of(value) if isinstance(value, torch.Tensor) else value


class _TracedLayer(torch.nn.Module):
    """Stands for a layer that is one operation of a graph. Recurrent layers have the batch first."""

    def __init__(self, name: str, module: torch.nn.Module, mask: TracedArray | None) -> None:
        super().__init__()
        self.name, self.layer, self.mask = name, layer_of(module), mask

    def forward(self, x: Any, state: None = None, lengths: Any = None) -> Any:
        like = (inputs := x if isinstance(x, list | tuple) else [x])[0]
        builder, leading = like.builder, like.shape[: -1 if hasattr(self.layer, "input_size") else None]
        if not isinstance(self.layer, RecurrentStack):
            frame = like.reshape(*(size for size in leading if size > 1), *like.shape[len(leading) :])
            builder.name = self.name
            result, builder.name = frame.through(self.layer), ""
            return result.reshape(*leading, -1)
        along_time, mask = like.value.clock is not None, self.mask
        operands = [each.reshape(*[leading[1]] * (not along_time), -1).value for each in inputs]
        operands += [] if mask is None else [mask.reshape().value]
        builder.name = self.name
        output, *finals = map(like.like, builder.results(Scan(self.layer, along_time, mask is not None), *operands))
        builder.name = ""
        output, states = output.reshape(*leading, -1), tuple(each[:, None] for each in finals)
        return output if mask is None else output * mask.reshape(), states if len(states) > 1 else states[0]


def traced_copy(module: torch.nn.Module, mask: TracedArray | None = None) -> Any:
    """A copy in eval mode that takes a `TracedTensor` of one example, with a batch axis.

    Its recurrent layers skip the steps where `mask` is 0, and give zeros there, as they do past a row's length.
    """
    twin = copy.deepcopy(module).eval()
    for name, each in list(twin.named_modules()):
        if isinstance(each, _LAYERS):
            twin.set_submodule(name, _TracedLayer(name, each, mask))
        elif isinstance(each, torch.nn.Dropout):
            twin.set_submodule(name, torch.nn.Identity())
    return twin


def as_tensor(array: Any) -> TracedTensor:
    return TracedTensor(array.builder, array.value)
