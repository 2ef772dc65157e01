import json
import math

import numpy as np
import onnxruntime
import pytest
import tokenizers
import torch
import transformers
from typer.testing import CliRunner

from parsearch import nas
from parsearch.evaluate.data.tokenization.bpe import learn_bpe
from parsearch.evaluate.measure.latency import Timing
from parsearch.evaluate.measure.memory import size_of
from parsearch.evaluate.measure.runtimes.base import Runtime
from parsearch.evaluate.tasks.distill import Healing
from parsearch.nas.cli import app
from parsearch.nas.pruning.healing import Healer
from parsearch.nas.pruning.sliding import SlidingSearch
from parsearch.nas.pruning.texts import open_texts
from parsearch.search_spaces import Architecture, InputError
from parsearch.supernet.pretrained.families import FAMILIES

from ...tiny_models import tiny, without_windows

QUICK = {
    "prune": {"context": 192, "steps": 3, "scored_windows": 2, "repeats": 3},
    "prune.heal.steps": 2,
    "search.cache_budget": 0.6,
}


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("models"), np.random.default_rng(0)
    text = " ".join(random.choice(["the", "secret", "code", "of", "is", "sea", "salt"], 9000))
    (folder / "text.txt").write_text(text)
    inner = tokenizers.Tokenizer.from_str(learn_bpe([text], 280))
    words = transformers.PreTrainedTokenizerFast(tokenizer_object=inner, eos_token="</s>")
    words.chat_template = "{% for message in messages %}{{ message.content }}{% endfor %}"
    sizes = {"vocab_size": 288, "max_position_embeddings": 256}
    models = {kind: without_windows(kind, **sizes) for kind in ("llama", "mistral", "qwen3")}
    models |= {"gpt2": tiny("gpt2", **sizes), "sliding": tiny("mistral", **sizes)}
    kinds = {"layer_types": ["sliding_attention", "full_attention"] * 3, "num_hidden_layers": 6}
    models["gemma"] = tiny("gemma3_text", **sizes | kinds, sliding_window=12)
    models["wide"] = tiny("mistral", **sizes, sliding_window=200)
    for name, model in models.items():
        model.generation_config.max_new_tokens = 7
        model.save_pretrained(folder / name)
        words.save_pretrained(folder / name)
    return folder


def prune(shelf, kind, out, resume=False, **settings):
    given = {key.replace("__", "."): value for key, value in settings.items()}
    given = QUICK | {"data.source": str(shelf / "text.txt")} | given
    return nas.prune(shelf / kind, None, given, out=out, resume=resume)


@pytest.fixture(scope="module")
def run(shelf):
    return prune(shelf, "llama", shelf / "run")


def test_unmodified_transformers_loads_the_model_that_was_scored(run, shelf):
    model = transformers.AutoModelForCausalLM.from_pretrained(run["out"])
    words = transformers.AutoTokenizer.from_pretrained(run["out"])
    assert run["stock"] and type(model).__name__ == "GraniteSWAForCausalLM"
    assert words.chat_template and model.generation_config.max_new_tokens == 7
    full = [k for k, kind in enumerate(model.config.layer_types) if kind == "full_attention"]
    assert (full, model.config.sliding_window) == (run["full_attention"], run["sliding_window"])
    mixers = [str(spec) for spec in Architecture(run["architecture"]).blocks[::2]]
    assert mixers == ["s" if k in full else f"w[size={run['sliding_window']}]" for k in range(4)]

    batch = open_texts(nas.load_config(run["out"]), words, FAMILIES["llama"])[1].get(range(2))
    with torch.no_grad():
        output = model(batch.tokens, use_cache=True)
    loss = torch.nn.functional.cross_entropy(output.logits[batch.scored], batch.targets)
    assert math.exp(loss) == pytest.approx(run["perplexity_after"], 1e-4)
    # Behind a token, transformers keeps one key less than a window sees.
    keys = sum(layer.keys.shape[2] + layer.is_sliding for layer in output.past_key_values.layers)
    assert run["cache"] == pytest.approx(keys / (4 * 192)) and 0.3 < run["cache"] <= 0.6
    assert run["cache_bytes_after"] == keys * 2 * 8 * 4


def test_the_result_has_the_budgeted_probabilities_and_the_retrieval(run):
    full = np.array(run["probabilities"])[::2, 0]
    assert full.sum() == pytest.approx(len(run["full_attention"]), abs=1e-3) and full.std() > 0
    assert sorted(np.argsort(-full)[: len(run["full_attention"])]) == run["full_attention"]
    assert {cell["length"] for cell in run["retrieval"]["cells"]} == {192, 96}
    assert "finds none of the facts" in " ".join(run["warnings"])
    assert "planted in 192 tokens" in " ".join(run["verdict"])
    assert len(nas.plot(run["out"])["files"]) == 3


