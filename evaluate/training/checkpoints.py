"""One checkpoint: nested dicts and lists of numbers, text and tensors, in a safetensors file."""

import json
import zlib
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...search_spaces import InputError
from ...supernet.weights import read_tensors, write_tensors
from ..runtime.files import atomic, require_version

FORMAT_VERSION = 1

State = dict[str, Any]


class DamagedError(InputError):
    pass


class NotFiniteError(ValueError):
    """Its text says what is not; the loop adds the likely cause."""


def write_checkpoint(path: Path, state: State) -> None:
    """Refuses a state that no training could go on from."""
    tensors: dict[str, Tensor] = {}
    outline = json.dumps(_set_aside(state, "", tensors))
    for name, tensor in tensors.items():
        # Either bound is NaN if any number is, and no tensor of flags is needed.
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise NotFiniteError(f"{name[1:]} is not finite")
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "state": outline,
        "checksum": _checksum(outline, tensors),
    }
    with atomic(path) as temporary:
        write_tensors(tensors, temporary, metadata)


def read_checkpoint(path: Path) -> State:
    try:
        tensors, metadata = read_tensors(path)
        version = int(metadata["format_version"])
    except (InputError, KeyError, ValueError):
        raise DamagedError(f"{path} is cut short or damaged.") from None
    require_version(version, FORMAT_VERSION, path)
    if metadata.get("checksum") != _checksum(metadata.get("state", ""), tensors):
        raise DamagedError(f"{path} is damaged: its checksum is wrong.")
    # Copies, because these tensors may map the file, which is deleted while they are in use.
    return json.loads(
        metadata["state"],
        object_hook=lambda node: tensors.pop(node["tensor"]).clone() if "tensor" in node else node,
    )


def _set_aside(node: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """`node` with the name of each tensor in its place. Keys become text."""
    if isinstance(node, Tensor):
        tensors[name] = node.detach().cpu().contiguous()
        return {"tensor": name}
    if isinstance(node, dict):
        return {key: _set_aside(value, f"{name}/{key}", tensors) for key, value in node.items()}
    if isinstance(node, list | tuple):
        return [_set_aside(value, f"{name}/{k}", tensors) for k, value in enumerate(node)]
    return node


def _checksum(outline: str, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(outline.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            total = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
