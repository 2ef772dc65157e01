"""Run folders. `result.json` is written last, so a folder that has one is complete."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ...evaluate.data import Tokenizer, load_tokenizer
from ...evaluate.runtime.files import read_json
from ...evaluate.runtime.ownership import complete_replacement
from ...evaluate.runtime.private import reveal
from ...search_spaces import Architecture, InputError
from ..config.loading import BEFORE_THE_SETTING, Overrides, load_config, read_settings
from ..config.schema import Config
from .letters import require_same_letters
from .manifest import Manifest
from .results import check_log, check_result

if TYPE_CHECKING:
    from ...supernet import Model

FORMAT_VERSION = 1
TRAINED = "train", "import", "finetune"  # the kinds of run that hold a model

Result = dict[str, Any]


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
            if Manifest.path(folder).exists():
                cause = f"go on with 'parsearch {Manifest.read(folder).kind} … --resume'"
            raise InputError(f"{folder} is not a finished run: {cause}.")
        result = read_json(folder / "result.json", FORMAT_VERSION)
        if result.get("kind") not in kinds:
            raise InputError(
                f"{folder} is a run of '{result.get('kind')}', and this needs one of "
                f"{' or '.join(map(repr, kinds))}."
            )
        check_result(result, folder / "result.json")
        return cls(folder, reveal(result))

    def metrics(self) -> list[dict[str, Any]]:
        path = self.folder / "metrics.jsonl"
        try:
            log = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot read {path}: {error}.") from None
        check_log(log, self.result, path)
        return log

    def config(self) -> Config:
        """For using the run. A trained model needs no plug-in that only its search had."""
        stated = read_settings(self.folder)
        changes: Result = {k: v for k, v in BEFORE_THE_SETTING.items() if k not in stated}
        if self.result["kind"] in TRAINED:
            changes["search"] = {"blocks": "sfi", "within": None, "encoder_slots": None}
        return self.whole_config(changes)

    def whole_config(self, overrides: Overrides = None) -> Config:
        """For starting another run from this one. It also loads the plug-ins that it needs."""
        config = run_config(self.folder, overrides)
        require_same_letters(self.result, self.folder)
        return config

    def model(self) -> "Model":
        from ...supernet.weights import read_model  # This loads PyTorch.

        self.config()  # This loads the plug-ins whose blocks the model may use.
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
    own = run.config()
    settings = load_config(own, overrides)
    for name in "tokenizer", "max_vocabulary":
        if getattr(settings.data, name) != getattr(own.data, name):
            raise InputError(f"A trained model keeps its tokenizer: leave data.{name} out.")
    for name, value in settings.model:
        if value != (stored := getattr(own.model, name)):
            raise InputError(f"The model was built with model.{name}={stored}, not {value}.")
    settings.require_fit(Architecture(run.result["architecture"]))
    return settings


def run_config(folder: str | Path, overrides: Overrides = None) -> Config:
    """A run's settings, but not its device, which this machine may lack."""
    return load_config(Path(folder), {"device": "auto", **(overrides or {})})


def require_picture_format(path: Path) -> None:
    if path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise InputError(f"Cannot draw into {path}: its name must end in .png, .svg or .pdf.")
