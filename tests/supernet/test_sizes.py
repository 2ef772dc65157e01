"""Blocks with sizes of their own, their nested weights in a supernet, and other model widths."""

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parsearch import nas
from parsearch.search_spaces import InputError, Span
from parsearch.search_spaces.architecture import parse_blocks
from parsearch.supernet import Memory, Model, ModelConfig, Supernet

MODERN = nas.load_config("modern", {"model.d_model": 16}).model
STYLES = {
    "modern": MODERN,
    "old": ModelConfig(d_model=16),
    "encoder": ModelConfig(d_model=16, encoder=True, positions="learned"),
}
CANDIDATES = parse_blocks("s[heads=1] s s[kv_heads=1] r r[heads=1] c f f[scale=0.5] f[scale=2] i")
TOKENS = torch.randint(11, (2, 12), generator=torch.Generator().manual_seed(0))
styles = pytest.mark.parametrize("config", STYLES.values(), ids=STYLES)


@styles
@pytest.mark.parametrize("heads", [1, 5])
def test_a_blocks_own_heads_are_those_of_a_model_that_has_so_many(config, heads):
    own = Model(f"s[heads={heads}] f[scale=0.25] w[heads={heads}]", config, 11)
    sizes = {"n_heads": heads, "d_head": 8, "d_inner": config.inner_width // 4}
    usual = Model("sfw", config.model_copy(update=sizes), 11)
    usual.load_state_dict(own.state_dict())
    torch.testing.assert_close(own(TOKENS), usual(TOKENS))


@pytest.mark.parametrize("blocks", ["s[heads=1] r", "s r[heads=1] r", "s[heads=3] r[heads=3] r"])
def test_scores_are_carried_between_unequal_heads(blocks):
    model, memory = Model(blocks, MODERN, 11).eval(), Memory(Span(12), cached=True)
    decoded = torch.cat([model(token, memory) for token in TOKENS.split(1, 1)], 1)
    torch.testing.assert_close(decoded, model(TOKENS))
    without = Model(blocks.replace("r", "s"), MODERN, 11)
    without.load_state_dict(model.state_dict())
    assert not torch.allclose(without(TOKENS), model(TOKENS), atol=1e-4)


def test_blocks_with_their_own_sizes_pass_the_checks():
    assert nas.check("s[heads=1] r[heads=3] w[heads=4,kv_heads=2] f[scale=0.5]")["passed"]


def test_relative_positions_refuse_other_heads():
    with pytest.raises(InputError, match="leave heads out"):
        nas.show("s[heads=1]", overrides={"model.positions": "relative"})


@styles
@pytest.mark.parametrize("sharing", ["slot", "role"])
def test_a_nested_path_is_the_model_that_is_extracted(config, sharing):
    supernet = Supernet(CANDIDATES, 5, config, 11, sharing, nested=True)
    for weight in supernet.weights():
        weight.data += 0.1 * torch.randn_like(weight)
    for path in torch.randint(len(CANDIDATES), (8, 5)).tolist():
        expected = supernet.extract(path)(TOKENS)
        torch.testing.assert_close(supernet(TOKENS, None, supernet.single(path)), expected)


def test_nesting_keeps_only_the_widest_and_trains_only_its_part():
    supernet = Supernet(CANDIDATES, 1, MODERN, 11, nested=True)
    widest = Model("s c f[scale=2]", MODERN, 11)
    assert sum(p.numel() for p in supernet.weights()) == sum(p.numel() for p in widest.parameters())
    supernet.loss(TOKENS, TOKENS, None, supernet.single([7])).sum().backward()
    wide = supernet.grid[0][8]
    used = torch.arange(64) < 16
    assert torch.equal(wide.contract.weight.grad.any(0), used)
    assert torch.equal(wide.expand.weight.grad.any(1), used.repeat(2))


@pytest.mark.parametrize(
    ("sizes", "width", "expected"),
    [
        ({}, 96, {"n_heads": 3, "head_width": 32, "inner_width": 384}),
        ({}, 48, {"n_heads": 2, "head_width": 24}),
        ({"d_head": 16, "d_inner": 100}, 128, {"n_heads": 4, "head_width": 16, "inner_width": 200}),
        ({"d_model": 768, "n_heads": 12, "kv_heads": 4}, 1152, {"n_heads": 18, "kv_heads": 6}),
    ],
)
def test_another_width_keeps_the_proportions(sizes, width, expected):
    found = ModelConfig(**sizes).at_width(width)
    assert {name: getattr(found, name) for name in expected} == expected


@given(st.integers(1, 6), st.integers(1, 3), st.integers(1, 400))
def test_every_even_width_gives_a_model(groups, shared, half):
    config = ModelConfig(d_model=8 * groups * shared, n_heads=groups * shared, kv_heads=groups)
    found = config.at_width(2 * half)
    assert found.n_heads * found.head_width == 2 * half and found.n_heads % found.kv_heads == 0
