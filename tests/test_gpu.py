"""`Cache` on a GPU, with a real daemon. test_kernel.py runs these on a simulated GPU too."""

import sys
import time
import weakref
from contextlib import ExitStack
from functools import partial
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from kvstore import BadInput, Cache, Error
from kvstore._native import ffi
from kvstore.directory import Directory
from kvstore.pool import files
from kvstore.transfer import dma, driver, mover, operations, split

from .support import chain, eventually

pytestmark = pytest.mark.gpu
simulated = pytest.mark.skipif("tests.simulated" not in sys.modules, reason="a GPU may be lucky")
both_slots = pytest.mark.parametrize("trusted", [False, True], ids=["array", "trusted"])

SLOTS, KEYS = 24, chain("a", 16)
WIDTHS = [[512], [], [8], [1024]]  # in values, of each layer's tensors
PAGE, ROOM, WIDEST = 3088, 3136, 2064  # in bytes; the layers load in groups of 1, 1 and 2
LONE, MIXED = [9, 7, 0, 3], [15, 2, 3, 4, 5, 6, 0, 9, 10, 11, 13]


class Engine:
    """A cache, and on the host the bits that it stores: page i in slot i."""

    def __init__(self, pool, overflowing=(), widths=WIDTHS, **options):
        random = torch.Generator().manual_seed(0)
        self.bits = [
            [torch.randn(SLOTS, n, generator=random).bfloat16().view(torch.int16) for n in layer]
            for layer in widths
        ]
        self.bits[-1][0][list(overflowing), 0] = 0x7F80  # an infinity
        self.source = [[each.to("cuda") for each in layer] for layer in self.bits]
        self.layers = [[torch.zeros_like(each) for each in layer] for layer in self.source]
        views = [[each.view(torch.bfloat16) for each in layer] for layer in self.layers]
        self.cache = Cache(views, "m", pool, timeout=20, **options)
        self.every, self._random = range(len(widths)), np.random.default_rng(0)

    def compute(self, layers):
        torch.cuda._sleep(10**7)
        for i in layers:
            for tensor, source in zip(self.layers[i], self.source[i], strict=True):
                tensor.copy_(source)

    def store(self, keys=KEYS, layers=None, trusted=False):
        self.compute(layers or self.every)
        slots = given(np.arange(len(keys)), trusted)
        return self.cache.store(keys, slots, layers, trusted=trusted)

    def start(self, pages, layers=None, trusted=False, sleep=10**7):
        """Wipe the slots, and load some pages. Returns the load and its slots."""
        slots = self._random.permutation(SLOTS)[: len(pages)]
        with self.cache.match(KEYS) as hit:
            torch.cuda._sleep(sleep)
            for tensor in (each for layer in self.layers for each in layer):
                tensor.fill_(-1)
            hits = [hit[page : page + 1] for page in pages]
            return self.cache.load(hits, given(slots, trusted), layers, trusted=trusted), slots

    def exact(self, load, slots, pages, layers=None):
        """Whether each layer is right once it is waited for, and all else is untouched."""
        layers, right = layers or self.every, []
        for i in [*layers, *(i for i in self.every if i not in layers)]:
            if i in layers:
                load.wait_layer(i)
            else:
                load.wait()
            for tensor, bits in zip(self.layers[i], self.bits[i], strict=True):
                want = torch.full_like(bits, -1)
                want[slots] = bits[list(pages)] if i in layers else -1
                right.append(torch.equal(tensor.cpu(), want))
        load.wait()
        return all(right)

    def loads(self, pages, layers=None, trusted=False):
        return self.exact(*self.start(pages, layers, trusted), pages, layers)


def given(slots, trusted):
    """Trusted slots are strided int32, are written late, and are freed once the call returns."""
    if not trusted:
        return slots
    pinned = torch.empty((len(slots), 2), dtype=torch.int32, pin_memory=True)
    pinned.numpy()[:] = slots[:, None]
    return pinned.to("cuda", non_blocking=True)[:, 0]


