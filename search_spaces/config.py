"""The base of all settings, and those that every block of a network shares."""

from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, model_validator


class Settings(BaseModel):
    """Typed, immutable settings that refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Shape(Settings):
    """The model's sizes and conventions, as far as blocks need them."""

    d_model: int = Field(default=64, ge=2)
    n_heads: int = Field(default=2, ge=1)
    d_head: int | None = Field(default=None, ge=1)  # default: d_model / n_heads
    d_inner: int | None = Field(default=None, ge=1)  # default: 4 * d_model
    norm: Literal["pre", "post"] = "pre"
    norm_eps: float = Field(default=1e-5, gt=0)
    admin: bool = False  # ADMIN: post-norm, with a learned weight on each residual connection
    encoder: bool = False  # bidirectional attention, with BERT's biases, embedding and head
    positions: Literal["rotary", "relative", "learned"] = "rotary"  # RoPE, Transformer-XL or BERT
    max_length: int = Field(default=512, ge=1, le=2**20)  # positions that have learned weights
    activation: Literal["relu", "gelu"] = "relu"
    dropout: float = Field(default=0.0, ge=0, lt=1)
    attention_dropout: float = Field(default=0.0, ge=0, lt=1)

    @property
    def head_width(self) -> int:
        return self.d_head or self.d_model // self.n_heads

    @property
    def inner_width(self) -> int:
        return self.d_inner or 4 * self.d_model

    @model_validator(mode="after")
    def _check_widths(self) -> "Shape":
        if self.d_head is None and self.d_model % self.n_heads:
            raise ValueError(
                f"d_model ({self.d_model}) must be a multiple of n_heads ({self.n_heads}), "
                "unless d_head is set"
            )
        if self.positions == "rotary" and self.head_width % 2:
            raise ValueError(f"rotary positions need an even head width, not {self.head_width}")
        if self.positions == "relative" and self.d_model % 2:
            raise ValueError(f"relative positions need an even d_model, not {self.d_model}")
        return self

    @model_validator(mode="after")
    def _check_conventions(self) -> "Shape":
        if self.admin and self.norm != "post":
            raise ValueError("admin is for post-norm stacks: set model.norm=post")
        if self.positions == "relative" and self.encoder:
            raise ValueError(
                "relative positions only look back: an encoder takes learned or rotary"
            )
        if self.positions == "learned" and not self.encoder:
            raise ValueError("learned positions are for encoders: set task=mlm, or take rotary")
        return self


@dataclass(frozen=True)
class Span:
    """How far back a decoder attends: Transformer-XL's mem_len, clamp_len and same_length."""

    memory: int = 0  # tokens remembered from earlier segments
    clamp: int = 0  # relative distances beyond this count as this; 0 for no limit
    same_length: bool = False  # every token sees `memory` keys at most, itself included
