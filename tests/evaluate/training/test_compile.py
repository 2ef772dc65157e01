"""Compiled steps against eager ones, and how many graphs they take."""

import shutil
from collections import Counter
from functools import partial

import numpy as np
import pytest
import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.compilers import nop
from torch.nn.utils import parameters_to_vector

from parsearch import nas
from parsearch.evaluate.runtime.progress import show_progress
from parsearch.evaluate.training import compile as compiling
from parsearch.evaluate.training.dataloader import TextBatches
from parsearch.evaluate.training.trainer import Trainer
from parsearch.search_spaces import Architecture, InputError, kernels
from parsearch.supernet import Model, Supernet

TEXT = np.random.default_rng(0).integers(30, size=20_000)
RECIPE = {"batch_size": 4, "segment": 8, "optimizer": "sgd", "lr": 0.3, "warmup": 0}


def settings(model=None, preset="modern", **recipe):
    return nas.load_config(
        preset, {"model": {"d_model": 16} | (model or {}), "train": RECIPE | recipe}
    )


def trainer(architecture, model=None, preset="modern", **recipe):
    config = settings(model, preset, **recipe)
    torch.manual_seed(0)
    return Trainer(Model(architecture, config.model, 30), TextBatches(TEXT, config.train, 0))


def steps(trainer, count=3):
    losses = torch.stack([trainer.step() for _ in range(count)])
    return losses, parameters_to_vector(trainer.weights)


@pytest.fixture(autouse=True)
def fresh_compiler(monkeypatch):
    monkeypatch.setattr(compiling, "_failures", {})
    compiling._compiled.cache_clear()
    torch.compiler.reset()
    yield
    compiling._compiled.cache_clear()


@pytest.fixture
def graphs(monkeypatch):
    """Counts the graphs of each pass. They run as traced, and a graph break is an error."""
    real, counts = torch.compile, Counter()

    def counting(kind):
        return lambda graph, inputs: counts.update([kind]) or nop(graph, inputs)

    backend = aot_autograd(fw_compiler=counting("forward"), bw_compiler=counting("backward"))
    monkeypatch.setattr(shutil, "which", lambda name: "g++")
    monkeypatch.setattr(
        torch, "compile", lambda f, **options: real(f, backend=backend, fullgraph=True, **options)
    )
    return counts


@pytest.mark.slow
def test_all_slots_and_models_share_a_graph_for_each_block_and_the_loss(graphs):
    for string in "cffcf", "fc":
        expected = steps(trainer(string, compile=False))
        torch.testing.assert_close(steps(trainer(string, compile=True)), expected)
    assert graphs == {"forward": 3, "backward": 3}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("string", "model", "recipe"),
    [
        ("sfrfrcs[kv_heads=1]w[size=3]", {}, {}),
        ("sw[size=2,dilation=2]cf", {}, {"memory": 8}),
        ("sw[size=3]r[mean]", {"positions": "relative", "qk_norm": False}, {"memory": 8}),
        ("wsf", {}, {"activation_checkpointing": True, "accumulation": 2}),
        ("sdmf", {"cutoffs": [10]}, {}),
    ],
)
def test_whole_graphs_give_the_eager_steps(graphs, string, model, recipe):
    expected = steps(trainer(string, model, compile=False, **recipe))
    found = steps(trainer(string, model, compile=True, **recipe))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
    assert graphs["backward"] >= 2


@pytest.mark.slow
def test_nested_blocks_share_the_graphs_of_the_models_that_are_cut_from_them(graphs):
    candidates = list(Architecture("s s[heads=1] f f[scale=0.5]"))
    paths = [1, 3, 0, 2], [3, 3, 1, 1]

    def train(compile):
        config = settings(compile=compile)
        torch.manual_seed(0)
        supernet = Supernet(candidates, 4, config.model, 30, "role", nested=True)
        training = Trainer(supernet, batches := TextBatches(TEXT, config.train, 0))
        losses = [training.step(supernet.single(path)) for path in paths]
        return losses, [steps(Trainer(supernet.extract(path), batches)) for path in paths]

    torch.testing.assert_close(train(True), train(False), atol=1e-4, rtol=1e-4)
    assert graphs == {"forward": 5, "backward": 5}


