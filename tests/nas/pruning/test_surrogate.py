import math
from itertools import combinations, product

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from parsearch.nas.pruning.surrogate import Posterior, Surrogate


def test_the_surrogate_is_recovered_from_windows_of_any_difficulty():
    random = np.random.default_rng(0)
    own, couplings = random.lognormal(size=10), [0, 0.1, 0.3, 0.6, *[0] * 6]

    def naive(empty):
        slots = np.flatnonzero(empty)
        pairs = (
            2 * couplings[j - i] * math.sqrt(own[i] * own[j]) for i, j in combinations(slots, 2)
        )
        return own[slots].sum() + sum(pairs)

    *empties, unseen = random.random((200, 6, 10)).argsort(2) < 4
    trials = [(rows, np.array(list(map(naive, rows))) * random.lognormal()) for rows in empties]
    found = Posterior(own * random.lognormal(0, 0.4, 10), trials, 128).likeliest
    ratios = found.of(unseen) / list(map(naive, unseen))
    assert ratios.std() / ratios.mean() < 0.03
    assert found.couplings[2] > found.couplings[1] > found.couplings[3]


@given(st.integers(0, 999))
def test_swaps_keep_the_cost_and_end_where_none_helps(seed):
    random = np.random.default_rng(seed)
    surrogate, movable = Surrogate(random.lognormal(size=8), random.random(6)), np.arange(8) != 2
    start = (random.permutation(8) < 4) & movable
    found = surrogate.improve(start, movable)
    assert (found[::2].sum(), found[1::2].sum(), found[2]) == (
        start[::2].sum(),
        start[1::2].sum(),
        0,
    )
    for i, j in product(np.flatnonzero(found), np.flatnonzero(~found & movable)):
        assert (i - j) % 2 or surrogate.of(found ^ np.isin(range(8), [i, j])) >= surrogate.of(found)
