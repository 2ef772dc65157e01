"""A block as a string names it: a letter and its options."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from .kinds import KINDS, Kind
from .shape import Shape

if TYPE_CHECKING:
    from .blocks import Block


@dataclass(frozen=True, order=True)
class BlockSpec:
    letter: str
    options: tuple[tuple[str, Any], ...] = ()  # sorted by name, without defaults

    @property
    def kind(self) -> type[Kind]:
        return KINDS[self.letter]

    def build(self, shape: Shape) -> "Block":
        from .blocks import BLOCKS  # This loads PyTorch.

        return BLOCKS[self.letter](shape, self.kind.Options(**dict(self.options)))

    def __str__(self) -> str:
        options = ",".join(f"{name}={str(value).lower()}" for name, value in self.options)
        return f"{self.letter}[{options}]" if options else self.letter
