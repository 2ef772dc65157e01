from itertools import product

import numpy as np
import pytest

from parsearch import nas
from parsearch.nas.costs.space import LayeredSpace
from parsearch.nas.costs.table import CostTable
from parsearch.search_spaces import Architecture
from parsearch.search_spaces.architecture import parse_blocks
from parsearch.supernet.convert.gguf_layouts import choose_layout, narrow
from parsearch.supernet.convert.layers import Fillers, sizes

LFM2 = Fillers(mixer="c", feed_forward="f", attention="s[kv_heads=1]")
DECI = Fillers(mixer=None, feed_forward="f[inner=32]", attention="s[heads=1]")
PRICES = {"s": 17, "s[kv_heads=1]": 13, "s[heads=1]": 9, "c": 5, "f": 7, "f[inner=32]": 2}


@pytest.mark.parametrize(
    ("fillers", "string", "padded"),
    [
        (LFM2, "cfsf", "cfsf"),
        (LFM2, "fssff", "cfsfsfcf"),
        (LFM2, "cc", "cfcfs[kv_heads=1]f"),
        (DECI, "sfff", "sfff"),
        (DECI, "ffss", "s[heads=1]ffsf[inner=32]sf[inner=32]"),
    ],
)
def test_zero_sublayers_are_added_and_priced(fillers, string, padded):
    assert fillers.pad(Architecture(string)) == Architecture(padded)
    table = CostTable(metric="decode", tick=1, base=3, blocks=PRICES, fillers=fillers)
    assert table.ticks(Architecture(string)) == 3 + sum(
        PRICES[str(s)] for s in parse_blocks(padded)
    )


@pytest.mark.parametrize(("fillers", "blocks"), [(LFM2, "scfi"), (DECI, "sfi")])
@pytest.mark.parametrize("limit", [30, 45, 70])
def test_the_space_holds_exactly_the_strings_within_both_budgets(fillers, blocks, limit):
    cache = dict.fromkeys(PRICES, 0) | {"s": 4, "s[kv_heads=1]": 2, "s[heads=1]": 2, "c": 1}
    table = CostTable(metric="decode", tick=1, base=3, blocks=PRICES, cache=cache, fillers=fillers)
    space = LayeredSpace(parse_blocks(blocks), 5, table, limit, packed=False, cache_limit=7)
    paths = product(range(len(blocks)), repeat=5)
    fitting = {path for path in paths if table.within(space.architecture(path), limit, 7)}
    assert set(space.best(space.uniform, 2000)) == fitting


def test_a_packed_space_spends_nothing_on_zeros_that_could_be_blocks():
    table = CostTable(metric="decode", tick=1, base=3, blocks=PRICES, fillers=LFM2)
    space = LayeredSpace(parse_blocks("s s[kv_heads=1] c f i"), 8, table, 55)
    found = [space.architecture(path) for path in space.best(space.uniform, 1000)]
    assert Architecture("cfsfcf") in found and Architecture("sfsf") in found
    assert all(LFM2.pad(each) == each and table.ticks(each) <= 55 for each in found)


@pytest.mark.parametrize(
    ("blocks", "settings", "kept"),
    [
        (None, {}, "s s[kv_heads=1] c f i"),
        (None, {"qk_norm": False}, "s s[heads=1] s[kv_heads=1] f f[scale=0.5] f[scale=2] i"),
        ("s s[heads=1] d f f[scale=2] i", {}, "s s[heads=1] f f[scale=2] i"),
        ("s[heads=1] s f[scale=2] f i", {"tie_embeddings": False}, "s f i"),
    ],
)
def test_an_export_is_never_larger_than_what_the_search_priced(blocks, settings, kept):
    config = nas.load_config("modern", {"model": settings})
    candidates, fillers = narrow(parse_blocks(blocks or config.search.blocks), config.model)
    assert candidates == parse_blocks(kept)
    random = np.random.default_rng(0)
    for _ in range(50):
        string = Architecture(candidates[k] for k in random.integers(len(candidates) - 1, size=6))
        padded = fillers.pad(string)
        priced = choose_layout(padded, config.model, 64)
        assert [part.sizes for part in priced.parts] == [sizes(s, config.model) for s in padded]
        stored = choose_layout(string, config.model, 64)
        assert stored.work(config.model, 64) <= priced.work(config.model, 64)
