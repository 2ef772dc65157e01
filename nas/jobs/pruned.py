"""Scores, samples, times and compares the models that `prune` has saved."""

import math
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd
import torch

from ...evaluate.config import Lengths
from ...evaluate.data.conversations import Conversation
from ...evaluate.data.messages import Message
from ...evaluate.measure.latency import noise_warnings
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.progress import Bar
from ...evaluate.tasks.chat_templates import chat_prompt
from ...evaluate.tasks.text_windows import ChatWindows, Windows, require_rows
from ...evaluate.tasks.writing import reply
from ...search_spaces import InputError
from ...supernet.pretrained.families import family_of
from ...supernet.pretrained.onednn import fast_products
from ...supernet.pretrained.supernet import PretrainedSupernet
from ..config.schema import Config
from ..pruning import pricing, scoring
from ..pruning.memory import require_timing_memory
from ..pruning.texts import open_corpus, windows_of
from ..reporting.comparison import comparison_verdict
from ..reporting.report import write_comparison, write_table
from ..reporting.statistics import compare_losses, paired_margin, pareto_front
from ..runs.new_run import NewRun
from ..runs.pruned import FULL, Listed
from ..runs.run import Result
from . import inspect
from .common import open_checkpointer, provenance, timed_in
from .prune import check_fit, compute_dtype


def evaluate(given: Listed, config: Config, split: str | None) -> Result:
    started = time.perf_counter()
    model, tokenizer = load(given, config, config.prune.window)
    windows, described = _scored_windows(given, model, tokenizer, config, split)
    count = min(config.prune.scored_windows, windows.count)
    with fast_products(model.device):
        losses, targets = scoring.window_losses(model, windows, count)
    loss = float(np.average(losses, weights=targets))
    return described | {
        "architecture": given.row["architecture"],
        "loss": loss,
        "bits_per_token": loss / math.log(2),
        "perplexity": math.exp(min(loss, 700)),
        "tokens": int(targets.sum()),
        "settings": {"windows": count, "window": windows.length},
        "chat": isinstance(windows, ChatWindows),
        "precision": config.eval.precision,
        "seconds": time.perf_counter() - started,
    }


def generate(
    given: Listed, prompt: str, config: Config, chat: bool, stop: bool, **sampling: Any
) -> Result:
    model, tokenizer = load(given, config, 1)
    if chat and not tokenizer.chat_template:
        raise InputError(f"{given.name} has no chat template. Leave --chat out.")
    asked = Conversation.of(Message("user", prompt))
    ids = chat_prompt(asked, tokenizer) if chat else tokenizer(prompt).input_ids
    if not 0 < len(ids) < (most := model.config.max_position_embeddings):
        raise InputError(f"The prompt has {len(ids):,} tokens. It needs 1 to {most - 1:,}.")
    require_rows(np.array(ids), tokenizer, model.config.vocab_size)
    count, sampling["top_k"] = sampling.pop("tokens"), sampling["top_k"] or 0
    if not stop:
        model.generation_config.eos_token_id = None
    with torch.random.fork_rng():
        torch.manual_seed(config.seed)
        drawn = {"do_sample": True} | sampling if sampling["temperature"] else {}
        tokens = reply(model, ids, count, **drawn)
    full = len(tokens) < count and len(ids) + len(tokens) == most
    return {
        "text": tokenizer.decode(tokens if chat else ids + tokens, skip_special_tokens=True),
        "stopped": len(tokens) < count and not full,
        "warnings": [f"The text ends at the model's limit of {most:,} tokens."] * full,
    }


def profile(
    given: Sequence[Listed],
    config: Config,
    batch_sizes: Sequence[int],
    contexts: Sequence[int],
    plot: Path | None,
) -> Result:
    """A context is the window's length."""
    runtime = config.timer()
    models = [load(each, config, max([config.prune.window, *contexts]))[0] for each in given]
    for model in models:
        runtime.pretrained_fillers(model.config)  # It refuses a model that it cannot load.

    def describe(lengths: Lengths) -> list[Result]:
        caches = (pricing.total(PretrainedSupernet(m, lengths.segment), "cache") for m in models)
        rows = zip(given, caches, strict=True)
        return [each.row | {"cache_bytes": lengths.batch_size * own} for each, own in rows]

    timed = inspect.Timed(models, describe, not given[0].run.result["masked"], runtime)
    lengths = pricing.workload(config).lengths
    points = inspect.sweep_points(lengths, "segment", batch_sizes, contexts)
    require_timing_memory(models[0], [lengths, *points], runtime.device)
    return inspect.time_all(timed, lengths, "segment", points, config.prune.repeats, plot)


