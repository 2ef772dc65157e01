"""Every kind of run meets every command, and gives a result or a refusal."""

import json
import shutil
from pathlib import Path

import pytest
from typer.testing import CliRunner

from parsearch import nas
from parsearch.nas.cli import app

from ..tiny_models import QUICK, tiny, tokenizer, write_embedder

pytestmark = pytest.mark.usefixtures("empty_pictures")

FIXTURES = Path(__file__).parents[1] / "fixtures"
FEW = "--set profile.repeats=3"
COMMANDS = {
    "show": "show RUN",
    "eval": "eval RUN",
    "generate": "generate RUN --prompt 1 --tokens 3",
    "predict": "predict RUN --text 1",
    "analyze": "analyze RUN --tokens 64 --out OUT",
    "plot": "plot RUN --out OUT.png",
    "string": "export RUN",
    "yaml": "export RUN --format yaml",
    "x-transformers": "export RUN --format x-transformers",
    "profile": f"profile RUN {FEW}",
    "transformers": "export RUN --format transformers --out OUT",
    "gguf": "export RUN --format gguf --out OUT.gguf",
    "onnx": "export RUN --format onnx --out OUT.onnx",
    "budget": "export RUN --budget 0.9",
    "train": "train RUN --out OUT",
    "finetune": "finetune RUN --out OUT",
    "classify": "finetune RUN --task classify --data labels.csv --set train.steps=1 --out OUT",
    "prune": "prune RUN --budget 0.9 --set search.cost=flops --set prune.calibration=2 "
    "--set prune.refit=2 --set prune.steps=1 --set prune.repeats=3 --out OUT",
    "heal": "prune RUN --heal 1 --out OUT",
    "compare": f"compare RUN {FEW} --out OUT",
    "search": f"search --config RUN --set search.cost=flops {FEW} --out OUT",
    "costs": f"costs --config RUN {FEW} --out OUT.json",
    "import": "import RUN --out OUT",
}
QUICKEST = list(COMMANDS)[:10]
# The folder that each kind of run is in, and the commands that must give a result for it.
RUNS = {
    "version-1/search": "show plot string train compare search",
    "version-1/train": "show eval generate analyze profile transformers onnx train compare",
    "version-1/compare": "",
    "version-1/encoder": "show eval analyze profile classify",
    "version-1/finetune": "eval profile compare",
    "version-1/prune": "eval generate profile transformers onnx compare",
    "version-2/widths": "show plot string budget train compare",
    "version-3/shipped": "eval generate transformers onnx",
    "version-3/translator": "show eval predict profile train compare",
    "version-3/translator-search": "plot string train",
    "version-3/image": "eval profile compare",
    "version-3/image-classifier": "eval profile compare",
    "version-3/wikihop": "eval profile compare",
    "version-3/hotpotqa": "eval profile compare",
    "version-3/narrow": "eval generate profile plot transformers heal prune compare",
    "version-3/classifier": "eval predict profile onnx prune compare",
    "version-3/windows": "eval generate profile plot transformers heal compare",
    "version-3/unfinished-narrow": "",
    "made/imported": "show classify transformers",
    "made/answerer": "eval profile onnx compare",
    "made/downstream-search": "plot string finetune compare",
    "made/pruned-encoder": "eval profile onnx classify",
    "made/pruned-tagger": "eval predict profile onnx heal compare",
    "made/pruned-answerer": "eval profile onnx heal compare",
    "made/pruned-embedder": "eval profile onnx transformers heal compare",
    "made/pruned-comparison": "",
}


def make(name, bert):
    """The kinds of run that have no stored fixture."""
    tuning = {"train.steps": 1, "profile.repeats": 3}
    if name == "imported":
        short = {"train.steps": 2, "eval.max_tokens": 64, "search.race.entrants": 2}
        nas.import_checkpoint(bert, overrides=short, out=name)
    elif name == "answerer":
        nas.finetune(bert, None, tuning | {"task": "span", "data.source": "qa.jsonl"}, out=name)
    elif name == "downstream-search":
        given = {"task": "classify", "data.source": "labels.csv", "pretrained": str(bert)}
        given["search"] = {"budget": 0.8, "cost": "flops", "race.entrants": 2}
        nas.search(None, tuning | given, out=name)
    elif name == "pruned-comparison":
        make("pruned-tagger", bert)
        nas.compare("pruned-tagger", out=name)
    else:
        task = {"tagger": "tag", "answerer": "span", "embedder": "embed"}.get(name[7:])
        tiny("bert", task, num_hidden_layers=2).save_pretrained(original := Path(f"{name}-whole"))
        tokenizer().save_pretrained(original)
        if task == "embed":
            write_embedder(original)
        given = {"data.source": "qa.jsonl" if task == "span" else "lines.txt", "search.budget": 0.8}
        nas.prune(original, None, QUICK | given | {"prune.refit": 2}, out=name)


def slow_unless(is_quick, name):
    return name if is_quick else pytest.param(name, marks=pytest.mark.slow)


@pytest.fixture(scope="module", params=[slow_unless("version" in k, k) for k in RUNS])
def run(request, tmp_path_factory, make_bert):
    shelf, name = request.param.split("/")
    folder = tmp_path_factory.mktemp("kinds")
    if shelf != "made":
        shutil.copytree(FIXTURES / shelf, folder, dirs_exist_ok=True)
    lines = [" ".join("abcdefgh"[k % 7 : k % 7 + 2] + "pqrstuvw"[k % 8]) for k in range(200)]
    rows = [{"question": "a", "context": line, "answer": line[0]} for line in lines[:40]]
    (folder / "lines.txt").write_text("\n".join(lines))
    (folder / "qa.jsonl").write_text("\n".join(map(json.dumps, rows)))
    labelled = (f"{line},{k % 2}\n" for k, line in enumerate(lines[:40]))
    (folder / "labels.csv").write_text("text,label\n" + "".join(labelled))
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        if shelf == "made":
            make(name, make_bert())
    return folder / name, RUNS[request.param].split()


@pytest.mark.parametrize("command", [slow_unless(k in QUICKEST, k) for k in COMMANDS])
def test_a_result_or_a_refusal(run, command, monkeypatch):
    folder, wanted = run
    monkeypatch.chdir(folder.parent)
    words = COMMANDS[command].replace("RUN", folder.name).replace("OUT", f"out-{command}").split()
    answer = CliRunner().invoke(app, words, catch_exceptions=False)
    if answer.exit_code or command in wanted:
        assert answer.exit_code == (0 if command in wanted else 2), answer.output
    assert "Usage:" not in answer.output
    warnings = [line for line in answer.stderr.splitlines() if line.startswith("Warning:")]
    assert len(warnings) == len(set(warnings))
