"""The disk tier on its own. A test's pages are a function of their keys, so any get is checked."""

import os
import shutil
import subprocess
import sys
import threading
from itertools import count

import numpy as np
import pytest
from xxhash import xxh3_64_hexdigest

from kvstore import BadInput, Error
from kvstore.keys import Keys
from kvstore.space import PACKED, RAW, Space
from kvstore.tiers import disk_files
from kvstore.tiers.disk import Disk

from .support import ROOT, chain
from .tiers import SPACE, Rig

MIB = 2**20


class OnDisk(Rig):
    def __init__(self, folder):
        super().__init__()
        self.folder = folder

    def open(self, size=16 * MIB):
        self.close()
        self.tier = Disk(self.arena, self.folder, size)
        return self

    def files(self, kind=""):
        return sorted(self.folder.glob(f"*{kind}"))

    def taken(self):
        return sum(path.stat().st_blocks * 512 for path in (self.folder, *self.files()))


@pytest.fixture
def rig(tmp_path):
    rig = OnDisk(tmp_path / "disk").open()
    yield rig
    rig.close()


@pytest.fixture
def unsynced(monkeypatch):
    """For tests that fill many segments, and do not need them to last."""
    monkeypatch.setattr(os, "fsync", lambda fd: None)


def flip(path, at):
    data = bytearray(path.read_bytes())
    data[at] ^= 4
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("page_bytes", "pages"), [(1, 5), (64, 5000), (1000, 300), (8192, 700), (5 * MIB + 64, 2)]
)
@pytest.mark.parametrize("scattered", [False, True])
def test_pages_come_back_after_a_restart(rig, page_bytes, pages, scattered):
    space, keys = Space("m", "l", page_bytes), chain("a", pages + 1)
    rig.scattered = scattered
    rig.put(keys[:-1], space)
    rig.open()
    assert rig.find(keys, space) == [RAW] * pages + [-1]
    assert rig.get(keys[::-1], space) == [False] + [True] * pages
    assert rig.get(keys[:-1:2], space) == [True] * len(keys[:-1:2])
    assert rig.get(keys[:0], space) == rig.find(keys[:0], space) == []
    assert not rig.tier.counts["damaged_pages"]


def test_a_page_is_named_by_its_whole_key_space_and_encoding(rig):
    rig.check_names()


def test_no_page_is_written_twice(rig):
    keys = chain("a", 8)
    rig.put(keys[[0, 1, 1, 2, 3]])
    rig.open().put(keys)
    rig.put(keys, encoding=PACKED)
    assert sum(path.stat().st_size for path in rig.files("pages")) == 8 * SPACE.room
    assert all(rig.get(keys))


def test_reads_and_writes_are_direct(rig, monkeypatch):
    seen = []

    def watching(call):
        def watched(fd, pieces, at):
            if os.readlink(f"/proc/self/fd/{fd}").endswith("pages"):  # noqa: PTH115
                flags = disk_files.fcntl.fcntl(fd, disk_files.fcntl.F_GETFL)
                seen.append((bool(flags & os.O_DIRECT), sum(map(len, pieces))))
            return call(fd, pieces, at)

        return watched

    rig.open(512 * MIB)
    for name in "preadv", "pwritev":
        monkeypatch.setattr(os, name, watching(getattr(os, name)))
    rig.put(keys := chain("a", 2048))
    assert all(rig.get(keys))
    assert seen == [(True, 4 * MIB)] * 4


