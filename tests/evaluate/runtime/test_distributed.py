"""Two real processes, started by torchrun on the loopback interface."""

import json
import os
import subprocess
import sys
import time
from datetime import timedelta
from functools import cache

import psutil
import pytest
import torch
from torch import distributed as dist

from parsearch import nas
from parsearch.evaluate.runtime import world
from parsearch.experiments.toy_data import write_toy_data

from ...ranks import torchrun
from ...tiny_models import WORDS, prune, tiny, tokenizer

pytestmark = pytest.mark.usefixtures("empty_pictures", "loopback")

NCCL = "cpu:gloo,cuda:nccl"

# Five rows, so that the ranks' shares differ. SGD, because Adam magnifies rounding.
COMMON = {
    "train": {"batch_size": 5, "memory": 8, "optimizer": "sgd", "lr": 0.1, "steps": 24},
    "model": {"cutoffs": [20]},
    "search": {"cost": "flops", "slots": 4, "judging_batches": 2, "race": {"entrants": 3}},
    "eval.batch_size": 3,
    "device": "cpu",
}
MODERN = {
    "model.norm_type": "rms",
    "model.bias": False,
    "train.optimizer": "muon",
    "train.muon_lr": 0.002,
    "train.lr": 0.001,
    "train.steps": 8,
}
FINISHED = {"search.widths": [8, 16], "search.width_round": 0.2, "search.finish": 1}
RUNS = {
    "train": ("train", ["sfrf"], {"train.accumulation": 2}),
    "race": ("search", [], {"search.budget": 0.7}),
    "par": ("search", [], {"search.method": "par"}),
    "blind": ("train", ["f"], {"model.positions": "relative", "train.steps": 3}),
    "mlm": ("train", ["wfb"], {"task": "mlm", "train.memory": 0, "train.steps": 4}),
    "mixers": ("train", ["cdsfb"], MODERN),
    "mixed race": ("search", [], MODERN | {"search.blocks": "sfcdi", "search.budget": 0.7}),
    "mixed par": ("search", [], MODERN | {"search.blocks": "sfcdi", "search.method": "par"}),
    "finished": ("search", [], FINISHED),
    "compare": ("compare", [["sf"]], {}),
}
QUICK, SLOW = (
    ("train", "race", "mixers"),
    ("par", "blind", "mlm", "compare", "mixed race", "mixed par", "finished"),
)
SCRIPT = """
import json, os, sys
from matplotlib.figure import Figure
from parsearch import nas
from parsearch.nas.commands import search

run, held = search.search_seed, []
def watched(searchers):
    result, searcher = run(searchers), searchers[-1]
    sums = [weight.sum().item() for weight in searcher.supernet.weights()]
    held.append([result.fields["logits"], sums])
    return result
search.search_seed = watched
Figure.savefig = lambda *_, **__: None

common, runs = json.loads(sys.argv[1])
for name, (command, given, settings) in runs.items():
    held.append(getattr(nas, command)(*given, "smoke", common | settings, out=name))
json.dump(held, open(f"rank-{os.environ['RANK']}.json", "w"))
"""


@pytest.fixture(scope="module")
def spread(tmp_path_factory, loopback):
    """Gives the folder in which two ranks have made these runs. One launch makes them all."""

    @cache
    def launch(names):
        folder, runs = tmp_path_factory.mktemp("ranks"), {name: RUNS[name] for name in names}
        (folder / "script.py").write_text(SCRIPT)
        command = torchrun("script.py", json.dumps([COMMON, runs]))
        subprocess.run(command, cwd=folder, check=True, timeout=200)
        return folder

    return launch


@pytest.mark.slow
def test_two_ranks_translate_model_images_and_read_documents_as_one_does(tmp_path, make_bert):
    data = {
        task: {"task": task, "data.source": str(path)}
        for task, path in write_toy_data(tmp_path).items()
    }
    common = COMMON | {"train": COMMON["train"] | {"memory": 0, "steps": 6}, "model": {}}
    search = {"search": COMMON["search"] | {"blocks": "sf|sxfi", "slots": 7, "budget": 0.9}}
    runs = {
        "translator": ("train", ["sf|sxf"], data["translate"] | {"train.label_smoothing": 0.1}),
        "search": ("search", [], data["translate"] | search),
        "image": ("train", ["sf"], data["image"] | {"data.image_size": 4}),
        "hops": (
            "finetune",
            [str(make_bert(hidden_dropout_prob=0, attention_probs_dropout_prob=0))],
            data["hotpotqa"]
            | {"train.segment": 32, "finetune.epochs": 1, "search": {}, "train.steps": 6},
        ),
    }
    (tmp_path / "script.py").write_text(SCRIPT)
    command = torchrun("script.py", json.dumps([common, runs]))
    subprocess.run(command, cwd=tmp_path, check=True, timeout=200)
    for name, (call, given, settings) in runs.items():
        alone = getattr(nas, call)(*given, "smoke", common | settings, out=tmp_path / f"{name}-1")
        both = json.loads((tmp_path / name / "result.json").read_text())
        assert both["ranks"] == 2
        for key in alone.keys() & {"architecture", "loss", "chrf", "probe_accuracy", "metrics"}:
            assert both[key] == pytest.approx(alone[key], abs=1e-4)


