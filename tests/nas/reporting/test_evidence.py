import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from parsearch.nas.reporting.evidence import heatmap_probabilities, led_by


def drawn(seed, slots=6, kinds=4):
    random = np.random.default_rng(seed)
    return random.dirichlet([0.3] * kinds, slots), *random.integers(kinds, size=(2, slots))


@given(st.integers(0, 999), st.floats(-1, 1), st.booleans())
def test_the_recommendation_leads_in_every_slot(seed, lead, takes_rule):
    supernet, searched, rule = drawn(seed)
    chosen = rule if takes_rule else searched
    table = heatmap_probabilities(supernet, chosen, searched, rule, {"lead": lead, "noise": 0.1})
    assert table.argmax(1).tolist() == chosen.tolist() and table.min() >= 0
    np.testing.assert_allclose(table.sum(1), 1)


@pytest.mark.parametrize("seed", range(4))
def test_it_is_the_nearest_row_that_the_choice_leads(seed):
    table, path, _ = drawn(seed, slots=1)
    leads = {"type": "ineq", "fun": lambda row: row[path[0]] - row}
    nearest = minimize(lambda row: ((row - table[0]) ** 2).sum(), table[0], constraints=leads).x
    np.testing.assert_allclose(led_by(table, path)[0], nearest, atol=0.01)


def test_a_rule_is_surer_the_less_the_search_leads_it():
    supernet, searched, rule = np.full((3, 3), 1 / 3), [0, 0, 0], [1, 1, 1]
    sure = [
        heatmap_probabilities(supernet, rule, searched, rule, {"lead": lead, "noise": 1})[0, 1]
        for lead in (0.9, 0, -1)
    ]
    assert 0.5 < sure[0] < sure[1] < sure[2] < 1


def test_a_slot_gets_no_block_that_it_cannot_hold():
    supernet = np.array([[1, 0.0], [0.1, 0.9], [0.2, 0.8]])
    table = heatmap_probabilities(supernet, [0, 1, 1], [0, 1, 1], by_role=True)
    assert table[0].tolist() == [1, 0] and table[1, 0] > 0.25
