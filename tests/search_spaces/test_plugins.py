"""A block of a user's own."""

import json
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from parsearch import nas
from parsearch.search_spaces import InputError, Sublayer, plugins
from parsearch.search_spaces.architecture import BlockSpec
from parsearch.search_spaces.blocks import base

DOCS = Path(__file__).parents[2] / "docs"


def test_the_checks_find_a_block_that_peeks(monkeypatch):
    class Peeking(Sublayer):
        letter, name, attends = "z", "peeking", True

        def transform(self, x, context):
            return x.mean(1, keepdim=True).expand_as(x)

    monkeypatch.setitem(base._blocks, "z", Peeking)
    found = nas.check("z", naive=lambda block, x: x + block.norm(x))
    failed = {row["check"] for row in found["checks"] if row["status"] == "failed"}
    assert not found["passed"] and failed == {
        "formula",
        "later tokens",
        "padding",
        "memory",
        "cache",
    }


@pytest.mark.slow
@pytest.mark.parametrize("way", ["config", "entry point"])
def test_the_block_of_the_docs_is_found_and_passes(tmp_path, way):
    source = re.findall(r"```python\n(.*?)```", (DOCS / "blocks.md").read_text("utf-8"), re.DOTALL)
    (tmp_path / "my_blocks.py").write_text(source[0])
    command = [
        str(Path(sys.executable).with_name("parsearch")),
        "check",
        "g",
        "--set",
        "plugins=my_blocks",
    ]
    if way == "entry point":
        (package := tmp_path / "mine-1.dist-info").mkdir()
        (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
        (package / "entry_points.txt").write_text("[parsearch.blocks]\nmine = my_blocks\n")
        command = [sys.executable, "-m", "parsearch.nas", "check", "g"]
    done = subprocess.run([*command, "--json"], cwd=tmp_path, capture_output=True, check=True)
    assert [row["status"] for row in json.loads(done.stdout)["checks"]] == ["passed"] * 13


@pytest.mark.parametrize("name", ["nowhere_at_all", "blocks/mine.py", "mine"])
def test_a_module_that_is_missing_or_lies_in_a_run_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("open('ran', 'w').close()")
    Path("result.json").touch()
    with pytest.raises(InputError, match=name):
        nas.load_config(None, {"plugins": [name]})
    assert not Path("ran").exists()


PLUGIN = """
import torch
from parsearch.search_spaces import Sublayer, register

@register
class Mine(Sublayer):
    letter, name = "c", "mine"

    class Options(Sublayer.Options):
        gain: int = 1

    def transform(self, x, context):
        return self.options.gain * x
"""


@pytest.fixture
def new_process(tmp_path, monkeypatch):
    """A function after which no plug-in is known. mine.py is in the working directory."""
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text(PLUGIN)
    built_in = dict(base._blocks)

    def forget():
        base._blocks.update(built_in)
        sys.modules.pop("mine", None)
        plugins._imported_letters.clear()
        plugins._load_entry_points.cache_clear()
        plugins.load_modules([])

    forget()
    yield forget
    forget()


@pytest.mark.usefixtures("empty_pictures")
def test_a_run_stored_with_a_plugins_c_keeps_it(new_process):
    given = {"plugins": "mine", "train.steps": 2, "search.race.first_round": 0}
    loss = nas.train("c[gain=2]f", "smoke", given, out="trained")["loss"]
    nas.search("smoke", given | {"search.blocks": "ci", "search.cost": "flops"}, out="searched")
    new_process()
    assert nas.evaluate("trained")["loss"] == loss
    assert {"letter": "c", "name": "mine"}.items() <= nas.blocks()["blocks"][4].items()
    new_process()
    Path("mine.py").unlink()
    for command in (lambda: nas.evaluate("trained")), (lambda: nas.train("searched")):
        with pytest.raises(InputError, match=r"'c' of .* is a plug-in's block\. Cannot load"):
            command()


def test_a_run_with_the_built_in_c_is_not_opened_with_a_plugins(new_process, stop_after):
    nas.train("cf", "smoke", {"train.steps": 2}, out="trained")
    with stop_after(2, signal.SIGTERM):
        nas.train("cf", "smoke", out="unfinished")
    nas.load_config(None, {"plugins": "mine"})
    with pytest.raises(InputError, match="the plug-in mine has taken that letter"):
        nas.evaluate("trained")
    with pytest.raises(InputError, match="Cannot resume unfinished: built_in was"):
        nas.train("cf", out="unfinished", resume=True)


def test_an_entry_point_or_a_script_takes_c_once(new_process, monkeypatch):
    exec(PLUGIN, {"__name__": "script"})
    assert BlockSpec("c").kind.name == "mine" and not plugins.found_anywhere("c")
    with pytest.raises(ValueError, match="already stands for mine"):
        exec(PLUGIN, {"__name__": "script"})
    new_process()
    (package := Path("mine-1.dist-info")).mkdir()
    (package / "METADATA").write_text("Name: mine\nVersion: 1\n")
    (package / "entry_points.txt").write_text("[parsearch.blocks]\nmine = mine\n")
    monkeypatch.syspath_prepend(Path.cwd())
    assert BlockSpec("c").kind.name == "mine" and plugins.found_anywhere("c")


def test_a_plugin_wins_a_letter_of_the_first_release_and_no_run_changes_its_meaning(
    new_process, stop_after
):
    Path("mine.py").write_text(PLUGIN.replace('"c"', '"w"'))
    assert "built_in" not in nas.train("wf", "smoke", {"train.steps": 2}, out="window")
    given = {"plugins": "mine", "train.steps": 4}
    result = nas.train("wf", "smoke", given, out="plugged")
    assert result["built_in"] == ["not w"]
    with stop_after(2, signal.SIGTERM):
        nas.train("wf", "smoke", given, out="unfinished")
    with pytest.raises(InputError, match="the plug-in mine has taken that letter"):
        nas.evaluate("window")
    new_process()
    assert nas.evaluate("plugged")["loss"] == result["loss"]
    new_process()
    assert nas.train("wf", out="unfinished", resume=True)["loss"] == result["loss"]
    new_process()
    Path("mine.py").unlink()
    with pytest.raises(InputError, match="'w' of plugged is a plug-in's block"):
        nas.evaluate("plugged")


def test_a_run_with_built_in_blocks_imports_none_of_its_plugins(new_process):
    Path("mine.py").write_text("")
    nas.train("cwf", "smoke", {"plugins": "mine", "train.steps": 2}, out="trained")
    new_process()
    nas.evaluate("trained")
    assert "mine" not in sys.modules


@pytest.mark.parametrize("letter", "sfirx")
def test_the_letters_of_the_baselines_cannot_be_taken(letter):
    with pytest.raises(ValueError, match=r"already stands for|except x"):
        exec(PLUGIN.replace('"c"', repr(letter)), {"__name__": "script"})