@pytest.mark.slow
def test_every_command_takes_the_run(run, tmp_path):
    assert nas.evaluate(run["out"])["perplexity"] == pytest.approx(run["perplexity_after"])
    assert nas.generate(run["out"], "the sea", tokens=80)["text"].startswith("the sea")
    ours, whole = nas.profile([run["out"], "full"])["results"]
    assert ours["cache_bytes"] == run["cache"] * whole["cache_bytes"]
    assert len(nas.compare(run["out"], out=tmp_path / "compare")["results"]) == 2
    assert nas.export(run["out"], format="transformers", out=tmp_path / "model")["stock"]
    with pytest.raises(InputError, match="has sliding windows already"):
        nas.prune(tmp_path / "model", None, {"search.budget": 0.5})

    healed = nas.prune(run["out"], None, {"prune.heal.steps": 3}, out=tmp_path / "healed")
    assert (healed["architecture"], healed["healing"]["steps"]) == (run["architecture"], 5)
    given = {"search.cache_budget": 0.4, "prune.heal.steps": 0}
    smaller = nas.prune(run["out"], None, given, out=tmp_path / "smaller")
    assert smaller["cache"] <= 0.4 and smaller["healing"] is None


@pytest.mark.slow
def test_a_stopped_search_resumes_to_the_same_model(run, shelf, tmp_path, monkeypatch):
    gradient = SlidingSearch._gradient

    def stop_at_the_third(self, weights, step):
        if step == 2:
            raise KeyboardInterrupt
        return gradient(self, weights, step)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(SlidingSearch, "_gradient", stop_at_the_third)
        prune(shelf, "llama", tmp_path)
    resumed = prune(shelf, "llama", tmp_path, resume=True)
    assert resumed["probabilities"] == run["probabilities"]
    weights = [(folder / "model.safetensors").read_bytes() for folder in (tmp_path, shelf / "run")]
    assert weights[0] == weights[1]


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "precision"), [("qwen3", "float32"), ("mistral", "bfloat16")])
def test_the_command_line_gives_other_families_their_own_class(kind, precision, shelf, tmp_path):
    words = ["prune", shelf / kind, "--data", shelf / "text.txt", "--context", 64, "--heal", 1]
    words += ["--cache-budget", 0.5, "--sliding-window", 8, "--set", "prune.steps=2"]
    words += ["--precision", precision, "--out", tmp_path, "--json"]
    result = json.loads(CliRunner().invoke(app, list(map(str, words))).stdout)
    assert result["cache"] == (64 + 3 * 8) / (4 * 64)
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert model.config.model_type == kind.replace("mistral", "ministral")
    assert model.config.layer_types.count("sliding_attention") == 3


@pytest.mark.slow
def test_llama_cpp_computes_the_same_beyond_the_window(run, llama, monkeypatch):
    result = nas.export(run["out"], format="gguf")
    assert (result["checked"], result["stored_as"], result["context"]) == (True, "mimo2", 256)
    assert result["largest_difference"] < 1e-2

    add = "gguf.GGUFWriter.add_sliding_window"
    monkeypatch.setattr(
        add, lambda self, n: self.add_uint32("mimo2.attention.sliding_window", n + 1)
    )
    with pytest.raises(InputError, match="predictions are off"):
        nas.export(run["out"], format="gguf")


@pytest.mark.slow
def test_a_budget_on_a_token_follows_the_cost_table(run, shelf, tmp_path):
    table = json.loads((shelf / "run" / "costs.json").read_text())
    table |= {"metric": "decode", "base": 20, "blocks": dict.fromkeys(table["blocks"], 5)}
    table["blocks"]["s"] = 15
    (tmp_path / "costs.json").write_text(json.dumps(table))
    given = {"search.budget": 0.8, "prune.heal.steps": 0}
    result = nas.prune(run["out"], None, given, costs=tmp_path, out=tmp_path / "run")
    assert (result["cost"], len(result["full_attention"])) == (0.8, 2)


def cached_keys(model, tokens):
    with torch.no_grad():
        layers = model(tokens, use_cache=True).past_key_values.layers
    return sum(layer.keys.shape[2] + layer.is_sliding for layer in layers)


@pytest.mark.slow
def test_gemma_chooses_among_its_full_layers_and_counts_its_own_windows(shelf, tmp_path):
    result = prune(shelf, "gemma", tmp_path)
    whole, model = map(
        transformers.AutoModelForCausalLM.from_pretrained, (shelf / "gemma", tmp_path)
    )
    assert type(model) is type(whole) and result["sliding_window"] <= 12
    assert result["baseline"] == "(w[size=12]fsf)x3"
    assert {1, 3, 5} > set(result["full_attention"]) != set()
    tokens = torch.ones(1, 192, dtype=torch.long)
    assert result["cache"] == pytest.approx(cached_keys(model, tokens) / cached_keys(whole, tokens))
    ours, theirs = nas.profile([tmp_path, "full"])["results"]
    assert result["cache"] == pytest.approx(ours["cache_bytes"] / theirs["cache_bytes"])


