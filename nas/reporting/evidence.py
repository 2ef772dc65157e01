"""The heatmap's probabilities: how likely a search with another seed is to choose each block.

A supernet is far surer than its seeds agree, and knows nothing of the race. So this joins three
things: its probabilities, the best searched string of the race, and that string's lead over the
best rule. The benchmark `against_plain` checks the result against how often seeds do agree.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from scipy.special import expit

_OWN_STRING = 0.25  # the weight of the searched string, beside the supernet's probabilities
_SHIFTED = 0.25  # the chance that a block comes one slot earlier; the same for one slot later
_STEEPNESS = 1.5  # of the rule's chance, as the lead over it passes the noise
_TIE_BREAK = 0.01


def heatmap_probabilities(
    supernet: np.ndarray,
    recommended: Sequence[int],
    searched: Sequence[int],
    rule: Sequence[int] | None = None,
    contest: Mapping[str, Any] | None = None,
    *,
    by_role: bool = False,
) -> np.ndarray:
    """(slots, candidates), like `supernet`. The block of `recommended` leads in every slot.

    `contest` has the `lead` of the path `searched` over the path `rule`, and the race's `noise`.
    A supernet that shares its weights `by_role` knows a block's order better than its slot.
    """
    one_hot = np.eye(supernet.shape[1])
    table = (1 - _OWN_STRING) * supernet + _OWN_STRING * one_hot[list(searched)]
    if by_role:
        table = _shifted(table)
    if rule is not None:  # A rule makes the same string for every seed.
        chance = _chance_of_rule(contest, is_chosen=list(rule) == list(recommended))
        table = (1 - chance) * table + chance * one_hot[list(rule)]
    return led_by(table, recommended)


def led_by(table: np.ndarray, path: Sequence[int]) -> np.ndarray:
    """The nearest probabilities in which the block of `path` leads in each slot.

    That it was chosen is evidence too. This is isotonic regression: the blocks that stood above it
    are pooled with it, so that such a slot shows as the tie that it is.
    """
    result = table.copy()
    for row, choice in zip(result, path, strict=True):
        pool = [choice]
        for other in np.argsort(-row):
            if other != choice and row[other] >= row[pool].mean():
                pool.append(other)
        if len(pool) > 1:
            mass = row[pool].sum()
            row[pool] = (1 - _TIE_BREAK) * mass / len(pool)
            row[choice] += _TIE_BREAK * mass
    return result


def _shifted(table: np.ndarray) -> np.ndarray:
    """Spread each block over the neighbouring slots: one block more or less moves all behind it."""
    padded = np.pad(table, ((1, 1), (0, 0)), "edge")
    spread = (1 - 2 * _SHIFTED) * table + _SHIFTED * (padded[:-2] + padded[2:])
    spread *= table > 0  # A slot takes no block that it cannot hold.
    return spread / spread.sum(1, keepdims=True)


def _chance_of_rule(contest: Mapping[str, Any] | None, is_chosen: bool) -> float:
    """That another seed's searched string fails to beat the rule beyond the noise."""
    if not (contest and contest["noise"] and contest["lead"] is not None):
        return float(expit(_STEEPNESS if is_chosen else -_STEEPNESS))
    return float(expit(_STEEPNESS * (1 - contest["lead"] / contest["noise"])))
