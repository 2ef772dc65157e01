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
from .gguf_layouts import GPT2, LFM2, MIMO2, QWEN35, Family, Layout, choose_layout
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
    layout = choose_layout(
        decoder.without_windows, decoder.config, decoder.context, decoder.families
    )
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
    by_letter = {mixer.letter: mixer for mixer in mixers}

    def each(size: str) -> int | list[int]:
        if size not in family.varies:
            return getattr(by_letter["s"], size)
        return [getattr(mixer, size) if mixer.letter == "s" else 0 for mixer in mixers]

    inner = [feed_forward.sizes.inner for _, feed_forward in layout.layers]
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
    if family is MIMO2:
        writer.add_sliding_window(max(decoder.windows))
        writer.add_sliding_window_pattern(list(map(bool, decoder.windows)))
        writer.add_rope_freq_base_swa(config.rope_base)
        writer.add_expert_feed_forward_length(inner[0])  # It has no experts, but needs the key.
    if family is LFM2:
        writer.add_shortconv_l_cache(by_letter["c"].kernel)
    if family is QWEN35:
        delta_net = by_letter["d"]
        writer.add_full_attention_interval(mixers.index(by_letter["s"]) + 1)
        # Its RoPE takes three positions in turn, which in text are the same.
        writer.add_rope_dimension_sections([math.ceil(config.head_width / 6)] * 3 + [0])
        writer.add_ssm_conv_kernel(delta_net.kernel)
        writer.add_ssm_state_size(config.head_width)
        writer.add_ssm_inner_size(delta_net.heads * config.head_width)
        writer.add_ssm_time_step_rank(delta_net.heads)
        writer.add_ssm_group_count(delta_net.kv_heads)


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
        for size, source in filter(None, layer):
            weights = _zeros(size, config, family) if source is None else decoder.blocks[source]
            for name, tensor in _FITTED[size.letter](weights, size, config, family).items():
                yield f"blk.{number}.{renamed.get(name, name)}", tensor


def _zeros(size: Sizes, config: ModelConfig, family: Family) -> Weights:
    """The weights of a sublayer that adds nothing to the residual stream."""
    d, w = config.d_model, config.head_width
    queries, keys = size.heads * w, size.kv_heads * w
    shapes: dict[str, tuple[int, ...]] = {"ffn_norm" if size.letter == "f" else "attn_norm": (d,)}
    if size.letter == "f":
        shapes |= {"ffn_up": (size.inner, d), "ffn_down": (d, size.inner)}
        shapes |= {} if family is GPT2 else {"ffn_gate": (size.inner, d)}
    elif size.letter == "s":
        shapes |= {"attn_q": (queries, d), "attn_k": (keys, d), "attn_v": (keys, d)}
        shapes |= {"attn_output": (d, queries)}
        shapes |= {"attn_q_norm": (w,), "attn_k_norm": (w,)} if family.qk_norm else {}
    elif size.letter == "c":
        shapes |= {"shortconv.in_proj": (3 * d, d), "shortconv.out_proj": (d, d)}
        shapes |= {"shortconv.conv": (d, size.kernel)}
    else:
        channels = queries + 2 * keys
        shapes |= {"attn_qkv": (channels, d), "ssm_conv1d": (channels, size.kernel)}
        shapes |= {"attn_gate": (queries, d), "ssm_out": (d, queries), "ssm_norm": (w,)}
        shapes |= {"ssm_alpha": (size.heads, d), "ssm_beta": (size.heads, d)}
    weights = {f"{name}.weight": torch.zeros(shape) for name, shape in shapes.items()}
    if family is GPT2:
        weights |= {f"{name}.bias": torch.zeros(shape[0]) for name, shape in shapes.items()}
    if size.letter == "d":
        weights |= {"ssm_dt.bias": torch.zeros(size.heads), "ssm_a": -torch.ones(size.heads)}
    return weights


