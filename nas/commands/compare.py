"""The compare command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...search_spaces.errors import InputError, suggest
from ..config.loading import ConfigSource, Overrides
from ..config.schema import Config
from ..costs.budgets import RIVALS
from ..runs.designs import Given, as_list, resolve
from ..runs.manifest import Manifest, config_to_resume
from ..runs.new_run import new_run
from ..runs.run import Result
from . import pruned
from .common import for_runtime, join_world, open_corpus, require_loadable, require_seeds

_MOST_TRAININGS = 10_000  # of a comparison


def compare(
    architectures: Sequence[Given] | Given,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    seeds: int = 3,
    add: Sequence[str] = (),
    random: int = 0,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> Result:
    """Train and time architectures with one recipe, and compare each with the first.

    Unless `config` is given, each run folder keeps its own model settings.
    `add` names rivals: "full", "shallower", "sandwich", "par", "plain", "all", or for a translator
    "deep-encoder". They and the `random` strings keep within `search.budget`, or without one within
    the first architecture's cost. "plain" is the deepest `(sf)xN` of each of `search.widths`; "all"
    has it if there are any.
    Pruned runs are scored as they are, and their one rival is "full", the original.
    """
    require_seeds(seeds)
    if random < 0:
        raise InputError("The number of random strings cannot be negative.")
    if unknown := set(add) - {*RIVALS, "all"}:
        wrong = min(unknown)
        raise InputError(f"There is no rival '{wrong}'. {suggest(wrong, [*RIVALS, 'all'])}")
    if pruned.any_pruned(architectures := as_list(architectures)):
        return pruned.compare(architectures, config, overrides, add, random, out, overwrite, resume)
    resumed = config_to_resume(config, out, resume)
    own_models = config is None
    if out is not None and resumed is not config:
        own_models = "models" in Manifest.read(Path(out)).arguments
    given = resolve(architectures, resumed, overrides, own_models)
    require_loadable(given.designs, given.config)
    given = replace(given, config=for_runtime(given.config)[0])
    given.config.timer().require()
    usual = _usual_rivals(given.config, add)
    rivals = [name for name in RIVALS if name in add or ("all" in add and name in usual)]
    if (trainings := seeds * (len(given.designs) + len(rivals) + random)) > _MOST_TRAININGS:
        raise InputError(
            f"That makes {trainings:,} trainings, and the limit is {_MOST_TRAININGS:,}. Lower "
            "--seeds or --random."
        )
    with new_run("compare", out, overwrite, resume, join_world(), given.inputs("compare")) as run:
        settings, corpus, data = open_corpus(given.config, ["train", "valid"], run.world)
        given = given.on_vocabulary(settings.model.vocabulary)
        asked: Result = {"architectures": list(map(str, given.architectures))}
        if own_models and any(differences := given.differences()):
            asked["models"] = differences
        if any(given.widths):
            asked["widths"] = given.widths
        finished = run.identify(settings, data, seeds=seeds, add=rivals, random=random, **asked)
        if finished:
            return finished
        from ..jobs import compare as job

        return job.compare(run, given, settings, corpus, data, seeds, rivals, random)


def _usual_rivals(config: Config, asked: Sequence[str]) -> set[str]:
    """What "all" stands for. Refuses one of `asked` that is for another kind of model."""
    others = {"sandwich", "par"} if config.model.encoder_decoder else {"deep-encoder"}
    if wrong := others.intersection(asked):
        raise InputError(f"The rival '{min(wrong)}' is not for the task {config.task}.")
    if asked and config.model.encoder_decoder:
        config.require_search()
    return set(RIVALS) - others - (set() if config.search.widths else {"plain"})
