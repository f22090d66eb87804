"""The `traces` and `replay` commands."""

import json
import signal
from collections.abc import Iterator
from pathlib import Path
from types import FrameType
from typing import Any

import click
from rich.console import Console
from rich.progress import Progress, SpinnerColumn

from .. import options
from ..errors import Error
from ..sizes import size, size_text
from . import reading, synthetic, tables
from .profile import SHIPPED, load_profile
from .run import pool_pages, run
from .scenario import Scenario
from .traces import Trace, summarize

HOUR, POOL_BYTES = 3600.0, 2**40
PATHS = click.Path(exists=True, path_type=Path)


def _progress() -> Progress:
    console, columns = Console(stderr=True), (SpinnerColumn(), *Progress.get_default_columns())
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _read(paths: tuple[Path, ...]) -> Iterator[Trace]:
    with _progress() as progress:
        yield from reading.read(progress.track(reading.find(paths).items(), description="reading"))


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Do what Ctrl-C would do now. During a run that is asyncio's handler, which cancels it."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(number, frame)


def _levels(text: str) -> list[int]:
    levels = [int(level) if level.strip().isdecimal() else 0 for level in text.split(",")]
    if not 1 <= min(levels) <= max(levels) <= 4096:
        raise ValueError(f"{text!r} is not a list of numbers from 1 to 4096, such as 8,32")
    return list(dict.fromkeys(levels))


@click.command(cls=options.Command)
@click.argument("paths", nargs=-1, required=True, type=PATHS)
@options.json_option
def traces(paths: tuple[Path, ...], as_json: bool) -> None:
    """Count the requests, tokens and reuse in WEKA or Mooncake traces: files or folders."""
    summary = summarize(_read(paths))
    if as_json:
        click.echo(json.dumps(summary))
    else:
        Console().print(*tables.trace_tables(summary))


@click.command(cls=options.Command, context_settings={"show_default": True})
@click.argument("paths", nargs=-1, type=PATHS)
@click.option(
    "--concurrency", type=_levels, default="16", metavar="N[,N...]", help="Live sessions."
)
@click.option("--duration", type=float, metavar="SECONDS", help="The window.  [default: 3600]")
@click.option("--whole", is_flag=True, help="Play each session once, with no warm-up or window.")
@click.option("--seed", type=click.IntRange(0), default=0, help="Decides every random choice.")
@click.option("--profile", default="dsa", help=f"Costs: {', '.join(SHIPPED)} or a TOML file.")
@click.option("--hbm-tokens", type=click.IntRange(0), help="HBM for KV.  [default: the profile's]")
@click.option("--hbm-size", type=size, help="The same in bytes, on each GPU.")
@click.option("--pool-tokens", type=click.IntRange(1), help="The pool's size.")
@click.option("--pool-size", type=size, help="The same in bytes.  [default: 1TiB]")
@options.json_option
def replay(paths: tuple[Path, ...], whole: bool, seed: int, as_json: bool, **given: Any) -> None:
    """Replay traces on a modelled engine, without the pool and with it.

    With no PATHS, it generates a workload in the shape of agent traffic.
    """
    for pair in ("hbm_tokens", "hbm_size"), ("pool_tokens", "pool_size"):
        if None not in map(given.get, pair):
            raise click.UsageError(f"give --{' or --'.join(pair).replace('_', '-')}, not both")
    if given["duration"] is not None and (whole or not 0 < given["duration"] <= 24 * 7 * HOUR):
        raise click.UsageError("--duration must be above 0, at most a week, and without --whole")
    duration, profile = None if whole else given["duration"] or HOUR, load_profile(given["profile"])

    def tokens(tier: str, bytes_each: int, default: int) -> int:
        count, size = given[f"{tier}_tokens"], given[f"{tier}_size"]
        return int(count if count is not None else default if size is None else size // bytes_each)

    each = profile.pool_bytes_per_token
    hbm_tokens = tokens("hbm", profile.rank_bytes_per_token, profile.hbm_tokens)
    pool_tokens = tokens("pool", each, POOL_BYTES // each)
    if not paths:
        click.echo(
            f"No traces given: generating a synthetic agent workload, seed {seed}.", err=True
        )
    workload = list(_read(paths)) if paths else synthetic.generate(seed)

    for number in signal.SIGTERM, signal.SIGHUP:  # unwind as on Ctrl-C, so that the pool goes too
        if signal.getsignal(number) != signal.SIG_IGN:
            signal.signal(number, _interrupt)
    runs = []
    with _progress() as progress:
        for concurrency in given["concurrency"]:
            scenario = Scenario(concurrency, duration, seed)
            for pages in None, pool_pages(workload, scenario, profile, pool_tokens):
                label = f"concurrency {concurrency}, {'pool' if pages else 'no pool'}"
                task = progress.add_task(label, total=1)

                def advance(done: float, task: Any = task) -> None:
                    progress.update(task, completed=done)

                runs.append(run(workload, scenario, profile, hbm_tokens, pages, advance))
                advance(1)
    if as_json:
        result = {
            "workload": "traces" if paths else "generated",
            "traces": len(workload),
            "profile": profile.name,
            "hbm_tokens": hbm_tokens,
            "pool_tokens": pool_tokens,
            "duration_s": duration,
            "seed": seed,
            "runs": runs,
        }
        click.echo(json.dumps({"format": 1, **result}))
    else:
        click.echo(
            f"{'Traces' if paths else 'Generated sessions'}: {len(workload)}, "
            f"{f'a window of {duration:,g} s' if duration else 'each played whole'}\n"
            f"Modelled engine: {profile.name}\n"
            f"HBM holds {hbm_tokens:,} tokens, "
            f"the pool {pool_tokens:,} ({size_text(pool_tokens * each)})"
        )
        Console().print(*tables.replay_tables(runs))
    if wrong := sum(entry["pages_wrong"] for entry in runs):
        raise Error(f"{wrong:,} loaded pages had the wrong bytes")
