"""The `prune` command: it loads the original, runs the steps, and saves and checks the result."""

import gc
import os
import shutil
import time
from pathlib import Path
from typing import Any

import torch

from ...evaluate.data.cache import digest
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.private import conceal_local
from ...search_spaces import InputError
from ...supernet.pretrained import loading
from ...supernet.pretrained.encoders import model_inputs, raw_output
from ...supernet.pretrained.families import longest_input
from ...supernet.pretrained.placement import Rooms, place
from ...supernet.pretrained.saving import save_pruned
from ...supernet.pretrained.supernet import PretrainedSupernet
from ..config.schema import Config
from ..pruning import pricing
from ..pruning.assessment import Assessment, Perplexities
from ..pruning.calibration import Calibration
from ..pruning.memory import pruning_footprint, require_timing_memory
from ..pruning.task_metrics import TaskMetrics, open_task
from ..reporting import model_card
from ..reporting.report import write_pruning
from ..runs.new_run import NewRun
from ..runs.pruned import fingerprint, require_original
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
    tokenizer = loading.load_tokenizer(name, description)
    assessment = (
        TaskMetrics(config, open_task(name, description, tokenizer, config), start.dataset)
        if start.dataset
        else Perplexities(config, tokenizer, description)
    )
    config, data = assessment.config, assessment.data
    check_fit(description, max([config.prune.window, *config.prune.lengths]), name)
    outline = loading.outline(description, family, name)
    longest = config.prune.model_copy(update={"window": assessment.longest})
    footprint = pruning_footprint(outline, longest, dtype)
    rooms = footprint.rooms(device, f"Pruning {name}", sharing_memory(device, run.world))
    require_timing_memory(outline, pricing.workload(config).each, config.timer().device)

    reorders = config.prune.method == "narrow" and device.type == "cpu"
    model = loading.load_original(name, family, description.dtype == dtype and not reorders)
    weights = fingerprint(model)
    if start.earlier:
        require_original(start.earlier, name, weights)
    healed = {"heals": str(start.earlier.folder)} if start.earlier and start.heals_on else {}
    if finished := run.identify(config, data, weights=weights, **healed):
        return finished

    stored_dtype = model.dtype
    with loading.refusing(f"Cannot run {name}"):
        assessment.require_as_its_library(loading.cast(model, dtype))
        original = PretrainedSupernet(place(model, rooms), assessment.length)
        with torch.inference_mode():
            ours = original.head(original.hidden(assessment.sample, original.whole))
        _require_outputs(model, assessment.sample, ours, f"Run a sublayer at a time, {name}")
    assessment.score_original(model, checks_labels=not run.resumes)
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
        shared_config = run.conceal_paths(config)
        draft = run.publishing(shared_config, outcome.metrics)
        run_files = set(draft.iterdir())
        save_pruned(loading.cast(held.pop(), stored_dtype), tokenizer, draft)
        for own, source in assessment.files.items():
            (draft / own).parent.mkdir(exist_ok=True)
            shutil.copyfile(source, draft / own)
        gc.collect()
        _check_saved(draft, assessment, outcome, rooms)
        result = outcome.result | {"original_weights": weights}
        (draft / "README.md").write_text(model_card.readme(result), encoding="utf-8")
        result["files"] = sorted(file.name for file in set(draft.iterdir()) - run_files)
        shared = _without_private(result, run.folder)
        save_choice(draft, shared, outcome.table)
        title = model_card.title(result)
        write_pruning(draft, title, shared, shared_config, outcome.metrics, outcome.table)
        shared |= {"seconds": time.perf_counter() - started} | provenance(run, config, device)
        stored = run.finish(shared | timed_in(config.timer()), keep=outcome.measurements)
        return stored | {key: result[key] for key in ("model", "data", "warnings")}

    return run.world.on_rank0(publish)


def compute_dtype(config: Config) -> torch.dtype:
    """Other precisions are those of a runtime, in which the model is only timed."""
    return torch.bfloat16 if config.eval.precision == "bfloat16" else torch.float32


def check_fit(config: Any, window: int, name: str) -> None:
    """`config` is the model's."""
    if window > (most := longest_input(config)):
        raise InputError(f"{name} takes {most} tokens at most. Lower prune.window from {window}.")


def _check_saved(folder: Path, assessment: Assessment, outcome: Outcome, rooms: Rooms) -> None:
    """Read the saved model back, and hold it to its library and to what the search has scored."""
    model = loading.cast(loading.load_pruned(folder, mapped=False), outcome.expected.dtype)
    assessment.require_saved(folder, model)
    what = "Read back, the pruned model"
    _require_outputs(place(model, rooms), outcome.sample, outcome.expected, what)


@torch.inference_mode()
def _require_outputs(model: Any, tokens: torch.Tensor, expected: torch.Tensor, what: str) -> None:
    """The search runs transformers' modules one by one, and their internals change."""
    found = raw_output(model(**model_inputs(model, tokens)))
    if not found.isfinite().all():
        raise InputError("The model's outputs are not finite. Check that its weights are whole.")
    error = (found - expected).norm().item() / max(expected.norm().item(), 1e-12)
    if not error < (1e-3 if expected.dtype == torch.float32 else 0.05):
        raise InputError(
            f"{what} has logits that are off by {error:.1%}, so nothing was kept. This version of "
            "transformers may not be supported."
        )


def _without_private(result: Result, folder: Path) -> Result:
    """The run's folder is the model's, which people share: no path, and no name of a data file."""
    data = {key: value for key, value in result["data"].items() if key not in ("notes", "splits")}
    return result | {
        "model": conceal_local(result["model"]),
        "data": data | {"source": conceal_local(data["source"])},
        "warnings": [text.replace(f"{folder}{os.sep}", "") for text in result["warnings"]],
    }
