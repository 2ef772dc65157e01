"""The model of a finished run, trained here or pruned, behind one interface: see `base.py`."""

from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from ...evaluate.data import Tokenizer
from ...evaluate.runtime.files import read_json
from ...search_spaces import InputError
from ...supernet import Model
from ..runs.run import FORMAT_VERSION, TRAINED, Run
from .base import SavedModel
from .trained import TrainedModel


def model_of(run: Run) -> SavedModel:
    if run.kind != "prune":
        return TrainedModel(run)
    from .pruned import PrunedModel  # This needs transformers.

    return PrunedModel(run)


def is_pruned_run(name: object) -> bool:
    with suppress(InputError, OSError, ValueError):  # A long string is no file name.
        return read_json(Path(str(name), "result.json"), FORMAT_VERSION).get("kind") == "prune"
    return False


def any_pruned(names: Iterable[object]) -> bool:
    return any(map(is_pruned_run, names))


def load_model(run: str | Path) -> tuple[Model, Tokenizer]:
    """The model of a trained, imported or fine-tuned run, in evaluation mode, and its tokenizer."""
    model = TrainedModel(Run.open(run, *TRAINED))
    return model.read(), model.tokenizer


def load_pruned(run: str | Path) -> tuple[Any, Any]:
    """The transformers model of a pruned folder, and its tokenizer. No code in the folder runs."""
    from .pruned import loading

    is_copy = Path(run, "config.json").exists() and not Path(run, "config.yaml").exists()
    folder = Path(run) if is_copy else Run.open(run, "prune").folder
    model = loading.load_pruned(folder)
    return model, loading.load_tokenizer(folder, model.config)
