"""The race's weight averaging, against a naive mean of weights that are noted after each step."""

import signal

import numpy as np
import pytest
import torch
from torch.nn.utils import parameters_to_vector, vector_to_parameters

from parsearch import nas
from parsearch.evaluate.runtime import interrupts
from parsearch.evaluate.runtime.files import atomic
from parsearch.evaluate.runtime.progress import Bar
from parsearch.evaluate.tasks.causal import CausalLM
from parsearch.evaluate.training.checkpointer import Checkpointer
from parsearch.evaluate.training.dataloader import TextBatches
from parsearch.evaluate.training.trainer import Trainer
from parsearch.nas.trials import trial
from parsearch.nas.trials.trial import Rung, TrialContext, WeightAveraging
from parsearch.supernet import Model
from parsearch.supernet.weights import write_network

TEXT = np.random.default_rng(0).integers(8, size=2000)
JUDGING_BATCHES = 3


@pytest.fixture
def context(tmp_path):
    config = nas.load_config("smoke", {"train.lr": 0.1, "search.judging_batches": JUDGING_BATCHES})
    task, checkpointer = CausalLM(vocabulary=8), Checkpointer(tmp_path)
    return TrialContext(config, {"train": TEXT}, task, torch.device("cpu"), checkpointer)


@pytest.fixture
def history(monkeypatch):
    """The weights after each step, by its number."""
    noted, step = {}, Trainer.step

    def watched(trainer):
        loss = step(trainer)
        noted[trainer.steps_done] = parameters_to_vector(trainer.network.parameters()).detach()
        return loss

    monkeypatch.setattr(Trainer, "step", watched)
    return noted


def new_model(context):
    torch.manual_seed(0)
    return Model("sf", context.config.model, 8)


def mean(history, first, last):
    return torch.stack([history[step] for step in range(first, last + 1)]).mean(0)


def perform(context, until):
    rung = Rung(name="r", entrant="e", architecture="sf", seed=0, steps=20, first=20, until=until)
    with atomic(rung.start_file(context.checkpointer)) as file:
        write_network(new_model(context), file, architecture="sf")
    return next(trial.perform([rung], context, Bar("race", None)))["loss"]


@torch.no_grad()
def held_out_loss(context, weights):
    model, (_, held_out) = new_model(context).eval(), context.split(0)
    vector_to_parameters(weights, model.parameters())
    text = torch.from_numpy(np.concatenate([held_out.get(k) for k in range(JUDGING_BATCHES)]))
    return model.loss(text[:, :-1], text[:, 1:]).mean().item()


@pytest.mark.parametrize(("steps", "first"), [(1, 1), (4, 4), (10, 8), (20, 16)])
def test_the_mean_is_that_of_the_last_quarter_of_the_steps(context, history, steps, first):
    recipe = context.config.train.model_copy(update={"steps": steps, "final_lr": 0.1})
    training = WeightAveraging(Trainer(new_model(context), TextBatches(TEXT, recipe, 0)))
    while not training.finished:
        training.step()
    with training.averaged() as model:
        found = parameters_to_vector(model.parameters())
    torch.testing.assert_close(found, mean(history, first, steps))


# No stop, and stops before the averaging, at its first step, within it and at its end.
@pytest.mark.parametrize("stop", [None, 15, 16, 18, 20])
def test_a_rungs_loss_is_that_of_the_mean_also_after_a_resume(context, history, stop_after, stop):
    if stop:
        with stop_after(stop, signal.SIGTERM), interrupts.caught():
            perform(context, 20)
        context.in_memory.clear()
    loss = perform(context, 20)
    assert loss == pytest.approx(held_out_loss(context, mean(history, 16, 20)), abs=1e-5)
    assert abs(loss - held_out_loss(context, history[20])) > 1e-3


def test_the_next_rung_goes_on_from_the_last_weights_with_a_mean_of_its_own(context, history):
    perform(context, 20)
    loss, last = perform(context, 40), history[40]
    assert loss == pytest.approx(held_out_loss(context, mean(history, 31, 40)), abs=1e-5)
    context.checkpointer.discard("e")
    context.in_memory.clear()
    history.clear()
    assert perform(context, 40) == loss
    assert len(history) == 40 and torch.equal(history[40], last)
