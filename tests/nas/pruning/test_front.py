import numpy as np
import pytest

from parsearch.nas.pruning.front import search_front


def point(kept, examples=10**6, error=0):
    return {"kept": kept, "interval": [kept - error, kept + error], "examples": examples}


@pytest.mark.parametrize("edge", [0.15, 0.31, 0.5, 0.77, 0.95])
def test_the_budget_is_just_above_the_lowest_that_holds(edge):
    chosen, front = search_front(lambda budget: point(float(budget >= edge)), 0.1, 0.99, 10**6)
    assert edge <= chosen["budget"] <= edge + 0.9 / 32 + 0.002 and len(front) == 6


def test_where_none_holds_it_is_the_one_that_keeps_most():
    chosen, front = search_front(lambda budget: point(budget / 2), 0.1, 0.99, 10**6)
    assert chosen == front[-1] and 0.95 < chosen["budget"] < 1


def test_the_share_is_kept_on_other_examples_nineteen_times_in_twenty():
    """A model at the budget b agrees with a probability of 0.7 + 0.3 b."""
    random = np.random.default_rng(0)

    def measure(budget):
        kept = random.binomial(200, 0.7 + 0.3 * budget) / 200
        return point(kept, 200, 1.96 * np.sqrt(kept * (1 - kept) / 200))

    budgets = [search_front(measure, 0.1, 0.9, 200)[0]["budget"] for _ in range(300)]
    assert np.mean([measure(budget)["kept"] >= 0.9 for budget in budgets]) > 0.93
    assert np.median(budgets) < 0.87
