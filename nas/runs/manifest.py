"""A run's manifest: the settings, data and arguments that must not change when it is resumed."""

from pathlib import Path
from typing import Any

from pydantic import ValidationError

from ...evaluate.config import ProfileConfig
from ...evaluate.runtime.files import read_json, write_json
from ...evaluate.runtime.ownership import complete_replacement
from ...evaluate.runtime.private import reveal
from ...evaluate.runtime.stored import missing_settings
from ...evaluate.training.loggers import LOGGERS
from ...search_spaces import InputError
from ...search_spaces.config import Settings
from ..config.loading import ConfigSource, as_stored, flatten, load_config
from ..config.schema import Config

FORMAT_VERSION = 1
FILE = "run.json"
# Where work in progress is kept. A run that replaces another leaves the other's checkpoints alone.
CHECKPOINT, REPLACEMENT = "checkpoint", "checkpoint/replacement"

# These change where or how fast the work is done, and not what it computes. The data's settings
# are free too, because the tokens themselves are compared, and so are pretrained weights.
_FREE = (
    "plugins",
    "pretrained",
    "prune.original",
    "device",
    "workers",
    *LOGGERS,
    "checkpoint.",
    "data.",
    "eval.cuda_graphs",
    "eval.every",
)
_FREE_IN_RECIPES = "accumulation", "activation_checkpointing", "compile", "shard"
_EARLIER_DEFAULT = "train.precision", "float32", "auto"  # Its command line must still resume it.
_UNUSED_IN_TRAINING = "search.", "profile.", "prune.", "runtime"


class Manifest(Settings):
    kind: str
    config: dict[str, Any]
    fingerprints: dict[str, str]  # of the tokens, by split
    arguments: dict[str, Any]
    finished: bool = False

    @staticmethod
    def path(folder: Path) -> Path:
        """The manifest file of the latest run in `folder`."""
        replacing = folder / REPLACEMENT / FILE
        return replacing if replacing.is_file() else folder / CHECKPOINT / FILE

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        content = read_json(cls.path(folder), FORMAT_VERSION)
        try:
            return cls.model_validate(reveal(content))
        except ValidationError:
            raise InputError(f"{cls.path(folder)} is damaged.") from None

    def write(self, path: Path) -> None:
        write_json(path, self.model_dump(), FORMAT_VERSION)

    def settings(self, folder: Path) -> Config:
        """The run's config, with the settings that are newer than the run as it had them."""
        stored = flatten(as_stored(self.config, folder))
        return load_config(Config(), missing_settings(stored) | stored)

    def require_same(self, now: "Manifest", folder: Path) -> None:
        if now.kind != self.kind:
            raise InputError(f"{folder} holds a run of '{self.kind}', not of '{now.kind}'.")
        then = flatten(self.settings(folder).model_dump(mode="json")) | self.arguments
        given = flatten(now.config) | now.arguments
        for each in then, given:  # An unset batch equals its default.
            profile = ProfileConfig(batch_size=each["profile.batch_size"])
            each["profile.batch_size"] = profile.rows(each["search.cost"] == "decode")
        changed = [
            split
            for split, fingerprint in now.fingerprints.items()
            if self.fingerprints.get(split) != fingerprint
        ]
        differences = [f"the {split} text is not the same" for split in changed] + [
            f"{key} was {then.get(key, 'not set')} and is now {given.get(key, 'not set')}"
            for key in then | given
            if then.get(key) != given.get(key)
            and (key, then.get(key), given.get(key)) != _EARLIER_DEFAULT
            and (self._must_keep(key) or (changed and key.startswith("data.")))
        ]
        if differences:
            raise InputError(
                f"Cannot resume {folder}: {'; '.join(differences)}. Put that back, choose another "
                "--out, or start again with --overwrite in place of --resume."
            )

    def _must_keep(self, key: str) -> bool:
        """Whether a resumed run must keep the setting `key`."""
        trains = self.kind in ("train", "finetune")
        if trains and key.startswith(_UNUSED_IN_TRAINING):
            return False
        if trains and key.startswith("eval.") and not self.finished:
            return False
        if key in missing_settings(flatten(self.config)):
            return False
        return not (key.startswith(_FREE) or key.rpartition(".")[2] in _FREE_IN_RECIPES)


def config_to_resume(config: ConfigSource, out: str | Path | None, resume: bool) -> ConfigSource:
    """Without a config of its own, a resumed run has the one that it began with."""
    if config is not None or not resume or out is None:
        return config
    complete_replacement(Path(out))
    if not Manifest.path(Path(out)).exists():
        return None
    return Manifest.read(Path(out)).settings(Path(out))
