"""A stored run may come from anyone, and may have been edited."""

import json
import re
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path

import pytest
import yaml

from parsearch import nas
from parsearch.search_spaces import InputError

STORED = Path(__file__).parents[2] / "fixtures" / "version-1"
MARKER = "open(__file__ + '.ran', 'w').close()\n"
BLOCK = """
from parsearch.search_spaces import Sublayer, register

@register
class Double(Sublayer):
    letter, name = "q", "double"

    def transform(self, x, context):
        return x
"""


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """As under `python -m`, the working directory can be imported from."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))
    monkeypatch.syspath_prepend(Path.cwd())
    yield
    for name in [name for name in sys.modules if name.startswith(("marker", "train"))]:
        del sys.modules[name]


def edit(path, change):
    path = Path(path)
    content = yaml.safe_load(path.read_text())
    change(content)
    path.write_text(json.dumps(content))


def name_plugin(run, name):
    edit(f"{run}/config.yaml", lambda config: config.update(plugins=[name]))
    edit(f"{run}/checkpoint/run.json", lambda run: run["config"].update(plugins=[name]))


def ran():
    return list(Path().rglob("*.ran"))


def parsearch(*words, cwd=None):
    command = [sys.executable, "-m", "parsearch.nas", *words]
    return subprocess.run(command, cwd=cwd, capture_output=True, text=True, check=False)


def test_a_module_that_no_block_needs_is_not_imported(empty_pictures):
    Path("marker.py").write_text(MARKER)
    for run in "train", "search", "encoder", "finetune", "unfinished-train":
        name_plugin(run, "marker")
    edit("train/config.yaml", lambda config: config["search"].update(blocks="sfq"))
    nas.load_model("train")
    nas.evaluate("train")
    nas.export("train")
    nas.export("search", budget=0.9)
    nas.load_config("search/config.yaml")
    nas.blocks("search")
    nas.predict("finetune", [("1", "1")])
    nas.train("search", None, {"train.steps": 1}, out="new")
    nas.train("sfr", out="unfinished-train", resume=True)
    given = {"task": "classify", "data.source": "pairs.csv", "train.steps": 1}
    nas.finetune("encoder", None, given, out="tuned")
    assert nas.load_config("tuned").plugins == ("marker",)
    assert not ran()


@pytest.mark.parametrize(
    ("name", "files", "cwd"),
    [
        ("train.marker", ["train/marker.py"], "."),
        ("train.marker", ["train/__init__.py", "train/marker.py"], "."),
        ("search.marker", ["search/marker.py"], "."),
        ("marker", ["train/marker.py"], "train"),
        ("marker", ["train/checkpoint/marker/__init__.py"], "train/checkpoint"),
    ],
)
def test_a_needed_module_is_not_taken_from_a_run(name, files, cwd, monkeypatch):
    for file in map(Path, files):
        file.parent.mkdir(exist_ok=True)
        file.write_text(MARKER)
    name_plugin("train", name)
    edit("train/result.json", lambda result: result.update(architecture="sq"))
    run = Path("train").resolve()
    monkeypatch.chdir(cwd)
    monkeypatch.syspath_prepend(Path.cwd())
    with pytest.raises(InputError, match=r"(?s)'q' is not a block.*lies in a run folder"):
        nas.export(run)
    assert not list(run.parent.rglob("*.ran"))


def test_the_standard_library_holds_no_blocks(capsys):
    name_plugin("train", "this")
    edit("train/result.json", lambda result: result.update(architecture="sq"))
    with pytest.raises(InputError, match="'q' is not a block"):
        nas.export("train")
    assert not capsys.readouterr().out


@pytest.mark.slow
def test_a_needed_module_outside_the_run_is_imported_with_a_note():
    Path("marker.py").write_text(BLOCK)
    name_plugin("train", "marker")
    edit("train/result.json", lambda result: result.update(architecture="sq"))
    done = parsearch("export", "train")
    assert done.stdout == "sq\n"
    assert f"Importing {Path('marker.py').resolve()}" in done.stderr


@pytest.mark.slow
def test_nothing_stands_in_for_a_library_inside_a_run():
    for name in "marker", "typer", "yaml":
        Path(f"train/{name}.py").write_text(MARKER)
    name_plugin("train", "marker")
    assert parsearch("export", ".", cwd="train").stdout == "sfr\n"
    assert not ran()


@pytest.mark.parametrize(
    ("run", "command"),
    [
        ("search", partial(nas.export, budget=0.8, samples=2)),
        pytest.param("search", nas.show, marks=pytest.mark.slow),
        ("train", nas.export),
        ("train", nas.evaluate),
        pytest.param("finetune", nas.evaluate, marks=pytest.mark.slow),
    ],
    ids=lambda value: getattr(getattr(value, "func", value), "__name__", value),
)
@pytest.mark.slow
def test_any_key_of_a_result_may_be_missing_or_wrong(run, command):
    path, refused = Path(run, "result.json"), set()
    whole = json.loads(path.read_text())
    for key in whole:
        for changed in {k: v for k, v in whole.items() if k != key}, whole | {key: [[7]]}:
            path.write_text(json.dumps(changed))
            try:
                command(run)
            except InputError as error:
                assert run in str(error)
                refused.add(key)
    assert {"kind", "architecture"} <= refused


@pytest.mark.parametrize("lines", [slice(0), slice(1), slice(2)])
def test_a_log_that_is_cut_short_is_not_drawn(lines):
    path = Path("search/metrics.jsonl")
    path.write_text("\n".join(path.read_text().splitlines()[lines]))
    with pytest.raises(InputError, match=r"metrics\.jsonl is damaged"):
        nas.plot("search")


def test_a_finished_run_that_lacks_a_figure_is_not_shown():
    edit("train/result.json", lambda result: result.pop("loss"))
    with pytest.raises(InputError, match="it has no 'loss'"):
        nas.train("sfr", out="train", resume=True)


@pytest.mark.parametrize(
    "change", [{"slots": 5}, {"slots": 2}, {"blocks": "sfi"}, {"blocks": "fsir"}]
)
def test_a_search_whose_space_was_edited_is_not_solved_again(change):
    edit("search/config.yaml", lambda config: config["search"].update(change))
    with pytest.raises(InputError, match="searched 3 slots with the blocks sfir"):
        nas.export("search", budget=0.8)


@pytest.mark.slow
def test_each_run_keeps_its_own_model_settings(empty_pictures, stop_after):
    small = {"train.steps": 3, "data.source": "text.txt", "profile.repeats": 3}
    trained = [
        nas.train("sf", "smoke", small | {"model.d_model": width}, out=f"w{width}")
        for width in (8, 16)
    ]
    rows = nas.profile(["w8", "w16", "f"])["results"]
    assert [row["model"] for row in rows] == [{"d_model": 8}, {"d_model": 16}, {"d_model": 8}]
    assert rows[1]["cache_bytes"] == 2 * rows[0]["cache_bytes"]
    with stop_after(5):
        nas.compare(["w8", "w16"], seeds=1, out="both")
    result = nas.compare(["w8", "w16"], seeds=1, out="both", resume=True)
    assert [row["parameters"] for row in result["results"]] == [r["parameters"] for r in trained]
    alone = nas.train("w16", None, {"seed": result["seeds"][0]}, out="alone")
    assert result["results"][1]["loss"] == pytest.approx(alone["loss"], abs=1e-6)
    assert "sf at d_model=16" in result["verdict"][0]
    assert "<td>sf at d_model=8</td>" in Path("both/report.html").read_text()
    assert "model" not in nas.profile(["w8", "w16"], None, {"model.d_model": 4})["results"][0]
    assert "each keeps its own" in nas.profile(["w8", "w16"], "smoke")["warnings"][0]
    with pytest.raises(InputError, match="runs of one task"):
        nas.profile(["w8", "encoder"])


def test_generation_stops_at_the_end_of_a_document():
    Path("rows.jsonl").write_text('{"text": "ab"}\n' * 400)
    given = {"data.source": "rows.jsonl", "data.end_of_document": True, "train.warmup": 0}
    nas.train("f", "smoke", given | {"train.lr": 0.03}, out="run")
    found = nas.generate("run", "a", tokens=9, temperature=0)
    assert (found["text"].strip(), found["stopped"]) == ("ab", True)
    found = nas.generate("run", "a", tokens=9, temperature=0, stop=False)
    assert len(re.findall("ab", found["text"])) >= 3 and not found["stopped"]
