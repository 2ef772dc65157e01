"""The finetune command, and the examples on which its runs are scored."""

from pathlib import Path

from ...evaluate.tasks.examples import Dataset
from ...search_spaces import InputError
from ..config.loading import ConfigSource, Overrides, flatten, load_config
from ..config.schema import Config
from ..runs.finetune_config import FinetuneSetup, kept_blocks
from ..runs.manifest import config_to_resume
from ..runs.new_run import new_run
from ..runs.run import TRAINED, Result, Run, run_config
from .common import join_world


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
        if opened.result["kind"] == "search":
            searched = run_config(run)
            if searched.pretrained is None:
                raise InputError(
                    f"{run} has no weights to tune. First run 'parsearch train {run}'."
                )
            config, search = config or searched, opened
            origin = {"pretrained": searched.pretrained, "finetune.keep": kept_blocks(opened)}
    setup = FinetuneSetup.open(config, origin | flatten(overrides or {}))
    settings, pretrained = setup.config, setup.pretrained
    if search:
        pretrained.require_same(search)
    if out is not None and Path(out).resolve() in (Path(pretrained.name), Path(run).resolve()):
        raise InputError(f"{out} is the folder that it starts from. Choose another --out.")
    kept = pretrained.kept(settings.finetune.keep or str(setup.architecture))
    settings.require_fit(kept.values())
    dataset = settings.example_reader().dataset()
    with new_run("finetune", out, overwrite, resume, join_world()) as new:
        from ..jobs import finetune as job

        return job.finetune(new, setup, dataset, kept)


def scored_examples(run: Run, config: Config, given: Overrides, split: str | None) -> Dataset:
    """One split of a fine-tuned model's own or other data."""
    keys = flatten(given or {})
    if other := "data.source" in keys:
        own = dict.fromkeys(["finetune.valid", "finetune.max_scored"])
        config = load_config(config, own | keys)
    reader = config.example_reader()
    other &= reader.source.name != run.result["data"]["source"]
    return reader.split(
        split or ("all" if other and "valid" not in reader.source.files else "valid")
    )
