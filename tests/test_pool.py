"""The pool against a plain model, with restarts at any step."""

import mmap
import tempfile

import numpy as np
import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from kvstore import Error, Space
from kvstore._native import ffi, lib
from kvstore.directory import ARENA, Directory
from kvstore.keys import Keys
from kvstore.pool import files, room, spaces
from kvstore.pool.eviction import POLICIES
from kvstore.pool.index import RECORD
from kvstore.pool.pool import Pool

from .support import chain, content

SMALL, SHARD = Space("m", "rank 0", 64), Space("m", "rank 1", 64)
LARGE, WINDOW = Space("other", "all", 192), Space("other", "window", 64, window=2)
RANKS = np.random.default_rng(0).lognormal(size=(101, lib.KV_AGES)).astype(np.float32)


class Rig:
    """A pool with no daemon, and the part that a client plays."""

    def __init__(self, capacity, max_pages=None, part_bytes=files.PART_BYTES, **policy):
        self.eviction, self.quotas = policy.get("eviction", "lru"), policy.get("quotas")
        self._folder = tempfile.TemporaryDirectory(dir="/dev/shm", prefix="kvstore-test-")
        self.directory = Directory(self._folder.name)
        files.create(self.directory, capacity, max_pages, part_bytes)
        self.arena: mmap.mmap = self.directory.map(ARENA, capacity)
        self.now = 0
        self.restart()

    def restart(self):
        self.pool = Pool(self.directory, self.eviction, self.quotas)

    def tick(self):
        self.now += 1
        return self.now

    def pages(self, space, keys):
        salted = keys ^ np.uint8(sum(space.layout.encode()) % 256)
        return [row.tobytes() for row in content(salted, space.page_bytes)]

    def reserve(self, space, keys, start=0, stop=None):
        """Returns a function that writes the pages and commits, and the keys that got room."""
        write, found = range(start, len(keys) if stop is None else stop), None
        while found is None:
            lease = 1, self.tick()
            found = self.pool.reserve(space, Keys.pack(keys), write, self.now, lease)

        def commit():
            for at, page in zip(
                found.offsets, self.pages(space, keys[found.positions]), strict=True
            ):
                self.arena[at : at + len(page)] = page
            return self.pool.commit(space, Keys.pack(keys), write, self.tick(), lease)

        commit.number = lease[1]
        return commit, keys[found.positions]

    def store(self, space, keys, *part):
        return self.reserve(space, keys, *part)[0]()

    def lease(self, space, keys):
        number = self.tick()
        found = self.pool.match([space], Keys.pack(keys), self.now, (1, number))
        return number, found.offsets[0] if found.length else []

    def holds(self, space, keys, offsets):
        read = [self.arena[at : at + space.page_bytes] for at in offsets]
        return read == self.pages(space, keys[: len(offsets)])

    def has(self, space, keys):
        """Which keys are stored, without touching them."""
        return (self.pool.index.find(self.pool.spaces.number(space), Keys.pack(keys)) >= 0).tolist()

    def close(self):
        self._folder.cleanup()


@pytest.fixture
def rig():
    rigs = []
    yield lambda *args, **options: rigs.append(Rig(*args, **options)) or rigs[-1]
    for each in rigs:
        each.pool.check()
        each.close()


def path_keys(path):
    """A path is a tuple of branches, and each of its prefixes has a key."""
    return np.concatenate([chain(path[: i + 1], 1) for i in range(len(path))])


paths = st.lists(st.integers(0, 2), min_size=1, max_size=7).map(tuple)


class LeafFirstLru(RuleBasedStateMachine):
    """One page size, where the model says exactly which pages are there."""

    CAPACITY = 12

    def __init__(self):
        super().__init__()
        self.rig, self.used, self.hits, self.known = Rig(64 * self.CAPACITY), {}, [], set()

    def teardown(self):
        self.rig.close()

    @initialize(eviction=st.sampled_from(POLICIES))
    def choose(self, eviction):
        """Until it has evidence, the learned policy is the same."""
        self.rig.eviction = eviction
        self.rig.restart()

    def visit(self, path):
        there = [path[:i] for i in range(1, len(path) + 1) if path[:i] in self.used]
        self.used |= dict.fromkeys(there, self.rig.tick())
        return there

    @rule(path=paths)
    def store(self, path):
        self.known.add(path)
        there = self.visit(path)
        pinned = set(there).union(*(held for _, held in self.hits))
        for i in range(len(there) + 1, len(path) + 1):
            leaves = self.used.keys() - {page[:-1] for page in self.used} - pinned
            if len(self.used) == self.CAPACITY:
                if not leaves:
                    break
                del self.used[min(leaves, key=self.used.get)]
            self.used[path[:i]] = 0
            pinned.add(path[:i])
        assert self.rig.store(SMALL, path_keys(path)) == len(self.visit(path))

    @rule(path=paths)
    def match(self, path):
        number, offsets = self.rig.lease(SMALL, path_keys(path))
        there = self.visit(path)
        assert len(offsets) == len(there) and self.rig.holds(SMALL, path_keys(path), offsets)
        if there:
            self.hits.append((number, there))

    @precondition(lambda self: self.hits)
    @rule()
    def use_and_release(self):
        number, there = self.hits.pop(0)
        self.rig.pool.match([SMALL], Keys.pack(path_keys(there[-1])), self.rig.tick())
        self.visit(there[-1])
        self.rig.pool.release(1, number)

    @rule()
    def restart(self):
        self.rig.restart()

    @invariant()
    def agrees(self):
        self.rig.pool.check()
        for path in self.known:
            expected = [path[: i + 1] in self.used for i in range(len(path))]
            assert self.rig.has(SMALL, path_keys(path)) == expected


