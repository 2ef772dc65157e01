"""The search command."""

from pathlib import Path

from ...evaluate.tasks.registry import finetuning_tasks
from ...search_spaces.errors import InputError
from ..config.loading import ConfigSource, Overrides, flatten, load_config, read_settings
from ..config.schema import Config
from ..runs.designs import Design
from ..runs.finetune_config import FinetuneSetup
from ..runs.manifest import config_to_resume
from ..runs.new_run import new_run
from ..runs.run import Result
from .common import for_runtime, join_world, open_corpus, require_loadable, require_seeds

_MOST_STEPS = 10_000_000  # of a search, whose schedule is held in memory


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
    searches for the blocks of that model to keep. With `search.budgets`, the result has a `front`,
    and recommends for `search.budget`, or else for the last of them.
    """
    require_seeds(seeds)
    config = config_to_resume(config, out, resume)
    asked = read_settings(config) | flatten(overrides or {})
    if asked.get("search.budgets") and asked.get("search.budget") is None:
        front = load_config(None, {"search.budgets": asked["search.budgets"]}).search.budgets
        overrides = flatten(overrides or {}) | {"search.budget": front[-1] if front else None}
    if asked.get("pretrained") or asked.get("task") in finetuning_tasks():
        setup = FinetuneSetup.open(config, overrides)
        settings = setup.config
        if settings.search.method == "race" and settings.search.budget is None:
            raise InputError("Say how much of the pretrained model may stay, as in --budget 0.7.")
        if settings.finetune.keep is not None:
            raise InputError("The search chooses the blocks to keep: leave finetune.keep out.")
        _check_work(settings, costs)
        require_loadable([Design(settings.search.baseline, settings.model)], settings)
        dataset = settings.example_reader().dataset()
        with new_run("search", out, overwrite, resume, join_world()) as run:
            from ..jobs import search as job

            return job.search_downstream(run, setup, dataset, seeds, costs)
    settings = load_config(config, overrides)
    settings.require_search()
    settings, notes = for_runtime(settings)
    _check_work(settings, costs)
    fills = settings.search.method == "race" or settings.search.par.within_budget
    if fills and settings.search.budget is None:
        # These methods fill their budget, so by default they get no more than the baseline costs.
        settings = load_config(settings, {"search.budget": 1})
    with new_run("search", out, overwrite, resume, join_world()) as run:
        settings, corpus, data = open_corpus(settings, ["train"], run.world)
        settings.timer().require_tokenizer(corpus.tokenizer)
        if finished := run.identify(settings, data, seeds=seeds):
            return finished
        from ..jobs import search as job

        return job.search_text(run, settings, corpus, data, seeds, costs, notes)


def _check_work(settings: Config, costs: str | Path | None) -> None:
    if settings.supernet_recipe.steps > _MOST_STEPS:
        raise InputError(f"A search takes {_MOST_STEPS:,} steps at most. Lower search.steps.")
    if costs is None:  # A table from the target device needs no runtime here.
        settings.timer().require()
