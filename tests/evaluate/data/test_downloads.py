"""Published corpora: the real files where a copy is at hand, and local stand-ins for downloads."""

import json
import shutil
import sys
import zipfile

import datasets
import pytest

from parsearch.evaluate.data import downloads
from parsearch.search_spaces.errors import InputError


@pytest.fixture
def hub(tmp_path, cache, monkeypatch):
    """The real `datasets` library, kept off the network, on a data set in a local folder."""
    monkeypatch.setattr("datasets.config.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    monkeypatch.setattr("datasets.config.HF_DATASETS_CACHE", tmp_path / "datasets")

    def create(config, **splits):
        folder = tmp_path / "repository"
        folder.mkdir()
        for split, rows in splits.items():
            datasets.Dataset.from_dict({"text": rows}).to_parquet(folder / f"{split}.parquet")
        files = [{"split": split, "path": f"{split}.parquet"} for split in splits]
        card = json.dumps([{"config_name": config, "data_files": files}])
        (folder / "README.md").write_text(f"---\nconfigs: {card}\n---\n")
        return folder

    return create


def test_wikitext_2_has_its_published_counts(reference, load):
    description = load(reference("data/wikitext-2")).describe()
    assert description["tokens"] == {"train": 2_088_628, "valid": 217_646, "test": 245_569}
    assert description["vocabulary"] == 33_278


@pytest.mark.parametrize(
    ("folder", "tokenizer", "vocabulary", "total"),
    [
        ("tinyshakespeare", "char", 65 + 1, 1_115_394),
        ("enwik8-prefix", "byte", 256, 4_000_000),
        ("text8-prefix", "char", 27 + 1, 3_010_294),
    ],
)
def test_character_corpora_lose_nothing(reference, load, folder, tokenizer, vocabulary, total):
    description = load(reference(f"data/{folder}")).describe()
    assert (description["tokenizer"], description["vocabulary"]) == (tokenizer, vocabulary)
    assert sum(description["tokens"].values()) == total


@pytest.mark.parametrize(
    ("pattern", "title", "text"),
    [
        ("wiki.{}.tokens", "WikiText", "A N\n"),
        ("wikitext-103/{}.txt", "WikiText", "A N\n"),
        ("wiki.{}.raw", "raw WikiText", " A N \n"),
        ("simple-examples/data/ptb.{}.txt", "Penn Treebank", "a n\n"),
        ("enwik8/{}.txt.raw", "enwik8", " A N \n"),
    ],
)
def test_layouts_are_recognised(write, load, tmp_path, pattern, title, text):
    for split in ("train", "valid", "test"):
        write(pattern.format(split), " A N \n")
        write(f"ptb.char.{split}.txt", "other")
    corpus = load(tmp_path)
    assert corpus.notes[0] == f"Recognised as {title}."
    assert corpus.tokenizer.decode(corpus.tokens("valid")) == text


def test_two_corpora_in_one_folder_are_refused(write, load, tmp_path):
    write("small/wiki.train.tokens", "a")
    write("large/wiki.train.tokens", "b")
    with pytest.raises(InputError, match="two WikiText corpora"):
        load(tmp_path)


def test_an_archive_beside_its_content_counts_once(write, read, tmp_path):
    with zipfile.ZipFile(tmp_path / "text8.zip", "w") as archive:
        archive.write(write("text8", "one two"), "text8")
    assert read(tmp_path) == "one two"


def test_wikitext_by_name_keeps_blank_lines(hub, load, monkeypatch):
    rows = ["", " = Title = \n", "", " a <unk> b \n"]
    folder = hub("wikitext-2-v1", train=rows, validation=rows[:2], test=rows[2:])
    monkeypatch.setattr(downloads, "WIKITEXT", str(folder))
    description = load("wikitext-2").describe()
    assert description["tokens"] == {"train": 10, "valid": 5, "test": 5}
    assert description["source"] == "wikitext-2"
    shutil.rmtree(folder)
    assert load("wikitext-2").describe() == description


def test_any_data_set_by_name(hub, load):
    folder = hub("en", train=["a b"] * 20, validation=["b a"], unsupervised=["c"])
    corpus = load(f"hf:{folder}:en", tokenizer="word")
    assert corpus.tokenizer.decode(corpus.tokens("valid")) == "b a\n"
    assert "Left out, as named for no split: unsupervised.parquet." in corpus.notes
    with pytest.raises(InputError, match=r"Cannot fetch .*'de' not found.*'en'"):
        load(f"hf:{folder}:de")


def test_enwik8_by_name(write, load, tmp_path, cache, monkeypatch):
    monkeypatch.setattr(downloads, "MAHONEY", tmp_path.as_uri())
    write("enwik8.zip", "an error page")
    with pytest.raises(InputError, match=r"put enwik8 or enwik8\.zip"):
        load("enwik8")
    assert not list((cache / "downloads").iterdir())
    with zipfile.ZipFile(tmp_path / "enwik8.zip", "w") as archive:
        archive.writestr("enwik8", "<page>é\r\n" * 100)
    assert load("enwik8").describe()["tokens"] == {"train": 900, "valid": 50, "test": 50}


def test_offline_the_error_says_which_files_to_put_where(hub, load, cache):
    folder = cache / "downloads" / "wikitext-103"
    with pytest.raises(InputError) as caught:
        load("wikitext-103")
    assert f"wiki.valid.tokens, wiki.test.tokens into {folder}" in str(caught.value)
    folder.mkdir()
    for split in ("train", "valid", "test"):
        (folder / f"wiki.{split}.tokens").write_text("a b\n")
    assert load("wikitext-103").describe()["tokens"]["test"] == 3


def test_a_data_set_names_its_extra(load, cache, monkeypatch):
    monkeypatch.setitem(sys.modules, "datasets", None)
    with pytest.raises(InputError, match=r"parsearch\[hub\]"):
        load("hf:someone/something")
