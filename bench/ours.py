"""kvstore as a contender: `Cache` and a real daemon, on a pool that other sessions churn."""

from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, ClassVar

import numpy as np
import torch

from kvstore import Cache, Client, Hit
from kvstore.keys import Keys
from kvstore.protocol import Write
from kvstore.replay.daemon import temporary_pool
from kvstore.space import PACKED, RAW, decode

from .buffers import Slots
from .contender import Contender, Loading, Unsupported
from .shapes import Group

TURN_TOKENS = 3072  # the mean; turns are geometric
SESSIONS, TURNOVERS = 8, 3
MOST_TURNS = 300  # to fill the pool once: a pool of very many pages is churned in longer turns
TIMEOUT_S = 60


class Kvstore(Contender):
    OPTIONS: ClassVar[dict[str, Any]] = {}

    @contextmanager
    def serve(self) -> Iterator[None]:
        smallest = min(sum(g.pieces) for case in self.cases for g in case.shape.groups)
        with ExitStack() as stack:
            pages = self.capacity // max(smallest, 64) + 1
            policy = "--eviction=lru"  # the default starts so, but could learn to decline a store
            self._pool = stack.enter_context(temporary_pool(self.capacity, pages, policy))
            if self.device != "cpu":  # keeps the arena registered from one case to the next
                layer = torch.zeros(1, 4096, dtype=torch.uint8, device=self.device)
                stack.enter_context(Cache([layer], "idle", self._pool, timeout=TIMEOUT_S))
            yield

    def attach(self, stack: ExitStack) -> None:
        self._client = client = stack.enter_context(Client(self._pool, TIMEOUT_S))
        self._caches, dtype = [], torch.bfloat16 if self.shape.bf16 else torch.uint8
        stack.callback(self._caches.clear)
        for g, group in enumerate(self.shape.groups):
            options = {"page_size": self.shape.page_size, "window": int(group.window)}
            layers = {i: [t.view(dtype) for t in ts] for i, ts in self.buffers.layers(g).items()}
            cache = Cache(layers, "bench", client, **options, **self.OPTIONS)
            self._caches.append(stack.enter_context(cache))
        self._spaces = [cache.space for cache in self._caches]
        self._positions = [{name: i for i, name in enumerate(g.layers)} for g in self.shape.groups]
        self._tails, self._churned = [self.keys(0)] * SESSIONS, False
        self._lengths = np.zeros(SESSIONS, int)
        self._turn = max(TURN_TOKENS // self.shape.page_size, 1)
        self._room = self._spaces[0].room_as(PACKED if self._spaces[0].packed_bytes else RAW)
        self._pages = self.capacity // self._room

    def prepare(self) -> None:
        if not self._churned:
            self._client.flush()  # of the last case's pages
        left = self.buffers.case.bytes if self._churned else TURNOVERS * self.capacity
        while left > 0:
            left -= self._other_turn(max(self._turn, self._pages // MOST_TURNS))
        self._churned = True

    def _other_turn(self, mean: int) -> int:
        """Another session stores a turn. It only takes its room, since nothing loads it."""
        mean = max(min(mean, self._pages // (4 * SESSIONS)), 1)
        lane, keys = self.random.integers(SESSIONS), self.keys(self.random.geometric(1 / mean))
        longest = self._pages / (2 * SESSIONS)  # or they could crowd out the pages to be loaded
        self._lengths[lane] += len(keys)
        if ends := self.random.random() < mean / longest or self._lengths[lane] > longest:
            self._lengths[lane] = 0
        chain = np.concatenate([self._tails[lane], keys])
        self._tails[lane] = keys[:0] if ends else keys[-1:]
        for space, group in zip(self._spaces, self.shape.groups, strict=True):
            encoding = PACKED if space.packed_bytes else RAW
            write = Write(space, Keys.pack(chain), len(chain) - group.pages(len(keys)), len(chain))
            if lease := self._client.reserve(write, len(chain) > len(keys), encoding).lease:
                self._client.commit(write, lease)
        return self.shape.bytes(len(keys))

    def store(self, keys: np.ndarray, slots: Slots) -> Callable[[], object]:
        pairs = zip(self._caches, slots, strict=True)
        stores = [cache.store(keys[-len(each) :], each) for cache, each in pairs]
        return lambda: [store.wait() for store in stores]

    def grow(self, keys: np.ndarray, slots: Slots) -> None:
        """Turn by turn, with about half as much from other sessions in between."""
        start, owed = 0, 0.0
        while start < len(keys):
            stop = min(start + self.random.geometric(1 / self._turn), len(keys))
            for cache, each in zip(self._caches, slots, strict=True):
                if not cache.space.window:
                    parent = keys[start - 1] if start else None
                    cache.store(keys[start:stop], each[start:stop], parent=parent).wait()
            owed += (stop - start) * self._spaces[0].page_bytes / 2
            while owed > 0:
                owed -= self._other_turn(self._turn // 2)
            start = stop
        self.store(keys, slots)()  # only a window is still missing

    @contextmanager
    def match(self, keys: np.ndarray) -> Iterator[Hit | None]:
        with self._client.match(self._spaces, keys) as hit:
            yield hit if len(hit) == len(keys) else None

    def load(self, hit: Hit, slots: Slots) -> Loading:
        loads = [cache.load(hit, each) for cache, each in zip(self._caches, slots, strict=True)]

        def wait_layer(layer: int) -> None:
            for load, positions in zip(loads, self._positions, strict=True):
                if layer in positions:
                    load.wait_layer(positions[layer])

        return Loading(lambda: [load.wait() for load in loads], wait_layer)

    def placement(self, hit: Hit) -> dict[str, float]:
        """Runs of neighbours in the arena, the median page's run, and the share that is packed."""
        offsets, encodings = decode(hit.offsets[self._spaces[0]])
        ends = np.flatnonzero(np.diff(offsets) != self._room)
        runs = np.diff([-1, *ends, len(offsets) - 1])
        median = int(np.sort(runs.repeat(runs))[len(offsets) // 2])
        return {"runs": len(runs), "run": median, "packed": float(np.mean(encodings == PACKED))}


class KvstoreDma(Kvstore):
    OPTIONS: ClassVar = {"dma": True}


class KvstorePack(Kvstore):
    OPTIONS: ClassVar = {"pack": True}

    def allocate(self, group: Group, slots: int) -> list[torch.Tensor]:
        if not self.shape.bf16:
            raise Unsupported("only bf16 is packed")
        return super().allocate(group, slots)
