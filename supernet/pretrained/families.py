"""The Hugging Face models that can be pruned, recognised by their config.json alone."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from ...search_spaces import InputError
from ...search_spaces.architecture import MAX_BLOCKS


@dataclass(frozen=True)
class Family:
    """The names of a model's parts. Those of a layer's feed-forward are in `modeling_pruned`."""

    layers: str
    attention: str  # within a layer
    attention_norm: str | None  # None where the attention has its own norm and residual
    head: tuple[str, ...]  # the modules from the last layer's output to the logits
    masked: bool = False  # a masked language model, not a causal one


_LLAMA = Family("model.layers", "self_attn", "input_layernorm", ("model.norm", "lm_head"))
FAMILIES = {
    "gpt2": Family("transformer.h", "attn", "ln_1", ("transformer.ln_f", "lm_head")),
    **dict.fromkeys(["llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3"], _LLAMA),
    "bert": Family("bert.encoder.layer", "attention", None, ("cls",), masked=True),
    "roberta": Family("roberta.encoder.layer", "attention", None, ("lm_head",), masked=True),
}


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
    for unusual in "add_cross_attention", "quantization_config", "per_layer_config":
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
