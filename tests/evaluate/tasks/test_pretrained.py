"""The tasks of trained encoders: their readers, their rows and their metrics."""

import json
import re

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from scipy.stats import spearmanr
from sentence_transformers import SentenceTransformer
from seqeval.metrics.sequence_labeling import get_entities
from seqeval.scheme import BILOU, Entities
from sklearn.metrics import f1_score
from sklearn.preprocessing import MultiLabelBinarizer

from parsearch.evaluate.config import FinetuneConfig
from parsearch.evaluate.data import DataConfig
from parsearch.evaluate.tasks.classify.data import Example
from parsearch.evaluate.tasks.classify.pretrained import classifier_for
from parsearch.evaluate.tasks.embed import Embeddings
from parsearch.evaluate.tasks.pretrained.base import AugmentedRows, RowWindows
from parsearch.evaluate.tasks.pretrained.report import compare_answers
from parsearch.evaluate.tasks.registry import READERS
from parsearch.evaluate.tasks.span.data import Question
from parsearch.evaluate.tasks.span.pretrained import Answers
from parsearch.evaluate.tasks.tag.task import entities
from parsearch.search_spaces import InputError
from parsearch.supernet.pretrained.heads import model_inputs, raw_output
from parsearch.supernet.pretrained.sentence_models import SentenceModel, sentence_files

from ...tiny_models import WORDS, tiny, tokenizer, write_embedder

CONLL = "-DOCSTART- -X- O\n\nZoë NNP B-PER\nleft VBD O\n\n\nOslo NNP B-LOC\nfroze VBD O\n"


def read(task, file, content):
    file.write_bytes(content if isinstance(content, bytes) else content.encode())
    reader = READERS[task](DataConfig(source=str(file)), FinetuneConfig())
    return [example[1:] for example in reader.split("all").splits["all"]]


def classifier(**config):
    model = tiny("bert", "classify", **config)
    return classifier_for(model.config)(model.config, tokenizer(), 16, FinetuneConfig())


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.conll", CONLL),
        ("a.txt", CONLL.replace("\n", "\r\n").encode("utf-8-sig")),
        ("a.txt", CONLL.replace(" ", "\t").rstrip().encode("utf-16")),
        ("a.tsv", CONLL.replace(" ", "\t")),
        ("a.txt", "1\tZoë\tB-PER\n2\tleft\tO\n\n1\tOslo\tB-LOC\n2\tfroze\tO\n"),
        (
            "a.iob2",
            "# sent_id = 1\n# text = Zoë left\n1\tZoë\tB-PER\n2\tleft\tO\n\n"
            "# sent_id = 2\n1\tOslo\tB-LOC\n2\tfroze\tO\n",
        ),
        (
            "a.csv",
            "tokens,tags\n\"Zoë left\",\"B-PER O\"\n\"['Oslo', 'froze']\",\"['B-LOC', 'O']\"\n",
        ),
        (
            "a.jsonl",
            '{"tokens": ["Zoë", "left"], "ner_tags": ["B-PER", "O"]}\n'
            '{"tokens": ["Oslo", "froze"], "ner_tags": ["B-LOC", "O"]}\n',
        ),
    ],
)
def test_tags_are_the_same_in_every_layout(name, content, tmp_path):
    expected = [(("Zoë", "left"), ("B-PER", "O")), (("Oslo", "froze"), ("B-LOC", "O"))]
    assert read("tag", tmp_path / name, content) == expected


def test_tags_that_do_not_fit_their_words_are_named(tmp_path):
    with pytest.raises(InputError, match=r"Line 2 of a\.conll has a word without a tag"):
        read("tag", tmp_path / "a.conll", "Oslo B-LOC\nfroze\n")
    with pytest.raises(InputError, match="has 2 words, but 1 tags"):
        read("tag", tmp_path / "a.jsonl", '{"tokens": ["a", "b"], "tags": ["O"]}\n')


def test_rows_without_a_label_stay(tmp_path):
    content = "text,label\nfine film,pos\ndull film,neg\nlong film,\nodd film,n/a\n,pos\n"
    found = read("classify", tmp_path / "a.csv", content)
    assert [label for _, label in found] == ["pos", "neg", None, None]
    assert read("classify", tmp_path / "a.csv", "text,author\nA film.,Kim\n") == [
        (("A film.",), None)
    ]
    assert read("tag", tmp_path / "a.txt", " One.\n\nTwo.") == [
        (("One.",), None),
        (("Two.",), None),
    ]
    asked = json.dumps({"question": "Who?", "context": "Zoë."})
    assert read("span", tmp_path / "a.jsonl", asked) == [("Who?", "Zoë.", None, 0)]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["O", "B-X", "I-X", "B-Y", "I-Y"]), max_size=12))
