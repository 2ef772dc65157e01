"""The search command, in the order in which it runs.

1. Check the settings, read the data, and check that the supernets fit in memory.
2. Price the blocks. At each model width, the prices and the budget give a space of allowed paths.
3. For each seed, choose a width, train its supernet (methods/searcher.py), and choose among its
   best paths and the rule-made ones by successive halving, which the settings and reports call the
   race (methods/racing.py).
4. Time the winner beside the baseline, and write the run, with the winner's model if it is trained.
"""

import time
from collections import Counter
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np

from ...evaluate.measure.latency import noise_once
from ...evaluate.measure.memory import model_footprint
from ...evaluate.measure.runtimes import Runtime
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.files import atomic, write_lines
from ...evaluate.runtime.progress import Bar, Stage, expect
from ...evaluate.runtime.world import World
from ...evaluate.tasks.registry import finetuning_tasks
from ...evaluate.training.checkpointer import DivergedError
from ...search_spaces import Architecture, InputError
from ...supernet import Supernet
from ...supernet.weights import write_network
from ..config.loading import (
    ConfigSource,
    Overrides,
    flatten,
    load_config,
    read_settings,
    save_config,
)
from ..config.schema import Config
from ..config.search import TIMED
from ..costs.budgets import budget_limit, search_spaces
from ..costs.pricing import make_table, read_table, table_warnings
from ..costs.table import CostTable
from ..methods.racing import expected_stages, search_seed
from ..methods.searcher import Spaces, build_searchers, search_footprint
from ..models.trained import require_inference_memory
from ..reporting import verdict
from ..reporting.evidence import led_by
from ..reporting.report import write_search
from ..reporting.tables import with_width
from ..runs.designs import Design
from ..runs.finetune_config import FinetuneSetup
from ..runs.manifest import config_to_resume
from ..runs.new_run import NewRun, new_run, write_result
from ..runs.pretrained import PretrainedEncoder
from ..runs.results import SearchResult
from ..runs.run import WINNER, Result
from ..trials.trial import Rung, TrialContext, split_text
from .common import (
    begin,
    for_runtime,
    join_world,
    provenance,
    require_loadable,
    require_seeds,
    save_choice,
)
from .train import save_trained
from .training_data import TrainingData, open_corpus, open_examples

_PROBES = 25  # about so many networks are timed at each width, beside one for each block
_MOST_STEPS = 10_000_000  # of a search, whose schedule is held in memory


class _Outcome(NamedTuple):
    """What the search with one seed leaves. The log and the supernet are of the winner's width."""

    fields: Result
    log: list[Result]
    supernet: Supernet
    last_trial: Rung | None  # which has finished the winner's training


def search(
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    seeds: int = 1,
    costs: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    dry_run: bool = False,
) -> Result:
    """Search for an architecture, and write a run folder.

    `costs` is a saved cost table, or a run that has one. With several `seeds`, the run is that of
    the first seed to find the commonest result. With `pretrained` and a downstream `task`, it
    searches for the blocks of that model to keep. With `search.budgets`, the result has a `front`,
    and recommends for `search.budget`, or else for the last of them. With `search.finish`, its
    `model` is the folder of the trained winner. With `dry_run`, the result is a plan of the work.
    """
    require_seeds(seeds)
    settings, setup, notes = _settings(config_to_resume(config, out, resume), overrides)
    if settings.supernet_recipe.steps > _MOST_STEPS:
        raise InputError(f"A search takes {_MOST_STEPS:,} steps at most. Lower search.steps.")
    if costs is None:  # A table from the target device needs no runtime here.
        settings.timer().require()
    with new_run("search", out, overwrite, resume, join_world(), dry_run=dry_run) as run:
        if setup:
            data = open_examples(setup, ["train"])
            if len(data.texts["train"]) < 2:
                raise InputError("A search needs two training examples at least.")
        else:
            splits = ["train", "valid"] if settings.search.finish else ["train"]
            data = open_corpus(settings, splits, run.world)
            settings.timer().require_tokenizer(data.tokenizer)
        finished = run.identify(data.config, data.summary, seeds=seeds, **data.identity)
        result = finished or _search(run, data, seeds, costs, notes)
        return result | ({"model": str(run.folder / WINNER)} if "model" in result else {})


