"""The compare command."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from ...evaluate.tasks.registry import finetuning_tasks
from ...search_spaces import Architecture
from ...search_spaces.errors import InputError, suggest
from ..config.loading import ConfigSource, Overrides, flatten, read_settings
from ..config.schema import Config
from ..costs.budgets import RIVALS
from ..runs.designs import Design, Given, as_list, names_a_run, resolve
from ..runs.finetune_config import FinetuneSetup, kept_blocks
from ..runs.manifest import Manifest, config_to_resume
from ..runs.new_run import new_run
from ..runs.run import TRAINED, Result, Run
from . import pruned
from .common import for_runtime, join_world, open_corpus, require_loadable, require_seeds

_MOST_TRAININGS = 10_000  # of a comparison
_SEEDS = 3


def compare(
    architectures: Sequence[Given] | Given,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    seeds: int | None = None,
    add: Sequence[str] = (),
    random: int = 0,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> Result:
    """Train and time architectures with one recipe, and compare each with the first.

    Each is trained with `seeds` seeds, by default three.
    Unless `config` is given, each run folder keeps its own model settings.
    `add` names rivals: "full", "shallower", "sandwich", "par", "plain", "all", or for a translator
    "deep-encoder". They and the `random` strings keep within `search.budget`, or without one within
    the first architecture's cost. "plain" is the deepest `(sf)xN` of each of `search.widths`; "all"
    has it if there are any.
    Pruned runs are scored as they are, and their one rival is "full", the original. On a downstream
    task, each architecture is a part of one pretrained model, and is fine-tuned.
    """
    if random < 0:
        raise InputError("The number of random strings cannot be negative.")
    if unknown := set(add) - {*RIVALS, "all"}:
        wrong = min(unknown)
        raise InputError(f"There is no rival '{wrong}'. {suggest(wrong, [*RIVALS, 'all'])}")
    if pruned.any_pruned(architectures := as_list(architectures)):
        if seeds not in (None, 1):
            raise InputError("Pruned runs are scored once, as they are: leave --seeds out.")
        return pruned.compare(architectures, config, overrides, add, random, out, overwrite, resume)
    require_seeds(seeds := _SEEDS if seeds is None else seeds)
    resumed = config_to_resume(config, out, resume)
    runs = [Run.open(str(item), "search", *TRAINED) for item in architectures if names_a_run(item)]
    tasks = dict.fromkeys(run.whole_config().task for run in runs)
    if len(tasks) > 1 and config is None and "task" not in flatten(overrides or {}):
        raise InputError(f"These are runs of {' and of '.join(tasks)}. Give runs of one task.")
    stated = resumed or next((run.whole_config() for run in runs), None)
    if (
        architectures
        and (read_settings(stated) | flatten(overrides or {})).get("task") in finetuning_tasks()
    ):
        setup, kept = _parts(architectures, stated, overrides)
        rivals = _rivals(setup.config, add, seeds, len(kept) + random)
        dataset = setup.config.example_reader().dataset()
        search = next((run for run in runs[:1] if run.result["kind"] == "search"), None)
        inputs = [run.folder / "result.json" for run in runs]
        inputs += setup.pretrained.files
        with new_run("compare", out, overwrite, resume, join_world(), inputs) as run:
            from ..jobs import compare_finetuned

            return compare_finetuned.compare(
                run, setup, dataset, kept, search, seeds, rivals, random
            )
    own_models = config is None
    if out is not None and resumed is not config:
        own_models = "models" in Manifest.read(Path(out)).arguments
    given = resolve(architectures, resumed, overrides, own_models)
    require_loadable(given.designs, given.config)
    given = replace(given, config=for_runtime(given.config)[0])
    given.config.timer().require()
    rivals = _rivals(given.config, add, seeds, len(given.designs) + random)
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


def _rivals(config: Config, asked: Sequence[str], seeds: int, others: int) -> list[str]:
    """With "all" spelled out. Refuses one for another kind of model, and too many trainings."""
    unfit = {"sandwich", "par"} if config.model.encoder_decoder else {"deep-encoder"}
    unfit |= {"plain"} if config.task_kind.finetunes else set()
    if wrong := unfit.intersection(asked):
        raise InputError(f"The rival '{min(wrong)}' is not for the task {config.task}.")
    if asked and config.model.encoder_decoder:
        config.require_search()
    usual = set(RIVALS) - unfit - (set() if config.search.widths else {"plain"})
    rivals = [name for name in RIVALS if name in asked or ("all" in asked and name in usual)]
    if (trainings := seeds * (others + len(rivals))) > _MOST_TRAININGS:
        raise InputError(
            f"That makes {trainings:,} trainings, and the limit is {_MOST_TRAININGS:,}. Lower "
            "--seeds or --random."
        )
    return rivals


def _parts(
    given: Sequence[Given], config: ConfigSource, overrides: Overrides
) -> tuple[FinetuneSetup, list[str]]:
    """The pretrained model, and for each run or string the blocks that it keeps of that."""
    kept: list[str] = []
    origin: dict[str, str] = {}
    runs = []
    for item in given:
        if not names_a_run(item):
            kept.append(str(item))
            continue
        run = Run.open(str(item), "search", *TRAINED)
        if (start := run.config().pretrained) is None:
            raise InputError(
                f"{item} is no run of 'finetune' or of 'search --from'. Name a pretrained model "
                "with --from."
            )
        if origin.setdefault("pretrained", start) != start:
            raise InputError(
                f"{item} has started from {start}, and the first run from {origin['pretrained']}. "
                "Give runs on one pretrained model."
            )
        kept.append(kept_blocks(run))
        runs.append(run)
    setup = FinetuneSetup.open(config, origin | flatten(overrides or {}) | {"finetune.keep": None})
    for run in runs:
        setup.pretrained.require_same(run)
    for blocks in map(setup.pretrained.kept, kept):
        setup.config.require_fit(blocks.values())
        require_loadable([Design(Architecture(blocks.values()), setup.config.model)], setup.config)
    setup.config.timer().require()
    return setup, kept
