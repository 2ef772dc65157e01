"""FSDP2 on two and four real ranks, over gloo, against one process."""

import json
import shutil
import subprocess

import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from parsearch import nas
from parsearch.evaluate.measure.memory import model_footprint
from parsearch.nas.methods.searcher import search_footprint
from parsearch.search_spaces import Architecture, InputError

from ...ranks import torchrun
from ...tiny_models import WORDS, prune, tiny, tokenizer

pytestmark = pytest.mark.usefixtures("empty_pictures", "loopback")

# Five rows, and a width of 18, so that the ranks' shares of both differ.
COMMON = {
    "train": {"batch_size": 5, "optimizer": "sgd", "lr": 0.1, "steps": 8, "shard": True},
    "model": {"d_model": 18, "n_heads": 3},
    "eval.batch_size": 3,
    "device": "cpu",
}
MUON = {"train.optimizer": "muon", "train.muon_lr": 0.002, "train.lr": 0.001, "train.memory": 8}
MODERN = MUON | {"model.norm_type": "rms", "model.bias": False, "model.qk_norm": True}
LEAN = {"train.activation_checkpointing": True, "train.accumulation": 2}
TRAININGS = {
    "muon": ("sfrfcdw", MODERN),
    "lean": (
        "sfrf",
        LEAN | {"model.positions": "relative", "model.cutoffs": [20], "eval.every": 3},
    ),
    "lamb": ("sf", {"train.optimizer": "lamb", "train.lr": 0.01}),
    "experts": ("m[experts=6,balance=0]sm[experts=6,balance=0]", {"train.segment": 4}),
    "encoder": ("lflf", {"task": "mlm", "model.max_length": 16}),
    "bfloat16": ("sfcf", {"train.precision": "bfloat16"}),
    "float16": ("sf", MUON | {"train.precision": "float16"}),
    "ddp": ("ff[scale=2]f", {"train.compile": True, "train.shard": False}),
    "compiled": ("ff[scale=2]f", {"train.compile": True}),
}
SCRIPT = """
import json, os, signal, sys
from functools import partial
import torch
from matplotlib.figure import Figure
from parsearch import nas
from parsearch.evaluate.training.loop import Training
from parsearch.evaluate.training.sharding import local

Figure.savefig = lambda *_, **__: None
torch.compile = partial(torch.compile, backend="aot_eager", fullgraph=True)
step, held = Training.step, {}

def watched(loop):
    step(loop)
    networks = getattr(loop.model, "networks", [loop.model])
    weights = [weight for network in networks for weight in network.parameters()]
    held[out] = sum(local(w).numel() for w in weights) / sum(w.numel() for w in weights)
    if out.startswith("stopped") and loop.steps_done == 3:
        signal.raise_signal(signal.SIGTERM)
Training.step = watched

for out, (command, *given) in json.loads(sys.argv[1]).items():
    try:
        getattr(nas, command)(*given, out=out, resume=True)
    except nas.Interrupted:
        pass
json.dump(held, open(f"held-{os.environ['RANK']}.json", "w"))
"""


def training(name):
    string, settings = TRAININGS[name]
    return "train", string, "smoke", COMMON | settings


def tuning(folder):
    given = {"data.source": str(folder / "labels.csv"), "task": "classify", "model.dropout": 0}
    return "finetune", str(folder / "encoder"), None, given | {"train": COMMON["train"]}


def launch(folder, ranks, runs):
    """Returns the share of the weights that rank 0 has held in each run."""
    (folder / "script.py").write_text(SCRIPT)
    command = torchrun("script.py", json.dumps(runs), ranks=ranks)
    subprocess.run(command, cwd=folder, check=True, timeout=400)
    return json.loads((folder / "held-0.json").read_text())


def alone(run, out):
    command, *given, settings = run
    return getattr(nas, command)(*given, settings | {"train.compile": False}, out=out)


def assert_same_model(found, expected, tolerance=1e-5):
    ours, theirs = (load_file(folder / "model.safetensors") for folder in (found, expected))
    torch.testing.assert_close(ours, theirs, atol=tolerance, rtol=0)


@pytest.fixture(scope="module")
def two(tmp_path_factory, loopback):
    folder, runs = tmp_path_factory.mktemp("two"), {name: training(name) for name in TRAININGS}
    runs |= {"stopped": training("muon"), "compare": ("compare", ["sf", "cf"], "smoke", COMMON)}
    rows = (f"{'a cat ' * (k % 3)}of {k},{k % 2}\n" for k in range(40))
    (folder / "labels.csv").write_text("text,label\n" + "".join(rows))
    runs["tuned"] = tuning(folder)
    return folder, launch(folder, 2, runs)


@pytest.mark.slow
def test_two_ranks_train_as_one_process_with_half_the_weights_each(two, tmp_path, outcome):
    folder, held = two
    for name in TRAININGS:
        alone(training(name), tmp_path / name)
        tolerance = {"bfloat16": 0.01, "float16": 1e-3}.get(name, 1e-5)
        assert_same_model(folder / name, tmp_path / name, tolerance)
        assert held[name] == pytest.approx(1 if name == "ddp" else 0.5, abs=0.05)

    found, expected = (outcome(each / "lean")["metrics"][2] for each in (folder, tmp_path))
    assert found["valid_loss"] == pytest.approx(expected["valid_loss"], abs=1e-5)

    alone(tuning(folder), tmp_path / "tuned")
    assert_same_model(folder / "tuned", tmp_path / "tuned")
    assert held["tuned"] < 0.55

    expected = nas.compare(["sf", "cf"], "smoke", COMMON, out=tmp_path / "compare")["results"]
    found = json.loads((folder / "compare" / "result.json").read_text())["results"]
    for ours, theirs in zip(found, expected, strict=True):
        assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-4)
    assert held["compare"] < 0.55 and not list(folder.glob("compare/checkpoint/training*"))


