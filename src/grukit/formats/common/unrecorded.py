"""The settings of a model that its file does not record, and that the caller therefore gives."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from grukit.errors import ArgumentError


@dataclass
class UnrecordedSettings:
    """A reader asks this for each setting that it needs, so nothing is guessed and no argument is ignored."""

    given: Mapping[str, Any] = field(default_factory=dict)
    defaults: bool = False  # whether a setting that is not given takes the default of the source framework
    # If this is true the model is only described and never run, so a doubt is collected instead of raised.
    describing: bool = False
    answers: dict[str, Any] = field(default_factory=dict)
    doubts: list[str] = field(default_factory=list)

    def ask(self, **defaults: Any) -> dict[str, Any]:
        """The value of each setting. The arguments hold the defaults of the source framework."""
        missing = {name: value for name, value in defaults.items() if name not in self.given}
        if missing and not (self.defaults or self.describing):
            flags = " ".join(_flag(name, value) for name, value in missing.items())
            raise ArgumentError(
                f"the file does not record its {', '.join(missing)}. Say so with arguments such as "
                f"{as_arguments(missing)} ({flags}), or pass defaults=True (--defaults) if exactly those are right"
            )
        answers = {name: self.given.get(name, value) for name, value in defaults.items()}
        for name, value in answers.items():
            if type(value) is not type(defaults[name]):
                raise ArgumentError(f"{name} must be a value such as {defaults[name]!r}, not {value!r:.60}")
        self.answers |= answers
        return answers

    def require(self, name: str, reason: str, *choices: Any) -> None:
        """Insist that the caller gives a setting for which no default is safe. `defaults=True` does not answer it."""
        if name in self.given:
            return
        ways = " or ".join(f"{name}={each!r} ({_flag(name, each)})" for each in choices)
        if not self.describing:
            raise ArgumentError(f"{reason}. Pass {ways}")
        self.doubts.append(f"To open it, pass {ways}: {reason}")

    def refuse_unused(self) -> None:
        if unused := [name for name in self.given if name not in self.answers]:
            raise ArgumentError(f"the argument {unused[0]} has no place here: the file leaves no such choice open")


def as_arguments(settings: Mapping[str, Any]) -> str:
    return ", ".join(f"{name}={value!r}" for name, value in settings.items())


def _flag(name: str, value: Any) -> str:
    return f"--set {name}={str(value).lower()}"
