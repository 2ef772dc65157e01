"""Entmax attention: each head learns its alpha, and with it how many weights are exactly 0.

Correia et al., "Adaptively Sparse Transformers", 2019, arXiv:1909.00015.
"""

from typing import Any

import torch
from torch import Tensor, nn

from ...config import Shape
from ..base import Context, register
from .dense import AttentionVariant

_LEAST_ALPHA = 1.01  # The formulas divide by alpha - 1.
_NEWTON_STEPS = 10
_TINY = 1e-30  # stands in for 0 under a logarithm


@register
class EntmaxAttention(AttentionVariant):
    letter = "p"
    name = "entmax attention"
    any_mask = explicit = True

    def __init__(self, shape: Shape, options: Any) -> None:
        super().__init__(shape, options)
        self.sparsity = nn.Parameter(torch.zeros(self.shape.n_heads))

    @property
    def alpha(self) -> Tensor:
        """(H,): towards 1 it is softmax, and at 2 sparsemax."""
        return (1 + self.sparsity.sigmoid()).clamp(min=_LEAST_ALPHA)

    def attend(self, query: Tensor, key: Tensor, value: Tensor, context: Context) -> Tensor:
        scores = self._scores(query, key, context) + context.placement.mask
        scores = scores.to(torch.promote_types(scores.dtype, torch.float32))
        weights = entmax(scores, self.alpha.to(scores)[:, None, None])
        return self._weigh(weights.to(value.dtype), value, context)

    def activations(self, queries: int, keys: int) -> int:
        return super().activations(queries, keys) + 6 * self.shape.n_heads * queries * keys


def entmax(scores: Tensor, alpha: Tensor) -> Tensor:
    """max((alpha - 1) · scores - threshold, 0) ^ (1 / (alpha - 1)), where each row sums to 1."""
    power = 1 / (alpha - 1)
    top = scores.detach().amax(-1, keepdim=True)
    # Whatever lies that far below the top gets 0, and minus infinity would spoil alpha's gradient.
    scaled = (scores - top).clamp(min=-2 / (_LEAST_ALPHA - 1)) / power
    excess = scaled - _threshold(scaled.detach(), power.detach())
    inside = excess > 0
    excess = excess.where(inside, 1)
    weights = (excess.log() * power).exp() * inside
    # One more step of Newton's method. Its derivative is that of the exact threshold.
    slopes = (weights / excess).detach()
    return weights - slopes * ((weights.sum(-1, keepdim=True) - 1) / slopes.sum(-1, keepdim=True))


def _threshold(scaled: Tensor, power: Tensor) -> Tensor:
    """(..., 1): the threshold at which max(scaled - threshold, 0) has a `power`-norm of 1.

    That norm is convex and nearly straight, so Newton's method closes in from below, in far fewer
    steps than bisection.
    """
    threshold = torch.full_like(scaled[..., :1], -1)
    for _ in range(_NEWTON_STEPS):
        excess = (scaled - threshold).clamp_(min=_TINY)
        weights = excess.log().mul_(power).clamp_(min=-80).exp_()  # Subnormal numbers are slow.
        total = weights.sum(-1, keepdim=True)
        slope = weights.div_(excess.clamp_(min=_TINY**0.5)).sum(-1, keepdim=True)
        threshold += (total - total ** (1 - 1 / power)) / slope
    return threshold
