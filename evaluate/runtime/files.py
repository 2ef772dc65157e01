"""Stored files: atomic writes, and reads that check the format version."""

import json
import os
import shutil
import uuid
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from ...search_spaces.errors import InputError

PRIVATE = ".parsearch-"  # the start of the name of every temporary file and folder


def make_scratch(folder: Path) -> Path:
    """A new hidden folder inside `folder`, from which files can be renamed into place."""
    scratch = folder / f"{PRIVATE}{uuid.uuid4().hex}"
    scratch.mkdir(parents=True)
    return scratch


@contextmanager
def atomic(path: Path) -> Iterator[Path]:
    """Yield a temporary path that replaces `path` if the block ends without an error."""
    scratch = make_scratch(path.parent)  # safetensors puts its own temporary file there too.
    try:
        yield scratch / path.name
        sync(scratch / path.name)
        (scratch / path.name).replace(path)
    finally:
        shutil.rmtree(scratch, ignore_errors=True)
    # The new name must be on the disk before the caller deletes what it replaces.
    with suppress(OSError):  # Not every system can open a folder.
        folder = os.open(path.parent, os.O_RDONLY)
        try:
            os.fsync(folder)
        finally:
            os.close(folder)


def sync(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


def remove_leftovers(folder: Path) -> None:
    """Delete the scratch folders of writes that were killed."""
    for scratch in folder.glob(PRIVATE + "[0-9a-f]" * 32):
        shutil.rmtree(scratch, ignore_errors=True)


def write_text(path: Path, text: str) -> None:
    with atomic(path) as temporary:
        temporary.write_text(text, encoding="utf-8", newline="\n")


def write_lines(path: Path, entries: Iterable[Mapping[str, Any]]) -> None:
    write_text(path, "".join(json.dumps(entry) + "\n" for entry in entries))


def write_json(path: Path, content: Mapping[str, Any], version: int) -> None:
    write_text(path, json.dumps({"format_version": version, **content}, indent=2) + "\n")


def read_json(path: Path, version: int) -> dict[str, Any]:
    """The content that `write_json` was given, in format `version` or an earlier one."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError) as error:
        raise InputError(f"{path} is not valid JSON: {error}.") from None
    stored_version = content.pop("format_version", None) if isinstance(content, dict) else None
    require_version(stored_version, version, path)
    return content


def require_version(stored_version: object, version: int, path: Path) -> None:
    if not isinstance(stored_version, int):
        raise InputError(f"{path} was not written by parsearch: it has no format_version.")
    if stored_version > version:
        raise InputError(
            f"{path} has format version {stored_version}, and this parsearch reads up to "
            f"{version}. Upgrade parsearch."
        )
