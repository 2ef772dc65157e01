import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torchmetrics.functional.text import squad

from parsearch.evaluate.data.tokenization.special import SpecialTokens
from parsearch.evaluate.data.tokenization.tokenizer import ByteTokenizer, WordTokenizer
from parsearch.evaluate.tasks.span.data import Question
from parsearch.evaluate.tasks.span.task import Spans, squad_metrics
from parsearch.supernet import Model, ModelConfig

WORDS = WordTokenizer([*map(str, range(100)), "<unk>"])


def shared(tokenizer=WORDS):
    special = SpecialTokens.of(tokenizer)
    return {"vocabulary": special.vocabulary, "marks": special, "segments": 2}


def spans(tokenizer=WORDS, **settings):
    return Spans(
        **{"abstains": False, "stride": 128, "max_answer": 30} | settings, **shared(tokenizer)
    )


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


@given(st.integers(0, 96), st.integers(1, 3), st.integers(13, 120), st.integers(1, 50))
def test_windows_cover_the_context_and_their_targets_spell_the_answer(first, size, length, stride):
    words = list(map(str, range(100)))
    context, answer = " ".join(words), " ".join(words[first : first + size])
    question = Question("q", "1 2", context, (answer,), len(" ".join([*words[:first], ""])))
    task = spans(stride=stride)
    rows = task.encode([question], WORDS, length)
    assert {t for row in rows for t in row.tokens[row.types == 1][:-1]} == set(range(100))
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
    logits[0], logits[1] = null, 50  # the start token, and the question
    logits[4, 0], logits[[3, 5, 7], 1] = 5, [3, 2, 4]
    assert task.answers([question], rows, [logits])[0]["prediction"] == expected


def test_a_spans_loss_does_not_depend_on_padding():
    task = spans()
    rows = task.encode([Question("", "1", c, ("5",), 0) for c in ("5 6", "5 6 7 8 9")], WORDS, 32)
    model = Model("sf", ModelConfig(d_model=8, encoder=True, head="span"), task.vocabulary)
    torch.testing.assert_close(
        task.batch(rows).losses(model)[:1], task.batch(rows[:1]).losses(model)
    )
