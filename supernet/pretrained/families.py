"""The Hugging Face models that can be pruned, recognised by their config.json alone."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...search_spaces import InputError
from ...search_spaces.architecture import MAX_BLOCKS


@dataclass(frozen=True)
class Family:
    """The names of a model's parts. Those within a layer are in `modeling_pruned`."""

    layers: str
    head: tuple[str, ...]  # the modules from the last layer's output to the logits
    masked: bool = False  # a masked language model, not a causal one


_LIKE_LLAMA = "llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3", "gemma3_text", "phi3"
FAMILIES = {
    "gpt2": Family("transformer.h", ("transformer.ln_f", "lm_head")),
    **dict.fromkeys(_LIKE_LLAMA, Family("model.layers", ("model.norm", "lm_head"))),
    "lfm2": Family("model.layers", ("model.embedding_norm", "lm_head")),
    "bert": Family("bert.encoder.layer", ("cls",), masked=True),
    "roberta": Family("roberta.encoder.layer", ("lm_head",), masked=True),
}
_UNUSUAL = (
    "add_cross_attention",
    "final_logit_softcapping",
    "per_layer_config",
    "quantization_config",
    "use_bidirectional_attention",
)


def family_of(config: Any) -> Family:
    """For a transformers config, whether or not the model has been pruned."""
    return FAMILIES[config.model_type.removeprefix("pruned_")]


def read_foreign_config(path: Path) -> dict[str, Any]:
    """A JSON object that another library wrote."""
    try:
        content = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"Cannot read {path}: {error.strerror}.") from None
    except (ValueError, RecursionError):
        content = None
    if not isinstance(content, dict):
        raise InputError(f"{path} is not a model's config: it must hold a JSON object.")
    return content


def read_description(path: Path, name: str) -> tuple[Family, int]:
    """The family and the number of layers, from the config.json of the model `name`."""
    return describe_model(read_foreign_config(path), name)


def model_type(content: dict[str, Any]) -> str:
    """As transformers reads it: for a Mistral whose layers differ, it has another class."""
    kind = str(content.get("model_type"))
    return "ministral" if kind == "mistral" and "layer_types" in content else kind


def describe_model(content: dict[str, Any], name: str) -> tuple[Family, int]:
    if (kind := model_type(content)) not in FAMILIES:
        raise InputError(
            f"{name} is a model of the type '{kind}', which cannot be pruned. "
            f"The types that can are {', '.join(FAMILIES)}."
        )
    for unusual in _UNUSUAL:
        if content.get(unusual):
            raise InputError(f"{name} has {unusual}, and such a model cannot be pruned.")
    if FAMILIES[kind].masked and content.get("is_decoder"):
        raise InputError(
            f"{name} is a {kind} decoder. Only the masked language model can be pruned."
        )
    layers = content.get("num_hidden_layers", content.get("n_layer"))
    if not isinstance(layers, int) or layers < 1:
        raise InputError(f"The config.json of {name} does not say how many layers the model has.")
    if layers > MAX_BLOCKS // 2:
        raise InputError(f"{name} has {layers:,} layers, and the limit is {MAX_BLOCKS // 2}.")
    return FAMILIES[kind], layers


def read_sublayers(content: dict[str, Any], layers: int, name: str) -> dict[str, Any]:
    """The keys that `modeling_pruned` adds to a config, checked."""
    letters, version = content.get("sublayers"), content.get("sublayers_version")
    widths = content.get("sublayer_widths", [])
    if not (
        isinstance(letters, str)
        and len(letters) <= MAX_BLOCKS
        and isinstance(version, int)
        and isinstance(widths, list)
        and len(widths) in (0, len(letters))
        and all(isinstance(width, int) and width > 0 for width in widths)
        and re.fullmatch(f"f*([sc]f*){{{layers}}}", letters)
    ):
        raise InputError(f"The config.json of {name} is damaged: its sublayers do not fit it.")
    found = {"sublayers": letters, "sublayers_version": version}
    return found | ({"sublayer_widths": widths} if widths else {})
