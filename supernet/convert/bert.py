"""A Hugging Face BERT, both ways: its config and its weights."""

import re
from pathlib import Path
from typing import Any

import torch
from pydantic import ValidationError
from torch import Tensor

from ...search_spaces import Architecture, InputError, interleaved
from ...search_spaces.architecture import BlockSpec
from ..config import ModelConfig
from ..pretrained.families import read_foreign_config, read_sublayers

# Ours, then transformers' name and default.
_SETTINGS = {
    "vocabulary": ("vocab_size", 30522),
    "d_model": ("hidden_size", 768),
    "n_heads": ("num_attention_heads", 12),
    "d_inner": ("intermediate_size", 3072),
    "activation": ("hidden_act", "gelu"),
    "dropout": ("hidden_dropout_prob", 0.1),
    "attention_dropout": ("attention_probs_dropout_prob", 0.1),
    "max_length": ("max_position_embeddings", 512),
    "segments": ("type_vocab_size", 2),
    "init_std": ("initializer_range", 0.02),
    "norm_eps": ("layer_norm_eps", 1e-12),
    "tie_embeddings": ("tie_word_embeddings", True),
}
# The embeddings and the head: transformers' name, then ours.
_ENDS = {
    "embeddings.word_embeddings.weight": "embedding.tables.0",
    "embeddings.position_embeddings.weight": "embedding.places",
    "embeddings.token_type_embeddings.weight": "embedding.segments",
    "embeddings.LayerNorm": "embedding.norm",
    "pooler.dense": "head.pooler",
    "cls.predictions.transform.dense": "head.transform.0",
    "cls.predictions.transform.LayerNorm": "head.transform.2",
    "cls.predictions.decoder.weight": "head.tables.0",
    "cls.predictions.decoder.bias": "head.bias",
    "cls.predictions.bias": "head.bias",
}
# A layer's parts: whether they go to its attention (0) or its feed-forward (1), and as what.
_PARTS = {
    "attention.self.query": (0, "query"),
    "attention.self.key": (0, "key"),
    "attention.self.value": (0, "value"),
    "attention.output.dense": (0, "out"),
    "attention.output.LayerNorm": (0, "norm"),
    "intermediate.dense": (1, "expand"),
    "output.dense": (1, "contract"),
    "output.LayerNorm": (1, "norm"),
}


