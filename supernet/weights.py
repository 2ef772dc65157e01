"""Saves and loads a network as one safetensors file, and copies in pretrained weights."""

import os
import re
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from ..search_spaces import Architecture, Block, InputError
from .config import ModelConfig
from .network import Model, Network

FORMAT_VERSION = 1


def write_network(network: Network, path: Path, **description: str) -> None:
    """Weights that several blocks share are stored once, under their first name."""
    metadata = {
        "format_version": str(FORMAT_VERSION),
        "config": network.config.model_dump_json(),
        "vocabulary": str(network.vocabulary),
    }
    tensors = {name: p.detach().cpu().contiguous() for name, p in network.named_parameters()}
    write_tensors(tensors, path, metadata | description)


def write_tensors(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    path.touch()
    usual = path.stat().st_mode  # safetensors makes its files private to their owner.
    with raising_os_errors(path):
        save_file(tensors, path, metadata)
    path.chmod(usual)


@contextmanager
def raising_os_errors(path: Path) -> Iterator[None]:
    """safetensors and tokenizers report a full disk only as text, in a Rust message."""
    try:
        yield
    except Exception as error:
        if number := re.search(r"\(os error (\d+)\)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(path)) from None
        raise


def read_tensors(path: Path) -> tuple[dict[str, Tensor], dict[str, str]]:
    try:
        with safe_open(path, "pt") as file:
            names = file.keys()
            return {name: file.get_tensor(name) for name in names}, file.metadata() or {}
    except (SafetensorError, OSError) as error:
        raise InputError(f"{path} is not a whole safetensors file: {error}.") from None


def read_model(path: Path) -> Model:
    tensors, metadata = read_tensors(path)
    try:
        version, vocabulary = int(metadata["format_version"]), int(metadata["vocabulary"])
        architecture, config = metadata["architecture"], metadata["config"]
    except (KeyError, ValueError):
        raise InputError(f"{path} is not a parsearch model. Try 'parsearch import'.") from None
    if version > FORMAT_VERSION:
        raise InputError(f"{path} has the newer format version {version}. Upgrade parsearch.")
    return assemble(architecture, ModelConfig.model_validate_json(config), vocabulary, tensors)


def assemble(
    architecture: str, config: ModelConfig, vocabulary: int, tensors: dict[str, Tensor]
) -> Model:
    """The model with exactly these weights: none is left over, and none stays random."""
    with torch.device("meta"):
        wanted = {n: p.shape for n, p in Model(architecture, config, vocabulary).named_parameters()}
    for name in sorted(wanted.keys() | tensors.keys()):
        needed = wanted.get(name)
        stored = tensors[name].shape if name in tensors else None
        if needed != stored:
            raise InputError(
                f"The weights do not fit {architecture}: for {name} it needs "
                f"{list(needed or []) or 'nothing'} and finds {list(stored or []) or 'nothing'}."
            )
    model = Model(architecture, config, vocabulary)
    model.load_state_dict(tensors, strict=False)  # A block's buffers come from its constructor.
    return model.eval()


def body_weights(
    architecture: Architecture, config: ModelConfig, stored: Mapping[str, Tensor]
) -> dict[str, Tensor]:
    """All weights but the head's, shared ones under each of their names, and any pooler.

    A decoder keeps its language-model head too.
    """
    with torch.device("meta"):
        model = Model(architecture, config, config.vocabulary or 1)
    firsts = {weight: name for name, weight in model.named_parameters()}
    body = {name: tensor for name, tensor in stored.items() if name.startswith("head.pooler.")}
    for name, weight in model.named_parameters(remove_duplicate=False):
        if name.startswith("head." if config.encoder else "head.output."):
            continue
        if (tensor := stored.get(firsts[weight])) is None or tensor.shape != weight.shape:
            stored_shape = "nothing" if tensor is None else list(tensor.shape)
            raise InputError(
                f"The pretrained weights do not fit their config: for {name} it needs "
                f"{list(weight.shape)} and finds {stored_shape}."
            )
        body[name] = tensor
    return body


@torch.no_grad()
def inherit(
    network: Network, sources: Iterable[tuple[Block, int]], weights: Mapping[str, Tensor]
) -> None:
    """Copy pretrained `weights` into the network.

    `sources` pairs each block with the index of the pretrained one that it starts from.
    What the pretrained model has no weights for, such as the new head, stays as it is.
    """
    wanted = [(n, p) for n, p in network.named_parameters() if not n.startswith("blocks.")]
    wanted += [
        named for block, k in sources for named in block.named_parameters(prefix=f"blocks.{k}")
    ]
    for name, weight in wanted:
        if name in weights:
            weight.copy_(weights[name])
