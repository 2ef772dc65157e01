"""A preview of the data before the work begins. It reads only the start of each file."""

from collections.abc import Mapping, Sequence
from contextlib import suppress

from ...search_spaces.errors import InputError
from ..runtime.progress import is_showing, show_note
from .config import SPLITS, DataConfig
from .decoding import find_encoding
from .files import Input
from .notes import Notes, excerpt, listing
from .tables.columns import plain
from .tables.reader import is_table, open_table
from .text import choose_fields, table_text

_MOST_FILES = 200


def show_files(files: Mapping[str, Sequence[Input]]) -> None:
    splits = [split for split in SPLITS if split in files]
    parts = [f"{listing(file.name for file in files[split])} ({split})" for split in splits]
    if splits == ["train"]:  # The other splits are cut from it.
        parts = [listing(file.name for file in files["train"])]
    show_note(f"Files: {'; '.join(parts)}.")


def show_start(files: Sequence[Input], config: DataConfig) -> None:
    """Show which fields are read, and how the text begins. Errors are left to the real read."""
    if not is_showing():
        return
    fields = Notes()
    start = None
    for file in files[:_MOST_FILES]:
        with suppress(InputError):
            text = ""
            if is_table(file):
                table = open_table(file, config.encoding, config.column, Notes(), quick=True)
                if table.names:
                    chosen = choose_fields(table, config.column, fields)
                    if isinstance(chosen, str):
                        used = [key for key in table.keys if plain(key) == plain(chosen)]
                        for cells in table.sample:
                            fields.account_for(cells, used)
                if not start:
                    text = next(table_text(table, config.column, Notes()), "")
            elif not start:
                encoding = find_encoding(file, config.encoding)
                with file.open() as stream:
                    text = stream.read(1 << 12).decode(encoding, "replace")
            if text:
                start = f"The text of {file.name} begins: {excerpt(text)}"
    for note in filter(None, [*fields.lines(), start]):
        show_note(note)
