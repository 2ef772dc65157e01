"""A pretrained model as a supernet in which every sublayer can take any size of its ladder.

A narrowed sublayer is the whole one, less the terms that its least-squares fit lacks. So no size
has weights of its own, and one backward pass says what each term is worth.

Shapes: B windows, n tokens, d model width.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from .least_squares import Nested
from .sizes import ladder
from .supernet import Kept, PretrainedSupernet


class Gates(NamedTuple):
    """Of one slot, for each token. Their gradients are what is wanted of them."""

    rungs: Tensor  # (B, n, rungs): whether the terms from each size to the next are there
    whole: Tensor  # (B, n, 1): whether the sublayer is


class NestedSupernet(PretrainedSupernet):
    """`terms(slot)` reads a slot's terms, which together may be larger than the model."""

    def __init__(self, original: PretrainedSupernet, terms: Callable[[int], Nested]) -> None:
        vars(self).update(vars(original))
        self.terms = terms
        self.ladders = [ladder(own) for own in self.sublayers]

    @property
    def whole(self) -> Kept:
        return tuple(sizes[-1] for sizes in self.ladders)

    def apply(self, slot: int, x: Tensor, kept: int) -> Tensor:
        if kept in (0, self.ladders[slot][-1]):
            return super().apply(slot, x, kept)
        with self._less(slot, kept, torch.ones(())):
            return self.step(slot, x)

    def gated(self, tokens: Tensor, kept: Kept) -> tuple[Tensor, list[Gates]]:
        """What `hidden` returns, as a function of each slot's gates."""
        x, gates = self.embed(tokens), []
        for slot, sizes in enumerate(self.ladders):
            # An empty slot has all its terms, behind a closed gate.
            rungs = [float(size <= kept[slot] or not kept[slot]) for size in sizes[1:]]
            values = (torch.tensor(v, device=x.device) for v in (rungs, [float(kept[slot] > 0)]))
            gates.append(Gates(*(v.repeat(*x.shape[:2], 1).requires_grad_() for v in values)))
            step = partial(self._gated_step, slot, kept[slot])
            with self.autocast():
                x = checkpoint(step, x, *gates[-1], use_reentrant=True, preserve_rng_state=False)
        return x, gates

    def _gated_step(self, slot: int, kept: int, x: Tensor, rungs: Tensor, gate: Tensor) -> Tensor:
        own, sizes = self.sublayers[slot], self.ladders[slot]
        if not torch.is_grad_enabled():  # The first of checkpointing's two passes needs no gates.
            return self.apply(slot, x, kept)
        counts = torch.tensor(np.diff(sizes) * (own.width // own.units), device=x.device)
        given = x if kept else x.detach()
        with self._less(slot, 0, (1 - rungs).repeat_interleave(counts, -1)):
            change = self.step(slot, given) - given
        # An empty slot adds nothing, but its terms still get their gradients.
        return x + (gate * change if kept else (1 + gate) * change - change.detach()).to(x)

    @contextmanager
    def _less(self, slot: int, units: int, weights: Tensor) -> Iterator[None]:
        """Subtract the terms behind the first `units`, times `weights`, from the last matrix."""
        own = self.sublayers[slot]
        start = units * own.width // own.units
        terms = self.terms(slot)[1:]

        def subtract(_: Any, given: tuple[Tensor], output: Tensor) -> Tensor:
            whitening, shift, outputs = (t[start:].to(output.device, torch.float32) for t in terms)
            lost = (given[0].float() @ whitening.T - shift) * weights.to(output.device)
            return output - (lost @ outputs).to(output)

        with own.matrices[-1].register_forward_hook(subtract):
            yield


def lost_by_size(gates: Gates) -> Tensor:
    """(B, n, sizes): to first order, what each size of the ladder adds to the loss over the whole.

    The gates must have their gradients.
    """
    rungs, whole = gates
    assert rungs.grad is not None and whole.grad is not None
    lost = -rungs.grad.flip(-1).cumsum(-1).flip(-1)
    empty = -whole.grad - (rungs.grad * (1 - rungs.detach())).sum(-1, keepdim=True)
    return torch.cat([empty, lost[..., 1:], torch.zeros_like(empty)], -1)
