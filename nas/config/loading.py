"""Builds a config from defaults, then a preset, a YAML file or a run, then single overrides."""

import math
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any

import yaml
from pydantic import BaseModel, ValidationError

from ...evaluate.config import TrainConfig
from ...evaluate.data.tokenization.vocabulary import LEARNED
from ...evaluate.runtime.files import require_version, write_text
from ...evaluate.runtime.ownership import complete_replacement
from ...evaluate.runtime.private import reveal
from ...evaluate.runtime.stored import upgrade_settings
from ...evaluate.tasks.registry import TASKS
from ...search_spaces.errors import InputError, suggest
from ...search_spaces.plugins import StoredName, looks_like_a_run
from .schema import OF_THE_TASK, Config, module_names

FORMAT_VERSION = 1
PRESETS = Path(__file__).parents[2] / "experiments" / "configs"
NO_SETTINGS = "tiny"  # the preset that changes none of the schema's defaults
_MOST_BYTES = 2**20
_MOST_EXPANDED = 2**21  # YAML nodes and characters, with every alias written out

ConfigSource = Config | str | Path | None
Overrides = Mapping[str, Any] | None


def load_config(source: ConfigSource = None, overrides: Overrides = None) -> Config:
    """`source` is a preset's name, a YAML file, a run folder or a config.

    `overrides` has dotted keys, as in `{"model.d_model": 128}`. Without a source, the task
    brings its own preset, if it has one: `modern` for a language model.
    """
    given = flatten(overrides or {})
    kind = TASKS.get(str(given.get("task", "lm")))
    values = read_settings(source or (kind.preset if kind else None))
    if "task" in given:
        values = {k: v for k, v in values.items() if k.removeprefix("model.") not in OF_THE_TASK}
    try:
        return Config.model_validate(_nest(_overridden(values, given)))
    except ValidationError as error:
        raise InputError("\n".join(dict.fromkeys(map(_explain, error.errors())))) from None


def _overridden(values: dict[str, Any], given: dict[str, Any]) -> dict[str, Any]:
    """`values` with `given` applied. Settings that depend on a changed one are reset or scaled."""
    kept = dict(values)
    changed = {key for key in given if str(given[key]) != str(values.get(key))}
    if changed & {"data.tokenizer", "data.max_vocabulary"}:
        kept.pop("model.vocabulary", None)
    if "data.tokenizer" in changed and str(given["data.tokenizer"]) not in ("auto", *LEARNED):
        kept.pop("data.max_vocabulary", None)
    with suppress(KeyError, TypeError, ValueError, ArithmeticError):  # The config reports those.
        # A smaller batch keeps the size of its micro-batches.
        share = min(1, int(given["train.batch_size"]) / int(values["train.batch_size"]))
        kept["train.accumulation"] = max(1, math.ceil(share * int(values["train.accumulation"])))
    return kept | given


def read_settings(source: ConfigSource) -> dict[str, Any]:
    """The settings in `source`, by dotted key. Their values are not checked yet."""
    if isinstance(source, Config):
        return flatten(source.model_dump()) | {"plugins": source.plugins}
    return _read(source or NO_SETTINGS)


def as_stored(values: Mapping[str, Any], folder: Path) -> dict[str, Any]:
    """A stored run's settings, with its `plugins` marked so that they are not imported unasked."""
    names = module_names(values.get("plugins"))
    if isinstance(names, list | tuple) and all(isinstance(name, str) for name in names):
        plugins = [StoredName.of(name, folder) for name in names]
        return upgrade_settings(reveal(dict(values))) | {"plugins": plugins}
    raise InputError(f"The plugins of the run in {folder} are not a list of names.")


def save_config(config: Config, path: Path) -> None:
    values = {"format_version": FORMAT_VERSION} | config.model_dump(mode="json")
    write_text(path, yaml.safe_dump(values, sort_keys=False, allow_unicode=True))


def _read(source: str | Path) -> dict[str, Any]:
    """The settings of a preset or a file, by dotted key, with those of the preset it names."""
    presets = {path.stem: path for path in sorted(PRESETS.glob("*.yaml"))}
    # A run may be in a folder with a preset's name.
    is_path = isinstance(source, Path) and source.exists()
    path = Path(source) if is_path else presets.get(str(source), Path(source))
    if is_folder := path.is_dir():
        complete_replacement(path)
        path /= "config.yaml"
    if not path.is_file():
        raise InputError(
            f"'{path}' is neither a preset nor a file. {suggest(str(source), presets)}"
        )
    values = _parse(path)
    if is_folder or (path.name == "config.yaml" and looks_like_a_run(path.parent)):
        values = as_stored(values, path.parent)
    require_version(values.pop("format_version", FORMAT_VERSION), FORMAT_VERSION, path)
    if "preset" not in values:
        return flatten(values)
    if (parent := str(values.pop("preset"))) not in presets:
        raise InputError(f"{path} names the unknown preset '{parent}'. {suggest(parent, presets)}")
    return _overridden(_read(parent), flatten(values))


