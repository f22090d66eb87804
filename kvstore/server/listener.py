"""The daemon's socket and its clients' lines. It never waits for one client."""

import resource
import select
import socket
from collections.abc import Callable
from contextlib import suppress

from ..directory import SOCKET, Directory
from ..line import Line
from ..protocol import MAX_MESSAGE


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
        self._poll.register(self._socket, select.EPOLLIN)

    def serve(self, answer: Callable[[memoryview], bytes | None], timeout: float) -> None:
        """Give each line that is ready one turn. One with a reply unsent is not read, so a client
        that has stopped reading costs the memory of one reply."""
        for fd, _ in self._poll.poll(timeout):
            if (line := self._lines.get(fd)) is None:
                self._accept()
                continue
            try:
                if line.unsent:
                    if line.flush():
                        self._poll.modify(fd, select.EPOLLIN)
                    continue
                message = line.receive()
            except OSError:
                self._drop(fd)
                continue
            if message is not None and (reply := answer(message)):
                try:
                    if not line.send(reply):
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

    def close(self) -> None:
        self._path.unlink(missing_ok=True)
        self._socket.close()
        for fd in [*self._lines]:
            self._drop(fd)
        self._poll.close()
