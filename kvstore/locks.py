"""Who is alive, told by POSIX record locks on single bytes of the pool's lock file.

The daemon locks byte 0, and a client the byte at its random id. The kernel drops these locks when
a process dies, a forked child does not inherit them, and they work across containers.
"""

import errno
import fcntl
import os
import struct
import threading
import weakref
from collections import Counter
from contextlib import suppress
from typing import ClassVar

from .directory import LOCK, Directory
from .errors import Error

DAEMON = 0


def lease_byte(client: int, number: int) -> int:
    """The byte that a worker holds to keep a hit that it was handed."""
    return 2**62 + (client + number) % 2**61


def seize_directory(directory: Directory) -> bool:
    """Keep out a second daemon, whose pool we would write into if our files were removed."""
    with suppress(BlockingIOError):
        fcntl.flock(directory.fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
        return True
    return False


class Locks:
    """The lock file. Closing any descriptor of it drops all of a process's locks, so a process
    opens it once and closes it only after its removal: use `Locks.of`."""

    _open: ClassVar[dict[tuple[int, int], "Locks"]]
    _guard: ClassVar[threading.RLock]  # reentrant: the garbage collector may end a lease

    def __init__(self, fd: int) -> None:
        self._fd = fd
        self._pid = os.getpid()
        self._shares: Counter[int] = Counter()

    @classmethod
    def of(cls, directory: Directory, create: bool = False) -> "Locks":
        with cls._guard:
            for file, old in list(cls._open.items()):
                if old.removed:
                    weakref.finalize(cls._open.pop(file), os.close, old._fd).atexit = False
            try:
                info = directory.file(LOCK).stat()
                return cls._open[info.st_dev, info.st_ino]
            except (FileNotFoundError, KeyError):
                locks = cls(directory.open(LOCK, create))
            info = os.fstat(locks._fd)
            cls._open[info.st_dev, info.st_ino] = locks
            return locks

    @classmethod
    def _forget(cls) -> None:
        cls._open, cls._guard = {}, threading.RLock()

    @property
    def inherited(self) -> bool:
        """Whether this is a forked child, which holds none of these locks."""
        return self._pid != os.getpid()

    @property
    def removed(self) -> bool:
        """Whether the pool is gone. Another may have taken its place."""
        return not os.fstat(self._fd).st_nlink

    def _lock(self, kind: int, start: int, length: int = 1) -> bool:
        try:
            fcntl.lockf(self._fd, kind | fcntl.LOCK_NB, length, start)
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EAGAIN):
                raise
            return False
        return True

    def seize(self, byte: int) -> bool:
        """Lock a byte for this process alone, if no one holds it."""
        return self._lock(fcntl.LOCK_EX, byte) and not self.removed

    def seize_all(self) -> bool:
        return not self._shares and self._lock(fcntl.LOCK_EX, 0, 0)

    def unlock(self, byte: int) -> None:
        fcntl.lockf(self._fd, fcntl.LOCK_UN, 1, byte)

    def held(self, byte: int) -> bool:
        """Whether another process holds a byte. Unlike `seize`, this never stands in its way."""
        query = _FLOCK.pack(fcntl.F_WRLCK, os.SEEK_SET, byte, 1, 0)
        return bool(_FLOCK.unpack(fcntl.fcntl(self._fd, fcntl.F_GETLK, query))[0] != fcntl.F_UNLCK)

    def share(self, byte: int) -> None:
        """Hold a byte, beside any others who do, until the matching `unshare`."""
        with self._guard:
            self._shares[byte] += 1
            if self._shares[byte] == 1 and not self._lock(fcntl.LOCK_SH, byte):
                del self._shares[byte]
                raise Error("the pool is being destroyed, or this hit has just ended")

    def unshare(self, byte: int) -> None:
        with self._guard:
            self._shares[byte] -= 1
            if not self._shares[byte] and not self.inherited:
                del self._shares[byte]
                self.unlock(byte)


_FLOCK = struct.Struct("hhqqi4x")  # struct flock: type, whence, start, length, pid
Locks._forget()
os.register_at_fork(after_in_child=Locks._forget)
