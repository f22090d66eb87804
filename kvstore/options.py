"""What the two commands share: options, and how errors are shown."""

from typing import Any

import click

from .directory import DEFAULT_POOL
from .errors import Error


class Command(click.Command):
    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except (Error, OSError) as error:
            raise click.ClickException(str(error)) from error


pool_option = click.option(
    "--pool", metavar="DIR", default=DEFAULT_POOL, show_default=True, help="The pool directory."
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
version_option = click.version_option(package_name="kvstore-pool")
