"""Answers messages from the pool, and ends the leases of clients that have died."""

from collections import OrderedDict
from collections.abc import Collection
from contextlib import suppress

import numpy as np

from .. import protocol as p
from ..errors import Error
from ..locks import DAEMON, Locks, lease_byte
from ..pool.pool import LeaseId, Pool

REST_S = 2.0  # a dead client's GPU may go on writing for a moment
RECENT_REQUESTS = 16384


class Service:
    def __init__(self, pool: Pool, locks: Locks) -> None:
        self._pool, self._locks = pool, locks
        self._latest = {client: max(held) for client, held in pool.leases.by_client.items()}
        self._died: dict[int, float] = {}
        self._counted: OrderedDict[str, int] = OrderedDict()
        self._lookups = self._hit_pages = 0

    def handle(self, message: bytes | memoryview, now: float) -> bytes | None:
        """The reply to one message, if it needs one."""
        try:
            request = p.decode_request(message)
        except (ValueError, RecursionError) as error:
            return _refuse_undecoded(message, f"malformed message: {error}")
        if request.version != p.VERSION:
            return _refuse_undecoded(message, "")
        try:
            if not self._admit(request, now) or request.body is None:
                return None
            body = self._answer(request.body, (request.client, request.number), now)
        except (Error, OSError) as error:
            return p.encode(p.Reply(request.number, None, str(error)))
        leased = request.number in self._pool.leases.of(request.client)
        return p.encode(p.Reply(request.number, body, leased=leased))

    def _admit(self, request: p.Request[p.Body | None], now: float) -> bool:
        """End the leases that the client has let go. False for a request that was overtaken."""
        client = request.client
        if request.pool != self._pool.header.id:
            raise Error(f"this daemon serves pool {self._pool.header.id}, not {request.pool:.40}")
        if client not in self._latest:
            if client == DAEMON or not self._locks.held(client):
                raise Error(f"client {client} holds no lock in this pool")
            self.reap(now)  # it may be the successor of a client that has just died
        elif request.number <= self._latest[client]:
            return False
        self._latest[client] = request.number
        self._release(client, self._pool.leases.of(client).keys() - request.held)
        return True

    def _release(self, client: int, numbers: Collection[int]) -> None:
        """End leases, except any that a worker was handed and still holds."""
        for number in numbers:
            if self._locks.seize(byte := lease_byte(client, number)):
                self._pool.release(client, number)
                self._locks.unlock(byte)

    def _answer(self, body: p.Body, lease: LeaseId, now: float) -> object:
        pool, client = self._pool, lease[0]
        match body:
            case p.Match():
                holder = lease if body.lease else None
                found = pool.match(body.spaces, body.keys, now, holder, body.windows)
                self._count(body.request_id, found.length)
                return p.Matched(found.restorable.tobytes(), [each.data for each in found.offsets])
            case p.Reserve():
                pool.header.check_fits(body.space)
                room = pool.reserve(body.space, body.keys, range(body.start, body.stop), now, lease)
                if room is None:
                    return "again"
                return p.Reserved(room.positions.data, room.offsets.data, *room[2:])
            case p.Commit():
                write = range(body.start, body.stop)
                return pool.commit(body.space, body.keys, write, now, (client, body.reservation))
            case p.Flush():
                return pool.flush(body.namespace)
            case p.GetStatus():
                self.reap(now)
                return self._status(client)
            case p.Ping():
                return None

    def _count(self, request_id: str | None, length: int) -> None:
        """The ranks of one request, and its repeats, count as one lookup with its longest hit."""
        before = self._counted.get(request_id) if request_id else None
        self._lookups += before is None
        self._hit_pages += max(length - (before or 0), 0)
        if request_id:
            self._counted[request_id] = max(length, before or 0)
            if len(self._counted) > RECENT_REQUESTS:
                self._counted.popitem(last=False)

    def reap(self, now: float) -> None:
        """End dead clients' leases: hits at once, reservations after a rest."""
        for client in list(self._latest):
            if self._locks.held(client):
                continue
            rested = now - self._died.setdefault(client, now) >= REST_S
            held = self._pool.leases.of(client)
            ended = [n for n in held if rested or not self._pool.writing(client, n)]
            self._release(client, ended)
            if not held:
                del self._latest[client], self._died[client]

    def _status(self, asker: int) -> p.Status:
        pool, room = self._pool, self._pool.room
        spaces = [
            p.SpaceStatus(space.namespace, space.layout, space.page_bytes, pages)
            for number, pages in pool.pages_by_space(published=True).items()
            for space in [pool.spaces.table[number]]
        ]
        return p.Status(
            capacity_bytes=pool.header.capacity,
            used_bytes=pool.header.capacity - room.holes.bytes,
            pages=sum(space.pages for space in spaces),
            max_pages=pool.header.max_pages,
            leased_pages=int(np.count_nonzero(pool.index.links["pins"])),
            clients=len(self._latest.keys() - self._died.keys() - {asker}),
            spaces=spaces,
            lookups=self._lookups,
            hit_pages=self._hit_pages,
            evicted_pages=room.evicted_pages,
            evicted_bytes=room.evicted_bytes,
            moved_bytes=room.moved_bytes,
        )


def _refuse_undecoded(message: bytes | memoryview, cause: str) -> bytes:
    number = 0
    with suppress(ValueError, RecursionError):
        head = p.decode(message, type=p.Versioned)
        number = head.number
        if head.version != p.VERSION:
            cause = (
                f"the client speaks protocol {head.version} and the daemon {p.VERSION}; "
                "run the same kvstore release in both"
            )
    return p.encode(p.Reply(number, None, cause))
