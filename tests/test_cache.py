"""Cache against a real daemon, on the CPU and on a GPU."""

import gc
import threading

import numpy as np
import pytest
import torch

import kvstore
from kvstore import BadInput, Cache, Client
from kvstore.directory import Directory
from kvstore.pool import files

from .layouts import LAYOUTS, Buffers
from .support import chain, content, eventually

FROM, TO = [7, 0, 23, 4, 5, 11], [2, 23, 0, 9, 8, 15]


def filled(count=16, size=4096, layers=2, device="cpu"):
    shape = (count, size)
    return [torch.randint(1, 256, shape, dtype=torch.uint8, device=device) for _ in range(layers)]


@pytest.mark.parametrize("name", LAYOUTS)
def test_every_layout_round_trips_and_touches_nothing_else(pool, device, name):
    source, target, expected = (Buffers(name, device, seed) for seed in (0, 1, 1))
    keys = chain(name, len(FROM))
    with Cache(source.layers, "m", pool) as writer, Cache(target.layers, "m", pool) as reader:
        assert writer.store(keys, FROM).wait() == len(FROM)
        expected.copy_slots(source, FROM, TO)
        assert target != expected
        with reader.match(keys) as hit:
            reader.load(hit, TO).wait()
    assert target == expected


@pytest.mark.parametrize("size", [4096, 8448, 70_001])
def test_large_loads_arrive_layer_by_layer(pool, device, size):
    count = 2**23 // size
    layers, keys, slots = filled(count, size, 12, device), chain("a", count), torch.randperm(count)
    stored = [layer.clone() for layer in layers]
    with Cache(layers, "m", pool) as cache:
        cache.store(keys, range(count)).wait()
        for layer in layers:
            layer.zero_()
        with cache.match(keys) as hit:
            load = cache.load(hit, slots.to(device))
        seen = []
        for i, layer in enumerate(layers):
            load.wait_layer(i)
            seen.append(layer.clone())
    assert all(torch.equal(got[slots], want) for got, want in zip(seen, stored, strict=True))


def test_a_load_of_some_layers_leaves_the_rest(pool, device):
    source, target, expected = (Buffers("gqa", device, seed) for seed in (0, 1, 1))
    keys = chain("a", len(FROM))
    with Cache(source.layers, "m", pool) as writer, Cache(target.layers, "m", pool) as reader:
        writer.store(keys, FROM).wait()
        with reader.match(keys) as hit:
            load = reader.load(hit, TO, layers=range(1, 2))
            with pytest.raises(BadInput, match="layer 0 is not in this load"):
                load.wait_layer(0)
            load.wait()
    expected.copy_slots(source, FROM, TO, slice(1, 2))
    assert target == expected


def test_a_store_by_layers_is_visible_only_when_whole(pool, running, device):
    layers, keys = filled(device=device), chain("a", 4)
    with Cache(layers, "m", pool) as cache:
        store = cache.store(keys, range(4), layers=range(1))
        eventually(lambda: running.status().leased_pages == 4)
        assert cache.lookup(keys) == 0 and not store.done()
        with pytest.raises(BadInput, match="lacks layer 1"):
            store.wait()
        layers[1][:4] = 9
        store.add(range(1, 2))
        assert store.wait() == 4
        with cache.match(keys) as hit:
            cache.load(hit, range(4, 8)).wait()
    assert torch.equal(layers[0][4:8], layers[0][:4]) and (layers[1][4:8] == 9).all()


def test_a_load_waits_for_a_store_from_its_slots_and_a_store_for_a_load(pool, device):
    layers = filled(512, 65536, 1, device)
    first, second = layers[0][:256].clone(), layers[0][256:].clone()
    low, high = range(256), range(256, 512)
    with Cache(layers, "m", pool) as cache:
        cache.store(chain("second", 256), high).wait()
        with cache.match(chain("second", 256)) as hit:
            cache.store(chain("first", 256), low)
            cache.load(hit, low[::-1])
            cache.store(chain("second, reversed", 256), low).wait()
        for name, want in ("first", first), ("second, reversed", second.flip(0)):
            layers[0].zero_()
            with cache.match(chain(name, 256)) as hit:
                cache.load(hit, low).wait()
            assert torch.equal(layers[0][:256], want)


