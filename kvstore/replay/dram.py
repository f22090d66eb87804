"""The modelled engine's side of a real pool: small pages, filled from their keys and verified."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager

import numpy as np
from numpy.typing import NDArray

from .. import Cache, Client
from .daemon import temporary_pool
from .hbm import Ids

LAYERS, WORDS = 2, 4  # a page is two layers of four 64-bit words
PAGE_BYTES = LAYERS * WORDS * 8
TIMEOUT_S = 60
_SALTS = np.random.default_rng(0).integers(2**64, size=(LAYERS, WORDS), dtype=np.uint64) | 1


class Dram:
    def __init__(self, client: Client, longest: int) -> None:
        self._layers = np.zeros((LAYERS, max(longest, 1), WORDS), np.uint64)
        self._slots = np.random.default_rng(0).permutation(longest)
        self.client, self.cache = client, Cache(list(self._layers), "replay", client)
        self.pages_verified = self.pages_wrong = 0

    def exchange(self, play: int, ids: Ids, held: int, request_id: str | None = None) -> int:
        """Load what follows the `held` pages, and store the rest. Returns the pages loaded. As
        behind SGLang, the pool sees only that tail, unless it has lost the head."""
        if held == len(ids):
            return 0
        names = ids.astype(np.uint64) + np.uint64((play + 1) << 32)
        keys = np.repeat(names, 4).view(np.uint8).reshape(-1, 32)
        with self.cache.match(keys[held:], request_id) as hit:
            end = held + len(hit)
            slots = self._slots[held:end]
            self._layers[:, slots] = 0
            self.cache.load(hit, slots).wait()
        wrong = self._layers[:, slots] != _content(names[held:end])
        self.pages_verified += len(hit)
        self.pages_wrong += int(wrong.any(axis=(0, 2)).sum())
        if end < len(ids) and self._store(names, keys, end):
            self._store(names, keys, 0)
        return len(hit)

    def _store(self, names: NDArray[np.uint64], keys: NDArray[np.uint8], start: int) -> bool:
        """Returns whether the page before `start` is gone."""
        slots = self._slots[start : len(keys)]
        self._layers[:, slots] = _content(names[start:])
        store = self.cache.store(keys[start:], slots, parent=keys[start - 1] if start else None)
        if not store.wait():
            self.client.status()  # it raises if the daemon has stopped answering
        return store.parent_gone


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


def _content(names: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return names[None, :, None] * _SALTS[:, None, :]
