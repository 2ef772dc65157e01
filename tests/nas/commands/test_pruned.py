"""What can be done with a narrowed model."""

import json
import math
import shutil

import numpy as np
import pytest
import scipy.stats
import torch
import transformers
from typer.testing import CliRunner

from parsearch import nas
from parsearch.nas.cli import app
from parsearch.nas.pruning import calibration
from parsearch.nas.reporting.model_card import verdict, warnings
from parsearch.nas.reporting.statistics import paired_margin
from parsearch.nas.runs.pretrained import PretrainedEncoder
from parsearch.nas.runs.results import PruneResult
from parsearch.search_spaces import InputError, parse_blocks
from parsearch.supernet.pretrained.saving import build_pruned, save_pruned
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import TOKENS, WORDS, prune, tiny, tokenizer

pytestmark = pytest.mark.usefixtures("empty_pictures")


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in "llama", "lfm2", "gemma3_text", "phi3", "bert":
        tiny(kind).save_pretrained(folder / kind)
        tokenizer(chat=kind == "llama").save_pretrained(folder / kind)
    (folder / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(WORDS[5:], 4000)))
    return folder


@pytest.fixture(scope="module")
def run(shelf):
    return prune(shelf, "llama", shelf / "run", search__budget=0.7)


def command(*words):
    answer = CliRunner().invoke(app, list(map(str, words)))
    assert answer.exit_code == 0, answer.output
    return answer.stdout


def test_eval_gives_the_runs_own_figure_and_takes_another_text(run, shelf):
    assert nas.evaluate(run["out"])["perplexity"] == pytest.approx(run["perplexity_after"], 1e-5)
    (other := shelf / "other.txt").write_text(" ".join(WORDS[5:] * 9))
    assert "(all)" in command("eval", run["out"], "--data", other)
    with pytest.raises(InputError, match="does not apply"):
        nas.evaluate(run["out"], {"eval.segment": 8})


def test_generate_equals_transformers_and_follows_the_seed(run):
    model, words = nas.load_pruned(run["out"])
    for chat, text in (False, "[CLS] b c [SEP]"), (True, "u b c [SEP] a"):
        ids = words(text, add_special_tokens=False, return_tensors="pt").input_ids
        expected = model.generate(ids, max_new_tokens=6)[0, ids.shape[1] * chat :]
        found = nas.generate(run["out"], "b c", tokens=6, temperature=0, chat=chat)
        assert found["text"] == words.decode(expected, skip_special_tokens=True)
    drawn = [nas.generate(run["out"], "b", {"seed": seed}) for seed in (1, 1, 2)]
    assert drawn[0] == drawn[1] != drawn[2] and "limit of 40" in drawn[0]["warnings"][0]


def test_profile_and_compare_set_it_beside_the_original(run, tmp_path):
    timed = nas.profile(["full", run["out"]], contexts=[6], batch_sizes=[2])
    caches = [run["cache_bytes_before"], run["cache_bytes_after"]]
    for rows in timed["results"], timed["sweep"]:
        assert [row["cache_bytes"] for row in rows] == caches
    assert "One decoded token" in command("profile", run["out"])
    assert "(full)" in command("compare", run["out"], "--out", tmp_path / "both")
    pruned, whole = json.loads((tmp_path / "both" / "result.json").read_text())["results"]
    for row, when in (pruned, "after"), (whole, "before"):
        assert row["perplexity"] == pytest.approx(run[f"perplexity_{when}"], 1e-5)
        assert row["parameters"] == run[f"parameters_{when}"]
    with pytest.raises(InputError, match="sfsf is no pruned run"):
        nas.compare([run["out"], "sfsf"])
    with pytest.raises(InputError, match="leave --seeds out"):
        nas.compare([run["out"]], seeds=3)
    with pytest.raises(InputError, match="is a language model"):
        nas.predict(run["out"], ["a"])


def test_the_margin_between_windows_is_that_of_a_paired_t_test():
    first, second = np.random.default_rng(0).random((2, 9))
    low, high = scipy.stats.ttest_rel(first, second).confidence_interval()
    assert paired_margin(first, second, np.full(9, 5)) == pytest.approx((high - low) / 2, 1e-3)


@pytest.mark.slow
def test_another_budget_measures_nothing_again_and_equals_a_fresh_run(
    run, shelf, tmp_path, monkeypatch
):
    fresh = prune(shelf, "llama", tmp_path / "fresh", search__budget=0.55)
    for name in "nest_each", "sample_text", "path_damage":
        monkeypatch.setattr(calibration, name, None)
    again = nas.prune(run["out"], None, {"search.budget": 0.55}, out=tmp_path / "again")
    assert all(again[key] == fresh[key] for key in ("architecture", "perplexity_after"))


