"""Requests to the daemon. A client maps no arena and needs no torch, so schedulers can use it."""

import logging
import weakref
from collections.abc import Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, Self

import msgspec
import numpy as np
from numpy.typing import NDArray

from . import protocol as p
from .connection import Connection
from .directory import DEFAULT_POOL, Directory, PathLike, lease_name
from .errors import BadInput, Unavailable
from .hit import Hit, Ticket
from .keys import Keys, KeysLike
from .lease import Lease
from .locks import lease_byte
from .space import Space

log = logging.getLogger("kvstore")

TIMEOUT_S = 1.0
RESERVE_TRIES = 4096  # each moves 64 MiB in the arena


class Reservation(NamedTuple):
    lease: Lease | None  # none if there was nothing to write
    positions: NDArray[np.int64]
    offsets: NDArray[np.int64]
    missing: int
    first_gone: bool


class Client:
    """Opening needs a running daemon. After that, if the daemon is dead or silent for `timeout`
    seconds, lookups miss and stores store nothing until one serves the pool again."""

    def __init__(self, pool: PathLike = DEFAULT_POOL, timeout: float = TIMEOUT_S) -> None:
        self.connection = Connection(Directory(pool), timeout)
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
        found, _ = self._try(_match(spaces, keys, False, request_id, windows), p.Matched)
        return _lengths(found)

    def match(
        self,
        spaces: Sequence[Space],
        keys: KeysLike,
        request_id: str | None = None,
        windows: list[int] | None = None,
    ) -> Hit:
        """The longest prefix that all `spaces` can restore, leased."""
        return self.match_all(spaces, keys, request_id, windows)[0]

    def match_all(
        self,
        spaces: Sequence[Space],
        keys: KeysLike,
        request_id: str | None = None,
        windows: list[int] | None = None,
    ) -> tuple[Hit, NDArray[np.intp]]:
        """What `match` and `lookup` give, from one request."""
        found, lease = self._try(_match(spaces, keys, True, request_id, windows), p.Matched)
        if not lease:
            return self._hit(0, spaces, [b""] * len(spaces), None), _lengths(None)
        return self._hit(len(found.restorable) - 1, spaces, found.offsets, lease), _lengths(found)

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

    def reserve(self, write: p.Write) -> Reservation | None:
        """Room for the keys that the pool lacks, or None if the daemon is away."""
        request = p.Reserve(*msgspec.structs.astuple(write))
        for _ in range(RESERVE_TRIES):
            room, lease = self._try(request, p.Reserved | Literal["again"])
            if room != "again":
                return room and Reservation(
                    lease, _ints(room.positions), _ints(room.offsets), room.missing, room.first_gone
                )
        return None

    def commit(self, write: p.Write, lease: Lease) -> int:
        """Publish a reservation whose bytes have all arrived. Returns how many keys are stored."""
        request = p.Commit(write.space, write.keys, write.start, write.stop, lease.number)
        stored = self._try(request, int)[0]
        lease.release()
        return stored or 0

    def status(self) -> p.Status:
        status: p.Status = self.connection.call(p.GetStatus(), p.Status)[0]
        return status

    def flush(self, namespace: str | None = None) -> int:
        """Drop every page, or one namespace's. Returns how many."""
        return int(self.connection.call(p.Flush(namespace), int)[0])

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
    lease: bool,
    request_id: str | None,
    windows: list[int] | None,
) -> p.Match:
    if not 0 < len(spaces) <= p.MAX_GROUPS:
        raise BadInput(f"a lookup takes 1 to {p.MAX_GROUPS} spaces, not {len(spaces)}")
    name = None if request_id is None else ascii(request_id)[-256:]
    return p.Match(list(spaces), Keys.pack(keys), lease, name, windows)
