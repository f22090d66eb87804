"""The `traces`, `replay` and `profile` commands."""

import json
import signal
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from types import FrameType
from typing import Any

import click
import msgspec
from msgspec.structs import replace
from rich.console import Console
from rich.progress import Progress, SpinnerColumn, TextColumn

from .. import options
from ..errors import Error
from . import reading, results, settings, synthetic, tables
from .fit import fitted
from .ladder import climb
from .modelled import Model
from .pages import KV_BYTES, with_pages_of
from .player import Advance
from .profile import load_profile
from .results import Result, Scenario
from .traces import Trace, summarize
from .workload import Workload

OUTPUTS = results.FILE, "report.html", "runs.csv", "requests.csv"
PATHS = click.Path(exists=True, path_type=Path)


def _progress() -> Progress:
    console, label = Console(stderr=True), TextColumn("{task.description}", markup=False)
    columns = SpinnerColumn(), label, *Progress.get_default_columns()[1:]
    return Progress(*columns, console=console, transient=True, disable=not console.is_terminal)


def _read(paths: tuple[Path, ...]) -> Iterator[Trace]:
    with _progress() as progress:
        yield from reading.read(progress.track(reading.find(paths).items(), description="reading"))


def _interrupt(number: int, frame: FrameType | None) -> None:
    """Do what Ctrl-C would do now. During a run that is asyncio's handler, which cancels it."""
    handler = signal.getsignal(signal.SIGINT)
    (handler if callable(handler) else signal.default_int_handler)(number, frame)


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


@click.command(cls=options.Command, params=[*settings.COMMON, *settings.MODELLED, *settings.LIVE])
@click.argument("paths", nargs=-1, type=PATHS)
@options.json_option
def replay(paths: tuple[Path, ...], as_json: bool, out: Path | None, **given: Any) -> None:
    """Replay traces on a modelled engine, without the pool and with it, or on a live server.

    With no PATHS, it generates a workload in the shape of agent traffic. The options from --profile
    to --restart-for are the modelled engine's, and those from --url on are a live server's.
    """
    scenario = settings.scenario(given)
    if out:  # an hour later is too late to learn that it cannot be written
        if taken := [name for name in OUTPUTS if (out / name).exists()]:
            raise click.UsageError(f"{out} already has a {taken[0]}; give --out another folder")
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    if not paths:
        note = f"No traces given: generating a synthetic agent workload, seed {scenario.seed}."
        click.echo(note, err=True)
    with tempfile.TemporaryFile() as spool, ExitStack() as handlers:
        for number in signal.SIGTERM, signal.SIGHUP:  # as Ctrl-C: keep the results, remove the pool
            if signal.getsignal(number) != signal.SIG_IGN:
                handlers.callback(signal.signal, number, signal.signal(number, _interrupt))
        found = _read(paths) if paths else synthetic.generate(scenario.seed)
        workload = Workload(found, spool, scenario.max_context, scenario.scale)
        scenario.workload = "traces" if paths else "generated"
        scenario.traces, scenario.traces_digest = len(workload.entries), workload.digest
        if len(scenario.concurrency) > 1 and all(entry.timed for entry in workload.entries):
            raise click.UsageError("these traces are arrivals with no sessions; give one level")
        result = _climb(workload, scenario, given, out)
    try:
        if out and result.runs:
            from .. import report

            results.save(result, out)
            report.write(result, out)
            click.echo(f"Saved the results and the report in {out}", err=True)
    finally:
        _show(result, as_json)
    everything = *result.runs, *result.curve, *result.features
    if wrong := sum(run.pages_wrong or 0 for run in everything):
        raise Error(f"{wrong:,} loaded pages had the wrong bytes")
    if result.stopped or all(any(r.failures.values()) and not r.success_rate for r in result.runs):
        raise Error(result.stopped or result.runs[0].problems[0])


def _climb(
    workload: Workload, scenario: Scenario, given: settings.Given, out: Path | None
) -> Result:
    def keep(result: Result) -> None:
        if out:
            results.save(result, out)

    with _progress() as progress:
        task = progress.add_task("starting", total=1)

        def track(label: str) -> Advance:
            progress.reset(task, description=label)
            return lambda done: progress.update(task, completed=done)

        if scenario.modelled:
            model = Model(workload, scenario.modelled)
            setups = model.setups(given["host_cache"])
            features = model.features() if given["features"] else []
            return climb(workload, scenario, model.run, setups, features, track, keep)
        from .live import Server  # aiohttp is slow to import

        server = Server(scenario, settings.api_key(given), given["pool"])
        return climb(workload, scenario, server.run, [given["label"]], [], track, keep)


def _show(result: Result, as_json: bool) -> None:
    if as_json:
        runs = [replace(run, records=[]) for run in result.runs]
        validation = [replace(run, records=[]) for run in result.validation]
        click.echo(msgspec.json.encode(replace(result, runs=runs, validation=validation)))
    elif result.runs:
        console = Console(markup=False, emoji=False, highlight=False)
        console.print(*tables.heading(result.scenario), sep="\n")
        console.print(*tables.replay_tables(result), "", *result.answer, sep="\n")


@click.command(cls=options.Command)
@click.argument("base", default="gqa")
@click.option("--config", type=PATHS, help="Take page sizes from this Hugging Face config.json.")
@click.option("--kv-dtype", type=click.Choice(KV_BYTES), help="[default: the config's dtype]")
@click.option("--fit", type=PATHS, help="Take times from this live result, saved by replay --out.")
def profile(base: str, config: Path | None, kv_dtype: str | None, fit: Path | None) -> None:
    """Print a cost profile for `replay --profile`.

    What the options do not change comes from BASE: dsa, gqa (the default) or a TOML file.
    """
    import tomli_w

    if kv_dtype and not config:
        raise click.UsageError("--kv-dtype needs --config")
    made = load_profile(base)
    if config:
        made = with_pages_of(config, kv_dtype, made)
    if fit:
        made = fitted(results.load(fit), made)
    elif config:
        click.echo("Only page sizes changed: edit the weights and costs, or add --fit.", err=True)
    click.echo(tomli_w.dumps(msgspec.to_builtins(made)), nl=False)
