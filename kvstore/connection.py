"""One client's line to the daemon: numbering, time-outs and reconnection."""

import os
import secrets
import threading
import time
import weakref
from contextlib import suppress
from typing import Any

import zmq

from . import protocol as p
from .directory import SOCKET, Directory
from .errors import Error, Unavailable
from .locks import DAEMON, Locks

HEARTBEAT_S = 1.0
GLANCE_MS = 20  # how often a waiting call checks that the daemon still lives


class Connection:
    """Thread-safe, with one request in flight. After a time-out, calls fail at once until that
    daemon speaks again or another takes its place."""

    def __init__(self, directory: Directory, timeout: float) -> None:
        self.directory, self.header, self._timeout = directory, directory.header(), timeout
        self.locks = Locks.of(directory)
        self.id = secrets.randbits(61) + 1
        self.locks.share(self.id)
        self._path = str(directory.file(SOCKET))
        self._mutex = threading.Lock()
        self._socket: zmq.Socket[bytes] | None = None
        self._daemon: tuple[int, int] | None = None  # tells one daemon's socket from the next
        self._number = 0
        self._held: set[int] = set()
        self._untold = False  # a release has not been sent yet
        self._silent = False
        self._closed = threading.Event()
        beat = (weakref.ref(self), self._closed)
        threading.Thread(target=_heartbeat, args=beat, name="kvstore-beat", daemon=True).start()

    def check(self) -> None:
        if self._closed.is_set():
            raise Error("this kvstore client is closed")
        if self.locks.inherited:
            raise Error("this kvstore client was opened before a fork; open a new one in the child")

    def call(self, body: p.Body, answer: Any, lease: bool = False) -> tuple[int, Any]:
        """Returns the request's number and the answer. With `lease`, release that number later."""
        self.check()
        try:
            with self._mutex:
                reply = self._exchange(body)
                if reply.error is not None:
                    raise Unavailable(f"kvstore-server refused a request: {reply.error}")
                result = p.decode(reply.body, type=answer)
                if lease:
                    self._held.add(reply.number)
                return reply.number, result
        finally:
            if self._untold:
                self.tell()

    def release(self, number: int, tell: bool = True) -> None:
        """Never blocks, so the garbage collector may call it."""
        self._held.discard(number)
        if tell:
            self.tell()

    def tell(self) -> None:
        """Say which leases are still held, or leave that to the thread that has the socket."""
        self._untold = True
        while self._untold and not self.locks.inherited and self._mutex.acquire(blocking=False):
            try:
                self._untold = False
                with suppress(Error):
                    socket = self._connect()
                    self._send(socket, p.Ping() if self._silent else None)
            finally:
                self._mutex.release()

    def close(self) -> None:
        if self.locks.inherited:
            return
        with self._mutex:
            if not self._closed.is_set():
                self._closed.set()
                self._disconnect()
                self.locks.unshare(self.id)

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
                self._silent = self._untold = True

    def _connect(self) -> "zmq.Socket[bytes]":
        self.check()
        try:
            info = os.stat(self._path)  # noqa: PTH116 (once a request: Path is slower)
        except OSError:
            raise self._no_answer() from None
        if self._socket is None or self._daemon != (info.st_ino, info.st_mtime_ns):
            self._disconnect()
            context: zmq.Context[zmq.Socket[bytes]] = zmq.Context.instance()
            self._socket = context.socket(zmq.DEALER)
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
        request = p.Request(p.VERSION, self.header.id, self.id, self._number, [*self._held], body)
        with suppress(zmq.Again):  # the queue to a stalled daemon is full: as good as lost
            socket.send(p.encode(request), zmq.NOBLOCK)

    def _no_answer(self) -> Unavailable:
        path = self.directory.path
        if not os.fstat(self.directory.fd).st_nlink:
            return Unavailable(f"the pool at {path} was removed; attach again to use a new one")
        if self.locks.held(DAEMON):
            return Unavailable(f"the kvstore-server on {path} does not answer")
        return Unavailable(
            f"no daemon serves the pool at {path}; start one with: kvstore-server --pool {path}"
        )


def _heartbeat(connection: "weakref.ref[Connection]", closed: threading.Event) -> None:
    """A release can die with a daemon, so even an idle client keeps saying what it holds."""
    while not closed.wait(HEARTBEAT_S) and (live := connection()):
        live.tell()
        del live