@pytest.mark.gpu
def test_copies_follow_the_callers_stream(pool):
    (layer,), keys = filled(device="cuda", layers=1), chain("a", 16)
    with Cache([layer], "m", pool) as cache, torch.cuda.stream(torch.cuda.Stream()):
        for value in 1, 2:  # the first round loads torch's own kernels, which synchronizes
            cache.client.flush()
            torch.cuda._sleep(10**9)
            layer.fill_(value)
            cache.store(keys, range(16)).wait()
            torch.cuda._sleep(10**9)
            layer.zero_()
            with cache.match(keys) as hit:
                load = cache.load(hit, range(16))
            load.wait_layer(0)
            host_ran_ahead = not load.done()
            assert (layer == value).all()
        assert host_ran_ahead


def test_an_arena_in_several_parts(node, device):
    files.create(Directory.make(node.path), 3 * 2**16, None, part_bytes=2**16)
    node.start(3 * 2**16)
    (layer,), keys = filled(32, 12_000, 1, device), chain("a", 16)
    with Cache([layer], "m", node.path) as cache:
        assert cache.store(keys, range(16)).wait() == 15  # five fit in a part
        cache.load(cache.match(keys), range(16, 31)).wait()
    assert torch.equal(layer[:15], layer[16:31])


@pytest.mark.gpu
def test_requests_never_compile(pool, monkeypatch):
    from kvstore.kernels import gather

    layers = filled(64, device="cuda")
    with Cache(layers, "m", pool) as cache:
        monkeypatch.setattr(gather.move, "run", None)
        for count in 1, 16, 17:
            assert cache.store(chain(count, count), range(count)).wait() == count
            with cache.match(chain(count, count)) as hit:
                cache.load(hit, range(32, 32 + count)).wait()
            assert torch.equal(layers[1][32 : 32 + count], layers[1][:count])


def test_pages_that_the_pool_has_are_skipped(pool):
    layers, keys = filled(), chain("a", 8)
    with Cache(layers, "m", pool) as cache:
        cache.store(keys[:5], range(5)).wait()
        store = cache.store(keys, range(8, 16))
        assert (store.wait(), store.copied) == (8, 3)
        assert cache.store(keys, range(8)).wait() == 8
        want = torch.cat([layers[0][:5], layers[0][13:]])
        with cache.match(chain("a", 12)) as hit:
            cache.load(hit, range(8)).wait()
    assert torch.equal(layers[0][:8], want)


def test_a_store_keeps_the_keys_and_slots_it_was_called_with(pool):
    layers, keys, slots = filled(), chain("a", 4).copy(), np.arange(4)
    with Cache(layers, "m", pool) as cache:
        store = cache.store(keys, slots, layers=range(0))
        keys[:], slots[:] = 0, 9
        store.add(range(2))
        store.wait()
        cache.load(cache.match(chain("a", 4)), range(4, 8)).wait()
    assert torch.equal(layers[0][:4], layers[0][4:8])


def test_keys_are_compared_whole(pool):
    keys = [b"a", b"a\0", b"a" + bytes(31), b"x" * 31 + b"1", b"x" * 31 + b"2"]
    layers = filled()
    with Cache(layers, "m", pool) as cache:
        cache.store(keys, range(5)).wait()
        assert cache.lookup([b"a\0\0"]) == 0
        assert cache.lookup(np.array([[97]], np.uint8)) == 1
        cache.load(cache.match(keys), range(5, 10)).wait()
    assert torch.equal(layers[0][:5], layers[0][5:10])


def zeros(*shape, dtype=torch.bfloat16):
    return torch.zeros(8, *shape, dtype=dtype)


@pytest.mark.parametrize(
    "change",
    [
        {"namespace": "m2"},
        {"shard": (1, 2)},
        {"shard": (0, 4)},
        {"shard": None},
        {"page_size": 2},
        {"layers": {"layer.1": zeros(4, 4)}},
        {"layers": {"layer.0": zeros(4, 4, dtype=torch.float16)}},
        {"layers": {"layer.0": zeros(2, 8)}},
        {"layers": {"layer.0": zeros(4, 4).transpose(1, 2)}},
    ],
    ids=lambda change: next(iter(change)),
)
def test_other_spaces_share_nothing(pool, change):
    base = {"layers": {"layer.0": zeros(4, 4)}, "namespace": "m", "shard": (0, 2), "pool": pool}
    keys = chain("a", 3)
    with Cache(**base) as one, Cache(**base) as same, Cache(**base | change) as other:
        one.store(keys, range(3)).wait()
        assert (same.lookup(keys), other.lookup(keys)) == (3, 0)
        with pytest.raises(BadInput, match="another space"):
            other.load(one.match(keys), range(3))