@pytest.mark.slow
def test_a_window_beyond_the_context_is_full_attention_as_far_as_it_reaches(shelf, tmp_path):
    assert prune(shelf, "wide", tmp_path)["cache"] <= 0.6
    assert transformers.AutoConfig.from_pretrained(tmp_path).max_position_embeddings == 200


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["llama", "gemma"])
def test_an_onnx_graph_keeps_only_a_windows_keys(kind, shelf, tmp_path):
    result = prune(shelf, kind, tmp_path, prune__sliding_window=6, prune__heal__steps=0)
    session = onnxruntime.InferenceSession(nas.export(tmp_path, format="onnx")["files"][0])
    names, shapes = zip(*((each.name, each.shape) for each in session.get_inputs()), strict=True)
    state = [np.array(0), *(np.zeros((1, s[1], 0, s[3]), np.float32) for s in shapes[2:])]
    tokens, outputs = torch.randint(280, (1, 40)), []
    for part in tokens.split([3, 17, 1, 1, 18], 1):
        output, *state = session.run(None, dict(zip(names, [part.numpy(), *state], strict=True)))
        outputs.append(torch.from_numpy(output))
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    expected = model(tokens).logits.log_softmax(-1)
    torch.testing.assert_close(torch.cat(outputs, 1), expected, atol=1e-3, rtol=0)
    kept = [keys.shape[2] for keys in state[1::2]]
    assert kept == [40 if k in result["full_attention"] else 5 for k in range(len(kept))]


@pytest.mark.slow
def test_narrowing_joins_the_search_where_windows_alone_miss_the_budget(
    shelf, tmp_path, monkeypatch
):
    def time(self, networks, workload, repeats, advance):
        """A token takes as long as the weights and keys that it reads."""
        sizes = (size_of(each, workload.lengths, "float32") for each in networks)
        return [Timing(np.full(3, size.parameters + size.cache_bytes / 40)) for size in sizes]

    monkeypatch.setattr(Runtime, "time", time)
    given = {"search__cache_budget": None, "search__budget": 0.75, "prune__calibration": 8}
    with pytest.raises(InputError, match="With --method narrow"):
        prune(shelf, "llama", tmp_path, **given)
    result = prune(shelf, "llama", tmp_path, **given, prune__method="narrow")
    model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert type(model).__name__ == "GraniteSWAForCausalLM" and model.config.intermediate_size < 24
    assert f"f[inner={model.config.intermediate_size}]" in result["architecture"]
    assert result["cost"] <= 0.75 and result["timing"]["relative"] == pytest.approx(
        result["cost"], 0.01
    )
    assert result["perplexity_after"] == pytest.approx(nas.evaluate(tmp_path)["perplexity"], 1e-4)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("losses", "steps", "kept"),
    [
        ([9, 5, 3, 2.9], 6, True),
        ([9, 5, 6], 2, True),
        ([9, 10], 2, False),
        ([16, 8, 4, 2, 1], 8, True),
    ],
)
def test_healing_goes_on_as_long_as_it_pays(losses, steps, kept, shelf, tmp_path, monkeypatch):
    left = iter(losses)
    monkeypatch.setattr(Healer, "_loss", lambda self, network: next(left))
    healing = prune(shelf, "llama", tmp_path, prune__heal__rounds=4)["healing"]
    assert (healing["steps"], healing["kept"], list(left)) == (steps, kept, [])


@pytest.mark.slow
def test_healing_doubles_its_rows_and_closes_on_the_longest(shelf, tmp_path, monkeypatch):
    left, rows, start = iter([9, 5, 4.9, 4.8]), [], Healing.__init__

    def record(self, teacher, pruned, windows, settings, *rest):
        rows.append((windows.length, settings.steps, settings.lr))
        start(self, teacher, pruned, windows, settings, *rest)

    monkeypatch.setattr(Healer, "_loss", lambda self, network: next(left))
    monkeypatch.setattr(Healing, "__init__", record)
    monkeypatch.setattr("parsearch.nas.pruning.healing.SHORTEST_ROW", 48)
    prune(shelf, "llama", tmp_path, prune__heal__rounds=4)
    assert rows == [(48, 2, 5e-4), (96, 2, 2.5e-4), (192, 1, 1.25e-4)]


@pytest.mark.parametrize(
    ("kind", "settings", "cause"),
    [
        ("llama", {"prune__context": 512}, "takes 256 tokens at most"),
        ("llama", {"prune__sliding_window": 100}, "half of --context"),
        ("llama", {"search__cache_budget": None}, "give --cache-budget"),
        ("llama", {"search__cache_budget": 0.2}, "least possible one is 0.266"),
        ("llama", {"search__cache_budget": 1.0}, "nothing need go"),
        ("llama", {"search__cost": "flops"}, "Leave search.cost out"),
        ("llama", {"prune__method": "gates"}, "Leave --method out"),
        ("llama", {"prune__method": "narrow"}, "serves a --budget"),
        ("gemma", {"prune__sliding_window": 13}, "cannot widen it"),
        ("llama", {"prune__window": 64}, "leave prune.window out"),
        ("gpt2", {}, "cannot get sliding windows"),
        ("sliding", {}, "window of 4 tokens in every layer"),
    ],
)
def test_what_cannot_work_is_refused_and_leaves_nothing(kind, settings, cause, shelf, tmp_path):
    with pytest.raises(InputError, match=cause):
        prune(shelf, kind, tmp_path / "run", **settings)
    assert not list(tmp_path.iterdir())