@pytest.mark.slow
def test_a_mixture_has_the_eager_gradient(graphs):
    def gradient(compile):
        config = settings(compile=compile)
        torch.manual_seed(0)
        supernet = Supernet(list(Architecture("srw[size=2]f")), 3, config.model, 30)
        training = Trainer(supernet, TextBatches(TEXT, config.train, 0))
        [batch] = training.loader.next()
        training.loss(batch, supernet.mixture(supernet.logits.softmax(-1))).backward()
        return [weight.grad for weight in supernet.parameters()]

    torch.testing.assert_close(gradient(True), gradient(False))
    assert graphs


@pytest.mark.slow
def test_too_many_logits_are_held_in_parts_that_share_a_graph(graphs, monkeypatch):
    monkeypatch.setattr(compiling, "MOST_COMPILED_LOGITS", 300)
    torch.testing.assert_close(
        steps(trainer("f", compile=True)), steps(trainer("f", compile=False))
    )
    assert graphs == {"forward": 2, "backward": 2}


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("g++"), reason="needs a C++ compiler")
def test_the_real_compiler_gives_the_eager_steps():
    string = "s[kv_heads=1]w[size=3]cf"
    found, expected = (steps(trainer(string, compile=each)) for each in (True, False))
    torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize(
    ("preset", "length", "compiler", "expected"),
    [
        ("modern", 30_000, "g++", True),
        ("modern", 1000, "g++", False),
        ("modern", 30_000, None, False),
        ("tiny", 30_000, "g++", False),
    ],
)
def test_a_cpu_compiles_only_where_it_pays(monkeypatch, preset, length, compiler, expected):
    monkeypatch.setattr(shutil, "which", lambda name: compiler)
    config = nas.load_config(preset, {"train.steps": length})
    model = Model("(sf)x6", config.model, 30)
    assert compiling.compiles(model, TextBatches(TEXT, config.train, 0)) == expected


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
    given = {"architecture": "ff", "model": {"dropout": 0.1}, "steps": 10**12}
    with show_progress() as shown:
        found = [steps(trainer(**given)) for _ in range(2)]
    torch.testing.assert_close(found, [steps(trainer(compile=False, **given))] * 2, atol=0, rtol=0)
    assert shown == [
        "Compiling failed, so the training goes on without it: Python.h: No such file."
    ]
    assert len(broken_compiler) == 2  # once for the block, and once for the loss


def test_compilation_that_was_asked_for_says_why_it_failed(broken_compiler):
    with pytest.raises(InputError, match=r"train\.compile failed: Python\.h.*false"):
        trainer("f", compile=True).step()


@pytest.mark.slow
@pytest.mark.parametrize("task", ["mlm", "mpnet"])
def test_an_encoders_batches_need_only_a_few_graphs(graphs, tmp_path, task):
    given = {"task": task, "train": {"compile": True, "steps": 40, "segment": 32}}
    nas.train("sf", "smoke", given, out=tmp_path)
    assert 2 <= graphs["forward"] <= 3


@pytest.mark.slow
def test_a_block_that_needs_ever_new_graphs_gives_way(monkeypatch):
    monkeypatch.setattr(kernels, "_RECOMPILE_LIMIT", 3)
    monkeypatch.setattr(shutil, "which", lambda name: "g++")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend="eager"))
    training = trainer("f", steps=10**12)
    with show_progress() as shown:
        for step in range(6):
            training.network.blocks[0].norm.eps = 1e-5 * (step + 1)
            training.step()
    assert len(shown) == 1 and not training.compiled.whole


@pytest.mark.slow
def test_one_size_may_fail_after_another_has_been_checkpointed(monkeypatch):
    def narrow_only(graph, inputs):
        if any(tensor.shape == (16, 64) for tensor in inputs):
            raise RuntimeError("out of resource")
        return aot_autograd(fw_compiler=nop)(graph, inputs)

    monkeypatch.setattr(shutil, "which", lambda name: "g++")
    monkeypatch.setattr(torch, "compile", partial(torch.compile, backend=narrow_only))
    given = {"architecture": "ff[inner=64]", "steps": 10**12, "activation_checkpointing": True}
    with pytest.warns(match="Compiling failed"):
        found = steps(trainer(**given))
    torch.testing.assert_close(found, steps(trainer(**given, compile=False)))
