"""A block of a user's own."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest

from parsearch import nas
from parsearch.search_spaces import InputError, Sublayer, kinds
from parsearch.search_spaces.blocks import base

DOCS = Path(__file__).parents[2] / "docs"


def test_the_checks_find_a_block_that_peeks(monkeypatch):
    class Peeking(Sublayer):
        letter, name, attends = "z", "peeking", True

        def transform(self, x, context):
            return x.mean(1, keepdim=True).expand_as(x)

    for table in kinds.KINDS, base._blocks:
        monkeypatch.setitem(table, "z", Peeking)
    found = nas.check("z", naive=lambda block, x: x + block.norm(x))
    failed = {row["check"] for row in found["checks"] if row["status"] == "failed"}
    assert not found["passed"] and failed == {
        "formula",
        "later tokens",
        "padding",
        "memory",
        "cache",
    }


@pytest.mark.parametrize("way", ["config", pytest.param("entry point", marks=pytest.mark.slow)])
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
    assert [row["status"] for row in json.loads(done.stdout)["checks"]] == ["passed"] * 12


@pytest.mark.parametrize("name", ["nowhere_at_all", "blocks/mine.py", "mine"])
def test_a_module_that_is_missing_or_lies_in_a_run_is_refused(tmp_path, monkeypatch, name):
    monkeypatch.chdir(tmp_path)
    Path("mine.py").write_text("open('ran', 'w').close()")
    Path("result.json").touch()
    with pytest.raises(InputError, match=name):
        nas.load_config(None, {"plugins": [name]})
    assert not Path("ran").exists()
