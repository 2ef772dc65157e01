import json
from collections import Counter
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parsearch.evaluate.data import load_tokenizer
from parsearch.evaluate.data.tokenization.bpe import learn_merges
from parsearch.evaluate.data.tokenization.tokenizer import IdTokenizer, WordTokenizer
from parsearch.evaluate.data.tokenization.vocabulary import existing_tokenizer, learn
from parsearch.search_spaces.errors import InputError

WORD_LEVEL = {
    "version": "1.0",
    "truncation": {"direction": "Right", "max_length": 2, "strategy": "LongestFirst", "stride": 0},
    "added_tokens": [],
    "pre_tokenizer": {"type": "Whitespace"},
    "model": {"type": "WordLevel", "vocab": {"?": 0, "a": 1, "b": 2}, "unk_token": "?"},
}


def learned(kind, text, limit=None):
    return learn(kind, [text], limit, lowercase=False)


@pytest.fixture(scope="module")
def bpe(prose):
    return learned("bpe", prose, 280)


@settings(max_examples=30)
@given(st.text())
def test_byte_char_and_bpe_round_trip(bpe, text):
    for tokenizer in (existing_tokenizer("byte"), learned("char", text), bpe):
        assert tokenizer.decode(tokenizer.encode(text)) == text


def test_an_unseen_character_is_unknown():
    tokenizer = learned("char", "abb")
    assert tokenizer.encode("bacé😀").tolist() == [0, 1, 2, 2, 2]
    assert learned("char", "abb", 2).decode([0, 1]) == "b\ufffd"


def test_words_rank_by_frequency_then_first_appearance():
    assert learned("word", "c b b\n\nA c a b\n").words == ["<eos>", "b", "c", "A", "a", "<unk>"]


def test_a_limit_makes_rare_words_unknown_and_ranks_them_together():
    assert learned("word", "a a a a b b c d e", 4).words == ["<eos>", "a", "<unk>", "b"]


def test_a_prompt_gets_only_its_own_line_ends():
    tokenizer = WordTokenizer(["b", "a", "<eos>", "<unk>"])
    assert tokenizer.encode("a b").tolist() == [1, 0]
    assert tokenizer.encode("a\n\nc b\n").tolist() == [1, 2, 2, 3, 0, 2]
    assert tokenizer.decode([1, 2, 2, 3, 0, 2]) == "a\n\n<unk> b\n"
    assert tokenizer.encode("").tolist() == []


def test_ids_as_text(write, load, tmp_path):
    IdTokenizer(70_000).save(tmp_path / "run")
    corpus = load(write("ids.txt", "3 69999\n0"), tokenizer=str(tmp_path / "run"))
    assert corpus.whole().tolist() == [3, 69_999, 0]
    assert corpus.tokenizer.decode(corpus.whole()) == "3 69999 0"


@pytest.mark.parametrize("text", ["5", "-1", "1.0", "one", "9" * 5000], ids=lambda text: text[:5])
def test_text_that_is_no_id_is_refused(text):
    with pytest.raises(InputError, match="from 0 to 4"):
        IdTokenizer(5).encode(text)


def naive_merges(counts, most):
    """Sennrich's algorithm as published: count all pairs again after every merge."""
    words, merges = {f" {'  '.join(word)} ": count for word, count in counts.items()}, []
    while len(merges) < most:
        pairs = Counter()
        for word, count in words.items():
            for pair in pairwise(word.split()):
                pairs[pair] += count
        best = min(pairs, key=lambda pair: (-pairs[pair], pair), default=None)
        if pairs[best] < 2:
            break
        merges.append(best)
        old, new = f" {'  '.join(best)} ", f" {''.join(best)} "
        words = {word.replace(old, new): count for word, count in words.items()}
    return merges


@given(st.dictionaries(st.text("abc", min_size=1, max_size=9), st.integers(1, 5), max_size=12))
def test_merges_equal_the_naive_algorithm(counts):
    assert learn_merges(counts, 15)[0] == naive_merges(counts, 15)


def test_bpe_keeps_to_its_size_and_ranks_by_use(bpe, prose):
    ids = bpe.encode(prose)
    assert bpe.size == 280
    assert len(ids) < 0.7 * len(prose)
    assert (np.diff(np.bincount(ids)) <= 0).all()


@pytest.mark.parametrize("kind", ["char", "word", "bpe"])
def test_the_vocabulary_comes_from_training_text_alone(write, load, prose, kind):
    tokenizers = [
        load(write("a.txt", prose + tail * 200), tokenizer=kind).tokenizer
        for tail in ("QQ ", "ZX ")
    ]
    assert tokenizers[0].state() == tokenizers[1].state()


@pytest.mark.parametrize("kind", ["byte", "char", "word", "bpe"])
def test_a_saved_tokenizer_is_the_same(write, load, prose, tmp_path, kind):
    tokenizer = load(write("a.txt", prose), tokenizer=kind).tokenizer
    tokenizer.save(tmp_path)
    loaded = load_tokenizer(tmp_path)
    assert (loaded.kind, loaded.size) == (kind, tokenizer.size)
    assert np.array_equal(loaded.encode(prose + "Ω"), tokenizer.encode(prose + "Ω"))


def test_a_hugging_face_tokenizer_does_not_truncate(write, load, tmp_path, monkeypatch):
    file = write("model/tokenizer.json", json.dumps(WORD_LEVEL))
    asked = []
    monkeypatch.setattr(
        "huggingface_hub.hf_hub_download", lambda *names: asked.append(names) or str(file)
    )
    for name in (str(file), str(file.parent), "hf:someone/model"):
        corpus = load(write("a.txt", "a b c b a"), tokenizer=name)
        assert corpus.whole().tolist() == [1, 2, 0, 2, 1]
    assert asked == [("someone/model", "tokenizer.json")]
    corpus.tokenizer.save(tmp_path / "run")
    assert load_tokenizer(tmp_path / "run").encode("b a b").tolist() == [2, 1, 2]


def test_mistakes_are_named(write, load, prose):
    path = write("a.txt", prose)
    with pytest.raises(InputError, match="as a Hugging Face tokenizer"):
        load(path, tokenizer=str(path))
    with pytest.raises(InputError, match="256 or more"):
        load(path, tokenizer="bpe", max_vocabulary=100)
    with pytest.raises(InputError, match="fixed 256 ids"):
        load(path, tokenizer="byte", max_vocabulary=100)
    with pytest.raises(InputError, match="'a' twice"):
        WordTokenizer(["a", "b", "a"])
    with pytest.raises(InputError, match="-1 is not a token id"):
        WordTokenizer(["a"]).decode([-1])
    with pytest.raises(InputError, match="does not describe a tokenizer"):
        load_tokenizer(write("vocabulary.json", '{"format_version": 1, "kind": "x"}').parent)
    with pytest.raises(InputError, match="Upgrade parsearch"):
        load_tokenizer(write("vocabulary.json", '{"format_version": 99}').parent)
