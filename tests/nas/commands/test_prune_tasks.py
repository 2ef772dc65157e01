"""Pruning models that have a task. transformers and sentence-transformers are the references."""

import json
import shutil
from itertools import combinations_with_replacement

import numpy as np
import onnxruntime
import pandas as pd
import pytest
import transformers
from sentence_transformers import SentenceTransformer
from sklearn.metrics import accuracy_score, recall_score

from parsearch import nas
from parsearch.nas.pruning.front import surely_kept
from parsearch.nas.pruning.task_metrics import Scorer, TaskMetrics
from parsearch.nas.reporting.model_card import task_scores
from parsearch.nas.runs.results import PruneResult
from parsearch.search_spaces import InputError

from ...tiny_models import tokenizer
from ...tiny_tasks import QUICK, prune, save, table, texts

pytestmark = pytest.mark.usefixtures("empty_pictures")


def labels_of(folder, given):
    classify = transformers.pipeline("text-classification", str(folder), trust_remote_code=True)
    return [each["label"] for each in classify(given, batch_size=16)]


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    """A classifier, with labels that it gets right four times in five."""
    folder = tmp_path_factory.mktemp("shelf")
    save(folder / "model")
    for name, given in ("train", texts(300)), ("dev", texts(100, 1)):
        labels = labels_of(folder / "model", given)
        labels[::5] = ["no" if label == "yes" else "yes" for label in labels[::5]]
        (folder / "data").mkdir(exist_ok=True)
        rows = [{"text": text, "label": k.upper()} for text, k in zip(given, labels, strict=True)]
        table(folder / "data" / f"{name}.jsonl", rows)
    (folder / "texts.txt").write_text("\n".join(texts(200)))
    return folder


@pytest.fixture(scope="module")
def cut(shelf):
    return prune(shelf / "model", str(shelf / "data"), shelf / "cut")


def test_the_metrics_are_those_of_the_saved_model_in_a_pipeline(shelf, cut):
    rows = list(map(json.loads, (shelf / "data" / "dev.jsonl").read_text().splitlines()))
    truths, given = [row["label"].lower() for row in rows], [row["text"] for row in rows]
    before, after = labels_of(shelf / "model", given), labels_of(cut["out"], given)
    assert cut["task"] == "classify" and cut["cost"] <= 0.6 and not cut["stock"]
    assert cut["metrics_before"]["accuracy"] == 0.8
    assert cut["metrics_after"]["accuracy"] == accuracy_score(truths, after)
    assert cut["metrics_after"]["agreement"] == accuracy_score(before, after) > 0.5
    # The binomial's standard error is 0.04.
    assert cut["intervals"]["before"] == pytest.approx([0.72, 0.88], abs=0.02)
    recalls = recall_score(truths, after, labels=sorted(set(truths)), average=None)
    assert [own["recall_after"] for own in cut["classes"]] == pytest.approx(recalls)
    assert cut["timed"] == {"batch_size": 1, "lengths": pytest.approx([7, 8, 9, 10], abs=1)}
    assert "Recall by class" in (shelf / "cut" / "report.html").read_text()


def test_the_other_commands_take_the_run(shelf, cut, tmp_path):
    assert nas.evaluate(cut["out"])["metrics"] == cut["metrics_after"]
    other = nas.evaluate(cut["out"], {"data.source": str(shelf / "texts.txt")})
    assert other["examples"] == 200 and list(other["metrics"]) == ["agreement"]
    rounded = nas.evaluate(cut["out"], {"eval.precision": "int8"})
    assert rounded["metrics"]["accuracy"] == pytest.approx(
        cut["metrics_after"]["accuracy"], abs=0.1
    )
    rows = nas.compare([cut["out"]], out=tmp_path / "compared")["results"]
    assert [row["score"] for row in rows] == [0.8, cut["metrics_after"]["accuracy"]]
    timed = nas.profile([cut["out"], "full"], None, {"profile.batch_size": 4})
    assert timed["settings"]["batch_size"] == 4 and len(timed["results"]) == 2
    with pytest.raises(InputError, match="is an encoder"):
        nas.generate(cut["out"], "a")


def test_predict_gives_what_a_pipeline_gives(shelf, cut, tmp_path):
    given = texts(200)
    wanted = transformers.pipeline("text-classification", cut["out"], trust_remote_code=True)(given)
    data, out = {"data.source": str(shelf / "texts.txt")}, tmp_path / "predictions.json"
    for result in nas.predict(cut["out"], given), nas.predict(cut["out"], (), data, out=out):
        found = [
            {"label": r["prediction"], "score": r["probability"]} for r in result["predictions"]
        ]
        assert found == [pytest.approx(each, abs=1e-5) for each in wanted]
    assert json.loads(out.read_text()) == {str(k): e["label"] for k, e in enumerate(wanted, 1)}


