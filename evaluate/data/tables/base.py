"""What every table is, whatever its format: named columns, and a stream of rows."""

import re
from abc import ABC, abstractmethod
from collections.abc import Collection, Iterator
from typing import Any, NamedTuple

from ....search_spaces.errors import InputError
from ..files import Input
from .columns import plain

LINE_END = re.compile("\r\n?")
HALF_CHARACTER = re.compile("[\ud800-\udfff]")

Cells = dict[str, Any]
Rows = Iterator[tuple[int, Cells]]


class Record(NamedTuple):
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
    names: list[str]  # as the file spells them
    keys: list[str]  # the same in a row's cells, where a repeated name must be told apart
    sample: list[Cells]
    unit = "Row"  # what the number of a row counts
    dialect_note = ""  # such as ", between commas"
    has_own_keys = False  # whether each row names its columns, and so may lack one
    is_one_object = False  # as JSON files of settings are

    @abstractmethod
    def rows(self, columns: Collection[str] | None = None) -> Rows:
        """Each row's number and cells. A format may leave out all but `columns`."""

    def place(self, number: int) -> str:
        return f"{self.unit} {number:,} of {self.file.name}"

    def lacks(self, number: int, key: str) -> InputError:
        return InputError(
            f"{self.place(number)} has no '{key}'. Remove it, add the key with null, or name "
            "another key with data.column."
        )

    def columns(self) -> list[list[Any]]:
        """The sample's cells, for each of `names`."""
        return [[cells.get(key) for cells in self.sample] for key in self.keys]

    def records(self) -> Iterator[Record]:
        """The rows that hold anything, with all their columns."""
        for number, cells in self.rows():
            if any(cell is not None and str(cell).strip() for cell in cells.values()):
                yield Record(self.place(number), {plain(key): cell for key, cell in cells.items()})
