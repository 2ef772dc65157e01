"""The finetune command."""

from pathlib import Path

from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar
from ...evaluate.streams import Inference
from ...evaluate.tasks.registry import save_task
from ...search_spaces import Architecture, InputError
from ...search_spaces.architecture import BlockSpec
from ..config.loading import ConfigSource, Overrides, flatten
from ..models.trained import save_model
from ..reporting.predictions import write_predictions
from ..runs.designs import Design
from ..runs.finetune_config import FinetuneSetup, kept_blocks
from ..runs.manifest import config_to_resume
from ..runs.new_run import NewRun, new_run
from ..runs.results import FinetuneResult
from ..runs.run import TRAINED, Result, Run
from ..trials.finetuning import FinetuningContext
from .common import begin, join_world, provenance, save_curves
from .training_data import TrainingData, open_examples


def finetune(
    run: str | Path,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> Result:
    """Fine-tune an encoder's run, or a Hugging Face BERT, on `data.source` for `task`.

    After a search on a downstream task, it fine-tunes the blocks that the search has kept.
    """
    config = config_to_resume(config, out, resume)
    origin, search = {"pretrained": str(run)}, None
    if Path(run, "result.json").is_file():
        opened = Run.open(run, "search", *TRAINED, "prune")
        search = opened if opened.kind == "search" else None
    if search:
        searched = search.whole_config()
        if searched.pretrained is None:
            raise InputError(f"{run} has no weights to tune. First run 'parsearch train {run}'.")
        config = config or searched
        origin = {"pretrained": searched.pretrained, "finetune.keep": kept_blocks(search)}
    setup = FinetuneSetup.open(config, origin | flatten(overrides or {}))
    pretrained = setup.pretrained
    if search:
        pretrained.require_same(search)
    if out is not None and Path(out).resolve() in (Path(pretrained.name), Path(run).resolve()):
        raise InputError(f"{out} is the folder that it starts from. Choose another --out.")
    kept = pretrained.kept(setup.config.finetune.keep or str(setup.architecture))
    setup.config.require_fit(kept.values())
    with new_run("finetune", out, overwrite, resume, join_world()) as new:
        data = open_examples(setup, ["train", "valid"])
        finished = new.identify(data.config, data.summary, **data.identity)
        return finished or _finetune(new, kept, data)


def _finetune(run: NewRun, kept: dict[int, BlockSpec], data: TrainingData) -> Result:
    config, task, device = data.config, data.task, pick_device(data.config.device)
    data.require_memory(
        Design(Architecture(kept.values()), config.model), run.world, run.world.size
    )
    context = data.context(begin(run, config, device))
    assert isinstance(context, FinetuningContext)
    training = context.start(kept, config.seed)
    with Bar("finetune", config.train.steps) as bar:
        context.checkpointer.run_loop("train", training, bar)
    model, log, seconds = training.model, training.metrics, training.seconds
    del training  # Its optimizer is twice the size of the model.

    def publish() -> Result:
        prepared = Inference.of(config.eval).prepare(model)
        answers = task.predict(prepared, data.scored, data.texts["valid"], config.eval.batch_size)
        draft = run.publishing(config, log)
        save_model(draft, model, data.tokenizer)
        save_task(task, draft)
        save_curves(draft, log)
        for name in task.prediction_files(data.scored):
            write_predictions(draft / name, answers)
        result = FinetuneResult(
            architecture=str(model.architecture),
            data=data.summary,
            warnings=data.warnings + context.checkpointer.warnings,
            **task.report(data.scored, answers),
            task=config.task,
            pretrained=context.pretrained.name,
            head=data.head,
            split="valid",
            steps=config.train.steps,
            seconds=seconds,
            parameters=sum(weight.numel() for weight in model.parameters()),
            **provenance(run, config, device),
        )
        return run.finish(result)

    return run.world.on_rank0(publish)
