import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from parsearch.evaluate.config import TrainConfig
from parsearch.evaluate.training import muon
from parsearch.evaluate.training.dataloader import TextBatches
from parsearch.evaluate.training.muon import Float32Muon, StackedMuon
from parsearch.evaluate.training.trainer import Trainer
from parsearch.search_spaces.architecture import parse_blocks
from parsearch.supernet import Model, ModelConfig, Supernet

SHAPES = (24, 8), (8, 20), (8, 8), (1, 8), (30, 12), (24, 8), (8, 20)


def trainer(network, **recipe):
    recipe = TrainConfig(**{"batch_size": 2, "segment": 8, "optimizer": "muon"} | recipe)
    return Trainer(network, TextBatches(np.arange(900) % 9, recipe, 0), all_blocks=False)


@pytest.mark.parametrize(
    ("ours", "bfloat16"), [(Float32Muon, False), (StackedMuon, False), (StackedMuon, True)]
)
def test_it_takes_pytorchs_steps_up_to_that_ones_rounding(monkeypatch, ours, bfloat16):
    monkeypatch.setattr(muon, "has_bfloat16", lambda _: bfloat16)
    moves = []
    for kind in ours, torch.optim.Muon:
        torch.manual_seed(0)
        starts = [torch.randn(shape) for shape in SHAPES]
        weights = [start.clone().requires_grad_() for start in starts]
        optimizer = kind(weights, lr=0.1, weight_decay=0.2, momentum=0.8)
        for _ in range(4):
            for weight in weights:
                weight.grad = torch.randn_like(weight)
            optimizer.step()
        moves.append([weight - start for weight, start in zip(weights, starts, strict=True)])
        moves[-1] += [optimizer.state[weight]["momentum_buffer"] for weight in weights]
    for found, theirs in zip(*moves, strict=True):
        assert (found - theirs).norm() < 0.04 * theirs.norm()


@settings(max_examples=40)
@given(st.integers(1, 70), st.integers(1, 70), st.integers(1, 70), st.integers(-4, 4))
def test_an_update_is_the_polynomial_of_the_singular_values(rows, columns, rank, exponent):
    torch.manual_seed(rank)
    weight = torch.zeros(rows, columns, requires_grad=True)
    weight.grad = torch.randn(rows, rank) @ torch.randn(rank, columns) * 10.0**exponent
    left, values, right = torch.linalg.svd(weight.grad.double(), full_matrices=False)
    values = values / values.norm()
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    Float32Muon([weight], lr=1).step()
    wanted = -(max(1, rows / columns) ** 0.5) * left * values @ right
    assert (weight - wanted).norm() < 0.02 * wanted.norm()


def test_a_gradient_of_zero_moves_nothing():
    weight = torch.ones(4, 6, requires_grad=True)
    weight.grad = torch.zeros_like(weight)
    Float32Muon([weight], weight_decay=0).step()
    assert (weight == 1).all()


def test_muon_has_the_blocks_matrices_and_its_rate_follows_the_schedule():
    network = Model("sfcd", ModelConfig(d_model=8, tie_embeddings=False), 9)
    own = trainer(network, steps=10, warmup=2, hold=0.5, lr=0.01, muon_lr=0.04)
    rates = []
    for _ in range(10):
        own.step()
        rates.append([group["lr"] for group in own.optimizer.param_groups])
    shares = [0.5, 1, 1, 1, 1, 1, 0.8, 0.6, 0.4, 0.2]
    np.testing.assert_allclose(rates, np.outer(shares, [0.04, 0.01, 0.01]))
    states = {name: own.optimizer.state[weight] for name, weight in network.named_parameters()}
    by_muon = [name[7:-7] for name, state in states.items() if "momentum_buffer" in state]
    wanted = "0.qkv 0.out 1.expand 1.contract 2.expand 2.out 3.qkv 3.gate 3.rates 3.out"
    assert by_muon == wanted.split()
    assert sum("exp_avg" in state for state in states.values()) == len(states) - len(by_muon)


def test_a_block_off_the_path_keeps_its_weights_and_momentum():
    supernet = Supernet(parse_blocks("sc"), 1, ModelConfig(d_model=8), 9)
    own, [[attention, convolution]] = trainer(supernet, weight_decay=0.5), supernet.grid

    def snapshot(weight):
        return torch.stack([weight, own.optimizer.state[weight]["momentum_buffer"]])

    own.step(supernet.single([0]))
    assert convolution.out.weight not in own.optimizer.state
    before = snapshot(attention.out.weight)
    own.step(supernet.single([1]))
    assert (
        snapshot(attention.out.weight).equal(before) and snapshot(convolution.out.weight)[1].any()
    )


@pytest.mark.parametrize("architecture", ["i", "sf"])
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_it_learns(architecture, precision):
    torch.manual_seed(0)
    network = Model(architecture, ModelConfig(d_model=8), 9)
    own = trainer(network, warmup=0, lr=0.03, precision=precision)
    losses = [own.step() for _ in range(30)]
    assert losses[-1] < 0.7 * losses[0]
