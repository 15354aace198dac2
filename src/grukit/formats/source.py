"""What every reader of a model file offers, and what it may ask of its caller."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from grukit.equations import Cell, Equations
from grukit.equations.functions import ACTIVATIONS
from grukit.graph import Activation, Layer, Network, Weights
from grukit.graph.network import check_shape
from grukit.graph.onnx_nodes import Function

MAX_BYTES = 2**32  # of a model file of ours, and of what is unpacked or computed from a foreign one
SPARE_BYTES, GROWTH = 2**27, 64  # a foreign file may unpack or compute this much, and this multiple of what it stores


class NoChainError(ValueError):
    """A file cannot be opened whole, though its recurrent layers may be."""


class Original(NamedTuple):
    """The program that a model comes from, to check a conversion against."""

    program: str
    run: Callable[[np.ndarray], np.ndarray]  # a batch of sequences to the output sequences; ImportError if absent
    sizes: tuple[int | None, int | None] = (None, None)  # of the input's first two axes, where the file fixes them


class Found(NamedTuple):
    network: Network
    original: Original | None = None
    parameters: Mapping[Layer, int] | None = None  # how many the file stores for a layer, where the layer has more


@dataclass
class Hints:
    """What the caller knows and the file does not say. A reader asks for it; nothing is guessed or ignored."""

    given: Mapping[str, Any] = field(default_factory=dict)
    defaults: bool = False  # whatever is not given is as the source framework has it by default
    asked: dict[str, Any] = field(default_factory=dict)  # the answers so far

    def ask(self, **defaults: Any) -> list[Any]:
        """The value of each name. The arguments' own values are the source framework's defaults."""
        missing = {name: value for name, value in defaults.items() if name not in self.given}
        if missing and not self.defaults:
            example = ", ".join(f"{name}={value!r}" for name, value in missing.items())
            flags = " ".join(f"--set {name}={str(value).lower()}" for name, value in missing.items())
            raise ValueError(
                f"the file does not record its {', '.join(missing)}. Say so with arguments such as {example} "
                f"({flags}), or pass defaults=True (--defaults) if exactly those are right"
            )
        answers = {name: self.given.get(name, value) for name, value in defaults.items()}
        for name, value in answers.items():
            if type(value) is not type(defaults[name]):
                raise ValueError(f"{name} must be a value such as {defaults[name]!r}, not {value!r:.60}")
        self.asked |= answers
        return list(answers.values())

    def refuse_unused(self) -> None:
        if unused := [name for name in self.given if name not in self.asked]:
            raise ValueError(f"the argument {unused[0]} has no place here: the file leaves no such choice open")


class Source(ABC):
    """An open model file. Layers are read on request, so that one which cannot be does not hide the others."""

    format: str
    conventions: str
    names: list[str]  # of its recurrent layers, in the file's order
    precision = "float32"

    @abstractmethod
    def layer(self, name: str, hints: Hints) -> Found:
        """One recurrent layer, as a model."""

    @abstractmethod
    def whole(self, hints: Hints) -> Found:
        """The file as a chain, or a NoChainError that names the first operation that does not fit one."""


def check_size(what: str, size: int) -> None:
    if size > MAX_BYTES:
        raise ValueError(f"{what} takes {size / 2**30:,.1f} GiB, and the limit is {MAX_BYTES // 2**30} GiB")


def check_growth(what: str, size: int, stored: int) -> None:
    """Before `size` bytes in all are made from a file that has `stored`."""
    if size > SPARE_BYTES + GROWTH * stored:
        raise ValueError(f"{what} would take {size / 2**20:,.0f} MiB, far more than the file holds")
    check_size(what, size)


def floats(name: str, array: np.ndarray, *shape: int | None) -> np.ndarray:
    """Weights as a network holds them: narrow floats are widened. None in `shape` allows any size."""
    if "float" not in array.dtype.name:
        raise ValueError(f"{name} holds {array.dtype} values, not floats: use the model as it was before quantisation")
    check_shape(name, array, shape)
    return np.ascontiguousarray(array, np.float64 if array.dtype.itemsize > 4 else np.float32)


def by_gate(prefix: str, gates: Sequence[str], stacked: np.ndarray) -> Weights:
    """The blocks of an array that stacks one for each gate, under their symbols: W_ and "zrh" give W_z, W_r, W_h."""
    return {prefix + gate: block for gate, block in zip(gates, np.split(stacked, len(gates)), strict=True)}


def traced(cell: Cell, bias: bool, **options: Any) -> Equations:
    """With activations given as `Activation` or as functions. Those that are not the cell's defaults stay legible."""
    functions = dict(options)
    for name, each in functions.items():
        if isinstance(each, Activation):
            options[name] = each.name if each.name in ACTIVATIONS and not each.parameters else partial(each.of, size=1)
    equations = cell.trace(bias=bias, **options)
    labels = {name: _label(functions[name]) if value == "custom" else value for name, value in equations.options}
    return replace(equations, options=tuple(labels.items()))


def _label(function: Activation | Function) -> str:
    numbers = ", ".join(f"{each:.6g}" for each in function.parameters)
    bound = getattr(function, "bound", None)
    return function.name + f"({numbers})" * bool(numbers) + ("" if bound is None else f" with clip {bound:.6g}")


def unique(names: Sequence[str]) -> list[str]:
    """With a number after each repeated name."""
    found: dict[str, None] = {}
    for index, name in enumerate(names):
        while name in found:
            name += f"#{index}"
        found[name] = None
    return list(found)


@contextmanager
def blaming(place: object, kind: type[ValueError] = ValueError) -> Iterator[None]:
    """Say where a fault lies. A foreign file with parts missing or of another type fails in many ways: all are one."""
    try:
        yield
    except ValueError as error:
        raise kind(f"{place}: {error}") from error
    except (LookupError, TypeError, AttributeError, ArithmeticError, RuntimeError, EOFError) as error:
        cause = f"{type(error).__name__}: {error!s:.200}"
        raise kind(f"{place}: it is damaged or not understood ({cause})") from error
