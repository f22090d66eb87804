"""Direct I/O between a file and pages in the arena, which need not be aligned for it."""

import mmap
import os
import threading
from contextlib import suppress

import numpy as np
from numpy.typing import NDArray

from .disk_files import BLOCK, whole_blocks, write
from .tier import Offsets

CHUNK = 2**22  # the most that one call moves, unless a page is larger


class Mover(threading.local):
    """Pages that are whole, aligned blocks move with no copy. Others pass through a buffer."""

    def __init__(self, arena: NDArray[np.uint8]) -> None:
        self._arena, self._buffer = arena, np.empty(0, np.uint8)

    def write(self, fd: int, at: int, offsets: Offsets, room: int) -> None:
        runs, size = self._runs(offsets, room), len(offsets) * room
        if not self._aligned(at, offsets, room):
            blocks = self._blocks(size)
            np.concatenate(runs, out=blocks[:size])
            blocks[size:], runs = 0, [blocks]
        write(fd, runs, at)

    def read(self, fd: int, at: int, offsets: Offsets, room: int) -> int:
        """Read pages that lie side by side in the file. Returns how many of them it holds."""
        runs = self._runs(offsets, room)
        if self._aligned(at, offsets, room):
            return os.preadv(fd, [run.data for run in runs], at) // room
        start = at % BLOCK
        blocks = self._blocks(start + len(offsets) * room)
        size = os.preadv(fd, [blocks.data], at - start) - start
        for run in runs:
            run[:] = blocks[start : (start := start + len(run))]
        return max(size, 0) // room

    def _runs(self, offsets: Offsets, room: int) -> list[NDArray[np.uint8]]:
        apart = np.diff(offsets) != room
        starts, ends = offsets[np.append(True, apart)], offsets[np.append(apart, True)] + room
        return [self._arena[a:b] for a, b in zip(starts.tolist(), ends.tolist(), strict=True)]

    def _aligned(self, at: int, offsets: Offsets, room: int) -> bool:
        return not ((at | room | offsets + self._arena.ctypes.data) % BLOCK).any()

    def _blocks(self, size: int) -> NDArray[np.uint8]:
        if len(self._buffer) < (size := whole_blocks(size)):
            memory = mmap.mmap(-1, max(size, 2 * CHUNK), mmap.MAP_PRIVATE)
            with suppress(OSError):
                memory.madvise(mmap.MADV_HUGEPAGE)  # so that a request has few pieces
            self._buffer = np.frombuffer(memory, np.uint8)
        return self._buffer[:size]
