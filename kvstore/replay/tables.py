"""Results as people read them."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import groupby
from operator import attrgetter
from typing import Any

from rich import box
from rich.table import Column, Table

from ..sizes import size_text
from ..text import printable
from .answer import money, seconds, share
from .results import FAILURES, SOURCES, Result, Run, Scenario

count, percent, rate = "{:,.0f}".format, "{:.1%}".format, "{:,.1f}".format
FIGURES: dict[str, tuple[str, Callable[[Any], str]]] = {
    "ITL p50": ("itl_s.p50", seconds),
    "end to end p50": ("e2e_s.p50", seconds),
    "end to end p90": ("e2e_s.p90", seconds),
    "p90 interactivity, tokens/s": ("interactivity", rate),
    "output tokens/GPU-s": ("output_tokens_per_gpu_s", rate),
    "total tokens/GPU-s": ("total_tokens_per_gpu_s", count),
    "mean queue depth": ("queue_depth", lambda depth: rate(depth.mean)),
    "over the link": ("link_bytes", size_text),
    "GPU busy": ("gpu_busy", percent),
}
EXTRAS: dict[str, tuple[str, Callable[[Any], str]]] = {  # shown only where there is a value
    "cost of a million tokens": ("cost_per_million_tokens", money),
    "cost of a session": ("cost_per_session", money),
    "tokens loaded, by the daemon": ("daemon_tokens", count),
    "client lag p90": ("client_lag_s", lambda lag: _cell(lag.p90, seconds)),
    "pages verified": ("pages_verified", count),
    "pages wrong": ("pages_wrong", count),
}


def _table(first: str, *columns: str) -> Table:
    return Table(first, *(Column(c, justify="right") for c in columns), box=box.SIMPLE_HEAD)


def _share(part: int, whole: int) -> str:
    return f"{part / whole:.1%}" if whole else "-"


def trace_tables(summary: dict[str, Any]) -> Iterator[Table]:
    totals = _table("", "total")
    for name in (
        "traces",
        "requests",
        "subagents",
        "input_tokens",
        "output_tokens",
        "ideal_hit_tokens",
    ):
        totals.add_row(name.replace("_", " "), f"{summary[name]:,}")
    totals.add_row("ideal reuse", _share(summary["ideal_hit_tokens"], summary["input_tokens"]))
    yield totals
    spread = _table("", "p50", "p90", "p99")
    for name, values in summary["distributions"].items():
        cells = ("-" if value is None else f"{value:,.0f}" for value in values.values())
        spread.add_row(name.replace("_s", " (s)").replace("_", " "), *cells)
    yield spread


def heading(scenario: Scenario) -> Iterator[str]:
    duration, model = scenario.duration_s, scenario.modelled
    yield (
        f"{'Traces' if scenario.workload == 'traces' else 'Generated sessions'}: "
        f"{scenario.traces}, {f'a window of {duration:,g} s' if duration else 'each played whole'}"
        + f", scaled by {scenario.scale:g}"
        * (scenario.scale != 1)
    )
    if scenario.live:
        yield f"Live server: {scenario.live.url}, model {printable(scenario.live.model)}"
    if model:
        tokens = max(model.pool_tokens)
        size = size_text(tokens * int(model.profile["kv_bytes_per_token"]))
        name, nodes = printable(model.profile["name"]), f", {model.nodes} nodes" * (model.nodes > 1)
        yield f"Modelled engine: {name}, TP{model.tp} DP{model.dp}{nodes}"
        yield f"HBM holds {model.hbm_tokens:,} tokens a DP rank, the pool {tokens:,} ({size})"
        if (packing := model.profile.get("packing", 1)) != 1:
            yield f"Packing lets the pool hold {packing} times that"
        if model.disk_tokens or model.cluster_tokens:
            yield "A pool daemon stands in for each lower tier, at the profile's rate"


def replay_tables(result: Result) -> Iterator[Table]:
    for level, group in groupby(result.runs, attrgetter("concurrency")):
        runs = list(group)
        yield _level(runs)
        if curve := [run for run in result.curve if run.concurrency == level]:
            yield _brief("pool size", {size_text(run.pool_bytes or 0): run for run in curve})
        if features := [run for run in result.features if run.concurrency == level]:
            whole = (run for run in runs if run.setup == "pool")
            yield _brief("feature", {run.setup: run for run in (*whole, *features)})


def _cell(value: Any, show: Callable[[Any], str]) -> str:
    return "unknown" if value is None else show(value)


def _level(runs: list[Run]) -> Table:
    gain = ["gain"] * (len(runs) > 1)  # of the last setup over the first
    table = _table(f"concurrency {runs[0].concurrency}", *(run.setup for run in runs), *gain)

    def row(label: str, get: Callable[[Run], Any], show: Callable[[Any], str], *more: str) -> None:
        table.add_row(label, *(_cell(get(run), show) for run in runs), *more)

    row("requests", attrgetter("requests"), count)
    for name in FAILURES:
        if any(run.failures[name] for run in runs):
            table.add_row(f"  {name.replace('_', ' ')}", *(count(r.failures[name]) for r in runs))
    row("input tokens", attrgetter("input_tokens"), count)
    for source, label in SOURCES.items():
        if any(source in run.tokens_from for run in runs):
            row(f"  {label}", partial(share, source=source), percent)
    for name in "p50", "p90", "p99":
        get = attrgetter(f"ttft_s.{name}")
        first, last = get(runs[0]), get(runs[-1])
        ratio = [f"{first / last:,.1f}x"] if gain and first and last else []
        row(f"TTFT {name}, {runs[0].timing}", get, seconds, *ratio)
    for label, (field, show) in (FIGURES | EXTRAS).items():
        if label in FIGURES or any(getattr(run, field) is not None for run in runs):
            row(label, attrgetter(field), show)
    table.add_row("valid", *("yes" if run.valid else "no" for run in runs))
    table.caption_justify = "left"
    table.caption = "\n".join(f"  {run.setup}: {why}" for run in runs for why in run.problems)
    return table


def _brief(first: str, runs: dict[str, Run]) -> Table:
    table = _table(first, "recomputed", "TTFT p50", "TTFT p90", "tokens/GPU-s")
    for label, run in runs.items():
        times = (_cell(value, seconds) for value in (run.ttft_s.p50, run.ttft_s.p90))
        speed = _cell(run.total_tokens_per_gpu_s, count)
        table.add_row(label, _cell(share(run, "recompute"), percent), *times, speed)
    return table
