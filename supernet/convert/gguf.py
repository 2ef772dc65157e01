"""Writes a decoder as GGUF, for unmodified llama.cpp.

Shapes: d model width, w head width, H heads, G key-value heads.
"""

import math
from collections.abc import Iterator
from pathlib import Path

import gguf
import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import pad

from ..config import ModelConfig, Precision
from .decoders import Decoder, Weights, in_pairs, with_zero_gates
from .gguf_layouts import GPT2, LFM2, QWEN35, Family, Layout, choose_layout
from .gguf_vocabulary import Vocabulary
from .layers import Sizes

FORMAT_VERSION = 1
MARK = "parsearch.format_version"
_SLIDING_CONTEXT = 4096  # llama.cpp stops at the context's end, which a window need not do
_TYPES = {
    "float32": (gguf.GGMLQuantizationType.F32, gguf.LlamaFileType.ALL_F32),
    "float16": (gguf.GGMLQuantizationType.F16, gguf.LlamaFileType.MOSTLY_F16),
    "bfloat16": (gguf.GGMLQuantizationType.BF16, gguf.LlamaFileType.MOSTLY_BF16),
    "int8": (gguf.GGMLQuantizationType.Q8_0, gguf.LlamaFileType.MOSTLY_Q8_0),
}
_ALWAYS_FLOAT32 = "conv.weight", "conv1d.weight", "position_embd.weight"  # as the kernels need
_RENAMED = {
    LFM2: {"output_norm.weight": "token_embd_norm.weight"},
    QWEN35: {"ffn_norm.weight": "post_attention_norm.weight"},
}


def write_gguf(
    decoder: Decoder, vocabulary: Vocabulary | None, precision: Precision, path: Path
) -> Layout:
    """A file without a `vocabulary` can be timed, but reads no text."""
    layout = choose_layout(decoder.architecture, decoder.config, decoder.context, decoder.families)
    writer = gguf.GGUFWriter(path, layout.family.name)
    try:
        writer.add_uint32(MARK, FORMAT_VERSION)
        writer.add_string("parsearch.architecture", str(decoder.architecture))
        writer.add_file_type(_TYPES[precision][1])
        writer.add_quantization_version(gguf.GGML_QUANT_VERSION)
        _describe(writer, decoder, layout)
        _describe_vocabulary(writer, vocabulary)
        # Two passes, so that only one converted tensor is in memory at a time.
        for name, tensor in _tensors(decoder, layout):
            kind = _type(name, tensor, precision)
            shape = gguf.quant_shape_to_byte_shape(tensor.shape, kind)
            writer.add_tensor_info(name, shape, np.dtype(np.uint8), math.prod(shape), kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_ti_data_to_file()
        for name, tensor in _tensors(decoder, layout):
            values = tensor.detach().float().cpu().contiguous().numpy()
            writer.write_tensor_data(gguf.quantize(values, _type(name, tensor, precision)))
    finally:
        writer.close()
    return layout


def _type(name: str, tensor: Tensor, precision: Precision) -> gguf.GGMLQuantizationType:
    if tensor.ndim == 1 or name.endswith(_ALWAYS_FLOAT32):
        return gguf.GGMLQuantizationType.F32
    kind = _TYPES[precision][0]
    whole_blocks = not tensor.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]
    return kind if whole_blocks else gguf.GGMLQuantizationType.F16


