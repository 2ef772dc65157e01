"""The prune command: loads the original, runs pruning/steps.py, and saves and checks the result."""

import gc
import os
import time
from collections import Counter
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any, NamedTuple

import torch

from ..models.pruned import PrunedModel, compute_dtype, fingerprint, require_positions

# isort: split
from ...evaluate.data.cache import digest
from ...evaluate.data.files import locate
from ...evaluate.measure.memory import inference_footprint
from ...evaluate.runtime.device import pick_device
from ...evaluate.runtime.private import conceal_local
from ...evaluate.runtime.progress import Bar, expect, is_showing, show_note
from ...search_spaces import InputError
from ...supernet.pretrained import loading
from ...supernet.pretrained.hub import find_model
from ...supernet.pretrained.network import PretrainedNetwork
from ...supernet.pretrained.placement import Rooms, place
from ...supernet.pretrained.saving import build_pruned, save_pruned
from ...supernet.pretrained.sizes import all_or_nothing, allowed_sizes, feed_forward_sizes
from ...supernet.pretrained.supernet import PretrainedSupernet
from ..config.loading import (
    NO_SETTINGS,
    ConfigSource,
    Overrides,
    flatten,
    load_config,
    read_settings,
)
from ..config.schema import Config
from ..costs.table import CostTable
from ..pruning import pricing
from ..pruning.assessment import Assessment, Perplexities
from ..pruning.calibration import Calibration
from ..pruning.memory import pruning_footprint
from ..pruning.paces import Paces
from ..pruning.plan import Plan
from ..pruning.settings import (
    DECODER_DEFAULTS,
    fit_to_model,
    require_for_family,
    require_settings,
    sliding_defaults,
    task_defaults,
    with_defaults,
    with_method,
)
from ..pruning.sliding import window_sizes
from ..pruning.steps import Pruning, require_logits
from ..pruning.task_metrics import TaskMetrics, open_task, reader_for
from ..reporting import model_card
from ..reporting.report import write_pruning
from ..runs.dry_run import DryRun
from ..runs.manifest import Manifest, config_to_resume
from ..runs.new_run import NewRun, new_run
from ..runs.results import PruneResult
from ..runs.run import TRAINED, Result, Run
from .common import begin, join_world, provenance, save_choice
from .export import export

# What a pruning to another budget, or on other data, does not take over from the earlier one.
_OF_ONE_BUDGET: Result = {
    "search.budget": None,
    "search.cache_budget": None,
    "prune.drop_attention": None,
    "prune.keep": None,
    "prune.heal.steps": 0,
}
_OF_THE_DATA = {"prune.lengths": (), "finetune.valid": None}


class _Start(NamedTuple):
    name: str  # of the original
    task: str | None  # None for a language model
    costs: str | Path | None
    earlier: Run[PruneResult] | None  # another pruning of it
    only_heals: bool  # whether that one's model is healed further, with no new choice


