import json
import math
import shutil

import numpy as np
import pytest
import torch
import transformers
from typer.testing import CliRunner

from parsearch import nas
from parsearch.evaluate.tasks.distill import Healing
from parsearch.nas.cli import app
from parsearch.nas.pruning.evaluator import Evaluator
from parsearch.nas.pruning.texts import open_texts
from parsearch.search_spaces import InputError
from parsearch.supernet.pretrained import loading
from parsearch.supernet.pretrained.families import FAMILIES

from ...tiny_models import (
    WORDS,
    edit_config,
    prune,
    tiny,
    tokenizer,
)


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in "gpt2", "llama", "bert":
        tiny(kind).to(torch.bfloat16 if kind == "llama" else torch.float32).save_pretrained(
            folder / kind
        )
        tokenizer().save_pretrained(folder / kind)
    (folder / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(WORDS[5:], 4000)))
    return folder


@pytest.mark.parametrize(
    ("kind", "precision", "method"),
    [
        ("llama", "float32", "narrow"),
        pytest.param("llama", "float32", "gates", marks=pytest.mark.slow),
        pytest.param("bert", "bfloat16", "narrow", marks=pytest.mark.slow),
    ],
)
def test_the_folder_holds_the_smaller_model_that_was_scored(
    kind, precision, method, shelf, tmp_path
):
    settings = {"search__budget": 0.7, "prune__heal__steps": 3, "eval__precision": precision}
    result = prune(shelf, kind, tmp_path / "run", prune__method=method, **settings)
    assert result["cost"] <= 0.7
    if (kind, method) == ("llama", "narrow"):
        rounded = result["quantized"]["perplexity"]
        assert 0 < abs(rounded / result["perplexity_before"] - 1) < 0.05
        assert (
            f"8 bits instead, the original has a perplexity of {rounded:.2f}"
            in result["verdict"][-1]
        )
    sizes = [
        (folder / "model.safetensors").stat().st_size for folder in (tmp_path / "run", shelf / kind)
    ]
    assert sizes[0] < 0.85 * sizes[1]
    model, words = nas.load_pruned(tmp_path / "run")
    assert model.num_parameters() == result["parameters_after"] < result["parameters_before"]
    _, scoring, _ = open_texts(nas.load_config(tmp_path / "run"), words, FAMILIES[kind])
    batch = scoring.get(range(4))
    logits = loading.cast(model, torch.float32)(batch.tokens).logits[batch.scored]
    loss = torch.nn.functional.cross_entropy(logits, batch.targets).item()
    assert math.exp(loss) == pytest.approx(
        result["perplexity_after"], 1e-4 if kind == "llama" else 0.1
    )
    card = (tmp_path / "run" / "README.md").read_text()
    assert ("trust_remote_code=True" in card) != result["stock"]
    assert str(shelf) not in card + (tmp_path / "run" / "config.json").read_text()
    assert len(nas.plot(tmp_path / "run", out=tmp_path / "map.svg")["files"]) == 2 + (
        method == "gates"
    )
    assert not list((tmp_path / "run").rglob(".*"))


