"""A new pretraining task needs one class and one entry in `TASKS`."""

import math

import pytest

from parsearch import nas
from parsearch.evaluate.tasks.causal import CausalLM
from parsearch.evaluate.tasks.registry import TASKS, TaskKind
from parsearch.search_spaces import InputError

pytestmark = pytest.mark.usefixtures("empty_pictures")


class Backwards(CausalLM):
    """Predicts the previous token."""

    def batches(self, items, *rest):
        return super().batches(items[::-1], *rest)

    def in_order(self, items, lengths):
        return super().in_order(items[::-1], lengths)

    def score(self, network, tokens, *rest):
        return super().score(network, tokens[::-1].copy(), *rest)


@pytest.fixture
def settings(tmp_path, monkeypatch):
    monkeypatch.setitem(TASKS, "backwards", TaskKind(Backwards, encoder=False))
    (tmp_path / "text.txt").write_text("abcd" * 1000)
    data = {"data.source": str(tmp_path / "text.txt"), "search.cost": "flops"}
    return data | {"task": "backwards", "train.lr": 0.03}


def test_a_new_task_trains_and_evaluates(settings, tmp_path):
    trained = nas.train("sf", "smoke", settings, out=tmp_path / "run")
    scored = nas.evaluate(tmp_path / "run", split="valid")
    assert trained["task"] == scored["task"] == "backwards"
    assert scored["loss"] == pytest.approx(trained["loss"]) and scored["loss"] < 0.2
    assert nas.generate(tmp_path / "run", "d", tokens=7, temperature=0)["text"] == "dcbadcba"


def test_a_new_task_is_searched(settings, tmp_path, monkeypatch):
    texts, batches = [], Backwards.batches

    def watched(*given):
        texts.append(batches(*given))
        return texts[-1]

    monkeypatch.setattr(Backwards, "batches", watched)
    small = {"search.slots": 2, "search.race": {"entrants": 2, "first_round": 0.5}}
    found = nas.search("smoke", settings | small, out=tmp_path / "run")
    assert found["task"] == "backwards" and texts
    assert found["race"][0]["losses"][-1] < math.log(4) / 2


def test_a_task_without_an_entry_is_refused():
    with pytest.raises(InputError, match="backwards"):
        nas.load_config("smoke", {"task": "backwards"})
