"""The interface that the reader of every format offers."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from numbers import Integral
from pathlib import Path
from typing import NamedTuple

import numpy as np

from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.formats.common.unrecorded import UnrecordedSettings
from grukit.graph import Graph, Layer

Arrays = Mapping[str, np.ndarray]


class CannotRunError(Exception):
    """A foreign program does not run a model. `convert` catches this, and says what it could not check."""


@contextmanager
def running_reference() -> Iterator[None]:
    """Wrap the import and the calls of a foreign program, whose errors have no common class."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise CannotRunError(f"{error.name} is not installed") from error
    except Exception as error:
        raise CannotRunError(" ".join(str(error).split())[:200] or type(error).__name__) from error


class Reference(NamedTuple):
    """A way to run a model in the program that it comes from, against which a conversion is checked."""

    description: str  # what runs, such as "the source in Keras"
    # Takes and returns arrays as `Model.run` does, by the names and axes of the graph's ports, or raises
    # CannotRunError. It is given every input, carried ones too. Outputs that it leaves out are reported as unchecked.
    run: Callable[[Arrays], Arrays]
    unchecked: str = ""  # what the program takes over from grukit's reading, so that it cannot catch a fault there
    sizes: Mapping[str, int | None] = {}


def of_chain(run: Callable[[np.ndarray], np.ndarray]) -> Callable[[Arrays], Arrays]:
    """A function of one array, as the `run` of a reference for a graph that `chain` made."""
    return lambda inputs: {"output": run(inputs["input"])}


class ImportedModel(NamedTuple):
    graph: Graph
    references: Sequence[Reference] = ()  # the most independent one comes first
    parameters: Mapping[Layer, int] | None = None  # the file's count for a layer, where grukit's layer has more


class ModelReader(ABC):
    """An open model file. Layers are read on request, so one that cannot be read does not hide the others."""

    format: str
    conventions: str
    names: list[str]  # the names of its recurrent layers, in the file's order
    precision = "float32"
    external_files: Sequence[Path] = ()  # other files that hold a part of the model
    takes_shapes = False
    carry: Mapping[str, str] | None = None
    shapes: Mapping[str, Sequence[int]] | None = None

    def describe(self, carry: Mapping[str, str] | None, shapes: Mapping[str, Sequence[int]] | None) -> None:
        """Take the caller's `carry` and `shapes`, before `whole` is called."""
        if not all(isinstance(each, Mapping | None) for each in (carry, shapes)):
            raise ArgumentTypeError("carry and shapes are dicts, such as {'stateN': 'state'} and {'input': (1, 576)}")
        for name, shape in (shapes or {}).items():
            if not isinstance(shape, tuple | list) or not all(isinstance(size, Integral) for size in shape):
                raise ArgumentTypeError(f"the shape of {name!r:.80} must be a tuple of integers, not {shape!r:.80}")
        if shapes and not self.takes_shapes:
            raise ArgumentError(f"shapes (--shape) is only for the free sizes of an ONNX file, not for {self.format}")
        self.carry, self.shapes = carry, shapes

    @abstractmethod
    def layer(self, name: str, unrecorded: UnrecordedSettings) -> ImportedModel:
        """Read one recurrent layer as a model."""

    @abstractmethod
    def whole(self, unrecorded: UnrecordedSettings) -> ImportedModel:
        """Read the file as one model, or raise a NoChainError that names all that keeps it from opening whole."""


def unique(names: Sequence[str]) -> list[str]:
    """The names, with a number added to each one that repeats an earlier one."""
    found: dict[str, None] = {}
    for index, name in enumerate(names):
        while name in found:
            name += f"#{index}"
        found[name] = None
    return list(found)
