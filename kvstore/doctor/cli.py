"""The `doctor` command."""

import click

from .. import options


@click.command(cls=options.Command)
def doctor() -> None:
    """Check what makes this node slow or broken."""
    raise click.UsageError("this command is not built yet")
