from collections import Counter
from itertools import product

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parsearch.nas.costs import grid
from parsearch.nas.costs.space import Space
from parsearch.nas.costs.table import CostTable
from parsearch.search_spaces import Architecture, InputError
from parsearch.search_spaces.architecture import parse_blocks

LETTERS = "sfir"
KEPT = {"s": 3, "f": 1, "r": 2}


def table_of(s, f, r, handover):
    blocks = {"s": s, "f": f, "r": r}
    return CostTable(
        metric="flops", tick=1, base=2, blocks=blocks, handover={"s": handover}, cache=KEPT
    )


def listed(table, slots, limit, cache=None):
    """Every path of the space, by brute force on strings."""

    def fits(text):
        return (
            len(text) <= slots
            and not text.replace("f", "").startswith("r")
            and table.ticks(Architecture(text)) <= limit
            and (cache is None or sum(map(KEPT.get, text)) <= cache)
        )

    texts = ("".join(t) for n in range(1, slots + 1) for t in product("sfr", repeat=n))
    full = [text for text in texts if fits(text) and not any(fits(text + c) for c in "sfr")]
    return [tuple(map(LETTERS.index, text.ljust(slots, "i"))) for text in full]


@settings(max_examples=120)
@given(
    st.tuples(*[st.integers(0, 7)] * 4),
    st.integers(1, 5),
    st.integers(0, 30),
    st.none() | st.integers(0, 12),
    st.integers(0, 9),
)
def test_agrees_with_listing_every_string(prices, slots, limit, cache, seed):
    table = table_of(*prices)
    paths = listed(table, slots, limit, cache)
    if not paths:
        with pytest.raises(InputError):
            Space(parse_blocks(LETTERS), slots, table, limit, cache_limit=cache)
        return
    space = Space(parse_blocks(LETTERS), slots, table, limit, cache_limit=cache)
    logits = np.random.default_rng(seed).normal(0, 3, (slots, 4))
    weights = np.exp([logits[range(slots), path].sum() for path in paths])
    assert space.size == pytest.approx(len(paths))
    assert space.best(logits, 7) == [paths[k] for k in np.argsort(-weights)[:7]]
    shared = (np.array(paths)[:, None] == np.array(paths)).sum(-1) @ weights
    [likeliest], argmax = space.best(space.marginals(logits)), space.argmax(space.marginals(logits))
    assert shared[paths.index(likeliest)] == pytest.approx(shared.max())
    attends = [bool(space.architecture(path).attention_count) for path in (likeliest, argmax)]
    assert argmax == likeliest or attends == [False, True]
    expected = np.average(np.eye(4)[np.array(paths)], axis=0, weights=weights)
    np.testing.assert_allclose(space.marginals(logits), expected, atol=1e-12)


def test_samples_have_the_right_frequencies():
    table, random = table_of(3, 2, 4, 1), np.random.default_rng(0)
    paths, logits = listed(table, 4, 11), random.normal(size=(4, 4))
    draw = Space(parse_blocks(LETTERS), 4, table, 11).sampler(logits)
    counts = Counter(draw(random) for _ in range(5000))
    weights = np.exp([logits[range(4), path].sum() for path in paths])
    assert set(counts) <= set(paths)
    np.testing.assert_allclose(
        [counts[p] / 5000 for p in paths], weights / weights.sum(), atol=0.02
    )


def test_without_the_identity_every_slot_is_used():
    space = Space(parse_blocks("sf"), 4, table_of(3, 2, 4, 1), 11)
    found = {str(space.architecture(path)) for path in space.best(space.uniform, 99)}
    assert found == {"ffff", "sfff", "fsff", "ffsf", "fffs"}


@pytest.mark.parametrize("unit", [1, 1_000_003])
def test_scales_to_32_slots_and_a_dozen_kinds(unit):
    random = np.random.default_rng(0)
    candidates = parse_blocks("sirr[mean]" + "".join(f"f[inner={n}]" for n in range(1, 9)))
    prices = {str(spec): int(random.integers(30 * unit, 90 * unit)) for spec in candidates}
    table = CostTable(metric="flops", tick=1, base=0, blocks=prices, handover={"s": 9 * unit})
    space, logits = Space(candidates, 32, table, 1300 * unit), random.normal(size=(32, 12))
    assert space.size > 1e20
    assert (space.grain == 1) == (unit == 1)
    for path in space.best(logits, 5) + space.draw_distinct(20, random):
        assert 1200 * unit < table.ticks(space.architecture(path)) <= 1300 * unit


def test_two_fine_budgets_need_the_grid_and_both_still_hold():
    random = np.random.default_rng(0)
    candidates = parse_blocks("i" + "".join(f"f[inner={n}]" for n in range(1, 13)))
    prices, kept = ({str(c): int(random.integers(300, 900)) for c in candidates} for _ in "ab")
    table = CostTable(metric="flops", tick=1, base=0, blocks=prices, cache=kept)
    space = Space(candidates, 16, table, 8000, cache_limit=7000)
    assert space.cache_grain > 1
    for path in space.draw_distinct(30, random):
        spent, held = (sum(t[str(c)] for c in space.architecture(path)) for t in (prices, kept))
        assert 0.85 < max(spent / 8000, held / 7000) <= 1


