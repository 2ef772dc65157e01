"""Narrower versions of a pretrained sublayer, which need no weights of their own.

Least squares splits the output projection into terms, of which the first k are its fit on k inputs.
A narrowed sublayer is the whole one less the terms that it lacks. So with a gate on each range of
terms, one backward pass says what every size costs.

Shapes: B windows, n tokens, d model width.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from ...search_spaces import Block, Context
from .blocks import PretrainedBlock
from .least_squares import Nested


class NarrowedBlock(Block):
    """`whole` with its best `units`. `terms` reads the terms, which are too large to keep."""

    def __init__(self, whole: PretrainedBlock, units: int, terms: Callable[[], Nested]) -> None:
        super().__init__(whole.shape, whole.options)
        self.whole, self.units, self.terms = whole, units, terms

    def forward(self, x: Tensor, context: Context | None = None) -> Tensor:
        with _subtracting(self.whole, self.terms(), self.units, torch.ones(())):
            return self.whole(x)


class SizeGates(NamedTuple):
    """One slot's gates, for each token. Only their gradients are of use."""

    terms: Tensor  # (B, n, sizes − 1): whether the terms from each size to the next are there
    sublayer: Tensor  # (B, n, 1): whether the sublayer is

    @classmethod
    def at(cls, units: int, sizes: Sequence[int], x: Tensor) -> "SizeGates":
        """For a slot with so many `units`. An empty one has all its terms, behind a closed gate."""
        rows = [float(size <= units or not units) for size in sizes[1:]], [float(units > 0)]
        gates = (torch.tensor(row, device=x.device).repeat(*x.shape[:2], 1) for row in rows)
        return cls(*(gate.requires_grad_() for gate in gates))

    def loss_by_size(self) -> Tensor:
        """(B, n, sizes): to first order, what each size adds to the loss over the whole one."""
        terms, sublayer = self
        assert terms.grad is not None and sublayer.grad is not None
        narrowed = -terms.grad.flip(-1).cumsum(-1).flip(-1)
        empty = -sublayer.grad - (terms.grad * (1 - terms.detach())).sum(-1, keepdim=True)
        return torch.cat([empty, narrowed[..., 1:], torch.zeros_like(empty)], -1)


def run_gated(
    whole: PretrainedBlock,
    terms: Nested,
    sizes: Sequence[int],
    x: Tensor,
    gates: SizeGates,
    is_empty: bool,
) -> Tensor:
    """The slot's output (B, n, d), as a function of its gates."""
    unit_width = whole.sublayer.width // whole.sublayer.units
    counts = torch.tensor(np.diff(sizes) * unit_width, device=x.device)
    source = x.detach() if is_empty else x
    with _subtracting(whole, terms, 0, (1 - gates.terms).repeat_interleave(counts, -1)):
        change = whole(source) - source
    if is_empty:  # It adds nothing, but its terms still get their gradients.
        return x + ((1 + gates.sublayer) * change - change.detach()).to(x)
    return x + (gates.sublayer * change).to(x)


@contextmanager
def _subtracting(
    block: PretrainedBlock, terms: Nested, units: int, weights: Tensor
) -> Iterator[None]:
    """Subtract the terms behind the first `units`, times `weights`, from the output projection."""
    sublayer = block.sublayer
    start = units * sublayer.width // sublayer.units

    def subtract(_: Any, args: tuple[Tensor], output: Tensor) -> Tensor:
        whitening, shift, outputs = (t[start:].to(output.device, torch.float32) for t in terms[1:])
        lost = (args[0].float() @ whitening.T - shift) * weights.to(output.device)
        return output - (lost @ outputs).to(output)

    with sublayer.matrices[-1].register_forward_hook(subtract):
        yield