@pytest.mark.usefixtures("empty_pictures")
def test_the_command_and_the_line_that_it_prints(shelf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    words = ["prune", str(shelf / "gpt2"), "--drop-attention=2", f"--data={shelf / 'text.txt'}"]
    answer = CliRunner().invoke(app, [*words, "--method=cosine", "--set=prune.window=12"])
    assert "Sublayers: 2 attention removed." in answer.stdout
    loaded = {}
    exec(answer.stdout[answer.stdout.index("from transformers") :], loaded)
    assert loaded["model"].config.sublayers.count("s") == 2
    result = json.loads((tmp_path / "runs" / "prune-1" / "result.json").read_text())
    assert 2 * result["cache_bytes_after"] == result["cache_bytes_before"]


@pytest.mark.usefixtures("empty_pictures")
@pytest.mark.slow
@pytest.mark.parametrize("method", ["narrow", "gates"])
def test_a_stopped_pruning_ends_the_same(method, shelf, tmp_path, monkeypatch):
    settings = {"search__budget": 0.7, "prune__heal__steps": 9, "checkpoint__every": 4}
    settings["prune__method"] = method
    whole = prune(shelf, "gpt2", tmp_path / "whole", **settings)
    for kind, name, calls in (Evaluator, "once", 1), (Healing, "step", 6):
        real, left = getattr(kind, name), iter(range(calls))
        with monkeypatch.context() as patch, pytest.raises(StopIteration):
            patch.setattr(kind, name, lambda *a, real=real, left=left: (next(left), real(*a))[1])
            prune(shelf, "gpt2", tmp_path / "run", resume=True, **settings)
    with pytest.raises(InputError, match="weights was"):
        prune(shelf, "llama", tmp_path / "run", resume=True, **settings)
    result = prune(shelf, "gpt2", tmp_path / "run", resume=True, **settings)
    assert all(
        result[key] == whole[key] for key in ("probabilities", "perplexity_after", "finalists")
    )
    assert (
        len({(tmp_path / run / "model.safetensors").read_bytes() for run in ("run", "whole")}) == 1
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "either --budget or --drop-attention"),
        ({"search__budget": 0.8, "prune__drop_attention": 1}, "either --budget"),
        ({"prune__drop_attention": 4}, "one of them must stay"),
        ({"search__budget": 0.01}, "least possible"),
        ({"search__budget": 1}, "nothing need go"),
        ({"search__budget": 0.8, "search__cache_budget": 0.01}, "fits the cache budget"),
        ({"search__budget": 0.8, "prune__stock": True, "prune__method": "last"}, "--stock needs"),
        ({"prune__drop_attention": 1, "prune__method": "narrow"}, "whole sublayers"),
        ({"search__budget": 0.8, "prune__heal__augment": True}, "is a language model"),
        ({"search__budget": 0.8, "prune__window": 41}, "40 tokens at most"),
        ({"search__budget": 0.8, "prune__window": 400}, "too few for one window"),
    ],
)
def test_what_cannot_be_done_is_refused(settings, cause, shelf, tmp_path):
    with pytest.raises(InputError, match=cause):
        prune(shelf, "gpt2", tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def pickle_weights(folder):
    torch.save(tiny("gpt2").state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: edit_config(folder, model_type="t5"), "'t5'.*gpt2, llama, mistral"),
        (lambda folder: edit_config(folder, n_layer=5), "lacks 12 weights"),
        (lambda folder: edit_config(folder, n_embd=2**20), "needs about"),
        (lambda folder: (folder / "config.json").write_text("[1"), "not a model's config"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (pickle_weights, "safetensors"),
        (lambda folder: edit_config(folder, n_layer=10**9), "the limit is 512"),
        (lambda folder: edit_config(folder, dtype="nn"), "floating-point"),
        (lambda folder: edit_config(folder, n_head=[]), "from its config"),
    ],
)
def test_a_model_that_will_not_do_is_refused(spoil, cause, shelf, tmp_path):
    spoil(shutil.copytree(shelf, tmp_path / "shelf") / "gpt2")
    with pytest.raises(InputError, match=cause):
        prune(tmp_path / "shelf", "gpt2", tmp_path / "run", search__budget=0.8)


@pytest.mark.usefixtures("empty_pictures")
def test_the_models_own_code_neither_runs_nor_comes_along(shelf, tmp_path):
    folder = shutil.copytree(shelf, tmp_path / "shelf") / "gpt2"
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    result = prune(
        tmp_path / "shelf", "gpt2", tmp_path / "run", search__budget=0.8, prune__method="last"
    )
    assert result["stock"] and not (tmp_path / "ran").exists()
    assert "own." not in (tmp_path / "run" / "config.json").read_text()
    with pytest.raises(InputError, match="own folder"):
        nas.prune(folder, None, {"search.budget": 0.8}, out=folder, overwrite=True)
