"""Finding an architecture. Every command of `parsearch` is one of these functions.

Each returns the dict that its command prints with `--json`, and raises `InputError` on bad input.

A command goes from `cli` (options and printing) through `commands` (checks, without PyTorch) to
`jobs` (the work). To see what one does, start with its file in `jobs`.
"""

from typing import TYPE_CHECKING

from ..search_spaces.lazy import on_first_use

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

__getattr__ = on_first_use(
    __name__,
    {
        "..evaluate.runtime.interrupts": ["Interrupted"],
        "..evaluate.runtime.progress": ["show_progress"],
        ".commands.compare": ["compare"],
        ".commands.convert": ["export", "import_checkpoint"],
        ".commands.evaluate": ["analyze", "evaluate", "generate"],
        ".commands.finetune": ["finetune"],
        ".commands.inspect": [
            "blocks",
            "check",
            "measure_costs",
            "plot",
            "prepare_data",
            "profile",
            "show",
        ],
        ".commands.predict": ["predict"],
        ".commands.prune": ["load_pruned", "prune"],
        ".commands.search": ["search"],
        ".commands.train": ["train"],
        ".config.loading": ["load_config"],
        ".config.schema": ["Config"],
        ".runs.run": ["load_model"],
    },
)
