"""The arena's free room: one coalescing list for all page sizes."""

import numpy as np

from .index import Offsets


class Holes:
    """Disjoint ranges in address order. None spans two parts."""

    def __init__(self, capacity: int, part_bytes: int, taken: tuple[Offsets, Offsets]) -> None:
        self.capacity, self._part_bytes = capacity, part_bytes
        self.part_ends = np.append(np.arange(part_bytes, capacity, part_bytes), capacity)
        self._set(*self._between(taken))

    def _between(self, taken: tuple[Offsets, Offsets]) -> tuple[Offsets, Offsets]:
        """The ranges, some empty, that these pages and the parts' ends leave."""
        starts, ends = (np.sort(np.concatenate([edges, self.part_ends])) for edges in taken)
        return np.append(0, ends[:-1]), starts

    def _set(self, starts: Offsets, ends: Offsets) -> None:
        kept = ends > starts
        self.starts, self.ends = starts[kept], ends[kept]
        self.bytes = int((self.ends - self.starts).sum())

    def places(self, size: int) -> int:
        """How many pages of this size fit."""
        return int(((self.ends - self.starts) // size).sum())

    def take(self, size: int, count: int) -> Offsets:
        """Places for up to `count` pages, in as few runs as the holes allow."""
        fits = (self.ends - self.starts) // size
        if len(holes := (fits >= count).nonzero()[0]):  # the usual case, in a few calls
            start = int(self.starts[best := holes[fits[holes].argmin()]])
            self.starts[best] = end = start + count * size
            self.bytes -= count * size
            if end == self.ends[best]:
                self._set(self.starts, self.ends)
            return np.arange(start, end, size)
        holes = np.flatnonzero(fits)
        holes = holes[np.argsort(-fits[holes], kind="stable")]
        counts = np.diff(np.minimum(fits[holes].cumsum(), count), prepend=0)
        before = counts.cumsum() - counts
        offsets: Offsets = np.repeat(self.starts[holes] - before * size, counts)
        self.starts[holes] += counts * size
        self._set(self.starts, self.ends)
        offsets += np.arange(len(offsets)) * size
        return offsets

    def give(self, starts: Offsets, ends: Offsets) -> None:
        if not len(starts):
            return
        starts = np.sort(np.concatenate([self.starts, starts]), kind="stable")
        ends = np.sort(np.concatenate([self.ends, ends]), kind="stable")
        apart = np.ones(len(starts) + 1, bool)
        apart[1:-1] = (ends[:-1] != starts[1:]) | (starts[1:] % self._part_bytes == 0)
        self._set(starts[apart[:-1]], ends[apart[1:]])

    def best_stretch(
        self, size: int, length: int, fixed: tuple[Offsets, Offsets]
    ) -> tuple[int, int]:
        """The range to clear for up to `length` more bytes of places: the longest and then the
        emptiest that has no `fixed` page in it. It is empty if none would add a place."""
        gaps, walls = self._between(fixed)
        gaps = gaps[walls - gaps >= size]
        gaps = gaps[~np.isin(gaps, self.starts)]
        widths, starts = self.ends - self.starts, np.concatenate([self.starts, gaps])
        usable = np.concatenate([widths // size * size, np.zeros_like(gaps)])
        wall = walls[np.searchsorted(walls, starts, "right")]
        added = np.minimum(length, wall - starts - usable) // size
        ends = starts + usable + added * size
        scraps = np.append(0, (widths % size).cumsum())
        first, last = np.searchsorted(self.starts, [starts, ends])
        best = np.lexsort([scraps[last] - scraps[first], added])[-1]
        return (starts[best], ends[best]) if added[best] else (0, 0)

    def withdraw(self, start: int, end: int) -> tuple[Offsets, Offsets]:
        """Take out the holes that begin in a range."""
        inside = (self.starts >= start) & (self.starts < end)
        taken = self.starts[inside], self.ends[inside]
        self._set(self.starts[~inside], self.ends[~inside])
        return taken
