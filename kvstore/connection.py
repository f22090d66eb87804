"""One client's line to the daemon: numbering, time-outs and reconnection."""

import secrets
import socket
import struct
import threading
import time
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from queue import Empty, SimpleQueue
from typing import Any

from . import protocol as p
from .directory import SOCKET, Directory
from .errors import Error, Unavailable
from .lease import Lease
from .line import Line
from .locks import DAEMON, Locks

HEARTBEAT_S = 1.0
GLANCE_MS = 20  # the longest wait within a message


def dial(path: str, wait_ms: int = GLANCE_MS) -> Line:
    """The time-outs are the kernel's, so that a long message takes one call without the GIL."""
    ours = socket.socket(socket.AF_UNIX, socket.SOCK_STREAM | socket.SOCK_NONBLOCK)
    try:
        ours.connect(path)
    except BaseException:
        ours.close()
        raise
    ours.setblocking(True)
    timeval = struct.pack("ll", *divmod(wait_ms * 1000, 10**6))
    for option in socket.SO_RCVTIMEO, socket.SO_SNDTIMEO:
        ours.setsockopt(socket.SOL_SOCKET, option, timeval)
    return Line(ours)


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
        self._line: Line | None = None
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
                    self._tell()
                if self._closed and not self._still_held():
                    self._disconnect()
                    self.locks.unshare(self.id)
                    return

    def _still_held(self) -> list[int]:
        self._held = {number: end for number, end in self._held.items() if end.alive}
        return [*self._held]

    def _tell(self) -> None:
        """It never waits, as callers would wait with it."""
        self._hear()
        try:
            if (line := self._connect()).flush(socket.MSG_DONTWAIT):
                line.send(self._request(p.Ping() if self._silent else None), socket.MSG_DONTWAIT)
        except (OSError, Unavailable):
            self._disconnect()

    def _hear(self) -> None:
        """Discard answers that no one awaits. A daemon that speaks or dies is silent no more."""
        line, self._line = self._line, None  # an interruption may leave it in mid-message
        try:
            while line and line.receive(socket.MSG_DONTWAIT) is not None:
                self._silent = False
            self._line = line
        except OSError:
            self._line, self._silent = line, False
            self._disconnect()

    def _exchange(self, body: p.Body) -> p.Reply[Any]:
        deadline = time.monotonic() + self._timeout
        if self._silent:
            self._hear()
        while not self._silent:
            line, reply = self._connect(), None
            try:
                with suppress(OSError):  # a new daemon is asked again, under a new number
                    reply = self._ask(line, body, deadline)
            finally:
                if reply is None:  # it may be in mid-message
                    self._disconnect()
            if reply is not None:
                return reply
            if time.monotonic() > deadline:
                self._silent = True
                self._news.put(0)
        raise self._no_answer()

    def _ask(self, line: Line, body: p.Body, deadline: float) -> p.Reply[Any] | None:
        """It waits before each call: a call that has moved nothing starts over at every signal."""
        line.send(self._request(body), socket.MSG_DONTWAIT)
        while line.wait(deadline - time.monotonic()):
            if line.unsent:
                line.flush()
                continue
            message = line.receive()
            if message and (reply := p.decode_reply(message)).number == self._number:
                return reply
        return None

    def _connect(self) -> Line:
        if self._line is None:
            try:
                self._line = dial(self._path)
            except BlockingIOError:  # a stalled daemon's queue of callers is full
                raise self._no_answer() from None
            except OSError as error:
                self._silent = False
                if isinstance(error, FileNotFoundError | ConnectionError):
                    raise self._no_answer() from None
                raise Unavailable(f"cannot connect to {self.directory.path}: {error}") from None
        return self._line

    def _disconnect(self) -> None:
        line, self._line = self._line, None
        if line:
            with line.socket, suppress(OSError):
                line.socket.shutdown(socket.SHUT_RDWR)  # a forked child may have it open too

    def _request(self, body: p.Body | None) -> bytes:
        self._number += 1
        notes = [self.notes.popleft() for _ in range(len(self.notes))]
        head = p.VERSION, self.header.id, self.id, self._number
        now = self.clock() if body else None
        return p.encode(p.Request(*head, self._still_held(), body, notes, now))

    def _no_answer(self) -> Unavailable:
        path = self.directory.path
        if self.locks.removed:
            return Unavailable(f"the pool at {path} was removed; attach again to use a new one")
        if self.locks.held(DAEMON):
            return Unavailable(f"the kvstore-server on {path} does not answer")
        return Unavailable(
            f"no daemon serves the pool at {path}; start one with: kvstore-server --pool {path}"
        )
