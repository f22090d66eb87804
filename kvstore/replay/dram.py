"""The modelled engine's side of the real pool: small pages, filled from their keys and verified."""

import numpy as np
from numpy.typing import NDArray

from .. import Cache
from ..errors import Error
from .hbm import Ids

LAYERS, WORDS = 2, 4  # a page is two layers of four 64-bit words
PAGE_BYTES = LAYERS * WORDS * 8
_SALTS = np.random.default_rng(0).integers(2**64, size=(LAYERS, WORDS), dtype=np.uint64) | 1


class Dram:
    def __init__(self, pool: str, longest: int) -> None:
        self._layers = np.zeros((LAYERS, max(longest, 1), WORDS), np.uint64)
        self._slots = np.random.default_rng(0).permutation(longest)
        self.cache = Cache(list(self._layers), "replay", pool, timeout=60)
        self.pages_verified = self.pages_wrong = 0

    def exchange(self, play: int, ids: Ids, in_hbm: int) -> int:
        """Load what the pool has beyond HBM, then store the prompt. Returns the pages loaded."""
        names = ids.astype(np.uint64) + np.uint64((play + 1) << 32)
        keys = np.repeat(names, 4).view(np.uint8).reshape(-1, 32)
        slots = self._slots[: len(ids)]
        with self.cache.match(keys[in_hbm:]) as hit:
            loaded = slice(in_hbm, in_hbm + len(hit))
            self._layers[:, slots[loaded]] = 0
            self.cache.load(hit, slots[loaded]).wait()
        wrong = self._layers[:, slots[loaded]] != _content(names[loaded])
        self.pages_verified += len(hit)
        self.pages_wrong += int(wrong.any(axis=(0, 2)).sum())
        for rest in slice(in_hbm), slice(loaded.stop, None):
            self._layers[:, slots[rest]] = _content(names[rest])
        # The whole prompt is offered, so a head that stays in HBM stays in the pool too.
        if not self.cache.store(keys, slots).wait() and len(ids):
            raise Error("the replay's kvstore-server stopped answering")
        return len(hit)


def _content(names: NDArray[np.uint64]) -> NDArray[np.uint64]:
    return names[None, :, None] * _SALTS[:, None, :]
