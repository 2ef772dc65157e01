"""What blocks declare. Strings, budgets and `export` need no more, and so start without PyTorch.

The four usual blocks declare themselves here and compute in `blocks/`. Others do both in one class.
"""

from typing import Any, ClassVar

from pydantic import Field

from .config import Settings, Shape


class Kind:
    letter: ClassVar[str]
    name: ClassVar[str]
    causal: ClassVar[bool] = True  # it can keep later tokens from changing earlier outputs
    attends: ClassVar[bool] = False  # it mixes tokens, and so needs memory of earlier segments
    skips: ClassVar[bool] = False  # it returns its input, and so is left out of strings
    reads_scores: ClassVar[bool] = False
    writes_scores: ClassVar[bool] = False
    family: ClassVar[str | None] = None  # blocks of one family may share weights in a supernet
    # Its work depends on shapes alone, and what changes in its cache is in `Window`s. Only then
    # can a step be recorded once and replayed.
    replayable: bool = False
    traceable: ClassVar[bool] = True  # the compiler may try to trace it
    any_mask: ClassVar[bool] = False  # it attends as `placement.mask` says, in whatever order
    bounded: ClassVar[bool] = False  # it has weights for `max_length` positions
    explicit: ClassVar[bool] = False  # it builds the whole score matrix

    class Options(Settings):
        """What may stand in brackets behind the letter."""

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
        mean: bool = False  # attend with the running mean of the scores; their sum still travels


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
