import time
from itertools import islice

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parsearch.evaluate.config import Lengths, TrainConfig
from parsearch.evaluate.measure.latency import Segments, time_in_turn
from parsearch.evaluate.measure.perplexity import score
from parsearch.evaluate.runtime.progress import Bar
from parsearch.evaluate.streams import Inference, Stream, continue_tokens, next_token_probabilities
from parsearch.evaluate.training.dataloader import DataLoader, TextBatches
from parsearch.evaluate.training.trainer import Trainer, train_model
from parsearch.experiments.benchmarks.ledger import scratch_workspace
from parsearch.search_spaces import Architecture, InputError, Span
from parsearch.supernet import Model, ModelConfig

CPU = torch.device("cpu")
SMALL = ModelConfig(d_model=16)
TEXT = np.random.default_rng(0).integers(9, size=200)


def model(architecture="sf"):
    torch.manual_seed(0)
    return Model(architecture, SMALL, 9).eval()


@given(st.integers(13, 200), st.integers(0, 3), st.integers(0, 9))
def test_an_epoch_repeats_no_token_and_streams_go_on(length, memory, seed):
    batches = TextBatches(
        np.arange(length), TrainConfig(batch_size=3, segment=4, memory=memory), seed
    )
    epoch = torch.from_numpy(np.stack([batches.get(step) for step in range(batches.per_epoch)], 1))
    tokens, targets = epoch[..., :-1].flatten(1), epoch[..., 1:].flatten(1)
    assert length - 12 <= len(tokens.unique()) == tokens.numel()
    assert torch.equal(targets, (tokens + 1) % length)
    assert not memory or torch.equal(tokens[:, 1:], targets[:, :-1])


def test_memory_is_emptied_where_the_streams_jump():
    loader = DataLoader(TextBatches(TEXT, TrainConfig(batch_size=4, segment=20, memory=5), 0))
    first, second, third = (loader.next()[0].memory for _ in range(3))
    assert first is second is not third


def test_a_corpus_too_small_for_the_batch_is_refused():
    with pytest.raises(InputError, match=r"has 200 tokens.*needs 1,025"):
        TextBatches(TEXT, TrainConfig(), 0)


@settings(max_examples=30)
@given(st.integers(2, 60), st.integers(1, 5), st.integers(1, 9), st.integers(0, 4))
def test_every_token_is_scored_once(length, batch_size, segment, memory):
    blind, text = model("f"), torch.tensor(TEXT[:length])  # Its loss ignores where text is cut.
    found = score(
        blind, TEXT[:length], Lengths(batch_size=batch_size, segment=segment, memory=memory)
    )
    assert found.tokens == length - 1
    assert found.loss == pytest.approx(
        blind.loss(text[None, :-1], text[None, 1:]).mean().item(), 1e-5
    )


def test_scoring_with_enough_memory_equals_one_long_pass():
    text, lengths = torch.tensor(TEXT)[None], Lengths(batch_size=8, segment=7, memory=200)
    expected = model().loss(text[:, :-1], text[:, 1:]).mean().item()
    found = score(model(), TEXT, lengths)
    assert (found.loss, found.lengths.batch_size) == (pytest.approx(expected, 1e-5), 1)


def fit(text, seed=0, **recipe):
    recipe = TrainConfig(**{"steps": 5, "batch_size": 4, "segment": 8, "warmup": 2} | recipe)
    with scratch_workspace() as checkpointer:
        batches, bar = TextBatches(text, recipe, seed), Bar("", None)
        return train_model(Architecture("sf"), SMALL, 9, batches, CPU, checkpointer, bar)


def test_one_seed_gives_one_result():
    assert fit(TEXT).metrics == fit(TEXT).metrics != fit(TEXT, seed=1).metrics
    assert fit(TEXT).metrics != fit(TEXT, memory=4).metrics


def test_a_trained_model_continues_its_text():
    trained = fit(np.tile([1, 2, 1, 3, 4], 99), steps=150, lr=0.02).model
    sampled = continue_tokens(
        Stream(trained, Span(8, 0, True)), torch.tensor([4, 1, 2]), 0, temperature=0
    )
    assert list(islice(sampled, 20)) == [1, 3, 4, 1, 2] * 4


def test_divergence_is_named():
    with pytest.raises(InputError, match=r"diverged.*train\.lr"):
        fit(TEXT, optimizer="sgd", lr=1e30, clip=0)


def test_clipping_bounds_the_step():
    network = model()
    recipe = TrainConfig(
        batch_size=2, segment=8, optimizer="sgd", lr=1, warmup=0, weight_decay=0, clip=0.01
    )
    before = torch.nn.utils.parameters_to_vector(network.parameters())
    Trainer(network, TextBatches(TEXT, recipe, 0)).step()
    after = torch.nn.utils.parameters_to_vector(network.parameters())
    assert (after - before).norm().item() == pytest.approx(0.01, 1e-3)


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, None, 1, [2, 4, 1, 3]),
        (0.5, None, 1, [4, 16, 1, 9]),
        (1e-300, None, 1, [0, 1, 0, 0]),
        (1, 2, 1, [0, 4, 0, 3]),
        (1, 99, 0.75, [2, 4, 0, 3]),
        (1, None, 0.01, [0, 1, 0, 0]),
    ],
)
def test_sampling_options(temperature, top_k, top_p, weights):
    found = next_token_probabilities(
        torch.tensor([0.2, 0.4, 0.1, 0.3]).log(), temperature, top_k, top_p
    )
    assert found.tolist() == pytest.approx([weight / sum(weights) for weight in weights], abs=1e-6)


def test_the_timer_drops_the_warm_up_and_waits_for_the_device(monkeypatch):
    clock, queued, order = [0.0], [], []

    def launch(name, seconds):
        queued.append(seconds if name in order else 99)
        order.append(name)

    def wait():
        clock[0] += sum(queued)
        queued.clear()

    monkeypatch.setattr(time, "perf_counter", lambda: clock[0])
    monkeypatch.setattr(torch.cuda, "synchronize", wait)
    calls = [lambda: launch("a", 2), lambda: launch("b", 1)]
    a, b = time_in_turn(calls, 5, torch.device("cuda"))
    assert (a.median_ms, a.p90_ms, a.spread, b.relative_to(a)) == (2000, 2000, 0, 0.5)
    assert all(set(order[k : k + 2]) == {"a", "b"} for k in range(0, len(order), 2))


def test_timing_starts_with_a_full_memory():
    segments = Segments(
        model(), Lengths(batch_size=2, segment=4, memory=10), Inference(cached=False)
    )
    assert segments.stream.memory.inputs[0].shape == (2, 10, 16)
