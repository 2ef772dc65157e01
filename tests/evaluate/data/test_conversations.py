import json
import uuid

import datasets
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from parsearch.evaluate.config import FinetuneConfig
from parsearch.evaluate.data import DataConfig, Message, read_conversations, render
from parsearch.evaluate.data.conversations import ToolCall
from parsearch.evaluate.data.tables.literals import unpack
from parsearch.evaluate.tasks.registry import TASKS
from parsearch.search_spaces import InputError

SYSTEM, ASKED, CONTEXT, REPLY = "Be brief.", "Is the ferry late?", "It's 9.", 'Yes, "a bit".'
USER = f"{ASKED}\n\n{CONTEXT}"
MESSAGES = [Message("system", SYSTEM), Message("user", USER), Message("assistant", REPLY)]
TEXT = f"System: {SYSTEM}\nUser: {USER}\nAssistant: {REPLY}\n\n"
TURNS = [{"role": role, "content": content} for role, content, _ in MESSAGES]
ROWS = {
    "messages": {"prompt": ASKED, "messages": TURNS},
    "parts": {
        "dialog": [
            {"role": role.upper(), "content": [{"type": "text", "text": content}]}
            for role, content, _ in MESSAGES
        ]
    },
    "sharegpt": {
        "system": SYSTEM,
        "conversations": [{"from": "human", "value": USER}, {"from": "gpt", "value": REPLY}],
    },
    "alpaca": {"system": SYSTEM, "instruction": ASKED, "input": CONTEXT, "output": REPLY},
    "dolly": {"system": SYSTEM, "Instruction": ASKED, "Context": CONTEXT, "Response": REPLY},
    "completion": {"system_prompt": SYSTEM, "prompt": USER, "completion": REPLY},
    "trl": {"prompt": TURNS[:2], "completion": TURNS[2:]},
}


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def json_cells(rows):
    table = pd.DataFrame(rows).map(
        lambda cell: json.dumps(cell) if isinstance(cell, list) else cell
    )
    return table.to_csv(index=False)


SAVED_AS = {
    "a.jsonl": lines,
    "a.json": lambda rows: json.dumps(rows, indent=1),
    "a.parquet": lambda rows: pd.DataFrame(rows).to_parquet(),
    "json.csv": json_cells,
    "numpy.csv": lambda rows: datasets.Dataset.from_list(rows).to_pandas().to_csv(),
}


def conversations(path, **settings):
    return list(read_conversations(DataConfig(source=str(path), **settings)))


@pytest.mark.parametrize("name", SAVED_AS)
@pytest.mark.parametrize("form", ROWS)
def test_every_form_gives_the_same_conversations(write, read, form, name):
    path = write(name, SAVED_AS[name]([{"id": f"conv_{n}"} | ROWS[form] for n in range(3)]))
    assert conversations(path) == [MESSAGES] * 3
    assert read(path) == TEXT * 3


def test_a_real_file(reference):
    path = reference("data/chat/instruction-data.json")
    rows, found = json.loads(path.read_bytes()), conversations(path)
    assert [reply.content for _, reply in found] == [row["output"] for row in rows]
    for row, (asked, _) in zip(rows, found, strict=True):
        assert asked.content.split() == f"{row['instruction']} {row['input']}".split()


@pytest.mark.parametrize("name", ["a.jsonl", "a.parquet"])
def test_tool_calls_null_content_and_images(write, load, name):
    def parts(text):
        return [{"type": "text", "text": text}, {"type": "image_url", "image_url": {"url": "x"}}]

    call = {"type": "function", "function": {"name": "late", "arguments": '{"pier": 3}'}}
    turns = [
        {"role": "user", "content": parts(ASKED)},
        {"role": "assistant", "content": None, "tool_calls": [call]},
        {"role": "tool", "content": parts("true")},
    ]
    path = write(name, SAVED_AS[name]([{"messages": turns}, {"messages": []}] * 20))
    [found, *_] = conversations(path)
    assert found[1] == Message("assistant", "", (ToolCall("late", '{"pier": 3}'),))
    text, [(start, stop)] = render(found)
    assert json.loads(text[start:stop]) == {"name": "late", "arguments": {"pier": 3}}
    notes = " ".join(load(path).describe()["notes"])
    assert "such as images" in notes and f"without text left out: {name} (20)" in notes


@settings(max_examples=50, derandomize=True)
@given(st.lists(st.tuples(st.sampled_from(["user", "assistant", "tool"]), st.text(max_size=9))))
def test_rendering_marks_exactly_what_the_assistant_wrote(turns):
    text, spans = render(Message(*turn) for turn in turns)
    assert [text[a:b] for a, b in spans] == [said for role, said in turns if role == "assistant"]


def test_a_text_column_comes_first_and_any_can_be_named(write, read):
    path = write("a.jsonl", lines([ROWS["alpaca"] | {"text": "As the author joined it"}]))
    assert read(path) == "As the author joined it\n"
    assert read(path, column="output") == REPLY + "\n"
    assert conversations(path) == [MESSAGES]
    path = write("pairs.jsonl", lines([{"chosen": TURNS, "rejected": TURNS[:1]}]))
    assert read(path, column="chosen") == TEXT
    with pytest.raises(InputError, match=r"Several columns.*data\.column"):
        read(path)


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"messages": [{"content": "x"}]}, "Line 4 of a.jsonl holds .* no message"),
        ({"messages": "hello"}, "Line 4 of a.jsonl holds .* no message"),
        ({"chat": TURNS}, "Line 4 of a.jsonl has no 'messages'"),
    ],
)
def test_a_broken_conversation_names_its_line(write, read, row, message):
    with pytest.raises(InputError, match=message):
        read(write("a.jsonl", lines([{"messages": TURNS}] * 3 + [row])))


