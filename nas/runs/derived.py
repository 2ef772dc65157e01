"""Files that were made from a run, such as its exports, and whether the user has changed them.

A record beside them has each one's hash. A file that still has it may be replaced, and goes when
its run is replaced. Any other is the user's.
"""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from ...evaluate.data.files import Input
from ...evaluate.runtime.files import read_json, write_json
from ...evaluate.runtime.ownership import DERIVED_RECORD, is_inside
from ...search_spaces import InputError

EXPORT_RECORD = "parsearch-export.json"  # lists the files of an exported folder
FORMAT_VERSION = 1


def recorded(record: Path) -> dict[str, str | None]:
    """The hash of each recorded file that still exists, by its name in the record's folder.

    An export from before the hashes has None.
    """
    if not record.is_file():
        return {}
    content = read_json(record, FORMAT_VERSION)
    names, hashes = content.get("files"), content.get("hashes", {})
    if not (isinstance(names, list) and isinstance(hashes, dict)):
        raise InputError(f"{record} is damaged.")
    inside = (name for name in names if is_inside(record.parent, name))
    return {name: hashes.get(name) for name in inside if (record.parent / name).is_file()}


def unchanged(record: Path) -> set[str]:
    """The recorded files that are still as they were written."""
    folder, hashes = record.parent, recorded(record).items()
    return {name for name, digest in hashes if digest is None or digest == _hash(folder / name)}


def write_record(record: Path, names: Iterable[str], kept: dict[str, str | None]) -> None:
    """Record the files `names` as they are now, and the others as in `kept`."""
    hashes = kept | {name: _hash(record.parent / name) for name in names}
    files = sorted({*hashes, record.name})
    write_json(record, {"files": files, "hashes": hashes | {record.name: None}}, FORMAT_VERSION)


def note_derived(run: Path, files: Iterable[str | Path]) -> None:
    """Record those of `files` that lie in the folder of `run`, from which they were made."""
    paths, folder = (Path(file).resolve() for file in files), run.resolve()
    names = [path.relative_to(folder).as_posix() for path in paths if path.is_relative_to(folder)]
    if names:
        write_record(run / DERIVED_RECORD, names, recorded(run / DERIVED_RECORD))


def has_changed(path: Path) -> bool:
    """Whether the file's hash differs from that in a record, in its folder or the one above."""
    path = path.resolve()
    for folder in path.parents[:2]:
        for record in folder / EXPORT_RECORD, folder / DERIVED_RECORD:
            with suppress(KeyError):
                digest = recorded(record)[path.relative_to(folder).as_posix()]
                return digest is not None and digest != _hash(path)
    return False


def _hash(path: Path) -> str:
    return Input(path.name, path).digest
