"""The page's charts, as plotly figures."""

import html
from collections.abc import Iterable, Iterator
from itertools import cycle
from typing import Any

import numpy as np

from ..replay.answer import share
from ..replay.results import Run
from ..sizes import size_text
from ..text import printable
from .compare import UNKNOWN, Comparison, Series, figure, sources

Figure = dict[str, Any]

COLOURS = "#c8511b", "#1769aa", "#2e8b57", "#8e5ba6", "#a67c00", "#c2457e", "#3a9ca6", "#555555"
SOURCE_COLOURS = {
    "hbm": "#12436d",
    "dram": "#3f8fd2",
    "disk": "#2e8b57",
    "remote": "#8e5ba6",
    "cached": "#3a9ca6",
    "recompute": "#f0a868",
    UNKNOWN: "#d5d8dc",
}


def frontier(runs: Comparison) -> Figure | None:
    data = []
    for series, colour in _coloured(runs):
        known = [r for r in series.runs if r.interactivity and runs.throughput(r) is not None]
        points = _points(known, series.name, colour)
        points |= {"x": [r.interactivity for r in known], "y": list(map(runs.throughput, known))}
        points |= {"text": _labels(known, points), "textposition": "top right"}
        points |= {"mode": "lines+markers+text", "textfont": {"color": colour}}
        points["line"] |= {"dash": "dot", "width": 1}
        line: Figure = {"mode": "lines", "line": {"color": colour, "width": 3}, "hoverinfo": "skip"}
        line |= {"x": [x for x, _ in series.frontier], "y": [y for _, y in series.frontier]}
        data += [points, {**line, "legendgroup": points["name"], "showlegend": False}]
    layout: Figure = {
        "xaxis": _axis("p90 interactivity (tokens/s a user)", rangemode="tozero"),
        "yaxis": _axis(f"{runs.unit}, cached included", rangemode="tozero"),
        "shapes": _targets(runs, "interactivity", "x"),
    }
    return _figure(data, layout)


def cache_sources(runs: Comparison) -> Figure | None:
    rows = [(run, series.name) for series in runs.series for run in series.runs]
    rows.sort(key=lambda row: row[0].concurrency)
    levels = {level: at for at, level in enumerate(_levels(runs))}
    places = [at + levels[run.concurrency] / 2 for at, (run, _) in enumerate(rows)]
    data, spare = [], cycle(COLOURS[4:])
    for source, label in sources(runs.runs).items():
        shares = [share(run, source) for run, _ in rows]
        marker = {"color": SOURCE_COLOURS.get(source) or next(spare)}
        bars: Figure = {
            "type": "bar",
            "orientation": "h",
            "name": _text(label),
            "x": shares,
            "y": places,
        }
        bars |= {"text": [f"{part:.0%}" if part and part >= 0.06 else "" for part in shares]}
        bars |= {"textposition": "inside", "insidetextanchor": "middle", "textangle": 0}
        data.append({**bars, "marker": marker, "hoverinfo": "x+name", "width": 0.86})
    ticks = [f"{_text(name)} <b>{run.concurrency}</b> " for run, name in rows]
    layout: Figure = {
        "barmode": "stack",
        "height": max(360, 110 + 20 * len(rows)),
        "xaxis": _axis("input tokens", tickformat=".0%", hoverformat=".1%", range=[0, 1]),
        "yaxis": _axis("", tickvals=places, ticktext=ticks, autorange="reversed", showgrid=False),
    }
    return _figure(data, layout)


def ttft(runs: Comparison) -> Figure | None:
    levels = {level: at for at, level in enumerate(_levels(runs))}
    data, width = [], 0.7 / max(1, len(runs.series))
    for number, (series, colour) in enumerate(_coloured(runs)):
        known = [run for run in series.runs if run.ttft_s.p90 is not None]
        places = [levels[run.concurrency] - 0.35 + (number + 0.5) * width for run in known]
        points = _points(known, series.name, colour, "diamond")
        points |= {"x": places, "y": [run.ttft_s.p90 for run in known], "mode": "markers"}
        spreads = np.transpose([_quantiles(run) for run in known]).tolist()
        names = "lowerfence", "q1", "median", "q3", "upperfence"
        boxes = {"type": "box", "x": places, **dict(zip(names, spreads, strict=False))}
        boxes |= {"line": {"color": colour, "width": 1.5}, "width": 0.75 * width}
        boxes |= {"legendgroup": points["name"], "showlegend": False, "hoverinfo": "skip"}
        data += [boxes, points]
    layout: Figure = {
        "xaxis": _axis("concurrency", tickvals=list(levels.values()), ticktext=list(levels)),
        "yaxis": _seconds("TTFT (s)"),
        "shapes": _targets(runs, "ttft_p90_s", "y"),
    }
    layout["xaxis"] |= {"showgrid": False, "zeroline": False}
    return _figure(data, layout)


