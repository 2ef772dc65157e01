"""Fine-tuning a part of a pretrained model: for `finetune`, and as a trial of `compare`."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from ...evaluate.runtime.progress import Bar
from ...evaluate.streams import Inference
from ...evaluate.tasks.finetuning import FinetuningTask
from ...evaluate.training.trainer import DivergedError, Trainer, Training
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

    def finetune(
        self, kept: Mapping[int, BlockSpec], seed: int, name: str, bar: Bar
    ) -> Training[Model]:
        """Train the blocks `kept` (see `PretrainedEncoder.kept`). `name` names the checkpoints."""
        torch.manual_seed(seed)
        model = Model(Architecture(kept.values()), self.config.model, self.vocabulary)
        inherit(model, zip(model.each_block(), kept, strict=True), self.pretrained.body())
        batches = self.task.batches(self.texts["train"], self.config.train, seed)
        training = Training(Trainer(model.to(self.device), batches, self.checkpointer.world))
        self.checkpointer.run_loop(name, training, bar)
        return training


class Finetuning(Trial):
    """A whole fine-tuning, scored on the validation examples."""

    kept: str  # as `finetune.keep`

    def perform(self, context: TrialContext, bar: Bar) -> Result:
        assert isinstance(context, FinetuningContext)
        config, task, rows = context.config, context.task, context.texts["valid"]
        try:
            kept = context.pretrained.kept(self.kept)
            training = context.finetune(kept, self.seed, self.name, bar)
        except DivergedError as error:
            raise DivergedError(f"{self.kept}, seed {self.seed}: {error}") from None
        prepared = Inference.of(config.eval).prepare(training.model)
        answers = task.predict(prepared, context.scored, rows, config.eval.batch_size)
        return task.metrics(context.scored, list(map(task.predicted, answers))) | {
            "loss": task.mean_loss(prepared, rows, config.eval_lengths),
            "metrics": training.metrics,
        }
