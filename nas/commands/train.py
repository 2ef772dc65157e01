"""The train command."""

from pathlib import Path

import numpy as np

from ...evaluate.measure.recall import write_trigrams
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar, show_note
from ...evaluate.training.loop import train_model
from ...supernet import Model
from ..config.loading import ConfigSource, Overrides
from ..models.trained import require_inference_memory, save_model, score_tokens
from ..reporting.drawing import save
from ..reporting.image_figures import probe_by_depth
from ..runs.designs import Design, Given, resolve
from ..runs.manifest import config_to_resume
from ..runs.new_run import NewRun, new_run
from ..runs.results import TrainResult
from ..runs.run import Result, Run
from .common import begin, join_world, provenance
from .training_data import TrainingData, open_corpus


def train(
    architecture: Given,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> Result:
    """Train from scratch, score on the validation text, and write a run folder."""
    given = resolve(architecture, config_to_resume(config, out, resume), overrides)
    [design] = given.designs
    for earlier in given.runs:
        if earlier.kind != "search":
            _say_from_scratch(earlier)
    with new_run("train", out, overwrite, resume, join_world(), given.inputs("train")) as run:
        data = open_corpus(given.first_config, ["train", "valid"], run.world)
        finished = run.identify(data.config, data.summary, architecture=str(design.architecture))
        return finished or _train(run, design._replace(model=data.config.model), data)


def _train(run: NewRun, design: Design, data: TrainingData) -> Result:
    config, task, world, architecture = data.config, data.task, run.world, design.architecture
    device, text, valid = pick_device(config.device), data.texts["train"], data.texts["valid"]
    batches = task.batches(text, config.train, config.seed)
    data.require_memory(design, world, world.size)
    require_inference_memory(architecture, config, config.eval_lengths, "Scoring")

    checkpointer = begin(run, config, device)
    with Bar("train", config.train.steps) as bar:
        training = train_model(
            architecture, config.model, task.vocabulary, batches, device, checkpointer, bar
        )
    model, log, seconds = training.model, training.metrics, training.seconds
    del training  # Its optimizer is twice the size of the model.
    common = task.common_trigrams(text)
    scores = score_tokens(task, model, valid, config, world, common)
    if design.chosen_width:
        scores["d_model"] = design.chosen_width
    scored = config.eval.scored_part(valid)
    scores |= world.on_rank0(lambda: task.probe(model, text, scored, config.eval_lengths))

    def publish() -> Result:
        fields = scores | provenance(run, config, device) | {"seconds": seconds}
        result = save_trained(run.publishing(config, log), model, data, common, fields)
        result.warnings = data.warnings + checkpointer.warnings
        last = checkpointer.checkpoint("train", config.train.steps)
        return run.finish(result, keep=checkpointer.files_of(last))

    return world.on_rank0(publish)


def save_trained(
    folder: Path, model: Model, data: TrainingData, common: np.ndarray | None, fields: Result
) -> TrainResult:
    """Write the model and its text's `common` trigrams. Returns its result, with `fields`."""
    save_model(folder, model, data.tokenizer)
    if common is not None:
        write_trigrams(folder, common)
    if "probe" in fields:
        save(probe_by_depth(fields["probe"]), folder / "probe.png")
    return TrainResult(
        architecture=str(model.architecture),
        data=data.summary,
        **fields,
        split="valid",
        parameters=sum(weight.numel() for weight in model.parameters()),
    )


def _say_from_scratch(run: Run) -> None:
    config = run.config()
    if config.model.encoder or config.task_kind.tuned_as:
        how = f"use 'parsearch finetune {run.folder}'"
    elif config.task_kind.portable:
        how = f"train the folder of 'parsearch export {run.folder} --format transformers'"
    else:
        how = "train the module of parsearch.nas.load_model in a loop of your own"
    show_note(
        f"This starts from scratch. It takes the blocks and the settings of {run.folder}, but not "
        f"its weights or its vocabulary. To go on from the weights, {how}."
    )
