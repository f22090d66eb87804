"""The daemon's socket and its clients' lines. No client holds up the others for long."""

import resource
import select
import socket
import time
from collections.abc import Callable
from contextlib import suppress
from typing import TypeVar

from ..directory import SOCKET, Directory
from ..line import Line
from ..protocol import MAX_MESSAGE

PAUSE_S, TURN_S = 0.002, 0.02  # in a long message: a pause that ends its turn, and the longest turn
T = TypeVar("T")


def _persist(line: Line, step: Callable[[], T]) -> T:
    """Repeat a step until it is done. A socket holds about 200 KiB, and a long message that got one
    turn for each such part would wait for every other client again and again."""
    ends = time.monotonic() + TURN_S
    while (done := step()) is None or done is False:  # an empty message is false too
        if time.monotonic() > ends or not line.wait(PAUSE_S):
            break
    return done


class Listener:
    def __init__(self, directory: Directory) -> None:
        _, most = resource.getrlimit(resource.RLIMIT_NOFILE)  # each client takes one
        resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))
        self._path, self._lines = directory.file(SOCKET), dict[int, Line]()
        self._path.unlink(missing_ok=True)
        self._socket, self._poll = socket.socket(socket.AF_UNIX), select.epoll()
        self._socket.bind(str(self._path))
        directory.share(SOCKET)
        self._socket.listen(socket.SOMAXCONN)
        self._socket.setblocking(False)
        self._poll.register(self._socket, select.EPOLLIN | select.EPOLLET)

    def serve(self, answer: Callable[[memoryview], bytes | None], timeout: float) -> None:
        """Give each line that is ready one turn. One with a reply unsent is not read, so a client
        that has stopped reading costs the memory of one reply."""
        for fd, _ in self._poll.poll(timeout):
            if (line := self._lines.get(fd)) is None:
                self._accept()
                continue
            try:
                if line.unsent:
                    if _persist(line, line.flush):
                        self._poll.modify(fd, select.EPOLLIN)
                    continue
                message = _persist(line, line.receive)
            except OSError:
                self._drop(fd)
                continue
            if message is not None and (reply := answer(message)):
                try:
                    if not (line.send(reply) or _persist(line, line.flush)):
                        self._poll.modify(fd, select.EPOLLOUT)
                except OSError:
                    self._drop(fd)

    def _accept(self) -> None:
        with suppress(OSError):  # no one is left, or no descriptor
            while True:
                connected = self._socket.accept()[0]
                connected.setblocking(False)
                self._poll.register(connected, select.EPOLLIN)
                self._lines[connected.fileno()] = Line(connected, MAX_MESSAGE)

    def _drop(self, fd: int) -> None:
        self._poll.unregister(fd)  # closing does not, while a tier that is starting has a copy
        self._lines.pop(fd).socket.close()
        self._accept()  # someone may be waiting for a descriptor

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._socket.close()
        for fd in [*self._lines]:
            self._drop(fd)
        self._poll.close()
