"""The entropy of attention, and how attention changes from layer to layer.

Both analyses are from He et al., "RealFormer: Transformer Likes Residual Attention", 2020,
arXiv:2012.11747.
"""

import math
from collections import defaultdict
from collections.abc import Iterable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor

from ...search_spaces import Context, Span
from ...supernet import Memory
from ...supernet.network import Network, Slot, run_route, run_slot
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
    numbers = {block: number for number, block in enumerate(network.blocks, 1)}
    before: list[Tensor] = []

    def run(slot: Slot, x: Tensor, context: Context) -> Any:
        watched = context.placement.watched = []
        result = run_slot(slot, x, context)
        real = context.placement.arrangement.real
        for weights in watched:
            found = weights.float().transpose(1, 2)
            found = found.flatten(0, 1) if real is None else found[real]
            entropies[numbers[slot.blocks[0]]].append(entropy(found).cpu())
            if before and before[0].shape == found.shape:
                divergences[numbers[slot.blocks[0]]].append(divergence(before[0], found).cpu())
            before[:] = [found]
        return result

    memory = Memory(span)
    seen = 0
    with network.eval().routed_by(partial(run_route, run=run)):
        for batch in batches:
            before.clear()
            network.hidden(batch.tokens, memory, None, batch.arrangement)
            real = batch.arrangement.real
            seen += batch.tokens.numel() if real is None else int(real.sum())
            if seen >= tokens:
                break

    def joined(parts: dict[int, list]) -> Samples:
        return {number: torch.cat(each)[:tokens].numpy() for number, each in parts.items()}

    return joined(entropies), joined(divergences)
