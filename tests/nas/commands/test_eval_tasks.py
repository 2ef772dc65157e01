"""`eval --tasks`. The reference is the harness's class for transformers, on the saved folder."""

import json

import lm_eval
import numpy as np
import pytest
import yaml
from lm_eval.tasks import TaskManager
from typer.testing import CliRunner

from parsearch import nas
from parsearch.nas.cli import app
from parsearch.search_spaces import InputError

from ...tiny_models import prune, tiny, tokenizer
from ...tiny_tasks import table, texts

pytestmark = [pytest.mark.usefixtures("empty_pictures"), pytest.mark.slow]

KINDS = {
    "last": {
        "output_type": "loglikelihood",
        "doc_to_target": " {{good}}",
        "metrics": "perplexity acc",
    },
    "choice": {
        "output_type": "multiple_choice",
        "doc_to_choice": "{{[bad, good]}}",
        "doc_to_target": 1,
        "metrics": "acc acc_norm",
    },
    "whole": {
        "output_type": "loglikelihood_rolling",
        "doc_to_target": "{{text}}",
        "metrics": "bits_per_byte",
    },
    "writing": {
        "output_type": "generate_until",
        "doc_to_target": " {{good}}",
        "metrics": "exact_match",
        "generation_kwargs": {"until": ["."], "max_gen_toks": 4},
    },
}


@pytest.fixture(scope="module")
def tasks(tmp_path_factory):
    """A text's last word comes again, in the training text and in half of the examples."""
    folder = tmp_path_factory.mktemp("tasks")
    rows = [
        {"text": t, "good": t[-1] if k % 2 else "a", "bad": t[0]}
        for k, t in enumerate(texts(16, 1))
    ]
    (folder / "text.txt").write_text("".join(f"{text} {text[-1]}. " for text in texts(900)))
    data = {
        "data_files": {"test": table(folder / "rows.jsonl", rows)},
        "cache_dir": str(folder / "cache"),
    }
    for name, own in KINDS.items():
        task = {"task": name, "dataset_path": "json", "dataset_kwargs": data, "test_split": "test"}
        task |= own | {"doc_to_text": "{{text}}"}
        task["metric_list"] = [{"metric": metric} for metric in task.pop("metrics").split()]
        (folder / f"{name}.yaml").write_text(yaml.safe_dump(task))
    return folder


def require_as_in_the_harness(found, model, tasks, names, shots=None):
    given = {"pretrained": str(model), "trust_remote_code": True, "dtype": "float32"}
    manager = TaskManager(include_path=tasks, include_defaults=False)
    wanted = lm_eval.simple_evaluate(
        "hf",
        given,
        list(names),
        device="cpu",
        task_manager=manager,
        num_fewshot=shots,
        bootstrap_iters=0,
    )
    for name in names:
        assert found[name]["examples"] == 16
        for metric in KINDS[name]["metrics"].split():
            assert found[name][metric] == pytest.approx(
                wanted["results"][name][f"{metric},none"], 1e-3
            )


def test_a_trained_model_scores_as_its_export_does(tasks, tmp_path):
    given = {
        "data.source": str(tasks / "text.txt"),
        "data.end_of_document": True,
        "train.steps": 150,
    }
    run = nas.train(
        "sfcf", "modern", given | {"model.d_model": 32, "train.segment": 32}, out=tmp_path
    )
    found = nas.evaluate(run["out"], tasks=[str(tasks / f"{name}.yaml") for name in KINDS])["tasks"]
    require_as_in_the_harness(
        found, nas.export(run["out"], format="transformers")["out"], tasks, KINDS
    )
    assert found["choice"]["acc"] > 0 and found["choice"]["acc_stderr"] > 0


def test_a_pruned_model_is_scored_beside_its_original(tasks, tmp_path):
    tiny("llama").save_pretrained(tmp_path / "llama")
    (words := tokenizer()).eos_token = "[SEP]"
    words.save_pretrained(tmp_path / "llama")
    (tmp_path / "text.txt").write_text(" ".join(texts(600)))
    run, names = prune(tmp_path, "llama", tmp_path / "run", search__budget=0.7), ["last", "choice"]
    words = ["eval", run["out"], "--tasks", ",".join(str(tasks / f"{name}.yaml") for name in names)]
    found = json.loads(CliRunner().invoke(app, [*words, "--json"]).stdout)
    require_as_in_the_harness(found["tasks"], run["out"], tasks, names)
    require_as_in_the_harness(found["tasks_before"], tmp_path / "llama", tasks, names)
    shown = nas.evaluate(run["out"], tasks=words[-1], shots=1)
    require_as_in_the_harness(shown["tasks"], run["out"], tasks, names, shots=1)
    assert shown["tasks"]["last"] != found["tasks"]["last"]
    (tmp_path / "llama").rename(tmp_path / "gone")
    answer = CliRunner().invoke(app, [*words, "--limit", "3"])
    assert "The original is not scored" in answer.stderr and " ± " in answer.stdout
    assert "\n\n" not in answer.stderr and "it/s" not in answer.stderr
    assert np.isin(["last", "3", "perplexity"], answer.stdout.split()).all()


def test_mistakes_are_named(trained, tmp_path):
    with pytest.raises(InputError, match=r"no task 'lambada_opnai'.*mean 'lambada_openai'"):
        nas.evaluate(trained[0], tasks="lambada_opnai")
    nas.train("sf", "smoke", {"task": "mlm", "train.steps": 1}, out=tmp_path)
    with pytest.raises(InputError, match="continues a text"):
        nas.evaluate(tmp_path, tasks="piqa")