def test_entities_are_the_runs_that_a_pattern_finds(tags):
    text = "".join("." if t == "O" else t[2] if t[0] == "B" else t[2].lower() for t in tags)
    runs = re.finditer("[Xx]x*|[Yy]y*", text)
    assert entities(tags) == {(run[0][0].upper(), run.start(), run.end() - 1) for run in runs}


def test_entities_in_the_other_schemes():
    assert entities(["S-X", "B-X", "E-X", "I-X"]) == {("X", 0, 0), ("X", 1, 2), ("X", 3, 3)}
    assert entities(["NOUN", "NOUN"]) == {("NOUN", 0, 0), ("NOUN", 1, 1)}


def test_several_labels_get_scikit_learns_micro_f1():
    names = dict(enumerate("xyz"))
    task = classifier(id2label=names, problem_type="multi_label_classification")
    truths = task.truths([Example("", ("a",), label) for label in ("x, Y", "z", ",", "x;z")])
    answers = task.answers([], [], np.array([[1, -1, -1], [1, -1, 1], [-1, 1, -1], [1, 1, 1]]))
    binary = MultiLabelBinarizer(classes=list("xyz")).fit([]).transform
    expected = f1_score(binary(truths), binary(answers), average="micro")
    assert task.metrics(truths, answers)["f1"] == pytest.approx(expected) and not truths[2]


def test_a_rerankers_agreement_is_spearmans_correlation():
    before, noise = np.random.default_rng(0).normal(size=(2, 50))
    found = compare_answers(classifier(num_labels=1), [None] * 50, before, before + noise)
    assert found["kept"] == pytest.approx(spearmanr(before, before + noise).statistic)


def test_the_probes_mean_square_is_the_fisher_information():
    logits, random = torch.tensor([[2.0, 0, -1]]).repeat(4000, 1), torch.Generator().manual_seed(0)
    classifier().probe(logits.requires_grad_().log_softmax(-1), random).backward()
    p = logits[0].detach().softmax(-1)
    torch.testing.assert_close(logits.grad.square().mean(0), p * (1 - p), rtol=0.1, atol=0)


def test_the_windows_hold_every_row_once_without_padding():
    task, random = classifier(), np.random.default_rng(0)
    texts = [" ".join(random.choice(WORDS[5:], random.integers(1, 20))) for _ in range(500)]
    windows = RowWindows(task, task.encode([Example("", (text,)) for text in texts]), 0)
    batches = [batch.tokens[..., 0] for batch in windows.batches(range(windows.count))]
    expected = tokenizer()(texts, truncation=True, max_length=16).input_ids
    assert sorted(row for own in batches for row in own.tolist()) == sorted(expected)
    assert max(own.numel() for own in batches) <= 512


def test_the_best_span_is_found_in_any_window():
    task = Answers(tiny("bert", "span").config, tokenizer(), 12, FinetuneConfig())
    question = Question("", "a b", " ".join(WORDS[7:]))
    rows = task.encode([question])
    assert rows[1].tokens.tolist() == tokenizer()("a b", " ".join(WORDS[10:17])).input_ids
    marks = [WORDS.index("w"), WORDS.index("y")]
    outputs = [1.0 * (row.tokens[:, None] == marks) for row in rows]
    assert task.answers([question], rows, outputs) == ["w x y"]


@pytest.mark.parametrize(
    "pooling",
    [
        {"pooling_mode_cls_token": True, "pooling_mode_max_tokens": True},
        {"pooling_mode_mean_tokens": True, "pooling_mode_lasttoken": True, "include_prompt": False},
        {"pooling_mode": ["weightedmean", "mean_sqrt_len_tokens"]},
    ],
)
def test_vectors_are_those_of_sentence_transformers(pooling, tmp_path):
    (model := tiny("bert", "embed")).save_pretrained(tmp_path)
    tokenizer().save_pretrained(tmp_path)
    prompts = {"query": "q r ", "document": "d "}
    write_embedder(tmp_path, pooling, ["Dense"], prompts=prompts, similarity_fn_name="dot")
    (dense := tmp_path / "2_Dense").mkdir()
    sizes = {"in_features": 32, "out_features": 8, "bias": True}
    sizes["activation_function"] = "torch.nn.modules.activation.Tanh"
    (dense / "config.json").write_text(json.dumps(sizes))
    weights = {"linear.weight": torch.randn(8, 32) / 8, "linear.bias": torch.randn(8)}
    save_file(weights, dense / "model.safetensors")
    own = SentenceModel(str(tmp_path), model.config, tokenizer())
    task = Embeddings(model.config, tokenizer(), 32, FinetuneConfig(), own)
    pairs = [Example("", ("a b c", "e f"))]
    found = task.run(lambda t: raw_output(model(**model_inputs(model, t))), task.encode(pairs))
    theirs = SentenceTransformer(str(tmp_path))
    expected = [theirs.encode_query("a b c"), theirs.encode_document("e f")]
    np.testing.assert_allclose(found, expected, atol=1e-5)