def dram(runs: Comparison) -> Figure | None:
    curves: dict[str, list[Run]] = {}
    for label, result in runs.results.items():
        for run in sorted(result.curve, key=lambda run: (run.concurrency, run.pool_bytes or 0)):
            name = f"{label}: " * (len(runs.results) > 1) + f"concurrency {run.concurrency}"
            curves.setdefault(name, []).append(run)
    data = []
    for (name, curve), colour in zip(curves.items(), cycle(COLOURS[2:])):
        points = {**_points(curve, name, colour), "x": [run.pool_bytes for run in curve]}
        misses = [share(run, "recompute") for run in curve]
        hits = [None if miss is None else 1 - miss for miss in misses]
        data.append({**points, "y": hits, "yaxis": "y2", "showlegend": False})
        data.append({**points, "y": [run.ttft_s.p90 for run in curve]})
    sizes = sorted({run.pool_bytes or 0 for curve in curves.values() for run in curve})
    layout: Figure = {
        "xaxis": _axis("pool size", type="log", tickvals=sizes, ticktext=[*map(size_text, sizes)]),
        "yaxis": {**_seconds("p90 TTFT (s)"), "domain": [0, 0.52]},
        "yaxis2": _axis("hits", tickformat=".0%", range=[0, 1.08], domain=[0.6, 1]),
        "shapes": _targets(runs, "ttft_p90_s", "y"),
    }
    return _figure(data, layout)


def _labels(runs: list[Run], points: Figure) -> list[str]:
    """Saturated levels fall on one spot, and share a label."""
    places = np.transpose([points["x"], points["y"]])
    labels: list[list[str]] = [[] for _ in runs]
    for run, place in zip(runs, places, strict=True):
        near = (abs(places - place) <= places.max(axis=0) * 0.05).all(axis=1)
        labels[near.argmax()].append(str(run.concurrency))
    return [", ".join(label) for label in labels]


def _quantiles(run: Run) -> list[float]:
    """Without records, only what lies above the median is known."""
    if times := [record.ttft_s for record in run.measured if record.ttft_s is not None]:
        return list(np.percentile(times, [1, 25, 50, 75, 99]))
    return [run.ttft_s.p50 or 0] * 4 + [run.ttft_s.p99 or 0]


def _points(runs: list[Run], name: str, colour: str, symbol: str = "circle") -> Figure:
    """Hollow where a level is no operating point."""
    fills = [colour if run.valid else "white" for run in runs]
    return {
        "name": _text(name),
        "legendgroup": _text(name),
        "mode": "lines+markers",
        "line": {"color": colour},
        "marker": {
            "color": fills,
            "symbol": symbol,
            "size": 9,
            "line": {"color": colour, "width": 2},
        },
        "hoverinfo": "text",
        "hovertext": ["<br>".join(map(_text, _about(run, name))) for run in runs],
        "cliponaxis": False,
    }


def _about(run: Run, name: str) -> Iterable[str]:
    yield f"{name}, {run.concurrency} sessions"
    yield "TTFT " + ", ".join(f"{p} {figure(getattr(run.ttft_s, p), ' s')}" for p in ("p50", "p90"))
    yield f"interactivity {figure(run.interactivity, ' tokens/s')}"
    yield from run.problems


def _targets(runs: Comparison, name: str, axis: str) -> list[Figure]:
    values = {getattr(result.scenario.targets, name) for result in runs.results.values()}
    other = "y" if axis == "x" else "x"
    line: Figure = {"type": "line", "line": {"color": "#667", "dash": "dash", "width": 1}}
    line |= {"name": "target", "showlegend": True, "legendrank": 2000}
    across = {f"{other}ref": "paper", f"{other}0": 0, f"{other}1": 1}
    return [{**line, **across, f"{axis}0": v, f"{axis}1": v} for v in sorted(filter(None, values))]


def _levels(runs: Comparison) -> list[int]:
    return sorted({run.concurrency for run in runs.runs})


def _coloured(runs: Comparison) -> Iterator[tuple[Series, str]]:
    return zip(runs.series, cycle(COLOURS))


def _text(text: str) -> str:
    """plotly reads tags in every label."""
    return html.escape(printable(text), quote=False)


def _axis(title: str, **more: Any) -> Figure:
    colours = {"gridcolor": "#e8eaed", "zerolinecolor": "#b8bcc2"}
    return {"title": {"text": title, "standoff": 8}, "automargin": True, **colours, **more}


def _seconds(title: str) -> Figure:
    return _axis(title, type="log", tickformat="~g", nticks=4, minorloglabels="complete")


def _figure(data: list[Figure], layout: Figure) -> Figure | None:
    """None if nothing is known."""
    legend = {"orientation": "h", "x": 0, "y": 1.02, "yanchor": "bottom", "traceorder": "normal"}
    common: Figure = {
        "height": 360,
        "margin": {"l": 10, "r": 20, "t": 30, "b": 10},
        "showlegend": True,
    }
    common |= {"legend": legend, "font": {"family": "system-ui, sans-serif", "color": "#222"}}
    data = [trace for trace in data if trace["x"]]
    return {"data": data, "layout": common | layout} if data else None
