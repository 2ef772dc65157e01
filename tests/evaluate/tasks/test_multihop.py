import json
import signal
import sys

import numpy as np
import pandas as pd
import pytest
import torch

from parsearch import nas
from parsearch.evaluate.data.tokenization.special import SpecialTokens
from parsearch.evaluate.data.tokenization.tokenizer import WordTokenizer
from parsearch.evaluate.measure.latency import TensorBytes
from parsearch.evaluate.tasks.multihop.data import Hop, Paragraph
from parsearch.evaluate.tasks.multihop.hotpotqa import HotpotQA, hotpot_scores
from parsearch.evaluate.tasks.multihop.wikihop import WikiHop
from parsearch.search_spaces import Architecture, InputError
from parsearch.search_spaces.structure import INSIDE, MENTION, OWN, Structure
from parsearch.supernet import Memory, Model, ModelConfig

VOCABULARY = "<unk> red blue film good bad the is who what . ?"
TOKENIZER = WordTokenizer(VOCABULARY.split())
MARKS = SpecialTokens.of(TOKENIZER)
SHARED = {"vocabulary": MARKS.vocabulary, "marks": MARKS, "segments": 2}
PARAGRAPHS = (
    Paragraph("red", ("the film is red .", "who is good ?", "bad .")),
    Paragraph("blue film", ("the blue film is bad .",)),
)
HOP = Hop("a", "what is_bad", PARAGRAPHS, "blue film", ("red", "blue film", "film"))
HOTPOT = Hop("a", "what is bad ?", PARAGRAPHS, "is bad", facts=(("blue film", 0), ("red", 2)))
LONG = Hop("b", "who", (Paragraph("good", ("the film is good .",) * 20),), "red", ("blue", "red"))
TASKS = {"wikihop": WikiHop(**SHARED), "hotpotqa": HotpotQA(max_answer=30, **SHARED)}
QUICK = {"train": {"steps": 6, "batch_size": 4, "segment": 64}, "finetune.attention": "g[radius=3]"}


def build(string, labels=1, **settings):
    torch.manual_seed(0)
    sizes = {"d_model": 8, "n_heads": 2, "positions": "learned", "max_length": 8} | settings
    model = Model(string, ModelConfig(encoder=True, head="linked", labels=labels, **sizes), 16)
    with torch.no_grad():
        for weight in model.parameters():
            weight += 0.3 * torch.randn_like(weight)
    return model.double().eval()


def wikihop_records(count):
    colours = np.random.default_rng(0).choice(["red", "blue"], count)
    return [
        {"id": f"w{k}", "query": f"what is {k}", "answer": colour, "candidates": ["red", "blue"]}
        | {"supports": ["The film is bad. Who is good?", f"The film is {colour}."]}
        for k, colour in enumerate(colours.tolist())
    ]


def hotpot_records(count):
    return [
        {"_id": row["id"], "question": row["query"], "answer": row["answer"]}
        | {"context": [["bad", ["the film is bad."]], ["good", ["who?", row["supports"][1]]]]}
        | {"supporting_facts": [["good", 1]]}
        for row in wikihop_records(count)
    ]


RECORDS = {"wikihop": wikihop_records, "hotpotqa": hotpot_records}


def saved(path, records):
    path.write_text(json.dumps(records))
    return str(path)


@pytest.fixture(scope="module")
def bert(make_bert):
    return make_bert(initializer_range=0.05)


def naive(block, x, structure, carried):
    """One unpadded row, with every pair of tokens written out. `carried` has RealFormer's sum."""
    parts, links, parents, free = (part[0].tolist() for part in structure)
    count, radius, size = len(parents), block.options.radius, len(x)
    label = torch.full((size, size), -1)
    for q in range(size):
        for k in range(size):
            if q >= count and k >= count:
                if parts[q - count] == parts[k - count] and abs(q - k) <= radius:
                    label[q, k] = 12 + q - k + radius
            elif not block.options.globals:
                continue
            elif q >= count:
                label[q, k] = links[q - count][k]
            elif k >= count and (links[k - count][q] or free[q]):
                label[q, k] = 4 + links[k - count][q]
            elif k < count:
                related = [parents[q] == k, parents[k] == q, parents[q] == parents[k] >= 0, True]
                label[q, k] = 8 + (related.index(True) + 1) % 4
    query, key, value = block.qkv(block.norm(x)).view(size, 3, 2, 4).permute(1, 2, 0, 3)
    keys = key[:, None] + block.labels[:, label]
    scores = (query[:, :, None] * keys).sum(-1) / 2 + block.label_bias.view(2, -1)[:, label]
    if block.options.residual:
        carried.append(scores.where(label >= 0, 0))
        scores = sum(carried) + 2 * ((label < 8) & (label % 4 > 0))
    weights = scores.where(label >= 0, -torch.inf).softmax(-1).nan_to_num()
    return x + block.out((weights @ value).transpose(0, 1).flatten(1))


