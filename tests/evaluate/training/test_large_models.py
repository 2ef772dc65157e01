"""The settings that change how a step is computed, and not what."""

import shutil

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop

from parsearch.evaluate.config import TrainConfig
from parsearch.evaluate.measure.latency import TensorBytes
from parsearch.evaluate.measure.memory import model_footprint
from parsearch.evaluate.runtime.progress import show_progress
from parsearch.evaluate.training.compile import compiles
from parsearch.evaluate.training.dataloader import TextBatches
from parsearch.evaluate.training.trainer import Trainer
from parsearch.search_spaces import Architecture, InputError
from parsearch.supernet import Model, ModelConfig

TEXT = np.random.default_rng(0).integers(30, size=20_000)
cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=cuda)])


def trainer(model=None, architecture="sfrf", device="cpu", **recipe):
    torch.manual_seed(0)
    recipe = {"batch_size": 5, "segment": 8, "memory": 6, "optimizer": "sgd", "lr": 0.3} | recipe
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


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_compiled_steps_equal_eager_ones():
    found = steps(trainer(architecture="sf", memory=0, compile=True))
    expected = steps(trainer(architecture="sf", memory=0))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("checkpointing", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_the_compiler_takes_the_blocks_whole(monkeypatch, checkpointing):
    real = torch.compile
    monkeypatch.setattr(torch, "compile", lambda f, **_: real(f, backend="eager", fullgraph=True))
    found = steps(trainer(compile=True, activation_checkpointing=checkpointing), 2)
    torch.testing.assert_close(found, steps(trainer(), 2))


@pytest.mark.parametrize(
    ("width", "length", "compiler", "expected"),
    [
        (64, 20_000, "g++", True),
        (64, 1000, "g++", False),
        (256, 20_000, "g++", False),
        (64, 20_000, None, False),
    ],
)
def test_compilation_is_on_by_default_only_where_it_pays(
    monkeypatch, width, length, compiler, expected
):
    monkeypatch.setattr(shutil, "which", lambda name: compiler)
    model = Model("f", ModelConfig(d_model=width), 3)
    assert compiles(model, TrainConfig(steps=length)) == expected


def test_tf32_is_allowed_in_both_passes_of_a_step_and_nowhere_else():
    matmul, seen = torch.backends.cuda.matmul, []
    for wanted in False, True:
        training = trainer(tf32=wanted)
        training.network.blocks[0].register_forward_hook(lambda *_: seen.append(matmul.allow_tf32))
        training.weights[0].register_hook(lambda _: seen.append(matmul.allow_tf32))
        training.step()
        assert len(seen) >= 2 and set(seen) == {wanted} and not matmul.allow_tf32
        seen.clear()


@pytest.fixture(params=["at the start", "forward", "backward"])
def broken_compiler(request, monkeypatch):
    """It fails as PyTorch's own does: when it is set up, or when it first meets a pass."""
    real, tries = torch.compile, []

    def fail(*_):
        tries.append(request.param)
        raise RuntimeError(
            "C++ compile error\n\nmain.cpp:1:10: fatal error: Python.h: No such file"
        )

    def compile(function, **options):
        if request.param == "at the start":
            fail()
        forward = fail if request.param == "forward" else nop
        return real(
            function, backend=aot_autograd(fw_compiler=forward, bw_compiler=fail), **options
        )

    monkeypatch.setattr(torch, "compile", compile)
    monkeypatch.setattr(shutil, "which", lambda name: "g++")
    return tries


def test_automatic_compilation_gives_way_to_none(broken_compiler):
    settings = {"model": {"dropout": 0.1}, "architecture": "f", "memory": 0, "steps": 20_000}
    with show_progress() as shown:
        found = steps(trainer(**settings))
    torch.testing.assert_close(found, steps(trainer(compile=False, **settings)), atol=0, rtol=0)
    assert shown == [
        "Compiling failed, so the training goes on without it: Python.h: No such file."
    ]
    assert len(broken_compiler) == 1


def test_compilation_that_was_asked_for_says_why_it_failed(broken_compiler):
    with pytest.raises(InputError, match=r"train\.compile failed: Python\.h.*false"):
        trainer(architecture="f", compile=True).step()
