"""A search without --config: its budget, its rivals, its heatmap and its trained winner."""

import json
import shutil
import signal
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from matplotlib.patches import Rectangle
from safetensors.numpy import load_file

from parsearch import nas
from parsearch.experiments.demo import summary
from parsearch.nas.methods import standings
from parsearch.nas.reporting.heatmap import heatmap
from parsearch.nas.runs.results import ComparisonResult, SearchResult
from parsearch.search_spaces import Architecture, InputError

SMALL = {
    "model.d_model": 16,
    "train": {"steps": 30, "batch_size": 4, "segment": 16, "warmup": 3},
    "eval.max_tokens": 512,
    "profile": {"batch_size": 2, "repeats": 3},
    "search": {"judging_batches": 2, "cost": "flops", "widths": [8, "1x"]},
    "search.race": {"entrants": 2, "shortlist": 3},
}
pytestmark = pytest.mark.usefixtures("empty_pictures")


def flops(architecture):
    return nas.show(architecture, None, SMALL)["flops"]


def named(row):
    return f"{row['architecture']}@{row['d_model']}"


@pytest.fixture(scope="module")
def found(tmp_path_factory):
    return nas.search(None, SMALL, out=tmp_path_factory.mktemp("runs") / "default")


def test_only_a_language_model_from_scratch_starts_from_modern():
    assert nas.load_config() == nas.load_config("modern") != nas.load_config("tiny")
    assert nas.load_config(None, {"task": "mlm"}) == nas.load_config("tiny", {"task": "mlm"})


def test_the_blocks_get_half_of_the_full_models_cost(found):
    ends, full = flops("sf") - (flops("sfsf") - flops("sf")), flops("(sf)x6")
    costs = [flops(named(entrant)) for entrant in found["race"] + found["width_race"]]
    assert 0.9 * (ends + full) / 2 < max(costs) <= (ends + full) / 2


def test_the_plain_model_and_the_hybrid_race_at_every_width_and_then_at_one(found):
    entered = {(entrant["d_model"], entrant["origin"]) for entrant in found["width_race"]}
    assert entered == {(width, rule) for width in (8, 16) for rule in ("plain", "hybrid c")}
    assert {entrant["d_model"] for entrant in found["race"]} == {found["d_model"]}
    rivals = {rival["origin"].split(" and ")[-1]: rival for rival in found["rivals"]}
    assert set(rivals) == {"plain", "hybrid c"}
    letters = "".join(map(str, Architecture(rivals["hybrid c"]["architecture"])))
    assert ("cfcfsf" * 2).startswith(letters)


def test_the_winner_is_a_trained_model_that_the_commands_take(found, tmp_path):
    model = Path(found["model"])
    assert model == Path(found["out"], "model")
    assert nas.export(model)["string"] == found["string"]
    for run in model, found["out"]:
        assert nas.evaluate(run)["loss"] == pytest.approx(found["loss"])
    assert nas.generate(model, prompt="The", tokens=3)["text"].startswith("The")
    assert nas.export(found["out"], format="gguf", out=tmp_path / "model.gguf")["files"]
    log = [json.loads(line) for line in (model / "metrics.jsonl").read_text().splitlines()]
    assert log[-1]["step"] == 30 and log[-1]["lr"] < log[0]["lr"] / 10


def test_the_winner_goes_on_from_the_supernets_weights(found):
    ours = load_file(Path(found["model"], "model.safetensors"))
    theirs = load_file(Path(found["out"], "checkpoint", "supernet.safetensors"))
    [name] = [name for name in ours if name.startswith("embedding")]
    assert np.corrcoef(ours[name].ravel(), theirs[name].ravel())[0, 1] > 0.8


def test_the_heatmaps_argmax_is_the_answer_and_the_csv_is_the_supernets(found):
    table, blocks = np.array(found["heatmap"]), [row["block"] for row in found["candidates"]]
    assert str(Architecture("".join(blocks[k] for k in table.argmax(1)))) == found["architecture"]
    stored = pd.read_csv(Path(found["out"], "probabilities.csv"), index_col="slot")
    np.testing.assert_allclose(stored, found["probabilities"])
    assert "The supernet&#39;s own probabilities" in Path(found["out"], "report.html").read_text()


def test_the_picture_has_one_panel_and_no_learned_identity(found):
    axes, _colour_bar = heatmap(SearchResult(**found)).axes
    labels = [label.get_text() for label in axes.get_yticklabels()]
    assert labels[-1] == "empty: the budget is spent" and "identity" not in " ".join(labels)
    shown = axes.images[0].get_array()
    frames = [p for p in axes.patches if isinstance(p, Rectangle) and not p.get_fill()]
    assert len(frames) >= 2 * len(Architecture(found["architecture"]))
    for x, y in (frame.get_center() for frame in frames):
        assert shown[:, round(x) - 1].argmax() == round(y)


