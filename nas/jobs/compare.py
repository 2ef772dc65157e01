"""Trains and times several architectures: the evidence that one is better than another."""

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from itertools import product
from typing import Any

import numpy as np
import pandas as pd

from ...evaluate.data import Corpus
from ...evaluate.measure.latency import noise_warnings
from ...evaluate.measure.memory import measure_size, model_footprint
from ...evaluate.measure.speed import speed_warnings
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar
from ...search_spaces import Architecture, InputError
from ..config.schema import Config
from ..costs.budgets import (
    PLAIN,
    RIVALS,
    budget_limit,
    cache_limit,
    deepest_plain,
    replacements,
    rule_made,
    space_within,
)
from ..costs.pricing import make_table, read_table
from ..costs.table import CostTable
from ..reporting.comparison import comparison_verdict
from ..reporting.report import write_comparison, write_table
from ..reporting.statistics import compare_losses, noise_margin, pareto_front
from ..reporting.tables import describe_model
from ..runs.designs import Design, Designs, describe_models
from ..runs.new_run import NewRun
from ..runs.run import Result, Run
from ..trials.finetuning import Finetuning
from ..trials.pool import TrialRunner
from ..trials.trial import FullTraining, Trial, TrialContext
from .common import open_checkpointer, provenance, require_memory, text_task, timed_in
from .inspect import require_room, time_designs

_FRESH = 1000  # added to the seed, so that no training repeats one of the search's
# What a task may score besides the loss, and the key under which a row lists it by seed.
METRICS = {
    "accuracy": "accuracies",
    "bleu": "bleus",
    "chrf": "chrfs",
    "probe_accuracy": "probe_accuracies",
    "f1": "f1s",
    "joint_f1": "joint_f1s",
    "spearman": "spearmans",
}


def compare(
    run: NewRun,
    given: Designs,
    config: Config,
    corpus: Corpus,
    data: Result,
    seeds: int,
    rivals: list[str],
    random: int,
) -> Result:
    device = pick_device(config.device)
    world = run.world
    texts = {split: corpus.tokens(split) for split in ("train", "valid")}
    task = text_task(config, corpus.tokenizer)
    task.batches(texts["train"], config.train, config.seed)  # It refuses too small a corpus.
    vocabulary = task.vocabulary
    full = [Design(config.search.baseline, config.model)] if "full" in rivals else []
    for architecture, model in given.designs + full:
        footprint = model_footprint(architecture, model, vocabulary, config.train, 1)
        require_memory(footprint, f"Training {architecture}", device, world)
    context = TrialContext(config, texts, task, device, open_checkpointer(run, config, device))

    def plan() -> Result:
        roles = dict.fromkeys(given.designs, "given")
        wanted = [RIVALS[name] for name in rivals]
        if "shallower" in rivals and not config.model.encoder_decoder:
            wanted += replacements(config.search.candidates)
        plain, notes = _add_rivals(roles, wanted, random, config, given, vocabulary)
        rows = timed_rows(list(roles.items()), context)
        for row, design in zip(rows, roles, strict=True):
            row.update({"plain": True} if design in plain else {})
        warnings = given.warnings + task.doubts(texts["train"], config.train)
        return {"rows": rows, "notes": notes, "warnings": warnings}

    return train_and_report(run, context, plan, seeds, data, given.search)


