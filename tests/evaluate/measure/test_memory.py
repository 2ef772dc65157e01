"""What a job may use, and what CUDA's kernels let it do without."""

import pytest
import torch

from parsearch.evaluate.config import TrainConfig
from parsearch.evaluate.measure import memory
from parsearch.evaluate.runtime.cgroups import cgroup_headroom
from parsearch.search_spaces import Architecture, InputError
from parsearch.supernet import ModelConfig

CPU, CUDA = torch.device("cpu"), torch.device("cuda")


def test_a_cgroup_limits_the_free_memory_and_other_systems_have_none(tmp_path, monkeypatch):
    assert list(cgroup_headroom(tmp_path)) == []
    monkeypatch.setattr(memory, "cgroup_headroom", lambda: iter([9000, 5000]))
    assert memory.available_bytes(CPU) == 5000


def estimate(architecture, attention_dropout, **model):
    config = ModelConfig(d_model=64, n_heads=4, attention_dropout=attention_dropout, **model)
    return memory.model_footprint(
        Architecture(architecture), config, 30, TrainConfig(segment=512), 1
    )


@pytest.mark.parametrize("positions", ["rotary", "relative"])
def test_attention_dropout_takes_no_memory_on_cuda(positions, monkeypatch):
    plain, dropping = (estimate("(sf)x4", rate, positions=positions) for rate in (0, 0.1))
    assert dropping.on(CUDA).total == plain.total < dropping.on(CPU).total / 2
    monkeypatch.setattr(memory, "available_bytes", lambda device: plain.total)
    dropping.require(CUDA, "It")
    with pytest.raises(InputError, match="It needs about"):
        dropping.require(CPU, "It")


@pytest.mark.parametrize("architecture", ["rf", "sr", "wf", "yf"])
def test_explicit_scores_still_count_on_cuda(architecture):
    dropping = estimate(architecture, 0.1)
    assert dropping.on(CUDA).total == dropping.total


@pytest.mark.parametrize(
    ("settings", "used_up"),
    [({"precision": "bfloat16"}, "bfloat16"), ({"batch_size": 1}, "accumulation")],
)
def test_the_advice_leaves_out_what_is_used_up(settings, used_up):
    def advice(**given):
        recipe = TrainConfig(segment=2**16, **{"batch_size": 2**10} | given)
        model = ModelConfig(d_model=4096, n_heads=64, positions="relative")
        with pytest.raises(InputError) as refusal:
            memory.model_footprint(Architecture("sf"), model, 99, recipe, 1).require(CPU, "This")
        return str(refusal.value)

    assert used_up in advice() and used_up not in advice(**settings)
