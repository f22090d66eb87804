"""The `record` command."""

import click

from .. import options


@click.command(cls=options.Command)
def record() -> None:
    """Record your own agents' traffic as traces."""
    raise click.UsageError("this command is not built yet")
