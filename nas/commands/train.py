"""The train command."""

from pathlib import Path

from ...evaluate.runtime.progress import show_note
from ..config.loading import ConfigSource, Overrides
from ..runs.designs import Given, resolve
from ..runs.manifest import config_to_resume
from ..runs.new_run import new_run
from ..runs.run import Result, Run
from .common import join_world, open_corpus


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
    [found] = given.architectures
    for earlier in given.runs:
        if earlier.result["kind"] != "search":
            _say_from_scratch(earlier)
    with new_run("train", out, overwrite, resume, join_world(), given.inputs("train")) as run:
        settings, corpus, data = open_corpus(given.first_config, ["train", "valid"], run.world)
        if finished := run.identify(settings, data, architecture=str(found)):
            return finished
        from ..jobs import train as job

        return job.train(run, found, settings, corpus, data, has_width=bool(given.widths[0]))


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
