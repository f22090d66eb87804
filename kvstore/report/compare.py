"""Saved results side by side: at equal interactivity, and where their scenarios differ."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from ..replay import answer
from ..replay.results import SOURCES, Result, Run

UNKNOWN = "unknown"


@dataclass(eq=False)
class Series:
    """One setup of one result, at each concurrency."""

    name: str
    result: Result
    runs: list[Run]
    frontier: list[tuple[float, float]] = field(default_factory=list)  # by rising interactivity

    @property
    def floor(self) -> float:
        """Below this interactivity it might serve more: its ladder ended on the frontier."""
        last = self.runs[-1]
        return (
            self.frontier[0][0] if last.valid and last.interactivity == self.frontier[0][0] else 0
        )

    def at(self, interactivity: float) -> float | None:
        """The best throughput with that interactivity or more. Nothing is extrapolated."""
        if not self.frontier or interactivity > self.frontier[-1][0]:
            return None
        return float(np.interp(interactivity, *np.transpose(self.frontier)))


class Comparison:
    def __init__(self, results: dict[str, Result]) -> None:
        self.results = results
        self.runs = [run for result in results.values() for run in result.runs]
        self.per_gpu = all(
            r.total_tokens_per_gpu_s is not None for r in self.runs if r.input_tokens
        )
        self.unit = "tokens a GPU-second" if self.per_gpu else "tokens a second"
        setups: dict[tuple[str, str], list[Run]] = {}
        for label, result in results.items():
            for run in result.runs:
                setups.setdefault((label, run.setup), []).append(run)
        by_label, by_setup = (len({key[i] for key in setups}) == len(setups) for i in (0, 1))
        self.series = []
        for (label, setup), runs in setups.items():
            name = setup if by_setup else label if by_label else f"{label}: {setup}"
            runs.sort(key=lambda run: run.concurrency)
            self.series.append(Series(name, results[label], runs, self._frontier(runs)))

    def throughput(self, run: Run) -> float | None:
        return run.total_tokens_per_gpu_s if self.per_gpu else run.total_tokens_per_s

    def _frontier(self, runs: list[Run]) -> list[tuple[float, float]]:
        points = [(run.interactivity or 0, self.throughput(run) or 0) for run in runs if run.valid]
        best: list[tuple[float, float]] = []
        for point in sorted(filter(all, points), reverse=True):
            if not best or point[1] > best[-1][1]:
                best.append(point)
        return best[::-1]

    def pairs(self) -> Iterator[tuple[Series, Series]]:
        """Each later result's setups with their namesakes in the first, or else with its first.
        A lone result's setups are compared with its first."""
        first = {s.runs[0].setup: s for s in self.series if s.result is self.series[0].result}
        if len(self.results) == 1:
            yield from ((self.series[0], series) for series in self.series[1:])
        for series in self.series[len(first) :]:
            yield first.get(series.runs[0].setup, self.series[0]), series

    def gains(self) -> Iterator[dict[str, Any]]:
        """At the interactivity target if both reach it, or else the lowest that both tried."""
        for before, after in self.pairs():
            at = None
            if before.frontier and after.frontier:
                reach = min(before.frontier[-1][0], after.frontier[-1][0])
                at = before.result.scenario.targets.interactivity
                if not at or at > reach:
                    lowest = min(before.frontier[0][0], after.frontier[0][0])
                    at = min(reach, max(lowest, before.floor, after.floor))
            old, new = (None if at is None else series.at(at) for series in (before, after))
            yield {
                "before": before.name,
                "after": after.name,
                "interactivity": at,
                "throughput_before": old,
                "throughput_after": new,
                "ratio": new / old if old and new else None,
            }

    def at_equal_interactivity(self) -> Iterator[str]:
        for (before, after), gain in zip(self.pairs(), self.gains(), strict=True):
            if gain["ratio"]:
                yield (
                    f"At a p90 interactivity of {figure(gain['interactivity'])} tokens/s or more, "
                    f"{after.name} serves {figure(gain['throughput_after'])} {self.unit}: "
                    f"{gain['ratio']:,.2f}x {before.name}'s {figure(gain['throughput_before'])}."
                )
            else:
                lacking = after if before.frontier else before
                valid = any(run.valid for run in lacking.runs)
                yield (
                    f"{after.name} and {before.name} cannot be compared at equal interactivity: "
                    f"{lacking.name} has no {'known interactivity' if valid else 'valid level'}."
                )

    def at_equal_concurrency(self) -> Iterator[str]:
        for before, after in self.pairs():
            earlier = {run.concurrency: replace(run, setup=before.name) for run in before.runs}
            said = [
                answer.compare(earlier[run.concurrency], replace(run, setup=after.name))
                for run in after.runs
                if run.concurrency in earlier
            ]
            yield from list(filter(None, said))[-1:]

    def answer(self) -> list[str]:
        if len(self.results) == 1:
            [result] = self.results.values()
            return result.answer
        names = ", ".join(self.differences())
        return [
            *self.at_equal_concurrency(),
            *self.at_equal_interactivity(),
            f"The scenarios differ in: {names}." if names else "The scenarios are the same.",
        ]

    def settings(self) -> dict[str, list[Any]]:
        """Each setting's value in each result."""
        each = [
            flat({**msgspec.to_builtins(result.scenario), "version": result.version})
            for result in self.results.values()
        ]
        names = dict.fromkeys(name for settings in each for name in settings)
        rows = {name: [settings.get(name) for settings in each] for name in names}
        return {name: row for name, row in rows.items() if any(v is not None for v in row)}

    def differences(self) -> dict[str, list[Any]]:
        return {name: row for name, row in self.settings().items() if row.count(row[0]) < len(row)}


def sources(runs: list[Run]) -> dict[str, str]:
    """The labels of the sources that served any token, known ones first."""
    used = dict.fromkeys(name for run in runs for name, n in run.tokens_from.items() if n)
    return {name: SOURCES.get(name, f"from {name}") for name in SOURCES | used if name in used}


def flat(fields: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    row: dict[str, Any] = {}
    for name, value in fields.items():
        row |= (
            flat(value, f"{prefix}{name}.") if isinstance(value, dict) else {prefix + name: value}
        )
    return row


def figure(value: float | None, unit: str = "") -> str:
    if value is None:
        return UNKNOWN
    if value >= 100:
        return f"{value:,.0f}{unit}"
    return np.format_float_positional(value, 3, fractional=False, trim="-") + unit
