"""A model on two devices: the CPU, and one that refuses to mix its tensors with the CPU's."""

import numpy as np
import pytest
import torch

from parsearch import nas
from parsearch.evaluate.measure import memory
from parsearch.search_spaces import InputError
from parsearch.supernet.pretrained import supernet
from parsearch.supernet.pretrained.modeling_pruned import sublayers
from parsearch.supernet.pretrained.placement import place

from ...test_mps import CPU, MPS, mac  # noqa: F401 (a fixture)
from ...tiny_models import TOKENS, WORDS, prune, tiny, tokenizer


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma3_text", "bert"])
def test_each_device_gets_its_share_and_the_logits_stay(kind, mac):  # noqa: F811
    expected = tiny(kind)(TOKENS).logits
    model = place(tiny(kind), {CPU: 100, MPS: 300})
    away = sum(weight.numel() for weight in model.parameters() if weight.is_mps)
    assert away / model.num_parameters() == pytest.approx(0.75, abs=0.07)
    order = [own.matrices[0].weight.is_mps for own in sublayers(model)]
    assert order == sorted(order)
    torch.testing.assert_close(model(TOKENS).logits, expected)


@pytest.mark.slow
@pytest.mark.usefixtures("empty_pictures")
def test_narrowing_and_healing_give_the_same_on_two_devices(tmp_path, request, monkeypatch):
    tiny("llama").save_pretrained(tmp_path / "llama")
    tokenizer().save_pretrained(tmp_path / "llama")
    (tmp_path / "text.txt").write_text(" ".join(np.random.default_rng(0).choice(WORDS[5:], 4000)))
    given = {"search__budget": 0.7, "prune__heal__steps": 2, "device": "cpu"}
    alone = prune(tmp_path, "llama", tmp_path / "alone", **given)
    device = request.getfixturevalue("mac")
    # The pretended device does not exist during a backward pass, where checkpointing would run.
    monkeypatch.setattr(supernet, "checkpoint", lambda step, *given, **_: step(*given))
    monkeypatch.setattr(memory.Footprint, "rooms", lambda *_: {CPU: 1, MPS: 1})
    spread = prune(tmp_path, "llama", tmp_path / "spread", **given)
    assert device.calls > 1000 and spread["architecture"] == alone["architecture"]
    for found in spread["perplexity_after"], nas.evaluate(spread["out"])["perplexity"]:
        assert found == pytest.approx(alone["perplexity_after"], 1e-3)


def test_work_spreads_over_the_gpus_only_if_one_is_too_small(monkeypatch):
    free = [10, 10, 1, 6]
    monkeypatch.setattr(torch.cuda, "device_count", lambda: len(free))
    monkeypatch.setattr(memory, "available_bytes", lambda device: free[device.index or 0])

    def rooms(weights, device="cuda"):
        found = memory.Footprint(weights, 2, "").rooms(torch.device(device), "It")
        return {str(gpu): room for gpu, room in found.items()}

    assert list(rooms(8)) == ["cuda"]
    assert rooms(9) == rooms(20) == {"cuda:0": 8, "cuda:1": 8, "cuda:3": 4}
    with pytest.raises(InputError, match="the 4 GPUs have"):
        rooms(21)
    with pytest.raises(InputError, match="free on cuda:1"):
        rooms(9, "cuda:1")
