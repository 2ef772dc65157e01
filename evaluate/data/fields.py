"""What of a table is its text, one column or a conversation, and that text as a stream."""

from collections.abc import Iterator

from ...search_spaces.errors import InputError
from .conversations import Schema, conversations_in, find_schema, render
from .files import BLOCK
from .notes import Notes
from .tables.base import HALF_CHARACTER, LINE_END, Table
from .tables.columns import choose_column, named_text_columns, plain


def choose_fields(table: Table, column: str | None, notes: Notes) -> Schema | str:
    """The columns of a conversation, or the key of the text's. One named as text comes first."""
    cells, name = table.columns(), table.file.name
    named = named_text_columns(table.names, cells) if column is None else []
    if len(named) == 1:
        schema = find_schema(table, table.keys[named[0]])
    else:
        schema = find_schema(table, column)
    if schema:
        columns = ", ".join(f"'{key.strip()}'" for key in schema.columns)
        notes.add(f"Conversations taken from {columns}{table.dialect_note}", name)
        return schema
    index = choose_column(name, table.names, cells, column)
    notes.add(f"Text taken from column '{table.names[index].strip()}'{table.dialect_note}", name)
    return table.keys[index]


def table_text(table: Table, column: str | None, notes: Notes, end: str = "") -> Iterator[str]:
    """Chunks of running text, in which a line end and then `end` follow each row."""
    if not table.names:
        return
    fields, name = choose_fields(table, column, notes), table.file.name
    if isinstance(fields, Schema):
        # A blank line sets one conversation off from the next.
        texts: Iterator[str | None] = (
            render(messages).text + "\n" for messages in conversations_in(table, fields, notes)
        )
    else:
        texts = _cells(table, fields)
    batch: list[str] = []
    size = empty = 0
    for text in texts:
        if not text or text.isspace():
            empty += 1
            continue
        batch.append(text if text.endswith("\n") else text + "\n")
        size += len(text)
        if size >= BLOCK:
            yield _join(batch, end, name, notes)
            batch, size = [], 0
    if batch:
        yield _join(batch, end, name, notes)
    if empty:
        notes.add("Rows without text left out", f"{name} ({empty:,})")


def _cells(table: Table, name: str) -> Iterator[str | None]:
    for number, cells in table.rows([name]):
        key = name if name in cells else next((k for k in cells if plain(k) == plain(name)), None)
        if key is None and table.has_own_keys:
            raise table.lacks(number, name)
        cell = None if key is None else cells[key]
        if cell is not None and not isinstance(cell, str):
            raise InputError(
                f"Row {number:,} of {table.file.name} holds {repr(cell)[:40]}, which is not text. "
                "Mend the row, or name another column with data.column."
            )
        yield cell


def _join(rows: list[str], end: str, file: str, notes: Notes) -> str:
    """Mend what JSON and Parquet can hold in a cell, but a decoded text file cannot."""
    if end:  # Mending would take it for half a character.
        return "".join(_join([row], "", file, notes) + end for row in rows)
    text = "".join(rows)
    if "\r" in text:
        notes.add("CRLF or CR line ends read as LF", file)
        text = LINE_END.sub("\n", text)
    if not text.isascii() and HALF_CHARACTER.search(text):
        notes.add("Halves of surrogate pairs read as U+FFFD", file)
        text = HALF_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)
    return text
