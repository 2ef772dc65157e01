import csv
import io
import json

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parsearch.evaluate.config import FinetuneConfig
from parsearch.evaluate.data import DataConfig
from parsearch.evaluate.runtime.progress import show_progress
from parsearch.evaluate.tasks.registry import TASKS
from parsearch.search_spaces import InputError

ROWS = [('A "fine" film, all in all', "good"), ("Très dull;\nslow", "bad"), ("=1+1", "good")]


def reader(path, task="classify", column=None, **settings):
    return TASKS[task].reader(
        DataConfig(source=str(path), column=column), FinetuneConfig(**settings)
    )


@pytest.fixture
def read(tmp_path):
    def run(name, content, *given, **named):
        (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        return reader(tmp_path / name, *given, **named).split("all").splits["all"]

    return run


def sheet(rows, **dialect):
    csv.writer(text := io.StringIO(), **dialect).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(
    ("folder", "task", "counts"),
    [
        ("SST-2", "classify", (67349, 872)),
        ("MRPC", "classify", (3668, 408)),
        ("squad", "span", (11877, 10570)),
    ],
)
@pytest.mark.slow
def test_every_published_row_is_read(reference, folder, task, counts):
    dataset = reader(reference(f"data/{folder}"), task).dataset()
    assert tuple(map(len, dataset.splits.values())) == counts
    if folder == "MRPC":
        assert sum(example.label == "1" for example in dataset.splits["valid"]) == 279
        assert dataset.splits["valid"][0].texts[1].startswith('"The foodservice')


def test_squad_2_has_questions_without_an_answer(reference):
    [found] = (
        reader(reference("data/squad/dev-v2.0-half.json"), "span").split("all").splits.values()
    )
    assert len(found) == 6078 and 0.45 < sum(not q.answers for q in found) / 6078 < 0.55
    assert all(q.context.startswith(q.answers[0], q.start) for q in found if q.answers)


RECORDS = [{"Review": text, "Verdict": label} for text, label in ROWS]


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.csv", sheet([("text", "label"), *ROWS])),
        (
            "a.csv",
            "\ufeffExport of May\r\n\r\n"
            + sheet([(" Text", "Label "), *ROWS, ("", "")], delimiter=";"),
        ),
        ("a.tsv", sheet([("review", "verdict"), *ROWS], delimiter="\t").encode("utf-16")),
        ("a.csv", pd.DataFrame(RECORDS).to_csv()),
        ("a.jsonl", "\n\n".join(map(json.dumps, RECORDS))),
        ("a.json", "\n".join(map(json.dumps, RECORDS))),
        ("a.json", json.dumps(RECORDS, indent=2)),
        ("a.parquet", pd.DataFrame(RECORDS).to_parquet()),
    ],
    ids=range(8),
)
def test_a_table_reads_alike_however_it_is_saved(read, name, content):
    assert [(*example.texts, example.label) for example in read(name, content)] == ROWS


@pytest.mark.parametrize(
    ("header", "row", "texts", "label"),
    [
        (None, "gj04|0|*|The cat sat it.", ("The cat sat it.",), "0"),
        (
            "index|genre|sentence1|sentence2|score",
            '0|news|"A b|C d"|2.500',
            ('"A b', 'C d"'),
            "2.500",
        ),
        (
            "id|qid1|qid2|question1|question2|is_duplicate",
            "7|1|2|Why?|How?|1",
            ("Why?", "How?"),
            "1",
        ),
        (
            "index|question|sentence|label",
            "0|Why?|Because.|entailment",
            ("Why?", "Because."),
            "entailment",
        ),
        ("index|sentence1|sentence2|label1|gold_label", "0|A|B|x|neutral", ("A", "B"), "neutral"),
    ],
)
def test_glues_layouts(read, header, row, texts, label):
    lines = "\n".join(filter(None, [header, row, row])).replace("|", "\t")
    assert [(e.texts, e.label) for e in read("dev.tsv", lines)] == [(texts, label)] * 2


