"""CSV and TSV as spreadsheets and people write them: any usual separator, titles, stray quotes."""

import csv
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import islice
from typing import Any

from ....search_spaces.errors import InputError
from ..decoding import LONGEST_ROW, read_lines
from ..files import Input
from ..notes import Notes
from .base import Sheet, extent, find_header, no_header
from .columns import SAMPLE_ROWS, is_prose

_SEPARATORS = {",": "commas", "\t": "tabs", ";": "semicolons", "|": "bars"}
_ONE_COLUMN = "\x1f"  # A separator that text does not hold, so that each row is one cell.
_QUICK_ROWS = 1000  # the rows that decide the quoting, with `quick`
_WORST = False, False, 0  # the lowest score of a `_Guess`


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
        raise no_header(file, "end the file's name in .txt to read all of it")
    return best


def _guess(dialect: _Dialect, start: list[str], column: str | None) -> _Guess | None:
    rows: list[list[str]] = []
    with suppress(csv.Error):
        rows += dialect.rows(start, strict=False)
    header = find_header(rows, column, 1 if dialect.separator == _ONE_COLUMN else 2)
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
