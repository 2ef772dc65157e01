import json
import math
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from parsearch import nas
from parsearch.nas.cli import app

SMOKE = ["--config", "smoke"]
FEW = ["--set", "search.race.entrants=2", "--set", "search.race.shortlist=4"]


@pytest.fixture
def run(searched, trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    folders = {"SEARCH": str(searched[0]), "MODEL": str(trained[0])}
    return lambda *words: CliRunner().invoke(app, [folders.get(word, word) for word in words])


@pytest.mark.usefixtures("empty_pictures")
@pytest.mark.parametrize(
    ("words", "keys", "printed"),
    [
        (["search", "--budget", "0.9", *SMOKE, *FEW], "architecture argmax cost seconds", "Report"),
        (["export", "SEARCH"], "architecture cost", "f"),
        (["plot", "SEARCH", "--out", "map.svg"], "files", "map-curves.svg"),
        (["show", "SFFF × 2"], "architecture blocks parameters flops", "s  #....  1"),
        (["train", "SEARCH"], "loss perplexity tokens seconds", "runs/train-2"),
        (["eval", "MODEL", "--split", "test"], "loss perplexity tokens seconds settings", "(test)"),
        (["generate", "MODEL", "--prompt", "[b]x", "--top-k", "3"], "text", "[b]x"),
        (["profile", "sf", "f[inner=8]", "--no-cache", *SMOKE], "results", "f[inner=8]"),
        (["compare", "sf", "--add", "full,par", "--seeds", "1", *SMOKE], "results", "(sf)x3"),
        (["costs", "--out", "c.json", "--overwrite", *SMOKE], "blocks check", "unseen strings"),
        (["data", "pydoc", "--set", "data.tokenizer=byte"], "vocabulary tokens", "256"),
        (["blocks"], "blocks", "residual attention"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_every_command_answers_in_json_and_in_words(run, words, keys, printed):
    assert set(keys.split()) <= set(json.loads(run(*words, "--json").stdout))
    plain = run(*words)
    assert plain.exit_code == 0
    assert printed in plain.stdout


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        (["show", "(sq)x2"], "character 3"),
        (["show", "runs/none"], "no such folder"),
        (["show", "sf", "--config", "tinny"], "Did you mean 'tiny'"),
        (["search", "--set", "search.slot=3"], "Did you mean 'search.slots'"),
        (["search", "--set", "steps"], "KEY=VALUE"),
        (["search", "--device", "cuda:77"], "--device cpu"),
        (["search", "--data", "missing.txt"], "missing.txt"),
        (["search", "--seeds", "0"], "one seed"),
        (["train", "sf", "--out", "MODEL"], "--overwrite"),
        (["export", "MODEL", "--budget", "0.5"], "needs one of 'search'"),
        (["export", "SEARCH", "--format", "onnx"], "needs a trained model"),
        (["export", "MODEL", "--format", "onnx", "--out", "model.pt"], "end in .onnx"),
        (["eval", "MODEL", "--precision", "fp8"], "eval.precision"),
        (["profile", "sf", "--no-cache", "--precision", "int8"], "no int8"),
        (["profile", "sf", "--contexts", "8,many"], "whole numbers"),
        (["profile", "sf", "--contexts", "0"], "1 or more"),
        (["profile", "sf", "--contexts", "1000000000000", *SMOKE], "needs about"),
        (["train", "sf", "--resume"], "--out"),
        (["train", "sf", "--set", "train.accumulation=17"], "cannot exceed"),
        (["export", "SEARCH", "--format", "jsn"], "Did you mean 'json'"),
        (["plot", "SEARCH", "--out", "map.gif"], ".svg"),
        (["eval", "SEARCH"], "needs one of 'train'"),
        (["eval", "MODEL", "--set", "model.d_model=32"], "built with model.d_model=16"),
        (["eval", "MODEL", "--split", "tset"], "Did you mean 'test'"),
        (["generate", "MODEL", "--prompt", ""], "no tokens"),
        (["generate", "MODEL", "--prompt", "a", "--top-p", "0"], "top-p"),
        (["compare", "sf", "--add", "sandwhich"], "Did you mean 'sandwich'"),
        (["import", "none.pt"], "no checkpoint"),
        (["import", "./none"], "is not a folder"),
        (["profile", "sf", "--set", "profile.repeats=10000000000"], "profile.repeats"),
        (["search", "--set", "search.race.paths=1000000000"], "search.race.paths"),
        (["search", "--set", "train.steps=10000000000"], "search.steps"),
        (["generate", "MODEL", "--prompt", "a", "--set", "eval.memory=1000000000"], "needs about"),
        (["generate", "MODEL", "--prompt", "a", "--tokens", "1000000000"], "1,000,000 tokens"),
        (["search", "--seeds", "1000000000"], "1,000 at most"),
        (["compare", "sf", "--seeds", "1000000000"], "1,000 at most"),
        (["compare", "sf", "--random", "1000000000"], "limit is 10,000"),
        (["show", "sf", "--set", "plugins=[&a [*a]]"], "malformed"),
    ],
)
def test_a_mistake_exits_2_and_names_its_cause(run, words, cause, tmp_path):
    answer = run(*words)
    assert (answer.exit_code, answer.stdout) == (2, "")
    assert cause in answer.stderr
    assert not list(tmp_path.glob("runs/*"))


def test_flags_become_settings_and_win_over_set(run, monkeypatch):
    calls = []
    monkeypatch.setitem(vars(nas), "prune", lambda **given: calls.append(given["overrides"]) or {})
    run("prune", "m", "--keep", "0.9", "--seed", "0", "--set", "seed=3", "--json")
    run("prune", "m", "--stock", "--json")
    assert calls == [{"prune.keep": 0.9, "seed": 0}, {"prune.stock": True}]


def test_the_version_is_that_of_the_package(run):
    assert run("--version").stdout == f"parsearch {version('parsearch')}\n"


@pytest.mark.slow
def test_a_moved_model_scores_the_same_in_a_new_process(trained, tmp_path):
    folder = shutil.copytree(trained[0], tmp_path / "moved")
    command = [sys.executable, "-m", "parsearch.nas", "eval", folder, "--json"]
    result = json.loads(subprocess.check_output(command, cwd=tmp_path))
    assert result["loss"] == pytest.approx(trained[1]["loss"], abs=1e-6)
    assert result["perplexity"] == pytest.approx(math.exp(result["loss"]))


def test_help_answers_without_pytorch(tmp_path):
    code = """
import sys
from parsearch.nas.cli import app
for words in ["--help"], ["search", "--help"], ["prune", "--help"], ["--version"]:
    assert not app(words, standalone_mode=False), words
    assert not {"torch", "numpy"} & set(sys.modules), words
"""
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, check=True)
