"""Against trying every choice."""

from itertools import compress, product

import numpy as np
import pytest

from parsearch import nas
from parsearch.nas.pruning.pricing import make_table
from parsearch.nas.pruning.size_spaces import AnySizes, PatternSizes, StockSizes
from parsearch.supernet.pretrained.older_keys import PATTERNS
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import tiny


def space_and_damage(kind, seed, **search):
    model = tiny("llama", num_hidden_layers=2, num_attention_heads=4, num_key_value_heads=2)
    slots = PretrainedSupernet(model, 12)
    config = nas.load_config(None, {"prune.method": "narrow", "search": search | {"cost": "flops"}})
    space = kind(slots.sublayers, make_table(slots, config), config.search)
    random = np.random.default_rng(seed)
    return space, [random.random(len(sizes)).cumsum()[::-1] for sizes in space.ladders]


@pytest.mark.parametrize(("seed", "budget"), list(enumerate([0.4, 0.6, 0.75, 0.9])))
def test_the_choice_does_the_least_damage_within_the_budget(seed, budget):
    space, damage = space_and_damage(AnySizes, seed, budget=budget)

    def total(kept):
        return sum(own[rung] for own, rung in zip(damage, space.rungs(kept), strict=True))

    allowed = (kept for kept in product(*space.ladders) if kept[0] and space.fits(kept))
    assert space.best(damage) == min(allowed, key=total)


@pytest.mark.parametrize("kind", [AnySizes, StockSizes])
def test_both_budgets_hold(kind):
    space, damage = space_and_damage(kind, 0, budget=0.9, cache_budget=0.5)
    kept = space.best(damage)
    assert kept[0] + kept[2] <= 2  # of the four key-value heads
    assert space.table.fraction(space.architecture(kept), space.baseline) <= 0.9


@pytest.mark.parametrize("kind", PATTERNS)
@pytest.mark.parametrize("budget", [0.4, 0.6, 0.8])
def test_a_stock_model_does_the_least_damage_that_keeps_its_pattern_whole(kind, budget):
    pattern = PATTERNS[kind]
    types = pattern.layer_types(3, 7)
    slots = PretrainedSupernet(tiny(kind, num_hidden_layers=7, layer_types=types), 12)
    given = {"prune.method": "narrow", "search": {"budget": budget, "cost": "flops"}}
    config = nas.load_config(None, given)
    space = PatternSizes(slots.sublayers, make_table(slots, config), config.search, pattern, types)
    random = np.random.default_rng(0)
    damage = [random.random(len(sizes)).cumsum()[::-1] for sizes in space.ladders]
    allowed = [
        tuple(units * stays for stays in (1, *rest) for units in (space.ladders[0][-1], inner))
        for rest in product([0, 1], repeat=6)
        for inner in space.ladders[1][1:]
        if pattern.period(list(compress(types, (1, *rest))))
    ]
    wanted = min(filter(space.fits, allowed), key=lambda kept: space.total(damage, kept))
    assert space.best(damage) == wanted
