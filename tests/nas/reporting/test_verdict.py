"""What is said about speed, from timings that the tests lay down."""

import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from parsearch import nas
from parsearch.evaluate.measure import latency
from parsearch.evaluate.measure.latency import Timing, describe_speed, timed_pair
from parsearch.nas.costs.budgets import search_space
from parsearch.nas.costs.table import CostTable
from parsearch.nas.reporting import verdict
from parsearch.nas.runs.results import SearchResult

STEADY = [100, 101, 99, 100, 102]
NOISY = {
    "its own": ([282, 100, 300, 110, 290], STEADY),
    "the baseline's": (STEADY, [282, 100, 300, 110, 290]),
    "ratio against medians": ([100, 100, 100, 112, 112], [112, 112, 100, 100, 112]),
    "held up in most rounds": ([282, 283, 100, 281, 284], STEADY),
}


def record(ours, theirs):
    return Timing(np.array(ours, float)).with_baseline(Timing(np.array(theirs, float)))


@pytest.mark.parametrize("noise", NOISY)
def test_noisy_timings_give_a_warning_and_no_verdict(noise, searched):
    folder, result = searched
    space = search_space(CostTable.load(folder / "costs.json"), nas.load_config(folder).search)

    def said(*timings):
        timed = result | {"timing": record(*timings)}
        timed = SearchResult(**timed)
        return " ".join(verdict.verdict(timed) + verdict.warnings(timed, space, True))

    quiet, noisy = said(STEADY, STEADY), said(*NOISY[noise])
    assert "1.00 of the time" in quiet and "54% over the budget" in quiet and "noisy" not in quiet
    assert "The machine is noisy" in noisy and not re.search(r" ms|of the time|over the", noisy)


@given(st.floats(-3, 5), st.floats(-1, 1), st.integers(0, 99))
def test_the_figures_of_a_sentence_agree(size, ratio, seed):
    jitter = np.random.default_rng(seed).uniform(1, 1.02, (2, 9))
    samples = jitter * 10 ** np.array([[size + ratio], [size]])
    sentence = describe_speed(*timed_pair(record(*samples)))
    share, ours, theirs = map(float, re.findall(r"[\d.]+", sentence))
    assert share == round(ours / theirs, 2)
    assert [ours, theirs] == pytest.approx(np.median(samples, axis=1), rel=0.005)


@pytest.mark.parametrize(
    ("answer", "lead", "noise", "expected"),
    [
        ("ssf", 0.05, 0.02, "2.5% lower than that of the best model that a fixed rule gives, sf"),
        (
            "sf",
            0.01,
            0.02,
            "the best was ssf, by 0.5% of the loss, which is within the noise of 1.0%",
        ),
    ],
)
def test_the_verdict_says_whether_the_search_beat_a_rule(searched, answer, lead, noise, expected):
    rule = {"architecture": "sf", "origin": "plain", "loss": 2.0, "lead": lead, "noise": noise}
    fields = {"architecture": answer, "rivals": [rule], "race": [{"architecture": "ssf"}, rule]}
    said = " ".join(verdict.verdict(SearchResult(**searched[1] | fields)))
    assert said.startswith(f"Use {answer}:") and expected in said
    assert ("found nothing better" in said) == (answer == "sf")


def test_a_search_says_once_that_the_machine_is_noisy(tmp_path, monkeypatch, empty_pictures):
    monkeypatch.setattr(latency, "NOISY_SPREAD", -1)
    given = {"search.budget": 0.9, "search.race.first_round": 0}
    found = nas.search("smoke", given | {"search.cost": "latency"}, out=tmp_path)
    assert sum("noisy" in warning for warning in found["warnings"]) == 1


def test_an_ordinary_run_on_a_quiet_machine_has_no_warning(searched, trained):
    found = searched[1]["warnings"] + trained[1]["warnings"] + nas.export(searched[0])["warnings"]
    assert [warning for warning in found if "noisy" not in warning] == []
