"""Against trying every choice."""

from itertools import compress, product

import numpy as np
import pytest

from parsearch import nas
from parsearch.nas.pruning.pricing import make_table
from parsearch.nas.pruning.size_spaces import AnySizes, PatternSizes, StockSizes
from parsearch.supernet.pretrained.older_keys import PATTERNS
from parsearch.supernet.pretrained.sizes import allowed_sizes
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import tiny


def space_and_damage(kind, seed, **search):
    model = tiny("llama", num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    slots = PretrainedSupernet(model, allowed_sizes)
    config = nas.load_config(None, {"prune.window": 12, "search": search | {"cost": "flops"}})
    space = kind(slots, make_table(slots, config), config.search)
    random = np.random.default_rng(seed)
    return space, [random.random(len(sizes)).cumsum()[::-1] for sizes in slots.sizes]


@pytest.mark.parametrize(("seed", "budget"), list(enumerate([0.4, 0.6, 0.75, 0.9])))
def test_the_choice_does_the_least_damage_within_the_budget(seed, budget):
    space, damage = space_and_damage(AnySizes, seed, budget=budget)

    def total(kept):
        return sum(
            own[rung] for own, rung in zip(damage, space.supernet.size_indices(kept), strict=True)
        )

    allowed = filter(
        space.fits, product(space.supernet.choices[0][1:], *space.supernet.choices[1:])
    )
    assert space.best(damage) == min(allowed, key=total)


@pytest.mark.parametrize("kind", [AnySizes, StockSizes])
def test_both_budgets_hold(kind):
    space, damage = space_and_damage(kind, 0, budget=0.9, cache_budget=0.5)
    kept = space.best(damage)
    assert sum(space.supernet.units(kept)[::2]) <= 2  # of the four key-value heads
    assert space.table.fraction(space.supernet.architecture_of(kept), space.baseline) <= 0.9


@pytest.mark.parametrize("kind", PATTERNS)
@pytest.mark.parametrize("budget", [0.4, 0.6, 0.8])
def test_a_stock_model_does_the_least_damage_that_keeps_its_pattern_whole(kind, budget):
    pattern = PATTERNS[kind]
    types = pattern.layer_types(3, 7)
    slots = PretrainedSupernet(tiny(kind, num_hidden_layers=7, layer_types=types), allowed_sizes)
    given = {"prune.window": 12, "search": {"budget": budget, "cost": "flops"}}
    config = nas.load_config(None, given)
    space = PatternSizes(slots, make_table(slots, config), config.search)
    random = np.random.default_rng(0)
    damage = [random.random(len(sizes)).cumsum()[::-1] for sizes in slots.sizes]
    allowed = [
        tuple(k if stays else slots.empty for stays in (1, *rest) for k in (slots.whole[0], inner))
        for rest in product([0, 1], repeat=6)
        for inner in slots.choices[1][1:]
        if pattern.period(list(compress(types, (1, *rest))))
    ]
    wanted = min(filter(space.fits, allowed), key=lambda kept: space.total(damage, kept))
    assert space.best(damage) == wanted
