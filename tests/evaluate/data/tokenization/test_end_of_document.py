import hashlib
import json

import numpy as np
import pytest
import tokenizers

from parsearch.evaluate.data import DataConfig, load_corpus, load_tokenizer
from parsearch.evaluate.data.tokenization.tokenizer import WordTokenizer
from parsearch.search_spaces import InputError


@pytest.fixture
def rows(prose):
    return [f"{line}\n" for line in prose.splitlines()]


@pytest.mark.parametrize("kind", ["byte", "char", "word", "bpe"])
def test_one_token_follows_each_row_and_file(write, load, rows, tmp_path, kind):
    write("data/a.txt", "Line 1\n")
    write("data/b.jsonl", "\n".join(json.dumps({"text": row.strip()}) for row in rows * 8))
    corpus = load(tmp_path / "data", tokenizer=kind, end_of_document=True, max_vocabulary=300)
    tokenizer, end = corpus.tokenizer, corpus.tokenizer.end_of_document
    assert end == tokenizer.size - 1 < 300
    expected = [k for text in ["Line 1\n", *rows * 8] for k in (*tokenizer.encode(text), end)]
    assert corpus.whole().tolist() == expected
    assert np.concatenate([corpus.tokens(split) for split in corpus.splits]).tolist() == expected
    assert tokenizer.decode([*tokenizer.encode("Line"), end]) == "Line<|endoftext|>"

    tokenizer.save(tmp_path)
    again = load_tokenizer(tmp_path)
    assert (again.end_of_document, again.fingerprint) == (end, tokenizer.fingerprint)
    assert json.loads((tmp_path / "vocabulary.json").read_text())["format_version"] == 3


def test_version_1_is_read_and_keeps_its_fingerprint(tmp_path):
    state = {"lowercase": False, "words": ["a"]}
    stored = {"format_version": 1, "kind": "word", "state": state}
    (tmp_path / "vocabulary.json").write_text(json.dumps(stored))
    tokenizer = load_tokenizer(tmp_path)
    assert tokenizer.end_of_document is None
    assert tokenizer.fingerprint == hashlib.sha256(json.dumps(["word", state]).encode()).hexdigest()


@pytest.mark.parametrize(("stated", "end"), [(None, 1), ("<stop>", 2), ({"content": "<stop>"}, 2)])
def test_a_hugging_face_tokenizer_uses_its_own(write, load, tmp_path, stated, end):
    inner = tokenizers.Tokenizer(tokenizers.models.WordLevel({"a": 0}, unk_token="a"))
    inner.add_special_tokens(["</s>", "<stop>"])
    write("model/tokenizer.json", inner.to_str())
    write("model/tokenizer_config.json", json.dumps({"eos_token": stated}))
    corpus = load(write("a.txt", "a"), tokenizer=str(tmp_path / "model"), end_of_document=True)
    assert (corpus.whole().tolist(), corpus.tokenizer.size) == ([0, end], 3)


def test_a_models_vocabulary_does_not_grow(write):
    config = DataConfig(source=str(write("a.txt", "a")), end_of_document=True)
    with pytest.raises(InputError, match="no end-of-document token"):
        load_corpus(config, WordTokenizer(["a"]))
