"""The kvstore-server command."""

import os
import signal
from collections.abc import Callable

import click

from .. import options
from ..pool.files import MAX_PAGES
from ..sizes import size, size_text
from .daemon import Daemon


@click.command(cls=options.Command)
@click.option("--size", type=size, help="The arena, as in 200GiB. An existing pool keeps its own.")
@options.pool_option
@click.option(
    "--max-pages",
    type=click.IntRange(1, MAX_PAGES),
    help="The most pages held.  [default: one for each 64 KiB; more in small pools]",
)
@click.option("--group", metavar="NAME", help="Let this Unix group read and write a new pool.")
@click.option("--detach", is_flag=True, help="Return once ready, and serve in the background.")
@options.version_option
def main(
    size: int | None, pool: str, max_pages: int | None, group: str | None, detach: bool
) -> None:
    """Serve this node's KV cache pool. The pool stays in memory when the daemon stops."""
    leave = _detach() if detach else lambda: None
    daemon = Daemon(pool, size, max_pages, group)
    signals: list[int] = []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda received, _: signals.append(received))
    capacity, pages = size_text(daemon.pool.header.capacity), daemon.pool.index.published().sum()

    def ready() -> None:
        click.echo(f"kvstore-server ready: {pool}, {capacity}, {pages:,} pages, pid {os.getpid()}")
        leave()

    daemon.serve(ready, stopping=lambda: bool(signals))
    click.echo(
        f"kvstore-server stopped. The pool keeps its pages and its {capacity} of memory; "
        f"free it with: kvstore destroy --pool {pool}",
        err=True,
    )


def _detach() -> Callable[[], None]:
    """Go on in a child. The parent exits when the child calls the result, or fails if it dies."""
    read, write = os.pipe()
    if os.fork():
        os.close(write)
        raise SystemExit(not os.read(read, 1))
    os.setsid()

    def leave() -> None:
        null = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(null, stream)
        os.write(write, b".")

    return leave