def on_a_grid(points, *given, **named):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("parsearch.nas.costs.space._MOST_NODES", -1)
        patch.setattr(grid, "_MOST_POINTS", points)
        return Space(*given, **named)


@settings(max_examples=60)
@given(
    st.tuples(*[st.integers(0, 7)] * 4),
    st.integers(1, 4),
    st.integers(0, 30),
    st.none() | st.integers(0, 12),
    st.sampled_from([4, 9, 100]),
)
def test_a_coarse_grid_has_the_same_paths(prices, slots, limit, cache, points):
    table, random = table_of(*prices), np.random.default_rng(0)
    paths, given = listed(table, slots, limit, cache), (parse_blocks(LETTERS), slots, table, limit)
    if not paths:
        with pytest.raises(InputError):
            on_a_grid(points, *given, cache_limit=cache)
        return
    space, logits = on_a_grid(points, *given, cache_limit=cache), random.normal(0, 3, (slots, 4))
    assert space.best(logits, 99) == sorted(paths, key=lambda p: -logits[range(slots), p].sum())
    assert set(space.draw_distinct(1, random, logits)) <= set(paths)
    marginals = space.marginals(logits)
    np.testing.assert_allclose(marginals.sum(1), 1)
    assert not marginals[~np.eye(4, dtype=bool)[np.array(paths)].any(0)].any()


@pytest.mark.parametrize(
    ("letters", "settings"),
    [
        ("sf", {"cache_limit": 11}),
        ("sfi", {"packed": False, "cache_limit": 8}),
        ("sfi", {"packed": False, "floor": 16, "menu": np.array([[1, 0, 1], [0, 1, 1]] * 3) > 0}),
    ],
)
def test_no_path_on_a_grid_gets_stuck_or_stays_below_the_floor(letters, settings):
    table, menu = table_of(2, 4, 0, 0), settings.get("menu", np.ones((6, 3)))
    limit = 22 if letters == "sf" else 19

    def fits(path):
        found = Architecture("".join(letters[k] for k in path))
        reaches = table.ticks(found) >= settings.get("floor", 0) and menu[range(6), path].all()
        return reaches and table.within(found, limit, settings.get("cache_limit"))

    expected = set(filter(fits, product(range(len(letters)), repeat=6)))
    space = on_a_grid(4, parse_blocks(letters), 6, table, limit, **settings)
    assert set(space.best(space.uniform, 999)) == expected != set()
    assert set(space.draw_distinct(5, np.random.default_rng(0))) <= expected


@pytest.mark.parametrize(("points", "error"), [(4096, 0.01), (144, 0.05)])
def test_a_grids_probabilities_near_the_exact_ones_and_its_samples_follow_them(points, error):
    random, given = np.random.default_rng(0), (parse_blocks(LETTERS), 16, table_of(3, 2, 4, 0), 32)
    exact, space = Space(*given, cache_limit=24), on_a_grid(points, *given, cache_limit=24)
    logits = random.normal(size=(16, 4))
    if space.grain == 1:  # Every sum is a point, so nothing is interpolated.
        assert space.size == pytest.approx(exact.size)
    assert space.best(logits, 3) == exact.best(logits, 3)
    assert np.abs(space.marginals(logits) - exact.marginals(logits)).mean() < error
    draw = space.sampler(logits)
    drawn = np.eye(4)[[draw(random) for _ in range(100)]]
    assert np.abs(drawn.mean(0) - space.marginals(logits)).mean() < 0.04


@pytest.mark.parametrize(("slots", "packed"), [(120, True), (120, False), (1024, True)])
def test_deep_spaces_use_their_budget_to_within_a_block(slots, packed, monkeypatch):
    monkeypatch.setattr(
        "parsearch.nas.costs.space._MOST_NODES", 1000
    )  # They pass any limit, and this one sooner.
    monkeypatch.setattr(grid, "_WORK", 1)
    random = np.random.default_rng(0)
    windows = "".join(f"w[size={n}]" for n in range(2, 17))
    candidates = parse_blocks("is" + windows + "".join(f"f[inner={n}]" for n in range(1, 16)))
    prices = {str(spec): int(random.integers(500_000, 900_000)) for spec in candidates[1:]}
    kept = {name: 0 if name[0] == "f" else int(random.integers(1000, 9000)) for name in prices}
    table = CostTable(metric="flops", tick=1, base=10**6, blocks=prices, cache=kept)
    limit, cache = int(0.65 * slots * 700_000), int(0.3 * slots * 4500)
    space = Space(candidates, slots, table, limit, packed, cache_limit=cache)
    logits = random.normal(size=(slots, 32))
    for path in space.best(logits) + space.draw_distinct(1, random, logits):
        found = space.architecture(path)
        assert table.within(found, limit, cache) and table.ticks(found) > limit - 900_000
