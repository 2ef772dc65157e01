"""How the rows of an encoder's batch are made up."""

from typing import NamedTuple

from torch import Tensor

from .transfer import beside


class Arrangement(NamedTuple):
    """Without one, a row is a single text that fills it, and every token sees every other."""

    real: Tensor | None = None  # (B, n): False for padding, which stands at the end of a row
    segments: Tensor | None = None  # (B, n): 0 in the first text of a pair, 1 in the second
    places: Tensor | None = None  # (B, n): each token's position, if they are not in order
    visible: Tensor | None = None  # (n, n): the keys that each query may see

    def beside(self, other: Tensor) -> "Arrangement":
        """On the device of `other`."""
        return Arrangement(*(part if part is None else beside(part, other) for part in self))


PLAIN = Arrangement()
