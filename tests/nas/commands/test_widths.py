"""A search over model widths and several budgets, and what the other commands make of it."""

import json
import re
import signal

import numpy as np
import pytest

from parsearch import nas
from parsearch.search_spaces import Architecture, InputError

WIDE = {
    "model.d_model": 16,
    "train": {"steps": 24, "batch_size": 4, "segment": 16, "warmup": 3},
    "eval.max_tokens": 512,
    "profile": {"batch_size": 2, "repeats": 3},
    "search": {"slots": 6, "judging_batches": 2, "cost": "flops", "widths": [8, "1x", 24]},
    "search.race": {"entrants": 3, "shortlist": 4, "first_round": 0.33},
    # Every width gets a supernet.
    "search.width_round": 0,
    "search.steps_factor": 0.4,
    "search.finish": 0,
}
pytestmark = pytest.mark.usefixtures("empty_pictures")


def flops(architecture):
    return nas.show(architecture, "modern", WIDE)["flops"]


def named(row):
    return f"{row['architecture']}@{row['d_model']}"


def deepest_plain(budget):
    fitting = {
        width: f"{Architecture('sf' * layers)}@{width}"
        for width in (8, 16, 24)
        for layers in (1, 2, 3)
        if flops(f"{'sf' * layers}@{width}") <= budget * flops("(sf)x3")
    }
    return set(fitting.values())


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "wide"
    return folder, nas.search(
        "modern", WIDE | {"search.budgets": "0.5,0.9,0.25"} | {"search.budget": 0.9}, out=folder
    )


def test_every_width_races_within_the_budget_of_the_baselines_width(wide):
    for point in wide[1]["front"]:
        for entry in point["race"]:
            assert entry["cost"] == flops(named(entry)) / flops("(sf)x3") <= point["budget"]
        plain = [entry for entry in point["race"] if "plain" in entry["origin"]]
        assert set(map(named, plain)) == deepest_plain(point["budget"])
        proposed = {entry["d_model"] for entry in point["race"] if "supernet" in entry["origin"]}
        assert proposed >= {entry["d_model"] for entry in plain}
        leader, rule = point["race"][0], point["rivals"][0]
        if rule["noise"] and rule["lead"] > rule["noise"]:
            assert named(point) == named(leader)
        else:
            assert named(point) in map(named, point["rivals"])
        assert {named(e): e["steps"] for e in point["race"]}[named(rule)] == leader["steps"]
        assert named(point["plain"]) == named(plain[0])
    assert [point["budget"] for point in wide[1]["front"]] == [0.25, 0.5, 0.9]
    assert named(wide[1]) == named(wide[1]["front"][-1])


@pytest.mark.parametrize(
    ("given", "steps"),
    [
        ({"search.budget": 0.3}, 10),
        ({"search.budget": 0.8}, 6),
        ({"search.budgets": "0.8,0.5"}, 10),
        ({"search.budget": 0.8, "search.steps": 7}, 7),
        ({"search.budget": 0.8, "search.steps_budget": 1}, 10),
    ],
)
def test_a_budget_above_a_half_gets_fewer_steps(given, steps, tmp_path):
    brief = {"search.widths": ["1x"], "search.race.first_round": 0}
    assert nas.search("modern", WIDE | brief | given, out=tmp_path)["steps"] == steps


def test_each_supernets_argmax_keeps_the_budget(wide):
    rows = wide[1]["widths"]
    assert [row["d_model"] for row in rows] == [8, 16, 24]
    assert all(flops(f"{r['argmax']}@{r['d_model']}") <= 0.9 * flops("(sf)x3") for r in rows)
    assert sum(row["probability"] for row in rows) == pytest.approx(1)
    np.testing.assert_allclose(np.sum(wide[1]["heatmap"], 1), 1)


@pytest.mark.slow
def test_without_a_race_the_baselines_width_stays(tmp_path):
    assert (
        nas.search("modern", WIDE | {"search.race.first_round": 0}, out=tmp_path)["d_model"] == 16
    )


def test_export_knows_the_front(wide):
    folder, result = wide
    for point in result["front"]:
        found = nas.export(folder, budget=point["budget"])
        assert found["as_searched"] and (named(found), found["cost"]) == (
            named(point),
            point["cost"],
        )
        assert found["text"] == named(point) and not found["warnings"]
    other = nas.export(folder, budget=1.2)
    assert not other["as_searched"] and other["cost"] == flops(named(other)) / flops("(sf)x3")


@pytest.fixture(scope="module")
def narrow(tmp_path_factory):
    """A search whose winner cannot have the model's own width."""
    folder = tmp_path_factory.mktemp("runs") / "narrow"
    settings = WIDE | {"search.budget": 0.3, "search.widths": [8, 256], "search.cost": "parameters"}
    return folder, nas.search("modern", settings, out=folder)


def test_a_run_brings_its_width(narrow, tmp_path):
    folder, result = narrow
    assert result["d_model"] == 8
    assert "Nothing fits the budget at the width 256." in result["notes"]
    trained = nas.train(folder, out=tmp_path / "train")
    assert nas.load_model(trained["out"])[0].config.d_model == 8
    assert nas.show(folder)["parameters"] == nas.show(trained["out"])["parameters"]
    assert nas.show(folder, overrides={"model.d_model": 32})["d_model"] == 32
    alone = nas.compare(folder, seeds=1, out=tmp_path / "alone")
    again = nas.train(folder, overrides={"seed": alone["seeds"][0]}, out=tmp_path / "again")
    assert alone["results"][0]["loss"] == pytest.approx(again["loss"])


