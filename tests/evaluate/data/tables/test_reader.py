import io
import json
import sys

import pandas as pd
import pytest
from hypothesis import HealthCheck, assume, given, settings
from hypothesis import strategies as st

from parsearch.evaluate.data import decoding
from parsearch.evaluate.data.files import Input
from parsearch.evaluate.data.notes import Notes
from parsearch.evaluate.data.tables import json_rows
from parsearch.evaluate.data.tables.reader import open_table
from parsearch.search_spaces.errors import InputError

ROWS = ["The café opens at nine, not ten.", 'She said "no"; he left | twice.', "Two\nlines"]
TEXT = "".join(f"{row}\n" for row in ROWS)
TABLE = pd.DataFrame({"id": [1, 2, 3], "text": ROWS, "kind": ["review", "body", "text"]})
CSV = TABLE.to_csv(index=False, lineterminator="\n")
cells = st.text("ab é,;\t|\"'\n", min_size=1, max_size=20).filter(str.strip)


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.lists(cells, min_size=1, max_size=6), st.sampled_from(",;\t|"), st.booleans())
def test_what_pandas_writes_is_read_back(write, read, rows, separator, index):
    content = pd.DataFrame({"text": rows, "n": 1}).to_csv(sep=separator, index=index)
    # A TSV whose quoted cells span lines can, by chance, be a whole table without quoting too.
    tabs = {line.count("\t") for line in content.splitlines() if line.strip()}
    assume(separator != "\t" or len(tabs) > 1 or "\t" not in "".join(rows))
    expected = "".join(row if row.endswith("\n") else row + "\n" for row in rows)
    assert read(write("a.csv", content)) == expected


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", CSV),
        ("a.CSV", CSV.replace("id,text", "ID, Text ")),
        ("excel.csv", CSV.replace("\n", "\r\n").encode("utf-8-sig")),
        ("unicode.tsv", TABLE.to_csv(sep="\t").encode("utf-16")),
        ("hint.csv", "sep=;\n" + TABLE.to_csv(sep=";", index=False)),
        ("titled.csv", "Exported on Monday, by Ann,\n,,\n" + CSV + ",,\n\n"),
        ("one.csv", TABLE[["text"]].to_csv(index=False)),
        ("prose.csv", "My export,,\n" + CSV.replace("id,text", "id,utterance")),
        ("a.jsonl", TABLE.to_json(orient="records", lines=True)),
        (
            "a.json",
            "\n\n".join(map(json.dumps, [{"Text": ROWS[0]}, {"text": "\n".join(ROWS[1:])}])),
        ),
        ("crlf.jsonl", json.dumps({"id": "a", "story": TEXT.replace("\n", "\r\n")})),
        ("grouped.csv", "Details,,Tags\n" + CSV.replace("id,text", "id,review")),
        ("array.json", TABLE.to_json(orient="records")),
        ("array.jsonl", TABLE.to_json(orient="records", indent=2)),
        ("joined.csv", CSV.replace("\n2,", "\nid,text,kind\n2,")),
        ("a.parquet", TABLE.to_parquet()),
    ],
    ids=lambda value: value if isinstance(value, str) and len(value) < 15 else "",
)
def test_every_form_gives_the_same_text(write, read, name, content):
    assert read(write(name, content)) == TEXT


def test_a_table_gives_the_same_splits_as_plain_text(write, load, prose):
    table = write("a.csv", pd.DataFrame({"text": prose.splitlines()}).to_csv())
    plain = write("a.txt", prose)
    assert load(table).describe()["fingerprints"] == load(plain).describe()["fingerprints"]


def test_unquoted_files_keep_their_quotes_and_commas(write, read):
    assert read(write("a.tsv", 'n\ttext\n1\t"Open\n2\t"Shut," he said\n')) == (
        '"Open\n"Shut," he said\n'
    )
    assert read(write("a.csv", "text\none, two\nthree, four\n")) == "one, two\nthree, four\n"


def test_what_is_left_out_or_repaired_is_noted(write, load, prose):
    rows = [{"text": prose}, {"text": None}, {"text": " "}, {"text": "half \ud83d"}]
    notes = load(write("a.jsonl", "\n".join(map(json.dumps, rows)))).describe()["notes"]
    assert "Rows without text left out: a.jsonl (2)." in notes
    assert "Halves of surrogate pairs read as U+FFFD: a.jsonl." in notes


