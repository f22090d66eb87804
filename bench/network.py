"""Mooncake listens on every interface, so it runs where there is only loopback."""

import ctypes
import fcntl
import socket
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

NEW_NETWORK, SET_FLAGS, UP = 0x40000000, 0x8914, 1


@contextmanager
def loopback_only() -> Iterator[None]:
    """Puts this thread, and the threads and processes that it starts, in a network namespace."""
    libc = ctypes.CDLL(None)
    with Path("/proc/thread-self/ns/net").open() as before:
        if libc.unshare(NEW_NETWORK):
            raise PermissionError("a network namespace needs root; run this under `unshare -r`")
        try:
            with socket.socket() as any_socket:
                fcntl.ioctl(any_socket, SET_FLAGS, struct.pack("16sH22x", b"lo", UP))
            yield
        finally:
            libc.setns(before.fileno(), NEW_NETWORK)
