"""The compare command: the evidence that one model is better than another.

Each model gets a row of times and sizes, and then its scores. An architecture is scored by training
it with several seeds, from scratch or from a pretrained encoder. A pruned model is scored as it is.
"""

import time
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from ...evaluate.measure.latency import noise_warnings, speed_warnings
from ...evaluate.measure.memory import inference_footprint, size_of
from ...evaluate.measure.runtimes import Workload
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar, Stage, expect
from ...evaluate.tasks.registry import finetuning_tasks
from ...search_spaces.errors import InputError, suggest
from ...supernet.network import Network
from ..config.loading import ConfigSource, Overrides, flatten, read_settings
from ..config.schema import Config
from ..costs.rules import RIVALS
from ..methods.rivals import add_rivals, rival_names
from ..models import any_pruned
from ..reporting.comparison import comparison_verdict, task_comparison_verdict
from ..reporting.report import write_comparison
from ..reporting.statistics import compare_losses, noise_margin, paired_margin, pareto_front
from ..reporting.tables import METRICS
from ..runs.designs import Design, Designs, Given, as_list, describe_models, names_a_run, resolve
from ..runs.finetune_config import FinetuneSetup, resolve_parts
from ..runs.manifest import Manifest, config_to_resume
from ..runs.new_run import NewRun, new_run
from ..runs.results import ComparisonResult
from ..runs.run import TRAINED, Result, Run
from ..trials.finetuning import Finetuning
from ..trials.pool import TrialRunner
from ..trials.trial import FullTraining, Trial, TrialContext
from .common import begin, for_runtime, join_world, provenance, require_loadable, require_seeds
from .training_data import TrainingData, open_corpus, open_examples

if TYPE_CHECKING:
    from ..models.pruned import PrunedModel

_MOST_TRAININGS = 10_000
_SEEDS = 3
_FRESH = 1000  # added to the seed, so that no training repeats one of the search's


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
    dry_run: bool = False,
) -> Result:
    """Train and time architectures with one recipe, and compare each with the first.

    Each is trained with `seeds` seeds, by default three.
    Unless `config` is given, each run folder keeps its own model settings.
    `add` names rivals: "full", "shallower", "sandwich", "par", "plain", "hybrid", "all", or for a
    translator "deep-encoder". They and the `random` strings keep within `search.budget`, or without
    one within the first architecture's cost. "plain" is the deepest `(sf)xN` of each of
    `search.widths`; "all" has it if there are any.
    Pruned runs are scored as they are, and their one rival is "full", the original. On a downstream
    task, each architecture is a part of one pretrained model, and is fine-tuned.
    With `dry_run`, the result is a plan of the work.
    """
    if random < 0:
        raise InputError("The number of random strings cannot be negative.")
    if unknown := set(add) - {*RIVALS, "all"}:
        wrong = min(unknown)
        raise InputError(f"There is no rival '{wrong}'. {suggest(wrong, [*RIVALS, 'all'])}")
    names, source = as_list(architectures), config_to_resume(config, out, resume)
    if any_pruned(names):
        from ..models.pruned import open_pruned  # This needs transformers.

        if seeds not in (None, 1):
            raise InputError("Pruned runs are scored once, as they are: leave --seeds out.")
        if random or set(add) - {"full", "all"}:
            raise InputError("The only rival of a pruned model is its original: --add full.")
        models, settings = open_pruned(names, "compare", source, overrides)
        if (add or len(models) == 1) and not any(model.is_original for model in models):
            models.append(models[0].original(settings.prune.original))
        inputs = [model.run.folder / "result.json" for model in models]
        with new_run("compare", out, overwrite, resume, inputs=inputs, dry_run=dry_run) as run:
            return _compare_pruned(run, models, settings)

    require_seeds(seeds := _SEEDS if seeds is None else seeds)
    own_models = config is None
    if out is not None and source is not config:  # It is resumed.
        own_models = "models" in Manifest.read(Path(out)).arguments
    given, setup = _resolve(names, source, overrides, own_models)
    require_loadable(given.designs, given.config)
    settings = given.config if setup else for_runtime(given.config)[0]
    settings.timer().require()
    rivals = rival_names(settings, add)
    if (trainings := seeds * (len(names) + random + len(rivals))) > _MOST_TRAININGS:
        raise InputError(
            f"That makes {trainings:,} trainings, and the limit is {_MOST_TRAININGS:,}. Lower "
            "--seeds or --random."
        )
    inputs = given.inputs("compare") + list(setup.pretrained.files if setup else ())
    with new_run("compare", out, overwrite, resume, join_world(), inputs, dry_run) as run:
        splits = ["train", "valid"]
        data = open_examples(setup, splits) if setup else open_corpus(settings, splits, run.world)
        given = given.with_vocabulary(data.config.model.vocabulary)
        identity = given.identity(own_models) | data.identity
        identity |= {"seeds": seeds, "add": rivals, "random": random}
        finished = run.identify(data.config, data.summary, **identity)
        return finished or _compare_trained(run, given, data, seeds, rivals, random)


