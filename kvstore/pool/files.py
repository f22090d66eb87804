"""Creating a pool's files, and removing them."""

import errno
import os
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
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
from .memory import allocate, cgroup_room, huge_page_size

PART_BYTES = 64 * 2**30
MAX_PAGES = 2**30
LEASE_ROOM = 16 * 2**20  # must stay free for lease files
BYTES_A_PAGE = 128  # of metadata, in the records and in the daemon together
HUGETLBFS_FIX = (
    "it must be yours to write, and have that much in free huge pages (sysctl vm.nr_hugepages)"
)


def default_max_pages(capacity: int) -> int:
    """Enough for pages of 64 KiB, a fifth of a small model's. Small pools get more."""
    return max(capacity // 2**16, min(capacity // ALIGN, 2**18))


def create(
    directory: Directory,
    capacity: int,
    max_pages: int | None,
    part_bytes: int = PART_BYTES,
    hugetlbfs: PathLike | None = None,
) -> None:
    """Reserve all of a pool's memory. The header comes last: without it there is no pool."""
    if capacity < ALIGN:
        raise BadInput(f"a pool of {capacity} bytes cannot hold a page; give a unit, as in 8GiB")
    max_pages = max_pages or default_max_pages(capacity)
    remove(directory, keep=LOCK)
    room, memory = needs(0 if hugetlbfs else capacity, max_pages)
    if room > (free := shutil.disk_usage(directory.path).free):
        raise BadInput(
            f"the pool needs {size_text(room)}, but the file system of {directory.path} has "
            f"{size_text(free)} free; lower --size, or enlarge it (in Docker, with --shm-size)"
        )
    if memory > (free := available_memory()):
        raise BadInput(
            f"the pool needs {size_text(memory)}, but only {size_text(free)} of memory is "
            "available; lower --size, or raise the limit (in Docker, --memory and --shm-size)"
        )
    name, arena, size = secrets.token_hex(16), directory.file(ARENA), capacity
    if hugetlbfs:
        arena = Path(hugetlbfs).resolve() / f"{ARENA}.{name}"
        size += -size % huge_page_size(arena.parent)
        directory.file(ARENA).symlink_to(arena)  # first, so that `remove` always finds the file
    try:
        with _draft(directory, directory.file(RECORDS)) as records, _draft(directory, arena) as fd:
            os.posix_fallocate(records, 0, max_pages * RECORD.itemsize)
            allocate(fd, size)
    except OSError as error:
        raise Error(
            f"cannot take {size_text(size)} in {hugetlbfs or directory.path}: {error.strerror}; "
            + (HUGETLBFS_FIX if hugetlbfs else "lower --size, or see: kvstore doctor")
        ) from None
    directory.write(SPACES, [])
    directory.write(HEADER, Header(FORMAT, name, capacity, max_pages, part_bytes))


def needs(capacity: int, max_pages: int) -> tuple[int, int]:
    """The room in its file system and the memory that a pool takes."""
    return capacity + max_pages * RECORD.itemsize + LEASE_ROOM, capacity + max_pages * BYTES_A_PAGE


@contextmanager
def _draft(directory: Directory, path: Path) -> Iterator[int]:
    """A new file that gets its name only at the end, so even kill -9 leaves no memory behind."""
    try:
        fd = os.open(path.parent, os.O_RDWR | os.O_TMPFILE, 0o600)
    except OSError as error:
        if error.errno != errno.EOPNOTSUPP:  # as on some disks' file systems
            raise
        fd = os.open(path, os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)
    with os.fdopen(fd, "rb"):
        yield fd
        if not os.fstat(fd).st_nlink:  # given a directory, Python calls linkat, which can follow
            os.link(f"/proc/self/fd/{fd}", path, src_dir_fd=directory.fd)
    directory.share(path)


def available_memory(proc: Path = Path("/proc"), root: Path = Path("/sys/fs/cgroup")) -> int:
    """What the machine has available, or less if a cgroup above this process has less left."""
    return min([psutil.virtual_memory().available, *cgroup_room(proc / "self", root).values()])


def remove(directory: Directory, keep: str | None = None) -> None:
    """Remove a pool's own files, the header first and the lock last."""
    directory.file(HEADER).unlink(missing_ok=True)
    with suppress(Error):  # it is gone already, or is not this pool's
        if arena := directory.huge_arena():
            arena.unlink()
    for name in (*(lease_name(*lease) for lease in directory.leases()), *FILES):
        if name != keep:
            directory.file(name).unlink(missing_ok=True)


def destroy(path: PathLike) -> None:
    """Free a pool that no one uses, and its directory if nothing else is in it."""
    if not any(os.path.lexists(Path(path, name)) for name in FILES):
        raise Error(f"there is no pool at {path}; nothing was removed")
    directory = Directory(path)
    locks = Locks.of(directory, create=True)
    if not locks.seize_all():
        who = "its daemon is running" if locks.held(DAEMON) else "a client is still attached"
        raise Error(f"the pool at {directory.path} is in use: {who}; stop that first")
    remove(directory)
    with suppress(OSError):
        directory.path.rmdir()
