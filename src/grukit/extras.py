"""Optional dependencies: a missing one gets a message that names the extra to install."""

from collections.abc import Iterator
from contextlib import contextmanager

from grukit.errors import MissingExtraError


@contextmanager
def needs(extra: str, purpose: str) -> Iterator[None]:
    """Wrap the imports of an extra: `with needs("onnx", "Reading ONNX files"): import onnx`."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"{purpose} needs {error.name}, which is not installed. It comes with grukit's '{extra}' extra: "
            f'run pip install ".[{extra}]" in a clone of grukit.'
        ) from error
