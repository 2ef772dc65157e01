"""The Hugging Face models that can be pruned, recognised by their config.json alone."""

import json
import re
from dataclasses import dataclass, replace
from inspect import signature
from pathlib import Path
from typing import Any

from ...search_spaces import InputError
from ...search_spaces.architecture import MAX_BLOCKS
from .older_keys import FULL, SLIDING


@dataclass(frozen=True)
class Family:
    """The names of a model's parts. Those within a layer are in `modeling_pruned`."""

    layers: str
    head: tuple[str, ...]  # the modules from the last layer's output to the logits
    masked: bool = False  # an encoder: as a language model, it is a masked one
    task: str | None = None  # what it does in place of that: a key of TASK_CLASSES

    @property
    def auto_class(self) -> str:
        language_model = "ForMaskedLM" if self.masked else "ForCausalLM"
        return "AutoModel" + (TASK_CLASSES[self.task] if self.task else language_model)

    def for_task(self, task: str | None) -> "Family":
        """An embedder is the bare base model, whose names lack the prefix."""
        layers = self.layers.partition(".")[2] if task == "embed" else self.layers
        return replace(self, layers=layers, task=task)


TASK_CLASSES = {
    "classify": "ForSequenceClassification",
    "tag": "ForTokenClassification",
    "span": "ForQuestionAnswering",
    "embed": "",
}
_DISTILBERT_HEAD = "vocab_transform", "activation", "vocab_layer_norm", "vocab_projector"
_LIKE_LLAMA = "llama", "mistral", "ministral", "qwen2", "qwen3", "smollm3", "gemma3_text", "phi3"
FAMILIES = {
    "gpt2": Family("transformer.h", ("transformer.ln_f", "lm_head")),
    **dict.fromkeys(_LIKE_LLAMA, Family("model.layers", ("model.norm", "lm_head"))),
    "lfm2": Family("model.layers", ("model.embedding_norm", "lm_head")),
    "bert": Family("bert.encoder.layer", ("cls",), masked=True),
    "roberta": Family("roberta.encoder.layer", ("lm_head",), masked=True),
    "xlm-roberta": Family("roberta.encoder.layer", ("lm_head",), masked=True),
    "distilbert": Family("distilbert.transformer.layer", _DISTILBERT_HEAD, masked=True),
    "mpnet": Family("mpnet.encoder.layer", ("lm_head",), masked=True),
    "modernbert": Family("model.layers", ("model.final_norm", "head", "decoder"), masked=True),
}
_UNUSUAL = (
    "add_cross_attention",
    "final_logit_softcapping",
    "per_layer_config",
    "quantization_config",
    "use_bidirectional_attention",
)
PARSEARCH = "parsearch"  # the type of an exported run that no stock class holds
WITH_SINKS = "granite_swa"  # the type of a Llama that has got sliding windows
WINDOWS_VERSION = 1  # in the config of every model that has got them
_KNOWN = FAMILIES | {PARSEARCH: Family("blocks", (), masked=True), WITH_SINKS: FAMILIES["llama"]}


def family_of(config: Any) -> Family:
    """The family of a transformers config, whether or not the model has been pruned."""
    family = _KNOWN[config.model_type.removeprefix("pruned_")]
    [name] = config.architectures or [""]
    return family.for_task(_task_of(name, name.endswith("Model")) if family.masked else None)


def _task_of(class_name: str, embeds: bool) -> str | None:
    named = (task for task, end in TASK_CLASSES.items() if end and class_name.endswith(end))
    return next(named, "embed" if embeds else None)


def longest_input(config: Any) -> int:
    """The most tokens in a row. RoBERTa and MPNet start their positions after the padding id."""
    kind = config.model_type
    if kind.endswith("roberta"):
        return config.max_position_embeddings - config.pad_token_id - 1
    return config.max_position_embeddings - (2 if kind.endswith("mpnet") else 0)


def has_windows(config: Any) -> bool:
    """Whether parsearch has given the model sliding windows."""
    return hasattr(config, "windows_version")


def layer_windows(config: Any) -> list[int | None]:
    """For each layer of a decoder, the window that `layer_types` gives it, if any."""
    kinds = getattr(config, "layer_types", None) or [FULL] * config.num_hidden_layers
    return [config.sliding_window if kind == SLIDING else None for kind in kinds]


def own_window(config: Any) -> int | None:
    """The window that some of a decoder's layers have, as in Gemma 3."""
    return next(filter(None, layer_windows(config)), None)


def takes_token_types(config: Any) -> bool:
    return getattr(config, "type_vocab_size", 0) > 1


def cache_argument(model: Any) -> str:
    """The name of the KV cache's argument. transformers would silently ignore a wrong one."""
    return "cache" if "cache" in signature(model.forward).parameters else "past_key_values"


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


def model_type(content: dict[str, Any]) -> str:
    """The type as transformers reads it: a Mistral whose layers differ is a Ministral."""
    kind = str(content.get("model_type"))
    return "ministral" if kind == "mistral" and "layer_types" in content else kind


def describe_model(content: dict[str, Any], name: str, embeds: bool = False) -> tuple[Family, int]:
    """The family and the number of layers. `embeds` if it comes with a pooling."""
    kind, classes = model_type(content), content.get("architectures")
    task = _task_of(str(classes[0]) if isinstance(classes, list) and classes else "", embeds)
    if content.get("windows_version", WINDOWS_VERSION) != WINDOWS_VERSION:
        raise InputError(f"The windows of {name} have a newer format. Upgrade parsearch.")
    is_ours = kind == PARSEARCH and task in ("classify", "span")
    is_ours |= kind == WITH_SINKS and "windows_version" in content
    if kind not in FAMILIES and not is_ours:
        raise InputError(
            f"{name} is a model of the type '{kind}', which cannot be pruned. "
            f"The types that can are {', '.join(FAMILIES)}."
        )
    for unusual in _UNUSUAL:
        if content.get(unusual):
            raise InputError(f"{name} has {unusual}, and such a model cannot be pruned.")
    if _KNOWN[kind].masked and content.get("is_decoder"):
        raise InputError(f"{name} is a {kind} decoder. Only the encoder can be pruned.")
    layers = content.get("num_hidden_layers", content.get("n_layer", content.get("n_layers")))
    if not isinstance(layers, int) or layers < 1:
        raise InputError(f"The config.json of {name} does not say how many layers the model has.")
    if layers > MAX_BLOCKS // 2:
        raise InputError(f"{name} has {layers:,} layers, and the limit is {MAX_BLOCKS // 2}.")
    if task and not _KNOWN[kind].masked:
        raise InputError(
            f"{name} is a decoder with the head of a task. Only encoders may have one."
        )
    return _KNOWN[kind].for_task(task), layers // 2 if kind == PARSEARCH else layers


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
    keys = {"sublayers": letters, "sublayers_version": version}
    return keys | ({"sublayer_widths": widths} if widths else {})
