"""Page records and what is derived from them: the hash table, the tree and its leaves."""

import secrets
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from .._native import ffi, lib
from ..keys import Keys
from .eviction import History
from .spaces import Spaces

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
RERANK_S, RERANK_LEAVES = 1.0, 2048  # between two rounds of ranking, and in one step of a round
LINK = np.dtype([(name, "i4") for name, _ in ffi.typeof("kv_link").fields])
LEAF = np.dtype([("worth", "f4"), ("page", "i4"), ("used", "u8")])


def _c(array: NDArray[Any]) -> Any:
    return ffi.from_buffer("int32_t[]" if array.itemsize == 4 else "int64_t[]", array)


def _query(space: int, keys: Keys) -> tuple[Any, Any, int]:
    return ffi.from_buffer("uint8_t[]", keys.data), ffi.from_buffer(keys.lengths), space


class Index:
    """A record is published (sealed, findable), pinned, both, or spare.

    The calls that make records spare return them, and the caller frees their room.
    """

    def __init__(
        self, records: NDArray[np.void], spaces: Spaces, pinned: Pages, history: History
    ) -> None:
        count, shares = len(records), len(spaces.quotas)
        self.records = self._records = records
        self.links = self._links = np.zeros(count, LINK)
        np.add.at(self.links["pins"], pinned, 1)
        self._spaces, self._history, self._rerank_at = spaces, history, 0.0
        self._buckets = np.full(2 << (count - 1).bit_length(), -1, np.int32)
        self._spare = np.empty(count, np.int32)
        self._leaves = [np.empty(count, LEAF) for _ in range(shares)]
        heaps = [[ffi.from_buffer("kv_leaf[]", leaves), 0] for leaves in self._leaves]
        self._heaps = ffi.new("kv_heap[]", heaps)
        self._ix = ffi.new(
            "kv_index *",
            {
                "records": ffi.from_buffer("kv_record[]", records),
                "links": ffi.from_buffer("kv_link[]", self._links),
                "tallies": ffi.from_buffer("kv_tally[]", spaces.tallies),
                "heaps": self._heaps,
                "history": history.native,
                "buckets": _c(self._buckets),
                "spare": _c(self._spare),
                "count": count,
                "shares": shares,
                "pinned": np.count_nonzero(self.links["pins"]),
                "mask": len(self._buckets) - 1,
                "seed": secrets.randbits(64),
            },
        )
        lib.kv_rebuild(self._ix, len(spaces.table))
        self._reach(int(self.in_use().max(initial=-1)) + 1)

    def _reach(self, count: int) -> None:
        """Low records are claimed first, so scans can stop after the last that was ever used."""
        self.records, self.links = self._records[:count], self._links[:count]

    def _heads(self) -> NDArray[np.bool_]:
        heads: NDArray[np.bool_] = self.links["head"] == np.arange(len(self.links), dtype=np.int32)
        return heads & self.published()

    @property
    def spares(self) -> int:
        return int(self._ix.spares)

    @property
    def pins(self) -> int:
        """How many pages are pinned."""
        return int(self._ix.pinned)

    @property
    def declined(self) -> int:
        """How often `evict` has stopped at pages that were worth more than its visit."""
        return int(self._ix.declined)

    def published(self) -> NDArray[np.bool_]:
        return self.records["seal"].astype(bool)

    def pinned(self) -> NDArray[np.bool_]:
        return self.links["pins"].astype(bool)

    def in_use(self) -> Pages:
        return np.flatnonzero(self.published() | self.pinned()).astype(np.int32)

    def extents(self, pages: Pages) -> tuple[Offsets, Offsets]:
        starts = self.records["offset"][pages]
        return starts, starts + self.records["size"][pages]

    def find(self, space: int, keys: Keys, leading: bool = False) -> Pages:
        """Each key's published page. With `leading`, only those before the first miss."""
        pages = np.empty(len(keys), np.int32)
        return pages[: lib.kv_find(self._ix, _query(space, keys), len(pages), leading, _c(pages))]

    def visit_chain(
        self, space: int, keys: Keys, pages: Pages, now: float, visit: int, storing: bool
    ) -> int:
        """Learn that each key is the parent of the next, and give them and their ancestors to a
        visit, whose number is returned. If `visit` is 0, the keys tell which, or start one."""
        self._ix.now, query = now, _query(space, keys)
        found = _c(pages), len(pages)
        return int(lib.kv_visit_chain(self._ix, query, len(keys), *found, visit, storing))

    def visit_loose(self, space: int, keys: Keys, pages: Pages, now: float, visit: int) -> int:
        """The same for pages that form no chain. They go with the chain that ends where they do."""
        self._ix.now, query = now, _query(space, keys)
        return int(lib.kv_visit_loose(self._ix, query, len(keys), _c(pages), len(pages), visit))

    def pin(self, pages: Pages) -> Offsets:
        """Keep pages where they are, and say where that is, with the encoding in the low bits."""
        offsets = np.empty(len(pages), np.int64)
        lib.kv_pin(self._ix, _c(pages), len(pages), _c(offsets))
        return offsets

    def unpin(self, pages: Pages) -> Pages:
        return self._spared(lib.kv_unpin, _c(pages), len(pages))

    def claim(
        self, space: int, keys: Keys, which: Offsets, offsets: Offsets, encoding: int, visit: int
    ) -> Pages:
        """Pinned, unpublished records for the keys at positions `which`."""
        pages = np.empty(len(offsets), np.int32)
        each = self._spaces.table[space].room_as(encoding), encoding, visit
        # Eviction frees a key's shards in turn. In order, their records make runs for `find`.
        self._spare[self.spares - len(pages) : self.spares][::-1].sort()
        lib.kv_claim(
            self._ix, _query(space, keys), _c(which), _c(offsets), len(pages), *each, _c(pages)
        )
        self._reach(max(len(self.records), int(pages.max(initial=-1)) + 1))
        return pages

    def publish(self, pages: Pages) -> None:
        """Seal the claimed pages among these, except the flushed and those that lost a race."""
        lib.kv_publish(self._ix, _c(pages), len(pages))

    def evict(self, size: int, spares: int = 0, share: int = -1, visit: int = 0) -> Pages:
        """Evict the unpinned leaves of least worth, of one share or of any, until `size` bytes
        are gone and `spares` records are spare, or the rest is worth more than `visit` is."""
        now, tallies = self._ix.now, self._spaces.tallies[: len(self._spaces.table)]
        if self._spaces.hybrids and tallies["pages"][tallies["window"] == 1].any():
            self._history.abstain(now)  # with Mamba states, learning did worse than LRU
        self._history.learn(now)
        if now >= self._rerank_at and not lib.kv_rerank(self._ix, RERANK_LEAVES):
            self._rerank_at = now + RERANK_S
        return self._spared(lib.kv_evict, share, visit, size, spares)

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
        waiting = heads & (children == 0) & (self.links["place"] < 0)
        waiting[self.links["head"][self.pinned() & self.published()]] = False
        assert not waiting.any(), "a leaf can never be evicted"
        queued = self.links["place"] >= 0
        assert (heads & (children == 0))[queued].all(), "only leaves may be evicted"
        assert queued.sum() == sum(heap.count for heap in self._heaps)
        for leaves, heap in zip(self._leaves, self._heaps, strict=True):
            queue = leaves[: heap.count]
            assert (self.links["place"][queue["page"]] == np.arange(heap.count)).all()
            assert (queue["worth"][np.arange(heap.count - 1) // 2] <= queue["worth"][1:]).all()
        assert self.pins == self.pinned().sum()
        tallies, spaces, used = self._spaces.tallies, self.records["space"], self.in_use()
        for name, pages, weights in (
            ("pages", self.published(), np.ones(count)),
            ("bytes", used[self.links["family"][used] >= 0], self.records["size"]),
        ):
            counted = np.bincount(spaces[pages], weights[pages], len(tallies))
            assert (counted == tallies[name]).all(), f"the tally of {name} is wrong"