def _describe(writer: gguf.GGUFWriter, decoder: Decoder, layout: Layout) -> None:
    config, family = decoder.config, layout.family
    mixers = [mixer.sizes if mixer else Sizes("") for mixer, _ in layout.layers]
    by_letter = {own.letter: own for own in mixers}

    def each(size: str) -> int | list[int]:
        if size not in family.varies:
            return getattr(by_letter["s"], size)
        return [getattr(own, size) if own.letter == "s" else 0 for own in mixers]

    inner = [own.sizes.inner for _, own in layout.layers]
    writer.add_block_count(len(layout.layers))
    writer.add_vocab_size(len(decoder.ends["token_embd.weight"]))
    writer.add_context_length(max(decoder.context, _SLIDING_CONTEXT if family.slides else 0))
    writer.add_embedding_length(config.d_model)
    writer.add_feed_forward_length(inner if "inner" in family.varies else inner[0])
    writer.add_head_count(each("heads"))
    writer.add_head_count_kv(each("kv_heads"))
    writer.add_key_length(config.head_width)
    writer.add_value_length(config.head_width)
    if family is GPT2:
        writer.add_layer_norm_eps(config.norm_eps)
        return
    writer.add_layer_norm_rms_eps(config.norm_eps)
    writer.add_rope_freq_base(config.rope_base)
    writer.add_rope_dimension_count(config.head_width)
    if family.slides:
        writer.add_sliding_window(decoder.context)
    if family is LFM2:
        writer.add_shortconv_l_cache(by_letter["c"].kernel)
    if family is QWEN35:
        own = by_letter["d"]
        writer.add_full_attention_interval(mixers.index(by_letter["s"]) + 1)
        # Its RoPE takes three positions in turn, which in text are the same.
        writer.add_rope_dimension_sections([math.ceil(config.head_width / 6)] * 3 + [0])
        writer.add_ssm_conv_kernel(own.kernel)
        writer.add_ssm_state_size(config.head_width)
        writer.add_ssm_inner_size(own.heads * config.head_width)
        writer.add_ssm_time_step_rank(own.heads)
        writer.add_ssm_group_count(own.kv_heads)


def _describe_vocabulary(writer: gguf.GGUFWriter, vocabulary: Vocabulary | None) -> None:
    if vocabulary is None:
        writer.add_tokenizer_model("none")
        return
    if vocabulary.strips:
        writer.add_name("pruned phi3")
    writer.add_tokenizer_model(vocabulary.model)
    writer.add_tokenizer_pre(vocabulary.pre)
    writer.add_token_list(vocabulary.tokens)
    writer.add_token_types(vocabulary.types)
    if vocabulary.merges:
        writer.add_token_merges(vocabulary.merges)
    if vocabulary.scores:
        writer.add_token_scores(vocabulary.scores)
        writer.add_add_space_prefix(vocabulary.space_prefix)
    for role, number in vocabulary.special.items():
        writer.add_uint32(f"tokenizer.ggml.{role}_token_id", number)
    writer.add_add_bos_token(vocabulary.adds_bos)
    writer.add_add_eos_token(False)
    if vocabulary.chat_template:
        writer.add_chat_template(vocabulary.chat_template)


def _tensors(decoder: Decoder, layout: Layout) -> Iterator[tuple[str, Tensor]]:
    config, family = decoder.config, layout.family
    renamed = _RENAMED.get(family, {})
    yield from ((renamed.get(name, name), tensor) for name, tensor in decoder.ends.items())
    for number, layer in enumerate(layout.layers):
        for own, source in filter(None, layer):
            given = _zeros(own, config, family) if source is None else decoder.blocks[source]
            for name, tensor in _FITTED[own.letter](given, own, config, family).items():
                yield f"blk.{number}.{renamed.get(name, name)}", tensor


def _zeros(own: Sizes, config: ModelConfig, family: Family) -> Weights:
    """A zero sublayer."""
    d, w = config.d_model, config.head_width
    queries, keys = own.heads * w, own.kv_heads * w
    shapes: dict[str, tuple[int, ...]] = {"ffn_norm" if own.letter == "f" else "attn_norm": (d,)}
    if own.letter == "f":
        shapes |= {"ffn_up": (own.inner, d), "ffn_down": (d, own.inner)}
        shapes |= {} if family is GPT2 else {"ffn_gate": (own.inner, d)}
    elif own.letter == "s":
        shapes |= {"attn_q": (queries, d), "attn_k": (keys, d), "attn_v": (keys, d)}
        shapes |= {"attn_output": (d, queries)}
        shapes |= {"attn_q_norm": (w,), "attn_k_norm": (w,)} if family.qk_norm else {}
    elif own.letter == "c":
        shapes |= {"shortconv.in_proj": (3 * d, d), "shortconv.out_proj": (d, d)}
        shapes |= {"shortconv.conv": (d, own.kernel)}
    else:
        channels = queries + 2 * keys
        shapes |= {"attn_qkv": (channels, d), "ssm_conv1d": (channels, own.kernel)}
        shapes |= {"attn_gate": (queries, d), "ssm_out": (d, queries), "ssm_norm": (w,)}
        shapes |= {"ssm_alpha": (own.heads, d), "ssm_beta": (own.heads, d)}
    found = {f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
    if family is GPT2:
        found |= {f"{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
    if own.letter == "d":
        found |= {"ssm_dt.bias": torch.zeros(own.heads), "ssm_a": -torch.ones(own.heads)}
    return found


def _feed_forward(given: Weights, own: Sizes, config: ModelConfig, family: Family) -> Weights:
    if not (missing := own.inner - len(given["ffn_up.weight"])):
        return given
    first = [name for name in given if name.startswith(("ffn_gate.", "ffn_up."))]
    rows = {name: _with_rows(given[name], own.inner) for name in first}
    return given | rows | {"ffn_down.weight": pad(given["ffn_down.weight"], (0, missing))}


def _with_rows(rows: Tensor, count: int) -> Tensor:
    """A matrix or a bias, filled up with zeros."""
    return torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])


