import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats
from sklearn import metrics as sklearn

from parsearch.evaluate.config import FinetuneConfig, TrainConfig
from parsearch.evaluate.data.tokenization.special import SpecialTokens
from parsearch.evaluate.data.tokenization.tokenizer import WordTokenizer
from parsearch.evaluate.tasks.classify.data import Example
from parsearch.evaluate.tasks.classify.task import (
    Classification,
    classification_metrics,
    regression_metrics,
)
from parsearch.search_spaces import InputError

WORDS = WordTokenizer([*map(str, range(100)), "<unk>"])


def shared(tokenizer=WORDS):
    special = SpecialTokens.of(tokenizer)
    return {"vocabulary": special.vocabulary, "marks": special, "segments": 2}


def labelled(*labels):
    return [Example(str(k), ("1 " * (k % 7 + 1),), label) for k, label in enumerate(labels)]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("labels", ["01", "abcd"])
@pytest.mark.parametrize("seed", range(5))
def test_classification_metrics_are_scikit_learns(labels, seed):
    true, found = np.random.default_rng(seed).choice(list(labels), (2, 30)).tolist()
    found = found if seed else [labels[0]] * 30
    f1 = {"pos_label": "1"} if len(labels) == 2 else {"average": "macro"}
    assert classification_metrics(true, found, labels) == pytest.approx(
        {
            "accuracy": sklearn.accuracy_score(true, found),
            "f1": sklearn.f1_score(true, found, **f1),
            "macro_f1": sklearn.f1_score(true, found, average="macro"),
            "matthews": sklearn.matthews_corrcoef(true, found),
        }
    )


def test_correlations_are_scipys():
    true, found = np.random.default_rng(0).integers(6, size=(2, 40)) / 2
    scores = regression_metrics(true, found)
    assert scores["pearson"] == pytest.approx(stats.pearsonr(true, found)[0])
    assert scores["spearman"] == pytest.approx(stats.spearmanr(true, found)[0])


def test_a_label_in_another_case_is_the_same_label():
    examples = labelled("GOOD", "good", "good", "bad")
    task = Classification.fit(examples, FinetuneConfig(), **shared())
    assert [row.target for row in task.encode(examples, WORDS, 16)] == [1, 1, 1, 0]
    assert task.metrics(examples, ["good"] * 4)["accuracy"] == 0.75
    assert task.warnings(labelled("Bad", "so-so")) == [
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
    assert (sum(row.types == 0), row.target, row.cut) == (left[0] + 2, 1, sizes != left)


@given(st.integers(2, 60), st.integers(1, 9))
def test_an_epoch_has_every_row(count, size):
    examples = labelled(*map(str, range(count)))
    task = Classification.fit(examples, FinetuneConfig(regression=False), **shared())
    batches = task.batches(task.encode(examples, WORDS, 16), TrainConfig(batch_size=size), 0)
    found = [batches.take(step, slice(None)).targets for step in range(batches.per_epoch)]
    assert set(torch.cat(found).tolist()) == set(range(count))
