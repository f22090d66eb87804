"""What the daemon decides: which pages are hits, where new ones go, and who holds them."""

import os
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..directory import ARENA, RECORDS, Directory
from ..keys import Keys
from ..rules import restorable, rules_of
from ..space import RAW, Space
from .eviction import POLICIES, History, Verdicts
from .index import RECORD, Index, Offsets, Pages
from .leases import Leases
from .room import Room
from .spaces import Spaces, family

LeaseId = tuple[int, int]  # a client, and the number it chose


class Found(NamedTuple):
    length: int  # the longest prefix that can be restored, in keys
    restorable: NDArray[np.bool_]  # for each length from 0 to that
    offsets: list[Offsets]  # if leased: for each space, the pages that the longest needs
    visit: int  # names this request to `match` and `History.finish`


class Reservation(NamedTuple):
    positions: Offsets  # of the keys to write
    offsets: Offsets
    missing: int  # keys that got no room
    first_gone: bool


class Pool:
    """Opening a pool recovers it, whatever the last daemon was doing when it died."""

    choosy = True  # a store gets no room at the cost of pages that are likelier to be used

    def __init__(
        self,
        directory: Directory,
        eviction: str = POLICIES[0],
        quotas: Mapping[str, int] | None = None,
    ) -> None:
        self.directory, self.header = directory, (header := directory.header())
        self.spaces, size = Spaces(directory, quotas or {}), header.max_pages * RECORD.itemsize
        with os.fdopen(directory.open(RECORDS), "rb") as file:
            if os.fstat(file.fileno()).st_size < size:  # the pages that were cut off are misses
                os.posix_fallocate(file.fileno(), 0, size)
        records = np.frombuffer(directory.map(RECORDS, size, populate=True), RECORD)
        self.history, self._verdicts = History(header.max_pages, eviction), Verdicts()
        self.leases = Leases(directory, records)
        self.index = Index(records, self.spaces, self.leases.pages(), self.history)
        self.room = Room(header, self.index, directory.map(ARENA, header.capacity))

    def match(
        self,
        spaces: Sequence[Space],
        keys: Keys,
        now: float,
        lease: LeaseId | None = None,
        windows: Sequence[int] | None = None,
        visit: int = 0,
    ) -> Found:
        """The prefixes of `keys` that all spaces can restore. `lease` holds the longest."""
        rules, index = rules_of(spaces, windows), self.index
        asked = [(self.spaces.number(rule.space), keys.every(rule.span)) for rule in rules]
        found = [index.find(*each, not r.window) for r, each in zip(rules, asked, strict=True)]
        flags = restorable(rules, found)
        length = len(flags) - 1
        needed = [pages[rule.needed(length)] for rule, pages in zip(rules, found, strict=True)]
        # The shards of a key age as one, so one visit serves them all.
        families = {(family(rule.space), rule.window): i for i, rule in enumerate(rules)}
        for i in families.values():
            if not spaces[i].window:
                visit = index.visit_chain(*asked[i], found[i], now, visit, storing=False)
        for i in families.values():
            if spaces[i].window:
                self.spaces.widen(asked[i][0], rules[i].window)
                visit = index.visit_loose(*asked[i], needed[i], now, visit)
        offsets = []
        if lease and length:
            offsets = [index.pin(pages) for pages in needed]
            self.leases.add(*lease, np.concatenate(needed))
        return Found(length, flags, offsets, visit)

    def probe(self, space: Space, keys: Keys, lease: LeaseId | None) -> Offsets:
        """Where each key's page is, or -1. It is no use of them. With no lease, 0 for anywhere."""
        pages = self.index.find(self.spaces.number(space), keys)
        offsets, there = np.minimum(pages, 0, dtype=np.int64), pages >= 0
        if lease and there.any():
            offsets[there] = self.index.pin(pages[there])
            self.leases.add(*lease, pages[there])
        return offsets

    def reserve(
        self,
        space: Space,
        keys: Keys,
        write: range,
        now: float,
        lease: LeaseId,
        encoding: int = RAW,
    ) -> Reservation | None:
        """Room for the missing keys among positions `write`, leading ones first if not all fit.

        The lease also pins the keys that are there, so that a chain never evicts its own head.
        None means that making room takes another call.
        """
        number = self.spaces.add(space)
        pages, visit = self._stored(space, keys, now)
        missing = np.flatnonzero(pages[write.start : write.stop] < 0) + write.start
        first_gone = bool(len(pages) and pages[0] < 0)
        if not len(missing):
            return Reservation(missing, missing, 0, first_gone)
        present, size, count = pages[pages >= 0], space.room_as(encoding), len(missing)
        self.index.pin(present)
        choosy = self.choosy and space.namespace not in self.spaces.hybrids
        cut, declined = self._verdicts.earlier(visit, keys, now), self.index.declined
        rival = visit if choosy and cut is None else 0
        if cut is not None and count * size > self._free(number):
            count = int(missing.searchsorted(cut))
        offsets = self._room_for(number, size, count, rival)
        if offsets is None:
            self.index.unpin(present)
            return None
        if choosy:
            if self.index.declined != declined and len(offsets) < len(missing):
                cut = int(missing[len(offsets)])
            self._verdicts.note(visit, keys, now, len(keys) if cut is None else cut)
        claimed = self.index.claim(number, keys, missing, offsets, encoding, visit)
        self.leases.add(*lease, np.concatenate([present, claimed]))
        return Reservation(
            missing[: len(offsets)], offsets, len(missing) - len(offsets), first_gone
        )

    def _free(self, number: int) -> int:
        """The bytes that a space can have with no eviction."""
        share = int(self.spaces.tallies["share"][number])
        return min(self.room.holes.bytes, self.spaces.spare_quota(share) if share else 2**62)

    def _room_for(self, number: int, size: int, count: int, rival: int) -> Offsets | None:
        if share := int(self.spaces.tallies["share"][number]):
            self.room.clear_share(share, size * count - self.spaces.spare_quota(share), rival)
            count = min(count, max(self.spaces.spare_quota(share), 0) // size)
        return self.room.take(size, count, rival)

    def commit(
        self,
        space: Space,
        keys: Keys,
        write: range,
        now: float,
        lease: LeaseId,
        failed: Offsets | None = None,
    ) -> int:
        """Publish a reservation, but for the pages at offsets `failed`, and end it. Returns how
        many keys of `write` the pool has."""
        client, number = lease
        reserved = self.leases.of(client).get(number)
        if reserved is not None and failed is not None:
            self.index.publish(reserved[~np.isin(self.index.extents(reserved)[0], failed)])
        elif reserved is not None:
            self.index.publish(reserved)
        pages, _ = self._stored(space, keys, now)
        if reserved is not None:
            self.release(client, number)
        return int(np.count_nonzero(pages[write.start : write.stop] >= 0))

    def _stored(self, space: Space, keys: Keys, now: float) -> tuple[Pages, int]:
        """The pages that a store names, and the visit that it is part of."""
        pages = self.index.find(number := self.spaces.number(space), keys)
        if space.window:
            return pages, self.index.visit_loose(number, keys, pages, now, 0)
        return pages, self.index.visit_chain(number, keys, pages, now, 0, storing=True)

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
