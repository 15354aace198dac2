"""The tasks that `grukit train` knows by name. To add one, write its module here and list it in TASKS."""

import pkgutil

from grukit.errors import ArgumentError
from grukit.extras import needs
from grukit.tasks.task import Task

# A task's module is imported only when it is asked for, because each needs its own libraries.
TASKS = {
    "music": "music:Music",
    "text": "text:Text",
    "classify": "labelling.classes:Classify",
    "tag": "labelling.classes:Tag",
    "regress": "labelling.numbers:Regress",
    "transcribe": "transcribe:Transcribe",
    "translate": "translate.task:Translate",
    "forecast": "forecast.task:Forecast",
    "effect": "effect.task:Effect",
}


def task_class(name: str) -> type[Task]:
    if name not in TASKS:
        raise ArgumentError(f"there is no task {name!r}: choose from {', '.join(TASKS)}")
    with needs("tasks", f"The {name} task"):
        return pkgutil.resolve_name(f"{__name__}.{TASKS[name]}")
