"""Runs a command's function, and turns what comes of it into output and an exit status."""

import json
import shlex
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import typer

from ... import nas
from ...evaluate.runtime.allocator import keep_freed_memory
from ...evaluate.runtime.interrupts import Interrupted
from ...evaluate.runtime.world import launched_rank
from ...search_spaces import InputError
from . import output as printing


def answer(
    call: Callable[[], dict[str, Any]], show: Callable[[Any], None], as_json: bool
) -> dict[str, Any]:
    keep_freed_memory()
    try:
        with nas.show_progress() as shown:
            result = call()
    except (InputError, OSError) as error:
        typer.echo(f"Error: {error}", err=True)
        raise typer.Exit(2) from None
    except Interrupted as stop:
        if stop.folder and not launched_rank():
            typer.echo(f"\nStopped by {stop}. {_how_to_resume(stop.folder)}", err=True)
        raise typer.Exit(128 + stop.number) from None
    if launched_rank():  # The first rank speaks for all.
        return result
    if as_json:
        typer.echo(json.dumps(result, indent=2))
    else:
        show(result)
    printing.remarks(result, shown)
    return result


def _how_to_resume(folder: Path) -> str:
    words = sys.argv[1:]
    if words[:1] not in (["search"], ["train"], ["compare"], ["prune"], ["finetune"]):
        return ""
    if not any(word.partition("=")[0] == "--out" for word in words):
        words += ["--out", str(folder)]
    words += ["--resume"] * ("--resume" not in words)
    if launched_rank() is not None:
        return f"To go on, start torchrun as before with:\n  -m parsearch.nas {shlex.join(words)}"
    by_module = Path(sys.argv[0]).name == "__main__.py"
    program = [sys.executable, "-m", "parsearch.nas"] if by_module else ["parsearch"]
    return f"To go on:\n  {shlex.join(program + words)}"