@pytest.mark.parametrize("task", TASKS)
@pytest.mark.parametrize(
    "string",
    ["g[radius=2]", "g[radius=2,residual]g[radius=2,residual,globals=false]g[radius=2,residual]"],
)
@torch.no_grad()
def test_the_block_equals_its_formula_whatever_the_padding(task, string):
    task, model = TASKS[task], build(string)
    rows = task.encode([HOP, LONG], TOKENIZER, 200)
    both = task.batch(rows)
    found = model.hidden(both.tokens, Memory(structure=both.structure), None, both.arrangement)
    for row, ours, real in zip(rows, found, both.arrangement.real, strict=True):
        alone, carried = task.batch([row]), []
        x = model.embedding(alone.tokens, alone.arrangement)[0]
        for block in model.blocks:
            x = naive(block, x, alone.structure, carried)
        torch.testing.assert_close(ours[real], model.final_norm(x))


@torch.no_grad()
def test_at_the_start_links_weigh_as_much_with_realformer_as_without_at_any_depth():
    task, found = TASKS["wikihop"], []
    batch = task.batch(task.encode([HOP], TOKENIZER, 200))
    for options in "", ",residual":
        torch.manual_seed(0)
        config = ModelConfig(encoder=True, head="linked", labels=1, d_model=8, n_heads=2)
        model = Model(f"(g[radius=2{options}])x6", config, 16).eval()
        for block in model.blocks:
            block.qkv.weight[:8] = 0  # Without queries, the scores are the biases alone.
        found.append(model.hidden(batch.tokens, Memory(structure=batch.structure)))
    torch.testing.assert_close(*found)


@torch.no_grad()
def test_without_links_and_with_a_wide_window_it_is_berts_attention(bert, tmp_path):
    model = nas.load_model(nas.import_checkpoint(bert, out=tmp_path)["out"])[0]
    linked = Model("(g[radius=32]f)x3", model.config, model.vocabulary).eval()
    linked.load_state_dict(model.state_dict(), strict=False)
    tokens = torch.randint(model.vocabulary, (2, 20))
    torch.testing.assert_close(linked(tokens), model(tokens))


def test_with_as_many_global_tokens_memory_is_linear_in_the_length():
    model, peaks = build("g[radius=8]f", positions="rotary").float().train(), []
    for length in 512, 2048:
        memory = Memory(structure=Structure.typical(1, 16, length))
        with TensorBytes() as tensors:
            model(torch.zeros(1, 16 + length, dtype=torch.long), memory).sum().backward()
        peaks.append(tensors.peak)
    assert 3 < peaks[1] / peaks[0] < 4.2


def linked_text(task, example, length=99):
    """For each global token and relation, the long tokens that it is linked to."""
    [row] = task.encode([example], TOKENIZER, length)
    links, long = (
        task.batch([row]).structure.links[0].T.numpy(),
        row.tokens[len(row.target.roles) :],
    )
    words = [*TOKENIZER.words, "[CLS]"]
    return row, {
        kind: [
            " ".join(words[k] for k in long[own == kind]) for own in links if (own == kind).any()
        ]
        for kind in (OWN, INSIDE, MENTION)
    }


def test_wikihop_links_candidates_sentences_documents_and_mentions():
    row, texts = linked_text(TASKS["wikihop"], HOP)
    sentences = [text for paragraph in PARAGRAPHS for text in paragraph.sentences]
    assert texts[OWN] == [*HOP.candidates, "what", "is", "bad", *sentences]
    assert texts[INSIDE] == [" ".join(paragraph.sentences) for paragraph in PARAGRAPHS]
    assert texts[MENTION] == ["red", "blue film", "film film"]
    assert row.target.free == [True] * 6 + [False] * 6 and not row.cut


