"""The export command. A new format for models is a module in `nas/exporters`, and an entry here."""

import json
from importlib import import_module
from pathlib import Path
from typing import NamedTuple

import numpy as np
import yaml

from ...evaluate.runtime.extras import require_installed
from ...evaluate.runtime.files import write_text
from ...search_spaces import Architecture
from ...search_spaces.errors import InputError, suggest
from ...search_spaces.patterns import repeated, stretched
from ...supernet.convert import x_transformers
from ..config.loading import load_config
from ..config.schema import Config
from ..costs.budgets import budget_limit, price, search_space
from ..costs.table import CostTable
from ..runs.derived import note_derived
from ..runs.outputs import input_files, require_output
from ..runs.results import SearchResult
from ..runs.run import TRAINED, Result, Run


class ModelFormat(NamedTuple):
    """Its module in `nas/exporters` has its name, and a function `write(run, out, precision)`."""

    title: str
    extra: str  # that installs its libraries
    libraries: tuple[str, ...]


TEXT_FORMATS = "string", "json", "yaml", "x-transformers"
MODEL_FORMATS = {
    "onnx": ModelFormat("ONNX", "onnx", ("onnx", "onnxscript", "onnxruntime")),
    "gguf": ModelFormat("GGUF", "export", ("gguf",)),
    "transformers": ModelFormat("transformers", "export", ("transformers",)),
}
_MOST_SAMPLES = 100_000


def export(
    run: str | Path,
    *,
    budget: str | float | None = None,
    format: str = "string",
    samples: int = 0,
    seed: int = 0,
    slots: int | None = None,
    stretch: bool = False,
    precision: str | None = None,
    out: str | Path | None = None,
) -> Result:
    """A run's architecture, or a search's most probable one within another `budget`.

    `samples` draws strings from a search's distribution. `text` holds the result in `format`,
    and `string` the architecture as the commands take it, with its width if that was chosen.
    `slots` repeats the string to that many blocks, or with `stretch` lengthens its runs of blocks.
    "onnx", "gguf" and "transformers" write a trained or pruned model to `out`, by default into its
    own folder. A GGUF file has `precision`, by default the run's `eval.precision`.
    """
    if format not in (formats := [*TEXT_FORMATS, *MODEL_FORMATS]):
        raise InputError(f"There is no format '{format}'. {suggest(format, formats)}")
    if not 0 <= samples <= _MOST_SAMPLES or seed < 0:
        raise InputError(f"Ask for 0 to {_MOST_SAMPLES:,} samples, with a seed of 0 or more.")
    if samples and format not in ("string", "json", "yaml"):
        raise InputError(f"The format {format} holds one architecture, so it takes no --samples.")
    if slots is not None and (samples or format in MODEL_FORMATS):
        raise InputError("--slots gives one new string, so it takes neither --samples nor a model.")
    if precision and format not in MODEL_FORMATS:
        raise InputError(f"The format {format} holds no weights, so it takes no --precision.")
    if stretch and slots is None:
        raise InputError("--stretch needs --slots, the number of blocks to stretch to.")
    needs_search = budget is not None or samples
    opened = Run.open(run, "search", *(() if needs_search else (*TRAINED, "prune")))
    if format in MODEL_FORMATS:
        if opened.kind == "search" and opened.result.model and not needs_search:
            opened = Run.open(run, *TRAINED)
        return _export_model(opened, format, out, precision)
    config = opened.config()
    if out is not None:
        require_output(Path(out), input_files(config))

    if opened.kind == "search":
        result, warnings = _best_within(opened, config, budget, samples, seed)
    else:
        architecture = Architecture(opened.result.architecture)
        result, warnings = _describe(architecture) | {"d_model": config.model.d_model}, []
    width = result["d_model"]
    if slots is not None:
        deeper = (stretched if stretch else repeated)(Architecture(result["architecture"]), slots)
        result = _describe(deeper) | {"d_model": width}
        warnings.append("Not yet verified: the deeper model has been neither trained nor timed.")
    suffix = f"@{width}" if opened.result.chosen_width else ""
    result["string"] = (result.get("kept") or result["architecture"]) + suffix
    if samples:
        result["samples"] = [sample + suffix for sample in result["samples"]]
    result |= _as_text(result, format, config.at_width(width))
    if out is not None:
        write_text(Path(out), result["text"] + "\n")
        note_derived(opened.folder, [out])
    return result | {"warnings": warnings + result.get("warnings", [])}


