"""How far attention looks back."""

from dataclasses import dataclass


@dataclass(frozen=True)
class Span:
    memory: int = 0  # tokens remembered from earlier segments
    clamp: int = 0  # relative distances beyond this count as this; 0 for no limit
    same_length: bool = False  # every token sees `memory` keys at most, itself included
