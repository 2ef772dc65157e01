import re
from types import SimpleNamespace

import numpy as np
import pytest
import tokenizers
import torch
import transformers

from parsearch.evaluate.data.tokenization.bpe import learn_bpe
from parsearch.evaluate.tasks.planted import PlantedWindows
from parsearch.evaluate.tasks.retrieval import found_facts, haystacks, summarise
from parsearch.evaluate.tasks.text_windows import ShortWindows, TextWindows

from ...tiny_models import text_windows, tokenizer

TEXT = "The secret code of the sea is salt, and the ferry is late. " * 400


@pytest.fixture(scope="module")
def words():
    inner = tokenizers.Tokenizer.from_str(learn_bpe([TEXT], 300))
    return transformers.PreTrainedTokenizerFast(tokenizer_object=inner)


@pytest.fixture(scope="module")
def rows(words):
    text = TextWindows(np.array(words(TEXT).input_ids), words, 600, False, 0, "test")
    return [row for length in (600, 300) for row in haystacks(text, words, 300, length, 6)]


def copier(reach):
    """Predicts the token behind the longest earlier match of its input's end, within `reach`."""

    def hidden(tokens):
        row, matches, predicted = tokens[0].numpy(), np.zeros(tokens.shape[1], int), []
        for k, token in enumerate(row):
            matches = np.where(row == token, np.append(0, matches[:-1]) + 1, 0)
            start = max(0, k - reach)
            predicted.append(row[start + matches[start:k].argmax() + 1] if k else 0)
        return torch.tensor(predicted)[None]

    head = SimpleNamespace(logits=lambda tokens: torch.nn.functional.one_hot(tokens, 300))
    return SimpleNamespace(hidden=hidden, head=head)


def test_each_code_is_stated_at_its_depth_and_asked_for_at_the_end(rows, words):
    assert {len(row.tokens) for row in rows} == {600, 300}
    for row in rows:
        for depth, answer in row.facts:
            code = words.decode(row.tokens[answer])
            assert re.fullmatch(r" \d{5}", code) and words.decode(row.tokens).count(code) == 2
            statement = words.decode(row.tokens[round(depth * len(row.tokens)) :])
            assert re.match(rf" The secret code of the \w+ is{code}\.", statement)


def test_a_model_finds_just_the_facts_within_its_reach(rows):
    before, after = (found_facts(copier(reach), rows) for reach in (600, 300))
    summary = summarise(rows, before, after)
    assert (summary["length"], summary["before"]) == (600, 1) and 0 < summary["after"] < 1
    assert sum(cell["facts"] for cell in summary["cells"]) == len(before)
    by_cell = {(cell["length"], cell["depth"]): cell["after"] for cell in summary["cells"]}
    assert by_cell[600, 0] == 0 and by_cell[600, 0.5] > 0.8 and by_cell[300, 0] == 1


def test_there_are_no_rows_without_room_or_without_the_facts_tokens(words):
    assert not haystacks(text_windows(), words, 300, 12, 2)
    assert not haystacks(text_windows(), tokenizer(), 300, 1000, 2)


@pytest.mark.parametrize("length", [32, 33, 47, 100, 512, 4096])
def test_a_planted_tail_repeats_only_what_lies_a_quarter_of_the_row_back(length):
    text = TextWindows(np.arange(5, 20_000), tokenizer(), 4096, False, 0, "test")
    for number in range(4):
        tokens, scored, following = PlantedWindows(text, length).window(number)
        assert len(tokens) == length and (tokens[1:] == following[:-1]).all()
        plain = text.window(number)[0][:length]
        assert (tokens[:4] == plain[:4]).all()
        copied = np.flatnonzero((tokens != plain) & scored)
        assert 0.4 < len(copied) / scored.sum() <= 0.7
        assert all(tokens[k] in tokens[: k - length // 4] for k in copied)


def test_short_rows_cover_the_text_and_skip_positions_behind_their_sources():
    text = TextWindows(np.arange(5, 2000), tokenizer(), 512, False, 0, "test")
    pieces = ShortWindows(text, 128)
    targets = pieces.get(range(pieces.count)).targets
    assert set(targets.tolist()) == set(range(5, 6 + 3 * 511))
    assert PlantedWindows(text, 512).get([0]).positions is None
    gaps = [PlantedWindows(text, 128).get([k]).positions for k in range(30)]
    assert all(each[0] >= 0 and each[-1] == 511 for each in gaps)
    steps = torch.stack(gaps).diff()
    assert (steps.ne(1).nonzero()[:, 1] == 63).all() and steps[:, 63].max() > 300