def test_the_document_with_most_sentences_loses_its_last():
    row, texts = linked_text(TASKS["wikihop"], HOP, 19)
    assert texts[INSIDE] == ["the film is red .", "the blue film is bad ."] and row.cut
    with pytest.raises(InputError, match="Without any document, example a has 7 tokens"):
        linked_text(TASKS["wikihop"], HOP, 6)
    many = LONG._replace(paragraphs=LONG.paragraphs * 30)
    assert len(linked_text(TASKS["wikihop"], many, 9999)[0].target.roles) == 430


@pytest.mark.parametrize("answer", ["is bad", "blue film", "yes"])
def test_hotpotqas_own_targets_decode_to_its_answer_and_facts(answer):
    task, example = TASKS["hotpotqa"], HOTPOT._replace(answer=answer)
    rows = task.encode([example], TOKENIZER, 99)
    batch = task.batch(rows)
    kind, start, end, *support = batch.targets[0].tolist()
    assert sum(support) == 6  # two sentences, with their titles and paragraphs
    summaries, long = (
        torch.zeros(1, len(rows[0].target.roles), 6),
        torch.zeros(1, rows[0].target.length, 6),
    )
    summaries[0, :, 0] = 60 * torch.tensor(support) - 30
    summaries[0, 0, 3 + kind] = long[0, start, 1] = long[0, end, 2] = 30
    assert task.loss(batch, summaries, long) < 1e-6
    found = task.answers([example], rows, [(summaries[0].numpy(), long[0].numpy())])
    assert set(task.report([example], found)["metrics"].values()) == {1}
    # Without any knowledge, each part of the loss is the logarithm of its number of choices.
    uninformed = (len(rows[0].target.roles) * np.log(2) + np.log(3) + 2 * np.log(long.shape[1])) / 4
    assert task.loss(batch, 0 * summaries, 0 * long) == pytest.approx(uninformed)


def test_hotpotqas_metrics_on_cases_worked_out_by_hand():
    facts = [("A", 0), ("B", 1)]
    found = hotpot_scores("The red, red house", [["A", 0], ["A", 1], ["C", 0]], "a red", facts)
    expected = {"precision": 1 / 3, "recall": 1, "f1": 1 / 2, "exact_match": 0}
    expected |= {"support_precision": 1 / 3, "support_recall": 1 / 2, "support_f1": 2 / 5}
    expected |= {"joint_precision": 1 / 9, "joint_recall": 1 / 2, "joint_f1": 2 / 11}
    assert {key: found[key] for key in expected} == pytest.approx(expected)
    assert hotpot_scores("no way", facts, "no", facts)["f1"] == 0
    assert hotpot_scores("Yes.", facts[::-1], "yes", facts)["joint_exact_match"] == 1
    assert not any(hotpot_scores("", [], "red", facts).values())


def examples_of(task, source):
    reader = nas.load_config(None, {"task": task, "data.source": str(source)}).example_reader()
    return reader.split("all").splits["all"]


def test_hugging_faces_layout_reads_as_the_official_one(tmp_path):
    def columns(pairs, second):
        return {"title": [a for a, _ in pairs], second: [b for _, b in pairs]}

    official = hotpot_records(3)
    frame = pd.DataFrame(official).rename(columns={"_id": "id"})
    frame["context"] = [columns(own, "sentences") for own in frame["context"]]
    frame["supporting_facts"] = [columns(own, "sent_id") for own in frame["supporting_facts"]]
    frame.to_parquet(tmp_path / "a.parquet")
    frame.to_csv(tmp_path / "a.csv", index=False)
    expected = examples_of("hotpotqa", saved(tmp_path / "a.json", official))
    for name in "a.parquet", "a.csv":
        assert examples_of("hotpotqa", tmp_path / name) == expected


@pytest.mark.parametrize(
    ("task", "change", "cause"),
    [
        ("wikihop", {"answer": "green"}, "not among the candidates"),
        ("wikihop", {"supports": 3}, "not a list of texts"),
        ("wikihop", {"query": " "}, "has no 'question'"),
        ("hotpotqa", {"context": [["title"]]}, "not enough values"),
        ("hotpotqa", {"supporting_facts": [["good", "first"]]}, "first"),
    ],
)
def test_a_bad_record_is_named(tmp_path, task, change, cause):
    records = RECORDS[task](3)
    records[1] |= change
    with pytest.raises(InputError, match=rf"Item 2 of a\.json is not a .*{cause}"):
        examples_of(task, saved(tmp_path / "a.json", records))