@pytest.mark.slow
def test_healing_goes_on_from_a_healed_model(run, tmp_path):
    steps = {"prune.heal.steps": 20, "prune.heal.batch_size": 16}
    first = nas.prune(run["out"], None, steps, out=tmp_path / "first")
    second = nas.prune(first["out"], None, steps, out=tmp_path / "second")
    assert second["architecture"] == run["architecture"] and second["healing"]["steps"] == 40
    assert second["perplexity_unhealed"] == pytest.approx(run["perplexity_after"], 1e-5)
    whole = tiny("llama")(TOKENS).logits.log_softmax(-1)

    def divergence(result):
        found = nas.load_pruned(result["out"])[0](TOKENS).logits.log_softmax(-1)
        return (whole.exp() * (whole - found)).sum()

    assert divergence(second) < divergence(run)
    with pytest.raises(InputError, match="pruned already"):
        nas.prune(run["out"], out=tmp_path / "third")


@pytest.mark.slow
def test_an_adapted_model_says_so_and_outlasts_a_healing_that_is_worse(run, tmp_path):
    given = {"prune.heal": {"steps": 20, "batch_size": 16, "cross_entropy": 1}}
    first = nas.prune(run["out"], None, given, out=tmp_path / "first")
    assert first["perplexity_after"] < run["perplexity_after"] and first["healing"]["kept"]
    # Distillation draws it back to the original, which knows nothing of this text.
    given = {"prune.heal": {"steps": 10, "cross_entropy": 0}}
    second = nas.prune(first["out"], None, given, out=tmp_path / "second")
    losses = second["healing"]["held_out_loss"]
    assert losses["after"] > losses["before"] and not second["healing"]["kept"]
    assert second["perplexity_after"] == pytest.approx(first["perplexity_after"], 1e-6)
    assert "the model from before is kept" in " ".join(second["verdict"])
    for result in first, second:
        assert result["healing"]["adapted"] and "adaptation" in " ".join(result["verdict"])


@pytest.mark.slow
def test_a_stock_model_needs_no_code(shelf, tmp_path):
    result = prune(shelf, "llama", tmp_path, search__budget=0.7, prune__stock=True)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, trust_remote_code=False)
    assert result["stock"] and type(model) is transformers.LlamaForCausalLM
    assert result["cost"] <= 0.7


