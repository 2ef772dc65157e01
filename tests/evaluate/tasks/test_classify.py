import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sklearn
from torchmetrics.functional.text import squad

from parsearch.evaluate.config import FinetuneConfig, TrainConfig
from parsearch.evaluate.data import word_tokenizer
from parsearch.evaluate.data.tokenization.special import SpecialTokens
from parsearch.evaluate.data.tokenization.tokenizer import ByteTokenizer
from parsearch.evaluate.tasks.classify import task as metrics
from parsearch.evaluate.tasks.classify.data import Example
from parsearch.evaluate.tasks.classify.task import Classification
from parsearch.evaluate.tasks.span.data import Question
from parsearch.evaluate.tasks.span.task import Spans, squad_metrics
from parsearch.search_spaces import InputError
from parsearch.supernet import Model, ModelConfig

WORDS = word_tokenizer([*map(str, range(100)), "<unk>"])


def shared(tokenizer=WORDS):
    marks = SpecialTokens.of(tokenizer)
    return {"vocabulary": marks.vocabulary, "marks": marks, "segments": 2}


def labelled(*labels):
    return [Example(str(k), ("1 " * (k % 7 + 1),), label) for k, label in enumerate(labels)]


def spans(tokenizer=WORDS, **settings):
    return Spans(
        **{"abstains": False, "stride": 128, "max_answer": 30} | settings, **shared(tokenizer)
    )


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("labels", ["01", "abcd"])
@pytest.mark.parametrize("seed", range(5))
def test_classification_metrics_are_scikit_learns(labels, seed):
    true, found = np.random.default_rng(seed).choice(list(labels), (2, 30)).tolist()
    found = found if seed else [labels[0]] * 30
    f1 = {"pos_label": "1"} if len(labels) == 2 else {"average": "macro"}
    assert metrics.classification_metrics(true, found, labels) == pytest.approx(
        {
            "accuracy": sklearn.accuracy_score(true, found),
            "f1": sklearn.f1_score(true, found, **f1),
            "macro_f1": sklearn.f1_score(true, found, average="macro"),
            "matthews": sklearn.matthews_corrcoef(true, found),
        }
    )


def test_correlations_are_scipys():
    true, found = np.random.default_rng(0).integers(6, size=(2, 40)) / 2
    scores = metrics.regression_metrics(true, found)
    assert scores["pearson"] == pytest.approx(stats.pearsonr(true, found)[0])
    assert scores["spearman"] == pytest.approx(stats.spearmanr(true, found)[0])


phrases = st.lists(st.sampled_from(["The", "a", "cat", "cat's", "dog", ",", "an-d", "É"])).map(
    " ".join
)


@given(st.lists(phrases, max_size=3), phrases)
def test_squad_scores_are_those_of_torchmetrics(answers, prediction):
    # The scorer of v2.0 drops the answers of which nothing is left, and then expects none.
    gold = [a for a in answers if set(a.split()) - {"The", "a", ","}] or [""]
    theirs = squad(
        {"prediction_text": prediction, "id": "1"}, {"answers": {"text": gold}, "id": "1"}
    )
    expected = {name: value.item() / 100 for name, value in theirs.items()}
    assert squad_metrics([answers], [prediction]) == pytest.approx(expected, abs=1e-6)


def test_a_label_in_another_case_is_the_same_label():
    examples = labelled("GOOD", "good", "good", "bad")
    task = Classification.fit(examples, FinetuneConfig(), **shared())
    assert [row.target for row in task.encode(examples, WORDS, 16)] == [1, 1, 1, 0]
    assert task.metrics(examples, ["good"] * 4)["accuracy"] == 0.75
    assert task.doubts(labelled("Bad", "so-so")) == [
        "1 scored examples count as wrong: training had no 'so-so'."
    ]


