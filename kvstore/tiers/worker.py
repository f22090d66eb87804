"""A tier's process. To the pool it is one more client, whose leases are a batch each way."""

import ctypes
import json
import logging
import os
import signal
import sys
import threading
import time
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from math import inf
from multiprocessing.connection import Connection
from queue import Queue, SimpleQueue
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from ..client import Client
from ..keys import Keys
from ..protocol import Write
from ..rules import Rule, restorable, rules_of
from ..space import Space, decode
from ..transfer.arena import Arena
from . import messages as m
from .tier import Tier, tier_class

log = logging.getLogger("kvstore")

BATCH_BYTES, BATCH_SHARE, BATCH_PAGES = 128 * 2**20, 1 / 16, 8192  # the least of these
PUTS = 16384  # stores that may wait for the tier; later ones are dropped
REPORT_S = 0.25
TIMEOUT_S = 30.0
STUCK_S = 5.0  # on one batch: no fetch starts until it ends
SET_PARENT_DEATH_SIGNAL = 1


class Batch(NamedTuple):
    order: tuple[bool, int]  # windows first, as no hit can do without them, then by depth
    space: Space
    keys: Keys  # with the parent, if `parent`
    parent: bool
    encoding: int


class Worker:
    def __init__(self, tier: Tier, client: Client, pipe: Connection) -> None:
        self._tier, self._client, self._pipe = tier, client, pipe
        self._puts: Queue[m.Put] = Queue(PUTS)
        self._orders: SimpleQueue[m.Fetch] = SimpleQueue()
        self._fetches: SimpleQueue[Iterator[bool]] = SimpleQueue()
        self._sending, self._putting = threading.Lock(), threading.Lock()
        self._flushed, self._getting = 0, inf  # when the get that is under way began
        self._counts = Counter(errors=0, dropped_pages=0, put_bytes=0, fetched_bytes=0)

    def serve(self) -> None:
        """Until the daemon is gone, or says so. Its first message is the flushes so far."""
        self._obey(m.decode_order(self._pipe.recv_bytes()))
        for step in self._put_some, self._take_order, self._fetch_some, self._report_often:
            threading.Thread(target=_forever, args=[step], daemon=True).start()
        while not isinstance(order := m.decode_order(self._pipe.recv_bytes()), m.Stop):
            self._obey(order)
        self._puts.join()
        self._tier.close()

    def _obey(self, order: m.Order) -> None:
        match order:
            case m.Flush():
                self._flush(order)
            case m.Fetch():
                self._orders.put(order)
            case m.Put() if self._puts.full():
                self._counts["dropped_pages"] += len(order.keys)
            case m.Put():
                self._puts.put(order)

    def _flush(self, order: m.Flush) -> None:
        """A failure here ends the process, so that no flushed page can come up."""
        applied = max(self._flushed, order.applied)
        with self._putting:  # a put may hold pages from before the flush
            for namespace, number in order.numbers.items():
                if number > applied:
                    self._tier.flush(namespace or None)
        self._flushed = max([applied, *order.numbers.values()])
        self._report()

    def _tell(self, news: m.Progress | m.Report) -> None:
        with self._sending:
            self._pipe.send_bytes(m.encode(news))

    def _report(self) -> None:
        queued = {"queued_stores": self._puts.unfinished_tasks}
        self._tell(m.Report(self._flushed, {**self._tier.counts, **self._counts, **queued}))

    def _report_often(self) -> None:
        time.sleep(REPORT_S)
        self._report()

    @contextmanager
    def _survived(self) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            self._counts["errors"] += 1
            if self._counts["errors"].bit_count() == 1:
                log.warning("error %d costs hits: %s", self._counts["errors"], error)

    def _batch_pages(self, space: Space) -> int:
        size = min(BATCH_BYTES, BATCH_SHARE * self._client.connection.header.capacity)
        return min(max(int(size) // space.room, 1), BATCH_PAGES)

    # Down

    def _put_some(self) -> None:
        """Stores that have queued up go down together."""
        waiting = [self._puts.get()]
        waiting += [self._puts.get() for _ in range(min(self._puts.qsize(), 256))]
        for space, keep in dict.fromkeys((put.space, put.keep) for put in waiting):
            with self._survived():
                alike = [put.keys for put in waiting if (put.space, put.keep) == (space, keep)]
                keys = Keys.join(alike).distinct()
                keys, step = keys[self._tier.find(space, keys) < 0], self._batch_pages(space)
                for start in range(0, len(keys) if keep else 0, step):
                    with self._putting:
                        self._put(space, keys[start : start + step])
        for _ in waiting:
            self._puts.task_done()

    def _put(self, space: Space, keys: Keys) -> None:
        places, lease = self._client.probe(space, keys, lease=True)
        try:
            offsets, encodings = decode(places)
            for encoding in np.unique(encodings[places >= 0]).tolist():
                these = (places >= 0) & (encodings == encoding)
                self._tier.put(space, encoding, keys[these], offsets[these])
                self._counts["put_bytes"] += int(these.sum()) * space.room_as(encoding)
        finally:
            if lease:
                lease.release()

    # Up

    def _take_order(self) -> None:
        order = self._orders.get()
        if time.monotonic() - self._getting < STUCK_S:
            with self._survived():
                return self._plan(order, self._flushed)
        self._tell(m.Progress(order.job, 0, 0, done=True))

    def _in_pool(self, rules: list[Rule], keys: Keys) -> list[NDArray[np.int64]]:
        return [self._client.probe(rule.space, keys.every(rule.span))[0] for rule in rules]

    def _plan(self, order: m.Fetch, flushed: int) -> None:
        rules = rules_of(order.spaces, order.windows)
        here, below = self._in_pool(rules, order.keys), []
        for rule, pages in zip(rules, here, strict=True):
            below.append(np.full(len(pages), -1, np.int8))
            lacking = order.keys.every(rule.span)[pages < 0]
            if len(lacking):
                below[-1][pages < 0] = self._tier.find(rule.space, lacking)
        start, stop = _longest(rules, here), _longest(rules, [*map(np.maximum, here, below)])
        self._tell(m.Progress(order.job, start, stop, done=start == stop))
        if start < stop:
            batches = [
                batch
                for rule, encodings in zip(rules, below, strict=True)
                for batch in self._batches(rule, order.keys, encodings, stop)
            ]
            batches.sort(key=lambda batch: batch.order)
            self._fetches.put(self._fetch(order, rules, batches, start, flushed))

    def _batches(
        self, rule: Rule, keys: Keys, encodings: NDArray[np.int8], length: int
    ) -> Iterator[Batch]:
        keys, needed, step = (
            keys.every(rule.span),
            rule.needed(length),
            self._batch_pages(rule.space),
        )
        edges = np.flatnonzero(np.diff(encodings[needed], prepend=-2, append=-2)) + needed.start
        for first, last in zip(edges[:-1].tolist(), edges[1:].tolist(), strict=True):
            for at in range(first, last, step) if encodings[first] >= 0 else ():
                parent = bool(at) and not rule.space.window
                part = keys[at - parent : min(at + step, last)]
                order = not rule.window, at * rule.span
                yield Batch(order, rule.space, part, parent, int(encodings[at]))

    def _fetch(
        self, order: m.Fetch, rules: list[Rule], batches: list[Batch], start: int, flushed: int
    ) -> Iterator[bool]:
        stop = start
        with self._survived():
            for batch in batches:
                if not self._get(batch, flushed):
                    break
                yield True
            stop = max(start, _longest(rules, self._in_pool(rules, order.keys)))
        self._tell(m.Progress(order.job, start, stop, done=True))

    def _fetch_some(self) -> None:
        """Fetches take turns by the batch. So none waits long, and none gets a page twice."""
        if next(fetch := self._fetches.get(), False):
            self._fetches.put(fetch)

    def _get(self, batch: Batch, flushed: int) -> bool:
        """Whether the pool has all of it now."""
        write = Write(batch.space, batch.keys, int(batch.parent), len(batch.keys))
        room = self._client.reserve(write, batch.parent, batch.encoding, flushed)
        if not (room and room.lease):
            return bool(room and not room.missing)
        try:
            keys, self._getting = batch.keys[room.positions], time.monotonic()
            whole = self._tier.get(batch.space, batch.encoding, keys, room.offsets)
            self._counts["fetched_bytes"] += int(whole.sum()) * batch.space.room_as(batch.encoding)
            # With no range of its own, the commit does not send these pages down again.
            self._client.commit(
                Write(write.space, write.keys, 0, 0), room.lease, room.offsets[~whole]
            )
            return bool(whole.all()) and not room.missing
        finally:
            self._getting = inf
            room.lease.release()


def _longest(rules: list[Rule], found: list[NDArray[Any]]) -> int:
    leading = [
        pages if rule.window else pages[: np.append(pages, -1).clip(max=0).argmin()]
        for rule, pages in zip(rules, found, strict=True)
    ]
    return len(restorable(rules, leading)) - 1


def _forever(step: Callable[[], None]) -> None:
    try:
        while True:
            step()
    except ConnectionError:  # the daemon is gone
        pass
    except BaseException:
        log.exception("it ends, and will be started again")
    os._exit(1)


def main(pool: str, name: str, options: str) -> None:
    logging.basicConfig(format=f"kvstore-server, {name} tier: %(message)s")
    for number in signal.SIGINT, signal.SIGTERM:
        signal.signal(number, signal.SIG_IGN)  # the daemon ends it
    ctypes.CDLL(None).prctl(SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)  # even if it is stuck
    try:
        client = Client(pool, TIMEOUT_S)
        arena = Arena.of(client.connection.directory, client.connection.header)
        tier = tier_class(name)(arena.memory, **json.loads(options))
        Worker(tier, client, Connection(0)).serve()
    except (EOFError, ConnectionError):
        pass
    except Exception as error:
        log.error("%s", error)
    os._exit(1)  # a tier is safe against a kill, and its threads may never return


if __name__ == "__main__":
    main(*sys.argv[1:])
