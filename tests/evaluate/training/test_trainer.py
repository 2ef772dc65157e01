from itertools import islice

import numpy as np
import pytest
import torch

from parsearch.evaluate.config import TrainConfig
from parsearch.evaluate.runtime.progress import Bar
from parsearch.evaluate.streams import Stream, continue_tokens
from parsearch.evaluate.training.dataloader import TextBatches
from parsearch.evaluate.training.loop import new_training
from parsearch.evaluate.training.trainer import Trainer
from parsearch.experiments.benchmarks.ledger import scratch_workspace
from parsearch.search_spaces import Architecture, InputError, Span
from parsearch.supernet import Model, ModelConfig

CPU = torch.device("cpu")
SMALL = ModelConfig(d_model=16)
TEXT = np.random.default_rng(0).integers(9, size=200)


def model(architecture="sf"):
    torch.manual_seed(0)
    return Model(architecture, SMALL, 9).eval()


def fit(text, seed=0, **recipe):
    recipe = TrainConfig(**{"steps": 5, "batch_size": 4, "segment": 8, "warmup": 2} | recipe)
    training = new_training(Architecture("sf"), SMALL, 9, TextBatches(text, recipe, seed), CPU)
    with scratch_workspace() as checkpointer:
        checkpointer.run_loop("train", training, Bar("", None))
    training.model.eval()
    return training


def test_one_seed_gives_one_result():
    assert fit(TEXT).metrics == fit(TEXT).metrics != fit(TEXT, seed=1).metrics
    assert fit(TEXT).metrics != fit(TEXT, memory=4).metrics


def test_a_trained_model_continues_its_text():
    trained = fit(np.tile([1, 2, 1, 3, 4], 99), steps=150, lr=0.02).model
    sampled = continue_tokens(
        Stream(trained, Span(8, 0, True)).next_token, torch.tensor([4, 1, 2]), 0, temperature=0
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