@pytest.mark.slow
def test_a_run_resumes_on_any_number_of_ranks(two, tmp_path, stop_after):
    stopped, run = two[0] / "stopped", training("muon")
    files = sorted(stopped.glob("checkpoint/train.*"))
    assert [file.name[len("train.3") :] for file in files] == [
        ".safetensors",
        ".shard-0.safetensors",
        ".shard-1.safetensors",
    ]
    assert not any("network" in name for name in load_file(files[0]) if "bias" not in name)
    for name in "from-two", "on-one", "damaged":
        shutil.copytree(stopped, tmp_path / name)
    with stop_after(4, 15):
        alone(run, tmp_path / "from-one")
    (tmp_path / "damaged" / "checkpoint" / files[2].name).write_bytes(files[2].read_bytes()[:-9])

    held = launch(tmp_path, 4, dict.fromkeys(["from-two", "from-one", "damaged", "stopped"], run))
    for name in "on-one", "stopped":
        assert nas.train(run[1], out=tmp_path / name, resume=True)["resumed"]
    alone(run, tmp_path / "whole")
    for name in "from-two", "from-one", "damaged", "on-one", "stopped":
        assert_same_model(tmp_path / name, tmp_path / "whole")
    assert held["from-two"] < 0.3
    [warning] = json.loads((tmp_path / "damaged" / "result.json").read_text())["warnings"][1:]
    assert "shard-1.safetensors is cut short" in warning
    assert len(list(tmp_path.glob("from-two/checkpoint/train.*"))) == 5


@pytest.mark.slow
def test_two_ranks_heal_with_shards_as_without(tmp_path, outcome):
    random = np.random.default_rng(0)
    (tmp_path / "text.txt").write_text(" ".join(random.choice(WORDS[5:], 20_000)))
    turns = ([" ".join(random.choice(WORDS[5:], n)) for n in (3, k % 3 + 4)] for k in range(200))
    rows = (json.dumps({"instruction": ask, "output": answer}) + "\n" for ask, answer in turns)
    (tmp_path / "chats.jsonl").write_text("".join(rows))
    heal, runs = {"prune.heal": {"steps": 4, "batch_size": 3}, "train.shard": True}, {}
    for kind, data in ("llama", "chats.jsonl"), ("gpt2", "text.txt"), ("bert", "text.txt"):
        tiny(kind, max_position_embeddings=300).save_pretrained(tmp_path / kind)
        tokenizer(chat=kind == "llama").save_pretrained(tmp_path / kind)
        given = {"search__budget": 0.7, "data__source": str(tmp_path / data)}
        cut = prune(tmp_path, kind, tmp_path / f"{kind}-cut", **given)
        runs[f"{kind}-healed"] = "prune", cut["out"], None, heal
    windows = {"prune.context": 300, "prune.sliding_window": 32, "search.cache_budget": 0.6}
    windows |= {"data.source": str(tmp_path / "text.txt"), "prune.steps": 2, "prune.repeats": 3}
    cut = nas.prune(tmp_path / "llama", None, windows | {"prune.heal.steps": 0}, out=tmp_path / "w")
    runs["windows"] = "prune", cut["out"], None, heal

    whole = {f"{name}-ddp": (*run[:3], heal | {"train.shard": False}) for name, run in runs.items()}
    held = launch(tmp_path, 2, runs | whole)
    for name in runs:
        found, expected = (outcome(tmp_path / each)["metrics"] for each in (name, f"{name}-ddp"))
        losses = [[row["loss"] for row in log if "loss" in row] for log in (found, expected)]
        assert losses[0] == pytest.approx(losses[1], 1e-4) and len(losses[0]) >= 4
        assert_same_model(tmp_path / name, tmp_path / f"{name}-ddp", 1e-4)
        assert held[name] < 0.55 and held[f"{name}-ddp"] == 1


def test_the_estimate_falls_with_the_ranks_but_not_for_a_supernet(monkeypatch):
    config = nas.load_config("modern-125m", {"model.d_model": 3072, "train.shard": True})
    model = Architecture("(sf)x32"), config.model, 32768, config.train
    one, eight = (model_footprint(*model, ranks).weights for ranks in (1, 8))
    assert one / 8 < eight < 0.4 * one
    monkeypatch.setenv("PARSEARCH_FREE_GB", "40")
    with pytest.raises(
        InputError, match=r"needs about [\d.]+ GB.*Every rank holds a whole supernet"
    ):
        search_footprint(config, 32768, 8).require(torch.device("cpu"), "The supernet")


def test_one_process_says_that_it_shards_nothing(tmp_path):
    [warning] = alone(training("lamb"), tmp_path)["warnings"]
    assert "train.shard has no effect" in warning
