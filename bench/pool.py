"""The pool itself: eviction, metadata, fill, fragmentation and recovery"""

import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import psutil

from kvstore import Cache, Space
from kvstore.directory import ARENA, Directory
from kvstore.keys import Keys
from kvstore.pool import files
from kvstore.pool.pool import Pool
from kvstore.replay.daemon import daemon

from .common import Row, medians, new_keys, seconds

MILLION = 2**20


@contextmanager
def folder() -> Iterator[str]:
    with tempfile.TemporaryDirectory(dir="/dev/shm", prefix="kvstore-bench-") as path:
        yield path


def store(pool: Pool, space: Space, keys: np.ndarray) -> int:
    """Returns the bytes admitted."""
    call = space, Keys.pack(keys), range(len(keys)), time.monotonic(), (1, 1)
    while (room := pool.reserve(*call)) is None:
        pass
    pool.commit(*call)
    return len(room.offsets) * space.room


def eviction() -> Iterator[Row]:
    space, cost = Space("bench", "plain", 64), {}
    for pages in MILLION // 64, MILLION // 8, MILLION:
        with folder() as path:
            files.create(Directory(path), pages * 64, pages)
            pool = Pool(Directory(path))
            for _ in range(pages // 512):
                store(pool, space, new_keys(512))
            times = [[seconds(lambda p=pool: store(p, space, new_keys(512)))] for _ in range(500)]
            cost[pages] = medians(times)[0] / 512
            assert pool.room.evicted_pages == 500 * 512
        detail = f"{cost[pages] * 1e9:.0f} ns a page stored and evicted"
        yield Row(
            f"{pages:,} pages, against the smallest",
            detail,
            cost[pages] / cost[MILLION // 64],
            most=1.5,
        )


def churn(pool: Pool, spaces: list[Space], turn: int, size: float) -> tuple[int, float]:
    """Sessions grow by turns until `size` bytes are admitted. Returns those, and the least fill."""
    random, capacity = np.random.default_rng(len(spaces)), pool.header.capacity
    sessions = [new_keys(0)] * 48
    admitted, fill = 0, 1.0
    while admitted < size:
        lane = random.integers(len(sessions))
        before = sessions[lane] if random.random() > 1 / 43 else new_keys(0)
        sessions[lane] = np.concatenate([before, new_keys(random.geometric(1 / turn))])
        admitted += store(pool, spaces[lane % len(spaces)], sessions[lane])
        fill = min(fill, 1 - pool.room.holes.bytes / capacity)
    return admitted, fill


def fragmentation() -> Iterator[Row]:
    capacity = 2**26
    for first, second, turn in (
        (640, 4416, 100),
        (3008, 4416, 25),
        (4416, 640, 25),
        (1024, 32_768, 8),
    ):
        with folder() as path:
            files.create(Directory(path), capacity, MILLION)
            pool = Pool(Directory(path))
            old, new = Space("old", "plain", first), Space("new", "plain", second)
            churn(pool, [old], turn, 4 * capacity)
            before = pool.room.evicted_bytes
            admitted, _ = churn(pool, [new], turn, capacity / 50)
            evicted = pool.room.evicted_bytes - before
            name = f"{second:,}-byte pages after {first:,}"
            detail = f"{evicted / 2**20:.1f} MiB evicted, {admitted / 2**20:.1f} admitted"
            yield Row(f"{name}: evicted", detail, evicted / admitted, most=2)
            moved = pool.room.moved_bytes
            admitted, fill = churn(pool, [old, new], turn, 2 * capacity)
            detail = f"{(pool.room.moved_bytes - moved) / admitted:.2f} bytes moved a byte stored"
            yield Row(f"{name}: least fill", detail, fill, least=0.95)
            pool.check()


def recovery() -> Iterator[Row]:
    def private(pid: int) -> int:
        memory = psutil.Process(pid).memory_info()
        return memory.rss - memory.shared

    with folder() as path, daemon(path, 64, 1) as process:
        bare = private(process.pid)
    with folder() as path:
        sessions = [new_keys(2048) for _ in range(MILLION // 2048)]
        with daemon(path, MILLION * 64, MILLION) as process:
            cache = Cache([np.zeros((2048, 64), np.uint8)], "bench", path, timeout=30)
            for keys in sessions:
                cache.store(keys, range(2048)).wait()
            on_disk = sum(f.stat().st_size for f in Path(path).iterdir() if f.name != ARENA)
            memory = private(process.pid) - bare
        detail = f"{on_disk / MILLION:.0f} in files, {memory / MILLION:.0f} in the daemon"
        yield Row("bytes of metadata a page", detail, (on_disk + memory) / MILLION, most=200)
        began = time.perf_counter()
        with cache, daemon(path, MILLION * 64, MILLION):
            assert cache.lookup(sessions[0]) == 2048
            took = time.perf_counter() - began
            assert cache.client.status().pages == MILLION
        detail = f"{seconds(lambda: Pool(Directory(path))):.2f} s of it rebuilds the index"
        yield Row("seconds from a restart to a hit, million pages", detail, took, most=1)


def run() -> Iterator[Row]:
    yield from eviction()
    yield from fragmentation()
    yield from recovery()
