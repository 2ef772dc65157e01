import os
import signal
import subprocess
import sys
import time
from unittest.mock import Mock

import psutil
import pytest
import torch

from parsearch import nas
from parsearch.evaluate.runtime.progress import Bar
from parsearch.evaluate.training.checkpointer import Checkpointer
from parsearch.nas.trials import pool
from parsearch.nas.trials.trial import FullTraining, TrialContext
from parsearch.search_spaces import InputError

# Without a `__main__` guard, as people write scripts.
SCRIPT = """
import sys
from parsearch import nas
print("started", flush=True)
settings = {"workers": 2, "train.steps": int(sys.argv[2]), "checkpoint.every": 20}
nas.compare("sf", "smoke", settings | {"search.cost": "flops"}, seeds=2, out=sys.argv[1])
"""


def start_script(folder, steps):
    """In a working directory whose random.py would break any process that imports it."""
    (folder / "script.py").write_text(SCRIPT)
    (folder / "cwd").mkdir()
    (folder / "cwd" / "random.py").write_text("raise SystemExit('shadowed')")
    command = [sys.executable, folder / "script.py", folder / "run", str(steps)]
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE}
    return subprocess.Popen(command, cwd=folder / "cwd", text=True, **pipes)


@pytest.mark.slow
def test_workers_run_neither_the_script_nor_files_of_the_working_directory(tmp_path):
    process = start_script(tmp_path, steps=4)
    out, err = process.communicate()
    assert (process.returncode, out, err) == (0, "started\n", "")


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="sends signals")
@pytest.mark.parametrize(
    ("target", "number", "message"),
    [
        ("parent", signal.SIGINT, "Interrupted: SIGINT"),
        ("parent", 9, ""),
        ("worker", signal.SIGTERM, "Interrupted: SIGTERM"),
        ("worker", 9, "ended with status -9"),
    ],
)
def test_no_worker_outlives_a_signal(tmp_path, target, number, message):
    process = start_script(tmp_path, steps=100_000)
    try:
        while not list(tmp_path.glob("run/checkpoint/training-*")):
            assert process.poll() is None, process.stderr.read()
            time.sleep(0.05)
        workers = psutil.Process(process.pid).children()
        assert len(workers) == 2
        (process if target == "parent" else workers[0]).send_signal(number)
        # The workers share this pipe, so it ends only when they all have.
        assert message in process.communicate(timeout=60)[1]
    finally:
        process.kill()


@pytest.mark.slow
def test_a_workers_failure_is_reported_with_its_architecture(tmp_path):
    wild = {"train.optimizer": "sgd", "train.lr": 1e30, "train.clip": 0, "workers": 2}
    with pytest.raises(InputError, match=r"sf, seed 100.: Training diverged.*train\.clip"):
        nas.compare("sf", "smoke", wild, seeds=2, out=tmp_path / "run")
    # The other worker may have been stopped early enough to save a step.
    assert not (tmp_path / "run" / "result.json").exists()


def test_the_gpus_cache_is_given_back_before_workers_start(tmp_path, monkeypatch):
    events = []

    def start(threads):
        events.append("started")
        return Mock(wait=lambda on_progress: ([{}], [], None))

    monkeypatch.setattr(torch.cuda, "empty_cache", lambda: events.append("emptied"))
    monkeypatch.setattr(pool, "Worker", start)
    monkeypatch.setattr(pool, "_worker_devices", lambda context, work: ["cuda:0", "cuda:1"])
    monkeypatch.setattr(pool, "_group_size", lambda *_: 4)
    context = TrialContext(
        nas.load_config(), {}, None, torch.device("cuda"), Checkpointer(tmp_path)
    )
    work = [FullTraining(name="one", architecture="sf", seed=0, steps=1)]
    with pool.TrialRunner(context, work) as runner, Bar("race", 1) as bar:
        runner.run(work, bar)
    assert events == ["emptied", "started", "started"]
