"""Going on from a trained run, and watching a training."""

import json
import re
import shutil
import signal
from functools import partial
from pathlib import Path

import pytest
import torch

from parsearch import nas
from parsearch.evaluate.training.dataloader import TextBatches
from parsearch.search_spaces import InputError
from parsearch.supernet.weights import read_tensors, write_tensors

pytestmark = pytest.mark.usefixtures("empty_pictures")

STILL = {"train.steps": 1, "train.lr": 1e-12}


def log(folder):
    return list(map(json.loads, (folder / "metrics.jsonl").read_text().splitlines()))


def test_it_starts_from_the_weights_and_learns_on_from_other_batches(
    trained, tmp_path, monkeypatch
):
    folder, first = trained
    still = nas.train(None, None, STILL, start=folder, out=tmp_path / "still")
    assert still["started_from"]["loss"] == first["loss"] == pytest.approx(still["loss"], abs=1e-6)
    seeds, take = set(), TextBatches.take
    monkeypatch.setattr(TextBatches, "take", lambda b, *given: seeds.add(b.seed) or take(b, *given))
    second = nas.train(start=folder, out=tmp_path / "second")
    third = nas.train("sfrf", start=tmp_path / "second", out=tmp_path / "third")
    assert third["loss"] < second["loss"] < first["loss"]
    assert third["started_from"]["steps"] == 60 and seeds == {30, 60}
    rates = [nas.load_config(tmp_path / name).train.lr for name in ("still", "second", "third")]
    assert rates == pytest.approx([1e-12, 0.3 * 0.006, 0.3 * 0.006 / 2**0.5], 0.01)
    nas.train(tmp_path / "third", None, {"train.steps": 1}, out=tmp_path / "afresh")
    assert nas.load_config(tmp_path / "afresh").train.lr == 0.006


def test_new_text_keeps_the_tokenizer_and_names_what_it_lacks(trained, tmp_path):
    (text := tmp_path / "new.txt").write_text("the ship is at the quay ☂ now\n" * 99, "utf-8")
    given = {"data.source": str(text), "train.steps": 3}
    with nas.show_progress() as shown:
        result = nas.train(None, "modern", given, start=trained[0], out=tmp_path / "run")
    [warning] = [each for each in result["warnings"] if "cannot hold" in each]
    assert "3.3" in warning and "'☂'" in warning and warning in shown
    ours, theirs = (nas.load_model(run) for run in (tmp_path / "run", trained[0]))
    assert ours[1].fingerprint == theirs[1].fingerprint and ours[0].config == theirs[0].config
    assert nas.load_config(tmp_path / "run").train.optimizer == "muon"

    text.write_text("東京の天気\n" * 500, "utf-8")
    with pytest.raises(InputError, match=r"cannot hold 83\.\d+% .*'東'.*from scratch"):
        nas.train(None, None, given, start=trained[0], out=tmp_path / "never")
    assert not (tmp_path / "never").exists()


def test_a_longer_context_with_another_base_of_rope(trained, tmp_path):
    given = STILL | {"train.segment": 64, "model.rope_base": 50_000}
    result = nas.train(None, None, given, start=trained[0], out=tmp_path)
    model, earlier = nas.load_model(tmp_path)[0], nas.load_model(trained[0])[0]
    assert model.config.rope_base == 50_000 and result["settings"]["segment"] == 64
    torch.testing.assert_close(model.state_dict(), earlier.state_dict())
    assert nas.evaluate(tmp_path)["loss"] == result["loss"]


@pytest.mark.parametrize(
    ("architecture", "given", "message"),
    [
        (None, {"model.d_model": 32}, "need model.d_model=16"),
        (None, {"data.tokenizer": "bpe"}, "need data.tokenizer=auto"),
        ("sf", {}, "leave ARCH out"),
    ],
)
def test_what_the_weights_cannot_follow_is_refused(trained, tmp_path, architecture, given, message):
    with pytest.raises(InputError, match=message):
        nas.train(architecture, None, given, start=trained[0], out=tmp_path / "run")