def test_compare_trains_the_plain_models_and_says_what_to_use(wide, tmp_path):
    result = nas.compare(wide[0], seeds=2, add=["plain", "full"], out=tmp_path / "run")
    rows = result["results"]
    assert named(rows[0]) == named(wide[1])
    assert all(row["flops"] == flops(named(row)) for row in rows)
    plain = [row for row in rows if row.get("plain")]
    assert set(map(named, plain)) == deepest_plain(0.9)
    best = min(plain, key=lambda row: row["loss"])
    wins = best["loss"] - rows[0]["loss"] > result["noise"]
    assert result["verdict"][-1].startswith("Use")
    assert result["verdict"][-1].split("@")[0].endswith((rows[0] if wins else best)["architecture"])


def test_a_comparison_is_not_resumed_at_another_width(tmp_path):
    nas.compare("sf@8", "modern", WIDE, seeds=1, out=tmp_path / "run")
    with pytest.raises(InputError, match="widths was"):
        nas.compare("sf@24", "modern", WIDE, seeds=1, out=tmp_path / "run", resume=True)


# In the second supernet, and in a race.
@pytest.mark.parametrize("steps", [17, 45])
@pytest.mark.slow
def test_it_resumes_bit_for_bit(wide, steps, tmp_path, stop_after, outcome):
    with stop_after(steps, signal.SIGTERM):
        nas.search(wide[0], out=tmp_path / "run")
    resumed = nas.search(out=tmp_path / "run", resume=True)
    assert outcome(tmp_path / "run") == outcome(wide[0])
    assert [p["race"] for p in resumed["front"]] == [p["race"] for p in wide[1]["front"]]


@pytest.mark.slow
def test_the_soft_mixture_keeps_the_budget_and_meets_the_plain_models(tmp_path):
    settings = WIDE | {"search.method": "par", "search.budget": 0.6, "search.widths": [8, 16]}
    result = nas.search("modern", settings, seeds=2, out=tmp_path / "run")
    assert flops(f"{result['argmax']}@{result['d_model']}") <= 0.6 * flops("(sf)x3")
    assert "plain" in result and all("d_model" in run for run in result["agreement"]["runs"])
    assert len(nas.plot(tmp_path / "run")["files"]) == 4


def test_a_latency_table_holds_every_width(tmp_path):
    settings = WIDE | {"search.cost": "latency", "search.blocks": "sfi", "search.budget": 2}
    nas.measure_costs(tmp_path / "costs.json", "modern", settings)
    stored = json.loads((tmp_path / "costs.json").read_text())
    assert stored["format_version"] == 3 and list(stored["widths"]) == ["8", "24"]
    assert stored["widths"]["24"]["tick"] == stored["tick"]
    with pytest.raises(InputError, match="no prices for the width 32"):
        nas.search(
            "modern",
            settings | {"search.widths": [32]},
            costs=tmp_path / "costs.json",
            out=tmp_path / "run",
        )


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"search.widths": "1.5"}, "neither a width"),
        ({"search.widths": [10**9]}, "neither a width"),
        ({"search.widths": [15]}, "cannot have the width 15"),
        ({"search.widths": [24], "search.blocks": "s[kv_heads=2]fi"}, "must divide"),
        ({"search.budgets": "0.5,soon"}, "not a budget"),
        ({"search.budgets": [0.001, 0.5]}, "least possible"),
        ({"search.budgets": [0.5], "search.method": "par"}, "needs search.method=race"),
    ],
)
def test_bad_settings_are_refused(change, message, tmp_path):
    with pytest.raises(InputError, match=message):
        nas.search("modern", WIDE | change, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize("change", [{"model.positions": "relative"}, {"task": "mpnet"}])
def test_a_candidate_that_does_not_fit_stops_only_what_needs_it(change, tmp_path):
    assert nas.show("sf", "modern", change)["blocks"] == ["s", "f"]
    with pytest.raises(InputError, match=r"^search\.blocks: "):
        nas.search("modern", change, out=tmp_path / "run")
    with pytest.raises(InputError, match=r"^search\.blocks: "):
        nas.measure_costs(tmp_path / "costs.json", "modern", change | {"model.vocabulary": 300})


@pytest.mark.parametrize("text", ["sf@", "sf@1", "sf@x", "sf@8@8", "sf@9999999"])
def test_a_bad_width_in_a_string_is_refused(text):
    with pytest.raises(InputError, match="After the @"):
        nas.show(text)


@pytest.mark.parametrize("searched", ["wide", "narrow"])
def test_every_way_out_names_the_same_model(searched, request, tmp_path):
    folder, result = request.getfixturevalue(searched)
    answer = named(result)
    assert (folder / "architecture.txt").read_text() == answer + "\n"
    assert nas.export(folder)["text"] == nas.show(folder)["string"] == result["string"] == answer
    for advised in re.findall(r"[Uu]se (\S+@\d+)", " ".join(result["verdict"])):
        assert advised == answer
    trained = nas.train(folder, out=tmp_path)
    assert nas.export(tmp_path)["text"] == answer
    assert nas.show(answer, trained["out"])["parameters"] == trained["parameters"]