def prune(
    model: str | Path,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    costs: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
    dry_run: bool = False,
) -> Result:
    """Narrow, remove or window the sublayers of a Hugging Face model, given by name or as a folder.

    Give `search.budget`, `prune.drop_attention` or, for a model with a task, `prune.keep`. For
    sliding windows, give `prune.context` with `search.cache_budget` or `search.budget`.

    The run folder is also the smaller model's. `costs` is the table of another pruning of this
    model. If `model` is itself a pruning, another budget applies to its original, and
    `prune.heal.steps` alone heals it further. With `dry_run`, the result is a plan of the work.
    """
    name, changes = find_model(model), flatten(overrides or {})
    _require_other_folder(name, out)
    source = config_to_resume(config, out, resume)
    is_resumed = source is not config
    is_fresh = not is_resumed  # Otherwise the settings are a run's, with all defaults in them.
    asked = load_config(source or NO_SETTINGS, overrides)
    earlier, only_heals = _earlier_pruning(name, asked, out, resume)
    if asked.prune.original and not earlier:
        raise InputError(f"prune.original is for going on from a pruned run, and {model} is none.")
    if earlier:
        name = find_model(model := PrunedModel(earlier).original(asked.prune.original).name)
        _require_other_folder(name, out)
    if earlier and not source:
        reset = {"prune.heal.rounds": 1} | ({} if only_heals else _OF_ONE_BUDGET)
        reset |= _OF_THE_DATA if "data.source" in changes else {}
        reset |= {"prune.method": "auto"} if "prune.context" in changes else {}
        source, is_fresh = earlier.whole_config(reset), False
    settings = load_config(source or NO_SETTINGS, overrides)
    settings = with_method(settings, config_to_resume(None, out, resume))
    require_settings(settings, only_heals)
    stated = changes | ({} if isinstance(config, Config) else read_settings(config))
    if settings.prune.context and changes.get("prune.window"):
        raise InputError("With --context, that is the length of a text: leave prune.window out.")

    with TemporaryDirectory() if dry_run else nullcontext() as scratch:
        name, defaults = _as_transformers(name, scratch)
        settings, family = fit_to_model(settings, name, str(model))
        if settings.prune.context and not (is_resumed or only_heals):
            settings = with_defaults(settings, sliding_defaults(settings.prune.context), stated)
        if family.task and is_fresh:
            settings = with_defaults(settings, task_defaults(name, family.task) | defaults, stated)
        narrows_anew = earlier and not is_resumed and earlier.result.method != "narrow"
        if not family.masked and settings.prune.method == "narrow" and (is_fresh or narrows_anew):
            settings = with_defaults(settings, DECODER_DEFAULTS, stated)
        require_for_family(settings, family, str(model))
        if valid := locate(settings.finetune.valid or ""):
            settings = load_config(settings, {"finetune.valid": str(valid)})

        inputs = [costs, *(file for file in Path(name).glob("*") if file.is_file())]
        with new_run("prune", out, overwrite, resume, join_world(), inputs, dry_run) as run:
            result = _prune(run, _Start(name, family.task, costs, earlier, only_heals), settings)
    # The run is saved by now, so that its measurements serve another attempt.
    if (keep := settings.prune.keep) and not dry_run and result["kept"] < keep:
        raise InputError(
            f"The pruned model keeps {result['kept']:.1%} on the scored examples, and not "
            f"{keep:.1%}. It is in {run.folder} all the same, and report.html has the budgets that "
            f"were tried. Give more examples, or go on with 'parsearch prune {run.folder} --heal "
            f"300' or with a --budget above {result['budget']}."
        )
    return result


def _require_other_folder(name: str, out: str | Path | None) -> None:
    if out is not None and Path(name) == Path(out).resolve():
        raise InputError(f"{out} is the model's own folder. Choose another --out.")


def _earlier_pruning(
    name: str, asked: Config, out: str | Path | None, resume: bool
) -> tuple[Run[PruneResult] | None, bool]:
    """The pruning in the folder `name` if this one goes on from it, and whether only by healing.

    A stock model that only lost whole layers is pruned further, as any other model would be.
    """
    if not all(Path(name, file).is_file() for file in ("result.json", "config.yaml", "costs.json")):
        return None, False
    run: Run[PruneResult] = Run.open(name, "prune")
    search, settings = asked.search, asked.prune
    budgets = search.budget, search.cache_budget, settings.drop_attention, settings.keep
    only_heals = not any([*budgets, settings.context, settings.sliding_window])
    if resume and out is not None and Manifest.path(Path(out)).exists():
        only_heals = "heals" in Manifest.read(Path(out)).arguments
    if only_heals and not asked.prune.heal.steps:
        raise InputError(f"{name} is pruned already. Give another --budget, or --heal it further.")
    goes_on = only_heals or run.result.method in ("narrow", "sliding") or not run.result.stock
    return run if goes_on else None, only_heals


