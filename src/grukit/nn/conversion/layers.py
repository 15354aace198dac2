"""Layers and chains of them as plain data, and back. Both ways copy the weights."""

from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn.utils.prune import BasePruningMethod
from torch.nn.utils.spectral_norm import SpectralNorm
from torch.nn.utils.weight_norm import WeightNorm

from grukit.equations import CellError
from grukit.equations.nodes import state
from grukit.errors import ArgumentTypeError, ModelError
from grukit.graph import Graph, chain
from grukit.graph import layers as plain_data
from grukit.nn.backends import plain, precision
from grukit.nn.family import LAYERS, SingleStep
from grukit.nn.fusing import TWINS, twin_of
from grukit.nn.recurrent import Recurrent
from grukit.nn.sequential import Sequential
from grukit.nn.stack import Stack
from grukit.nn.storage import clear_options
from grukit.nn.torch_hooks.private import forward_hooks

# For each of a graph's activations: torch's class, and the attributes that are its parameters.
ACTIVATIONS: dict[str, tuple[type, tuple[str, ...]]] = {
    "tanh": (torch.nn.Tanh, ()),
    "relu": (torch.nn.ReLU, ()),
    "leaky_relu": (torch.nn.LeakyReLU, ("negative_slope",)),
    "elu": (torch.nn.ELU, ("alpha",)),
    "selu": (torch.nn.SELU, ()),
    "softplus": (torch.nn.Softplus, ()),
    "softsign": (torch.nn.Softsign, ()),
    "sigmoid": (torch.nn.Sigmoid, ()),
    "hard_sigmoid": (torch.nn.Hardsigmoid, ()),
    "clip": (torch.nn.Hardtanh, ("min_val", "max_val")),
    "silu": (torch.nn.SiLU, ()),
    "mish": (torch.nn.Mish, ()),
    "hard_swish": (torch.nn.Hardswish, ()),
    "gelu": (torch.nn.GELU, ()),
    "softmax": (torch.nn.Softmax, ()),
    "log_softmax": (torch.nn.LogSoftmax, ()),
}
CHAINS = (Sequential, torch.nn.Sequential)
VANISHING = (torch.nn.Identity, torch.nn.Dropout, torch.nn.Dropout1d, torch.nn.AlphaDropout)
WEIGHT_HOOKS = (BasePruningMethod, WeightNorm, SpectralNorm)


class ActivationModule(torch.nn.Module):
    """An activation that torch has no module for, such as Keras 2's hard sigmoid."""

    def __init__(self, activation: plain_data.Activation) -> None:
        super().__init__()
        self.activation = activation

    def forward(self, x: Tensor) -> Tensor:
        return plain.values([self.activation.of(state(0), x.shape[-1])], {}, [x], {})[0]

    def extra_repr(self) -> str:
        return ", ".join([self.activation.name, *map(str, self.activation.parameters)])


_KNOWN = (*CHAINS, *VANISHING, Recurrent, SingleStep, *TWINS, torch.nn.Linear, torch.nn.Embedding, torch.nn.LayerNorm)
_KNOWN_CLASSES = (*_KNOWN, ActivationModule, torch.nn.PReLU, *(kind for kind, _ in ACTIVATIONS.values()))


def chain_of(module: torch.nn.Module) -> Graph:
    """What a layer, or a Sequential of layers, computes in eval mode. Whatever a chain cannot hold is refused."""
    if not isinstance(module, torch.nn.Module):
        raise ArgumentTypeError(f"expected a layer or an nn.Sequential, not a value of type {type(module).__name__}")
    layers, layouts = [], {}
    for name, each in _leaves(module, ""):
        try:
            layers.append(layer_of(each))
        except ModelError as error:
            raise ModelError(f"{name} cannot be stored: {error}") from None
        if hasattr(each, "batch_first"):
            layouts[bool(each.batch_first)] = name
    if not any(isinstance(each, plain_data.RecurrentStack) for each in layers):
        raise ModelError("without a recurrent layer the input's layout is not known: pass example=x, and time_axis")
    if len(layouts) > 1:
        raise ModelError(f"{layouts[True]} has batch_first=True, but {layouts[False]} has not: use one layout")
    return chain(tuple(layers), batch_first=True in layouts)


