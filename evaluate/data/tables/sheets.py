"""Tables of cells under a header row, as spreadsheets and people write them.

CSV and TSV may have any usual separator, titles and stray quotes. Of an Excel workbook, one sheet
is read as its CSV export would be.
"""

import csv
import re
import warnings
from abc import abstractmethod
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ....search_spaces.errors import InputError
from ..decoding import LONGEST_ROW, read_lines
from ..files import Input
from ..notes import Notes
from .base import Record, Rows, Table
from .columns import SAMPLE_ROWS, has_letters, is_prose, listed, names_text, plain

_TITLE_ROWS = 10  # how far down a header is looked for
_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_ONE_COLUMN = "\x1f"  # A separator that text does not hold, so that each row is one cell.
_QUICK_ROWS = 1000  # the rows that decide the quoting, with `quick`
_WORST = False, False, 0  # the lowest score of a `_Guess`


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
        """Refuse a first row that names no text column, if it may as well be an example."""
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


def _find_header(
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


def _no_header(file: Input, otherwise: str) -> InputError:
    return InputError(
        f"{file.name} seems to have no header row. Add a first row that names the columns, "
        f"with 'text' for the text, or {otherwise}."
    )


@dataclass(frozen=True)
class _Dialect:
    separator: str
    quoted: bool = True
    spaced: bool = False  # whether a space follows each separator

    def rows(self, lines: Iterable[str], *, strict: bool = True) -> Any:
        return csv.reader(
            lines,
            delimiter=self.separator,
            quoting=csv.QUOTE_MINIMAL if self.quoted else csv.QUOTE_NONE,
            skipinitialspace=self.spaced,
            strict=strict,
        )


@dataclass(frozen=True)
class _Guess:
    """One way to read the start of a file. `score` is higher for a more likely one."""

    dialect: _Dialect
    titles: int  # the number of rows above the header
    names: list[str]
    # (names the text column, has no prose among its names, rows that are as wide as the header)
    score: tuple[bool, bool, int]


# The one GLUE file without a header.
_COLA = _Guess(
    _Dialect("\t", quoted=False), -1, ["source", "label", "judgement", "sentence"], _WORST
)


class Delimited(Sheet):
    """A CSV or TSV file. `column` is a name that the header is known to hold."""

    unit = "Line"

    def __init__(
        self, file: Input, encoding: str | None, column: str | None, notes: Notes, quick: bool
    ) -> None:
        self.file = file
        self.encoding = encoding
        self.notes = notes
        csv.field_size_limit(max(csv.field_size_limit(), LONGEST_ROW))
        start = list(islice(read_lines(file, encoding, Notes()), SAMPLE_ROWS))
        guess = _best_guess(file, start, column) or _Guess(_Dialect(","), len(start), [], _WORST)
        self.titles = guess.titles
        self.dialect = guess.dialect
        if guess is _COLA:
            notes.add("Recognised as CoLA, which has no header", file.name)
        # TSV and one-column files often have no quoting at all, and only the whole file tells.
        elif self.dialect.separator in ("\t", _ONE_COLUMN):
            quoted = _quotes_pair_up(file, encoding, guess, _QUICK_ROWS if quick else None)
            self.dialect = replace(self.dialect, quoted=quoted)
            if not quoted:
                notes.add("Quotation marks read as text", file.name)
        if len(guess.names) > 1:
            self.dialect_note = f", between {_SEPARATORS[self.dialect.separator]}"
        below = islice(self.dialect.rows(start, strict=False), self.titles + 1, None)
        self._set_header(guess.names, below)
        if guess.names and not (guess.score[0] or guess is _COLA):
            self._require_header()

    def _grid(self) -> Iterator[tuple[int, list[str]]]:
        file = self.file
        width = len(self.names)
        rows = self.dialect.rows(read_lines(file, self.encoding, self.notes))
        line = 0
        try:
            for number, row in enumerate(rows):
                if number > self.titles:
                    if len(row) > width and extent(row) > width:
                        raise InputError(
                            f"Line {line + 1:,} of {file.name} has {extent(row)} cells, and the "
                            f"header has {width}. Put double quotes around each cell that holds "
                            f"{_SEPARATORS.get(self.dialect.separator, 'separators')}."
                        )
                    yield line + 1, row
                line = rows.line_num
        except csv.Error as error:
            raise InputError(
                f"Cannot read the row that starts on line {line + 1:,} of {file.name}: {error}. "
                'Close each quoted cell, and write a quote within one as "".'
            ) from None


def _best_guess(file: Input, start: list[str], column: str | None) -> _Guess | None:
    first = start[0].split("\t") if start else []
    if len(first) == len(_COLA.names) and first[1] in ("0", "1") and not first[2].strip("*?"):
        return _COLA
    guesses = [_guess(_Dialect(each), start, column) for each in (*_SEPARATORS, _ONE_COLUMN)]
    best = max(filter(None, guesses), key=lambda guess: guess.score, default=None)
    if best is None and not "".join(start).strip(" \n" + "".join(_SEPARATORS)):
        return None
    if best is None or not any(best.score[:2]):
        raise _no_header(file, "end the file's name in .txt to read all of it")
    return best


def _guess(dialect: _Dialect, start: list[str], column: str | None) -> _Guess | None:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows += dialect.rows(start, strict=False)
    header = _find_header(rows, column, 1 if dialect.separator == _ONE_COLUMN else 2)
    if header is None:
        return None
    titles, named = header
    names = rows[titles]
    below = rows[titles:]
    if dialect.separator == _ONE_COLUMN:
        below = [row for row in below if not _SEPARATORS.keys() & set("".join(row))]
        if names not in below:
            return None
    elif len(names) < 2:
        return None
    elif all(name.startswith(" ") for name in names[1:]):
        dialect = replace(dialect, spaced=True)
    agreeing = sum(len(row) == len(names) for row in below)
    return _Guess(dialect, titles, names, (named, not any(map(is_prose, names)), agreeing))


def _quotes_pair_up(file: Input, encoding: str | None, guess: _Guess, most: int | None) -> bool:
    """Whether the quotation marks in the first `most` rows are CSV quoting, and not text."""
    separator = guess.dialect.separator
    width = len(guess.names)
    joined = False
    try:
        for row in islice(guess.dialect.rows(read_lines(file, encoding, Notes())), most):
            if len(row) != width and any("\n" in cell for cell in row):
                return False
            joined |= any(separator in cell for cell in row)
    except csv.Error:
        return False
    # Two stray quotes can join cells that, without quoting, fill every line exactly.
    lines = islice(read_lines(file, encoding, Notes()), guess.titles, most and guess.titles + most)
    if not joined:
        return True
    return not all(line.count(separator) == width - 1 for line in lines if line.strip())


class Workbook(Sheet):
    def __init__(self, file: Input, column: str | None, notes: Notes) -> None:
        self.file = file
        self.column = column
        self.notes = notes
        start = [row for _, row in islice(self._all_rows(), SAMPLE_ROWS)]
        self.titles, named = _find_header(start, column, 1) or (0, False)
        names, *below = start[self.titles :] or [[]]
        if not named and any(map(is_prose, names)):
            raise _no_header(file, "name the text's column with data.column")
        self._set_header(names, below)
        if not named:
            self._require_header()

    def _grid(self) -> Iterator[tuple[int, list[str]]]:
        return islice(self._all_rows(), self.titles + 1, None)

    def _all_rows(self) -> Iterator[tuple[int, list[str]]]:
        """The non-empty rows, with the numbers that Excel shows."""
        import openpyxl  # type: ignore[import-untyped]  # Slow to import.

        with self.file.open() as stream:
            try:
                with warnings.catch_warnings():  # They are about styles.
                    warnings.simplefilter("ignore")
                    book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
                with closing(book):
                    if sheet := self._choose_sheet(book):
                        yield from _filled_rows(sheet)
            except Exception as error:  # The library raises nothing narrower.
                raise InputError(
                    f"{self.file.name} is not a readable Excel workbook ({error}). "
                    "Save it again as .xlsx, without a password, or as CSV."
                ) from None

    def _choose_sheet(self, book: Any) -> Any:
        """The first sheet whose header names the text, or else the longest, to skip a cover."""
        ranks = {}
        for sheet in book.worksheets:
            start = [row for _, row in islice(_filled_rows(sheet), SAMPLE_ROWS)]
            if not (header := _find_header(start, self.column, 1)):
                continue
            if sheet.sheet_state == "visible":
                ranks[sheet] = header[1], header[1] or len(start)
            else:
                self.notes.add("Hidden sheets left out", f"'{sheet.title}' of {self.file.name}")
        chosen = max(ranks, key=ranks.__getitem__, default=None)
        for other in ranks:
            if chosen and other is not chosen:
                remark = f"Only the sheet '{chosen.title}' is read. Left out"
                self.notes.add(remark, f"'{other.title}' of {self.file.name}")
        return chosen


def _filled_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    from openpyxl.utils.escape import unescape  # type: ignore[import-untyped]

    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the table.
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        row = ["" if cell is None else unescape(str(cell)) for cell in cells]
        if width := extent(row):
            yield number, row[:width]
