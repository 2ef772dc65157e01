import os
import shlex
import signal
import subprocess
import sys
import time
from functools import partial

import pytest
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from parsearch import nas
from parsearch.experiments.benchmarks import kills
from parsearch.search_spaces import InputError

pytestmark = pytest.mark.usefixtures("empty_pictures")

# With dropout, memory, short epochs and log entries that span steps, all state matters.
STATEFUL = {
    "model": {"dropout": 0.1, "positions": "relative"},
    "train": {"steps": 130, "memory": 8, "accumulation": 2},
    "search": {"cost": "flops", "slots": 4, "judging_batches": 2, "par": {"stable": None}},
    "checkpoint.every": 7,
}
posix = pytest.mark.skipif(os.name != "posix", reason="needs POSIX signals")


@pytest.fixture
def settings(tmp_path):
    (tmp_path / "text.txt").write_text("".join(f"{k * k} is {k} squared\n" for k in range(90)))
    return STATEFUL | {"data.source": str(tmp_path / "text.txt")}


@pytest.mark.slow
@pytest.mark.parametrize("method", ["race", "par"])
def test_a_search_stopped_in_every_phase_ends_the_same(
    method, settings, tmp_path, stop_after, outcome
):
    settings |= {
        "search.method": method,
        "search.blocks": "sfirc",  # With Muon, most matrices have no state at first.
        "train.optimizer": "muon",
        "search.race.entrants": 3,
        "search.race.first_round": 0.07,
    }
    search = partial(nas.search, "smoke", settings)
    search(out=tmp_path / "whole")
    for stop in range(10 if method == "par" else 14):
        with stop_after(13, signal.SIGTERM if stop % 3 else None):
            search(out=tmp_path / "run", resume=True)
    assert bool(list(tmp_path.glob("run/checkpoint/race-*"))) == (method == "race")
    assert search(out=tmp_path / "run", resume=True)["resumed"]
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")
    left = sorted(path.name for path in (tmp_path / "run" / "checkpoint").iterdir())
    assert left == ["run.json", "supernet.safetensors"]


@pytest.mark.parametrize(
    ("blocks", "recipe"),
    [
        ("sfr", {"optimizer": "lamb"}),
        ("sfr", {"optimizer": "sgd"}),
        ("sfr", {"precision": "float16"}),
        ("scdb", {"optimizer": "muon"}),
    ],
    ids=str,
)
def test_a_training_ends_the_same(blocks, recipe, settings, tmp_path, stop_after, outcome):
    settings |= {"train.steps": 30} | {f"train.{key}": value for key, value in recipe.items()}
    whole = nas.train(blocks, "smoke", settings, out=tmp_path / "whole")
    with stop_after(11, signal.SIGINT) as caught:
        nas.train(blocks, "smoke", settings, out=tmp_path / "run")
    assert caught.value.folder == tmp_path / "run"
    assert len((tmp_path / "run" / "metrics.jsonl").read_text().splitlines()) == 11
    with stop_after(9):
        nas.train(blocks, out=tmp_path / "run", resume=True)  # The settings are the run's own.
    moved = (tmp_path / "run").rename(tmp_path / "moved")
    result = nas.train(blocks, out=moved, resume=True)
    assert outcome(moved) == outcome(tmp_path / "whole")
    assert result["loss"] == whole["loss"]
    stop_after(1)  # A finished run takes no step.
    assert nas.train(blocks, out=moved, resume=True) == result


def test_a_comparison_keeps_its_rivals_and_finished_trainings(
    settings, tmp_path, stop_after, outcome
):
    compare = partial(nas.compare, "sf", "smoke", settings | {"train.steps": 10}, seeds=2, random=1)
    compare(out=tmp_path / "whole")
    with stop_after(29):
        compare(out=tmp_path / "run")
    stop_after(14)  # Three steps of the third training are left, and the fourth's ten.
    compare(out=tmp_path / "run", resume=True)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "whole")


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"model.d_model": 32}, "model.d_model was 16 and is now 32"),
        ({"seed": 1, "train.lr": 0.1}, "seed was 0 and is now 1; train.lr was 0.006"),
        ({"data.source": "pydoc"}, "the train text is not the same.*data.source was"),
    ],
)
def test_resuming_something_else_is_refused(change, cause, settings, tmp_path, stop_after):
    with stop_after(8):
        nas.train("sf", "smoke", settings, out=tmp_path / "run")
    before = {path: path.read_bytes() for path in tmp_path.glob("run/**/*.*")}
    with pytest.raises(InputError, match=cause):
        nas.train("sf", "smoke", settings | change, out=tmp_path / "run", resume=True)
    with pytest.raises(InputError, match="architecture was sf and is now fs"):
        nas.train("fs", out=tmp_path / "run", resume=True)
    with pytest.raises(InputError, match="not of 'search'"):
        nas.search(out=tmp_path / "run", resume=True)
    with pytest.raises(InputError, match=r"unfinished run\. Add --resume"):
        nas.train("sf", "smoke", settings, out=tmp_path / "run")
    with pytest.raises(InputError, match=r"not a finished run.*--resume"):
        nas.evaluate(tmp_path / "run")
    assert {path: path.read_bytes() for path in tmp_path.glob("run/**/*.*")} == before


