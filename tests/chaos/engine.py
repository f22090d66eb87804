"""A client that stores and loads without pause, and checks every byte that it loads."""

import logging
import os
import random
import threading
import time
import zlib
from contextlib import suppress
from typing import NamedTuple

import numpy as np

from kvstore import Cache, Client, Error, Unavailable
from kvstore.transfer.cpu import CpuMover

from ..support import chain
from .board import Phase, mark

TIMEOUT_S = 0.1  # short, so that a stall is cheap
LAYERS = 2


class Model(NamedTuple):
    name: str
    page_bytes: int
    longest: int  # prompt, in pages
    rank: int = 0
    ranks: int = 1  # several split the stores of one group, and each has a shard of another
    window: int = 0  # of that other group


class Group:
    """A cache whose pages are a function of their key and space, in every word."""

    def __init__(self, client, model, shard=None, window=0):
        words = model.page_bytes // 8
        self._slots = np.zeros((model.longest, LAYERS, words // LAYERS), np.uint64)
        layers = list(self._slots.swapaxes(0, 1))
        self.cache = Cache(layers, model.name, client, shard=shard, window=window)
        salt = np.random.default_rng(zlib.crc32(repr(self.cache.space).encode()))
        self._factors = salt.integers(2**63, size=self._slots.shape[1:], dtype=np.uint64) * 2 + 1

    def _pages(self, keys):
        return keys.view(np.uint64)[:, :1, None] * self._factors

    def store(self, keys, layers=None, **options):
        self._slots[: len(keys)] = self._pages(keys)
        return self.cache.store(keys, range(len(keys)), layers, **options)

    def verify(self, keys, hit, row):
        count = len(hit.offsets[self.cache.space])
        loaded = self._slots[:count]
        loaded[:] = 0
        self.cache.load(hit, range(count)).wait()
        wrong = loaded != self._pages(keys[len(hit) - count : len(hit)])
        row.wrong += int(wrong.any(axis=(1, 2)).sum())
        row.verified += count


class Engine:
    """Between turns it runs any method that the campaign names, and sends back the result."""

    def __init__(self, pool, model, row, switches, seed):
        self._pool, self._model, self._row, self._switches = pool, model, row, switches
        self._random = random.Random(seed)
        self._client = self._held = self._open = None
        self.resting = False
        self.attach()

    def attach(self):
        if self._client:
            for group in *self._groups, self._aside:
                group.cache.close()
            self._client.close()
        model, self._client = self._model, None
        while not self._client:
            with suppress(Unavailable):
                self._client = Client(self._pool, TIMEOUT_S)
        self._groups, self._aside = [Group(self._client, model)], Group(self._client, model)
        if model.ranks > 1 or model.window:
            self._groups.append(Group(self._client, model, model.rank, model.window))

    def _prompt(self):
        """One of a few heads, and one of its tails. Some are far more common than others."""
        name, longest = self._model.name, self._model.longest
        head, tail = (int(count * self._random.random() ** 3) for count in (6, 12))
        if self._random.random() < 0.1:
            tail = self._random.random()  # never seen before
        sizes = longest // 2, 1 + int(longest // 2 * (11 - tail) // 12)
        return np.concatenate([chain((name, head), sizes[0]), chain((name, head, tail), sizes[1])])

    def _match(self, keys):
        spaces = [group.cache.space for group in self._groups]
        return self._client.match(spaces, keys, str(self._random.random()))

    def _verify(self, keys, hit):
        with hit:
            for group in self._groups:
                group.verify(keys, hit, self._row)

    def turn(self):
        keys, model = self._prompt(), self._model
        self._verify(keys, hit := self._match(keys))
        stored = 0
        if len(hit) < len(keys) and not self._switches.read_only:
            start = self._random.choice([0, len(hit)]) if model.ranks == 1 else 0
            parent, first = keys[start - 1] if start else None, self._random.randint(1, LAYERS)
            for group, split in zip(
                self._groups, [(model.rank, model.ranks), (0, 1)], strict=False
            ):
                store = group.store(keys[start:], range(first), parent=parent, split=split)
                store.add(range(first, LAYERS))
                stored += store.wait() and store.copied
        self._row.stored += stored
        self._row.turns += 1
        if not (len(hit) or stored):
            time.sleep(0.001)  # as a recomputation would

    def hold(self):
        """Take a hit, and room that is half written."""
        while not (hit := self._match(keys := self._prompt())):
            self.turn()
        self._held = keys, hit
        keys = chain(self._random.random(), self._model.longest // 4)
        self._open = keys, self._aside.store(keys, range(1))
        self._aside.store(keys[:0]).wait()  # stores run in order

    def finish(self):
        """Write the rest of that room, and load both."""
        (keys, store), group = self._open, self._aside
        store.add(range(1, LAYERS))
        store.wait()
        self.load_held()
        with group.cache.match(keys) as hit:
            group.verify(keys, hit, self._row)
        self._held = self._open = None

    def fork(self):
        """The parent waits to be killed. The child finds its client refused, takes over its hit
        with a new one, and answers in its place."""
        keys, hit = self._held
        ticket = hit.ticket()
        if os.fork():
            threading.Event().wait()
        with suppress(Error):
            self._match(keys)
            raise AssertionError("a forked child could use its parent's client")
        self.attach()
        self._held = keys, self._client.redeem(ticket)
        return os.getpid()

    def load_held(self):
        self._verify(*self._held)

    def rest(self, resting=True):
        self.resting = resting


def run(line, pool, model, row, switches, seed):
    os.nice(5)  # the campaign must be able to strike at once
    logging.disable(logging.WARNING)
    mark(row, CpuMover, "store", Phase.STORING)
    mark(row, CpuMover, "_copy", Phase.LOADING)
    engine = Engine(pool, model, row, switches, seed)
    with suppress(EOFError):
        while True:
            if engine.resting or line.poll():
                name, *args = line.recv()
                line.send(getattr(engine, name)(*args))
            else:
                engine.turn()
