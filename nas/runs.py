"""Run folders. `result.json` is written last, so a folder that has one is complete."""

import json
import os
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..evaluate.data import Tokenizer, load_tokenizer
from ..evaluate.files import read_json
from ..evaluate.ownership import complete_replacement
from ..search_spaces import Architecture, InputError
from ..search_spaces.patterns import NAMED
from .config import Config
from .identity import Identity
from .loading import ConfigSource, Overrides, load_config

if TYPE_CHECKING:
    from ..supernet import Model

FORMAT_VERSION = 1
TRAINED = "train", "import", "finetune"  # the kinds of run that hold a model

Result = dict[str, Any]
Given = Architecture | str | Path  # an architecture, its string, or a run folder


@dataclass(frozen=True)
class Run:
    """A finished run."""

    folder: Path
    result: Result

    @classmethod
    def open(cls, folder: str | Path, *kinds: str) -> "Run":
        """`kinds` are the commands whose runs will do."""
        folder = Path(folder)
        complete_replacement(folder)
        if not (folder / "result.json").is_file():
            cause = "it has no result.json" if folder.is_dir() else "there is no such folder"
            if Identity.path(folder).exists():
                cause = f"go on with 'parsearch {Identity.read(folder).kind} … --resume'"
            raise InputError(f"{folder} is not a finished run: {cause}.")
        result = read_json(folder / "result.json", FORMAT_VERSION)
        if result.get("kind") not in kinds:
            raise InputError(
                f"{folder} is a run of '{result.get('kind')}', and this needs one of "
                f"{' or '.join(map(repr, kinds))}."
            )
        return cls(folder, result)

    def metrics(self) -> list[dict[str, Any]]:
        path = self.folder / "metrics.jsonl"
        try:
            return [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        except (OSError, ValueError) as error:
            raise InputError(f"Cannot read {path}: {error}.") from None

    def model(self) -> "Model":
        from ..supernet.storage import read_model  # This loads PyTorch.

        run_config(self.folder)  # It may bring blocks.
        model = read_model(self.folder / "model.safetensors")
        if model.architecture != Architecture(self.result["architecture"]):
            raise InputError(
                f"{self.folder} is a run of {self.result['architecture']}, but its "
                f"model.safetensors holds {model.architecture}."
            )
        return model


def load_model(run: str | Path) -> tuple["Model", Tokenizer]:
    """The model of a trained, imported or fine-tuned run, in evaluation mode, and its tokenizer."""
    opened = Run.open(run, *TRAINED)
    return opened.model(), load_tokenizer(opened.folder)


def model_config(run: Run, overrides: Overrides) -> Config:
    """The settings of a trained model, with overrides that do not contradict it."""
    own = run_config(run.folder)
    settings = load_config(own, overrides)
    for name, value in settings.model:
        if value != (stored := getattr(own.model, name)):
            raise InputError(f"The model was built with model.{name}={stored}, not {value}.")
    if settings.data.tokenizer != own.data.tokenizer:
        raise InputError("A trained model keeps its tokenizer: leave data.tokenizer out.")
    settings.require_fit(Architecture(run.result["architecture"]))
    return settings


def resolve(
    given: Given | Iterable[Given], config: ConfigSource, overrides: Overrides
) -> tuple[list[Architecture], Config, Run | None]:
    """Strings and run folders as architectures. The first run's config is the default one."""
    strings, runs = [], []
    for item in [given] if isinstance(given, Given) else given:
        if isinstance(item, Architecture) or not _names_a_run(item):
            strings.append(NAMED.get(str(item).lower(), str(item)))
        else:
            runs.append(Run.open(item, "search", *TRAINED))
            strings.append(runs[-1].result["architecture"])
    if not strings:
        raise InputError("Give at least one architecture, such as '(sf)x6'.")
    own = [run_config(run.folder) for run in runs]  # Each config may bring blocks.
    settings = load_config(own[0] if own and config is None else config, overrides)
    plugins = dict.fromkeys(name for each in (settings, *own) for name in each.plugins)
    settings = settings.model_copy(update={"plugins": tuple(plugins)})
    architectures = list(map(Architecture, strings))
    settings.require_fit(spec for architecture in architectures for spec in architecture)
    return architectures, settings, runs[0] if runs else None


def run_config(folder: str | Path) -> Config:
    """A run's settings, but not its device, which this machine may lack."""
    return load_config(Path(folder), {"device": "auto"})


def _names_a_run(item: str | Path) -> bool:
    if isinstance(item, Path) or "/" in item or os.sep in item:
        return True
    with suppress(OSError, ValueError):  # A long string is no file name.
        return (Path(item) / "result.json").is_file()
    return False


def require_picture_format(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Cannot draw into {path}: its name must end in .png, .svg or .pdf.")
