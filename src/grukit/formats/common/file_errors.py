"""Saying where in a file a fault lies, and turning a foreign library's complaints into grukit's errors."""

from collections.abc import Iterator
from contextlib import contextmanager

from grukit.errors import ArgumentError, CellError, GrukitError, ModelError


class NoChainError(ModelError):
    """A file cannot be opened whole, though its recurrent layers may open one by one."""


@contextmanager
def errors_in(place: object, kind: type[ModelError] = ModelError) -> Iterator[None]:
    """Put `place` in front of the message of an error about the file. Any other exception is a bug, and passes."""
    try:
        yield
    except ArgumentError as error:
        raise ArgumentError(f"{place}: {error}") from error
    except (ModelError, CellError) as error:
        raise kind(f"{place}: {error}") from error


@contextmanager
def library_errors(message: str) -> Iterator[None]:
    """Wrap a call of a library whose errors have no common class. The library's words replace {} in `message`."""
    try:
        yield
    except (GrukitError, MemoryError):
        raise
    except Exception as error:
        cause = " ".join(str(error).split())[:200] or type(error).__name__
        raise ModelError(message.replace("{}", cause)) from error