def test_labels_decide_between_classes_and_regression():
    assert Classification.fit(labelled("10", "2", "2"), FinetuneConfig(), **shared()).labels == (
        "2",
        "10",
    )
    assert Classification.fit(labelled("1", "2.5"), FinetuneConfig(), **shared()).mean == 1.75
    assert not Classification.fit(
        labelled("1", "2"), FinetuneConfig(regression=True), **shared()
    ).labels
    with pytest.raises(InputError, match="'n/a', and a regression needs a number"):
        Classification.fit(labelled("0.5", "1.5", "n/a"), FinetuneConfig(), **shared())
    with pytest.raises(InputError, match="Every training example"):
        Classification.fit(labelled("a", "a"), FinetuneConfig(), **shared())


@pytest.mark.parametrize(("sizes", "left"), [((2, 3), (2, 3)), ((20, 2), (7, 2)), ((9, 9), (5, 4))])
def test_the_longer_text_of_a_pair_is_cut(sizes, left):
    task = Classification(paired=True, labels=("a", "b"), **shared())
    [row] = task.encode([Example("", ("1 " * sizes[0], "2 " * sizes[1]), "b")], WORDS, 12)
    assert row.tokens.tolist() == [101, *[1] * left[0], 102, *[2] * left[1], 102]
    assert (row.first, row.target, row.cut) == (left[0] + 2, 1, sizes != left)


@given(st.integers(2, 60), st.integers(1, 9))
def test_an_epoch_has_every_row(count, size):
    examples = labelled(*map(str, range(count)))
    task = Classification.fit(examples, FinetuneConfig(regression=False), **shared())
    batches = task.batches(task.encode(examples, WORDS, 16), TrainConfig(batch_size=size), 0)
    found = [batches.take(step, slice(None)).targets for step in range(batches.per_epoch)]
    assert set(torch.cat(found).tolist()) == set(range(count))


@given(st.integers(0, 96), st.integers(1, 3), st.integers(13, 120), st.integers(1, 50))
def test_windows_cover_the_context_and_their_targets_spell_the_answer(first, size, length, stride):
    words = list(map(str, range(100)))
    context, answer = " ".join(words), " ".join(words[first : first + size])
    question = Question("q", "1 2", context, (answer,), len(" ".join([*words[:first], ""])))
    task = spans(stride=stride)
    rows = task.encode([question], WORDS, length)
    assert {t for row in rows for t in row.tokens[row.first : -1]} == set(range(100))
    outputs = [np.zeros((length, 2)) for _ in rows]
    for row, output in zip(rows, outputs, strict=True):
        assert len(row.tokens) <= length
        output[row.target, [0, 1]] = 1
    assert task.answers([question], rows, outputs)[0]["prediction"] == answer


def test_an_answer_in_bytes_keeps_its_characters_whole():
    question, task = Question("q", "?", "the café née", ("café",), 4), spans(ByteTokenizer())
    [row] = task.encode([question], ByteTokenizer(), 64)
    assert bytes(row.tokens[row.target[0] : row.target[1] + 1].tolist()).decode() == "café"


@pytest.mark.parametrize(
    ("abstains", "null", "expected"), [(1, 9, ""), (1, 0, "6 7"), (0, 9, "6 7")]
)
def test_the_best_span_is_ordered_short_and_inside_the_context(abstains, null, expected):
    question, task = Question("q", "1", "5 6 7 8 9"), spans(abstains=abstains, max_answer=2)
    rows, logits = task.encode([question], WORDS, 32), np.zeros((9, 2))
    logits[0], logits[1] = null, 50  # the start mark, and the question
    logits[4, 0], logits[[3, 5, 7], 1] = 5, [3, 2, 4]
    assert task.answers([question], rows, [logits])[0]["prediction"] == expected


def test_a_spans_loss_does_not_depend_on_padding():
    task = spans()
    rows = task.encode([Question("", "1", c, ("5",), 0) for c in ("5 6", "5 6 7 8 9")], WORDS, 32)
    model = Model("sf", ModelConfig(d_model=8, encoder=True, head="span"), task.vocabulary)
    torch.testing.assert_close(
        task.batch(rows).losses(model)[:1], task.batch(rows[:1]).losses(model)
    )
