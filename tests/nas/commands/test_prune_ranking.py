"""Embedders and rerankers on queries. sentence-transformers' evaluators are the references."""

import json
import math

import numpy as np
import pandas as pd
import pytest
import torch
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.cross_encoder.evaluation import CrossEncoderRerankingEvaluator
from sentence_transformers.sentence_transformer.evaluation import InformationRetrievalEvaluator

from parsearch import nas
from parsearch.evaluate.config import FinetuneConfig
from parsearch.evaluate.data import DataConfig
from parsearch.evaluate.tasks.ranking.bm25 import BM25
from parsearch.evaluate.tasks.ranking.data import CandidateReader, QueryReader, are_queries
from parsearch.search_spaces import InputError

from ...tiny_tasks import prune, save, table, texts

pytestmark = pytest.mark.usefixtures("empty_pictures")

PASSAGES = list(dict.fromkeys(texts(150)))
QUERIES = [" ".join(passage.split()[:4]) for passage in PASSAGES]
# Every third query has a second passage, and the last 30 passages answer none.
RELEVANT = {k: {k, k + 1} if k % 3 == 0 else {k} for k in range(120)}
PREFIXES = {"query": "q r ", "document": "p "}


def write_beir(folder, **splits):
    (folder / "qrels").mkdir(parents=True)
    parts = enumerate(passage.partition(" ") for passage in PASSAGES)
    table(
        folder / "corpus.jsonl", [{"_id": f"d{k}", "title": a, "text": b} for k, (a, _, b) in parts]
    )
    table(folder / "queries.jsonl", [{"_id": k, "text": text} for k, text in enumerate(QUERIES)])
    for split, numbers in splits.items():
        rows = (f"{k}\td{passage}\t1\n" for k in numbers for passage in RELEVANT[k])
        (folder / "qrels" / f"{split}.tsv").write_text(
            "query-id\tcorpus-id\tscore\n" + "".join(rows)
        )
    return str(folder)


def read(source, reader=QueryReader, **settings):
    return reader(DataConfig(source=str(source)), FinetuneConfig(**settings))


@pytest.fixture(scope="module")
def embedder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedder")
    data = write_beir(folder / "data", train=range(70), test=range(70, 120))
    given = {
        "prune__query_prefix": PREFIXES["query"],
        "prune__passage_prefix": PREFIXES["document"],
    }
    return prune(save(folder / "model", task="embed"), data, folder / "run", **given)


def test_an_embedders_metrics_are_the_evaluators(embedder):
    evaluator = InformationRetrievalEvaluator(
        {k: QUERIES[k] for k in range(70, 120)}, dict(enumerate(PASSAGES)), RELEVANT
    )
    original = SentenceTransformer(embedder["model"], prompts=PREFIXES)
    pruned = SentenceTransformer(embedder["out"], trust_remote_code=True)  # It has the prefixes.
    for when, model in ("before", original), ("after", pruned):
        wanted = evaluator(model)
        for name in "ndcg", "recall", "mrr":
            assert (
                0 < embedder[f"metrics_{when}"][name] == pytest.approx(wanted[f"cosine_{name}@10"])
            )
    stored = evaluator(pruned, corpus_model=original)["cosine_ndcg@10"]
    assert embedder["metrics_after"]["stored_ndcg"] == pytest.approx(stored)
    assert embedder["task_metric"] == "ndcg" and "50 queries" in " ".join(embedder["verdict"])
    assert nas.evaluate(embedder["out"], split="test")["metrics"] == embedder["metrics_after"]


def test_predict_writes_the_librarys_vectors(embedder, tmp_path):
    model = SentenceTransformer(embedder["out"], trust_remote_code=True)
    data = {"data.source": embedder["data"]["source"]}
    found = nas.predict(embedder["out"], (), data, out=tmp_path / "a.npy")["predictions"]
    assert [row["id"] for row in found[:2]] == ["d0", "d1"]
    np.testing.assert_allclose(
        np.load(tmp_path / "a.npy"), model.encode_document(PASSAGES), atol=1e-5
    )
    asked = nas.predict(embedder["out"], QUERIES[:3], as_queries=True)["predictions"]
    wanted = model.encode_query(QUERIES[:3])
    np.testing.assert_allclose([row["prediction"] for row in asked], wanted, atol=1e-5)
    [pair] = nas.predict(embedder["out"], [(QUERIES[0], PASSAGES[0])])["predictions"]
    np.testing.assert_allclose(pair["prediction"], [wanted[0], found[0]["prediction"]], atol=1e-5)


@pytest.mark.slow
def test_keep_holds_the_ndcg(embedder, tmp_path):
    rows = [
        {"query": query, "passage": text} for query, text in zip(QUERIES, PASSAGES, strict=True)
    ]
    data, given = table(tmp_path / "a.jsonl", rows), {"search__budget": None, "prune__keep": 0.3}
    run = prune(embedder["model"], data, tmp_path / "run", **given)
    assert run["kept"] == pytest.approx(
        run["metrics_after"]["ndcg"] / run["metrics_before"]["ndcg"]
    )
    assert all(point["score"] == point["metrics"]["ndcg"] for point in run["front"])


