"""The settings that change how a step is computed, and not what."""

import numpy as np
import pytest
import torch

from parsearch.evaluate.config import TrainConfig
from parsearch.evaluate.measure.latency import TensorBytes
from parsearch.evaluate.measure.memory import model_footprint
from parsearch.evaluate.training.dataloader import TextBatches
from parsearch.evaluate.training.trainer import Trainer
from parsearch.search_spaces import Architecture
from parsearch.supernet import Model, ModelConfig

TEXT = np.random.default_rng(0).integers(30, size=20_000)
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])


def trainer(model=None, architecture="sfrf", device="cpu", **recipe):
    torch.manual_seed(0)
    recipe = {"batch_size": 5, "segment": 8, "memory": 6, "optimizer": "sgd", "lr": 0.3} | recipe
    recipe = {"precision": "float32", "compile": False} | recipe
    network = Model(architecture, ModelConfig(**{"d_model": 16} | (model or {})), 30).to(device)
    return Trainer(network, TextBatches(TEXT, TrainConfig(warmup=0, **recipe), 0))


def steps(trainer, count=4):
    losses = torch.stack([trainer.step() for _ in range(count)])
    return losses, torch.nn.utils.parameters_to_vector(trainer.weights)


def peak(**settings):
    with TensorBytes() as tensors:
        steps(trainer(**settings), 2)
    return tensors.peak


@pytest.mark.parametrize("micro_batches", [2, 5])
def test_accumulation_gives_the_whole_batchs_step(micro_batches):
    torch.testing.assert_close(steps(trainer(accumulation=micro_batches)), steps(trainer()))


@devices
@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_activation_checkpointing_changes_nothing(device, positions):
    model = {"positions": positions, "dropout": 0.2, "attention_dropout": 0.2}
    found = steps(trainer(model, device=device, activation_checkpointing=True))
    torch.testing.assert_close(found, steps(trainer(model, device=device)))


@pytest.mark.parametrize("saving", [{"activation_checkpointing": True}, {"accumulation": 4}])
@pytest.mark.parametrize("positions", ["rotary", "relative"])
@pytest.mark.slow
def test_memory_falls_and_the_estimate_follows(saving, positions):
    model = {"d_model": 32, "positions": positions}
    sizes = {"batch_size": 16, "segment": 64, "memory": 0, "optimizer": "adamw", "lr": 1e-3}
    peaks = []
    for recipe in sizes, sizes | saving:
        peaks.append(peak(model=model, architecture="(sf)x8", **recipe))
        given = Architecture("(sf)x8"), ModelConfig(**model), 30, TrainConfig(**recipe), 1
        assert model_footprint(*given).total == pytest.approx(peaks[-1], rel=0.35)
    assert peaks[1] < peaks[0] / 2


@devices
@pytest.mark.parametrize("precision", ["bfloat16", "float16"])
def test_autocast_learns_nearly_the_same(device, precision):
    model = {"positions": "relative", "cutoffs": [10], "div_val": 2}
    losses, weights = steps(trainer(model, device=device, precision=precision, lr=0.05))
    exact_losses, exact = steps(trainer(model, device=device, lr=0.05))
    assert weights.dtype == torch.float32
    assert 0 < (weights - exact).abs().max() < 0.01
    torch.testing.assert_close(losses, exact_losses, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("capability", "recipe", "expected"),
    [
        ((9, 0), {}, "bfloat16"),
        ((7, 5), {}, "float32"),
        ((9, 0), {"tf32": True}, "float32"),
        ((9, 0), {"precision": "float16"}, "float16"),
    ],
)
def test_the_default_precision_follows_the_card(monkeypatch, capability, recipe, expected):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: capability)
    assert TrainConfig(**recipe).precision_on(torch.device("cuda")) == expected
    assert TrainConfig().precision_on(torch.device("cpu")) == "float32"


def test_float16_skips_a_step_whose_gradient_overflows():
    training = trainer(precision="float16")
    training.scaler = torch.amp.GradScaler("cpu", init_scale=2.0**40)
    before = torch.nn.utils.parameters_to_vector(training.weights)
    assert torch.equal(steps(training, 1)[1], before)
    assert training.scaler.get_scale() == 2.0**39


def test_a_step_never_waits_for_the_device(monkeypatch):
    # A tensor on the meta device has no values, so whatever would wait for one raises an error.
    scaler = torch.amp.GradScaler
    monkeypatch.setattr(torch.amp, "GradScaler", lambda _, enabled: scaler("cpu", enabled=enabled))
    model = {"cutoffs": [10, 20], "div_val": 2, "positions": "relative"}
    training = trainer(model, device="meta", optimizer="lamb", clip=0)
    assert steps(training, 2)[0].is_meta


def test_tf32_is_allowed_in_both_passes_of_a_step_and_nowhere_else():
    matmul, seen = torch.backends.cuda.matmul, []
    for wanted in False, True:
        training = trainer(tf32=wanted)
        training.network.blocks[0].register_forward_hook(lambda *_: seen.append(matmul.allow_tf32))
        training.weights[0].register_hook(lambda _: seen.append(matmul.allow_tf32))
        training.step()
        assert len(seen) >= 2 and set(seen) == {wanted} and not matmul.allow_tf32
        seen.clear()