def _leaves(module: torch.nn.Module, path: str) -> Iterator[tuple[str, Any]]:
    name = f"module {path} ({type(module).__name__})" if path else type(module).__name__
    known = next((kind for kind in _KNOWN_CLASSES if isinstance(module, kind)), None)
    if known is None:
        raise ModelError(
            f"{name} cannot be stored without an example of the input: pass example=x, and time_axis if x has one"
        )
    if getattr(module.forward, "__func__", None) is not known.forward:  # type: ignore[attr-defined]
        raise ModelError(f"{name} cannot be stored: it has its own forward. Pass example=x, and time_axis if x has one")
    before, after = forward_hooks(module)
    if after or not all(isinstance(hook, WEIGHT_HOOKS) for hook in before):
        raise ModelError(f"{name} cannot be stored: it has a forward hook, which a file cannot hold. Remove the hook")
    for hook in before:  # their weights date from the last call, before the last update
        hook(module, None)
    if isinstance(module, CHAINS):
        keys = {child: key for key, child in module.named_children()}
        for child in module:
            yield from _leaves(child, f"{path}.{keys[child]}".lstrip("."))
    elif not isinstance(module, VANISHING):
        yield name, module


def layer_of(module: Any) -> plain_data.Layer:
    if isinstance(module, (Stack, *TWINS)):
        return recurrent_of(module)
    if isinstance(module, torch.nn.Linear):
        return plain_data.Linear(array_of(module.weight), array_of(module.bias))
    if isinstance(module, torch.nn.Embedding):
        if module.max_norm is not None:
            raise ModelError("max_norm changes the weights as they are used")
        return plain_data.Embedding(array_of(module.weight), module.padding_idx)
    if isinstance(module, torch.nn.LayerNorm):
        if len(module.normalized_shape) != 1:
            raise ModelError("it must normalise over the features alone")
        return plain_data.LayerNorm(
            module.normalized_shape[0], array_of(module.weight), array_of(module.bias), module.eps
        )
    return module.activation if isinstance(module, ActivationModule) else _activation_of(module)


def _activation_of(module: Any) -> plain_data.Activation:
    if isinstance(module, torch.nn.PReLU):
        if module.weight.numel() != 1:
            raise ModelError("it must have one slope for all features")
        return plain_data.Activation("leaky_relu", (module.weight.item(),))
    name, attributes = next((name, each) for name, (kind, each) in ACTIVATIONS.items() if isinstance(module, kind))
    if name.endswith("softmax") and module.dim not in (-1, 2):
        raise ModelError(f"it must act on the features, with dim=-1, not dim={module.dim}")
    if name == "softplus" and (module.beta != 1 or module.threshold < 20):
        raise ModelError("it must have the default beta and threshold")
    if name == "gelu" and module.approximate == "tanh":
        name = "gelu_tanh"
    return plain_data.Activation(name, tuple(float(getattr(module, attribute)) for attribute in attributes))


def recurrent_of(module: Any) -> plain_data.RecurrentStack:
    stack = module if isinstance(module, Stack) else twin_of(module)
    weights: list[plain_data.Weights] = []
    for layer in range(stack.num_layers):
        for reverse in stack.directions:
            if reverse and getattr(stack, "share_directions", False):
                weights.append(weights[-1])
            else:
                weights.append({symbol: array_of(view) for symbol, view in stack.views(layer, reverse, module).items()})
    initial = tuple(map(array_of, getattr(stack, "initial_states", ()))) or None
    flip_output = getattr(stack, "flip_output", False)
    dropouts = stack.dropout, stack.recurrent_dropout
    inputs = stack.input_size if isinstance(stack.input_size, tuple) else (stack.input_size,)
    sizes = None if stack.equations.has_one_size else (inputs, stack.hidden_size)
    return plain_data.RecurrentStack(
        stack.equations, tuple(weights), stack.directions, flip_output, initial, *dropouts, declared_sizes=sizes
    )


