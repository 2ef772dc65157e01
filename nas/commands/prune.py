"""The prune command, and `load_pruned` for the model that it saves."""

from pathlib import Path
from typing import Any

from ...evaluate.data.sources import find_source
from ...evaluate.runtime.extras import require_installed
from ...evaluate.runtime.world import launched_rank
from ...search_spaces import InputError
from ...supernet.pretrained.families import OWN, read_foreign_config
from ...supernet.pretrained.hub import describe, find_model, model_file
from ..config.loading import ConfigSource, Overrides, flatten, load_config
from ..config.schema import Config
from ..runs.manifest import Manifest, config_to_resume
from ..runs.new_run import new_run
from ..runs.pruned import original_of, with_original
from ..runs.run import Result, Run
from .common import join_world
from .prune_tasks import (
    as_transformers,
    is_finetuned_run,
    open_examples,
    task_defaults,
    with_defaults,
)

# What a pruning to another budget does not take over from the earlier one.
_OF_ONE_BUDGET: Result = {
    "search.budget": None,
    "search.cache_budget": None,
    "prune.drop_attention": None,
    "prune.keep": None,
    "prune.heal.steps": 0,
}
_OF_THE_DATA = {"prune.lengths": (), "finetune.valid": None}


def prune(
    model: str | Path,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    costs: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> Result:
    """Narrow or remove the sublayers of a Hugging Face model, given by name or as a folder.

    Give `search.budget`, `prune.drop_attention` or, for a model with a task, `prune.keep`. The run
    folder is also the smaller model's. `costs` is the table of another pruning of this model. If
    `model` is itself a pruning, another budget applies to its original, and `prune.heal.steps`
    alone heals it further.
    """
    name = find_model(model)
    resumed = config_to_resume(config, out, resume)
    is_fresh = resumed is config  # Otherwise the settings are a run's, with all defaults in them.
    asked = load_config(resumed, overrides)
    earlier, heals_on = _earlier(name, asked, out, resume)
    if asked.prune.original and not earlier:
        raise InputError(f"prune.original is for going on from a pruned run, and {model} is none.")
    if earlier:
        if out is not None and earlier.folder == Path(out).resolve():
            raise InputError(f"{out} is the model's own folder. Choose another --out.")
        name = find_model(model := original_of(with_original(earlier, asked.prune.original)))
        if not resumed:
            changes = {} if heals_on else _OF_ONE_BUDGET
            other_data = _OF_THE_DATA if "data.source" in flatten(overrides or {}) else {}
            resumed, is_fresh = earlier.whole_config(changes | other_data), False
    settings = _with_method(load_config(resumed, overrides), config_to_resume(None, out, resume))
    if settings.task_kind.encoder:
        raise InputError("prune takes its loss from the model: leave task out.")
    if [settings.prune.drop_attention, settings.prune.keep, settings.search.budget].count(
        None
    ) != 2:
        raise InputError(
            "Say how much may go: give either --budget or --drop-attention, or for a classifier or "
            "an embedder --keep."
        )
    if settings.data.tokenizer != "auto" or settings.data.max_vocabulary:
        raise InputError("A pretrained model keeps its tokenizer: leave the data's own out.")
    require_installed("transformers", "prune", "Pruning")
    find_source(settings.data.source)
    if out is not None and Path(name) == Path(out).resolve():
        raise InputError(f"{out} is the model's own folder. Choose another --out.")
    name, trained_with = as_transformers(name) if is_finetuned_run(name) else (name, {})
    content = read_foreign_config(model_file(name, "config.json"))
    family, layers = describe(name, content, str(model))
    _require_possible(settings, content["model_type"], layers, family.masked, str(model))
    if family.task and is_fresh:
        defaults = task_defaults(name, family) | trained_with
        settings = with_defaults(settings, defaults, config, overrides)
    if family.task:
        settings, dataset = open_examples(family.task, settings)
    else:
        _require_for_language(settings, str(model))
        dataset = None
    settings = load_config(settings, {"search.slots": 2 * layers, "search.blocks": "sfi"})
    inputs = [file for file in Path(name).glob("*") if file.is_file()]
    table = None if costs is None else Path(costs)
    if launched_rank() is not None and not heals_on:
        raise InputError(
            "Only healing runs under torchrun. Prune in one process first, then start "
            "'prune RUN --heal STEPS' under torchrun."
        )
    with new_run("prune", out, overwrite, resume, join_world(), [*inputs, table]) as run:
        from ..jobs import prune as job
        from ..jobs.prune_steps import Start

        result = job.prune(run, Start(name, family, table, earlier, heals_on, dataset), settings)
    _require_kept(result, settings)
    return result


def _require_kept(result: Result, settings: Config) -> None:
    """The run is saved by now, so that its measurements serve another attempt."""
    if (keep := settings.prune.keep) and result["kept"] < keep:
        out = result["out"]
        raise InputError(
            f"The pruned model keeps {result['kept']:.1%} on the scored examples, and not "
            f"{keep:.1%}. It is in {out} all the same, and report.html has the budgets that were "
            f"tried. Give more examples, or go on with 'parsearch prune {out} --heal 300' or with "
            f"a --budget above {result['budget']}."
        )


def _require_possible(settings: Config, kind: str, layers: int, encodes: bool, model: str) -> None:
    own, search = settings.prune, settings.search
    if (own.drop_attention or 0) >= layers:
        raise InputError(f"{model} has {layers} attention sublayers, and one of them must stay.")
    if encodes and search.cost == "cache":
        raise InputError(f"{model} is an encoder, which has no cache. Choose another search.cost.")
    if encodes and search.cost == "decode":
        raise InputError(
            f"{model} is an encoder, which generates no tokens. Choose another budget."
        )
    if encodes and search.cache_budget is not None:
        raise InputError(f"{model} is an encoder, which has no cache. Leave its budget out.")
    if kind == "lfm2" and own.method != "narrow":
        raise InputError(f"{model} has convolutions, which only --method narrow can prune.")
    if kind == "modernbert" and own.method not in ("narrow", "last"):
        raise InputError(f"The first attention of {model} must stay. Use --method narrow.")
    if kind == OWN and own.stock:
        raise InputError(f"No stock class holds {model}, even whole. Leave --stock out.")


def _require_for_language(settings: Config, model: str) -> None:
    given: Result = {"--keep": settings.prune.keep, "prune.lengths": settings.prune.lengths}
    given |= {"--valid": settings.finetune.valid, "prune.heal.augment": settings.prune.heal.augment}
    for name in filter(given.get, given):
        raise InputError(
            f"{name} is for classifiers and embedders, and {model} is a language model."
        )
    precision = settings.eval.precision
    if settings.runtime == "torch" and precision not in ("float32", "bfloat16"):
        raise InputError(f"prune computes in float32 or bfloat16, not in {precision}.")
    settings.timer().require()


def _earlier(
    name: str, asked: Config, out: str | Path | None, resume: bool
) -> tuple[Run | None, bool]:
    """The pruning in the folder `name` if this one goes on from it, and whether by healing.

    A stock model that only lost whole layers is pruned further, as any other model would be.
    """
    if not all(Path(name, own).is_file() for own in ("result.json", "config.yaml", "costs.json")):
        return None, False
    run = Run.open(name, "prune")
    heals_on = not (asked.search.budget or asked.prune.drop_attention or asked.prune.keep)
    if resume and out is not None and Manifest.path(Path(out)).exists():
        heals_on = "heals" in Manifest.read(Path(out)).arguments
    if heals_on and not asked.prune.heal.steps:
        raise InputError(f"{name} is pruned already. Give another --budget, or --heal it further.")
    goes_on = heals_on or run.result["method"] == "narrow" or not run.result["stock"]
    return run if goes_on else None, heals_on


def _with_method(settings: Config, began_with: ConfigSource) -> Config:
    """`auto` resolved. A resumed run keeps the method that it began with."""
    own = settings.prune
    method = own.method
    if method == "auto" and isinstance(began_with, Config):
        method = began_with.prune.method
    elif method == "auto":
        method = "narrow" if own.drop_attention is None else "gates"
    if method == "narrow" and own.drop_attention is not None:
        raise InputError("--drop-attention removes whole sublayers. Add --method gates.")
    if method != "narrow" and own.keep:
        raise InputError(f"--keep needs --method narrow, not the method {method}.")
    if method != "narrow" and own.stock:
        raise InputError(f"--stock needs --method narrow and a --budget, not the method {method}.")
    if method != "narrow" and settings.search.cache_budget is not None:
        raise InputError(
            f"The method {method} takes one budget. Use --method narrow, or for the cache alone "
            "--set search.cost=cache."
        )
    return load_config(settings, {"prune.method": method})


def load_pruned(run: str | Path) -> tuple[Any, Any]:
    """The transformers model of a pruned folder, and its tokenizer. No code in the folder runs."""
    is_copy = Path(run, "config.json").exists() and not Path(run, "config.yaml").exists()
    folder = Path(run) if is_copy else Run.open(run, "prune").folder
    require_installed("transformers", "prune", "Pruning")
    from ...supernet.pretrained import loading

    model = loading.load_pruned(folder)
    return model, loading.load_tokenizer(folder, model.config)
