"""What the benchmarks share: timing, keys, and a row of results."""

import math
import statistics
import time
from collections.abc import Callable, Iterable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

_random = np.random.default_rng(0)


class Row(NamedTuple):
    """One figure. `value` is held to its bounds; `detail` has what it was worked out from.

    Rows named "case: measure" share a plot for each measure, of their `figures` or else `value`.
    """

    what: str
    detail: str
    value: float
    least: float | None = None
    most: float | None = None
    figures: dict[str, float] | None = None
    unit: str = ""

    @property
    def met(self) -> bool:
        """A NaN stands for a run that failed, and meets nothing."""
        least = -math.inf if self.least is None else self.least
        return least <= self.value <= (math.inf if self.most is None else self.most)


def number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def beside(what: str, figures: dict[str, float], unit: str, value: float, **bounds: Any) -> Row:
    """A row that shows one figure for each contender."""
    detail = ", ".join(f"{name} {number(figure)}" for name, figure in figures.items())
    return Row(what, f"{detail} {unit}", value, **bounds, figures=figures, unit=unit)


def new_keys(count: int, random: np.random.Generator = _random) -> NDArray[np.uint8]:
    return random.integers(0, 2**63, (count, 4)).view(np.uint8)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(rounds: Iterable[Iterable[float]]) -> list[float]:
    """The median of each column, without the first round. A round times baseline and subject."""
    return [statistics.median(column[1:]) for column in zip(*rounds, strict=True)]


def named_medians(rounds: list[dict[str, float]]) -> dict[str, float]:
    return dict(zip(rounds[0], medians(each.values() for each in rounds), strict=True))
