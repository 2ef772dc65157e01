import pytest

from parsearch.nas.pruning.front import search_front


@pytest.mark.parametrize("edge", [0.15, 0.31, 0.5, 0.77, 0.95])
def test_the_budget_is_just_above_the_lowest_that_holds(edge):
    chosen, front = search_front(lambda budget: {"kept": float(budget >= edge)}, 0.1, 0.99)
    assert edge <= chosen["budget"] <= edge + 0.9 / 32 + 0.002 and len(front) == 6


def test_where_none_holds_it_is_the_one_that_keeps_most():
    chosen, front = search_front(lambda budget: {"kept": budget / 2}, 0.1, 0.99)
    assert chosen == front[-1] and 0.95 < chosen["budget"] < 1