@pytest.mark.parametrize(
    ("change", "message"),
    [({"path": "../up"}, "path is '../up'"), ({"type": "os.system"}, "type is 'os.system'")],
)
def test_an_embedders_modules_name_no_other_folder_or_code(change, message, tmp_path):
    write_embedder(tmp_path)
    modules = json.loads((tmp_path / "modules.json").read_text())
    (tmp_path / "modules.json").write_text(json.dumps([modules[0], modules[1] | change]))
    with pytest.raises(InputError, match=re.escape(message)):
        sentence_files(str(tmp_path), embeds=True)


@settings(max_examples=20, deadline=None, derandomize=True)
@given(st.lists(st.tuples(*[st.text("abc?", max_size=6).map(" ".join)] * 2), min_size=1))
def test_augmenting_keeps_each_rows_frame_and_can_be_repeated(pairs):
    task = classifier()
    plain = RowWindows(task, task.encode([Example("", pair) for pair in pairs]), 0)
    for number in range(plain.count):
        before = plain.get([number]).tokens
        after, again = (AugmentedRows(plain).get([number]).tokens for _ in range(2))
        assert torch.equal(after, again) and torch.equal(plain.get([number]).tokens, before)
        assert torch.equal(after.clamp(max=5), before.clamp(max=5))  # Words have the ids from 5.
        assert after.max() < len(WORDS)


def test_augmenting_mixes_texts_and_does_so_anew_in_each_epoch():
    task = classifier()
    examples = [Example("", (" ".join(letter * 12),)) for letter in "ab" * 900]
    plain = RowWindows(task, task.encode(examples), 0)
    before, after, later = (
        torch.cat([batch.tokens[:, 1:-1, 0] for batch in own.batches(range(k, k + plain.count))])
        for own, k in ((plain, 0), (AugmentedRows(plain), 0), (AugmentedRows(plain), plain.count))
    )
    # A quarter is from any text, of which half have the other letter. Then 8% are any letter.
    other = (after != before) & (after <= WORDS.index("b"))
    assert other.float().mean() == pytest.approx(0.92 / 8 + 0.08 / 26, abs=0.01)
    assert (after > WORDS.index("b")).float().mean() == pytest.approx(0.08 * 24 / 26, abs=0.01)
    assert not torch.equal(after, later)


@settings(max_examples=300)
@given(st.lists(st.sampled_from(["O", *(f"{p}-{k}" for p in "BIES" for k in "XY")])))
def test_entities_are_those_of_seqeval(tags):
    assert entities(tags, has_outside=True) == set(get_entities(tags))
    behind = [tag[::-1] for tag in tags]
    assert entities(behind, has_outside=True) == set(get_entities(behind, suffix=True))


def test_bilou_is_read_as_by_seqeval():
    tags = ["U-X", "U-X", "B-Y", "I-Y", "L-Y", "O", "B-X", "L-X"]
    [wanted] = Entities([tags], BILOU).entities
    assert entities(tags, True) == {(e.tag, e.start, e.end - 1) for e in wanted}


@pytest.mark.parametrize("header", ["query,document", "query,passage", "Question,Text"])
def test_a_query_and_its_document_are_a_pair(header, tmp_path):
    rows = f"{header},label\nhigh water,It comes at six.,1\nferry times,The heron waits.,0\n"
    assert read("classify", tmp_path / "a.csv", rows)[0] == (
        ("high water", "It comes at six."),
        "1",
    )


def test_a_label_in_a_line_never_becomes_part_of_its_text(tmp_path):
    found = read("classify", tmp_path / "a.txt", "__label__pos fine film\n__label__neg dull\n")
    assert found == [(("fine film",), "pos"), (("dull",), "neg")]
    for form in "film {k} is fine\t{label}", "film {k} is fine;{label}", "{label} film {k}.":
        lines = "\n".join(form.format(k=k, label=k % 2) for k in range(20))
        with pytest.raises(InputError, match=r"data\.column=line"):
            read("classify", tmp_path / "a.txt", lines)


def test_one_odd_line_never_makes_the_numbers_the_words(tmp_path):
    lines = "1\tZoë\tB-PER\n2\tleft\tO\n\n" * 5
    assert read("tag", tmp_path / "a.conll", "?" + lines[1:])[0][0] == ("Zoë", "left")
    with pytest.raises(InputError, match=r"Line 1 of a\.conll"):
        read("tag", tmp_path / "a.conll", "My corpus\n\n" + lines)
