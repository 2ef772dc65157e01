"""What every table is, whatever its format: named columns, and a stream of rows."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ....search_spaces.errors import InputError
from ..files import Input
from ..notes import NOT_USED, Notes
from .columns import plain

LINE_END = re.compile("\r\n?")
HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # a lone UTF-16 surrogate

Cells = dict[str, Any]
Rows = Iterator[tuple[int, Cells]]


class Record(NamedTuple):
    """One row of a table."""

    place: str  # for messages: "Line 3 of train.csv"
    cells: Cells  # by `plain` name

    def text(self, column: str) -> str:
        """A cell that holds text, or nothing. A number is text too, as it would be in a CSV."""
        cell = self.cells.get(column)
        if isinstance(cell, list | dict):
            raise InputError(f"{self.place} holds {repr(cell)[:40]} as '{column}', not text.")
        text = "" if cell is None else str(cell)
        return text if text.isascii() else HALF_CHARACTER.sub("\N{REPLACEMENT CHARACTER}", text)


class Table(ABC):
    """Opening a table reads only its first rows, which are kept as `sample`."""

    file: Input
    notes: Notes
    names: list[str]  # as the file spells them
    keys: list[str]  # the names as keys of a row's cells; a repeated name gets a suffix
    sample: list[Cells]
    unit = "Row"  # what the number of a row counts
    dialect_note = ""  # such as ", between commas"
    rows_have_keys = False  # whether each row names its columns, and so may lack one
    is_one_object = False  # as JSON files of settings are

    @abstractmethod
    def rows(self, columns: Collection[str] | None = None) -> Rows:
        """Each row's number and cells. A format may leave out all but `columns`."""

    def place(self, number: int) -> str:
        return f"{self.unit} {number:,} of {self.file.name}"

    def require_key(self, record: Record, key: str) -> None:
        if self.rows_have_keys and plain(key) not in record.cells:
            raise InputError(
                f"{record.place} has no '{key}'. Remove it, add the key with null, or name another "
                "key with data.column."
            )

    def read(self, columns: Collection[str], remark: str = NOT_USED) -> Iterator[Record]:
        """Each row's cells of `columns`. Any other that holds data is named in the notes."""
        wanted = set(map(plain, columns))
        for number, cells in self.rows(columns):
            selected = {plain(key): cells[key] for key in columns if key in cells}
            if len(selected) < len(cells):
                others = {key: cell for key, cell in cells.items() if key not in columns}
                # A later row's "Text" is the first one's "text".
                for key in list(others):
                    if plain(key) in wanted and plain(key) not in selected:
                        selected[plain(key)] = others.pop(key)
                self.notes.account_for(others, (), remark)
            yield Record(self.place(number), selected)

    def columns(self) -> list[list[Any]]:
        """The sample's cells, for each of `names`."""
        return [[cells.get(key) for cells in self.sample] for key in self.keys]

    def records(self) -> Iterator[Record]:
        """The non-empty rows, with all their columns. The caller accounts for those it leaves."""
        for number, cells in self.rows():
            if any(cell is not None and str(cell).strip() for cell in cells.values()):
                record = Record(self.place(number), {plain(k): cell for k, cell in cells.items()})
                if len(record.cells) < len(cells):
                    [(name, _)] = Counter(map(plain, cells)).most_common(1)
                    raise InputError(
                        f"{record.place} has several columns named '{name}'. Rename all but one."
                    )
                yield record
