import time

import pytest

from parsearch import nas
from parsearch.search_spaces import InputError
from parsearch.search_spaces.blocks.attention.dense import Attention
from parsearch.search_spaces.blocks.feed_forward import FeedForward
from parsearch.supernet.embedding import Embedding

SETTINGS = {"model.vocabulary": 20, "eval.memory": 64, "profile.repeats": 3}


def test_the_figures_follow_a_known_clock(monkeypatch):
    clock = [0.0]

    def costing(kind, milliseconds):
        forward = kind.forward

        def timed(module, x, *rest):
            clock[0] += milliseconds * x.shape[1] / 1000
            return forward(module, x, *rest)

        monkeypatch.setattr(kind, "forward", timed)

    for kind, milliseconds in (Attention, 3), (FeedForward, 1), (Embedding, 2):
        costing(kind, milliseconds)
    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    result = nas.profile(["sfsf", "ff"], "smoke", SETTINGS)
    first, second = result["results"]
    assert first["median_ms"] == pytest.approx(16 * 10)
    assert first["decoding"]["p90_ms"] == pytest.approx(10)
    assert first["tokens_per_second"] == pytest.approx(first["decoding"]["tokens_per_second"])
    assert first["tokens_per_second"] == pytest.approx(4 * 100)
    assert first["shares"] == pytest.approx({"s": 0.6, "f": 0.2, "embedding and head": 0.2})
    assert second["relative"] == pytest.approx(0.4)
    assert not result["warnings"]


def test_memory_figures():
    [row] = nas.profile("(s)x8", "smoke", SETTINGS)["results"]
    assert row["cache_bytes"] == 8 * 2 * 4 * (64 + 16) * 16 * 4
    room = 8 * 2 * 4 * (2 * 64 + 16) * 16 * 4
    weights = 4 * nas.show("(s)x8", "smoke", SETTINGS)["parameters"]
    assert weights + room < row["peak_bytes"] < 1.3 * (weights + room)
    [half] = nas.profile("(s)x8", "smoke", SETTINGS | {"eval.precision": "bfloat16"})["results"]
    assert 2 * half["cache_bytes"] == row["cache_bytes"]


def test_a_sweep_is_drawn(tmp_path):
    result = nas.profile(
        ["sf", "ff"],
        "smoke",
        SETTINGS,
        batch_sizes=[2, 1],
        contexts=[8, 32],
        out=tmp_path / "a.svg",
    )
    sizes = [(r["batch_size"], r["memory"], r["cache_bytes"]) for r in result["sweep"][::2]]
    assert sizes == [(b, m, 128 * b * (m + 16)) for b in (1, 2) for m in (8, 32)]
    assert "batch 2" in (tmp_path / "a.svg").read_text()


def test_lower_precision_reports_its_change_in_loss(trained):
    result = nas.evaluate(trained[0], {"eval.precision": "bfloat16"})
    assert result["loss_change"] == pytest.approx(result["loss"] - trained[1]["loss"], abs=1e-6)
    assert 0 < abs(result["loss_change"]) < 0.02


def test_a_batch_past_the_limit_is_refused_before_the_work():
    with pytest.raises(InputError, match="65,536 rows"):
        nas.profile(["sf"], "smoke", batch_sizes=[10**7])
