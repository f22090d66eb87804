"""The kvstore-server command."""

import signal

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
@options.version_option
def main(size: int | None, pool: str, max_pages: int | None, group: str | None) -> None:
    """Serve this node's KV cache pool. The pool stays in memory when the daemon stops."""
    daemon = Daemon(pool, size, max_pages, group)
    signals: list[int] = []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda received, _: signals.append(received))
    capacity, pages = size_text(daemon.pool.header.capacity), daemon.pool.index.published().sum()
    daemon.serve(
        ready=lambda: click.echo(f"kvstore-server ready: {pool}, {capacity}, {pages:,} pages"),
        stopping=lambda: bool(signals),
    )
    click.echo(
        f"kvstore-server stopped. The pool keeps its pages and its {capacity} of memory; "
        f"free it with: kvstore destroy --pool {pool}",
        err=True,
    )
