"""Chooses the sublayers of a pretrained model that go, heals the rest, and saves it."""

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
from ...evaluate.measure.latency import time_in_turn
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
from ..pruning.budget import CANDIDATES, PruningBudget, as_path, cache_bytes, make_table
from ..pruning.evaluator import Evaluator
from ..pruning.gates import Gates
from ..pruning.heuristics import HEURISTICS
from ..pruning.memory import pruning_footprint
from ..reporting import model_card
from ..reporting.report import write_pruning
from ..runs.new_run import NewRun
from ..runs.run import Result
from .common import open_checkpointer, provenance, save_choice

_SCORING_SEED = 0  # so that all seeds and methods are scored on the same windows


class _Reduced(NamedTuple):
    model: Any
    result: Result
    metrics: list[Result]
    table: CostTable
    sample: torch.Tensor  # a window, and the logits that the saved model must give for it
    expected: torch.Tensor


def prune(run: NewRun, name: str, family: Family, config: Config) -> Result:
    started, device = time.perf_counter(), pick_device(config.device)
    dtype, description = getattr(torch, config.eval.precision), loading.load_config(name)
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
    pruned, result, metrics, table, sample, expected = _reduce(
        run, name, model, config, choosing, scoring, data
    )

    # One model at a time, as the footprint assumes. Modules with hooks wait for the collector.
    del model
    gc.collect()
    draft = run.publishing(config, metrics)
    others = set(draft.iterdir())
    save_pruned(loading.cast(pruned, stored_dtype), tokenizer, draft)
    del pruned
    gc.collect()
    _check_saved(draft, sample, expected)
    (draft / "README.md").write_text(model_card.readme(result), encoding="utf-8")
    result["files"] = sorted(file.name for file in set(draft.iterdir()) - others)
    save_choice(draft, result, table)
    write_pruning(draft, result, config, metrics, table)
    result |= {"seconds": time.perf_counter() - started} | provenance(run, config, device)
    return run.finish(result)


def _reduce(
    run: NewRun,
    name: str,
    model: Any,
    config: Config,
    choosing: TextWindows,
    scoring: TextWindows,
    data: Result,
) -> _Reduced:
    """Choose, heal, score and time."""
    settings, device = config.prune, pick_device(config.device)
    dtype, stored_dtype = getattr(torch, config.eval.precision), model.dtype
    loading.cast(model, dtype).to(device)
    with loading.refusing(f"Cannot run {name}"):
        original = PretrainedSupernet(model, settings.window)

    checkpointer = open_checkpointer(run, config, device)
    priced = checkpointer.once(
        "setup-costs", lambda: make_table(original, config).model_dump(mode="json")
    )
    table = CostTable.model_validate(priced)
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
    student, after, healing = original, unhealed, None
    if settings.heal.steps:
        student, healing, log = _heal(original, kept, choosing, config, checkpointer)
        # What is scored must be what is saved, and the original may be stored in 16 bits.
        loading.cast(loading.cast(student.model, stored_dtype), dtype)
        [after], metrics = score(student, [kept]), metrics + log
    pruned = build_pruned(student, kept)
    architecture = Architecture(letters(kept))
    result: Result = choice | {
        "model": name,
        "architecture": str(architecture),
        "baseline": str(config.search.baseline),
        "removed": {
            kind: [layer for layer, stays in enumerate(kept[k::2]) if not stays]
            for k, kind in enumerate(["attention", "feed_forward"])
        },
        "method": settings.method,
        "budget": config.search.budget,
        "metric": table.metric,
        "cost": table.fraction(architecture, config.search.baseline),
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
        "parameters_before": model.num_parameters(),
        "parameters_after": pruned.num_parameters(),
        "cache_bytes_before": cache_bytes(original) * len(original.layers),
        "cache_bytes_after": cache_bytes(original) * architecture.attention_count,
        "stock": is_stock(kept),
        "data": data,
    }
    result["verdict"] = model_card.verdict(result)
    result["warnings"] = model_card.warnings(result) + checkpointer.warnings
    sample = scoring.get([0]).tokens
    with torch.inference_mode():
        expected = student.head(student.hidden(sample, kept))
    return _Reduced(pruned, result, metrics, table, sample, expected)