def test_slot_counts_gaps_and_libraries_do_not_split_a_space(pool):
    padded, plain = torch.rand(8, 4, 48)[:, :, :32], np.zeros((3, 4, 32), np.float32)
    with Cache([padded], "m", pool) as one, Cache([plain], "m", pool) as other:
        one.store([b"a"], [5]).wait()
        other.load(other.match([b"a"]), [1]).wait()
    assert np.array_equal(plain[1], padded[5])


def test_ranks_split_a_store_and_keep_one_copy(pool, running):
    layers, keys = filled(), chain("a", 7)
    with Cache(layers, "m", pool) as cache:
        stores = [cache.store(keys, range(7), split=(rank, 3)) for rank in (2, 0, 1)]
        assert [store.wait() for store in stores] == [store.copied for store in stores]
        assert sorted(store.pages for store in stores) == [2, 2, 3]
        cache.load(cache.match(keys), range(7, 14)).wait()
    assert running.status().pages == 7
    assert torch.equal(layers[0][:7], layers[0][7:14])


def test_a_store_says_when_its_parent_is_gone(pool):
    keys = chain("a", 6)
    with Cache(filled(), "m", pool) as cache:
        cache.store(keys[:2], range(2)).wait()
        linked = cache.store(keys[2:3], [2], parent=keys[1])
        orphan = cache.store(keys[4:], [4, 5], parent=bytes(keys[3]))
        assert (linked.wait(), orphan.wait()) == (1, 2)
        assert (linked.parent_gone, orphan.parent_gone) == (False, True)


def test_operations_keep_the_namespace_they_were_called_in(pool):
    layers, keys = filled(), chain("a", 2)
    with Cache(layers, "old", pool) as cache:
        store = cache.store(keys, [0, 1], layers=range(1))
        cache.namespace = "new"
        store.add(range(1, 2))
        assert (store.wait(), cache.lookup(keys)) == (2, 0)
        cache.namespace = "old"
        hit = cache.match(keys)
        cache.namespace = "new"
        cache.load(hit, [2, 3]).wait()
    assert torch.equal(layers[0][:2], layers[0][2:4])


def test_a_flush_fails_open_stores_and_spares_hits(pool, running):
    layers = filled()
    with Cache(layers, "m", pool) as cache, Cache(layers, "other", pool) as other:
        cache.store(chain("a", 2), [0, 1]).wait()
        other.store(chain("a", 2), [0, 1]).wait()
        hit, store = cache.match(chain("a", 2)), cache.store(chain("b", 2), [2, 3], layers=range(1))
        eventually(lambda: running.status().leased_pages == 4)
        assert cache.client.flush("m") == 2
        store.add(range(1, 2))
        assert store.wait() == cache.lookup(chain("a", 2)) == cache.lookup(chain("b", 2)) == 0
        assert other.store(chain("c", 8), range(8, 16)).wait() == 8
        cache.load(hit, [4, 5]).wait()
        assert other.lookup(chain("a", 2)) == 2
    assert torch.equal(layers[0][:2], layers[0][4:6])


def test_one_lookup_serves_groups_with_their_own_rules(pool):
    keys, (full, wide, window, state) = chain("a", 12), filled(layers=4)
    with (
        Cache({"full": full}, "m", pool, page_size=16) as a,
        Cache({"wide": wide}, "m", pool, page_size=32) as b,
        Cache({"window": window}, "m", pool, page_size=16, window=2) as c,
        Cache({"state": state}, "m", pool, page_size=16, window=1) as d,
        Client(pool) as scheduler,
    ):
        a.store(keys[:11], range(11)).wait()
        b.store(keys[1::2], range(6)).wait()
        c.store(keys[[0, 1, 4, 5, 6, 7, 9]], [0, 1, 4, 5, 6, 7, 9]).wait()
        d.store(keys[[1, 6, 7, 11]], [1, 6, 7, 11]).wait()
        spaces = [cache.space for cache in (a, b, c, d)]
        assert scheduler.lookup([a.space, c.space], keys).tolist() == [1, 2, 6, 7, 8]
        assert scheduler.lookup(spaces, keys).tolist() == [2, 8]
        with scheduler.match(spaces, keys) as hit:
            with pytest.raises(BadInput, match="no window ending at 2"):
                hit[:2]
            for cache, buffer, first, last in (
                (a, full, 4, 8),
                (b, wide, 2, 4),
                (c, window, 6, 8),
                (d, state, 7, 8),
            ):
                cache.load(
                    cache.client.redeem(hit[4:].ticket()), range(12, 12 + last - first)
                ).wait()
                assert torch.equal(buffer[12 : 12 + last - first], buffer[first:last])


