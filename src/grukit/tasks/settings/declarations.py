"""How an option is declared as a field of a dataclass, and how its value is checked against that."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import field, fields
from functools import cache
from typing import Annotated, Any, NamedTuple, get_args

from grukit.errors import ArgumentError, ArgumentTypeError
from grukit.tasks.settings.given import InMemory, OwnCell

MAX_SEED = 2**32 - 1


class OptionSpec(NamedTuple):
    """What a field declares besides its type and its default."""

    help: str
    panel: str | None  # its section of --help
    typed_as: Any  # its type on the command line, where that is not the field's
    prepare: Callable[[Any], Any] | None  # turns the forms in which users give it into the one that is checked
    task_specific: bool  # whether only the tasks that list it accept it
    limits: dict[str, Any]  # keywords of pydantic.Field


def option(
    help: str,
    panel: str | None = None,
    *,
    default: Any = None,
    typed_as: Any = None,
    prepare: Callable[[Any], Any] | None = None,
    task_specific: bool = False,
    **limits: Any,
) -> Any:
    spec = OptionSpec(help, panel, typed_as, prepare, task_specific, limits)
    return field(default=default, metadata={"option": spec})


def as_texts(value: Any) -> tuple[str, ...]:
    """One value or several, as texts: a frame's columns, and codes for a missing value, may be numbers."""
    several = isinstance(value, Iterable) and not isinstance(value, str)
    return tuple(map(str, value if several else [value]))


def flag(name: str) -> str:
    """An option's name on the command line."""
    return "--" + name.replace("_", "-")


def option_specs(options: type) -> dict[str, OptionSpec]:
    """The options that `Settings` or `PredictOptions` declares, by name."""
    return {item.name: item.metadata["option"] for item in fields(options) if item.metadata}


def given_options(options: type, keywords: Mapping[str, Any]) -> dict[str, Any]:
    """The keywords of a call that are not None. One that `options` does not declare is refused."""
    known = option_specs(options)
    if unknown := [name for name in keywords if name not in known]:
        raise ArgumentTypeError(f"there is no option {unknown[0]!r}: choose from {', '.join(known)}")
    return {name: value for name, value in keywords.items() if value is not None}


def refuse_unused(options: Any, task: str, accepted: tuple[str, ...]) -> None:
    """Refuse a task-specific option that was given to a task which does not accept it."""
    for name, spec in option_specs(type(options)).items():
        if spec.task_specific and name not in accepted and getattr(options, name) is not None:
            raise ArgumentError(f"the {task} task has no use for {flag(name)}: leave it out")


def validate(options: Any) -> None:
    """Check each given option against its declaration, and store it as the declared type."""
    from pydantic import ValidationError

    declared: type = type(options)
    for name, spec in option_specs(declared).items():
        if (value := getattr(options, name)) is not None and not isinstance(value, InMemory | OwnCell):
            try:
                checked = _validator(declared, name)(spec.prepare(value) if spec.prepare else value)
            except ValidationError as error:
                reason = error.errors()[0]["msg"].replace("Input", "it", 1)
                raise ArgumentError(f"{flag(name)} cannot be {value!r}: {reason}") from None
            object.__setattr__(options, name, checked)


@cache
def _validator(options: type, name: str) -> Callable[[Any], Any]:
    from pydantic import ConfigDict, Field, TypeAdapter

    spec, kind = option_specs(options)[name], options.__annotations__[name]
    kind = str if {InMemory, OwnCell} & {*get_args(kind)} else kind  # those two are checked where they are made
    declared: Any = Annotated[kind, Field(**spec.limits)]
    return TypeAdapter(declared, config=ConfigDict(allow_inf_nan=False)).validate_python
