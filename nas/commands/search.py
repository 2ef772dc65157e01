"""The commands that train: search, train and compare. All can be resumed, and run under torchrun.

With `resume`, the run in `out` goes on, or begins if there is none.
"""

from collections.abc import Sequence
from pathlib import Path

from ...evaluate.data import Corpus, load_corpus
from ...evaluate.data.tokenization.special import Marks
from ...evaluate.runtime.world import Team, join_team
from ...evaluate.tasks import DOWNSTREAM
from ...evaluate.tasks.examples import Reader
from ...search_spaces.errors import InputError, suggest
from ..config.loading import ConfigSource, Overrides, flatten, load_config, read_settings
from ..config.schema import Config
from ..costs.budgets import RIVALS
from ..runs.designs import Given, resolve
from ..runs.finetune_config import Tuning
from ..runs.manifest import Identity, config_to_resume
from ..runs.new_run import new_run
from ..runs.run import Result

_MOST_SEEDS = 1000
_MOST_STEPS = 10_000_000  # of a search, whose schedule is held in memory
_MOST_TRAININGS = 10_000  # of a comparison


def search(
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    seeds: int = 1,
    costs: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> Result:
    """Search for an architecture, and write a run folder.

    `costs` is a saved cost table, or a run that has one. With several `seeds`, the run is that of
    the first seed to find the commonest result. With `pretrained` and a downstream `task`, it
    searches for the blocks of that model to keep.
    """
    _require_seeds(seeds)
    config = config_to_resume(config, out, resume)
    asked = read_settings(config) | flatten(overrides or {})
    if asked.get("pretrained") or asked.get("task") in DOWNSTREAM:
        tuning = Tuning.open(config, overrides)
        settings = tuning.config
        if settings.search.method == "race" and settings.search.budget is None:
            raise InputError("Say how much of the pretrained model may stay, as in --budget 0.7.")
        if settings.finetune.keep is not None:
            raise InputError("The search chooses the blocks to keep: leave finetune.keep out.")
        dataset = Reader(settings.task, settings.data, settings.finetune).dataset()
        with new_run("search", out, overwrite, resume, join_team()) as run:
            from ..jobs import search as searching

            return searching.search_downstream(run, tuning, dataset, seeds, costs)
    settings = load_config(config, overrides)
    if settings.supernet_recipe.steps > _MOST_STEPS:
        raise InputError(f"A search takes {_MOST_STEPS:,} steps at most. Lower search.steps.")
    if settings.search.method == "race" and settings.search.budget is None:
        # It fills whatever it is given, and nobody searches for a dearer model unasked.
        settings = load_config(settings, {"search.budget": 1})
    with new_run("search", out, overwrite, resume, join_team()) as run:
        settings, corpus, data = open_corpus(settings, ["train"], run.team)
        if finished := run.identify(settings, data, seeds=seeds):
            return finished
        from ..jobs import search as searching

        return searching.search_text(run, settings, corpus, data, seeds, costs)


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
    [found], settings = given.architectures, given.config
    with new_run("train", out, overwrite, resume, join_team(), given.inputs("train")) as run:
        settings, corpus, data = open_corpus(settings, ["train", "valid"], run.team)
        if finished := run.identify(settings, data, architecture=str(found)):
            return finished
        from ..jobs import train as models

        return models.train(run, found, settings, corpus, data)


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
    """Train and time architectures with one recipe, and judge each against the first.

    Unless `config` is given, each run folder keeps its own model settings.
    `add` names rivals: "full", "shallower", "sandwich", "par" or "all". They and the `random`
    strings keep within `search.budget`, or without one within the first architecture's cost.
    """
    _require_seeds(seeds)
    if random < 0:
        raise InputError("The number of random strings cannot be negative.")
    if unknown := set(add) - {*RIVALS, "all"}:
        wrong = min(unknown)
        raise InputError(f"There is no rival '{wrong}'. {suggest(wrong, [*RIVALS, 'all'])}")
    rivals = [name for name in RIVALS if name in add or "all" in add]
    resumed = config_to_resume(config, out, resume)
    own_models = config is None
    if out is not None and resumed is not config:
        own_models = "models" in Identity.read(Path(out)).arguments
    given = resolve(architectures, resumed, overrides, own_models)
    if (trainings := seeds * (len(given.designs) + len(rivals) + random)) > _MOST_TRAININGS:
        raise InputError(
            f"That makes {trainings:,} trainings, and the limit is {_MOST_TRAININGS:,}. Lower "
            "--seeds or --random."
        )
    with new_run("compare", out, overwrite, resume, join_team(), given.inputs("compare")) as run:
        settings, corpus, data = open_corpus(given.config, ["train", "valid"], run.team)
        given = given.on_vocabulary(settings.model.vocabulary)
        asked: Result = {"architectures": list(map(str, given.architectures))}
        if any(differences := given.differences()):
            asked["models"] = differences
        if finished := run.identify(
            settings, data, seeds=seeds, add=rivals, random=random, **asked
        ):
            return finished
        from ..jobs import compare as comparing

        return comparing.compare(run, given, settings, corpus, data, seeds, rivals, random)


def _require_seeds(seeds: int) -> None:
    if not 1 <= seeds <= _MOST_SEEDS:
        raise InputError(f"Give at least one seed, and {_MOST_SEEDS:,} at most.")


def open_corpus(config: Config, splits: list[str], team: Team) -> tuple[Config, Corpus, Result]:
    """The config as it is saved, which finds the data from any folder and knows the vocabulary."""
    if config.task in DOWNSTREAM:
        raise InputError(
            f"The task {config.task} needs pretrained weights: use 'parsearch finetune'."
        )
    if team.size > 1:  # The first rank fills the cache for those that share it.
        team.lead(lambda: load_corpus(config.data).describe(splits))
    corpus = load_corpus(config.data)
    data = corpus.describe(splits)
    if any(marks != data["fingerprints"] for marks in team.gather(data["fingerprints"])):
        raise InputError(f"The ranks find different texts in {corpus.source}. Give all one copy.")
    found = {"data.source": corpus.source, "model.vocabulary": vocabulary_of(config, corpus)}
    return load_config(config, found), corpus, data


def vocabulary_of(config: Config, corpus: Corpus) -> int:
    return Marks.of(corpus.tokenizer).vocabulary if config.model.encoder else corpus.tokenizer.size
