"""Keeps local paths out of a folder that may be shared.

The folder gets a token in place of each path, and the user's state folder says what it stands for.
Elsewhere the token stays as it is, and the path must be named again.
"""

import re
import secrets
from contextlib import suppress
from pathlib import Path
from typing import Any

from platformdirs import user_state_path

from ...search_spaces.errors import InputError
from .files import read_json, write_json
from .progress import show_warning

FORMAT_VERSION = 1
_TOKEN = re.compile(r"private:([0-9a-f]{24})")


def conceal(path: str) -> str:
    key = secrets.token_hex(12)  # A hash would confirm a guess at the path.
    try:
        write_json(_entry(key), {"path": path}, FORMAT_VERSION)
    except OSError as error:
        show_warning(
            f"Cannot write to {_entry(key).parent}: {error.strerror}. Later commands on this run "
            "will ask where its data and its original are."
        )
    return f"private:{key}"


def conceal_local(name: str | None) -> str | None:
    """Conceal an absolute path. The name of a hub model or a built-in corpus is public."""
    return conceal(name) if name and Path(name).is_absolute() else name


def reveal(value: Any) -> Any:
    """`value` with each token that this machine knows replaced by its path, also in dicts."""
    if isinstance(value, dict):
        return {key: reveal(each) for key, each in value.items()}
    if isinstance(value, str) and (token := _TOKEN.fullmatch(value)):
        with suppress(InputError, KeyError):
            return read_json(_entry(token[1]), FORMAT_VERSION)["path"]
    return value


def is_concealed(name: str) -> bool:
    return bool(_TOKEN.fullmatch(name))


def _entry(key: str) -> Path:
    return user_state_path("parsearch", appauthor=False) / "paths" / f"{key}.json"
