"""The kvstore command."""

from collections.abc import Sequence

import click
import msgspec
from rich import box
from rich.console import Console
from rich.table import Table

from . import options
from .client import Client
from .connectors.cli import args
from .doctor.cli import doctor
from .pool import files
from .record.cli import record
from .replay.cli import profile, replay, traces
from .report.cli import report
from .sizes import size_text

TIMEOUT_S = 10.0


@click.group(commands=[args, doctor, profile, record, replay, report, traces])
@options.version_option
def main() -> None:
    """Manage this node's KV cache pool, and replay traces to see what it gains."""


@main.command(cls=options.Command)
@options.pool_option
@options.json_option
def status(pool: str, as_json: bool) -> None:
    """Show what the pool holds."""
    with Client(pool, TIMEOUT_S) as client:
        now = client.status()
    if as_json:
        click.echo(msgspec.json.encode(now))
        return
    click.echo(
        f"{pool}: {size_text(now.used_bytes)} of {size_text(now.capacity_bytes)} used\n"
        f"pages: {now.pages:,} ({now.leased_pages:,} leased)\nclients: {now.clients}"
    )
    for tier in now.tiers:
        counts = "".join(f", {name} {count:,}" for name, count in tier.counts.items())
        click.echo(f"{tier.name} tier: {'up' if tier.up else 'down'}{counts}")
    spaces = []
    for s in now.spaces:
        packing = s.pages * s.page_bytes / s.used_bytes
        sizes = size_text(s.page_bytes), f"{s.pages:,}", size_text(s.used_bytes)
        spaces.append((s.namespace, s.layout[:8], *sizes, f"{packing:.2f}x" if packing > 1 else ""))
    _table(("namespace", "layout", "page", "pages", "size", "packing"), spaces)
    quotas = [
        (n.namespace, size_text(n.used_bytes), size_text(n.quota_bytes))
        for n in now.namespaces
        if n.quota_bytes and n.used_bytes
    ]
    _table(("namespace", "size", "quota"), quotas)


def _table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> None:
    table = Table(*head, box=box.SIMPLE_HEAD)
    table.columns[0].overflow = "fold"
    for row in rows:
        table.add_row(*row)
    if rows:
        Console(markup=False, emoji=False).print(table)


@main.command(cls=options.Command)
@options.pool_option
@click.option("--namespace", help="Drop only this namespace's pages.")
def flush(pool: str, namespace: str | None) -> None:
    """Drop the pool's pages. Loads under way still finish."""
    with Client(pool, TIMEOUT_S) as client:
        click.echo(f"dropped {client.flush(namespace):,} pages")


@main.command(cls=options.Command)
@options.pool_option
def destroy(pool: str) -> None:
    """Free a stopped pool's memory. Only the pool's own files are removed."""
    files.destroy(pool)
    click.echo(f"freed the pool at {pool}")
