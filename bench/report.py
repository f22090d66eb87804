"""A benchmark's rows as a table, JSON and a plot."""

import os
import platform
import shlex
import sys
from collections import defaultdict
from pathlib import Path
from typing import NamedTuple

import msgspec
from rich.console import Console
from rich.table import Table

from .common import Row, number


def machine() -> str:
    lines = Path("/proc/cpuinfo").read_text().splitlines()
    models = (line.partition(": ")[2] for line in lines if line.startswith("model name"))
    parts = [f"{len(os.sched_getaffinity(0))} cores of {next(models, platform.machine())}"]
    if torch := sys.modules.get("torch"):
        parts += [torch.cuda.get_device_name()] if torch.cuda.is_initialized() else []
        parts += [f"torch {torch.__version__}"]
    return ", ".join(parts)


class Result(NamedTuple):
    name: str
    title: str
    rows: list[Row]

    def show(self) -> None:
        columns = "what", "measured", "result", "target", ""
        table = Table(*columns, title=self.title, caption=machine(), box=None)
        for row in self.rows:
            bounds = [(">=", row.least), ("<=", row.most)]
            target = " ".join(f"{sign} {bound:.3g}" for sign, bound in bounds if bound is not None)
            verdict = "MISSED" if not row.met else "met" if target else ""
            table.add_row(row.what, row.detail, number(row.value), target, verdict)
        Console(width=170, markup=False).print(table, "")

    def save(self, folder: Path) -> None:
        report = {
            "benchmark": self.name,
            "command": shlex.join(["python", "-m", "bench", *sys.argv[1:]]),
            "machine": machine(),
            "rows": [row._asdict() | {"met": row.met} for row in self.rows],
        }
        text = msgspec.json.encode(report, enc_hook=lambda scalar: scalar.item())
        (folder / f"{self.name}.json").write_bytes(msgspec.json.format(text))

    def plot(self, folder: Path) -> None:
        from plotly.colors import qualitative
        from plotly.subplots import make_subplots

        panels: dict = defaultdict(lambda: defaultdict(dict))
        for row in self.rows:
            case, _, measure = row.what.rpartition(": ")
            for who, figure in (row.figures or {"kvstore": row.value}).items():
                panels[measure, row.unit][who][case or measure] = figure
        titles = [measure for measure, _ in panels]
        plot, colours = make_subplots(len(panels) or 1, subplot_titles=titles), {}
        for at, ((_, unit), series) in enumerate(panels.items(), 1):
            plot.update_yaxes(title=unit, row=at)
            for who, bars in series.items():
                style = {"name": who, "legendgroup": who, "showlegend": who not in colours}
                style["marker_color"] = colours.setdefault(
                    who, qualitative.Dark24[len(colours) % 24]
                )
                text = [*map(number, bars.values())]
                plot.add_bar(x=[*bars], y=[*bars.values()], text=text, row=at, col=1, **style)
        title = f"{self.title}<br><sub>{machine()}</sub>"
        plot.update_layout(title=title, height=200 + 320 * len(panels), template="plotly_white")
        plot.write_html(folder / f"{self.name}.html")
