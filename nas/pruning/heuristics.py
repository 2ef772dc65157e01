"""The published ways to choose: the last layers, the cosine, and greedy removal by loss."""

import numpy as np

from ...evaluate.runtime.progress import Bar
from ...supernet.pretrained.supernet import Kept
from .budget import PruningBudget, without
from .evaluator import Evaluator


def last(evaluator: Evaluator, budget: PruningBudget) -> Kept:
    """Whole layers from the end, as far as their sublayers cost anything."""
    kept = evaluator.supernet.whole
    while not budget.fits(kept):
        free = budget.removable(kept)
        kept = without(kept, *(slot for slot in free if slot // 2 == free[-1] // 2))
    return kept


def cosine(evaluator: Evaluator, budget: PruningBudget) -> Kept:
    """Those whose output is most like their input in the whole model (LLM-Drop, ShortGPT)."""
    kept, likeness = evaluator.supernet.whole, evaluator.likeness()
    while not budget.fits(kept):
        kept = without(kept, max(budget.removable(kept), key=likeness.__getitem__))
    return kept


def greedy(evaluator: Evaluator, budget: PruningBudget) -> Kept:
    """Again and again the one without which the loss is lowest (BlockPruner)."""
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
