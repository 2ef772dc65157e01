"""Excel workbooks, whose first sheet with any content is read as its CSV export would be."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from itertools import islice
from typing import Any

from ...search_spaces.errors import InputError
from .columns import SAMPLE_ROWS, is_prose
from .inputs import Input
from .notes import Notes
from .sheets import Sheet, extent, find_header, no_header


class Workbook(Sheet):
    def __init__(self, file: Input, column: str | None, notes: Notes) -> None:
        self.file, self.notes = file, notes
        start = [row for _, row in islice(self._all_rows(), SAMPLE_ROWS)]
        self.titles, named = find_header(start, column, 1) or (0, False)
        names, *below = start[self.titles :] or [[]]
        if not named and any(map(is_prose, names)):
            raise no_header(file, "name the text's column with data.column")
        self._set_header(names, below)

    def _grid(self) -> Iterator[tuple[int, list[str]]]:
        return islice(self._all_rows(), self.titles + 1, None)

    def _all_rows(self) -> Iterator[tuple[int, list[str]]]:
        """Those that hold anything, with the numbers that Excel shows."""
        import openpyxl  # type: ignore[import-untyped]  # Slow to import.

        with self.file.open() as stream:
            try:
                with warnings.catch_warnings():  # They are about styles.
                    warnings.simplefilter("ignore")
                    book = openpyxl.load_workbook(stream, read_only=True, data_only=True)
                with closing(book):
                    sheets = (sheet for sheet in book.worksheets if sheet.sheet_state == "visible")
                    filled = [sheet for sheet in sheets if next(_filled_rows(sheet), None)]
                    for other in filled[1:]:
                        remark = f"Only the sheet '{filled[0].title}' is read. Left out"
                        self.notes.add(remark, f"'{other.title}' of {self.file.name}")
                    yield from _filled_rows(filled[0]) if filled else ()
            except Exception as error:  # The library raises nothing narrower.
                raise InputError(
                    f"{self.file.name} is not a readable Excel workbook ({error}). "
                    "Save it again as .xlsx, without a password, or as CSV."
                ) from None


def _filled_rows(sheet: Any) -> Iterator[tuple[int, list[str]]]:
    from openpyxl.utils.escape import unescape  # type: ignore[import-untyped]

    sheet.reset_dimensions()  # Some programs state a wrong size, which would cut the table.
    for number, cells in enumerate(sheet.iter_rows(values_only=True), 1):
        row = ["" if cell is None else unescape(str(cell)) for cell in cells]
        if width := extent(row):
            yield number, row[:width]
