"""Creating a pool's files, and removing them."""

import os
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

import psutil

from ..directory import (
    ARENA,
    FILES,
    FORMAT,
    HEADER,
    LOCK,
    RECORDS,
    SPACES,
    Directory,
    Header,
    PathLike,
    lease_name,
)
from ..errors import BadInput, Error
from ..locks import DAEMON, Locks
from ..sizes import size_text
from ..space import ALIGN
from .index import RECORD

PART_BYTES = 64 * 2**30
MAX_PAGES = 2**30
LEASE_ROOM = 4 * 2**20  # must stay free for lease files
BYTES_A_PAGE = 128  # of metadata, in the records and in the daemon together


def default_max_pages(capacity: int) -> int:
    """Enough for pages of 64 KiB, a fifth of a small model's. Small pools get more."""
    return max(capacity // 2**16, min(capacity // ALIGN, 2**18))


def create(
    directory: Directory, capacity: int, max_pages: int | None, part_bytes: int = PART_BYTES
) -> None:
    """Reserve all of a pool's memory. The header comes last: without it there is no pool."""
    if capacity < ALIGN:
        raise BadInput(f"a pool of {capacity} bytes cannot hold a page; give a unit, as in 8GiB")
    max_pages = max_pages or default_max_pages(capacity)
    sizes = {ARENA: capacity, RECORDS: max_pages * RECORD.itemsize}
    remove(directory, keep=LOCK)
    if (need := sum(sizes.values()) + LEASE_ROOM) > (
        free := shutil.disk_usage(directory.path).free
    ):
        raise BadInput(
            f"the pool needs {size_text(need)}, but the file system of {directory.path} has "
            f"{size_text(free)} free; lower --size, or enlarge it (in Docker, with --shm-size)"
        )
    if (need := capacity + max_pages * BYTES_A_PAGE) > (free := available_memory()):
        raise BadInput(
            f"the pool needs {size_text(need)}, but only {size_text(free)} of memory is available; "
            "lower --size, or raise the limit (in Docker, --memory as well as --shm-size)"
        )
    for name, size in sizes.items():
        with os.fdopen(directory.open(name, create=True), "wb") as file:
            os.posix_fallocate(file.fileno(), 0, size)
    # The kernel zeroes memory on first touch. Better here than in an engine.
    directory.map(ARENA, capacity, populate=True).close()
    directory.write(SPACES, [])
    directory.write(HEADER, Header(FORMAT, secrets.token_hex(16), capacity, max_pages, part_bytes))


def available_memory(proc: Path = Path("/proc"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """What the machine has available, or less if a cgroup above this process has less left."""
    left = [psutil.virtual_memory().available]
    for line in (proc / "self/cgroup").read_text().splitlines():
        _, controller, name = line.split(":", 2)
        if controller not in ("", "memory"):
            continue
        limit, held = (
            ("memory.limit_in_bytes", ("total_rss", "total_shmem"))
            if controller
            else ("memory.max", ("anon", "shmem"))
        )
        group = Path(name.lstrip("/"))
        for folder in (root / controller / each for each in (group, *group.parents)):
            with suppress(OSError, ValueError):  # not mounted, or the limit is "max"
                usage = dict(map(str.split, (folder / "memory.stat").read_text().splitlines()))
                left.append(
                    int((folder / limit).read_text()) - sum(int(usage.get(k, 0)) for k in held)
                )
    return min(left)


def remove(directory: Directory, keep: str | None = None) -> None:
    """Remove a pool's own files, the header first and the lock last."""
    for name in (HEADER, *(lease_name(*lease) for lease in directory.leases()), *FILES):
        if name != keep:
            directory.file(name).unlink(missing_ok=True)


def destroy(path: PathLike) -> None:
    """Free a pool that no one uses, and its directory if nothing else is in it."""
    if not any(Path(path, name).exists() for name in FILES):
        raise Error(f"there is no pool at {path}; nothing was removed")
    directory = Directory(path)
    locks = Locks.of(directory, create=True)
    if not locks.seize_all():
        who = "its daemon is running" if locks.held(DAEMON) else "a client is still attached"
        raise Error(f"the pool at {directory.path} is in use: {who}; stop that first")
    remove(directory)
    with suppress(OSError):
        directory.path.rmdir()