def test_the_text_may_move_but_not_change_and_the_batch_may_be_cut_anew(
    settings, tmp_path, stop_after
):
    settings |= {"model.dropout": 0, "train.steps": 20}
    whole = nas.train("sf", "smoke", settings, out=tmp_path / "whole")
    with stop_after(8):
        nas.train("sf", "smoke", settings, out=tmp_path / "run")
    text = (tmp_path / "text.txt").read_text()
    (tmp_path / "copy.txt").write_text(text)
    (tmp_path / "text.txt").write_text(text.replace("25", "52", 1))
    with pytest.raises(InputError, match="train text is not the same"):
        nas.train("sf", out=tmp_path / "run", resume=True)
    changes = {"data.source": str(tmp_path / "copy.txt"), "train.accumulation": 3}
    result = nas.train("sf", None, changes, out=tmp_path / "run", resume=True)
    assert result["loss"] == pytest.approx(whole["loss"], abs=1e-4)
    assert "accumulation was 2" in result["warnings"][0]


def test_tensorboard_shows_each_step_once(settings, tmp_path, stop_after, outcome):
    settings |= {"tensorboard": True, "train.steps": 12}
    with stop_after(10):
        nas.train("sf", "smoke", settings, out=tmp_path / "run")
    nas.train("sf", out=tmp_path / "run", resume=True)
    events = EventAccumulator(str(tmp_path / "run" / "tensorboard" / "train")).Reload()
    expected = [(entry["step"], entry["loss"]) for entry in outcome(tmp_path / "run")["metrics"]]
    assert [(event.step, event.value) for event in events.Scalars("loss")] == expected


@pytest.mark.slow
@posix
def test_sigterm_saves_the_workers_and_prints_a_command_that_resumes(tmp_path, outcome):
    settings = {"workers": 2, "train.steps": 300, "checkpoint.every": 50, "search.cost": "flops"}
    words = [
        "compare",
        "sf",
        "--seeds=2",
        "--config=smoke",
        *(f"--set={k}={v}" for k, v in settings.items()),
    ]
    process = subprocess.Popen(
        [sys.executable, "-m", "parsearch.nas", *words],
        cwd=tmp_path,
        stderr=subprocess.PIPE,
        text=True,
    )
    folder = tmp_path / "runs" / "compare-1"
    while process.poll() is None and not list(folder.glob("checkpoint/training-*")):
        time.sleep(0.01)
    process.send_signal(signal.SIGSTOP)  # so that it cannot finish meanwhile
    with pytest.raises(InputError, match="Another parsearch process"):
        nas.compare("sf", out=folder, resume=True)
    process.terminate()
    process.send_signal(signal.SIGCONT)
    printed = process.communicate()[1]
    assert process.returncode == 128 + signal.SIGTERM
    subprocess.run(shlex.split(printed.splitlines()[-1]), cwd=tmp_path, check=True)
    nas.compare("sf", "smoke", settings | {"workers": 1}, seeds=2, out=tmp_path / "whole")
    assert outcome(folder) == outcome(tmp_path / "whole")


@pytest.mark.slow
@posix
def test_sigkill_loses_one_interval_at_most(tmp_path):
    shorter = {"train.steps": 60, "search.race.entrants": 2, "search.judging_batches": 2}
    found = kills.kill_repeatedly(kills.SETTINGS | shorter, 6, 0, tmp_path)
    assert found["kills"] >= 4
    assert found["most_steps_repeated"] <= found["interval"]
    assert (found["same_result"], found["leftovers"]) == (True, [])
