"""The kvstore-server command."""

import os
import signal
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from .. import options
from ..pool.eviction import POLICIES
from ..pool.files import MAX_PAGES
from ..pool.spaces import MAX_QUOTAS
from ..sizes import size, size_text
from ..space import ALIGN
from .daemon import Daemon, Serving


def _quota(text: str) -> tuple[str, int]:
    pattern, _, amount = text.rpartition("=")
    if not pattern:
        raise ValueError(f"{text!r} is not a pattern and a size, such as 'org/model*=100GiB'")
    if not ALIGN <= size(amount) < 2**62:
        raise ValueError(f"{amount!r} is no size for a quota; give one such as 100GiB")
    return pattern, size(amount)


@click.command(cls=options.Command)
@click.option("--size", type=size, help="The arena, as in 200GiB. An existing pool keeps its own.")
@options.pool_option
@click.option(
    "--max-pages",
    type=click.IntRange(1, MAX_PAGES),
    help="The most pages held.  [default: one for each 64 KiB; more in small pools]",
)
@click.option("--group", metavar="NAME", help="Let this Unix group read and write a new pool.")
@click.option("--hugetlbfs", metavar="DIR", help="Put a new pool's arena on this hugetlbfs mount.")
@click.option("--detach", is_flag=True, help="Return once ready, and serve in the background.")
@click.option(
    "--eviction",
    type=click.Choice(POLICIES),
    default=POLICIES[0],
    show_default=True,
    help="Learn when sessions come back, or evict the least recently used.",
)
@click.option(
    "--quota",
    type=_quota,
    multiple=True,
    metavar="PATTERN=SIZE",
    help="The most that the namespaces matching a glob may hold together. May be repeated.",
)
@click.option("--metrics-port", type=click.IntRange(0, 65535), help="Serve /metrics and /health.")
@click.option("--metrics-host", default="127.0.0.1", show_default=True, help="On this address.")
@click.option("--disk", metavar="DIR", help="Keep pages on disk too, in this directory.")
@click.option("--disk-size", type=size, help="The most that it may take, as in 2TiB.")
@click.option("--cluster", metavar="HOST:PORT", help="Share pages through this Mooncake master.")
@click.option("--cluster-memory", type=size, help="DRAM to lend to the cluster, beyond --size.")
@click.option("--cluster-host", metavar="ADDRESS", help="How other nodes reach this one.")
@click.option(
    "--cluster-protocol", type=click.Choice(["tcp", "rdma"]), default="tcp", show_default=True
)
@click.option("--client-clock", is_flag=True, hidden=True, help="Evict by a replay's virtual time.")
@options.version_option
def main(
    size: int | None,
    pool: str,
    max_pages: int | None,
    group: str | None,
    hugetlbfs: str | None,
    detach: bool,
    **given: Any,
) -> None:
    """Serve this node's KV cache pool. The pool stays in memory when the daemon stops."""
    serving = _serving(**given)
    leave = _detach() if detach else lambda: None
    daemon = Daemon(pool, size, max_pages, group, serving, hugetlbfs)
    signals: list[int] = []
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, lambda received, _: signals.append(received))
    capacity, pages = size_text(daemon.pool.header.capacity), daemon.pool.index.published().sum()

    def ready() -> None:
        port = f"metrics on port {daemon.metrics.port}, " if daemon.metrics else ""
        click.echo(
            f"kvstore-server ready: {pool}, {capacity}, {pages:,} pages, {port}pid {os.getpid()}"
        )
        leave()

    daemon.serve(ready, stopping=lambda: bool(signals))
    click.echo(
        f"kvstore-server stopped. The pool keeps its pages and its {capacity} of memory; "
        f"free it with: kvstore destroy --pool {pool}",
        err=True,
    )


def _serving(
    eviction: str,
    quota: list[tuple[str, int]],
    metrics_port: int | None,
    metrics_host: str,
    client_clock: bool,
    **given: Any,
) -> Serving:
    if not len(dict(quota)) == len(quota) <= MAX_QUOTAS:
        raise click.UsageError(f"give at most {MAX_QUOTAS} quotas, each with a pattern of its own")
    for pair in ("disk", "disk_size"), ("cluster", "cluster_memory"):
        if (given[pair[0]] is None) != (given[pair[1]] is None):
            raise click.UsageError(f"give --{' and --'.join(pair).replace('_', '-')} together")
    tiers: dict[str, dict[str, Any]] = {}
    if given["disk"] is not None:
        tiers["disk"] = {"folder": str(Path(given["disk"]).absolute()), "size": given["disk_size"]}
    if given["cluster"] is not None:
        own = {name: given[f"cluster_{name}"] for name in ("memory", "host", "protocol")}
        tiers["remote"] = {"address": given["cluster"], **own}
    metrics = None if metrics_port is None else (metrics_host, metrics_port)
    return Serving(eviction, dict(quota), tiers, metrics, client_clock)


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
