"""The `search` command, in the order in which it runs.

1. Check that the supernets fit in memory.
2. Price the blocks. At each model width, the prices and the budget give a space of allowed paths.
3. For each seed, train a supernet of each width (searcher.py), and choose among their best paths
   by successive halving, which the settings and reports call the race (racing.py).
4. Time the winner beside the baseline, and write the run.
"""

import time
from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import torch

from ...evaluate.data import Corpus
from ...evaluate.measure.memory import model_footprint
from ...evaluate.measure.runtimes import Runtime
from ...evaluate.measure.speed import noise_once
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.files import atomic
from ...evaluate.runtime.world import World
from ...evaluate.tasks.base import Task
from ...evaluate.tasks.examples import Dataset
from ...search_spaces import Architecture, InputError
from ...supernet import Supernet
from ...supernet.weights import write_network
from ..config.loading import load_config
from ..config.schema import Config
from ..config.search import Limit
from ..costs.budgets import budget_limit, search_spaces
from ..costs.pricing import make_table, read_table, table_warnings
from ..costs.space import Space
from ..costs.table import CostTable
from ..reporting import verdict
from ..reporting.report import write_search
from ..reporting.tables import headline, with_width
from ..runs.designs import Design
from ..runs.finetune_config import FinetuneSetup
from ..runs.new_run import NewRun
from ..runs.pretrained import PretrainedEncoder
from ..runs.run import Result
from ..trials.trial import TrialContext, split_text
from .common import open_checkpointer, provenance, require_memory, save_choice, text_task
from .finetune import prepare
from .inspect import time_designs
from .racing import Race
from .searcher import Searcher, search_footprint

Spaces = Mapping[int, Mapping[Limit, Space]]  # by model width, then by budget


class _Outcome(NamedTuple):
    """What the search with one seed leaves. The log and the supernet are of the winner's width."""

    result: Result
    metrics: list[Result]
    supernet: Supernet


def search_text(
    run: NewRun,
    config: Config,
    corpus: Corpus,
    data: Result,
    seeds: int,
    costs: str | Path | None,
    notes: Sequence[str],
) -> Result:
    """Search from scratch, on a corpus."""
    task = text_task(config, corpus.tokenizer)
    text = corpus.tokens("train")
    warnings = task.doubts(text, config.train)
    return _search(run, config, task, text, data, seeds, costs, None, warnings, notes)


def search_downstream(
    run: NewRun, setup: FinetuneSetup, dataset: Dataset, seeds: int, costs: str | Path | None
) -> Result:
    """Search for the blocks of a pretrained encoder to keep, on a downstream task."""
    config, task, rows, pretrained, head = prepare(setup, dataset)
    data = dataset.describe()
    if finished := run.identify(config, data, seeds=seeds, weights=pretrained.fingerprint):
        return finished
    if len(rows) < 2:
        raise InputError("A search needs two training examples at least.")
    return _search(run, config, task, rows, data, seeds, costs, pretrained, head.warnings)


def _search(
    run: NewRun,
    config: Config,
    task: Task,
    text: Any,
    data: Result,
    seeds: int,
    costs: str | Path | None,
    pretrained: PretrainedEncoder | None = None,
    warnings: Sequence[str] = (),
    notes: Sequence[str] = (),
) -> Result:
    started = time.perf_counter()
    device = pick_device(config.device)

    _check_fit(config, task, text, device, run.world)
    given = None if costs is None else read_table(Path(costs), config, task.vocabulary)
    checkpointer = open_checkpointer(run, config, device, only_times=True)
    context = TrialContext(config, {"train": text}, task, device, checkpointer)

    table = _price_blocks(context, given, costs)
    spaces = search_spaces(table, config.search, config.widths)
    chosen, by_seed = _search_each_seed(context, spaces, seeds, pretrained)

    def publish() -> Result:
        runtime, absent = _runtime_here(config)
        result = chosen.result | _against_baseline(chosen.result, context, table, runtime)
        result["data"] = data
        if seeds > 1:
            result["agreement"] = verdict.agreement(by_seed)
        origin = provenance(run, config, device) | {"hardware": runtime.hardware()}
        space = spaces[chosen.result["d_model"]][config.search.budget]
        result["string"] = headline(result)
        result["verdict"] = verdict.verdict(result)
        result["notes"] = [*notes, *verdict.left_out(result, config)]
        found = [
            *verdict.warnings(result, space, table.hardware == origin["hardware"]),
            *table_warnings(table, origin["hardware"]),
            *absent,
            *warnings,
            *checkpointer.warnings,
        ]
        result["warnings"] = noise_once(found)
        _save(run, result, config, chosen, table)
        return run.finish(result | {"seconds": time.perf_counter() - started} | origin)

    return run.world.on_rank0(publish)


def _check_fit(config: Config, task: Task, text: Any, device: torch.device, world: World) -> None:
    """Refuse too small a corpus, or too large a model, before anything is timed or trained."""
    split_text(task, text, config, config.seed)
    vocabulary, settings = task.vocabulary, config.search
    *narrower, widest = map(config.at_width, config.widths)
    footprint = search_footprint(widest, vocabulary, world.size)
    # The other supernets wait without gradients and optimizer states, two thirds or more of that.
    waiting = sum(search_footprint(each, vocabulary, 1).weights for each in narrower) // 3
    footprint = replace(footprint, weights=footprint.weights + waiting)
    require_memory(footprint, "The supernet", device, world)
    if settings.method == "race" and settings.race.first_round:
        entrant = model_footprint(settings.baseline, widest.model, vocabulary, config.train, 1)
        require_memory(entrant, "An entrant of the race", device, world)