@pytest.mark.slow
def test_conversations_are_scored_on_the_answers(shelf, tmp_path):
    turns = [{"role": "user", "content": "b c d"}, {"role": "assistant", "content": "e f"}]
    (data := tmp_path / "chats.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 200)
    result = prune(shelf, "llama", tmp_path / "run", search__budget=0.7, data__source=str(data))
    ids = tokenizer()("u b c d [SEP] a e f [SEP]", add_special_tokens=False, return_tensors="pt")
    logits = tiny("llama")(ids.input_ids).logits[0, -4:-1]
    loss = torch.nn.functional.cross_entropy(logits, ids.input_ids[0, -3:]).item()
    assert result["perplexity_before"] == pytest.approx(math.exp(loss), 1e-4)


def test_a_rise_on_general_text_and_a_new_loop_are_warned_of(run):
    calm = run | {"perplexity_after": run["perplexity_before"], "answers": []}
    calm |= {"general": {"perplexity_before": 10, "perplexity_after": 11}}
    bad = calm | {"general": {"perplexity_before": 10, "perplexity_after": 20}}
    bad |= {"answers": [{"loops": True, "looped_before": old} for old in (True, False)]}
    bad, calm = PruneResult(**bad), PruneResult(**calm)
    general, looping = (text for text in warnings(bad) if text not in warnings(calm))
    assert "rises 2.00 times" in general and looping.startswith("1 of 2")


@pytest.mark.parametrize(
    "kind",
    [
        "lfm2",
        pytest.param("gemma3_text", marks=pytest.mark.slow),
        pytest.param("phi3", marks=pytest.mark.slow),
    ],
)
@pytest.mark.slow
def test_the_newer_families_are_pruned_to_a_decoding_time(kind, shelf, tmp_path):
    result = prune(shelf, kind, tmp_path, search__budget=0.8, search__cost="decode")
    assert result["cost"] <= 0.8 and result["parameters_after"] < result["parameters_before"]


def test_a_narrowed_bert_is_read_for_finetuning(tmp_path):
    slots = PretrainedSupernet(tiny("bert"))
    slots.sublayers[2].narrow(torch.tensor([1]))
    slots.sublayers[5].narrow(torch.arange(7))
    model = build_pruned(slots, parse_blocks("ifsfifsi")).model
    save_pruned(model, tokenizer(), tmp_path / "bert")
    assert str(PretrainedEncoder.open(tmp_path / "bert").architecture) == "fs[heads=1]ff[inner=7]s"
    nas.import_checkpoint(tmp_path / "bert", out=tmp_path / "run")
    found = nas.load_model(tmp_path / "run")[0](TOKENS)
    torch.testing.assert_close(
        found.log_softmax(-1), model(TOKENS).logits.log_softmax(-1), atol=1e-4, rtol=0
    )


@pytest.mark.slow
def test_a_pruned_encoder_is_finetuned(shelf, tmp_path):
    pruned = prune(shelf, "bert", tmp_path / "pruned", search__budget=0.7)
    lines = (f"a b {k},x\nc d {k},y\n" for k in range(40))  # Equal texts would share a split.
    (rows := tmp_path / "rows.csv").write_text("text,label\n" + "".join(lines))
    given = {"task": "classify", "data.source": str(rows), "train.steps": 30}
    tuned = nas.finetune(pruned["out"], None, given, out=tmp_path / "tuned")
    assert tuned["metrics"]["accuracy"] == 1


def test_a_changed_original_is_refused(shelf, tmp_path):
    own = shutil.copytree(shelf, tmp_path / "shelf", ignore=shutil.ignore_patterns("run"))
    first = prune(own, "llama", tmp_path / "first", search__budget=0.7, prune__method="last")
    tiny("llama", initializer_range=0.2).save_pretrained(own / "llama")
    with pytest.raises(InputError, match="no longer the model"):
        nas.prune(first["out"], None, {"prune.heal.steps": 1}, out=tmp_path / "second")


def test_the_verdict_is_short_and_says_first_that_it_is_no_faster(run, shelf):
    timing = {"median_ms": 1.01, "fastest_ms": 1.01, "relative": 1.01, "spread": 0}
    timing |= {"baseline_ms": 1, "baseline_fastest_ms": 1, "baseline_spread": 0}
    slower = PruneResult(**run | {"timing": timing})
    assert verdict(slower)[0].startswith("It is no faster than the original")
    title = (shelf / "run" / "README.md").read_text().splitlines()[0]
    assert len(title) < 60 and run["architecture"] not in " ".join([title, *run["verdict"]])


@pytest.mark.slow
def test_the_folder_holds_neither_the_users_text_nor_their_paths(shelf, tmp_path, monkeypatch):
    (home := tmp_path / "ada_lovelace").mkdir()
    turns = [{"role": "user", "content": "q z q z"}, {"role": "assistant", "content": "x y x y"}]
    (data := home / "clients.jsonl").write_text((json.dumps({"messages": turns}) + "\n") * 200)
    shutil.copytree(shelf / "llama", home / "llama")
    given = {"search__budget": 0.7, "data__source": str(data), "prune__heal__steps": 1}
    first = prune(home, "llama", home / "first", **given)
    second = nas.prune(first["out"], None, {"prune.heal.steps": 1}, out=home / "second")
    nas.export(second["out"], format="transformers")
    files = [f for run in ("first", "second") for f in (home / run).rglob("*") if f.is_file()]
    for private in b"ada_lovelace", b"clients", b"q z q z", b"x y x y":
        assert [file.name for file in files if private in file.read_bytes()] == []
    assert nas.evaluate(second["out"])["perplexity"] == pytest.approx(second["perplexity_after"])

    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path / "another machine"))
    with pytest.raises(InputError, match="--data"):
        nas.evaluate(second["out"])
    with pytest.raises(InputError, match=r"prune\.original"):
        nas.compare(second["out"], None, {"data.source": str(data)})
    found = {"data.source": str(data), "prune.original": str(home / "llama")}
    assert len(nas.compare(second["out"], None, found)["results"]) == 2


@pytest.mark.parametrize("stock", [True, False])
@pytest.mark.slow
def test_a_pruning_searches_once(stock, shelf, tmp_path, monkeypatch):
    refits, refit = [], calibration.narrowed
    monkeypatch.setattr(calibration, "narrowed", lambda *given: refits.append(0) or refit(*given))
    prune(shelf, "llama", tmp_path, search__budget=0.7, prune__stock=stock)
    assert len(refits) == 1


@pytest.mark.slow
def test_train_goes_on_from_a_pruned_run_with_all_its_weights(run, tmp_path):
    (text := tmp_path / "new.txt").write_text("a b c d e f g " * 400)
    given = "--data", text, "--set", "train.steps=20", "--set", "train.lr=0.01", "--json"
    result = json.loads(command("train", "--from", run["out"], *given, "--out", tmp_path / "more"))
    before = nas.evaluate(run["out"], {"data.source": str(text)}, split="valid")
    assert result["started_from"]["loss"] == pytest.approx(before["loss"], abs=1e-4)
    assert result["loss"] < before["loss"] / 2 and result["tokens"] == before["tokens"]
    assert nas.evaluate(result["out"])["loss"] == pytest.approx(result["loss"], abs=1e-4)
    old, new = (nas.load_pruned(each["out"])[0].state_dict() for each in (run, result))
    assert all(old[k].shape == new[k].shape and not old[k].equal(new[k]) for k in old)
    with pytest.raises(InputError, match=r"model\.rope_base does not apply"):
        nas.train(None, None, {"model.rope_base": 9}, start=run["out"], out=tmp_path / "never")
