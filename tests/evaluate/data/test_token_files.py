"""Token files, written here as nanoGPT's prepare.py and llm.c's data_common.py lay them out."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parsearch import nas
from parsearch.evaluate.data import DataConfig, load_corpus
from parsearch.evaluate.data.token_files import Part, TokenFiles
from parsearch.evaluate.data.tokenization import tokenizer as tokenizers
from parsearch.search_spaces import InputError

IDS = np.random.default_rng(0).integers(300, size=9000)
TEXT = " ".join(f"w{k}" + "\n" * int(k % 7 == 0) for k in np.tile(IDS, 6))


def write(path, ids, dtype="<u2", header=None):
    path.parent.mkdir(exist_ok=True)
    start = np.array([*header, len(ids)] + [0] * 253, "<i4").tobytes() if header else b""
    path.write_bytes(start + np.asarray(ids, dtype).tobytes())
    return path


def llm_c(folder, ids=IDS, dtype="<u2", header=(20240520, 1)):
    names = "web_val_000000.bin", *(f"web_train_00000{k}.bin" for k in (1, 2, 3))
    for name, part in zip(names, np.split(ids, [1000, 3000, 7001]), strict=True):
        write(folder / name, part, dtype, header)
    return folder


def load(path, **settings):
    return load_corpus(DataConfig(source=str(path), **settings))


@pytest.mark.parametrize(
    ("dtype", "header", "scale"),
    [
        ("<u2", (20240520, 1), 1),
        ("<u4", (20240801, 7), 400),
        ("<u2", None, 1),
        ("<u2", None, 200),
        ("<u2", None, 0.01),
        ("<u4", None, 1),
        ("<u4", None, 400),
        ("<i8", None, 400),
    ],
)
def test_ids_are_read_in_place(tmp_path, monkeypatch, dtype, header, scale):
    monkeypatch.setenv("PARSEARCH_CACHE", str(tmp_path / "cache"))
    ids = (IDS * scale).astype(int)
    corpus = load(llm_c(tmp_path / "data", ids, dtype, header), tokenizer="bpe")
    found = [corpus.tokens(split) for split in ("valid", "train", "test")]
    assert list(map(len, found)) == [1000, 7600, 400] and corpus.vocabulary == ids.max() + 1
    assert np.array_equal(np.concatenate(found), ids)
    assert not list(tmp_path.glob("cache/**/*.bin"))


def test_nanogpts_folder_is_its_ids_unless_the_text_is_there(tmp_path):
    write(tmp_path / "train.bin", IDS[:8000]), write(tmp_path / "val.bin", IDS[8000:])
    for name in "prepare.py", "readme.md", "meta.pkl":
        (tmp_path / name).write_text("import os\n" * 500)
    corpus = load(tmp_path)
    assert np.array_equal(corpus.whole(), IDS) and "prepare.py" in " ".join(corpus.notes)
    (tmp_path / "input.txt").write_text(TEXT)
    assert load(tmp_path).tokenizer.kind == "char"
    assert np.array_equal(load(tmp_path / "train.bin").whole(), IDS[:8000])


def test_text_in_a_file_called_bin_stays_text(tmp_path):
    (tmp_path / "train.bin").write_text(TEXT)
    assert load(tmp_path / "train.bin").tokenizer.kind == "char"


def test_the_test_split_stays_unopened(tmp_path):
    (llm_c(tmp_path) / "web_test_0.bin").write_bytes(b"odd")
    corpus = load(tmp_path)
    assert corpus.describe(["train", "valid"])["tokens"] == {"train": 8000, "valid": 1000}
    with pytest.raises(InputError, match=r"web_test_0\.bin is cut short"):
        corpus.tokens("test")


@pytest.mark.parametrize(
    ("damage", "settings", "message"),
    [
        (lambda content: content[:-2], {}, "header promises 9,000 ids"),
        (lambda content: content[1024:-1], {}, "its size is odd"),
        (lambda content: b"\xa6\xd7" + content[2:], {}, "none of token ids"),
        (lambda content: content, {"tokenizer": "byte"}, "id 299 in train.bin.*256 ids"),
    ],
)
def test_bad_files_are_refused(tmp_path, damage, settings, message):
    path = write(tmp_path / "train.bin", IDS, header=(20240520, 1))
    path.write_bytes(damage(path.read_bytes()))
    with pytest.raises(InputError, match=message):
        load(path, **settings).tokens("train")


def test_a_changed_file_changes_the_fingerprint_and_the_ids(tmp_path):
    first = load(write(tmp_path / "train.bin", IDS))
    before = first.fingerprint("train"), first.tokens("train")[0]
    second = load(write(tmp_path / "train.bin", IDS[:0:-1]))
    assert (before[1], second.tokens("train")[0]) == (IDS[0], IDS[-1])
    assert second.fingerprint("train") != before[0]


@pytest.fixture(scope="module")
def joined(tmp_path_factory):
    path = str(write(tmp_path_factory.mktemp("ids") / "ids.bin", IDS))
    spans = (0, 5), (20, 0), (40, 1), (7, 9)
    expected = np.concatenate([IDS[start : start + length] for start, length in spans])
    return TokenFiles([Part(path, "<u2", 2 * start, length) for start, length in spans]), expected


@given(st.slices(15), st.slices(15), st.lists(st.integers(-15, 14)))
def test_they_are_indexed_as_one_array(joined, first, second, places):
    found, expected = joined
    assert np.array_equal(found[first][second], expected[first][second])
    index = np.array([places, places], int)
    assert np.array_equal(found[index], expected[index])
    assert list(found) == list(expected)


@pytest.mark.parametrize("task", ["lm", pytest.param("mlm", marks=pytest.mark.slow)])
def test_a_training_is_that_on_the_same_ids_from_text(tmp_path, task):
    (tmp_path / "train.txt").write_text(TEXT[:20_000])
    settings = {"task": task, "data.source": str(tmp_path / "train.txt"), "train.steps": 5}
    expected = nas.train("sf", "smoke", settings, out=tmp_path / "text")
    corpus = load(tmp_path / "train.txt")
    for k, ids in enumerate(np.array_split(corpus.tokens("train"), 3)):
        write(tmp_path / "ids" / f"train_{k}.bin", ids)
    write(tmp_path / "ids" / "val.bin", corpus.tokens("valid"))
    settings["data"] = {"source": str(tmp_path / "ids"), "tokenizer": str(tmp_path / "text")}
    found = nas.train("sf", "smoke", settings | {"data.test_fraction": 0}, out=tmp_path / "run")
    assert (
        found["loss"] == expected["loss"] == nas.evaluate(tmp_path / "run", split="valid")["loss"]
    )
    assert found.get("recall") == expected.get("recall")


@pytest.mark.slow
@pytest.mark.usefixtures("empty_pictures")
def test_workers_and_every_command_take_them(tmp_path):
    given = {"data.source": str(llm_c(tmp_path / "data")), "search.cost": "flops"}
    given |= {"search.finish": 1, "search.race.entrants": 2}
    alone, shared = (
        nas.search("smoke", given | {"workers": count}, out=tmp_path / str(count))
        for count in (1, 2)
    )
    assert alone["race"] == shared["race"]
    nas.train("sf", tmp_path / "1", out=tmp_path / "run")
    assert nas.evaluate(tmp_path / "run", split="test")["tokens"] == 399
    assert len(nas.generate(tmp_path / "run", "5 7", tokens=3)["text"].split()) == 5
    assert nas.analyze(tmp_path / "run")


@pytest.mark.parametrize("name", ["train.bin", "book.txt"])
def test_held_out_splits_of_a_large_corpus_are_capped(tmp_path, name):
    path = write(tmp_path / name, IDS) if name == "train.bin" else tmp_path / name
    if name == "book.txt":
        path.write_text(TEXT[:9000])
    for most, held_out in (100, 100), (1000, 450), (None, 450):
        report = load(path, max_held_out=most).describe()
        assert list(report["tokens"].values()) == [9000 - 2 * held_out, held_out, held_out]
        assert f"test {100 - held_out / 90:g}% to 100%" in " ".join(report["notes"])


def test_bpe_is_learned_from_all_over_a_large_text(tmp_path):
    (tmp_path / "book.txt").write_text(
        "".join(f" {word}" * 100_000 for word in ("abc", "de", "xyz"))
    )
    tokenizer = load(tmp_path / "book.txt", tokenizer="bpe", bpe_sample=300_000).tokenizer
    assert len(tokenizer.encode(" abc de xyz")) == 3
    tokenizer = load(tmp_path / "book.txt", tokenizer="bpe", bpe_sample=1000).tokenizer
    assert len(tokenizer.encode(" abc de xyz")) == 8


def test_chunks_keep_their_order_on_many_threads_and_few_are_read_ahead(monkeypatch):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 3)
    chunks = iter(range(100))
    results = tokenizers.on_all_cores(np.array, chunks)
    assert next(results) == 0 and next(chunks) == 7
    assert list(results) == [*range(1, 7), *range(8, 100)]
