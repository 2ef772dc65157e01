"""Encoders through the commands: pretraining, searching and profiling."""

import signal

import numpy as np
import pytest
import torch
from transformers import BertConfig, BertForMaskedLM

from parsearch import nas
from parsearch.search_spaces import InputError

pytestmark = pytest.mark.usefixtures("empty_pictures")

FLOPS = {"search.cost": "flops", "search.budget": 0.8}


@pytest.mark.parametrize(
    ("task", "method"), [pytest.param("mlm", "race", marks=pytest.mark.slow), ("mpnet", "par")]
)
def test_from_search_to_comparison(tmp_path, task, method):
    settings = FLOPS | {"task": task, "search.method": method, "train.steps": 8}
    found = nas.search("smoke", settings | {"search.race.entrants": 2}, out=tmp_path / "search")
    assert found["cost"] <= 0.8 and found["task"] == task
    trained = nas.train(tmp_path / "search", None, {"seed": 1000}, out=tmp_path / "train")
    again = nas.evaluate(tmp_path / "train", {"seed": 5, "eval.batch_size": 3})
    assert (again["loss"], again["accuracy"]) == pytest.approx(
        (trained["loss"], trained["accuracy"])
    )
    workers = {"workers": 2 if task == "mlm" else 1}
    compared = nas.compare([tmp_path / "search", "f"], None, workers, seeds=1, out=tmp_path / "c")
    first = compared["results"][0]
    assert (first["loss"], first["accuracy"]) == pytest.approx(
        (trained["loss"], trained["accuracy"])
    )


@pytest.mark.slow
def test_attention_lets_an_encoder_fill_the_gaps(tmp_path):
    runs = np.random.default_rng(0).choice(list("abcdef"), 1500)
    (tmp_path / "runs.txt").write_text("".join(letter * 30 for letter in runs))
    settings = {"task": "mlm", "data.source": str(tmp_path / "runs.txt"), "train.steps": 100}
    blind, seeing = (nas.train(a, "smoke", settings, out=tmp_path / a) for a in ("f", "sf"))
    assert blind["mask_accuracy"] < 0.4 and seeing["mask_accuracy"] > 0.7


@pytest.mark.parametrize("steps", [5, 6, 8])
def test_both_phases_resume_bit_for_bit(tmp_path, outcome, stop_after, steps):
    settings = {"task": "mlm", "train": {"steps": 10, "second_phase.share": 0.4}}
    settings["model"] = {"norm": "post", "admin": True, "dropout": 0.1}
    nas.train("sf", "smoke", settings, out=tmp_path / "whole")
    with stop_after(steps, signal.SIGTERM):
        nas.train("sf", "smoke", settings, out=tmp_path / "parts")
    nas.train("sf", out=tmp_path / "parts", resume=True)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


def test_an_encoder_is_profiled_without_decoding(tmp_path):
    given = {"task": "mlm", "profile.repeats": 3}
    found = nas.profile("sf", "smoke", given, contexts=[8, 32], out=tmp_path / "sweep.png")
    assert [row["segment"] for row in found["sweep"]] == [8, 32]
    assert (found["results"][0]["decoding"], found["results"][0]["cache_bytes"]) == (None, 0)


@pytest.mark.parametrize(
    ("name", "layers", "width"),
    [
        ("bert-small", 4, 512),
        ("bert-base", 12, 768),
        ("bert-large", 24, 1024),
        ("bert-xlarge", 36, 1536),
    ],
)
def test_the_presets_have_transformers_sizes(name, layers, width):
    sizes = {"num_attention_heads": width // 64, "intermediate_size": 4 * width}
    with torch.device("meta"):
        theirs = BertForMaskedLM(BertConfig(num_hidden_layers=layers, hidden_size=width, **sizes))
    assert nas.show(name, name)["parameters"] == theirs.num_parameters()
    phases = nas.load_config(name).train.phases
    assert [(p.steps, p.batch_size, p.segment, round(p.lr, 6), p.warmup) for p in phases] == [
        (7038, 65536, 128, 6e-3, 2001),
        (1563, 32768, 512, 4e-3, 200),
    ]


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"train.memory": 4}, "no memory"),
        ({"search.cost": "cache"}, "no cache"),
        ({"train.segment": 600}, "model.max_length"),
        ({"train.segment": 4}, "5 tokens"),
        ({"model.head": "span"}, "follow the task"),
        ({"pretrained": "x"}, "for the tasks classify, span"),
    ],
)
def test_settings_that_an_encoder_cannot_have(settings, message):
    with pytest.raises(InputError, match=message):
        nas.load_config(None, {"task": "mlm"} | settings)
