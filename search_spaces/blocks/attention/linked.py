"""ETC's attention over a structured input (`g`), whose global tokens are a part of the row.

Long tokens see a window of their paragraph and every global token. Global tokens see each other and
their own long tokens. Each pair has a learned label: its distance, or its relation. Without a
`Structure` there are no global tokens. Unlike in `e`, the task says what the global tokens are, and
the feed-forward blocks work on them too.

Shapes: dense.py's, and G global tokens, L long tokens. Memory grows as L·(radius + G).
"""

import torch
from pydantic import Field
from torch import Tensor, nn
from torch.nn.functional import dropout, pad

from ...config import Shape
from ...structure import RELATIONS, Structure
from ..base import ATTENTION_MAP, Block, Context, register
from .dense import AttentionVariant
from .global_local import local_scores
from .sparse import hiding

_UP, _DOWN, _AMONG, _DISTANCES = (k * RELATIONS for k in range(4))  # where their labels begin
_LINK_BIAS = 2.0  # Linked pairs start ahead, or a pretrained model would take long to find them.


@register
class LinkedAttention(AttentionVariant):
    letter = "g"
    name = "linked global-local attention"
    causal = replayable = False

    class Options(Block.Options):
        radius: int = Field(default=84, ge=1, le=2**12)  # long tokens on each side
        globals: bool = True  # false: the window alone
        residual: bool = False  # add the scores of the earlier ones that have this option

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        count = _DISTANCES + 2 * options.radius + 1
        self.labels = nn.Parameter(torch.zeros(shape.n_heads, count, shape.head_width))
        bias = _link_bias(count) * (not options.residual)
        self.label_bias = nn.Parameter(bias.repeat(shape.n_heads))  # 1-D: no decay

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        placement, radius = context.placement, self.options.radius
        structure, real = placement.structure, placement.arrangement.real
        count = 0 if structure is None else structure.parents.shape[1]
        hidden = hiding(query.dtype)
        query = query * self.scale
        labelled = query @ self.labels.mT + self._bias(context)

        long_query, by_distance = query[:, :, count:], labelled[:, :, count:, _DISTANCES:]
        tiles, near = local_scores(long_query, key[:, :, count:], by_distance, radius, context)
        mask = tiles.padded_mask(None if real is None else real[:, count:])
        if structure is not None:
            parts = structure.parts
            same = parts[:, tiles.queries, None] == parts[:, tiles.keys][:, :, None]
            mask = mask.where(same[:, :, None], hidden)
        scores = self._with_earlier("near", near, context) + mask
        long_values = tiles.of_keys(value[:, :, count:])
        if structure is None or not self.options.globals:
            weights = scores.softmax(-1)
            if context.watching:
                context.hand_on(ATTENTION_MAP, tiles.dense(weights))
            return pad(tiles.join(dropout(weights, self._dropout) @ long_values), (0, 0, count, 0))

        links = structure.links[:, None].long()
        up = query[:, :, count:] @ key[:, :, :count].mT
        up = up + labelled[:, :, count:, _UP:_DOWN].gather(-1, links.expand_as(up))
        up = self._with_earlier("up", up, context)
        if real is not None:
            up = up.where(real[:, None, None, :count], hidden)
        weights = dropout(torch.cat([scores, tiles.of_queries(up)], -1).softmax(-1), self._dropout)
        near, up = weights.split([near.shape[-1], count], -1)
        long = tiles.join(near @ long_values) + tiles.join(up) @ value[:, :, :count]
        down = self._down(query[:, :, :count], key, labelled[:, :, :count], structure, context)
        return torch.cat([down @ value, long], 2)

    def _down(
        self, query: Tensor, key: Tensor, labelled: Tensor, structure: Structure, context: Context
    ) -> Tensor:
        """The global tokens' attention weights (B, H, G, G + L)."""
        links, real = structure.links.mT, context.placement.arrangement.real
        index = torch.cat([_AMONG + structure.among_globals(), _DOWN + links.long()], -1)
        scores = query @ key.mT
        scores = scores + labelled.gather(-1, index[:, None].expand_as(scores))
        scores = self._with_earlier("down", scores, context)
        seen = pad((links > 0) | structure.free[..., None], (query.shape[2], 0), value=True)
        seen = seen if real is None else seen & real[:, None]
        return dropout(scores.where(seen[:, None], hiding(scores.dtype)).softmax(-1), self._dropout)

    def _bias(self, context: Context) -> Tensor:
        """(H, 1, labels). Residual scores get the links' bias only once, or it would dominate."""
        bias = self.label_bias.view(len(self.labels), 1, -1)
        if self.options.residual and self._chain("up") not in context.parcels:
            return bias + _link_bias(bias.shape[-1], bias.device).to(bias.dtype)
        return bias

    def _with_earlier(self, which: str, scores: Tensor, context: Context) -> Tensor:
        """Residual attention, as in RealFormer, among the blocks with this option and radius."""
        return context.accumulate(self._chain(which), scores) if self.options.residual else scores

    def _chain(self, which: str) -> str:
        return f"linked {which} scores of {self.options.radius}"

    def _seen(self, keys: int) -> int:
        """The scores for each token, if a twelfth of the row is global."""
        return min(keys, 3 * self.options.radius) + self.options.globals * keys // 6

    def flops(self, keys: int) -> int:
        return super().flops(self._seen(keys) + self.options.radius)

    def activations(self, queries: int, keys: int) -> int:
        scores = (4 + self.options.residual) * self.shape.n_heads * self._seen(keys)
        return queries * (2 * self.shape.d_model + 12 * self.width + scores)


def _link_bias(count: int, device: torch.device | None = None) -> Tensor:
    labels = torch.arange(count, device=device)
    return _LINK_BIAS * ((labels % RELATIONS > 0) & (labels < _AMONG))
