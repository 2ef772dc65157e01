"""A decoder's weights in one form, whether it was trained here or pruned.

The names are GGUF's. RoPE pairs each channel with the one half a head later, as in transformers.

Shapes: V vocabulary, d model width, w head width.
"""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec
from ..config import ModelConfig
from ..network import Model
from ..pretrained.families import WITH_SINKS, family_of, has_windows
from .gguf_layouts import DECI, GPT2, LFM2, LLAMA, MIMO2, OPENELM, QWEN3, TRAINED, Family

Weights = dict[str, Tensor]

# GGUF's names for the parts of a transformers sublayer, where they differ.
_PARTS = {"o": "output", "out": "output", "w1": "gate", "w3": "up", "w2": "down"}
_PARTS |= {"q_layernorm": "q_norm", "k_layernorm": "k_norm"}


@dataclass(frozen=True)
class Decoder:
    architecture: Architecture
    config: ModelConfig
    context: int  # the most tokens that it has learned to attend over
    ends: Weights  # the embedding, the last norm, and an output layer that is not tied
    blocks: list[Weights]
    families: tuple[Family, ...] = TRAINED  # those of llama.cpp that compute it

    @property
    def windows(self) -> list[int]:
        """For each mixer, the tokens in its sliding window, or 0."""
        mixers = (spec for spec in self.architecture if spec.kind.attends)
        return [spec.settings.size if spec.letter == "w" else 0 for spec in mixers]

    @property
    def without_windows(self) -> Architecture:
        """A `w` has the weights of an `s`."""
        return Architecture(BlockSpec("s") if s.letter == "w" else s for s in self.architecture)