def test_weights_of_a_newer_format_are_refused(trained, tmp_path):
    file = shutil.copytree(trained[0], tmp_path / "newer") / "model.safetensors"
    tensors, metadata = read_tensors(trained[0] / file.name)
    write_tensors(tensors, file, metadata | {"format_version": "99"})
    with pytest.raises(InputError, match="newer format version 99"):
        nas.train(start=file.parent, out=tmp_path / "run")


def test_the_earlier_run_is_never_replaced_and_a_stopped_one_resumes(tmp_path, stop_after, outcome):
    def begin(seed):
        nas.train(
            "sf", "smoke", {"seed": seed, "train.steps": 6}, out=tmp_path / "a", overwrite=True
        )

    def go_on(name):
        return nas.train(start=tmp_path / "a", out=tmp_path / name, resume=True)

    begin(0)
    with pytest.raises(InputError, match="is an input"):
        nas.train(start=tmp_path / "a", out=tmp_path / "a", overwrite=True)
    for name in "stopped", "orphan":
        with stop_after(3, signal.SIGTERM):
            go_on(name)
    assert go_on("stopped")["started_from"] == go_on("whole")["started_from"]
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")
    begin(1)
    with pytest.raises(InputError, match="weights was"):
        go_on("orphan")


def test_validation_during_a_training_changes_nothing_and_ends_on_its_score(trained, tmp_path):
    result = nas.train("sfrf", "smoke", {"eval.every": 12}, out=tmp_path)
    watched = [entry for entry in log(tmp_path) if "valid_loss" in entry]
    assert [entry["step"] for entry in watched] == [12, 24, 30]
    assert (
        watched[0]["valid_loss"] > watched[-1]["valid_loss"] == trained[1]["loss"] == result["loss"]
    )
    assert watched[-1].get("valid_recall") == result["recall"]["loss"]
    assert (tmp_path / "curves.png").exists() and not (trained[0] / "curves.png").exists()


@pytest.mark.slow
def test_a_comparison_an_encoder_and_its_classifier_are_watched_too(tmp_path):
    given = {"eval.every": 3, "train.steps": 6}
    compared = nas.compare(["sf"], "smoke", given, seeds=2, out=tmp_path / "compare")
    ends = [entry["valid_loss"] for entry in log(tmp_path / "compare") if entry["step"] == 6]
    assert ends == compared["results"][0]["losses"]
    nas.train("sf", "smoke", given | {"task": "mlm"}, out=tmp_path / "mlm")
    more = nas.train(start=tmp_path / "mlm", out=tmp_path / "more")
    assert log(tmp_path / "mlm")[-1]["valid_loss"] == more["started_from"]["loss"]
    (table := tmp_path / "labels.csv").write_text(
        "text,label\n" + "".join(f"a {k},{k % 2}\n" for k in range(40))
    )
    given |= {"data.source": str(table), "task": "classify"}
    nas.finetune(tmp_path / "more", None, given, out=tmp_path / "tuned")
    assert sum("valid_loss" in entry for entry in log(tmp_path / "tuned")) == 2
    assert (tmp_path / "tuned" / "curves.png").exists()


@pytest.mark.slow
def test_mlflow_gets_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_DISABLE_TELEMETRY", "true")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    monkeypatch.setenv("MLFLOW_TRACKING_URI", (tmp_path / "store").as_uri())
    given = {"mlflow": True, "eval.every": 2, "train.steps": 4}
    nas.train("sf", "smoke", given, out=tmp_path / "run")
    client = pytest.importorskip("mlflow").MlflowClient()
    [run] = client.search_runs([client.get_experiment_by_name("parsearch").experiment_id])
    assert (run.info.run_name, run.info.status) == ("run/train", "FINISHED")
    for key in "loss", "valid_loss":
        found = [(m.step, m.value) for m in client.get_metric_history(run.info.run_id, key)]
        assert found == [(row["step"], row[key]) for row in log(tmp_path / "run") if key in row]


