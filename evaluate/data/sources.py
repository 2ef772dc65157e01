"""From the value of `data.source` to the files of each split.

The `show_` functions preview the data before the work begins, from the start of each file. The
`sift_` functions leave out the files of a folder that hold no data.
"""

import os
import sysconfig
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from difflib import get_close_matches
from pathlib import Path

from ...search_spaces.errors import InputError
from ..runtime.files import write_text
from ..runtime.private import is_concealed
from ..runtime.progress import is_showing, show_note
from . import cache
from .config import SPLITS, DataConfig
from .conversations import find_schema
from .decoding import BINARY_ENDINGS, BinaryError, find_encoding
from .downloads import HUB_PREFIX, PUBLISHED, download_corpus
from .files import Input, list_inputs, locate
from .notes import Notes, excerpt, listing
from .splits import Layout, assign_splits, recognise, require_most_used, split_of
from .tables.base import Table
from .tables.columns import NoTextError, is_prose, names_text, plain
from .tables.reader import is_table, open_table
from .text import choose_fields, table_text
from .token_files import token_files_among

_MOST_PREVIEWED = 200  # files
_NOT_TEXT = "Left out, as not text"
_TOKEN_IDS = "Left out, as not text (token ids are read from a folder without text)"
_NO_ROWS = "Left out, as a JSON file that holds no rows of data"
# Not every Python ships these, and some hold files in odd encodings on purpose.
_NOT_STDLIB = {"site-packages", "dist-packages", "test", "tests", "idle_test", "__pycache__"}
_BUILT_IN = {
    "pydoc": "Reading Python's manual (pydoc), which is built in. Name your own text with --data.",
    "stdlib": f"Reading Python's standard library (stdlib) from {sysconfig.get_path('stdlib')}.",
}


@dataclass(frozen=True)
class Source:
    """A corpus's files, by split. `name` finds them again from any working directory."""

    name: str
    files: dict[str, list[Input]]
    layout: Layout | None = None
    notes: list[str] = field(default_factory=list)
    path: Path | None = None  # None for the built-in corpora
    unchecked: frozenset[str] = frozenset()  # held-out files, not yet known to hold text
    holds_ids: bool = False  # whether the files are token ids, and not text

    @property
    def all_files(self) -> list[Input]:
        return [file for split in SPLITS for file in self.files.get(split, [])]

    def lacks(self, split: str) -> InputError:
        names = listing(file.name for file in self.all_files)
        remedy = "set data.test_fraction above 0" if "train" in self.files else "give a single file"
        return InputError(
            f"{self.name} has no {split} split, only {names}. "
            f"Add a file with '{split}' in its name, or {remedy}."
        )


def open_source(name: str | None, config: DataConfig, *, labelled: bool = False) -> Source:
    """Find the files that hold text or, with `labelled`, tables. Show where they are."""
    source = find_source(name, config, labelled)
    show_source(source)
    return source


def find_source(
    name: str | None, config: DataConfig | None = None, labelled: bool = False
) -> Source:
    """List the files that `name` stands for. Without `config`, only archives are opened."""
    if name is None or name == "pydoc":
        return Source("pydoc", {"train": [_pydoc()]})
    if name == "stdlib":
        return Source("stdlib", {"train": _stdlib()})
    if path := locate(name):
        return _local(str(path), path, config, labelled)
    if name in PUBLISHED or name.startswith(HUB_PREFIX):
        return _local(name, download_corpus(name), config, labelled)
    if is_concealed(name):
        raise InputError("The run's data was on another machine. Name some with --data.")
    names = ["pydoc", "stdlib", *PUBLISHED]
    folder = locate(str(Path(name).parent))
    siblings = [file.name for file in folder.glob("*")] if folder else []
    near = get_close_matches(Path(name).name, names + siblings, n=1)
    raise InputError(
        f"There is no file or folder '{name}'. "
        + (f"Did you mean '{near[0]}'? " if near else "")
        + f"Give a path, hf:NAME, or one of {', '.join(names)}."
    )


