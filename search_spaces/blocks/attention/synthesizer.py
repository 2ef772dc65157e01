"""Synthesizer: attention logits that come from the query's token or position alone.

Tay et al., "Synthesizer: Rethinking Self-Attention in Transformer Models", 2020, arXiv:2005.00743.
"""

import math
from typing import Literal

import torch
from pydantic import Field, model_validator
from torch import Tensor, nn

from ...config import Shape
from ..base import Block, Context, register
from .dense import AttentionVariant


@register
class Synthesizer(AttentionVariant):
    letter = "y"
    name = "Synthesizer attention"
    bounded = explicit = True
    family = None
    standard_qkv = False
    replayable = False  # Its logits depend on how many tokens have gone before.

    class Options(Block.Options):
        form: Literal["dense", "random", "fixed"] = "dense"  # fixed: random, and never trained
        factorized: bool = False
        rank: int = Field(default=8, ge=1, le=2**12)  # of the factorized random forms
        mixed: bool = False  # blend the logits with the dot products

        @model_validator(mode="after")
        def _check_rank(self) -> "Synthesizer.Options":
            if self.rank != 8 and (self.form == "dense" or not self.factorized):
                raise ValueError("rank is for the factorized random forms")
            return self

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        heads, length, width = shape.n_heads, shape.max_length, shape.head_width
        self.side = math.isqrt(length - 1) + 1  # of the square that the dense factors span
        if options.form == "dense":
            self.hidden = nn.Linear(shape.d_model, self.width, shape.bias)
            columns = 2 * self.side if options.factorized else length
            self.table = nn.Parameter(torch.randn(heads, width, columns) * width**-0.5)
        elif options.factorized:
            self.table = nn.Parameter(
                torch.randn(2, heads, length, options.rank) * options.rank**-0.25
            )
        else:
            self.table = nn.Parameter(torch.randn(heads, length, length))
        if options.mixed:
            self.blend = nn.Parameter(torch.zeros(1))

    def projections(self) -> str:
        return "qkv" if self.options.mixed else "v"

    def transform(self, x: Tensor, context: Context) -> Tensor:
        *query_and_key, value = self._project(x, context)
        rows, columns = self._places(context, x.device)
        logits = self._logits(x, rows, columns.clamp(0, self.shape.max_length - 1))
        if query_and_key:
            query, key = query_and_key
            blend = self.blend.sigmoid()
            logits = blend * logits + (1 - blend) * self._scores(query, key, context)
        logits = (logits + context.placement.mask).masked_fill(columns < 0, -torch.inf)
        weights = logits.softmax(-1).expand(len(x), -1, -1, -1)
        return self._merge(self._weigh(weights.to(value.dtype), value, context))

    def _places(self, context: Context, device: torch.device) -> tuple[Tensor, Tensor]:
        """The positions of the queries (n,) and their keys (n, k), capped at the context length."""
        placement, span = context.placement, context.placement.span
        queries, keys = placement.queries, placement.keys
        visible = span.memory if span.same_length else span.memory + queries
        length = min(self.shape.max_length, visible)
        steps = torch.arange(queries, device=device)
        rows = (steps + placement.seen).clamp(max=length - 1)
        return rows, (rows - steps - keys + queries)[:, None] + torch.arange(keys, device=device)

    def _logits(self, x: Tensor, rows: Tensor, columns: Tensor) -> Tensor:
        """(B or 1, H, n, k)."""
        options = self.options
        used = min(self.shape.max_length, int(columns.max()) + 1)
        table = self.table.detach() if options.form == "fixed" else self.table
        if options.form == "dense":
            hidden = self.hidden(x).relu().unflatten(-1, (self.shape.n_heads, -1)).transpose(1, 2)
            if options.factorized:
                coarse, fine = (hidden @ table).chunk(2, -1)
                coarse = coarse[..., : math.ceil(used / self.side), None]
                whole = (coarse * fine[..., None, :]).flatten(-2)
            else:
                whole = hidden @ table[..., :used]
        elif options.factorized:
            whole = (table[0][:, rows] @ table[1][:, :used].mT)[None]
        else:
            whole = table[None, :, :, :used].index_select(2, rows)
        return whole.gather(-1, columns.expand(*whole.shape[:2], -1, -1))

    def flops(self, keys: int) -> int:
        options, heads = self.options, self.shape.n_heads
        if options.form == "dense":
            logits = self.width * (2 * self.side if options.factorized else keys)
        elif options.factorized:
            logits = heads * options.rank * keys
        else:
            logits = 0
        products = 2 if options.mixed else 1
        return Block.flops(self, keys) + 2 * logits + 2 * self.width * keys * products

    def cache_size(self, keys: int) -> int:
        return self.width * keys * (2 if self.options.mixed else 1)
