"""Where the disk's pages are, in 16 bytes of memory each."""

from collections.abc import Collection

import numpy as np
from numpy.typing import NDArray

from .checks import Words

Spots = NDArray[np.int64]  # segment << 32 | entry << 1 | encoding; later pages have higher ones
NOWHERE = -1


def spots_of(segment: int, entries: NDArray[np.int64], places: NDArray[np.uint32]) -> Spots:
    return segment << 32 | entries << 1 | places & 1


class Index:
    """Sorted arrays, each much shorter than the one before, so that adding stays cheap.

    The pages of a segment that is gone stay in it until their array is next merged.
    """

    def __init__(self) -> None:
        self._levels: list[tuple[Words, Spots]] = []

    def add(self, names: Words, spots: Spots, segments: Collection[int]) -> None:
        while self._levels and len(self._levels[-1][0]) <= 4 * len(names) + 1024:
            old_names, old_spots = self._levels.pop()
            kept = np.isin(old_spots >> 32, np.fromiter(segments, np.int64))
            names, spots = np.append(old_names[kept], names), np.append(old_spots[kept], spots)
        if len(names):
            order = names.argsort()
            names, spots = names[order], spots[order]
            if (repeats := names[1:] == names[:-1]).any():
                firsts = np.flatnonzero(np.append(True, ~repeats))
                names, spots = names[firsts], np.maximum.reduceat(spots, firsts)
            self._levels.append((names, spots))

    def find(self, names: Words) -> Spots:
        found = np.full(len(names), NOWHERE)
        for known, spots in self._levels:
            at = known[:-1].searchsorted(names)
            np.maximum(found, spots[at], out=found, where=known[at] == names)
        return found

    def forget(self, names: Words, wrong: Spots) -> None:
        """Forget these copies of pages and earlier ones, but none that was written since."""
        for known, spots in self._levels:
            at = known[:-1].searchsorted(names)
            spots[at[(known[at] == names) & (spots[at] <= wrong)]] = NOWHERE
