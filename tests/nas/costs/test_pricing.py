import json
import time
from fractions import Fraction
from itertools import pairwise

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from parsearch import nas
from parsearch.evaluate.measure.latency import Segments
from parsearch.nas.config.search import Budget
from parsearch.nas.costs.pricing import fit_prices, make_table
from parsearch.nas.costs.table import CostTable
from parsearch.search_spaces import Architecture, InputError
from parsearch.supernet.route import scores_wanted

pytestmark = pytest.mark.usefixtures("empty_pictures")

pytestmark = pytest.mark.usefixtures("empty_pictures")

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("text", "amount", "metric"),
    [
        (0.65, "0.65", None),
        (" 65% ", "0.65", None),
        (".65x", "0.65", None),
        ("12ms", "12", "latency"),
        ("300 us", "0.3", "latency"),
        ("1.5GFLOPs", "1.5e9", "flops"),
        ("150Mparams", "150e6", "parameters"),
        ("2KiB", "2048", "cache"),
    ],
)
def test_budgets(text, amount, metric):
    assert Budget.parse(text) == Budget(Fraction(amount), metric)


@given(st.text("0123456789.e-+ msx%nai", max_size=9))
def test_any_text_is_a_budget_or_refused(text):
    try:
        assert Budget.parse(text).amount >= 0
    except InputError as error:
        assert "not a budget" in str(error)


def test_a_limit_is_exact_at_the_boundary():
    table = CostTable(metric="latency", tick=0.1, base=0, blocks={"s": 60, "f": 40})
    assert table.limit(Budget.parse(0.29), Architecture("sf")) == 29  # 0.29 * 100 < 29 in floats
    assert table.limit(Budget.parse("0.3ms"), Architecture("sf")) == 3
    with pytest.raises(InputError, match=r"search\.cost=flops"):
        table.limit(Budget.parse("3Mflops"), Architecture("sf"))


@pytest.mark.parametrize(
    ("metric", "key"), [("flops", "flops"), ("parameters", "parameters"), ("cache", "cache_bytes")]
)
def test_counted_tables_are_exact(metric, key):
    config = nas.load_config("wt103-base", {"search.cost": metric, "search.blocks": "sfr"})
    table = make_table(config, 267735, CPU)
    assert table.ticks(Architecture("(sfrf)x3f")) == nas.show("(sfrf)x3f", config)[key]


def test_the_latency_table_recovers_known_prices_on_a_drifting_machine(monkeypatch):
    clock, calls = [0.0], [0]

    def pretend(segments):
        blocks = [slot.blocks[0].letter for slot in segments.stream.route]
        pairs = zip(blocks, scores_wanted(segments.stream.route), strict=True)
        ms = 5 + sum({"s": 3 + wanted, "f": 2, "r": 4.5}[letter] for letter, wanted in pairs)
        calls[0] += 1
        clock[0] += ms / 1000 * (1 + calls[0] / 2000)

    monkeypatch.setattr(Segments, "__call__", pretend)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    table = make_table(nas.load_config("smoke"), 20, CPU)
    prices = [table.base, *table.blocks.values(), table.handover["s"]]
    assert [price / 100 for price in prices] == pytest.approx([5, 3, 2, 4.5, 1], rel=0.03)
    assert table.check["strings"] == 20
    assert 0 < table.check["max_error"] < 0.01


@pytest.mark.slow
def test_a_table_from_another_machine_gives_a_reproducible_search(tmp_path):
    path, budget = tmp_path / "costs.json", {"search.budget": 0.9, "search.race.entrants": 2}
    nas.measure_costs(path, "smoke")
    with pytest.raises(InputError, match="--overwrite"):
        nas.measure_costs(path, "smoke")
    content = json.loads(path.read_text())
    content["hardware"]["name"] = "a phone"
    path.write_text(json.dumps(content), encoding="utf-16")
    first = nas.search("smoke", budget, costs=path, out=tmp_path / "first")
    again = nas.search(tmp_path / "first", costs=tmp_path / "first", out=tmp_path / "again")
    assert all(first[key] == again[key] for key in ("architecture", "cost", "logits", "race"))
    assert any("a phone" in warning for warning in first["warnings"])
    with pytest.raises(InputError, match="d_model is 16 there and 32 here"):
        nas.search("smoke", {"model.d_model": 32}, costs=path, out=tmp_path / "wider")


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("{", "not valid JSON"),
        ("[]", "no format_version"),
        (
            '{"format_version":1,"metric":"flops","tick":1,"base":1,"blocks":{},"check":{"a":1}}',
            "lacks",
        ),
        ('{"format_version": 4}', "Upgrade"),
        ('{"format_version": 1, "metric": "latency", "tick": 1, "base": -1}', "base"),
    ],
)
def test_a_bad_table_is_refused(content, cause, tmp_path):
    (tmp_path / "costs.json").write_text(content)
    with pytest.raises(InputError, match=cause):
        CostTable.load(tmp_path / "costs.json")


@pytest.mark.parametrize("seed", range(3))
def test_a_larger_block_never_costs_less_however_noisy_the_timings(monkeypatch, seed):
    """As on a GPU, where the ends take most of the time and blocks differ by less than noise."""
    clock, random = [0.0], np.random.default_rng(seed)

    def pretend(segments):
        clock[0] += (4.7 + 0.04 * len(segments.stream.route)) * random.uniform(0.9, 1.1) / 1000

    monkeypatch.setattr(Segments, "__call__", pretend)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    given = {
        "search.widths": [32, 48, 64, 80],
        "model": {"d_model": 48, "n_heads": 3},
        "search.slots": 6,
    }
    table = make_table(nas.load_config("modern", given), 20, CPU)
    prices = [table.at_width(width).blocks for width in given["search.widths"]]
    for own in prices:
        assert own["f[scale=0.5]"] <= own["f"] <= own["f[scale=2.0]"]
        assert own["s[heads=1]"] <= own["s[kv_heads=1]"] <= own["s"]
    for narrow, wide in pairwise(prices):
        assert all(narrow[name] <= wide[name] for name in narrow)


def test_pooled_prices_are_the_best_that_keep_their_order():
    random = np.random.default_rng(0)
    counts = random.integers(1, 9, (30, 3))
    times = counts @ [5, 3, 2.0]
    found = fit_prices(counts, times, rising=[(1, 2)])
    best = minimize(
        lambda prices: np.square(counts @ prices / times - 1).sum(),
        np.ones(3),
        constraints={"type": "ineq", "fun": lambda prices: prices[2] - prices[1]},
        tol=1e-12,
    )
    assert found == pytest.approx(best.x, rel=1e-3)
