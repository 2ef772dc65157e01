"""A command's ARCH arguments, which are strings, names or runs, as the networks to build."""

import os
import re
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

from ...evaluate.measure.memory import outline
from ...evaluate.measure.runtimes import Runtime
from ...search_spaces import Architecture, InputError
from ...search_spaces.patterns import NAMED
from ...supernet import Model, ModelConfig
from ..config.loading import ConfigSource, Overrides, flatten, load_config
from ..config.schema import OF_THE_TASK, Config
from ..config.search import WIDEST
from .run import TRAINED, Run

Given = Architecture | str | Path  # an architecture, its string, or a run folder


class Design(NamedTuple):
    """An architecture with the model settings to build it with."""

    architecture: Architecture
    model: ModelConfig
    chosen_width: int | None = None  # if its string or its search has chosen one
    kept: str | None = None  # for a part of a pretrained encoder, as `finetune.keep`

    def outline(self) -> Model:
        return outline(self.architecture, self.model, self.model.vocabulary or 1)

    def build(self, runtime: Runtime) -> Any:
        return runtime.build(self.architecture, self.model, self.model.vocabulary or 1)


@dataclass(frozen=True)
class Designs:
    designs: list[Design]
    config: Config  # the first run's, unless one was given
    runs: list[Run]
    warnings: list[str]

    @property
    def first_config(self) -> Config:
        """`config`, with the first design's model."""
        return self.config.model_copy(update={"model": self.designs[0].model})

    @property
    def search(self) -> Run | None:
        """The first run, if it is a search."""
        return next((run for run in self.runs[:1] if run.kind == "search"), None)

    def inputs(self, kind: str) -> list[Path]:
        """The files that a new run of `kind` must not replace. It may replace one of its kind."""
        return [run.folder / "result.json" for run in self.runs if run.kind != kind]

    def with_vocabulary(self, size: int | None) -> "Designs":
        change = {"vocabulary": size}
        designs = [d._replace(model=d.model.model_copy(update=change)) for d in self.designs]
        return replace(self, designs=designs)

    def identity(self, own_models: bool) -> dict[str, Any]:
        """The manifest's arguments: what must be the same when a comparison is resumed."""
        fields: dict[str, Any] = {
            "architectures": [design.kept or str(design.architecture) for design in self.designs]
        }
        if own_models and any(models := differences(self.designs)):
            fields["models"] = models
        if any(widths := [design.chosen_width for design in self.designs]):
            fields["widths"] = widths
        return fields


def describe_models(designs: Sequence[Design], default: ModelConfig) -> list[dict[str, Any]]:
    """For each design's row in a result: the `model` settings in which any differs from `default`.

    If the designs differ in nothing but their width, the rows also get `d_model`.
    """
    default = default.model_copy(update={"vocabulary": designs[0].model.vocabulary})
    *models, _ = differences([*designs, Design(designs[0].architecture, default)])
    rows: list[dict[str, Any]] = [{"model": model} if model else {} for model in models]
    with suppress(InputError):
        if models[0] and all(d.model == default.at_width(d.model.d_model) for d in designs):
            return [row | {"d_model": row["model"]["d_model"]} for row in rows]
    return rows


def differences(designs: Sequence[Design]) -> list[dict[str, Any]]:
    """For each design, its values of the model settings in which any two differ."""
    models = [design.model.model_dump(mode="json") for design in designs]
    names = [name for name in models[0] if any(m[name] != models[0][name] for m in models)]
    return [{name: model[name] for name in names} for model in models]


def as_list(given: Given | Iterable[Given]) -> list[Given]:
    return [given] if isinstance(given, Given) else list(given)


def resolve(
    given: Given | Iterable[Given],
    config: ConfigSource,
    overrides: Overrides,
    own_models: bool = False,
) -> Designs:
    """The design of each argument, and the config.

    With `own_models`, each run keeps its model settings. Strings take those of the config.
    A string may end in a width, as `sssf@96` does. A search run brings the width that it found.
    """
    if not (items := as_list(given)):
        raise InputError("Give at least one architecture, such as '(sf)x6'.")
    runs, stored, blocks = {}, {}, {}
    for k in (k for k, item in enumerate(items) if names_a_run(item)):
        runs[k] = Run.open(str(items[k]), "search", *TRAINED)
        stored[k] = runs[k].whole_config()
        blocks[k] = Architecture(runs[k].result.architecture)
    settings = load_config(config or next(iter(stored.values()), None), overrides)
    plugins = dict.fromkeys(name for each in (settings, *stored.values()) for name in each.plugins)
    settings = load_config(settings, {"plugins": tuple(plugins)})
    designs = []
    for k, item in enumerate(items):
        built_with = settings
        if k in runs:
            if own_models:
                built_with = _with_own_model(settings, stored[k], overrides, runs[k].folder)
            architecture = blocks[k]
            width = _searched_width(runs[k], stored[k], built_with, overrides)
        else:
            architecture, width = _read_string(str(item))
        built_with = built_with.at_width(width) if width else built_with
        built_with.require_fit(architecture)
        designs.append(Design(architecture, built_with.model, width))
    warnings = []
    shapes = {each.model.model_copy(update={"vocabulary": None}) for each in stored.values()}
    if not own_models and len(shapes) > 1:
        warnings.append(
            "The runs have different model settings, but all are built with those of --config. "
            "Leave it out, and each keeps its own."
        )
    return Designs(designs, settings, list(runs.values()), warnings)


def _read_string(text: str) -> tuple[Architecture, int | None]:
    blocks, at, width = text.partition("@")
    architecture = Architecture(NAMED.get(blocks.lower(), blocks))
    if at and not (re.fullmatch(r"\s*[0-9]{1,6}\s*", width) and 2 <= int(width) <= WIDEST):
        raise InputError(f"After the @ comes a model width from 2 to {WIDEST:,}, as in 'sssf@96'.")
    return architecture, int(width) if at else None


def _searched_width(run: Run, searched: Config, now: Config, overrides: Overrides) -> int | None:
    """The width that the run chose with its blocks, unless the user set another `model.d_model`."""
    asked = "model.d_model" in flatten(overrides or {})
    return None if asked or now.model.d_model != searched.model.d_model else run.result.chosen_width


def _with_own_model(settings: Config, stored: Config, overrides: Overrides, folder: Path) -> Config:
    changes = flatten(overrides or {})
    changes = {key: value for key, value in changes.items() if key.startswith(("model.", "task"))}
    wanted = settings.model.model_dump(include={*OF_THE_TASK})
    if "task" in changes:
        changes |= flatten({"model": wanted})
    elif stored.task != settings.task:
        raise InputError(
            f"{folder} is a model for the task {stored.task}, and the first is for "
            f"{settings.task}. Give runs of one task."
        )
    try:
        return load_config(settings, flatten({"model": stored.model.model_dump()}) | changes)
    except InputError as error:
        raise InputError(f"The model of {folder} does not fit these settings: {error}") from None


def names_a_run(item: Given) -> bool:
    if isinstance(item, Architecture):
        return False
    if isinstance(item, Path) or "/" in item or os.sep in item:
        return True
    with suppress(OSError, ValueError):  # A long string is no file name.
        return (Path(item) / "result.json").is_file()
    return False
