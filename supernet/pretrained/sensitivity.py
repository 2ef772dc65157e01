"""Which of a sublayer's errors a model with a task feels: at which tokens, in which directions.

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

from .supernet import PretrainedSupernet

Probe = Callable[[Tensor], Tensor]  # from the last layer's output (B, n, d) to one number

_FLOOR = 0.02  # of a token's weight, and of a direction's, over the mean
_MOST_FIRST = 32
_TINY = 1e-30


class Sensitivity(NamedTuple):
    """Of one slot."""

    tokens: list[Tensor]  # for each batch, (B * n,)
    directions: Tensor  # (d, d): an error e counts as much as `e @ directions` is long
    first: float  # how many others a row's first token counts for, if more than one


def sensitivities(
    supernet: PretrainedSupernet, batches: Iterable[tuple[Tensor, Probe]]
) -> list[Sensitivity]:
    """A token counts by its gradient's length. By the square, a few texts would decide it all."""
    lengths: list[list[Tensor]] = [[] for _ in supernet.sublayers]
    products = [torch.zeros(())] * len(supernet)
    for tokens, probe in batches:
        for slot, gradient in enumerate(_gradients(supernet, tokens, probe)):
            lengths[slot].append(length := gradient.norm(dim=-1))
            scaled = (gradient / (length[..., None] + _TINY).sqrt()).flatten(0, 1)
            products[slot] = products[slot] + scaled.T @ scaled
    return list(map(_summed_up, lengths, products))


def _gradients(supernet: PretrainedSupernet, tokens: Tensor, probe: Probe) -> list[Tensor]:
    """For each slot (B, n, d), at its last matrix's output."""
    outputs: list[Tensor] = []
    x = supernet.embed(tokens).requires_grad_()
    with ExitStack() as hooks, supernet.autocast():
        for slot, own in enumerate(supernet.sublayers):
            last = own.matrices[-1]
            hooks.enter_context(last.register_forward_hook(lambda _, __, y: outputs.append(y)))
            x = supernet.step(slot, x)
    return [gradient.float() for gradient in torch.autograd.grad(probe(x), outputs)]


def _summed_up(lengths: list[Tensor], product: Tensor) -> Sensitivity:
    tokens = [own.flatten() for own in lengths]
    mean = torch.cat(tokens).mean() + _TINY
    product = product / (product.diagonal().mean() + _TINY)
    product.diagonal().add_(_FLOOR)
    first, others = (
        torch.cat([own[:, part].flatten() for own in lengths]).square().mean().nan_to_num().sqrt()
        for part in (slice(1), slice(1, None))
    )
    return Sensitivity(
        [own / mean + _FLOOR for own in tokens],
        torch.linalg.cholesky(product),
        (first / (others + _TINY)).clamp(1, _MOST_FIRST).item(),
    )