def read_config(path: Path, name: str) -> tuple[Architecture, ModelConfig]:
    """The architecture and the settings in the config.json of the model `name`."""
    content = read_foreign_config(path)
    kind = content.get("model_type")
    if kind not in ("bert", "pruned_bert"):
        raise InputError(f"{name} is a model of the type '{kind}'. Only 'bert' can be read here.")
    usual = {
        "is_decoder": False,
        "position_embedding_type": "absolute",
        "quantization_config": None,
    }
    for key, value in usual.items():
        if (content.get(key) or value) != value:
            raise InputError(f"{name} has {key}={content[key]}, which cannot be imported.")
    settings = {ours: content.get(*theirs) for ours, theirs in _SETTINGS.items()}
    try:
        config = ModelConfig(encoder=True, norm="post", positions="learned", **settings)
    except ValidationError as error:
        first = error.errors()[0]
        key = "".join(f"{_SETTINGS[str(part)][0]}: " for part in first["loc"][:1])
        raise InputError(f"{path}: {key}{first['msg']}.") from None
    if not isinstance(layers := content.get("num_hidden_layers", 12), int):
        raise InputError(f"{path} does not say how many layers the model has.")
    if kind == "bert":
        return interleaved(layers), config
    left = read_sublayers(content, layers, name)
    blocks = [BlockSpec(letter) for letter in left["sublayers"]]
    for k, width in enumerate(left.get("sublayer_widths", ())):
        if blocks[k].letter == "f" and width != config.inner_width:
            blocks[k] = BlockSpec("f", (("inner", width),))
        elif blocks[k].letter == "s" and width != config.d_model:
            blocks[k] = BlockSpec("s", (("heads", config.n_heads * width // config.d_model),))
    return Architecture(blocks), config


def read_labels(path: Path) -> tuple[str, ...] | None:
    """A sequence classifier's labels, from its config.json. A regression has one.

    None for another kind of model, such as a tagger, whose head has the same name.
    """
    content = read_foreign_config(path)
    if (kinds := content.get("architectures")) and "SequenceClassification" not in str(kinds):
        return None
    if not isinstance(names := content.get("id2label"), dict):
        return ()
    return tuple(str(names.get(str(number), f"LABEL_{number}")) for number in range(len(names)))


def rename(
    state: dict[str, Tensor], architecture: Architecture, config: ModelConfig
) -> dict[str, Tensor]:
    """The weights of the encoder, and of any pooler and masked-LM head, under our names."""
    starts = [k for k, spec in enumerate(architecture) if spec.letter == "s"]  # of the layers
    ours = {}
    for name, tensor in sorted(state.items()):
        name = name.removeprefix("bert.").replace(".gamma", ".weight").replace(".beta", ".bias")
        part, _, leaf = name.rpartition(".")
        layer = re.fullmatch(r"encoder\.layer\.(\d+)\.(.+)", part)
        if layer and int(layer[1]) < len(starts) and (place := _place(layer[2], starts[0])):
            offset, our_part = place
            ours[f"blocks.{starts[int(layer[1])] + offset}.{our_part}.{leaf}"] = tensor.float()
        elif name in _ENDS or part in _ENDS:
            ours[_ENDS.get(name) or f"{_ENDS[part]}.{leaf}"] = tensor.float()
    for name in [name for name in ours if ".query." in name]:
        thirds = [name.replace("query", third) for third in ("query", "key", "value")]
        if all(third in ours and ours[third].shape == ours[name].shape for third in thirds):
            ours[name.replace("query", "qkv")] = torch.cat([ours.pop(third) for third in thirds])
    if config.tie_embeddings:
        ours.pop("head.tables.0", None)
    return ours


def _place(part: str, leading: int) -> tuple[int, str] | None:
    """A part's block offset and name. A pruned model may begin with `leading` feed-forwards."""
    if not (extra := re.fullmatch(r"(before|after)\.(\d+)\.(first|second)(\..+)", part)):
        return _PARTS.get(part)
    place = _PARTS.get(("intermediate" if extra[3] == "first" else "output") + extra[4])
    return place and (int(extra[2]) + (2 if extra[1] == "after" else -leading), place[1])


def unnamed_labels(count: int) -> tuple[str, ...]:
    """What transformers calls labels that were given no names."""
    return tuple(f"LABEL_{number}" for number in range(count))


def write_config(config: ModelConfig) -> dict[str, Any]:
    """The settings under transformers' names, without the number of layers."""
    explicit = config.model_copy(update={"d_inner": config.inner_width})
    values = {theirs: getattr(explicit, ours) for ours, (theirs, _) in _SETTINGS.items()}
    return {key: value for key, value in values.items() if value is not None}


def to_transformers_names(state: dict[str, Tensor], config: ModelConfig) -> dict[str, Tensor]:
    """The weights under transformers' names, those of a fine-tuned head included."""
    ends = {ours: theirs for theirs, ours in _ENDS.items()}
    ends["head.output"] = "classifier" if config.head == "label" else "qa_outputs"
    parts = {ours: theirs for theirs, ours in _PARTS.items()}
    renamed = {}
    for name, tensor in state.items():
        part, _, leaf = name.rpartition(".")
        if block := re.fullmatch(r"blocks\.(\d+)\.(\w+)", part):
            layer, offset = divmod(int(block[1]), 2)
            names = ["query", "key", "value"] if block[2] == "qkv" else [block[2]]
            for our_part, piece in zip(names, tensor.chunk(len(names)), strict=True):
                renamed[f"bert.encoder.layer.{layer}.{parts[offset, our_part]}.{leaf}"] = piece
        else:
            theirs = ends.get(name) or f"{ends[part]}.{leaf}"
            prefix = "bert." if theirs.startswith(("embeddings", "pooler")) else ""
            renamed[prefix + theirs] = tensor
    if "head.tables.0" in state:  # Untied, the output layer has a bias of its own.
        renamed["cls.predictions.decoder.bias"] = state["head.bias"]
    return renamed
