"""The `prune` command, in the order in which it runs.

1. Check that the model fits in memory, then load it and the texts.
2. Price the sublayers, and choose those to remove within the budget.
3. Score the choice, and heal it if asked: distil from the original into LoRA adapters.
4. Time the smaller model, save it, read it back as a check, and write the run.
"""

import gc
import hashlib
import math
import time
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from ...evaluate.data import load_corpus
from ...evaluate.data.tokenization.subwords import SubwordTokenizer
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.distill import Healing, TextWindows, path_losses
from ...evaluate.training.checkpointer import Checkpointer
from ...search_spaces import Architecture, InputError
from ...supernet.pretrained import loading
from ...supernet.pretrained.families import Family
from ...supernet.pretrained.saving import build_pruned, is_stock, letters, save_pruned
from ...supernet.pretrained.supernet import Kept, PretrainedSupernet
from ..config.loading import load_config
from ..config.schema import Config
from ..costs.table import CostTable
from ..pruning.budget import CANDIDATES, PruningBudget, as_path, cache_bytes, make_table, workload
from ..pruning.evaluator import Evaluator
from ..pruning.gates import Gates
from ..pruning.heuristics import HEURISTICS
from ..pruning.memory import pruning_footprint
from ..reporting import model_card
from ..reporting.report import write_pruning
from ..runs.new_run import NewRun
from ..runs.run import Result
from .common import open_checkpointer, provenance, save_choice, timed_in

_SCORING_SEED = 0  # so that all seeds and methods are scored on the same windows


class _Outcome(NamedTuple):
    """What is saved beside the pruned model. It holds no weights, so that they can be freed."""

    result: Result
    metrics: list[Result]
    table: CostTable
    sample: torch.Tensor  # one window of tokens
    expected: torch.Tensor  # the logits that the saved model must give for it


def prune(run: NewRun, name: str, family: Family, config: Config) -> Result:
    started = time.perf_counter()
    device = pick_device(config.device)
    dtype = _compute_dtype(config)

    description = loading.load_config(name)
    config.timer().pretrained_fillers(description)  # It refuses a model that it cannot load.
    footprint = pruning_footprint(loading.outline(description, family, name), config.prune, dtype)
    footprint.require(device, f"Pruning {name}")
    tokenizer = loading.load_tokenizer(name, description)
    choosing, scoring, data = open_texts(config, tokenizer, family)
    config = load_config(config, {"data.source": data["source"]})
    model = loading.load_original(name, family, mapped=description.dtype == dtype)
    _check_fit(model, tokenizer, config.prune.window, name)
    if finished := run.identify(config, data, weights=_fingerprint(model)):
        return finished

    stored_dtype = model.dtype
    pruned, outcome = _prune_model(run, name, model, config, choosing, scoring, data)

    # One model at a time, as the footprint assumes. Modules with hooks wait for the collector.
    del model
    gc.collect()
    draft = run.publishing(config, outcome.metrics)
    run_files = set(draft.iterdir())
    save_pruned(loading.cast(pruned, stored_dtype), tokenizer, draft)
    del pruned
    gc.collect()
    _check_saved(draft, outcome.sample, outcome.expected)

    result = _write_reports(draft, run_files, outcome, config)
    result |= {"seconds": time.perf_counter() - started} | provenance(run, config, device)
    return run.finish(result | timed_in(config.timer()))


def _compute_dtype(config: Config) -> torch.dtype:
    """Other precisions are those of a runtime, in which the model is only timed."""
    return torch.bfloat16 if config.eval.precision == "bfloat16" else torch.float32


def open_texts(
    config: Config, tokenizer: Any, family: Family
) -> tuple[TextWindows, TextWindows, Result]:
    """Windows of the first split, for choosing and healing, and of the next, for scoring."""
    corpus = load_corpus(config.data, SubwordTokenizer(tokenizer.backend_tokenizer.to_str()))
    if len(splits := corpus.splits[:2]) < 2:
        raise InputError(
            f"{corpus.source} has only a {splits[0]} split, and another is needed to score on. "
            "Give a single file, which is then cut, or a folder with two splits."
        )
    data = corpus.describe(splits) | {"chosen_on": splits[0], "scored_on": splits[1]}
    choosing, scoring = (
        TextWindows(
            corpus.tokens(split), tokenizer, config.prune.window, family.masked, seed, split
        )
        for split, seed in zip(splits, (config.seed, _SCORING_SEED), strict=True)
    )
    return choosing, scoring, data


