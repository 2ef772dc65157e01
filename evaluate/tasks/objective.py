"""What a pretrained model predicts, and how far two such predictions are apart.

Shapes: B rows, n tokens, d model width, T targets, k classes or values.
"""

from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn.functional import nll_loss


class Objective:
    """A language model predicts a distribution over its vocabulary, at the scored positions."""

    has_targets = True  # Without, the original's predictions stand in for them.

    def predict(self, head: nn.Module, hidden: Tensor, scored: Tensor) -> Tensor:
        """(T, k), from the last layer's output (B, n, d) and `scored` (B, n)."""
        return head(hidden[scored.to(hidden.device)])

    def divergence(self, predicted: Tensor, wanted: Tensor) -> Tensor:
        """The mean over the targets. Here and below, `softmax` is a much faster `exp`."""
        return (wanted.softmax(-1) * (wanted - predicted)).sum(-1).mean()

    def probe(self, predicted: Tensor, random: torch.Generator) -> Tensor:
        """A random number whose gradient has the Fisher information as its mean square."""
        drawn = torch.multinomial(predicted.detach().softmax(-1), 1, generator=random)
        return predicted.gather(1, drawn).sum()

    def comparison_with(self, wanted: Tensor, targets: Tensor) -> Callable[[Tensor], list[float]]:
        """A function from predictions to their loss and divergence, each up to a constant."""
        original, targets = wanted.softmax(-1), targets.to(wanted.device)

        def measure(predicted: Tensor) -> list[float]:
            # Row by row, because one long sum in float32 would drown the small differences.
            cross_entropy = -(original[:, None] @ predicted[..., None]).mean()
            return [nll_loss(predicted, targets).item(), cross_entropy.item()]

        return measure
