"""The prune command, and `load_pruned` for the model that it saves."""

from pathlib import Path
from typing import Any

from ...evaluate.data.sources import find_source
from ...evaluate.runtime.extras import require_installed
from ...search_spaces import InputError
from ...supernet.pretrained.families import read_description
from ...supernet.pretrained.hub import find_model, model_file
from ..config.loading import ConfigSource, Overrides, load_config
from ..runs.manifest import config_to_resume
from ..runs.new_run import new_run
from ..runs.run import Result, Run


def prune(
    model: str | Path,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    out: str | Path | None = None,
    overwrite: bool = False,
    resume: bool = False,
) -> Result:
    """Remove sublayers from a Hugging Face model, given by name or as a folder.

    Give `search.budget` or `prune.drop_attention`. The run folder is also the smaller model's.
    """
    name = find_model(model)
    settings = load_config(config_to_resume(config, out, resume), overrides)
    if settings.task_kind.encoder:
        raise InputError("prune takes its loss from the model: leave task out.")
    count = settings.prune.drop_attention
    if (count is None) == (settings.search.budget is None):
        raise InputError("Say how much may go: give either --budget or --drop-attention.")
    if settings.search.cache_budget is not None:
        raise InputError("prune takes one budget. For the cache, add --set search.cost=cache.")
    precision = settings.eval.precision
    if settings.runtime == "torch" and precision not in ("float32", "bfloat16"):
        raise InputError(f"prune computes in float32 or bfloat16, not in {precision}.")
    if settings.data.tokenizer != "auto" or settings.data.max_vocabulary:
        raise InputError("A pretrained model keeps its tokenizer: leave the data's own out.")
    require_installed("transformers", "prune", "Pruning")
    settings.timer().require()
    find_source(settings.data.source)
    if out is not None and Path(name) == Path(out).resolve():
        raise InputError(f"{out} is the model's own folder. Choose another --out.")
    family, layers = read_description(model_file(name, "config.json"), str(model))
    if count is not None and count >= layers:
        raise InputError(f"{model} has {layers} attention sublayers, and one of them must stay.")
    if family.masked and settings.search.cost == "cache":
        raise InputError(f"{model} is an encoder, which has no cache. Choose another search.cost.")
    if family.masked and settings.search.cost == "decode":
        raise InputError(
            f"{model} is an encoder, which generates no tokens. Choose another budget."
        )
    settings = load_config(settings, {"search.slots": 2 * layers, "search.blocks": "sfi"})
    inputs = [file for file in Path(name).glob("*") if file.is_file()]
    with new_run("prune", out, overwrite, resume, inputs=inputs) as run:
        from ..jobs import prune as job

        return job.prune(run, name, family, settings)


def load_pruned(run: str | Path) -> tuple[Any, Any]:
    """The transformers model of a pruned folder, and its tokenizer. No code in the folder runs."""
    folder = Run.open(run, "prune").folder
    require_installed("transformers", "prune", "Pruning")
    from ...supernet.pretrained import loading

    model = loading.load_pruned(folder)
    return model, loading.load_tokenizer(folder, model.config)
