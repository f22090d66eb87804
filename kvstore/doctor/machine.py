"""The checks that need no GPU. They only read a pool that exists."""

import configparser
import os
import pwd
import re
import shutil
import socket
import stat
import struct
import tempfile
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import psutil

from .. import mapping
from ..client import Client
from ..directory import ARENA, HEADER, SOCKET, Directory, Header
from ..errors import Error, Unavailable
from ..pool import files, memory
from ..sizes import size_text
from ..transfer.arena import Arena
from .finding import Finding, verdict

SPARE = 2**28  # for the daemon itself
TIMEOUT_S = 5.0
LAST_SYSTEM_USER = 999


class Placement(NamedTuple):
    huge_bytes: int
    nodes: dict[str, float]  # the share that lies on each


def placement(mapped: mapping.Bytes) -> Placement:
    """What the kernel says of a populated mapping."""
    start, numa = f"{mapped.ctypes.data:08x}", Path("/proc/self/numa_maps")
    entry = Path("/proc/self/smaps").read_text().partition(f"\n{start}-")[2].partition("VmFlags")[0]
    huge = re.findall(r"(?:PmdMapped|Hugetlb): +(\d+) kB", entry)
    line = re.findall(rf"^{start} .*", numa.read_text() if numa.exists() else "", re.MULTILINE)
    pages = {f"node{n}": int(count) for n, count in re.findall(r" N(\d+)=(\d+)", "".join(line))}
    total = sum(pages.values())
    return Placement(1024 * sum(map(int, huge)), {n: count / total for n, count in pages.items()})


