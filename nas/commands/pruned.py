"""`eval`, `generate`, `predict`, `profile` and `compare`, as they work on the runs of `prune`."""

from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ...evaluate.runtime.extras import require_installed
from ...evaluate.runtime.files import read_json
from ...evaluate.tasks.examples import Dataset
from ...evaluate.tasks.pretrained.data import READERS
from ...search_spaces import InputError
from ...supernet.pretrained.hub import find_model
from ..config.loading import ConfigSource, Overrides, flatten, load_config
from ..config.schema import Config
from ..runs.designs import Given
from ..runs.manifest import config_to_resume
from ..runs.new_run import new_run
from ..runs.pruned import FULL, Listed, with_original
from ..runs.run import FORMAT_VERSION, Result, Run

_ALWAYS = "device", "eval.precision", "prune.original"
_SCORING = "data", "prune.window", "prune.scored_windows"
_TIMING = "runtime", "prune.window", "prune.repeats", "profile.repeats"
_EXAMPLES = "data", "prune.window", "finetune"  # This and the next are for a model with a task.
_BATCHES = "profile.batch_size", "prune.lengths"


def has_task(run: Run) -> bool:
    return run.result["kind"] == "prune" and "task" in run.result


def any_pruned(given: Sequence[Given]) -> bool:
    return any(map(_is_pruned, given))


def evaluate(run: Run, overrides: Overrides, split: str | None) -> Result:
    if has_task(run):
        settings = _settings(run, None, overrides, (*_EXAMPLES, "runtime"))
        dataset = _examples(run, settings, split)
        from ..jobs import pruned_tasks

        given = Listed(with_original(run, settings.prune.original))
        return pruned_tasks.evaluate(given, dataset, settings)
    settings = _settings(run, None, overrides, _SCORING)
    from ..jobs import pruned as job

    return job.evaluate(Listed(run), settings, split)


def generate(
    run: Run, prompt: str, overrides: Overrides, chat: bool, stop: bool, **sampling: float | None
) -> Result:
    if run.result["masked"]:
        raise InputError(f"{run.folder} is an encoder, which cannot continue a text.")
    settings = _settings(run, None, overrides, ["seed"])
    from ..jobs import pruned as job

    return job.generate(Listed(run), prompt, settings, chat, stop, **sampling)


def to_predict(run: Run, overrides: Overrides) -> Config:
    if run.result.get("task") not in ("classify", "tag", "span"):
        raise InputError(
            "Of pruned models, predict takes classifiers, taggers and answerers. "
            f"{run.folder}/README.md has the lines that load this one."
        )
    return _settings(run, None, overrides, (*_EXAMPLES, "runtime"))


def to_profile(
    given: Sequence[Given], config: ConfigSource, overrides: Overrides
) -> tuple[list[Listed], Config]:
    models = _listed(given, overrides)
    allowed = *_TIMING, *_BATCHES * has_task(models[0].run)
    settings = _settings(models[0].run, config, overrides, allowed)
    _require_runtime(models[0].run, settings)
    return models, settings


def compare(
    given: Sequence[Given],
    config: ConfigSource,
    overrides: Overrides,
    add: Sequence[str],
    random: int,
    out: str | Path | None,
    overwrite: bool,
    resume: bool,
) -> Result:
    """Nothing is trained. A single run is compared with its original."""
    if random or set(add) - {FULL, "all"}:
        raise InputError("The only rival of a pruned model is its original: --add full.")
    models = _listed(given, overrides)
    if (add or len(models) == 1) and not any(each.is_original for each in models):
        models.append(Listed(models[0].run, is_original=True))
    first = models[0].run
    own = (*_EXAMPLES, *_BATCHES) if has_task(first) else (*_SCORING, "search.cost")
    settings = _settings(first, config_to_resume(config, out, resume), overrides, (*own, *_TIMING))
    _require_runtime(first, settings)
    dataset = _examples(first, settings, None) if has_task(first) else None
    inputs = [each.run.folder / "result.json" for each in models]
    with new_run("compare", out, overwrite, resume, inputs=inputs) as run:
        from ..jobs import pruned as job
        from ..jobs import pruned_tasks

        if dataset:
            return pruned_tasks.compare(run, models, dataset, settings)
        return job.compare(run, models, settings)


def _require_runtime(run: Run, settings: Config) -> None:
    runtime = settings.timer()
    (runtime.require_for_tasks if has_task(run) else runtime.require)()


def _examples(run: Run, settings: Config, split: str | None) -> Dataset:
    """By default those on which the run was scored, or all of other data without splits."""
    reader = READERS[run.result["task"]](settings.data, settings.finetune)
    is_own = run.result["data"]["source"] in (reader.source.name, settings.data.source)
    has_valid = settings.finetune.valid or "valid" in reader.source.files
    return reader.split(split or ("valid" if is_own or has_valid else "all"))


def _is_pruned(item: Given) -> bool:
    with suppress(InputError, OSError, ValueError):  # A long string is no file name.
        return read_json(Path(str(item), "result.json"), FORMAT_VERSION).get("kind") == "prune"
    return False


def _listed(given: Sequence[Given], overrides: Overrides) -> list[Listed]:
    """Beside pruned runs there may be an original, by its name or as `full`."""
    items = [str(item) for item in given]
    moved = flatten(overrides or {}).get("prune.original")
    runs = {k: with_original(Run.open(k, "prune"), moved) for k in items if _is_pruned(k)}
    if len({run.result["masked"] for run in runs.values()}) > 1:
        raise InputError("Give either encoders or decoders, not both.")
    if len({run.result.get("task") for run in runs.values()}) > 1:
        raise InputError("Give models of one task.")
    originals = {run.result["model"]: run for run in runs.values()}
    originals[FULL] = next(iter(runs.values()))

    def original(item: str) -> Listed:
        with suppress(InputError, KeyError):
            return Listed(originals[item if item == FULL else find_model(item)], is_original=True)
        raise InputError(
            f"{item} is no pruned run. Beside those, give only their original, or '{FULL}' for it."
        )

    return [Listed(runs[item]) if item in runs else original(item) for item in items]


def _settings(
    run: Run, config: ConfigSource, overrides: Overrides, allowed: Sequence[str]
) -> Config:
    """The run's own, with only such overrides as mean something here."""
    keys, given = (*_ALWAYS, *allowed), flatten(overrides or {})
    for key in given:
        if key not in keys and key.partition(".")[0] not in keys:
            raise InputError(
                f"{key} does not apply to a pruned model. These do: {', '.join(keys)}."
            )
    require_installed("transformers", "prune", "A pruned model")
    if "profile.repeats" in given:
        given["prune.repeats"] = given["profile.repeats"]
    if "data.source" in given:
        given.setdefault("finetune.valid", None)  # That file belongs to the run's own data.
    settings = load_config(config or run.config(), given)
    if has_task(run) and settings.eval.precision == "int8":
        return settings
    in_torch = settings.runtime == "torch" or "runtime" not in keys
    if in_torch and settings.eval.precision not in ("float32", "bfloat16"):
        if "eval.precision" in given:
            raise InputError("In PyTorch, a pruned model computes in float32 or bfloat16.")
        return load_config(settings, {"eval.precision": "float32"})  # It was another runtime's.
    return settings
