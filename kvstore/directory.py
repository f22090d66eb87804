"""The pool directory: the trust boundary, and the names of the files in it."""

import grp
import mmap
import os
import re
import stat
import weakref
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Annotated, TypeVar

import msgspec

from .errors import BadInput, Error, Unavailable
from .space import Space

DEFAULT_POOL, POOL_VARIABLE = "/dev/shm/kvstore", "KVSTORE_POOL"
FORMAT = 1

HEADER, SPACES, FLUSHES, ARENA, RECORDS, SOCKET, DRAFT, LOCK = FILES = tuple(
    f"kvstore.{name}"
    for name in ("pool", "spaces", "flushes", "arena", "records", "socket", "draft", "lock")
)
HUGE_ARENA = re.compile(r"kvstore\.arena\.[0-9a-f]{32}")
LEASE = re.compile(r"kvstore\.lease\.(\d+)\.(\d+)")

PathLike = str | os.PathLike[str]
Positive = Annotated[int, msgspec.Meta(gt=0)]
T = TypeVar("T")


class Format(msgspec.Struct, frozen=True):
    format: int


class Header(Format, frozen=True):
    id: str
    capacity: Positive
    max_pages: Positive
    part_bytes: Positive  # engines register the arena in parts, and no page spans two

    def check_fits(self, space: Space) -> None:
        if space.room > min(self.capacity, self.part_bytes):
            raise BadInput(
                f"a page of {space.page_bytes:,} bytes is larger than the pool of "
                f"{self.capacity:,} bytes; start kvstore-server with a larger --size"
            )


def default_pool() -> str:
    return os.environ.get(POOL_VARIABLE) or DEFAULT_POOL


def lease_name(client: int, number: int) -> str:
    return f"kvstore.lease.{client}.{number}"


class Directory:
    """An open, checked pool directory. Its files stay the same ones if the path is replaced."""

    def __init__(self, path: PathLike) -> None:
        self.path = Path(path)
        try:
            self.fd = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
        except FileNotFoundError:
            raise self.no_pool() from None
        except OSError as error:
            raise BadInput(f"cannot open the pool directory {path}: {error.strerror}") from None
        self.close = weakref.finalize(self, os.close, self.fd)
        self.close.atexit = False
        info, user = os.fstat(self.fd), os.geteuid()
        member = info.st_gid in (os.getegid(), *os.getgroups())
        if info.st_mode & stat.S_IWOTH:
            raise BadInput(
                f"anyone may write to {path} (mode {stat.S_IMODE(info.st_mode):o}); "
                "give the pool a directory of its own, with mode 700"
            )
        if info.st_uid not in (0, user) and not member:
            raise BadInput(
                f"{path} belongs to user {info.st_uid} and group {info.st_gid}, not to you, root "
                "or a group of yours; join that group, or choose another directory"
            )
        shared = info.st_mode & stat.S_IWGRP and (member or user == 0)
        self._group = info.st_gid if shared else None

    @classmethod
    def make(cls, path: PathLike, group: str | None = None) -> "Directory":
        """Open the directory, creating it if need be. `group` lets that group's members in."""
        try:
            gid = None if group is None else grp.getgrnam(group).gr_gid
        except KeyError:
            raise BadInput(f"there is no group named {group!r}") from None
        with suppress(FileExistsError):
            Path(path).mkdir(0o700, parents=True)
        directory = cls(path)
        if gid is not None and directory._group != gid:
            if directory.file(HEADER).exists():
                raise BadInput(
                    f"the pool at {path} was not made for group {group}; "
                    "start it without --group, or destroy it first"
                )
            os.chown(directory.fd, -1, gid)
            os.fchmod(directory.fd, 0o770)
            directory._group = gid
        return directory

    def no_pool(self) -> Unavailable:
        return Unavailable(f"there is no pool at {self.path}; {self.how_to_start()}")

    def how_to_start(self) -> str:
        return f"start one with: kvstore-server --size SIZE --pool {self.path}"

    def file(self, name: str) -> Path:
        """A path to one of the files, which is always short enough for a socket."""
        return Path(f"/proc/self/fd/{self.fd}/{name}")

    def open(self, name: str, create: bool = False) -> int:
        try:
            flags = os.O_RDWR | os.O_NOFOLLOW | (os.O_CREAT if create else 0)
            path = (name == ARENA and self.huge_arena()) or name
            fd = os.open(path, flags, 0o600, dir_fd=self.fd)
        except OSError as error:
            raise Error(f"cannot open {self.path / name}: {error.strerror}") from None
        if create and self._group is not None:
            self.share(name)
        return fd

    def huge_arena(self) -> Path | None:
        """The file on hugetlbfs that the arena links to. No other link is ever followed."""
        if not (link := self.file(ARENA)).is_symlink():
            return None
        path = link.readlink()
        if not os.path.lexists(path):
            raise Error(
                f"the arena of {self.path} is {path}, which is not there; mount {path.parent} "
                f"here too, or free the pool with: kvstore destroy --pool {self.path}"
            )
        if not HUGE_ARENA.fullmatch(path.name) or path.lstat().st_uid != link.lstat().st_uid:
            raise self.damaged(ARENA, f"it links to {path}, which is not its owner's arena")
        return path

    def share(self, name: str | Path) -> None:
        """Let exactly those who may write to the directory use a file that we made."""
        path = self.file(".") / name
        if path.stat().st_uid == os.geteuid():
            os.chown(path, -1, -1 if self._group is None else self._group)
            path.chmod(0o600 if self._group is None else 0o660)

    @contextmanager
    def sized(self, name: str, size: int) -> Iterator[int]:
        """The descriptor of a file of `size` bytes, which hugetlbfs rounds up to its pages."""
        with os.fdopen(self.open(name), "r+b") as file:
            info = os.fstat(file.fileno())
            if info.st_size not in (size, size + -size % info.st_blksize):
                raise self.damaged(name, f"it has {info.st_size} bytes, not {size}")
            yield file.fileno()

    def map(self, name: str, size: int, populate: bool = False) -> mmap.mmap:
        with self.sized(name, size) as fd:
            whole = 0 if name == ARENA else size  # or hugetlbfs could not unmap it
            return mmap.mmap(fd, whole, mmap.MAP_SHARED | (mmap.MAP_POPULATE if populate else 0))

    def read(self, name: str, kind: type[T]) -> T:
        with os.fdopen(self.open(name), "rb") as file:
            try:
                return msgspec.json.decode(file.read(), type=kind)
            except ValueError as error:
                raise self.damaged(name, str(error)) from None

    def write(self, name: str, value: object) -> None:
        """Replace a JSON file in one step."""
        with os.fdopen(self.open(DRAFT, create=True), "wb") as file:
            file.truncate()
            file.write(msgspec.json.encode(value))
        self.file(DRAFT).replace(self.file(name))

    def header(self) -> Header:
        if not self.file(HEADER).exists():
            raise self.no_pool()
        if (found := self.read(HEADER, Format).format) != FORMAT:
            raise Error(
                f"the pool at {self.path} has format {found} and this kvstore reads {FORMAT}; "
                "use the release that made it, or a later one"
            )
        return self.read(HEADER, Header)

    def leases(self) -> list[tuple[int, int]]:
        """The client and number of every recorded lease."""
        found = (LEASE.fullmatch(path.name) for path in self.file(".").iterdir())
        return [(int(name[1]), int(name[2])) for name in found if name]

    def damaged(self, name: str, cause: str) -> Error:
        return Error(
            f"{self.path / name} is damaged: {cause}; "
            f"free the pool with: kvstore destroy --pool {self.path}"
        )
