"""The chaos campaign: see docs/reliability.md."""

import signal
import sys
import tempfile
import time
from contextlib import contextmanager
from pathlib import Path

import click

from .campaign import Campaign, Failure
from .daemon import BUGS
from .faults import FAULTS
from .tiers import TIER_FAULTS

AUDITS = 16  # in a long run
KILLS_AN_AUDIT = 30  # at least: each waits for dead writers' room to rest


@contextmanager
def campaign(*args):
    with (
        tempfile.TemporaryDirectory(dir="/dev/shm", prefix="kvstore-chaos-") as folder,
        Campaign(Path(folder), *args) as c,
    ):
        yield c


def strike(c, name):
    try:
        FAULTS[name].strike(c)
        c.progress("verified")
        c.check()
    except Failure as failure:
        raise Failure(f"{failure} (during {name})") from None
    c.figures["faults"] += 1


def run(c, names, kills, pages):
    """Each fault once, then by weight. For the last third one daemon lives, to show its memory."""
    c.progress("verified")
    c.audit()
    for name in c.random.sample(names, len(names)):
        strike(c, name)
    audited = 0
    while c.figures["kills"] < kills:
        late = c.figures["kills"] >= kills * 2 / 3
        choice = [name for name in names if FAULTS[name].spares_daemon or not late] or names
        faults = c.figures["faults"]
        strike(c, *c.random.choices(choice, [FAULTS[name].weight for name in choice]))
        share = min(c.figures["kills"] / kills, 1)
        c.until(lambda due=pages * share: c.total("verified") >= due, "more pages to be verified")
        if c.figures["kills"] - audited >= max(kills / AUDITS, KILLS_AN_AUDIT):
            audited = c.figures["kills"]
            c.audit()
            click.echo(f"{audited} kills, {c.total('verified'):,} pages verified", err=True)
        if faults > 10 * kills:  # the chosen faults kill nothing
            break
    c.until(lambda: c.total("verified") >= pages, "more pages to be verified")
    c.audit()


def catch(bug, seed, options):
    """The same campaign, with a bug planted in the daemon, must find a wrong page."""
    with campaign(seed, options, [BUGS[bug]]) as c:
        try:
            run(c, ["kill_a_writer", "stop_a_client"], kills=100, pages=0)
        except Failure as failure:
            if c.total("wrong"):
                return failure
            raise
    raise Failure(f"the planted bug {bug} was not caught")


@click.command()
@click.option("--seed", default=0, show_default=True)
@click.option("--kills", default=50, show_default=True, help="Go on until this many,")
@click.option("--pages", default=300_000, show_default=True, help="and this many verified pages.")
@click.option("--fault", "names", multiple=True, type=click.Choice(FAULTS), help="Only these.")
@click.option("--tiers", is_flag=True, help="Add the faults of the disk and cluster tiers.")
@click.argument("options", nargs=-1)
def main(seed, kills, pages, names, tiers, options):
    """Run faults against real processes. OPTIONS, after --, go to kvstore-server."""
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(1))  # so that the processes are ended
    began, usual = time.monotonic(), [name for name in FAULTS if tiers or name not in TIER_FAULTS]
    try:
        with campaign(seed, options) as c:
            run(c, list(names or usual), kills, pages)
            figures = dict(sorted(c.figures.items())) | {
                "pages verified": c.total("verified"),
                "pages stored": c.total("stored"),
                "published pages recovered": c.daemon.row.verified,
                "memory of the last daemon": c.growth(c.daemon),
                "memory of the engine that lives": c.growth(c.engines[0]),
                "seconds": round(time.monotonic() - began),
            }
        if not names:
            figures |= {f"planted: {bug}": str(catch(bug, seed, options)) for bug in BUGS}
    except Failure as failure:
        raise click.ClickException(f"seed {seed}: {failure}") from None
    for name, value in figures.items():
        click.echo(f"{name:42} {value:,}" if isinstance(value, int) else f"{name:42} {value}")
    click.echo("No wrong page, hang, leak or lost page.")


main(prog_name="python -m tests.chaos")