@pytest.mark.slow
def test_a_rerankers_metrics_are_the_evaluators(tmp_path):
    bare = save(tmp_path / "bare", id2label={0: "score"})
    CrossEncoder(str(bare), activation_fn=torch.nn.Identity()).save(str(tmp_path / "model"))
    samples = [
        {"query": QUERIES[k], "positive": [PASSAGES[n] for n in RELEVANT[k]]}
        | {"negative": PASSAGES[k + 2 : k + 15]}
        for k in range(40)
    ]
    train, valid = (
        table(tmp_path / "a.jsonl", samples[:20]),
        table(tmp_path / "b.jsonl", samples[20:]),
    )
    run = prune(tmp_path / "model", train, tmp_path / "run", finetune__valid=valid)
    for when, folder in ("before", run["model"]), ("after", run["out"]):
        wanted = CrossEncoderRerankingEvaluator(samples[20:])(
            CrossEncoder(folder, trust_remote_code=True)
        )
        for name in "ndcg", "mrr":
            assert run[f"metrics_{when}"][name] == pytest.approx(wanted[f"{name}@10"])
    assert run["metrics_before"]["agreement"] == run["metrics_before"]["same_best"] == 1


def test_every_layout_gives_the_same_queries(tmp_path):
    pairs = [("a?", "A", 1), ("a?", "B", 0), ("b?", "B", 1), ("b?", "C", 0)]
    frame = pd.DataFrame(pairs, columns=["Query", "Passage", "Label"])
    frame.to_csv(
        tmp_path / "excel.csv", sep=";", encoding="utf-8-sig", lineterminator="\r\n", index=False
    )
    frame.astype({"Label": bool}).to_json(tmp_path / "truth.json", orient="records")
    rows = [("a?", "A", "B"), ("b?", "B", "C")]
    table(
        tmp_path / "triplets.jsonl",
        [{"anchor": q, "positive": p, "negative_1": n} for q, p, n in rows],
    )
    named = frame.rename(columns={"Label": "relevant"}).assign(category="tides")
    named.replace({1: "Yes", 0: "No"}).to_csv(tmp_path / "faq.tsv", sep="\t", index=False)
    lists = [{"query": q, "pos": [p], "neg": [n]} for q, p, n in rows]
    pd.DataFrame(lists).to_csv(tmp_path / "lists.csv", index=False)
    for file in tmp_path.iterdir():
        found = read(file).split("all")
        assert [query[1:] for query in found.splits["all"]] == [(row, (1, 0)) for row in rows]
        assert found.passages["all"] == ["A", "B", "C"]


def test_the_questions_on_a_paragraph_are_held_out_together(tmp_path):
    paragraphs = [
        {"context": text, "qas": [{"question": f"{k} {n}?"} for n in range(3)]}
        for k, text in enumerate(PASSAGES[:40])
    ]
    (tmp_path / "a.json").write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    dataset = read(tmp_path / "a.json").dataset()
    train, valid = ({p for q in part for p in q.relevant} for part in dataset.splits.values())
    assert len(dataset.splits["valid"]) == 3 * len(valid) and not train & valid
    assert sorted(dataset.passages["valid"]) == sorted(PASSAGES[:40])


@pytest.mark.parametrize(
    ("labels", "settings"), [([0.5, 1], {}), ([1, 5], {}), ([1, 0], {"by_query": False})]
)
def test_scored_pairs_stay_pairs(labels, settings, tmp_path):
    rows = [{"query": "a", "passage": f"b {k}", "label": k} for k in labels]
    assert not are_queries(
        read(table(tmp_path / "a.jsonl", rows), **settings).split("all").splits["all"]
    )


def test_one_odd_label_changes_no_other_row(tmp_path):
    def queries(odd):
        rows = [{"query": "a", "passage": f"b {k}", "label": v} for k, v in enumerate([1, 0, odd])]
        return read(table(tmp_path / "a.jsonl", rows)).split("all").splits["all"]

    for absent in None, "", "N/A":
        assert queries(absent) == [("1", ("a", "b 0", "b 1"), (1, 0))]
    with pytest.raises(InputError, match=r"Line 3 of a\.jsonl has '#div/0!' as 'label'"):
        queries("#DIV/0!")


def test_a_large_corpus_is_sampled_around_the_judged_passages(tmp_path):
    dataset = read(write_beir(tmp_path / "data", test=range(20)), max_passages=60).dataset()
    assert len(dataset.passages["valid"]) == 60 and "60 of the passages" in str(dataset.notes)
    assert all(query.relevant <= {*dataset.passages["valid"]} for query in dataset.splits["valid"])


def test_a_reranker_gets_candidates_by_bm25_within_the_limit_on_pairs(tmp_path):
    folder = write_beir(tmp_path / "data", train=range(60), dev=range(60, 120))
    queries = read(folder, CandidateReader, max_scored=205).dataset().splits["valid"]
    assert len(queries) == 20 and {len({*query.passages}) for query in queries} == {10}
    assert all(1 <= sum(query.grades) <= 2 for query in queries)


def test_bm25_follows_its_formula():
    def term(count, length, holders):
        idf = math.log(1 + (3 - holders + 0.5) / (holders + 0.5))
        return idf * count * 2.2 / (count + 1.2 * (0.25 + 0.75 * length / 2))

    found = BM25(["Tide, tide: high", "high water", "ferry"]).scores("high TIDE now")
    np.testing.assert_allclose(found, [term(1, 3, 2) + term(2, 3, 1), term(1, 2, 2), 0])


def test_mistakes_are_named(tmp_path):
    folder = write_beir(tmp_path / "data", train=range(9))
    with pytest.raises(InputError, match="prefixes are for an embedder"):
        prune(save(tmp_path / "model"), folder, tmp_path / "run", prune__query_prefix="a")
    (tmp_path / "data" / "qrels" / "train.tsv").write_text(
        "query-id\tcorpus-id\tscore\n1\td1\tyes\n"
    )
    with pytest.raises(InputError, match=r"Line 2 of qrels/train\.tsv has the score 'yes'"):
        read(folder).dataset()
