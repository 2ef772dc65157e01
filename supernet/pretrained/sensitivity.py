"""Which of a sublayer's errors change a task's output: at which tokens, in which directions.

A classifier reads one number off a whole text, so most of what a late sublayer writes is lost on
it. The Fisher information of a sublayer's output is taken as a weight for each token times one
matrix for all, as in K-FAC.

Martens and Grosse, "Optimizing Neural Networks with Kronecker-factored Approximate Curvature"
(2015), arXiv:1503.05671.

Shapes: B rows, n tokens, d model width.
"""

from collections.abc import Callable, Iterable
from contextlib import ExitStack
from typing import NamedTuple

import torch
from torch import Tensor

from .network import PretrainedNetwork

Probe = Callable[[Tensor], Tensor]  # from the last layer's output (B, n, d) to one number

_FLOOR = 0.02  # of a token's weight, and of a direction's, over the mean
_MOST_FIRST_TOKEN_WEIGHT = 32
_TINY = 1e-30


class Sensitivity(NamedTuple):
    tokens: list[Tensor]  # for each batch, (B * n,)
    directions: Tensor  # (d, d): an error e counts as much as `e @ directions` is long
    first_token: float  # how many others a row's first token counts for, if more than one


def sensitivities(
    network: PretrainedNetwork, batches: Iterable[tuple[Tensor, Probe]]
) -> list[Sensitivity]:
    """One for each slot. A token counts by its gradient's norm: by the square, few would count."""
    norms: list[list[Tensor]] = [[] for _ in network.blocks]
    products = [torch.zeros(())] * len(norms)
    for tokens, probe in batches:
        for slot, gradient in enumerate(_gradients(network, tokens, probe)):
            norms[slot].append(norm := gradient.norm(dim=-1))
            scaled = (gradient / (norm[..., None] + _TINY).sqrt()).flatten(0, 1)
            products[slot] = products[slot] + scaled.T @ scaled
    return list(map(_normalised, norms, products))


def _gradients(network: PretrainedNetwork, tokens: Tensor, probe: Probe) -> list[Tensor]:
    """For each slot (B, n, d), behind its output projection."""
    outputs: list[Tensor] = []
    x = network.embedding(tokens).requires_grad_()
    with ExitStack() as hooks, network.autocast():
        for sublayer in network.sublayers:
            projection = sublayer.matrices[-1]
            hooks.enter_context(
                projection.register_forward_hook(lambda _, __, y: outputs.append(y))
            )
        x = network.transform(x)
    return [gradient.float() for gradient in torch.autograd.grad(probe(x), outputs)]


def _normalised(norms: list[Tensor], product: Tensor) -> Sensitivity:
    """`norms` has a (B, n) for each batch, and `product` is (d, d)."""
    tokens = [batch.flatten() for batch in norms]
    mean = torch.cat(tokens).mean() + _TINY
    product = product / (product.diagonal().mean() + _TINY)
    product.diagonal().add_(_FLOOR)
    first, others = (
        torch.cat([batch[:, part].flatten() for batch in norms]).square().mean().nan_to_num().sqrt()
        for part in (slice(1), slice(1, None))
    )
    return Sensitivity(
        [batch / mean + _FLOOR for batch in tokens],
        torch.linalg.cholesky(product),
        (first / (others + _TINY)).clamp(1, _MOST_FIRST_TOKEN_WEIGHT).item(),
    )
