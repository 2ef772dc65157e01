"""The train command."""

from pathlib import Path

import numpy as np

from ...evaluate.measure.recall import write_trigrams
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar, Stage, expect, show_note
from ...evaluate.training.loop import Training, new_training
from ...evaluate.training.trainer import Trainer
from ...search_spaces import InputError
from ...supernet import Model
from ..config.loading import ConfigSource, Overrides
from ..models import is_pruned_run
from ..models.trained import require_inference_memory, save_model, score_tokens
from ..reporting.drawing import save
from ..reporting.image_figures import probe_by_depth
from ..runs.designs import Design, Given, resolve
from ..runs.manifest import config_to_resume
from ..runs.new_run import NewRun, new_run
from ..runs.results import TrainResult
from ..runs.run import Result, Run
from ..runs.start import Start
from .common import begin, join_world, provenance, save_curves
from .training_data import TrainingData, open_corpus


def train(
    architecture: Given | None = None,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    start: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    dry_run: bool = False,
) -> Result:
    """Train, score on the validation text, and write a run folder.

    It starts from scratch, or from the weights and the tokenizer of `start`: a trained run, its
    export to transformers, or a pruned run. From a pruned run comes another pruned run.
    With `dry_run`, the result is a plan of the work.
    """
    if start and is_pruned_run(start):
        from .train_pruned import train_pruned  # This needs transformers.

        if architecture or (config and not resume):
            raise InputError(
                f"{start} is a pruned run, with its own blocks and settings. Use --set."
            )
        return train_pruned(
            start, overrides, out=out, overwrite=overwrite, resume=resume, dry_run=dry_run
        )
    config, earlier = config_to_resume(config, out, resume), Start.open(start) if start else None
    if earlier:
        design, settings = earlier.design(architecture, config, overrides)
        inputs = [earlier.file, Path(start or "", "result.json")]
    elif architecture is None:
        raise InputError("Give an architecture such as '(sf)x6', or a trained run with --from.")
    else:
        given = resolve(architecture, config, overrides)
        [design], settings, inputs = given.designs, given.first_config, given.inputs("train")
        for named in given.runs:
            if named.kind != "search":
                _say_from_scratch(named)
    with new_run("train", out, overwrite, resume, join_world(), inputs, dry_run) as run:
        tokenizer = earlier.tokenizer if earlier else None
        data = open_corpus(settings, ["train", "valid"], run.world, tokenizer)
        identity = {"weights": earlier.fingerprint} if earlier else {}
        string = str(design.architecture)
        finished = run.identify(data.config, data.summary, architecture=string, **identity)
        return finished or _train(run, design._replace(model=data.config.model), data, earlier)


def _train(run: NewRun, design: Design, data: TrainingData, earlier: Start | None) -> Result:
    config, task, world, architecture = data.config, data.task, run.world, design.architecture
    device, text, valid = pick_device(config.device), data.texts["train"], data.texts["valid"]
    # With the same seed, more steps would repeat the earlier run's batches.
    batches = task.batches(text, config.train, config.seed + (earlier.steps if earlier else 0))
    data.require_memory(design, world, world.size)
    require_inference_memory(architecture, config, config.eval_lengths, "Scoring")
    first = earlier.model(config.model) if earlier else None

    checkpointer = begin(run, config, device)
    context, origin = data.context(checkpointer), {}
    scoring = Stage("score", data.scoring_steps)
    expect([*[scoring] * (1 + bool(earlier)), Stage("train", config.train.steps)])
    if earlier and first:
        before = checkpointer.once(
            "setup-start",
            lambda: score_tokens(task, first.to(device), valid, config, world)["loss"],
        )
        origin["started_from"] = earlier.describe(before)
        training = Training(Trainer(first, batches, world, device=device))
    else:
        training = new_training(architecture, config.model, task.vocabulary, batches, device, world)
    with Bar("train", config.train.steps) as bar:
        checkpointer.run_loop("train", context.watch(training), bar)
    model, log, seconds = training.model.eval(), training.metrics, training.seconds
    del training  # Its optimizer is twice the size of the model.
    scores = score_tokens(task, model, valid, config, world, context.common) | origin
    if design.chosen_width:
        scores["d_model"] = design.chosen_width
    scored = config.eval.scored_part(valid)
    scores |= world.on_rank0(lambda: task.probe(model, text, scored, config.eval_lengths))
    if origin and scores["loss"] > before and not run.dry:
        checkpointer.warn(
            f"The validation loss rose from {before:.4f} to {scores['loss']:.4f}. Train for more "
            "steps, or with lower rates (train.lr, train.muon_lr). The earlier run is unchanged."
        )

    def publish() -> Result:
        fields = scores | provenance(run, config, device) | {"seconds": seconds}
        save_curves(draft := run.publishing(config, log), log)
        result = save_trained(draft, model, data, context.common, fields)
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
    how = "finetune" if run.config().task_kind.finetunes else "train --from"
    show_note(
        f"This starts from scratch. It takes the blocks and the settings of {run.folder}, but not "
        f"its weights or its vocabulary. To go on from the weights, use "
        f"'parsearch {how} {run.folder}'."
    )
