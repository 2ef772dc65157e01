"""Nothing but a run's own files is ever replaced or removed, and one whole run always stands."""

import errno
import json
import os
import random
import shutil
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path

import pytest

from parsearch import nas
from parsearch.evaluate.runtime.ownership import JOURNAL, RECORD, owned_files
from parsearch.search_spaces import InputError

pytestmark = pytest.mark.usefixtures("empty_pictures")

STORED = Path(__file__).parents[2] / "fixtures" / "version-1"
SMALL = {
    "data.source": "text.txt",
    "model": {"d_model": 4, "d_inner": 4},
    "train": {"steps": 4, "batch_size": 2, "segment": 8},
    "search": {"slots": 2, "cost": "flops", "race": {"entrants": 2}, "judging_batches": 1},
    "profile.repeats": 3,
    "checkpoint.every": 1,
    "device": "cpu",
}
TUNING = {"task": "classify", "data.source": "pairs.csv", "train.steps": 2, "device": "cpu"}
PRUNING = {"data.source": "text.txt", "search.cost": "flops", "device": "cpu"}
PRUNING["prune"] = {"drop_attention": 1, "window": 8, "method": "last", "repeats": 3}
train = partial(nas.train, "fs", "smoke", SMALL)
COMMANDS = {
    "train": train,
    "search": partial(nas.search, "smoke", SMALL),
    "compare": partial(nas.compare, ["fs", "f"], "smoke", SMALL, seeds=1),
    "finetune": partial(nas.finetune, "encoder", None, TUNING),
    "prune": partial(nas.prune, "original", None, PRUNING),
    "import": lambda **options: nas.import_checkpoint("bert", **options),
}
# The names that some run writes, their near misses, and what programs leave lying about.
NAMES = """results.csv report.html task.json README.md config.json tokenizer.json predictions.json
    heatmap.png healing.png model.onnx model.safetensors costs.json analysis/entropy.py
    analysis/entropy.csv analysis/divergence.png .20240101.bak .20240101.config.yaml .tmp_notes
    .lock .tmp_cache/a .model-mine/a checkpoint/notes.txt checkpoint/.tmpabcdef
    checkpoint/setup-mine.json checkpoint/train.2.safetensors checkpoint/train.99.safetensors
    checkpoint/train.3.best.safetensors checkpoint/prune-list.json checkpoint/race-0-1.safetensors
    checkpoint/replacement/notes.txt model-00001-of-00002.safetensors tensorboard/events
    additional_chat_templates/mine.jinja""".split()  # noqa: SIM905


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    """A working directory with the runs that the release stored."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "project"))


def plant(folder, names):
    planted = {}
    for path in (Path(folder, name) for name in names):
        if not path.exists():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_text(f"mine: {path}")
            planted[path] = path.read_bytes()
    return planted


def contents(folder):
    return {path: path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def unchanged(files):
    return all(path.is_file() and path.read_bytes() == content for path, content in files.items())


class Killed(BaseException):
    pass


@contextmanager
def failing(folder, number, fatal):
    """The nth change to the disk fails. If that is `fatal`, so does every later one."""
    changes = []

    def counted(real):
        def change(target, *args, **options):
            if isinstance(target, int) or folder in Path(target).parts:
                changes.append(target)
                if fatal and len(changes) >= number:
                    raise Killed
                if len(changes) == number:
                    raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
            return real(target, *args, **options)

        return change

    with pytest.MonkeyPatch.context() as patch, suppress(Killed, InputError, OSError):
        for name in "fsync", "replace", "rename", "unlink", "mkdir":
            patch.setattr(os, name, counted(getattr(os, name)))
        yield changes


def opens(folder):
    """Uses the run as its kind allows, and returns its result."""
    nas.load_config(folder)
    result = json.loads(Path(folder, "result.json").read_text())
    if result["kind"] == "prune":
        nas.load_pruned(folder)
    elif result["kind"] == "search":
        assert nas.export(folder, budget=2)["blocks"]
    elif result["kind"] == "compare":
        assert result["results"][0]["architecture"] in Path(folder, "results.csv").read_text()
    else:
        assert str(nas.load_model(folder)[0].architecture) == result["architecture"]
    return result


def replace_with_a_failure(old, command, names, number, fatal):
    """Returns how many changes the command made."""
    shutil.rmtree("out", ignore_errors=True)
    before, result = contents(shutil.copytree(old, "out")), opens("out")
    before.pop(Path("out", RECORD), None)
    foreign = plant("out", names)
    with failing("out", number, fatal) as changes:
        command(out="out", overwrite=True)
    if opens("out") == result:
        assert unchanged(before)
    assert unchanged(foreign)
    return len(changes)


@pytest.mark.parametrize("kind", COMMANDS)
@pytest.mark.parametrize("cases", [3, pytest.param(40, marks=pytest.mark.slow)])
@pytest.mark.slow
def test_any_failure_leaves_foreign_files_and_one_whole_run(kind, cases, make_bert):
    draw, command = random.Random(f"{kind} {cases}"), COMMANDS[kind]
    shutil.copytree(make_bert(), "bert")
    nas.train("sf", "smoke", SMALL, out="recorded")
    olds = ["recorded", "recorded", "train", "search", "compare", "finetune", "prune"]
    total = replace_with_a_failure("recorded", command, [], float("inf"), False)
    assert opens("out")["kind"] == kind
    for _ in range(cases):
        # Half of the failures come late, where the new run takes the place of the old.
        number = draw.randint(draw.choice([1, total - 25]), total)
        names, old = draw.sample(NAMES, 5), draw.choice(olds)
        replace_with_a_failure(old, command, names, number, draw.random() < 0.5)
    foreign = {path: text for path, text in contents("out").items() if text.startswith(b"mine")}
    try:
        command(out="out", overwrite=True)
    except InputError as error:
        assert any(f"{path} is in the way" in str(error) for path in foreign)
    else:
        assert {*contents("out")} == {*foreign, *(Path("out", n) for n in owned_files(Path("out")))}
    assert unchanged(foreign)


@pytest.mark.slow
@pytest.mark.parametrize("fatal", [False, True])
@pytest.mark.parametrize("old", ["train", "search"])
def test_a_failure_at_every_single_write(old, fatal):
    total = replace_with_a_failure(old, train, [], float("inf"), False)
    for number in range(1, total + 1):
        replace_with_a_failure(old, train, ["checkpoint/notes.txt", ".lock"], number, fatal)


@pytest.mark.parametrize("overwrite", [False, True])
def test_a_run_goes_among_the_users_files(overwrite):
    names = set(NAMES) - {"model.safetensors", "checkpoint/train.2.safetensors"}
    plant("mine", names)
    Path("mine/results.csv").write_text("text\n" + Path("text.txt").read_text())
    foreign = contents("mine")
    given = SMALL | {"data.source": "mine/results.csv"}
    nas.train("sf", "smoke", given, out="mine", overwrite=overwrite)
    nas.train("fs", "smoke", given, out="mine", overwrite=True)
    assert opens("mine")["architecture"] == "fs"
    assert unchanged(foreign)


@pytest.mark.parametrize(
    "name", ["config.yaml", "result.json", "checkpoint", "checkpoint/run.json", RECORD]
)
def test_a_clash_is_refused_by_name_before_the_work(name, stop_after):
    foreign = plant("mine", [name])
    stop_after(1)
    with pytest.raises(InputError, match=f"{name} is in the way"):
        train(out="mine", overwrite=True)
    assert contents("mine") == foreign


def test_a_users_own_result_json_is_no_run():
    Path("mine").mkdir()
    Path("mine/result.json").write_text('{"kind": "train", "accuracy": 1}')
    with pytest.raises(InputError, match="in the way"):
        train(out="mine", overwrite=True)


@pytest.mark.parametrize("old", sorted(path.parent.name for path in STORED.glob("*/config.yaml")))
def test_a_run_of_the_release_is_replaced_whole_and_alone(old):
    foreign = plant(old, set(NAMES) - {"model.safetensors"})
    train(out="fresh")
    train(out=old, overwrite=True)
    assert unchanged(foreign)
    left = {path.relative_to(old) for path in contents(old) if path not in foreign}
    assert left == {path.relative_to("fresh") for path in contents("fresh")}


def test_a_run_of_the_release_resumes_among_foreign_files():
    foreign = plant("unfinished-train", set(NAMES) - {"model.safetensors"})
    found = nas.train("sfr", out="unfinished-train", resume=True)
    assert found["loss"] == pytest.approx(opens("train")["loss"], abs=1e-4)
    assert unchanged(foreign)


def test_a_replacement_resumes_while_the_old_run_stands(stop_after, outcome):
    before = contents("train")
    with stop_after(3):
        train(out="train", overwrite=True)
    assert opens("train")["architecture"] == "sfr" and unchanged(before)
    with pytest.raises(InputError, match="unfinished run"):
        train(out="train")
    assert nas.train("fs", out="train", resume=True)["resumed"]
    train(out="fresh")
    assert outcome(Path("train")) == outcome(Path("fresh"))
    assert sorted(os.listdir("train/checkpoint")) == ["run.json", "train.4.safetensors"]  # noqa: PTH208


def test_a_run_that_was_deleted_by_hand_leaves_no_claim():
    train(out="run")
    shutil.rmtree("run/checkpoint")
    Path("run/result.json").unlink()
    with pytest.raises(InputError, match=r"config\.yaml is in the way"):
        train(out="run", overwrite=True)


def test_checkpoints_may_lie_behind_a_link(tmp_path):
    (tmp_path / "disk").mkdir()
    Path("run").mkdir()
    Path("run/checkpoint").symlink_to(tmp_path / "disk")
    for _ in range(2):
        train(out="run", overwrite=True)
    assert {path.name for path in contents(tmp_path / "disk")} == {
        "run.json",
        "train.4.safetensors",
    }


def test_an_input_that_the_old_run_wrote_stays():
    Path("compare/results.csv").write_text("text\n" + Path("text.txt").read_text())
    table, given = Path("compare/results.csv").read_bytes(), {"data.source": "compare/results.csv"}
    with pytest.raises(InputError, match=r"results\.csv is an input"):
        nas.compare("sf", "smoke", SMALL | given, out="compare", overwrite=True)
    nas.train("sf", "smoke", SMALL | given, out="compare", overwrite=True)
    assert Path("compare/results.csv").read_bytes() == table
    before = contents("search")
    with pytest.raises(InputError, match="is an input"):
        nas.train("search", out="search", overwrite=True)
    assert contents("search") == before


@pytest.mark.parametrize("name", ["../text.txt", "link/text.txt", "ABSOLUTE"])
def test_a_record_or_journal_cannot_reach_out_of_its_folder(name):
    name = name.replace("ABSOLUTE", str(Path("text.txt").resolve()))
    train(out="run")
    Path("run/link").symlink_to(Path.cwd())
    with Path("run", RECORD).open("a") as record:
        record.write(json.dumps({"wrote": name}))
    train(out="run", overwrite=True)
    journal = {"format_version": 1, "moves": {}, "removed": [name]}
    Path("run", JOURNAL).write_text(json.dumps(journal))
    with pytest.raises(InputError, match="damaged"):
        nas.export("run")
    assert Path("text.txt").exists()


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (partial(nas.export, "search", out="search/result.json"), "belongs to the run"),
        (partial(nas.export, "search", out="train/checkpoint/run.json"), "belongs to the run"),
        (partial(nas.export, "train", out="text.txt"), "is an input"),
        (partial(nas.export, "train", out="train"), "is a folder"),
        (partial(nas.export, "train", format="onnx"), r"model\.onnx is in the way"),
        (partial(nas.export, "train", format="onnx", out="a.onnx"), r"a\.onnx\.data is in the"),
        (partial(nas.plot, "search", out="map.png"), r"map-curves\.png is in the way"),
        (partial(nas.analyze, "train"), r"entropy\.csv is in the way"),
        (partial(nas.analyze, "train", out="."), r"entropy\.png is in the way"),
        (partial(nas.predict, "finetune", [("1", "1")], out="pairs.csv"), "is an input"),
        (partial(nas.predict, "finetune", [("1", "1")], out="finetune/task.json"), "belongs"),
        (partial(nas.measure_costs, "search/costs.json", overwrite=True), "belongs to the run"),
        (partial(nas.measure_costs, "text.txt", "smoke", SMALL, overwrite=True), "is an input"),
        (partial(nas.measure_costs, "my.yaml", "my.yaml", overwrite=True), "is an input"),
    ],
)
def test_other_outputs_spare_runs_inputs_and_unnamed_files(command, cause):
    mine = "train/model.onnx a.onnx.data map-curves.png train/analysis/entropy.csv entropy.png"
    plant(".", mine.split())
    Path("my.yaml").write_text("preset: smoke")
    before = contents(".")
    with pytest.raises(InputError, match=cause):
        command()
    assert contents(".") == before


def test_an_analysis_can_be_made_again_and_goes_with_its_model():
    for out in None, None, "elsewhere", "elsewhere":
        assert len(nas.analyze("train", tokens=16, out=out)["files"]) == 4
    train(out="train", overwrite=True)
    assert not Path("train/analysis").exists()


@pytest.mark.skipif(os.name != "posix", reason="needs flock")
@pytest.mark.parametrize("number", [errno.ENOSYS, errno.ENOLCK])
def test_a_killed_run_resumes_on_a_file_system_without_locks(number, monkeypatch):
    def refuse(*_):
        raise OSError(number, os.strerror(number))

    monkeypatch.setattr("fcntl.flock", refuse)
    with failing("run", 30, fatal=True):
        train(out="run")
    assert train(out="run", resume=True)["resumed"]
    assert not list(Path("run").rglob(".*"))
