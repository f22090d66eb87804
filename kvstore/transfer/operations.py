"""Loads and stores in flight, and the order between them."""

import itertools
import os
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import suppress
from functools import cache, partial
from typing import Any, Protocol

import numpy as np

from ..client import Client, Reservation
from ..errors import BadInput, Error
from ..protocol import Write
from ..space import PACKED, RAW
from .layout import Layout
from .mover import LANES, Flags, Ints, Mover, Slots

LONGER = 4  # a load queues behind none that is more than this many times its size
SLICE_BYTES = 512 * 2**20  # of a store, between two looks at whether loads are running
YIELD_BYTES, YIELD_S = 4 * 2**20, 0.5  # a store this large lets loads go first, for this long
PATIENCE, REST = 1024, 16  # see `Packing`

_DONE: Future[None] = Future()
_DONE.set_result(None)
_loading: set[Future[None]] = set()  # in this process, whose caches share a link
os.register_at_fork(after_in_child=_loading.clear)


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
        self.pending: dict[int, tuple[Future[None], int]] = {}  # with each one's count of slots

    def longest(self) -> int:
        """The most slots that a job in it has."""
        return max((size for _, size in [*self.pending.values()]), default=0)

    def submit(self, slots: Slots, job: Callable[[], None], quick: bool = False) -> Future[None]:
        with self._guard:
            if not quick or self.pending:
                number = self._last[_known(slots)] = next(self._numbers)
                with suppress(RuntimeError):  # Python stops its thread pools when main returns
                    future = self._thread.submit(job)
                    self.pending[number] = future, len(slots)
                    future.add_done_callback(lambda _: self.pending.pop(number))
                    return future
                wait([future for future, _ in [*self.pending.values()]])
            job()
            return _DONE

    def last(self, slots: Slots) -> list[Future[None]]:
        """The job, if any, after which none that is queued now uses these slots."""
        slots = _known(slots)
        with self._guard:
            job = self.pending and self.pending.get(int(self._last[slots].max(initial=0)))
        return [job[0]] if job else []

    def close(self) -> None:
        self._thread.shutdown()


class Packing:
    """Whether packing pays. Once `PATIENCE` pages have overflowed, and fewer than a third as many
    have packed, `REST` pages go raw for each further one that overflows."""

    def __init__(self) -> None:
        self._credit: float = PATIENCE

    def encoding(self) -> int:
        return PACKED if self._credit > 0 else RAW

    def count(self, raw: int = 0, packed: int = 0, overflowed: int = 0) -> None:
        self._credit = min(self._credit + raw / REST + 3 * packed - overflowed, PATIENCE)


class Copier:
    """One cache's mover and queues. A copy waits for earlier ones on its slots, and no others."""

    def __init__(self, layout: Layout, mover: Mover) -> None:
        self.layout, self.packing = layout, Packing()
        self._mover: Mover | None = mover
        self.lanes = [Queue("load", layout.slots) for _ in range(LANES)]
        self.stores = Queue("store", layout.slots)
        self.unexchanged: dict[int, Ints] = {}  # the slots of split loads that no queue will fill

    @property
    def mover(self) -> Mover:
        if (mover := self._mover) is None:
            raise BadInput("this cache is closed")
        return mover

    def check_exchanged(self, slots: Slots) -> None:
        for theirs in [*self.unexchanged.values()]:
            if (both := theirs[np.isin(theirs, _known(slots))]).size:
                raise BadInput(f"slot {both[0]} is in a split load; wait for its last layer first")

    def loads_of(self, slots: Slots) -> list[Future[None]]:
        return [job for lane in self.lanes for job in lane.last(slots)]

    def lane_for(self, slots: Slots) -> int:
        """Waits for earlier copies of these slots, but for those that the lane will follow."""
        if not any(queue.pending for queue in (self.stores, *self.lanes)):
            return 0
        earlier = [lane.last(slots) for lane in self.lanes]
        ahead = [max(lane.longest(), LONGER * len(slots)) for lane in self.lanes]
        best = min(range(LANES), key=lambda i: (not earlier[i], ahead[i]))
        earlier[best] = self.stores.last(slots)
        if jobs := [job for each in earlier for job in each]:
            wait(jobs)
        return best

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
        for queue in self.stores, *self.lanes:
            queue.close()
        self._mover = None  # unmaps the arena, even if the caller keeps a finished store


def _result(future: Future[None]) -> None:
    if error := future.exception():
        raise Error(f"the copy failed: {error}") from error


def check_layer(layer: Any, layers: range) -> int:
    if not isinstance(layer, int | np.integer) or int(layer) not in layers:
        raise BadInput(f"layer {layer!r} is not in this load, which has {layers}")
    return int(layer)


class Load(Protocol):
    """Pages on their way into slots."""

    bytes: int  # that it reads from the pool
    seconds: float  # that it took, once it is done

    def wait_layer(self, layer: int) -> None:
        """Order the caller's next work after this layer. On a GPU the current stream waits."""

    def landed(self) -> bool:
        """Whether it has read all that it reads from the pool."""

    def done(self) -> bool: ...

    def wait(self) -> None:
        """Block until every layer has arrived."""