def train_and_report(
    run: NewRun,
    context: TrialContext,
    plan: Callable[[], Result],
    seeds: int,
    data: Result,
    search: Run | None,
) -> Result:
    """`plan` gives the `rows` to train, from `timed_rows`, and `notes` and `warnings`."""
    started = time.perf_counter()
    config, world, device = context.config, run.world, context.device
    planned = context.checkpointer.once("setup-plan", lambda: world.on_rank0(plan))
    seed_list = [config.seed + _FRESH + k for k in range(seeds)]
    rows, metrics = _train(planned["rows"], context, seed_list)

    margin = noise_margin(np.array([row["losses"] for row in rows]))
    front = pareto_front([(row["median_ms"], row["loss"]) for row in rows])
    for row, on_front in zip(rows, front, strict=True):
        difference = row["loss"] - rows[0]["loss"]
        outcome = "reference" if row is rows[0] else compare_losses(difference, margin)
        row.update(difference=difference, verdict=outcome, pareto=on_front)
    noisy = noise_warnings(max(row["spread"] for row in rows))
    for row in rows[1:]:
        noisy = noisy or speed_warnings(row, rows[0], "profile.repeats")
    result = {
        "results": rows,
        "verdict": comparison_verdict(rows),
        "noise": margin,
        "runtime": config.runtime,
        "decoding": config.workload.decoding,
        "seeds": seed_list,
        "settings": config.eval_lengths.model_dump(),
        "seconds": time.perf_counter() - started,
        "data": data,
        "notes": planned.get("notes", []),
        "warnings": planned["warnings"] + noisy + context.checkpointer.warnings,
    }

    def publish() -> Result:
        draft = run.publishing(config, metrics)
        by_seed = pd.DataFrame([r["losses"] for r in rows], columns=seed_list).add_prefix("loss_")
        table = pd.DataFrame(rows).drop(
            columns=["losses", *METRICS.values(), "recall", "plain"], errors="ignore"
        )
        table = table.join(by_seed)
        if "recall" in rows[0]:
            recall = pd.DataFrame([row["recall"] for row in rows]).drop(columns="losses")
            table = table.join(recall.add_prefix("recall_"))
        if "model" in table:
            table["model"] = table["model"].map(describe_model)
        write_table(draft / "results.csv", table)
        write_comparison(draft, result, config, search)
        return run.finish(result | provenance(run, config, device) | timed_in(config.timer()))

    return world.on_rank0(publish)


def _add_rivals(
    roles: dict[Design, str],
    wanted: list[str],
    random: int,
    config: Config,
    given: Designs,
    vocabulary: int,
) -> tuple[list[Design], list[str]]:
    """Add the wanted rivals and random strings to `roles`.

    Returns the plain models among all of them, and notes on the rivals that are left out.
    """
    settings = config.search
    rivals = {RIVALS["full"]: [Design(settings.baseline, config.model)]}
    strings = []
    notes = []
    if random or set(wanted) - set(rivals):
        first, width = given.architectures[0], given.widths[0] or config.model.d_model
        table = cost_table(config, given.search, first, width, vocabulary)
        budget = budget_limit(table, settings)
        limit = table.at_width(width).ticks(first) if budget is None else budget
        cache = cache_limit(table, settings)

        def fits(width: int) -> Callable[[Architecture], bool]:
            return partial(table.at_width(width).within, limit=limit, cache=cache)

        slots, source_slots = settings.slots, settings.source_slots
        made = rule_made(slots, fits(config.model.d_model), settings.candidates, source_slots)
        rivals |= {name: [Design(rule, config.model)] for name, rule in made.items()}
        rivals[PLAIN] = [
            Design(plain, config.model.at_width(each))
            for each in sorted({*config.widths, width})
            if (plain := deepest_plain(slots, fits(each), source_slots))
        ]
        if random:
            space = space_within(table.at_width(width), settings, limit, packed=True)
            prior = space.even_blocks if settings.race.prior == "blocks" else space.uniform
            count, generator = random + len(roles) + 4, np.random.default_rng(config.seed)
            paths = space.draw_distinct(count, generator, prior)
            strings = [Design(space.architecture(p), config.model.at_width(width)) for p in paths]
    for role in wanted:
        if not rivals.get(role):
            notes.append(f"No {role} model fits the budget.")
        for rival in rivals.get(role, []):
            if roles.setdefault(rival, role) != role and role != PLAIN:
                notes.append(
                    f"The {role} model is {rival.architecture}, which is compared already."
                )
    strings = [string for string in strings if string not in roles][:random]
    if len(strings) < random:
        notes.append(f"The budget leaves only {len(strings)} other strings to draw from.")
    roles |= dict.fromkeys(strings, "random")
    return rivals[PLAIN] if PLAIN in wanted else [], notes


