"""What a network keeps from one segment to the next."""

from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import Tensor

from ..search_spaces.span import Span


@dataclass
class Memory:
    """Pass one to consecutive calls of a network, which updates it in place.

    Without `cached` it holds each slot's inputs, which attention projects again for every
    segment, as training must. With `cached`, for fixed weights and a fixed architecture, blocks
    keep their keys, values and projected positions. The outputs are the same.
    """

    span: Span = field(default_factory=Span)
    cached: bool = False
    seen: int = 0  # tokens so far
    inputs: dict[int, Tensor] = field(default_factory=dict)  # by slot: (B, m, d)
    caches: dict[int, dict[str, Any]] = field(default_factory=dict)  # by slot
    forgotten: Tensor | None = None  # for a recorded graph; see `Placement`

    def enter(self, slot: int, x: Tensor) -> tuple[Tensor | None, dict[str, Any] | None]:
        """Note that `x` (B, n, d) enters a slot. Returns its earlier inputs, or else its cache."""
        if not self.span.memory:
            return None, None
        if self.cached:
            return None, self.caches.setdefault(slot, {})
        past = self.inputs.get(slot)
        joined = x.detach() if past is None else torch.cat([past, x.detach()], 1)
        self.inputs[slot] = joined[:, -self.span.memory :]
        return past, None

    def advance(self, tokens: int) -> None:
        if self.span.memory:
            self.seen += tokens

    def fork(self) -> "Memory":
        """An independent copy of a memory that is not `cached`."""
        return replace(self, inputs=dict(self.inputs))
