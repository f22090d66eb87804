"""The cluster tier on its own, with a real master and a peer that holds the pages."""

import signal
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import numpy as np
import pytest

from kvstore import BadInput, Unavailable
from kvstore.keys import Keys
from kvstore.space import PACKED, RAW, Space
from kvstore.tiers.checks import full_names
from kvstore.tiers.cluster import Cluster, join, objects

from ..support import chain, eventually
from ..tiers import SPACE, Rig
from .mooncake import ADDRESS

LARGE = Space("m", "l", 2**20)


def master(option):
    return pytest.mark.parametrize("mooncake", [[option]], indirect=True, ids=[option])


@pytest.fixture
def peer(mooncake):
    return mooncake.peer()


@pytest.fixture
def rigs(peer):
    """Two nodes that lend nothing."""
    rigs = Rig(), Rig()
    for rig in rigs:
        rig.tier = Cluster(rig.arena, ADDRESS)
    yield rigs
    with ThreadPoolExecutor() as threads:  # each takes up to a second or two
        list(threads.map(Rig.close, rigs))


def test_one_node_gets_what_another_put(rigs):
    one, two = rigs
    two.scattered = True
    for page_bytes, pages in (1, 3), (64, 5000), (300_000, 20), (17 * 2**20, 1):
        space, keys = Space("m", "l", page_bytes), chain("a", pages + 1)
        one.put(keys[:-1], space)
        assert two.find(keys, space) == [RAW] * pages + [-1]
        assert two.get(keys[:-1], space) == [True] * pages
        assert two.get(keys[-1:], space) == [False]
        two.put(keys[:-1], space)
    assert two.get(keys[:0]) == two.find(keys[:0]) == []
    assert not any(two.tier.counts.values())
    one.check_names()


def test_damaged_cut_and_foreign_objects_are_counted_misses(rigs):
    (one, two), keys = rigs, chain("a", 7)
    one.put(keys)
    one.put(keys, other := SPACE.renamed("other"))
    names, foreign = (
        objects(each, RAW, full_names(each, Keys.pack(keys))) for each in (SPACE, other)
    )
    store, buffer = join(ADDRESS, 0, "127.0.0.1", "tcp"), np.zeros(8192, np.uint8)
    store.register_buffer(buffer.ctypes.data, buffer.nbytes)
    size = 24 + SPACE.room
    for name, source, flipped, length in [
        (names[1], names[1], size - 1, size),
        (names[2], names[2], 8, size),  # its space
        (names[3], names[3], size, size - 64),
        (names[4], names[4], size, size + 64),
        (names[5], names[0], size, size),
        (names[6], foreign[6], size, size),
    ]:
        assert store.get_into(source, buffer.ctypes.data, buffer.nbytes) == size
        buffer[flipped] ^= 1
        assert not store.remove(name, True) and not store.put_from(name, buffer.ctypes.data, length)
    store.close()
    assert two.get(keys) == [True] + [False] * 6
    assert (two.tier.counts["damaged_pages"], two.tier.counts["read_errors"]) == (6, 0)
    one.put(keys)
    assert all(two.get(keys))


def test_a_flush_removes_only_its_pages(rigs):
    (one, two), keys, other = rigs, chain("a", 4), SPACE.renamed("other")
    one.put(keys)
    one.put(keys, other, PACKED)
    store = join(ADDRESS, 0, "127.0.0.1", "tcp")
    assert not store.put_from("not kvstore/1/", one.arena.ctypes.data, 64)
    assert all(one.get(keys))  # which leases them
    two.tier.flush(SPACE.namespace)
    assert two.find(keys) == [-1] * 4 and all(two.get(keys, other, PACKED))
    two.put(keys)
    assert all(one.get(keys))
    two.tier.flush(None)
    assert not any(two.get(keys) + two.get(keys, other, PACKED))
    assert store.is_exist("not kvstore/1/") == 1
    store.close()


def stored(rig, name):
    with suppress(Unavailable):
        rig.put(keys := chain(name, 8), LARGE)
        return all(rig.get(keys, LARGE))


@master("--default_kv_lease_ttl=2000")
def test_a_full_cluster_evicts(rigs):
    for i in range(16):  # twice what it holds
        eventually(lambda i=i: stored(rigs[0], i))
    assert not all(rigs[1].get(chain(0, 8), LARGE))


@master("--client_ttl=3")
@pytest.mark.parametrize("victim", ["master", "peer"])
def test_a_death_in_mid_transfer_and_a_return(mooncake, peer, rigs, victim):
    (one, two), keys = rigs, chain("a", 24)
    one.put(keys, LARGE)
    assert all(two.get(keys, LARGE))
    peer.send_signal(signal.SIGSTOP)  # so that the next get is under way at the kill

    def kill():
        mooncake.kill(peer if victim == "peer" else mooncake.master)
        peer.send_signal(signal.SIGCONT)

    (killer := threading.Timer(0.3, kill)).start()
    two.get(keys, LARGE)
    killer.join()
    assert not any(two.get(keys, LARGE))
    assert two.tier.counts["read_errors"] and not two.tier.counts["damaged_pages"]
    mooncake.peer() if victim == "peer" else mooncake.start()
    eventually(lambda: stored(one, "a"), 40)
    eventually(lambda: all(two.get(keys[:8], LARGE)), 40)


def test_a_get_that_failed_on_a_stalled_peer_writes_nothing_later(peer, rigs, monkeypatch):
    (one, two), keys = rigs, chain("a", 2)
    one.put(keys, LARGE)
    assert all(two.get(keys, LARGE))
    monkeypatch.setenv("MC_TCP_STATUS_TIMEOUT_SEC", "1")
    peer.send_signal(signal.SIGSTOP)
    assert not any(two.get(keys, LARGE))
    two.arena[:] = 0
    peer.send_signal(signal.SIGCONT)
    time.sleep(0.5)
    assert not two.arena.any()


def test_a_transfer_that_mooncake_may_have_abandoned_ends_the_process(mooncake, peer):
    code = f"""if True:
        from kvstore.tiers import cluster
        from tests.tiers import Rig
        rig = Rig()
        rig.tier = cluster.Cluster(rig.arena, {ADDRESS!r})
        rig.put([b"key"])
        cluster.ABANDONED = 0
        rig.get([b"key"])"""
    child = mooncake.spawn(sys.executable, "-c", code, stderr=-1)
    assert b"may still reach the arena" in child.stderr.read() and child.wait() == 1


def test_what_it_refuses():
    for options, cause in [
        (("master",), "HOST:PORT"),
        (("master:99999",), "HOST:PORT"),
        ((ADDRESS, 1000), "from 16 MiB"),
        ((ADDRESS, 0, "0.0.0.0"), "peers can reach"),
        ((ADDRESS, 0, None, "udp"), "tcp or rdma"),
    ]:
        with pytest.raises(BadInput, match=cause):
            Cluster.prepare(*options)
    with pytest.raises(Unavailable, match="check that mooncake_master runs"):
        Cluster(np.zeros(64, np.uint8), ADDRESS)
