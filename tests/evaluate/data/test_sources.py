"""What a folder's files count as: text or not, and of which split."""

import io
import json
import tarfile
import zipfile
from pathlib import Path

import numpy as np
import pytest

from parsearch.evaluate.data.files import zstd
from parsearch.evaluate.data.text import TextReader
from parsearch.evaluate.runtime.ownership import claim
from parsearch.evaluate.runtime.progress import show_progress
from parsearch.nas.cli.output import remarks
from parsearch.search_spaces import InputError

PACKAGE = {"name": "site", "version": "1.0.0", "description": "The pages of our little site"}
NOISE = np.random.default_rng(0).bytes(50_000)


def tar(files, mode="w"):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode=mode) as archive:
        for name, text in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(text)
            archive.addfile(info, io.BytesIO(text.encode()))
    return packed.getvalue()


@pytest.mark.parametrize(
    ("ending", "pack"),
    [
        ("tar", tar),
        ("tar.gz", lambda files: tar(files, "w:gz")),
        ("tgz", lambda files: tar(files, "w:gz")),
        ("tar.xz", lambda files: tar(files, "w:xz")),
        ("tar.zst", lambda files: zstd.compress(tar(files))),
    ],
)
def test_a_tar_is_read_like_a_folder(write, load, read, prose, tmp_path, ending, pack):
    prose = prose.encode("ascii", "ignore").decode()
    files = {"./b.txt": prose, "./a.jsonl": '{"text": "first"}', "./dev/c.txt": "held out\n"}
    for name, text in files.items():
        write(f"folder/{name}", text)
    packed = pack(files | {"./._b.txt": "\0", "./x.dat": "\0" * 9})
    found, expected = load(write(f"test.{ending}", packed)), load(tmp_path / "folder")
    assert found.describe()["fingerprints"] == expected.describe()["fingerprints"]
    write(f"folder/same.{ending}", packed)
    assert read(tmp_path / "folder") == f"first\n{prose}held out\n"
    with pytest.raises(InputError, match="is damaged"):
        read(write(f"cut.{ending}", packed[: len(packed) // 3]))


def test_zstandard_reads_every_frame_and_notices_a_cut(write, read, prose):
    packed = zstd.compress(prose.encode())
    assert read(write("a.txt.zst", packed * 2)) == prose * 2
    assert read(write("a.jsonl.zst", zstd.compress(b'{"text": "hi"}'))) == "hi\n"
    with pytest.raises(InputError, match="is damaged"):
        read(write("cut.txt.zst", packed + packed[:-9]))


@pytest.mark.parametrize("tokenizer", ["byte", "char"])
@pytest.mark.parametrize("encoding", [None, "utf-8", "latin-1", "utf-16-le"])
@pytest.mark.parametrize("size", [65, 50257])
def test_token_ids_are_never_text(write, load, tokenizer, encoding, size):
    ids = np.random.default_rng(0).integers(size, size=9000).astype("<u2")
    with pytest.raises(InputError, match="names like nanoGPT's") as caught:
        load(write("ids.bin", ids.tobytes()), tokenizer=tokenizer, encoding=encoding).whole()
    assert "data.encoding" not in str(caught.value)


def test_a_named_encoding_excuses_a_stray_zero(write, read, prose):
    assert read(write("a.log", "\0" + prose), encoding="utf-8") == "\0" + prose


OTHER_FILES = {
    "package.json": json.dumps(PACKAGE, indent=2),
    "composer.json": json.dumps(PACKAGE),
    "package-lock.json": json.dumps({"name": "site", "packages": dict.fromkeys(range(9999), 1)}),
    "tsconfig.json": '{\n  // a comment\n  "strict": true\n}',
    "labels.json": '["cat", "dog"]',
    "results.csv": "step,loss\n" + "1,2.5\n" * 9000,
    "letter.docx": NOISE,
    "photo.webp": NOISE,
    "weights.unknown": NOISE,
    "val.bin": NOISE,
    "test.bin": NOISE,
}


@pytest.mark.parametrize("name", OTHER_FILES)
def test_a_file_that_is_not_text_is_left_out_of_a_folder(write, load, prose, tmp_path, name):
    expected = load(write("book.txt", prose)).describe()["fingerprints"]
    write(name, OTHER_FILES[name])
    found = load(tmp_path).describe()
    assert found["fingerprints"] == expected
    assert any(note.startswith("Left out") and name in note for note in found["notes"])


def test_a_binary_among_the_test_files_is_left_out_when_they_are_read(write, load, prose, tmp_path):
    write("train/a.txt", prose * 9)
    write("test/a.txt", "held out")
    write("test/index.db", NOISE[:999])
    corpus = load(tmp_path, tokenizer="byte")
    assert corpus.tokens("test").tobytes() == b"held out"
    assert "Left out, as not text: test/index.db." in corpus.notes


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("all.json", '[{"text": "a"} ' + "x" * 50_000, "not valid JSON"),
        ("all.json", json.dumps({"data": [{"text": "some words of prose"}] * 999}), "data.column"),
        ("all.parquet", NOISE, "not a readable Parquet"),
        ("part-2.jsonl", '{"text": ', "not valid JSON"),
        ("valid.csv", "a,b\n1,2\n", "data.column"),
        ("book.txt", NOISE, "binary"),
    ],
    ids=range(6),
)
def test_a_damaged_part_of_the_corpus_is_refused(
    write, load, prose, tmp_path, name, content, message
):
    write("part-1.jsonl", json.dumps({"text": prose}))
    write(name, content)
    with pytest.raises(InputError, match=message):
        load(tmp_path).describe()


def test_a_json_file_for_each_document_is_a_corpus(write, read, tmp_path):
    for n in range(3):
        write(f"{n}.json", json.dumps({"story": f"The tale of number {n}"}, indent=n or None))
    assert read(tmp_path) == "".join(f"The tale of number {n}\n" for n in range(3))


@pytest.mark.parametrize("out", [".", "runs/first"])
def test_what_a_run_wrote_is_no_text(write, load, prose, tmp_path, out):
    write("book.txt", prose)
    before = load(tmp_path).describe()["fingerprints"]
    (tmp_path / out).mkdir(parents=True, exist_ok=True)
    for name in "config.yaml", "metrics.jsonl", "report.html":
        claim(tmp_path / out, name).write_text("what the run wrote")
    assert load(tmp_path).describe()["fingerprints"] == before


@pytest.mark.parametrize(
    "sizes",
    [
        {"a": 50, "b": 50, "c": 50, "marathon training": 1, "driving test": 1},
        {"notes": 10, "driving test": 20},
        {"marathon training": 10, "dev diary": 20},
        {"train": 1, "valid": 10, "test": 10},
        {"train": 2, "test": 4, "rest": 4},
        {"ptb.train": 5, "ptb.valid": 1, "novel": 50},
    ],
)
def test_names_may_not_keep_most_text_from_training(write, load, read, tmp_path, sizes):
    for name, size in sizes.items():
        write(f"{name}.txt", "a line\n" * 10 * size)
    with pytest.raises(InputError, match=r"data\.splits=cut.*data\.splits=names"):
        load(tmp_path)
    total = 70 * sum(sizes.values())
    assert len(load(tmp_path, splits="cut").tokens("train")) == round(0.9 * total)
    assert len(load(tmp_path, splits="names").tokens("train")) < total / 2


def test_sizes_are_those_of_the_text(write, load, prose, tmp_path):
    write("train.txt.zst", zstd.compress(prose.encode() * 9))
    write("valid.txt", prose)
    write("README.md", prose * 30)
    assert len(load(tmp_path, test_fraction=0).tokens("train")) == 9 * len(prose)


def test_the_data_is_described_before_any_work_and_once(write, load, tmp_path, monkeypatch, capsys):
    rows = json.dumps({"id": "a1", "body": "\x1b[2J Is the ferry late?"}) + "\n"
    for name in "train.jsonl", "dev.jsonl", "test.jsonl":
        write(name, rows * 30)
    opened, real = set(), Path.open

    def spy(path, *arguments, **options):
        opened.add(path.name)
        return real(path, *arguments, **options)

    monkeypatch.setattr(Path, "open", spy)
    with monkeypatch.context() as patch, show_progress(), pytest.raises(TypeError):
        patch.setattr(TextReader, "read", None)
        load(tmp_path)
    before = capsys.readouterr().err
    for part in f"Reading {tmp_path}.", "dev.jsonl (valid)", "column 'body'", r"\x1b[2J Is the":
        assert part in before
    for _ in "cold", "warm":
        with show_progress() as shown:
            remarks({"data": load(tmp_path).describe(["train", "valid"])}, shown)
        assert capsys.readouterr() == ("", before)
    assert "test.jsonl" not in opened
    load(tmp_path).describe()
    assert capsys.readouterr() == ("", "")


def test_the_default_text_is_named(load, capsys):
    with show_progress():
        load("pydoc")
    assert "Python's manual" in capsys.readouterr().err


def test_a_zip_of_one_binary_file_is_refused(load, tmp_path):
    with zipfile.ZipFile(tmp_path / "a.zip", "w") as archive:
        archive.writestr("a.dat", NOISE)
    with pytest.raises(InputError, match="is a binary file"):
        load(tmp_path / "a.zip")
