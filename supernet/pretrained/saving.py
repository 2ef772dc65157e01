"""Builds the smaller model, and writes it as a Hugging Face folder."""

import re
import shutil
from collections.abc import Iterator, Sequence
from itertools import compress, count
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig

from ...search_spaces.architecture import BlockSpec
from ..weights import raising_os_errors
from . import parsearch_models
from .families import PARSEARCH
from .loading import load_whole, quietly
from .modeling_pruned import (
    FEED_FORWARD_PARTS,
    FORMAT_VERSION,
    PREFIX,
    layers_of,
    part_names,
    pruned_class,
)
from .network import PretrainedNetwork
from .older_keys import add_older_keys, pattern_of
from .placement import place_each
from .sizes import INNER_NAMES

_BY_LAYER = "layer_types", "no_rope_layers"  # config lists with an entry for each mixer
_OF_THE_FOLDER = "auto_map", "model_type", "architectures", "_name_or_path"
_OF_PRUNING = "sublayers", "sublayers_version", "sublayer_widths"


def is_stock(model: Any) -> bool:
    return not hasattr(model.config, "sublayers") and model.config.model_type != PARSEARCH


def build_pruned(
    network: PretrainedNetwork, architecture: Sequence[BlockSpec]
) -> PretrainedNetwork:
    """The network without the slots that are `i` in `architecture`. An attention must stay.

    The others keep their sizes and share their weights. The model has the stock class if it can.
    """
    model, stays = network.model, [not spec.kind.skips for spec in architecture]
    if model.config.model_type == PARSEARCH:
        return PretrainedNetwork(parsearch_models.build(network, stays))
    settings = _pruned_config(network, stays)
    model_class = getattr(transformers, type(model).__name__.removeprefix(PREFIX))
    if "sublayers" in settings:
        model_class = pruned_class(model_class.__name__)
    config = model_class.config_class(**settings, architectures=[model_class.__name__])
    return assemble(network, stays, model_class, config, {})


def assemble(
    network: PretrainedNetwork,
    stays: Sequence[bool],
    model_class: Any,
    config: Any,
    added: dict[str, Tensor],
) -> PretrainedNetwork:
    """A model on the weights of the slots that stay, and those `added` to its list of layers."""
    model = network.model
    prefix = f"{network.family.layers}."
    state = {name: t for name, t in model.state_dict().items() if not name.startswith(prefix)}
    for name, source in model.all_tied_weights_keys.items():
        # Given under both names, older versions of transformers would leave them untied.
        if model.get_parameter(name) is model.get_parameter(source):
            del state[name]
    state |= {
        prefix + name: tensor for name, tensor in (*_layer_weights(network, stays), *added.items())
    }
    # transformers would copy a GPU's weights to main memory, so it gets blanks, which take none.
    blanks = {name: torch.empty_like(tensor, device="cpu") for name, tensor in state.items()}
    pruned = load_whole(model_class, config, blanks, "The pruned model", model.dtype)
    parameters = pruned.state_dict(keep_vars=True)
    for name, tensor in state.items():
        parameters[name].data = tensor
    if model.can_generate():
        pruned.generation_config = model.generation_config
    devices = [kept.matrices[0].weight.device for kept in compress(network.sublayers, stays)]
    return PretrainedNetwork(place_each(pruned, model.device, devices))


def config_settings(config: Any) -> dict[str, Any]:
    """The arguments from which to build another config like it."""
    return {k: v for k, v in config.to_dict().items() if k not in _OF_THE_FOLDER + _OF_PRUNING}


def _pruned_config(network: PretrainedNetwork, stays: Sequence[bool]) -> dict[str, Any]:
    config = network.model.config
    kept = list(compress(network.sublayers, stays))
    mixers_stay = compress(stays, (sublayer.letter != "f" for sublayer in network.sublayers))
    layers = list(compress(count(), mixers_stay))
    settings = config_settings(config)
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
    inner = {sublayer.width for sublayer in kept if sublayer.letter == "f"}
    if inner:
        settings[next(filter(settings.__contains__, INNER_NAMES), INNER_NAMES[-1])] = max(inner)
    heads = {sublayer.heads[0] for sublayer in kept if sublayer.letter == "s"}
    uneven = len(inner) > 1 or heads != {config.num_attention_heads}
    letters = "".join(sublayer.letter for sublayer in kept)
    # A runtime that reads only the period would give these layers the wrong windows.
    is_aperiodic = (pattern := pattern_of(config)) and not pattern.period(settings["layer_types"])
    if uneven or is_aperiodic or not re.fullmatch("([sc]f)+", letters):
        settings |= {"sublayers": letters, "sublayers_version": FORMAT_VERSION}
    if uneven:
        settings["sublayer_widths"] = [sublayer.width for sublayer in kept]
    return settings


def _layer_weights(
    network: PretrainedNetwork, stays: Sequence[bool]
) -> Iterator[tuple[str, Tensor]]:
    """The kept weights under `modeling_pruned`'s names, which for a stock model are the usual."""
    layers, config = layers_of(network.model), network.model.config
    parts = part_names(layers[0])[1]
    old_layer = new_layer = -1  # the index of the last mixer so far, and of the last that is kept
    feed_forwards = 0  # since that one
    for sublayer, is_kept in zip(network.sublayers, stays, strict=True):
        old_layer += sublayer.letter != "f"
        if not is_kept:
            continue
        if sublayer.letter != "f":
            new_layer, feed_forwards = new_layer + 1, 0
            names = [f"{new_layer}.{name}" for name in part_names(layers[old_layer])[0]]
        elif new_layer < 0:
            names = [f"0.before.{feed_forwards}.{part}" for part in FEED_FORWARD_PARTS]
        elif feed_forwards:
            names = [f"{new_layer}.after.{feed_forwards - 1}.{part}" for part in FEED_FORWARD_PARTS]
        else:
            names = [f"{new_layer}.{part}" for part in parts]
        feed_forwards += sublayer.letter == "f"
        for name, module in zip(names, sublayer.parts, strict=False):
            for key, tensor in module.state_dict().items():
                if key.startswith("c_attn.") and config.scale_attn_by_inverse_layer_idx:
                    # Such a GPT-2 divides its scores by the layer's number, which has changed.
                    tensor = tensor.clone()
                    tensor[..., : tensor.shape[-1] // 3] *= (new_layer + 1) / (old_layer + 1)
                yield f"{name}.{key}", tensor


def save_pruned(model: Any, tokenizer: Any, folder: Path) -> None:
    with raising_os_errors(folder), quietly():
        save = parsearch_models.save if model.config.model_type == PARSEARCH else _save_model
        save(model, folder)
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
    generation, model.generation_config = model.generation_config, GenerationConfig()
    try:
        model.save_pretrained(folder)
    finally:
        model.generation_config = generation
    generation.to_json_file(folder / "generation_config.json")
