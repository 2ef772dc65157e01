import numpy as np
import pytest
import torch
from torch.optim.lr_scheduler import CosineAnnealingLR
from torch.utils._python_dispatch import TorchDispatchMode

from parsearch.evaluate.config import TrainConfig
from parsearch.evaluate.training.optim import build_optimizer, learning_rate


def descend(name, weights, gradients, decay=0.1):
    parameters = [torch.nn.Parameter(torch.tensor(weight)) for weight in weights]
    optimizer = build_optimizer(
        parameters, TrainConfig(optimizer=name, lr=0.01, weight_decay=decay)
    )
    for step in gradients:
        for parameter, gradient in zip(parameters, step, strict=True):
            parameter.grad = torch.tensor(gradient)
        optimizer.step()
    return [parameter.detach().numpy() for parameter in parameters]


def problem():
    random = np.random.default_rng(0)
    weights = [20 * random.normal(size=(3, 3)), random.normal(size=(2, 2)), np.zeros(3)]
    return weights, [[step * random.normal(size=w.shape) for w in weights] for step in (3, 0.01, 1)]


@pytest.mark.parametrize("name", ["lamb", "nvlamb"])
def test_lamb_equals_its_formula(name):
    weights, gradients = problem()
    found = descend(name, weights, gradients)
    for k, w in enumerate(weights):
        m = v = 0
        for t, step in enumerate(gradients, 1):
            g = step[k]
            if name == "nvlamb":
                g = g / max(1, np.sqrt(sum((part**2).sum() for part in step)))
            m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g**2
            corrections = (1 - 0.9**t, 1 - 0.999**t) if name == "nvlamb" else (1, 1)
            r = m / corrections[0] / (np.sqrt(v / corrections[1]) + 1e-6) + 0.1 * w * (w.ndim > 1)
            size = min(np.linalg.norm(w), 10 if name == "lamb" else np.inf)
            adapts = size and (name == "lamb" or w.ndim > 1)
            w = w - 0.01 * (size / np.linalg.norm(r) if adapts else 1) * r
        np.testing.assert_allclose(found[k], w, atol=1e-7)


def test_every_optimizer_takes_other_steps_and_decays_only_matrices():
    names = "adamw", "adam", "sgd", "lamb", "nvlamb"
    assert len({descend(name, *problem())[0].tobytes() for name in names}) == len(names)
    for name in names:
        decayed, plain = descend(name, *problem()), descend(name, *problem(), decay=0)
        assert not np.array_equal(decayed[0], plain[0])
        assert np.array_equal(decayed[2], plain[2])


def test_cosine_decay_after_warm_up_equals_pytorchs():
    recipe = TrainConfig(steps=24, warmup=4, hold=0, schedule="cosine", lr=1, final_lr=0.1)
    optimizer = torch.optim.SGD([torch.zeros(1)], lr=1)
    schedule, expected = CosineAnnealingLR(optimizer, 20, 0.1), [0.25, 0.5, 0.75, 1]
    for _ in range(20):
        expected += schedule.get_last_lr()
        optimizer.step()
        schedule.step()
    assert [learning_rate(recipe, step) for step in range(24)] == pytest.approx(expected)


def test_linear_decay_begins_after_the_hold():
    recipe = TrainConfig(steps=8, warmup=2, hold=0.5, lr=4)
    assert [learning_rate(recipe, step) for step in range(8)] == [2, 4, 4, 4, 4, 3, 2, 1]


class Operations(TorchDispatchMode):
    count = 0

    def __torch_dispatch__(self, function, _, args=(), kwargs=None):
        self.count += 1
        return function(*args, **(kwargs or {}))


@pytest.mark.parametrize("name", ["lamb", "nvlamb"])
def test_lambs_operations_do_not_grow_with_the_tensors(name):
    def operations(layers):
        weights = [w for _ in range(layers) for w in torch.nn.Linear(2, 2).parameters()]
        optimizer = build_optimizer(weights, TrainConfig(optimizer=name))
        for _ in range(2):  # The first step also makes the state.
            sum(weight.sum() for weight in weights).backward()
            with Operations() as counted:
                optimizer.step()
        return counted.count

    assert operations(40) == operations(2)


@pytest.mark.parametrize("name", ["lamb", "nvlamb"])
def test_lamb_treats_a_weight_that_sat_steps_out_as_if_it_were_alone(name):
    torch.manual_seed(0)
    start, gradients = torch.randn(2, 2), 0.1 * torch.randn(3, 2, 2)
    often, seldom, alone = (torch.nn.Parameter(start.clone()) for _ in range(3))
    recipe = TrainConfig(optimizer=name)
    both, single = build_optimizer([often, seldom], recipe), build_optimizer([alone], recipe)
    for step, gradient in enumerate(gradients):
        often.grad = gradient.clone()
        seldom.grad, alone.grad = (None if step == 1 else gradient.clone() for _ in range(2))
        both.step()
        single.step()
    assert torch.equal(seldom, alone) and not torch.equal(seldom, often)
