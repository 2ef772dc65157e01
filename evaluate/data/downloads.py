"""Corpora by name. Each is fetched once, and then read like a user's folder."""

import shutil
import tempfile
import zipfile
from pathlib import Path
from typing import Any
from urllib.parse import quote
from urllib.request import urlopen

from ...search_spaces.errors import InputError
from ...supernet.pretrained.hub import HUB_PREFIX, reason
from ..runtime.extras import require
from . import cache

PUBLISHED = ("wikitext-103", "wikitext-2", "enwik8", "text8")
# WikiText's first address is gone; its authors now publish it as this data set.
WIKITEXT = "Salesforce/wikitext"
MAHONEY = "https://mattmahoney.net/dc"
_WIKITEXT_FILES = {
    "train": "wiki.train.tokens",
    "validation": "wiki.valid.tokens",
    "test": "wiki.test.tokens",
}


def download_corpus(name: str) -> Path:
    """The folder with the files of a name in `PUBLISHED`, or of hf:NAME[:CONFIG]."""
    if name.startswith(HUB_PREFIX):
        fetch = _save_dataset
        files = "its train, valid and test files"
    elif name.startswith("wikitext"):
        fetch = _save_wikitext
        files = ", ".join(_WIKITEXT_FILES.values())
    else:
        fetch = _save_archive
        files = f"{name} or {name}.zip from {MAHONEY}/"
    folder = cache.cache_folder() / "downloads" / quote(name, safe="")
    if any(folder.glob("*")):
        return folder
    with cache.writing():
        folder.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=folder.parent, prefix=".") as temporary:
            partial_folder = Path(temporary, "files")
            partial_folder.mkdir()
            try:
                fetch(name, partial_folder)
            except Exception as error:  # Each client and each cause has an exception of its own.
                raise InputError(
                    f"Cannot fetch {name}: {reason(error)}. To work offline, put {files} into "
                    f"{folder}, or give the path of a folder that holds them."
                ) from None
            _publish(partial_folder, folder)
    return folder


def _publish(finished: Path, folder: Path) -> None:
    try:
        finished.replace(folder)
    except OSError:
        if not any(folder.glob("*")):  # Otherwise another process has just done the same.
            raise


def _load_dataset(name: str, config: str | None) -> Any:
    return require("datasets", "hub", "it").load_dataset(name, config)


def _save_dataset(name: str, folder: Path) -> None:
    dataset, _, config = name.removeprefix(HUB_PREFIX).partition(":")
    if not dataset:
        raise InputError("write hf:NAME or hf:NAME:CONFIG")
    for split, rows in _load_dataset(dataset, config or None).items():
        rows.to_parquet(folder / f"{split}.parquet")


def _save_wikitext(name: str, folder: Path) -> None:
    splits = _load_dataset(WIKITEXT, f"{name}-v1")
    for split, file_name in _WIKITEXT_FILES.items():
        with (folder / file_name).open("w", encoding="utf-8", newline="\n") as file:
            for batch in splits[split].iter(4096):
                # Each row ends in a newline, but a blank line is an empty row. It must be kept.
                file.writelines(line or " \n" for line in batch["text"])


def _save_archive(name: str, folder: Path) -> None:
    path = folder / f"{name}.zip"
    with urlopen(f"{MAHONEY}/{name}.zip", timeout=30) as response, path.open("wb") as file:
        shutil.copyfileobj(response, file)
    with zipfile.ZipFile(path) as archive:  # A broken transfer must not be kept.
        if archive.namelist() != [name] or archive.testzip():
            raise InputError("the archive is damaged")