@pytest.mark.parametrize("page_bytes", [64, 4096, 100_000, 2 * MIB])
def test_it_stays_within_its_size(rig, unsynced, page_bytes):
    space, pages = Space("m", "l", page_bytes), max(100_000 // page_bytes, 1)
    rig.open(MIB)
    for i in range(25):
        rig.put(chain(i, pages), space)
        assert rig.taken() <= MIB
    assert not any(rig.get(chain(0, pages), space))
    assert all(rig.get(chain(24, pages), space)) == (page_bytes < MIB)
    assert rig.taken() > 0.7 * MIB or page_bytes > MIB
    assert not rig.tier.counts["damaged_pages"]


def test_a_chain_in_use_keeps_its_head_across_restarts(rig, unsynced):
    keys = chain("session", 80)
    for turn in range(1, 11):
        rig.open(MIB).put(keys[: 8 * turn])
        rig.open(MIB).put(chain(turn, 48))
    assert all(rig.get(keys))
    assert not any(rig.get(chain(1, 48)))


def test_a_chain_leaves_tail_first(rig, unsynced):
    keys = chain("long", 400)
    rig.open(MIB).put(keys)
    rig.put(chain("next", 64))
    held = rig.get(keys)
    assert 100 < sum(held) < 200
    assert held == sorted(held, reverse=True)


def test_a_new_size_loses_nothing_that_fits(rig):
    old, new = chain("old", 300), chain("new", 400)
    rig.open(1024 * MIB).put(old)
    rig.open(1024 * MIB).put(new)
    for size in 2048 * MIB, 3 * MIB:
        assert all(rig.open(size).get(old) + rig.get(new))
    held = rig.open(MIB).get(new)
    assert held == [True] * 249 + [False] * 151
    assert rig.taken() <= MIB
    assert not any(rig.get(old)) and not rig.tier.counts["damaged_pages"]


def test_a_flush_lasts(rig):
    keys, other = chain("a", 4), SPACE.renamed("other")
    rig.put(keys[:2])
    rig.put(keys, other)
    rig.tier.flush(SPACE.namespace)
    rig.put(keys[2:])
    for _ in range(2):
        assert rig.find(keys) == [-1, -1, RAW, RAW]
        assert rig.get(keys) == [False, False, True, True]
        assert all(rig.get(keys, other))
        rig.open()
    rig.put(keys)
    assert all(rig.get(keys))
    rig.tier.flush(None)
    assert [path.name for path in rig.files()] == ["kvstore.disk"]
    assert not any(rig.open().get(keys) + rig.get(keys, other))


def test_a_flush_that_cannot_be_written_removes_the_pages(rig, monkeypatch):
    rig.put(keys := chain("a", 4))
    rig.put(chain("b", 4), SPACE.renamed("other"))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", lambda *args: 0)
        rig.tier.flush(SPACE.namespace)
    assert not any(rig.open().get(keys))


def test_no_flipped_bit_gives_a_wrong_or_flushed_page(rig, unsynced):
    keys = chain("a", 2)
    rig.put(keys[:1])
    rig.put(keys, SPACE.renamed("other"))  # which keeps the segment
    rig.tier.flush(SPACE.namespace)
    rig.put(keys[1:])
    files = {path: path.read_bytes() for path in rig.files()}
    for path, data in files.items():
        for at in range(0, len(data), 3 if path.suffix == ".keys" else len(data) // 16):
            for each, whole in files.items():
                each.write_bytes(whole)
            flip(path, at)
            assert not rig.open().get(keys)[0]


@pytest.mark.parametrize("restart", [False, True])
@pytest.mark.parametrize("harm", ["flip", "cut", "swap", "unreadable"])
def test_a_damaged_page_is_a_counted_miss_and_can_be_put_again(rig, harm, restart):
    rig.put(keys := chain("a", 6))
    [path], room = rig.files("pages"), SPACE.room
    data = path.read_bytes()
    if harm == "flip":
        flip(path, 5 * room - 1)
        flip(path, 5 * room)
    elif harm == "cut":
        os.truncate(path, 5 * room - 1)
    elif harm == "swap":
        path.write_bytes(data[: 4 * room] + data[5 * room :] + data[4 * room : 5 * room])
    if restart:
        rig.open()
    if harm == "unreadable":
        path.unlink()
    kept = 0 if harm == "unreadable" else 4
    assert rig.get(keys) == [True] * kept + [False] * (6 - kept)
    assert rig.find(keys)[kept:] == [-1] * (6 - kept)
    assert rig.tier.counts["damaged_pages"] == 6 - kept
    rig.put(keys)
    assert all(rig.get(keys)) and all(rig.open().get(keys))


@pytest.mark.parametrize("code", [5, 28, 30], ids=["failing", "full", "read-only"])
def test_a_disk_that_takes_no_writes_costs_only_hits(rig, monkeypatch, code):
    def refuse(*args):
        raise OSError(code, os.strerror(code))

    rig.put(old := chain("old", 4))
    with monkeypatch.context() as patch:
        patch.setattr(os, "pwritev", refuse)
        for i in range(5):
            rig.put(np.concatenate((old, chain(i, 4))))
    assert rig.tier.counts["write_errors"] >= 5
    assert all(rig.get(old)) and not any(rig.get(chain(4, 4)))
    assert len(rig.files()) == 3
    rig.put(chain(4, 4))
    assert all(rig.open().get(old) + rig.get(chain(4, 4)))


def test_on_a_full_disk_old_pages_make_way(rig, monkeypatch, unsynced):
    pwritev = os.pwritev

    def small_disk(fd, pieces, at):
        return pwritev(fd, pieces, at) if rig.taken() + sum(map(len, pieces)) < MIB else 0

    monkeypatch.setattr(os, "pwritev", small_disk)
    for i in range(30):
        rig.put(chain(i, 16))
        assert all(rig.get(chain(i, 16)))
    assert not any(rig.get(chain(0, 16)))


class Power:
    """Notes, at each sync, what a power cut could leave of the folder."""

    def __init__(self, rig, monkeypatch):
        self.rig, self.synced, self.named, self.moments = rig, {}, {}, []
        self.held, self.promised = {}, {}  # descriptors keep inode numbers from being used again
        monkeypatch.setattr(os, "fsync", self.sync)

    def names(self):
        names = {path.name: path.stat().st_ino for path in self.rig.files()}
        for name, inode in names.items():
            if inode not in self.held:
                self.held[inode] = os.open(self.rig.folder / name, os.O_RDONLY)
        return names

    def note(self):
        names = self.names()
        inodes = {*names.values(), *self.named.values()}
        written = {inode: os.pread(self.held[inode], MIB, 0) for inode in inodes}
        self.moments.append((names, self.named, written, dict(self.synced), dict(self.promised)))

    def sync(self, fd):
        self.note()
        if (inode := os.fstat(fd).st_ino) == self.rig.folder.stat().st_ino:
            self.named = self.names()
        else:
            self.synced[inode] = os.pread(self.held[inode], MIB, 0)

    @staticmethod
    def cut(folder, random, names, named, written, synced):
        """Each name, length and sector that was not synced is new, old or junk."""
        folder.mkdir(0o700)
        for name in sorted({*names, *named}):
            if (inode := (names, named)[random.integers(2)].get(name)) is None:
                continue
            safe, data = synced.get(inode, b""), bytearray(written[inode])
            if random.random() < 0.3:
                del data[random.integers(len(safe), len(data) + 1) :]
            for at in range(len(safe), len(data), 512):
                if random.random() < (0.03 if name.endswith("pages") else 0.3):
                    size = len(data[at : at + 512])
                    data[at : at + size] = (bytes, random.bytes)[random.integers(2)](size)
            (folder / name).write_bytes(data)


def test_a_power_cut_at_any_point(rig, monkeypatch, tmp_path):
    power, other = Power(rig, monkeypatch), SPACE.renamed("other")
    rig.open(MIB)
    for i in range(1, 9):
        rig.put(chain(i, 6), SPACE)
        rig.put(chain(i, 6), other)
        power.note()
        if i == 3:
            rig.tier.flush(other.namespace)
            power.promised["flushed"] = i
        if i in (2, 6):
            rig.open(MIB)
            power.promised["kept"] = i
    monkeypatch.setattr(os, "fsync", lambda fd: None)
    for fd in power.held.values():
        os.close(fd)
    random, after, damaged = np.random.default_rng(0), OnDisk(tmp_path / "after"), 0
    keys = np.concatenate([chain(i, 6) for i in range(1, 9)])
    for *state, promised in power.moments:
        Power.cut(after.folder, random, *state)
        assert all(after.open(MIB).get(keys)[: 6 * promised.get("kept", 0)])
        assert not any(after.get(keys, other)[: 6 * promised.get("flushed", 0)])
        damaged += after.tier.counts["damaged_pages"]
        after.put(keys)
        assert all(after.get(keys))
        after.close()
        shutil.rmtree(after.folder)
    assert damaged


def test_readers_beside_a_writer_that_evicts_and_flushes(rig, unsynced):
    rig.open(MIB)
    turn, hits, done = 0, [], threading.Event()

    def read():
        mine = Rig(rig.arena, start=next(starts), room=MIB)
        mine.tier, found = rig.tier, 0
        for back in count():
            found += sum(mine.get(chain(turn - back % 12, 24)))
            if done.is_set() and found:
                return hits.append(found)

    starts, rig.room = count(MIB, MIB), MIB
    readers = [threading.Thread(target=read, daemon=True) for _ in range(2)]
    for reader in readers:
        reader.start()
    for turn in range(50):
        rig.put(chain(turn, 24))
        if turn == 30:
            rig.tier.flush(None)
    done.set()
    for reader in readers:
        reader.join(20)
    assert len(hits) == 2 and not rig.tier.counts["damaged_pages"]


def test_its_files_are_private_and_others_are_left_alone(rig, unsynced):
    theirs = [rig.folder / name for name in ("notes", "0000000001.pages", "kvstore.disk.1.keys")]
    for path in theirs:
        path.write_text("mine")
    rig.open(MIB).put(chain("a", 400))
    assert rig.folder.stat().st_mode & 0o777 == 0o700
    assert {path.stat().st_mode & 0o777 for path in rig.files() if path not in theirs} == {0o600}
    rig.tier.flush(None)
    assert [path.read_text() for path in theirs] == ["mine"] * 3


def test_what_it_refuses(rig, tmp_path):
    rig.put(keys := chain("a", 2))
    check = f"from kvstore.tiers.disk import Disk; Disk.prepare({str(rig.folder)!r}, 2**20)"
    second = subprocess.run([sys.executable, "-c", check], capture_output=True, text=True, cwd=ROOT)
    assert "another daemon uses" in second.stderr
    rig.close()
    for size, cause in (MIB - 1, "at least 1 MiB"), (2**62, "in all"):
        with pytest.raises(BadInput, match=cause):
            Disk.prepare(rig.folder, size)
    with pytest.raises(BadInput, match="Not a directory"):
        Disk.prepare(rig.files()[0], MIB)
    rig.folder.chmod(0o770)
    with pytest.raises(BadInput, match="others may write"):
        rig.open()
    rig.folder.chmod(0o700)
    header = rig.folder / "kvstore.disk"
    ours, newer = header.read_bytes(), b'{"format":2}'
    header.write_bytes(newer + b"\n" + xxh3_64_hexdigest(newer).encode())
    with pytest.raises(Error, match="disk format 2"):
        rig.open()
    header.write_bytes(ours)
    assert all(rig.open().get(keys))


def test_format_1(rig):
    """A change here needs a new format number, and a way to open this one."""
    space, key = Space("m", "l", 100, 16, 2, 50), Keys.pack([b"key"])
    rig.tier.flush(None)
    rig.tier.flush("other")
    rig.arena[:64] = np.arange(64)
    rig.tier.put(space, PACKED, key, np.array([0]))
    assert {path.name: path.read_bytes() for path in rig.files()} == {
        "kvstore.disk": b'{"format":1,"flushes":{"everything":1,"tags":{"1988223883":2}}}\n'
        b"538f40341622031b",
        "kvstore.disk.0000000001.keys": bytes.fromhex(
            "1de97585912d44ac 8927847c68c98383 0300000000000000 074890f001000000"
        ),
        "kvstore.disk.0000000001.pages": bytes(range(64)).ljust(4096, b"\0"),
    }
    assert rig.open().tier.get(space, PACKED, key, np.array([64])).all()