# In the race for the width, in the supernet, in the race, and in the last training.
@pytest.mark.slow
@pytest.mark.parametrize("steps", [5, 25, 42, 60])
def test_it_resumes_bit_for_bit(found, steps, tmp_path, stop_after, outcome):
    with stop_after(steps, signal.SIGTERM):
        nas.search(None, SMALL, out=tmp_path)
    assert nas.search(out=tmp_path, resume=True)["model"] == str(tmp_path / "model")
    assert outcome(tmp_path) == outcome(Path(found["out"]))
    assert outcome(tmp_path / "model") == outcome(Path(found["model"]))


@pytest.mark.slow
def test_a_lead_within_the_noise_makes_a_rule_the_trained_answer(tmp_path):
    tied = nas.search(None, SMALL | {"search.race.least_lead": 0.9}, out=tmp_path)
    assert named(tied) in map(named, tied["rivals"]) and tied["finalists"] == 1
    assert "found nothing better than this model" in " ".join(tied["verdict"])
    assert nas.export(tied["model"])["string"] == named(tied)


@pytest.mark.slow
def test_a_leader_and_the_best_rule_are_both_finished_also_by_workers(tmp_path, monkeypatch):
    both = property(lambda self: [e for e in self.entrants if e.steps == self.entrants[0].steps])
    monkeypatch.setattr(standings.Standings, "finalists", both)
    result = nas.search(None, SMALL | {"workers": 2}, out=tmp_path)
    finished = {named(entrant): entrant["losses"][-1] for entrant in result["race"][:2]}
    assert [entrant["steps"] for entrant in result["race"][:2]] == [30, 30]
    assert nas.evaluate(result["model"])["loss"] == pytest.approx(finished[named(result)])


def test_a_folder_model_of_the_users_is_refused_before_the_work(tmp_path):
    (tmp_path / "model").mkdir()
    (mine := tmp_path / "model" / "model.safetensors").write_text("mine")
    with pytest.raises(InputError, match="in the way"):
        nas.search(None, SMALL, out=tmp_path)
    assert [path for path in tmp_path.rglob("*") if path.is_file()] == [mine]


def test_the_winner_and_its_exports_go_with_a_replaced_search(found, tmp_path):
    folder = shutil.copytree(found["out"], tmp_path / "run")
    nas.export(folder, format="gguf")
    (folder / "model" / "notes.txt").write_text("mine")
    nas.train("sf", "smoke", out=folder, overwrite=True)
    assert [path.name for path in (folder / "model").iterdir()] == ["notes.txt"]


@pytest.mark.slow
def test_compare_adds_the_races_hybrid_and_the_demo_sums_it_up(found, tmp_path):
    compared = nas.compare("sf@16", found["out"], seeds=1, add=["hybrid"], out=tmp_path / "hybrid")
    [raced] = [e for e in found["width_race"] if (e["d_model"], e["origin"]) == (16, "hybrid c")]
    assert compared["results"][1]["architecture"] == raced["architecture"]
    with pytest.raises(InputError, match="A hybrid needs"):
        nas.compare("sf", "smoke", add=["hybrid"], out=tmp_path / "none")
    compared = nas.compare(found["out"], seeds=1, add=["full"], out=tmp_path / "full")
    ours, full = (row["loss"] for row in compared["results"])
    text = summary(SearchResult(**found), ComparisonResult(**compared), Path(found["out"]))
    assert found["string"] in text and f"{abs(ours / full - 1):.1%}" in text


@pytest.mark.slow
def test_par_answers_with_its_argmax_and_has_no_race(tmp_path):
    result = nas.search("par", SMALL | {"search.widths": []}, out=tmp_path)
    assert [row["block"] for row in result["candidates"]] == list("sfir")
    assert result["architecture"] == result["argmax"] and result["architecture"][0] in "s("
    assert not result["race"] and "soft" in result["supernet_loss"]
    assert nas.evaluate(result["model"])["loss"] == pytest.approx(result["loss"])


@pytest.mark.parametrize("blocks", ["k[values](k)x5", "hf", "y[mixed]f"])
def test_blocks_without_qk_norm_train_by_default(blocks, tmp_path):
    trained = nas.train(blocks, None, SMALL | {"train.steps": 8}, out=tmp_path)
    assert trained["loss"] < np.log(trained["data"]["vocabulary"])
    assert not [name for name in load_file(tmp_path / "model.safetensors") if "key_norm" in name]


@pytest.mark.slow
def test_a_winner_that_diverges_costs_only_its_model(tmp_path):
    wild = {"train.optimizer": "sgd", "train.lr": 1e30, "search.recipe.lr": 0.01}
    result = nas.search(None, SMALL | wild | {"search.widths": []}, out=tmp_path)
    assert "model" not in result and not (tmp_path / "model").exists()
    assert any("not saved. Training diverged" in warning for warning in result["warnings"])