def _feed_forward(block: Weights, size: Sizes, config: ModelConfig, family: Family) -> Weights:
    if not (missing := size.inner - len(block["ffn_up.weight"])):
        return block
    first = [name for name in block if name.startswith(("ffn_gate.", "ffn_up."))]
    rows = {name: _with_rows(block[name], size.inner) for name in first}
    return block | rows | {"ffn_down.weight": pad(block["ffn_down.weight"], (0, missing))}


def _with_rows(rows: Tensor, count: int) -> Tensor:
    """A matrix or a bias, filled up with zeros."""
    return torch.cat([rows, rows.new_zeros(count - len(rows), *rows.shape[1:])])


def _convolution(block: Weights, size: Sizes, config: ModelConfig, family: Family) -> Weights:
    taps = block["shortconv.conv.weight"]
    return block | {"shortconv.conv.weight": pad(taps, (size.kernel - taps.shape[1], 0))}


def _attention(block: Weights, size: Sizes, config: ModelConfig, family: Family) -> Weights:
    width = config.head_width
    fitted = block | _with_heads(block, size, width)
    if family.pairs:
        rotated = [name for name in fitted if name.startswith(("attn_q.", "attn_k."))]
        fitted |= {name: in_pairs(fitted[name], width) for name in rotated}
    if family is QWEN35:
        fitted = with_zero_gates(fitted, width)
    for leaf in ("weight", "bias") if family.fused else ():
        if f"attn_q.{leaf}" in fitted:
            fitted[f"attn_qkv.{leaf}"] = torch.cat([fitted.pop(f"attn_{p}.{leaf}") for p in "qkv"])
    return fitted


def _with_heads(block: Weights, size: Sizes, width: int) -> Weights:
    """The matrices with the heads of `size`. Added ones are zero, and a group may be split."""
    heads, groups = (len(block[f"attn_{part}.weight"]) // width for part in "qk")
    if (heads, groups) == (size.heads, size.kv_heads):
        return {}
    copies = math.ceil(heads / groups / (size.heads // size.kv_heads))  # of each group
    room = copies * (size.heads // size.kv_heads)  # for each group's query heads

    def queries(rows: Tensor) -> Tensor:
        """(H · w, d) to (size.heads · w, d)."""
        spread = [_with_rows(group, room * width) for group in rows.chunk(groups)]
        return _with_rows(torch.cat(spread), size.heads * width)

    def keys(rows: Tensor) -> Tensor:
        repeated = rows.unflatten(0, (groups, -1)).repeat_interleave(copies, 0).flatten(0, 1)
        return _with_rows(repeated, size.kv_heads * width)

    fitted = {name: queries(rows) for name, rows in block.items() if name.startswith("attn_q.")}
    fitted |= {n: keys(rows) for n, rows in block.items() if n.startswith(("attn_k.", "attn_v."))}
    return fitted | {"attn_output.weight": queries(block["attn_output.weight"].T).T}


def _delta_net(block: Weights, size: Sizes, config: ModelConfig, family: Family) -> Weights:
    """Value heads that share a key head are neighbours here. llama.cpp interleaves them."""

    def in_turn(rows: Tensor) -> Tensor:
        shared = rows.unflatten(0, (size.kv_heads, size.heads // size.kv_heads, -1))
        return shared.transpose(0, 1).flatten(0, 2)

    by_head = "attn_gate.weight", "ssm_alpha.weight", "ssm_beta.weight", "ssm_dt.bias", "ssm_a"
    fitted = block | {name: in_turn(block[name]) for name in by_head}
    values = 2 * size.kv_heads * config.head_width  # where they begin, behind Q and K
    for name in "attn_qkv.weight", "ssm_conv1d.weight":
        fitted[name] = torch.cat([block[name][:values], in_turn(block[name][values:])])
    return fitted | {"ssm_out.weight": in_turn(block["ssm_out.weight"].T).T}


# Each pads and reorders a block's weights for the stored size and the family.
_FITTED = {"s": _attention, "f": _feed_forward, "c": _convolution, "d": _delta_net}
