"""Answers messages from the pool, and ends the leases of clients that have died."""

from collections.abc import Collection
from contextlib import suppress

import numpy as np

from .. import protocol as p
from ..errors import Error
from ..locks import DAEMON, Locks, lease_byte
from ..pool.pool import LeaseId, Pool
from ..tiers.lower import Lower
from .counts import Counts

REST_S = 2.0  # a dead client's GPU may go on writing for a moment
SWEEP_S = 1.0  # between looks at the clients that hold nothing: 1,024 take 5 ms


class Service:
    """client_clock: eviction goes by the time that requests carry, as a replay needs."""

    def __init__(
        self, pool: Pool, locks: Locks, lower: Lower | None = None, client_clock: bool = False
    ) -> None:
        self._pool, self._locks, self._client_clock = pool, locks, client_clock
        self._lower = lower or Lower(pool.directory, {})
        pool.choosy = not self._lower.links  # a page reaches a tier only through the arena
        self._latest = {client: max(held) for client, held in pool.leases.by_client.items()}
        self._died: dict[int, float] = {}
        self._swept = 0.0
        self._counts, self._time = Counts(pool), 0.0
        self.answered = "refused"  # the last request's kind

    def handle(self, message: bytes | memoryview, now: float) -> bytes | None:
        """The reply to one message, if it needs one."""
        self.answered = "refused"
        try:
            request = p.decode_request(message)
        except (ValueError, RecursionError) as error:
            return _refuse_undecoded(message, f"malformed message: {error}")
        if request.version != p.VERSION:
            return _refuse_undecoded(message, "")
        try:
            if not self._admit(request, now):
                return None
            for note in request.notes:
                self._take(note, now)
            if request.body is None:
                return None
            self._tick(now, request.now)
            body = self._answer(request.body, (request.client, request.number), now)
            self.answered = str(request.body.__struct_config__.tag)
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
            if len(self._latest) >= p.MAX_CLIENTS:
                raise Error(f"the pool has {p.MAX_CLIENTS:,} clients, which is its limit")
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

    def _tick(self, now: float, told: float | None) -> None:
        self._time = max(self._time, told or 0.0 if self._client_clock else now)

    def _take(self, note: p.Note, now: float) -> None:
        if isinstance(note, p.Loaded):
            self._counts.add(note.namespace, "loaded_bytes", note.bytes)
            return
        self._tick(now, note.now)
        visit = self._counts.finished(note.request_id)
        self._pool.history.finish(visit, note.reason, note.output_tokens, self._time)

    def _answer(self, body: p.Body, lease: LeaseId, now: float) -> object:
        pool, client = self._pool, lease[0]
        if len(pool.leases.of(client)) >= p.MAX_LEASES:
            raise Error(f"this client holds {p.MAX_LEASES:,} leases, which is its limit")
        match body:
            case p.Match():
                return self._match(body, lease if body.lease else None, now)
            case p.Probe():
                return pool.probe(body.space, body.keys, lease if body.lease else None).data
            case p.Reserve():
                return self._reserve(body, lease)
            case p.Commit():
                return self._commit(body, (client, body.reservation))
            case p.Flush():
                self._lower.flush(body.namespace)
                return pool.flush(body.namespace)
            case p.GetStatus():
                self.reap(now, everyone=True)
                return self.status(client)
            case p.Ping():
                return None

    def _match(self, body: p.Match, lease: LeaseId | None, now: float) -> p.Matched:
        request = self._counts.request(body.request_id)
        found = self._pool.match(
            body.spaces, body.keys, self._time, lease, body.windows, request.visit
        )
        request.visit = found.visit
        reply = p.Matched(found.restorable.tobytes(), [each.data for each in found.offsets])
        if self._lower.links and (job := self._lower.looked_up(body, found.length, now)):
            reply.coming = job.coming
            reply.tiers = {tier: span for tier, span in job.ranges.items() if span[0] < span[1]}
        self._counts.looked_up(request, body, found.length, reply.tiers)
        return reply

    def _reserve(self, body: p.Reserve, lease: LeaseId) -> p.Reserved | str:
        pool, space, write = self._pool, body.space, range(body.start, body.stop)
        pool.header.check_fits(space)
        if body.flushed not in (None, self._lower.flushed):
            raise Error("the pool has been flushed since these pages were found")
        room = pool.reserve(space, body.keys, write, self._time, lease, body.encoding)
        if room is None:
            return "again"
        if body.flushed is None:
            skipped = max(len(body.keys) - body.parent - len(room.offsets) - room.missing, 0)
            stored = len(room.offsets) * space.room_as(body.encoding)
            if body.encoding or not space.packed_bytes:  # else it repeats what did not pack
                self._counts.add(space.namespace, "deduplicated_bytes", skipped * space.page_bytes)
            self._counts.add(space.namespace, "stored_bytes", stored)
        return p.Reserved(room.positions.data, room.offsets.data, *room[2:], self._lower.flushed)

    def _commit(self, body: p.Commit, lease: LeaseId) -> int:
        write = range(body.start, body.stop)
        failed = np.frombuffer(body.failed, "<i8") if body.failed else None
        stored = self._pool.commit(body.space, body.keys, write, self._time, lease, failed)
        if self._lower.links and stored:
            self._lower.put(body.space, body.keys[body.start : body.stop])
        return stored

    def reap(self, now: float, everyone: bool = False) -> None:
        """End dead clients' leases: hits at once, reservations after a rest."""
        self._lower.advance(now)
        if everyone := everyone or now - self._swept >= SWEEP_S:
            self._swept = now
        for client in list(self._latest if everyone else self._pool.leases.by_client):
            if self._locks.held(client):
                continue
            rested = now - self._died.setdefault(client, now) >= REST_S
            held = self._pool.leases.of(client)
            ended = [n for n in held if rested or not self._pool.writing(client, n)]
            self._release(client, ended)
            if not held:
                del self._latest[client], self._died[client]

    def status(self, asker: int | None = None) -> p.Status:
        clients = len(self._latest.keys() - self._died.keys() - {asker})
        return self._counts.status(clients, self._lower.status())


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
