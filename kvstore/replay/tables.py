"""Results as people read them."""

from collections.abc import Iterator
from itertools import groupby
from typing import Any

from rich import box
from rich.table import Column, Table

SOURCES = {"hbm": "from HBM", "dram": "from DRAM", "recompute": "recomputed"}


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


def replay_tables(runs: list[dict[str, Any]]) -> Iterator[Table]:
    for concurrency, pair in groupby(runs, lambda run: run["concurrency"]):
        both = without, with_pool = list(pair)
        table = _table(f"concurrency {concurrency}", "no pool", "pool", "gain")
        table.add_row("requests", *(f"{run['requests']:,}" for run in both))
        table.add_row("input tokens", *(f"{run['input_tokens']:,}" for run in both))
        for source, label in SOURCES.items():
            shares = (_share(run["tokens_from"][source], run["input_tokens"]) for run in both)
            table.add_row(f"  {label}", *shares)
        for name, before in without["ttft_s"].items():
            if after := before and with_pool["ttft_s"][name]:
                cells = f"{before:,.2f} s", f"{after:,.2f} s", f"{before / after:,.1f}x"
                table.add_row(f"TTFT {name}, modelled", *cells)
        for name in "pages_verified", "pages_wrong":
            table.add_row(name.replace("_", " "), "", f"{with_pool[name]:,}")
        yield table
