"""Uses the classifiers, taggers, answerers and embedders that `prune` has saved."""

import time
from collections.abc import Sequence
from typing import Any

import pandas as pd

from ...evaluate.measure.latency import noise_warnings
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.examples import Dataset
from ...search_spaces import InputError
from ..config.schema import Config
from ..pruning import pricing
from ..pruning.memory import require_timing_memory
from ..pruning.task_metrics import Scorer, as_point, open_task, scoring_runtime
from ..reporting import task_card
from ..reporting.report import write_table, write_task_comparison
from ..runs.new_run import NewRun
from ..runs.pruned import Listed, original_weights
from ..runs.run import Result
from .common import cut_warnings, open_checkpointer, provenance, timed_in
from .pruned import load


def evaluate(given: Listed, dataset: Dataset, config: Config) -> Result:
    started = time.perf_counter()
    scorer, (original, model) = _open([given], dataset, config)
    found = scorer.compare(original, model)
    return found | {
        "task": given.run.result["task"],
        "architecture": given.row["architecture"],
        "metrics": found["metrics_after"],
        "baseline": {"name": "the original", "metrics": found["metrics_before"]},
        "examples": found["scored"]["examples"],
        "split": next(iter(dataset.splits)),
        "data": dataset.describe(),
        "precision": config.eval.precision,
        "seconds": time.perf_counter() - started,
        "warnings": [],
    }


def compare(run: NewRun, given: Sequence[Listed], dataset: Dataset, config: Config) -> Result:
    """The original comes first, whether it was asked for or not."""
    started, runtime, device = time.perf_counter(), config.timer(), pick_device(config.device)
    pruned = [each for each in given if not each.is_original]
    listed = [Listed(pruned[0].run, is_original=True), *pruned]
    scorer, models = _open(pruned, dataset, config)
    if finished := run.identify(config, dataset.describe(), models=[each.row for each in listed]):
        return finished
    workload, repeats = pricing.workload(config), config.prune.repeats
    require_timing_memory(models[0], workload.each, runtime.device)
    checkpointer = open_checkpointer(run, config, device, only_times=True)
    with Bar("timing", repeats) as bar:
        timings = runtime.time(models, workload, repeats, bar.advance)
    scores = [scorer.compare(models[0], model) for model in models]
    rows = [
        each.row | as_point(found) | timing.summary(timings[0]) | {"parameters": m.num_parameters()}
        for each, m, found, timing in zip(listed, models, scores, timings, strict=True)
    ]
    noisy = noise_warnings(max(row["spread"] for row in rows), "prune.repeats")
    result = {key: scores[0][key] for key in ("task_metric", "scored")} | timed_in(runtime)
    result |= {"task": listed[0].run.result["task"], "results": rows, "data": dataset.describe()}
    result |= {"noise": None, "seeds": [], "settings": workload.lengths.model_dump()}
    result |= {"verdict": task_card.comparison_verdict(result)}
    result |= {"seconds": time.perf_counter() - started, "warnings": noisy + checkpointer.warnings}
    draft = run.publishing(config)
    table = pd.DataFrame(rows).drop(columns=["metrics", "interval"])
    table = table.join(pd.DataFrame([found["metrics_after"] for found in scores]))
    write_table(draft / "results.csv", table)
    write_task_comparison(draft, result, config)
    return run.finish(provenance(run, config, device) | result)


def predict(given: Listed, examples: Sequence[Any], config: Config) -> Result:
    """Unlike the others, it does not need the original."""
    model, tokenizer = load(given, config, config.prune.window)
    task = open_task(given.name, model.config, tokenizer, config)
    rows = task.encode(examples)
    found = task.predictions(examples, rows, task.run(scoring_runtime(config).forward(model), rows))
    return {
        "predictions": [{"id": e.id} | own for e, own in zip(examples, found, strict=True)],
        "warnings": cut_warnings(rows, "given", "prune.window"),
    }


def _open(given: Sequence[Listed], dataset: Dataset, config: Config) -> tuple[Scorer, list[Any]]:
    """The models have their original in front."""
    if len({original_weights(each.run) or each.run.result["model"] for each in given}) > 1:
        raise InputError("These were cut from different models, so their metrics do not compare.")
    listed = [Listed(given[0].run, is_original=True), *given]
    models, tokenizers = zip(*(load(g, config, config.prune.window) for g in listed), strict=True)
    task = open_task(listed[0].name, models[0].config, tokenizers[0], config)
    [examples] = dataset.splits.values()
    scorer, [own] = Scorer(task, examples, config), dataset.describe()["fingerprints"].values()
    # The labels that the run was scored on have been checked then.
    is_new = own not in given[0].run.result["data"]["fingerprints"].values()
    scorer.score_original(models[0], checks_labels=is_new)
    return scorer, list(models)
