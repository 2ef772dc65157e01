"""What was made from a run goes with it, unless the user has changed it."""

import resource
import shutil
import signal
from contextlib import contextmanager

import pytest
from typer.testing import CliRunner

from parsearch import nas
from parsearch.nas.cli import app
from parsearch.search_spaces import InputError

SMALL = {"model.d_model": 32, "train.steps": 1, "eval.max_tokens": 64}


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    nas.train("sf", "modern", SMALL, out=folder)
    nas.export(folder, format="transformers")
    nas.export(folder, format="gguf")
    nas.export(folder, format="json", out=folder / "small" / "blocks.json")
    nas.export(folder, format="gguf", out=folder / "small" / "q8.gguf", precision="q8_0")
    return folder


@pytest.fixture
def run(whole, tmp_path):
    return shutil.copytree(whole, tmp_path / "run")


def exports(run):
    found = [*run.rglob("*.gguf"), *run.glob("transformers/*"), *run.glob("small/*.json")]
    return sorted(file.relative_to(run).as_posix() for file in found)


@pytest.mark.parametrize("recorded", [True, False])
def test_exports_go_when_their_run_is_replaced(run, recorded):
    if not recorded:  # as an earlier release left it
        (run / "parsearch-derived.json").unlink()
        shutil.rmtree(run / "small")
    (run / "mine.gguf").write_text("mine")
    nas.train("sff", "modern", SMALL, out=run, overwrite=True)
    assert exports(run) == ["mine.gguf"]


def test_a_file_that_has_changed_is_the_users(run):
    nas.export(run, format="transformers")
    edited = run / "transformers" / "generation_config.json"
    edited.write_text("{}")
    with pytest.raises(InputError, match=r"generation_config\.json"):
        nas.export(run, format="transformers")
    nas.train("sff", "modern", SMALL, out=run, overwrite=True)
    assert edited.read_text() == "{}" and exports(run) == ["transformers/generation_config.json"]


def test_training_from_a_run_says_first_that_it_starts_from_scratch(whole, tmp_path):
    answer = CliRunner().invoke(app, ["train", str(whole), "--out", str(tmp_path)])
    first = " ".join(answer.stderr.split())
    assert first.startswith("Note: This starts from scratch.") and "To go on from the" in first


@contextmanager
def files_limited_to(size):
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    handler = signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, limits[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)


@pytest.mark.parametrize("kind", ["transformers", "gguf"])
def test_a_full_disk_is_named_and_the_earlier_export_stays(run, kind):
    before = {name: (run / name).read_bytes() for name in exports(run)}
    with files_limited_to(3000):
        answer = CliRunner().invoke(app, ["export", str(run), "--format", kind])
    assert answer.exit_code and answer.stderr.startswith("Error:")
    assert before == {name: (run / name).read_bytes() for name in exports(run)}
