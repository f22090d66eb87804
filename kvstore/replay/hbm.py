"""The modelled engine's own prefix cache. It only counts pages, and holds no bytes."""

import itertools
from collections import OrderedDict
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from .traces import leading

Ids = NDArray[np.int32]


class _Tables(NamedTuple):
    """One play's pages, by id."""

    owner: NDArray[np.int32]  # the last visit to use the page, or 0 if it is not in HBM
    pins: NDArray[np.int32]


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
        if play not in self._plays:
            self._plays[play] = _Tables(*np.zeros((2, id_count), np.int32))
        owner, pins = self._plays[play]
        need = int(np.count_nonzero(pins[ids] == 0)) + extra
        if self._pinned and self._pinned + need > self._capacity:
            return None
        there = owner[ids] != 0
        owner[ids] = -1
        pins[ids] += 1
        self._pinned += need
        self._used += int(np.count_nonzero(~there)) + extra
        self._evict()
        return leading(there)

    def finish(self, play: int, ids: Ids, extra: int) -> None:
        owner, pins = self._plays[play]
        pins[ids] -= 1
        idle = ids[pins[ids] == 0]
        owner[idle] = visit = next(self._numbers)
        self._visits[visit] = play, idle
        self._pinned -= len(idle) + extra
        self._used -= extra
        self._evict()

    def _evict(self) -> None:
        while self._used > self._capacity and self._visits:
            visit, (play, ids) = next(iter(self._visits.items()))
            owner = self._plays[play].owner
            ids = ids[owner[ids] == visit]
            kept = max(0, len(ids) - (self._used - self._capacity))
            owner[ids[kept:]] = 0
            self._used -= len(ids) - kept
            if not kept:
                del self._visits[visit]
