"""Messages on a Unix stream socket, each after its length as a little-endian u32.

A messaging library would pass each through a thread of its own at both ends, and waking those
threads is a large part of a short lookup.
"""

import select
import socket
import struct
from collections import deque

import numpy as np

LENGTH = struct.Struct("<I")
LONGEST_WAIT_S = 2**21  # that poll can take


class Line:
    """No call waits longer than the socket's own time-outs, and the next goes on where it stopped.
    Any `OSError` means that the line is of no more use.

    limit: the longest message to receive.
    """

    def __init__(self, connected: socket.socket, limit: int = 2**32) -> None:
        self.socket, self._limit = connected, limit
        self.unsent: deque[memoryview] = deque()
        self._length = self._buffer = memoryview(bytearray(LENGTH.size))
        self._filled = 0

    def send(self, message: bytes, flags: int = 0) -> bool:
        """Returns whether all has gone. If not, `flush` sends the rest."""
        self.unsent += memoryview(LENGTH.pack(len(message))), memoryview(message)
        return self.flush(flags)

    def flush(self, flags: int = 0) -> bool:
        if unsent := self.unsent:
            try:
                sent = self.socket.sendmsg(unsent, (), flags | socket.MSG_NOSIGNAL)
            except BlockingIOError:
                return False
            while unsent and sent >= len(unsent[0]):
                sent -= len(unsent.popleft())
            if sent:
                unsent[0] = unsent[0][sent:]
        return not unsent

    def receive(self, flags: int = socket.MSG_WAITALL) -> memoryview | None:
        """The next message, or None if it has not all arrived."""
        if self._buffer is self._length:
            if not self._fill(flags):
                return None
            if (length := LENGTH.unpack(self._length)[0]) > self._limit:
                raise ConnectionError(f"a message of {length:,} bytes is too long")
            self._buffer, self._filled = np.empty(length, np.uint8).data, 0
        if not self._fill(flags):
            return None
        message, self._buffer, self._filled = self._buffer, self._length, 0
        return message.toreadonly()

    def wait(self, seconds: float) -> bool:
        """Whether `flush` can go on within that time or, with nothing unsent, `receive`."""
        poll = select.poll()
        poll.register(self.socket, select.POLLOUT if self.unsent else select.POLLIN)
        return bool(poll.poll(min(max(seconds, 0), LONGEST_WAIT_S) * 1000))

    def _fill(self, flags: int) -> bool:
        if rest := self._buffer[self._filled :]:
            try:
                got = self.socket.recv_into(rest, 0, flags)
            except BlockingIOError:
                return False
            if not got:
                raise ConnectionError("the other end has closed")
            self._filled += got
        return self._filled == len(self._buffer)
