"""A content-addressed cache: each result is stored under a hash of all that it depends on."""

import hashlib
import json
import os
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

import numpy as np
from platformdirs import user_cache_path

from ...search_spaces.errors import InputError
from ..runtime.files import atomic, read_json, write_json

# Part of every key. Raise it whenever the same files and settings would give other tokens.
VERSION = 5

Record = dict[str, Any]


def cache_folder() -> Path:
    if chosen := os.environ.get("PARSEARCH_CACHE"):
        return Path(chosen).expanduser().absolute()
    return user_cache_path("parsearch", appauthor=False, opinion=False)


def digest(content: object) -> str:
    """The SHA-256 of anything that JSON can hold."""
    return hashlib.sha256(json.dumps(content, sort_keys=True).encode()).hexdigest()


def entry(kind: str, key: object) -> Path:
    """The path of the cache entry for `key`, without a suffix."""
    return cache_folder() / kind / digest([VERSION, key])[:32]


@contextmanager
def writing() -> Iterator[None]:
    """Explain a full or read-only cache. Readers of the corpus raise no OSError of their own."""
    try:
        yield
    except OSError as error:
        raise InputError(
            f"Cannot write to the cache in {cache_folder()}: {error.strerror or error}. "
            "Set PARSEARCH_CACHE to a writable folder with enough room."
        ) from None


def remember(
    kind: str,
    key: object,
    compute: Callable[[], Record],
    intact: Callable[[Record], bool] = lambda record: True,
) -> Record:
    """The stored record for `key`; a missing or damaged one is computed and stored."""
    path = entry(kind, key).with_suffix(".json")
    with suppress(InputError, OSError, KeyError):
        record = read_json(path, VERSION)["record"]
        if intact(record):
            return record
    with writing():
        record = compute()
        write_json(path, {"record": record}, VERSION)
    return record


def write_tokens(path: Path, arrays: Iterable[np.ndarray], dtype: np.dtype) -> Record:
    """Stream `arrays` into one flat file, and return their count and hash."""
    count = 0
    content = hashlib.sha256()
    with atomic(path) as temporary, temporary.open("wb") as file:
        for array in arrays:
            block = np.ascontiguousarray(array, dtype).data
            file.write(block)
            content.update(block)
            count += len(array)
    return {"count": count, "hash": content.hexdigest()}
