"""Imports the state dict of a Transformer-XL, the authors' or NVIDIA's.

Dai et al., "Transformer-XL: Attentive Language Models Beyond a Fixed-Length Context", 2019,
arXiv:1901.02860.
"""

import pickle
import re
from argparse import Namespace
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
import yaml
from torch import Tensor

from ...search_spaces import InputError
from ..config import ModelConfig
from ..network import Model
from ..weights import assemble, read_tensors

_BLOCK_NAMES = {
    "dec_attn.qkv_net": "qkv",
    "dec_attn.r_net": "distance",
    "dec_attn.o_net": "out",
    "dec_attn.layer_norm": "norm",
    "pos_ff.CoreNet.0": "expand",
    "pos_ff.CoreNet.3": "contract",
    "pos_ff.layer_norm": "norm",
}
_RENAMED = {
    r"^module\.": "",
    r"^crit\.out_layers_biases\.(\d+)$": r"crit.out_layers.\1.bias",
    r"^crit\.out_layers_weights\.(\d+)$": r"crit.out_layers.\1.weight",
    r"^crit\.out_projs\.(?:params\.)?(\d+)$": r"crit.out_projs.\1",
}


class Checkpoint(NamedTuple):
    state: dict[str, Tensor]
    settings: dict[str, Any]  # by the authors' names; empty if the file has weights alone
    words: list[str] | None = None


class _Record:
    """Stands in for an object in a checkpoint. It holds that object's fields and runs nothing."""


