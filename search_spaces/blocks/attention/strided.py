"""The Sparse Transformer's strided and fixed patterns. Every head has both parts of a pattern.

Child et al., "Generating Long Sequences with Sparse Transformers", 2019, arXiv:1904.10509.
"""

from collections.abc import Sequence
from functools import lru_cache
from typing import Literal

import torch
from pydantic import Field, model_validator

from ...config import Shape
from ..base import register
from .sparse import Geometry, SparseAttention, Tiles, band
from .window import window


@register
class StridedAttention(SparseAttention):
    letter = "t"
    name = "strided or fixed attention"

    class Options(SparseAttention.Options):
        pattern: Literal["strided", "fixed"] = "strided"
        stride: int = Field(default=8, ge=2, le=2**12)  # cheapest near √(context length)
        summary: int = Field(default=1, ge=1)  # the last tokens of each chunk, which all can see

        @model_validator(mode="after")
        def _check_summary(self) -> "StridedAttention.Options":
            if self.summary > (self.stride if self.pattern == "fixed" else 1):
                raise ValueError("summary is for pattern=fixed, and at most the stride")
            return self

    def __init__(self, shape: Shape, options: Options) -> None:
        super().__init__(shape, options)
        self.period = options.stride if options.pattern == "fixed" else 1
        self.replayable = self.period == 1

    def parts(self, geometry: Geometry) -> Sequence[Tiles]:
        if self.options.pattern == "fixed":
            return _fixed(geometry, self.options.stride, self.options.summary)
        return _strided(geometry, self.options.stride)

    def seen_keys(self, keys: int) -> int:
        stride = self.options.stride
        sides = 2 if self.shape.encoder and self.period == 1 else 1
        return min(keys, sides * stride + keys * self.options.summary // stride)


@lru_cache(maxsize=16)
def _strided(geometry: Geometry, stride: int) -> list[Tiles]:
    steps = geometry.keys // stride
    far = band(*geometry[:2], steps, 0 if geometry.causal else steps, stride)
    return [window(geometry, stride - 1), Tiles.of(far, geometry, lambda query, key: query != key)]


@lru_cache(maxsize=16)
def _fixed(geometry: Geometry, stride: int, summary: int) -> list[Tiles]:
    near = band(*geometry[:2], stride - 1, 0 if geometry.causal else stride - 1)
    parts = [Tiles.of(near, geometry, lambda query, key: query // stride == key // stride)]
    keys = torch.arange(geometry.keys)
    summary_keys = keys[(keys + geometry.origin) % stride >= stride - summary]
    if len(summary_keys):
        far = torch.arange(geometry.queries)[None], summary_keys[None]
        parts.append(Tiles.of(far, geometry, lambda query, key: query // stride != key // stride))
    return parts
