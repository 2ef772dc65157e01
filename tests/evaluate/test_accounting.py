"""Whatever holds data is used, named in a note, or the cause of a refusal."""

import json
from contextlib import suppress

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from parsearch.evaluate.config import FinetuneConfig
from parsearch.evaluate.data import DataConfig
from parsearch.evaluate.data.tokenization.palette import Palette
from parsearch.evaluate.tasks.registry import READERS, TASKS
from parsearch.search_spaces import InputError

SECRET = "The heron waits by the weir."


def turn(role, content):
    return {"role": role, "content": content}


def parts(role, text):
    return turn(role, [{"type": "text", "text": text}])


def corpus(task):
    def read(path):
        found = TASKS[task].corpus(DataConfig(source=str(path), tokenizer="byte"))
        return bytes(k for k in found.whole().tolist() if k < 256).decode(), found.notes

    return read


def examples(reader):
    def read(path):
        found = reader(DataConfig(source=str(path)), FinetuneConfig()).split("all")
        return str(found.splits), found.notes

    return read


ASKED, SAID = "When is high water?", "At six, or soon after."
CHAT = [turn("user", ASKED), turn("assistant", SAID)]
HOTPOT = {"question": ASKED, "answer": "six", "context": [["Tides", [SAID]]]}
ROWS = {
    "text": (corpus("lm"), {"text": ASKED}),
    "messages": (corpus("lm"), {"messages": CHAT}),
    "parts": (corpus("lm"), {"messages": [parts("user", ASKED), parts("assistant", SAID)]}),
    "one side": (corpus("lm"), {"messages": CHAT[:1]}),
    "alpaca": (corpus("lm"), {"instruction": ASKED, "output": SAID}),
    "preference": (corpus("lm"), {"prompt": ASKED, "chosen": CHAT[1:]}),
    "pairs": (corpus("translate"), {"de": "Wann ist Flut?", "en": ASKED}),
    "nested pairs": (corpus("translate"), {"translation": {"de": "Wann ist Flut?", "en": ASKED}}),
    "labels": (examples(TASKS["classify"].reader), {"text": ASKED, "label": "tide"}),
    "questions": (
        examples(TASKS["span"].reader),
        {"question": ASKED, "context": SAID, "answer": "six"},
    ),
    "wikihop": (
        examples(TASKS["wikihop"].reader),
        {"query": ASKED, "answer": "six", "candidates": ["six", "ten"], "supports": [SAID]},
    ),
    "hotpotqa": (examples(TASKS["hotpotqa"].reader), HOTPOT | {"supporting_facts": [["Tides", 0]]}),
    "texts": (examples(READERS["embed"]), {"query": ASKED, "passage": SAID}),
    "tags": (examples(READERS["tag"]), {"tokens": ["At", "six"], "tags": ["O", "B-TIME"]}),
}


def objects(value):
    """Every dict within it."""
    inner = value.values() if isinstance(value, dict) else value if isinstance(value, list) else []
    return [value] * isinstance(value, dict) + [own for each in inner for own in objects(each)]


@pytest.mark.parametrize("form", ROWS)
def test_an_unknown_field_is_never_dropped_in_silence(form, tmp_path):
    read, row = ROWS[form]
    random = np.random.default_rng(0)
    for case in range(12):
        rows = json.loads(json.dumps([row] * 30))
        name = f"{random.choice(['note', 'aside', 'remarks'])}{case}"
        value = random.choice(np.array([SECRET, [SECRET], {"body": SECRET}], object))
        place = random.integers(len(objects(row)))
        for own in rows if case % 3 else rows[-1:]:  # in every row, or far down in one
            objects(own)[place][name] = value
        if case % 4 or not case % 3:
            (file := tmp_path / f"{case}.jsonl").write_text("\n".join(map(json.dumps, rows)))
        elif form != "hotpotqa":  # Parquet holds no list of mixed types.
            pd.DataFrame(rows).to_parquet(file := tmp_path / f"{case}.parquet")
        else:
            continue
        try:
            used, notes = read(file)
        except InputError as error:
            used, notes = "", [str(error)]
        assert SECRET in used or name in " ".join(notes), (rows[-1], notes)


FOLDERS = ["train", "val", "test", "training_set", "seg_test", "val2017", "test1", "extra", "cats"]


def draw_folders(root, random):
    """Each image has a shade of its own. Returns the top folder of each shade."""
    tops = []
    for top in random.choice(FOLDERS, random.integers(2, 4), replace=False):
        for below in ["a", "b"] if random.random() < 0.7 else [""]:
            (root / top / below).mkdir(parents=True)
            for k in range(3):
                Image.new("L", (2, 2), len(tops)).save(root / top / below / f"{k}.png")
                tops.append(top)
    return tops


def test_no_image_is_dropped_in_silence_and_no_test_folder_is_trained_on(tmp_path):
    random, greys, accepted = np.random.default_rng(0), Palette([[k] * 3 for k in range(20)], 2), 0
    for case in range(60):
        tops = draw_folders(tmp_path / str(case), random)
        config = DataConfig(source=str(tmp_path / str(case)), image_size=2, valid_fraction=0.3)
        with suppress(InputError):
            found = TASKS["image"].corpus(config, greys)
            read = {split: set(found.tokens(split)[1::5].tolist()) for split in found.splits}
            for shade in set(range(len(tops))).difference(*read.values()):
                assert f"{tops[shade]}/" in " ".join(found.notes)
            if any("train" in top for top in tops):
                assert not any("test" in tops[k] or "val" in tops[k] for k in read["train"])
            accepted += 1
    assert accepted > 30
