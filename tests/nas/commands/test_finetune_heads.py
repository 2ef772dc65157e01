"""Fine-tuning a model that was fine-tuned before, at a rate so low that nothing changes."""

import json
import re
import shutil

import numpy as np
import pandas as pd
import pytest
import torch
import transformers

from parsearch import nas
from parsearch.nas.methods.searcher import Searcher

STILL = {"train": {"steps": 1, "lr": 1e-12, "batch_size": 4}}
TOKENS = torch.tensor([[2, 5, 7, 3], [2, 6, 9, 3]])
MOODS = {"id2label": {0: "sad", 1: "Happy", 2: "calm"}}


@pytest.fixture(scope="module")
def foreign(make_bert, tmp_path_factory):
    bert = make_bert(head=False)

    def make(kind="SequenceClassification", **settings):
        folder = shutil.copytree(bert, tmp_path_factory.mktemp("tuned") / "model")
        model = getattr(transformers, f"BertFor{kind}").from_pretrained(bert, **settings)
        torch.nn.init.normal_(list(model.parameters())[-1])  # the head's bias
        model.save_pretrained(folder)
        return folder, model(TOKENS)

    return make


def settings_for(labels, folder):
    folder.mkdir()
    rows = [{"text": "film " * k, "label": label} for k, label in enumerate(labels * 4, 1)]
    pd.DataFrame(rows).to_csv(data := folder / "rows.csv", index=False)
    return STILL | {"task": "classify", "data.source": str(data), "finetune.valid": str(data)}


def tune(start, labels, folder):
    result = nas.finetune(start, None, settings_for(labels, folder), out=folder / "run")
    return result, nas.load_model(folder / "run")[0](TOKENS)


@pytest.mark.parametrize(
    ("settings", "labels", "rows", "note"),
    [
        (MOODS, ["calm", "happy", "sad"], [2, 1, 0], ""),
        (MOODS, ["calm", "sad"], [2, 0], ""),
        (MOODS, [0, 1, 2], [0, 1, 2], "0 for 'sad'"),
        ({"id2label": {0: "2", 1: "1"}}, [1, 2], [1, 0], ""),
        ({}, [0, 1], [0, 1], ""),
        ({"num_labels": 3}, [0, 2], [0, 2], ""),
    ],
)
def test_a_classifiers_head_stays(settings, labels, rows, note, foreign, tmp_path):
    start, theirs = foreign(**settings)
    with nas.show_progress() as shown:
        result, logits = tune(start, labels, tmp_path / "first")
    torch.testing.assert_close(logits, theirs.logits[:, rows])
    assert result["head"] == "kept" and result["warnings"] == [] and note in "".join(shown)


def test_the_head_of_a_run_stays_for_the_labels_that_it_knows(foreign, tmp_path):
    _, before = tune(foreign(**MOODS)[0], ["calm", "happy", "sad"], tmp_path / "first")
    result, after = tune(tmp_path / "first" / "run", ["SAD", "angry", "calm"], tmp_path / "second")
    torch.testing.assert_close(after[:, [0, 2]], before[:, [2, 0]])
    assert result["head"] == "partly kept" and "new for 'angry'" in result["warnings"][0]


@pytest.mark.parametrize(
    ("kind", "labels", "cause"),
    [
        ("SequenceClassification", ["red", "blue"], "'sad'.*'blue'"),
        ("SequenceClassification", [1, 2], "'sad'.*'1'"),
        ("SequenceClassification", [0.5, 1.5], "predicts labels"),
        ("TokenClassification", ["calm", "happy", "sad"], "something else"),
    ],
)
def test_a_new_head_is_announced(kind, labels, cause, foreign, tmp_path):
    result, _ = tune(foreign(kind, **MOODS)[0], labels, tmp_path / "first")
    assert result["head"] == "new"
    assert re.match(f"The head is new.*{cause}", result["warnings"][-1])


def test_a_regression_predicts_what_it_did_under_another_mean_and_scale(foreign, tmp_path):
    start, theirs = foreign(num_labels=1)
    for name, labels in ("first", [0.5, 1.5, 4.0]), ("second", [2.5, 3.0, 9.0]):
        result, outputs = tune(start, labels, tmp_path / name)
        torch.testing.assert_close(outputs * np.std(labels) + np.mean(labels), theirs.logits)
        start = result["out"]
    assert "The head is new" in tune(start, [500.5, 900], tmp_path / "third")[0]["warnings"][0]


def test_a_span_head_stays(foreign, tmp_path):
    start, theirs = foreign("QuestionAnswering")
    rows = [{"question": "what?", "context": "the film is red", "answer": "red"}] * 4
    (data := tmp_path / "rows.jsonl").write_text("\n".join(map(json.dumps, rows)))
    given = STILL | {"task": "span", "data.source": str(data), "finetune.valid": str(data)}
    for name in "first", "second":
        start = nas.finetune(start, None, given, out=tmp_path / name)["out"]
        expected = torch.stack([theirs.start_logits, theirs.end_logits], -1)
        torch.testing.assert_close(nas.load_model(start)[0](TOKENS), expected)


def test_a_search_starts_from_the_head(foreign, tmp_path, monkeypatch):
    (start, theirs), found = foreign(**MOODS), []

    def look(searcher):
        supernet = searcher.supernet.eval()
        found.append(supernet(TOKENS, None, supernet.single([0, 1] * 3)))
        raise StopIteration

    monkeypatch.setattr(Searcher, "train_supernet", look)
    given = settings_for(["calm", "sad"], tmp_path / "data") | {"pretrained": str(start)}
    with pytest.raises(StopIteration):
        nas.search(None, given | {"search": {"cost": "flops", "budget": 0.6}}, out=tmp_path / "run")
    torch.testing.assert_close(found[0], theirs.logits[:, [2, 0]])
