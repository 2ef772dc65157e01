"""The train command."""

from pathlib import Path

from ..config.loading import ConfigSource, Overrides
from ..runs.designs import Given, resolve
from ..runs.manifest import config_to_resume
from ..runs.new_run import new_run
from ..runs.run import Result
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
    with new_run("train", out, overwrite, resume, join_world(), given.inputs("train")) as run:
        settings, corpus, data = open_corpus(given.first_config, ["train", "valid"], run.world)
        if finished := run.identify(settings, data, architecture=str(found)):
            return finished
        from ..jobs import train as job

        return job.train(run, found, settings, corpus, data)
