"""Trains one model, from top to bottom: check that it fits, train, score, and write the run."""

from ...evaluate.data import Corpus
from ...evaluate.measure.memory import model_footprint
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar
from ...evaluate.streams import Inference
from ...evaluate.training.trainer import train_model
from ...search_spaces import Architecture
from ..config.schema import Config
from ..runs.new_run import NewRun
from ..runs.run import Result
from .common import open_checkpointer, provenance, require_memory, save_model, text_task
from .evaluate import require_scoring_memory, score_text


def train(
    run: NewRun, architecture: Architecture, config: Config, corpus: Corpus, data: Result
) -> Result:
    device, task, world = pick_device(config.device), text_task(config, corpus.tokenizer), run.world
    vocabulary = task.vocabulary
    batches = task.batches(corpus.tokens("train"), config.train, config.seed)
    footprint = model_footprint(architecture, config.model, vocabulary, config.train, world.size)
    require_memory(footprint, f"Training {architecture}", device, world)
    require_scoring_memory(architecture, config, vocabulary, device)
    checkpointer = open_checkpointer(run, config, device)
    with Bar("train", config.train.steps) as bar:
        training = train_model(
            architecture, config.model, vocabulary, batches, device, checkpointer, bar
        )
    model, metrics, seconds = training.model, training.metrics, training.seconds
    del training  # Its optimizer is twice the size of the model.
    result = {
        "architecture": str(architecture),
        **score_text(task, model, corpus.tokens("valid"), config, Inference.of(config.eval), world),
        "split": "valid",
        "seconds": seconds,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "data": data,
        "warnings": checkpointer.warnings,
    }

    def publish() -> Result:
        save_model(run.publishing(config, metrics), model, corpus.tokenizer)
        last = checkpointer.checkpoint("train", config.train.steps)
        return run.finish(result | provenance(run, config, device), keep=last)

    return world.on_rank0(publish)
