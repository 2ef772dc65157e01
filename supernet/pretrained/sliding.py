"""Causal attention over a sliding window, for transformers' modules, in linear memory.

transformers' own kernels take an (n, n) mask for a window, and those with a sink hold every score.

A sink is one more term in a head's softmax, without a value. It stands in for the first tokens, on
which a pretrained head parks the attention that it does not need.

Xiao et al., "Efficient Streaming Language Models with Attention Sinks", 2023, arXiv:2309.17453.

Shapes: B rows, H heads, G key-value heads, n tokens, w head width.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention
from transformers import AttentionInterface

from ...search_spaces.kernels import Band, fused_attention, try_flex

_NAME = "parsearch_sliding"
_QUERIES_AT_ONCE = 256
_FLEX_FROM = 2048  # tokens; on shorter rows, the loop takes less time than compiling would
_SINK_CHANNELS = 8  # One would do, but fused kernels want a multiple of eight.


@contextmanager
def sliding_kernel(config: Any) -> Iterator[None]:
    """Inside, the model of `config` builds no masks, and takes neither padding nor a KV cache."""
    before, config._attn_implementation_internal = config._attn_implementation, _NAME
    try:
        yield
    finally:
        config._attn_implementation_internal = before


def sliding_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    scale: float,
    window: int,
    sinks: Tensor | None = None,
    first_tokens: int = 0,
) -> Tensor:
    """Queries (B, H, n, w), and keys and values (B, G, n, w), to the output (B, H, n, w).

    A query sees the last `window` keys, its own among them, and the row's `first_tokens`. `sinks`
    (H,) are logits.
    """
    length, width = query.shape[2:]
    if length >= _FLEX_FROM:
        band = Band(length, length, window - 1, first_tokens=first_tokens)
        if (heads := try_flex(query, key, value, band, scale, sinks)) is not None:
            return heads
    if sinks is not None:
        query, key, value = _with_sink_key(query, key, value, sinks / scale)
    places = torch.arange(length - key.shape[2], length, device=query.device)  # The sink's is -1.
    sink, outputs = len(places) - length, []
    for start in range(0, length, _QUERIES_AT_ONCE):
        end = min(length, start + _QUERIES_AT_ONCE)
        oldest = max(0, start - window + 1)
        always = places[: sink + min(first_tokens, oldest)]
        columns = torch.cat([always, places[sink + oldest : sink + end]])
        rows = places[sink + start : sink + end, None]
        allowed = (columns <= rows) & ((rows - columns < window) | (columns < first_tokens))
        seen = key.index_select(2, sink + columns), value.index_select(2, sink + columns)
        outputs.append(
            scaled_dot_product_attention(
                query[:, :, start:end], *seen, allowed, scale=scale, enable_gqa=True
            )
        )
    return torch.cat(outputs, 2)[..., :width]


def _with_sink_key(
    query: Tensor, key: Tensor, value: Tensor, products: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """One more key in front, with a zero value, and a channel that only it and the queries use.

    So each query's product with it is its head's entry of `products` (H,), in any fused kernel.
    """
    width = query.shape[-1]
    channel = products.to(query)[:, None, None].expand(*query.shape[:-1], 1)
    query = pad(torch.cat([query, channel], -1), (0, _SINK_CHANNELS - 1))
    key, value = (pad(each, (0, _SINK_CHANNELS, 1, 0)) for each in (key, value))
    key[:, :, 0, width] = 1
    return query, key, value


def _attend(
    module: Any,
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attention_mask: Any,
    scaling: float,
    window: int | None = None,
    first_tokens: int = 0,
    observe: Callable[[Tensor, Tensor], None] | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """As transformers calls a kernel. `observe` gets the scaled queries and the keys."""
    if observe:
        observe(query * scaling, key)
    if window is None:
        output = fused_attention(query, key, value, None, 0, causal=True, scale=scaling)
    else:
        sinks = getattr(module, "sinks", None)
        output = sliding_attention(query, key, value, scaling, window, sinks, first_tokens)
    return output.transpose(1, 2), None


AttentionInterface.register(_NAME, _attend)