def cost_table(
    config: Config, search: Run | None, first: Architecture, width: int, vocabulary: int
) -> CostTable:
    """That of the search, or a new one. It also has prices at `width`."""
    widths = {"widths": (*config.widths, width)}
    config = config.model_copy(update={"search": config.search.model_copy(update=widths)})
    if search:
        with suppress(InputError):  # The shapes, blocks or metric may have changed since.
            return read_table(search.folder, config, vocabulary)
    return make_table(config, vocabulary, pick_device(config.device), first)


def timed_rows(roles: Sequence[tuple[Design, str]], context: TrialContext) -> list[Result]:
    """A row of times and sizes for each architecture. It comes first, while the machine is idle."""
    config = context.config
    designs = [design for design, _ in roles]
    runtime = config.timer()
    lengths = config.profile_lengths
    rows = []
    require_room(designs, lengths, runtime.device, f"Timing {len(designs)} at once")
    timings = time_designs(designs, config, runtime)
    models_described = describe_models(designs, config.model)
    for (design, role), own, timing in zip(roles, models_described, timings, strict=True):
        size = measure_size(*design, context.vocabulary, lengths, config.eval.precision)
        rows.append(
            {"architecture": str(design.architecture), "role": role}
            | own
            | timing.summary(timings[0])
            | {"parameters": size.parameters, "flops": size.flops, "cache_bytes": size.cache_bytes}
        )
    return rows


def _train(
    timed: list[Result], context: TrialContext, seeds: list[int]
) -> tuple[list[Result], list[Result]]:
    """Run a trial for each row and seed. Returns the rows with their losses, and the logs."""
    steps = context.config.train.steps
    trials = [
        _trial(row, name=f"training-{k}-{seed}", seed=seed, steps=steps)
        for (k, row), seed in product(enumerate(timed, 1), seeds)
    ]
    with (
        TrialRunner(context, trials) as runner,
        Bar(f"{len(trials)} trainings", steps * len(trials)) as bar,
    ):
        results = runner.run(trials, bar)
    metrics = [
        {"architecture": row["architecture"], "seed": seed}
        | {key: row[key] for key in ("model", "kept") if key in row}
        | entry
        for (row, seed), result in zip(product(timed, seeds), results, strict=True)
        for entry in result["metrics"]
    ]
    by_row = np.reshape([result["loss"] for result in results], (len(timed), len(seeds)))
    rows = [
        {
            "architecture": row["architecture"],
            "role": row["role"],
            "loss": float(losses.mean()),
            "loss_sd": _spread(losses.tolist()),
            "losses": losses.tolist(),
        }
        | (
            {"perplexity": float(np.exp(losses.mean())), "tokens": results[0]["tokens"]}
            if "tokens" in results[0]
            else {}
        )
        | row
        for row, losses in zip(timed, by_row, strict=True)
    ]
    for k, row in enumerate(rows):
        own = results[k * len(seeds) :][: len(seeds)]
        for name, plural in METRICS.items():
            if name in results[0]:
                values = [result[name] for result in own]
                row |= {name: float(np.mean(values)), f"{name}_sd": _spread(values), plural: values}
        # A comparison that version 0.1.0 began has trainings without it.
        if context.config.task_kind.streams and all("recall" in result for result in results):
            row["recall"] = _mean_recall([result["recall"] for result in own])
    return rows, metrics


def _trial(row: Result, **shared: Any) -> Trial:
    if "kept" in row:
        return Finetuning(architecture=row["architecture"], kept=row["kept"], **shared)
    return FullTraining(architecture=row["architecture"], model=row.get("model", {}), **shared)


def _mean_recall(by_seed: list[Result]) -> Result:
    """The tokens are the same for every model, and there may be none."""
    losses = [each["loss"] for each in by_seed if each["tokens"]]
    mean = float(np.mean(losses)) if losses else None
    return by_seed[0] | {"loss": mean, "loss_sd": _spread(losses), "losses": losses}


def _spread(values: list[float]) -> float | None:
    return float(np.std(values, ddof=1)) if len(values) > 1 else None
