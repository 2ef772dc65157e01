"""How a flag is declared, and the flags that several commands share. Nothing here loads PyTorch."""

from collections.abc import Mapping
from inspect import Parameter
from pathlib import Path
from typing import Any, NamedTuple

import typer


class Flag(NamedTuple):
    """An option or a positional argument of a command."""

    parameter: Parameter  # as typer reads it from a function's signature
    key: str | None = None  # the setting that it stands for, if any


def argument(
    name: str, metavar: str | None, help: str, kind: Any = str, default: Any = ...
) -> Flag:
    """A positional argument, which the command's function gets as `name`."""
    declared = typer.Argument(default, metavar=metavar, help=help)
    return Flag(Parameter(name, Parameter.KEYWORD_ONLY, default=declared, annotation=kind))


def option(
    usage: str, help: str, kind: Any = str, default: Any = None, name: str = "", **details: Any
) -> Flag:
    """`usage` is as in the help, such as "--out DIR". A `default` of `...` makes it required.

    The command's function gets it as `name`, which by default is the flag's: `top_k` for --top-k.
    """
    spellings = [word for word in usage.split() if word.startswith("--")]
    metavar = None if usage.endswith(spellings[-1]) else usage.split()[-1]
    declared = typer.Option(default, *spellings, metavar=metavar, help=help, **details)
    name = name or spellings[0].removeprefix("--").replace("-", "_")
    return Flag(Parameter(name, Parameter.KEYWORD_ONLY, default=declared, annotation=kind))


def switch(usage: str, help: str) -> Flag:
    return option(usage, help, bool, False)


def setting(usage: str, key: str, help: str, kind: Any = str) -> Flag:
    """An option that is short for `--set KEY=VALUE`."""
    return option(usage, help, kind, name=key.replace(".", "_"))._replace(key=key)


_ARCH = "An architecture string such as '(sf)x6' or 'sssf@96', a name such as par-bert, or a run."
ARCH = argument("architecture", "ARCH", _ARCH)
OPTIONAL_ARCH = argument("architecture", "ARCH", _ARCH, default=None)
ARCHS = argument("architectures", "ARCH...", _ARCH, list[str])
RUN = argument("run", "RUN", "A run folder.", Path)

CONFIG = option("--config PRESET_OR_FILE", "A preset, YAML file or run; default: modern.")
SET = option("--set KEY=VALUE", "Change one setting; repeatable.", list[str], name="sets")
OUT = option("--out DIR", "The run folder; default: a new one in runs/.", Path)
OVERWRITE = switch("--overwrite", "Replace the run in that folder.")
RESUME = switch("--resume", "Go on with the run in --out, if there is one.")
DRY_RUN = switch("--dry-run", "Only plan: print the settings, tokens, memory and time.")
JSON = switch("--json", "Print one JSON object and nothing else.")

DATA = setting(
    "--data PATH_OR_NAME", "data.source", "A file, folder or corpus name; default: Python's manual."
)
TASK = setting("--task", "task", "lm (default), mlm, mpnet, translate or image.")
SEED = setting("--seed", "seed", "The seed of all randomness.", int)
DEVICE = setting("--device", "device", "auto, cpu, cuda, cuda:N or mps.")
RUNTIME = setting("--runtime", "runtime", "Time in torch (default), onnxruntime or llama.cpp.")
PRECISION = setting("--precision", "eval.precision", "float32, bfloat16, float16 or int8 (q8_0).")
BUDGET = setting(
    "--budget",
    "search.budget",
    "A fraction of the interleaved model's cost (0.65) or of its blocks' (0.5blocks), or an amount "
    "(12ms, 2ms/token).",
)

RUN_FOLDER = OUT, OVERWRITE, RESUME
TRAINING = CONFIG, SET, DATA, SEED, DEVICE, *RUN_FOLDER, DRY_RUN


def overrides(sets: list[str] | None, flags: Mapping[str, Any] | None = None) -> dict[str, Any]:
    """The `--set` pairs, then the `flags` that were given, by key. The config types the values."""
    from ..config.loading import read_yaml  # This loads PyTorch.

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
    for key, value in (flags or {}).items():
        if value is not None and value is not False:  # A switch that is left out is False.
            values[key] = value
    return values
