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

from ...nas.costs.table import CostTable
from ...nas.pruning.calibration import Calibration
from ...nas.pruning.choosing import Choice
from ...nas.pruning.evaluator import path_losses
from ...nas.pruning.size_spaces import SizeSpace
from ...search_spaces.architecture import BlockSpec
from ...supernet.pretrained.modeling_pruned import Sublayer, matrix_of
from ...supernet.pretrained.network import PretrainedNetwork
from ...supernet.pretrained.refitting import trace
from ...supernet.pretrained.sizes import allowed_sizes, spec_with, units_of
from ...supernet.pretrained.supernet import PretrainedSupernet

Units = tuple[int, ...]  # of each slot
Fits = Callable[[Units], bool]

_STEP = 32  # channels: finer than the search's sizes, so that they can use all of the budget
_JUDGING = 16  # windows


def price(sublayer: Sublayer, table: CostTable, units: int) -> int:
    """Of any size, on the line through the nearest two that the table has."""
    sizes = allowed_sizes(sublayer)[1:]
    prices = [table.blocks[str(spec_with(sublayer, n))] for n in sizes]
    return round(float(make_interp_spline(sizes, prices, k=1)(units)))


def within(whole: Sequence[Sublayer], table: CostTable, budget: float) -> Fits:
    @cache
    def of(slot: int, units: int) -> int:
        return price(whole[slot], table, units)

    def ticks(kept: Units) -> int:
        return table.base + sum(starmap(of, enumerate(kept)))

    limit = budget * ticks(tuple(sublayer.units for sublayer in whole))
    return lambda kept: ticks(kept) <= limit


def even_blocks(calibration: Calibration, fits: Fits) -> list[BlockSpec]:
    """All layers alike. Of the ways to share the budget between the two kinds, the best."""
    original = calibration.supernet
    attention, feed_forward = original.sublayers[:2]
    layers, widths = len(original.sublayers) // 2, range(feed_forward.units, 0, -_STEP)
    pairs = []
    for heads in allowed_sizes(attention)[1:]:
        pairs += [(heads, width) for width in widths if fits((heads, width) * layers)][:1]

    def sizes(sublayer: Sublayer) -> list[int]:
        return sorted({0, sublayer.units, *(pair[sublayer.letter == "f"] for pair in pairs)})

    supernet = PretrainedSupernet(original.model, sizes)
    supernet.terms = original.terms
    choices = [list(map(spec_with, original.sublayers, pair * layers)) for pair in pairs]
    paths = [tuple(map(supernet.candidates.index, blocks)) for blocks in choices]
    first = calibration.settings.calibration
    losses = path_losses(supernet, calibration.windows, range(first, first + _JUDGING), paths)
    return choices[int(np.argmin(losses))]


def even(calibration: Calibration, fits: Fits) -> PretrainedNetwork:
    """With the search's own order of units and its refit."""
    return calibration.refitted(even_blocks(calibration, fits))


def choose_evenly(calibration: Calibration, space: SizeSpace, _seed: int) -> Choice:
    """In place of `choose_sizes`, it leaves the rest of a pruning as it is."""
    whole, table = space.supernet.sublayers, space.table
    fits = within(whole, table, space.limit / table.whole(space.baseline))
    specs = even_blocks(calibration, fits)[:2]
    table.blocks[str(specs[1])] = price(whole[1], table, units_of(whole[1], specs[1]))
    path = [0, 1] * (len(whole) // 2)
    description = {
        "candidates": [{"block": str(spec), "name": spec.kind.name} for spec in specs],
        "path": path,
        "probabilities": np.eye(2)[path].tolist(),
        "finalists": [],
        "search_seconds": 0,
    }
    return description, []


@torch.no_grad()
def flap(original: PretrainedNetwork, batches: Sequence[Tensor], fits: Fits) -> PretrainedNetwork:
    """One threshold on the standardised scores of all units. A bias stands in for those that go."""
    stream, means, scores = [original.embedding(tokens) for tokens in batches], [], []
    for slot, sublayer in enumerate(original.sublayers):
        sums, count = torch.zeros(2, sublayer.width, dtype=torch.float64), 0
        for k, x in enumerate(stream):
            stream[k], inputs, _ = trace(original, slot, x)
            sums += torch.stack([inputs.sum(0), inputs.square().sum(0)])
            count += len(inputs)
        mean, variance = (
            (sums[0] / count).float(),
            (sums[1] / count - (sums[0] / count) ** 2).float(),
        )
        score = variance * matrix_of(sublayer.matrices[-1]).square().sum(0)
        score = score.square() if sublayer.letter == "s" else score
        scores.append(((score - score.mean()) / score.std()).view(sublayer.units, -1).mean(1))
        means.append(mean)

    def above(threshold: float) -> Units:
        steps = (_STEP if sublayer.letter == "f" else 1 for sublayer in original.sublayers)
        counts = zip((int((score > threshold).sum()) for score in scores), steps, strict=True)
        return tuple(step * max(1, round(count / step)) for count, step in counts)

    thresholds = torch.cat(scores).sort().values[::8].tolist()
    kept, student = next(filter(fits, map(above, thresholds))), original.copy()
    for sublayer, score, mean, count in zip(student.sublayers, scores, means, kept, strict=True):
        units, last = score.topk(count).indices.sort().values, sublayer.matrices[-1]
        lost = matrix_of(last) @ mean.index_fill(0, sublayer.channels(units), 0)
        sublayer.narrow(units)
        last.bias = torch.nn.Parameter(lost if last.bias is None else last.bias + lost, False)
    return student
