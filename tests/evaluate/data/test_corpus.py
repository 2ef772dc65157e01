import json
import os
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from pydantic import ValidationError

from parsearch.evaluate.data import DataConfig, load_corpus
from parsearch.evaluate.data.files import Input
from parsearch.evaluate.data.text import TextReader, slice_text, whole_words
from parsearch.evaluate.data.tokenization.tokenizer import WordTokenizer
from parsearch.search_spaces.errors import InputError

SPLITS = ("train", "valid", "test")


def texts(corpus):
    return [corpus.tokenizer.decode(corpus.tokens(split)) for split in SPLITS]


def test_the_default_is_the_language_reference():
    corpus = load_corpus(DataConfig())
    assert (corpus.source, corpus.tokenizer.kind) == ("pydoc", "char")
    assert topics["assert"] in texts(corpus)[0]
    assert json.loads(json.dumps(corpus.describe())) == corpus.describe()


def test_stdlib_holds_the_source_of_a_module(read):
    assert Path(json.__file__).read_bytes().decode() in read("stdlib")


def test_one_file_is_cut_from_the_end(write, load):
    path = write("a.txt", "a" * 700 + "b" * 200 + "c" * 100)
    corpus = load(path, tokenizer="byte", valid_fraction=0.2, test_fraction=0.1)
    assert texts(corpus) == ["a" * 700, "b" * 200, "c" * 100]
    assert isinstance(corpus.tokens("train"), np.memmap)
    assert "valid 70% to 90%" in corpus.notes[0]


@pytest.mark.parametrize("tokenizer", ["byte", "char", "word", "bpe"])
def test_the_splits_make_up_the_whole(write, load, prose, tokenizer):
    corpus = load(write("a.txt", prose * 30), tokenizer=tokenizer)  # More than one block.
    parts = [corpus.tokens(split) for split in SPLITS]
    assert np.array_equal(np.concatenate(parts), corpus.whole())
    assert np.array_equal(corpus.whole(), corpus.tokenizer.encode(prose * 30))


@given(st.lists(st.text("ab \n", max_size=12)), st.integers(1, 20))
def test_chunks_depend_on_the_text_alone(chunks, size):
    text = "".join(chunks)
    pieces = list(whole_words(chunks, size))
    assert pieces == list(whole_words([text], size))
    assert "".join(pieces) == text
    assert all(0 < len(piece) <= size for piece in pieces)


@given(st.lists(st.sampled_from(["a ", "bcd ", "ef\n", "g  "])), st.floats(0, 1), st.floats(0, 1))
def test_cuts_neither_overlap_nor_break_a_word(words, one, other):
    text = "".join(words)
    first, second = sorted(round(share * len(text)) for share in (one, other))
    parts = [
        "".join(slice_text(whole_words([text], 8), start, stop, keep_words=True))
        for start, stop in [(0, first), (first, second), (second, len(text))]
    ]
    assert "".join(parts) == text
    assert [word for part in parts for word in part.split()] == text.split()


@pytest.mark.parametrize(
    "names",
    [
        ("train.txt", "valid.txt", "test.txt"),
        ("Corpus_TRAIN.txt", "corpus.val.txt", "corpus-test2.txt"),
        ("train/a.txt", "dev/a.txt", "test/a.txt"),
        ("train-00000-of-00001", "validation-00000-of-00001", "test-00000-of-00001"),
        ("latest.txt", "dev.txt", "test.txt"),
    ],
)
def test_splits_come_from_names(write, load, tmp_path, names):
    for name, split in zip(names, SPLITS, strict=True):
        write(name, split)
    assert texts(load(tmp_path, tokenizer="byte")) == list(SPLITS)


def test_a_missing_split_is_cut_from_training_and_a_read_me_is_named(write, load, tmp_path):
    write("train.txt", "a" * 95 + "b" * 5)
    write("dev.txt", "c")
    write("README.md", "d")
    corpus = load(tmp_path, tokenizer="byte")
    assert texts(corpus) == ["a" * 95, "c", "b" * 5]
    assert "Left out, as named for no split: README.md." in corpus.notes


def test_chance_names_do_not_push_out_a_library(write, load, tmp_path):
    for name in ["great-train-robbery", "test-of-time", *"abcdefg"]:
        write(f"{name}.txt", f"{name}\n" * 20)
    assert set(texts(load(tmp_path, tokenizer="byte"))[0].split()) > set("abcdefg")


