from itertools import product
from unittest.mock import patch

import pytest
import torch
from torch.nn.functional import one_hot

from parsearch.search_spaces import Context, Span
from parsearch.search_spaces.architecture import parse_blocks
from parsearch.supernet import Memory, ModelConfig, Supernet, gumbel_softmax

CANDIDATES = parse_blocks("sfirr[mean]")
TOKENS = torch.randint(11, (2, 8), generator=torch.Generator().manual_seed(0))


def build(slots, sharing="slot", **settings):
    torch.manual_seed(0)
    return Supernet(CANDIDATES, slots, ModelConfig(d_model=8, **settings), 11, sharing).eval()


def two_segments(network, route=None):
    memory = Memory(Span(3))
    return torch.cat([network(part, memory, route) for part in TOKENS.split(4, 1)], 1)


@pytest.mark.parametrize("norm", ["pre", "post"])
@pytest.mark.parametrize("positions", ["rotary", "relative"])
@torch.no_grad()
def test_a_one_hot_supernet_equals_the_extracted_model(norm, positions):
    supernet = build(3, norm=norm, positions=positions)
    for path in product([0, 3], range(5), range(5)):
        expected = two_segments(supernet.extract(path))
        mixture = supernet.mixture(one_hot(torch.tensor(path), 5).float())
        torch.testing.assert_close(two_segments(supernet, mixture), expected)
        torch.testing.assert_close(two_segments(supernet, supernet.single(path)), expected)


@torch.no_grad()
def test_a_soft_slot_hands_on_the_same_mixture_of_scores():
    supernet = build(2)
    x = supernet.embedding(TOKENS)
    context = Context(supernet.positions.place(x, 8, Span()), scores_wanted=True)
    x = 0.3 * supernet.grid[0][0](x, context) + 0.7 * supernet.grid[0][1](x, context)
    context.carried = context.carried._replace(scores=0.3 * context.carried.scores)
    expected = supernet.final_norm(supernet.grid[1][3](x, context))
    weights = torch.tensor([[0.3, 0.7, 0, 0, 0], [0, 0, 0, 1, 0]])
    torch.testing.assert_close(supernet.hidden(TOKENS, route=supernet.mixture(weights)), expected)


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_attention_in_one_slot_shares_its_norm_and_projection(positions):
    supernet, calls = build(2, positions=positions), []
    for part in supernet.grid[1][0].norm, supernet.grid[1][0].qkv:
        part.register_forward_hook(lambda part, *_: calls.append(part))
    route = supernet.mixture(torch.rand(2, 5).softmax(1))
    shared = supernet.loss(TOKENS, TOKENS, route=route).sum()
    assert len(calls) == 2
    with patch.object(Context, "once", lambda context, key, compute: compute()):
        apart = supernet.loss(TOKENS, TOKENS, route=route).sum()
    assert len(calls) == 2 + 6
    gradients = [torch.autograd.grad(loss, supernet.weights()) for loss in (shared, apart)]
    torch.testing.assert_close(*gradients, atol=1e-4, rtol=1e-4)


def test_a_single_path_computes_no_other_block():
    supernet = build(3)
    supernet.loss(TOKENS, TOKENS, route=supernet.single([0, 1, 2])).sum().backward()
    used = {
        (slot, choice)
        for slot, choice in product(range(3), range(5))
        if any(p.grad is not None for p in supernet.grid[slot][choice].parameters())
    }
    assert used == {(0, 0), (0, 3), (0, 4), (1, 1)}  # The three kinds of attention are one.


def test_weights_can_follow_roles():
    supernet = build(6, "role")
    ssff, fsfrf = supernet.extract([0, 0, 1, 1, 2, 2]), supernet.extract([1, 0, 1, 3, 1, 2])
    owners = [
        [k for k, other in enumerate(ssff.blocks) if torch.equal(other.norm.weight, b.norm.weight)]
        for b in fsfrf.blocks
    ]
    assert owners == [[], [0], [2], [1], [3]]
    assert supernet.single([0, 1, 0])[2].blocks != supernet.single([0, 1, 0, 1])[2].blocks
    assert supernet.single([0, 1, 0])[2].blocks == supernet.single([0, 0, 1, 0])[3].blocks
    assert torch.equal(supernet(TOKENS, route=supernet.single([1, 0, 1, 3, 1, 2])), fsfrf(TOKENS))


def test_no_path_uses_the_same_weights_twice():
    supernet = build(5, "role")
    for path in product([0, 1, 3], repeat=5):
        assert len({slot.blocks[0].norm for slot in supernet.single(path)}) == 5


def test_draws_follow_the_softmax():
    logits = torch.tensor([0.0, 1, -1]).expand(20000, 3)
    choices = gumbel_softmax(logits, 0.5, torch.Generator().manual_seed(0)).argmax(1)
    torch.testing.assert_close(choices.bincount() / 20000, logits[0].softmax(0), atol=0.01, rtol=0)


@pytest.mark.parametrize("draw", [0.0, 1.0])
def test_extreme_draws_stay_finite_in_half_precision(monkeypatch, draw):
    monkeypatch.setattr(torch, "rand", lambda shape, **_: torch.full(shape, draw))
    logits = torch.tensor([[50.0, -50, 0]], dtype=torch.float16)
    with torch.autocast("cpu", torch.float16):
        assert gumbel_softmax(logits, 0.01, torch.Generator()).tolist() == [[1, 0, 0]]
