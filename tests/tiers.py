"""For the tests of both lower tiers: a tier on its own, and an engine on a real daemon."""

import mmap
import shutil
from collections import Counter

import numpy as np
import psutil
from xxhash import xxh3_64_intdigest

from kvstore import Cache
from kvstore.keys import Keys
from kvstore.protocol import Write
from kvstore.space import PACKED, RAW, Space

from .support import chain, content, eventually

SPACE = Space("model", "layout", 4096, packed_bytes=2100)


class Rig:
    """Every get checks the pages' bytes, and that nothing around them was written."""

    def __init__(self, arena=None, start=0, room=2**25):
        self.arena = np.frombuffer(mmap.mmap(-1, room), np.uint8) if arena is None else arena
        self.start, self.room, self.scattered, self.tier = start, room, False, None

    def close(self):
        if self.tier:
            self.tier.close()
        self.tier = None

    def place(self, keys, space, encoding):
        """Offsets for pages, and their bytes."""
        room, rows = space.room_as(encoding), np.frombuffer(keys.data, np.uint64).reshape(-1, 4)
        salt = np.uint64(xxh3_64_intdigest(repr((space, encoding)).encode()))
        words = rows.sum(1)[:, None] + salt + np.arange(room // 8, dtype=np.uint64)
        offsets = np.arange(len(keys)) * room
        if self.scattered:
            offsets = (offsets + 64 * np.arange(1, len(keys) + 1))[::-1].copy()
        return offsets + self.start, words.view(np.uint8)

    def rooms(self, room):
        return np.lib.stride_tricks.sliding_window_view(self.arena, room, writeable=True)

    def put(self, keys, space=SPACE, encoding=RAW):
        offsets, pages = self.place(keys := Keys.pack(keys), space, encoding)
        self.rooms(pages.shape[1])[offsets] = pages
        self.tier.put(space, encoding, keys, offsets)

    def find(self, keys, space=SPACE):
        return self.tier.find(space, Keys.pack(keys)).tolist()

    def get(self, keys, space=SPACE, encoding=RAW):
        offsets, pages = self.place(keys := Keys.pack(keys), space, encoding)
        rooms = self.rooms(pages.shape[1])
        around = self.arena[self.start : offsets.max(initial=0) + pages.shape[1] + 8192]
        around[:] = 0xEE
        whole = self.tier.get(space, encoding, keys, offsets)
        assert np.array_equal(rooms[offsets[whole]], pages[whole])
        rooms[offsets] = 0xEE
        assert (around == 0xEE).all()
        return whole.tolist()

    def check_names(self):
        self.put([b"raw"])
        self.put([b"packed"], encoding=PACKED)
        keys = [b"raw", b"packed", b"raw\0"]
        assert self.find(keys) == [RAW, PACKED, -1]
        assert self.get(keys) == [True, False, False]
        assert self.get(keys, encoding=PACKED) == [False, True, False]
        fields = {name: getattr(SPACE, name) for name in SPACE.__struct_fields__}
        for name, value in fields.items():
            other = Space(**fields | {name: value + ("2" if isinstance(value, str) else 1)})
            assert self.find(keys, other) == [-1] * 3 and not any(self.get(keys, other))
        assert not self.tier.counts["damaged_pages"]


class Engine:
    """A `Cache` whose loads are checked."""

    def __init__(self, pool, namespace="model", page_bytes=4096, slots=512, **options):
        self.rows = np.zeros((slots, page_bytes), np.uint8)
        self.cache = Cache([self.rows], namespace, pool, timeout=20, **options)
        self.client, self.space = self.cache.client, self.cache.space

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cache.close()

    def store(self, keys):
        self.rows[: len(keys)] = content(keys, self.rows.shape[1])
        self.cache.store(keys, range(len(keys))).wait()

    def load(self, keys, wait=30):
        """How many pages it got, and which of them tiers brought."""
        self.rows[:] = 0
        with self.cache.match(keys, wait=wait) as hit:
            self.cache.load(hit, range(len(hit))).wait()
        assert np.array_equal(self.rows[: len(hit)], content(keys[: len(hit)], self.rows.shape[1]))
        return len(hit), hit.tiers

    def push_out(self):
        """Hold all of the pool for a moment, so that every page is evicted."""
        pages = self.client.status().capacity_bytes // self.space.room
        write = Write(self.space, Keys.pack(chain("ballast", pages)), 0, pages)

        def evicted():
            if room := self.client.reserve(write).lease:
                room.release()
            return not self.client.status().pages

        eventually(evicted)

    def counts(self, tier=0):
        return Counter(self.client.status().tiers[tier].counts)

    def written(self, pages, tier=0):
        """Wait until the tier's process has written this many pages in all."""
        eventually(lambda: self.counts(tier)["put_bytes"] >= pages * self.space.room, 30)


def start(node, *options, size="1MiB"):
    """A daemon, once its tiers serve."""
    node.start(size, *options)
    eventually(lambda: all(tier.up for tier in node.status().tiers), 60)
    return node


def destroy(node):
    """As a reboot would."""
    workers = psutil.Process(node.daemon.pid).children()
    node.kill()
    eventually(lambda: all(map(ended, workers)))
    shutil.rmtree(node.path)


def ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True
