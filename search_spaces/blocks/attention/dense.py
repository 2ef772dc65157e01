"""Multi-head self-attention (`s`), residual attention (`r`), and the base of the other variants.

Start at `Attention.transform`. It projects Q, K and V, prepends the memory's K and V, and attends
with a fused kernel. It builds the score matrix only if something needs it: an `r`, which adds the
scores of earlier layers to its own, or a caller that collects attention maps.

Shapes: B batch, H heads, G key-value heads, d model width, w head width, n tokens in this segment,
k keys (memory and segment).

The memory and relative positions: Dai et al., "Transformer-XL: Attentive Language Models Beyond a
Fixed-Length Context", 2019, arXiv:1901.02860.
Residual attention: He et al., "RealFormer: Transformer Likes Residual Attention", 2020,
arXiv:2012.11747.
Grouped queries: Ainslie et al., "GQA: Training Generalized Multi-Query Transformer Models from
Multi-Head Checkpoints", 2023, arXiv:2305.13245.
"""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.attention.flex_attention import BlockMask
from torch.nn.functional import dropout, linear, pad

from ...config import Shape
from ...kernels import Band, block_mask, flex, for_each_head, fused_attention, takes_flex
from ...layers import build_norm
from ...positions import Placement
from ...windows import Window
from ..base import ATTENTION_MAP, Block, Carried, Context, Sublayer, register

_CACHE_NAMES = {"k": "keys", "v": "values"}  # the entries of the KV cache