@settings(max_examples=40)
@given(st.lists(st.text('ab ,;"\t\né', max_size=12).map("x{}y".format), min_size=1, max_size=5))
def test_any_quoted_text_comes_back(tmp_path_factory, texts):
    path = tmp_path_factory.mktemp("table") / "a.csv"
    path.write_text(sheet([("text", "label"), *((text, "yes") for text in texts)]), "utf-8")
    assert [example.texts[0] for example in reader(path).split("all").splits["all"]] == texts


def test_one_label_has_one_spelling_and_rows_without_one_are_counted(tmp_path):
    labels = [1, 1.0, "1 ", None, ""]
    (path := tmp_path / "a.jsonl").write_text(
        "".join(json.dumps({"text": "x", "label": v}) + "\n" for v in labels)
    )
    dataset = reader(path).split("all")
    assert [example.label for example in dataset.splits["all"]] == ["1", "1", "1"]
    assert "Rows without text or label left out: a.jsonl (2)." in dataset.notes


def test_named_columns(read):
    found = read("a.csv", "a,b,c,d\nw,x,y,z\n", column="B", pair_column="a", label_column="d")
    assert (found[0].texts, found[0].label) == (("x", "w"), "z")


def test_a_cut_keeps_repeated_texts_on_one_side(tmp_path):
    rows = [(f"text {k % 50}", k // 100) for k in range(200)]
    (tmp_path / "all.csv").write_text(sheet([("text", "label"), *rows]))
    train, valid = reader(tmp_path / "all.csv").dataset().splits.values()
    assert (len(train), len(valid)) == (188, 12)
    assert not {e.texts for e in train} & {e.texts for e in valid}


def test_a_glue_folders_other_files_are_left_out(tmp_path):
    (tmp_path / "original").mkdir()
    for name in "train.tsv", "dev.tsv", "dev_ids.tsv", "msr_train.txt", "original/all_train.tsv":
        (tmp_path / name).write_text("sentence\tlabel\ngood\t1\nbad\t0\n")
    (tmp_path / "test.tsv").write_text("index\tsentence\n5\tfine\n")
    assert reader(tmp_path).dataset().read == {"train": 2, "valid": 2}
    assert reader(tmp_path).split("test", labelled=False).splits["test"] == [("5", ("fine",), None)]


ASKED = {"id": "7", "question": "Who?", "context": "Al saw Al."}


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.jsonl", json.dumps(ASKED | {"answers": {"text": ["Al"], "answer_start": [7]}})),
        (
            "a.json",
            json.dumps({"data": [ASKED | {"answers": [{"text": "Al", "answer_start": 6}]}]}),
        ),
        ("a.csv", "id,question,context,answer,answer_start\n7,Who?,Al saw Al.,Al,7\n"),
    ],
)
def test_questions_in_a_table(read, name, content):
    assert read(name, content, "span") == [(*ASKED.values(), ("Al",), 7)]


