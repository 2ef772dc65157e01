"""What WikiHop and HotpotQA share: rows of global and long tokens, and the links between them.

Shapes: B batch, G global tokens, L long tokens.
"""

import heapq
from abc import abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from ....search_spaces import InputError
from ....search_spaces.positions import Arrangement
from ....search_spaces.structure import INSIDE, OWN, Structure
from ....search_spaces.transfer import to_device
from ....supernet import Memory
from ....supernet.network import Network, Route
from ...data import Tokenizer
from ...training.dataloader import Batch
from ..finetuning import FinetuningTask
from ..rows import Row, padded
from .data import Hop


@dataclass
class Layout:
    """One example's global and long tokens, and the links between them: its row's `target`."""

    roles: list[int] = field(default_factory=list)  # each global token's id
    parents: list[int] = field(default_factory=list)
    free: list[bool] = field(default_factory=list)
    texts: list[np.ndarray] = field(default_factory=list)  # the long tokens, by paragraph
    # A global token, the start and the stop of its long tokens, and their relation.
    links: list[tuple[int, int, int, int]] = field(default_factory=list)
    answer: Any = None  # what its task needs for the loss and for decoding

    @property
    def length(self) -> int:
        return sum(map(len, self.texts))

    def add_global(self, role: int, parent: int = -1, free: bool = False) -> int:
        self.roles.append(role)
        self.parents.append(parent)
        self.free.append(free)
        return len(self.roles) - 1

    def add_part(
        self, pieces: Sequence[np.ndarray], role: int, parent: int = -1, free: bool = False
    ) -> list[tuple[int, int]]:
        """A paragraph with a global token for each piece. Returns those, and where each starts."""
        added, start = [], self.length
        for piece in pieces:
            summary, stop = self.add_global(role, parent, free), start + len(piece)
            self.links.append((summary, start, stop, OWN))
            if parent >= 0:
                self.links.append((parent, start, stop, INSIDE))
            added.append((summary, start))
            start = stop
        self.texts.append(np.concatenate([np.empty(0, np.int32), *pieces]).astype(np.int32))
        return added


@dataclass(frozen=True, kw_only=True)
class LinkedBatch(Batch):
    structure: Structure
    loss: Callable[["LinkedBatch", Tensor, Tensor], Tensor]  # from the two `outputs`, to (B,)

    def outputs(self, network: Network) -> tuple[Tensor, Tensor]:
        """The head's logits for the global tokens (B, G, ·) and for the long ones (B, L, ·)."""
        memory = Memory(structure=self.structure.to(network.device))
        return self._split(network(self.tokens, memory, arrangement=self.arrangement))

    def losses(
        self, network: Network, memory: Memory | None = None, route: Route | None = None
    ) -> Tensor:
        memory = Memory(structure=self.structure.to(network.device))
        return super().losses(network, memory, route)

    def criterion(self, network: Network, hidden: Tensor, targets: Tensor) -> Tensor:
        return self.loss(self, *self._split(network.head(hidden, network.embedding)))

    def _split(self, logits: Tensor) -> tuple[Tensor, Tensor]:
        """A global token's logits include its text's mean, so blocks without links can learn."""
        owns = (to_device(self.structure.links, logits).mT == OWN).to(logits.dtype)  # (B, G, L)
        summaries, long = logits.split(owns.shape[1:], 1)
        return summaries + owns @ long / owns.sum(2, keepdim=True).clamp(min=1), long


class MultiHop(FinetuningTask):
    most_globals: ClassVar[int]  # global tokens in a row
    outputs_per_token: ClassVar[int]  # of the head
    has_official_scorer = True

    @abstractmethod
    def lay_out(self, example: Hop, tokenizer: Tokenizer, length: int) -> tuple[Layout, bool]:
        """The layout with at most `length` long tokens, and whether a sentence was cut."""

    @abstractmethod
    def targets(self, layouts: Sequence[Layout], count: int) -> Tensor:
        """The targets of a batch with `count` global tokens."""

    @staticmethod
    @abstractmethod
    def loss(batch: LinkedBatch, summaries: Tensor, long: Tensor) -> Tensor: ...

    def model_settings(self) -> dict[str, Any]:
        return {"labels": self.outputs_per_token}

    def encode(self, examples: Sequence[Hop], tokenizer: Tokenizer, length: int) -> list[Row]:
        rows = []
        for number, example in enumerate(examples):
            layout, cut = self.lay_out(example, tokenizer, length)
            tokens = np.concatenate([layout.roles, *layout.texts]).astype(np.int32)
            rows.append(Row(tokens, number, target=layout, cut=cut))
        return rows

    def sentences_that_fit(
        self, example: Hop, layout: Layout, paragraphs: Sequence[Sequence[np.ndarray]], length: int
    ) -> list[int]:
        """How many sentences of each paragraph fit. The one that has most loses its last."""
        counts = [len(sentences) for sentences in paragraphs]
        tokens = layout.length + sum(len(piece) for paragraph in paragraphs for piece in paragraph)
        summaries = len(layout.roles) + sum(count + 1 for count in counts if count)
        longest_first = sorted((-count, -k) for k, count in enumerate(counts) if count)  # a heap
        while tokens > length or summaries > self.most_globals:
            if not longest_first:
                raise InputError(
                    f"Without any document, example {example.id} has {tokens:,} tokens and "
                    f"{summaries:,} global ones. The limits are {length:,} (train.segment) and "
                    f"{self.most_globals}."
                )
            longest = -heapq.heappop(longest_first)[1]
            counts[longest] -= 1
            if counts[longest]:
                heapq.heappush(longest_first, (-counts[longest], -longest))
            tokens -= len(paragraphs[longest][counts[longest]])
            summaries -= 1 if counts[longest] else 2
        return counts

    def batch(self, rows: Sequence[Row], share: float = 1.0) -> LinkedBatch:
        layouts: list[Layout] = [row.target for row in rows]
        roles = padded([layout.roles for layout in layouts], -1)
        long = padded([np.concatenate(layout.texts) for layout in layouts], -1)
        sizes = [list(map(len, layout.texts)) for layout in layouts]
        parts = padded([np.arange(len(row)).repeat(row) for row in sizes], -1)
        places = padded([np.concatenate(list(map(np.arange, row))) for row in sizes], 0)
        links = np.zeros((*long.shape, roles.shape[1]), np.uint8)
        for row_links, layout in zip(links, layouts, strict=True):
            for summary, start, stop, relation in layout.links:
                row_links[start:stop, summary] = relation
        parents = padded([layout.parents for layout in layouts], -1)
        free = padded([layout.free for layout in layouts], 0).bool()

        tokens, unplaced = torch.cat([roles, long], 1), torch.zeros_like(roles)
        types = torch.cat([unplaced + 1, torch.zeros_like(long)], 1)
        # Positions start again in each paragraph, so BERT's 512 serve a row of any length.
        arrangement = Arrangement(tokens >= 0, types, torch.cat([unplaced, places], 1))
        return LinkedBatch(
            tokens.where(tokens >= 0, self.marks.padding),
            self.targets(layouts, roles.shape[1]),
            share,
            arrangement,
            structure=Structure(parts, torch.from_numpy(links), parents, free),
            loss=self.loss,
        )

    def outputs(self, prepared: Network, rows: Sequence[Row]) -> list[Any]:
        """For each row a pair of arrays, as from `LinkedBatch.outputs`."""
        summaries, long = (part.cpu().numpy() for part in self.batch(rows).outputs(prepared))
        return list(zip(summaries, long, strict=True))
