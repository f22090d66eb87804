"""The modelled engine's own prefix cache, in HBM or host memory. It only counts pages."""

import itertools
from collections import OrderedDict
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from .traces import leading

Ids = NDArray[np.int32]


@dataclass(slots=True)
class _Tables:
    """One play's pages, by id. They are dropped with its last page."""

    owner: NDArray[np.int32]  # the last visit to use the page; 0 if it is absent, -1 if pinned
    pins: NDArray[np.int32]
    pages: int = 0


class Hbm:
    """Least recently used, tail first. A running request pins its prompt and its output's room."""

    def __init__(self, capacity: int) -> None:
        self._capacity, self._used, self._pinned = capacity, 0, 0
        self._plays: dict[int, _Tables] = {}
        self._visits: OrderedDict[int, tuple[int, Ids]] = OrderedDict()
        self._numbers = itertools.count(1)

    def admit(self, play: int, ids: Ids, id_count: int, extra: int) -> int | None:
        """Pin a prompt's pages and `extra` more. Returns the leading pages that were there, or
        None if running requests leave no room. One that can never fit runs alone."""
        tables = self._plays.get(play) or _Tables(*np.zeros((2, id_count), np.int32))
        need = int(np.count_nonzero(tables.pins[ids] == 0)) + extra
        if self._pinned and self._pinned + need > self._capacity:
            return None
        owners = tables.owner[ids]
        tables.owner[ids] = -1
        tables.pins[ids] += 1
        for visit in np.unique(owners[owners > 0]).tolist():
            theirs = self._visits[visit][1]
            self._keep(visit, play, theirs[tables.owner[theirs] == visit])
        new = int(np.count_nonzero(owners == 0))
        tables.pages += new
        if tables.pages:
            self._plays[play] = tables
        self._pinned += need
        self._used += new + extra
        self._evict()
        return leading(owners != 0)

    def finish(self, play: int, ids: Ids, extra: int) -> None:
        if len(ids):
            tables = self._plays[play]
            tables.pins[ids] -= 1
            idle = ids[tables.pins[ids] == 0]
            tables.owner[idle] = visit = next(self._numbers)
            self._keep(visit, play, idle)
            self._pinned -= len(idle)
        self._pinned -= extra
        self._used -= extra
        self._evict()

    def _keep(self, visit: int, play: int, ids: Ids) -> None:
        self._visits[visit] = play, ids
        if not len(ids):
            del self._visits[visit]

    def _evict(self) -> None:
        while self._used > self._capacity and self._visits:
            visit, (play, ids) = next(iter(self._visits.items()))
            tables, count = self._plays[play], min(len(ids), self._used - self._capacity)
            tables.owner[ids[-count:]] = 0
            tables.pages -= count
            self._used -= count
            self._keep(visit, play, ids[:-count])
            if not tables.pages:
                del self._plays[play]
