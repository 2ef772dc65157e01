"""Captured steps against ordinary ones. A recording of the CPU's operations stands in for CUDA's.

Like a CUDA graph, a replay runs no Python, keeps every number that was no tensor, and reads and
writes the memory that it was captured with.
"""

from contextlib import contextmanager, nullcontext
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves, tree_map_only

from parsearch import nas
from parsearch.evaluate.runtime.progress import show_progress
from parsearch.evaluate.training import compile as compiling
from parsearch.evaluate.training import cuda_graph, muon
from parsearch.evaluate.training.dataloader import TextBatches
from parsearch.evaluate.training.trainer import Trainer
from parsearch.nas.trials import pool, trial
from parsearch.supernet import Model

TEXT = np.random.default_rng(0).integers(30, size=20_000)


def tensors(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def addresses(tree):
    return {tensor.untyped_storage().data_ptr() for tensor in tensors(tree)}


class Recording(TorchDispatchMode):
    def __init__(self, events):
        super().__init__()
        self.calls, self.before, self.events = [], {}, events

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        if function is torch.ops.aten._local_scalar_dense.default:
            raise RuntimeError("operation not permitted when stream is capturing")
        for tensor in tensors([args, kwargs]):
            if (storage := tensor.untyped_storage()).data_ptr() not in self.before:
                self.before[storage.data_ptr()] = storage, storage.clone()
        result = function(*args, **kwargs or {})
        if function.namespace == "aten":
            call = function, args, kwargs or {}, result
            self.calls.append(tree_map_only(torch.Tensor, torch.Tensor.detach, call))
        return result

    @torch.no_grad()
    def replay(self):
        self.events.append("replay")
        for function, args, kwargs, kept in self.calls:
            if function.is_view:
                continue
            given = addresses([args, kwargs])
            for old, new in zip(tensors(kept), tensors(function(*args, **kwargs)), strict=True):
                if addresses(old) - given:
                    old.copy_(new)


@pytest.fixture
def card(monkeypatch):
    """Lets the CPU capture. Returns the captures, replays and joins, in order."""
    events = []

    @contextmanager
    def capture(graph, stream):
        events.append("capture")
        try:
            with graph:
                yield
        finally:  # A capture runs nothing.
            for storage, content in graph.before.values():
                storage.copy_(content)

    current = SimpleNamespace(wait_stream=lambda _: events.append("join"))
    monkeypatch.setattr(torch.cuda, "current_stream", lambda: current)
    monkeypatch.setattr(torch.cuda, "Stream", lambda _: SimpleNamespace(wait_stream=id))
    monkeypatch.setattr(torch.cuda, "stream", nullcontext)
    monkeypatch.setattr(torch.cuda, "CUDAGraph", lambda: Recording(events))
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(cuda_graph, "has_triton", lambda _: True)
    monkeypatch.setattr(compiling, "_compiled", lambda function: function)
    monkeypatch.setattr(compiling, "_has_compiler", lambda: True)
    monkeypatch.setattr(muon, "Float32Muon", muon.StackedMuon)
    return events


def trainer(architecture="scw[size=3]f", model=None, **recipe):
    recipe = {"batch_size": 4, "segment": 8, "steps": 8, "warmup": 4, "compile": True} | recipe
    config = nas.load_config("modern", {"model": {"d_model": 16} | (model or {}), "train": recipe})
    torch.manual_seed(0)
    return Trainer(Model(architecture, config.model, 30), TextBatches(TEXT, config.train, 0))


def steps(trainer, count=8):
    losses = torch.stack([trainer.step() for _ in range(count)])
    return losses, parameters_to_vector(trainer.weights)


def assert_close(found, expected):
    torch.testing.assert_close(found, expected, atol=2e-4, rtol=1e-4)


@pytest.mark.parametrize("recipe", [{}, {"optimizer": "adamw", "accumulation": 2}])
def test_replays_take_new_batches_and_rates(card, recipe):
    assert_close(steps(trainer(**recipe)), steps(trainer(**recipe, compile=False)))
    assert (card.count("capture"), card.count("replay")) == (1, 6)


def test_a_restored_trainer_captures_again(card):
    captured, ordinary = trainer(), trainer(compile=False)
    steps(captured, 4), steps(ordinary, 3)
    captured.restore(tree_map_only(torch.Tensor, torch.clone, ordinary.state()))
    assert_close(steps(captured, 5), steps(ordinary, 5))
    assert card.count("capture") == 2


def test_a_failed_capture_says_so_once_and_loses_no_step(card):
    def failing(**recipe):
        made = trainer(**recipe)
        made.network.blocks[-1].constrain = made.weights[0].detach().sum().item
        return made

    with show_progress() as shown:
        assert_close(steps(failing()), steps(failing(compile=False)))
    assert len(shown) == 1 and "CUDA graph failed" in shown[0] and "replay" not in card


@pytest.mark.parametrize(
    "given",
    [
        {"memory": 4},
        {"optimizer": "lamb"},
        {"precision": "float16"},
        {"activation_checkpointing": True},
        {"model": {"dropout": 0.1}},
        {"model": {"cutoffs": [10]}},
        {"architecture": "sm"},
        {"compile": False},
    ],
)
def test_steps_that_need_the_host_are_not_captured(card, given):
    assert trainer().graph and not trainer(**given).graph


def test_a_large_step_is_not_captured(card):
    config = nas.load_config("modern-125m")
    with torch.device("meta"):
        model = Model("(sf)x16", config.model, 32768)
    text = np.broadcast_to(0, 10**6)
    assert not cuda_graph.is_worth_capturing(model, TextBatches(text, config.train, 0))


@pytest.mark.slow
@pytest.mark.usefixtures("empty_pictures")
def test_a_race_side_by_side_ends_as_one_entrant_after_another(card, monkeypatch, tmp_path):
    given = {"search": {"cost": "flops", "blocks": "sfci", "finish": 1, "budget": 0.7}}
    given |= {"search.race": {"entrants": 5, "first_round": 0.2}, "train.optimizer": "muon"}
    expected = nas.search("smoke", given | {"train.muon_lr": 0.002}, out=tmp_path / "alone")
    read, read_model = [], trial.read_model
    monkeypatch.setattr(trial, "read_model", lambda path: read.append(path) or read_model(path))
    monkeypatch.setattr(pool, "_group_size", lambda *_: 16)
    given |= {"train.compile": True, "train.muon_lr": 0.002}
    found = nas.search("smoke", given, out=tmp_path / "together")

    assert found["architecture"] == expected["architecture"]
    assert found["loss"] == pytest.approx(expected["loss"], abs=1e-3)
    for ours, theirs in zip(found["race"], expected["race"], strict=True):
        assert ours["losses"] == pytest.approx(theirs["losses"], abs=1e-3)
    entrants = len(found["race"])
    assert len(found["race"][0]["losses"]) > 1
    assert card.count("capture") == len(read) == entrants  # Each has stayed in memory.
    assert " replay" * entrants in " ".join(card)  # All start before any is waited for.