@pytest.mark.parametrize(
    ("name", "content", "task", "message"),
    [
        ("a.txt", "x", "classify", "is no table"),
        ("a.csv", "", "classify", "holds no labelled examples"),
        ("a.csv", "text,a,b\nx,1,2\n", "classify", "finetune.label_column"),
        ("a.csv", "a,b,label\nx,y,2\n", "classify", "data.column=a,b"),
        ("a.csv", "text,label,Label\nx,1,2\n", "classify", "several columns named 'label'"),
        ("a.jsonl", '{"text": "x", "label": [1, 2]}', "classify", "Line 1 of a.jsonl holds"),
        ("a.json", '{"data": [', "span", "not valid JSON"),
        ("a.json", '{"data": [{"paragraphs": [3]}]}', "span", "not in SQuAD's format"),
        ("a.json", json.dumps(ASKED), "span", "needs an 'answer'"),
        ("a.json", json.dumps(ASKED | {"answer": "Bo"}), "span", "does not occur"),
        ("a.json", json.dumps(ASKED | {"answers": [{"txt": "Al"}]}), "span", "with a 'text'"),
        ("a.json", json.dumps(ASKED | {"answer": "Al", "answer_start": 1e999}), "span", "a number"),
        ("a.csv", "text,label\nx,1\n", "span", "has no 'question'"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, name, content, task, message):
    with pytest.raises(InputError, match=message):
        read(name, content, task)


def test_squad_as_hugging_face_saves_it_to_csv(tmp_path):
    context = 'Al\'s "friend" saw [1] Al.'
    answers = [['Al\'s "friend"', "Al"], [], ["[1]"]]
    rows = [
        ASKED | {"context": context, "answers": {"text": texts, "answer_start": [0] * len(texts)}}
        for texts in answers
    ]
    datasets.Dataset.from_list(rows).to_csv(tmp_path / "a.csv")
    found = reader(tmp_path / "a.csv", "span").split("all").splits["all"]
    assert [list(question.answers) for question in found] == answers


def labelled(folder, unlabelled=None, **splits):
    for split, labels in splits.items():
        rows = [(f"text {k} of {split}", label) for k, label in enumerate(labels.split())]
        (folder / f"{split}.csv").write_text(sheet([("text", "label"), *rows]))
    data = DataConfig(source=str(folder), unlabelled=unlabelled)
    return TASKS["classify"].reader(data, FinetuneConfig())


@pytest.mark.parametrize(
    ("labels", "kept", "warns"),
    [
        ("0 1 2 -1", "0 1 2", False),
        ("0 1 2 \N{MINUS SIGN}1", "0 1 2", False),
        ("0.5 4.2 -1.0", "0.5 4.2", False),
        ("0 1 -100", "0 1", False),
        ("neutral entailment - -1", "neutral entailment", False),
        ("yes no NA N/A NaN null ?", "yes no", False),
        ("0 1 None", "0 1", False),
        ("-1 1", "-1 1", False),
        ("-2 -1 0 1 2", "-2 -1 0 1 2", False),
        ("+ -", "+ -", False),
        ("-1 0 1", "-1 0 1", True),
        ("racism sexism none", "racism sexism none", True),
        ("EU NA APAC", "EU NA APAC", True),
    ],
)
def test_unlabelled_rows_are_told_from_classes(tmp_path, capsys, labels, kept, warns):
    with show_progress():
        dataset = labelled(tmp_path, train=labels, valid=labels).dataset()
    assert [example.label for example in dataset.splits["valid"]] == kept.split()
    assert {example.label for example in dataset.splits["train"]} == set(kept.split())
    counted = [note for note in dataset.notes if "train.csv (1), valid.csv (1)" in note]
    assert len(counted) == len(labels.split()) - len(kept.split())
    assert any("set data.unlabelled=" in note for note in dataset.notes) == warns
    shown = capsys.readouterr().err
    assert ("Warning:" in shown) == warns
    assert all(part in shown for part in (str(tmp_path), "'text 0 of train'", *dataset.notes))


def test_all_files_decide_what_minus_one_means(tmp_path):
    def labels(found, split):
        return [example.label for example in found.split(split).splits[split]]

    assert labels(labelled(tmp_path, train="0 1", valid="-1 1"), "valid") == ["1"]
    assert labels(labelled(tmp_path, train="-1 0 1 2"), "valid") == ["1"]
    found = labelled(tmp_path, train="-1 1", test="-1 -1")
    assert labels(found, "valid") == ["-1", "1"]
    assert labels(found, "all") == ["-1", "1", "-1", "1"]
    with pytest.raises(InputError, match=r"test\.csv holds no labelled.*data\.unlabelled"):
        found.split("test")
    assert len(found.split("test", labelled=False).splits["test"]) == 2


@pytest.mark.parametrize(("setting", "kept"), [(-1, 3), ([-1, "na", None], 2), ([], 4)])
def test_the_setting_decides(tmp_path, setting, kept):
    dataset = labelled(tmp_path, setting, train="-1 0 1 NA", valid="0").dataset()
    assert dataset.read["train"] == kept
    assert not any("may mean" in note for note in dataset.notes)


def test_other_files_beside_a_table_are_left_out(tmp_path):
    (tmp_path / "package.json").write_text('{"name": "site", "private": true}')
    (tmp_path / "README.md").write_text("About")
    assert labelled(tmp_path, reviews="a b").split("all").read == {"all": 2}
