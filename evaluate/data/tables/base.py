"""What every table is, whatever its format: named columns, and a stream of rows."""

import re
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

from ....search_spaces.errors import InputError
from ..files import Input
from ..notes import NOT_USED, Notes
from .columns import has_letters, is_prose, listed, names_text, plain

LINE_END = re.compile("\r\n?")
HALF_CHARACTER = re.compile("[\ud800-\udfff]")  # a lone UTF-16 surrogate
_TITLE_ROWS = 10  # how far down a header is looked for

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


class Sheet(Table):
    """A grid of cells under a header row: a CSV file or an Excel sheet."""

    titles: int  # the number of rows above the header

    @abstractmethod
    def _grid(self) -> Iterator[tuple[int, list[str]]]:
        """The rows under the header, each with its number."""

    def _set_header(self, names: Sequence[str], below: Iterable[Sequence[str]]) -> None:
        self.names = list(names)
        self.keys = [
            f"{name}.{at}" if name in names[:at] else name for at, name in enumerate(names)
        ]
        self.sample = [dict(zip(self.keys, row, strict=False)) for row in below]

    def _require_header(self) -> None:
        """For a first row that names no text column. Refuse it if it may as well be an example."""
        rows = [cells for cells in self.sample if list(cells.values()) != self.names]
        is_header, is_example = False, False
        for name, key in zip(map(str.strip, self.names), self.keys, strict=True):
            below = {cell for cells in rows if (cell := cells.get(key, "").strip())}
            has_numbers = bool(below) and not any(map(has_letters, below))
            is_header |= has_numbers and (has_letters(name) or not name)
            is_header |= any(names_text(word, None) for word in re.split(r"[\W_]", name))
            is_example |= name in below or len(name.split()) > 1
            is_example |= has_numbers and bool(name) and not has_letters(name)
        if is_example and not is_header:
            raise InputError(
                f"Cannot tell whether the first row of {self.file.name} is a header or an example. "
                f"{listed(self.names)} If those are names, give that of the text in data.column, "
                "or for translation both in data.languages. If not, add a header row, such as "
                "text,label or source,target."
            )

    def rows(self, columns: Collection[str] | None = None) -> Rows:
        if self.titles > 0 and self.names:
            self.notes.add("Rows above the header left out", f"{self.file.name} ({self.titles})")
        for number, row in self._grid():
            if row == self.names and len(row) > 1:  # Files that were joined repeat their header.
                self.notes.add("Repeated header left out", self.file.name)
                continue
            if len(row) > len(self.keys) and extent(row) > len(self.keys):
                self.notes.add("Cells to the right of the header left out", self.file.name)
            yield number, dict(zip(self.keys, row, strict=False))

    def records(self) -> Iterator[Record]:
        for name, count in Counter(filter(None, map(plain, self.names))).items():
            if count > 1:
                raise InputError(
                    f"{self.file.name} has several columns named '{name}'. Rename all but one."
                )
        return super().records()


def find_header(
    rows: Sequence[Sequence[str]], column: str | None, least: int
) -> tuple[int, bool] | None:
    """The header's index, and whether it has `least` cells or more and names the text column."""
    filled = [at for at, row in enumerate(rows) if extent(row)]
    if not filled:
        return None
    # The header names the text column, or else is the first row as wide as most rows are.
    usual = Counter(extent(rows[at]) for at in filled).most_common(1)[0][0]
    wide = next(at for at in filled if extent(rows[at]) >= usual)
    for at in filled[:_TITLE_ROWS]:
        if len(rows[at]) >= least and _names_the_text(rows[at], column, expected=at == wide):
            return at, True
    # A row with gaps may only group the columns, which the next row names.
    upper = rows[wide]
    lower = rows[wide + 1] if wide + 1 < len(rows) else []
    groups = "" in upper[1 : extent(upper)] and len(lower) >= least and not _is_like_data(lower)
    if groups and all(lower) and _names_the_text(lower, column, expected=True):
        return wide + 1, True
    return wide, False


def _names_the_text(row: Sequence[str], column: str | None, *, expected: bool) -> bool:
    """Whether `row` names the text column.

    Data may hold a label such as "text" too, so the test is stricter where no header is `expected`.
    """
    cells = [cell.strip(' "') for cell in row]
    exact = any(names_text(cell, column or "text") for cell in cells)
    like_data = _is_like_data(cells)
    if expected:
        return exact or (not like_data and any(names_text(cell, column) for cell in cells))
    return exact and not like_data


def _is_like_data(cells: Sequence[str]) -> bool:
    return any(is_prose(cell) or (cell and not has_letters(cell)) for cell in cells)


def extent(row: Sequence[str]) -> int:
    """The number of cells up to the last non-empty one."""
    return max((at + 1 for at, cell in enumerate(row) if cell.strip()), default=0)


def no_header(file: Input, otherwise: str) -> InputError:
    return InputError(
        f"{file.name} seems to have no header row. Add a first row that names the columns, "
        f"with 'text' for the text, or {otherwise}."
    )