@pytest.fixture
def engine(monkeypatch):
    """Makes engines, with limits in proportion to their small pages."""
    monkeypatch.setattr(mover, "GROUP_BYTES", 1)
    monkeypatch.setattr(dma, "COPY_BYTES", 3 * WIDEST)
    monkeypatch.setattr(dma, "STAGING_BYTES", 2 * 4 * WIDEST)
    monkeypatch.setattr(dma.Staging, "_taken", weakref.WeakValueDictionary())
    with ExitStack() as caches:

        def make(*args, **options):
            caches.enter_context((made := Engine(*args, **options)).cache)
            return made

        yield make


@pytest.fixture(scope="class")
def fresh(class_node):
    """A pool in which pages that are stored together lie together."""
    return class_node.start().path


@pytest.fixture
def runtime(monkeypatch):
    """Sees the calls that submit.c makes. `instead` may answer one in the runtime's place."""
    real, spy = driver.runtime(), SimpleNamespace(rows=[], instead=lambda *call: None)

    def through(name, kind):
        def call(*args):
            if name == "Memcpy2DAsync":
                spy.rows.append(args[5])
            answer = spy.instead(name, *args)
            return getattr(real, name)(*args) if answer is None else answer

        return ffi.callback(kind, call)

    spy.calls = {name: through(name, field.type) for name, field in ffi.typeof(real).item.fields}
    seen = ffi.new("kv_runtime *", spy.calls)
    monkeypatch.setattr(driver, "runtime", lambda: seen)
    return spy


@both_slots
def test_a_store_in_slices_and_loads_of_layer_ranges(engine, pool, monkeypatch, trusted):
    monkeypatch.setattr(operations, "SLICE_BYTES", 6 * PAGE)
    e = engine(pool)
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda.synchronize()
        assert e.store(trusted=trusted).wait() == 16
        for layers in None, range(1, 2), range(1, 4):
            assert e.loads(MIXED, layers, trusted)


@pytest.mark.parametrize("by_dma", [False, True], ids=["kernel", "dma"])
def test_a_short_load_takes_another_lane_unless_it_shares_slots(engine, pool, by_dma):
    e = engine(pool, widths=[[1024]], dma=by_dma)
    e.store().wait()
    with e.cache.match(KEYS) as hit:
        torch.cuda._sleep(10**9)
        e.cache.load(hit, range(16)[::-1])
        e.cache.load(hit[:1], [16])
        e.cache.load(hit[1:2], [0])
        assert [lane.longest() for lane in e.cache._copier.lanes] == [16, 1, 0]
        e.cache.store(chain("b", 2), [0, 16]).wait()
    e.cache.load(e.cache.match(chain("b", 2)), [17, 18]).wait()
    assert torch.equal(e.layers[0][0].cpu()[:19], e.bits[0][0][[1, *range(14, -1, -1), 0, 1, 0]])