@register
class Attention(Sublayer):
    letter = "s"
    name = "self-attention"
    family: ClassVar[str | None] = "attention"
    attends = writes_scores = replayable = any_mask = True

    class Options(Block.Options):
        heads: int | None = Field(default=None, ge=1, le=2**12)  # each as wide as the model's
        kv_heads: int | None = Field(default=None, ge=1, le=2**12)  # default: the model's

    def __init__(self, shape: Shape, options: Block.Options) -> None:
        self.model_heads = shape.n_heads
        shape = attention_shape(options, shape)
        super().__init__(shape, options)
        self.width = shape.n_heads * shape.head_width
        self.scale = shape.head_width**-0.5
        self.projected = self.projections()
        self.relative = shape.positions == "relative" and "k" in self.projected
        self.kv_heads = kv_heads(options, shape)
        self.kv_width = self.kv_heads * shape.head_width
        bias = shape.bias and (shape.encoder or shape.encoder_decoder)  # Transformer-XL has none.
        self.qkv = nn.Linear(shape.d_model, sum(self.sections()["qkv"]), bias)
        self.out = nn.Linear(self.width, shape.d_model, bias)
        if shape.qk_norm:
            self.query_norm = build_norm(shape, "rms", shape.head_width)
            self.key_norm = build_norm(shape, "rms", shape.head_width)
        if self.relative:  # Transformer-XL's W_R, which projects the distances' sinusoids.
            self.distance = nn.Linear(shape.d_model, self.width, bias=False)

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        heads = (block_shape := attention_shape(options, shape)).n_heads
        if heads != shape.n_heads and shape.positions == "relative":
            return "relative positions have weights for the model's heads, so leave heads out"
        if heads % (count := kv_heads(options, block_shape)):
            return f"kv_heads ({count}) must divide the number of heads ({heads})"
        return None

    def projections(self) -> str:
        """Which of Q, K and V the matrix `qkv` holds: a substring of "qkv"."""
        return "qkv"

    def sections(self) -> dict[str, list[int]]:
        parts = [self.width if part == "q" else self.kv_width for part in self.projected]
        return {"qkv": parts, "out": [self.shape.d_model]}

    @property
    def lookback(self) -> int | None:
        """How many tokens before a segment it can attend to, or None for the whole memory."""
        return None

    def constants(self, placement: Placement) -> Any:
        """FlexAttention's mask, where a memory would rule out the flash kernel."""
        return None if placement.plainly_causal else self._flex_mask(placement)

    def _flex_mask(self, placement: Placement, dilation: int = 1) -> BlockMask | None:
        shape, span = self.shape, placement.span
        if shape.encoder or self.relative or shape.attention_dropout:
            return None
        if not takes_flex(placement.device, shape.head_width):
            return None
        keys = self._keys(placement)
        lookback = min(self.lookback or keys, span.memory - 1 if span.same_length else keys)
        return block_mask(Band(placement.queries, keys, lookback, dilation), placement.device)

    def _keys(self, placement: Placement) -> int:
        """How many keys it projects when it has its slot to itself."""
        return min(placement.keys, placement.queries + (self.lookback or placement.keys))

    def transform(self, x: Tensor, context: Context) -> Tensor:
        query, key, value = context.once(self.qkv, lambda: self._project(x, context))
        adds_scores = self.reads_scores and context.carried is not None
        if adds_scores or context.scores_wanted or context.watching:
            scores = context.once((self.qkv, "scores"), lambda: self._scores(query, key, context))
            weights = (self.exchange(scores, context) + context.placement.mask).softmax(-1)
            return self._merge(self._weigh(weights, for_each_head(value, query), context))
        return context.once(self.out, lambda: self._merge(self._attend(query, key, value, context)))

    def exchange(self, scores: Tensor, context: Context) -> Tensor:
        """Pass the scores (B, H, n, k) to later blocks, and return those for the softmax."""
        depth = torch.ones((), device=scores.device)
        context.carried = Carried(_with_heads(scores, self.model_heads), depth)
        return scores

    @property
    def _dropout(self) -> float:
        return self.shape.attention_dropout if self.training else 0.0

    def _merge(self, heads: Tensor) -> Tensor:
        """Concatenate the heads (B, H, n, w), and apply the output projection: (B, n, d)."""
        return self.out(heads.transpose(1, 2).flatten(2))

    def _weigh(self, weights: Tensor, value: Tensor, context: Context) -> Tensor:
        """Attention probabilities (B, H, n, k) times the values, with attention dropout."""
        if context.watching:
            context.hand_on(ATTENTION_MAP, weights)
        return dropout(weights, self._dropout) @ value

    def _project(self, x: Tensor, context: Context) -> list[Tensor]:
        """Q (B, H, n, w), and K and V (B, G, k, w) with the memory: those that it has."""
        parts = self._heads(self.qkv(x), context)
        first_kv = 1 if self.projected.startswith("q") else 0
        pasts: Sequence[Tensor | None] = [None] * (len(parts) - first_kv)
        if (past := context.past) is not None:
            # In a soft slot, blocks that look further back may use these projections too.
            if context.shared is None and self.lookback:
                past = past[:, -self.lookback :]
            past = linear(self.prepare(past), self.qkv.weight[first_kv * self.width :])
            pasts = self._heads(past, context, remembered=True)
        kv = zip(self.projected[first_kv:], parts[first_kv:], pasts, strict=True)
        return parts[:first_kv] + [
            self._with_memory(_CACHE_NAMES[letter], new, old, context) for letter, new, old in kv
        ]

    def _heads(self, projected: Tensor, context: Context, remembered: bool = False) -> list[Tensor]:
        """Split (B, t, ·) into a (B, H or G, t, w) for each of Q, K and V, with QK-norm and RoPE.

        The memory, `remembered`, has no queries.
        """
        names = self.projected.removeprefix("q") if remembered else self.projected
        counts = [self.shape.n_heads if name == "q" else self.kv_heads for name in names]
        parts = projected.unflatten(-1, (-1, self.shape.head_width)).split(counts, 2)
        heads = []
        for name, part in zip(names, parts, strict=True):
            if name != "v" and self.shape.qk_norm:
                part = self.query_norm(part) if name == "q" else self.key_norm(part)
            if name != "v" and self.shape.positions == "rotary":
                part = context.placement.rotate(part, remembered)
            heads.append(part.to(projected.dtype).transpose(1, 2))
        return heads

    def _with_memory(self, name: str, new: Tensor, past: Tensor | None, context: Context) -> Tensor:
        """Prepend the memory's keys or values: `past`, or else the KV cache, which it updates."""
        if past is not None:
            return torch.cat([past.transpose(1, 2), new.transpose(1, 2)], 1).transpose(1, 2)
        if (cache := context.cache) is None:
            return new
        if name not in cache:
            memory = context.placement.span.memory
            cache[name] = Window(min(memory, self.lookback or memory))
        return cache[name].extend(new)

    def _scores(self, query: Tensor, key: Tensor, context: Context) -> Tensor:
        """The attention scores (B, H, n, k), scaled and unmasked."""
        key = for_each_head(key, query)
        if not self.relative:
            return (query * self.scale) @ key.mT
        by_distance = self._distance_scores(query, context)
        return (self._for_content(query, context) * self.scale) @ key.mT + by_distance

    def _attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        """The heads' outputs (B, H, n, w) by the fastest kernel, when nothing needs the scores."""
        placement, drop = context.placement, self._dropout
        if context.constants is not None:
            return flex(query, key, value, context.constants)
        if placement.unmasked:
            return fused_attention(query, key, value, None, drop)
        if not self.relative and placement.plainly_causal:
            return fused_attention(query, key, value, None, drop, causal=True)
        # The kernel's own causal mask is aligned wrongly when keys outnumber queries.
        mask = placement.mask
        if self.relative:
            mask = self._distance_scores(query, context) + mask
            query = self._for_content(query, context)
        return fused_attention(query, key, value, mask, drop)

    def _for_content(self, query: Tensor, context: Context) -> Tensor:
        """Transformer-XL's q + u, which is multiplied with the keys."""
        assert context.placement.content_bias is not None
        return query + context.placement.content_bias[:, None]

    def _for_position(self, query: Tensor, context: Context) -> Tensor:
        """Transformer-XL's q + v, scaled, which is multiplied with the projected distances."""
        assert context.placement.position_bias is not None
        return (query + context.placement.position_bias[:, None]) * self.scale

    def _distance_scores(self, query: Tensor, context: Context) -> Tensor:
        """Transformer-XL's scaled position term (B, H, n, k)."""
        placement = context.placement
        queries, keys = placement.queries, placement.keys
        cache = {} if context.cache is None else context.cache
        if "distances" not in cache or cache["distances"].shape[-1] <= keys:
            projected = self.distance(placement.distances).unflatten(-1, (self.shape.n_heads, -1))
            cache["distances"] = projected.permute(1, 2, 0).contiguous()
        by_distance = self._for_position(query, context) @ cache["distances"][..., -keys - 1 :]
        # The relative shift. Column c holds the distance k - c, so row i is wanted from column
        # n - i on. Reading rows of k + 1 as rows of k shifts each by that much, without a copy.
        return by_distance.flatten(2)[..., queries:].unflatten(2, (queries, keys))

    def flops(self, keys: int) -> int:
        products = 3 if self.relative else 2  # scores, values and the position term
        return (
            4 * self.shape.d_model * (self.width + self.kv_width) + 2 * self.width * products * keys
        )

    def cache_size(self, keys: int) -> int:
        return 2 * self.kv_width * keys

    def activations(self, queries: int, keys: int) -> int:
        kept = 2 * self.shape.d_model * keys + self.width * (3 * queries + 2 * keys)
        if self.shape.qk_norm:
            kept += 2 * (self.width * queries + self.kv_width * keys)
        # The score matrices that are saved. The fused kernel saves none, but it has no gradient
        # for a position term.
        if self.shape.attention_dropout:
            matrices = 3
        elif self.explicit:
            matrices = 2
        else:
            matrices = 1 if self.relative else 0
        return kept + matrices * self.shape.n_heads * queries * keys

    def spared_on_cuda(self, queries: int, keys: int) -> int:
        # The fused kernels draw the dropout mask again in the backward pass. They need a head
        # width that is a multiple of 8.
        if self.explicit or not self.shape.attention_dropout or self.shape.head_width % 8:
            return 0
        matrices = 2 if self.relative else 3
        return matrices * self.shape.n_heads * queries * keys


