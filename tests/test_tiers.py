"""Real daemons with a disk tier. The pool holds 256 pages."""

import os
import signal
import time
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import psutil
import pytest

from kvstore import Unavailable, client
from kvstore.keys import Keys
from kvstore.protocol import Write
from kvstore.space import PACKED, RAW, Space, decode
from kvstore.transfer.arena import Arena

from .support import chain, content, eventually, run
from .tiers import Engine, destroy, ended, start

A, B = chain("a", 100), chain("b", 100)


@pytest.fixture
def disk(tmp_path):
    return "--disk", tmp_path / "disk", "--disk-size", "64MiB"


def worker(node):
    [process] = psutil.Process(node.daemon.pid).children()
    return process


def test_evicted_pages_come_back_once(node, disk):
    with Engine(start(node, *disk).path) as engine:
        engine.store(A)
        engine.written(100)
        engine.push_out()
        engine.store(A[:10])
        longer = np.concatenate((A, B[:5]))
        with ThreadPoolExecutor() as threads:
            hits = threads.map(lambda keys: engine.cache.match(keys, wait=30), [A, A, longer])
            assert [len(hit) for hit in hits] == [100] * 3
        assert engine.load(A[:99]) == (99, {})
        eventually(lambda: engine.counts()["fetched_bytes"] >= 90 * 4096)
        counts = engine.counts()
        assert (counts["fetched_bytes"], counts["written_bytes"]) == (90 * 4096, 100 * 4096)
        engine.push_out()
        assert engine.load(A) == (100, {"disk": (0, 100)})
        assert engine.client.status().namespaces[0].counts["disk_pages"] >= 100
        eventually(lambda: not engine.client.status().leased_pages)


def test_a_destroyed_pool_comes_back_warm_but_for_damaged_and_flushed_pages(node, disk):
    with Engine(start(node, *disk).path) as engine, Engine(node.path, "other") as other:
        engine.store(A)
        engine.written(100)
        other.store(A)
        engine.written(200)
        other.client.flush("other")
        other.store(A[:30])
        engine.written(230)
    worker(node).suspend()  # it still ends with its daemon, and lets the disk go
    destroy(node)
    with min(disk[1].glob("*.pages")).open("r+b") as file:
        os.pwrite(file.fileno(), b"damage", 70 * 4096)
    with Engine(start(node, *disk).path, "other") as other, Engine(node.path) as engine:
        assert other.load(A) == (30, {"disk": (0, 30)})
        assert engine.load(A) == (70, {"disk": (0, 70)})
        eventually(lambda: engine.counts()["damaged_pages"] == 1)
        engine.store(A)
        engine.written(1)
        engine.push_out()
        assert engine.load(A)[0] == 100


def test_windows_page_sizes_and_encodings(node, disk):
    full, state = Space("m", "full", 4096, packed_bytes=2048), Space("m", "state", 1024, 4, 2)
    keys = chain("a", 42)
    with Engine(start(node, *disk).path) as engine:
        pool = engine.client
        arena = Arena.of(pool.connection.directory, pool.connection.header).memory
        for space, some, first, last, encoding in [
            (full, keys, 0, 10, RAW),
            (full, keys, 10, 30, PACKED),
            (full, keys, 30, 42, RAW),
            (state, keys[3::4], 2, 9, RAW),
        ]:
            room = pool.reserve(
                write := Write(space, Keys.pack(some), first, last), False, encoding
            )
            pages = content(some[first:last], space.room_as(encoding))
            arena[room.offsets[:, None] + np.arange(pages.shape[1])] = pages
            assert pool.commit(write, room.lease) == last - first
        eventually(lambda: engine.counts()["put_bytes"] == (22 * 4 + 20 * 2 + 7) * 1024)
        engine.push_out()
        arena[:] = 0
        with pool.match([full, state], keys, wait=30) as hit:
            assert (len(hit), hit.tiers) == (36, {"disk": (0, 36)})
            assert decode(hit.offsets[full])[1].tolist() == [RAW] * 10 + [PACKED] * 20 + [RAW] * 6
            for space, some in (full, keys[:36]), (state, keys[[31, 35]]):
                for key, at, encoding in zip(some, *decode(hit.offsets[space]), strict=True):
                    assert (arena[at : at + space.room_as(encoding)].reshape(-1, 32) == key).all()
        assert pool.status().pages == 38  # and no state that the hit does not need


def test_a_stopped_or_killed_tier_costs_only_hits(node, disk):
    with Engine(start(node, *disk).path) as engine:
        engine.store(A)
        worker(node).suspend()
        for i in range(8):  # three times the pool
            engine.store(keys := chain(i, 100))
            assert engine.load(keys) == (100, {})
        eventually(lambda: engine.client.status().leased_pages <= 256 // 16)
        assert engine.load(B, wait=0.01) == (0, {})
        eventually(lambda: not engine.client.status().tiers[0].up)
        with engine.cache.match(B[:50]) as hit:
            assert not hit.coming
        worker(node).kill()
        eventually(lambda: engine.counts()["starts"] == 2)
        engine.store(B)
        engine.written(100)
        engine.push_out()
        assert engine.load(B)[0] == 100


def test_a_flush_during_puts_and_fetches(node, disk):
    with Engine(start(node, *disk).path) as engine:
        for i in range(12):
            engine.store(keys := chain(i, 200))
            if i % 2:
                engine.push_out()
                engine.cache.match(keys).release()
            time.sleep(i / 2000)
            engine.client.flush(None if i % 3 else "model")
            assert engine.load(keys) == (0, {})
        assert not engine.client.status().pages and not list(disk[1].glob("*.pages"))


def test_a_flush_reaches_a_tier_that_was_away_and_only_once(node, disk, monkeypatch):
    monkeypatch.setattr(client, "FLUSH_S", 0.05)
    with Engine(start(node, *disk).path) as engine:
        engine.store(A)
        engine.written(100)
        (process := worker(node)).suspend()
        with pytest.raises(Unavailable, match="the disk tier does not answer"):
            engine.client.flush()
        node.kill()
        eventually(lambda: ended(process))
        start(node, *disk)
        assert engine.load(A) == (0, {})
        engine.store(B)
        engine.written(100)
        engine.push_out()
        node.kill()
        start(node, *disk)
        assert engine.load(B)[0] == 100


def test_a_daemon_is_warm_when_ready_and_finishes_its_puts_when_stopped(node, disk):
    started = run("kvstore.server", "--pool", node.path, "--size", "1MiB", "--detach", *disk)
    node.children.append(daemon := psutil.Process(int(started.stdout.split()[-1])))
    with Engine(node.path) as engine:
        engine.store(A)
        for process in *daemon.children(), daemon:  # as a service manager does
            process.send_signal(signal.SIGTERM)
    eventually(lambda: ended(daemon))
    node.children.clear()
    assert not run("kvstore", "destroy", "--pool", node.path).returncode
    with Engine(node.start("1MiB", *disk).path) as engine:
        assert engine.load(A) == (100, {"disk": (0, 100)})