def _as_transformers(name: str, out: str | None) -> tuple[str, Result]:
    """A fine-tuned run is exported, and that is the original from here on. With its settings."""
    if not Path(name, "result.json").is_file() or Path(name, "config.json").exists():
        return name, {}
    run = Run.open(name, "search", "compare", *TRAINED)
    if run.kind != "finetune":
        what = f"a model for the task {run.config().task}" if run.kind in TRAINED else "no model"
        raise InputError(
            f"{name} is a run of '{run.kind}', with {what}. prune takes a Hugging Face "
            "model, such as the folder of 'export --format transformers', or a run of 'finetune'."
        )
    folder, config = export(name, format="transformers", out=out)["out"], run.config()
    show_note(f"The original is the run's model as transformers has it, in {folder}.")
    settings = {f"finetune.{k}": v for k, v in config.finetune if k.endswith("_column")}
    settings |= {"prune.window": config.eval_lengths.segment, "data.column": config.data.column}
    return folder, settings


def _prune(run: NewRun, start: _Start, config: Config) -> Result:
    started, name, earlier = time.perf_counter(), start.name, start.earlier
    device, dtype = pick_device(config.device), compute_dtype(config)
    model_config = loading.load_config(name)
    config.timer().pretrained_fillers(model_config)  # It refuses a model that it cannot load.
    tokenizer = loading.load_tokenizer(name, model_config)
    assessment: Assessment
    if start.task:
        dataset = reader_for(model_config)(config.data, config.finetune).dataset()
        assessment = TaskMetrics(config, open_task(name, model_config, tokenizer, config), dataset)
    else:
        assessment = Perplexities(config, tokenizer, model_config)
    config, data, sample = assessment.config, assessment.data, assessment.sample
    require_positions(model_config, max([config.prune.window, *config.prune.lengths]), name)
    rooms, needed = _require_memory(run, name, model_config, config, assessment.longest)

    narrows = config.prune.method == "narrow"
    is_copied = model_config.dtype != dtype or (narrows and device.type == "cpu")
    model = loading.load_original(name, mapped=not is_copied)
    weights, stored_dtype = fingerprint(model), model.dtype
    if earlier:
        PrunedModel(earlier).require_weights(name, weights)
    healed = {"heals": str(earlier.folder)} if earlier and start.only_heals else {}
    if finished := run.identify(config, data, weights=weights, **healed):
        return finished
    with loading.refusing(f"Cannot run {name}"):
        assessment.require_same_as_library(PretrainedNetwork(loading.cast(model, dtype)))
        windows = window_sizes(config.prune, model_config)
        # The classes that hold windows have one number of heads.
        sizes = (feed_forward_sizes if windows else allowed_sizes) if narrows else all_or_nothing
        original = PretrainedSupernet(place(model, rooms), sizes, windows)
        what = f"Run a sublayer at a time, {name}"
        require_logits(original, sample, _logits(original, sample), what)
    given = pricing.read_table(Path(start.costs), original, config) if start.costs else None
    if run.dry:
        return _planned(run.dry, Paces(original, assessment, timed=True), start, needed)
    if is_showing():
        expect(_plan(Paces(original, assessment, timed=False), start).stages)
    assessment.score_original(original, checks_labels=not run.resumes)

    checkpointer = begin(run, config, device, only_times=True)
    settings = config.prune.model_dump(include={"window", "calibration", "own_text"})
    settings |= config.prune.model_dump(
        include={"stories", "query_prefix", "passage_prefix"}, exclude_defaults=True
    )
    text = data["fingerprints"][data["chosen_on"]]
    identity = digest([weights, text, config.seed, settings, str(dtype)])[:16]
    calibration = Calibration(
        original, tokenizer, assessment.choosing, config.prune, checkpointer, identity
    )
    pruning = Pruning(config, calibration, assessment, stored_dtype, earlier)
    if earlier and start.only_heals:
        table, pruned = (
            CostTable.load(earlier.folder / "costs.json"),
            _reopen(earlier.folder, dtype),
        )
        place(pruned.model, rooms)
        # It is built anew, so that its config says nothing of the earlier folder.
        pruned, fields, log = pruning.heal_further(build_pruned(pruned, pruned.architecture.blocks))
    else:
        pruned, fields, log = pruning.prune(table := pruning.price(given))
    fields |= {"model": name, "masked": original.family.masked, "data": data, "files": []}
    result = PruneResult(**fields, original_weights=weights)
    result.verdict, result.notes = model_card.verdict(result), model_card.notes(result)
    result.warnings = model_card.warnings(result) + checkpointer.warnings
    expected, measurements = _logits(pruned, sample), calibration.files()

    # One model at a time, as the footprint assumes. Modules with hooks wait for the collector.
    to_save = [pruned.model]  # `publish` takes it, so that it is freed before its copy is read.
    del model, original, calibration, pruning, pruned
    gc.collect()

    def publish() -> Result:
        shared_config = run.conceal_paths(config)
        draft = run.publishing(shared_config, log)
        run_files = set(draft.iterdir())
        save_pruned(loading.cast(to_save.pop(), stored_dtype), tokenizer, draft)
        assessment.save_files(draft)
        gc.collect()
        assessment.require_saved(draft, saved := _reopen(draft, dtype))
        place(saved.model, rooms)
        require_logits(saved, sample, expected, "Read back, the pruned model")
        (draft / "README.md").write_text(model_card.readme(result), encoding="utf-8")
        result.files = sorted(file.name for file in set(draft.iterdir()) - run_files)
        shared = _without_private(result, run.folder)
        save_choice(draft, shared, table)
        write_pruning(draft, model_card.title(result), shared, shared_config, log, table)
        last = provenance(run, config, device, config.timer()) | {"runtime": config.runtime}
        last["seconds"] = time.perf_counter() - started
        stored = run.finish(shared.model_copy(update=last), keep=measurements)
        return stored | {"model": result.model, "data": result.data, "warnings": result.warnings}

    with Bar("saving", None):
        return run.world.on_rank0(publish)


