"""The text column of a table, as running text with a line end after each row."""

import json
import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import chain, islice
from typing import Any

from ...search_spaces.errors import InputError
from .columns import SAMPLE_ROWS, choose_column, plain
from .decoding import read_lines
from .delimited import read_delimited
from .extras import require
from .inputs import BLOCK, Input
from .notes import Notes

LINE_END = re.compile("\r\n?")
HALF_CHARACTER = re.compile("[\ud800-\udfff]")


def read_table(
    file: Input, encoding: str | None, column: str | None, notes: Notes
) -> Iterator[str]:
    batch: list[str] = []
    size = empty = 0
    cells = FORMATS[file.plain_name.suffix](file, encoding, column, notes)
    for number, cell in enumerate(cells, 1):
        if cell is not None and not isinstance(cell, str):
            raise InputError(
                f"Row {number:,} of {file.name} holds {repr(cell)[:40]}, which is not text. "
                "Mend the row, or name another column with data.column."
            )
        if not cell or cell.isspace():
            empty += 1
            continue
        batch.append(cell if cell.endswith("\n") else cell + "\n")
        size += len(cell)
        if size >= BLOCK:
            yield _join(batch, file, notes)
            batch, size = [], 0
    if batch:
        yield _join(batch, file, notes)
    if empty:
        notes.add("Rows without text left out", f"{file.name} ({empty:,})")


def _join(cells: list[str], file: Input, notes: Notes) -> str:
    """Mend what JSON and Parquet can hold in a cell, but a decoded text file cannot."""
    text = "".join(cells)
    if "\r" in text:
        notes.add("CRLF or CR line ends read as LF", file.name)
        text = LINE_END.sub("\n", text)
    if not text.isascii() and HALF_CHARACTER.search(text):
        notes.add("Halves of surrogate pairs read as U+FFFD", file.name)
        text = HALF_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)
    return text


def _read_json_lines(
    file: Input, encoding: str | None, column: str | None, notes: Notes
) -> Iterator[object]:
    name = None
    for number, line in enumerate(read_lines(file, encoding, notes), 1):
        if line.isspace():
            yield None
            continue
        record = parse_line(file, number, line)
        if name is None:
            name = _choose_key(file, encoding, column)
            notes.add(f"Text taken from column '{name}'", file.name)
        key = name if name in record else next((k for k in record if plain(k) == plain(name)), None)
        if key is None:
            raise InputError(
                f"Line {number:,} of {file.name} has no '{name}'. Remove the line, add the key "
                "with null, or name another key with data.column."
            )
        yield record[key]


def _choose_key(file: Input, encoding: str | None, column: str | None) -> str:
    lines = enumerate(read_lines(file, encoding, Notes()), 1)
    filled = (parse_line(file, number, line) for number, line in lines if not line.isspace())
    records = list(islice(filled, SAMPLE_ROWS))
    # A later record's "Text" is the first one's "text", not a second column.
    known = {plain(key) for key in records[0]}
    later = (key for record in records for key in record if plain(key) not in known)
    names = list(dict.fromkeys(chain(records[0], later)))
    sample = [[record.get(name) for name in names] for record in records]
    return names[choose_column(file.name, names, sample, column)]


def parse_line(file: Input, number: int, line: str) -> dict[str, Any]:
    try:
        record = json.loads(line)
    except (ValueError, RecursionError) as error:
        reason = f"is not valid JSON ({getattr(error, 'msg', error)})"
    else:
        if isinstance(record, dict):
            return record
        reason = "is not a JSON object"
    raise InputError(
        f"Line {number:,} of {file.name} {reason}. "
        'JSON Lines has one whole object on each line, such as {"text": "..."}. '
        "To read the file as plain text, end its name in .txt."
    )


def _read_parquet(
    file: Input, encoding: str | None, column: str | None, notes: Notes
) -> Iterator[object]:
    with open_parquet(file) as table:
        start = next(table.iter_batches(SAMPLE_ROWS, use_threads=False), None)
        if start is None:
            return
        names = start.schema.names
        sample = list(zip(*(cells.to_pylist() for cells in start.columns), strict=True))
        name = names[choose_column(file.name, names, sample, column)]
        notes.add(f"Text taken from column '{name}'", file.name)
        for batch in table.iter_batches(256, columns=[name], use_threads=False):
            yield from batch.column(0).to_pylist()


@contextmanager
def open_parquet(file: Input) -> Iterator[Any]:
    arrow = require("pyarrow", "parquet", f"Reading {file.name}")
    parquet = require("pyarrow.parquet", "parquet", f"Reading {file.name}")
    with file.open() as stream:
        try:
            yield parquet.ParquetFile(stream, buffer_size=BLOCK, pre_buffer=False)
        except (arrow.ArrowException, UnicodeError) as error:
            raise InputError(
                f"{file.name} is not a readable Parquet file ({error}). Export it again."
            ) from None


FORMATS: dict[str, Callable[[Input, str | None, str | None, Notes], Iterator[object]]] = {
    ".jsonl": _read_json_lines,
    ".ndjson": _read_json_lines,
    ".json": _read_json_lines,
    ".csv": read_delimited,
    ".tsv": read_delimited,
    ".parquet": _read_parquet,
}
