"""The delta rule against its recurrence, and how recurrent blocks carry their state."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.nn.functional import normalize

from parsearch import nas
from parsearch.evaluate.config import TrainConfig
from parsearch.evaluate.measure.latency import TensorBytes
from parsearch.evaluate.training.dataloader import TextBatches
from parsearch.evaluate.training.trainer import Trainer
from parsearch.search_spaces import Span, Sublayer
from parsearch.search_spaces.architecture import parse_blocks
from parsearch.search_spaces.blocks import base
from parsearch.search_spaces.blocks.recurrent.delta_rule import gated_delta_rule
from parsearch.search_spaces.windows import Window
from parsearch.supernet import Memory, Model, ModelConfig, Supernet, for_inference

TOKENS = torch.randint(9, (2, 60), generator=torch.Generator().manual_seed(0))
CONFIG = ModelConfig(d_model=8)


def model(architecture):
    torch.manual_seed(0)
    return Model(architecture, CONFIG, 9)


def recurrence(query, key, value, beta, log_decay, state):
    """For one head."""
    outputs = []
    for q, k, v, b, g in zip(query, key, value, beta, log_decay, strict=True):
        state = g.exp() * state
        state = state + b * k.outer(v - state.T @ k)
        outputs.append(state.T @ q)
    return torch.stack(outputs), state


@settings(max_examples=30)
@given(st.integers(1, 100), st.sampled_from([0, 0.01, 1, 50]), st.booleans())
def test_the_chunked_rule_is_the_recurrence(length, forgetting, one_key):
    """One key, written in full and never forgotten, makes the hardest system to solve."""
    torch.manual_seed(length)
    query, key, value = torch.randn(3, length, 4)
    beta, log_decay = torch.rand(length), -forgetting * torch.rand(length)
    if one_key:
        key, beta = key[:1].repeat(length, 1), torch.ones(length)
    inputs = [query, normalize(key), value, beta, log_decay, torch.randn(4, 4)]
    inputs = [part.requires_grad_() for part in inputs]
    found = [part[0, 0] for part in gated_delta_rule(*(part[None, None] for part in inputs))]
    wanted = [part.float() for part in recurrence(*(part.double() for part in inputs))]
    torch.testing.assert_close(found, wanted, atol=1e-4, rtol=1e-3)
    upstream = [torch.randn_like(part) for part in found]
    gradients = (torch.autograd.grad(y, inputs, upstream) for y in (found, wanted))
    torch.testing.assert_close(*gradients, atol=1e-3, rtol=1e-3)


@pytest.mark.parametrize("block", ["b", "c[kernel=9]", "d"])
@pytest.mark.parametrize("recipe", [{}, {"activation_checkpointing": True, "accumulation": 2}])
def test_training_carries_the_state_past_a_short_memory(block, recipe):
    recipe = TrainConfig(batch_size=2, segment=5, memory=2, lr=1e-30, **recipe)
    batches = TextBatches(np.random.default_rng(0).integers(9, size=200), recipe, 0)
    network = model(f"{block}f{block}")
    trainer = Trainer(network, batches)
    found = torch.stack([trainer.step() for _ in range(6)])
    steps = [batches.take(step, slice(None)) for step in range(6)]
    tokens, targets = (torch.cat([getattr(b, k) for b in steps], 1) for k in ("tokens", "targets"))
    wanted = network.loss(tokens, targets).unflatten(1, (6, 5)).mean((0, 2))
    torch.testing.assert_close(found, wanted)


@torch.no_grad()
def test_in_a_supernet_a_state_lasts_while_its_block_runs_and_else_starts_from_the_memory():
    torch.manual_seed(0)
    supernet = Supernet(parse_blocks("db"), 1, CONFIG, 9)
    first, second, third, fourth = TOKENS.split(15, 1)
    memory = Memory(Span(4))
    for part, choice in (first, 0), (second, 1):
        supernet(part, memory, supernet.single([choice]))
    found = [supernet(part, memory, supernet.single([0])) for part in (third, fourth)]
    torch.testing.assert_close(torch.cat(found, 1), supernet.extract([0])(TOKENS[:, 26:])[:, 4:])

    mixture, memory = supernet.mixture(torch.tensor([[0.3, 0.7]])), Memory(Span(4))
    found = [supernet(part, memory, mixture) for part in TOKENS.split(15, 1)]
    torch.testing.assert_close(torch.cat(found, 1), supernet(TOKENS, route=mixture))


@pytest.mark.parametrize("block", ["c", "d[heads=4,key_heads=2]", "b"])
@pytest.mark.parametrize(("precision", "element"), [("float32", 4), ("bfloat16", 2)])
@torch.no_grad()
def test_the_cache_keeps_the_size_that_is_counted(block, precision, element):
    network, memory = for_inference(model(block), precision), Memory(Span(1000), cached=True)
    for part in TOKENS.split([1, 1, 57, 1], 1):
        network(part, memory)
        held = sum(window.buffer.untyped_storage().nbytes() for window in memory.caches[0].values())
        assert held == len(TOKENS) * network.blocks[0].cache_bytes(1000, element)


@pytest.mark.parametrize("block", "cd")
def test_training_memory_is_linear_and_near_its_estimate(block):
    peaks = []
    network = Model(block * 4, ModelConfig(), 9)
    for length in 256, 1024:
        with TensorBytes() as tensors:
            network.hidden(torch.zeros(1, length, dtype=torch.long))
        peaks.append(tensors.peak)
    assert peaks[1] / peaks[0] == pytest.approx(4, rel=0.1)
    assert 4 * 4 * network.blocks[0].activations(1024, 1024) == pytest.approx(peaks[1], rel=0.3)


def test_the_checks_find_a_state_that_training_does_not_carry(monkeypatch):
    class RunningSum(Sublayer):
        letter, name, attends = "z", "running sum", True

        def transform(self, x, context):
            cache = {} if context.cache is None else context.cache
            before = cache["sum"].rows if cache else 0
            if context.past is not None:
                before = self.prepare(context.past).sum(1, keepdim=True)
            sums = before + x.cumsum(1)
            cache.setdefault("sum", Window(1)).extend(sums[:, -1:].detach())
            return sums

    monkeypatch.setitem(base._blocks, "z", RunningSum)
    checks = [row for row in nas.check("z")["checks"] if row["model"] == "decoder"]
    assert [row["check"] for row in checks if row["status"] == "failed"] == ["short memory"]
