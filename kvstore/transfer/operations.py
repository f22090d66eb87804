"""Loads and stores in flight, and the order between them."""

import itertools
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from ..client import Client, Reservation
from ..errors import BadInput, Error
from ..protocol import Write
from .layout import Layout
from .mover import Ints, Mover, Slots

_DONE: Future[None] = Future()
_DONE.set_result(None)


def _known(slots: Slots) -> Ints:
    return slots if isinstance(slots, np.ndarray) else np.empty(0, np.int64)


class Queue:
    """Runs jobs in order on a thread of its own, and knows the last one to use each slot."""

    def __init__(self, name: str, slots: int) -> None:
        self._thread = ThreadPoolExecutor(1, f"kvstore-{name}")
        self._thread.submit(int)  # starts the thread now, and not in a request
        self._guard = threading.Lock()
        self._numbers = itertools.count(1)
        self._last = np.zeros(slots, np.int64)
        self._pending: dict[int, Future[None]] = {}

    def submit(self, slots: Slots, job: Callable[[], None], quick: bool = False) -> Future[None]:
        with self._guard:
            if not quick or self._pending:
                number = self._last[_known(slots)] = next(self._numbers)
                with suppress(RuntimeError):  # Python stops its thread pools when main returns
                    future = self._pending[number] = self._thread.submit(job)
                    future.add_done_callback(lambda _: self._pending.pop(number))
                    return future
                wait([*self._pending.values()])
            job()
            return _DONE

    def last(self, slots: Slots) -> list[Future[None]]:
        """The job, if any, after which none that is queued now uses these slots."""
        slots = _known(slots)
        with self._guard:
            future = self._pending and self._pending.get(int(self._last[slots].max(initial=0)))
        return [future] if future else []

    def close(self) -> None:
        self._thread.shutdown()


class Copier:
    """One cache's mover and queues. A copy waits for earlier ones on its slots, and no others."""

    def __init__(self, layout: Layout, mover: Mover) -> None:
        self.layout, self.mover = layout, mover
        self.loads, self.stores = Queue("load", layout.slots), Queue("store", layout.slots)

    def layers(self, layers: range | None) -> range:
        every = self.layout.layers
        if layers is None:
            return every
        if not (
            isinstance(layers, range)
            and layers.step == 1
            and 0 <= layers.start <= layers.stop <= every.stop
        ):
            raise BadInput(f"layers must be a range within {every}, not {layers!r}")
        return layers

    def close(self) -> None:
        self.stores.close()
        self.loads.close()
        del self.mover  # unmaps the arena, even if the caller keeps a finished store


def _result(future: Future[None]) -> None:
    if error := future.exception():
        raise Error(f"the copy failed: {error}") from error


class Load:
    """Pages on their way into slots. Once it is done, `seconds` is how long that took."""

    def __init__(
        self, copier: Copier, offsets: Ints, slots: Slots, layers: range, end: Callable[[], None]
    ) -> None:
        self._layers, self._future = layers, _DONE
        self.seconds, began = 0.0, time.perf_counter()
        self._wait_layer: Callable[[int], None] = lambda layer: None
        if not (len(slots) and layers):
            end()
            return
        try:
            wait(copier.stores.last(slots))
            finish, self._wait_layer, quick = copier.mover.load(offsets, slots, layers)
        except BaseException:
            end()
            raise

        def job() -> None:
            try:
                finish()
            finally:
                end()
                self.seconds = time.perf_counter() - began

        self._future = copier.loads.submit(slots, job, quick)

    def wait_layer(self, layer: int) -> None:
        """Order the caller's next work after this layer. On a GPU the current stream waits."""
        if not isinstance(layer, int | np.integer) or int(layer) not in self._layers:
            raise BadInput(f"layer {layer!r} is not in this load, which has {self._layers}")
        self._wait_layer(int(layer))

    def done(self) -> bool:
        return self._future.done()

    def wait(self) -> None:
        """Block until every layer has arrived."""
        _result(self._future)


class Store:
    """Slots on their way into the pool. Leave them unchanged until it is done.

    It has `pages` to store. When it is done, `copied` is how many crossed to the pool, `seconds`
    how long it took, and `parent_gone` whether the pool lacked the parent that was named.
    """

    def __init__(
        self,
        copier: Copier,
        client: Client,
        write: Write,
        slots: Slots,
        parent: bool,
        layers: range,
    ) -> None:
        self._copier, self._client, self._write = copier, client, write
        self._slots, self._parent = slots, parent
        self._left = set(copier.layout.layers)
        self._room: Reservation | None = None
        self._guard, self._future, self._asked = threading.Lock(), _DONE, False
        self._stored = self.copied = 0
        self.pages, self.parent_gone = len(slots), False
        self.seconds, self._began = 0.0, time.perf_counter()
        self.add(layers)

    def add(self, layers: range) -> None:
        """Copy more layers, after the caller's work so far. The last ones publish the pages."""
        self._client.connection.check()
        copier, layers = self._copier, self._copier.layers(layers)
        with self._guard:
            if not self._left.issuperset(layers):
                raise BadInput(
                    f"layer {min({*layers} - self._left)} was added to this store before"
                )
            if layers:
                earlier = copier.loads.last(self._slots)
                last = len(layers) == len(self._left)
                job = partial(self._run, earlier, copier.mover.mark(), layers, last)
                self._future = copier.stores.submit(self._slots, job)
                self._left.difference_update(layers)

    def _run(self, earlier: list[Future[None]], after: Any, layers: range, last: bool) -> None:
        write = self._write
        if not self._asked:
            self._asked, self._room = True, self._client.reserve(write, self._parent)
        room, self._room = self._room, None  # after a failure, no later layer can publish it
        if room is None:
            return
        if room.lease and len(room.offsets):
            done = room.lease.use()
            try:
                for job in earlier:
                    job.result()
                which = room.positions - write.start
                self._copier.mover.store(room.offsets, self._slots, which, layers, after)
            except BaseException:
                room.lease.release()
                raise
            finally:
                done()
        if not last:
            self._room = room
            return
        had = self.pages - room.missing
        self._stored = self._client.commit(write, room.lease) if room.lease else had
        self.copied, self.parent_gone = len(room.offsets), self._parent and room.first_gone
        self.seconds = time.perf_counter() - self._began

    def done(self) -> bool:
        return not self._left and self._future.done()

    def wait(self) -> int:
        """Block until it is done. Returns how many of its pages the pool has now.

        That is fewer than all if the pool was flushed, had no room or lost its daemon.
        """
        if self._left:
            raise BadInput(f"this store still lacks layer {min(self._left)}; add it first")
        _result(self._future)
        return self._stored
