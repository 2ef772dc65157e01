import configparser
import re
import shlex
from pathlib import Path

import pytest
from typer.main import get_command

from parsearch.nas.cli import app
from parsearch.nas.cli.options import overrides
from parsearch.nas.config.loading import KEYS, flatten, load_config

DOCS = Path(__file__).parents[1] / "docs"


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (DOCS / page).read_text("utf-8"), re.DOTALL)


def test_every_setting_is_documented():
    text = "".join((DOCS / page).read_text("utf-8") for page in ("settings.md", "data.md"))
    names = {key.split(".")[-1] for key in KEYS}
    assert [name for name in names if not re.search(rf"[`.]{name}`", text)] == []


@pytest.mark.parametrize("page", ["../README.md", *sorted(p.name for p in DOCS.glob("*.md"))])
def test_the_commands_flags_settings_and_links_exist(page):
    shell = "".join(examples(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"(?:^parsearch|-m parsearch\.nas) (.*)", shell, re.MULTILINE):
        name, *words = shlex.split(line, comments=True)
        given = get_command(app).commands[name].make_context(name, words).params
        flatten(overrides(given.get("sets")))
    prose = re.sub(r"`[^`]*`", "", (DOCS / page).read_text("utf-8"))
    for target, anchor in re.findall(r"\]\(([^#)]*)#?([^)]*)\)", prose):
        path = (DOCS / page).parent / target if target else DOCS / page
        assert path.exists()
        titles = re.findall(r"^#+ (.*)", path.read_text("utf-8"), re.MULTILINE) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]


def test_the_example_config_loads(tmp_path):
    (tmp_path / "mine.yaml").write_text(examples("settings.md", "yaml")[0])
    assert load_config(tmp_path / "mine.yaml").train.lr == 0.002


def test_the_supernets_example_finds_attention():
    found = {}
    exec(examples("supernet.md", "python")[0], found)
    assert found["architecture"].attention_count and found["probabilities"][:, 0].max() > 0.8
    # Chance is ln 16 = 2.8, and the first two of the 17 targets cannot be known.
    assert found["model"].loss(*found["batch"]()).mean() < 1


@pytest.mark.slow
def test_the_python_examples_run(tmp_path, monkeypatch):
    def code(page):
        return "".join(examples(page, "python"))

    export = 'nas.export("runs/train-1", format="onnx")\n'
    script = code("commands.md") + export + code("export.md") + code("architectures.md")
    monkeypatch.chdir(tmp_path)
    exec(script, {})
    assert (tmp_path / "runs" / "search-1" / "report.html").exists()


def test_every_package_is_installed():
    root, settings = DOCS.parent, configparser.ConfigParser()
    settings.read(root / "setup.cfg")
    tops = "search_spaces", "supernet", "evaluate", "nas", "experiments"
    folders = [file.parent for top in tops for file in (root / top).rglob("__init__.py")]
    found = {".".join(["parsearch", *folder.relative_to(root).parts]) for folder in folders}
    assert set(settings["options"]["packages"].split()) == found