def read_checkpoint(path: Path) -> Checkpoint:
    if not path.is_file():
        raise InputError(f"There is no checkpoint file {path}.")
    with path.open("rb") as file:
        is_safetensors = file.read(9)[8:] == b"{"
    if is_safetensors or path.suffix == ".safetensors":
        state, metadata = read_tensors(path)
        try:
            return Checkpoint(state, dict(yaml.safe_load(metadata.get("config", "{}"))))
        except (yaml.YAMLError, TypeError, ValueError):
            raise InputError(f"The 'config' metadata of {path} is not a JSON object.") from None
    stand_ins: list[Any] = [Namespace, Counter, (_Record, "utils.vocabulary.Vocab")]
    try:
        with torch.serialization.safe_globals(stand_ins):
            content = torch.load(path, "cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, LookupError, ValueError, OSError):
        raise InputError(
            f"{path} is damaged, or holds more than weights, and reading a pickled model could "
            "run its code. If you trust it, load it with the code that made it, and save "
            "model.state_dict() with torch.save or safetensors."
        ) from None
    if not isinstance(content, dict):
        raise InputError(f"{path} holds a {type(content).__name__}, not a state dict.")
    words = getattr(content.get("vocab"), "idx2sym", None)
    return Checkpoint(content.get("model_state", content), content.get("model_config", {}), words)


def convert(
    checkpoint: Checkpoint, overrides: dict[str, Any], cutoffs: Sequence[int] = ()
) -> Model:
    """Sizes come from the tensors. `cutoffs` serve only if the file does not tell its own."""
    state = {}
    for name, tensor in checkpoint.state.items():
        for pattern, replacement in _RENAMED.items():
            name = re.sub(pattern, replacement, str(name))
        state[name] = tensor
    for constant in ("pos_emb.inv_freq", "tokens", "nll"):
        state.pop(constant, None)
    try:
        weights, inferred = _convert_vocabulary(state, checkpoint.settings.get("cutoffs", cutoffs))
        layers = 0
        while f"layers.{layers}.dec_attn.qkv_net.weight" in state:
            weights |= _convert_layer(state, layers)
            layers += 1
        weights["positions.content_bias"] = state.pop("r_w_bias")
        weights["positions.position_bias"] = state.pop("r_r_bias")
        inferred["n_heads"], inferred["d_head"] = weights["positions.content_bias"].shape
        inferred["d_inner"], inferred["d_model"] = weights["blocks.1.expand.weight"].shape
    except KeyError as missing:
        raise InputError(f"This is not a Transformer-XL state dict: it lacks {missing}.") from None
    except InputError:
        raise
    except (ValueError, TypeError, AttributeError, IndexError, RuntimeError) as error:
        raise InputError(f"This is not a Transformer-XL state dict: {error}.") from None
    if state:
        raise InputError(f"The checkpoint has weights that would be lost: {', '.join(state)}.")
    settings = checkpoint.settings
    inferred |= {
        "norm": "pre" if settings.get("pre_lnorm") else "post",
        "dropout": settings.get("dropout", 0.0),
        "attention_dropout": settings.get("dropatt", 0.0),
        "final_norm": False,
        "positions": "relative",
        "activation": "relu",
    }
    vocabulary = len(weights["head.bias"])
    config = ModelConfig.model_validate(inferred | overrides | {"vocabulary": vocabulary})
    return assemble(f"(sf)x{layers}", config, vocabulary, weights)


def _convert_layer(state: dict[str, Tensor], layer: int) -> dict[str, Tensor]:
    """Take one layer's weights from `state`. It becomes two blocks, `s` and `f`."""
    weights = {}
    for theirs, ours in _BLOCK_NAMES.items():
        block = 2 * layer + 1 if theirs.startswith("pos_ff") else 2 * layer
        for part in ("weight", "bias"):
            name = f"layers.{layer}.{theirs}.{part}"
            if name in state:
                weights[f"blocks.{block}.{ours}.{part}"] = state.pop(name)
    return weights


def _convert_vocabulary(
    state: dict[str, Tensor], cutoffs: Sequence[int]
) -> tuple[dict[str, Tensor], dict[str, Any]]:
    """Take the embedding's and the head's weights from `state`, with the settings they imply."""

    def take(pattern: str) -> dict[int, Tensor]:
        matches = (re.fullmatch(pattern, name) for name in list(state))
        return dict(sorted((int(match[1]), state.pop(match[0])) for match in matches if match))

    d_embed = state["word_emb.emb_layers.0.weight"].shape[1]
    tables = take(r"word_emb.emb_layers.(\d+).weight")
    projections = take(r"word_emb.emb_projs.(\d+)")
    outputs = take(r"crit.out_layers.(\d+).weight")
    biases = take(r"crit.out_layers.(\d+).bias")
    output_projections = take(r"crit.out_projs.(\d+)")
    if not biases:
        raise KeyError("crit.out_layers.0.bias")

    tied = all(torch.equal(output, tables[k]) for k, output in outputs.items())
    weights = {"head.bias": torch.cat(list(biases.values()))}
    weights |= {f"embedding.tables.{k}": table for k, table in tables.items()}
    weights |= {f"embedding.projections.{k}": matrix for k, matrix in projections.items()}
    if not tied:
        weights |= {f"head.tables.{k}": output for k, output in outputs.items()}
    tails = len(state.get("crit.cluster_bias", []))
    if tails:
        # Their first tail takes the last gate.
        weights["head.gates.weight"] = state.pop("crit.cluster_weight").flip(0)
        weights["head.gates.bias"] = state.pop("crit.cluster_bias").flip(0)

    # NVIDIA leaves tied projections out of the file; the authors store copies.
    shared = [projections[min(k, len(projections) - 1)] for k in range(tails + 1) if projections]
    head_projections = [output_projections.get(k, matrix) for k, matrix in enumerate(shared)]
    tied_projections = all(map(torch.equal, head_projections[1:], shared[1:]))
    for k, matrix in enumerate(head_projections[:1] if tied_projections else head_projections):
        weights[f"head.projections.{k}"] = matrix

    if len(tables) > 1 or not tails:
        cutoffs = torch.tensor([len(table) for table in tables.values()]).cumsum(0)[:-1].tolist()
    if len(cutoffs) != tails:
        raise InputError(
            f"The checkpoint has {tails} adaptive-softmax tails and does not say where they "
            "begin. Give them, as in --set model.cutoffs=[20000,40000,200000]."
        )
    return weights, {
        "d_embed": d_embed,
        "cutoffs": cutoffs,
        "div_val": d_embed // tables[1].shape[1] if len(tables) > 1 else 1,
        "tie_embeddings": tied,
        "tie_projections": tied_projections,
    }
