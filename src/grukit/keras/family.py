"""A layer class for each built-in cell that Keras does not have."""

import inspect
from typing import Any, ClassVar

import keras

from grukit import cells
from grukit.equations import Cell, Equations
from grukit.graph.keras_keys import PACKAGE
from grukit.keras.recurrent import MANUAL, Recurrent


class Named(Recurrent):
    """A `Recurrent` whose class names its cell."""

    definition: ClassVar[Cell]

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if cls.__module__ == __name__:
            described = inspect.getdoc(cls.definition)
            cls.__doc__ = f"{described}\n\n    Args:\n        units: the features of a state.\n\n    {MANUAL}"
            keras.saving.register_keras_serializable(PACKAGE)(cls)

    def __init__(self, units: int, *, cell: Equations | None = None, **options: Any) -> None:
        """Only `from_config` passes `cell`: the equations that were saved."""
        super().__init__(cell or self.definition, units, **options)


class GRU0(Named):
    definition = cells.gru0


class GRU1(Named):
    definition = cells.gru1


class GRU2(Named):
    definition = cells.gru2


class GRU3(Named):
    definition = cells.gru3


class MGU(Named):
    definition = cells.mgu


class MGU1(Named):
    definition = cells.mgu1


class MGU2(Named):
    definition = cells.mgu2


class MGU3(Named):
    definition = cells.mgu3


class CARU(Named):
    definition = cells.caru


class LiGRU(Named):
    definition = cells.ligru


class SLiGRU(Named):
    definition = cells.sligru


class LiBRU(Named):
    definition = cells.libru


class MinGRU(Named):
    definition = cells.mingru


class AUGRU(Named):
    definition = cells.augru


class GRUD(Named):
    definition = cells.grud


class FastGRNN(Named):
    definition = cells.fastgrnn


class RNN(Named):
    definition = cells.rnn
