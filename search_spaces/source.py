"""What a translator's encoder hands to its decoder.

Shapes: S sentences, s tokens of the longest, d model width.
"""

from dataclasses import dataclass, field

from torch import Tensor


@dataclass
class Source:
    """The decoder has the same number of rows for each sentence: one, or the beams of a search."""

    states: Tensor  # (S, s, d)
    mask: Tensor | None = None  # (S, 1, 1, s): minus infinity for padding, to be added
    penalty: Tensor | None = None  # the auxiliary loss of the encoder's blocks
    projected: dict[int, list[Tensor]] = field(default_factory=dict)  # KV cache, by `Block.number`

    def select(self, sentences: Tensor) -> "Source":
        mask = None if self.mask is None else self.mask[sentences]
        kept = {key: [part[sentences] for part in parts] for key, parts in self.projected.items()}
        return Source(self.states[sentences], mask, self.penalty, kept)
