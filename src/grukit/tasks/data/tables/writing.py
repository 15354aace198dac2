"""Tables as CSV text."""

import csv
import io
import re
from collections.abc import Iterable, Sequence

from grukit.tasks.data.tables.reading import NUMBER


def csv_text(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    """Write rows as CSV. Text that a spreadsheet would take for a formula gets an apostrophe before it."""

    def inert(cell: object) -> object:
        if not isinstance(cell, str) or NUMBER.fullmatch(cell):
            return cell
        # A spreadsheet that is set to semicolons or tabs starts a new cell after each, whatever the quotes say.
        return re.sub(r"""(^|[;\t\r\n])(?=(?:[^\S\t\r\n]|")*[=+@-])""", r"\1'", cell)

    text = io.StringIO()
    writer = csv.writer(text, lineterminator="\n")
    writer.writerow(map(inert, header))
    writer.writerows(map(inert, row) for row in rows)
    return text.getvalue()
