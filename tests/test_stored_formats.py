"""What a release has stored must open, whole, in every later one."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from torch.nn.functional import cross_entropy

from parsearch import nas
from parsearch.evaluate.measure.recall import read_trigrams
from parsearch.nas.pruning.texts import open_texts
from parsearch.supernet.pretrained.families import FAMILIES
from parsearch.supernet.pretrained.modeling_parsearch import ParsearchForCausalLM

FIXTURES = Path(__file__).with_name("fixtures")


@pytest.fixture(params=sorted(path.parent.name for path in FIXTURES.glob("version-*/train")))
def stored(request, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / request.param, tmp_path / "stored"))
    return lambda name: json.loads(Path(name, "result.json").read_text())


def test_a_trained_model(stored):
    assert nas.evaluate("train", split="valid")["loss"] == pytest.approx(
        stored("train")["loss"], abs=1e-5
    )
    assert len(nas.generate("train", "1+", tokens=5)["text"]) == 7


def test_an_encoder_and_its_classifier(stored):
    assert nas.evaluate("encoder", split="valid")["loss"] == pytest.approx(
        stored("encoder")["loss"], abs=1e-5
    )
    written = map(json.loads, Path("finetune/predictions.jsonl").read_text().splitlines())
    for row in written:
        [found] = nas.predict("finetune", [(row["text"], row["pair"])])["predictions"]
        assert found["prediction"] == row["prediction"]
        assert found["probability"] == pytest.approx(row["probability"], abs=1e-5)
    nas.finetune("encoder", out="unfinished-finetune", resume=True)
    ends = (
        nas.load_model(run)[0].head.output.weight for run in ("finetune", "unfinished-finetune")
    )
    assert next(ends).allclose(next(ends), atol=1e-4)


def test_a_search(stored):
    assert nas.export("search")["cost"] == stored("search")["cost"]
    assert nas.export("search", budget=0.8)["cost"] <= 0.8
    assert len(nas.plot("search")["files"]) == 3


def test_a_pruned_model(stored):
    model, tokenizer = nas.load_pruned("prune")
    _, scoring, _ = open_texts(nas.load_config("prune"), tokenizer, FAMILIES["gpt2"])
    batch = scoring.get(range(stored("prune")["scored"]["windows"]))
    loss = cross_entropy(model(batch.tokens).logits[batch.scored], batch.targets)
    assert loss.exp().item() == pytest.approx(stored("prune")["perplexity_after"], 1e-4)


@pytest.mark.usefixtures("empty_pictures")
def test_a_cost_table(stored):
    result = nas.search("search", {"search.cost": "latency"}, costs="costs.json", out="new")
    assert result["table_check"] == json.loads(Path("costs.json").read_text())["check"]


@pytest.mark.usefixtures("empty_pictures")
def test_a_cost_table_without_cache_sizes_serves_a_cache_budget(stored):
    given = {"search.cost": "latency", "search.cache_budget": 0.5}
    assert nas.search("search", given, costs="costs.json", out="new")["cache"] <= 0.5


@pytest.mark.usefixtures("empty_pictures")
@pytest.mark.parametrize(
    ("name", "given", "options", "figures"),
    [
        ("train", ["sfr"], {}, lambda result: result["loss"]),
        ("prune", ["original"], {}, lambda result: np.log(result["perplexity_after"])),
        ("search", [], {}, lambda result: [entry["losses"][0] for entry in result["race"]]),
        ("compare", [["sf", "f"]], {"seeds": 1}, lambda r: [row["loss"] for row in r["results"]]),
    ],
)
def test_an_unfinished_run_ends_as_the_finished_one_did(stored, name, given, options, figures):
    result = getattr(nas, name)(*given, **options, out=f"unfinished-{name}", resume=True)
    np.testing.assert_allclose(figures(result), figures(stored(name)), atol=1e-4)
    assert not any("damaged" in warning for warning in result["warnings"])


def test_an_end_of_document_token_and_a_replacement_under_way(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-2", tmp_path / "stored"))
    loss = json.loads(Path("documents/result.json").read_text())["loss"]
    _, tokenizer = nas.load_model("documents")
    assert tokenizer.end_of_document == tokenizer.size - 1
    assert nas.evaluate("documents", split="valid")["loss"] == pytest.approx(loss, abs=1e-5)
    assert nas.export("replacing")["architecture"] == "f"
    result = nas.train("sf", out="replacing", resume=True)
    assert result["resumed"] and result["loss"] == pytest.approx(loss, abs=1e-4)
    assert not Path("replacing/checkpoint/replacement").exists()


def test_a_current_decoder_with_its_trigrams_and_muons_state(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-2", tmp_path / "stored"))
    stored = json.loads(Path("modern/result.json").read_text())
    scored = nas.evaluate("modern", split="valid")
    resumed = nas.train(stored["architecture"], out="unfinished-modern", resume=True)
    assert resumed["resumed"] and stored["recall"]["tokens"]
    np.testing.assert_array_equal(*map(read_trigrams, [Path("modern"), Path("unfinished-modern")]))
    for found in scored, resumed:
        assert found["loss"] == pytest.approx(stored["loss"], abs=1e-4)
        assert found["recall"] == pytest.approx(stored["recall"], abs=1e-3)


def test_a_search_over_widths_and_budgets(tmp_path, monkeypatch, empty_pictures):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-2", tmp_path / "stored"))
    stored = json.loads(Path("widths/result.json").read_text())
    resumed = nas.search(out="unfinished-widths", resume=True)
    assert len(nas.plot("widths")["files"]) == 4
    for point, again in zip(stored["front"], resumed["front"], strict=True):
        for found in again, nas.export("widths", budget=point["budget"]):
            assert all(found[key] == point[key] for key in ("architecture", "d_model", "cost"))


def test_a_table_of_llama_cpp_and_an_exported_folder(tmp_path, monkeypatch, empty_pictures):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-3", tmp_path / "stored"))
    monkeypatch.setenv("PATH", "")  # The table is all that a search needs.
    given = {"search": {"cost": "decode", "slots": 4, "budget": 1}}
    found = nas.search("shipped", given, costs="costs.json", out="search")
    assert found["runtime"] == "llama.cpp" and found["cost"] <= 1 and len(found["path"]) == 4
    tokens = torch.tensor([[1, 2, 3, 4]])
    logits = ParsearchForCausalLM.from_pretrained("exported")(tokens).logits
    torch.testing.assert_close(logits.log_softmax(-1), nas.load_model("shipped")[0](tokens))
    assert not nas.export("shipped", format="transformers", out="exported")["stock"]


def test_a_narrowed_model_and_its_measurements(tmp_path, monkeypatch, empty_pictures):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-3", tmp_path / "stored"))
    stored = json.loads(Path("narrow/result.json").read_text())
    assert nas.load_pruned("narrow")[0].config.sublayers_version == 2
    assert nas.evaluate("narrow")["perplexity"] == pytest.approx(stored["perplexity_after"], 1e-4)
    monkeypatch.setattr("parsearch.nas.pruning.calibration.nest_each", None)
    assert nas.prune("narrow", None, {"search.budget": 0.6}, out="less")["cost"] <= 0.6


def test_a_model_with_sliding_windows(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-3", tmp_path / "stored"))
    stored = json.loads(Path("windows/result.json").read_text())
    assert nas.load_pruned("windows")[0].config.windows_version == 1
    assert nas.evaluate("windows")["perplexity"] == pytest.approx(stored["perplexity_after"], 1e-4)


def test_a_pruned_model_with_a_task(tmp_path, monkeypatch, empty_pictures):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-3", tmp_path / "stored"))
    stored = json.loads(Path("classifier/result.json").read_text())
    assert nas.evaluate("classifier")["metrics"] == pytest.approx(stored["metrics_after"], 1e-3)
    assert Path(nas.plot("classifier")["files"][0]).name == "front.png"
    assert nas.prune("classifier", None, {"search.budget": 0.6}, out="less")["cost"] <= 0.6


def test_a_translator_an_image_model_and_their_like(tmp_path, monkeypatch, empty_pictures):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-3", tmp_path / "stored"))
    for name in "translator", "image", "image-classifier", "wikihop", "hotpotqa":
        stored = json.loads(Path(name, "result.json").read_text())
        found = nas.evaluate(name, split="valid")
        key = "loss" if "loss" in stored else "metrics"
        assert found[key] == pytest.approx(stored[key], abs=1e-4)
    assert nas.export("translator-search", budget=0.95)["cost"] <= 0.95
    assert nas.plot("translator-search")["files"]


@pytest.mark.parametrize(
    ("name", "twin", "figure"),
    [
        ("narrow", "healed", "perplexity_unhealed"),
        ("healing", "healed", "perplexity_after"),
        ("windows", "windows", "perplexity_after"),
        ("translator", "longer-translator", "loss"),
        ("image", "longer-image", "loss"),
    ],
)
def test_an_unfinished_run_of_the_third_version_ends_as_its_twin(
    name, twin, figure, tmp_path, monkeypatch, empty_pictures
):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-3", tmp_path / "stored"))
    stored = json.loads(Path(twin, "result.json").read_text())
    start = stored["model"] if stored["kind"] == "prune" else stored["architecture"]
    result = getattr(nas, stored["kind"])(start, out=f"unfinished-{name}", resume=True)
    assert result["resumed"] and result["architecture"] == stored["architecture"]
    assert result[figure] == pytest.approx(stored[figure], rel=1e-4)


def test_a_pruned_model_of_the_first_version_is_no_dead_end(stored, empty_pictures):
    assert nas.evaluate("prune")["perplexity"] == pytest.approx(
        stored("prune")["perplexity_after"], 1e-4
    )
    healed = nas.prune("prune", None, {"prune.heal.steps": 2}, out="healed")
    assert healed["healing"]["steps"] == 2 + stored("prune")["healing"]["steps"]


def test_a_sharded_checkpoint_and_a_trained_winner(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-4", tmp_path / "stored"))
    for run, found in (
        ("sharded", nas.train("sfc", out="unfinished-sharded", resume=True)),
        ("winner/model", nas.evaluate("winner/model", split="valid")),
    ):
        expected = json.loads(Path(run, "result.json").read_text())
        assert found["loss"] == pytest.approx(expected["loss"], abs=1e-5)


def test_a_model_that_chats_and_its_export(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(FIXTURES / "version-4", tmp_path / "stored"))
    loss = json.loads(Path("chat/result.json").read_text())["loss"]
    assert nas.evaluate("chat", split="valid")["loss"] == pytest.approx(loss, abs=1e-5)
    given = {"data.source": "chats.jsonl", "train.steps": 1}
    more = nas.train(None, None, given, start="exported-chat", out="more")
    assert more["started_from"]["loss"] == pytest.approx(loss, abs=1e-5)


def test_an_earlier_run_keeps_the_batch_at_which_it_timed(tmp_path):
    run = shutil.copytree(FIXTURES / "version-1" / "search", tmp_path / "run")
    values = yaml.safe_load((run / "config.yaml").read_text())

    def timed(cost, size, given=None):
        values["search"]["cost"], values["profile"]["batch_size"] = cost, size
        (run / "config.yaml").write_text(yaml.safe_dump(values))
        return nas.load_config(run, given).profile_lengths.batch_size

    assert [timed("latency", 16), timed("latency", 8)] == [16, 8]
    assert timed("decode", 16) == timed("decode", 8) == 1
    assert timed("latency", 16, {"search.cost": "decode"}) == 1
    assert timed("decode", 8, {"profile.batch_size": 8}) == 8


def test_an_earlier_run_resumes_by_the_line_that_began_it(stored):
    settings = {"data.source": "text.txt", "model": {"d_model": 4, "d_inner": 4}, "device": "cpu"}
    settings["train"] = {"steps": 12, "batch_size": 2, "segment": 8, "memory": 4}
    found = nas.train("sfr", "smoke", settings, out="unfinished-train", resume=True)
    assert found["resumed"] and found["loss"] == pytest.approx(stored("train")["loss"], abs=1e-4)