class Exactness(RuleBasedStateMachine):
    """Shards, sizes, parts, races and flushes. The model says which pages may be there."""

    any_space = st.sampled_from([SMALL, SHARD, LARGE, WINDOW])

    def __init__(self):
        super().__init__()
        self.rig = Rig(
            64 * 24, max_pages=20, part_bytes=64 * 13, eviction="density", quotas={"m": 64 * 15}
        )
        self.committed, self.hits, self.stores, self.known = set(), [], [], set()
        self.train(0)

    def teardown(self):
        self.rig.close()

    @rule(shift=st.integers(0, 100))
    def train(self, shift):
        """Whatever a lesson may conclude: any worth for any kind at any age."""
        history = self.rig.pool.history
        history._worth[:] = RANKS[(np.arange(len(history._worth)) + shift) % len(RANKS)]
        history._states[:], history.native.average = lib.KV_RANKED, RANKS[shift].tolist()

    def stored(self):
        return {
            (space, key.tobytes())
            for space, path in self.known
            for key in path_keys(path)[self.rig.has(space, path_keys(path))]
        }

    @rule(
        space=any_space,
        path=paths,
        start=st.integers(0, 1),
        backwards=st.booleans(),
        now=st.booleans(),
    )
    def reserve(self, space, path, start, backwards, now):
        self.known.add((space, path))
        keys = path_keys(path)[:: -1 if backwards else 1]
        commit, granted = self.rig.reserve(space, keys, start)
        self.stores.append((commit, {(space, key.tobytes()) for key in granted}))
        if now:
            self.commit(-1)

    @precondition(lambda self: self.stores)
    @rule(which=st.sampled_from([0, -1]))
    def commit(self, which):
        commit, pages = self.stores.pop(which)
        commit()
        self.committed |= pages
        assert pages <= self.stored()

    @precondition(lambda self: self.stores)
    @rule()
    def abandon(self):
        if (number := self.stores.pop(0)[0].number) in self.rig.pool.leases.of(1):
            self.rig.pool.release(1, number)

    @rule(space=any_space, path=paths)
    def match(self, space, path):
        number, offsets = self.rig.lease(space, path_keys(path))
        if len(offsets):
            length = self.rig.pool.match([space], Keys.pack(path_keys(path)), self.rig.now).length
            self.hits.append((number, space, path_keys(path)[length - len(offsets) :], offsets))

    @precondition(lambda self: self.hits)
    @rule()
    def release(self):
        self.rig.pool.release(1, self.hits.pop(0)[0])

    @rule(namespace=st.sampled_from([None, "m", "other"]))
    def flush(self, namespace):
        before = self.stored()
        dropped = self.rig.pool.flush(namespace)
        for pages in self.committed, *(pages for _, pages in self.stores):
            pages -= {page for page in pages if namespace in (None, page[0].namespace)}
        assert self.stored() == before & self.committed and dropped == len(before - self.committed)

    @rule()
    def restart(self):
        before = self.stored()
        self.rig.restart()
        assert self.stored() == before

    @invariant()
    def every_hit_is_exact(self):
        self.rig.pool.check()
        assert self.stored() <= self.committed and self.rig.pool.spaces.spare_quota(1) >= 0
        assert all(self.rig.holds(*hit[1:]) for hit in self.hits)


SEEDED = settings(
    max_examples=60, stateful_step_count=60, derandomize=True, database=None, deadline=None
)
TestLeafFirstLru, TestExactness = LeafFirstLru.TestCase, Exactness.TestCase
TestLeafFirstLru.settings = TestExactness.settings = SEEDED


def test_numpy_and_c_agree_on_the_record():
    fields = {name: field.offset for name, field in ffi.typeof("kv_record").fields}
    assert fields == {name: RECORD.fields[name][1] for name in RECORD.names}
    assert RECORD.itemsize == ffi.sizeof("kv_record") == 64


def test_a_head_outlives_tails_that_were_stored_and_found_alone(rig):
    rig, keys = rig(64 * 10), chain("a", 6)
    rig.store(SMALL, keys[:3])
    rig.store(SMALL, chain("b", 4))
    rig.store(SMALL, keys[2:], 1)
    rig.store(SMALL, chain("c", 5))
    assert rig.has(SMALL, keys) == [True] * 5 + [False]


def test_a_split_store_becomes_one_chain_in_any_order(rig):
    rig, keys = rig(64 * 6), chain("a", 6)
    commits = [rig.reserve(SMALL, keys, start, start + 2)[0] for start in (0, 2, 4)]
    assert [commits[i]() for i in (0, 2, 1)] == [2, 2, 2]
    rig.store(SMALL, chain("b", 3))
    assert rig.has(SMALL, keys) == [True] * 3 + [False] * 3


