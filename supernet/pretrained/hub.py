"""The files of a Hugging Face model, given as a folder or by its name on the hub.

A file that the model does not have differs from one that could not be fetched: only the first may
be replaced by a default.
"""

import os
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...search_spaces import InputError
from .families import Family, describe_model, read_foreign_config

HUB_PREFIX = "hf:"
MODULES = "modules.json"  # sentence-transformers lists an embedder's parts in it
_HUB_NAME = re.compile(r"(\w[\w.-]*/)?\w[\w.-]*", re.ASCII)
_WEIGHTS, _INDEX = "model.safetensors", "model.safetensors.index.json"
_SHARD = re.compile(r"[^/\\:\0]+\.safetensors")  # transformers would unpickle any other file


class _MissingFileError(InputError):
    pass


def find_model(given: str | Path) -> str:
    """A folder's absolute path, or else what may be a name on the hub. It makes no request."""
    name = str(given)
    try:
        if (path := Path(name).expanduser()).is_dir():
            return str(path.resolve())
    except (OSError, RuntimeError) as error:  # too long a name, or the home of an unknown user
        raise InputError(f"Cannot open {name}: {reason(error)}.") from None
    if path.exists():
        raise InputError(f"{name} is not a folder. Give a run's or a model's folder.")
    if not _HUB_NAME.fullmatch(name.removeprefix(HUB_PREFIX)) or path.parent.name == "runs":
        raise InputError(f"{name} is not a folder: there is no such run or model. Check the path.")
    if path.parent.name and any(path.parent.glob("*/result.json")):
        raise InputError(
            f"There is no run folder {name} among the runs in {path.parent}. If a model on the "
            f"hub is meant, write {HUB_PREFIX}{name}."
        )
    return name


def model_file(name: str, file: str, remedy: str | None = None) -> Path:
    """One file that the model must have. `remedy` is the advice that ends an error's message."""
    name = find_model(name)
    if not Path(name).is_dir():
        either = f"There is no folder {name} here either. Check the name, or give a folder's path."
        return download_file(name, file, remedy or either)
    if not os.path.lexists(path := Path(name, file)):
        remedy = remedy or "Check the path."
        raise _MissingFileError(
            f"{name} is no whole Hugging Face model: it has no {file}. {remedy}"
        )
    if not path.is_file():
        raise InputError(f"{path} is not a file. If it is a link, what it led to is gone.")
    return path


def optional_file(name: str, file: str) -> Path | None:
    """None if the model has no such file. Any other failure is an error."""
    try:
        return model_file(name, file, "Try again, or give the model's folder.")
    except _MissingFileError:
        return None


def describe(name: str, content: dict[str, Any], shown: str | None = None) -> tuple[Family, int]:
    """The family, with its task, and the number of layers. `content` is of its config.json."""
    family, layers = describe_model(content, shown or name)
    if family.masked and not family.task:
        with suppress(InputError):  # An embedder taken for a language model lacks a head to load.
            model_file(name, MODULES)
            return describe_model(content, shown or name, embeds=True)
    return family, layers


def weight_files(name: str) -> list[Path]:
    """The model's safetensors: one file, or the shards that its index lists."""
    if single := optional_file(name, _WEIGHTS):
        return [single]
    if not (index := optional_file(name, _INDEX)):
        raise InputError(
            f"{name} has no {_WEIGHTS}, whole or in shards. Other files of weights are pickles, "
            "which are not read: save the model again with save_pretrained."
        )
    places = read_foreign_config(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise InputError(f"{index} is damaged: it has no weight_map.")
    for shard in places.values():
        if not isinstance(shard, str) or not _SHARD.fullmatch(shard):
            raise InputError(f"{index} names {shard!r}, which is no safetensors file beside it.")
    return [model_file(name, shard, f"{_INDEX} lists it.") for shard in sorted({*places.values()})]


def download_file(name: str, file: str, remedy: str) -> Path:
    """Fetch a file into huggingface_hub's cache."""
    try:
        import huggingface_hub as hub
        from huggingface_hub.errors import EntryNotFoundError, LocalEntryNotFoundError
    except ImportError:
        raise InputError(
            f"Fetching {name} needs huggingface_hub: pip install 'parsearch[hub]'. {remedy}"
        ) from None
    repository = name.removeprefix(HUB_PREFIX)
    try:
        return Path(hub.hf_hub_download(repository, file))
    except Exception as error:  # Each cause has an exception of its own.
        missing = isinstance(error, EntryNotFoundError)
        if isinstance(error, LocalEntryNotFoundError):
            # A mirror's plain 404 comes this way too. Offline, the cache may have noted the hub's.
            status = getattr(getattr(error.__cause__, "response", None), "status_code", None)
            noted = hub.try_to_load_from_cache(repository, file) is hub._CACHED_NO_EXIST
            missing = status == 404 or noted
        kind = _MissingFileError if missing else InputError
        raise kind(f"Cannot fetch the {file} of {name}: {reason(error)}. {remedy}") from None


def reason(error: Exception) -> str:
    """A library's message, on one line."""
    return " ".join(str(error).split())[:400].rstrip(".") or type(error).__name__
