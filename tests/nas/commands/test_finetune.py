"""Fine-tuning, predicting, and the search on a downstream task."""

import json
import shutil
import signal

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import torch
from transformers import AutoModel
from typer.testing import CliRunner

from parsearch import nas
from parsearch.nas.cli import app
from parsearch.search_spaces import Architecture, InputError

pytestmark = pytest.mark.usefixtures("empty_pictures")

RECIPE = {"train": {"steps": 60, "lr": 5e-3, "batch_size": 16}, "model.dropout": 0}
RECIPE["model.attention_dropout"] = 0


def filler(random, most=5):
    return " ".join(random.choice(["the", "film", "is"], random.integers(most)))


@pytest.fixture(scope="module")
def bert(make_bert):
    return make_bert(head=False)


@pytest.fixture(scope="module")
def reviews(tmp_path_factory):
    random, folder = np.random.default_rng(0), tmp_path_factory.mktemp("reviews")
    for name, count in ("train", 200), ("dev", 40):
        words = random.choice(["good", "bad"], count)
        rows = {"text": [f"{filler(random)} {word} {filler(random)}" for word in words]}
        rows["label"] = np.where(words == "good", "liked it", "=no")
        pd.DataFrame(rows).to_csv(folder / f"{name}.csv", index=False)
    return {"task": "classify", "data.source": str(folder)}


