"""The block that leaves a slot empty."""

from torch import Tensor

from ..context import Context
from ..kinds import IdentityKind
from .base import Block
from .registry import register


@register
class Identity(IdentityKind, Block):
    def forward(self, x: Tensor, context: Context) -> Tensor:
        return x

    def activations(self, queries: int, keys: int) -> int:
        return 0
