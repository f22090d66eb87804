"""Page records and what is derived from them: the hash table, the tree and the eviction queue."""

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import ffi, lib
from ..keys import Keys

Pages = NDArray[np.int32]  # record numbers; -1 is no page
Offsets = NDArray[np.int64]

RECORD = np.dtype(
    [
        ("key", "V32"),
        ("offset", "<i8"),
        ("size", "<u4"),
        ("seal", "<u4"),
        ("used", "<u8"),
        ("parent", "<i4"),
        ("space", "<u2"),
        ("key_bytes", "u1"),
        ("encoding", "u1"),
    ]
)
LINK = np.dtype([(name, "i4") for name, _ in ffi.typeof("kv_link").fields])


def _c(array: NDArray[Any]) -> Any:
    return ffi.from_buffer("int32_t[]" if array.itemsize == 4 else "int64_t[]", array)


class Index:
    """A record is published (sealed, findable), pinned, both, or spare.

    `ids` is a space's number and its family's: see `Spaces`. The calls that make records spare
    return them, and the caller frees their room.
    """

    def __init__(self, records: NDArray[np.void], families: list[int], pinned: Pages) -> None:
        count = len(records)
        self._records, self._links = records, np.zeros(count + 1, LINK)
        self.records, self.links = records, self._links[:count]
        np.add.at(self.links["pins"], pinned, 1)
        self._buckets = np.full(2 << (count - 1).bit_length(), -1, np.int32)
        self._spare = np.empty(count, np.int32)
        self._ix = ffi.new(
            "kv_index *",
            {
                "records": ffi.from_buffer("kv_record[]", records),
                "links": ffi.from_buffer("kv_link[]", self._links),
                "buckets": _c(self._buckets),
                "spare": _c(self._spare),
                "count": count,
                "mask": len(self._buckets) - 1,
                "seed": secrets.randbits(64),
            },
        )
        lib.kv_rebuild(self._ix, families, len(families))
        self._reach(int(self.in_use().max(initial=-1)) + 1)
        self._restore_queue()

    def _reach(self, count: int) -> None:
        """Low records are claimed first, so scans can stop after the last that was ever used."""
        self.records, self.links = self._records[:count], self._links[:count]

    def _restore_queue(self) -> None:
        used = self.records["used"]
        queued = self._heads() & ((used > 0) | (self.links["children"] == 0))
        pages = np.flatnonzero(queued)
        ring = np.append(pages[np.argsort(used[pages])], len(self._records))
        self._links["newer"][ring], self._links["older"][ring] = np.roll(ring, -1), np.roll(ring, 1)
        self._ix.clock = int(used[pages].max(initial=0))

    def _heads(self) -> NDArray[np.bool_]:
        heads: NDArray[np.bool_] = self.links["head"] == np.arange(len(self.links), dtype=np.int32)
        return heads & self.published()

    @property
    def spares(self) -> int:
        return int(self._ix.spares)

    def published(self) -> NDArray[np.bool_]:
        return self.records["seal"].astype(bool)

    def pinned(self) -> NDArray[np.bool_]:
        return self.links["pins"].astype(bool)

    def in_use(self) -> Pages:
        return np.flatnonzero(self.published() | self.pinned()).astype(np.int32)

    def extents(self, pages: Pages) -> tuple[Offsets, Offsets]:
        starts = self.records["offset"][pages]
        return starts, starts + self.records["size"][pages]

    def find(self, ids: tuple[int, int], keys: Keys, leading: bool = False) -> Pages:
        """Each key's published page. With `leading`, only those before the first miss."""
        pages = np.empty(len(keys), np.int32)
        query = (ffi.from_buffer("uint8_t[]", keys.data), ffi.from_buffer(keys.lengths), *ids)
        return pages[: lib.kv_find(self._ix, query, len(pages), leading, _c(pages))]

    def visit(self, pages: Pages, chained: bool, now: float) -> None:
        """Mark pages as just used. If `chained`, learn that each is the parent of the next."""
        lib.kv_visit(self._ix, _c(pages), len(pages), chained, int(now * 1e9))

    def pin(self, pages: Pages) -> Offsets:
        """Keep pages where they are, and say where that is."""
        offsets = np.empty(len(pages), np.int64)
        lib.kv_pin(self._ix, _c(pages), len(pages), _c(offsets))
        return offsets

    def unpin(self, pages: Pages) -> Pages:
        return self._spared(lib.kv_unpin, _c(pages), len(pages))

    def claim(
        self, ids: tuple[int, int], keys: Keys, which: Offsets, offsets: Offsets, size: int
    ) -> Pages:
        """Pinned, unpublished records for the keys at positions `which`."""
        pages = np.empty(len(offsets), np.int32)
        query = (ffi.from_buffer("uint8_t[]", keys.data), ffi.from_buffer(keys.lengths), *ids)
        # Eviction frees a key's shards in turn. In order, their records make runs for `find`.
        self._spare[self.spares - len(pages) : self.spares][::-1].sort()
        lib.kv_claim(self._ix, query, _c(which), _c(offsets), len(pages), size, _c(pages))
        self._reach(max(len(self.records), int(pages.max(initial=-1)) + 1))
        return pages

    def publish(self, pages: Pages) -> None:
        """Seal the claimed pages among these, except the flushed and those that lost a race."""
        lib.kv_publish(self._ix, _c(pages), len(pages))

    def evict(self, size: int, spares: int = 0) -> Pages:
        """Evict the oldest unpinned leaves, until `size` bytes are gone and `spares` are spare."""
        return self._spared(lib.kv_evict, size, spares)

    def drop(self, pages: Pages) -> Pages:
        """Void every page in use of some families. The pinned keep their room until unpinned."""
        return self._spared(lib.kv_drop, _c(pages), len(pages))

    def move(self, arena: Any, pages: Pages, offsets: Offsets) -> None:
        """Copy published, unpinned pages to free room, and point their records there."""
        lib.kv_move(self._ix, ffi.from_buffer(arena), _c(pages), _c(offsets), len(pages))

    def _spared(self, call: Callable[..., None], *args: Any) -> Pages:
        before = self.spares
        call(self._ix, *args)
        return self._spare[before : self.spares]

    def check(self) -> None:
        count, heads = len(self.records), self._heads()
        spare = self._spare[: self.spares]
        assert sorted([*spare, *self.in_use()]) == list(range(len(self._records))), (
            "a record is lost"
        )
        assert heads[self.links["head"][self.published()]].all(), "a page outlived its head"
        parents = self.records["parent"][heads]
        children = np.bincount(parents[parents >= 0], minlength=count)
        assert not children[~heads].any(), "a page outlived its parent"
        assert (children == self.links["children"])[heads].all()
        waiting = heads & (children == 0) & (self.links["older"] < 0)
        waiting[self.links["head"][self.pinned() & self.published()]] = False
        assert not waiting.any(), "a leaf can never be evicted"
