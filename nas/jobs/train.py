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
from .common import open_workspace, provenance, require_memory, save_model, text_task
from .evaluate import require_scoring_memory, score_text


def train(
    run: NewRun, architecture: Architecture, config: Config, corpus: Corpus, data: Result
) -> Result:
    device, task, team = pick_device(config.device), text_task(config, corpus.tokenizer), run.team
    vocabulary = task.vocabulary
    batches = task.batches(corpus.tokens("train"), config.train, config.seed)
    footprint = model_footprint(architecture, config.model, vocabulary, config.train, team.size)
    require_memory(footprint, f"Training {architecture}", device, team)
    require_scoring_memory(architecture, config, vocabulary, device)
    workspace = open_workspace(run, config, device)
    with Bar("train", config.train.steps) as bar:
        training = train_model(
            architecture, config.model, vocabulary, batches, device, workspace, bar
        )
    model, metrics, seconds = training.model, training.metrics, training.seconds
    del training  # Its optimizer is twice the size of the model.
    result = {
        "architecture": str(architecture),
        **score_text(task, model, corpus.tokens("valid"), config, Inference.of(config.eval), team),
        "split": "valid",
        "seconds": seconds,
        "parameters": sum(weight.numel() for weight in model.parameters()),
        "data": data,
        "warnings": workspace.warnings,
    }

    def publish() -> Result:
        save_model(run.publishing(config, metrics), model, corpus.tokenizer)
        last = workspace.checkpoint("train", config.train.steps)
        return run.finish(result | provenance(run, config, device), keep=last)

    return team.lead(publish)
