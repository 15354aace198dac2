"""Notes to the user about what was left out, filled in or reordered."""

import logging
from collections.abc import Iterable
from itertools import islice

tell_user = logging.getLogger("grukit.tasks").warning  # the command line prints each after "note:"


def first_few(items: Iterable[object], most: int = 12) -> str:
    """Quote the first few items for a message."""
    shown = [repr(item[:40] if isinstance(item, str) else item) for item in islice(items, most + 1)]
    return ", ".join(shown[:most]) + (", ..." if len(shown) > most else "")
