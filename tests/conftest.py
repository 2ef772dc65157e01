import gc
import json
import os
import re
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import settings
from matplotlib.figure import Figure
from safetensors.numpy import load_file

from parsearch import nas
from parsearch.evaluate.training.loop import Training
from parsearch.nas.methods.phases import Alternation
from parsearch.nas.models.trained import save_model

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
torch.set_num_threads(1)
os.environ["OMP_NUM_THREADS"] = "1"  # for the processes that tests start

# Counted costs, so that no result depends on how busy the machine is.
QUICK = {"search.cost": "flops", "search.budget": 0.65, "search.race.entrants": 4}


def pytest_collection_finish():
    gc.freeze()  # Else each garbage collection walks through all the libraries that tests import.


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("PARSEARCH_CACHE", str(tmp_path_factory.mktemp("cache")))
        patch.setenv("XDG_STATE_HOME", str(tmp_path_factory.mktemp("state")))
        yield


@pytest.fixture(scope="session")
def reference():
    """Finds a public corpus or reference output, which the repository may not redistribute."""
    root = Path(os.environ.get("PARSEARCH_REFERENCE", Path(__file__).parents[2] / "shared"))

    def find(name):
        if not (root / name).exists():
            pytest.skip(f"{name} is not redistributable; point PARSEARCH_REFERENCE at a copy")
        return root / name

    return find


@pytest.fixture(scope="session")
def searched(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "search"
    return folder, nas.search("smoke", QUICK, out=folder)


@pytest.fixture(scope="session")
def trained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "train"
    return folder, nas.train("sfrf", "smoke", out=folder)


@pytest.fixture(scope="session")
def outcome():
    """All of a run that must not depend on how it was stopped or spread."""

    def read(folder):
        result = json.loads((folder / "result.json").read_text())
        found = {key: result.get(key) for key in ("architecture", "loss", "logits", "race")}
        found["losses"] = [row["losses"] for row in result.get("results", [])]
        found["metrics"] = list(
            map(json.loads, (folder / "metrics.jsonl").read_text().splitlines())
        )
        for path in folder / "model.safetensors", folder / "checkpoint" / "supernet.safetensors":
            if path.exists():
                found["weights"] = {k: v.tolist() for k, v in load_file(path).items()}
        return found

    return read


@pytest.fixture(scope="module")
def loopback():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("GLOO_SOCKET_IFNAME", "lo" if sys.platform == "linux" else "lo0")
        yield


@pytest.fixture
def empty_pictures(monkeypatch):
    """Rendering takes seconds, so tests of other things do without."""
    monkeypatch.setattr(Figure, "savefig", lambda *_, **__: None)


@pytest.fixture
def stop_after(monkeypatch):
    """Makes the nth step from now end in a signal, or in a crash that saves nothing."""
    plan = []

    def watch(kind):
        step = kind.step

        def watched(loop):
            step(loop)
            if plan and (action := plan.pop()):
                action()

        monkeypatch.setattr(kind, "step", watched)

    def crash():
        raise SystemError

    def arrange(steps, number=None):
        plan[:] = [
            (lambda: signal.raise_signal(number)) if number else crash,
            *[None] * (steps - 1),
        ]
        return pytest.raises(nas.Interrupted if number else SystemError)

    watch(Training)
    watch(Alternation)
    return arrange


@pytest.fixture(scope="session")
def make_bert(tmp_path_factory):
    """A small random BERT in a folder, with the vocab.txt that older models have."""

    def make(head=True, **settings):
        from transformers import BertConfig, BertForPreTraining, BertModel

        words = "good bad film ##s the is who what red blue . ? 0 1 2 3"
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *words.split()]
        sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 24}
        sizes |= {"num_hidden_layers": 3, "max_position_embeddings": 32, "initializer_range": 0.2}
        torch.manual_seed(0)
        config = BertConfig(vocab_size=len(pieces), **sizes | settings)
        model, folder = (
            (BertForPreTraining if head else BertModel)(config),
            tmp_path_factory.mktemp("bert"),
        )
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.05 * torch.randn_like(weight)  # Biases start at 0, which hides mix-ups.
        model.save_pretrained(folder)
        (folder / "vocab.txt").write_text("\n".join(pieces) + "\n")
        return folder

    return make


@pytest.fixture(scope="session")
def llama():
    """Runs one of llama.cpp's programs, and returns what it prints."""
    if not shutil.which("llama-completion"):
        pytest.skip("llama.cpp is not on PATH; `make llama.cpp` installs it")

    def run(program, *arguments, until=""):
        """On a busy machine they may exit before they have printed all, which `until` ends."""
        words = [f"llama-{program}", *map(str, arguments)]
        for _ in range(20):
            done = subprocess.run(words, stdin=subprocess.DEVNULL, capture_output=True, check=True)
            if re.search(until, printed := done.stdout.decode(errors="replace")):
                break
        return printed

    return run


@pytest.fixture(scope="session")
def make_run(tmp_path_factory):
    """A run with noise for weights: trained ones near their start would hide a mix-up."""
    text = tmp_path_factory.mktemp("text") / "text.txt"
    words = ["the", "Ferry's", "late,", "12", "naïve", "ΟΔΟΣ", "東京", "x=[3];", "isn't\n"]
    random = np.random.default_rng(0)
    text.write_text(" ".join(random.choice(words, 1500)), encoding="utf-8")

    def make(architecture, preset="modern", **given):
        settings = {"model.d_model": 32, "model.n_heads": 4, "data.source": str(text)}
        settings |= {"train": {"steps": 1, "batch_size": 2, "segment": 32}, "eval.max_tokens": 8}
        settings |= {key.replace("__", "."): value for key, value in given.items()}
        folder = tmp_path_factory.mktemp("run")
        nas.train(architecture, preset, settings, out=folder)
        model, tokenizer = nas.load_model(folder)
        torch.manual_seed(0)
        with torch.no_grad():
            for weight in model.parameters():
                weight += 0.2 * torch.randn_like(weight)
        save_model(folder, model, tokenizer)
        return folder, model, tokenizer

    make.text = text.read_text("utf-8")
    return make