def _price_blocks(
    context: TrialContext, given: CostTable | None, given_path: str | Path | None
) -> CostTable:
    """The given cost table or a new one. A resumed run keeps the table that it began with."""
    checkpointer = context.checkpointer

    def compute() -> Result:
        table = given or make_table(context.config, context.vocabulary, context.device)
        return table.model_dump(mode="json")

    stored = checkpointer.once("setup-costs", lambda: checkpointer.world.on_rank0(compute))
    table = CostTable.model_validate(stored)
    if given and given != table:
        raise InputError(
            f"Cannot resume {checkpointer.folder}: it began with another cost table than "
            f"{given_path}."
        )
    return table


def _search_each_seed(
    context: TrialContext, spaces: Spaces, seeds: int, pretrained: PretrainedEncoder | None
) -> tuple[_Outcome, list[Result]]:
    """The outcome of the first seed to find the commonest model, and each seed's result."""
    results = []
    outcomes: dict[str, _Outcome] = {}  # by architecture and width
    for seed in range(context.config.seed, context.config.seed + seeds):
        searchers = build_searchers(context, spaces, seed, pretrained)
        found = search_seed(searchers)
        results.append(found)
        [own] = [each for each in searchers if each.width == found["d_model"]]
        outcomes.setdefault(with_width(found), _Outcome(found, own.metrics, own.supernet.cpu()))
        del searchers, own  # Free their memory before the next supernets are built.
    [(commonest, _)] = Counter(map(with_width, results)).most_common(1)
    return outcomes[commonest], results


def build_searchers(
    context: TrialContext, spaces: Spaces, seed: int, pretrained: PretrainedEncoder | None = None
) -> list[Searcher]:
    steps = {"steps": supernet_steps(context.config, spaces)}
    settings = context.config.search.model_copy(update=steps)
    config = context.config.model_copy(update={"search": settings})
    return [
        Searcher(replace(context, config=config.at_width(width)), own, seed, pretrained)
        for width, own in spaces.items()
    ]


def supernet_steps(config: Config, spaces: Spaces) -> int:
    """A step costs as much as the budget allows, so a looser one gets fewer in the same time."""
    settings, steps = config.search, config.supernet_recipe.steps
    if settings.steps:
        return steps
    lowest = min(
        1 if space.limit is None else min(1, space.limit / space.table.whole(settings.baseline))
        for own in spaces.values()
        for space in own.values()
    )
    # In tenths, so that a budget in milliseconds hardly moves them with the noise of the table.
    share = round(settings.steps_budget / max(lowest, settings.steps_budget), 1)
    return max(2, round(share * steps))


def search_seed(searchers: Sequence[Searcher]) -> Result:
    """Train one seed's supernets, and race their proposals within each budget."""
    settings, seed = searchers[0].config.search, searchers[0].seed
    started = time.perf_counter()
    proposals = {searcher.width: searcher.train_supernet() for searcher in searchers}
    trained = time.perf_counter()
    front = []
    for k, budget in enumerate(settings.all_budgets):
        race = Race(searchers, budget, f"race-{seed}-budget-{k}" if k else f"race-{seed}")
        own = {width: proposals[width][budget] for width in race.spaces}
        standings = race.run(own)
        front.append({"budget": budget} | race.describe_race(standings))
        if not k:
            result = race.describe(own, standings)
    times = {"supernet": trained - started, "race": time.perf_counter() - trained}
    return result | ({"front": front} if settings.budgets else {}) | {"times": times}


def _runtime_here(config: Config) -> tuple[Runtime, list[str]]:
    """The search's runtime, unless only the machine that made the cost table has it."""
    try:
        config.timer().require()
    except InputError as error:
        usual = load_config(config, {"runtime": "torch", "eval.precision": "float32"})
        return usual.timer(), [f"The result was timed in PyTorch instead. {error}"]
    return config.timer(), []


def _against_baseline(
    found: Result, context: TrialContext, table: CostTable, runtime: Runtime
) -> Result:
    """Time the winners beside the baseline, and record what the search was asked for."""
    config, settings = context.config, context.config.search
    winners = found.get("front", [found])
    model = config.model.model_copy(update={"vocabulary": context.vocabulary})
    designs = [
        Design(Architecture(w["architecture"]), model.at_width(w["d_model"])) for w in winners
    ]
    *timings, baseline = time_designs([*designs, Design(settings.baseline, model)], config, runtime)
    result = {
        "task": config.task,
        "method": settings.method,
        "baseline": str(settings.baseline),
        "baseline_d_model": model.d_model,
        "budget": settings.budget,
        "cache_budget": settings.cache_budget,
        "metric": table.metric,
        "runtime": config.runtime,
        "table_check": table.at_width(found["d_model"]).check,
        "timing": timings[0].beside(baseline),
        "undecided": verdict.undecided_slots(found["probabilities"]),
    }
    if settings.source_slots:
        result["encoder_slots"] = settings.source_slots
    if "front" in found:
        result["front"] = sorted(
            (w | {"timing": t.beside(baseline)} for w, t in zip(winners, timings, strict=True)),
            key=lambda point: budget_limit(table, settings.with_budget(point["budget"])) or 0,
        )
    return result


def _save(run: NewRun, result: Result, config: Config, chosen: _Outcome, table: CostTable) -> None:
    draft = run.publishing(config, chosen.metrics)
    save_choice(draft, result, table)
    supernet = chosen.supernet
    with atomic(draft / "checkpoint" / "supernet.safetensors") as temporary:
        nested = {"nested": "true"} if config.search.nested else {}
        write_network(
            supernet, temporary, blocks=config.search.blocks, sharing=supernet.sharing, **nested
        )
    write_search(draft, result, config, chosen.metrics, table.at_width(result["d_model"]))