def test_healing_goes_on_from_the_run_and_lowers_the_divergence(shelf, cut, tmp_path):
    given = {"prune.heal.steps": 40}
    healed = nas.prune(cut["out"], None, given, out=tmp_path / "healed")
    assert healed["metrics_unhealed"] == cut["metrics_after"]
    inputs = tokenizer()(texts(100, 2), padding=True, return_tensors="pt")
    wanted, *found = (
        nas.load_pruned(folder)[0](**inputs).logits.log_softmax(-1)
        for folder in (shelf / "model", cut["out"], healed["out"])
    )
    before, after = ((wanted.exp() * (wanted - own)).sum() for own in found)
    assert after < before


def test_without_a_refit_healing_leaves_the_hidden_states_free(shelf, tmp_path):
    given = {"prune__method": "last", "prune__heal__steps": 2}
    for weight in 0, 5:
        out = tmp_path / str(weight)
        prune(shelf / "model", str(shelf / "texts.txt"), out, prune__heal__hidden=weight, **given)
    assert len({file.read_bytes() for file in tmp_path.glob("*/model.safetensors")}) == 1


def test_keep_takes_the_lowest_budget_that_surely_holds_on_other_examples(shelf, tmp_path):
    given = {"search__budget": None, "prune__keep": 0.8}
    run = prune(shelf / "model", str(shelf / "texts.txt"), tmp_path / "run", **given)
    enough = [point for point in run["front"] if surely_kept(point, 40) >= 0.8]
    assert 4 <= len(run["front"]) <= 6 and run["budget"] == enough[0]["budget"]
    assert run["architecture"] == enough[0]["architecture"] and run["kept"] >= 0.8
    assert run["metrics_before"] == {"agreement": 1} and run["scored"]["examples"] == 40
    assert "The metric against the measured time" in (tmp_path / "run" / "report.html").read_text()


@pytest.mark.slow
def test_a_share_that_is_not_kept_is_no_success(shelf, tmp_path, monkeypatch):
    compare = Scorer.compare
    monkeypatch.setattr(Scorer, "compare", lambda *given: compare(*given) | {"kept": 0.87})
    given = {"search__budget": None, "prune__keep": 0.9}
    with pytest.raises(InputError, match=r"keeps 87\.0% .* not 90\.0%"):
        prune(shelf / "model", str(shelf / "texts.txt"), tmp_path / "run", **given)
    assert nas.evaluate(tmp_path / "run")["examples"] == 40


@pytest.mark.parametrize("keep", [None, pytest.param(0.5, marks=pytest.mark.slow)])
def test_a_pruning_that_stops_after_its_choice_ends_with_the_same_bits(keep, shelf, tmp_path):
    given = QUICK | {"data.source": str(shelf / "texts.txt")}
    given |= {"search.budget": None, "prune.keep": keep} if keep else {}
    nas.prune(shelf / "model", None, given, out=tmp_path / "whole")
    with pytest.MonkeyPatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(TaskMetrics, "before_healing", lambda *_: 1 / 0)
        nas.prune(shelf / "model", None, given, out=tmp_path / "stopped")
    nas.prune(shelf / "model", None, given, out=tmp_path / "stopped", resume=True)
    assert len({file.read_bytes() for file in tmp_path.glob("*/model.safetensors")}) == 1


def test_a_huge_line_is_cut_before_it_is_tokenized(cut, monkeypatch):
    lengths, call = [], transformers.PreTrainedTokenizerFast.__call__

    def watched(own, *given, **settings):
        lengths.append(len(str(given)))
        return call(own, *given, **settings)

    monkeypatch.setattr(transformers.PreTrainedTokenizerFast, "__call__", watched)
    huge, long = nas.predict(cut["out"], ["a b " * 10**6, "a b " * 100])["predictions"]
    assert huge["probability"] == long["probability"] and max(lengths) < 10**4


def test_whatever_uses_the_original_checks_that_it_is_the_same(shelf, tmp_path):
    model, data = save(tmp_path / "model"), str(shelf / "texts.txt")
    first = prune(model, data, tmp_path / "first", prune__method="last")
    shutil.copytree(model, tmp_path / "copy")
    second = prune(save(model, initializer_range=0.2), data, tmp_path / "second")
    for call in nas.evaluate, nas.compare, lambda run: nas.profile([run, "full"]):
        with pytest.raises(InputError, match="no longer the model"):
            call(first["out"])
    with pytest.raises(InputError, match="different models"):
        nas.compare([first["out"], second["out"]])
    moved = nas.evaluate(first["out"], {"prune.original": str(tmp_path / "copy")})
    assert moved["metrics"] == first["metrics_after"]


