"""Running text from a column of a table."""

from grukit.errors import ArgumentError, DataError
from grukit.tasks.data.messages import first_few, tell_user
from grukit.tasks.data.tables.numeric import numeric_columns
from grukit.tasks.data.tables.reading import read_table
from grukit.tasks.data.tables.series import group_numbers, with_filled_ids
from grukit.tasks.data.tables.table import TableOptions
from grukit.tasks.settings import Source


def read_documents(source: Source, column: tuple[str, ...], id: tuple[str, ...], options: TableOptions) -> list[str]:
    """For each id, or else for the whole table, the texts of its rows as lines."""
    if len(column) > 1:
        raise ArgumentError(f"the text task takes one --input, not {first_few(column)}")
    table = read_table(source, ["text", *(name.casefold() for name in (*column, *id))], options)
    ids = [table.find(name) for name in id]
    others = [name for name in table.names if name not in (*ids, *numeric_columns(table, table.names))]
    names = [*map(table.find, column)] or table.named(["text"]) or others
    if len(names) != 1:
        raise DataError(f"{table.path} has the columns {first_few(table.names)}. Name that of the text with --input.")
    if not column and len(table.names) > 1:
        tell_user(f"{table.path}: read the text in column {names[0]!r}.")
    return (table.text(names[0]) + "\n").groupby(group_numbers(with_filled_ids(table, ids), ids)).agg("".join).tolist()
