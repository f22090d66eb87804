"""Requests to the daemon. A client maps no arena and needs no torch, so schedulers can use it."""

import logging
import secrets
import time
import weakref
from collections.abc import Callable, Sequence
from functools import partial
from operator import index
from typing import Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from . import protocol as p
from .connection import Connection
from .directory import Directory, PathLike, default_pool, lease_name
from .errors import BadInput, Unavailable
from .hit import Hit, Ticket
from .keys import Keys, KeysLike
from .lease import Lease
from .locks import lease_byte
from .space import RAW, Space

log = logging.getLogger("kvstore")

TIMEOUT_S = 1.0
RESERVE_TRIES = 4096  # each moves 64 MiB in the arena
FLUSH_S = 10.0


def poll_s(waited: float) -> float:
    """The pause before the next look at a lower tier's progress."""
    return min(max(waited / 16, 0.0005), 0.005)


class Reservation(NamedTuple):
    lease: Lease | None  # none if there was nothing to write
    positions: NDArray[np.int64]
    offsets: NDArray[np.int64]
    missing: int
    first_gone: bool
    flushed: int


class Client:
    """Opening needs a running daemon. After that, if the daemon is dead or silent for `timeout`
    seconds, lookups miss and stores store nothing until one serves the pool again.

    clock: virtual time, for a daemon that a replay has started.
    """

    def __init__(
        self,
        pool: PathLike | None = None,
        timeout: float = TIMEOUT_S,
        clock: Callable[[], float] | None = None,
    ) -> None:
        self.connection = Connection(Directory(pool or default_pool()), timeout, clock)
        self._leases: weakref.WeakSet[Lease] = weakref.WeakSet()
        self._failing = False
        weakref.finalize(self, self.connection.close, wait=False).atexit = False
        try:
            self.connection.call(p.Ping(), None)
        except Unavailable:
            self.close()
            raise

    def lookup(
        self,
        spaces: Sequence[Space],
        keys: KeysLike,
        request_id: str | None = None,
        windows: list[int] | None = None,
    ) -> NDArray[np.intp]:
        """Every prefix length, in keys and rising, that all `spaces` can restore. No lease.

        windows: for each space, the trailing pages that this lookup needs, if not the space's own.
        """
        return self.match_all(spaces, keys, request_id, windows, lease=False)[1]

    def match(
        self,
        spaces: Sequence[Space],
        keys: KeysLike,
        request_id: str | None = None,
        windows: list[int] | None = None,
        wait: float = 0.0,
    ) -> Hit:
        """The longest prefix that all `spaces` can restore, leased.

        wait: the most seconds to wait for lower tiers to bring up more of it.
        """
        if not wait >= 0:
            raise BadInput(f"wait must be 0 or more seconds, not {wait!r}")
        began = time.monotonic()
        question = spaces, Keys.pack(keys), request_id or (wait and secrets.token_hex(8)) or None
        hit = self.match_all(*question, windows)[0]
        if not (wait and hit.coming):
            return hit
        while (waited := time.monotonic() - began) < wait:  # the hit keeps the head in the pool
            time.sleep(min(poll_s(waited), wait - waited))
            if not self.match_all(*question, windows, lease=False)[0].coming:
                break
        shorter, longer = sorted([hit, self.match_all(*question, windows)[0]], key=len)
        shorter.release()
        return longer

    def match_all(
        self,
        spaces: Sequence[Space],
        keys: KeysLike,
        request_id: str | None = None,
        windows: list[int] | None = None,
        lease: bool = True,
    ) -> tuple[Hit, NDArray[np.intp]]:
        """What `match` and `lookup` give, from one request. With no lease the hit is empty."""
        found, held = self._try(_match(spaces, keys, request_id, windows, lease), p.Matched)
        if held:
            hit = self._hit(len(found.restorable) - 1, spaces, found.offsets, held)
        else:
            hit = self._hit(0, spaces, [b""] * len(spaces), None)
        if found:
            hit.coming, hit.tiers = found.coming, found.tiers
        return hit, _lengths(found)

    def probe(
        self, space: Space, keys: KeysLike, lease: bool = False
    ) -> tuple[NDArray[np.int64], Lease | None]:
        """For each key, a number that is negative if it has no page. With `lease`, the page's
        place. Eviction takes no notice, and it raises if the daemon is away."""
        places, held = self.connection.call(p.Probe(space, Keys.pack(keys), lease), bytes)
        return _ints(places), held

    def finished(self, request_id: str, reason: str = "", output_tokens: int = 0) -> None:
        """Tell eviction how the request that lookups named has ended. It waits for nothing.

        reason: any label out of a few, such as "tool_calls" and "stop".
        """
        about = _name(request_id), _name(reason), max(index(output_tokens), 0)
        self.connection.tell(p.Finished(*about, self.connection.clock()))

    def redeem(self, ticket: bytes) -> Hit:
        """The hit behind `Hit.ticket`. It stays loadable here whatever its owner does."""
        connection = self.connection
        connection.check()
        try:
            t = msgspec.msgpack.decode(ticket, type=Ticket)
        except (TypeError, ValueError) as error:
            raise BadInput(f"this is not the ticket of a hit: {error}") from None
        if t.pool != connection.header.id:
            raise BadInput(f"this hit is from another pool than {connection.directory.path}")
        lease = None
        if t.number:
            locks, byte = connection.locks, lease_byte(t.owner, t.number)
            locks.share(byte)
            lease = Lease(locks, t.owner, t.number, partial(locks.unshare, byte))
            self._leases.add(lease)
            if not connection.directory.file(lease_name(t.owner, t.number)).exists():
                lease.release()
                raise BadInput("this hit has ended: its owner released it, or died")
        return self._hit(t.length, t.spaces, t.offsets, lease)

    def reserve(
        self, write: p.Write, parent: bool = False, encoding: int = RAW, flushed: int | None = None
    ) -> Reservation | None:
        """Room for the keys that the pool lacks, or None if the daemon is away."""
        request = p.Reserve(
            write.space, write.keys, write.start, write.stop, parent, encoding, flushed
        )
        for _ in range(RESERVE_TRIES):
            room, lease = self._try(request, p.Reserved | Literal["again"])
            if room != "again":
                return room and Reservation(
                    lease,
                    _ints(room.positions),
                    _ints(room.offsets),
                    room.missing,
                    room.first_gone,
                    room.flushed,
                )
        return None

    def commit(self, write: p.Write, lease: Lease, failed: NDArray[np.int64] | None = None) -> int:
        """Publish a reservation, but for the pages at offsets `failed`, once all its bytes have
        arrived. Returns how many keys are stored."""
        request = p.Commit(write.space, write.keys, write.start, write.stop, lease.number)
        request.failed = b"" if failed is None else failed.tobytes()
        stored = self._try(request, int)[0]
        lease.release()
        return stored or 0

    def status(self) -> p.Status:
        status: p.Status = self.connection.call(p.GetStatus(), p.Status)[0]
        return status

    def flush(self, namespace: str | None = None) -> int:
        """Drop every page, or one namespace's. Returns how many DRAM held."""
        dropped = int(self.connection.call(p.Flush(namespace), int)[0])
        deadline = time.monotonic() + FLUSH_S
        while late := [tier.name for tier in self.status().tiers if not tier.flushed]:
            if time.monotonic() > deadline:
                raise Unavailable(
                    f"DRAM is flushed, but the {late[0]} tier does not answer; it is flushed when "
                    "it does, unless the pool is destroyed or the node reboots first"
                )
            time.sleep(0.005)
        return dropped

    def close(self) -> None:
        """Release this client's hits and leave the pool."""
        for lease in list(self._leases):
            lease.release()
        self.connection.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _try(self, body: p.Body, answer: Any) -> tuple[Any, Lease | None]:
        """A call whose failure is a miss, (None, None), and is logged once."""
        try:
            result, lease = self.connection.call(body, answer)
        except Unavailable as error:
            if not self._failing:
                log.warning("kvstore misses for now: %s", error)
            self._failing = True
            return None, None
        if self._failing:
            log.info("kvstore is serving again")
        self._failing = False
        if lease:
            self._leases.add(lease)
        return result, lease

    def _hit(
        self, length: int, spaces: Sequence[Space], offsets: Sequence[Any], lease: Lease | None
    ) -> Hit:
        arrays = {s: _ints(data) for s, data in zip(spaces, offsets, strict=True)}
        return Hit(self.connection.header.id, length, arrays, lease)


def _ints(data: bytes | memoryview) -> NDArray[np.int64]:
    return np.frombuffer(data, "<i8")


def _lengths(found: p.Matched | None) -> NDArray[np.intp]:
    return np.frombuffer(found.restorable if found else b"", bool).nonzero()[0][1:]


def _match(
    spaces: Sequence[Space],
    keys: KeysLike,
    request_id: str | None,
    windows: list[int] | None,
    lease: bool,
) -> p.Match:
    if not 0 < len(spaces) <= p.MAX_GROUPS:
        raise BadInput(f"a lookup takes 1 to {p.MAX_GROUPS} spaces, not {len(spaces)}")
    name = None if request_id is None else _name(request_id)
    return p.Match(list(spaces), Keys.pack(keys), lease, name, windows)


def _name(given: object) -> str:
    return ascii(given)[-256:]
