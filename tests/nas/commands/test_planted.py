"""The whole search, on a text for which one string in the budget is the best by construction.

Each letter is a pair of two independent bits. One mostly repeats itself every 5 letters, and the
other every 9. So the next letter depends on the letters 4 and 8 places before the current one.

A window of size 1 and dilation d sees a letter and the one d places before it, and the budget pays
for two blocks. Only two windows of dilation 4 reach both letters. The rule-made strings have one
window at most.
"""

import numpy as np
import pytest
from scipy.stats import entropy

from parsearch import nas
from parsearch.search_spaces import Architecture

pytestmark = pytest.mark.usefixtures("empty_pictures")

PERIODS = 5, 9
WINDOWS = [f"w[size=1,dilation={dilation}]" for dilation in (3, 4, 6)]
PLANTED = Architecture("w[size=1,dilation=4]" * 2)
FLIPPED = 0.05  # the share of bits that do not repeat
# The least loss of any other string: it guesses one bit, and predicts the other but for flips.
FLOOR = np.log(2) + entropy([FLIPPED, 1 - FLIPPED])


@pytest.fixture(scope="module")
def settings(tmp_path_factory):
    random, length = np.random.default_rng(0), 45_000
    first, second = (
        (random.random((length // period, period)) < FLIPPED).cumsum(0).ravel() % 2
        for period in PERIODS
    )
    path = tmp_path_factory.mktemp("planted") / "text.txt"
    path.write_text("".join("abcd"[letter] for letter in 2 * first + second))
    return {
        "data.source": str(path),
        # With this inner width, a feed-forward block costs about as much as a window.
        "model": {"d_inner": 32, "tie_embeddings": False},
        "train": {"steps": 400, "batch_size": 8, "segment": 32, "lr": 0.01},
        "search": {
            "blocks": "".join(WINDOWS) + "fi",
            "slots": 4,
            "cost": "parameters",
            "budget": 0.6,
            "race": {"entrants": 4, "first_round": 0.05},
        },
    }


@pytest.mark.parametrize("seed", range(6))
@pytest.mark.slow
def test_the_search_finds_the_planted_string(settings, tmp_path, seed):
    found = nas.search("smoke", settings | {"seed": seed}, out=tmp_path)
    assert Architecture(found["architecture"]) == PLANTED
    assert found["origin"] == "supernet"  # No rule made it.
    winner, *others = found["race"]
    assert any("interleaved" in entrant["origin"] for entrant in others)
    assert winner["losses"][-1] < FLOOR < min(min(entrant["losses"]) for entrant in others)


def test_the_budget_pays_for_any_two_blocks_and_no_three(settings):
    def cost(blocks):
        return nas.show(blocks, "smoke", settings)["parameters"]

    limit, blocks = settings["search"]["budget"] * cost("(sf)x2"), [*WINDOWS, "f"]
    assert all(cost(2 * block) <= limit < cost(3 * block) for block in blocks)