def _parse(path: Path) -> dict[str, Any]:
    if path.stat().st_size > _MOST_BYTES:
        raise InputError(f"{path} is too large for a config: the limit is 1 MB.")
    try:
        with path.open("rb") as file:
            values = read_yaml(file)
    except ValueError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(values, dict | None):
        raise InputError(f"{path} must hold settings by name, as in 'train: {{steps: 500}}'.")
    return values or {}


def _keys(schema: type[BaseModel], prefix: str = "") -> Iterator[str]:
    for name, field in schema.model_fields.items():
        if isinstance(field.default, BaseModel):
            yield from _keys(type(field.default), f"{prefix}{name}.")
        elif f"{prefix}{name}" == "search.recipe":
            recipe = TrainConfig.model_fields.keys() - {"steps", "second_phase"}
            yield from (f"search.recipe.{key}" for key in sorted(recipe))
        else:
            yield prefix + name


KEYS = tuple(_keys(Config))


def flatten(values: Mapping[Any, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for name, value in values.items():
        key = f"{prefix}{name}"
        inside = [known for known in KEYS if known.startswith(f"{key}.")]
        if key in KEYS:
            flat[key] = value
        elif not inside:
            raise InputError(f"There is no setting '{key}'. {_nearest(key)}")
        elif isinstance(value, Mapping | None):
            flat |= flatten(value or {}, f"{key}.")
        else:
            raise InputError(f"'{key}' is a group of settings, such as '{inside[0]}'.")
    return flat


def _nearest(key: str) -> str:
    section, _, name = key.rpartition(".")
    groups = dict.fromkeys(known.rpartition(".")[0] for known in KEYS if "." in known)
    namesakes = [known for known in KEYS if known.endswith(f".{name}")]
    if namesakes and (not section or section in groups):
        return f"Did you mean {' or '.join(map(repr, namesakes))}?"
    return suggest(key, [*KEYS, *groups])


def _nest(flat: Mapping[str, Any]) -> dict[str, Any]:
    nested: dict[str, Any] = {}
    for key, value in flat.items():
        *sections, name = key.split(".")
        place = nested
        for section in sections:
            place = place.setdefault(section, {})
        place[name] = value
    return nested


def _explain(error: Any) -> str:
    key = ".".join(map(str, error["loc"]))
    message = error["msg"].removeprefix("Value error, ")
    if error["type"] != "value_error" and isinstance(error["input"], str | int | float):
        message += f", not {error['input']!r}"
    return f"{key}: {message}" if key else message


def read_yaml(source: str | IO[bytes]) -> Any:
    """Parse YAML safely. Raises ValueError for anything malformed."""
    try:
        return yaml.load(source, _Loader)
    except (yaml.YAMLError, RecursionError) as error:
        raise ValueError(str(error)) from None


class _Loader(yaml.SafeLoader):
    """Also refuses repeated keys, and aliases that expand too far (a YAML bomb)."""

    def construct_yaml_bool(self, node: yaml.ScalarNode) -> Any:
        """As in YAML 1.2, "no" is a text, such as Norwegian. A switch still takes it."""
        return {"true": True, "false": False}.get(node.value.lower(), node.value)

    def construct_document(self, node: yaml.Node) -> Any:
        if _expanded_size(node, {}) > _MOST_EXPANDED:
            raise yaml.YAMLError(f"its aliases expand to more than {_MOST_EXPANDED:,} characters")
        return super().construct_document(node)

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        seen = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode) or key.value in seen:
                problem = "found a key that is given twice, or is not a name"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(key.value)
        return super().construct_mapping(node, deep)


_Loader.add_constructor("tag:yaml.org,2002:bool", _Loader.construct_yaml_bool)


def _expanded_size(node: yaml.Node, known: dict[yaml.Node, float]) -> float:
    if isinstance(node, yaml.ScalarNode):
        return 1 + len(node.value)
    if node not in known:
        known[node] = float("inf")  # It stays infinite if the node contains itself.
        mapping = isinstance(node, yaml.MappingNode)
        children = [part for pair in node.value for part in pair] if mapping else node.value
        known[node] = 1 + sum(_expanded_size(child, known) for child in children)
    return known[node]
