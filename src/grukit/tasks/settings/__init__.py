"""The options of training and of prediction.

Each is declared once, as a field. The command line makes its options and their help from the fields, and pydantic
checks the values. This package imports no torch, and pydantic only when it checks, so that `grukit --help` is quick.
"""

from grukit.tasks.settings.declarations import MAX_SEED, flag, given_options, option_specs, refuse_unused
from grukit.tasks.settings.given import InMemory, OwnCell, PathLike, Source, as_cell, as_source
from grukit.tasks.settings.prediction import PredictOptions, knob_values
from grukit.tasks.settings.training import MAX_HIDDEN, Settings, reading_options

__all__ = [
    "MAX_HIDDEN",
    "MAX_SEED",
    "InMemory",
    "OwnCell",
    "PathLike",
    "PredictOptions",
    "Settings",
    "Source",
    "as_cell",
    "as_source",
    "flag",
    "given_options",
    "knob_values",
    "option_specs",
    "reading_options",
    "refuse_unused",
]
