"""The `parsearch` command. Each subcommand is a thin call of a function in `nas/commands`."""

from importlib.metadata import version
from typing import Annotated

import typer

from . import commands

app = typer.Typer(
    help="Find which Transformer layers need attention, on your data and your hardware.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
app.add_typer(commands.app)


def _show_version(asked: bool) -> None:
    if asked:
        typer.echo(f"parsearch {version('parsearch')}")
        raise typer.Exit


@app.callback()
def _options(
    _: Annotated[
        bool,
        typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version."),
    ] = False,
) -> None:
    pass


def main() -> None:
    app(prog_name="parsearch")
