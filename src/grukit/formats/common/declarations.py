"""Checking the JSON in a model file against a declaration of what it may hold."""

import json
from typing import Any, TypeVar

import msgspec

from grukit.errors import ModelError

T = TypeVar("T")


class Declared(msgspec.Struct, forbid_unknown_fields=True):
    """The base of all declarations. A field that is not declared is refused by name, and never ignored."""


def parse_json(text: str | bytes, what: str) -> Any:
    try:
        return json.loads(text)  # Unlike msgspec's parser, this accepts the NaN and Infinity that Python writes.
    except (ValueError, RecursionError) as error:
        raise ModelError(f"{what} is not valid JSON ({error!s:.100}): copy or save it again") from None


def validated(data: Any, declaration: type[T], what: str) -> T:
    try:
        return msgspec.convert(data, declaration)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise ModelError(f"{what} is not one that grukit reads: {error!s:.200}") from None
