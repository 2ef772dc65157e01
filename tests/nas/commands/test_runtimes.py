import json
from collections import Counter

import numpy as np
import onnx
import onnxruntime
import pytest
import torch
from typer.testing import CliRunner

from parsearch import nas
from parsearch.nas.cli import app
from parsearch.nas.costs.table import CostTable
from parsearch.search_spaces import Architecture, InputError, Span
from parsearch.supernet import Model
from parsearch.supernet.convert.onnx import write_onnx
from parsearch.supernet.convert.onnx_joined import Joiner

from ...tiny_models import WORDS, prune, tiny, tokenizer

SMALL = {
    "model.d_model": 32,
    "train": {"steps": 8, "batch_size": 2, "segment": 16},
    "eval.max_tokens": 64,
    "profile.repeats": 3,
    "search": {"slots": 6, "widths": [], "judging_batches": 1},
}
IN_LLAMA_CPP = SMALL | {"runtime": "llama.cpp", "search.cost": "decode"}

pytestmark = pytest.mark.usefixtures("empty_pictures")


@pytest.fixture(scope="module")
def table(llama, tmp_path_factory):
    path = tmp_path_factory.mktemp("costs") / "costs.json"
    result = nas.measure_costs(path, "modern", IN_LLAMA_CPP)
    assert (result["runtime"], result["metric"]) == ("llama.cpp", "decode")
    assert result["hardware"]["runtime"].startswith("llama.cpp ")
    assert result["shapes"]["batch_size"] == 1 and "r, f[scale=0.5]" in result["notes"][0]
    return path


@pytest.mark.slow
def test_from_a_budget_for_each_token_to_a_gguf_file(table, tmp_path):
    prices = CostTable.load(table)
    budget = prices.describe(prices.ticks(Architecture("(sf)x3")) + 1)
    given = SMALL | {"runtime": "llama.cpp", "search.budget": budget}
    found = nas.search("modern", given, costs=table, out=tmp_path / "search")
    assert (found["runtime"], found["metric"]) == ("llama.cpp", "decode")
    assert "decoding time in llama.cpp" in found["verdict"][1] and budget.endswith("ms/token")
    for entrant in found["race"]:
        assert prices.ticks(Architecture(entrant["architecture"])) * prices.tick <= float(
            budget[:-8]
        )
    compared = nas.compare(found["out"], seeds=1, add=["plain"], out=tmp_path / "compare")
    assert compared["decoding"] and compared["hardware"]["runtime"] == found["hardware"]["runtime"]
    exported = nas.export(nas.train(found["out"], out=tmp_path / "train")["out"], format="gguf")
    assert exported["checked"]


