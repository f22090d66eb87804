"""The `report` command."""

import click

from .. import options


@click.command(cls=options.Command)
def report() -> None:
    """Compare saved replays."""
    raise click.UsageError("this command is not built yet")