def _local(name: str, path: Path, config: DataConfig | None, labelled: bool) -> Source:
    notes = Notes()
    rule = config.splits if config else "names"
    files = list_inputs(path, notes)
    unchecked = set[str]()
    ids = token_files_among(files, notes) if config and not labelled else []
    files = ids or files
    # A file that is named directly is never left out.
    if config and not ids and (path.is_dir() or len(files) > 1):
        held_out = [file for file in files if split_of(file) in ("valid", "test")]
        others = [file for file in files if split_of(file) not in ("valid", "test")]
        if labelled:
            files = _sift_labelled(files, config, notes)
        elif rule != "cut" and (rest := sift_corpus(others, config, notes)):
            held_out = _sift_unopened(held_out, notes)
            unchecked = {file.name for file in held_out}
            files = sorted(rest + held_out, key=lambda file: file.name)
        else:
            files = sift_corpus(files if rule == "cut" else held_out, config, notes)
    if not files:
        raise InputError(
            " ".join([f"{path} is empty: it holds no text files.", *notes.lines(), "Add some."])
        )
    if rule == "cut":
        return Source(name, {"train": files}, None, notes.lines(), path, holds_ids=bool(ids))
    layout, corpus_files = recognise(files, notes)
    splits = assign_splits(corpus_files, notes)
    if rule == "auto" and name == str(path):  # A download's splits are those of its publisher.
        require_most_used(files, splits, layout, labelled)
    recognised = [f"Recognised as {layout.title}."] if layout else []
    remarks = recognised + notes.lines()
    return Source(name, splits, layout, remarks, path, frozenset(unchecked), bool(ids))


def _pydoc() -> Input:
    from pydoc_data.topics import topics

    text = "\n".join(topics[topic] for topic in sorted(topics))
    path = cache.entry("builtin", text).with_suffix(".txt")
    if not path.exists():
        with cache.writing():
            write_text(path, text)
    return Input("pydoc", path)


def _stdlib() -> list[Input]:
    root = Path(sysconfig.get_path("stdlib"))
    paths = []
    for parent, folders, files in os.walk(root):
        folders[:] = set(folders) - _NOT_STDLIB
        paths += [Path(parent, file) for file in files if file.endswith(".py")]
    if not paths:
        raise InputError("This Python has no source of its standard library. Use pydoc instead.")
    inputs = [Input(path.relative_to(root).as_posix(), path) for path in paths]
    return sorted(inputs, key=lambda file: file.name)


def show_source(source: Source) -> None:
    if source.path is None:
        show_note(_BUILT_IN[source.name])
    elif source.name == str(source.path):
        show_note(f"Reading {source.path}.")
    else:
        show_note(f"Reading {source.name} from {source.path}.")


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
    for file in files[:_MOST_PREVIEWED]:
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


def sift_corpus(files: Sequence[Input], config: DataConfig, notes: Notes) -> list[Input]:
    """The files that start with text. An unreadable one that seems part of the corpus raises."""
    kept: list[Input] = []
    objects: list[Input] = []  # files of one JSON object, which may be settings
    damaged: list[tuple[Input, InputError]] = []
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
    much_damaged = 2 * _size([file for file, _ in damaged]) > _size(kept)
    for file, fault in sorted(damaged, key=lambda pair: -pair[0].size):
        if much_damaged or split_of(file) or file.plain_name.suffix in shards:
            raise fault
        notes.add(f"Left out, as unreadable ({str(fault).rstrip('.')})", file.name)
    return sorted(kept, key=lambda file: file.name)


def _sift_labelled(files: Sequence[Input], config: DataConfig, notes: Notes) -> list[Input]:
    """The tables of examples among `files`. A filter that would leave nothing is skipped."""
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


def _sift_unopened(files: Sequence[Input], notes: Notes) -> list[Input]:
    """Drop binary files by their endings alone, because a search must not open held-out files."""
    for file in files:
        if file.plain_name.suffix in BINARY_ENDINGS:
            _leave_out(file, notes)
    return [file for file in files if file.plain_name.suffix not in BINARY_ENDINGS]


def _leave_out(file: Input, notes: Notes) -> None:
    notes.add(_TOKEN_IDS if file.plain_name.suffix == ".bin" else _NOT_TEXT, file.name)


def _look_into(file: Input, config: DataConfig) -> Table | None:
    """Read the file's start, and raise its errors. Returns its table if the text is one column."""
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
