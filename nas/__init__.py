"""Finding an architecture. Every command of `parsearch` is one of these functions.

Each returns the dict that its command prints with `--json`, and raises `InputError` on bad input.

`cli` has the options and the printing. To see what a command does, read its file in `commands`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..evaluate.runtime.interrupts import Interrupted
    from ..evaluate.runtime.progress import show_progress
    from .commands.analyze import analyze
    from .commands.compare import compare
    from .commands.evaluate import evaluate
    from .commands.export import export
    from .commands.finetune import finetune
    from .commands.generate import generate
    from .commands.import_checkpoint import import_checkpoint
    from .commands.inspect import blocks, check, measure_costs, plot, prepare_data, show
    from .commands.predict import predict
    from .commands.profile import profile
    from .commands.prune import prune
    from .commands.search import search
    from .commands.train import train
    from .config.loading import load_config
    from .config.schema import Config
    from .models import load_model, load_pruned

__all__ = [
    "Config",
    "Interrupted",
    "analyze",
    "blocks",
    "check",
    "compare",
    "evaluate",
    "export",
    "finetune",
    "generate",
    "import_checkpoint",
    "load_config",
    "load_model",
    "load_pruned",
    "measure_costs",
    "plot",
    "predict",
    "prepare_data",
    "profile",
    "prune",
    "search",
    "show",
    "show_progress",
    "train",
]

_SMALL_COMMANDS = "blocks", "check", "measure_costs", "plot", "prepare_data", "show"
# Every other name is that of a file in `commands`.
_MODULES = dict.fromkeys(_SMALL_COMMANDS, ".commands.inspect") | {
    "Config": ".config.schema",
    "Interrupted": "..evaluate.runtime.interrupts",
    "load_config": ".config.loading",
    "load_model": ".models",
    "load_pruned": ".models",
    "show_progress": "..evaluate.runtime.progress",
}


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that `parsearch --help` does not wait for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, f".commands.{name}"), __name__), name)
