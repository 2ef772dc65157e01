"""ADMIN initialisation: in a deep post-norm stack, no sublayer may outweigh all those before it.

Liu et al., "Understanding the Difficulty of Training Transformers", 2020, arXiv:2004.08249.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from ..search_spaces import Context, Sublayer
from .network import Network
from .route import Slot, run_route, run_slot


@torch.no_grad()
def profile(network: Network, run_batch: Callable[[], object]) -> None:
    """Set the weights on the residual connections from one forward pass.

    The first is 1. A sublayer norm(w·x + F(x)) gives the next one √(Var[w·x] + Var[F(x)]).
    A translator's decoder starts at 1 again.
    """
    weight = 1.0

    def run(slot: Slot, x: Tensor, context: Context) -> Any:
        nonlocal weight
        [block] = slot.blocks
        if not isinstance(block, Sublayer) or block.shortcut is None:
            return run_slot(slot, x, context)
        block.shortcut.fill_(weight)
        sums: list[Tensor] = []
        with block.norm.register_forward_pre_hook(lambda _, given: sums.append(given[0])):
            result = run_slot(slot, x, context)
        real = context.placement.arrangement.real
        parts = weight * x, sums[-1] - weight * x
        weight = math.sqrt(sum((p if real is None else p[real]).var().item() for p in parts))
        return result

    def run_stack(*arguments: Any) -> Tensor:
        nonlocal weight
        weight = 1.0
        return partial(run_route, run=run)(*arguments)

    with network.eval().routed_by(run_stack):
        run_batch()
    network.train()
