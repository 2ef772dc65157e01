"""A trial is one training and its score. It is plain data, so that any process can run it.

`compare` runs a `FullTraining` for each architecture and seed. Successive halving runs a `Rung` for
each entrant in each of its rungs.
"""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import numpy as np
import torch
from pydantic import Field

from ...evaluate.config import TrainConfig
from ...evaluate.measure.perplexity import sample_loss
from ...evaluate.runtime.progress import Bar
from ...evaluate.runtime.rehearsal import shortened
from ...evaluate.runtime.world import SINGLE_PROCESS
from ...evaluate.streams import Inference
from ...evaluate.tasks.base import PretrainingTask, Task
from ...evaluate.training.checkpoint_files import State
from ...evaluate.training.checkpointer import Checkpointer, DivergedError
from ...evaluate.training.dataloader import Batches
from ...evaluate.training.loop import Training, new_training
from ...evaluate.training.trainer import Trainer
from ...search_spaces import Architecture
from ...search_spaces.config import Settings
from ...supernet import Model, ModelConfig
from ...supernet.weights import read_model
from ..config.schema import Config
from ..runs.run import Result

_AVERAGED_SHARE = 0.25  # the weights are averaged over this last share of the steps
_REHEARSED_BATCHES, _REHEARSED_TOKENS = 4, 2**14


@dataclass(frozen=True)
class TrialContext:
    """What all the trials of a run share."""

    config: Config
    texts: dict[str, Any]  # by split: the task's items
    task: Task
    device: torch.device
    checkpointer: Checkpointer
    # The entrants that have trained last in this process, by `Trial.loop_name`.
    in_memory: dict[str, Training[Model]] = field(default_factory=dict, init=False)

    @property
    def vocabulary(self) -> int:
        return self.task.vocabulary

    @cached_property
    def common(self) -> np.ndarray | None:
        """The training text's common trigrams, for recall."""
        assert isinstance(self.task, PretrainingTask)
        return self.task.common_trigrams(self.texts["train"])

    def on_one_rank(self) -> "TrialContext":
        """For a trial: no other rank takes part, and it leaves the run's own log alone."""
        alone = replace(self.checkpointer, world=SINGLE_PROCESS, live_metrics=False)
        return replace(self, checkpointer=alone)

    def split(self, seed: int) -> tuple[Batches, Batches]:
        return split_text(self.task, self.texts["train"], self.config, seed)

    def watch(self, training: Training[Model]) -> Training[Model]:
        """Have it log its validation loss, if `eval.every` asks for that."""
        return training.watch(self.config.eval.every, self.progress)

    def progress(self, model: Model) -> Result:
        """The scores of a model in training. All ranks take part."""
        config, task = self.config, self.task
        assert isinstance(task, PretrainingTask)
        lengths, inference, world = (
            config.eval_lengths,
            Inference.of(config.eval),
            self.checkpointer.world,
        )
        with scored_text(self.texts["valid"], config) as text:
            scores = task.score(model, text, lengths, inference, world, common=self.common)
        recall = (scores.get("recall") or {}).get("loss")
        return {"valid_loss": scores["loss"]} | ({} if recall is None else {"valid_recall": recall})

    def validate(self, model: Model) -> Result:
        """The scores of a finished model on the validation text."""
        config, task = self.config, self.task
        assert isinstance(task, PretrainingTask)
        lengths, inference, common = config.eval_lengths, Inference.of(config.eval), self.common
        with scored_text(self.texts["valid"], config) as text:
            scores = task.score(model, text, lengths, inference, common=common)
        text = config.eval.scored_part(self.texts["valid"])
        return scores | task.probe(model, self.texts["train"], text, lengths)


@contextmanager
def scored_text(tokens: np.ndarray, config: Config) -> Iterator[np.ndarray]:
    """The part of `tokens` that is scored. A dry run takes a few batches of it."""
    tokens, lengths = config.eval.scored_part(tokens), config.eval_lengths
    enough = max(_REHEARSED_TOKENS, _REHEARSED_BATCHES * lengths.batch_size * lengths.segment)
    with shortened(len(tokens), enough + 1) as count:
        yield tokens[:count]


class Trial(Settings, ABC):
    name: str  # under which the checkpointer stores its result
    architecture: str
    seed: int
    steps: int  # the number of training steps

    @property
    def loop_name(self) -> str:
        """The name of its checkpoints."""
        return self.name

    def shape(self, config: Config) -> ModelConfig:
        return config.model

    @abstractmethod
    def start(self, context: TrialContext) -> Training[Model]:
        """Its training, before any checkpoint is read."""

    @abstractmethod
    def score(self, training: Training[Model], context: TrialContext) -> Result: ...

    def diverged(self, error: DivergedError) -> Result:
        raise DivergedError(f"{self.architecture}, seed {self.seed}: {error}")


def perform(trials: Sequence[Trial], context: TrialContext, bar: Bar) -> Iterator[Result]:
    """Train side by side, and then score. The trials must end at the same step."""
    for name in context.in_memory.keys() - {trial.loop_name for trial in trials}:
        del context.in_memory[name]
    trainings = {trial.loop_name: trial.start(context) for trial in trials}
    [until] = {training.last_step for training in trainings.values()}
    for trial, training in zip(trials, trainings.values(), strict=True):
        bar.skip(trial.steps - until + training.steps_done)  # Earlier rungs have been counted.
    failures = context.checkpointer.run_loops(trainings, bar, until)
    for trial, (name, training) in zip(trials, trainings.items(), strict=True):
        if name in failures:
            context.in_memory.pop(name, None)
        yield trial.diverged(failures[name]) if name in failures else trial.score(training, context)


