"""Fine-tuning a part of a pretrained model: for `finetune`, and as a trial of `compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...evaluate.streams import Inference
from ...evaluate.tasks.finetuning import FinetuningTask
from ...evaluate.training.checkpointer import DivergedError
from ...evaluate.training.loop import Training
from ...evaluate.training.trainer import Trainer
from ...search_spaces import Architecture
from ...search_spaces.architecture import BlockSpec
from ...supernet import Model
from ...supernet.weights import inherit
from ..runs.pretrained import PretrainedEncoder
from ..runs.run import Result
from .trial import Trial, TrialContext


@dataclass(frozen=True)
class FinetuningContext(TrialContext):
    """The context of fine-tunings. Its `texts` are in memory, so no worker process can run them."""

    task: FinetuningTask
    pretrained: PretrainedEncoder
    scored: Sequence[Any]  # the examples of the rows under "valid"

    def start(self, kept: Mapping[int, BlockSpec], seed: int) -> Training[Model]:
        """The training of the blocks `kept`: see `PretrainedEncoder.kept`."""
        torch.manual_seed(seed)
        model = Model(Architecture(kept.values()), self.config.model, self.vocabulary)
        inherit(model, zip(model.each_block(), kept, strict=True), self.pretrained.body())
        batches = self.task.batches(self.texts["train"], self.config.train, seed)
        trainer = Trainer(model, batches, self.checkpointer.world, device=self.device)
        return self.watch(Training(trainer))

    def progress(self, model: Model) -> Result:
        prepared, lengths = Inference.of(self.config.eval).prepare(model), self.config.eval_lengths
        return {"valid_loss": self.task.mean_loss(prepared, self.texts["valid"], lengths)}


class Finetuning(Trial):
    """A whole fine-tuning, scored on the validation examples."""

    kept: str  # as `finetune.keep`

    def start(self, context: TrialContext) -> Training[Model]:
        assert isinstance(context, FinetuningContext)
        return context.start(context.pretrained.kept(self.kept), self.seed)

    def diverged(self, error: DivergedError) -> Result:
        raise DivergedError(f"{self.kept}, seed {self.seed}: {error}")

    def score(self, training: Training[Model], context: TrialContext) -> Result:
        assert isinstance(context, FinetuningContext)
        config, task, rows = context.config, context.task, context.texts["valid"]
        prepared = Inference.of(config.eval).prepare(training.model)
        answers = task.predict(prepared, context.scored, rows, config.eval.batch_size)
        return task.metrics(context.scored, list(map(task.predicted, answers))) | {
            "loss": task.mean_loss(prepared, rows, config.eval_lengths),
            "metrics": training.metrics,
        }
