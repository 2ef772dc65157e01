"""Commands between runs and other formats: export and import."""

from pathlib import Path

import numpy as np

from ...evaluate.runtime.files import write_text
from ...search_spaces import Architecture
from ...search_spaces.errors import InputError, suggest
from ...search_spaces.patterns import repeated, stretched
from ..config.loading import ConfigSource, Overrides, flatten, load_config
from ..config.schema import Config
from ..costs.budgets import budget_limit, price, search_space
from ..costs.table import CostTable
from ..runs.derived import note_derived
from ..runs.new_run import new_run
from ..runs.outputs import input_files, require_output
from ..runs.pretrained import PretrainedEncoder
from ..runs.results import has_width
from ..runs.run import TRAINED, Result, Run
from .formats import FORMATS, ModelFormat, TextFormat, describe_architecture

_FILE_ENDINGS = ".pt", ".pth", ".bin", ".ckpt", ".safetensors"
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
    if (kind := FORMATS.get(format)) is None:
        raise InputError(f"There is no format '{format}'. {suggest(format, FORMATS)}")
    if not 0 <= samples <= _MOST_SAMPLES or seed < 0:
        raise InputError(f"Ask for 0 to {_MOST_SAMPLES:,} samples, with a seed of 0 or more.")
    if samples and not (isinstance(kind, TextFormat) and kind.holds_samples):
        raise InputError(f"The format {format} holds one architecture, so it takes no --samples.")
    if slots is not None and (samples or isinstance(kind, ModelFormat)):
        raise InputError("--slots gives one new string, so it takes neither --samples nor a model.")
    if precision and not isinstance(kind, ModelFormat):
        raise InputError(f"The format {format} holds no weights, so it takes no --precision.")
    if stretch and slots is None:
        raise InputError("--stretch needs --slots, the number of blocks to stretch to.")
    asks_search = budget is not None or samples
    found = Run.open(run, "search", *(() if asks_search else (*TRAINED, "prune")))
    config = found.config()
    searched = found.result["kind"] == "search"
    if isinstance(kind, ModelFormat):
        if not config.task_kind.portable:
            raise InputError(f"A model for the task {config.task} has no export to {kind.title}.")
        if searched:
            raise InputError(
                f"{kind.title} needs a trained model. First run 'parsearch train {run}'."
            )
        named = describe_architecture(Architecture(found.result["architecture"]))
        written = kind.write(found, config, out, precision)
        note_derived(found.folder, written["files"])
        return named | written
    if out is not None:
        require_output(Path(out), input_files(config))
    architecture = Architecture(found.result["architecture"])
    result: Result = describe_architecture(architecture) | {"d_model": config.model.d_model}
    warnings: list[str] = []
    if searched:
        result, warnings = _solve(found, config, budget, samples, seed)
    if slots is not None:
        deeper = (stretched if stretch else repeated)(Architecture(result["architecture"]), slots)
        result = describe_architecture(deeper) | {"d_model": result["d_model"]}
        warnings.append("Not yet verified: the deeper model has been neither trained nor timed.")
    width = result["d_model"]
    suffix = f"@{width}" if has_width(found.result) else ""
    result["string"] = (result.get("kept") or result["architecture"]) + suffix
    if samples:
        result["samples"] = [sample + suffix for sample in result["samples"]]
    written = kind.render(result, config.at_width(width))
    if out is not None:
        write_text(Path(out), written["text"] + "\n")
        note_derived(found.folder, [out])
    return result | written | {"warnings": warnings + written.get("warnings", [])}


def _solve(
    found: Run, config: Config, budget: str | float | None, samples: int, seed: int
) -> tuple[Result, list[str]]:
    """A search's architecture within `budget`, from its stored logits, and warnings on it."""
    settings = searched = config.search
    if budget is not None:
        settings = load_config(config, {"search.budget": budget}).search
    table = CostTable.load(found.folder / "costs.json")
    logits = np.array(found.result["logits"])
    blocks = [candidate["block"] for candidate in found.result["candidates"]]
    if (len(logits), blocks) != (searched.slots, list(map(str, searched.candidates))):
        raise InputError(
            f"{found.folder} searched {len(logits)} slots with the blocks {''.join(blocks)}, but "
            f"its config.yaml has search.slots={searched.slots} and search.blocks="
            f"{searched.blocks}. Put those back."
        )
    limit = budget_limit(table, settings)
    raced: list[Result] = [
        found.result | {"budget": searched.budget},
        *found.result.get("front", []),
    ]
    winners = [w for w in raced if budget_limit(table, searched.with_budget(w["budget"])) == limit]
    as_searched = bool(winners)
    # The logits are those of the supernet that has the recommendation's width.
    chosen = winners[0] if winners and not samples else found.result
    width = chosen["d_model"] if "widths" in found.result else config.model.d_model
    table = table.at_width(width)
    space = search_space(table, settings)
    warnings = []
    architecture = Architecture(chosen["architecture"])
    kept = chosen.get("kept")
    if not as_searched or (samples and winners[0] is not raced[0]):
        path = space.best(logits)[0]
        architecture, kept, as_searched = space.architecture(path), space.spell(path), False
        warnings.append(
            "Not yet verified: the search had another budget, so this model has been neither "
            "trained nor timed. Check it with 'parsearch compare'."
        )
    result = describe_architecture(architecture) | {
        "d_model": width,
        **price(table, architecture, settings),
        "metric": table.metric,
        "budget": settings.budget,
        "as_searched": as_searched,
    }
    if settings.within:
        result["kept"] = kept
    if samples:
        draw = space.sampler(logits)
        random = np.random.default_rng(seed)
        spell = space.spell if settings.within else space.architecture
        result["samples"] = [str(spell(draw(random))) for _ in range(samples)]
    return result, warnings


def import_checkpoint(
    checkpoint: str | Path,
    config: ConfigSource = None,
    overrides: Overrides = None,
    *,
    vocabulary: str | Path | None = None,
    out: str | Path | None = None,
    overwrite: bool = False,
) -> Result:
    """Turn a Transformer-XL state dict, or a Hugging Face BERT by name or folder, into a run.

    A Transformer-XL's words come from `vocabulary` (one a line), the checkpoint, or the training
    text in `data.source`. Without any, texts are token ids.
    """
    given = flatten(overrides or {})
    path = Path(checkpoint).expanduser()
    if path.is_dir() or not (path.exists() or path.suffix in _FILE_ENDINGS):
        if vocabulary is not None:
            raise InputError("A BERT brings its tokenizer: leave --vocabulary out.")
        if out is not None and Path(out).resolve() == path.resolve():
            raise InputError(f"{out} is the model's own folder. Choose another --out.")
        pretrained = PretrainedEncoder.of_bert(str(path) if path.is_dir() else str(checkpoint))
        with new_run("import", out, overwrite) as run:
            from ..jobs import convert as job

            return job.import_bert(run, pretrained, config, given)
    asked = load_config(config, {"model.positions": "relative", "model.d_head": 2} | given)
    if not Path(checkpoint).is_file():
        raise InputError(f"There is no checkpoint file {checkpoint}.")
    with new_run("import", out, overwrite, inputs=[checkpoint, vocabulary]) as run:
        from ..jobs import convert as job

        return job.import_checkpoint(run, Path(checkpoint), asked, config, given, vocabulary)
