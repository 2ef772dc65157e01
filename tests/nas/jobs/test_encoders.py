"""Encoders through the commands: pre-training, importing and analysis."""

import json
import signal

import numpy as np
import pandas as pd
import pytest
import torch
from scipy.spatial.distance import jensenshannon
from scipy.stats import entropy
from transformers import AutoModelForMaskedLM, BertConfig, BertForMaskedLM

from parsearch import nas
from parsearch.evaluate.data import load_corpus
from parsearch.evaluate.tasks.registry import pretraining
from parsearch.search_spaces import Arrangement, InputError

FLOPS = {"search.cost": "flops", "search.budget": 0.8}


@pytest.mark.parametrize(("task", "method"), [("mlm", "race"), ("mpnet", "par")])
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
        ({"pretrained": "x"}, "classify and span"),
    ],
)
def test_settings_that_an_encoder_cannot_have(settings, message):
    with pytest.raises(InputError, match=message):
        nas.load_config(None, {"task": "mlm"} | settings)


@pytest.mark.parametrize("tied", [True, False])
def test_an_imported_bert_gives_transformers_logits(tmp_path, make_bert, tied):
    folder = make_bert(tie_word_embeddings=tied)
    assert nas.import_checkpoint(folder, out=tmp_path / "run")["architecture"] == "(sf)x3"
    model, tokenizer = nas.load_model(tmp_path / "run")
    tokens, real = torch.randint(tokenizer.size, (2, 9)), torch.arange(9) < torch.tensor([[9], [4]])
    theirs = AutoModelForMaskedLM.from_pretrained(folder)(tokens, real, tokens % 2).logits
    ours = model(tokens, arrangement=Arrangement(real, tokens % 2))
    torch.testing.assert_close(ours[real], theirs.log_softmax(-1)[real], atol=1e-5, rtol=0)
    assert tokenizer.decode(tokenizer.encode("GOOD films")) == "good films"
    with pytest.raises(InputError, match="is an encoder"):
        nas.generate(tmp_path / "run", "good")


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"model_type": "roberta"}, "type 'roberta'"),
        ({"hidden_act": "silu"}, "hidden_act"),
        ({"position_embedding_type": "relative_key"}, "cannot be imported"),
        ({"intermediate_size": 7}, "do not fit"),
    ],
)
def test_a_model_that_is_no_plain_bert_is_refused(tmp_path, make_bert, change, message):
    file = make_bert() / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | change))
    with pytest.raises(InputError, match=message):
        nas.import_checkpoint(file.parent, out=tmp_path / "run")
    assert not (tmp_path / "run").exists()


def test_the_analysis_agrees_with_transformers_attention(tmp_path, make_bert):
    folder, words = make_bert(), np.random.default_rng(0).choice(["good", "bad", "film"], 500)
    (tmp_path / "text.txt").write_text(" ".join(words))
    nas.import_checkpoint(folder, out=tmp_path / "run")
    given = {"data.source": str(tmp_path / "text.txt"), "eval": {"segment": 10, "batch_size": 5}}
    found = nas.analyze(tmp_path / "run", given, tokens=50)
    config, tokenizer = (
        nas.load_config(tmp_path / "run", given),
        nas.load_model(tmp_path / "run")[1],
    )
    text = load_corpus(config.data, tokenizer).whole()
    batch = next(pretraining("mlm", tokenizer, tokenizer.size).in_order(text, config.eval_lengths))
    theirs = AutoModelForMaskedLM.from_pretrained(folder, attn_implementation="eager")
    maps = torch.stack(theirs(batch.tokens, output_attentions=True).attentions).detach().numpy()
    expected = entropy(maps, base=2, axis=-1), jensenshannon(maps[1:], maps[:-1], 2, axis=-1) ** 2
    for file, values in zip(found["files"][1::2], expected, strict=True):
        table = pd.read_csv(file)
        np.testing.assert_allclose(table["median"], np.median(values, (1, 3)).ravel(), atol=1e-4)
        assert table["block"].tolist() == [1, 1, 3, 3, 5, 5][-len(table) :]


def test_a_decoder_is_analyzed_too(trained, tmp_path):
    found = nas.analyze(trained[0], {"eval.memory": 16}, tokens=100, out=tmp_path)
    assert [(row["block"], row["kind"]) for row in found["divergence"]] == [(3, "r")] * 2
    assert all(0 < row["median"] <= 5 for row in found["entropy"]) and found["tokens"] == 100
