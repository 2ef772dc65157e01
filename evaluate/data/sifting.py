"""Which files of a folder are no part of the data: binary files, settings, tables without text."""

from collections.abc import Callable, Sequence

from ...search_spaces.errors import InputError
from .config import DataConfig
from .conversations import find_schema
from .decoding import BINARY_ENDINGS, BinaryError, find_encoding
from .fields import choose_fields
from .files import Input
from .notes import Notes
from .splits import split_of
from .tables.base import Table
from .tables.columns import NoTextError, is_prose, names_text, plain
from .tables.reader import is_table, open_table

_NOT_TEXT = "Left out, as not text"
_TOKEN_IDS = "Left out, as not text (in place of token ids, give the text that they were made from)"
_NO_ROWS = "Left out, as a JSON file that holds no rows of data"


def sift_corpus(files: Sequence[Input], config: DataConfig, notes: Notes) -> list[Input]:
    """Those that hold text, by their starts. One that seems a damaged part of it is refused."""
    kept, objects, damaged = list[Input](), list[Input](), list[tuple[Input, InputError]]()
    for file in files:
        try:
            table = _look_into(file, config)
        except (BinaryError, NoTextError) as error:
            if _should_be_text(file, error):
                damaged.append((file, error))
            else:
                _leave_out(file, notes)
        except InputError as error:
            damaged.append((file, error))
        else:
            if table is None or not table.is_one_object or _has_named_text(table, config):
                kept.append(file)
            else:
                objects.append(file)
    # A package.json has a line of prose too. Such files are the corpus only if they are most of it.
    if _size(objects) > _size(kept):
        kept += objects
    else:
        for file in objects:
            notes.add(_NO_ROWS, file.name)
    shards = {file.plain_name.suffix for file in kept if is_table(file)} - {".json"}
    much = 2 * _size([file for file, _ in damaged]) > _size(kept)
    for file, fault in sorted(damaged, key=lambda pair: -pair[0].size):
        if much or split_of(file) or file.plain_name.suffix in shards:
            raise fault
        notes.add(f"Left out, as unreadable ({str(fault).rstrip('.')})", file.name)
    return sorted(kept, key=lambda file: file.name)


def sift_labelled(files: Sequence[Input], config: DataConfig, notes: Notes) -> list[Input]:
    """The tables, if there are any."""
    remarks: dict[str, Callable[[Input], bool]] = {
        "Left out, as no table": lambda file: not is_table(file),
        _NO_ROWS: lambda file: _is_settings(file, config),
    }
    for remark, is_other in remarks.items():
        others = {file.name: None for file in files if is_other(file)}
        if len(others) < len(files):
            files = [file for file in files if file.name not in others]
            for name in others:
                notes.add(remark, name)
    return list(files)


def sift_unopened(files: Sequence[Input], notes: Notes) -> list[Input]:
    """By their endings alone, for the test split's files, which a search must not open."""
    for file in files:
        if file.plain_name.suffix in BINARY_ENDINGS:
            _leave_out(file, notes)
    return [file for file in files if file.plain_name.suffix not in BINARY_ENDINGS]


def _leave_out(file: Input, notes: Notes) -> None:
    notes.add(_TOKEN_IDS if file.plain_name.suffix == ".bin" else _NOT_TEXT, file.name)


def _look_into(file: Input, config: DataConfig) -> Table | None:
    """Raise what reading the file's start would. Returns a table whose text is one column."""
    if not is_table(file):
        find_encoding(file, config.encoding)
        return None
    table = open_table(file, config.encoding, config.column, Notes(), quick=True)
    if not table.sample:
        return None
    if table.is_one_object and not _may_be_data(table, config):
        raise NoTextError(file.name)
    return table if isinstance(choose_fields(table, config.column, Notes()), str) else None


def _may_be_data(table: Table, config: DataConfig) -> bool:
    """Whether a lone JSON object holds text or a conversation, or wraps a list of rows."""
    cells = table.sample[0].values()
    wraps = any(isinstance(cell, list) and cell and isinstance(cell[0], dict) for cell in cells)
    has_text = _has_named_text(table, config) or any(map(is_prose, cells))
    return wraps or has_text or find_schema(table) is not None


def _has_named_text(table: Table, config: DataConfig) -> bool:
    cells = table.sample[0]
    return any(names_text(key, config.column) and isinstance(cells[key], str) for key in cells)


def _should_be_text(file: Input, error: InputError) -> bool:
    if isinstance(error, BinaryError):
        return is_table(file) or file.plain_name.suffix == ".txt"
    return split_of(file) is not None and file.plain_name.suffix != ".json"


def _is_settings(file: Input, config: DataConfig) -> bool:
    if file.plain_name.suffix != ".json" or split_of(file):
        return False
    try:
        table = open_table(file, config.encoding, None, Notes())
    except InputError:  # Reading the examples reports it.
        return False
    if not table.is_one_object or _has_named_text(table, config):
        return False
    return {"data", "question", "label"}.isdisjoint(map(plain, table.names))


def _size(files: Sequence[Input]) -> int:
    return sum(file.size for file in files)
