"""The entropy of attention, and how attention changes from layer to layer.

Both analyses are from He et al., "RealFormer: Transformer Likes Residual Attention", 2020,
arXiv:2012.11747.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import replace
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...search_spaces import Context, Span
from ...search_spaces.blocks.base import ATTENTION_MAP
from ...supernet import Memory
from ...supernet.network import Network
from ...supernet.route import Passed, Slot, run_route, run_slot
from ..training.dataloader import Batch

Samples = dict[int, np.ndarray]  # by the block's number, from 1: (tokens, heads), in bits


def entropy(probabilities: Tensor) -> Tensor:
    """(..., k) to (...), in bits."""
    return torch.special.entr(probabilities).sum(-1) / math.log(2)


def divergence(first: Tensor, second: Tensor) -> Tensor:
    """The Jensen-Shannon divergence, from 0 to 1 bit."""
    return (entropy((first + second) / 2) - (entropy(first) + entropy(second)) / 2).clamp(0, 1)


@torch.inference_mode()
def observe(
    network: Network, batches: Iterable[Batch], span: Span, tokens: int
) -> tuple[Samples, Samples]:
    """Each attention block's entropies, and its divergences from the attention block before it.

    They cover the first `tokens` tokens that are not padding. Only two layers' attention weights
    are in memory at a time.
    """
    entropies = defaultdict[int, list](list)
    divergences = defaultdict[int, list](list)
    previous: list[Tensor] = []  # the latest attention block's probabilities, if any

    def run(slot: Slot, x: Tensor, context: Context) -> Passed:
        passed = run_slot(slot, x, replace(context, watching=True))
        if (weights := passed.parcels.pop(ATTENTION_MAP, None)) is None:
            return passed
        number, real = slot.blocks[0].number + 1, context.placement.arrangement.real
        weights = weights.float().transpose(1, 2)
        weights = weights.flatten(0, 1) if real is None else weights[real]  # (tokens, H, k)
        entropies[number].append(entropy(weights).cpu())
        if previous and previous[0].shape == weights.shape:
            divergences[number].append(divergence(previous[0], weights).cpu())
        previous[:] = [weights]
        return passed

    memory = Memory(span)
    seen = 0
    with network.eval().routed_by(partial(run_route, run=run)):
        for batch in batches:
            previous.clear()
            network.hidden(batch.tokens, memory, None, batch.arrangement)
            real = batch.arrangement.real
            seen += batch.tokens.numel() if real is None else int(real.sum())
            if seen >= tokens:
                break

    def joined(parts: dict[int, list]) -> Samples:
        return {number: torch.cat(each)[:tokens].numpy() for number, each in parts.items()}

    return joined(entropies), joined(divergences)