@pytest.fixture(scope="module")
def classifier(bert, reviews, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs") / "classifier"
    return folder, nas.finetune(bert, None, reviews | RECIPE, out=folder)


def test_a_classifier_learns_and_writes_its_predictions(classifier):
    folder, result = classifier
    assert result["metrics"]["accuracy"] == 1 and result["baseline"]["metrics"]["accuracy"] < 0.7
    written = pd.read_json(folder / "predictions.jsonl", lines=True)
    assert len(written) == 40 and written["prediction"].equals(written["label"])
    assert nas.evaluate(folder)["metrics"] == result["metrics"]
    assert len(nas.analyze(folder, tokens=50)["entropy"]) == 6


def test_a_moved_folder_predicts_on_new_text(classifier, tmp_path):
    moved = shutil.copytree(classifier[0], tmp_path / "moved")
    shown = CliRunner().invoke(app, ["predict", str(moved), "--text", "Good film", "--text", "bad"])
    assert [line.split("\t")[0] for line in shown.stdout.splitlines()] == ["liked it", "=no"]
    (tmp_path / "new.csv").write_text("id,text\na,the film is bad\nb,\nc,@ good\n")
    nas.predict(moved, (), {"data.source": str(tmp_path / "new.csv")}, out=tmp_path / "out.csv")
    found = pd.read_csv(tmp_path / "out.csv").set_index("id")
    assert found.index.tolist() == ["a", "b", "c"]
    assert (found.loc["a", "prediction"], found.loc["c", "text"]) == ("'=no", "'@ good")


@pytest.mark.slow
def test_a_classifier_runs_in_onnx(classifier, tmp_path):
    nas.export(classifier[0], format="onnx", out=tmp_path / "model.onnx")
    tokens = np.array([[2, 5, 7, 3], [2, 6, 3, 0]])
    given = {"input_ids": tokens, "attention_mask": np.sign(tokens), "token_type_ids": 0 * tokens}
    [logits] = onnxruntime.InferenceSession(tmp_path / "model.onnx").run(None, given)
    assert logits.argmax(1).tolist() == [1, 0]


def test_fine_tuning_starts_from_the_pretrained_weights(bert, reviews, tmp_path):
    still = {"train": {"steps": 1, "lr": 1e-12}, "finetune.keep": "sfiisf"}
    assert nas.finetune(bert, None, reviews | still, out=tmp_path)["architecture"] == "sfsf"
    ours, theirs = nas.load_model(tmp_path)[0], AutoModel.from_pretrained(bert)
    del theirs.encoder.layer[1]
    tokens = torch.tensor([[2, 5, 7, 3]])
    torch.testing.assert_close(ours(tokens), ours.head.output(theirs(tokens).pooler_output))


def test_regression_on_pairs_from_a_run_of_ours(tmp_path):
    nas.train("sf", "smoke", {"task": "mpnet", "train.steps": 2}, out=tmp_path / "encoder")
    pairs = np.random.default_rng(0).integers(4, size=(400, 2))
    rows = [{"text_a": f"{a}", "text_b": f"{b}", "score": 500.5 + 100 * (a - b)} for a, b in pairs]
    pd.DataFrame(rows).to_json(data := tmp_path / "pairs.jsonl", orient="records", lines=True)
    given = {"task": "classify", "data.source": str(data), "finetune.valid": str(data)}
    given |= {"finetune.epochs": 6}
    result = nas.finetune(tmp_path / "encoder", None, given, out=tmp_path / "tuned")
    assert result["steps"] == 6 * 13 and result["metrics"]["spearman"] > 0.9
    [found] = nas.predict(tmp_path / "tuned", [("3", "0")])["predictions"]
    assert found["prediction"] == pytest.approx(800, abs=100)
    with pytest.raises(InputError, match="takes pairs"):
        nas.predict(tmp_path / "tuned", ["3"])


def test_answers_are_found_in_long_contexts_or_withheld(bert, tmp_path):
    random, paragraphs = np.random.default_rng(0), []
    for number in range(300):
        before, word = f"{filler(random, 20)} ", ["red", "blue", "."][number % 3]
        answers = [{"text": word, "answer_start": len(before)}] * (word != ".")
        asked = {"id": f"q{number}", "question": "what?", "answers": answers}
        paragraphs.append({"context": f"{before}{word} {filler(random, 20)}", "qas": [asked]})
    (data := tmp_path / "squad.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    given = RECIPE | {"task": "span", "data.source": str(data), "train.segment": 16}
    result = nas.finetune(bert, None, given, out=tmp_path / "run")
    assert result["metrics"]["answerable_f1"] == result["metrics"]["unanswerable_f1"] == 1
    assert (
        len(json.loads((tmp_path / "run" / "predictions.json").read_text())) == result["examples"]
    )
    context = "the film is " * 30 + "BLUE the film"
    [found] = nas.predict(tmp_path / "run", [("what?", context)])["predictions"]
    assert (found["prediction"], found["start"]) == ("BLUE", context.index("BLUE"))


def test_a_fine_tuning_resumes_bit_for_bit(bert, reviews, tmp_path, outcome, stop_after):
    given = reviews | {"finetune": {"epochs": 2, "max_examples": 100}}
    nas.finetune(bert, None, given, out=tmp_path / "whole")
    with stop_after(5, signal.SIGTERM):
        nas.finetune(bert, None, given, out=tmp_path / "parts")
    with pytest.raises(InputError, match=r"train\.lr was"):
        nas.finetune(bert, None, {"train.lr": 0.5}, out=tmp_path / "parts", resume=True)
    nas.finetune(bert, None, given, out=tmp_path / "parts", resume=True)
    assert outcome(tmp_path / "parts") == outcome(tmp_path / "whole")


@pytest.mark.parametrize("method", ["race", "par"])
def test_a_downstream_search_keeps_pretrained_blocks(bert, reviews, tmp_path, method):
    search = {"method": method, "cost": "flops", "budget": 0.6, "steps": 20, "judging_batches": 2}
    given = reviews | RECIPE | {"pretrained": str(bert), "search": search, "profile.repeats": 3}
    found = nas.search(None, given | {"search.race.entrants": 2}, out=tmp_path / "search")
    assert 0.3 < found["cost"] <= 0.6 and found["baseline"] == "(sf)x3"
    for kept in found["kept"], nas.export(tmp_path / "search", budget=0.9)["text"]:
        assert all(letter in (own, "i") for letter, own in zip(kept, "sfsfsf", strict=True))
    assert all(row[1 - slot % 2] == 0 for slot, row in enumerate(found["probabilities"]))
    tuned = nas.finetune(tmp_path / "search", out=tmp_path / "tuned")
    assert tuned["architecture"] == found["architecture"] and tuned["metrics"]["accuracy"] > 0.9


def test_a_downstream_search_is_compared_with_its_rivals(bert, reviews, tmp_path):
    search = {"cost": "flops", "budget": 0.7, "steps": 4, "judging_batches": 1}
    given = reviews | {"pretrained": str(bert), "search": search, "profile.repeats": 3}
    given |= {"search.race.entrants": 2, "train.steps": 4}
    found = nas.search(None, given, out=tmp_path / "search")
    result = nas.compare([tmp_path / "search"], add=["all"], random=2, seeds=1, out=tmp_path / "c")
    rows = {row["kept"]: row for row in result["results"]}
    assert next(iter(rows)) == found["kept"] and len(rows) == len(result["results"])
    assert rows.pop("sfsfsf")["role"] == "full" and "sfsfii" in rows
    assert [row["role"] for row in rows.values()].count("random") == 2
    for kept, row in rows.items():
        assert all(letter in (own, "i") for letter, own in zip(kept, "sfsfsf", strict=True))
        assert len(Architecture(row["architecture"])) == 6 - kept.count("i") < 6
    assert found["kept"] in (tmp_path / "c" / "report.html").read_text()


def test_a_compared_row_is_the_fine_tuning_of_its_seed(bert, reviews, tmp_path, stop_after):
    """A label that training has not seen counts against the accuracy, and not in the loss."""
    (valid := tmp_path / "valid.csv").write_text("text,label\ngood,liked it\nbad,=no\nis,other\n")
    given = reviews | {"finetune.valid": str(valid), "train.steps": 6, "profile.repeats": 3}
    asked = ["sfiisf", "sfsf"], None, given | {"pretrained": str(bert)}
    with stop_after(8, signal.SIGTERM):
        nas.compare(*asked, seeds=1, out=tmp_path / "both")
    result = nas.compare(*asked, seeds=1, out=tmp_path / "both", resume=True)
    assert [row["kept"] for row in result["results"]] == ["sfiisf", "sfsfii"]
    for row in result["results"]:
        own = given | {"finetune.keep": row["kept"], "seed": result["seeds"][0]}
        tuned = nas.finetune(bert, None, own, out=tmp_path / row["kept"])
        written = pd.read_json(tmp_path / row["kept"] / "predictions.jsonl", lines=True)[:2]
        right = written.prediction == written.label
        chances = written.probability.where(right, 1 - written.probability)
        assert row["loss"] == pytest.approx(-np.log(chances).mean(), abs=1e-4)
        assert row["accuracy"] == tuned["metrics"]["accuracy"]
    assert result["results"][0]["loss"] != result["results"][1]["loss"]


def test_mistakes(bert, reviews, trained, searched, classifier, tmp_path):
    def tune(start=bert, **given):
        return lambda: nas.finetune(start, None, reviews | given, out=tmp_path / "never")

    for call, message in [
        (tune(task="mlm"), "--task classify, span, wikihop or hotpotqa"),
        (tune(trained[0]), "causal language model"),
        (tune(searched[0]), "no weights to tune"),
        (tune(tmp_path / "nowhere"), "is not a folder"),
        (tune(finetune={"keep": "par-bert"}), "not a part of the pretrained"),
        (tune(model={"d_model": 32}), "model.d_model=16"),
        (tune(train={"segment": 64}), "model.max_length"),
        (lambda: nas.import_checkpoint(bert, out=tmp_path / "never"), "no masked-LM head"),
        (lambda: nas.train("sf", None, reviews, out=tmp_path / "never"), "parsearch finetune"),
        (lambda: nas.search(None, reviews), "--from"),
        (lambda: nas.search(None, reviews | {"pretrained": str(bert)}), "--budget"),
        (lambda: nas.compare(["sf"], None, reviews), "--from"),
        (lambda: nas.compare([classifier[0], trained[0]]), "runs of one task"),
        (lambda: nas.compare([classifier[0], "(sf)x4"]), "not a part of the pretrained"),
        (lambda: nas.compare([classifier[0]], add=["plain"]), "not for the task classify"),
        (lambda: nas.predict(classifier[0]), "either texts"),
        (lambda: nas.predict(classifier[0], ["a"], out="a.xls"), "must end in"),
    ]:
        with pytest.raises(InputError, match=message):
            call()
    assert not (tmp_path / "never").exists()


def test_rows_grow_to_hold_the_examples_that_the_model_has_positions_for(make_bert, tmp_path):
    rows = {"text": ["film " * (200 - k) + "good" for k in range(18)], "label": ["a", "b"] * 9}
    pd.DataFrame(rows).to_csv(tmp_path / "a.csv", index=False)
    given = {"task": "classify", "data.source": str(tmp_path / "a.csv"), "train.steps": 1}
    bert = make_bert(max_position_embeddings=256)
    assert nas.finetune(bert, None, given, out=tmp_path / "run")["warnings"] == []
    recipe = nas.load_config(tmp_path / "run").train
    assert (recipe.segment, recipe.accumulation) == (pytest.approx(202, abs=1), 2)
    cut = nas.finetune(bert, None, given | {"train.segment": 128}, out=tmp_path / "cut")
    assert "lose their ends" in cut["warnings"][0]
