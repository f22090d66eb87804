"""What the daemon decides: which pages are hits, where new ones go, and who holds them."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..directory import ARENA, RECORDS, Directory
from ..keys import Keys
from ..space import Space, spans
from .index import RECORD, Index, Offsets, Pages
from .leases import Leases
from .room import Room
from .spaces import Spaces

LeaseId = tuple[int, int]  # a client, and the number it chose


class Found(NamedTuple):
    length: int  # the longest prefix that can be restored, in keys
    restorable: NDArray[np.bool_]  # for each length from 0 to that
    offsets: list[Offsets]  # if leased: for each space, the pages that the longest needs


class Reservation(NamedTuple):
    positions: Offsets  # of the keys to write
    offsets: Offsets
    missing: int  # keys that got no room
    first_gone: bool


class Pool:
    """Opening a pool recovers it, whatever the last daemon was doing when it died."""

    def __init__(self, directory: Directory) -> None:
        self.header = header = directory.header()
        records = directory.map(RECORDS, header.max_pages * RECORD.itemsize, populate=True)
        self.spaces = Spaces(directory)
        self.leases = Leases(directory, header.max_pages)
        self.index = Index(
            np.frombuffer(records, RECORD), self.spaces.families, self.leases.pages()
        )
        self.room = Room(header, self.index, directory.map(ARENA, header.capacity))

    def match(
        self,
        spaces: Sequence[Space],
        keys: Keys,
        now: float,
        lease: LeaseId | None = None,
        windows: Sequence[int] | None = None,
    ) -> Found:
        """The prefixes of `keys` that all spaces can restore. `lease` holds the longest."""
        windows = windows or [space.window for space in spaces]
        groups = [
            (window, span, self.index.find(self.spaces.ids(space), keys.every(span), not window))
            for space, window, span in zip(spaces, windows, spans(spaces), strict=True)
        ]
        restorable = np.ones(min(len(pages) * span for _, span, pages in groups) + 1, bool)
        for window, span, pages in groups:
            if window or span > 1:
                restorable &= _restorable(pages, span, window)[: len(restorable)]
        length = len(restorable) - 1 - int(restorable[::-1].argmax())
        needed = [pages[: length // span][-window:] for window, span, pages in groups]
        families = {  # the shards of a key age as one, so one visit serves them all
            (self.spaces.ids(space)[1], len(pages)): (pages, not space.window)
            for space, pages in zip(spaces, needed, strict=True)
        }
        for pages, chained in families.values():
            self.index.visit(pages, chained, now)
        offsets = []
        if lease and length:
            offsets = [self.index.pin(pages) for pages in needed]
            self.leases.add(*lease, np.concatenate(needed))
        return Found(length, restorable[: length + 1], offsets)

    def reserve(
        self, space: Space, keys: Keys, write: range, now: float, lease: LeaseId
    ) -> Reservation | None:
        """Room for the missing keys among positions `write`, leading ones first if not all fit.

        The lease also pins the keys that are there, so that a chain never evicts its own head.
        None means that making room takes another call.
        """
        ids = self.spaces.add(space, lambda: self.pages_by_space().keys())
        pages = self.index.find(ids, keys)
        self.index.visit(pages, not space.window, now)
        missing = np.flatnonzero(pages[write.start : write.stop] < 0) + write.start
        first_gone = bool(len(pages) and pages[0] < 0)
        if not len(missing):
            return Reservation(missing, missing, 0, first_gone)
        present = pages[pages >= 0]
        self.index.pin(present)
        offsets = self.room.take(space.room, len(missing))
        if offsets is None:
            self.index.unpin(present)
            return None
        claimed = self.index.claim(ids, keys, missing, offsets, space.room)
        self.leases.add(*lease, np.concatenate([present, claimed]))
        return Reservation(
            missing[: len(offsets)], offsets, len(missing) - len(offsets), first_gone
        )

    def commit(self, space: Space, keys: Keys, write: range, now: float, lease: LeaseId) -> int:
        """Publish a reservation and end it. Returns how many keys of `write` the pool has."""
        client, number = lease
        reserved = self.leases.of(client).get(number)
        if reserved is not None:
            self.index.publish(reserved)
        pages = self.index.find(self.spaces.ids(space), keys)
        self.index.visit(pages, not space.window, now)
        if reserved is not None:
            self.release(client, number)
        return int(np.count_nonzero(pages[write.start : write.stop] >= 0))

    def release(self, client: int, number: int) -> None:
        self.room.free(self.index.unpin(self.leases.remove(client, number)))

    def writing(self, client: int, number: int) -> bool:
        """Whether a lease holds room that is not a published page."""
        return not self.index.records["seal"][self.leases.of(client)[number]].all()

    def flush(self, namespace: str | None = None) -> int:
        """Drop all pages, or one namespace's, and void their reservations. Hits stay loadable."""
        numbers = [i for i, s in enumerate(self.spaces.table) if namespace in (None, s.namespace)]
        pages = self.index.in_use()
        pages = pages[np.isin(self.index.records["space"][pages], numbers)]
        dropped = int(np.count_nonzero(self.index.records["seal"][pages]))
        self.room.free(self.index.drop(pages))
        return dropped

    def pages_by_space(self, published: bool = False) -> dict[int, int]:
        """For each space's number, how many records it uses, or has published."""
        pages = self.index.published() if published else self.index.in_use()
        counts = np.bincount(self.index.records["space"][pages])
        return {int(number): int(counts[number]) for number in np.flatnonzero(counts)}

    def check(self) -> None:
        """Assert every invariant. Slow: for tests."""
        self.index.check()
        pins = np.bincount(self.leases.pages(), minlength=len(self.index.links))
        assert (pins == self.index.links["pins"]).all(), "pins differ from leases"
        holes, part = self.room.holes, self.header.part_bytes
        taken = self.index.extents(self.index.in_use())
        starts, ends = np.concatenate([taken, (holes.starts, holes.ends)], axis=1)
        assert (starts // part == (ends - 1) // part).all(), "a page or hole spans two parts"
        assert [*sorted(starts), holes.capacity] == [0, *sorted(ends)], "room is lost or shared"
        assert (holes.starts[1:][holes.starts[1:] == holes.ends[:-1]] % part == 0).all()


def _restorable(pages: Pages, span: int, window: int) -> NDArray[np.bool_]:
    """For each length in keys: does it end a page, and is the window before it all there?"""
    ends = np.arange(len(pages) + 1)
    misses = np.append(0, (pages < 0).cumsum())
    restorable = np.zeros(len(pages) * span + 1, bool)
    restorable[::span] = misses == misses[np.maximum(ends - window, 0)]
    return restorable
