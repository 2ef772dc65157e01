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
from ..costs.space import SupernetPath
from .budget import PruningBudget
from .evaluator import Evaluator


def last(evaluator: Evaluator, budget: PruningBudget) -> SupernetPath:
    """Remove whole layers from the end. A sublayer that costs nothing stays."""
    supernet, path = evaluator.supernet, evaluator.supernet.whole
    while not budget.fits(path):
        slots = budget.removable(path)
        layer = supernet.layer_of(slots[-1])
        path = supernet.without(path, *(slot for slot in slots if supernet.layer_of(slot) == layer))
    return path


def cosine(evaluator: Evaluator, budget: PruningBudget) -> SupernetPath:
    """Remove those that change their input least in the whole model (LLM-Drop, ShortGPT)."""
    supernet, path = evaluator.supernet, evaluator.supernet.whole
    similarities = evaluator.cosine_similarities()
    while not budget.fits(path):
        path = supernet.without(path, max(budget.removable(path), key=similarities.__getitem__))
    return path


def greedy(evaluator: Evaluator, budget: PruningBudget) -> SupernetPath:
    """Repeatedly remove the sublayer without which the loss is lowest (BlockPruner)."""
    supernet, path = evaluator.supernet, evaluator.supernet.whole
    with Bar("greedy", None) as bar:
        while not budget.fits(path):
            paths = [supernet.without(path, slot) for slot in budget.removable(path)]
            losses = evaluator.losses(paths, range(evaluator.window_count))
            path = paths[int(np.argmin(losses))]
            bar.status = f"{path.count(supernet.empty)} removed, loss {min(losses):.3f}"
            bar.advance()
    return path


HEURISTICS = {"last": last, "cosine": cosine, "greedy": greedy}