def compare(run: NewRun, given: Sequence[Listed], config: Config) -> Result:
    started = time.perf_counter()
    runtime, device = config.timer(), pick_device(config.device)
    models, tokenizers = zip(*(load(g, config, config.prune.window) for g in given), strict=True)
    for each, model, tokenizer in zip(given, models, tokenizers, strict=True):
        runtime.pretrained_fillers(model.config)
        if tokenizer.get_vocab() != tokenizers[0].get_vocab():
            raise InputError(
                f"{each.name} and {given[0].name} differ in their tokens, so losses do not compare."
            )
    windows, described = _scored_windows(given[0], models[0], tokenizers[0], config, None)
    if finished := run.identify(config, described["data"], models=[each.row for each in given]):
        return finished
    checkpointer = open_checkpointer(run, config, device, only_times=True)
    workload, repeats = pricing.workload(config), config.prune.repeats
    with Bar("timing", repeats) as bar:
        timings = runtime.time(models, workload, repeats, bar.advance)
    count = min(config.prune.scored_windows, windows.count)
    scores = [scoring.window_losses(model, windows, count) for model in models]
    rows: list[Result] = []
    for each, model, timing, (losses, targets) in zip(given, models, timings, scores, strict=True):
        loss, margin = np.average(losses, weights=targets), paired_margin(losses, *scores[0])
        difference = float(loss - rows[0]["loss"]) if rows else 0.0
        supernet = PretrainedSupernet(model, windows.length)
        rows.append(
            each.row
            | {"role": FULL if each.is_original else "given", "loss": float(loss), "loss_sd": None}
            | {"perplexity": math.exp(min(loss, 700)), "tokens": int(targets.sum())}
            | {"general": scoring.general_perplexity(model, tokenizers[0], windows.length, count)}
            | timing.summary(timings[0])
            | {name: pricing.total(supernet, name) for name in ("parameters", "flops")}
            | {"cache_bytes": pricing.total(supernet, "cache")}
            | {"difference": difference, "noise": margin}
            | {"verdict": compare_losses(difference, margin) if rows else "reference"}
        )
    front = pareto_front([(row["median_ms"], row["loss"]) for row in rows])
    rows = [row | {"pareto": on_front} for row, on_front in zip(rows, front, strict=True)]
    noisy = noise_warnings(max(row["spread"] for row in rows), "prune.repeats")
    result = described | {
        "results": rows,
        "verdict": comparison_verdict(rows, "window"),
        "noise": max((row["noise"] for row in rows if row["noise"] is not None), default=None),
        "runtime": config.runtime,
        "decoding": workload.decoding,
        "seeds": [],
        "windows": count,
        "settings": workload.lengths.model_dump(),
        "seconds": time.perf_counter() - started,
        "warnings": described["warnings"] + noisy + checkpointer.warnings,
    }
    draft = run.publishing(config)
    write_table(draft / "results.csv", pd.DataFrame(rows))
    write_comparison(draft, result, config, None)
    return run.finish(result | provenance(run, config, device) | timed_in(runtime))


def load(given: Listed, config: Config, longest: int) -> tuple[Any, Any]:
    model, tokenizer = given.load(compute_dtype(config), pick_device(config.device))
    check_fit(model.config, longest, given.name)
    return model, tokenizer


def _scored_windows(
    given: Listed, model: Any, tokenizer: Any, config: Config, split: str | None
) -> tuple[Windows, Result]:
    """By default those on which the run was scored. Also returns what a result says of them."""
    corpus, own = open_corpus(config, tokenizer), given.run.result["data"]
    is_own = own["source"] in (corpus.source, config.data.source)
    usual = corpus.splits[:2][-1] if is_own or corpus.comes_in_splits else "all"
    split = split or usual
    windows = windows_of(corpus, split, tokenizer, config.prune.window, family_of(model.config))
    require_rows(windows.text, tokenizer, model.config.vocab_size)
    data = corpus.describe([] if split == "all" else [split])
    stored, warnings = own["fingerprints"].get(split), []
    if is_own and stored and stored != data["fingerprints"][split]:
        warnings.append(f"The {split} text is no longer the one that {given.name} was made with.")
    return windows, {"split": split, "data": data, "warnings": warnings}