def test_the_test_file_is_opened_only_when_asked_for(write, load, tmp_path, monkeypatch):
    for split in SPLITS:
        write(f"{split}.txt", f"some {split} text\n")
    opened, real = set(), Path.open

    def spy(path, *arguments, **options):
        opened.add(path.name)
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", spy)
    corpus = load(tmp_path, tokenizer="word")
    assert corpus.describe(["train", "valid"])["tokens"] == {"train": 4, "valid": 4}
    assert "test.txt" not in opened
    assert texts(corpus)[2] == "some <unk> text\n"
    assert "test.txt" in opened
    assert "Unknown tokens in test: 1 of 4." in corpus.notes


def test_a_given_tokenizer_needs_no_training_file(write, load, tmp_path):
    write("valid.txt", "a b\n")
    write("test.txt", "b")
    corpus = load_corpus(DataConfig(source=str(tmp_path)), WordTokenizer(["b", "<eos>", "a"]))
    assert corpus.whole().tolist() == [2, 0, 1, 0, 1]
    assert corpus.describe()["tokens"] == {"train": 0, "valid": 3, "test": 2}
    with pytest.raises(InputError, match="no train split"):
        load(tmp_path)


def test_the_source_is_found_from_another_folder(write, load, prose, tmp_path, monkeypatch):
    monkeypatch.chdir(write("here/a.txt", prose).parent)
    corpus = load("a.txt")
    monkeypatch.chdir(tmp_path)
    assert load(corpus.source).fingerprint("valid") == corpus.fingerprint("valid")


def test_a_second_load_reads_no_text(write, load, prose, monkeypatch):
    path = write("a.txt", prose.replace("\n", "\r\n"))
    first = load(path, tokenizer="word").describe()
    monkeypatch.setattr(TextReader, "_chunks", None)
    assert load(path, tokenizer="word").describe() == first


def test_the_hash_of_a_large_file_is_kept_until_it_changes(write, monkeypatch):
    path = write("large.txt", b"a" * 5_000_000)
    later = time.time() + 60
    monkeypatch.setattr(time, "time", lambda: later)
    before = Input("large.txt", path).digest
    with monkeypatch.context() as patch:
        patch.setattr(Input, "open", None)
        assert Input("large.txt", path).digest == before
    write("large.txt", b"a" * 4_999_999 + b"b")
    os.utime(path, (1, 1))
    assert Input("large.txt", path).digest != before


def test_one_edited_byte_or_another_tokenizer_is_noticed(write, load, prose):
    path = write("a.txt", prose)
    seen = [load(path).fingerprint("train"), load(path, tokenizer="byte").fingerprint("train")]
    stat = path.stat()
    write("a.txt", prose.replace("L", "e", 1))
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert len({*seen, load(path).fingerprint("train")}) == 3


@pytest.mark.parametrize("damaged", ["*.bin", "*.json"])
def test_a_damaged_cache_is_rebuilt(write, load, prose, cache, damaged):
    path = write("a.txt", prose)
    before = texts(load(path))
    for file in cache.rglob(damaged):
        file.write_bytes(file.read_bytes()[:20])
    assert texts(load(path)) == before


def test_a_failure_leaves_no_tokens_behind(write, cache):
    path = write("a.txt", "a " * 200_000 + "b")
    with pytest.raises(InputError, match="neither 'b' nor <unk>"):
        load_corpus(DataConfig(source=str(path)), WordTokenizer(["a"])).whole()
    assert not list(cache.rglob("*.bin"))


def test_an_unwritable_cache_names_the_variable(write, monkeypatch):
    monkeypatch.setenv("PARSEARCH_CACHE", str(write("file", "")))
    with pytest.raises(InputError, match="Set PARSEARCH_CACHE"):
        load_corpus(DataConfig())


def test_mistakes_name_their_remedy(write, load, prose, tmp_path):
    path = write("corpus.txt", prose)
    with pytest.raises(InputError, match=r"Did you mean 'corpus\.txt'"):
        load(tmp_path / "corpos.txt")
    for name in ("", "~nobody9/a", "x" * 300 + "/a", f"{path}/a"):
        with pytest.raises(InputError, match="no file or folder"):
            load(name)
    with pytest.raises(InputError, match="Did you mean 'word'"):
        load(path, tokenizer="words")
    with pytest.raises(InputError, match="Did you mean 'valid'"):
        load(path).tokens("val")
    with pytest.raises(InputError, match="test_fraction above 0"):
        load(path, test_fraction=0).tokens("test")
    with pytest.raises(InputError, match="too small to split"):
        load(write("tiny.txt", "abc")).describe()
    assert "data.column is not used" in load(path, column="text").notes[0]


@pytest.mark.parametrize(
    "settings",
    [{"encoding": "base64"}, {"encoding": "utf-9"}, {"valid_fraction": 0.5, "test_fraction": 0.5}],
)
def test_impossible_settings_are_refused(settings):
    with pytest.raises(ValidationError, match=next(iter(settings))):
        DataConfig(**settings)