def in_halves(rows: Tensor, width: int) -> Tensor:
    """Reorder each head's `width` rows, from RoPE's neighbouring pairs to its halves."""
    return rows.unflatten(0, (-1, width // 2, 2)).transpose(1, 2).flatten(0, 2)


def in_pairs(rows: Tensor, width: int) -> Tensor:
    return rows.unflatten(0, (-1, 2, width // 2)).transpose(1, 2).flatten(0, 2)


def with_zero_gates(attention: Weights, width: int) -> Weights:
    """Qwen3.5 gates each head. A zero gate halves it, so the output projection is doubled."""
    heads = attention["attn_q.weight"].unflatten(0, (-1, width))
    gated = pad(heads, (0, 0, 0, width)).flatten(0, 1)
    return attention | _named(attn_q=gated, attn_output=2 * attention["attn_output.weight"])


def of_model(model: Model, context: int) -> Decoder:
    """For a model with Llama's conventions, and the blocks `s`, `c`, `d` and `f`."""
    config = model.config
    final_norm: Any = model.final_norm
    ends = {"token_embd.weight": model.embedding.tables[0], "output_norm.weight": final_norm.weight}
    if not config.tie_embeddings:
        ends["output.weight"] = model.head.tables[0]  # type: ignore[index]
    if config.scale_embedding:
        ends["token_embd.weight"] = ends["token_embd.weight"] * config.d_model**0.5
        if config.tie_embeddings:  # The last norm undoes that for the output layer.
            ends["output_norm.weight"] = final_norm.weight / config.d_model**0.5
    blocks = [_CONVERTERS[block.letter](block) for block in model.each_block()]
    return Decoder(model.architecture, config, context, ends, blocks)


def _attention(block: Any) -> Weights:
    width = block.shape.head_width
    query, key, value = block.qkv.weight.split([block.width, block.kv_width, block.kv_width])
    rotated = {"attn_q": query, "attn_k": key}
    if block.shape.qk_norm:
        rotated |= {"attn_q_norm": block.query_norm.weight, "attn_k_norm": block.key_norm.weight}
    halves = {name: in_halves(rows, width) for name, rows in rotated.items()}
    return _named(attn_norm=block.norm.weight, attn_v=value, attn_output=block.out.weight, **halves)


def _feed_forward(block: Any) -> Weights:
    gate, up = block.expand.weight.chunk(2)
    down = block.contract.weight
    return _named(ffn_norm=block.norm.weight, ffn_gate=gate, ffn_up=up, ffn_down=down)


def _convolution(block: Any) -> Weights:
    return {
        "attn_norm.weight": block.norm.weight,
        "shortconv.in_proj.weight": block.expand.weight,
        "shortconv.conv.weight": block.convolution.taps.T,
        "shortconv.out_proj.weight": block.out.weight,
    }


def _delta_net(block: Any) -> Weights:
    writing, decay = block.rates.weight.chunk(2)
    return {"ssm_dt.bias": block.step_bias, "ssm_a": -block.log_rate.exp()} | _named(
        attn_norm=block.norm.weight,
        attn_qkv=block.qkv.weight,
        attn_gate=block.gate.weight,
        ssm_conv1d=block.convolution.taps.T,
        ssm_beta=writing,
        ssm_alpha=decay,
        ssm_norm=block.head_norm.weight,
        ssm_out=block.out.weight,
    )


_CONVERTERS = {"s": _attention, "f": _feed_forward, "c": _convolution, "d": _delta_net}


def _named(**weights: Tensor) -> Weights:
    return {f"{name}.weight": weight for name, weight in weights.items()}


def describe_pretrained(config: Any) -> tuple[ModelConfig, tuple[Family, ...]]:
    """A transformers config as ours, and the architectures of llama.cpp that compute its model."""
    kind = config.model_type.removeprefix("pruned_")
    if reason := _pretrained_objection(config, kind):
        raise InputError(f"llama.cpp cannot hold this {kind} model: {reason}.")
    sizes = {"d_model": config.hidden_size, "n_heads": config.num_attention_heads}
    sizes["tie_embeddings"] = config.tie_word_embeddings
    if kind == "gpt2":
        gpt2 = {"d_inner": config.n_inner, "norm_eps": config.layer_norm_epsilon}
        return ModelConfig(activation="gelu", **sizes, **gpt2), (GPT2,)
    ours = ModelConfig(
        kv_heads=config.num_key_value_heads,
        d_head=getattr(config, "head_dim", None),
        d_inner=config.intermediate_size,
        norm_type="rms",
        norm_eps=config.norm_eps if kind == "lfm2" else config.rms_norm_eps,
        activation="swiglu",
        bias=False,
        qk_norm=kind in ("qwen3", "lfm2"),
        rope_base=config.rope_parameters["rope_theta"],
        **sizes,
    )
    if has_windows(config):
        return ours, (MIMO2,)
    if kind == "lfm2":  # Without its convolutions, it is one of the others.
        return ours, (LFM2, QWEN3, OPENELM)
    return ours, (QWEN3, OPENELM) if ours.qk_norm else (LLAMA, DECI)


def _pretrained_objection(config: Any, kind: str) -> str | None:
    if family_of(config).masked:
        return "it is an encoder"
    if kind == "gpt2":
        usual = config.activation_function in ("gelu_new", "gelu_pytorch_tanh")
        return None if usual and config.scale_attn_weights else "it is not built as GPT-2 is"
    if kind == "gemma3_text":
        return "parsearch does not write its family as GGUF"
    if kind == "lfm2":
        rope = config.rope_parameters["rope_type"]
        usual = (config.conv_L_cache, config.conv_bias, rope) == (3, False, "default")
        return None if usual else "its convolutions or its RoPE are not those of LFM2"
    if config.rope_parameters.get("partial_rotary_factor", 1) != 1:
        return "its RoPE turns only a part of each head"
    if config.hidden_act != "silu":
        return f"its activation is {config.hidden_act}"
    if not all(getattr(config, "no_rope_layers", None) or [True]):
        return "some of its layers have no RoPE, and there only every fourth can lack it"
    if kind == "qwen3" and config.attention_bias:
        return "its attention has both biases and QK-norm"
    scaling = config.rope_parameters["rope_type"]
    if has_windows(config) and (kind not in (WITH_SINKS, "ministral") or scaling != "default"):
        return "it has windows for single layers only in a Llama or Mistral with unscaled RoPE"
    if scaling not in (["default"] if kind == "qwen3" else ["default", "linear", "llama3"]):
        return f"its RoPE is scaled by {scaling}"
    return None


@torch.no_grad()
def of_pretrained(model: Any) -> Decoder:
    """For a transformers model of a family that can be pruned, whether or not it has been."""
    from ..pretrained.modeling_pruned import sublayers  # This loads transformers.
    from ..pretrained.sizes import architecture_of

    config, families = describe_pretrained(model.config)
    if LFM2 in families and not hasattr(model.config, "sublayer_widths"):
        # Its config may hold the number from which the width is computed.
        widths = (sublayer.width for sublayer in sublayers(model) if sublayer.letter == "f")
        config = config.model_copy(update={"d_inner": max(widths, default=config.d_inner)})
    family = family_of(model.config)
    norm, head = map(model.get_submodule, family.head)
    ends = _under("token_embd", model.get_input_embeddings()) | _under("output_norm", norm)
    if not config.tie_embeddings or families == (MIMO2,):
        ends |= _under("output", head)
    if families == (GPT2,):
        ends |= _under("position_embd", model.transformer.wpe)
    elif model.config.rope_parameters["rope_type"] != "default":
        planes = torch.arange(0, config.head_width, 2) / config.head_width
        ends["rope_freqs.weight"] = (
            config.rope_base**-planes / model.model.rotary_emb.inv_freq.cpu()
        )
    convert = _gpt2_sublayer if families == (GPT2,) else _llama_sublayer
    blocks = [convert(sublayer.letter, *sublayer.parts) for sublayer in sublayers(model)]
    context = model.config.max_position_embeddings
    if families != (MIMO2,):  # The others have no window, so the context ends where it would begin.
        context = min(context, getattr(model.config, "sliding_window", None) or context)
    return Decoder(architecture_of(model), config, context, ends, blocks, families)


def _llama_sublayer(letter: str, norm: nn.Module, module: Any) -> Weights:
    if letter == "c":
        taps = {"shortconv.conv.weight": module.conv.weight[:, 0]}
        return _under("attn_norm", norm) | _under("shortconv", module) | taps
    prefix = "attn" if letter == "s" else "ffn"
    weights = _under(f"{prefix}_norm", norm)
    for name, part in module.named_children():
        stem = name.removesuffix("_proj")
        weights |= _under(f"{prefix}_{_PARTS.get(stem, stem)}", part)
    if hasattr(module, "sinks") and module.sliding_window:
        weights["attn_sinks.weight"] = module.sinks
    if (fused := weights.pop("ffn_gate_up.weight", None)) is not None:  # as in Phi-3
        weights["ffn_gate.weight"], weights["ffn_up.weight"] = fused.chunk(2)
    if (fused := weights.pop("attn_qkv.weight", None)) is not None:
        queries = module.o_proj.in_features
        key, value = fused[queries:].chunk(2)
        weights |= _named(attn_q=fused[:queries], attn_k=key, attn_v=value)
    return weights


def _gpt2_sublayer(letter: str, norm: nn.Module, module: Any) -> Weights:
    if letter == "f":
        weights = _under("ffn_norm", norm) | _under("ffn_up", module.c_fc)
        weights |= _under("ffn_down", module.c_proj)
        return {name: weight.t() for name, weight in weights.items()}  # GPT-2 stores transposes.
    weights = _under("attn_norm", norm) | _under("attn_output", module.c_proj)
    scale = 1 / (module.layer_idx + 1) if module.scale_attn_by_inverse_layer_idx else 1
    for name, fused in module.c_attn.named_parameters():
        query, key, value = fused.chunk(3, -1)
        weights |= {f"attn_q.{name}": scale * query, f"attn_k.{name}": key, f"attn_v.{name}": value}
    return {name: weight.t() for name, weight in weights.items()}


def _under(prefix: str, module: nn.Module) -> Weights:
    return dict(module.named_parameters(prefix))
