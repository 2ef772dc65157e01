"""Builds the smaller model, and writes it as a Hugging Face folder."""

import re
import shutil
from collections.abc import Iterator
from itertools import compress
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig

from ..weights import raising_os_errors
from . import own as own_models
from .families import OWN
from .loading import load_whole, quietly
from .modeling_pruned import FEED_FORWARD_PARTS, PREFIX, part_names, pruned_class
from .older_keys import add_older_keys, pattern_of
from .placement import place_each
from .sizes import INNER_NAMES
from .supernet import Kept, PretrainedSupernet

_BY_LAYER = "layer_types", "no_rope_layers"  # config lists with an entry for each mixer
_OF_THE_FOLDER = "auto_map", "model_type", "architectures", "_name_or_path"
_OF_PRUNING = "sublayers", "sublayers_version", "sublayer_widths"


def letters(kept: Kept) -> str:
    """For a model whose mixers are all attention."""
    return "".join("sf"[slot % 2] for slot, stays in enumerate(kept) if stays)


def is_stock(model: Any) -> bool:
    return not hasattr(model.config, "sublayers") and model.config.model_type != OWN


def build_pruned(supernet: PretrainedSupernet, kept: Kept) -> Any:
    """A model of the kept sublayers, which must include an attention. It shares their weights.

    It has the stock class wherever that can hold them.
    """
    model = supernet.model
    if model.config.model_type == OWN:
        return own_models.build(supernet, kept)
    settings = _settings(supernet, kept)
    kind = getattr(transformers, type(model).__name__.removeprefix(PREFIX))
    if "sublayers" in settings:
        kind = pruned_class(kind.__name__)
    inside = f"{supernet.family.layers}."
    state = {name: t for name, t in model.state_dict().items() if not name.startswith(inside)}
    for name, source in model.all_tied_weights_keys.items():
        # Given under both names, older versions of transformers would leave them untied.
        if model.get_parameter(name) is model.get_parameter(source):
            del state[name]
    state |= {inside + name: tensor for name, tensor in _layer_weights(supernet, kept)}
    config = kind.config_class(**settings, architectures=[kind.__name__])
    # transformers would copy a GPU's weights to main memory, so it gets blanks, which take none.
    blanks = {name: torch.empty_like(tensor, device="cpu") for name, tensor in state.items()}
    pruned = load_whole(kind, config, blanks, "The pruned model", model.dtype)
    built = pruned.state_dict(keep_vars=True)
    for name, tensor in state.items():
        built[name].data = tensor
    if model.can_generate():
        pruned.generation_config = model.generation_config
    left = compress(supernet.sublayers, kept)
    return place_each(pruned, model.device, [own.matrices[0].weight.device for own in left])


def _settings(supernet: PretrainedSupernet, kept: Kept) -> dict[str, Any]:
    """The smaller model's config."""
    config = supernet.model.config
    pairs = list(zip(supernet.sublayers, kept, strict=True))
    left = [own for own, stays in pairs if stays]
    layers = [k for k, stays in enumerate(s for own, s in pairs if own.letter != "f") if stays]
    settings = {k: v for k, v in config.to_dict().items() if k not in _OF_THE_FOLDER + _OF_PRUNING}
    settings[config.attribute_map.get("num_hidden_layers", "num_hidden_layers")] = len(layers)
    settings |= {
        name: [settings[name][k] for k in layers] for name in _BY_LAYER if settings.get(name)
    }
    if "max_window_layers" in settings:
        settings["max_window_layers"] = sum(k < config.max_window_layers for k in layers)
    if "full_attn_idxs" in settings:
        kinds = settings["layer_types"]
        settings["full_attn_idxs"] = [k for k, kind in enumerate(kinds) if kind != "conv"]
        settings["block_auto_adjust_ff_dim"] = False  # The width below is the true one.
    inner = {own.width for own in left if own.letter == "f"}
    if inner:
        settings[next(filter(settings.__contains__, INNER_NAMES), INNER_NAMES[-1])] = max(inner)
    heads = {own.heads[0] for own in left if own.letter == "s"}
    uneven = len(inner) > 1 or heads != {config.num_attention_heads}
    string = "".join(own.letter for own in left)
    # A runtime that reads only the period would give these layers the wrong windows.
    is_aperiodic = (pattern := pattern_of(config)) and not pattern.period(settings["layer_types"])
    if uneven or is_aperiodic or not re.fullmatch("([sc]f)+", string):
        settings |= {"sublayers": string, "sublayers_version": 2 if uneven else 1}
    if uneven:
        settings["sublayer_widths"] = [own.width for own in left]
    return settings


def _layer_weights(supernet: PretrainedSupernet, kept: Kept) -> Iterator[tuple[str, Tensor]]:
    """The kept weights under `modeling_pruned`'s names, which for a stock model are the usual."""
    parts = part_names(supernet.layers[0])[1]
    source = -1  # the index that the last mixer so far has in the supernet's model
    layer = -1  # and the new one of the last that is kept
    behind = 0  # the feed-forwards since then
    for own, stays in zip(supernet.sublayers, kept, strict=True):
        source += own.letter != "f"
        if not stays:
            continue
        if own.letter != "f":
            layer, behind = layer + 1, 0
            names = [f"{layer}.{name}" for name in part_names(supernet.layers[source])[0]]
        elif layer >= 0 and behind == 0:
            names = [f"{layer}.{part}" for part in parts]
        else:
            place = f"0.before.{behind}" if layer < 0 else f"{layer}.after.{behind - 1}"
            names = [f"{place}.{part}" for part in FEED_FORWARD_PARTS[: len(parts)]]
        behind += own.letter == "f"
        for name, module in zip(names, own.parts, strict=True):
            for key, tensor in module.state_dict().items():
                if (
                    key.startswith("c_attn.")
                    and supernet.model.config.scale_attn_by_inverse_layer_idx
                ):
                    # Such a GPT-2 divides its scores by the layer's number, which has changed.
                    tensor = tensor.clone()
                    tensor[..., : tensor.shape[-1] // 3] *= (layer + 1) / (source + 1)
                yield f"{name}.{key}", tensor


def save_pruned(model: Any, tokenizer: Any, folder: Path) -> None:
    with raising_os_errors(folder), quietly():
        (own_models.save if model.config.model_type == OWN else _save_model)(model, folder)
        tokenizer.init_kwargs.pop("auto_map", None)  # The original's code does not come along.
        tokenizer.save_pretrained(folder)
    add_older_keys(folder / "config.json")
    for weights in folder.glob("*.safetensors"):  # They come private to their owner.
        shutil.copymode(folder / "config.json", weights)
    # transformers no longer writes SentencePiece's file, which other tools still read.
    if (pieces := Path(getattr(tokenizer, "vocab_file", None) or "")).name == "tokenizer.model":
        shutil.copyfile(pieces, folder / pieces.name)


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