def open_texts(
    config: Config, tokenizer: Any, family: Family
) -> tuple[TextWindows, TextWindows, Result]:
    """The first split chooses and heals, the next one scores."""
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


def perplexities(
    supernet: PretrainedSupernet, paths: list[Kept], text_windows: TextWindows, windows: int
) -> list[float]:
    with Bar("score", None):
        losses = path_losses(supernet, text_windows, range(min(windows, text_windows.count)), paths)
    return [math.exp(min(loss, 700)) for loss in losses]


def time_pair(pruned: Any, original: Any, config: Config) -> Result:
    """Both as transformers runs them, on one window."""
    tokens = torch.randint(original.config.vocab_size, (1, config.prune.window))
    given = {"input_ids": tokens.to(original.device)}
    with torch.inference_mode(), Bar("timing", config.prune.repeats) as bar:
        calls = [partial(model, **given) for model in (pruned, original)]
        timing, whole = time_in_turn(calls, config.prune.repeats, original.device, bar.advance)
    return timing.beside(whole)


def _heal(
    original: PretrainedSupernet,
    kept: Kept,
    text_windows: TextWindows,
    config: Config,
    checkpointer: Checkpointer,
) -> tuple[PretrainedSupernet, Result, list[Result]]:
    healing, steps = (
        Healing(original, kept, text_windows, config.prune.heal),
        config.prune.heal.steps,
    )
    with Bar("healing", steps) as bar:
        checkpointer.run_loop("prune-healing", healing, bar)
    learned = sum(weight.numel() for weight in healing.model.parameters())
    facts = {"steps": steps, "parameters": learned, "seconds": healing.seconds}
    return healing.model.merged(), facts, healing.metrics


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
    """Of the start of every weight, which tells models apart without reading gigabytes."""
    starts = torch.cat([weight.flatten()[:64].float() for weight in model.parameters()])
    return hashlib.sha256(starts.numpy().tobytes()).hexdigest()[:16]


@torch.inference_mode()
def _check_saved(folder: Path, tokens: torch.Tensor, expected: torch.Tensor) -> None:
    """The inner workings of transformers change, so no result is handed over untried."""
    model = loading.cast(loading.load_pruned(folder, mapped=False), expected.dtype).to(
        expected.device
    )
    found = model(input_ids=tokens.to(expected.device)).logits
    error = ((found - expected).norm() / expected.norm()).item()
    if not error < (1e-3 if expected.dtype == torch.float32 else 0.05):
        raise InputError(
            f"Read back, the pruned model's logits are off by {error:.1%}, so it was not kept. "
            "This version of transformers may not be supported."
        )


def choose(
    evaluator: Evaluator, budget: PruningBudget, config: Config
) -> tuple[Kept, Result, list[Result]]:
    """The choice, what the heatmap and the report need of it, and the log."""
    started = time.perf_counter()
    if config.prune.method == "gates":
        gates = Gates(evaluator, budget, config.prune, config.seed)
        kept = gates.run()
        probabilities, race, metrics = gates.probabilities, gates.standings, gates.metrics
    else:
        kept = HEURISTICS[config.prune.method](evaluator, budget)
        probabilities, race, metrics = np.eye(len(CANDIDATES))[list(as_path(kept))], [], []
    description = {
        "candidates": [{"block": str(spec), "name": spec.kind.name} for spec in CANDIDATES],
        "path": list(as_path(kept)),
        "probabilities": probabilities.tolist(),
        "finalists": race,
        # Measurements count for what they took, also in an earlier sitting.
        "search_seconds": time.perf_counter() - started + evaluator.seconds_recalled,
    }
    return kept, description, metrics