def _convolution(given: Weights, own: Sizes, config: ModelConfig, family: Family) -> Weights:
    taps = given["shortconv.conv.weight"]
    return given | {"shortconv.conv.weight": pad(taps, (own.kernel - taps.shape[1], 0))}


def _attention(given: Weights, own: Sizes, config: ModelConfig, family: Family) -> Weights:
    width = config.head_width
    found = given | _with_heads(given, own, width)
    if family.pairs:
        rotated = [name for name in found if name.startswith(("attn_q.", "attn_k."))]
        found |= {name: in_pairs(found[name], width) for name in rotated}
    if family is QWEN35:
        found = with_zero_gates(found, width)
    for leaf in ("weight", "bias") if family.fused else ():
        if f"attn_q.{leaf}" in found:
            found[f"attn_qkv.{leaf}"] = torch.cat([found.pop(f"attn_{p}.{leaf}") for p in "qkv"])
    return found


def _with_heads(given: Weights, own: Sizes, width: int) -> Weights:
    """The matrices for `own` heads. Added heads are zero, and a group may be split into several."""
    heads, groups = (len(given[f"attn_{part}.weight"]) // width for part in "qk")
    if (heads, groups) == (own.heads, own.kv_heads):
        return {}
    copies = math.ceil(heads / groups / (own.heads // own.kv_heads))  # of each group
    room = copies * (own.heads // own.kv_heads)  # for each group's query heads

    def queries(rows: Tensor) -> Tensor:
        """(H · w, d) to (own H · w, d)."""
        spread = [_with_rows(group, room * width) for group in rows.chunk(groups)]
        return _with_rows(torch.cat(spread), own.heads * width)

    def keys(rows: Tensor) -> Tensor:
        repeated = rows.unflatten(0, (groups, -1)).repeat_interleave(copies, 0).flatten(0, 1)
        return _with_rows(repeated, own.kv_heads * width)

    found = {name: queries(rows) for name, rows in given.items() if name.startswith("attn_q.")}
    found |= {n: keys(rows) for n, rows in given.items() if n.startswith(("attn_k.", "attn_v."))}
    return found | {"attn_output.weight": queries(given["attn_output.weight"].T).T}


def _delta_net(given: Weights, own: Sizes, config: ModelConfig, family: Family) -> Weights:
    """Value heads that share a key head are neighbours here. llama.cpp takes them in turn."""

    def in_turn(rows: Tensor) -> Tensor:
        shared = rows.unflatten(0, (own.kv_heads, own.heads // own.kv_heads, -1))
        return shared.transpose(0, 1).flatten(0, 2)

    by_head = "attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_dt.bias", "ssm_a"
    found = given | {name: in_turn(given[name]) for name in by_head}
    values = 2 * own.kv_heads * config.head_width  # where they begin, behind Q and K
    for name in "attn_qkv.weight", "ssm_conv1d.weight":
        found[name] = torch.cat([given[name][:values], in_turn(given[name][values:])])
    return found | {"ssm_out.weight": in_turn(given["ssm_out.weight"].T).T}


_FITTED = {"s": _attention, "f": _feed_forward, "c": _convolution, "d": _delta_net}
