"""The published ways to choose: the last layers, the cosine, and greedy removal by loss."""

import numpy as np

from ...evaluate.runtime.progress import Bar
from ...supernet.pretrained.supernet import Kept
from .budget import Limit, without
from .evaluator import Judge


def last(judge: Judge, limit: Limit) -> Kept:
    """Whole layers from the end, as far as their sublayers cost anything."""
    kept = judge.slots.whole
    while not limit.fits(kept):
        free = limit.removable(kept)
        kept = without(kept, *(slot for slot in free if slot // 2 == free[-1] // 2))
    return kept


def cosine(judge: Judge, limit: Limit) -> Kept:
    """Those whose output is most like their input in the whole model (LLM-Drop, ShortGPT)."""
    kept, likeness = judge.slots.whole, judge.likeness()
    while not limit.fits(kept):
        kept = without(kept, max(limit.removable(kept), key=likeness.__getitem__))
    return kept


def greedy(judge: Judge, limit: Limit) -> Kept:
    """Again and again the one without which the loss is lowest (BlockPruner)."""
    kept = judge.slots.whole
    with Bar("greedy", None) as bar:
        while not limit.fits(kept):
            choices = [without(kept, slot) for slot in limit.removable(kept)]
            losses = judge.losses(choices, range(judge.windows))
            kept = choices[int(np.argmin(losses))]
            bar.status = f"{kept.count(False)} removed, loss {min(losses):.3f}"
            bar.advance()
    return kept


RULES = {"last": last, "cosine": cosine, "greedy": greedy}
