"""Tables as CSV text."""

import re

import pandas as pd

from grukit.tasks.data.tables.numeric import NUMBER

# A spreadsheet that is set to semicolons or tabs starts a new cell after each, whatever the quotes say. No formula can
# start with "-)", so a smiley stays as it is.
FORMULA_START = re.compile(r"""(^|[;\t\r\n])(?=(?:[^\S\t\r\n]|")*(?:[=@]|[+-](?!\))))""")


def csv_text(table: pd.DataFrame) -> str:
    """Write a table as CSV. Text that a spreadsheet would take for a formula gets an apostrophe before it."""
    texts = [number for number, kind in enumerate(table.dtypes) if kind.kind == "O"]
    table = table.rename(columns=_inert)
    for number in texts:
        table.isetitem(number, table.iloc[:, number].astype(object).map(_inert))
    return table.to_csv(index=False, lineterminator="\n", na_rep="nan")


def _inert(cell: object) -> object:
    return FORMULA_START.sub(r"\1'", cell) if isinstance(cell, str) and not NUMBER.fullmatch(cell) else cell
