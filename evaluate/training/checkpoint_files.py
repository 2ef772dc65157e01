"""A checkpoint's files: a loop's state as safetensors, with a checksum.

Under FSDP2 each rank also writes its rows of the sharded tensors, as a file of the same kind beside
the main one. The main file is written last, so it stands for a whole checkpoint.
"""

import json
import zlib
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from ...search_spaces import InputError
from ...supernet.weights import read_tensors, write_tensors
from ..runtime.files import atomic, require_version
from .sharding import is_sharded, local, sharded_like

FORMAT_VERSION = 2  # Version 2 added shards.

State = dict[str, Any]


class DamagedError(InputError):
    """A checkpoint is cut short, or its checksum is wrong."""


class NotFiniteError(ValueError):
    """Its text says what is NaN or infinite. The loop adds the likely cause."""


@dataclass(frozen=True)
class StoredShards:
    """Stands for a sharded tensor in a state that was read. The rows are memory-mapped."""

    by_rank: list[Tensor]


def placed_like(weight: Tensor, stored: Any) -> Any:
    """A stored weight or moment, sharded if `weight` is. A step count stays as it is."""
    if isinstance(stored, StoredShards):
        return sharded_like(weight, stored.by_rank)
    is_moment = isinstance(stored, Tensor) and stored.shape == weight.shape
    return sharded_like(weight, [stored]) if is_moment else stored


def shard_file(path: Path, rank: int) -> Path:
    return path.with_suffix(f".shard-{rank}.safetensors")


def own_shards(state: State) -> dict[str, Tensor]:
    """This rank's rows of the sharded tensors in `state`, which its `shard_file` must hold."""
    tensors: dict[str, Tensor] = {}
    _extract_tensors(state, "", tensors)
    return {name[1:]: local(tensor) for name, tensor in tensors.items() if is_sharded(tensor)}


def write_checkpoint(path: Path, state: State) -> None:
    """Write `state` atomically. One with NaN or infinity is refused: it could not be resumed."""
    found: dict[str, Tensor] = {}
    outline = json.dumps(_extract_tensors(state, "", found))
    tensors = {k: v.cpu().contiguous() for k, v in found.items() if not is_sharded(v)}
    for name, tensor in tensors.items():
        # Both bounds are NaN if any element is, so no boolean tensor of the full size is needed.
        if tensor.numel() and not torch.stack(tensor.aminmax()).isfinite().all():
            raise NotFiniteError(f"{name[1:]} is not finite")
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "state": outline,
        "checksum": _checksum(outline, tensors),
    }
    with atomic(path) as temporary:
        write_tensors(tensors, temporary, metadata)


def read_checkpoint(path: Path, checked: bool = True) -> State:
    """Without `checked` no checksum is compared, and so no shard is read before it is used."""
    outline, tensors = _read(path, checked)
    shards: dict[int, dict[str, Tensor]] = {}

    def fill(node: dict[str, Any]) -> Any:
        if "tensor" not in node:
            return node
        if "shards" not in node:
            # Cloned, because it may memory-map the file, which is deleted while it is in use.
            return tensors.pop(node["tensor"]).clone()
        for rank in range(len(shards), node["shards"]):
            shards[rank] = _read(shard_file(path, rank), checked)[1]
        return StoredShards([shard[node["tensor"]] for shard in shards.values()])

    return json.loads(outline, object_hook=fill)


def _read(path: Path, checked: bool) -> tuple[str, dict[str, Tensor]]:
    try:
        tensors, metadata = read_tensors(path)
        version = int(metadata["format_version"])
    except (InputError, KeyError, ValueError):
        raise DamagedError(f"{path} is cut short or damaged.") from None
    require_version(version, FORMAT_VERSION, path)
    outline = metadata.get("state", "")
    if checked and metadata.get("checksum") != _checksum(outline, tensors):
        raise DamagedError(f"{path} is damaged: its checksum is wrong.")
    return outline, tensors


def _extract_tensors(node: Any, name: str, tensors: dict[str, Tensor]) -> Any:
    """Move the tensors of `node` into `tensors`. Returns `node` with their names in their place."""
    if isinstance(node, Tensor):
        tensors[name] = node.detach()
        ranks = {"shards": node.device_mesh.size()} if is_sharded(node) else {}  # type: ignore[attr-defined]
        return {"tensor": name} | ranks
    if isinstance(node, dict):
        return {
            key: _extract_tensors(value, f"{name}/{key}", tensors) for key, value in node.items()
        }
    if isinstance(node, list | tuple):
        return [_extract_tensors(value, f"{name}/{k}", tensors) for k, value in enumerate(node)]
    return node


def _checksum(outline: str, tensors: dict[str, Tensor]) -> str:
    total = zlib.crc32(outline.encode())
    for name in sorted(tensors):
        if tensors[name].numel():
            total = zlib.crc32(tensors[name].flatten().view(torch.uint8).numpy().data, total)
    return f"{total:08x}"
