"""The benchmarks that take hours, from their first stage to their last, at a toy size."""

import json
import sys
from pathlib import Path

import numpy as np
import pytest

from parsearch import nas
from parsearch.experiments.benchmarks.against_plain import AgainstPlain
from parsearch.experiments.benchmarks.paper_slots import PaperSlots
from parsearch.experiments.benchmarks.placement import Placement
from parsearch.experiments.benchmarks.stages import run_stages

TOY = {
    "model.d_model": 32,
    "train": {"steps": 10, "batch_size": 2, "segment": 8, "warmup": 2},
    "eval.max_tokens": 64,
    "profile": {"batch_size": 1, "repeats": 3},
    "search.judging_batches": 1,
    "search.cost": "flops",
    "search.race": {"entrants": 3, "shortlist": 3},
}
pytestmark = [pytest.mark.slow, pytest.mark.usefixtures("empty_pictures")]


@pytest.fixture
def results_of(tmp_path, monkeypatch):
    def run(kind):
        corpus, out = Path(__file__).parents[2] / "README.md", tmp_path / "results.json"
        monkeypatch.setattr(kind, "settings", kind.settings | TOY)
        monkeypatch.setattr(sys, "argv", ["", str(corpus), f"--work={tmp_path}", f"--out={out}"])
        run_stages(kind, None)
        return json.loads(out.read_text())

    return run


def test_every_rival_of_the_search_is_retrained_and_the_plain_one_chosen_on_validation(
    results_of, tmp_path
):
    found = results_of(AgainstPlain)
    means, rows = found["report"]["means"], found["report"]["rows"]
    rivals = {"full", "plain", "rules", "random", "optuna", "par", "plain at par's width"}
    assert set(means) == {"search", "argmax", *rivals}
    plain = json.loads((tmp_path / "found/models/plain.json").read_text())["models"]
    [best] = means["plain"]["models"]
    assert rows[best]["valid"] == min(rows[model]["valid"] for model in plain)
    tested = nas.evaluate(tmp_path / f"{best}-0", split="test")["loss"]
    assert rows[best]["losses"][0] == pytest.approx(tested, rel=1e-4)
    assert len(found["copying"]["entrants"]) == len(found["search"]["runs"][0]["race"])
    assert len(found["report"]["winners"]) == 3
    assert all(row["came"] <= row["cells"] for row in found["report"]["calibration"])
    assert len(found["deeper"]) in (1, 2)
    assert len(found["front"]["together"]) == len(found["front"]["apart"]) == 3


def test_the_search_for_placement_meets_the_rule_that_is_best_on_validation(results_of):
    found = results_of(Placement)
    finalists, rows = found["rules"]["finalists"], found["search"]["rows"]
    assert found["report"]["rule"] == min(finalists, key=lambda name: finalists[name]["valid"])
    searched = np.mean([rows[run["architecture"]]["loss"] for run in found["search"]["runs"]])
    difference = searched - finalists[found["report"]["rule"]]["loss"]
    assert found["report"]["losses"]["difference"] == pytest.approx(difference, abs=1e-3)
    assert all(run["cache"] <= 0.25 for run in found["search"]["runs"])


def test_the_search_on_32_slots_gets_the_cost_of_the_papers_string(results_of, tmp_path):
    found = results_of(PaperSlots)
    paper, full = (nas.show(tmp_path / f"{name}-0")["flops"] for name in ("PAR", "interleaved"))
    assert found["search"]["cost"] <= found["search"]["budget"] == pytest.approx(paper / full, 1e-4)
    assert list(found["report"]["rows"]) == ["interleaved", "sandwich", "PAR", "searched"]