class TestDma:
    @pytest.fixture
    def e(self, engine, runtime, fresh):
        made = engine(fresh, dma=True)
        assert made.store().wait() == 16
        return made

    @pytest.mark.parametrize(
        ("pages", "layers", "trusted", "rows"),
        [
            (range(16), None, False, [8, 8, 4, 4, 4, 4]),  # in rounds that fill half of staging
            (LONE, None, False, []),
            (MIXED, None, True, [5, 3, 4, 1, 3]),
            (MIXED, range(1, 2), False, []),
            (MIXED, range(1, 4), False, [5, 4, 1]),  # narrower groups need longer runs
        ],
        ids=["one run", "lone pages", "both", "no bytes", "some layers"],
    )
    def test_runs_go_by_the_copy_engine(self, e, runtime, pages, layers, trusted, rows):
        assert e.loads(pages, layers, trusted)
        assert runtime.rows == rows

    def test_a_cache_that_finds_staging_taken_goes_by_the_kernel(self, e, engine, runtime, fresh):
        other = engine(fresh, dma=True)
        first, second = e.start(range(4), sleep=10**9), other.start(range(4, 8))
        assert other.exact(*second, range(4, 8)) and e.exact(*first, range(4))
        assert runtime.rows == [4, 4]
        assert other.loads(range(3)) and runtime.rows == [4, 4, 3, 3]

    @pytest.mark.parametrize(
        ("name", "nth"), [("EventCreateWithFlags", 3), ("Memcpy2DAsync", 3), ("EventRecord", 2)]
    )
    def test_a_failing_call_fails_the_load_once_nothing_moves(self, e, engine, runtime, name, nth):
        seen = []
        runtime.instead = lambda n, *_: (
            seen.append(n) or (n == name and seen.count(n) == nth) or None
        )
        load, _ = e.start(range(8))
        for wait in load.wait, lambda: load.wait_layer(3):
            with pytest.raises(Error, match=r"a load failed on the GPU: invalid argument \(1\)"):
                wait()
        assert seen.count("StreamSynchronize") == 2
        eventually(lambda: not e.cache.client.status().leased_pages)
        assert not dma.Staging.of(e.layers[0][0].device)._users

    def test_a_dropped_cache_ends_its_load(self, engine, fresh):
        e = Engine(fresh, dma=True)
        e.store().wait()
        started = e.start(MIXED, sleep=10**9)
        del e.cache
        assert e.exact(*started, MIXED)

    @simulated
    @pytest.mark.parametrize("missing", ["ready", "filled", "emptied", "layer"])
    def test_the_simulation_catches_a_missing_wait(self, e, runtime, missing):
        def instead(name, *args):
            if name == "SetDevice":
                events.clear()
            if name == "EventCreateWithFlags":
                events.append(args[0])
            if name == "EventSynchronize":
                time.sleep(0.05)  # or the whole load may run before the caller looks
            if name == "StreamWaitEvent":
                kinds = ["layer"] * (len(events) - 4) + ["filled"] * 2 + ["emptied"] * 2
                kind = {at[0]: k for at, k in zip(events, kinds, strict=True)}.get(args[1], "ready")
                return 0 if kind == missing else None

        events, runtime.instead = [], instead
        assert not all(e.loads(range(12), range(3, 4)) for _ in range(40))
        torch.cuda.synchronize()  # copies that nothing waited for


@simulated
def test_the_simulation_catches_a_lane_that_does_not_follow_the_caller(engine, pool):
    e = engine(pool, widths=[[8]])
    e.store().wait()
    e.cache._copier.mover._lanes[0].wait_event = id
    assert not all(e.loads(LONE) for _ in range(40))


def test_no_copy_spans_two_parts_of_the_arena(engine, runtime, node):
    files.create(Directory.make(node.path), 4 * 2**14, None, part_bytes=2**14)
    e = engine(node.start(4 * 2**14).path, widths=[[2048]], dma=True)
    assert e.store().wait() == 16
    assert (np.diff(e.cache.match(KEYS).offsets[e.cache.space]) == 4096).all()
    assert e.loads(range(1, 9)) and runtime.rows == [2, 1, 1, 2, 1]
    if "tests.simulated" in sys.modules:  # which does refuse one
        e.cache._copier.mover._arena.part_bytes = 2**16
        with pytest.raises(Error, match="invalid argument"):
            e.start(range(3, 5))[0].wait()


@pytest.mark.parametrize("by_dma", [False, True], ids=["kernel", "dma"])
def test_pages_that_overflow_are_raw_before_the_store_is_done(engine, runtime, node, by_dma):
    raw = [1, 4, 5, 6]
    e = engine(node.start().path, raw, pack=True, dma=by_dma)
    store, space = e.store(trusted=by_dma), e.cache.space
    assert (store.wait(), store.copied, e.cache.lookup(KEYS)) == (16, 16, 16)
    assert space.packed_bytes == 832 + 16 + 1600 and store.bytes == 16 * 2448 + 4 * PAGE
    (status,) = node.status().spaces
    assert (status.page_bytes, status.pages, status.used_bytes) == (PAGE, 16, 12 * 2496 + 4 * ROOM)
    load, slots = e.start(pages := [0, 4, 5, 6, 9, 8, 1], trusted=by_dma)
    assert e.exact(load, slots, pages) and load.bytes == 3 * 2448 + 4 * PAGE
    assert runtime.rows == [3, 3] * by_dma


def test_a_packed_store_by_layers_remembers_what_overflowed(engine, pool, monkeypatch):
    monkeypatch.setattr(operations, "SLICE_BYTES", 2 * 1024)
    e = engine(pool, [2], [[512], [512]], pack=True)
    store = e.store(KEYS[:3], range(1, 2))
    e.compute([0])
    store.add(range(1))
    assert store.wait() == 3 and store.bytes == 3 * 2 * 832 + 2048
    assert e.loads([2, 0, 1])