def test_a_cut_hit_loads_its_part(pool):
    layers, keys = filled(), chain("a", 6)
    with Cache(layers, "m", pool) as cache:
        cache.store(keys, range(6)).wait()
        with cache.match(keys) as hit:
            part = hit[1:4]
            cache.load(part, [8, 9, 10]).wait()
        with pytest.raises(BadInput, match="released"):
            cache.load(part, [8, 9, 10])
    assert torch.equal(layers[0][1:4], layers[0][8:11])


def test_nothing_stays_leased(pool, running):
    with Cache(filled(), "m", pool) as cache:
        cache.store(chain("a", 4), range(4)).wait()
        forgotten = cache.match(chain("a", 4)), cache.store(chain("b", 4), range(4), range(1))
        eventually(lambda: running.status().leased_pages == 8)
        del forgotten
        gc.collect()
        eventually(lambda: running.status().leased_pages == 0)
        kept = cache.match(chain("a", 4))
    eventually(lambda: running.status().leased_pages == 0)
    with pytest.raises(kvstore.Error, match="closed"):
        cache.load(kept, range(4))


def test_empty_calls_do_nothing(pool):
    with Cache(filled(), "m", pool) as cache, cache.match([]) as hit:
        assert cache.store([], []).wait() == len(hit) == 0
        load = cache.load(cache.match(chain("a", 3)), [])
        load.wait_layer(1)
        assert load.done()


def test_ranks_and_repeats_count_as_one_lookup(pool, running):
    with Cache(filled(), "m", pool) as cache:
        cache.store(chain("a", 4), range(4)).wait()
        before = running.status()
        for count in 2, 4, 4:
            cache.lookup(chain("a", count), request_id="r1")
    after = running.status()
    assert (after.lookups - before.lookups, after.hit_pages - before.hit_pages) == (1, 4)


def test_threads_share_a_cache_under_eviction(node):
    node.start("256KiB")
    buffer, outcomes = np.zeros((64, 4096), np.uint8), []

    def work(lane):
        slots = np.arange(16 * lane, 16 * lane + 16)
        for turn in range(100):
            keys = chain((lane, turn % 3), 16)
            buffer[slots] = content(keys, 4096)
            cache.store(keys, slots).wait()
            buffer[slots] = 0
            with cache.match(keys) as hit:
                cache.load(hit, slots[: len(hit)]).wait()
            outcomes.extend((buffer[slots] == content(keys, 4096)).all(1)[: len(hit)])

    with Cache([buffer], "m", node.path) as cache:
        threads = [threading.Thread(target=work, args=(lane,)) for lane in range(4)]
        for thread in threads:
            thread.start()
        for thread in threads:
            thread.join()
    assert len(outcomes) > 3000 and all(outcomes) and node.status().evicted_pages


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda c, hit: c.load(hit, [0, 16]), "slot 16 is out of range"),
        (lambda c, hit: c.load(hit, [0, -1]), "slot -1 is out of range"),
        (lambda c, hit: c.load(hit, [3, 3]), "slot 3 is given twice"),
        (lambda c, hit: c.load(hit, [3]), "2 pages in the hit but 1 slots"),
        (lambda c, hit: c.load(hit, [2.0, 3.5]), "slots must be a flat list of integers"),
        (lambda c, hit: c.load(hit, [2, 3], range(3)), "layers must be a range within"),
        (lambda c, hit: c.load(chain("a", 2), [2, 3]), "the hit that match returns"),
        (lambda c, hit: c.store([b"k"], [99]), "slot 99 is out of range"),
        (lambda c, hit: c.store([b"k"], [1, 2]), "1 keys but 2 slots"),
        (lambda c, hit: c.store([b"k" * 33], [1]), "a key has 33 bytes"),
        (lambda c, hit: c.store([b""], [1]), "a key has 0 bytes"),
        (lambda c, hit: c.store(["text"], [1]), "list of bytes"),
        (lambda c, hit: c.store([b"k"], [1], split=(2, 2)), "split must be"),
        (lambda c, hit: c.match(np.zeros((2, 32))), "keys must be uint8"),
        (lambda c, hit: c.match(np.zeros((2**20 + 1, 1), np.uint8)), "the limit is 1,048,576"),
        (lambda c, hit: setattr(c, "namespace", ""), "namespace must be"),
    ],
)
def test_bad_calls_name_their_cause_and_change_nothing(pool, running, call, cause):
    layers = filled()
    before = layers[0].clone()
    with Cache(layers, "m", pool) as cache:
        cache.store(chain("a", 2), [8, 9]).wait()
        with cache.match(chain("a", 2)) as hit, pytest.raises(BadInput, match=cause):
            call(cache, hit)
        eventually(lambda: cache.client.status().leased_pages == 0)
    assert torch.equal(layers[0], before) and running.status().pages == 2


