"""Run folders. `result.json` is written last, so a folder that has one is complete."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Generic, TypeVar

from ...evaluate.runtime.files import read_json
from ...evaluate.runtime.ownership import complete_replacement
from ...evaluate.runtime.private import reveal
from ...evaluate.runtime.stored import missing_settings, upgrade_result
from ...search_spaces import InputError
from ..config.loading import Overrides, load_config, read_settings
from ..config.schema import Config
from .letters import require_same_letters
from .manifest import Manifest
from .results import ChoiceResult, RunResult, check_log, parse_result

FORMAT_VERSION = 1
TRAINED = "train", "import", "finetune"  # the kinds of run that hold one of our models
WINNER = "model"  # in a search's folder: its trained winner, as a run of `train`

Result = dict[str, Any]  # as the public functions return it
R = TypeVar("R", bound=RunResult, covariant=True)


@dataclass(frozen=True)
class Run(Generic[R]):
    """A finished run. Its `kind` is the command that made it."""

    folder: Path
    kind: str
    result: R

    @staticmethod
    def open(folder: str | Path, *kinds: str) -> "Run[Any]":
        """Read a finished run. Refuses one that is not of `kinds`.

        Where a trained model is wanted, a search stands for its trained winner.
        """
        folder = Path(folder)
        complete_replacement(folder)
        if not (path := folder / "result.json").is_file():
            cause = "it has no result.json" if folder.is_dir() else "there is no such folder"
            if Manifest.path(folder).exists():
                cause = f"go on with 'parsearch {Manifest.read(folder).kind} … --resume'"
            raise InputError(f"{folder} is not a finished run: {cause}.")
        content = read_json(path, FORMAT_VERSION)
        if content.get("kind") not in kinds:
            if content.get("kind") == "search" and "model" in content and "train" in kinds:
                return Run.open(folder / WINNER, "train")
            raise InputError(
                f"{folder} is a run of '{content.get('kind')}', and this needs one of "
                f"{' or '.join(map(repr, kinds))}."
            )
        content = reveal(upgrade_result(content, folder))
        return Run(folder, content["kind"], parse_result(content, path))

    def metrics(self) -> list[Result]:
        path = self.folder / "metrics.jsonl"
        try:
            log = [json.loads(line) for line in path.read_bytes().splitlines() if line.strip()]
        except (OSError, ValueError, RecursionError) as error:
            raise InputError(f"Cannot read {path}: {error}.") from None
        if isinstance(self.result, ChoiceResult):
            check_log(log, self.result, path)
        return log

    def config(self) -> Config:
        """The config to use the run with. A trained model's omits its search's candidates."""
        changes = missing_settings(read_settings(self.folder))
        if self.kind in TRAINED:
            changes["search"] = {"blocks": "sfi", "within": None, "encoder_slots": None}
        return self.whole_config(changes)

    def whole_config(self, overrides: Overrides = None) -> Config:
        """The config to start another run from. Reading it loads the plug-ins that it needs.

        The device is not taken over, since this machine may lack it. Nor are the lower learning
        rates of `train --from`, which would starve a training from scratch.
        """
        rates = self.result.as_dict().get("started_from", {}).get("rates", {})
        changes = {f"train.{name}": rate for name, rate in rates.items()} | {"device": "auto"}
        config = load_config(self.folder, {**changes, **(overrides or {})})
        require_same_letters(self.result.as_dict(), self.folder)
        return config
