"""The base of all settings, and those that every block of a network shares."""

from dataclasses import dataclass
from typing import Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, model_validator

S = TypeVar("S", bound="Shape")


class Settings(BaseModel):
    """Typed, immutable settings that refuse unknown keys."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False)


class Shape(Settings):
    """The model's sizes and conventions, as far as blocks need them."""

    d_model: int = Field(default=64, ge=2)
    n_heads: int = Field(default=2, ge=1)
    kv_heads: int | None = Field(default=None, ge=1)  # grouped-query attention; default: n_heads
    d_head: int | None = Field(default=None, ge=1)  # default: d_model / n_heads
    d_inner: int | None = Field(default=None, ge=1)  # default: see `inner_width`
    norm: Literal["pre", "post"] = "pre"
    norm_type: Literal["layer", "rms"] = "layer"  # LayerNorm or RMSNorm
    norm_eps: float = Field(default=1e-5, gt=0)
    qk_norm: bool = False  # an RMSNorm on each head's queries and keys, before RoPE
    bias: bool = True  # false: none in the blocks, the norms or the language-model head
    admin: bool = False  # ADMIN: post-norm, with a learned weight on each residual connection
    encoder: bool = False  # bidirectional attention, with BERT's biases, embedding and head
    encoder_decoder: bool = False  # a translator: this is its decoder's shape; see `of_encoder`
    # RoPE, Transformer-XL's, BERT's, or the first Transformer's
    positions: Literal["rotary", "relative", "learned", "sinusoidal"] = "rotary"
    rope_base: float = Field(default=10000.0, gt=1)
    max_length: int = Field(default=512, ge=1, le=2**20)  # positions that have learned weights
    activation: Literal["relu", "gelu", "swiglu"] = "relu"
    dropout: float = Field(default=0.0, ge=0, lt=1)
    attention_dropout: float = Field(default=0.0, ge=0, lt=1)

    @property
    def head_width(self) -> int:
        return self.d_head or self.d_model // self.n_heads

    @property
    def inner_width(self) -> int:
        """By default 4 * d_model. SwiGLU has a third matrix, and so takes two thirds of that.

        That is rounded to a multiple of 32, on which matrix kernels and quantization work.
        """
        if self.activation == "swiglu":
            return self.d_inner or 32 * max(1, round(self.d_model * 8 / 3 / 32))
        return self.d_inner or 4 * self.d_model

    def of_encoder(self: S) -> S:
        return self.model_copy(update={"encoder": True})

    @model_validator(mode="after")
    def _check_widths(self) -> "Shape":
        if self.d_head is None and self.d_model % self.n_heads:
            raise ValueError(
                f"d_model ({self.d_model}) must be a multiple of n_heads ({self.n_heads}), "
                "unless d_head is set"
            )
        if self.n_heads % (self.kv_heads or 1):
            raise ValueError(f"kv_heads ({self.kv_heads}) must divide n_heads ({self.n_heads})")
        if self.positions == "rotary" and self.head_width % 2:
            raise ValueError(f"rotary positions need an even head width, not {self.head_width}")
        if self.positions in ("relative", "sinusoidal") and self.d_model % 2:
            raise ValueError(f"{self.positions} positions need an even d_model, not {self.d_model}")
        return self

    @model_validator(mode="after")
    def _check_conventions(self) -> "Shape":
        if self.admin and self.norm != "post":
            raise ValueError("admin is for post-norm stacks: set model.norm=post")
        if self.positions != "rotary" and self.rope_base != Shape.model_fields["rope_base"].default:
            raise ValueError("rope_base is for RoPE: set model.positions=rotary")
        if self.encoder_decoder and self.positions not in ("rotary", "sinusoidal"):
            raise ValueError("a translator takes rotary or sinusoidal positions")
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
