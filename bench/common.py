"""What the benchmarks share: timing, keys, and the table of results."""

import statistics
import time
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

_random = np.random.default_rng(0)


class Row(NamedTuple):
    """One figure. `value` is held to its bounds; `detail` has what it was worked out from."""

    what: str
    detail: str
    value: float
    least: float | None = None
    most: float | None = None

    @property
    def met(self) -> bool:
        return self.value >= (self.least or 0) and (self.most is None or self.value <= self.most)


def new_keys(count: int) -> NDArray[np.uint8]:
    return _random.integers(0, 2**63, (count, 4)).view(np.uint8)


def seconds(work: Callable[[], object]) -> float:
    began = time.perf_counter()
    work()
    return time.perf_counter() - began


def medians(rounds: Iterable[Iterable[float]]) -> list[float]:
    """The median of each column, without the first round. A round times baseline and subject."""
    return [statistics.median(column[1:]) for column in zip(*rounds, strict=True)]