def test_a_runs_name_is_no_formula(cut, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    nas.compare([shutil.copytree(cut["out"], "=1+1")], out="compared")
    cells = pd.read_csv("compared/results.csv", dtype=str).to_numpy().ravel()
    assert any("=1+1" in str(cell) for cell in cells) and "=1+1" not in cells


@pytest.mark.parametrize(("stored", "advice"), [(0.87, "can stay"), (0.7, "computed again")])
def test_the_advice_on_stored_vectors_follows_the_figures(cut, stored, advice):
    after = cut["metrics_after"] | {"neighbours": 0.8, "stored_neighbours": stored}
    assert advice in " ".join(task_scores(PruneResult(**cut | {"metrics_after": after})))


@pytest.mark.parametrize("kind", ["distilbert", "roberta", "xlm-roberta", "mpnet", "modernbert"])
@pytest.mark.slow
def test_each_family_loads_in_a_pipeline(kind, shelf, tmp_path):
    model, given = save(tmp_path / "model", kind), texts(60, 3)
    valid = table(tmp_path / "valid.jsonl", [{"text": text} for text in given])
    run = prune(model, str(shelf / "texts.txt"), tmp_path / "run", finetune__valid=valid)
    agreement = accuracy_score(labels_of(model, given), labels_of(run["out"], given))
    assert run["metrics_after"]["agreement"] == agreement
    assert run["parameters_after"] < run["parameters_before"]


def test_a_stock_model_needs_no_code(shelf, tmp_path):
    model = save(tmp_path / "model", "distilbert")
    run = prune(model, str(shelf / "texts.txt"), tmp_path / "run", prune__stock=True)
    loaded = transformers.AutoModelForSequenceClassification.from_pretrained(run["out"])
    assert run["stock"] and loaded.num_parameters() == run["parameters_after"]
    assert loaded.config.id2label[2] == "yes"


def test_a_tagger_is_scored_on_conll(tmp_path):
    model, lines = save(tmp_path / "model", task="tag"), ["-DOCSTART- O", ""]
    tag = transformers.pipeline("token-classification", str(model), ignore_labels=[])
    for found in tag(texts(80)):
        lines += [*(f"{each['word']} NN {each['entity']}" for each in found), ""]
    (tmp_path / "tags.conll").write_text("\n".join(lines))
    run = prune(model, str(tmp_path / "tags.conll"), tmp_path / "run")
    assert run["task"] == "tag" and run["metrics_before"]["f1"] == 1 > run["metrics_after"]["f1"]
    assert {own["label"] for own in run["classes"]} <= {"X", "Y"}
    assert {own["recall_before"] for own in run["classes"]} == {1}

    given = {"trust_remote_code": True, "aggregation_strategy": "simple"}
    tag = transformers.pipeline("token-classification", run["out"], **given)
    wanted = [
        [
            {"type": e["entity_group"], "text": e["word"], "start": e["start"], "end": e["end"]}
            for e in found
        ]
        for found in tag(texts(80))
    ]
    assert any(wanted)
    assert [r["prediction"] for r in nas.predict(run["out"], texts(80))["predictions"]] == wanted
    nas.predict(
        run["out"], (), {"data.source": str(tmp_path / "tags.conll")}, out=tmp_path / "a.csv"
    )
    assert list(map(json.loads, pd.read_csv(tmp_path / "a.csv")["prediction"])) == wanted


def test_an_answerer_reads_long_contexts_in_windows(tmp_path):
    model, parts = save(tmp_path / "model", "distilbert", "span"), texts(400)
    contexts = [" ".join(parts[k : k + 8]) for k in range(0, 400, 8)]
    rows = [{"question": "b c", "context": text, "answer": text[2:5]} for text in contexts]
    run = prune(model, table(tmp_path / "qa.jsonl", rows), tmp_path / "run", prune__window=24)
    assert list(run["metrics_after"]) == ["f1", "exact_match", "agreement"]
    assert run["timed"]["lengths"][-1] == 24 and not run["scored"]["truncated"]
    auto = transformers.AutoModelForQuestionAnswering
    loaded = auto.from_pretrained(run["out"], trust_remote_code=True)
    assert loaded.num_parameters() == run["parameters_after"]
    [found] = nas.predict(run["out"], [("b c", parts[0])])["predictions"]
    logits, words = loaded(**tokenizer()("b c", parts[0], return_tensors="pt")), parts[0].split()
    starts, ends = (own[0, 4:-1] for own in (logits.start_logits, logits.end_logits))
    first, last = max(
        combinations_with_replacement(range(len(words)), 2), key=lambda s: starts[s[0]] + ends[s[1]]
    )
    assert found["prediction"] == " ".join(words[first : last + 1])
    assert "lose their ends" in nas.predict(run["out"], [("b " * 20, parts[0])])["warnings"][0]


@pytest.mark.slow
def test_an_embedder_loads_in_sentence_transformers_and_in_onnx_runtime(shelf, tmp_path):
    model, given = save(tmp_path / "model", "mpnet", "embed"), texts(60, 3)
    valid = table(tmp_path / "valid.jsonl", [{"text": text} for text in given])
    run = prune(model, str(shelf / "texts.txt"), tmp_path / "run", finetune__valid=valid)
    copy = nas.export(run["out"], format="transformers", out=tmp_path / "copy")["out"]
    old, new = (
        SentenceTransformer(str(f), trust_remote_code=True).encode(given) for f in (model, copy)
    )

    def neighbours(queries, stored):
        return [set(row) for row in (9 * np.eye(60) - queries @ stored.T).argsort()[:, :10]]

    for name, stored in ("neighbours", new), ("stored_neighbours", old):
        shared = map(set.intersection, neighbours(old, old), neighbours(new, stored))
        assert run["metrics_after"][name] == pytest.approx(sum(map(len, shared)) / 600, abs=0.01)
    assert any("Vectors stored with the original" in sentence for sentence in run["verdict"])
    session = onnxruntime.InferenceSession(nas.export(run["out"], format="onnx")["files"][0])
    inputs = tokenizer()(given, padding=True, return_tensors="np", return_token_type_ids=False)
    np.testing.assert_allclose(session.run(["sentence_embedding"], dict(inputs))[0], new, atol=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize("runtime", ["torch", "onnxruntime"])
def test_a_budget_of_time_in_int8(runtime, shelf, tmp_path):
    model = save(tmp_path / "model", hidden_size=128, intermediate_size=1024, initializer_range=0.1)
    given = {"runtime": runtime, "eval__precision": "int8", "profile__batch_size": 8}
    given |= {"search__cost": "latency", "search__budget": 0.8}
    run = prune(model, str(shelf / "texts.txt"), tmp_path / "run", **given)
    assert run["runtime"] == runtime and run["hardware"]["dtype"] == "int8"
    [rounded] = nas.export(run["out"], format="onnx")["files"]
    stored = (tmp_path / "run" / "model.safetensors").stat().st_size
    assert (tmp_path / "run" / "model.onnx").stat().st_size < stored / 2 and rounded


@pytest.mark.parametrize("positions", ["rotary", "learned"])
@pytest.mark.slow
def test_a_fine_tuned_run_of_our_own(positions, shelf, tmp_path):
    given = {"data.source": str(shelf / "texts.txt"), "train.steps": 2, "eval.max_tokens": 200}
    given |= {"model.positions": positions, "model.d_model": 32, "model.n_heads": 4}
    nas.train("sfsf", "tiny-mlm", given | {"model.init_std": 0.3}, out=tmp_path / "encoder")
    given = {"task": "classify", "data.source": str(shelf / "data"), "train.steps": 2}
    tuned = nas.finetune(tmp_path / "encoder", None, given, out=tmp_path / "tuned")
    nas.prune(tuned["out"], None, QUICK | {"data.source": str(shelf / "data")}, dry_run=True)
    assert not (tmp_path / "tuned" / "transformers").exists()
    run = prune(tuned["out"], str(shelf / "data"), tmp_path / "run")
    assert run["metrics_before"]["accuracy"] == tuned["metrics"]["accuracy"]
    asked = texts(100, 1)
    both = (labels_of(folder, asked) for folder in (run["model"], run["out"]))
    assert run["metrics_after"]["agreement"] == accuracy_score(*both)


@pytest.mark.parametrize(
    ("rows", "settings", "message"),
    [
        (
            [{"text": "a", "label": "yes"}, {"text": "b", "label": "perhaps"}],
            {},
            "no label 'perhaps'",
        ),
        ([{"text": "a", "label": 1}, {"text": "b", "label": 3}], {}, "no label '3'"),
        ([{"text": "a"}, {"text": "b"}], {"profile__batch_size": 10**6}, "batch_size"),
        ([{"text": "a"}], {}, "One text is too few"),
        ([{"text": "a"}, {"text": "b"}], {"prune__keep": 0.9}, "either --budget"),
        ([{"text": "a"}, {"text": "b"}], {"prune__window": 41}, "takes 40 tokens at most"),
        ([{"text": "a"}, {"text": "b"}], {"prune__heal__cross_entropy": 1}, "Labels only score"),
        ([{"text": "a"}, {"text": "b"}], {"finetune__label_column": "y"}, "has no column 'y'"),
    ],
)
def test_mistakes_are_refused_and_leave_nothing(rows, settings, message, shelf, tmp_path):
    with pytest.raises(InputError, match=message):
        prune(shelf / "model", table(tmp_path / "rows.jsonl", rows), tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()
