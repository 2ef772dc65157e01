"""Tiny random models of every family, made here."""

import json
import math
import os
import re
import shutil
import subprocess
import sys
from itertools import combinations, product

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers, processors
from typer.testing import CliRunner

from parsearch import nas
from parsearch.evaluate.config import HealConfig
from parsearch.evaluate.tasks.distill import Healing, TextWindows, path_damage, path_losses
from parsearch.evaluate.training.checkpointer import Checkpointer
from parsearch.nas.cli import app
from parsearch.nas.costs.table import CostTable
from parsearch.nas.jobs.prune import choose, open_texts
from parsearch.nas.pruning import heuristics as rules
from parsearch.nas.pruning.budget import PruningBudget, as_kept, cache_bytes, without
from parsearch.nas.pruning.evaluator import Evaluator
from parsearch.nas.pruning.gates import Gates
from parsearch.nas.pruning.surrogate import Posterior, Surrogate
from parsearch.search_spaces import InputError
from parsearch.supernet.pretrained import loading
from parsearch.supernet.pretrained.families import FAMILIES
from parsearch.supernet.pretrained.saving import build_pruned, save_pruned
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

WORDS = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *"abcdefghijklmnopqrstuvwxyz"]
TOKENS = torch.randint(5, len(WORDS), (2, 12), generator=torch.Generator().manual_seed(0))
QUICK = {
    "prune": {"window": 12, "windows": 2, "scored_windows": 4, "repeats": 3},
    "search.cost": "flops",
}
_SLIDING = {"use_sliding_window": True, "sliding_window": 4}
_MIXED = {"layer_types": ["full_attention", "sliding_attention"] * 2}
# Whatever makes a layer depend on its number is switched on.
SPECIAL = {
    "gpt2": {"scale_attn_by_inverse_layer_idx": True},
    "mistral": {"sliding_window": 4},
    "ministral": _MIXED | {"sliding_window": 4, "head_dim": 8},
    "qwen2": _SLIDING | _MIXED,
    "qwen3": _SLIDING | _MIXED | {"head_dim": 4, "tie_word_embeddings": True},
    "smollm3": {"no_rope_layers": [1, 0, 1, 0]},
}
# The first attention, a whole layer, a feed-forward between two attentions, and the end.
REMOVALS = {"first": (0, 2), "layers": (0, 1, 4, 5), "mixed": (1, 4, 7), "joined": (3, 4)}
families = pytest.mark.parametrize("kind", FAMILIES)


def tiny(kind):
    sizes = {"hidden_size": 16, "num_hidden_layers": 4, "num_attention_heads": 2}
    sizes |= {"vocab_size": len(WORDS), "max_position_embeddings": 40, "initializer_range": 0.3}
    sizes |= {"pad_token_id": 0, "bos_token_id": 2, "eos_token_id": None}
    if kind != "gpt2":
        sizes |= {"intermediate_size": 24} | (
            {} if FAMILIES[kind].masked else {"num_key_value_heads": 1}
        )
    config = transformers.AutoConfig.for_model(kind, **sizes | SPECIAL.get(kind, {}))
    torch.manual_seed(0)
    model = loading.auto_class(FAMILIES[kind]).from_config(config).eval().requires_grad_(False)
    for vector in (weight for weight in model.parameters() if weight.ndim == 1):
        vector += 0.1 * torch.randn_like(vector)  # so that no two norms are alike
    return model


def tokenizer():
    inner = Tokenizer(models.WordLevel({word: k for k, word in enumerate(WORDS)}, "[UNK]"))
    inner.pre_tokenizer = pre_tokenizers.Whitespace()
    inner.post_processor = processors.TemplateProcessing(
        "[CLS] $A [SEP]", special_tokens=[("[CLS]", 2), ("[SEP]", 3)]
    )
    names = ["pad_token", "unk_token", "cls_token", "sep_token", "mask_token"]
    return transformers.PreTrainedTokenizerFast(
        tokenizer_object=inner, **dict(zip(names, WORDS, strict=False))
    )


def text_windows(masked=False, seed=0):
    text = np.random.default_rng(0).integers(5, len(WORDS), size=3000)
    return TextWindows(text, tokenizer(), 12, masked, seed, "test")


