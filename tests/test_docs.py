import configparser
import re
import shlex
from importlib.util import find_spec
from pathlib import Path

import numpy as np
import pytest
from typer.main import get_command
from typer.testing import CliRunner

from parsearch.nas.cli import app
from parsearch.nas.cli.options import overrides
from parsearch.nas.config.loading import KEYS, flatten, load_config

from .tiny_models import WORDS, tiny, tokenizer

ROOT = Path(__file__).parents[1]
BENCHMARKS = "experiments/benchmarks/README.md"
MANUAL = sorted(f"docs/{page.name}" for page in (ROOT / "docs").glob("*.md"))
PAGES = ["README.md", "CHANGELOG.md", BENCHMARKS, *MANUAL]
PACKAGES = "search_spaces", "supernet", "evaluate", "nas", "experiments"


def read(page):
    return (ROOT / page).read_text("utf-8")


def examples(page, language):
    return re.findall(rf"```{language}\n(.*?)```", read(page), re.DOTALL)


def prose(page):
    return re.sub(r"```.*?```", "", read(page), flags=re.DOTALL)


def links(page):
    """The target and the anchor of each link and picture."""
    return re.findall(r"\]\(([^#)]*)#?([^)]*)\)", re.sub(r"`[^`]*`", "", prose(page)))


def test_every_setting_is_documented():
    text = read("docs/settings.md")
    names = {key.split(".")[-1] for key in KEYS}
    assert [name for name in names if not re.search(rf"[`.]{name}`", text)] == []


def test_every_command_is_documented():
    text = read("docs/commands.md")
    assert [name for name in get_command(app).commands if f"`{name}" not in text] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_commands_flags_and_settings_exist(page):
    shell = "".join(examples(page, "sh")).replace("\\\n", " ")
    for line in re.findall(r"(?:^parsearch|-m parsearch\.nas) (.*)", shell, re.MULTILINE):
        name, *words = shlex.split(line, comments=True)
        given = get_command(app).commands[name].make_context(name, words).params
        flatten(overrides(given.get("sets")))
    for module in re.findall(r"python -m (parsearch[\w.]*)", read(page)):
        assert find_spec(module), module
    settings = re.findall(r"(?:`|--set )(\w+\.[\w.]+)=", prose(page))
    assert [key for key in settings if key not in KEYS] == []


@pytest.mark.parametrize("page", PAGES)
def test_the_links_and_source_paths_exist(page):
    for target, anchor in links(page):
        path = (ROOT / page).parent / target if target else ROOT / page
        assert path.exists(), target
        if anchor:
            titles = re.findall(r"^#+ (.*)", prose(path), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t).lower().replace(" ", "-") for t in titles]
    paths = re.findall(rf"`((?:{'|'.join(PACKAGES)}|tests)/[\w./-]*)`", prose(page))
    assert [path for path in paths if not (ROOT / path).exists()] == []


def test_the_readme_lists_every_page_and_every_picture_is_used():
    assert set(MANUAL) <= {target for target, _ in links("README.md")}
    used = {Path(target).name for page in PAGES for target, _ in links(page)}
    assert {picture.name for picture in (ROOT / "docs").glob("*.png")} <= used


def test_every_results_file_has_its_protocol():
    stored = {file.name for file in (ROOT / "experiments/benchmarks/results").glob("*.json")}
    assert set(re.findall(r"`(\w+\.json)`", read(BENCHMARKS))) == stored


def test_the_example_config_loads(tmp_path):
    (tmp_path / "mine.yaml").write_text(examples("docs/settings.md", "yaml")[0])
    assert load_config(tmp_path / "mine.yaml").train.lr == 0.002


def test_the_patterns_example_holds():
    exec(examples("docs/blocks.md", "python")[1], {})


def test_the_data_example_runs(tmp_path, monkeypatch):
    (tmp_path / "book.txt").write_text("The ferry is late again today.\n" * 200)
    (tmp_path / "letter.txt").write_text("The ferry is on time.\n")
    (tmp_path / "chats.jsonl").write_text('{"instruction": "Is it late?", "output": "Yes."}\n')
    monkeypatch.chdir(tmp_path)
    found = {}
    exec(examples("docs/data.md", "python")[0], found)
    assert [reply.strip() for reply in found["replies"]] == ["Yes."]


def test_the_supernets_example_finds_attention():
    found = {}
    exec(examples("docs/commands.md", "python")[1], found)
    assert found["architecture"].attention_count and found["probabilities"][:, 0].max() > 0.8
    # Chance is ln 16 = 2.8, and the first two of the 17 targets cannot be known.
    assert found["model"].loss(*found["batch"]()).mean() < 1


@pytest.mark.slow
def test_the_python_examples_run(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    found = {}
    exec(examples("docs/commands.md", "python")[0], found)
    assert (tmp_path / "runs" / "search-1" / "report.html").exists()
    Path(found["trained"]["out"]).rename("runs/model")
    found["nas"].export("runs/model", format="onnx")
    exec(examples("docs/export.md", "python")[0], {})


def test_every_package_is_installed():
    settings = configparser.ConfigParser()
    settings.read(ROOT / "setup.cfg")
    folders = [file.parent for top in PACKAGES for file in (ROOT / top).rglob("__init__.py")]
    found = {".".join(["parsearch", *folder.relative_to(ROOT).parts]) for folder in folders}
    assert set(settings["options"]["packages"].split()) == found


@pytest.mark.slow
@pytest.mark.usefixtures("empty_pictures")
def test_the_readmes_commands_run(tmp_path, monkeypatch):
    """At small sizes, and with a tiny random Llama in place of the one on the hub."""
    monkeypatch.chdir(tmp_path)
    text = " ".join(np.random.default_rng(0).choice(WORDS[5:], 60_000))
    Path("books").mkdir()
    for name in "input.txt", "books/one.txt":
        Path(name).write_text(text)
    tiny("llama", max_position_embeddings=2048).save_pretrained("llama")
    tokenizer().save_pretrained("llama")
    small = {
        "search": "train.steps=8 train.batch_size=2 model.d_model=24 search.slots=4",
        "prune": "prune.steps=2 prune.heal.steps=0 prune.repeats=3 prune.scored_windows=1",
    }
    lines = re.findall(r"^parsearch (.*)", "".join(examples("README.md", "sh")), re.MULTILINE)
    for line in lines:
        words = shlex.split(re.sub(r"HuggingFaceTB/\S+", "llama", line), comments=True)
        words += [f"--set={pair}" for pair in small.get(words[0], "").split()]
        ran = CliRunner().invoke(app, words)
        assert ran.exit_code == 0, ran.output
    assert len(lines) == 5 and Path("my-model/model.safetensors").exists()
    assert load_config("runs/search/model").train.segment == 512