@pytest.mark.slow
def test_weights_and_biases_gets_the_log(tmp_path, monkeypatch):
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in "CACHE", "CONFIG", "DATA":
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(tmp_path / name))
    result = nas.train("sf", "smoke", {"wandb": True, "eval.every": 9}, out=tmp_path / "run")
    pytest.importorskip("wandb").teardown()
    [stored] = (tmp_path / "run").glob("wandb/offline-run-*/*.wandb")
    assert b"valid_loss" in stored.read_bytes() and b"run/train" in stored.read_bytes()
    assert repr(result["loss"]).encode() in stored.read_bytes()


@pytest.mark.slow
@pytest.mark.parametrize("architecture", ["sf", "crf"])
def test_the_manuals_lines_train_an_export(architecture, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("input.txt").write_text("the ferry is late, and the tide is high. " * 400)
    given = {"data.source": "input.txt", "train.steps": 2, "model.d_model": 32}
    nas.train(architecture, "modern", given, out="run")
    nas.export("run", format="transformers", out="my-model")
    manual = (Path(__file__).parents[3] / "docs" / "training.md").read_text("utf-8")
    [lines] = re.findall(r"```python\n(.*?Trainer.*?)```", manual, re.DOTALL)
    exec(lines, names := {})
    row = names["rows"][0]["input_ids"][None]
    load = partial(names["AutoModelForCausalLM"].from_pretrained, trust_remote_code=True)
    before, after = (load(name)(row, labels=row).loss for name in ("my-model", "my-tuned-model"))
    assert after < 0.95 * before


@pytest.mark.parametrize(
    ("architecture", "preset", "settings", "kind"),
    [
        ("sfsf", "modern", {}, "Qwen3ForCausalLM"),
        ("w[size=4]frc", "modern", {"model.tie_embeddings": False}, "ParsearchForCausalLM"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in [
                ("sfcf", "modern", {}, "Lfm2ForCausalLM"),
                ("sfdf", "modern", {}, "Qwen3_5ForCausalLM"),
                ("sf", "modern", {"model.qk_norm": False}, "LlamaForCausalLM"),
                ("sfr", "smoke", {"model.positions": "relative"}, "ParsearchForCausalLM"),
                ("sf", "smoke", {"task": "mlm", "model.norm": "post"}, "BertForMaskedLM"),
            ]
        ),
    ],
)
def test_an_export_goes_on_as_its_run_would(architecture, preset, settings, kind, tmp_path):
    (text := tmp_path / "secret.txt").write_text("the ferry is late, the tide is high. " * 200)
    data = {"data.source": str(text)}
    given = data | settings | {"train.steps": 3, "model.d_model": 16}
    first = nas.train(architecture, preset, given, out=tmp_path / "run")
    assert nas.export(first["out"], format="transformers", out=tmp_path / "hf")["class"] == kind
    assert "secret" not in (tmp_path / "hf" / "parsearch-model.json").read_text()
    weights = nas.load_model(first["out"])[0].state_dict()
    shutil.rmtree(first["out"])
    with pytest.raises(InputError, match="names no data"):
        nas.train(start=tmp_path / "hf", out=tmp_path / "more")
    still = STILL | {"train.muon_lr": 1e-12}
    more = nas.train(None, None, data | still, start=tmp_path / "hf", out=tmp_path / "more")
    assert more["started_from"]["loss"] == pytest.approx(first["loss"], abs=1e-5)
    assert more["started_from"]["steps"] == 3
    torch.testing.assert_close(nas.load_model(more["out"])[0].state_dict(), weights)


def test_an_export_that_cannot_be_taken_back_is_refused(tmp_path):
    nas.train("sf", "smoke", {"train.steps": 1, "model.d_embed": 8}, out=tmp_path / "run")
    folder = nas.export(tmp_path / "run", format="transformers")["out"]
    with pytest.raises(InputError, match="cannot be taken back"):
        nas.train(None, None, {"data.source": "pydoc"}, start=folder, out=tmp_path / "more")
