"""Taking the arena's memory: in parallel, in huge pages, and evenly from the NUMA nodes."""

import os
import sys
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from itertools import cycle
from pathlib import Path

import click
import psutil

from .. import mapping
from ..errors import BadInput
from ..mapping import HUGE
from ..sizes import size_text

STRIPE = 32 * 2**20  # comes from one node, in one task


def allocate(fd: int, size: int) -> None:
    """Give an empty file `size` bytes of zeroed memory."""
    os.ftruncate(fd, size)
    memory, stripe = mapping.aligned(fd), max(STRIPE, os.fstat(fd).st_blksize)

    def fill(start: int, cpus: set[int]) -> int:
        # Memory comes from the node of the thread that asks. Unlike mbind, this needs no
        # capability in a container, holds for a collapse, and leaves numactl the last word.
        os.sched_setaffinity(0, cpus)
        part = memory[start : start + stripe]
        with suppress(OSError):  # what stays in small pages works too
            for offset in range(start, start + len(part), HUGE):
                os.pwrite(fd, b"\0", offset)  # a collapse needs one small page, and zeroes the rest
            mapping.advise(part, mapping.MADV_COLLAPSE)
        with suppress(OSError):  # in parallel, while fallocate locks the file
            mapping.advise(part, mapping.MADV_POPULATE_READ)
        os.posix_fallocate(fd, start, len(part))  # a lack of room is an error here, not SIGBUS
        mapping.populate(part)
        return len(part)

    label, hidden = f"Taking {size_text(size)}", not sys.stderr.isatty()
    workers = ThreadPoolExecutor(mapping.threads())
    try:
        with click.progressbar(length=size, label=label, file=sys.stderr, hidden=hidden) as bar:
            turns = cycle(numa_nodes().values() or [os.sched_getaffinity(0)])
            for done in workers.map(fill, range(0, size, stripe), turns):
                bar.update(done)
    finally:
        workers.shutdown(cancel_futures=True)


def numa_nodes(root: Path = Path("/")) -> dict[str, set[int]]:
    """The nodes on which this process may run, each with those CPUs."""
    allowed = os.sched_getaffinity(0)
    nodes = {
        node.name: {int(cpu.name[3:]) for cpu in node.glob("cpu[0-9]*")} & allowed
        for node in sorted(root.glob("sys/devices/system/node/node[0-9]*"))
    }
    return {name: cpus for name, cpus in nodes.items() if cpus}


def file_system(path: Path) -> tuple[str, list[str]]:
    """The type and options of the mount that holds `path`."""
    path = path.resolve()
    above = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    mount = max(reversed(above), key=lambda m: len(m.mountpoint))
    return mount.fstype, mount.opts.split(",")


def huge_page_size(folder: Path) -> int:
    if not folder.is_dir() or file_system(folder)[0] != "hugetlbfs":
        raise BadInput(f"{folder} is not a directory on hugetlbfs, such as /dev/hugepages")
    return os.statvfs(folder).f_bsize


def free_huge_bytes(folder: Path) -> int:
    """What the kernel has set aside for this hugetlbfs mount's page size, and not promised."""
    page = huge_page_size(folder)
    counts = Path(f"/sys/kernel/mm/hugepages/hugepages-{page // 1024}kB")
    free, promised = (int((counts / f"{n}_hugepages").read_text()) for n in ("free", "resv"))
    return (free - promised) * page


def cgroups(process: Path, root: Path) -> Iterator[Path]:
    """The folders of the memory cgroups that a process in /proc lies in or under."""
    for line in (process / "cgroup").read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller in ("", "memory"):
            group = Path(name.lstrip("/"))
            yield from (root / controller / each for each in (group, *group.parents))


def cgroup_room(process: Path, root: Path) -> dict[Path, int]:
    """What each limit on a process's memory leaves, by the file that sets it."""
    room = {}
    for folder in cgroups(process, root):
        for limit, held in (
            (folder / "memory.max", ("anon", "shmem")),
            (folder / "memory.limit_in_bytes", ("total_rss", "total_shmem")),
        ):
            with suppress(OSError, ValueError):  # the other version's, or the limit is "max"
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                room[limit] = int(limit.read_text()) - sum(int(usage.get(k, 0)) for k in held)
    return room
