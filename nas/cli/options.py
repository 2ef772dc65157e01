"""The options that several commands share. Nothing here loads PyTorch, so `--help` is instant."""

from collections.abc import Callable
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Argument, Option

_ARCH = "An architecture string such as '(sf)x6' or 'sssf@96', a name such as par-bert, or a run."

Arch = Annotated[str, Argument(metavar="ARCH", help=_ARCH)]
Archs = Annotated[list[str], Argument(metavar="ARCH...", help=_ARCH)]
RunFolder = Annotated[Path, Argument(metavar="RUN", help="A run folder.")]
ConfigName = Annotated[
    str | None,
    Option("--config", metavar="PRESET_OR_FILE", help="A preset, YAML file or run; default: tiny."),
]
Sets = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change one setting; repeatable.")
]
Data = Annotated[
    str | None,
    Option(metavar="PATH_OR_NAME", help="A file, folder or corpus name; default: Python's manual."),
]
TaskName = Annotated[
    str | None, Option("--task", help="lm (default), mlm, mpnet, translate or image.")
]
Seed = Annotated[int | None, Option(help="The seed of all randomness.")]
Device = Annotated[str | None, Option(help="auto, cpu, cuda, cuda:N or mps.")]
Budget = Annotated[
    str | None,
    Option(
        help="A fraction of the interleaved model's cost (0.65), or an amount (12ms, 2ms/token)."
    ),
]
CacheBudget = Annotated[
    str | None, Option(help="Also limit the KV cache: a fraction (0.25), or an amount (64MB).")
]
Out = Annotated[
    Path | None, Option(metavar="DIR", help="The run folder; default: a new one in runs/.")
]
Overwrite = Annotated[bool, Option("--overwrite", help="Replace the run in that folder.")]
Resume = Annotated[bool, Option("--resume", help="Go on with the run in --out, if there is one.")]
Precision = Annotated[str | None, Option(help="float32, bfloat16, float16 or int8 (q8_0).")]
RuntimeName = Annotated[
    str | None, Option("--runtime", help="Time in torch (default), onnxruntime or llama.cpp.")
]
Json = Annotated[bool, Option("--json", help="Print one JSON object and nothing else.")]

_KEYS = {
    "data": "data.source",
    "budget": "search.budget",
    "budgets": "search.budgets",
    "cache_budget": "search.cache_budget",
    "precision": "eval.precision",
    "valid": "finetune.valid",
    "keep": "finetune.keep",
    "method": "prune.method",
    "stock": "prune.stock",
    "drop": "prune.drop_attention",
    "heal": "prune.heal.steps",
}


def numbers(text: str | None, option: str) -> list[int]:
    try:
        return [int(part) for part in (text or "").replace(",", " ").split()]
    except ValueError:
        raise typer.BadParameter(
            f"write whole numbers, as in 1,8, not '{text}'.", param_hint=option
        ) from None


def overrides(sets: list[str] | None, **flags: Any) -> dict[str, Any]:
    """`--set` pairs, then the flags that stand for a setting. The config types the values."""
    from ..config.loading import read_yaml  # `--help` should not wait for the config.

    values: dict[str, Any] = {}
    for pair in sets or []:
        key, equals, text = (part.strip() for part in pair.partition("="))
        if not equals:
            raise typer.BadParameter(f"write KEY=VALUE, not '{pair}'.", param_hint="--set")
        try:
            structured = text in ("", "null") or text[0] in "[{"
            values[key] = read_yaml(text) if structured else text
        except ValueError:
            raise typer.BadParameter(f"{key} has a malformed list.", param_hint="--set") from None
    return values | {_KEYS.get(name, name): v for name, v in flags.items() if v is not None}


def answer(call: Callable[[], dict[str, Any]], printer: str, as_json: bool) -> dict[str, Any]:
    """Run a command, and print its result with the function `printer` of output.py."""
    from . import output  # This loads PyTorch.

    return output.run_and_print(call, getattr(output, printer), as_json)