@pytest.mark.parametrize("overflowing", [[0], [0, 1]], ids=["one overflows", "all overflow"])
def test_a_flush_fails_the_raw_pass_too(engine, pool, running, overflowing):
    e = engine(pool, overflowing, [[8], [512]], pack=True)
    store = e.store(KEYS[:2], range(1))
    eventually(lambda: running.status().leased_pages == 2)
    e.cache.client.flush()
    e.compute([1])
    store.add(range(1, 2))
    assert store.wait() == running.status().pages == 0
    eventually(lambda: not running.status().leased_pages)


def test_a_cache_rests_from_packing_what_always_overflows(engine, pool, monkeypatch):
    monkeypatch.setattr(operations, "PATIENCE", 4)
    monkeypatch.setattr(operations, "REST", 2)
    e = engine(pool, range(SLOTS), [[512]], pack=True)
    stores = [e.store(chain(i, 6)) for i in range(3)]
    assert [store.wait() for store in stores] == [6] * 3
    assert [store.bytes // 6 for store in stores] == [832 + 1024, 1024, 832 + 1024]


def test_only_caches_with_the_same_packed_pages_share_a_space(pool):
    def space(device, pack, start=0, dtype=torch.bfloat16):
        layers = [
            torch.zeros(4, 1024, dtype=dtype, device=device)[:, i:][:, :512] for i in (0, start)
        ]
        with Cache(layers, "m", pool, pack=pack) as cache:
            return cache.space

    raw, packed = space("cuda", False), space("cuda", True)
    assert raw != packed and packed == space("cuda", True, start=8)
    assert raw == space("cpu", True) == space("cuda", True, start=1)
    assert not space("cuda", True, dtype=torch.float16).packed_bytes


class Echo(split.Exchange):
    """The first of two ranks, to which the second sends its own share back."""

    def __init__(self):
        self.rank, self.ranks, self.least_bytes, self.mark = 0, 2, 0, None
        self.memory = torch.empty(2 * 3 * WIDEST, dtype=torch.uint8, device="cuda")

    def agree(self, digest):
        return digest >= 0

    def gather(self, size):
        self.memory[size : 2 * size].copy_(self.memory[:size])


ECHOED = [15, 2, 3, 15, 2, 3, 0, 9, 10, 0, 9]  # MIXED, in rounds of 6 and 5


@both_slots
def test_shuttles_carry_shares_whichever_stream_waits(engine, pool, trusted):
    e = engine(pool, exchange=Echo(), dma=trusted)
    e.store().wait()
    for _ in range(4):
        load, slots = e.start(MIXED, trusted=trusted)
        for layer in 0, 3:
            with torch.cuda.stream(torch.cuda.Stream()):
                load.wait_layer(layer)
        assert e.exact(load, slots, ECHOED) and load.bytes == 6 * PAGE


def test_a_split_load_keeps_its_slots_and_outlasts_its_cache(engine, pool):
    e = engine(pool, exchange=Echo())
    e.store().wait()
    load, slots = e.start(MIXED)
    eventually(load.landed)
    for call in partial(e.cache.store, KEYS[:1]), partial(e.cache.load, e.cache.match(KEYS[:1])):
        with pytest.raises(BadInput, match=f"slot {slots[4]} is in a split load"):
            call(slots[4:5])
    e.cache.close()
    assert not load.done() and e.exact(load, slots, ECHOED) and load.done()


@pytest.mark.parametrize("exchanged", [False, True], ids=["whole", "split"])
def test_trusted_slots_from_another_stream_may_be_freed_at_once(engine, pool, exchanged):
    e, side = engine(pool, widths=[[1024]], exchange=Echo()), torch.cuda.Stream()
    e.store().wait()
    for slots in np.arange(12).reshape(6, 2):
        e.layers[0][0].fill_(-1)
        tensor = given(slots, trusted=True)
        side.wait_event(torch.cuda.current_stream().record_event())
        with e.cache.match(KEYS[:1]) as hit, torch.cuda.stream(side):
            torch.cuda._sleep(10**7)
            load = e.cache.load([hit, hit], tensor, trusted=True, split=exchanged)
        del tensor
        given(slots + 1, trusted=True)  # in the same memory, if that is free
        assert e.exact(load, slots, [0, 0])