def _resolve(
    names: Sequence[Given], source: ConfigSource, overrides: Overrides, own_models: bool
) -> tuple[Designs, FinetuneSetup | None]:
    """With the pretrained encoder, if the task is a downstream one."""
    changes = flatten(overrides or {})
    runs = [Run.open(str(name), "search", *TRAINED) for name in names if names_a_run(name)]
    configs = [run.whole_config() for run in runs]
    tasks = dict.fromkeys(config.task for config in configs)
    if len(tasks) > 1 and source is None and "task" not in changes:
        raise InputError(f"These are runs of {' and of '.join(tasks)}. Give runs of one task.")
    stated = source or next(iter(configs), None)
    if names and (read_settings(stated) | changes).get("task") in finetuning_tasks():
        return resolve_parts(names, stated, overrides)
    return resolve(names, source, overrides, own_models), None


def _compare_trained(
    run: NewRun, given: Designs, data: TrainingData, seeds: int, rivals: list[str], random: int
) -> Result:
    started, config, world = time.perf_counter(), data.config, run.world
    data.task.batches(data.texts["train"], config.train, config.seed)  # It refuses too little text.
    full = [Design(config.search.baseline, config.model)] if "full" in rivals else []
    for design in given.designs + full:
        data.require_memory(design, world, world.size if config.train.shard else 1)
    context = data.context(begin(run, config, pick_device(config.device)))

    count = len(given.designs) + len(rivals) + random
    trainings = Stage("trainings", seeds * count * config.train.steps)
    expect([Stage("timing", data.timing_steps(count)), trainings])

    def plan() -> Result:
        """The timings come first, while the machine is idle."""
        roles, plain, notes = add_rivals(given, rivals, random, config, data.pretrained)
        outlines, runtime = [design.outline() for design in roles], config.timer()
        footprint = inference_footprint(outlines, config.profile_lengths)
        footprint.require(runtime.device, f"Timing {len(roles)} at once")
        networks = [design.build(runtime) for design in roles]
        timed = _time(networks, outlines, config, config.workload, config.profile.repeats)
        described = describe_models(list(roles), config.model)
        rows = []
        for (design, role), model, times in zip(roles.items(), described, timed, strict=True):
            rows.append({"architecture": str(design.architecture), "role": role} | model | times)
            rows[-1] |= {"plain": True} if design in plain else {}
            rows[-1] |= {"kept": design.kept} if design.kept else {}
        return {"rows": rows, "notes": notes, "warnings": given.warnings + data.warnings}

    planned = context.checkpointer.once("setup-plan", lambda: world.on_rank0(plan))
    seed_list = [config.seed + _FRESH + k for k in range(seeds)]
    rows, log = _train_each(planned["rows"], context, seed_list)
    margin = noise_margin(np.array([row["losses"] for row in rows]))
    _judge(rows, [margin] * len(rows))
    noisy = noise_warnings(max(row["spread"] for row in rows))
    for row in rows[1:]:
        noisy = noisy or speed_warnings(row, rows[0], "profile.repeats")
    result = {
        "results": rows,
        "verdict": comparison_verdict(rows),
        "noise": margin,
        "decoding": config.workload.decoding,
        "seeds": seed_list,
        "settings": config.eval_lengths.model_dump(),
        "data": data.summary,
        "notes": planned.get("notes", []),
        "warnings": planned["warnings"] + noisy + context.checkpointer.warnings,
    }
    return world.on_rank0(lambda: _publish(run, result, config, started, log, given.search))


