"""Loads that ranks split, and the order of copies within one process."""

import json
import threading

import numpy as np
import pytest
import torch

from kvstore import BadInput, Cache
from kvstore.transfer import cpu, operations
from kvstore.transfer.cpu import CpuMover
from kvstore.transfer.split import Exchange

from .support import ROOT, chain, eventually, run


def test_ranks_read_one_copy_between_them_whatever_befalls_one(node, device):
    gpus = max(torch.cuda.device_count(), 1)
    world = 8 if device == "cpu" else max(n for n in (1, 2, 4, 8) if n <= gpus)
    result = run("tests.ranks", node.start().path, node.daemon.pid, device, world, cwd=ROOT)
    reads = [json.loads(line) for line in result.stdout.splitlines() if line.startswith("{")]
    assert len(reads) == world, result.stderr
    read = {case: sorted(each[case] for each in reads) for case in reads[0]}
    for ranks in [n for n in (2, 4, 8) if n <= world] or [1]:
        for pages in 1, 7, 23:
            shares = read[f"{ranks} ranks, {pages} pages"]
            assert sum(shares) == pages * world // ranks and max(shares) == -(-pages // ranks)
        assert sum(read[f"{ranks} ranks, in rounds"]) == 23 * world // ranks
    assert read["one rank lacks its hit"] == [0] + [23] * (world - 1)
    assert read["ranks differ"] == sorted(22 + rank % 2 for rank in range(world))
    assert read["shards differ"] == [23] * world
    assert read["too small"] == [7] * world
    assert sum(read["no daemon"]) == 23


def test_an_exchange_needs_ranks():
    with pytest.raises(BadInput, match="has no ranks"):
        Exchange(2, "cpu")


@pytest.fixture
def stuck(pool, monkeypatch):
    """A cache with 64 pages stored, whose copies of 64 pages wait for `gate`."""
    layer, keys, gate = np.zeros((256, 2**16), np.uint8), chain("a", 64), threading.Event()
    layer[:64] = keys[:, :1]
    copy = CpuMover._copy
    monkeypatch.setattr(cpu, "QUICK_BYTES", 0)
    with Cache([layer], "m", pool, timeout=20) as cache:
        cache.store(keys, range(64)).wait()
        monkeypatch.setattr(
            CpuMover, "_copy", lambda m, at, *a: (len(at) == 64 and gate.wait(60), copy(m, at, *a))
        )
        yield cache, layer, keys, gate
        gate.set()


def test_a_short_load_passes_a_long_one_unless_they_share_slots(stuck):
    cache, layer, keys, gate = stuck
    hit = cache.match(keys)
    long = cache.load(hit, range(64, 128))
    cache.load(hit[:10], range(128, 138)).wait()
    assert (layer[128:138] == layer[:10]).all() and not long.done()
    later = cache.load(hit[1:2], [64])
    assert not later.done()
    gate.set()
    later.wait()
    assert long.done() and (layer[64] == layer[1]).all()


def test_a_store_lets_a_load_go_first_but_not_for_ever(stuck, monkeypatch):
    cache, _, keys, gate = stuck
    monkeypatch.setattr(operations, "SLICE_BYTES", 2**20)
    load = cache.load(cache.match(keys), range(64, 128))
    assert cache.store(chain("b", 65), range(128, 193)).wait() == 65 and not load.done()
    monkeypatch.setattr(operations, "YIELD_S", 60)
    store = cache.store(chain("c", 65), range(128, 193))
    eventually(lambda: cache.client.status().leased_pages == 64 + 65)
    assert cache.lookup(chain("c", 65)) == 0 and not store.done()
    gate.set()
    assert store.wait() == 65
