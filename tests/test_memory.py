"""How a pool takes its memory: huge pages, NUMA nodes, hugetlbfs, and starts that fail."""

import errno
import os
import pty
import signal
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

from kvstore import BadInput, Cache, Error, mapping
from kvstore.directory import ARENA, HEADER, Directory
from kvstore.doctor.machine import placement
from kvstore.pool import files, memory
from kvstore.transfer.arena import Arena

from .support import chain, content

MIB = 2**20
HUGETLBFS = [
    Path(mount.mountpoint)
    for mount in psutil.disk_partitions(all=True)
    if mount.fstype == "hugetlbfs" and os.access(mount.mountpoint, os.W_OK)
]


def made(path, size, **options):
    files.create(directory := Directory.make(path), size, 64, **options)
    return Arena(directory, directory.header()).memory


def test_an_arena_is_zeroed_reserved_and_mapped_in_huge_pages(node):
    arena = made(node.path, size := 41 * MIB + 64)
    assert len(arena) == size and not arena.any() and arena.ctypes.data % mapping.HUGE == 0
    assert (node.path / ARENA).stat().st_blocks * 512 >= size
    huge = placement(arena).huge_bytes
    try:
        mapping.advise(arena, mapping.MADV_COLLAPSE)
    except OSError as error:
        pytest.skip(f"this kernel gives no huge pages now: {error}")
    assert huge == 40 * MIB


def test_a_kernel_with_no_collapse_populate_or_unnamed_files_works(node, monkeypatch):
    def old_open(path, flags, *args, real=os.open, **options):
        if flags & os.O_TMPFILE == os.O_TMPFILE:
            raise OSError(errno.EOPNOTSUPP, "not supported")
        return real(path, flags, *args, **options)

    monkeypatch.setattr(os, "open", old_open)
    for name, value in ("MADV_COLLAPSE", 999), ("MADV_POPULATE_READ", 999), ("THREAD_BYTES", MIB):
        monkeypatch.setattr(mapping, name, value)
    arena = made(node.path, 4 * MIB)
    assert sum(m.rss for m in psutil.Process().memory_maps() if str(node.path) in m.path) == 4 * MIB
    assert not arena.any()


def test_a_mapping_lasts_as_long_as_a_view_of_it(node):
    view = made(node.path, MIB)[5:]
    assert str(node.path) in Path("/proc/self/maps").read_text() and not view.any()
    del view
    assert str(node.path) not in Path("/proc/self/maps").read_text()


def test_the_nodes_take_turns(node, tmp_path, monkeypatch):
    allowed, ran = os.sched_getaffinity(0), {}
    first, last = min(allowed), max(allowed)
    for name in f"node0/cpu{first}", "node0/cpulist", f"node1/cpu{last}", "node2/cpu99999":
        (tmp_path / "sys/devices/system/node" / name).mkdir(parents=True)
    nodes = memory.numa_nodes(tmp_path)
    assert nodes == {"node0": {first}, "node1": {last}}
    monkeypatch.setattr(memory, "numa_nodes", lambda: nodes)
    monkeypatch.setattr(memory, "STRIPE", 2 * MIB)
    monkeypatch.setattr(os, "pwrite", lambda _, __, at: ran.update({at: os.sched_getaffinity(0)}))
    made(node.path, 8 * MIB)
    assert [ran[at] for at in sorted(ran)] == [{first}, {last}] * 2
    assert os.sched_getaffinity(0) == allowed


@pytest.mark.skipif(len(memory.numa_nodes()) < 2, reason="one NUMA node")
def test_an_arena_lies_evenly_on_real_nodes(node):
    nodes = memory.numa_nodes()
    shares = placement(made(node.path, len(nodes) * memory.STRIPE)).nodes
    assert shares == pytest.approx(dict.fromkeys(nodes, 1 / len(nodes)), abs=0.1)


def test_a_start_that_is_killed_leaves_no_memory(node):
    child = node.script("""
        from kvstore.pool import files
        real = files.allocate
        files.allocate = lambda *args: (real(*args), print("up"), input())
        files.create(files.Directory.make(POOL), 2**23, None)
    """)
    child.send_signal(signal.SIGKILL)
    child.wait()
    assert [*node.path.iterdir()] == []


def test_room_that_runs_out_midway_is_an_error_and_is_given_back(node, monkeypatch):
    def full(fd, start, size):
        if start:
            raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "posix_fallocate", full)
    with pytest.raises(Error, match=r"cannot take 40 MiB in .*No space left"):
        made(node.path, 40 * MIB)
    assert [*node.path.iterdir()] == []


def test_only_a_terminal_gets_a_progress_bar(node):
    screen, terminal = pty.openpty()
    command = [sys.executable, "-m", "kvstore.server", "--pool", node.path / "a", "--size", "1MiB"]
    node.children.append(subprocess.Popen(command, stdout=subprocess.PIPE, stderr=terminal))
    assert b"ready" in node.children[0].stdout.readline()
    assert b"Taking 1 MiB" in os.read(screen, 4096)
    node.start().kill()
    assert "Taking" not in node.daemon.stderr.read()


@pytest.fixture(params=["stand-in", "real"])
def hugetlbfs(request, node, monkeypatch):
    if request.param == "stand-in":
        monkeypatch.setattr(memory, "file_system", lambda _: ("hugetlbfs", []))
        return node.path.parent
    if not HUGETLBFS or memory.free_huge_bytes(HUGETLBFS[0]) < 4 * MIB:
        pytest.skip("no hugetlbfs with free pages")
    return HUGETLBFS[0]


def test_an_arena_on_hugetlbfs_serves_and_is_destroyed(node, hugetlbfs):
    made(node.path, size := 3 * MIB + 64, hugetlbfs=hugetlbfs)
    arena, keys = (node.path / ARENA).readlink(), chain("a", 2)
    assert arena.parent == hugetlbfs and arena.stat().st_mode & 0o777 == 0o600
    layer = np.concatenate([content(keys, MIB)] * 2) * np.uint8([[1], [1], [0], [0]])
    with Cache([layer], "m", node.start(size).path) as cache:
        cache.store(keys, [0, 1]).wait()
        cache.load(cache.match(keys), [2, 3]).wait()
    assert (layer[2:] == content(keys, MIB)).all()
    node.kill()
    (node.path / HEADER).write_text("damaged")
    files.destroy(node.path)
    assert not arena.exists() and not node.path.exists()


def test_a_folder_that_is_not_on_hugetlbfs_is_refused(node, tmp_path):
    with pytest.raises(BadInput, match="not a directory on hugetlbfs"):
        made(node.path, MIB, hugetlbfs=tmp_path)


def test_a_link_to_another_file_is_neither_mapped_nor_removed(node, tmp_path):
    made(node.path, MIB)
    (mine := tmp_path / "mine").write_bytes(bytes(MIB))
    (link := node.path / ARENA).unlink()
    link.symlink_to(mine)
    with pytest.raises(Error, match="not its owner's arena"):
        Directory(node.path).map(ARENA, MIB)
    files.destroy(node.path)
    assert mine.exists()
