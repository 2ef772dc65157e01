"""The published ways to choose: the last layers, cosine similarity, and greedy removal by loss.

LLM-Drop: He et al., "What Matters in Transformers? Not All Attention is Needed" (2024),
arXiv:2406.15786.
Men et al., "ShortGPT: Layers in Large Language Models are More Redundant Than You Expect" (2024),
arXiv:2403.03853.
Zhong et al., "BlockPruner: Fine-grained Pruning for Large Language Models" (2024),
arXiv:2406.10594.
"""

import numpy as np

from ...evaluate.runtime.progress import Bar
from ...supernet.pretrained.supernet import Kept
from .budget import PruningBudget, without
from .evaluator import Evaluator


def last(evaluator: Evaluator, budget: PruningBudget) -> Kept:
    """Remove whole layers from the end. A sublayer that costs nothing stays."""
    kept = evaluator.supernet.whole
    while not budget.fits(kept):
        free = budget.removable(kept)
        kept = without(kept, *(slot for slot in free if slot // 2 == free[-1] // 2))
    return kept


def cosine(evaluator: Evaluator, budget: PruningBudget) -> Kept:
    """Remove those that change their input least in the whole model (LLM-Drop, ShortGPT)."""
    kept = evaluator.supernet.whole
    likeness = evaluator.likeness()
    while not budget.fits(kept):
        kept = without(kept, max(budget.removable(kept), key=likeness.__getitem__))
    return kept


def greedy(evaluator: Evaluator, budget: PruningBudget) -> Kept:
    """Repeatedly remove the sublayer without which the loss is lowest (BlockPruner)."""
    kept = evaluator.supernet.whole
    with Bar("greedy", None) as bar:
        while not budget.fits(kept):
            choices = [without(kept, slot) for slot in budget.removable(kept)]
            losses = evaluator.losses(choices, range(evaluator.windows))
            kept = choices[int(np.argmin(losses))]
            bar.status = f"{kept.count(False)} removed, loss {min(losses):.3f}"
            bar.advance()
    return kept


HEURISTICS = {"last": last, "cosine": cosine, "greedy": greedy}