def _check_fit(model: Any, tokenizer: Any, window: int, name: str) -> None:
    config = model.config
    # RoBERTa counts its positions from behind the padding token.
    skipped = config.pad_token_id + 1 if config.model_type == "roberta" else 0
    if window > (most := config.max_position_embeddings - skipped):
        raise InputError(f"{name} takes {most} tokens at most. Lower prune.window from {window}.")
    if len(tokenizer) > config.vocab_size:
        raise InputError(
            f"The tokenizer of {name} has {len(tokenizer):,} tokens, but the model only "
            f"{config.vocab_size:,}."
        )


def _fingerprint(model: Any) -> str:
    """A hash of the start of every weight, which tells models apart without reading gigabytes."""
    starts = torch.cat([weight.flatten()[:64].float() for weight in model.parameters()])
    return hashlib.sha256(starts.numpy().tobytes()).hexdigest()[:16]


def _prune_model(
    run: NewRun,
    name: str,
    model: Any,
    config: Config,
    choosing: TextWindows,
    scoring: TextWindows,
    data: Result,
) -> tuple[Any, _Outcome]:
    """Price, choose, score, heal and time. Returns the smaller transformers model first."""
    settings = config.prune
    device = pick_device(config.device)
    dtype = _compute_dtype(config)
    stored_dtype = model.dtype
    loading.cast(model, dtype).to(device)
    with loading.refusing(f"Cannot run {name}"):
        original = PretrainedSupernet(model, settings.window)
    checkpointer = open_checkpointer(run, config, device)

    table = _price_sublayers(original, config, checkpointer)

    evaluator = Evaluator(original, choosing, settings.windows, checkpointer)
    budget = PruningBudget.of(table, config)
    stays, choice, metrics = checkpointer.once(
        "prune-choice", lambda: choose(evaluator, budget, config)
    )
    kept = tuple(stays)

    score = partial(perplexities, text_windows=scoring, windows=settings.scored_windows)
    before, unhealed = checkpointer.once(
        "prune-scores", lambda: score(original, [original.whole, kept])
    )

    healing: Result | None
    if settings.heal.steps:
        student, healing, log = _heal(original, kept, choosing, config, checkpointer)
        # What is scored must be what is saved, and the original may be stored in 16 bits.
        loading.cast(loading.cast(student.model, stored_dtype), dtype)
        [after] = score(student, [kept])
        metrics = metrics + log
    else:
        student = original
        healing = None
        after = unhealed

    pruned = build_pruned(student, kept)
    result: Result = choice | {
        "model": name,
        **_describe_removal(kept, table, config),
        "perplexity_before": before,
        "perplexity_unhealed": unhealed,
        "perplexity_after": after,
        "masked": original.family.masked,
        "scored": {
            "windows": min(settings.scored_windows, scoring.count),
            "window": settings.window,
        },
        "healing": healing,
        "timing": time_pair(pruned, model, config),
        **_describe_sizes(original, pruned, kept),
        "stock": is_stock(kept),
        "data": data,
    }
    result["verdict"] = model_card.verdict(result)
    result["warnings"] = model_card.warnings(result) + checkpointer.warnings

    sample = scoring.get([0]).tokens
    with torch.inference_mode():
        expected = student.head(student.hidden(sample, kept))
    return pruned, _Outcome(result, metrics, table, sample, expected)


def _price_sublayers(
    original: PretrainedSupernet, config: Config, checkpointer: Checkpointer
) -> CostTable:
    """A resumed run keeps the cost table that it began with."""
    stored = checkpointer.once(
        "setup-costs", lambda: make_table(original, config).model_dump(mode="json")
    )
    return CostTable.model_validate(stored)


