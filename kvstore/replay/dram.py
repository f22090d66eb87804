"""The modelled engine's side of a real pool: small pages, filled from their keys and verified."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from .. import Cache, Client
from .daemon import temporary_pool
from .hbm import Ids

LAYERS, WORDS = 2, 4  # a page is two layers of four 64-bit words, and a key is four words too
PIECE = np.dtype(f"V{WORDS * 8}")  # NumPy moves these several times faster than short rows
PAGE_BYTES = LAYERS * PIECE.itemsize
TIMEOUT_S = 60
_SALTS = np.random.default_rng(0).integers(2**64, size=(LAYERS, WORDS), dtype=np.uint64) | 1


class Dram:
    def __init__(self, client: Client, longest: int) -> None:
        self._layers = np.zeros((LAYERS, max(longest, 1)), PIECE)
        self._salts = np.tile(_SALTS, longest)
        self._slots = np.random.default_rng(0).permutation(longest)
        self.client, self.cache = client, Cache(list(self._layers), "replay", client)
        self.pages_verified = self.pages_wrong = 0

    def exchange(self, play: int, ids: Ids, held: int, request_id: str | None = None) -> int:
        """Load what follows the `held` pages, and store the rest. Returns the pages loaded. As
        behind SGLang, the pool sees only that tail, unless it has lost the head."""
        if held == len(ids):
            return 0
        names = np.repeat(ids.astype(np.uint64) + np.uint64((play + 1) << 32), WORDS)
        keys = names.view(np.uint8).reshape(-1, PIECE.itemsize)
        with self.cache.match(keys[held:], request_id) as hit:
            end = held + len(hit)
            slots = self._slots[held:end]
            self._put(slots, np.zeros((LAYERS, 1), PIECE))
            self.cache.load(hit, slots).wait()
        wrong = self._layers.take(slots, 1).view(np.uint64) != self._content(keys[held:end])
        self.pages_verified += len(hit)
        if wrong.any():
            self.pages_wrong += int(wrong.reshape(LAYERS, -1, WORDS).any(axis=(0, 2)).sum())
        if end < len(ids) and self._store(keys, end):
            self._store(keys, 0)
        return len(hit)

    def _store(self, keys: NDArray[np.uint8], start: int) -> bool:
        """Returns whether the page before `start` is gone."""
        slots = self._slots[start : len(keys)]
        self._put(slots, self._content(keys[start:]).view(PIECE))
        store = self.cache.store(keys[start:], slots, parent=keys[start - 1] if start else None)
        if not store.wait():
            self.client.status()  # it raises if the daemon has stopped answering
        return store.parent_gone

    def _content(self, keys: NDArray[np.uint8]) -> NDArray[np.uint64]:
        """For each layer, the words of these pages."""
        words = keys.view(np.uint64).ravel()
        return words * self._salts[:, : len(words)]

    def _put(self, slots: NDArray[np.int64], pieces: NDArray[np.void]) -> None:
        for layer, own in zip(self._layers, pieces, strict=True):
            layer.put(slots, own)


@contextmanager
def served(pages: int, longest: int, eviction: str, clock: Callable[[], float]) -> Iterator[Dram]:
    """A pool of its own, which evicts by `clock`."""
    options = "--client-clock", "--eviction", eviction
    with (
        temporary_pool(pages * PAGE_BYTES, pages, *options) as pool,
        Client(pool, TIMEOUT_S, clock) as client,
    ):
        dram = Dram(client, longest)
        with dram.cache:
            yield dram
