"""The `prune` command: it loads the original, runs the steps, and saves and checks the result."""

import gc
import hashlib
import shutil
import time
from functools import partial
from pathlib import Path
from typing import Any

import torch

from ...evaluate.data.cache import digest
from ...evaluate.runtime.device import pick_device
from ...search_spaces import InputError
from ...supernet.pretrained import loading
from ...supernet.pretrained.encoders import model_inputs, raw_output
from ...supernet.pretrained.families import longest_input
from ...supernet.pretrained.placement import Rooms, place
from ...supernet.pretrained.saving import save_pruned
from ...supernet.pretrained.supernet import PretrainedSupernet
from ..config.schema import Config
from ..pruning import pricing
from ..pruning.assessment import Perplexities
from ..pruning.calibration import Calibration
from ..pruning.memory import pruning_footprint
from ..pruning.task_metrics import TaskMetrics, open_task
from ..reporting import model_card
from ..reporting.report import write_pruning
from ..runs.manifest import Manifest
from ..runs.new_run import NewRun
from ..runs.run import Result
from .common import open_checkpointer, provenance, save_choice, sharing_memory, timed_in
from .prune_steps import Outcome, Pruning, Start


def prune(run: NewRun, start: Start, config: Config) -> Result:
    started = time.perf_counter()
    name, family = start.name, start.family
    device = pick_device(config.device)
    dtype = compute_dtype(config)

    description = loading.load_config(name)
    config.timer().pretrained_fillers(description)  # It refuses a model that it cannot load.
    footprint = pruning_footprint(loading.outline(description, family, name), config.prune, dtype)
    rooms = footprint.rooms(device, f"Pruning {name}", sharing_memory(device, run.world))
    tokenizer = loading.load_tokenizer(name, description)
    assessment = (
        TaskMetrics(config, open_task(name, description, tokenizer, config), start.dataset)
        if start.dataset
        else Perplexities(config, tokenizer, family)
    )
    config, data = assessment.config, assessment.data
    check_fit(description, tokenizer, max([config.prune.window, *config.prune.lengths]), name)
    reorders = config.prune.method == "narrow" and device.type == "cpu"
    model = loading.load_original(name, family, description.dtype == dtype and not reorders)
    weights = _fingerprint(model)
    if start.earlier and Manifest.read(start.earlier.folder).arguments.get("weights") != weights:
        raise InputError(f"{name} is no longer the model that {start.earlier.folder} was cut from.")
    healed = {"heals": str(start.earlier.folder)} if start.earlier and start.heals_on else {}
    if finished := run.identify(config, data, weights=weights, **healed):
        return finished

    stored_dtype = model.dtype
    with loading.refusing(f"Cannot run {name}"):
        original = PretrainedSupernet(place(loading.cast(model, dtype), rooms), assessment.length)
    table = pricing.read_table(start.costs, original, config) if start.costs else None
    checkpointer = open_checkpointer(run, config, device, only_times=True)
    settings = config.prune.model_dump(include={"window", "calibration", "own_text"})
    text = data["fingerprints"][data["chosen_on"]]
    identity = digest([weights, text, config.seed, settings, str(dtype)])[:16]
    calibration = Calibration(
        original, tokenizer, assessment.choosing, config.prune, checkpointer, identity
    )
    pruning = Pruning(start, config, calibration, assessment, stored_dtype, rooms)
    pruned, outcome = pruning.run(table)

    # One model at a time, as the footprint assumes. Modules with hooks wait for the collector.
    del model, original, calibration, pruning
    gc.collect()
    held = [pruned]  # `publish` takes it, so that it is freed before its copy is read.
    del pruned

    def publish() -> Result:
        draft = run.publishing(config, outcome.metrics)
        run_files = set(draft.iterdir())
        save_pruned(loading.cast(held.pop(), stored_dtype), tokenizer, draft)
        for own, source in assessment.files.items():
            (draft / own).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, draft / own)
        gc.collect()
        _check_saved(draft, outcome.sample, outcome.expected, rooms)
        result = _write_reports(draft, run_files, outcome, config)
        result |= {"seconds": time.perf_counter() - started} | provenance(run, config, device)
        return run.finish(result | timed_in(config.timer()), keep=outcome.measurements)

    return run.world.on_rank0(publish)


def compute_dtype(config: Config) -> torch.dtype:
    """Other precisions are those of a runtime, in which the model is only timed."""
    return torch.bfloat16 if config.eval.precision == "bfloat16" else torch.float32


def check_fit(config: Any, tokenizer: Any, window: int, name: str) -> None:
    """`config` is the model's."""
    if window > (most := longest_input(config.model_type, partial(getattr, config))):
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


@torch.inference_mode()
def _check_saved(folder: Path, tokens: torch.Tensor, expected: torch.Tensor, rooms: Rooms) -> None:
    """Read the saved model back and compare its logits, since transformers' internals change."""
    model = loading.load_pruned(folder, mapped=False)
    model = place(loading.cast(model, expected.dtype), rooms)
    found = raw_output(model(**model_inputs(model, tokens)))
    error = ((found - expected).norm() / expected.norm()).item()
    if not error < (1e-3 if expected.dtype == torch.float32 else 0.05):
        raise InputError(
            f"Read back, the pruned model's logits are off by {error:.1%}, so it was not kept. "
            "This version of transformers may not be supported."
        )


def _write_reports(draft: Path, run_files: set[Path], outcome: Outcome, config: Config) -> Result:
    """Returns the result with the model's own files listed: all in `draft` but `run_files`."""
    (draft / "README.md").write_text(model_card.readme(outcome.result), encoding="utf-8")
    files = sorted(file.name for file in set(draft.iterdir()) - run_files)
    result = outcome.result | {"files": files}
    save_choice(draft, result, outcome.table)
    write_pruning(draft, result, config, outcome.metrics, outcome.table)
    return result
