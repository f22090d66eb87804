"""What the two commands share: options, their variables, and how errors are shown."""

import os
import re
from typing import Any

import click

from .directory import DEFAULT_POOL, POOL_VARIABLE
from .errors import Error

# Kubernetes sets KVSTORE_METRICS_PORT=tcp://... in every pod if a Service is named kvstore-metrics.
SERVICE_LINK = re.compile(r"KVSTORE_\w*PORT=(tcp|udp|sctp)://")


class Command(click.Command):
    """Each option has a variable: KVSTORE_OPTION for the daemon, whose command is `main`, and
    KVSTORE_COMMAND_OPTION elsewhere, so that one command's variable never changes another.
    Hidden options and --version have none."""

    def __init__(self, name: str, **settings: Any) -> None:
        super().__init__(name, **settings)
        prefix = "kvstore" if name == "main" else f"kvstore-{name}"
        for option in self.params:
            if isinstance(option, click.Option) and option.expose_value and not option.hidden:
                variable = prefix + max(option.opts, key=len).removeprefix("-")
                option.envvar = option.envvar or variable.upper().replace("-", "_")
                option.show_envvar = True

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        for name, value in list(os.environ.items()):
            if SERVICE_LINK.match(f"{name}={value}"):
                del os.environ[name]
        return super().parse_args(ctx, args)

    def invoke(self, ctx: click.Context) -> Any:
        try:
            return super().invoke(ctx)
        except BrokenPipeError:
            raise  # click ends quietly on this one
        except (Error, OSError) as error:
            raise click.ClickException(str(error)) from error


pool_option = click.option(
    "--pool",
    metavar="DIR",
    envvar=POOL_VARIABLE,
    default=DEFAULT_POOL,
    show_default=True,
    help="The pool directory.",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print one JSON object.")
version_option = click.version_option(package_name="kvstore-pool")
