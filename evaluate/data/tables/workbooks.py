"""Excel workbooks, of which one sheet is read as its CSV export would be."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from ....search_spaces.errors import InputError
from ..files import Input
from ..notes import Notes
from .base import Sheet, extent, find_header, no_header
from .columns import SAMPLE_ROWS, is_prose


class Workbook(Sheet):
    def __init__(self, file: Input, column: str | None, notes: Notes) -> None:
        self.file = file
        self.column = column
        self.notes = notes
        start = [row for _, row in islice(self._all_rows(), SAMPLE_ROWS)]
        self.titles, named = find_header(start, column, 1) or (0, False)
        names, *below = start[self.titles :] or [[]]
        if not named and any(map(is_prose, names)):
            raise no_header(file, "name the text's column with data.column")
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
            if not (header := find_header(start, self.column, 1)):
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
