"""Searches from each seed, and writes the run of the commonest result."""

import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from ...evaluate.data import Corpus
from ...evaluate.measure.memory import model_footprint
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.files import atomic
from ...evaluate.tasks.base import Task
from ...evaluate.tasks.examples import Dataset
from ...search_spaces import Architecture, InputError
from ...supernet import Supernet
from ...supernet.weights import write_network
from ..config.schema import Config
from ..costs.budgets import search_space
from ..costs.pricing import make_table, read_table, table_warnings
from ..costs.table import CostTable
from ..methods.searcher import Searcher, search_footprint
from ..reporting import verdict
from ..reporting.report import write_search
from ..runs.finetune_config import Tuning
from ..runs.new_run import NewRun
from ..runs.pretrained import Start
from ..runs.run import Result
from ..trials.trial import Shop, split_text
from .common import (
    open_workspace,
    provenance,
    require_memory,
    save_choice,
    text_task,
    time_architectures,
)
from .finetune import prepare


def search_text(
    run: NewRun, config: Config, corpus: Corpus, data: Result, seeds: int, costs: str | Path | None
) -> Result:
    task = text_task(config, corpus.tokenizer)
    return _search(run, config, task, corpus.tokens("train"), data, seeds, costs)


def search_downstream(
    run: NewRun, tuning: Tuning, dataset: Dataset, seeds: int, costs: str | Path | None
) -> Result:
    (config, task, rows, start, head), data = prepare(tuning, dataset), dataset.describe()
    if finished := run.identify(config, data, seeds=seeds, weights=start.fingerprint):
        return finished
    if len(rows) < 2:
        raise InputError("A search needs two training examples at least.")
    return _search(run, config, task, rows, data, seeds, costs, start, head.warnings)


def _search(
    run: NewRun,
    config: Config,
    task: Task,
    text: Any,
    data: Result,
    seeds: int,
    costs: str | Path | None,
    start: Start | None = None,
    warnings: Sequence[str] = (),
) -> Result:
    started, device, team = time.perf_counter(), pick_device(config.device), run.team
    vocabulary = task.vocabulary
    split_text(task, text, config, config.seed)  # Too small a corpus is refused before any timing.
    require_memory(search_footprint(config, vocabulary, team.size), "The supernet", device, team)
    if config.search.method == "race" and config.search.race.first_round:
        entrant = model_footprint(config.search.baseline, config.model, vocabulary, config.train, 1)
        require_memory(entrant, "An entrant of the race", device, team)
    given = None if costs is None else read_table(Path(costs), config, vocabulary)
    workspace = open_workspace(run, config, device)

    def price() -> Result:
        return (given or make_table(config, vocabulary, device)).model_dump(mode="json")

    table = CostTable.model_validate(workspace.once("setup-costs", lambda: team.lead(price)))
    if given and given != table:
        raise InputError(
            f"Cannot resume {run.folder}: it began with another cost table than {costs}."
        )
    space = search_space(table, config.search)
    shop = Shop(config, {"train": text}, task, device, workspace)

    results = []
    firsts: dict[str, tuple[Result, list[Result], Supernet]] = {}
    for seed in range(config.seed, config.seed + seeds):
        searcher = Searcher(shop, space, seed, start)
        results.append(found := searcher.run())
        firsts.setdefault(found["architecture"], (found, searcher.metrics, searcher.supernet.cpu()))
        del searcher
    [(commonest, _)] = Counter(found["architecture"] for found in results).most_common(1)
    found, metrics, supernet = firsts[commonest]

    def publish() -> Result:
        pair = [Architecture(commonest), config.search.baseline]
        timing, baseline = time_architectures(pair, config, vocabulary, device)
        result = found | {
            "task": config.task,
            "method": config.search.method,
            "baseline": str(config.search.baseline),
            "budget": config.search.budget,
            "cache_budget": config.search.cache_budget,
            "metric": table.metric,
            "table_check": table.check,
            "timing": timing.beside(baseline),
            "undecided": verdict.undecided_slots(found["probabilities"]),
            "data": data,
        }
        if seeds > 1:
            result["agreement"] = verdict.agreement(results)
        origin = provenance(run, config, device)
        result["verdict"] = verdict.verdict(result)
        result["warnings"] = [
            *verdict.warnings(result, space, table.hardware == origin["hardware"]),
            *table_warnings(table, origin["hardware"]),
            *warnings,
            *workspace.warnings,
        ]
        _save(run, result, config, metrics, supernet, table)
        return run.finish(result | {"seconds": time.perf_counter() - started} | origin)

    return team.lead(publish)


def _save(
    run: NewRun,
    result: Result,
    config: Config,
    metrics: list[Result],
    supernet: Supernet,
    table: CostTable,
) -> None:
    draft = run.publishing(config, metrics)
    save_choice(draft, result, table)
    with atomic(draft / "checkpoint" / "supernet.safetensors") as temporary:
        write_network(supernet, temporary, blocks=config.search.blocks, sharing=supernet.sharing)
    write_search(draft, result, config, metrics, table)
