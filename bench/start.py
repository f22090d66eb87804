"""Making a pool of 4 GiB and mapping it, against fallocate and a populated mmap"""

import mmap
import os
import tempfile
from collections.abc import Iterator

from kvstore.directory import Directory
from kvstore.pool import files
from kvstore.transfer.arena import Arena

from .common import Row, medians, seconds

SIZE, ROUNDS = 4 * 2**30, 4


def plain() -> list[float]:
    with tempfile.TemporaryFile(dir="/dev/shm") as file:
        fd, flags, kept = file.fileno(), mmap.MAP_SHARED | mmap.MAP_POPULATE, []
        make = seconds(lambda: (os.posix_fallocate(fd, 0, SIZE), mmap.mmap(fd, SIZE, flags)))
        return [make, seconds(lambda: kept.append(mmap.mmap(fd, SIZE, flags)))]


def ours() -> list[float]:
    with tempfile.TemporaryDirectory(dir="/dev/shm") as path:
        directory, kept = Directory(path), []
        make = seconds(lambda: files.create(directory, SIZE, None))
        return [make, seconds(lambda: kept.append(Arena(directory, directory.header())))]


def run() -> Iterator[Row]:
    times = medians([plain() + ours() for _ in range(ROUNDS)])
    for what, baseline, took in zip(("making", "mapping"), times[:2], times[2:], strict=True):
        yield Row(f"{what}: times as fast", f"{took:.3g} s against {baseline:.3g}", baseline / took)
