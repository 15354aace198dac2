"""Tools that look layers up in tables of their own: operation counters, and Opacus.

None of them is imported here. Each learns of grukit's layers whenever the program imports it.
"""

import math
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
import wrapt
from torch.nn.utils.rnn import PackedSequence

from grukit.graph import Recurrence
from grukit.nn.torch_hooks import operators  # noqa: F401  (defines the operators that are counted)


def introduce(kind: type, torch_class: type | None) -> None:
    """Enter a class of layers in each tool's table. One that is an instance of `torch_class` gets that class's rule."""
    for module, enter in (("thop.profile", _thop), ("ptflops.pytorch_ops", _ptflops), ("opacus.validators", _opacus)):
        wrapt.register_post_import_hook(partial(_tolerantly, enter, kind, torch_class), module)


def _tolerantly(enter: Callable[..., None], *arguments: Any) -> None:
    """A tool that has moved its table must still be importable. It then treats our layers as unknown ones."""
    try:
        enter(*arguments)
    except AttributeError as error:
        warnings.warn(f"grukit could not make its layers known to {arguments[-1].__name__}: {error}", stacklevel=1)


def _multiply_adds(layer: Any, inputs: tuple[Any, ...]) -> int:
    first = inputs[0][0] if type(inputs[0]) in (tuple, list) else inputs[0]  # of a cell's several inputs
    x = first.data if isinstance(first, PackedSequence) else first
    return math.prod(x.shape[:-1]) * layer.multiply_adds


def _thop(kind: type, torch_class: type | None, tool: Any) -> None:
    def count(layer: Any, inputs: tuple[Any, ...], output: Any) -> None:
        layer.total_ops += _multiply_adds(layer, inputs)

    tool.register_hooks.setdefault(kind, tool.register_hooks.get(torch_class, count))


def _ptflops(kind: type, torch_class: type | None, tool: Any) -> None:
    def count(layer: Any, inputs: tuple[Any, ...], output: Any) -> None:
        layer.__flops__ += _multiply_adds(layer, inputs)

    tool.MODULES_MAPPING.setdefault(kind, tool.MODULES_MAPPING.get(torch_class, count))


def _opacus(kind: type, torch_class: type | None, tool: Any) -> None:
    """Opacus cannot train torch's recurrent layers either: it reports them, and `ModuleValidator.fix` replaces them."""

    def report(layer: Any) -> list[Exception]:
        message = f"Opacus cannot train {layer!r}: use opacus.layers, or torch.func.vmap for each sample's gradients"
        return [tool.errors.UnsupportedModuleError(message)]

    validators, fixers = tool.ModuleValidator.VALIDATORS, tool.ModuleValidator.FIXERS
    validators.setdefault(kind, validators.get(torch_class, report))
    if torch_class in fixers:
        fixers.setdefault(kind, fixers[torch_class])


def _of_call(key: str, x_shape: torch.Size) -> tuple[int, int]:
    """The multiply-adds of a call's input products, and of its recurrent products."""
    of_input, recurrent = Recurrence.from_key(key).multiply_adds
    return math.prod(x_shape[:-1]) * of_input, math.prod(x_shape[:-1]) * recurrent


def _flop_counter(tool: Any) -> None:
    def forward(key: str, x_shape: torch.Size, *rest: Any, **named: Any) -> int:
        return 2 * sum(_of_call(key, x_shape))

    def backward(saved: Any, seeds: Any, needs_x: bool, needs_weights: bool, *call: Any, **named: Any) -> int:
        of_input, recurrent = _of_call(*call[:2])
        return 2 * (recurrent + needs_x * of_input + needs_weights * (of_input + recurrent))

    tool.register_flop_formula(torch.ops.grukit.forward)(forward)
    tool.register_flop_formula(torch.ops.grukit.backward)(backward)


def _ptflops_operators(tool: Any) -> None:
    tool.ATEN_OPS_MAPPING[torch.ops.grukit.forward] = lambda inputs, _: sum(_of_call(inputs[0], inputs[1].shape))


wrapt.register_post_import_hook(partial(_tolerantly, _flop_counter), "torch.utils.flop_counter")
wrapt.register_post_import_hook(partial(_tolerantly, _ptflops_operators), "ptflops.aten_ops")
