"""Mapping the arena so that the kernel can use huge pages, and faulting it in."""

import ctypes
import errno
import mmap
import os
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from numpy.typing import NDArray

HUGE = 2 * 2**20
THREADS = 16  # more only contend for the file's locks
THREAD_BYTES = 2**30  # less than this is not worth a thread
PROT_NONE, MAP_FIXED, MADV_POPULATE_READ, MADV_COLLAPSE = 0, 0x10, 22, 25

Bytes = NDArray[np.uint8]

# Python's mmap cannot choose an address, and holds the GIL in madvise.
_libc = ctypes.CDLL(None, use_errno=True)
_span = ctypes.c_void_p, ctypes.c_size_t
_libc.mmap.argtypes = *_span, ctypes.c_int, ctypes.c_int, ctypes.c_int, ctypes.c_long
_libc.mmap.restype = ctypes.c_long
_libc.munmap.argtypes, _libc.madvise.argtypes = _span, (*_span, ctypes.c_int)


def _checked(result: int) -> int:
    if result == -1:
        raise OSError(code := ctypes.get_errno(), os.strerror(code))
    return result


def aligned(fd: int) -> Bytes:
    """A whole file, mapped on a huge page's boundary until the last view of it is gone."""
    info = os.fstat(fd)
    size, align = info.st_size, max(HUGE, info.st_blksize)
    room = _checked(
        _libc.mmap(None, size + align, PROT_NONE, mmap.MAP_PRIVATE | mmap.MAP_ANON, -1, 0)
    )
    memory = (ctypes.c_uint8 * size).from_address(start := room + -room % align)
    weakref.finalize(memory, _libc.munmap, room, size + align).atexit = False
    access = mmap.PROT_READ | mmap.PROT_WRITE
    _checked(_libc.mmap(start, size, access, mmap.MAP_SHARED | MAP_FIXED, fd, 0))
    return np.frombuffer(memoryview(memory), np.uint8)


def advise(memory: Bytes, advice: int) -> None:
    _checked(_libc.madvise(memory.ctypes.data, len(memory), advice))


def populate(memory: Bytes) -> None:
    """Fault in a mapping, so that no request has to, and a GPU registers it sooner."""
    parts = np.split(memory, range(THREAD_BYTES, len(memory), THREAD_BYTES))
    if len(parts) == 1:
        return _populate(memory)
    with ThreadPoolExecutor(threads()) as workers:
        list(workers.map(_populate, parts))


def _populate(memory: Bytes) -> None:
    try:
        advise(memory, MADV_POPULATE_READ)
    except OSError as error:
        if error.errno != errno.EINVAL:
            raise
        memory[:: mmap.PAGESIZE].max()  # Linux before 5.14


def threads() -> int:
    return min(THREADS, len(os.sched_getaffinity(0)))