class PoolLoad:
    """A `Load` whose pages all come from the pool."""

    def __init__(
        self, copier: Copier, places: Ints, slots: Slots, layers: range, end: Callable[[], None]
    ) -> None:
        self._layers, self._future = layers, _DONE
        self.seconds, began = 0.0, time.perf_counter()
        self._wait_layer: Callable[[int], None] = lambda layer: None
        try:
            pages: float = len(places)
            if packed := copier.mover.packed_bytes:
                pages -= np.count_nonzero(places & PACKED) * (1 - packed / copier.layout.page_bytes)
            self.bytes = round(pages * copier.layout.bytes_in(layers))
            if not (len(slots) and layers):
                end()
                return
            lane = copier.lane_for(slots)
            finish, self._wait_layer, quick = copier.mover.load(places, slots, layers, lane)
        except BaseException:
            end()
            raise

        def job() -> None:
            try:
                finish()
            finally:
                end()
                self.seconds = time.perf_counter() - began

        self._future = copier.lanes[lane].submit(slots, job, quick)
        _loading.add(self._future)
        self._future.add_done_callback(_loading.discard)

    def wait_layer(self, layer: int) -> None:
        self._wait_layer(check_layer(layer, self._layers))

    def done(self) -> bool:
        return self._future.done()

    landed = done

    def wait(self) -> None:
        _result(self._future)


class Store:
    """Slots on their way into the pool. Leave them unchanged until it is done.

    It has `pages` to store. When it is done, `copied` is how many crossed to the pool, in
    `bytes`, `seconds` how long it took, and `parent_gone` whether the pool lacked the named parent.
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
        self._encoding = RAW
        self._overflow: Flags | None = None  # the reserved pages that did not pack
        self._stored = self.copied = self.bytes = 0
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
                earlier = copier.loads_of(self._slots)
                last = len(layers) == len(self._left)
                job = partial(self._run, earlier, copier.mover.mark(), layers, last)
                self._future = copier.stores.submit(self._slots, job)
                self._left.difference_update(layers)

    def _run(self, earlier: list[Future[None]], after: Any, layers: range, last: bool) -> None:
        write, client, packing = self._write, self._client, self._copier.packing
        if not self._asked:
            self._encoding = packing.encoding() if write.space.packed_bytes else RAW
            self._asked, self._room = True, client.reserve(write, self._parent, self._encoding)
        room, self._room = self._room, None  # after a failure, no later layer can publish it
        if room is None:
            return
        self._fill(room, earlier, after, layers)
        if not last:
            self._room = room
            return
        self.parent_gone = self._parent and room.first_gone
        failed = self._publish(room)
        if self._encoding == RAW:
            packing.count(raw=len(room.offsets))
        else:
            packing.count(packed=len(room.offsets) - failed, overflowed=failed)
        if failed and (again := client.reserve(write, self._parent)):
            self._encoding, self._overflow = RAW, None
            if again.flushed == room.flushed:
                self._fill(again, [], after, self._copier.layout.layers)
                self._publish(again)
            elif again.lease:  # a flush fails the stores that are open
                again.lease.release()
        self.seconds = time.perf_counter() - self._began

    def _fill(
        self, room: Reservation, earlier: list[Future[None]], after: Any, layers: range
    ) -> None:
        if room.lease and len(room.offsets):
            done = room.lease.use()
            try:
                for job in earlier:
                    job.result()
                self._copy(room, layers, after)
            except BaseException:
                room.lease.release()
                raise
            finally:
                done()

    def _publish(self, room: Reservation) -> int:
        """All but the pages that overflowed. Returns how many did."""
        write, count = self._write, len(room.offsets)
        failed = room.offsets[:0] if self._overflow is None else room.offsets[self._overflow]
        had = self.pages - room.missing
        self._stored = self._client.commit(write, room.lease, failed) if room.lease else had
        self.copied += count - len(failed)
        packed = self._encoding == PACKED
        self.bytes += count * (write.space.packed_bytes if packed else write.space.page_bytes)
        return len(failed)

    def _copy(self, room: Reservation, layers: range, after: Any) -> None:
        """A slice at a time, each started before the last has ended, and none during a load."""
        mover, size = self._copier.mover, max(self._copier.layout.bytes_in(layers), 1)
        slots = mover.on_host(self._slots, after)[room.positions - self._write.start]
        step, finishes = max(SLICE_BYTES // size, 1), list[Callable[[], Flags | None]]()
        try:
            for at in range(0, len(slots), step):
                for finish in finishes[-2:-1]:
                    finish()
                if _loading and len(slots) * size >= YIELD_BYTES:
                    wait([*_loading], max(self._began + YIELD_S - time.perf_counter(), 0))
                part = room.offsets[at : at + step], slots[at : at + step]
                finishes.append(cache(mover.store(*part, layers, after, self._encoding)))
        finally:
            flags = [each for finish in finishes if (each := finish()) is not None]
        if flags:
            before = False if self._overflow is None else self._overflow
            self._overflow = np.concatenate(flags) | before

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