def _settings(
    source: ConfigSource, overrides: Overrides
) -> tuple[Config, FinetuneSetup | None, list[str]]:
    """The config; the pretrained encoder, if the search is within one; and notes."""
    changes = flatten(overrides or {})
    asked = read_settings(source) | changes
    if asked.get("search.budgets") and asked.get("search.budget") is None:
        front = load_config(None, {"search.budgets": asked["search.budgets"]}).search.budgets
        changes["search.budget"] = front[-1] if front else None
    if asked.get("pretrained") or asked.get("task") in finetuning_tasks():
        setup = FinetuneSetup.open(source, changes)
        config = setup.config
        if config.search.method == "race" and config.search.budget is None:
            raise InputError("Say how much of the pretrained model may stay, as in --budget 0.7.")
        if config.finetune.keep is not None:
            raise InputError("The search chooses the blocks to keep: leave finetune.keep out.")
        if config.search.finish:
            raise InputError("'parsearch finetune' trains the winner: leave search.finish out.")
        require_loadable([Design(config.search.baseline, config.model)], config)
        return config, setup, []
    config = load_config(source, changes)
    config.require_search()
    config, notes = for_runtime(config)
    fills_budget = config.search.method == "race" or config.search.par.within_budget
    if fills_budget and config.search.budget is None:
        # Whoever limits the cache has said what to save.
        budget = config.search.default_budget if config.search.cache_budget is None else 1
        config = load_config(config, {"search.budget": budget})
    return config, None, notes


def _search(
    run: NewRun, data: TrainingData, seeds: int, costs: str | Path | None, notes: list[str]
) -> Result:
    started, config, device = time.perf_counter(), data.config, pick_device(data.config.device)
    _require_fit(data, run.world)
    given = None if costs is None else read_table(Path(costs), config, data.task.vocabulary)
    checkpointer = begin(run, config, device, only_times=True)
    context = TrialContext(config, data.texts, data.task, device, checkpointer)

    tables = len(config.widths) * (config.search.cost in TIMED and not given)
    probes = (len(config.search.candidates) + _PROBES) / len(config.widths)
    pricing = [Stage("latency table", data.timing_steps(probes))] * tables
    expect([*pricing, *expected_stages(config) * seeds, Stage("timing", data.timing_steps(2))])

    def price() -> Result:
        return (given or make_table(config, context.vocabulary, device)).model_dump(mode="json")

    # A resumed run keeps the table that it began with.
    stored = checkpointer.once("setup-costs", lambda: run.world.on_rank0(price))
    table = CostTable.model_validate(stored)
    if given and given != table:
        raise InputError(
            f"Cannot resume {run.folder}: it began with another cost table than {costs}."
        )
    spaces = search_spaces(table, config.search, config.widths)
    chosen, by_seed = _search_each_seed(context, spaces, seeds, data.pretrained)

    def publish() -> Result:
        runtime, absent = _runtime_here(config)
        fields = chosen.fields | _against_baseline(chosen.fields, context, table, runtime)
        fields |= provenance(run, config, device, runtime) | {"data": data.summary}
        if seeds > 1:
            fields["agreement"] = verdict.agreement(by_seed, bool(config.search.widths))
            mean = np.mean([each["heatmap"] for each in by_seed], 0)
            fields["heatmap"] = led_by(mean, fields["path"]).tolist()
        draft = run.publishing(config, chosen.log)
        if chosen.last_trial:
            fields |= _save_winner(draft / WINNER, chosen, run, data, context)
        result, width, hardware = SearchResult(**fields), fields["d_model"], fields["hardware"]
        result.verdict = verdict.verdict(result)
        result.notes = notes + verdict.left_out(result, sorted({*config.widths} - {*spaces}))
        space = spaces[width][config.search.budget]
        warnings = verdict.warnings(result, space, table.hardware == hardware)
        warnings += table_warnings(table, hardware) + absent + data.warnings + checkpointer.warnings
        result.warnings = noise_once(warnings)

        save_choice(draft, result, table)
        metadata = {"blocks": config.search.blocks, "sharing": chosen.supernet.sharing}
        metadata |= {"nested": "true"} if config.search.nested else {}
        with atomic(draft / "checkpoint" / "supernet.safetensors") as temporary:
            write_network(chosen.supernet, temporary, **metadata)
        write_search(draft, result, config, chosen.log, table.at_width(width))
        last = {"string": result.headline, "seconds": time.perf_counter() - started}
        return run.finish(result.model_copy(update=last))

    return run.world.on_rank0(publish)