@pytest.mark.parametrize("restart", [False, True])
def test_shards_age_and_leave_together(rig, restart):
    rig, a, b = rig(64 * 12), chain("a", 3), chain("b", 3)
    for keys in a, b:
        for space in SHARD, SMALL:
            rig.store(space, keys)
    rig.pool.match([SMALL], Keys.pack(a), rig.tick())
    if restart:
        rig.restart()
    rig.store(SMALL, chain("c", 3))
    assert rig.has(SHARD, a) == [True] * 3
    assert rig.has(SHARD, b) == rig.has(SMALL, b) == [True, False, False]


def test_window_pages_are_refreshed_only_by_a_hit_that_ends_there(rig):
    rig, keys, window = rig(64 * 8), chain("a", 4), Space("m", "window", 64, window=1)
    for space in SMALL, window:
        rig.store(space, keys)
    rig.pool.match([SMALL, window], Keys.pack(keys), rig.tick())
    rig.store(SMALL, chain("b", 3))
    assert rig.has(window, keys) == [False, False, False, True] and all(rig.has(SMALL, keys))


def test_a_store_larger_than_the_pool_keeps_its_head(rig):
    rig, keys = rig(64 * 4), chain("a", 9)
    assert rig.store(SMALL, keys) == rig.store(SMALL, keys) == 4
    assert rig.has(SMALL, keys) == [True] * 4 + [False] * 5


def test_keys_that_contradict_each_other_can_still_be_evicted(rig):
    rig, keys = rig(64 * 4), chain("a", 3)
    for order in [0, 1, 2], [2, 0], [1, 1, 0]:
        rig.store(SMALL, keys[order])
    assert rig.store(SMALL, chain("b", 4)) == 4


@pytest.mark.parametrize("move_bytes", [room.MOVE_BYTES, 4096])
def test_large_pages_enter_a_checkerboard_of_small_ones_cheaply(rig, monkeypatch, move_bytes):
    monkeypatch.setattr(room, "MOVE_BYTES", move_bytes)
    rig, large = rig(64 * 4096), Space("other", "all", 2048)
    sessions = [chain(i, 64) for i in range(64)]
    for length in range(1, 65):
        for keys in sessions:
            rig.store(SMALL, keys[:length])
    leased = rig.lease(SMALL, sessions[-1][:20])[1]
    assert rig.store(large, chain("large", 16)) == 16
    assert rig.pool.room.evicted_bytes <= 2 * 16 * 2048 and rig.pool.room.moved_bytes
    rig.restart()
    found = [rig.lease(SMALL, keys)[1] for keys in sessions]
    assert all(rig.holds(SMALL, *hit) for hit in zip(sessions, found, strict=True))
    assert sum(map(len, found)) >= 3072 and list(found[-1][:20]) == list(leased)


def test_scattered_leases_do_not_make_a_hopeless_store_empty_the_pool(rig):
    rig, sessions = rig(64 * 1024), [chain(i, 128) for i in range(8)]
    for length in range(1, 129):
        for keys in sessions:
            rig.store(SMALL, keys[:length])
    rig.lease(SMALL, sessions[0])
    assert rig.store(Space("other", "all", 1024), chain("large", 1)) == 0
    assert rig.pool.index.published().sum() > 700


def test_a_damaged_record_is_a_miss_and_a_loop_is_cut(rig):
    rig, keys = rig(64 * 4), chain("a", 4)
    rig.store(SMALL, keys)
    rig.pool.index.records["offset"][3] = 0
    rig.pool.index.records["parent"][0] = 2
    rig.restart()
    assert rig.has(SMALL, keys) == [True, True, True, False]
    assert rig.store(SMALL, chain("b", 4)) == 4


def test_empty_spaces_make_way_for_new_ones(rig, monkeypatch):
    monkeypatch.setattr(spaces, "MAX_SPACES", 2)
    rig, keys = rig(1024), chain("a", 1)
    rig.store(SMALL, keys)
    rig.store(LARGE, keys)
    with pytest.raises(Error, match="pages in 2 spaces"):
        rig.store(SHARD, keys)
    rig.pool.flush("other")
    rig.store(SHARD, keys)
    rig.restart()
    assert [rig.has(space, keys) for space in (SMALL, SHARD, LARGE)] == [[True], [True], [False]]


@pytest.mark.parametrize(
    ("line", "folder", "limit", "stat"),
    [
        ("0::/pod/app", "pod", "memory.max", "anon 100\nfile 900\nshmem 200"),
        ("4:memory:/pod", "memory/pod", "memory.limit_in_bytes", "total_rss 100\ntotal_shmem 200"),
    ],
)
def test_a_cgroup_limits_the_available_memory(tmp_path, line, folder, limit, stat):
    for name, text in (
        ("self/cgroup", line),
        (f"{folder}/{limit}", "5000"),
        (f"{folder}/memory.stat", stat),
    ):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert files.available_memory(tmp_path, tmp_path) == 4700
