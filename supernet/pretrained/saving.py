"""Builds the smaller model, and writes it as a Hugging Face folder."""

import os
import re
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from torch import Tensor
from transformers import GenerationConfig

from . import modeling_pruned
from .loading import auto_class, load_whole, quietly
from .modeling_pruned import feed_forward_parts, pruned_class
from .supernet import Kept, PretrainedSupernet

_BY_LAYER = "layer_types", "no_rope_layers"  # config lists with an entry for each attention
_CODE = Path(modeling_pruned.__file__)


def letters(kept: Kept) -> str:
    return "".join("sf"[slot % 2] for slot, stays in enumerate(kept) if stays)


def is_stock(kept: Kept) -> bool:
    """Whether the model's own class can hold what is left: it still alternates `s` and `f`."""
    return not letters(kept).replace("sf", "")


def build_pruned(supernet: PretrainedSupernet, kept: Kept) -> Any:
    """A model of the kept sublayers, which must include an attention. It may share weights."""
    model = supernet.model
    attention = [k for k, stays in enumerate(kept[::2]) if stays]
    settings = model.config.to_dict()
    for name in "auto_map", "model_type", "architectures", "_name_or_path":
        settings.pop(name, None)
    depth = model.config.attribute_map.get("num_hidden_layers", "num_hidden_layers")
    settings[depth] = len(attention)
    settings |= {
        name: [settings[name][k] for k in attention] for name in _BY_LAYER if settings.get(name)
    }
    kind = type(model)
    if not is_stock(kept):
        kind = pruned_class(kind.__name__)
        classes = {"AutoConfig": kind.config_class, auto_class(supernet.family).__name__: kind}
        settings |= {
            "sublayers": letters(kept),
            "sublayers_version": modeling_pruned.FORMAT_VERSION,
            "auto_map": {auto: f"{_CODE.stem}.{own.__name__}" for auto, own in classes.items()},
        }
    inside = f"{supernet.family.layers}."
    state = {name: t for name, t in model.state_dict().items() if not name.startswith(inside)}
    for name, source in model.all_tied_weights_keys.items():
        # Given under both names, older versions of transformers would leave them untied.
        if model.get_parameter(name) is model.get_parameter(source):
            del state[name]
    state |= {inside + name: tensor for name, tensor in _layer_weights(supernet, kept)}
    config = kind.config_class(**settings)
    pruned = load_whole(kind, config, state, "The pruned model", model.dtype)
    if model.can_generate():
        pruned.generation_config = model.generation_config
    return pruned.to(model.device)


def _layer_weights(supernet: PretrainedSupernet, kept: Kept) -> Iterator[tuple[str, Tensor]]:
    """The kept weights under `modeling_pruned`'s names, which for a stock model are the usual."""
    family = supernet.family
    parts = feed_forward_parts(supernet.layers[0])
    layer = -1  # the new index of the last attention so far
    behind = 0  # the feed-forwards since then
    for slot in (slot for slot, stays in enumerate(kept) if stays):
        if slot % 2 == 0:
            layer, behind = layer + 1, 0
            names = [
                f"{layer}.{name}" for name in (family.attention_norm, family.attention) if name
            ]
        elif layer >= 0 and behind == 0:
            names = [f"{layer}.{part}" for part in parts]
        else:
            place = f"0.before.{behind}" if layer < 0 else f"{layer}.after.{behind - 1}"
            names = [f"{place}.first", f"{place}.second"]
        behind += slot % 2
        for name, module in zip(names, supernet.modules(slot), strict=True):
            for key, tensor in module.state_dict().items():
                if (
                    key.startswith("c_attn.")
                    and supernet.model.config.scale_attn_by_inverse_layer_idx
                ):
                    # Such a GPT-2 divides its scores by the layer's number, which has changed.
                    tensor = tensor.clone()
                    tensor[..., : tensor.shape[-1] // 3] *= (layer + 1) / (slot // 2 + 1)
                yield f"{name}.{key}", tensor


def save_pruned(model: Any, tokenizer: Any, folder: Path) -> None:
    try:
        with quietly():
            _save_model(model, folder)
            tokenizer.init_kwargs.pop("auto_map", None)  # The original's code does not come along.
            tokenizer.save_pretrained(folder)
    except Exception as error:
        # safetensors and tokenizers give the OS error only as text in a Rust message.
        if number := re.search(r"os error (\d+)", str(error)):
            raise OSError(int(number[1]), os.strerror(int(number[1])), str(folder)) from None
        raise
    for weights in folder.glob("*.safetensors"):  # They come private to their owner.
        shutil.copymode(folder / "config.json", weights)
    if hasattr(model.config, "sublayers"):
        shutil.copyfile(_CODE, folder / _CODE.name)


def _save_model(model: Any, folder: Path) -> None:
    """transformers refuses to save some generation settings, such as an unused temperature."""
    if not model.can_generate():
        model.save_pretrained(folder)
        return
    own, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = own
    own.to_json_file(folder / "generation_config.json")