IDENTIFIERS = {
    "conv_id": lambda n: "abcdef"[n] * 3,
    "name": lambda n: f"conv_{n}",
    "ref": lambda n: str(uuid.UUID(int=n * 7**40)),
    "content": lambda n: f"{n:x}a" * 64,
    "source": lambda n: f"https://example.org/{'long/' * 20}{n}",
    "when": lambda n: f"Mon, 0{n} Jan 2024 10:00:00 GMT",
    "created": lambda n: f"2024-01-0{n}T10:00:00Z",
    "document": lambda n: f"Notes of the meeting {n}.docx",
}


@pytest.mark.parametrize("name", IDENTIFIERS)
def test_identifiers_are_text_only_when_named(write, read, name):
    values = [IDENTIFIERS[name](n) for n in range(1, 6)]
    rows = [{name: value, "label": n % 2} for n, value in enumerate(values)]
    path = write("a.jsonl", lines(rows))
    assert read(path, column=name).splitlines() == values
    with pytest.raises(InputError, match=r"data\.column"):
        read(path)
    with pytest.raises(InputError, match=r"data\.column"):
        TASKS["classify"].reader(DataConfig(source=str(path)), FinetuneConfig()).dataset()
    assert read(write("b.jsonl", lines(row | {"said": "Hi"} for row in rows))) == "Hi\n" * 5


@pytest.mark.parametrize(
    "values",
    [
        ["emma", "olivia"],
        ["ACGTTGCA", "GGCATTAC"],
        ["CC(=O)O", "C1CCCCC1"],
        ["渡轮晚点了", "在2024年"],
    ],
)
def test_text_without_spaces_is_no_identifier(write, read, values):
    assert read(write("a.jsonl", lines({"x": value} for value in values))).split() == values


def test_a_tag_is_not_the_text_of_a_table_that_nests_its_prose(write, read):
    with pytest.raises(InputError, match=r"data\.column"):
        read(write("a.jsonl", lines([{"origin": "forum", "turns": [ASKED, REPLY]}])))


@settings(max_examples=60, derandomize=True)
@given(st.lists(st.text("a1 '\"\\\n]}{[é", max_size=8), max_size=30))
def test_what_numpy_prints_is_read_back(texts):
    array = pd.Series(texts, dtype=object).to_numpy()
    assert unpack(str(array)) == texts
    assert unpack(repr({"text": array})) == {"text": texts}


def test_a_cell_is_never_executed(tmp_path):
    cell = f"[open({str(tmp_path / 'made')!r}, 'w')]"
    assert unpack(cell) == cell and not list(tmp_path.iterdir())


def test_an_unknown_role_is_kept_and_noted(write, load):
    path = write("a.jsonl", lines([[{"from": "Narrator", "value": ASKED}]] * 30))
    assert conversations(path)[0] == [Message("narrator", ASKED)]
    assert any(note.endswith(": narrator.") for note in load(path).describe()["notes"])


QUESTION, ANSWER = {"role": "user", "content": ASKED}, {"role": "assistant", "content": REPLY}


def typed(turn, key):
    return turn | {"content": [{"type": "text", key: turn["content"]}]}


@pytest.mark.parametrize(
    "row",
    [
        {"messages": [typed(QUESTION, "value"), typed(ANSWER, "value")]},
        {"messages": [QUESTION], "response": REPLY},
        {"prompt": [QUESTION], "completion": REPLY},
        {"prompt": ASKED, "chosen": [ANSWER]},
        {"prompt": ASKED, "chosen": [QUESTION, ANSWER]},
        {"question": ASKED, "messages": [ANSWER]},
    ],
)
def test_both_sides_are_read_wherever_they_are(write, row):
    found = conversations(write("a.jsonl", lines([row] * 3)))
    assert found == [[Message("user", ASKED), Message("assistant", REPLY)]] * 3


def test_a_side_under_an_unknown_name_is_refused_until_it_is_named(write):
    file = write("a.jsonl", lines([{"messages": [QUESTION], "retort": REPLY}] * 3))
    with pytest.raises(InputError, match=r"data\.column=messages,retort"):
        conversations(file)
    assert conversations(file, column="messages,retort")[0][1] == Message("assistant", REPLY)


def test_text_under_an_unknown_key_is_refused(write):
    with pytest.raises(InputError, match=r"1 of a\.jsonl.*'words'"):
        conversations(write("a.jsonl", lines([{"messages": [typed(QUESTION, "words"), ANSWER]}])))


@pytest.mark.parametrize("depth", [600, 5000])
def test_content_that_is_nested_too_deeply_is_refused(write, depth):
    row = lines([{"messages": [QUESTION]}]).replace(f'"{ASKED}"', "[" * depth + "]" * depth)
    with pytest.raises(InputError, match=r"a\.jsonl"):
        conversations(write("a.jsonl", row))
