"""Writing the page and the CSV files."""

import csv
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import jinja2
import msgspec
from plotly.offline import get_plotlyjs

from ..replay.answer import share
from ..replay.results import FAILURES, Record, Run
from ..sizes import size_text
from ..text import printable
from . import charts
from .compare import UNKNOWN, Comparison, figure, flat, sources

PARTS = "runs", "validation", "curve", "features"


def write_files(runs: Comparison, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    rows = list(_run_rows(runs))
    _csv(folder / "runs.csv", _columns(rows), rows)
    kinds = (record.tokens_from for run in runs.runs for record in run.records)
    fields = [name for name in Record.__struct_fields__ if name != "tokens_from"]
    columns = ["result", "setup", "concurrency", *fields]
    columns += [f"tokens_from.{source}" for source in _columns(kinds)]
    _csv(folder / "requests.csv", columns, _request_rows(runs))
    page = folder / "report.html"
    page.write_text(_page(runs), encoding="utf-8")
    return page


def _page(runs: Comparison) -> str:
    pages = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    pages.filters |= {
        "figure": figure,
        "share": share,
        "percent": lambda part: UNKNOWN if part is None else f"{part:.1%}",
        "size": lambda size: UNKNOWN if size is None else size_text(size),
    }
    drawn = charts.frontier, charts.cache_sources, charts.ttft, charts.dram
    return pages.get_template("page.html").render(
        runs=runs,
        sources=sources,
        differences=runs.differences(),
        named=lambda some: [(run.setup, run) for run in some],
        figures={chart.__name__: chart(runs) for chart in drawn},
        plotly=get_plotlyjs(),
    )


def _run_rows(runs: Comparison) -> Iterator[dict[str, Any]]:
    for label, result in runs.results.items():
        for part in PARTS:
            run: Run
            for run in getattr(result, part):
                row = msgspec.to_builtins(msgspec.structs.replace(run, records=[]))
                del row["records"]
                row["failures"] = dict.fromkeys(FAILURES, 0) | run.failures
                yield flat(
                    {"result": label, "part": part, **row, "problems": "; ".join(run.problems)}
                )


def _request_rows(runs: Comparison) -> Iterator[dict[str, Any]]:
    for label, result in runs.results.items():
        for run in result.runs:
            head = {"result": label, "setup": run.setup, "concurrency": run.concurrency}
            yield from (head | flat(msgspec.structs.asdict(record)) for record in run.records)


def _columns(rows: Iterable[dict[str, Any]]) -> list[str]:
    """A field that is a table in some rows and None in others has only the table's columns."""
    names = dict.fromkeys(name for row in rows for name in row)
    tables = {name.rpartition(".")[0] for name in names}
    return [name for name in names if name not in tables]


def _csv(path: Path, columns: list[str], rows: Iterable[dict[str, Any]]) -> None:
    with path.open("w", encoding="utf-8", newline="") as file:
        # Text is quoted, so that a spreadsheet that splits at semicolons starts no cell within it.
        writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
        writer.writerow(map(_cell, columns))
        writer.writerows([_cell(row.get(name)) for name in columns] for row in rows)


def _cell(value: object) -> object:
    if not isinstance(value, str):
        return value
    text = printable(value)
    return f"'{text}" if text.lstrip().startswith(("=", "+", "-", "@")) else text
