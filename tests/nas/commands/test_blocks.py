"""The other kinds of block through the commands."""

import pytest

from parsearch import nas
from parsearch.search_spaces import InputError

pytestmark = pytest.mark.usefixtures("empty_pictures")


@pytest.mark.parametrize(
    ("task", "method", "blocks"),
    [("lm", "race", "siw[size=2]w[size=8]tyaphmbk"), ("mlm", "par", "sie[residual]lw[globals=1]")],
)
@pytest.mark.slow
def test_every_block_can_be_searched_trained_and_timed(tmp_path, task, method, blocks):
    search = {"blocks": blocks, "method": method, "cost": "flops", "budget": 0.9, "steps": 6}
    given = {"task": task, "search": search, "train.steps": 3, "model.max_length": 16}
    given |= {"search.race": {"entrants": 2, "shortlist": 4}, "profile.repeats": 3}
    assert nas.search("smoke", given, out=tmp_path / "search")["cost"] <= 0.9
    assert nas.train(blocks, tmp_path / "search", out=tmp_path / "train")["loss"] < 6
    assert nas.profile(tmp_path / "train")["results"][0]["median_ms"] > 0
    if task == "lm":
        assert len(nas.generate(tmp_path / "train", "def", tokens=20)["text"]) == 23
    with pytest.raises(InputError, match="cannot be exported"):
        nas.export(tmp_path / "train", format="onnx")


@pytest.mark.parametrize(
    ("method", "cost"), [("race", "latency"), ("par", "parameters"), ("race", "cache")]
)
@pytest.mark.slow
def test_the_mixers_without_attention_are_searched_trained_and_decoded(tmp_path, method, cost):
    search = {"blocks": "s[kv_heads=1]cdfi", "slots": 4, "method": method, "cost": cost}
    search |= {"budget": 0.9, "race": {"entrants": 2, "shortlist": 4}, "judging_batches": 2}
    recipe = {"steps": 6, "batch_size": 2, "segment": 16, "memory": 4, "precision": "bfloat16"}
    given = {"search": search, "train": recipe, "model.d_model": 16, "eval.max_tokens": 200}
    given |= {"profile": {"repeats": 3, "batch_size": 1}}
    assert nas.search("modern", given, out=tmp_path / "search")["cost"] <= 0.9
    assert nas.train("cdf", tmp_path / "search", out=tmp_path / "train")["loss"] < 6
    assert len(nas.generate(tmp_path / "train", "def", tokens=30)["text"]) == 33


def test_a_cache_budget_counts_the_window(tmp_path):
    given = {"search": {"cost": "cache", "blocks": "sfw[size=3]b"}, "profile.batch_size": 1}
    prices = nas.measure_costs(tmp_path / "costs.json", "smoke", given)["blocks"]
    assert prices == {"s": 4 * 2 * 16 * 16, "f": 0, "w[size=3]": 4 * 2 * 16 * 4, "b": 4 * 16}


@pytest.mark.parametrize("method", ["race", pytest.param("par", marks=pytest.mark.slow)])
def test_a_search_keeps_within_both_budgets(tmp_path, method):
    search = {"blocks": "sfiw[size=1]", "method": method, "cost": "flops", "budget": 0.9}
    given = {"search": search | {"cache_budget": "30%", "race": {"entrants": 2}}, "train.steps": 6}
    found = nas.search("smoke", given, out=tmp_path / "search")
    rivals = nas.compare(found["out"], seeds=1, add=["all"], random=2, out=tmp_path / "compare")
    strings = [row["architecture"] for row in (found, *found["race"], *rivals["results"])]
    strings += nas.export(found["out"], budget=1, samples=10)["samples"]
    whole = nas.show("(sf)x3", "smoke")["cache_bytes"]
    shares = {text: nas.show(text, "smoke")["cache_bytes"] / whole for text in strings}
    assert shares.pop("(sf)x3") == 1 and 0 < max(shares.values()) <= 0.3
    assert found["cache"] == shares[found["architecture"]] and found["cost"] <= 0.9


@pytest.mark.slow
def test_each_other_attention_is_a_rival_in_the_interleaved_pattern(tmp_path):
    # A row of cache is a sixteenth of that of one `s`, and the baseline has three of those.
    search = {"blocks": "sfirmw[size=3]w[size=7]", "cost": "cache", "budget": 0.35}
    given = {"search": search | {"race": {"entrants": 1}}, "train.steps": 4}
    found = nas.search("smoke", given, out=tmp_path / "search")
    raced = {
        name: row["architecture"] for row in found["race"] for name in row["origin"].split(" and ")
    }
    compared = nas.compare("f", found["out"], seeds=1, add=["shallower"], out=tmp_path / "compare")
    expected = {
        "interleaved w[size=3]": "(w[size=3]f)x3",
        "interleaved w[size=7]": "(w[size=7]f)x2",
    }
    for rivals in raced, {row["role"]: row["architecture"] for row in compared["results"]}:
        assert {k: v for k, v in rivals.items() if k.startswith("interleaved")} == expected


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"search.cache_budget": "3ms"}, "such as 64MB"),
        ({"search.cost": "cache"}, "leave cache_budget out"),
        ({"task": "mlm"}, "no cache"),
        ({"search.blocks": "si"}, "fits the cache budget"),
    ],
)
def test_a_cache_budget_that_cannot_hold_is_refused(tmp_path, settings, reason):
    given = {"search.cache_budget": "1kB", "search.cost": "flops"} | settings
    with pytest.raises(InputError, match=reason):
        nas.search("smoke", given, out=tmp_path / "run")


@pytest.mark.parametrize(
    ("block", "settings", "reason"),
    [
        ("l", {}, "blends all positions"),
        ("e", {}, "cannot be causal"),
        ("w[globals=1]", {}, "needs an encoder"),
        ("h", {"model.positions": "relative"}, "rotary"),
        ("w", {"task": "mpnet"}, "permutes"),
        ("y", {"model.max_length": 8}, "Raise model.max_length"),
        ("k", {"model.d_head": 2}, "as wide as"),
        ("t[summary=2]", {}, "for pattern=fixed"),
    ],
)
def test_what_cannot_work_is_refused_with_the_reason(tmp_path, block, settings, reason):
    with pytest.raises(InputError, match=reason):
        nas.train(block, "smoke", settings, out=tmp_path / "run")
    with pytest.raises(InputError, match=reason):
        nas.load_config("smoke", settings | {"search.blocks": f"sf{block}"})
    assert not (tmp_path / "run").exists()


def test_a_pretrained_attention_can_become_a_window(make_bert, tmp_path):
    (tmp_path / "a.csv").write_text(
        "text,label\n" + "".join(f"good {k},{k % 2}\n" for k in range(4))
    )
    given = {"task": "classify", "data.source": str(tmp_path / "a.csv"), "train.lr": 1e-12}
    found = []
    for keep in "sf", "w[globals=1]f":
        run = nas.finetune(
            make_bert(), None, given | {"finetune.keep": keep}, out=tmp_path / keep[0]
        )
        found.append(nas.load_model(run["out"])[0].blocks[0].qkv.weight)
    assert found[0].allclose(found[1])
