"""Which files of a folder a run has written. Only those are ever replaced or removed.

The record is a write-ahead log: a name is appended before its file is written, by whichever
process writes it. A finished run takes the place of the old one through a journal of renames,
which is replayed by whoever opens the folder next if it was interrupted.
"""

import json
import os
import shutil
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path, PurePosixPath

from ...search_spaces.errors import InputError
from .files import PRIVATE, read_json, remove_leftovers, require_version, write_json, write_lines
from .stored import CHECKPOINT_FILE, infer_files

FORMAT_VERSION = 1
RECORD = "parsearch-files.jsonl"
DERIVED_RECORD = "parsearch-derived.json"  # of the exports and pictures in a run's folder
JOURNAL = f"{PRIVATE}journal.json"


def owned_files(folder: Path) -> set[str]:
    """The files that the run in `folder` has written and that still exist, as relative names."""
    names = _read_record(folder / RECORD) if os.path.lexists(folder / RECORD) else None
    if names is None:
        names = infer_files(folder)
    return {name for name in names if is_inside(folder, name) and os.path.isfile(folder / name)}  # noqa: PTH113


def is_run_folder(folder: Path) -> bool:
    return os.path.lexists(folder / RECORD) or bool(infer_files(folder))


def require_free(folder: Path, names: Iterable[str], owned: set[str]) -> None:
    """Refuse to write `names` over anything but the files `owned`."""
    for name in names:
        parents = PurePosixPath(name).parents
        blocking = [str(parent) for parent in parents if not (folder / parent).is_dir()]
        for taken in name, *blocking:
            if os.path.lexists(folder / taken) and taken not in owned:
                raise InputError(
                    f"{folder / taken} is in the way: no run in {folder} wrote it, so it is never "
                    "replaced. Move it, or choose another --out."
                )


def claim(folder: Path, name: str) -> Path:
    """Record `name` as the run's, before it is written. Returns its path."""
    path = folder / name
    if os.path.lexists(path) or not path.parent.is_dir():
        require_free(folder, [name], owned_files(folder))
    _append(folder, {"wrote": name})
    return path


def remove(folder: Path, name: str) -> None:
    """Delete one of the run's files, and take it off the record."""
    (folder / name).unlink(missing_ok=True)
    with suppress(OSError):  # Deleting must work on a full disk too.
        _append(folder, {"removed": name})


def write_record(path: Path, names: Iterable[str]) -> None:
    entries = [{"wrote": name} for name in sorted(set(names) - {RECORD})]
    write_lines(path, [{"format_version": FORMAT_VERSION}, *entries])


def replace_files(folder: Path, moves: Mapping[str, str], removed: Iterable[str]) -> None:
    """Rename and delete files as one transaction, which is committed once its journal is whole."""
    write_json(folder / JOURNAL, {"moves": moves, "removed": sorted(removed)}, FORMAT_VERSION)
    complete_replacement(folder)


def complete_replacement(folder: Path) -> None:
    """Replay the journal, if there is one. Each step is idempotent."""
    if not os.path.isfile(folder / JOURNAL):  # noqa: PTH113
        return
    journal = read_json(folder / JOURNAL, FORMAT_VERSION)
    moves, removed = journal.get("moves"), journal.get("removed")
    if not (isinstance(moves, dict) and isinstance(removed, list)) or not all(
        is_inside(folder, name) for name in (*moves, *moves.values(), *removed)
    ):
        raise InputError(f"{folder / JOURNAL} is damaged.")
    for source, target in moves.items():
        if (folder / source).exists():
            (folder / target).parent.mkdir(parents=True, exist_ok=True)
            shutil.move(folder / source, folder / target)  # `checkpoint` may link to another disk.
    for name in removed:
        (folder / name).unlink(missing_ok=True)
    for parent in sorted({PurePosixPath(name).parent for name in removed}, reverse=True):
        with suppress(OSError):
            if parent.name:
                (folder / parent).rmdir()
    (folder / JOURNAL).unlink(missing_ok=True)
    remove_leftovers(folder)


def _read_record(path: Path) -> set[str] | None:
    """The names on record. None if the file is not a record."""
    entries = []
    with suppress(OSError):
        for line in path.read_bytes().splitlines():
            with suppress(ValueError, RecursionError):  # A full disk may cut a line short.
                if isinstance(entry := json.loads(line), dict):
                    entries.append(entry)
    if not entries or "format_version" not in entries[0]:
        return None
    require_version(entries[0]["format_version"], FORMAT_VERSION, path)
    names = {RECORD}
    for entry in entries[1:]:
        if "wrote" in entry:
            names.add(str(entry["wrote"]))
        else:
            names.discard(str(entry.get("removed")))
    return names


def _append(folder: Path, entry: dict[str, str]) -> None:
    path = folder / RECORD
    if not path.exists():
        write_record(path, owned_files(folder))
    with path.open("ab") as file:
        with suppress(AttributeError, OSError):  # Without a lock, NFS may lose a node's append.
            os.lockf(file.fileno(), os.F_LOCK, 0)
        file.write(b"\n" + json.dumps(entry).encode())
        file.flush()
        os.fsync(file.fileno())


def is_inside(folder: Path, name: object) -> bool:
    """Guards against path traversal: the record may have come with a downloaded run."""
    if not isinstance(name, str) or "\0" in name or Path(name).anchor or ".." in Path(name).parts:
        return False
    # People link `checkpoint` to a larger disk.
    if CHECKPOINT_FILE.fullmatch(name):
        return True
    if not Path(name).name:
        return False
    return (folder / name).parent.resolve().is_relative_to(folder.resolve())