@pytest.fixture(scope="module")
def shelf(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    for kind in "gpt2", "llama", "bert":
        tiny(kind).to(torch.bfloat16 if kind == "llama" else torch.float32).save_pretrained(
            folder / kind
        )
        tokenizer().save_pretrained(folder / kind)
    (folder / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(WORDS[5:], 4000)))
    return folder


def prune(shelf, kind, out, resume=False, **settings):
    chosen = {key.replace("__", "."): value for key, value in settings.items()}
    return nas.prune(
        shelf / kind,
        None,
        QUICK | {"data.source": str(shelf / "text.txt")} | chosen,
        out=out,
        resume=resume,
    )


def silenced(kind, removed):
    """The stock model, with hooks that undo the removed sublayers."""
    model, family = tiny(kind), FAMILIES[kind]
    for slot in removed:
        layer = model.get_submodule(family.layers)[slot // 2]
        if slot % 2 == 0:
            undo = (
                (lambda m, x, y: (x[0], None))
                if family.masked
                else (lambda m, x, y: (0 * y[0], None))
            )
            layer.get_submodule(family.attention).register_forward_hook(undo)
        elif family.masked:
            layer.output.register_forward_hook(lambda m, x, y: x[1])
        else:
            layer.mlp.register_forward_hook(lambda m, x, y: 0 * y)
    return model


@families
@pytest.mark.parametrize("removal", REMOVALS)
def test_the_supernet_and_the_smaller_model_equal_the_silenced_one(kind, removal):
    slots = PretrainedSupernet(tiny(kind), 12)
    kept = without(slots.whole, *REMOVALS[removal])
    expected, pruned = silenced(kind, REMOVALS[removal])(TOKENS).logits, build_pruned(slots, kept)
    for found in slots.head(slots.hidden(TOKENS, kept)), pruned(TOKENS).logits:
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    gone = sum(
        w.numel() for k in REMOVALS[removal] for m in slots.modules(k) for w in m.parameters()
    )
    assert pruned.num_parameters() == slots.model.num_parameters() - gone
    assert (type(pruned) is type(slots.model)) == (removal in ("layers", "joined"))
    if not slots.family.masked:
        options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
        cached, plain = (pruned.generate(TOKENS, use_cache=use, **options) for use in (True, False))
        torch.testing.assert_close(cached.logits, plain.logits, atol=1e-4, rtol=1e-4)
        lengths = [layer.keys.shape[2] for layer in cached.past_key_values.layers]
        assert len(lengths) == sum(kept[::2]) and min(lengths) > 0


def test_the_cache_is_counted_as_transformers_fills_it():
    slots = PretrainedSupernet(tiny("llama"), 12)
    layer = slots.model(TOKENS[:1], use_cache=True).past_key_values.layers[0]
    assert cache_bytes(slots) == layer.keys.nbytes + layer.values.nbytes


def test_every_family_loads_in_a_process_without_parsearch(tmp_path):
    expected = {}
    for kind, removal in product(FAMILIES, ["first", "layers"]):
        slots = PretrainedSupernet(tiny(kind), 12)
        pruned = build_pruned(slots, without(slots.whole, *REMOVALS[removal]))
        save_pruned(pruned, tokenizer(), tmp_path / f"{kind}_{removal}")
        expected[f"{kind}_{removal}"] = pruned(TOKENS).logits
    code = f"""
import json, sys, torch, transformers
sys.modules["parsearch"], logits = None, {{}}
for name in {list(expected)}:
    auto = getattr(transformers, "AutoModelFor" + ("MaskedLM" if "bert" in name else "CausalLM"))
    trust = name.endswith("first")
    model, report = auto.from_pretrained(name, trust_remote_code=trust, output_loading_info=True)
    assert not any(report.values()), report
    assert len(transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust))
    logits[name] = model(torch.tensor({TOKENS.tolist()})).logits.tolist()
    try:
        auto.from_pretrained(name, trust_remote_code=False)
        assert not trust, "it loaded as a stock model"
    except ValueError:
        assert trust
json.dump(logits, open("logits.json", "w"))
"""
    home = {"HF_MODULES_CACHE": str(tmp_path / "modules"), "HF_HUB_OFFLINE": "1"}
    subprocess.run([sys.executable, "-c", code], cwd=tmp_path, env=os.environ | home, check=True)
    found = json.loads((tmp_path / "logits.json").read_text())
    torch.testing.assert_close({name: torch.tensor(rows) for name, rows in found.items()}, expected)


@pytest.mark.parametrize("kind", ["gpt2", "bert"])
def test_losses_are_those_of_transformers(kind):
    slots, windows = PretrainedSupernet(tiny(kind), 12), text_windows(FAMILIES[kind].masked)
    paths = [
        without(slots.whole, 5),
        slots.whole,
        without(slots.whole, 0, 5),
        without(slots.whole, 5, 6),
    ]
    batch, rows = windows.get(range(3)), []
    assert (batch.tokens[:, 0] == 2).all()
    assert ((batch.tokens == 4) == batch.scored).all() == (kind == "bert")
    for removed in (5,), (), (0, 5), (5, 6):
        rows.append(silenced(kind, removed)(batch.tokens).logits[batch.scored].log_softmax(1))
    losses = [torch.nn.functional.nll_loss(row, batch.targets).item() for row in rows]
    assert path_losses(slots, windows, range(3), paths) == pytest.approx(losses, abs=1e-4)
    divergences = [(rows[1].exp() * (rows[1] - row)).sum(1).mean().item() for row in rows]
    expected = np.column_stack([np.subtract(losses, losses[1]), divergences])
    np.testing.assert_allclose(path_damage(slots, windows, range(3), paths), expected, atol=1e-4)


def budget(ticks, s=2, f=3):
    return PruningBudget(
        CostTable(metric="flops", tick=1, base=1, blocks={"s": s, "f": f}), ticks, 8
    )


@pytest.mark.parametrize("ticks", [3, 9, 14, 20])
def test_the_space_is_every_choice_that_leaves_less_than_a_sublayer_unused(ticks):
    space = budget(ticks).space(anchor=2)
    expected = {
        kept
        for kept in product([True, False], repeat=8)
        if kept[2] and ticks - 3 < 1 + 2 * sum(kept[::2]) + 3 * sum(kept[1::2]) <= ticks
    }
    assert set(map(as_kept, space.best(space.uniform, 999))) == expected


def test_the_damage_is_recovered_from_windows_of_any_difficulty():
    random = np.random.default_rng(0)
    own, couplings = random.lognormal(size=10), [0, 0.1, 0.3, 0.6, *[0] * 6]

    def naive(empty):
        slots = np.flatnonzero(empty)
        pairs = (
            2 * couplings[j - i] * math.sqrt(own[i] * own[j]) for i, j in combinations(slots, 2)
        )
        return own[slots].sum() + sum(pairs)

    *empties, unseen = random.random((200, 6, 10)).argsort(2) < 4
    trials = [(rows, np.array(list(map(naive, rows))) * random.lognormal()) for rows in empties]
    found = Posterior(own * random.lognormal(0, 0.4, 10), trials, 128).likeliest
    ratios = found.of(unseen) / list(map(naive, unseen))
    assert ratios.std() / ratios.mean() < 0.03
    assert found.couplings[2] > found.couplings[1] > found.couplings[3]


@given(st.integers(0, 999))
def test_swaps_keep_the_cost_and_end_where_none_helps(seed):
    random = np.random.default_rng(seed)
    damage, movable = Surrogate(random.lognormal(size=8), random.random(6)), np.arange(8) != 2
    start = (random.permutation(8) < 4) & movable
    found = damage.improve(start, movable)
    assert (found[::2].sum(), found[1::2].sum(), found[2]) == (
        start[::2].sum(),
        start[1::2].sum(),
        0,
    )
    for i, j in product(np.flatnonzero(found), np.flatnonzero(~found & movable)):
        assert (i - j) % 2 or damage.of(found ^ np.isin(range(8), [i, j])) >= damage.of(found)


def test_methods_find_the_sublayers_that_do_nothing(tmp_path):
    slots, idle = PretrainedSupernet(tiny("llama"), 12), (2, 5)
    for slot in idle:
        list(slots.modules(slot)[-1].parameters())[-1 if slot % 2 == 0 else 2].mul_(1e-3)
    evaluator = Evaluator(slots, text_windows(), 8, Checkpointer(tmp_path))
    assert rules.cosine(evaluator, budget(16)) == without(slots.whole, *idle)
    gates = Gates(evaluator, budget(16), nas.Config().prune.model_copy(update={"windows": 1}), 0)
    gates.run()
    assert (gates.probabilities[idle, 2] > 0.9).all()
    assert rules.last(evaluator, budget(15)) == without(slots.whole, 4, 5, 6, 7)
    assert rules.last(evaluator, budget(3, 1, 0)) == without(slots.whole, 4, 6)
    [best] = min(
        combinations(range(0, 8, 2), 1),
        key=lambda k: evaluator.losses([without(slots.whole, *k)], range(8)),
    )
    assert rules.greedy(evaluator, budget(4, 1, 0)) == without(slots.whole, best)


@pytest.mark.parametrize("method", ["gates", "greedy", "cosine", "last"])
@pytest.mark.parametrize("ticks", [3, 12])
def test_every_method_keeps_the_budget_and_an_attention(method, ticks, tmp_path):
    evaluator = Evaluator(
        PretrainedSupernet(tiny("gpt2"), 12), text_windows(), 1, Checkpointer(tmp_path)
    )
    config = nas.load_config(None, {"prune.method": method})
    kept, _, _ = choose(evaluator, budget(ticks), config)
    assert budget(ticks).fits(kept) and any(kept[::2])


@pytest.mark.parametrize("kind", ["gpt2", "qwen3", "roberta"])
def test_healing_nears_the_original_and_leaves_it_alone(kind):
    teacher, windows = PretrainedSupernet(tiny(kind), 12), text_windows(FAMILIES[kind].masked)
    kept, before = without(teacher.whole, 2, 5), teacher.model(TOKENS).logits
    healing = Healing(teacher, kept, windows, HealConfig(steps=40, batch_size=16, lr=0.01))
    while not healing.finished:
        healing.step()
    losses = [entry["loss"] for entry in healing.metrics]
    assert np.mean(losses[-5:]) < 0.85 * np.mean(losses[:3])
    with torch.no_grad():
        adapted = healing.model.supernet.head(healing.model.supernet.hidden(TOKENS, kept))
    merged = build_pruned(healing.model.merged(), kept)
    torch.testing.assert_close(merged(TOKENS).logits, adapted, atol=1e-3, rtol=1e-3)
    assert torch.equal(teacher.model(TOKENS).logits, before)


@pytest.mark.parametrize(("kind", "precision"), [("llama", "float32"), ("bert", "bfloat16")])
def test_the_folder_holds_the_smaller_model_that_was_scored(kind, precision, shelf, tmp_path):
    settings = {"search__budget": 0.7, "prune__heal__steps": 3, "eval__precision": precision}
    result = prune(shelf, kind, tmp_path / "run", **settings)
    assert result["cost"] <= 0.7
    sizes = [
        (folder / "model.safetensors").stat().st_size for folder in (tmp_path / "run", shelf / kind)
    ]
    assert sizes[0] < 0.85 * sizes[1]
    model, words = nas.load_pruned(tmp_path / "run")
    assert model.num_parameters() == result["parameters_after"] < result["parameters_before"]
    _, scoring, _ = open_texts(nas.load_config(tmp_path / "run"), words, FAMILIES[kind])
    batch = scoring.get(range(4))
    logits = loading.cast(model, torch.float32)(batch.tokens).logits[batch.scored]
    loss = torch.nn.functional.cross_entropy(logits, batch.targets).item()
    assert math.exp(loss) == pytest.approx(
        result["perplexity_after"], 1e-4 if kind == "llama" else 0.1
    )
    card = (tmp_path / "run" / "README.md").read_text()
    assert ("trust_remote_code=True" in card) != result["stock"]
    assert str(shelf) not in card + (tmp_path / "run" / "config.json").read_text()
    assert len(nas.plot(tmp_path / "run", out=tmp_path / "map.svg")["files"]) == 3
    assert not list((tmp_path / "run").rglob(".*"))


def test_the_command_and_the_line_that_it_prints(shelf, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(
        transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules")
    )
    words = ["prune", str(shelf / "gpt2"), "--drop-attention=2", f"--data={shelf / 'text.txt'}"]
    answer = CliRunner().invoke(app, [*words, "--method=cosine", "--set=prune.window=12"])
    assert len(re.search(r"attention ([\d, ]+); feed-forward none", answer.stdout)[1].split()) == 2
    loaded = {}
    exec(answer.stdout[answer.stdout.index("from transformers") :], loaded)
    assert loaded["model"].config.sublayers.count("s") == 2
    result = json.loads((tmp_path / "runs" / "prune-1" / "result.json").read_text())
    assert 2 * result["cache_bytes_after"] == result["cache_bytes_before"]


def test_a_stopped_pruning_ends_the_same(shelf, tmp_path, monkeypatch):
    settings = {"search__budget": 0.7, "prune__heal__steps": 9, "checkpoint__every": 4}
    whole = prune(shelf, "gpt2", tmp_path / "whole", **settings)
    for kind, name, calls in (Evaluator, "damage", 3), (Healing, "step", 6):
        real, left = getattr(kind, name), iter(range(calls))
        with monkeypatch.context() as patch, pytest.raises(StopIteration):
            patch.setattr(kind, name, lambda *a, real=real, left=left: (next(left), real(*a))[1])
            prune(shelf, "gpt2", tmp_path / "run", resume=True, **settings)
    with pytest.raises(InputError, match="weights was"):
        prune(shelf, "llama", tmp_path / "run", resume=True, **settings)
    result = prune(shelf, "gpt2", tmp_path / "run", resume=True, **settings)
    assert all(
        result[key] == whole[key] for key in ("probabilities", "perplexity_after", "finalists")
    )
    assert (
        len({(tmp_path / run / "model.safetensors").read_bytes() for run in ("run", "whole")}) == 1
    )


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({}, "either --budget or --drop-attention"),
        ({"search__budget": 0.8, "prune__drop_attention": 1}, "either --budget"),
        ({"prune__drop_attention": 4}, "one of them must stay"),
        ({"search__budget": 0.01}, "least possible"),
        ({"search__budget": 1}, "nothing need go"),
        ({"search__budget": 0.8, "prune__window": 41}, "40 tokens at most"),
        ({"search__budget": 0.8, "prune__window": 400}, "too few for one window"),
    ],
)
def test_what_cannot_be_done_is_refused(settings, cause, shelf, tmp_path):
    with pytest.raises(InputError, match=cause):
        prune(shelf, "gpt2", tmp_path / "run", **settings)
    assert not (tmp_path / "run").exists()


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def pickle_weights(folder):
    torch.save(tiny("gpt2").state_dict(), folder / "pytorch_model.bin")
    (folder / "model.safetensors").unlink()


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda folder: edit_config(folder, model_type="t5"), "'t5'.*gpt2, llama, mistral"),
        (lambda folder: edit_config(folder, n_layer=5), "lacks 12 weights"),
        (lambda folder: edit_config(folder, n_embd=2**20), "needs about"),
        (lambda folder: (folder / "config.json").write_text("[1"), "not a model's config"),
        (lambda folder: [file.unlink() for file in folder.glob("tokenizer*")], "tokenizer"),
        (pickle_weights, "safetensors"),
        (lambda folder: edit_config(folder, n_layer=10**9), "the limit is 512"),
        (lambda folder: edit_config(folder, dtype="nn"), "floating-point"),
        (lambda folder: edit_config(folder, n_head=[]), "from its config"),
    ],
)
def test_a_model_that_will_not_do_is_refused(spoil, cause, shelf, tmp_path):
    spoil(shutil.copytree(shelf, tmp_path / "shelf") / "gpt2")
    with pytest.raises(InputError, match=cause):
        prune(tmp_path / "shelf", "gpt2", tmp_path / "run", search__budget=0.8)


def test_the_models_own_code_neither_runs_nor_comes_along(shelf, tmp_path):
    folder = shutil.copytree(shelf, tmp_path / "shelf") / "gpt2"
    (folder / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    edit_config(folder, auto_map={"AutoConfig": "own.Config", "AutoModelForCausalLM": "own.Model"})
    result = prune(
        tmp_path / "shelf", "gpt2", tmp_path / "run", search__budget=0.8, prune__method="last"
    )
    assert result["stock"] and not (tmp_path / "ran").exists()
    assert "own." not in (tmp_path / "run" / "config.json").read_text()
    with pytest.raises(InputError, match="own folder"):
        nas.prune(folder, None, {"search.budget": 0.8}, out=folder, overwrite=True)