def _plan(paces: Paces, start: _Start) -> Plan:
    return Plan(paces, start.only_heals, inherits=bool(start.earlier), has_table=bool(start.costs))


def _planned(dry: DryRun, paces: Paces, start: _Start, needed: int) -> Result:
    """`needed` is the estimate of the bytes, which the few timed passes do not reach."""
    loaded, plan = dry.plan("prune"), _plan(paces, start)
    stages = Counter[str]()
    for label, seconds in plan.stages:
        stages.update({label: float(seconds)})
    weights = sum(weight.nbytes for weight in paces.original.model.parameters())
    return loaded | {
        "tokens": plan.tokens,
        "bytes": loaded["bytes"] - weights + needed,
        "seconds": loaded["seconds"] + stages.total(),
        "stages": dict(stages),
    }


def _require_memory(
    run: NewRun, name: str, model_config: Any, config: Config, longest: int
) -> tuple[Rooms, int]:
    """Before the weights are fetched. Returns each device's room for them, and the peak bytes."""
    outline, device = loading.outline(model_config, name), pick_device(config.device)
    settings = config.prune.model_copy(update={"window": longest})
    footprint = pruning_footprint(outline, settings, compute_dtype(config))
    rooms = footprint.rooms(device, f"Pruning {name}", run.world.sharing_memory(device))
    for lengths in config.pruned_workload.each_call:
        timing = replace(inference_footprint([PretrainedNetwork(outline)], lengths), weights=0)
        timing.require(config.timer().device, lengths.being_timed)
    return rooms, footprint.total


def _reopen(folder: Path, dtype: torch.dtype) -> PretrainedNetwork:
    return PretrainedNetwork(loading.cast(loading.load_pruned(folder, mapped=False), dtype))


@torch.inference_mode()
def _logits(network: PretrainedNetwork, tokens: torch.Tensor) -> torch.Tensor:
    return network.head.logits(network.hidden(tokens))


def _without_private(result: PruneResult, folder: Path) -> PruneResult:
    """The run's folder is the model's, which people share: no path, and no name of a data file."""
    data = {key: value for key, value in result.data.items() if key not in ("notes", "splits")}
    changes = {
        "model": conceal_local(result.model),
        "data": data | {"source": conceal_local(data["source"])},
        "warnings": [text.replace(f"{folder}{os.sep}", "") for text in result.warnings],
    }
    return result.model_copy(update=changes)
