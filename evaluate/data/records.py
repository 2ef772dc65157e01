"""The rows of a table with all their columns, for labelled data."""

import json
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

from ...search_spaces.errors import InputError
from .columns import plain
from .decoding import open_text, read_lines
from .delimited import Sheet
from .inputs import Input
from .notes import Notes
from .tables import FORMATS, HALF_CHARACTER, open_parquet, parse_line

_MOST_CHARACTERS = 1 << 29  # of a JSON document, which is read at once
_COLA = "source", "label", "judgement", "sentence"  # the one GLUE file without a header


class Record(NamedTuple):
    place: str  # for messages: "Line 3 of train.csv"
    cells: dict[str, Any]  # by `plain` name

    def text(self, column: str) -> str:
        """A cell that holds text, or nothing. A number is text too, as it would be in a CSV."""
        cell = self.cells.get(column)
        if isinstance(cell, list | dict):
            raise InputError(f"{self.place} holds {repr(cell)[:40]} as '{column}', not text.")
        text = "" if cell is None else str(cell)
        return text if text.isascii() else HALF_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)


def read_records(
    file: Input, encoding: str | None, column: str | None, notes: Notes
) -> list[Record]:
    """All rows that hold anything. `column` helps to find the header."""
    suffix = file.plain_name.suffix
    if suffix not in FORMATS:
        raise InputError(f"{file.name} is no table: its name must end in {', '.join(FORMATS)}.")
    if suffix == ".parquet":
        rows = _parquet_rows(file)
    elif suffix in (".csv", ".tsv"):
        rows = _sheet_rows(file, encoding, column, notes)
    else:
        rows = _json_rows(file, encoding, notes)
    return [
        Record(f"{place} of {file.name}", {plain(name): cell for name, cell in cells.items()})
        for place, cells in rows
        if any(cell is not None and str(cell).strip() for cell in cells.values())
    ]


_Rows = Iterator[tuple[str, dict[str, Any]]]


def _sheet_rows(file: Input, encoding: str | None, column: str | None, notes: Notes) -> _Rows:
    first = next(read_lines(file, encoding, Notes()), "").split("\t")
    if len(first) == len(_COLA) and first[1] in ("0", "1") and not first[2].strip("*?"):
        notes.add("Recognised as CoLA, which has no header", file.name)
        for number, line in enumerate(read_lines(file, encoding, notes), 1):
            yield f"Line {number:,}", dict(zip(_COLA, line.split("\t", 3), strict=False))
        return
    sheet = Sheet(file, encoding, column, notes)
    for name, count in Counter(filter(None, map(plain, sheet.names))).items():
        if count > 1:
            raise InputError(f"{file.name} has several columns named '{name}'. Rename all but one.")
    for number, row in sheet.rows():
        if row != sheet.names:  # Files that were joined repeat their header.
            yield f"Line {number:,}", dict(zip(sheet.names, row, strict=False))


def _json_rows(file: Input, encoding: str | None, notes: Notes) -> _Rows:
    """JSON Lines, or in a .json file also one object or a list of them."""
    if file.plain_name.suffix == ".json":
        with open_text(file, encoding, notes) as stream:
            text = stream.read(_MOST_CHARACTERS + 1)
        if len(text) > _MOST_CHARACTERS:
            raise InputError(f"{file.name} is too large for JSON. Save it as JSON Lines (.jsonl).")
        try:
            content = json.loads(text)
        except (ValueError, RecursionError) as error:
            if getattr(error, "msg", None) != "Extra data" and text.strip():
                raise InputError(f"{file.name} is not valid JSON: {error}.") from None
        else:
            for number, cells in enumerate(content if isinstance(content, list) else [content], 1):
                if not isinstance(cells, dict):
                    raise InputError(f"Item {number:,} of {file.name} is not a JSON object.")
                yield f"Item {number:,}", cells
            return
    for number, line in enumerate(read_lines(file, encoding, notes), 1):
        if not line.isspace():
            yield f"Line {number:,}", parse_line(file, number, line)


def _parquet_rows(file: Input) -> _Rows:
    with open_parquet(file) as table:
        rows = table.read(use_threads=False).to_pylist()
    return ((f"Row {number:,}", cells) for number, cells in enumerate(rows, 1))