@pytest.mark.parametrize(
    ("layers", "cause"),
    [
        ([], "no bytes"),
        ([[1, 2]], "not a writable tensor"),
        ([torch.tensor(1)], "dimension 0 must be the slots"),
        ([torch.zeros(1, 4).expand(8, 4)], "overlaps itself"),
        ([torch.zeros(4, 4, device="meta")], "one CPU or GPU"),
        ([torch.empty(1, 2**28 + 1, dtype=torch.uint8)], "larger than the pool"),
    ],
)
def test_bad_layers_are_refused_at_attach(pool, layers, cause):
    with pytest.raises(BadInput, match=cause):
        Cache(layers, "m", pool)


def test_several_hits_load_as_one_through_a_shared_client(pool, device, running):
    layers = filled(device=device)
    stored, chains = [layer.clone() for layer in layers], [chain("a", 3), chain("b", 2)]
    with Client(pool) as client:
        with Cache([layers[0], (), layers[1]], "m", client) as cache:
            cache.store(chains[0], [0, 1, 2]).wait()
            cache.store(chains[1], [3, 4]).wait()
            for layer in layers:
                layer.zero_()
            with cache.match(chains[0]) as a, cache.match(chains[1]) as b:
                load = cache.load([b, a.last(cache.space, 2)], [9, 8, 7, 6])
            load.wait_layer(1)
            assert torch.equal(layers[0][[9, 8, 7, 6]], stored[0][[3, 4, 1, 2]])
        assert torch.equal(layers[1][[9, 8, 7, 6]], stored[1][[3, 4, 1, 2]])
        eventually(lambda: not client.status().leased_pages)


def test_a_store_whose_cache_has_closed_says_so(pool):
    with Client(pool, timeout=20) as client:
        with Cache(filled(), "m", client) as cache:
            store = cache.store(chain("a", 2), [0, 1], range(1))
        with pytest.raises(BadInput, match="this cache is closed"):
            store.add(range(1, 2))


def test_a_lookup_may_ask_for_another_window(pool):
    keys = chain("a", 6)
    with Cache(filled(), "m", pool, window=1) as cache:
        cache.store(keys[[0, 2, 3, 4]], range(4)).wait()
        assert cache.client.lookup([cache.space], keys).tolist() == [1, 3, 4, 5]
        hit, lengths = cache.client.match_all([cache.space], keys, windows=[3])
        assert lengths.tolist() == [1, 5] and len(hit.offsets[cache.space]) == 3
        with pytest.raises(BadInput, match="2 windows for 1 spaces"):
            cache.client.lookup([cache.space], keys, windows=[1, 1])


@pytest.mark.gpu
def test_trusted_slots_never_make_the_caller_wait_for_the_gpu(pool):
    layers, keys = filled(device="cuda"), chain("a", 4)
    stored, slots = layers[1].clone(), torch.zeros(8, dtype=torch.int32, device="cuda")
    right = torch.arange(3, 11, device="cuda")

    def busy_then_write_slots():
        slots.zero_()
        torch.cuda._sleep(10**9)
        slots.copy_(right)
        return torch.cuda.current_stream().record_event()

    with Cache(layers, "m", pool) as cache:
        for _ in range(2):  # a kernel's first use may wait for the GPU, as it is loaded
            cache.client.flush()
            layers[1].copy_(stored)
            busy = busy_then_write_slots()
            store = cache.store(keys, slots[::2], trusted=True)
            waited = busy.query()
            assert store.wait() == 4
            layers[1].zero_()
            busy = busy_then_write_slots()
            with cache.match(keys) as hit:
                cache.load(hit, slots[1::2], trusted=True).wait_layer(1)
            waited |= busy.query()
            assert torch.equal(layers[1][4:11:2], stored[3:11:2])
    assert not waited
