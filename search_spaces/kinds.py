"""What a block declares about itself: its letter, options and flags.

Architecture strings, budgets and `export` need no more than this, so they start without PyTorch.
For that reason `s`, `f`, `i` and `r` are declared here and implemented in `blocks/`. Every other
block does both in one class.
"""

from typing import Any, ClassVar

from pydantic import Field

from .config import Settings, Shape


class Kind:
    """The part of a `Block` that needs no PyTorch."""

    letter: ClassVar[str]
    name: ClassVar[str]
    causal: ClassVar[bool] = True  # it can keep later tokens from changing earlier outputs
    attends: ClassVar[bool] = False  # it mixes tokens, and so needs memory of earlier segments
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


class ResidualAttentionKind(AttentionKind):
    letter = "r"
    name = "residual attention"
    reads_scores = True
    explicit = True

    class Options(Kind.Options):
        mean: bool = False  # attend with the running mean of the scores; still pass on their sum


class FeedForwardKind(Kind):
    letter = "f"
    name = "feed-forward"
    replayable = True

    class Options(Kind.Options):
        inner: int | None = Field(default=None, ge=1, le=2**20)  # default: the model's d_inner


class IdentityKind(Kind):
    letter = "i"
    name = "identity"
    skips = True
    replayable = True


KINDS: dict[str, type[Kind]] = {
    kind.letter: kind
    for kind in (AttentionKind, FeedForwardKind, IdentityKind, ResidualAttentionKind)
}
