"""Train recurrent models on your own files, frames and arrays, use the results, and compare cells.

`train` makes a run, `Run` opens one from its folder, and `compare` trains several cells on the same data.
`SequenceClassifier` and `SequenceRegressor` are scikit-learn estimators. For a task of your own, subclass
`Task` and give it to a `Trainer`.

Example:
    run = tasks.train("text", "rhyme.txt", "rhyme", epochs=20)
    print(run.metrics["test"], run.predict("the gate", length=30))
"""

import importlib
from typing import TYPE_CHECKING, Any

from grukit.extras import needs

if TYPE_CHECKING:
    from grukit.tasks.batching import by_length as by_length
    from grukit.tasks.batching import shuffled as shuffled
    from grukit.tasks.data.splits import Splits as Splits
    from grukit.tasks.layers import recurrent as recurrent
    from grukit.tasks.processes import Processes as Processes
    from grukit.tasks.runs.comparison import compare as compare
    from grukit.tasks.runs.estimators import SequenceClassifier as SequenceClassifier
    from grukit.tasks.runs.estimators import SequenceRegressor as SequenceRegressor
    from grukit.tasks.runs.run import Run as Run
    from grukit.tasks.runs.training import train as train
    from grukit.tasks.settings import PredictOptions as PredictOptions
    from grukit.tasks.settings import Settings as Settings
    from grukit.tasks.task import Task as Task
    from grukit.tasks.trainer import Progress as Progress
    from grukit.tasks.trainer import Trainer as Trainer

_MODULES = {
    "PredictOptions": "settings",
    "Processes": "processes",
    "Progress": "trainer",
    "Run": "runs.run",
    "SequenceClassifier": "runs.estimators",
    "SequenceRegressor": "runs.estimators",
    "Settings": "settings",
    "Splits": "data.splits",
    "Task": "task",
    "Trainer": "trainer",
    "by_length": "batching",
    "compare": "runs.comparison",
    "recurrent": "layers",
    "shuffled": "batching",
    "train": "runs.training",
}
__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    """Import a public name on first use, so that `grukit --help` can read the settings without torch."""
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    with needs("tasks", "Training"):
        return getattr(importlib.import_module(f"{__name__}.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
