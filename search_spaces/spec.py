"""A block as a string names it: a letter and its options."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .config import Shape
from .errors import InputError
from .kinds import Kind
from .plugins import find_kind

if TYPE_CHECKING:
    from .blocks import Block


@dataclass(frozen=True, order=True)
class BlockSpec:
    letter: str
    options: tuple[tuple[str, Any], ...] = ()  # sorted by name, without defaults

    @property
    def kind(self) -> type[Kind]:
        if (kind := find_kind(self.letter)) is None:
            raise InputError(f"'{self.letter}' is not a block.")
        return kind

    @property
    def settings(self) -> Any:
        return self.kind.Options(**dict(self.options))

    def require_fit(self, shape: Shape) -> None:
        reason = self.kind.objection(self.settings, shape)
        if not (reason or shape.encoder or self.kind.causal):
            reason = "it cannot be causal, so it would see its own targets"
        if reason:
            raise InputError(f"'{self}' does not fit this model: {reason}.")

    def takes_over(self, other: "BlockSpec") -> bool:
        """Whether it can start from the weights of `other`."""
        return self == other or (self.kind.family or self) == other.kind.family

    def build(self, shape: Shape) -> "Block":
        from .blocks import BLOCKS  # This loads PyTorch.

        self.require_fit(shape)
        return BLOCKS[self.letter](shape, self.settings)

    def __str__(self) -> str:
        options = ",".join(f"{name}={str(value).lower()}" for name, value in self.options)
        return f"{self.letter}[{options}]" if options else self.letter