def _train_each(
    timed: list[Result], context: TrialContext, seeds: list[int]
) -> tuple[list[Result], list[Result]]:
    """Run a trial for each row and seed. Returns the rows with their scores, and the logs."""
    steps = context.config.train.steps
    trials = [
        _trial(row, name=f"training-{k}-{seed}", seed=seed, steps=steps)
        for (k, row), seed in product(enumerate(timed, 1), seeds)
    ]
    with (
        TrialRunner(context, trials) as runner,
        Bar(f"{len(trials)} trainings", steps * len(trials), "trainings") as bar,
    ):
        outcomes = runner.run(trials, bar)
    log = [
        {key: row[key] for key in ("architecture", "model", "kept") if key in row}
        | {"seed": seed}
        | entry
        for (row, seed), outcome in zip(product(timed, seeds), outcomes, strict=True)
        for entry in outcome["metrics"]
    ]
    rows = []
    for k, row in enumerate(timed):
        by_seed = outcomes[k * len(seeds) :][: len(seeds)]
        scores = _over_seeds("loss", "losses", by_seed)
        if "tokens" in by_seed[0]:
            scores |= {"perplexity": float(np.exp(scores["loss"])), "tokens": by_seed[0]["tokens"]}
        scores = {"architecture": row["architecture"], "role": row["role"]} | scores | row
        for name in filter(by_seed[0].__contains__, METRICS):
            scores |= _over_seeds(name, METRICS[name].plural, by_seed)
        if context.config.task_kind.streams and all("recall" in each for each in outcomes):
            # Its tokens are the same for every model, and there may be none.
            recalls = [outcome["recall"] for outcome in by_seed]
            counted = [recall for recall in recalls if recall["tokens"]]
            scores["recall"] = recalls[0] | _over_seeds("loss", "losses", counted)
        rows.append(scores)
    return rows, log


def _trial(row: Result, **shared: Any) -> Trial:
    if "kept" in row:
        return Finetuning(architecture=row["architecture"], kept=row["kept"], **shared)
    return FullTraining(architecture=row["architecture"], model=row.get("model", {}), **shared)


def _over_seeds(name: str, plural: str, by_seed: Sequence[Result]) -> Result:
    """The mean of a score, its standard deviation, and each seed's."""
    values = [scores[name] for scores in by_seed]
    return {
        name: float(np.mean(values)) if values else None,
        f"{name}_sd": float(np.std(values, ddof=1)) if len(values) > 1 else None,
        plural: values,
    }