def array_of(tensor: Tensor | None) -> Any:
    if tensor is None:
        return None
    if torch.nn.parameter.is_lazy(tensor) or tensor.is_meta or not tensor.is_floating_point():
        raise ModelError("its weights must hold real numbers: they are complex, on the meta device or not made yet")
    return np.array(tensor.detach().to("cpu", precision.accumulator(tensor.dtype)).numpy(), order="C")


def module_of(layer: plain_data.Layer, batch_first: bool, dtype: torch.dtype) -> torch.nn.Module:
    # Modules are made on the meta device, so that initialising them draws nothing from the caller's generator.
    made: dict[str, Any] = {"device": "meta", "dtype": dtype}
    module: torch.nn.Module
    match layer:
        case plain_data.RecurrentStack():
            return _layer_from(layer, batch_first, made)
        case plain_data.Activation():
            return _activation_from(layer)
        case plain_data.Linear(weight, bias):
            module = torch.nn.Linear(layer.input_size, layer.output_size, bias is not None, **made)
            arrays = {"weight": weight, "bias": bias}
        case plain_data.Embedding(weight, padding_index):
            module = torch.nn.Embedding(len(weight), layer.output_size, padding_index, **made)
            arrays = {"weight": weight}
        case plain_data.LayerNorm(size, gain, shift, epsilon):
            module = torch.nn.LayerNorm(size, epsilon, gain is not None, shift is not None, **made)
            arrays = {"weight": gain, "bias": shift}
    tensors = {name: _tensor(array) for name, array in arrays.items() if array is not None}
    module.to_empty(device="cpu").load_state_dict(tensors)
    return module


def _activation_from(activation: plain_data.Activation) -> torch.nn.Module:
    name, parameters = activation.name, activation.parameters
    if name == "gelu_tanh":
        return torch.nn.GELU("tanh")
    if name == "identity":
        return torch.nn.Identity()
    kind, attributes = ACTIVATIONS[name]
    if name.endswith("softmax"):
        return kind(dim=-1)
    return kind(*parameters) if len(parameters) <= len(attributes) else ActivationModule(activation)


@torch.no_grad()
def _layer_from(source: plain_data.RecurrentStack, batch_first: bool, made: dict[str, Any]) -> Recurrent:
    equations = source.equations
    initial = None if source.initial is None else tuple(map(_tensor, source.initial))
    settings: dict[str, Any] = made | {
        "input_size": source.input_sizes if len(source.input_sizes) > 1 else source.input_size,
        "hidden_size": source.hidden_size,
        "num_layers": source.num_layers,
        "batch_first": batch_first,
        "bidirectional": source.directions == 2,
        "recurrent_dropout": source.recurrent_dropout,
        "reverse": source.reverse == (True,),
        "flip_output": source.flip_output,
        "share_directions": source.shares_directions,
        "initial_state": initial[0] if initial and len(initial) == 1 else initial,
    }
    layer: Recurrent | None = None
    options, kind = dict(equations.options), LAYERS.get(equations.name)
    with suppress(CellError):  # the options only describe: a "custom" activation is none that can be passed
        traced = kind.cell.trace(**options) if kind else None
        if kind and traced and (traced.updates, traced.blocks) == (equations.updates, equations.blocks):
            layer = kind(**settings, **options)
    layer = (layer or Recurrent(equations, **settings)).to_empty(device="cpu")
    clear_options(layer)
    layer.dropout = source.dropout
    for index, weights in enumerate(source.weights):
        views = layer.views(index // source.directions, source.reverse[index % source.directions], layer)
        for symbol, view in views.items():
            view.copy_(_tensor(weights[symbol]))
    for buffer, value in zip(layer.initial_states, initial or (), strict=True):
        buffer.copy_(value)
    return layer


def _tensor(array: np.ndarray) -> Tensor:
    return torch.from_numpy(array.copy())  # the graph's may be read-only, or have negative strides
