import numpy as np
import pytest

from parsearch.nas.config.search import SearchConfig
from parsearch.nas.costs.budgets import search_space
from parsearch.nas.costs.rules import hybrids
from parsearch.nas.costs.table import CostTable
from parsearch.search_spaces import Architecture

GROUPED = "s[kv_heads=1]"
TABLE = CostTable(
    metric="flops",
    tick=1,
    base=60,
    blocks={"s": 3, GROUPED: 2, "c": 1, "f": 2, "f[scale=2.0]": 3},
    cache={"s": 4, GROUPED: 2, "c": 0, "f": 0, "f[scale=2.0]": 0},
)


@pytest.mark.parametrize(
    ("blocks", "limits", "expected"),
    [
        (f"s{GROUPED}cfi", {"budget": 1}, "(cfcfsf)x2"),
        ("scfi", {"budget": "0.5blocks"}, "cfcfsfcfc"),  # 15 of the blocks' 30
        (f"s{GROUPED}cfi", {"budget": 1, "cache_budget": 0.25}, f"(cfcf{GROUPED}f)x2"),
        ("scfi", {"budget": 1, "cache_budget": 0.25}, "(cf)x3sf(cf)x2"),
        ("scff[scale=2]i", {"budget": 1}, "((cf[scale=2])x2sf[scale=2])x2"),
        ("sfi", {"budget": 1}, None),
    ],
)
def test_the_hybrid_is_as_deep_and_attends_as_much_as_the_budgets_allow(blocks, limits, expected):
    settings = SearchConfig(blocks=blocks, **limits)
    found = hybrids(TABLE, settings, search_space(TABLE, settings).allows)
    assert list(found.values()) == ([Architecture(expected)] if expected else [])


def test_attention_that_leads_in_no_slot_gets_its_likeliest_one():
    space = search_space(TABLE, SearchConfig(blocks="scfi", slots=3, budget=2))
    spread = [[0.2, 0.8, 0, 0], [0.4, 0.6, 0, 0], [0.3, 0, 0.7, 0]]
    rare = [[0.1, 0.9, 0, 0], [0.2, 0.8, 0, 0], [0.1, 0, 0.9, 0]]
    strings = [str(space.architecture(space.argmax(np.array(table)))) for table in (spread, rare)]
    assert strings == ["csf", "ccf"]
