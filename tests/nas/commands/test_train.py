import math
from functools import partial

import pytest

from parsearch import nas
from parsearch.search_spaces import InputError


@pytest.mark.parametrize(
    "command",
    [partial(nas.train, "sf"), nas.search, partial(nas.compare, "sf")],
    ids=["train", "search", "compare"],
)
@pytest.mark.parametrize(
    ("setting", "advice"),
    [
        ({"model.d_model": 2**20}, "model.d_model"),
        ({"train.batch_size": 1000, "PARSEARCH_FREE_GB": "0.01"}, "train.accumulation"),
    ],
    ids=["weights", "activations"],
)
def test_what_cannot_fit_is_refused_before_allocation(
    command, setting, advice, tmp_path, monkeypatch
):
    setting = dict(setting)
    monkeypatch.setenv("PARSEARCH_FREE_GB", setting.pop("PARSEARCH_FREE_GB", ""))
    with pytest.raises(InputError, match=rf"needs about [\d.,]+ [MT]B.*{advice}"):
        command("smoke", setting, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_tf32_on_a_cpu_is_a_warning_and_is_not_recorded_as_used(tmp_path):
    settings = {"train.tf32": True, "train.steps": 2, "device": "cpu"}
    result = nas.train("sf", "smoke", settings, out=tmp_path)
    assert result["tf32"] is False and "train.tf32 has no effect" in result["warnings"][0]
    assert "tf32" not in result["hardware"]  # Stored cost tables are compared with that.


@pytest.mark.parametrize("segments", [1, 3])
@pytest.mark.parametrize("task", ["mlm", "mpnet"])
def test_an_encoder_trains_with_any_number_of_segments(tmp_path, task, segments):
    settings = {"task": task, "model.segments": segments, "train.steps": 10, "eval.max_tokens": 500}
    result = nas.train("sf", "smoke", settings, out=tmp_path)
    assert result["loss"] < math.log(result["data"]["vocabulary"])
    assert len(nas.load_model(tmp_path)[0].embedding.segments) == segments