def choose(
    evaluator: Evaluator, budget: PruningBudget, config: Config
) -> tuple[Kept, Result, list[Result]]:
    """The sublayers that stay, what the heatmap and the report need of that, and the log."""
    started = time.perf_counter()
    if config.prune.method == "gates":
        gates = Gates(evaluator, budget, config.prune, config.seed)
        kept = budget.refill(gates.run())
        probabilities = gates.probabilities
        finalists = gates.standings
        metrics = gates.metrics
    else:
        kept = budget.refill(HEURISTICS[config.prune.method](evaluator, budget))
        probabilities = np.eye(len(CANDIDATES))[list(as_path(kept))]
        finalists = []
        metrics = []
    description = {
        "candidates": [{"block": str(spec), "name": spec.kind.name} for spec in CANDIDATES],
        "path": list(as_path(kept)),
        "probabilities": probabilities.tolist(),
        "finalists": finalists,
        # Includes the time of the measurements that were made before a resume.
        "search_seconds": time.perf_counter() - started + evaluator.seconds_recalled,
    }
    return kept, description, metrics


def perplexities(
    supernet: PretrainedSupernet, paths: list[Kept], text_windows: TextWindows, windows: int
) -> list[float]:
    with Bar("score", None):
        losses = path_losses(supernet, text_windows, range(min(windows, text_windows.count)), paths)
    return [math.exp(min(loss, 700)) for loss in losses]


def _heal(
    original: PretrainedSupernet,
    kept: Kept,
    text_windows: TextWindows,
    config: Config,
    checkpointer: Checkpointer,
) -> tuple[PretrainedSupernet, Result, list[Result]]:
    """The student with its LoRA adapters merged, a summary, and the log."""
    healing = Healing(original, kept, text_windows, config.prune.heal)
    steps = config.prune.heal.steps
    with Bar("healing", steps) as bar:
        checkpointer.run_loop("prune-healing", healing, bar)
    learned = sum(weight.numel() for weight in healing.model.parameters())
    facts = {"steps": steps, "parameters": learned, "seconds": healing.seconds}
    return healing.model.merged(), facts, healing.metrics


def _describe_removal(kept: Kept, table: CostTable, config: Config) -> Result:
    architecture = Architecture(letters(kept))
    return {
        "architecture": str(architecture),
        "baseline": str(config.search.baseline),
        "removed": {
            kind: [layer for layer, stays in enumerate(kept[k::2]) if not stays]
            for k, kind in enumerate(["attention", "feed_forward"])
        },
        "method": config.prune.method,
        "budget": config.search.budget,
        "metric": table.metric,
        "runtime": config.runtime,
        "cost": table.fraction(architecture, config.search.baseline),
    }


def time_pair(pruned: Any, original: Any, config: Config) -> Result:
    """Time both models in the runtime: on one window, or on one token behind it."""
    repeats = config.prune.repeats
    with Bar("timing", repeats) as bar:
        timing, whole = config.timer().time(
            [pruned, original], workload(config), repeats, bar.advance
        )
    return timing.beside(whole)


def _describe_sizes(original: PretrainedSupernet, pruned: Any, kept: Kept) -> Result:
    """The parameters and the KV cache, before and after."""
    attentions_left = Architecture(letters(kept)).attention_count
    return {
        "parameters_before": original.model.num_parameters(),
        "parameters_after": pruned.num_parameters(),
        "cache_bytes_before": cache_bytes(original) * len(original.layers),
        "cache_bytes_after": cache_bytes(original) * attentions_left,
    }


@torch.inference_mode()
def _check_saved(folder: Path, tokens: torch.Tensor, expected: torch.Tensor) -> None:
    """Read the saved model back and compare its logits, since transformers' internals change."""
    model = loading.load_pruned(folder, mapped=False)
    model = loading.cast(model, expected.dtype).to(expected.device)
    found = model(input_ids=tokens.to(expected.device)).logits
    error = ((found - expected).norm() / expected.norm()).item()
    if not error < (1e-3 if expected.dtype == torch.float32 else 0.05):
        raise InputError(
            f"Read back, the pruned model's logits are off by {error:.1%}, so it was not kept. "
            "This version of transformers may not be supported."
        )


def _write_reports(draft: Path, run_files: set[Path], outcome: _Outcome, config: Config) -> Result:
    """Returns the result with the model's own files listed: all in `draft` but `run_files`."""
    (draft / "README.md").write_text(model_card.readme(outcome.result), encoding="utf-8")
    files = sorted(file.name for file in set(draft.iterdir()) - run_files)
    result = outcome.result | {"files": files}
    save_choice(draft, result, outcome.table)
    write_pruning(draft, result, config, outcome.metrics, outcome.table)
    return result
