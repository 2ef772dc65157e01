"""Two other ways to narrow a model to a budget: evenly, and by FLAP.

An et al., "Fluctuation-based Adaptive Structured Pruning for Large Language Models" (2023),
arXiv:2312.11983.
"""

from collections.abc import Callable, Sequence
from functools import cache
from itertools import starmap

import numpy as np
import torch
from scipy.interpolate import make_interp_spline
from torch import Tensor

from ...evaluate.tasks.distill import path_losses
from ...nas.costs.table import CostTable
from ...nas.pruning.calibration import Calibration
from ...nas.pruning.choosing import Choice
from ...nas.pruning.size_spaces import SizeSpace
from ...supernet.pretrained.modeling_pruned import Sublayer, matrix_of
from ...supernet.pretrained.refitting import trace
from ...supernet.pretrained.sizes import block, ladder
from ...supernet.pretrained.supernet import Kept, PretrainedSupernet

Fits = Callable[[Kept], bool]

_STEP = 32  # channels: finer than the search's ladder, so that they can use all of the budget
_JUDGING = 16  # windows


def price(own: Sublayer, table: CostTable, units: int) -> int:
    """Of any size, on the line through the nearest two that the table has."""
    sizes = ladder(own)[1:]
    prices = [table.blocks[str(block(own, n))] for n in sizes]
    return round(float(make_interp_spline(sizes, prices, k=1)(units)))


def within(whole: Sequence[Sublayer], table: CostTable, budget: float) -> Fits:
    @cache
    def of(slot: int, units: int) -> int:
        return price(whole[slot], table, units)

    def ticks(kept: Kept) -> int:
        return table.base + sum(starmap(of, enumerate(kept)))

    limit = budget * ticks(tuple(own.units for own in whole))
    return lambda kept: ticks(kept) <= limit


def even_sizes(calibration: Calibration, fits: Fits) -> Kept:
    """All layers alike. Of the ways to share the budget between the two kinds, the best."""
    supernet = calibration.supernet
    attention, feed_forward = supernet.sublayers[:2]
    choices: list[Kept] = []
    for heads in ladder(attention)[1:]:
        widths = range(feed_forward.units, 0, -_STEP)
        choices += list(filter(fits, ((heads, w) * len(supernet.layers) for w in widths)))[:1]
    first = calibration.settings.calibration
    losses = path_losses(supernet, calibration.windows, range(first, first + _JUDGING), choices)
    return choices[int(np.argmin(losses))]


def even(calibration: Calibration, fits: Fits) -> PretrainedSupernet:
    """With the search's own order of units and its refit."""
    return calibration.narrowed(even_sizes(calibration, fits))


def choose_evenly(calibration: Calibration, space: SizeSpace, _seed: int) -> Choice:
    """In place of `choose_sizes`, it leaves the rest of a pruning as it is."""
    whole, table = space.sublayers, space.table
    kept = even_sizes(calibration, within(whole, table, space.limit / table.whole(space.baseline)))
    spec = block(whole[1], kept[1])
    table.blocks[str(spec)] = price(whole[1], table, kept[1])
    specs = block(whole[0], kept[0]), spec
    path = [0, 1] * (len(kept) // 2)
    description = {
        "candidates": [{"block": str(own), "name": own.kind.name} for own in specs],
        "path": path,
        "probabilities": np.eye(2)[path].tolist(),
        "finalists": [],
        "search_seconds": 0,
    }
    return kept, description, []


@torch.no_grad()
def flap(original: PretrainedSupernet, batches: Sequence[Tensor], fits: Fits) -> PretrainedSupernet:
    """One threshold on the standardised scores of all units. A bias stands in for those that go."""
    stream, means, scores = [original.embed(tokens) for tokens in batches], [], []
    for slot, own in enumerate(original.sublayers):
        sums, count = torch.zeros(2, own.width, dtype=torch.float64), 0
        for k, x in enumerate(stream):
            stream[k], inputs, _ = trace(original, slot, x)
            sums += torch.stack([inputs.sum(0), inputs.square().sum(0)])
            count += len(inputs)
        mean, variance = (
            (sums[0] / count).float(),
            (sums[1] / count - (sums[0] / count) ** 2).float(),
        )
        score = variance * matrix_of(own.matrices[-1]).square().sum(0)
        score = score.square() if own.letter == "s" else score
        scores.append(((score - score.mean()) / score.std()).view(own.units, -1).mean(1))
        means.append(mean)

    def above(threshold: float) -> Kept:
        steps = (_STEP if own.letter == "f" else 1 for own in original.sublayers)
        counts = zip((int((own > threshold).sum()) for own in scores), steps, strict=True)
        return tuple(step * max(1, round(count / step)) for count, step in counts)

    thresholds = torch.cat(scores).sort().values[::8].tolist()
    kept, student = next(filter(fits, map(above, thresholds))), original.copy()
    for own, score, mean, count in zip(student.sublayers, scores, means, kept, strict=True):
        units, last = score.topk(count).indices.sort().values, own.matrices[-1]
        lost = matrix_of(last) @ mean.index_fill(0, own.channels(units), 0)
        own.narrow(units)
        last.bias = torch.nn.Parameter(lost if last.bias is None else last.bias + lost, False)
    return student
