"""A tiny pool for the fuzzers, which starts each input in the same state."""

import numpy as np

from kvstore import Space
from kvstore.directory import ARENA, Directory
from kvstore.keys import Keys
from kvstore.pool import files
from kvstore.pool.pool import Pool

CAPACITY, PAGES, PART_BYTES = 4096, 40, 2048
SPACES = [
    Space("m", "rank 0", 64),
    Space("m", "rank 1", 64),
    Space("m", "window", 100, page_size=2, window=2),
    Space("other", "all", 320, packed_bytes=192),
]


def keys(numbers):
    return Keys.pack([bytes([number]) for number in numbers])


def page(space, number):
    return bytes([SPACES.index(space) + 1, number]) * (space.page_bytes // 2)


class Sample:
    """It has shards, chains, a hit, a hit that was flushed, and a reservation: see `leases`."""

    def __init__(self, folder):
        self.directory = Directory.make(folder / "pool")
        files.create(self.directory, CAPACITY, PAGES, PART_BYTES)
        self.arena = self.directory.map(ARENA, CAPACITY)
        pool, self.leases = Pool(self.directory), {}
        for space, count in zip(SPACES, (6, 6, 4, 2), strict=True):
            self.store(pool, space, range(count))
        for number, (space, count) in enumerate([(SPACES[0], 4), (SPACES[3], 2)], 1):
            offsets = pool.match([space], keys(range(count)), 1, (1, number)).offsets[0]
            self.leases[number] = space, dict(enumerate(offsets))
        pool.flush("other")
        self.leases[3] = SPACES[0], self.write(pool, SPACES[0], range(9), (1, 3))
        self._files = {path: path.read_bytes() for path in self.directory.path.iterdir()}

    def write(self, pool, space, numbers, lease):
        """Reserve and fill pages. Returns each one's offset."""
        room = pool.reserve(space, keys(numbers), range(len(numbers)), 1, lease)
        places = dict(zip(np.array(numbers)[room.positions], room.offsets, strict=True))
        for number, at in places.items():
            self.arena[at : at + space.page_bytes] = page(space, number)
        return places

    def store(self, pool, space, numbers):
        self.write(pool, space, numbers, (2, 1))
        pool.commit(space, keys(numbers), range(len(numbers)), 1, (2, 1))

    def verify(self, space, places):
        for number, at in places.items():
            assert self.arena[at : at + space.page_bytes] == page(space, number), "a wrong page"

    def reset(self):
        for path in set(self.directory.path.iterdir()) - self._files.keys():
            path.unlink()
        for path, data in self._files.items():
            path.write_bytes(data)


def check_nothing_leaks(pool):
    pool.check()
    for client, held in list(pool.leases.by_client.items()):
        for number in list(held):
            pool.release(client, number)
    pool.flush()
    pool.check()
    assert pool.room.holes.bytes == CAPACITY and not pool.directory.leases()
