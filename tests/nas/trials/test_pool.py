from contextlib import nullcontext
from types import SimpleNamespace

import pytest
import torch

from parsearch import nas
from parsearch.evaluate.runtime.progress import Bar
from parsearch.evaluate.training.checkpointer import Checkpointer
from parsearch.nas.trials import pool
from parsearch.nas.trials.trial import FullTraining, TrialContext
from parsearch.search_spaces import InputError


@pytest.mark.slow
def test_a_workers_failure_is_reported_with_its_architecture(tmp_path):
    wild = {"train.optimizer": "sgd", "train.lr": 1e30, "train.clip": 0, "workers": 2}
    with pytest.raises(InputError, match=r"sf, seed 100.: Training diverged.*train\.clip"):
        nas.compare("sf", "smoke", wild, seeds=2, out=tmp_path / "run")
    # The other worker may have been stopped early enough to save a step.
    assert not (tmp_path / "run" / "result.json").exists()


def test_the_gpus_cache_is_given_back_before_workers_start(tmp_path, monkeypatch):
    events = []

    def start(context, devices):
        events.append(devices)
        return nullcontext(SimpleNamespace(run=lambda work, bar, prepare, keep: keep(work[0], {})))

    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("emptied"))
    monkeypatch.setattr(pool, "WorkerPool", start)
    monkeypatch.setattr(pool, "_worker_devices", lambda context, work: ["cuda:0", "cuda:1"])
    context = TrialContext(None, {}, None, torch.device("cuda"), Checkpointer(tmp_path))
    work = [FullTraining(name="one", architecture="sf", seed=0, steps=1)]
    with pool.TrialRunner(context, work) as runner, Bar("race", 1) as bar:
        runner.run(work, bar)
    assert events == ["emptied", ["cuda:0", "cuda:1"]]