class FullTraining(Trial):
    """A whole training from scratch, scored on the validation text."""

    model: dict[str, Any] = Field(default={})  # settings in place of the config's

    def shape(self, config: Config) -> ModelConfig:
        return ModelConfig.model_validate(config.model.model_dump() | self.model)

    def start(self, context: TrialContext) -> Training[Model]:
        config, world = context.config, context.checkpointer.world
        batches = context.task.batches(context.texts["train"], config.train, self.seed)
        model = Architecture(self.architecture), self.shape(config), context.vocabulary
        return context.watch(new_training(*model, batches, context.device, world))

    def score(self, training: Training[Model], context: TrialContext) -> Result:
        return context.validate(training.model.eval()) | {"metrics": training.metrics}


class Rung(Trial):
    """One entrant's trial in one rung of successive halving.

    It goes on from the entrant in memory or from its checkpoint, or in the first rung from the
    supernet's weights. The learning rate stays at its peak, so that a promoted entrant can simply
    go on. The loss is that of the averaged weights, which stands in for the decay and removes much
    of the noise.

    A `final` rung leaves a finished model instead: the rate decays, it trains on the held-out text
    too, and so it is scored on the validation text.
    """

    entrant: str  # the name of its checkpoints
    first: int  # the steps of the first rung
    until: int  # the step at which this rung ends
    final: bool = False

    @property
    def loop_name(self) -> str:
        return self.entrant

    @property
    def _start_name(self) -> str:
        return f"{self.entrant}-start.safetensors"

    def start_file(self, checkpointer: Checkpointer) -> Path:
        """Claim the file into which the entrant's part of the supernet is about to be written."""
        return checkpointer.claim(self._start_name)

    def start(self, context: TrialContext) -> Training[Model]:
        if earlier := context.in_memory.get(self.entrant):
            training = self._training(earlier.trainer, context)
            training.go_on_from(earlier)
        else:
            model = read_model(context.checkpointer.path(self._start_name))
            training = self._training(self._trainer(model, context), context)
        context.checkpointer.remove(context.checkpointer.path(self._start_name))
        context.in_memory[self.entrant] = training
        return training

    def score(self, training: Training[Model], context: TrialContext) -> Result:
        if not isinstance(training, WeightAveraging):
            return context.validate(training.model.eval())
        held_out = context.split(self.seed)[1]
        with training.averaged() as model:
            loss = sample_loss(model, held_out, context.config.search.judging_batches)
        return {"loss": loss if np.isfinite(loss) else None}

    def diverged(self, error: DivergedError) -> Result:
        return {"loss": None}

    def train(self, model: Model, context: TrialContext, bar: Bar) -> Training[Model]:
        """Train `model` in place. After the trial has run, this only reads its checkpoint."""
        training = self._training(self._trainer(model, context), context)
        context.checkpointer.run_loop(self.entrant, training, bar, self.until)
        return training

    def _trainer(self, model: Model, context: TrialContext) -> Trainer[Model]:
        """With a whole training's recipe, so that all rungs agree on whether compiling pays."""
        batches = replace(context.split(self.seed)[0], recipe=context.config.train.phases[0])
        return Trainer(model, batches, device=context.device)

    def _training(self, trainer: Any, context: TrialContext) -> Training[Model]:
        recipe = self._recipe(context.config.train.phases[0])
        batches = replace(context.split(self.seed)[0], recipe=recipe, seed=self.seed + 1)
        trainer.go_on_with(
            replace(batches, items=context.texts["train"]) if self.final else batches
        )
        return Training(trainer) if self.final else WeightAveraging(trainer)

    def _recipe(self, train: TrainConfig) -> TrainConfig:
        changes: Result = {"warmup": min(train.warmup, self.first // 10), "steps": self.until}
        if not self.final:
            changes["final_lr"] = train.lr
        elif self.steps < self.until:
            changes["hold"] = 1 - self.steps / self.until
        return train.model_copy(update=changes)


class WeightAveraging(Training[Model]):
    """A training that also keeps the running mean of the weights over its last steps.

    Izmailov et al., "Averaging Weights Leads to Wider Optima and Better Generalization" (2018),
    arXiv:1803.05407.
    """

    def __init__(self, trainer: Trainer[Model]) -> None:
        super().__init__(trainer)
        self.means: list[torch.Tensor] = []

    def step(self) -> None:
        super().step()
        count = self.steps_done - int((1 - _AVERAGED_SHARE) * self.last_step)
        weights = [weight.detach() for weight in self.trainer.weights]
        if count < 1:  # This also drops the means of the rung before.
            self.means = []
        elif count == 1 or not self.means:  # A dry run may have skipped that step.
            self.means = [weight.clone() for weight in weights]
        else:
            torch._foreach_lerp_(self.means, weights, 1 / count)

    @contextmanager
    def averaged(self) -> Iterator[Model]:
        """Inside, the model has the means for weights. Its own stay where a CUDA graph has them."""
        own = [weight.data for weight in self.trainer.weights]
        for weight, mean in zip(self.trainer.weights, self.means, strict=True):
            weight.data = mean
        yield self.model
        for weight, data in zip(self.trainer.weights, own, strict=True):
            weight.data = data

    def state(self) -> State:
        return super().state() | {"means": self.means}

    def restore(self, state: State) -> None:
        super().restore(state)
        self.means = [mean.to(self.model.device) for mean in state["means"]]


def split_text(task: Task, items: Any, config: Config, seed: int) -> tuple[Batches, Batches]:
    """Batches of the two parts of the training text: for the weights, and held out."""
    recipe = config.supernet_recipe
    cut = round(len(items) * (1 - config.search.held_out))
    cut = min(max(1, cut), len(items) - 1)
    return (
        task.batches(items[:cut], recipe, seed, "part of the training text that the weights get"),
        task.batches(items[cut:], recipe, seed, "held-out part of the training text"),
    )