@pytest.mark.slow
def test_two_ranks_heal_as_one_does(tmp_path, empty_pictures):
    tiny("llama").save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (tmp_path / "text.txt").write_text(" ".join(WORDS[5:] * 99))
    cut = prune(tmp_path, "model", tmp_path / "cut", search__budget=0.7)
    alone = nas.prune(cut["out"], None, {"prune.heal.steps": 6}, out=tmp_path / "alone")
    command = torchrun("-m", "parsearch.nas", "prune", "cut", "--heal=6", "--out=both")
    subprocess.run(command, cwd=tmp_path, check=True, timeout=200)
    both = json.loads((tmp_path / "both" / "result.json").read_text())
    assert both["ranks"] == 2 and both["perplexity_after"] != cut["perplexity_after"]
    assert both["perplexity_after"] == pytest.approx(alone["perplexity_after"], 1e-4)


def assert_nearly(found, expected):
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        # Adam's first step makes ties, so rounding decides the log's best string of the moment.
        keys = [key for key in found if not (key == "architecture" and "phase" in found)]
        found, expected = [found[key] for key in keys], [expected[key] for key in keys]
    if isinstance(expected, list):
        for pair in zip(found, expected, strict=True):
            assert_nearly(*pair)
    else:
        assert abs(found - expected) < 3e-4 if isinstance(expected, float) else found == expected


@pytest.mark.parametrize("name", [*QUICK, *SLOW])
@pytest.mark.slow
def test_two_ranks_match_one_process(name, spread, tmp_path, outcome):
    command, given, settings = RUNS[name]
    run = spread(QUICK if name in QUICK else SLOW) / name
    getattr(nas, command)(*given, "smoke", COMMON | settings, out=tmp_path / "alone")
    assert json.loads((run / "result.json").read_text())["ranks"] == 2
    assert_nearly(outcome(run), outcome(tmp_path / "alone"))


@pytest.mark.parametrize(
    ("names", "search"), [(QUICK, 1), pytest.param(SLOW, 0, marks=pytest.mark.slow)]
)
def test_ranks_hold_identical_logits_and_return_one_result(spread, names, search):
    folder = spread(names)
    first, second = (json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1))
    assert first == second
    assert torch.tensor(first[search][0]).any()


@pytest.mark.slow
@pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")
def test_torchrun_restarts_a_job_whose_rank_was_killed(tmp_path, outcome):
    settings = COMMON | {"train.steps": 150, "checkpoint.every": 10}
    (tmp_path / "config.yaml").write_text(json.dumps({"preset": "smoke"} | settings))
    words = ["-m", "parsearch.nas", "train", "sf", "--config=config.yaml", "--json"]
    command = torchrun(*words, "--out=run", "--resume", restarts=1)
    job = subprocess.Popen(command, cwd=tmp_path, stdout=subprocess.PIPE)
    try:
        while job.poll() is None and not list(tmp_path.glob("run/checkpoint/train.*")):
            time.sleep(0.005)
        ranks = {child.environ()["RANK"]: child for child in psutil.Process(job.pid).children()}
        ranks["1"].kill()
        result = json.loads(job.communicate(timeout=200)[0])
    finally:
        job.terminate()
    assert (job.returncode, result["resumed"]) == (0, True)
    nas.train("sf", "smoke", settings, out=tmp_path / "alone")
    assert_nearly(outcome(tmp_path / "run"), outcome(tmp_path / "alone"))


@pytest.mark.parametrize(
    ("backend", "other_leaves", "raised", "destroys_world"),
    [
        (NCCL, True, False, True),
        (NCCL, False, False, False),
        (NCCL, True, True, False),
        ("gloo", False, True, True),
    ],
)
def test_nccls_collective_end_is_only_for_ranks_that_leave_together(
    monkeypatch, backend, other_leaves, raised, destroys_world
):
    store, destroyed = dist.HashStore(), []
    monkeypatch.setattr(world, "_TIMEOUT_AT_EXIT", timedelta(milliseconds=10))
    monkeypatch.setattr(dist, "is_initialized", lambda: True)
    monkeypatch.setattr(dist, "get_backend", lambda: backend)
    monkeypatch.setattr(dist, "destroy_process_group", lambda group=None: destroyed.append(group))
    monkeypatch.delattr(sys, "last_value", raising=False)
    if other_leaves:
        world._all_leave(store, 1, 2)
    if raised:
        monkeypatch.setattr(sys, "last_value", MemoryError(), raising=False)
    world._disconnect(store, 0, 2)
    assert (None in destroyed) == destroys_world


# As under NCCL, destroying the world waits for every rank. The second fails in the first attempt.
FAILING = f"""
import os, sys, time
from datetime import timedelta
from pathlib import Path
from torch import distributed as dist
from parsearch.evaluate.runtime import world

rank, real = world.connect().rank, dist.destroy_process_group
attempt = os.environ["TORCHELASTIC_RESTART_COUNT"]
def destroy(group=None):
    if group is None:
        Path(f"destroyed-{{attempt}}-{{rank}}").touch()
        while len(list(Path().glob(f"destroyed-{{attempt}}-*"))) < 2:
            time.sleep(0.01)
    real(group)
dist.destroy_process_group, dist.get_backend = destroy, lambda: "{NCCL}"
if attempt == "0":
    world._TIMEOUT_AT_EXIT = timedelta(seconds=1)
    exec(sys.argv[1]) if rank else time.sleep(600)
"""


@pytest.mark.slow
@pytest.mark.parametrize("failure", ["raise MemoryError", "sys.exit(2)"])
def test_torchrun_restarts_a_job_whose_rank_failed_alone(tmp_path, failure):
    (tmp_path / "script.py").write_text(FAILING)
    job = subprocess.Popen(torchrun("script.py", failure, restarts=1), cwd=tmp_path)
    try:
        assert job.wait(120) == 0
    finally:
        job.terminate()
    assert {path.name for path in tmp_path.glob("destroyed-*")} == {
        "destroyed-1-0",
        "destroyed-1-1",
    }
