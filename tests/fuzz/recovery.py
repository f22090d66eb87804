"""A pool with damaged files is refused, or opens and gives no wrong page and no leased room."""

import atheris

from kvstore import Error, directory
from kvstore.pool.pool import Pool

from .pools import SPACES, Sample, check_nothing_leaks, keys

SEEDS = [bytes(range(start, 256, 7)) for start in range(7)]
LEASES = [directory.lease_name(1, number) for number in (1, 2, 3)]
NAMES = [directory.RECORDS] * 12 + [*LEASES, directory.SPACES, directory.HEADER]


def damage(folder, data):
    """Returns the names of the files that it cut short or overwrote in places."""
    source, names = atheris.FuzzedDataProvider(data), set()
    while source.remaining_bytes():
        names.add(name := source.PickValueInList(NAMES))
        with (folder / name).open("r+b") as file:
            file.seek(source.ConsumeIntInRange(0, max(file.seek(0, 2) - 1, 0)))
            if count := source.ConsumeIntInRange(0, 16):
                file.write(source.ConsumeBytes(count))
            else:
                file.truncate()
    return names


def target(folder):
    sample = Sample(folder)

    def verify_all(pool):
        for space in SPACES:
            found = pool.probe(space, keys(range(128)), (3, 1))
            sample.verify(space, {number: at for number, at in enumerate(found) if at >= 0})
            if pool.leases.of(3):
                pool.release(3, 1)

    def test(data):
        sample.reset()
        damaged = damage(sample.directory.path, data)
        try:
            pool = Pool(sample.directory)
        except Error:
            assert not damaged.issubset(LEASES)
            return
        if damaged & {directory.HEADER, directory.SPACES}:
            return  # still valid, so it describes some other pool
        pool.check()
        verify_all(pool)
        for space in reversed(SPACES):
            sample.store(pool, space, range(64, 128))
        pool = Pool(sample.directory)
        pool.commit(SPACES[0], keys(range(9)), range(9), 2, (1, 3))
        verify_all(pool)
        for number, held in sample.leases.items():
            if LEASES[number - 1] not in damaged:
                sample.verify(*held)
        check_nothing_leaks(pool)

    return test