def _save_winner(
    folder: Path, chosen: _Outcome, run: NewRun, data: TrainingData, context: TrialContext
) -> Result:
    """Write the trained winner as a run of `train`. Returns the search's fields on it."""
    assert chosen.last_trial
    trial, fields = chosen.last_trial, chosen.fields
    start = chosen.supernet.extract(fields["path"])
    try:
        training = trial.train(start, context.on_one_rank(), Bar("", None))
    except DivergedError as error:
        context.checkpointer.warn(f"The winner's model is not saved. {error}")
        return {}
    config = data.config.at_width(fields["d_model"])
    scores = context.checkpointer.recall(trial.name) or context.validate(training.model.eval())
    scores |= {"task": config.task, "precision": config.eval.precision, "seconds": training.seconds}
    if config.search.widths:
        scores["d_model"] = fields["d_model"]
    scores |= provenance(run, config, context.device)
    result = save_trained(folder, training.model, data, context.common, scores)
    save_config(config, folder / "config.yaml")
    write_lines(folder / "metrics.jsonl", training.metrics)
    write_result(folder, "train", result)
    return {"model": WINNER, "loss": scores["loss"]}


def _require_fit(data: TrainingData, world: World) -> None:
    """Refuse too small a corpus, or too large a model, before anything is timed or trained."""
    config, vocabulary = data.config, data.task.vocabulary
    split_text(data.task, data.texts["train"], config, config.seed)
    device, settings = pick_device(config.device), config.search
    *narrower, widest = map(config.at_width, config.widths)
    footprint = search_footprint(widest, vocabulary, world.size)
    # The other supernets wait without gradients and optimizer states, two thirds or more of that.
    waiting = sum(search_footprint(each, vocabulary, 1).weights for each in narrower) // 3
    footprint = replace(footprint, weights=footprint.weights + waiting)
    footprint.require(device, "The supernet", world.sharing_memory(device))
    if settings.finish:
        require_inference_memory(settings.baseline, widest, config.eval_lengths, "Scoring")
    if settings.method == "race" and settings.race.first_round:
        entrant = model_footprint(settings.baseline, widest.model, vocabulary, config.train, 1)
        entrant.require(device, "An entrant of the race", world.sharing_memory(device))


def _search_each_seed(
    context: TrialContext, spaces: Spaces, seeds: int, pretrained: PretrainedEncoder | None
) -> tuple[_Outcome, list[Result]]:
    """The outcome of the first seed to find the commonest model, and each seed's fields."""
    by_seed = []
    outcomes: dict[str, _Outcome] = {}  # by architecture and width
    for seed in range(context.config.seed, context.config.seed + seeds):
        searchers = build_searchers(context, spaces, seed, pretrained)
        fields, last_trial = search_seed(searchers)
        by_seed.append(fields)
        [winner] = [searcher for searcher in searchers if searcher.width == fields["d_model"]]
        outcome = _Outcome(fields, winner.metrics, winner.supernet.cpu(), last_trial)
        outcomes.setdefault(with_width(fields), outcome)
        del searchers, winner, outcome  # Free their memory before the next supernets are built.
    [(commonest, _)] = Counter(map(with_width, by_seed)).most_common(1)
    return outcomes[commonest], by_seed


def _runtime_here(config: Config) -> tuple[Runtime, list[str]]:
    """The search's runtime, unless only the machine that made the cost table has it."""
    try:
        config.timer().require()
    except InputError as error:
        in_torch = load_config(config, {"runtime": "torch", "eval.precision": "float32"})
        return in_torch.timer(), [f"The result was timed in PyTorch instead. {error}"]
    return config.timer(), []


def _against_baseline(
    chosen: Result, context: TrialContext, table: CostTable, runtime: Runtime
) -> Result:
    """Time the winners beside the baseline, and record what the search was asked for."""
    config, settings, vocabulary = context.config, context.config.search, context.vocabulary
    winners = chosen["front"] if settings.budgets else [chosen]
    networks = [
        runtime.build(
            Architecture(w["architecture"]), config.model.at_width(w["d_model"]), vocabulary
        )
        for w in winners
    ]
    networks.append(runtime.build(settings.baseline, config.model, vocabulary))
    *timings, baseline = runtime.time_with_bar(networks, config.workload, config.profile.repeats)
    fields: Result = {
        "task": config.task,
        "method": settings.method,
        "baseline": str(settings.baseline),
        "baseline_d_model": config.model.d_model,
        "budget": settings.budget,
        "cache_budget": settings.cache_budget,
        "metric": table.metric,
        "runtime": config.runtime,
        "table_check": table.at_width(chosen["d_model"]).check,
        "timing": timings[0].with_baseline(baseline),
        "undecided": verdict.undecided_slots(chosen["probabilities"]),
    }
    if settings.source_slots:
        fields["encoder_slots"] = settings.source_slots
    if settings.budgets:
        fields["front"] = sorted(
            (
                w | {"timing": t.with_baseline(baseline)}
                for w, t in zip(winners, timings, strict=True)
            ),
            key=lambda point: budget_limit(table, settings.with_budget(point["budget"])) or 0,
        )
    return fields
