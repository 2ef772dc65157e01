"""Finding an architecture. Every command of `parsearch` is one of these functions.

Each returns the dict that its command prints with `--json`, and raises `InputError` on bad input.

A command goes from `cli` (options and printing) through `commands` (checks, without PyTorch) to
`jobs` (the work). To see what one does, start with its file in `jobs`.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ..evaluate.runtime.interrupts import Interrupted
    from ..evaluate.runtime.progress import show_progress
    from .commands.compare import compare
    from .commands.convert import export, import_checkpoint
    from .commands.evaluate import analyze, evaluate, generate
    from .commands.finetune import finetune
    from .commands.inspect import blocks, check, measure_costs, plot, prepare_data, profile, show
    from .commands.predict import predict
    from .commands.prune import load_pruned, prune
    from .commands.search import search
    from .commands.train import train
    from .config.loading import load_config
    from .config.schema import Config
    from .runs.run import load_model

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

_MODULES = {
    "Config": ".config.schema",
    "Interrupted": "..evaluate.runtime.interrupts",
    "load_config": ".config.loading",
    "load_model": ".runs.run",
    "load_pruned": ".commands.prune",
    "show_progress": "..evaluate.runtime.progress",
    **dict.fromkeys(["export", "import_checkpoint"], ".commands.convert"),
    **dict.fromkeys(["analyze", "generate"], ".commands.evaluate"),
    **dict.fromkeys(
        ["blocks", "check", "measure_costs", "plot", "prepare_data", "profile", "show"],
        ".commands.inspect",
    ),
}


def __getattr__(name: str) -> Any:
    """Import a name on first use, so that `parsearch --help` does not wait for PyTorch."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(_MODULES.get(name, f".commands.{name}"), __name__), name)