@pytest.mark.parametrize(
    ("task", "name", "count"),
    [("wikihop", "dev-28.json", 28), ("hotpotqa", "distractor-dev-200.jsonl", 200)],
)
def test_the_official_files_are_read(reference, task, name, count):
    assert len(examples_of(task, reference(f"data/{task}/{name}"))) == count


@pytest.mark.parametrize(("task", "metric"), [("wikihop", "accuracy"), ("hotpotqa", "joint_f1")])
@pytest.mark.slow
def test_a_bert_learns_the_task_and_eval_and_predict_agree(bert, tmp_path, task, metric):
    data = saved(tmp_path / "all.json", RECORDS[task](40))
    given = QUICK | {"task": task, "data": {"source": data, "valid_fraction": 0.3}}
    given |= {"train.steps": 80, "train.lr": 5e-3, "train.activation_checkpointing": False}
    found = nas.finetune(bert, None, given, out=tmp_path / "run")
    assert Architecture(found["architecture"]) == Architecture("(g[radius=3]f)x3")
    assert found["metrics"][metric] == 1 and found["baseline"]["metrics"][metric] <= 0.5
    assert nas.evaluate(found["out"], {"eval.batch_size": 5})["metrics"] == found["metrics"]
    nas.predict(found["out"], (), {"data.source": data}, out=tmp_path / "out.json")
    written = json.loads((tmp_path / "out.json").read_text())
    assert list(written.get("answer", written).values()) == [r["answer"] for r in RECORDS[task](40)]
    assert task == "wikihop" or written["sp"]["w0"] == [["good", 1]]


def test_a_search_chooses_the_layers_with_global_tokens(bert, tmp_path, empty_pictures):
    given = QUICK | {
        "task": "wikihop",
        "data.source": saved(tmp_path / "a.json", wikihop_records(20)),
    }
    given |= {"pretrained": str(bert), "profile.repeats": 3, "search.cost": "flops"}
    given |= {"search": {"budget": 0.97, "judging_batches": 1, "race.entrants": 2}}
    found = nas.search(None, given, out=tmp_path / "search")
    names = ["g[radius=3]", "f", "g[globals=false,radius=3]", "i"]
    assert [candidate["block"] for candidate in found["candidates"]] == names
    tuned = nas.finetune(tmp_path / "search", out=tmp_path / "tuned")
    assert tuned["architecture"] == found["architecture"]
    assert nas.profile(tmp_path / "tuned")["results"][0]["median_ms"] > 0
    rows = nas.compare(tmp_path / "search", add=["full"], seeds=1)["results"]
    assert [row["architecture"] for row in rows] == [found["architecture"], found["baseline"]]
    assert all(row["loss"] > 0 and 0 <= row["accuracy"] <= 1 for row in rows)


def test_a_stopped_fine_tuning_ends_as_an_unbroken_one(bert, tmp_path, stop_after, outcome):
    given = QUICK | {
        "task": "hotpotqa",
        "data.source": saved(tmp_path / "a.json", hotpot_records(9)),
    }
    given["finetune.attention"] = "g[radius=3,residual]"
    nas.finetune(bert, None, given, out=tmp_path / "whole")
    with stop_after(3, signal.SIGTERM):
        nas.finetune(bert, None, given, out=tmp_path / "stopped")
    nas.finetune(bert, None, given, out=tmp_path / "stopped", resume=True)
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")


def test_a_comparison_on_hotpotqa_takes_its_recall_for_no_decoders(bert, tmp_path, empty_pictures):
    given = QUICK | {"task": "hotpotqa", "pretrained": str(bert), "profile.repeats": 3}
    given["data.source"] = saved(tmp_path / "a.json", hotpot_records(9))
    [row] = nas.compare(["(g[radius=3]f)x2"], None, given, seeds=1, out=tmp_path / "run")["results"]
    assert 0 <= row["joint_f1"] <= 1 and "recall" not in row


def test_the_work_grows_as_the_documents_do():
    def steps(count):
        """Python's own calls and returns, which a busy machine does not change."""
        hop, events = HOP._replace(paragraphs=PARAGRAPHS * count), []
        sys.setprofile(lambda *_: events.append(None))
        try:
            TASKS["wikihop"].encode([hop], TOKENIZER, 64)
        finally:
            sys.setprofile(None)
        return len(events)

    assert steps(300) < 11 * steps(30)
