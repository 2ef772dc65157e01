"""Narrowed sublayers, in every family."""

import numpy as np
import pytest
import torch

from parsearch.search_spaces import Architecture
from parsearch.supernet.pretrained import loading
from parsearch.supernet.pretrained.families import FAMILIES
from parsearch.supernet.pretrained.modeling_pruned import matrix_of
from parsearch.supernet.pretrained.refitting import narrowed, nest_each
from parsearch.supernet.pretrained.saving import is_stock, save_pruned
from parsearch.supernet.pretrained.sizes import allowed_sizes, architecture_of, spec_with, units_of
from parsearch.supernet.pretrained.supernet import PretrainedSupernet

from ...tiny_models import TOKENS, text_windows, tiny, tokenizer, without

BATCHES = [batch.tokens for batch in text_windows().batches(range(160))]


def supernet_of(kind, groups=2, **settings):
    grouped = {} if kind == "gpt2" or FAMILIES[kind].masked else {"num_key_value_heads": groups}
    return PretrainedSupernet(
        tiny(kind, num_attention_heads=4, **grouped, **settings), allowed_sizes
    )


def some_units(supernet):
    """A different share of each sublayer, in no order."""
    torch.manual_seed(1)
    return [
        torch.randperm(own.units)[: max(1, own.units * (1 + slot % 3) // 4)]
        for slot, own in enumerate(supernet.sublayers)
    ]


def masked(supernet, units):
    """With zeros in the last matrices, where the other units come in."""
    for own, kept in zip(supernet.sublayers, units, strict=True):
        matrix = matrix_of(own.matrices[-1]).unflatten(1, (own.units, -1))
        matrix[:, [unit for unit in range(own.units) if unit not in kept]] = 0
    return supernet.model


@pytest.mark.parametrize(("kind", "groups"), [*((kind, 2) for kind in FAMILIES), ("phi3", 1)])
def test_a_narrowed_model_equals_the_masked_one_also_when_saved(kind, groups, tmp_path):
    slots = supernet_of(kind, groups)
    whole, units = list(supernet_of(kind, groups).sublayers), some_units(slots)
    expected = masked(supernet_of(kind, groups), units)(TOKENS).logits
    for own, kept in zip(slots.sublayers, units, strict=True):
        if own.letter != "c":
            own.narrow(kept)
    save_pruned(without(slots).model, tokenizer(), tmp_path)
    model = loading.load_pruned(tmp_path)
    torch.testing.assert_close(model(TOKENS).logits, expected, atol=1e-4, rtol=1e-4)
    assert not is_stock(model)
    named = Architecture(map(spec_with, whole, map(len, units)))
    assert list(map(units_of, whole, named)) == list(map(len, units))
    assert [s.letter for s in architecture_of(model)] == [s.letter for s in named]
    assert Architecture(str(named)) == named
    if not slots.family.masked:
        options = {"max_new_tokens": 6, "output_logits": True, "return_dict_in_generate": True}
        cached, plain = (model.generate(TOKENS, use_cache=use, **options) for use in (True, False))
        torch.testing.assert_close(cached.logits, plain.logits, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("kind", ["gpt2", "llama", "gemma3_text", "lfm2", "bert"])
def test_the_refit_comes_closer_to_the_original_than_the_cut_alone(kind):
    slots = supernet_of(kind)
    expected, units = slots.model(TOKENS).logits, some_units(slots)
    student = narrowed(slots, units, BATCHES, lambda: None)
    errors = [
        (model(TOKENS).logits - expected).norm()
        for model in (without(student).model, masked(supernet_of(kind), units))
    ]
    assert errors[0] < 0.95 * errors[1]
    assert torch.equal(slots.model(TOKENS).logits, expected)


@pytest.mark.parametrize("kind", ["bert", "distilbert", "mpnet"])
@pytest.mark.parametrize("left", [6, 7])
def test_the_last_norm_that_stays_stands_in_for_those_of_empty_slots(kind, left):
    slots, tokens = supernet_of(kind), torch.cat(BATCHES)
    units = [torch.arange(own.units * (slot < left)) for slot, own in enumerate(slots.sublayers)]
    student = narrowed(slots, units, BATCHES, lambda: None)
    found = student.hidden(tokens, route=student.default_route()[:left]).flatten(0, 1)
    routes = slots.default_route()[:left], None
    cut, whole = (slots.hidden(tokens, route=route).flatten(0, 1).T for route in routes)
    wanted = [np.polyval(np.polyfit(x, y, 1), x) for x, y in zip(cut, whole, strict=True)]
    np.testing.assert_allclose(found.T, wanted, atol=2e-3)


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_the_gates_gradients_predict_a_small_cut(kind):
    """A probe that is linear in the output makes the last slot's prediction exact."""
    slots = supernet_of(kind)
    slots.terms = list(nest_each(slots, BATCHES)).__getitem__
    probe = torch.randn(*TOKENS.shape, 16)
    hidden, gates = slots.gated_hidden(TOKENS, slots.whole)
    (hidden * probe).sum().backward()
    changes = [
        ((slots.hidden(TOKENS, route=route) - hidden.detach()) * probe).sum()
        for route in (slots.single((*slots.whole[:-1], k)) for k in slots.choices[-1])
    ]
    found = gates[-1].loss_by_size().sum((0, 1))
    torch.testing.assert_close(found, torch.stack(changes), atol=1e-2, rtol=1e-3)


def test_sizes_are_whole_blocks_of_q8_0():
    sizes = {"hidden_size": 96, "num_attention_heads": 6, "intermediate_size": 1536}
    slots = PretrainedSupernet(tiny("llama", num_key_value_heads=6, **sizes))
    assert allowed_sizes(slots.sublayers[0]) == [0, 2, 4, 6]  # heads of 16
    assert allowed_sizes(slots.sublayers[1]) == list(range(0, 1537, 128))


def test_only_the_last_matrices_of_a_prefix_of_the_units_take_new_memory():
    slots = supernet_of("llama")
    units = [torch.arange(own.units // 2) for own in slots.sublayers]
    student = narrowed(slots, units, BATCHES[:4], lambda: None)
    held = {weight.data_ptr() for weight in slots.model.parameters()}
    new = [
        name.split(".")[-2]
        for name, weight in without(student).model.named_parameters()
        if weight.ndim == 2 and weight.data_ptr() not in held
    ]
    assert new == ["o_proj", "down_proj"] * 4