class Machine:
    """This node, seen from the pool at `path`, or from a pool of `size` that is yet to be made.

    root: where /etc, /run, /proc and /sys are read from.
    """

    def __init__(
        self, path: Path, size: int | None, hugetlbfs: Path | None, root: Path = Path("/")
    ) -> None:
        self.path, self.size, self._root = path.absolute(), size, root
        self.folder = next(p for p in (self.path, *self.path.parents) if os.path.exists(p))  # noqa: PTH110
        self.header: Header | None = None
        self._process = root / "proc/self"  # the daemon, if it runs where we can see it
        with suppress(Error, OSError), socket.socket(socket.AF_UNIX) as peer:
            directory = Directory(path)
            self.header = directory.header()
            hugetlbfs = (arena := directory.huge_arena()) and arena.parent
            peer.settimeout(TIMEOUT_S)
            peer.connect(str(directory.file(SOCKET)))
            pid = struct.unpack("i", peer.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, 4))[0]
            if (root / f"proc/{pid}").exists():
                self._process = root / f"proc/{pid}"
        self._hugetlbfs, self._cgroups = hugetlbfs, root / "sys/fs/cgroup"
        self._room, self._memory = files.LEASE_ROOM, 0  # what is still to be taken
        if size and not self.header:
            pages = files.default_max_pages(size)
            self._room, self._memory = files.needs(0 if hugetlbfs else size, pages)

    def permissions(self) -> Finding:
        if self.folder != self.path:
            able = self.folder.is_dir() and os.access(self.folder, os.W_OK | os.X_OK)
            found = f"you {'can' if able else 'cannot'} make the pool in {self.folder}"
            return verdict(able, found, "choose another --pool", "fail")
        try:
            directory = Directory(self.path)
            if self.header:
                os.close(directory.open(ARENA))
        except Error as error:
            fix = "run daemon and engines as one user, or make the pool with --group NAME"
            return Finding("fail", str(error), f"{fix}; its directory needs mode 700 or 770")
        info = self.path.stat()
        found = f"mode {stat.S_IMODE(info.st_mode):o}, user {info.st_uid}, group {info.st_gid}"
        fix = "run as its owner or a member of its group, and mount it read-write"
        return verdict(os.access(self.path, os.W_OK), found, fix, "fail")

    def daemon(self) -> Finding:
        if not os.path.exists(self.path / HEADER):  # noqa: PTH110 (Path raises if it may not look)
            return Finding("skip", f"there is no pool at {self.path} that you can open")
        try:
            with Client(self.path, TIMEOUT_S) as client:
                now = client.status()
        except Unavailable as error:
            return Finding("fail", str(error), "start the daemon again; the pool keeps its pages")
        found = f"serves {now.pages:,} pages in a pool of {size_text(now.capacity_bytes)}"
        fix = f"a pool keeps its size: leave --size out, or kvstore destroy --pool {self.path}"
        return verdict(self.size in (None, now.capacity_bytes), found, fix, "fail")

    def file_system(self) -> Finding:
        kind, free = memory.file_system(self.folder)[0], shutil.disk_usage(self.folder).free
        found = f"{self.folder} is on {kind}, with {size_text(free)} free"
        if free < self._room:
            fix = (
                "lower --size, or enlarge it: mount -o remount,size=SIZE /dev/shm; "
                "in Docker, --shm-size; in Kubernetes, a hostPath volume"
            )
            return Finding("fail", f"{found}; the pool needs {size_text(self._room)}", fix)
        if kind != "tmpfs":
            return Finding("warn", found, "a GPU needs the pool on tmpfs, such as /dev/shm")
        fix = "that is a container's default; pass --shm-size, or mount the host's pool directory"
        return verdict(self.header or self.size or free > 2**26, found, fix)

    def memory(self) -> Finding:
        room = {"the machine": psutil.virtual_memory().available}
        room |= {str(f): n for f, n in memory.cgroup_room(self._process, self._cgroups).items()}
        limit = min(room, key=room.__getitem__)
        found = f"{limit} leaves {size_text(max(room[limit], 0))}"
        found += f"; the pool needs {size_text(self._memory)}" if self._memory else ""
        fix = (
            "lower --size, or raise the limit: MemoryMax in systemd, --memory in Docker, "
            "limits.memory in Kubernetes"
        )
        spare = room[limit] - self._memory
        return verdict(spare >= SPARE, found, fix, "fail" if spare < 0 else "warn")

    def huge_pages(self) -> Finding:
        if self._hugetlbfs and not self.header:
            free, need = memory.free_huge_bytes(self._hugetlbfs), self.size or 1
            more = -((free - need) // memory.huge_page_size(self._hugetlbfs))
            found = f"{self._hugetlbfs} has {size_text(free)} of free huge pages"
            return verdict(free >= need, found, f"raise vm.nr_hugepages by {more}", "fail")
        size, where = self._sample
        found = f"{size_text(where.huge_bytes)} of {size_text(size)} lie in huge pages"
        fix = (
            "engines attach more slowly without them. They need Linux 6.1, a shmem_enabled other "
            "than deny, and unfragmented memory: make the pool soon after boot, or use --hugetlbfs"
        )
        found += "" if self.header else ", in a trial"
        return verdict(where.huge_bytes >= 0.9 * (size - size % mapping.HUGE), found, fix)

    def numa(self) -> Finding:
        nodes = memory.numa_nodes(self._root)
        every = {cpu.parent.name for cpu in self._root.glob("sys/devices/system/node/*/cpu[0-9]*")}
        if len(every) < 2:
            return Finding("ok", "the machine has one node")
        shares = self._sample[1].nodes if self.header else dict.fromkeys(nodes, 1 / len(nodes))
        found = f"the arena {'lies' if self.header else 'would lie'} " + ", ".join(
            f"{shares.get(node, 0):.0%} on {node}" for node in sorted(every)
        )
        fix = (
            "unless all GPUs are on those nodes, make the pool with CPUs and free memory on every "
            "node: no cpuset, CPUAffinity or numactl"
        )
        return verdict(all(shares.get(node, 0) > 0.5 / len(every) for node in every), found, fix)

    def swap(self) -> Finding:
        if len((self._root / "proc/swaps").read_text().splitlines()) < 2:
            return Finding("ok", "the machine has no swap")
        limits = (f / "memory.swap.max" for f in memory.cgroups(self._process, self._cgroups))
        barred = any(limit.exists() and limit.read_text() == "0\n" for limit in limits)
        safe = barred or self._hugetlbfs or "noswap" in memory.file_system(self.folder)[1]
        fix = "swapoff -a, use a tmpfs mounted with noswap, or set MemorySwapMax=0 for the daemon"
        return verdict(safe, f"the arena {'cannot' if safe else 'can'} be swapped out", fix)

    def remove_ipc(self) -> Finding:
        """logind empties /dev/shm of an ordinary user's files when that user logs out."""
        owner = self.path.stat().st_uid if self.folder == self.path else os.geteuid()
        if owner <= LAST_SYSTEM_USER:
            return Finding("ok", f"logind spares the files of user {owner}, a system user")
        if not (self._root / "run/systemd/system").exists():
            return Finding("skip", "systemd is not in sight; from a container, check the host")
        if not self.path.resolve().is_relative_to("/dev/shm"):
            return Finding("ok", "logind spares what lies outside /dev/shm")
        folders = [self._root / top / "systemd" for top in ("usr/lib", "run", "etc")]
        extra = {file.name: file for f in folders for file in f.glob("logind.conf.d/*.conf")}
        config = configparser.ConfigParser(strict=False, interpolation=None, allow_no_value=True)
        config.read([*(f / "logind.conf" for f in folders), *(extra[n] for n in sorted(extra))])
        lingers = False
        with suppress(KeyError):
            lingers = (self._root / "var/lib/systemd/linger" / pwd.getpwuid(owner).pw_name).exists()
        safe = lingers or not config.getboolean("Login", "RemoveIPC", fallback=True)
        found = f"logind {'keeps' if safe else 'deletes'} the pool when user {owner} logs out"
        fix = (
            f"run the daemon as a system user, or loginctl enable-linger {owner}, "
            "or set RemoveIPC=no in /etc/systemd/logind.conf"
        )
        return verdict(safe, found, fix)

    @cached_property
    def _sample(self) -> tuple[int, Placement]:
        """The arena as an engine maps it, or a small trial where the pool would be."""
        if self.header:
            arena = Arena(Directory(self.path), self.header).memory
            return len(arena), placement(arena)
        with tempfile.TemporaryFile(dir=self.folder) as file:
            memory.allocate(file.fileno(), 2 * mapping.HUGE)
            mapping.populate(trial := mapping.aligned(file.fileno()))
            return len(trial), placement(trial)
