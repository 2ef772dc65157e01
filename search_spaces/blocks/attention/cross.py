"""Cross-attention (`x`): a translator's decoder attends to the encoded source sentence.

Shapes: S sentences, B rows (S times the beams), H heads, w head width, n tokens, s source tokens.

Vaswani et al., "Attention Is All You Need", 2017, arXiv:1706.03762.
"""

from typing import Any

from pydantic import model_validator
from torch import Tensor, nn
from torch.nn.functional import dropout

from ...config import Shape
from ...kernels import for_each_head, fused_attention
from ...layers import build_norm
from ...positions import Source
from ..base import Context, Sublayer, register


@register
class CrossAttention(Sublayer):
    letter = "x"
    name = "cross-attention"
    family = "cross-attention"
    attends = crosses = replayable = True
    traceable = False

    class Options(Sublayer.Options):
        residual: bool = False  # add the scores of the earlier ones that have this option
        mean: bool = False  # as in `r`

        @model_validator(mode="after")
        def _check_mean(self) -> "CrossAttention.Options":
            if self.mean and not self.residual:
                raise ValueError("mean is that of residual scores, so write x[residual,mean]")
            return self

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.width = shape.n_heads * shape.head_width
        self.kv_width = (shape.kv_heads or shape.n_heads) * shape.head_width
        self.query = nn.Linear(shape.d_model, self.width, shape.bias)
        self.kv = nn.Linear(shape.d_model, 2 * self.kv_width, shape.bias)
        self.out = nn.Linear(self.width, shape.d_model, shape.bias)
        self.query_norm, self.key_norm = (
            build_norm(shape, "rms", shape.head_width) if shape.qk_norm else nn.Identity()
            for _ in range(2)
        )

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        if not shape.encoder_decoder:
            return "cross-attention needs --task translate, and a repeat needs its count, as in x6"
        return "cross-attention belongs to the decoder, behind the '|'" if shape.encoder else None

    @classmethod
    def exportable(cls, shape: Shape) -> bool:
        return True

    def transform(self, x: Tensor, context: Context) -> Tensor:
        source = context.placement.source
        assert source is not None, "a translator's decoder needs `Memory.source`"
        key, value = self.keys_and_values(source, cached=context.cache is not None)
        # A sentence's beams stand in for more queries, so its K and V are kept and read once.
        query = self._heads(self.query(x).reshape(key.shape[0], -1, self.width))
        query = self.query_norm(query).to(value.dtype)
        drop = self.shape.attention_dropout if self.training else 0.0
        if self.options.residual:
            scores = (query * self.shape.head_width**-0.5) @ for_each_head(key, query).mT
            # RealFormer's sum of scores (S, H, n, s), kept apart from that of self-attention.
            scores = context.accumulate("cross-attention scores", scores)
            depth = context.accumulate("cross-attention depth", scores.new_ones(()))
            if self.options.mean:
                scores = scores / depth
            weights = (scores if source.mask is None else scores + source.mask).softmax(-1)
            heads = dropout(weights, drop) @ for_each_head(value, query)
        else:
            heads = fused_attention(query, key, value, source.mask, drop)
        return self.out(heads.transpose(1, 2).flatten(2)).view_as(x)

    def _heads(self, projected: Tensor) -> Tensor:
        """(S, t, ·) to (S, heads, t, w)."""
        return projected.unflatten(-1, (-1, self.shape.head_width)).transpose(1, 2)

    def keys_and_values(self, source: Source, cached: bool) -> list[Tensor]:
        if cached and self.number in source.projected:
            return source.projected[self.number]
        key, value = map(self._heads, self.kv(source.states).chunk(2, -1))
        parts = [self.key_norm(key).to(value.dtype), value]
        if cached:
            source.projected[self.number] = parts
        return parts

    def flops(self, keys: int) -> int:
        """For a source as long as the translation."""
        return 4 * self.shape.d_model * (self.width + self.kv_width) + 4 * self.width * keys

    def cache_size(self, keys: int) -> int:
        return 2 * self.kv_width * keys

    def activations(self, queries: int, keys: int) -> int:
        kept = queries * (2 * self.shape.d_model + 3 * self.width) + 2 * self.width * keys
        return kept + 2 * self.shape.n_heads * queries * keys
