"""`--dry-run`. A clock that only steps and scores move stands in for the machine."""

import json
import tempfile
import time

import numpy as np
import pytest
from typer.testing import CliRunner

from parsearch import nas
from parsearch.evaluate.streams import Stream
from parsearch.evaluate.training.trainer import ModuleTrainer
from parsearch.experiments.toy_data import write_toy_data
from parsearch.nas.cli import app
from parsearch.nas.methods.single_path import SinglePaths

from ...conftest import QUICK
from ...tiny_models import QUICK as QUICK_PRUNING
from ...tiny_models import WORDS, tiny, tokenizer
from ...tiny_tasks import prune, save, table, texts

pytestmark = pytest.mark.usefixtures("empty_pictures")


@pytest.fixture
def spent(monkeypatch):
    """A step takes a second for 100 tokens, and scoring a second for 1,000."""
    spent = {"seconds": 0.0, "tokens": 0}
    monkeypatch.setattr(time, "monotonic", lambda: spent["seconds"])

    def charge(kind, name, tokens, pace):
        work = getattr(kind, name)

        def charged(own, *given):
            spent["seconds"] += tokens(own, *given) / pace
            spent["tokens"] += tokens(own, *given) * (pace == 100)
            return work(own, *given)

        monkeypatch.setattr(kind, name, charged)

    charge(
        ModuleTrainer,
        "_update",
        lambda _, parts, *r: sum(p.batch.tokens.numel() for p in parts),
        100,
    )
    charge(SinglePaths, "logits_gradient", lambda _, loader, trainer: trainer.step_tokens, 100)
    charge(Stream, "loss", lambda _, tokens, targets: tokens.numel(), 1000)
    return spent


@pytest.fixture
def untouched(tmp_path, monkeypatch):
    (work := tmp_path / "work").mkdir()
    monkeypatch.chdir(work)
    monkeypatch.setattr(tempfile, "tempdir", str(work))
    return lambda: not [path for path in work.iterdir() if "torchinductor" not in path.name]


LONG = {"train.steps": 100, "eval.max_tokens": None, "workers": 1}


@pytest.mark.parametrize(
    ("command", "given", "settings", "options"),
    [
        ("train", ["sf"], {"eval.every": 20, "tensorboard": True}, {}),
        ("train", ["sf"], {"train.second_phase.share": 0.4}, {}),
        ("compare", [["sf", "f"]], {"train.steps": 40}, {"seeds": 2}),
        pytest.param("search", [], QUICK | {"search.finish": 1}, {}, marks=pytest.mark.slow),
    ],
)
def test_a_few_steps_foretell_the_run(command, given, settings, options, spent, untouched):
    def run(**more):
        spent.update(seconds=0, tokens=0)
        return getattr(nas, command)(*given, "smoke", LONG | settings, **options, **more)

    plan, taken = run(dry_run=True), dict(spent)
    assert untouched() and plan["bytes"] > 10**8
    real, is_even = run(), command != "search" and "train.second_phase.share" not in settings
    assert plan["config"] == nas.load_config(real["out"]).model_dump(mode="json")
    assert plan["data"] == real["data"] and taken["seconds"] < 0.7 * spent["seconds"]
    assert plan["seconds"] == pytest.approx(spent["seconds"], 0.15)
    assert plan["tokens"] == pytest.approx(spent["tokens"], 0 if is_even else 0.15)


@pytest.mark.slow
def test_workers_rehearse_too(untouched):
    given = {"train.steps": 10**5, "workers": 2}
    plan = nas.compare(["sf", "f"], "smoke", given, seeds=2, dry_run=True)
    recipe = plan["config"]["train"]
    assert plan["tokens"] == 4 * 10**5 * recipe["batch_size"] * recipe["segment"]
    assert plan["seconds"] > 20 and untouched()


@pytest.mark.slow
@pytest.mark.parametrize(
    ("preset", "task"),
    [
        ("modern", "lm"),
        ("par", "lm"),
        ("tiny-mlm", "mlm"),
        ("tiny-translate", "translate"),
        ("tiny-image", "image"),
    ],
)
def test_a_long_search_of_any_task_is_planned(preset, task, tmp_path, untouched):
    given = {"train.steps": 4000, "train.batch_size": 2, "train.compile": False, "workers": 1}
    given |= {"search": {"cost": "flops", "budget": 0.8, "race": {"entrants": 2, "shortlist": 2}}}
    given |= {"model.d_model": 16, "search.judging_batches": 1, "eval.max_tokens": 2000}
    if source := write_toy_data(tmp_path, 200).get(task):
        given |= {"data.source": str(source), "data.image_size": 4}
    assert nas.search(preset, given, dry_run=True)["seconds"] > 10 and untouched()


def test_the_command_prints_the_plan_and_leaves_an_earlier_run(trained):
    before = {path: path.stat().st_mtime_ns for path in trained[0].rglob("*")}
    words = ["train", "sf", "--config", "smoke", "--set", "train.steps=7", "--dry-run"]
    answer = CliRunner().invoke(app, [*words, "--out", str(trained[0]), "--overwrite"])
    assert answer.exit_code == 0 and answer.stdout.startswith("time    about ")
    assert "  train.steps=7\n" in answer.stdout and "already holds a run" in answer.stderr
    assert before == {path: path.stat().st_mtime_ns for path in trained[0].rglob("*")}
    assert json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)["dry_run"]


@pytest.mark.parametrize(
    ("settings", "stages"),
    [
        ({"search.budget": 0.7, "prune.heal.steps": 9}, {"own text", "refit", "healing"}),
        ({"prune.drop_attention": 1}, {"gates", "race"}),
        ({"prune.context": 32, "search.cache_budget": 0.6}, {"search", "healing"}),
    ],
)
@pytest.mark.slow
def test_a_language_models_pruning_is_planned(settings, stages, tmp_path, untouched):
    tiny("llama").save_pretrained(tmp_path / "model")
    tokenizer().save_pretrained(tmp_path / "model")
    (text := tmp_path / "a.txt").write_text(
        " ".join(np.random.default_rng(0).choice(WORDS[5:], 4000))
    )
    given = {
        k: v for k, v in QUICK_PRUNING.items() if not (k == "prune" and "prune.context" in settings)
    }
    given |= (
        settings
        | {"data.source": str(text)}
        | ({"search.cost": "latency"} if "prune.context" in settings else {})
    )
    plan = nas.prune(tmp_path / "model", None, given, dry_run=True)
    assert stages < plan["stages"].keys() and min(plan["stages"].values()) >= 0 and untouched()
    assert plan["seconds"] >= sum(plan["stages"].values()) and plan["tokens"] > 0


@pytest.mark.slow
def test_an_embedders_pruning_and_its_comparison_are_planned(tmp_path, untouched):
    model = save(tmp_path / "model", task="embed")
    data = table(tmp_path / "a.jsonl", [{"query": t[:5], "passage": t} for t in texts(99)])
    run = prune(model, data, tmp_path / "run")
    plan = nas.prune(model, None, {"data.source": data, "prune.keep": 0.9}, dry_run=True)
    assert {"latency table", "gradients", "score"} < plan["stages"].keys()
    assert nas.compare([run["out"]], dry_run=True)["tokens"] > 0 and untouched()
