"""What a block declares about itself: its letter, options and flags.

Architecture strings, budgets and `export` need no more than this, so they start without PyTorch.
For that reason the blocks that the presets search are declared here and implemented in `blocks/`.
Every other block does both in one class.
"""

import math
from typing import Any, ClassVar

from pydantic import Field, model_validator

from .config import Settings, Shape


class Kind:
    """The part of a `Block` that needs no PyTorch."""

    letter: ClassVar[str]
    name: ClassVar[str]
    causal: ClassVar[bool] = True  # it can keep later tokens from changing earlier outputs
    attends: ClassVar[bool] = False  # it mixes tokens, and so needs memory of earlier segments
    recurrent: ClassVar[bool] = False  # it mixes them through a state of fixed size: no attention
    crosses: ClassVar[bool] = False  # it reads a translator's encoded source
    skips: ClassVar[bool] = False  # it returns its input, and so is left out of strings
    reads_scores: ClassVar[bool] = False  # it uses earlier attention scores, `Context.carried`
    writes_scores: ClassVar[bool] = False  # it replaces them with its own
    family: ClassVar[str | None] = None  # blocks of one family may share weights in a supernet
    # It can be captured in a CUDA graph: its work depends on shapes alone, and all that changes
    # in its cache is in `Window`s.
    replayable: bool = False
    traceable: ClassVar[bool] = True  # torch.compile may try to trace it
    any_mask: ClassVar[bool] = False  # it follows any `placement.mask`, with tokens in any order
    bounded: ClassVar[bool] = False  # it has weights for `max_length` positions, and no more
    explicit: ClassVar[bool] = False  # it materialises the whole score matrix

    class Options(Settings):
        """The options in brackets after the letter, as in `f[inner=1024]`."""

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        """Why it cannot work with these settings, if it cannot."""
        return None

    @classmethod
    def exportable(cls, shape: Shape) -> bool:
        """Whether the ONNX export may try it."""
        return cls.traceable


class AttentionKind(Kind):
    letter = "s"
    name = "self-attention"
    attends = True
    writes_scores = True
    family: ClassVar[str | None] = "attention"
    replayable = True
    any_mask = True

    class Options(Kind.Options):
        heads: int | None = Field(default=None, ge=1, le=2**12)  # each as wide as the model's
        kv_heads: int | None = Field(default=None, ge=1, le=2**12)  # default: the model's

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        own = with_own_heads(options, shape)
        if own != shape and shape.positions == "relative":
            return "relative positions have weights for the model's heads, so leave heads out"
        if own.n_heads % (count := kv_heads(options, own)):
            return f"kv_heads ({count}) must divide the number of heads ({own.n_heads})"
        return None


def with_own_heads(options: Any, shape: Shape) -> Shape:
    """The model's shape, with an attention block's own number of heads."""
    heads = options.heads if isinstance(options, AttentionKind.Options) else None
    if heads is None or heads == shape.n_heads:
        return shape
    groups = shape.kv_heads and math.gcd(shape.kv_heads, heads)
    own = {"n_heads": heads, "kv_heads": groups, "d_head": shape.head_width}
    return shape.model_copy(update=own)


def kv_heads(options: Any, shape: Shape) -> int:
    """The number of key-value heads of an attention block, whose options may not have that one."""
    return getattr(options, "kv_heads", None) or shape.kv_heads or shape.n_heads


class ResidualAttentionKind(AttentionKind):
    letter = "r"
    name = "residual attention"
    reads_scores = True
    explicit = True

    class Options(AttentionKind.Options):
        mean: bool = False  # attend with the running mean of the scores; still pass on their sum


class CrossAttentionKind(Kind):
    letter = "x"
    name = "cross-attention"
    attends = crosses = replayable = True
    traceable = False
    family = "cross-attention"

    class Options(Kind.Options):
        residual: bool = False  # add the scores of the earlier ones that have this option
        mean: bool = False  # as in `r`

        @model_validator(mode="after")
        def _check_mean(self) -> "CrossAttentionKind.Options":
            if self.mean and not self.residual:
                raise ValueError("mean is that of residual scores, so write x[residual,mean]")
            return self

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        if not shape.encoder_decoder:
            return "cross-attention needs --task translate, and a repeat needs its count, as in x6"
        return "cross-attention belongs to the decoder, behind the '|'" if shape.encoder else None


class LinkedAttentionKind(AttentionKind):
    letter = "g"
    name = "linked global-local attention"
    causal = writes_scores = traceable = any_mask = replayable = False

    class Options(Kind.Options):
        radius: int = Field(default=84, ge=1, le=2**12)  # long tokens on each side
        globals: bool = True  # false: the window alone
        residual: bool = False  # add the scores of the earlier ones that have this option


class FeedForwardKind(Kind):
    letter = "f"
    name = "feed-forward"
    replayable = True

    class Options(Kind.Options):
        inner: int | None = Field(default=None, ge=1, le=2**20)  # default: the model's d_inner
        scale: float = Field(default=1.0, gt=0, le=64)  # times `inner`: it suits any model width

        def width(self, shape: Shape) -> int:
            return max(1, round(self.scale * (self.inner or shape.inner_width)))


class IdentityKind(Kind):
    letter = "i"
    name = "identity"
    skips = True
    replayable = True


class RecurrentKind(Kind):
    attends = recurrent = True


class ConvolutionKind(RecurrentKind):
    letter = "c"
    name = "gated short convolution"
    replayable = True

    class Options(Kind.Options):
        kernel: int = Field(default=3, ge=2, le=64)  # the tokens that it sees, its own included


class DeltaNetKind(RecurrentKind):
    letter = "d"
    name = "Gated DeltaNet"
    replayable = True
    traceable = False  # The compiler would unroll its loop over chunks.

    class Options(Kind.Options):
        heads: int | None = Field(default=None, ge=1, le=2**12)  # of values; default: the model's
        key_heads: int | None = Field(default=None, ge=1, le=2**12)  # default: `heads`
        kernel: int = Field(default=4, ge=2, le=64)  # of the convolution on Q, K and V

    @classmethod
    def objection(cls, options: Any, shape: Shape) -> str | None:
        if (heads := options.heads or shape.n_heads) % (options.key_heads or 1):
            return f"key_heads ({options.key_heads}) must divide the number of heads ({heads})"
        return None

    @classmethod
    def exportable(cls, shape: Shape) -> bool:
        return not shape.encoder


# Version 0.1.0 left these letters to plug-ins, so a plug-in that registers one still gets it.
YIELDING: dict[str, type[Kind]] = {
    kind.letter: kind for kind in (ConvolutionKind, DeltaNetKind, LinkedAttentionKind)
}
KINDS: dict[str, type[Kind]] = {
    kind.letter: kind
    for kind in (
        *(AttentionKind, FeedForwardKind, IdentityKind, ResidualAttentionKind),
        CrossAttentionKind,
    )
} | YIELDING


def yields_letter(letter: str) -> bool:
    """Whether `letter` stands for a built-in block that a plug-in may still replace."""
    return letter in YIELDING and KINDS.get(letter) is YIELDING[letter]
