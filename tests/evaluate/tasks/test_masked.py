import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from parsearch.evaluate.config import Lengths, TrainConfig
from parsearch.evaluate.data.tokenization.tokenizer import IdTokenizer
from parsearch.evaluate.streams import Inference
from parsearch.evaluate.tasks.permuted import two_streams
from parsearch.evaluate.tasks.registry import pretraining
from parsearch.evaluate.training.trainer import Trainer
from parsearch.supernet import Model, ModelConfig

SIZE = 5000
START, SEPARATOR, MASK, PADDING = range(SIZE, SIZE + 4)
TEXT = np.arange(SIZE)
tasks = pytest.mark.parametrize("name", ["mlm", "mpnet"])


def task(name, size=SIZE):
    return pretraining(name, IdTokenizer(size), size + 4)


def model(size=SIZE, architecture="sfrf", **settings):
    torch.manual_seed(0)
    return Model(architecture, ModelConfig(d_model=16, encoder=True, **settings), size + 4).eval()


def batch(name, step=0, rows=None, seed=0, **recipe):
    batches = task(name).batches(TEXT, TrainConfig(**recipe), seed)
    return batches.take(step, rows or slice(0, batches.recipe.batch_size))


@tasks
def test_15_percent_are_chosen_and_become_80_10_10(name):
    found = [batch(name, step, batch_size=32, segment=128) for step in range(20)]
    shown = torch.cat([b.tokens.flatten()[b.scored] for b in found])
    targets = torch.cat([b.targets for b in found])
    reals = [b.arrangement.real for b in found]
    tokens = sum(32 * 128 if real is None else int(real.sum()) for real in reals)
    assert len(targets) / (tokens - 2 * 32 * 20) == pytest.approx(0.15, abs=0.003)
    assert (shown == MASK).float().mean() == pytest.approx(0.8, abs=0.015)
    assert (shown == targets).float().mean() == pytest.approx(0.1, abs=0.01)
    assert targets.max() < SIZE and shown[shown != MASK].max() < SIZE


@given(st.integers(5, 40), st.integers(0, 99))
def test_a_row_is_running_text_between_its_special_tokens(segment, seed):
    found = batch("mlm", seed=seed, batch_size=8, segment=segment)
    restored = found.tokens.flatten().index_put((found.scored,), found.targets).view(8, -1)
    real = restored != PADDING
    assert real.all() if found.arrangement.real is None else real.equal(found.arrangement.real)
    for row, segments in zip(restored.tolist(), found.arrangement.segments.tolist(), strict=True):
        row = [token for token in row if token != PADDING]
        words, first = [token for token in row if token < SIZE], row.index(SEPARATOR) + 1
        assert (row[0], row[-1]) == (START, SEPARATOR) and row[-2] < SIZE and row[1] < SIZE
        assert words == [(words[0] + k) % SIZE for k in range(len(words))]
        assert segments[: len(row)] == [0] * first + [1] * (len(row) - first)


def test_some_rows_are_pairs_and_some_are_padded():
    arrangement = batch("mlm", batch_size=200, segment=20).arrangement
    assert 70 < arrangement.segments.any(1).sum() < 130
    assert 5 < (~arrangement.real.all(1)).sum() < 40


@tasks
def test_a_batch_is_the_same_however_it_is_cut(name):
    network, whole = model(), batch(name, 3, batch_size=12, segment=20)
    parts = [batch(name, 3, slice(*cut), batch_size=12, segment=20) for cut in [(0, 5), (5, 12)]]
    assert torch.cat([part.tokens for part in parts]).equal(whole.tokens)
    joined = sum(part.losses(network).mean() * part.share for part in parts)
    torch.testing.assert_close(joined, whole.losses(network).mean())


@tasks
def test_the_score_has_a_fixed_masking_and_follows_the_full_distribution(name):
    network, text, own = model(7), np.random.default_rng(0).integers(7, size=203), task(name, 7)
    few, many = (Lengths(batch_size=size, segment=12) for size in (1, 8))
    found = own.score(network, text, many, Inference())
    rows = list(own.in_order(text, few))
    predicted = torch.cat([network(b.tokens, arrangement=b.arrangement)[0, b.scored] for b in rows])
    targets = torch.cat([b.targets for b in rows])
    assert found["tokens"] == len(targets) == 20 * 2 + 1
    assert found["loss"] == pytest.approx(torch.nn.functional.nll_loss(predicted, targets).item())
    assert found["accuracy"] == pytest.approx((predicted.argmax(1) == targets).float().mean())
    assert found["commonest_accuracy"] == pytest.approx(targets.bincount().max().item() / 41)


def test_the_two_streams_are_those_of_the_paper():
    others, count = 4, 3
    rows = two_streams(others + count, count).int().tolist()
    expected = ["000111"] * others + ["100011", "110001", "111000"] + ["000111"] * count
    expected += ["000111", "100011", "110001"]
    assert ["".join(map(str, row)) for row in rows] == [f"1111{row}000" for row in expected]


@pytest.mark.parametrize("positions", ["learned", "rotary"])
def test_mpnet_predicts_a_target_from_the_earlier_ones_alone(positions):
    network, found = model(positions=positions), batch("mpnet", batch_size=1, segment=30)
    before = found.at_targets(network.hidden(found.tokens, arrangement=found.arrangement))
    count = len(found.targets)
    assert sorted(found.arrangement.places[0, :30].tolist()) == list(range(30))
    for turn in range(count):
        tokens = found.tokens.clone()
        tokens[0, 30 - count + turn] += 1
        after = network.hidden(tokens, arrangement=found.arrangement)[0, -count:]
        assert ((after - before).abs().amax(1) > 1e-6).tolist() == [k > turn for k in range(count)]


def test_the_second_phase_has_its_own_rows_and_schedule():
    second = {"share": 0.4, "segment_factor": 2, "warmup_factor": 0.5, "lr_factor": 0.5}
    recipe = {"steps": 10, "batch_size": 4, "segment": 8, "lr": 0.1, "warmup": 2, "hold": 0}
    recipe = TrainConfig(**recipe, schedule="root", second_phase=second)
    trainer, shapes, rates = Trainer(model(), task("mlm").batches(TEXT, recipe, 0)), [], []
    trainer.network.embedding.register_forward_hook(lambda _, x, y: shapes.append(y.shape[:2]))
    for _ in range(10):
        trainer.step()
        rates.append(trainer.optimizer.param_groups[0]["lr"])
    assert shapes == [(4, 8)] * 6 + [(2, 16)] * 4
    expected = [0.05, 0.1] + [0.1 * (1 - k / 6) ** 0.5 for k in range(2, 6)]
    assert rates == pytest.approx(expected + [0.05 * (1 - k / 4) ** 0.5 for k in range(4)])