@pytest.mark.slow
def test_a_table_travels_to_a_machine_without_the_runtime(table, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    found = nas.search("modern", IN_LLAMA_CPP, costs=table, out=tmp_path / "search")
    assert any("timed in PyTorch instead" in warning for warning in found["warnings"])
    with pytest.raises(InputError, match=r"Add --runtime llama\.cpp"):
        nas.search("modern", IN_LLAMA_CPP | {"runtime": "torch"}, costs=table, out=tmp_path / "b")


@pytest.mark.parametrize(
    ("words", "cause"),
    [
        ("search --config modern", "llama-bench is not on PATH. Install it"),
        ("costs --config modern --out c.json", "llama-bench is not on PATH"),
        ("profile sf --config modern", "llama-bench is not on PATH"),
        ("compare sf --config modern", "llama-bench is not on PATH"),
        ("search --config tiny", "model.norm_type=layer"),
        ("search --config modern --set search.blocks=rwi", "nothing to choose from"),
        ("profile srf --config modern", "no block like 'r'"),
        ("profile sf --config modern --batch-sizes 4", "one sequence"),
        ("search --task mlm --budget 2ms/token", "an encoder generates no tokens"),
    ],
)
def test_mistakes_are_refused_before_any_work(words, cause, tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    monkeypatch.chdir(tmp_path)
    found = CliRunner().invoke(app, [*words.split(), "--runtime", "llama.cpp"])
    assert found.exit_code == 2 and cause in found.stderr and not list(tmp_path.iterdir())


def test_a_missing_runtime_is_named_before_a_pretrained_model_is_read(tmp_path, monkeypatch):
    monkeypatch.setenv("PATH", "")
    tiny("llama").config.save_pretrained(tmp_path / "model")
    given = {"runtime": "llama.cpp", "search.budget": 0.8}
    with pytest.raises(InputError, match="llama-bench is not on PATH"):
        nas.prune(tmp_path / "model", None, given, out=tmp_path / "never")
    assert not (tmp_path / "never").exists()


def test_llama_bench_gets_the_users_threads_precision_and_context(llama, monkeypatch):
    import gguf

    from parsearch.evaluate.measure.runtimes import llama_cpp

    seen, run = [], llama_cpp._run

    def watched(program, arguments, folder=None):
        done = run(program, arguments, folder)
        if program == "llama-bench":
            kind = gguf.GGUFReader(folder / "0.gguf").tensors[0].tensor_type.name
            assert arguments[arguments.index("-dev") + 1] == "none"  # or a GPU takes large batches
            keys = "n_threads", "n_prompt", "n_gen", "n_depth"
            [row] = json.loads(done.stdout)  # A second model would get the first one's KV cache.
            seen.append((kind, *map(row.get, keys)))
        return done

    monkeypatch.setattr(llama_cpp, "_run", watched)
    given = SMALL | {"runtime": "llama.cpp", "eval.memory": 40, "eval.precision": "q8_0"}
    words = [
        f"--set={key}={json.dumps(value)}".replace('="', "=").removesuffix('"')
        for key, value in given.items()
    ]
    printed = (
        CliRunner().invoke(app, ["profile", "sf", "cfsf", "--config", "modern", *words]).stdout
    )
    assert set(seen) == {("Q8_0", 1, 16, 0, 40), ("Q8_0", 1, 0, 16, 56)}
    assert "One decoded token" in printed and "llama.cpp" in printed


def test_a_decoding_budget_in_pytorch(tmp_path):
    found = nas.search("smoke", {"search.budget": "1s/token", "search.slots": 2}, out=tmp_path)
    assert (found["runtime"], found["metric"]) == ("torch", "decode")
    assert json.loads((tmp_path / "costs.json").read_text())["format_version"] == 3


@pytest.mark.slow
def test_a_joined_graph_computes_what_an_exported_one_does(tmp_path):
    config, span = nas.load_config("modern", SMALL).model, Span(16, same_length=True)
    architecture = Architecture("scrsfd")
    write_onnx(Model(architecture, config, 30), span, 256, tmp_path / "exported.onnx")
    (tmp_path / "joined.onnx").write_bytes(Joiner(config, 30, span, 256).join(architecture))
    counts, shapes = [], []
    for name in "exported", "joined":
        options = onnxruntime.SessionOptions()
        options.optimized_model_filepath = str(tmp_path / "optimized.onnx")
        session = onnxruntime.InferenceSession(tmp_path / f"{name}.onnx", options)
        shapes.append([given.shape for given in session.get_inputs() if given.name != "memory"])
        counts.append(Counter(n.op_type for n in onnx.load(tmp_path / "optimized.onnx").graph.node))
    exported, joined = counts
    assert shapes[0] == shapes[1] and shapes[0][0] == ["batch", "length"]
    for heavy in "MatMul", "FusedMatMul", "Softmax", "Cos", "Scan":
        assert joined[heavy] == exported[heavy]
    assert joined.total() == pytest.approx(exported.total(), 0.1)


@pytest.mark.slow
def test_a_search_in_onnx_runtime(tmp_path):
    given = {"runtime": "onnxruntime", "search.cost": "decode", "search.slots": 2}
    found = nas.search("smoke", given | {"search.blocks": "sfrmi"}, out=tmp_path)
    assert found["hardware"]["runtime"].startswith("onnxruntime") and found["timing"]["median_ms"]
    assert [each["block"] for each in found["candidates"]] == list("sfri")


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gpt2", "bert"])
def test_pruning_in_onnx_runtime(kind, tmp_path):
    tiny(kind, num_hidden_layers=2).save_pretrained(tmp_path / kind)
    tokenizer().save_pretrained(tmp_path / kind)
    (tmp_path / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(WORDS[5:], 4000)))
    cost = {"llama": "decode", "gpt2": "flops", "bert": "flops"}[kind]
    given = {"runtime": "onnxruntime", "search__cost": cost, "prune__drop_attention": 1}
    run = prune(tmp_path, kind, tmp_path / "run", **given)["out"]
    [path], (model, _) = nas.export(run, format="onnx")["files"], nas.load_pruned(run)
    session, tokens = onnxruntime.InferenceSession(path), np.array([[5, 9, 7, 20]])
    given = {
        "position": np.array(0),
        "attention_mask": 0 * tokens + 1,
        "token_type_ids": 0 * tokens,
    }
    for own in session.get_inputs():
        empty = own.name.startswith("past") and np.zeros((1, own.shape[1], 0, own.shape[3]), "f4")
        given.setdefault(own.name, tokens if empty is False else empty)
    found = session.run(None, {own.name: given[own.name] for own in session.get_inputs()})[0]
    wanted = model(torch.tensor(tokens)).logits.log_softmax(-1)
    np.testing.assert_allclose(found, wanted, atol=1e-4)