def _compare_pruned(run: NewRun, models: list["PrunedModel"], config: Config) -> Result:
    """Models with a task are scored against their original, which comes first."""
    from ..pruning.scoring import general_perplexity, window_losses
    from ..pruning.task_metrics import as_point

    started, first, settings = time.perf_counter(), models[0], config.prune
    if task := first.run.result.task:
        pruned = [model for model in models if not model.is_original]
        if len({m.run.result.original_weights or m.run.result.model for m in pruned}) > 1:
            raise InputError(
                "These were cut from different models, so their metrics do not compare."
            )
        dataset = first.examples(config, None)
        scorer, original = pruned[0].open_scorer(dataset, config)
        models = [pruned[0].original(settings.original), *pruned]
        networks = [original, *(model.load(config, settings.window)[0] for model in pruned)]
        result: Result = {"task": task, "data": dataset.describe(), "warnings": []}
    else:
        loaded = [model.load(config, settings.window) for model in models]
        networks, tokenizer = [network for network, _ in loaded], loaded[0][1]
        for model, (network, theirs) in zip(models, loaded, strict=True):
            config.timer().pretrained_fillers(network.model.config)  # It may refuse it.
            if theirs.get_vocab() != tokenizer.get_vocab():
                raise InputError(
                    f"{model.name} and {first.name} differ in their tokens, so losses do not "
                    "compare."
                )
        windows, result = first.scored_windows(networks[0], tokenizer, config, None)
    if finished := run.identify(config, result["data"], models=[model.row for model in models]):
        return finished
    workload = config.pruned_workload
    for lengths in workload.each_call:
        inference_footprint(networks, lengths).require(config.timer().device, lengths.being_timed)

    checkpointer = begin(run, config, pick_device(config.device), only_times=True)
    scoring = [Stage("score", 2 * settings.repeats)] * len(networks)
    expect([Stage("timing", settings.repeats * len(networks)), *scoring])
    timed = _time(networks, networks, config, workload, settings.repeats)
    rows = [model.row | times for model, times in zip(models, timed, strict=True)]
    if task:
        for row, network in zip(rows, networks, strict=True):
            row |= as_point(scores := scorer.compare(original, network))
        result |= {"task_metric": scores["task_metric"], "scored": scores["scored"], "noise": None}
        result["verdict"] = task_comparison_verdict(rows, scores["task_metric"], config.runtime)
    else:
        losses = [window_losses(network, windows, settings.scored_windows) for network in networks]
        margins = [paired_margin(each.losses, *losses[0]) for each in losses]
        for k, row in enumerate(rows):
            row |= losses[k].summary() | {"loss_sd": None, "noise": margins[k]}
            row["role"] = "full" if models[k].is_original else "given"
            row["general"] = general_perplexity(networks[k], tokenizer, settings)
        _judge(rows, margins)
        result["noise"] = max((margin for margin in margins if margin is not None), default=None)
        result |= {"verdict": comparison_verdict(rows, "window"), "windows": len(losses[0].losses)}
    result["warnings"] += noise_warnings(max(row["spread"] for row in rows), "prune.repeats")
    result["warnings"] += checkpointer.warnings
    result |= {"results": rows, "seeds": [], "decoding": workload.decoding}
    return _publish(run, result | {"settings": workload.lengths.model_dump()}, config, started)


def _time(
    networks: Sequence[Any],
    outlines: Sequence[Network],
    config: Config,
    work: Workload,
    repeats: int,
) -> list[Result]:
    """Each one's times, relative to the first's, and its sizes."""
    timings, rows = config.timer().time_with_bar(networks, work, repeats), []
    for outline, timing in zip(outlines, timings, strict=True):
        size = size_of(outline, work.lengths, config.eval.precision)
        sizes = {
            "parameters": size.parameters,
            "flops": size.flops,
            "cache_bytes": size.cache_bytes,
        }
        rows.append(timing.summary(timings[0]) | sizes)
    return rows


def _judge(rows: list[Result], margins: Sequence[float | None]) -> None:
    """Add how each loss differs from the first, given its noise, and the Pareto front."""
    front = pareto_front([(row["median_ms"], row["loss"]) for row in rows])
    for row, margin, on_front in zip(rows, margins, front, strict=True):
        difference = row["loss"] - rows[0]["loss"]
        verdict = "reference" if row is rows[0] else compare_losses(difference, margin)
        row.update(difference=difference, verdict=verdict, pareto=on_front)


def _publish(
    run: NewRun,
    fields: Result,
    config: Config,
    started: float,
    log: Sequence[Result] = (),
    search: Run | None = None,
) -> Result:
    fields |= provenance(run, config, pick_device(config.device), config.timer())
    fields |= {"runtime": config.runtime, "seconds": time.perf_counter() - started}
    result = ComparisonResult(**fields)
    write_comparison(run.publishing(config, log), result, config, search.result if search else None)
    return run.finish(result)
