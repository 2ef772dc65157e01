"""The structure of a long input, as ETC has it: global tokens, and their links into the text.

A row is its G global tokens and then its L long tokens, each padded to the batch's most.

Ainslie et al., "ETC: Encoding Long and Structured Inputs in Transformers", 2020, arXiv:2004.08483.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from .transfer import to_device

# What a long token is to a global one: nothing, its own text, inside its paragraph, or a mention.
UNLINKED, OWN, INSIDE, MENTION = range(4)
RELATIONS = 4  # also between global tokens: none, the key's child, its parent, its sibling


class Structure(NamedTuple):
    parts: Tensor  # (B, L): the paragraph of each long token. Local attention stays within one.
    links: Tensor  # (B, L, G), in bytes: one of the relations above
    parents: Tensor  # (B, G): the global token of its paragraph, or -1
    free: Tensor  # (B, G): whether it reads all long tokens, and not only those linked to it

    @classmethod
    def typical(cls, rows: int, count: int, length: int) -> "Structure":
        """For timing: `count` global tokens, each of which owns a stretch of one paragraph."""
        owners = torch.arange(length) * count // length
        links = (owners[:, None] == torch.arange(count)).to(torch.uint8)
        one = cls(owners * 0, links, torch.full((count,), -1), torch.zeros(count, dtype=torch.bool))
        return cls(*(part.expand(rows, *part.shape) for part in one))

    def to(self, other: Tensor | torch.device) -> "Structure":
        return Structure(*(to_device(part, other) for part in self))

    def among_globals(self) -> Tensor:
        """(B, G, G): the relation of each query to each key."""
        index = torch.arange(self.parents.shape[1], device=self.parents.device)
        query, key = self.parents[:, :, None], self.parents[:, None]
        return (query == index) + 2 * (key == index[:, None]) + 3 * ((query == key) & (query >= 0))
