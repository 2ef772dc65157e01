from itertools import product

import numpy as np
import pytest

from parsearch.nas.config.search import SearchConfig
from parsearch.nas.costs.budgets import space_within
from parsearch.nas.costs.rules import rule_made
from parsearch.nas.costs.table import CostTable
from parsearch.search_spaces import Architecture, InputError

PRICES = {"s|": 2, "f|": 1, "s": 9, "x": 7, "f": 4}
TABLE = CostTable(metric="flops", tick=1, base=3, blocks=PRICES)
SETTINGS = SearchConfig(slots=6, encoder_slots=3, blocks="sf|sxfi")


def strings(most):
    return ["".join(p) for n in range(4) for p in product(most, repeat=n)]


@pytest.mark.parametrize("limit", [10, 13, 17, 22, 29, 60])
def test_the_space_is_every_string_with_cross_attention_to_which_no_block_can_be_added(limit):
    def fits(encoder, decoder):
        within = TABLE.ticks(Architecture(f"{encoder}|{decoder}i")) <= limit
        return within and max(len(encoder), len(decoder)) <= 3

    expected = {
        Architecture(f"{encoder}|{decoder}")
        for encoder, decoder in product(strings("sf"), strings("sxf"))
        if "x" in decoder and fits(encoder, decoder)
        if not fits(encoder + "f", decoder) and not fits(encoder, decoder + "f")
    }
    space = space_within(TABLE, SETTINGS, limit, packed=True)
    paths = space.best(space.uniform, 10_000)
    assert {space.architecture(path) for path in paths} == expected
    assert space.size == pytest.approx(len(expected))
    assert all(space.path(space.architecture(path)) == path for path in paths)
    np.testing.assert_allclose(space.marginals(space.uniform), np.eye(6)[paths].mean(0), atol=1e-12)


def test_a_budget_without_room_for_cross_attention_names_the_least():
    with pytest.raises(InputError, match="10flops"):
        space_within(TABLE, SETTINGS, 9, packed=True)


def test_the_rules_are_the_shallower_model_and_the_deep_encoder():
    made = rule_made(21, lambda string: TABLE.ticks(string) <= 50, source_slots=12)
    assert made == {
        "shallower interleaved": Architecture("(sf)x2|(sxf)x2"),
        "deep encoder": Architecture("(sf)x6|sxf"),
    }
