"""The libraries' kernels against naive formulas. FlexAttention runs by its reference on a CPU."""

import sys
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.attention import flex_attention

from parsearch import nas
from parsearch.evaluate.training import compile as compiling
from parsearch.evaluate.training.dataloader import TextBatches
from parsearch.evaluate.training.trainer import Trainer
from parsearch.search_spaces import kernels
from parsearch.search_spaces.blocks.recurrent.delta_rule import gated_delta_rule
from parsearch.search_spaces.kernels import Band
from parsearch.supernet import Model
from parsearch.supernet.pretrained import sliding

CPU = torch.device("cpu")


def visible(band):
    distance = np.arange(band.keys - band.queries, band.keys)[:, None] - np.arange(band.keys)
    steps = np.isin(distance, range(0, band.lookback + 1, band.dilation))
    return torch.from_numpy(steps | ((distance >= 0) & (np.arange(band.keys) < band.first_tokens)))


def naive(query, key, value, allowed, sinks=None):
    key, value = (
        each.repeat_interleave(query.shape[1] // key.shape[1], 1) for each in (key, value)
    )
    weights = (query @ key.mT / query.shape[-1] ** 0.5).exp() * allowed
    extra = 0 if sinks is None else sinks.exp()[:, None, None]
    return weights / (weights.sum(-1, keepdim=True) + extra) @ value


def heads(length):
    torch.manual_seed(0)
    return [torch.randn(2, count, length, 16, requires_grad=True) for count in (4, 2, 2)]


def with_gradients(output, inputs):
    return output, torch.autograd.grad(output.sin().sum(), inputs)


@pytest.fixture
def gpu(monkeypatch):
    """Takes the CUDA paths. Whole graphs are traced, and run without Triton."""
    real = torch.compile
    monkeypatch.setattr(kernels, "has_triton", lambda _: True)
    monkeypatch.setattr(kernels, "_failed", set())
    monkeypatch.setattr(flex_attention, "_validate_device", lambda *_: None)
    monkeypatch.setattr(compiling, "_has_compiler", lambda: True)
    monkeypatch.setattr(
        torch,
        "compile",
        lambda f, **given: real(f, **given | {"backend": "aot_eager", "fullgraph": True}),
    )
    caches = kernels._compiled_flex, kernels.delta_rule_kernel, compiling._compiled
    for cached in caches:
        cached.cache_clear()
    yield
    for cached in caches:
        cached.cache_clear()


def test_grouped_queries_under_the_kernels_own_causal_mask():
    inputs = heads(9)
    found = kernels.fused_attention(*inputs, None, 0, causal=True)
    expected = naive(*inputs, visible(Band(9, 9, 9)))
    torch.testing.assert_close(with_gradients(found, inputs), with_gradients(expected, inputs))


@settings(max_examples=40)
@given(*map(st.integers, [1, 0, 0, 1, 0], [520, 300, 700, 3, 4]))
def test_a_block_mask_skips_and_trusts_only_the_right_squares(queries, memory, back, step, first):
    band = Band(queries, queries + memory, back, step, first)
    mask = kernels.block_mask(band, CPU)
    by_rule = mask.mask_mod(0, 0, torch.arange(queries)[:, None], torch.arange(band.keys))
    found = torch.zeros_like(by_rule)
    kinds = (mask.kv_num_blocks, mask.kv_indices), (mask.full_kv_num_blocks, mask.full_kv_indices)
    for full, (counts, columns) in enumerate(kinds):
        for row, count in enumerate(counts[0, 0]):
            for column in columns[0, 0, row, :count]:
                square = slice(128 * row, 128 * row + 128), slice(128 * column, 128 * column + 128)
                assert not found[square].any()
                found[square] = True if full else by_rule[square]
    assert torch.equal(found, visible(band))


def test_a_window_takes_linear_work():
    mask = kernels.block_mask(Band(2**15, 2**15, 512), CPU)
    assert (mask.kv_num_blocks + mask.full_kv_num_blocks).max() == 5


@pytest.mark.slow
@pytest.mark.parametrize("has_sinks", [False, True])
def test_a_pretrained_window_by_flex_attention(gpu, monkeypatch, has_sinks):
    monkeypatch.setattr(sliding, "_FLEX_FROM", 0)
    monkeypatch.setattr(sliding, "scaled_dot_product_attention", None)
    for length, window in (40, 7), (150, 20):
        inputs, sinks = heads(length), torch.randn(4, requires_grad=True) if has_sinks else None
        found = sliding.sliding_attention(*inputs, 0.25, window, sinks, first_tokens=2)
        expected = naive(*inputs, visible(Band(length, length, window - 1, 1, 2)), sinks)
        inputs += [sinks] * has_sinks
        found, expected = (with_gradients(each, inputs) for each in (found, expected))
        torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


def test_flex_attention_that_fails_gives_way_and_says_so_once(gpu, monkeypatch):
    def fail(*_):
        raise RuntimeError("out of resource: shared memory")

    monkeypatch.setattr(sliding, "_FLEX_FROM", 0)
    monkeypatch.setattr(kernels, "_compiled_flex", lambda: fail)
    inputs = heads(12)
    with pytest.warns(match="FlexAttention failed.*shared memory") as warned:
        for _ in range(2):
            found = sliding.sliding_attention(*inputs, 0.25, 5)
            torch.testing.assert_close(found, naive(*inputs, visible(Band(12, 12, 4))))
    assert len(warned) == 1


@pytest.mark.slow
@pytest.mark.parametrize(("string", "memory"), [("w[size=3,dilation=2]", 0), ("sw[size=5]", 8)])
def test_compiled_windows_and_memories_by_flex_attention(gpu, string, memory):
    def train(compile):
        recipe = {"segment": 8, "memory": memory, "optimizer": "sgd", "lr": 0.3, "compile": compile}
        config = nas.load_config(
            "modern", {"model": {"d_model": 32, "kv_heads": 1}, "train": recipe}
        )
        torch.manual_seed(0)
        text = np.random.default_rng(0).integers(9, size=2000)
        trainer = Trainer(Model(string, config.model, 9), TextBatches(text, config.train, 0))
        return trainer, ([trainer.step() for _ in range(3)], trainer.weights)

    (compiled, found), (_, expected) = train(True), train(False)
    torch.testing.assert_close(found, expected)
    masks = compiled.compiled.constants.values()
    assert sum(isinstance(mask, flex_attention.BlockMask) for mask in masks) == (3 if memory else 1)


def token_by_token(q, k, v, g, beta, scale, initial_state, output_final_state):
    """With the layout of flash-linear-attention: (B, n, H, w)."""
    state, outputs = initial_state, []
    for query, key, value, decay, rate in zip(
        *(x.float().unbind(1) for x in (q, k, v, g, beta)), strict=True
    ):
        state = state * decay.exp()[..., None, None]
        error = value - torch.einsum("bhk,bhkv->bhv", key, state)
        state = state + torch.einsum("bh,bhk,bhv->bhkv", rate, key, error)
        outputs.append(torch.einsum("bhk,bhkv->bhv", query * scale, state))
    return torch.stack(outputs, 1).to(q.dtype), state


def refusing_backward(**given):
    def refuse(_):
        raise RuntimeError("not on Hopper")

    output, state = token_by_token(**given)
    output.register_hook(refuse)
    return output, state


def wrong(**given):
    return token_by_token(**given | {"scale": 2})


@pytest.mark.parametrize("kernel", [token_by_token, refusing_backward, wrong])
def test_the_delta_rule_takes_a_library_that_works(gpu, monkeypatch, recwarn, kernel):
    library = SimpleNamespace(chunk_gated_delta_rule=kernel)
    monkeypatch.setitem(sys.modules, "fla.ops.gated_delta_rule", library)
    monkeypatch.setattr(kernels, "find_spec", lambda _: True)
    torch.manual_seed(0)
    inputs = *(torch.randn(3, 2, 3, 40, 8) / 3), torch.rand(2, 3, 40), -torch.rand(2, 3, 40), None
    expected = gated_delta_rule(*inputs)
    for _ in range(2):
        found = gated_delta_rule(*inputs, torch.bfloat16)
        torch.testing.assert_close(found, expected, atol=0.01, rtol=0.02)
    assert torch.equal(found[0], expected[0]) == bool(len(recwarn)) == (kernel != token_by_token)
    assert len(recwarn) <= 1
