"""What a pretrained model predicts, and how far two such predictions are apart.

Shapes: B rows, n tokens, d model width, T targets, k classes or values.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import nll_loss

from ...supernet.heads import precise


class Objective:
    """That of a language model: a distribution over its vocabulary, at the scored positions."""

    has_targets = True  # Without, the original's predictions stand in for them.

    def predict(self, head: nn.Module, hidden: Tensor, scored: Tensor) -> Tensor:
        """(T, k), from the last layer's output (B, n, d) and `scored` (B, n)."""
        return precise(head(hidden[scored.to(hidden.device)])).log_softmax(-1)

    def divergence(self, found: Tensor, wanted: Tensor) -> Tensor:
        """The mean over the targets. Here and below, `softmax` is a much faster `exp`."""
        return (wanted.softmax(-1) * (wanted - found)).sum(-1).mean()

    def probe(self, found: Tensor, random: torch.Generator) -> Tensor:
        """A random number whose gradient has the Fisher information as its mean square."""
        drawn = torch.multinomial(found.detach().softmax(-1), 1, generator=random)
        return found.gather(1, drawn).sum()

    def against(self, wanted: Tensor, targets: Tensor) -> Callable[[Tensor], list[float]]:
        """Gives predictions their loss and their divergence, each up to a constant."""
        original, targets = wanted.softmax(-1), targets.to(wanted.device)

        def measure(found: Tensor) -> list[float]:
            # Row by row, because one long sum in float32 would drown the small differences.
            cross_entropy = -(original[:, None] @ found[..., None]).mean()
            return [nll_loss(found, targets).item(), cross_entropy.item()]

        return measure
