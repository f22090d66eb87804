"""One client's line to the daemon: numbering, time-outs and reconnection."""

import os
import secrets
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import cache, partial
from queue import Empty, SimpleQueue
from typing import Any

import zmq

from . import protocol as p
from .directory import SOCKET, Directory
from .errors import Error, Unavailable
from .lease import Lease
from .locks import DAEMON, Locks

HEARTBEAT_S = 1.0
GLANCE_MS = 20  # how often a waiting call checks that the daemon still lives


@cache
def _context(pid: int) -> "zmq.Context[zmq.Socket[bytes]]":
    """Not ZeroMQ's shared one, which the engine may end."""
    context: zmq.Context[zmq.Socket[bytes]] = zmq.Context()
    context.set(zmq.MAX_SOCKETS, 4 * p.MAX_CLIENTS)
    return context


class Connection:
    """Thread-safe, with one request in flight. After a time-out, calls fail at once until that
    daemon speaks again or another takes its place.

    Releasing and closing only wake a thread of ours, so finalizers and signal handlers may do both.
    """

    def __init__(
        self, directory: Directory, timeout: float, clock: Callable[[], float] | None = None
    ) -> None:
        self.clock: Callable[[], float | None] = clock or (lambda: None)
        self.notes: deque[p.Note] = deque(maxlen=p.MAX_NOTES)  # for the next message to carry
        self.directory, self.header, self._timeout = directory, directory.header(), float(timeout)
        self.locks = Locks.of(directory)
        self.id = secrets.randbits(61) + 1
        self._path = str(directory.file(SOCKET))
        self._mutex = threading.Lock()
        self._socket: zmq.Socket[bytes] | None = None
        self._daemon: tuple[int, int] | None = None  # tells one daemon's socket from the next
        self._number = 0
        self._held: dict[int, weakref.finalize[Any, Lease]] = {}
        self._silent = self._closed = False
        self._news: SimpleQueue[int] = SimpleQueue()  # leases that have ended, or 0
        self.locks.share(self.id)
        self._thread = threading.Thread(target=self._keep_telling, name="kvstore", daemon=True)
        self._thread.start()

    def check(self) -> None:
        if self._closed:
            raise Error("this kvstore client is closed")
        if self.locks.inherited:
            raise Error("this kvstore client was opened before a fork; open a new one in the child")

    def call(self, body: p.Body, answer: Any) -> tuple[Any, Lease | None]:
        """The answer, and the lease that the daemon took for it, if any."""
        self.check()
        with self._mutex:
            self.check()
            reply = self._exchange(body)
            if reply.error is not None:
                raise Unavailable(f"kvstore-server refused a request: {reply.error}")
            lease, number = None, reply.number
            if reply.leased:
                lease = Lease(self.locks, self.id, number, partial(self._news.put, number))
                self._held[number] = lease.end
            return p.decode(reply.body, type=answer), lease

    def tell(self, note: p.Note) -> None:
        """Send it soon, with no wait. It is lost if the daemon is away."""
        self.notes.append(note)
        self._news.put(0)

    def close(self, wait: bool = True) -> None:
        """Leave the pool, once every lease has ended."""
        self._closed = True
        self._news.put(0)
        if wait and not self.locks.inherited:
            self._thread.join(HEARTBEAT_S)

    def _keep_telling(self) -> None:
        """Say what is held when a lease ends, and every second: a daemon may die unread."""
        while True:
            ended = 0
            with suppress(Empty):
                ended = self._news.get(timeout=HEARTBEAT_S)
            with self._mutex:
                if not ended or ended in self._held:  # else a request has said it since
                    with suppress(Unavailable):
                        socket = self._connect()
                        self._send(socket, p.Ping() if self._silent else None)
                if self._closed and not self._still_held():
                    self._disconnect()
                    self.locks.unshare(self.id)
                    return

    def _still_held(self) -> list[int]:
        self._held = {number: end for number, end in self._held.items() if end.alive}
        return [*self._held]

    def _exchange(self, body: p.Body) -> p.Reply[Any]:
        deadline, asked = time.monotonic() + self._timeout, None
        while True:
            socket = self._connect()
            if self._silent:
                raise self._no_answer()
            if socket is not asked:  # a new daemon is asked again, under a new number
                self._send(asked := socket, body)
            with suppress(zmq.Again):
                while (reply := p.decode_reply(socket.recv())).number != self._number:
                    pass  # the answer to a request that was given up
                return reply
            if time.monotonic() > deadline or not self.locks.held(DAEMON):
                self._silent = True
                self._news.put(0)

    def _connect(self) -> "zmq.Socket[bytes]":
        try:
            info = os.stat(self._path)  # noqa: PTH116 (once a request: Path is slower)
        except OSError:
            raise self._no_answer() from None
        if self._socket is None or self._daemon != (info.st_ino, info.st_mtime_ns):
            self._disconnect()
            try:
                self._socket = _context(os.getpid()).socket(zmq.DEALER)
            except zmq.ZMQError as error:
                raise Unavailable(f"cannot open a socket: {error}; raise ulimit -n") from None
            self._socket.linger, self._socket.rcvtimeo = 100, GLANCE_MS
            self._socket.reconnect_ivl = GLANCE_MS
            self._socket.connect(f"ipc://{self._path}")
            self._daemon, self._silent = (info.st_ino, info.st_mtime_ns), False
        if self._silent and self._socket.poll(0):
            self._silent = False
        return self._socket

    def _disconnect(self) -> None:
        if self._socket is not None:
            self._socket.close()
            self._socket = None

    def _send(self, socket: "zmq.Socket[bytes]", body: p.Body | None) -> None:
        self._number += 1
        notes = [self.notes.popleft() for _ in range(len(self.notes))]
        head = p.VERSION, self.header.id, self.id, self._number
        now = self.clock() if body else None
        request = p.Request(*head, self._still_held(), body, notes, now)
        with suppress(zmq.Again):  # the queue to a stalled daemon is full: as good as lost
            socket.send(p.encode(request), zmq.NOBLOCK)

    def _no_answer(self) -> Unavailable:
        path = self.directory.path
        if self.locks.removed:
            return Unavailable(f"the pool at {path} was removed; attach again to use a new one")
        if self.locks.held(DAEMON):
            return Unavailable(f"the kvstore-server on {path} does not answer")
        return Unavailable(
            f"no daemon serves the pool at {path}; start one with: kvstore-server --pool {path}"
        )