@register
class ResidualAttention(Attention):
    """RealFormer: the softmax takes this block's scores plus those that earlier ones carried."""

    letter = "r"
    name = "residual attention"
    reads_scores = explicit = True

    class Options(Attention.Options):
        mean: bool = False  # attend with the running mean of the scores; still pass on their sum

    def exchange(self, scores: Tensor, context: Context) -> Tensor:
        if context.carried is None:
            return super().exchange(scores, context)
        total = _with_heads(context.carried.scores, scores.shape[1]) + scores
        depth = context.carried.depth + 1
        context.carried = Carried(_with_heads(total, self.model_heads), depth)
        return total / depth if self.options.mean else total


class AttentionVariant(Attention):
    """The base of other kinds of attention, most of which override `attend`.

    The scores that are carried to an `r` pass them unchanged.
    """

    writes_scores = traceable = any_mask = False
    standard_qkv = True  # it has Q, K and V as `s` does, so QK-norm and grouped queries apply

    def __init__(self, shape: Shape, options: Block.Options) -> None:
        if not self.standard_qkv:  # Like a convolution, it has nothing for QK-norm to apply to.
            shape = shape.model_copy(update={"qk_norm": False})
        super().__init__(shape, options)

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        if not cls.standard_qkv and kv_heads(options, shape) != shape.n_heads:
            return "it has no grouped-query attention, so set model.kv_heads=null"
        return super().objection(options, shape)

    def transform(self, x: Tensor, context: Context) -> Tensor:
        query, key, value = context.once(self.qkv, lambda: self._project(x, context))
        key, value = for_each_head(key, query), for_each_head(value, query)
        return self._merge(self.attend(query, key, value, context))

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        """Queries (B, H, n, w), and keys and values (B, H, k, w), to (B, H, n, w)."""
        if not context.watching:
            return self._attend(query, key, value, context)
        weights = (self._scores(query, key, context) + context.placement.mask).softmax(-1)
        return self._weigh(weights, value, context)

    def spared_on_cuda(self, queries: int, keys: int) -> int:
        return 0  # A variant may hold scores of its own.


def attention_shape(options: Any, shape: Shape) -> Shape:
    """The model's shape, with the number of heads that an attention block's options ask for."""
    heads = options.heads if isinstance(options, Attention.Options) else None
    if heads is None or heads == shape.n_heads:
        return shape
    groups = shape.kv_heads and math.gcd(shape.kv_heads, heads)
    sizes = {"n_heads": heads, "kv_heads": groups, "d_head": shape.head_width}
    return shape.model_copy(update=sizes)


def kv_heads(options: Any, shape: Shape) -> int:
    """An attention block's number of key-value heads. Not every variant has that option."""
    return getattr(options, "kv_heads", None) or shape.kv_heads or shape.n_heads


def _with_heads(scores: Tensor, heads: int) -> Tensor:
    """Scores (B, H, n, k), cut or padded with zeros. They are carried with the model's heads."""
    missing = heads - scores.shape[1]
    return pad(scores, (0, 0, 0, 0, 0, missing)) if missing else scores
