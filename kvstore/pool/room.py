"""Making room for pages: by eviction, and by moving pages where eviction leaves only scraps."""

import mmap

import numpy as np

from ..directory import Header
from ..space import MAX_PAGE_BYTES
from .holes import Holes
from .index import Index, Offsets, Pages

MOVE_BYTES = 64 * 2**20  # at a time, so that other clients wait a few milliseconds at most
SCRAPS = 0.035  # of the arena may lie in holes that are too small, before pages move


class Room:
    def __init__(self, header: Header, index: Index, arena: mmap.mmap) -> None:
        self._index, self._arena = index, arena
        self.holes = Holes(header.capacity, header.part_bytes, index.extents(index.in_use()))
        self.evicted_pages = self.evicted_bytes = self.moved_bytes = 0

    def free(self, pages: Pages) -> None:
        if len(pages):
            self.holes.give(*self._index.extents(pages))

    def clear_share(self, share: int, size: int, visit: int) -> None:
        self._evict(size, share=share, visit=visit)

    def take(self, size: int, count: int, visit: int) -> Offsets | None:
        """Places for as many of `count` pages as can have one and a spare record. With a `visit`,
        only at the cost of pages that are worth no more than its own.

        None means that some room was made, and that the caller should ask again for the rest.
        """
        holes, evicted, moved = self.holes, self.evicted_bytes, self.moved_bytes
        self._evict(size * count - holes.bytes, count, visit=visit)
        count = min(count, self._index.spares, holes.bytes // size)
        need, step = size * count, 0
        while (short := need - size * holes.places(size)) > 0:
            if self.moved_bytes - moved >= MOVE_BYTES:
                return None
            scraps = holes.bytes - (need - short)
            wasteful = self.evicted_bytes - evicted + short > 1.5 * need
            if scraps > 0 and (wasteful or scraps + short > SCRAPS * holes.capacity):
                length = min(short, max(size, MOVE_BYTES // size * size))
                # A page as large as the new ones moves only into a place that one could have had.
                if any(self._compact(size, length, below) for below in (size, MAX_PAGE_BYTES)):
                    step = 0
                    continue
            # Scattered leases can leave no place at all, and that must not empty the pool.
            hopeless = scraps > 4 * need + holes.capacity / 8
            step = max(short // 4, step + step // 2, 1)
            if hopeless or not self._evict(step):
                break
        return holes.take(size, count)

    def _evict(self, size: int, spares: int = 0, share: int = -1, visit: int = 0) -> bool:
        before = self.holes.bytes
        pages = self._index.evict(size, spares, share, visit)
        self.free(pages)
        self.evicted_pages += len(pages)
        self.evicted_bytes += self.holes.bytes - before
        return len(pages) > 0

    def _compact(self, size: int, length: int, below: int) -> bool:
        """Clear a stretch whose pages are all smaller than `below`, by moving them to other holes.
        Returns whether more pages of `size` fit now."""
        index, holes = self._index, self.holes
        offsets, sizes = index.records["offset"], index.records["size"]
        published, before = index.published(), holes.places(size)
        fixed = np.flatnonzero(index.pinned() | (published & (sizes >= below)))
        start, end = holes.best_stretch(size, length, index.extents(fixed.astype(np.int32)))
        pages = np.flatnonzero(published & (offsets >= start) & (offsets < end)).astype(np.int32)
        pages = pages[np.argsort(offsets[pages])]
        cleared = [holes.withdraw(start, end)]
        for each in np.unique(sizes[pages])[::-1].tolist():
            if each < size:  # small pages must not land in the places that are wanted
                spared = holes.take(size, holes.places(size))
                cleared.append((spared, spared + size))
            alike = pages[sizes[pages] == each]
            places = holes.take(each, len(alike))
            cleared.append(index.extents(alike[: len(places)]))
            index.move(self._arena, alike[: len(places)], places)
            self.moved_bytes += each * len(places)
        holes.give(*map(np.concatenate, zip(*cleared, strict=True)))
        return holes.places(size) > before