@pytest.mark.parametrize("suffix", ["csv", "jsonl", "parquet"])
def test_a_column_that_is_not_obvious_must_be_named(write, read, suffix):
    table, file = pd.DataFrame({"question": ROWS[:1], "answer": ROWS[1:2]}), io.BytesIO()
    if suffix == "jsonl":
        table.to_json(file, orient="records", lines=True)
    else:
        getattr(table, f"to_{suffix}")(file, index=False)
    path = write(f"a.{suffix}", file.getvalue())
    assert read(path, column="ANSWER") == ROWS[1] + "\n"
    with pytest.raises(InputError, match=r"'question', 'answer'\. Name one with data\.column"):
        read(path)
    with pytest.raises(InputError, match="Did you mean 'answer'"):
        read(path, column="answr")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", "id,text\n1,one\n2,two, three\n", "Line 3 of a.csv has 3 cells"),
        ("a.csv", 'id,text\n1,one\n2,"open\n3,three\n', "starts on line 3"),
        ("a.csv", "1,this is the first row\n2,this is the second row\n", "no header row"),
        ("a.csv", "id,text\n", "is empty"),
        ("a.csv", "\n,,\n", "is empty"),
        ("a.jsonl", '{"text": "a"}\n{"text": ', "Line 2 of a.jsonl is not valid JSON"),
        ("a.jsonl", "[" * 100_000, "not valid JSON"),
        ("a.jsonl", '["a"]', "not a JSON object"),
        ("a.jsonl", '{"text": "a"}\n{"id": 2}', "Line 2 of a.jsonl has no 'text'"),
        ("a.jsonl", '{"text": "a"}\n{"text": [1]}', r"Line 2 of a.jsonl holds \[1\]"),
        ("a.parquet", "not parquet", "not a readable Parquet file"),
    ],
    ids=lambda value: value[:20],
)
def test_a_broken_table_names_the_place(write, read, name, content, message):
    with pytest.raises(InputError, match=message):
        read(write(name, content))


def test_a_long_cell_is_read_and_an_endless_line_refused(write, read, monkeypatch):
    assert len(read(write("a.csv", "id,text\n1," + "a" * 300_000))) == 300_001
    monkeypatch.setattr(decoding, "LONGEST_ROW", 100)
    with pytest.raises(InputError, match="more than 100 characters"):
        read(write("a.jsonl", json.dumps({"text": "a" * 100})))


def test_parquet_names_its_extra(write, read, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    with pytest.raises(InputError, match=r"parsearch\[parquet\]"):
        read(write("a.parquet", "anything"))


def test_glue_tables_keep_every_row(reference, read):
    assert read(reference("data/MRPC"), column="#2 String").count("\n") == 3668 + 408
    assert read(reference("data/SST-2/dev.tsv")).count("\n") == 872


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.text('a"\\é\n]},😀', max_size=30),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.just("k"), inner),
    max_leaves=5,
)


@settings(
    max_examples=60, derandomize=True, suppress_health_check=[HealthCheck.function_scoped_fixture]
)
@given(st.lists(values, max_size=6), st.sampled_from([None, 2]), st.integers(1, 40), st.data())
def test_an_array_streams_as_json_reads_it(write, monkeypatch, items, indent, block, data):
    def rows(text):
        table = open_table(Input("a.json", write("a.json", text)), None, None, Notes())
        return [cells for _, cells in table.rows()]

    monkeypatch.setattr(json_rows, "BLOCK", block)
    text = json.dumps([{"x": item} for item in items], indent=indent)
    assert rows(text) == json.loads(text)
    with pytest.raises(InputError, match="not valid JSON"):
        rows(text[: data.draw(st.integers(1, len(text) - 1))])


def test_an_array_may_hold_all_that_python_writes(write, read):
    rows = [{"id": 2**64, "score": float("nan"), "text": "cut \ud83dé"}]
    assert read(write("a.json", json.dumps(rows * 2))) == "cut \ufffdé\n" * 2


def test_a_workbook_is_read_like_its_csv(write, load, read, tmp_path):
    with pd.ExcelWriter(path := tmp_path / "a.xlsx") as book:
        pd.DataFrame(["Made by Ann"]).to_excel(book, sheet_name="Cover")
        TABLE.to_excel(book, sheet_name="Rows", startrow=2, startcol=1, index=False)
        book.sheets["Rows"]["A1"] = "Exported on Monday, by Ann"
        TABLE.to_excel(book, sheet_name="Old")
    assert read(path) == TEXT
    assert any("'Old' of a.xlsx" in note for note in load(path).describe(["train"])["notes"])
    with pytest.raises(InputError, match="not a readable Excel workbook"):
        read(write("b.xlsx", CSV))
