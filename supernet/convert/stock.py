"""Models that one of transformers' own classes computes: Llama, Qwen3, LFM2, Qwen3.5 and BERT."""

from typing import Any, NamedTuple

import torch

from ...search_spaces import interleaved
from ..network import Model
from . import bert
from .decoders import Decoder, Weights, of_model, with_zero_gates
from .layers import Sizes, sizes, unusual_settings


class Converted(NamedTuple):
    model_type: str
    settings: dict[str, Any]  # of its config
    weights: Weights


_LAYER_TYPES = {"s": "full_attention", "c": "conv", "d": "linear_attention"}
# From GGUF's names of the weights to those of each class.
_LLAMA = {
    "output_norm": "model.norm",
    "token_embd": "model.embed_tokens",
    "output": "lm_head",
    "attn_norm": "input_layernorm",
    "attn_output": "self_attn.o_proj",
    "ffn_norm": "post_attention_layernorm",
    **{f"attn_{part}": f"self_attn.{part}_proj" for part in "qkv"},
    **{f"attn_{part}_norm": f"self_attn.{part}_norm" for part in "qk"},
    **{f"ffn_{part}": f"mlp.{part}_proj" for part in ("gate", "up", "down")},
}
_LFM2 = _LLAMA | {
    "output_norm": "model.embedding_norm",
    "attn_norm": "operator_norm",
    "attn_output": "self_attn.out_proj",
    "ffn_norm": "ffn_norm",
    "ffn_gate": "feed_forward.w1",
    "ffn_down": "feed_forward.w2",
    "ffn_up": "feed_forward.w3",
    **{f"attn_{part}_norm": f"self_attn.{part}_layernorm" for part in "qk"},
    **{f"shortconv.{part}": f"conv.{part}" for part in ("in_proj", "conv", "out_proj")},
}
_QWEN3_5 = _LLAMA | {
    "attn_qkv": "linear_attn.in_proj_qkv",
    "attn_gate": "linear_attn.in_proj_z",
    "ssm_beta": "linear_attn.in_proj_b",
    "ssm_alpha": "linear_attn.in_proj_a",
    "ssm_conv1d": "linear_attn.conv1d",
    "ssm_norm": "linear_attn.norm",
    "ssm_out": "linear_attn.out_proj",
    "ssm_dt.bias": "linear_attn.dt_bias",
    "ssm_a": "linear_attn.A_log",
}


def as_stock(model: Model, context: int) -> Converted | None:
    """The model for one of transformers' own classes, or None if none computes it as it is."""
    config = model.config
    blocks = [size for spec in model.architecture if (size := sizes(spec, config))]
    if not blocks or len(blocks) < len(model.architecture):
        return None
    if config.encoder:
        return _as_bert(model)
    by_letter = {block.letter: block for block in blocks}
    letters = [block.letter for block in blocks]
    in_layers = [letter == "f" for letter in letters] == [False, True] * (len(letters) // 2)
    if unusual_settings(config) or not in_layers or len(set(blocks)) > len(by_letter):
        return None
    mixers = by_letter.keys() - {"f"}
    # Each class finds the length of its cache in an attention layer.
    if "s" not in mixers or len(mixers) > (2 if config.qk_norm else 1):
        return None
    if not config.qk_norm and config.d_model % by_letter["s"].heads:  # Llama refuses that.
        return None
    return _as_decoder(of_model(model, context), letters[::2], by_letter)


def _as_decoder(decoder: Decoder, mixers: list[str], by_letter: dict[str, Sizes]) -> Converted:
    config = decoder.config
    rope = {"rope_type": "default", "rope_theta": config.rope_base}
    settings: dict[str, Any] = {
        "hidden_size": config.d_model,
        "intermediate_size": by_letter["f"].inner,
        "num_hidden_layers": len(mixers),
        "num_attention_heads": by_letter["s"].heads,
        "num_key_value_heads": by_letter["s"].kv_heads,
        "head_dim": config.head_width,
        "max_position_embeddings": decoder.context,
        "tie_word_embeddings": config.tie_embeddings,
        "rope_parameters": rope,
        "norm_eps" if "c" in mixers else "rms_norm_eps": config.norm_eps,
    }
    if "c" in mixers:
        settings |= {
            "layer_types": [_LAYER_TYPES[mixer] for mixer in mixers],
            "conv_L_cache": by_letter["c"].kernel,
            "block_auto_adjust_ff_dim": False,
        }
        return Converted("lfm2", settings, _renamed(decoder, _LFM2))
    if "d" not in mixers:
        model_type = "qwen3" if config.qk_norm else "llama"
        return Converted(model_type, settings, _renamed(decoder, _LLAMA))
    settings |= {
        "layer_types": [_LAYER_TYPES[mixer] for mixer in mixers],
        "rope_parameters": rope | {"partial_rotary_factor": 1.0},
        "partial_rotary_factor": 1.0,
        "linear_conv_kernel_dim": by_letter["d"].kernel,
        "linear_key_head_dim": config.head_width,
        "linear_value_head_dim": config.head_width,
        "linear_num_key_heads": by_letter["d"].kv_heads,
        "linear_num_value_heads": by_letter["d"].heads,
    }
    for k, spec in enumerate(decoder.architecture):
        if spec.letter == "s":
            decoder.blocks[k] = with_zero_gates(decoder.blocks[k], config.head_width)
    weights = _renamed(decoder, _QWEN3_5)
    for name, weight in weights.items():
        if name.endswith("norm.weight") and "linear_attn" not in name:
            weights[name] = weight - 1  # Its norms add 1 to their gains.
        elif name.endswith("A_log"):
            weights[name] = torch.log(-weight)
    return Converted("qwen3_5_text", settings, weights)


def _renamed(decoder: Decoder, names: dict[str, str]) -> Weights:
    """The weights under transformers' names, with two blocks to a layer."""
    layers = [(f"model.layers.{k // 2}.", block) for k, block in enumerate(decoder.blocks)]
    renamed = {}
    for prefix, weights in ("", decoder.ends), *layers:
        for name, weight in weights.items():
            stem = name.removesuffix(".weight")
            if stem.endswith(("conv", "conv1d")):
                weight = weight[:, None]
            renamed[prefix + names[stem] + name[len(stem) :]] = weight
    return renamed


def _as_bert(model: Model) -> Converted | None:
    config = model.config
    usual = {"norm": "post", "norm_type": "layer", "positions": "learned", "bias": True}
    usual |= {"admin": False, "qk_norm": False, "cutoffs": ()}
    if (
        any(getattr(config, key) != value for key, value in usual.items())
        or model.architecture != interleaved(max(1, len(model.blocks) // 2))
        or config.activation == "swiglu"
        or config.kv_heads not in (None, config.n_heads)
        or config.d_embed not in (None, config.d_model)
        or config.head_width * config.n_heads != config.d_model
    ):
        return None
    settings = bert.write_config(config) | {"num_hidden_layers": len(model.blocks) // 2}
    return Converted(
        "bert", settings, bert.to_transformers_names(model.state_dict(keep_vars=True), config)
    )
