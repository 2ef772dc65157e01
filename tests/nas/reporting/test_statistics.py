from collections import Counter

import numpy as np
import pytest

from parsearch.nas.reporting.statistics import (
    compare_losses,
    noise_margin,
    pareto_front,
    race_noise,
    race_weights,
    t_critical,
)


def test_equal_architectures_differ_beyond_the_noise_one_time_in_twenty():
    trials = np.random.default_rng(0).normal(size=(4000, 3, 2))
    verdicts = Counter(compare_losses(t[0].mean() - t[1].mean(), noise_margin(t)) for t in trials)
    assert verdicts["within noise"] / 4000 == pytest.approx(0.95, abs=0.01)
    assert [t_critical(n) for n in (10, 20, 120)] == pytest.approx([2.228, 2.086, 1.980], abs=0.002)


def test_pareto_front():
    assert pareto_front([(1, 3), (2, 2), (2, 3), (3, 2), (4, 1)]) == [1, 1, 0, 0, 1]


def test_t_is_that_of_a_printed_table():
    table = {1: 12.706, 2: 4.303, 3: 3.182, 5: 2.571, 10: 2.228, 30: 2.042, 60: 2.0, 120: 1.98}
    assert {freedom: t_critical(freedom) for freedom in table} == table


def test_the_noise_of_a_race_holds_its_level():
    """Equal entrants with independent noise: a lead beyond it is as rare as it says."""
    random, beyond = np.random.default_rng(0), 0
    for _ in range(2000):
        losses = random.normal(size=(6, 2)) + np.array([3, 2])
        fresh = random.normal(size=2)
        beyond += abs(fresh[0] - fresh[1]) > race_noise(losses.tolist())
    assert beyond / 2000 == pytest.approx(0.05, abs=0.015)
    assert race_noise([[1.0], [2.0]]) is None


def test_the_weights_after_a_race():
    weights = race_weights([[2.0, 1.50], [2.01, 1.52], [2.3], [None]])
    assert weights.sum() == pytest.approx(1) and weights[3] == 0
    assert weights[0] > weights[1] > 100 * weights[2]
    assert race_weights([[None], [None]]).tolist() == [1, 0]
