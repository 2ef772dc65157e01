import json
import os
import subprocess
import sys
from itertools import product

import pytest
import torch

from parsearch.supernet.pretrained.families import FAMILIES
from parsearch.supernet.pretrained.network import PretrainedStream
from parsearch.supernet.pretrained.saving import save_pruned
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import (
    REMOVALS,
    TOKENS,
    silenced,
    tiny,
    tokenizer,
    without,
)

families = pytest.mark.parametrize("kind", FAMILIES)


@families
@pytest.mark.parametrize("removal", REMOVALS)
def test_the_supernet_and_the_smaller_model_equal_the_silenced_one(kind, removal):
    if kind == "modernbert" and 0 in REMOVALS[removal]:
        pytest.skip("Its first attention has no norm, so prune never removes it.")
    slots = PretrainedSupernet(tiny(kind))
    path, smaller = (
        slots.without(slots.whole, *REMOVALS[removal]),
        without(slots, *REMOVALS[removal]),
    )
    expected, pruned = silenced(kind, REMOVALS[removal])(TOKENS).logits, smaller.model
    torch.testing.assert_close(pruned(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    for log_probabilities in slots(TOKENS, route=slots.single(path)), smaller(TOKENS):
        torch.testing.assert_close(
            log_probabilities, expected.log_softmax(-1), atol=1e-4, rtol=1e-4
        )
    assert smaller.architecture == slots.architecture_of(path)
    gone = sum(w.numel() for k in REMOVALS[removal] for w in slots.blocks[k].parameters())
    assert pruned.num_parameters() == slots.model.num_parameters() - gone
    assert (type(pruned) is type(slots.model)) == (removal in ("layers", "joined"))
    if not slots.family.masked:
        options = {"max_new_tokens": 8, "output_logits": True, "return_dict_in_generate": True}
        cached, plain = (pruned.generate(TOKENS, use_cache=use, **options) for use in (True, False))
        torch.testing.assert_close(cached.logits, plain.logits, atol=1e-4, rtol=1e-4)
        layers = cached.past_key_values.layers
        lengths = [layer.keys.shape[2] for layer in layers if hasattr(layer, "keys")]
        assert len(layers) == smaller.architecture.mixer_count and min(lengths) > 0
        stream, rows = PretrainedStream(smaller), cached.sequences
        steps = [
            stream.next_token(part)
            for part in rows[:, :-1].split([TOKENS.shape[1]] + [1] * (len(cached.logits) - 1), 1)
        ]
        wanted = torch.stack(cached.logits).log_softmax(-1)
        torch.testing.assert_close(torch.stack(steps), wanted, atol=1e-4, rtol=1e-4)


def test_a_soft_mixture_weighs_each_sublayer_and_gives_its_logits_a_gradient():
    supernet, scaled = PretrainedSupernet(tiny("llama")), tiny("llama")
    for layer in scaled.model.layers:
        layer.self_attn.o_proj.weight.mul_(0.5)
        layer.mlp.down_proj.weight.mul_(0.5)
    supernet.logits.requires_grad_()
    route = supernet.mixture(supernet.allowed_logits.softmax(-1))
    losses = supernet.loss(TOKENS[:, :-1], TOKENS[:, 1:], route=route)
    logits = scaled(TOKENS[:, :-1]).logits.mT
    wanted = torch.nn.functional.cross_entropy(logits, TOKENS[:, 1:], reduction="none")
    torch.testing.assert_close(losses, wanted, atol=1e-4, rtol=1e-4)
    losses.mean().backward()
    assert torch.equal(supernet.logits.grad != 0, torch.tensor(supernet.menu))


@pytest.mark.slow
def test_every_family_loads_in_a_process_without_parsearch(tmp_path):
    expected = {}
    for kind, removal in product(FAMILIES, ["first", "layers"]):
        slots, removed = PretrainedSupernet(tiny(kind)), REMOVALS[removal]
        if kind == "modernbert":  # Its first attention has no norm, so it stays.
            removed = [slot + 2 for slot in removed]
        pruned = without(slots, *removed).model
        save_pruned(pruned, tokenizer(), tmp_path / f"{kind}_{removal}")
        expected[f"{kind}_{removal}"] = pruned(TOKENS).logits
    code = f"""
import json, sys, torch, transformers
sys.modules["parsearch"], logits = None, {{}}
for name in {list(expected)}:
    masked = "bert" in name or "mpnet" in name
    auto = getattr(transformers, "AutoModelFor" + ("MaskedLM" if masked else "CausalLM"))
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