def _export_model(run: Run, name: str, out: str | Path | None, precision: str | None) -> Result:
    config, (title, extra, libraries) = run.config(), MODEL_FORMATS[name]
    if not (config.task_kind.has_onnx if name == "onnx" else config.task_kind.portable):
        other = " Try --format onnx." if config.task_kind.has_onnx else ""
        raise InputError(f"A model for the task {config.task} has no export to {title}.{other}")
    if run.kind == "search":
        raise InputError(
            f"{title} needs a trained model. First run 'parsearch train {run.folder}'."
        )
    for library in libraries:
        require_installed(library, extra, f"The format {name}")
    written = import_module(f"..exporters.{name}", __package__).write(run, out, precision)
    note_derived(run.folder, written["files"])
    return _describe(Architecture(run.result.architecture)) | written


def _describe(architecture: Architecture) -> Result:
    """The cost is None here, since only a search has a cost table."""
    blocks = [str(spec) for spec in architecture]
    return {"architecture": str(architecture), "blocks": blocks, "cost": None}


def _as_text(result: Result, format: str, config: Config) -> Result:
    """`text`, and any further fields of the result."""
    if format == "string":
        return {"text": "\n".join(result.get("samples", [result["string"]]))}
    if format == "json":
        return {"text": json.dumps(result, indent=2)}
    if format == "yaml":
        return {"text": yaml.safe_dump(result, sort_keys=False).rstrip()}
    arguments = x_transformers.decoder_arguments(Architecture(result["architecture"]), config.model)
    return {
        "arguments": arguments,
        "activation": config.model.activation,
        "text": x_transformers.as_python(arguments, config.model),
        "warnings": x_transformers.differences(config.model),
    }


def _best_within(
    run: Run[SearchResult], config: Config, budget: str | float | None, samples: int, seed: int
) -> tuple[Result, list[str]]:
    """A search's architecture within `budget`, from its stored logits, and warnings on it."""
    settings = searched = config.search
    if budget is not None:
        settings = load_config(config, {"search.budget": budget}).search
    table, logits = CostTable.load(run.folder / "costs.json"), np.array(run.result.logits)
    blocks = [candidate["block"] for candidate in run.result.candidates]
    if (len(logits), blocks) != (searched.slots, list(map(str, searched.candidates))):
        raise InputError(
            f"{run.folder} searched {len(logits)} slots with the blocks {''.join(blocks)}, but "
            f"its config.yaml has search.slots={searched.slots} and search.blocks="
            f"{searched.blocks}. Put those back."
        )
    limit = budget_limit(table, settings)
    recommended: Result = run.result.as_dict() | {"budget": searched.budget}
    raced = [recommended, *run.result.front]
    winners = [w for w in raced if budget_limit(table, searched.with_budget(w["budget"])) == limit]
    # The logits are those of the supernet that has the recommendation's width.
    chosen = winners[0] if winners and not samples else recommended
    width = chosen["d_model"] if run.result.chosen_width else config.model.d_model
    table = table.at_width(width)
    space = search_space(table, settings)
    architecture, kept, warnings = Architecture(chosen["architecture"]), chosen.get("kept"), []
    if not (as_searched := bool(winners) and chosen is winners[0]):
        path = space.best(logits)[0]
        architecture, kept = space.architecture(path), space.spell(path)
        warnings.append(
            "Not yet verified: the search had another budget, so this model has been neither "
            "trained nor timed. Check it with 'parsearch compare'."
        )
    result = _describe(architecture) | {"d_model": width} | price(table, architecture, settings)
    result |= {"metric": table.metric, "budget": settings.budget, "as_searched": as_searched}
    if settings.within:
        result["kept"] = kept
    if samples:
        draw, random = space.sampler(logits), np.random.default_rng(seed)
        spell = space.spell if settings.within else space.architecture
        result["samples"] = [str(spell(draw(random))) for _ in range(samples)]
    return result, warnings
