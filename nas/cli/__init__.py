"""The `parsearch` command. Each module calls the functions of its namesake in `commands`."""

import typer

from . import encoders, exporting, inspection, models, pruning, training

app = typer.Typer(
    help="Find which Transformer layers need attention, on your data and your hardware.",
    add_completion=False,
    no_args_is_help=True,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)
for group in training, exporting, models, encoders, pruning, inspection:
    app.add_typer(group.app)


def main() -> None:
    app(prog_name="parsearch")
