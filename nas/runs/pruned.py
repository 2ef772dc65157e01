"""A pruned run's model, or the original that it was cut from, as a command's argument."""

import hashlib
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ...evaluate.runtime.private import is_concealed
from ...search_spaces import InputError
from ...supernet.pretrained.hub import find_model
from .manifest import Manifest
from .run import Result, Run

if TYPE_CHECKING:
    import torch

FULL = "full"


class Listed(NamedTuple):
    run: Run
    is_original: bool = False

    @property
    def name(self) -> str:
        return original_of(self.run) if self.is_original else str(self.run.folder)

    @property
    def row(self) -> Result:
        """What names it in a result."""
        key = "baseline" if self.is_original else "architecture"
        return {"architecture": self.run.result[key], "name": self.name}

    def load(self, dtype: "torch.dtype", device: "torch.device") -> tuple[Any, Any]:
        """The transformers model and its tokenizer. One that would not fit is refused."""
        from ...evaluate.measure.memory import Footprint
        from ...supernet.pretrained import loading
        from ...supernet.pretrained.families import family_of
        from ...supernet.pretrained.placement import place

        count = self.run.result["parameters_before" if self.is_original else "parameters_after"]
        advice = "Give fewer models at once" + (
            ", or add --precision bfloat16." if dtype.itemsize > 2 else "."
        )
        rooms = Footprint(count * dtype.itemsize, 0, advice, advice).rooms(device, self.name)
        if self.is_original:
            family = family_of(loading.load_config(self.name))
            model = loading.load_original(self.name, family, mapped=False)
            require_original(self.run, self.name, fingerprint(model))
        else:
            model = loading.load_pruned(self.run.folder, mapped=False)
        tokenizer = loading.load_tokenizer(self.name, model.config)
        return place(loading.cast(model, dtype), rooms), tokenizer


def original_of(run: Run) -> str:
    name = run.result["model"]
    if is_concealed(name) or (Path(name).is_absolute() and not Path(name).exists()):
        where = "on another machine" if is_concealed(name) else f"in {name}, which is gone"
        raise InputError(
            f"The original of {run.folder} was {where}. If you have it, name its folder with "
            "--set prune.original=FOLDER."
        )
    return name


def with_original(run: Run, name: str | None) -> Run:
    """The run, with its original at `name` if that is given: the setting `prune.original`."""
    return Run(run.folder, run.result | {"model": find_model(name)}) if name else run


def fingerprint(model: Any) -> str:
    """A hash of the start of every weight, which tells models apart without reading gigabytes."""
    content = hashlib.sha256()
    for weight in model.parameters():
        content.update(weight.flatten()[:64].float().numpy().tobytes())
    return content.hexdigest()[:16]


def original_weights(run: Run) -> str | None:
    """The `fingerprint` of the run's original. An older run has it in its manifest alone."""
    if "original_weights" in run.result or not Manifest.path(run.folder).exists():
        return run.result.get("original_weights")
    return Manifest.read(run.folder).arguments.get("weights")


def require_original(run: Run, name: str, weights: str) -> None:
    if original_weights(run) not in (None, weights):
        raise InputError(
            f"{name} is no longer the model that {run.folder} was cut from. If you still have "
            "that, name its folder with --set prune.original=FOLDER."
        )
